"""Python's operators, on numbers, vectors and matrices. Literals are computed here, in full precision."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value
from kerngrad.dialects.types import is_large
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.promotion import (
    NoJoin,
    as_float,
    cast,
    common_type,
    concrete_scalar_type,
    concretize,
    emit,
    join_scalars,
    operate,
    whole,
)
from kerngrad.frontend.tensors import extreme, mapped, stay_whole, term_of
from kerngrad.frontend.terms import (
    ArrayRef,
    Member,
    Scalar,
    Struct,
    Tensor,
    Term,
    Text,
    describe,
    is_literal,
    is_number,
    is_tuple,
    known,
    scalar_type,
)
from kerngrad.language import types
from kerngrad.language.types import ScalarType

_MAX_LITERAL_BITS = 4096
_MAX_MULTIPLIED_POWER = 32


def numeric(b: Emitter, term: Term, what: str) -> Term:
    """An operand of `what`, which must be a number, a vector or a matrix."""
    term = loaded(b, term)
    if is_number(term) or type(term) is Tensor:
        return term
    hint = "Use one of its fields." if isinstance(term, Struct) else "Give it a number instead."
    if isinstance(term, ArrayRef):
        hint = f"Each thread works on elements: index the array, as in {term.name}[i]."
    elif isinstance(term, Member):
        hint = "Use its `.value`."
    elif isinstance(term, str | Text):
        hint = "Build a message with an f-string."
    elif is_tuple(term):
        hint = "Make a vector of it, as in kg.vec3(x, y, z)."
    raise b.error(f"{what} takes numbers, vectors and matrices, not {describe(term)}", hint)


def elementwise(b: Emitter, what: str, function: Callable[..., Term], *operands: Term) -> Term:
    """Apply a function of numbers to each component. A number stands for all components."""
    operands = tuple([numeric(b, x, what) for x in operands])
    tensors = [x.dtype for x in operands if type(x) is Tensor]
    if not tensors:
        return function(*operands)
    if any(x.shape != tensors[0].shape for x in tensors):
        raise b.error(
            f"{what} needs equal shapes, not {' and '.join(map(str, tensors))}",
            "Build one operand again with the shape of the other, as in kg.vec2(v.x, v.y).",
        )
    if (result := mapped(b, function, operands)) is not None:
        return result
    columns = [x.items if type(x) is Tensor else [x] * tensors[0].size for x in operands]
    items = tuple([concretize(b, function(*row)) for row in zip(*columns, strict=True)])
    return Tensor(tensors[-1].of(items[0].dtype), items)


def arithmetic_type(b: Emitter, *numbers: Term) -> ScalarType:
    """The `common_type` of some numbers, with booleans counting as integers."""
    dtype = common_type(b, numbers)
    return types.i32 if dtype.kind == "b" else dtype


def on_floats(b: Emitter, function: Callable[..., Any], *literals: Term) -> Any:
    """A NumPy function of literals, for which a domain error gives NaN or an infinity."""
    if any(type(x) is int and abs(x) >= 2**1023 for x in literals):
        raise b.error("the integer is too large to be a float", "Use a smaller number, or math.inf.")
    with np.errstate(all="ignore"):
        return np.asarray(function(*map(np.float64, literals))).item()


class Operator(NamedTuple):
    symbol: str
    python: Callable[[Any, Any], Any]
    op: type[k.ElementwiseOp]
    rule: Callable[[Emitter, "Operator", Term, Term], Term]
    method: str
    """The stem of the special method by which a struct overloads the operator."""


def _plain(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    return operate(b, how.op, arithmetic_type(b, x, y), x, y)


def _product(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    return _multiply(b, arithmetic_type(b, x, y), x, y)


def _multiply(b: Emitter, dtype: ScalarType, x: Term, y: Term) -> Scalar:
    first, second = known(x), known(y)
    if (
        dtype.kind == "i"
        and first is not None
        and second is not None
        and not dtype.holds(int(first * second))
    ):
        # The builder would fold and wrap the product before `widen-products` sees if it becomes a float.
        return Scalar(dtype, b.make(k.MulOp, [emit(b, x, dtype), emit(b, y, dtype)], [ir_type(dtype)])[0])
    return operate(b, k.MulOp, dtype, x, y)


def _divide(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    # Integers become floats one by one, so neither their signs nor their widths need agree.
    integers = [n for n in map(scalar_type, (x, y)) if n.kind != "f"]
    if len(integers) == 2:
        x, y = (cast(b, n, as_float(b, scalar_type(n))) for n in (x, y))
    return operate(b, how.op, as_float(b, common_type(b, (x, y))), x, y)


def _floor_divide(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    dtype = arithmetic_type(b, x, y)
    if dtype.kind != "f":
        b.check(operate(b, k.NeOp, dtype, y, 0).value, "kernel", "integer division or modulo by zero")
    return operate(b, how.op, dtype, x, y)


def require_integers(b: Emitter, symbol: str, *numbers: Term) -> None:
    for number in numbers:
        if scalar_type(number).kind == "f":
            raise b.error(
                f"`{symbol}` takes integers, not {describe(number)}",
                b.cast_hint("int(x) gives a float's whole part, and kg.bit_cast(x, kg.u32) its bits."),
            )


def _bitwise(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    require_integers(b, how.symbol, x, y)
    return operate(b, how.op, common_type(b, (x, y)), x, y)


def _shift(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    require_integers(b, how.symbol, x, y)
    if scalar_type(y).kind == "i":
        natural = y >= 0 if is_literal(y) else operate(b, k.LeOp, y.dtype, 0, y)
        b.check(emit(b, natural, types.bool_), "kernel", "a shift count is negative")
    if is_literal(y):
        y = y if 0 <= y < 64 else 64
    try:
        join_scalars(b, scalar_type(x), scalar_type(y))
    except NoJoin:
        # The amount is only a count, so its sign need not match. It must not wrap into range, though.
        small = operate(b, k.InRangeOp, y.dtype, y, 64)
        y = cast(b, select(b, small, y, 64), x.dtype)
    return operate(b, how.op, arithmetic_type(b, x, y), x, y)


def power(b: Emitter, x: Term, y: Term, floats: bool = False) -> Term:
    """`x ** y`. A small whole exponent becomes multiplications, which have a slope at any base."""
    dtype, exponent = arithmetic_type(b, x, y), known(y)
    if floats or (exponent is not None and exponent < 0):
        dtype = as_float(b, dtype)
    base = cast(b, x, dtype)
    if exponent is not None and abs(exponent) <= _MAX_MULTIPLIED_POWER and exponent % 1 == 0:
        product = _multiplied(b, base, abs(int(exponent)))
        if exponent >= 0:
            return product
        value = operate(b, k.DivOp, dtype, 1, product)
        if exponent == -1 or known(value) is not None:
            return value
        # `value` rounds best, but its derivative holds the square of the product, which may overflow.
        in_range = _multiplied(b, operate(b, k.DivOp, dtype, 1, base), -int(exponent))
        return operate(b, k.RecordedOp, dtype, in_range, value)
    if exponent == 0.5:
        # Unlike a square root, a power is positive at -0 and at minus infinity.
        lowest = operate(b, k.EqOp, dtype, base, -math.inf)
        base = operate(b, k.AddOp, dtype, base, 0.0)
        return operate(b, k.SqrtOp, dtype, select(b, lowest, math.inf, base))
    if dtype.kind == "f":
        return operate(b, k.PowOp, dtype, base, y)
    return Scalar(dtype, _integer_power(b, base.value, emit(b, y, dtype), dtype))


def _multiplied(b: Emitter, base: Scalar, exponent: int) -> Scalar:
    """A power by repeated squaring."""
    product = cast(b, 1, base.dtype)
    for bit in f"{exponent:b}":
        product = _multiply(b, base.dtype, product, product)
        product = _multiply(b, base.dtype, product, base) if bit == "1" else product
    return product


def _integer_power(b: Emitter, base: Value, exponent: Value, dtype: ScalarType) -> Value:
    zero, one = (b.constant(n, ir_type(dtype)) for n in (0, 1))
    message = "an integer cannot be raised to the negative power {}; make the base a float"
    b.check(b.op(k.LeOp, zero, exponent), "kernel", message, [exponent])

    def square(_: Value, carried: Sequence[Value]) -> list[Value]:
        product, factor, bits = carried
        odd, rest = b.op(k.NeOp, b.op(k.AndOp, bits, one), zero), b.op(k.ShrOp, bits, one)
        product = b.select(odd, b.op(k.MulOp, product, factor), product)
        return [b.op(k.NeOp, rest, zero), product, b.op(k.MulOp, factor, factor), rest]

    return b.loop(emit(b, dtype.bits, types.i32), [one, base, exponent], square)[0]


BINARY: dict[type[ast.operator], Operator] = {
    ast.Add: Operator("+", operator.add, k.AddOp, _plain, "add"),
    ast.Sub: Operator("-", operator.sub, k.SubOp, _plain, "sub"),
    ast.Mult: Operator("*", operator.mul, k.MulOp, _product, "mul"),
    ast.Div: Operator("/", operator.truediv, k.DivOp, _divide, "truediv"),
    ast.FloorDiv: Operator("//", operator.floordiv, k.FloorDivOp, _floor_divide, "floordiv"),
    ast.Mod: Operator("%", operator.mod, k.ModOp, _floor_divide, "mod"),
    ast.Pow: Operator("**", operator.pow, k.PowOp, lambda b, _, x, y: power(b, x, y), "pow"),
    ast.BitAnd: Operator("&", operator.and_, k.AndOp, _bitwise, "and"),
    ast.BitOr: Operator("|", operator.or_, k.OrOp, _bitwise, "or"),
    ast.BitXor: Operator("^", operator.xor, k.XorOp, _bitwise, "xor"),
    ast.LShift: Operator("<<", operator.lshift, k.ShlOp, _shift, "lshift"),
    ast.RShift: Operator(">>", operator.rshift, k.ShrOp, _shift, "rshift"),
}


def _on_numbers(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    if is_literal(x) and is_literal(y) and (result := _on_literals(b, how, x, y)) is not None:
        return result
    return how.rule(b, how, x, y)


def _on_literals(b: Emitter, how: Operator, x: Term, y: Term) -> Term:
    """An operator on two literals, or None if Python raises. That is no error yet: the code may never run."""
    if float in (type(x), type(y)) or how.symbol == "/" or (how.symbol == "**" and y < 0):
        return on_floats(b, how.python, x, y) if "f" in how.op.KINDS else None
    growth = {"**": (abs(x).bit_length() - 1) * y, "<<": y if x else 0, "*": x.bit_length() + y.bit_length()}
    if growth.get(how.symbol, 0) > _MAX_LITERAL_BITS:
        raise b.error(
            "the integer is too large for any type", "Use a smaller number, or compute with floats."
        )
    try:
        return how.python(x, y)
    except (ZeroDivisionError, ValueError, OverflowError):
        return None


def binary(b: Emitter, kind: type[ast.operator], x: Term, y: Term) -> Term:
    """Apply a binary operator to each component, or for `@` take the matrix product."""
    if kind is ast.MatMult:
        return _matrix_product(b, numeric(b, x, "`@`"), numeric(b, y, "`@`"))
    how = BINARY[kind]
    return elementwise(b, f"`{how.symbol}`", partial(_on_numbers, b, how), x, y)


def _matrix_product(b: Emitter, x: Term, y: Term) -> Term:
    if type(x) is not Tensor or type(y) is not Tensor:
        raise b.error(f"`@` takes vectors and matrices, not {describe(x)} and {describe(y)}", "Scale with *.")
    (*rows, inner), (depth, *columns) = x.dtype.shape, y.dtype.shape
    if inner != depth:
        raise b.error(
            f"the shapes do not match for `@`: {x.dtype.shape} and {y.dtype.shape}",
            "The last extent on the left must be the first on the right; kg.transpose swaps them.",
        )
    dtype, width = arithmetic_type(b, x, y), y.dtype.size // depth
    if stay_whole(x, y) or is_large((*rows, *columns)):
        return term_of(t.matmul(b, whole(b, x, dtype), whole(b, y, dtype)), dtype)
    items = []
    for row in range(0, x.dtype.size, inner):
        for column in range(width):
            pairs = zip(x.items[row : row + inner], y.items[column::width], strict=True)
            products = (operate(b, k.MulOp, dtype, p, q) for p, q in pairs)
            items.append(reduce(partial(operate, b, k.AddOp, dtype), products))
    return shaped(items, (*rows, *columns))


def shaped(items: Sequence[Scalar], shape: tuple[int, ...]) -> Term:
    """The number, vector or matrix with these components."""
    if not shape:
        return items[0]
    return Tensor(
        types.tensor_type("vector" if len(shape) == 1 else "matrix", shape, items[0].dtype), tuple(items)
    )


def unary(b: Emitter, kind: type[ast.unaryop], term: Term) -> Term:
    """Apply `+`, `-` or `~` to each component."""

    def apply(x: Term) -> Term:
        if kind is ast.Invert:
            require_integers(b, "~", x)
            if type(x) is int:
                return ~x
            result = operate(b, k.NotOp, common_type(b, [x]), x)
            # Python has no vectors of booleans to disagree about.
            return replace(result, inverted=result.dtype.kind == "b" and type(term) is not Tensor)
        if is_literal(x):
            return -x if kind is ast.USub else +x
        dtype = arithmetic_type(b, x)
        return operate(b, k.NegOp, dtype, x) if kind is ast.USub else cast(b, x, dtype)

    return elementwise(b, "`~`" if kind is ast.Invert else "a sign", apply, term)


COMPARISONS: dict[type[ast.cmpop], tuple[str, Callable[[Any, Any], Any], type[k.ElementwiseOp]]] = {
    ast.Eq: ("==", operator.eq, k.EqOp),
    ast.NotEq: ("!=", operator.ne, k.NeOp),
    ast.Lt: ("<", operator.lt, k.LtOp),
    ast.LtE: ("<=", operator.le, k.LeOp),
    ast.Gt: (">", operator.gt, k.LtOp),
    ast.GtE: (">=", operator.ge, k.LeOp),
}


def compare(b: Emitter, kind: type[ast.cmpop], left: Term, right: Term) -> Term:
    symbol, python, op = COMPARISONS[kind]

    def apply(x: Term, y: Term) -> Term:
        if is_literal(x) and is_literal(y):
            return python(x, y)
        return operate(b, op, common_type(b, (x, y)), *((y, x) if ">" in symbol else (x, y)))

    return elementwise(b, f"`{symbol}`", apply, left, right)


def truth(b: Emitter, number: Term) -> Term:
    """Whether a number is not zero: a Python bool if that is known."""
    if (value := known(number)) is not None:
        return bool(value)
    return cast(b, number, types.bool_)


def negation(b: Emitter, flag: Term) -> Term:
    return not flag if type(flag) is bool else operate(b, k.NotOp, types.bool_, flag)


def all_of(b: Emitter, flags: Sequence[Term]) -> Term:
    return truth(b, reduce(partial(binary, b, ast.BitAnd), flags, True))


def any_of(b: Emitter, flags: Sequence[Term]) -> Term:
    return truth(b, reduce(partial(binary, b, ast.BitOr), flags, False))


def reduced_flags(b: Emitter, flags: Tensor, every: bool) -> Term:
    """Whether `every` component of a vector or a matrix of booleans is true, or else whether any is."""
    if flags.is_large:
        return extreme(b, flags, "min" if every else "max")
    return (all_of if every else any_of)(b, flags.items)


def select(b: Emitter, condition: Term, x: Term, y: Term) -> Term:
    """`x if condition else y` for two numbers, without a branch. A choice between weak numbers is weak."""
    dtype, condition = common_type(b, (x, y)), truth(b, condition)
    if type(condition) is bool and is_literal(x) and is_literal(y):
        return (float if dtype.kind == "f" else int if dtype.kind != "b" else bool)(x if condition else y)
    value = b.select(emit(b, condition, types.bool_), emit(b, x, dtype), emit(b, y, dtype))
    return Scalar(dtype, value, chosen=concrete_scalar_type(b, dtype) is not dtype)
