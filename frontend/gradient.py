"""`kg.grad`, `kg.jacfwd` and `kg.hessian` in a kernel, and calls of what they give.

Each is made of the ops of `dialects/kernel/gradient.py`. A Jacobian is a gradient for each component of the
result, and a Hessian is the Jacobian of that.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, producer
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import i32, is_large
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.callables import as_function
from kerngrad.frontend.captures import literal
from kerngrad.frontend.cells import closed
from kerngrad.frontend.intrinsics import RULES
from kerngrad.frontend.operands import derivative_like, floats_in, map_floats, read_sequences, with_floats
from kerngrad.frontend.operators import shaped
from kerngrad.frontend.places import items_of
from kerngrad.frontend.promotion import concrete_scalar_type, concretize, emit, whole
from kerngrad.frontend.scope import InferredTypes, Scope
from kerngrad.frontend.tensors import term_of
from kerngrad.frontend.terms import (
    ArrayRef,
    Composite,
    Method,
    Tensor,
    Term,
    describe,
    is_number,
    is_sequence,
    is_tuple,
    known,
    scalar_type,
)
from kerngrad.frontend.treedefs import children_of, with_children
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.gradient import Argnums, Gradient, Kind, grad, hessian, jacfwd, pick

_MOST_UNROLLED = 4
"""The gradients of more components than this are the trips of a loop."""

Point = tuple[Term, ...]
"""The arguments by which a function is differentiated."""
Row = Callable[[Callable[[Term], Value]], Sequence[Value]]
"""Emits the gradient of one value, which a function picks from the result."""


@dataclass(eq=False)
class Derivative(Composite):
    """The derivative of its one child, a function that exists only in the kernel, such as a closure."""

    how: Kind
    argnums: Argnums

    @property
    def kind(self) -> Hashable:
        return self.how, self.argnums


def _derivative(kind: Kind, s: Scope, f: Term, argnums: Term = 0) -> Term:
    """`kg.grad(f)` in a kernel. If `f` is the host's, the host makes it, in a capture."""
    if isinstance(f, Composite):
        several = is_tuple(argnums) or is_sequence(argnums)
        numbers = tuple(map(known, items_of(s, argnums) if several else (argnums,)))
        if not numbers or any(type(n) is not int for n in numbers):
            raise s.b.error(
                "argnums must be integers that are known at compile time", "Use a literal, or kg.static(...)."
            )
        return Derivative((f,), kind, cast(Argnums, numbers if several else numbers[0]))
    function, what = f.function if isinstance(f, Method) else as_function(s, f), f"kg.{kind}(...)"
    if not isinstance(function, Host) or function.path is None:
        raise s.b.error(
            f"kg.{kind} takes a @kg.func, a plain function or a built-in, not {describe(f)}",
            f"Write it as kg.{kind}(f)(x).",
        )
    if (text := literal(argnums)) is None:
        raise s.b.error("argnums must be known at compile time", "Use a literal, or kg.static(...).")
    capture = "derivative_of({!r}, {}, {}, True)" if isinstance(f, Method) else "derivative({!r}, {}, {})"
    made = s.captures.read(capture.format(kind, function.path, text), what)
    return Method(made, f.owner) if isinstance(f, Method) else s.captures.term(made, what)


RULES.update({each: partial(_derivative, cast(Kind, each.__name__)) for each in (grad, jacfwd, hessian)})


def call(s: Scope, arguments: dict[str, Term]) -> Term:
    """Emit a call of the `Gradient` that is the scope's function."""
    gradient = cast(Gradient, s.function.value)
    name, keywords = gradient.function.name, dict[str, Term]()
    for each, parameter in gradient.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords.update(zip(arguments[each].names, arguments[each].children, strict=True))
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords[each] = arguments[each]
    function = s.captures.attribute(s.function, "function", name)
    derivative = Derivative((function,), gradient.kind, gradient.argnums)
    return _differentiate(s, derivative, name, gradient.by_position(arguments), keywords)


def call_derivative(s: Scope, derivative: Derivative, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    """Emit a call of a `Derivative`, from a scope of its own, so that its function can change no variable."""
    derivative, args, values = closed(s, (derivative, tuple(args), tuple(kwargs.values())))
    inner = Scope(s.shared, s.function, s.source, InferredTypes(), None)
    positional = {str(n): term for n, term in enumerate(args)}
    return _differentiate(inner, derivative, "f", positional, dict(zip(kwargs, values, strict=True)))


def _differentiate(
    s: Scope, derivative: Derivative, name: str, positional: dict[str, Term], keywords: dict[str, Term]
) -> Term:
    b, kind, several = s.b, derivative.how, isinstance(derivative.argnums, tuple)
    try:
        chosen = pick(derivative.argnums, list(positional), name)
    except ValueError as error:
        raise b.error(str(error), "Count the positional arguments from 0.") from None

    def evaluate(point: Point) -> Term:
        arguments = positional | dict(zip(chosen, point, strict=True))
        result = loaded(b, s.call(derivative.children[0], list(arguments.values()), keywords))
        if kind == "grad" and not _is_float(result):
            raise b.error(
                f"kg.grad needs a function that returns one float, but {name}() returns {describe(result)}",
                "Differentiate one component, or a sum of them, in a function of its own, or use kg.jacfwd.",
            )
        return result

    def jacobian(f: Callable[[Point], Term], point: Point) -> Term:
        return _jacobian(s, f, point, several, kind, f"kg.{kind} cannot differentiate {name}()")

    point = tuple(
        _differentiable(s, kind, positional[each], f"argument `{each}` of {name}()") for each in chosen
    )
    return jacobian(partial(jacobian, evaluate) if kind == "hessian" else evaluate, point)


def _is_float(term: Term) -> bool:
    return is_number(term) and scalar_type(term).kind == "f"


def _jacobian(
    s: Scope, f: Callable[[Point], Term], point: Point, several: bool, kind: Kind, refusal: str
) -> Term:
    """The derivative of `f`'s result by the one argument in `point`, or if `several`, by each of them."""
    b, values = s.b, [x.value for x in floats_in(point)]
    types, results = [value.type for value in values], list[Term]()

    def row(picked: Callable[[Term], Value]) -> Sequence[Value]:
        variables = b.make(k.GradBeginOp, values, types)
        results.append(result := f(with_floats(point, variables)))
        if not floats_in(result):
            raise b.error(
                f"{refusal}, which returns {describe(result)}", "Return a float, or a vector of floats."
            )
        # With several results, each row would repeat all the forward passes.
        mode = {"forward": UnitAttr()} if kind == "jacfwd" and _is_float(result) else {}
        slopes = b.make(k.GradientOp, [picked(result), *variables], types, mode)
        for op in cast(k.GradientOp, producer(slopes[0])).impurities():
            what = "draws a random number" if type(op) is k.RandomOp else "writes to an array"
            raise CompileError(
                f"{refusal}, which {what}",
                frames(op.location),
                "Do that in the caller: pass in what is drawn, and write what is returned.",
            )
        return slopes

    def component(n: int, result: Term) -> Value:
        return concretize(b, floats_in(_apart(result))[n]).value

    undo, rows = b.mark(), [row(partial(component, 0))]
    if _is_vector(results[0]) and not several and _is_large_block(results[0], point[0]):
        undo()
        return _large_block(s, row, results[0].dtype.size, point[0])
    results[0] = _apart(results[0])
    if (count := len(floats_in(results[0]))) <= _MOST_UNROLLED:
        rows += [row(partial(component, n)) for n in range(1, count)]
    else:
        undo()
        rows = _rows_in_a_loop(s, row, count, values)
    remaining = iter(rows)

    def arranged(result: Term) -> Term:
        """The derivative of a result, with the structure of its tuples."""
        if is_tuple(result):
            return tuple(map(arranged, result))
        own = [derivative_like(b, point, iter(next(remaining))) for _ in floats_in(result)]
        blocks = tuple(_block(s, result, x, [each[n] for each in own], refusal) for n, x in enumerate(point))
        return blocks if several else blocks[0]

    return arranged(results[0])


def _is_vector(term: Term) -> bool:
    return isinstance(term, Tensor) and len(term.dtype.shape) == 1


def _apart(term: Term) -> Term:
    """A term with a scalar for each component, even of a large vector."""
    if isinstance(term, Tensor):
        return Tensor(term.dtype, term.items)
    parts = children_of(term)
    return term if parts is None else with_children(term, [_apart(part) for part in parts])


def _is_large_block(result: Tensor, argument: Term) -> bool:
    if is_number(argument):
        return result.is_large
    return _is_vector(argument) and is_large((result.dtype.size, argument.dtype.size))


def _large_block(s: Scope, row: Row, count: int, argument: Term) -> Term:
    """The derivative of a vector as a whole value, to which each trip of a loop adds a row."""
    b, scalar, shape = s.b, scalar_type(argument), argument.dtype.shape if _is_vector(argument) else ()

    def trip(counter: Value, total: Sequence[Value]) -> list[Value]:
        slope = with_floats(argument, row(lambda result: t.extract(b, whole(b, result), [counter])))
        part = whole(b, slope) if shape else slope.value
        return [t.insert(b, total[0], part, [counter], t.trailing_steps(1 + len(shape), 1), add=True)]

    zeros = t.splat(b, emit(b, 0, scalar), (count, *shape))
    return term_of(b.for_(b.constant(count, i32), [zeros], trip)[0], scalar)


def _rows_in_a_loop(s: Scope, row: Row, count: int, like: Sequence[Value]) -> list[Sequence[Value]]:
    """The gradients of `count` components. Each entry is a sum, which is cheap to differentiate."""
    b, width = s.b, len(like)
    zeros = [b.constant(0.0, value.type) for value in like] * count

    def trip(counter: Value, totals: Sequence[Value]) -> list[Value]:
        picks = [b.op(k.EqOp, counter, b.constant(n, i32)) for n in range(count)]

        def picked(result: Term) -> Value:
            floats = [concretize(b, x) for x in floats_in(_apart(result))]
            dtype = max((x.dtype for x in floats), key=lambda each: each.bits)
            value = emit(b, floats[0], dtype)
            for here, x in zip(picks[1:], floats[1:], strict=True):
                value = b.select(here, emit(b, x, dtype), value)
            return value

        slopes = row(picked)
        terms = (b.select(picks[n // width], slopes[n % width], zero) for n, zero in enumerate(zeros))
        return [b.op(k.AddOp, *pair) for pair in zip(totals, terms, strict=True)]

    entries = b.for_(b.constant(count, i32), zeros, trip)
    return [entries[n * width : (n + 1) * width] for n in range(count)]


def _block(s: Scope, result: Term, argument: Term, gradients: Sequence[Term], refusal: str) -> Term:
    """The derivative of a result by one argument, from the gradient of each of the result's floats."""
    b = s.b
    if _is_float(result):
        return gradients[0]
    if is_number(argument):
        dtypes = [concrete_scalar_type(b, scalar_type(x)) for x in floats_in(result)]
        return derivative_like(b, result, (emit(b, *pair) for pair in zip(gradients, dtypes, strict=True)))
    if _is_vector(result) and _is_vector(argument) and gradients:
        return shaped([x for each in gradients for x in each.items], (len(gradients), argument.dtype.size))
    raise b.error(
        f"{refusal}: no type holds the derivative of {describe(result)} by {describe(argument)}",
        "Differentiate one component at a time. A Hessian by a vector needs a function that returns a float.",
    )


def _differentiable(s: Scope, kind: Kind, term: Term, what: str) -> Term:
    term = read_sequences(s, loaded(s.b, term))
    if _holds_array(term):
        raise s.b.error(
            f"kg.{kind} cannot differentiate by an array, and {what} is or holds one",
            "Pass the elements that the function needs, or use a kg.Tape.",
        )
    if not floats_in(term):
        raise s.b.error(
            f"kg.{kind} cannot differentiate by {what}, which is {describe(term)} and holds no floats",
            "Pass a float, or choose another argument with argnums. It counts `self` unless the method "
            "is bound.",
        )
    return map_floats(term, lambda x: concretize(s.b, x))


def _holds_array(term: Term) -> bool:
    return isinstance(term, ArrayRef) or any(map(_holds_array, children_of(term) or ()))
