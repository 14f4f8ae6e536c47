"""The rules of the built-ins that `language/intrinsics.py` declares.

A rule takes the scope and the terms of the arguments, and gives the term of the result.
"""

import ast
import builtins
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import string_attr
from kerngrad.frontend import arrays, constructors, operators, tensors
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.expressions import named_type, truth
from kerngrad.frontend.operators import arithmetic_type, elementwise, on_floats, select
from kerngrad.frontend.places import spread
from kerngrad.frontend.promotion import (
    as_float,
    cast,
    cast_tensor,
    common_type,
    convert,
    emit,
    operate,
    whole,
)
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import (
    ArrayRef,
    Composite,
    Member,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    Unusable,
    Weak,
    describe,
    is_literal,
    is_tuple,
    scalar_type,
)
from kerngrad.frontend.treedefs import choose
from kerngrad.language import intrinsics as kg
from kerngrad.language import types
from kerngrad.language.types import ScalarType, StructType, TensorType

Rule = Callable[..., Term]
RULES: dict[object, Rule] = {}
"""The rule of each built-in, by the object that the user calls."""
REDUCTIONS: dict[object, Rule] = {}
"""The rules that `sum`, `min` and their kin have for what takes a loop, such as a generator or an array."""


def rule(*callees: object) -> Callable[[Rule], Rule]:
    """A decorator that registers a function as the rule of these built-ins."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(callees, function))
        return function

    return register


@rule(kg.tid)
def _tid(s: Scope) -> Term:
    indices = tuple(Scalar(types.i32, s.b.thread_id(axis)) for axis in range(s.b.rank))
    return indices if len(indices) > 1 else indices[0]


def _draw(kind: str, s: Scope) -> Term:
    (value,) = s.b.make(k.RandomOp, (), [ir_type(s.b.float)], {"kind": string_attr(kind)})
    return Scalar(s.b.float, value)


rule(kg.random)(partial(_draw, "uniform"))
rule(kg.randn)(partial(_draw, "normal"))
rule(kg.components)(constructors.components)


# Floats


def _float_function(intrinsic: kg.Intrinsic, op: type[k.ElementwiseOp], s: Scope, *operands: Term) -> Term:
    b = s.b

    def apply(*numbers: Term) -> Term:
        if all(map(is_literal, numbers)):
            return on_floats(b, intrinsic.host, *numbers)
        if op is k.PowOp:
            return operators.power(b, numbers[0], numbers[1], floats=True)
        return operate(b, op, as_float(b, common_type(b, numbers)), *numbers)

    return elementwise(b, f"{intrinsic.name}()", apply, *operands)


def _register_float_functions() -> None:
    ops: dict[str, Any] = {op.name: op for op in k.Kernel.operations}
    tests: list[Any] = [kg.isnan, kg.isinf, kg.isfinite, kg.signbit]
    for intrinsic in [*tests, *(x for x in vars(kg).values() if isinstance(x, kg.MathFunction))]:
        RULES[intrinsic] = partial(_float_function, intrinsic, ops[f"kernel.{intrinsic.name}"])


_register_float_functions()


# Any numbers


@rule(kg.abs, builtins.abs)
def _abs(s: Scope, x: Term) -> Term:
    def apply(n: Term) -> Term:
        return abs(n) if is_literal(n) else operate(s.b, k.AbsOp, arithmetic_type(s.b, n), n)

    return elementwise(s.b, "abs()", apply, x)


@rule(kg.widened)
def _widened(s: Scope, x: Term) -> Term:
    if isinstance(x := arrays.loaded(s.b, x), Tensor):
        return cast_tensor(s.b, x, x.dtype.of(types.i32)) if x.dtype.scalar.bits < 32 else x
    items = constructors.components(s, x)
    return tuple(cast(s.b, n, types.i32) if scalar_type(n).bits < 32 else n for n in items)


@rule(kg.wrapping_sum)
def _wrapping_sum(s: Scope, x: Term) -> Term:
    b = s.b
    if isinstance(x, Tensor) and tensors.stay_whole(x):
        return Scalar(dtype := arithmetic_type(b, x), t.total(b, whole(b, x, dtype)))
    first, *rest = constructors.components(s, x)
    return reduce(partial(operators.binary, b, ast.Add), rest, operators.unary(b, ast.UAdd, first))


rule(kg.is_large)(lambda s, x: isinstance(x, Tensor) and x.is_large)


@rule(kg.diagonal)
def _diagonal(s: Scope, x: Tensor) -> Term:
    b, n, scalar = s.b, min(x.dtype.shape), x.dtype.scalar
    if len(x.dtype.shape) == 2:
        return tensors.term_of(t.extract(b, whole(b, x), (), t.DIAGONAL, (n,)), scalar)
    zeros = t.splat(b, emit(b, 0, scalar), (n, n))
    return tensors.term_of(t.insert(b, zeros, whole(b, x), (), t.DIAGONAL), scalar)


@rule(kg.sign)
def _sign(s: Scope, x: Term) -> Term:
    b = s.b

    def apply(n: Term) -> Term:
        if is_literal(n):
            return type(+n)((n > 0) - (n < 0)) if n == n else n
        n = cast(b, n, dtype := arithmetic_type(b, n))
        rest = _detach(s, n)  # a zero or a NaN
        if dtype.kind != "u":
            rest = select(b, operate(b, k.LtOp, dtype, n, 0), -1, rest)
        return select(b, operate(b, k.LtOp, dtype, 0, n), 1, rest)

    return elementwise(b, "sign()", apply, x)


def _split(b: Emitter, op: type[k.ElementwiseOp], dtype: ScalarType, x: Term, y: Term) -> Scalar:
    """The minimum or the maximum of two floats, with half of a tie for each."""
    operands = [emit(b, number, dtype) for number in (x, y, 0.5)]
    if None not in map(k.constant_value, operands):
        return Scalar(dtype, b.op(op, *operands[:2]))
    # Made without CSE, since `ties.py` may yet break the tie of one of two equal ops.
    splitting = k.SplitMinOp if op is k.MinOp else k.SplitMaxOp
    made = splitting.create(operands=operands, result_types=[operands[0].type], location=b.location)
    return Scalar(dtype, b.insert(made).output)


def _extreme(python: Callable[..., Any], op: type[k.ElementwiseOp], s: Scope, *operands: Term) -> Term:
    """The rule of min and max. Two operands split a tie. Any other number is a reduction, with one winner."""
    b, is_pair = s.b, len(operands) == 2

    def apply(x: Term, y: Term) -> Term:
        if is_literal(x) and is_literal(y):
            return select(b, python(x, y) is x, x, y)
        if (dtype := common_type(b, (x, y))).kind == "b":
            return operate(b, k.AndOp if python is min else k.OrOp, dtype, x, y)
        return _split(b, op, dtype, x, y) if is_pair and dtype.kind == "f" else operate(b, op, dtype, x, y)

    if len(operands) == 1 and isinstance(only := arrays.loaded(b, operands[0]), Tensor):
        if only.is_large:
            return tensors.extreme(b, only, python.__name__)
        operands = (only,)
    operands = constructors.components(s, operands) if len(operands) == 1 else operands
    if not operands:
        raise b.error(
            f"{python.__name__}() needs at least one number", "Pass several numbers, or one vector or tuple."
        )
    return reduce(partial(elementwise, b, f"{python.__name__}()", apply), operands)


rule(kg.min, builtins.min)(partial(_extreme, min, k.MinOp))
rule(kg.max, builtins.max)(partial(_extreme, max, k.MaxOp))
rule(kg.cw_mul)(lambda s, x, y: operators.binary(s.b, ast.Mult, x, y))
rule(kg.cw_div)(lambda s, x, y: operators.binary(s.b, ast.Div, x, y))


@rule(kg.where)
def _where(s: Scope, condition: Term, x: Term, y: Term) -> Term:
    b = s.b
    if not (isinstance(x, Struct | Composite) or is_tuple(x)):
        return elementwise(b, "where()", partial(select, b), condition, x, y)
    result = choose(b, cast(b, truth(s, condition), types.bool_).value, x, y)
    if isinstance(result, Unusable):
        raise b.error(
            f"where() cannot choose between {describe(x)} and {describe(y)}", "Give both sides the same type."
        )
    return result


@rule(kg.bit_cast)
def _bit_cast(s: Scope, x: Term, dtype: Term) -> Term:
    b, named = s.b, named_type(s, dtype)
    if named is None or isinstance(named, StructType):
        raise b.error(
            f"bit_cast() needs a type such as kg.u32, not {describe(dtype)}",
            "Name a scalar type of the same width; it applies to each component of a vector.",
        )
    target = named.leaves[0].scalar

    def apply(n: Term) -> Term:
        source = scalar_type(n)
        if isinstance(source, Weak) and target.bits >= (32 if source.kind == "f" else 8):
            kind = "u" if type(n) is int and n > 0 else source.kind
            source = types.scalar_named(f"{kind}{target.bits}")
        if source.bits != target.bits:
            raise b.error(
                f"bit_cast() needs equal widths, but {source} and {target} differ",
                b.cast_hint(
                    "Cast the value to a type of that width first, as in kg.bit_cast(kg.f32(x), kg.u32)."
                ),
            )
        return Scalar(target, b.bit_cast(cast(b, n, source).value, ir_type(target)))

    result = elementwise(b, "bit_cast()", apply, x)
    return convert(b, result, named, "the result") if isinstance(named, TensorType) else result


@rule(kg.detach)
def _detach(s: Scope, x: Term) -> Term:
    if is_tuple(x):
        return tuple(_detach(s, item) for item in x)
    if isinstance(x, Record):
        return x.with_fields({name: _detach(s, field) for name, field in x.fields.items()})
    if isinstance(x := arrays.loaded(s.b, x), Member):
        return x
    if isinstance(x, Struct):
        return Struct(x.dtype, {name: _detach(s, field) for name, field in x.fields.items()})

    def apply(n: Term) -> Term:
        return n if is_literal(n) or n.dtype.kind == "b" else operate(s.b, k.DetachOp, n.dtype, n)

    return elementwise(s.b, "detach()", apply, x)


# Atomics


def _atomic(name: str, s: Scope, array: Term, *rest: Term) -> Term:
    b, count, kind = s.b, 2 if name == "cas" else 1, "add" if name == "sub" else name
    if not isinstance(array, ArrayRef) or len(rest) < count:
        raise b.error(
            f"atomic_{name}() takes an array, its indices, and {'two values' if count == 2 else 'a value'}",
            f"Write it as kg.atomic_{name}(a, i, ...), not with a[i].",
        )
    element = arrays.index(b, array, spread(rest[:-count]))
    arrays.require_element(b, element)
    dtype = element.stored
    if isinstance(dtype, StructType) or dtype.leaves[0].scalar.kind not in k.ATOMIC_KINDS[kind]:
        raise b.error(
            f"atomic_{name}() does not work on an array of {dtype}",
            "The bit operations take arrays of integers, and the others arrays of numbers.",
        )
    operands = [arrays.stored_values(b, element, term) for term in rest[-count:]]
    if name == "sub":
        operands = [[b.op(k.NegOp, value) for value in operands[0]]]
    return arrays.atomic(b, kind, element, operands)


RULES.update({getattr(kg, f"atomic_{name}"): partial(_atomic, name) for name in ("sub", *k.ATOMIC_KINDS)})
