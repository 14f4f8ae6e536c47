"""`kg.grad` in a kernel, and calls of what it gives. See `dialects/kernel/gradient.py`."""

from typing import cast

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import producer
from kerngrad.dialects.locations import frames
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.captures import literal
from kerngrad.frontend.intrinsics import rule
from kerngrad.frontend.operands import derivative_like, floats_in, map_floats, read_sequences, with_floats
from kerngrad.frontend.promotion import concretize
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import ArrayRef, Method, Term, describe, is_number, scalar_type
from kerngrad.frontend.treedefs import children_of
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.gradient import Gradient, grad


@rule(grad)
def _grad(s: Scope, f: Term, argnums: Term = 0) -> Term:
    """`kg.grad(f)` in a kernel. The host makes the `Gradient`, in a capture that each launch repeats."""
    function = f.function if isinstance(f, Method) else f
    if not isinstance(function, Host) or function.path is None:
        raise s.b.error(
            f"kg.grad takes a @kg.func or a built-in, not {describe(f)}", "Write it as kg.grad(f)(x)."
        )
    if (numbers := literal(argnums)) is None:
        raise s.b.error("argnums must be known at compile time", "Use a literal, or kg.static(...).")
    capture = "gradient_of({}, {}, True)" if isinstance(f, Method) else "grad({}, {})"
    made = s.captures.read(capture.format(function.path, numbers), "kg.grad(...)")
    return Method(made, f.owner) if isinstance(f, Method) else s.captures.term(made, "kg.grad(...)")


def call(s: Scope, arguments: dict[str, Term]) -> Term:
    """Emit a call of the gradient that is the scope's function."""
    b, gradient = s.b, cast(Gradient, s.function.value)
    name, positional = gradient.function.name, gradient.by_position(arguments)
    try:
        chosen = gradient.chosen(list(positional))
    except ValueError as error:
        raise b.error(str(error), "Count the positional arguments from 0.") from None
    point = tuple(_differentiable(s, positional[each], f"argument `{each}` of {name}()") for each in chosen)
    values = [x.value for x in floats_in(point)]
    types = [value.type for value in values]
    variables = b.make(k.GradBeginOp, values, types)
    positional.update(zip(chosen, with_floats(point, variables), strict=True))

    by_name = {n: x for n, x in arguments.items() if _is_keyword_only(gradient, n)}
    function = s.captures.attribute(s.function, "function", name)
    result = loaded(b, s.call(function, list(positional.values()), by_name))
    if not is_number(result) or scalar_type(result).kind != "f":
        raise b.error(
            f"kg.grad needs a function that returns one float, but {name}() returns {describe(result)}",
            "Differentiate one component, or a sum of them, in a function of its own.",
        )
    slopes = b.make(k.GradientOp, [concretize(b, result).value, *variables], types)
    for op in cast(k.GradientOp, producer(slopes[0])).impurities():
        what = "draws a random number" if type(op) is k.RandomOp else "writes to an array"
        raise CompileError(
            f"kg.grad cannot differentiate {name}(), which {what}",
            frames(op.location),
            "Do that in the caller: pass in what is drawn, and write what is returned.",
        )
    results = derivative_like(b, point, iter(slopes))
    return results if isinstance(gradient.argnums, tuple) else results[0]


def _is_keyword_only(gradient: Gradient, name: str) -> bool:
    parameter = gradient.signature.parameters[name]
    return parameter.kind is parameter.KEYWORD_ONLY


def _differentiable(s: Scope, term: Term, what: str) -> Term:
    term = read_sequences(s, loaded(s.b, term))
    if _holds_array(term):
        raise s.b.error(
            f"kg.grad cannot differentiate by an array, and {what} is or holds one",
            "Pass the elements that the function needs, or use a kg.Tape.",
        )
    if not floats_in(term):
        raise s.b.error(
            f"kg.grad cannot differentiate by {what}, which is {describe(term)} and holds no floats",
            "Pass a float, or choose another argument with argnums. It counts `self` unless the method "
            "is bound.",
        )
    return map_floats(term, lambda x: concretize(s.b, x))


def _holds_array(term: Term) -> bool:
    return isinstance(term, ArrayRef) or any(map(_holds_array, children_of(term) or ()))
