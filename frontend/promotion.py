"""Type promotion: the join of two types, and conversions between types.

A Python number has a weak type, as in JAX: it takes the type of whatever it meets. One that meets nothing is
*concretized*, to `float` or i32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, producer
from kerngrad.dialects.types import is_large, shape_of, tensor_type
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.terms import (
    WEAK_FLOAT,
    WEAK_INT,
    ArrayRef,
    Member,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    TermType,
    Weak,
    aliased,
    decayed,
    describe,
    describe_type,
    is_literal,
    is_narrow,
    is_number,
    is_tuple,
    scalar_type,
)
from kerngrad.language import types
from kerngrad.language.types import ArrayOf, DType, EnumType, ScalarType, StructType, TensorType


class NoJoin(Exception):
    """Two types have no common type to promote to."""


def concrete_scalar_type(b: Emitter, dtype: ScalarType) -> ScalarType:
    """The default type for a weak one: `float` or i32. Any other type is kept."""
    return b.float if dtype is WEAK_FLOAT else types.i32 if dtype is WEAK_INT else dtype


def concrete_type(b: Emitter, dtype: TermType) -> TermType:
    """`dtype` with each weak type in it replaced by its default type."""
    if isinstance(dtype, tuple):
        return tuple(concrete_type(b, part) for part in dtype)
    return concrete_scalar_type(b, dtype) if isinstance(dtype, ScalarType) else dtype


def same_type(x: TermType, y: TermType) -> bool:
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(same_type, x, y))
    return x is y


def join_scalars(b: Emitter, x: ScalarType, y: ScalarType) -> ScalarType:
    if x is y:
        return x
    if isinstance(x, Weak) and isinstance(y, Weak):
        return WEAK_FLOAT
    if isinstance(x, Weak) or isinstance(y, Weak):
        weak, strong = (x, y) if isinstance(x, Weak) else (y, x)
        return (
            strong if strong.kind in ("f" if weak is WEAK_FLOAT else "fiu") else concrete_scalar_type(b, weak)
        )
    narrow, wide = sorted((x, y), key=lambda t: (t.kind == "f", t.bits, t.kind == "u"))
    if narrow.kind == "i" and wide.kind == "u":
        raise NoJoin
    return wide


def join(b: Emitter, x: TermType, y: TermType) -> TermType:
    """The narrowest type that both x and y convert to. Raises `NoJoin` if there is none."""
    if x is y or x is None or y is None:
        return y if x is None else x
    if isinstance(x, EnumType) or isinstance(y, EnumType):
        if getattr(x, "key", None) == getattr(y, "key", None):
            return x
        x, y = (WEAK_INT if isinstance(t, EnumType) and t.is_integer else t for t in (x, y))
        if isinstance(x, EnumType) or isinstance(y, EnumType):
            raise NoJoin
    if isinstance(x, ScalarType) and isinstance(y, ScalarType):
        return join_scalars(b, x, y)
    if isinstance(x, TensorType) and isinstance(y, TensorType) and x.shape == y.shape:
        return (y if y.kind == "quat" else x).of(join_scalars(b, x.scalar, y.scalar))
    if isinstance(x, StructType) and isinstance(y, StructType) and x.generic.key == y.generic.key:
        return x if x is x.generic.pin(types.f64) else y
    if isinstance(x, tuple) and isinstance(y, tuple) and len(x) == len(y):
        return tuple(join(b, p, q) for p, q in zip(x, y, strict=True))
    raise NoJoin


def common_type(b: Emitter, numbers: Sequence[Term]) -> ScalarType:
    """The type in which an operation on these numbers is done."""
    dtypes = [scalar_type(number) for number in numbers]
    try:
        dtype = reduce(lambda x, y: join_scalars(b, x, y), dtypes)
    except NoJoin:
        raise b.error(
            f"signed and unsigned integers do not mix: {' and '.join(map(str, dtypes))}",
            b.cast_hint("Cast one of them, as in kg.u32(x) or kg.i64(x)."),
        ) from None
    if chosen := [x for x in numbers if type(x) is Scalar and x.chosen]:
        return widened_to_fit(b, at_least_i32(concrete_scalar_type(b, dtype)), chosen)
    b.narrowings += is_narrow(dtype) and any(t is WEAK_INT for t in dtypes)
    return dtype


def at_least_i32(dtype: ScalarType) -> ScalarType:
    return types.i32 if is_narrow(dtype) else dtype


def widened_to_fit(b: Emitter, dtype: ScalarType, numbers: Sequence[Term]) -> ScalarType:
    """`dtype`, or i64 if one of these weak integers may be a literal that does not fit `dtype`."""
    if dtype.kind not in "iu":
        return dtype
    weak = [x.value for x in numbers if type(x) is Scalar and x.dtype is WEAK_INT]
    values = list(_alternatives(weak))
    literals = [int(n) for n in map(k.constant_value, values) if n is not None]
    if dtype.bits < 64 and not all(map(dtype.holds, literals)):
        return types.i64
    for number in (*literals, *(Scalar(WEAK_INT, value) for value in values if value in b.int_conversions)):
        emit(b, number, dtype)  # for its check that the number fits
    return dtype


def _alternatives(values: Sequence[Value]) -> Iterator[Value]:
    """The values that these may equal, found by looking through selects and the results of branches."""
    pending, seen = list(values), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if type(op := producer(value)) is k.SelectOp:
            pending += op.inputs[1:]
        elif type(op) is k.IfOp:
            pending += [k.yielded(block)[op.outputs.index(value)] for block in op.blocks]
        else:
            yield value


def as_float(b: Emitter, dtype: ScalarType) -> ScalarType:
    """The type that holds a number of this type where a float is needed."""
    return dtype if dtype.kind == "f" else WEAK_FLOAT if dtype is WEAK_INT else b.float


def emit(b: Emitter, number: Term, dtype: ScalarType) -> Value:
    """A number as an IR value of any type. A literal that does not fit is an error."""
    if type(number) is Scalar:
        if number.inverted and dtype.kind != "b":
            raise b.error(
                "`~` of a boolean is used as a number here, on which Python and NumPy disagree",
                "Write `not b` for 0 or 1, or ~int(b) for -1 or -2.",
            )
        if number.dtype is WEAK_INT and dtype.kind in "iu" and number.value in b.int_conversions:
            b.int_conversions[number.value].append(dtype)
        return number.value if number.dtype is dtype else b.convert(number.value, ir_type(dtype))
    if type(number) is float and dtype.kind in "iu":
        number = int(dtype(number)) if not isinstance(dtype, Weak) else int(types.i64(number))
    if type(number) is int and not (dtype.holds(number) if dtype.kind in "iu" else abs(number) < 2**1023):
        shown = number if abs(number) < 10**40 else "the integer"
        raise b.error(
            f"{shown} does not fit in {dtype.held if isinstance(dtype, Weak) else dtype}",
            "Give it a type that holds it, as in kg.i64(...) or kg.u32(...), or make it a float.",
        )
    return b.constant(number, ir_type(dtype))


def cast(b: Emitter, number: Term, dtype: ScalarType) -> Scalar:
    """A number in another type, by the rules of an explicit cast."""
    if type(number) is Scalar and number.dtype is dtype:
        return number
    chosen = isinstance(dtype, Weak) and type(number) is Scalar and number.chosen
    return Scalar(dtype, emit(b, number, dtype), chosen=chosen)


def cast_tensor(b: Emitter, tensor: Tensor, dtype: TensorType) -> Tensor:
    """A vector or a matrix in another type of the same shape, by the rules of an explicit cast."""
    if tensor.value is not None and (tensor.is_large or tensor.dtype.scalar is dtype.scalar):
        return Tensor(dtype, value=whole(b, tensor, dtype.scalar))
    return Tensor(dtype, tuple(cast(b, item, dtype.scalar) for item in tensor.items))


def whole(b: Emitter, tensor: Tensor, scalar: ScalarType | None = None) -> Value:
    """A vector or a matrix as one IR value, with its components cast to `scalar` if that is given."""
    value = tensor.value or t.pack(b, [item.value for item in tensor.items], tensor.dtype.shape)
    return value if scalar is None else b.convert(value, tensor_type(ir_type(scalar), tensor.dtype.shape))


def concretize(b: Emitter, number: Term) -> Scalar:
    """A number as a `Scalar`, in its default type if it is weak."""
    return cast(b, number, concrete_scalar_type(b, scalar_type(number)))


def convert(b: Emitter, term: Term, dtype: TermType, what: str = "the value") -> Term:
    """`term` as a `dtype`, by the rules of a store. `what` names the destination in an error."""
    if dtype is None or (isinstance(term, Scalar | Tensor | Struct) and term.dtype is dtype):
        return term
    if isinstance(dtype, EnumType):
        return _convert_member(b, term, dtype, what)
    if type(term) is Member or type(term) is Record:
        term = term.children[1:] if type(term) is Record and term.is_tuple else decayed(term)
    if isinstance(dtype, ScalarType) and is_number(term):
        return _convert_number(b, term, dtype, what)
    if isinstance(dtype, TensorType):
        if isinstance(term, Tensor) and term.dtype.shape == dtype.shape:
            convert(b, cast(b, 0, term.dtype.scalar), dtype.scalar, what)  # for its refusal
            return cast_tensor(b, term, dtype)
        if is_tuple(term) and (len(term),) == dtype.shape:
            return Tensor(
                dtype, tuple(cast(b, convert(b, x, dtype.scalar, what), dtype.scalar) for x in term)
            )
    if isinstance(dtype, StructType) and isinstance(term, Struct):
        if term.dtype.generic.key == dtype.generic.key:
            fields = dtype.fields.items()
            return Struct(dtype, {n: convert_field(b, term.fields[n], x, what) for n, x in fields})
    elif isinstance(dtype, tuple) and is_tuple(term) and len(term) == len(dtype):
        return tuple(convert(b, x, y, what) if _is_data(x) else x for x, y in zip(term, dtype, strict=True))
    hint = "Build a value of that type, or take a component or a field that has it."
    if isinstance(term, ArrayRef):
        hint = (
            f"Index the array to get an element, as in {term.name}[{', '.join('ijkl'[: term.rank]) or '()'}]."
        )
    elif isinstance(dtype, TensorType) and is_number(term):
        hint = f"kg.{dtype}(x) fills every component with x."
    raise b.error(f"{what} must be {describe_type(dtype)}, not {describe(term)}", hint)


def _convert_member(b: Emitter, term: Term, dtype: EnumType, what: str) -> Member:
    if type(term) is Member and term.dtype.key == dtype.key:
        return term
    if dtype.is_integer and is_number(term):
        return Member.of(dtype, cast(b, _convert_number(b, term, types.i32, what), types.i32))
    if isinstance(term, float | str):  # `loaded` has decayed a member that is such a value too.
        for code in (
            code
            for code, member in dtype.members.items()
            if member._value_ == term and isinstance(member, type(term))
        ):
            return Member.of(dtype, cast(b, code, types.i32))
    raise b.error(
        f"{what} must be {describe_type(dtype)}, not {describe(term)}",
        f"{dtype}(value) gives the member with a value.",
    )


def _is_data(term: Term) -> bool:
    return is_number(term) or is_tuple(term) or isinstance(term, Tensor | Struct)


def _convert_number(b: Emitter, number: Term, dtype: ScalarType, what: str) -> Term:
    source = scalar_type(number)
    if source is dtype:
        return number
    is_bit = type(number) is int and number in (0, 1)
    if (source.kind == "f" and dtype.kind != "f") or (dtype.kind == "b" and not is_bit):
        function = {"i32": "int", "bool": "bool"}.get(dtype.name, f"kg.{dtype}")
        raise b.error(
            f"{what} must be {describe_type(dtype)}, and {describe(number)} does not become one by itself",
            b.cast_hint(
                f"Cast it with {function}(...){', or divide integers with //' if source.kind == 'f' else ''}."
            ),
        )
    if dtype is WEAK_FLOAT and is_literal(number) and abs(number) < 2**1023:
        return float(number)
    return cast(b, number, dtype)


def convert_field(b: Emitter, term: Term, declared: DType | ArrayOf, what: str) -> Term:
    """`term` as the value of a struct's field, which may be declared as an array."""
    if isinstance(declared, DType):
        return aliased(convert(b, term, declared, what))
    if term is None and declared.optional:
        return None
    if not isinstance(term, ArrayRef) or not (
        declared.dtype is None or types.matches(declared.dtype, term.stored)
    ):
        raise b.error(
            f"{what} must be a kg.{declared}, not {describe(term)}",
            "Give the field an array with the element type that it declares.",
        )
    return term


def viewed_as(b: Emitter, array: ArrayRef, declared: DType | None) -> ArrayRef:
    """The array, with its loads converted to the element type that a parameter declares."""
    return array if declared is None or array is None else replace(array, dtype=declared.pin(b.float))


def to_scalars(b: Emitter, term: Term, keep_whole: bool = False) -> list[Value]:
    """The scalars of a number, a vector, a matrix or a struct, in the order of its type's leaves.

    A large vector or matrix is one tensor instead, and with `keep_whole` so is any that is whole already.
    """
    if type(term) is Member:
        return [term.code.value]
    if isinstance(term, Struct):
        return [value for field in term.fields.values() for value in to_scalars(b, field, keep_whole)]
    if not isinstance(term, Tensor):
        return [emit(b, term, scalar_type(term))]
    return [whole(b, term)] if term.is_large or (keep_whole and term.value) else [x.value for x in term.items]


def next_leaf(values: Iterator[Value], size: int) -> list[Value]:
    """What `to_scalars` gave for the next leaf, which has `size` scalars."""
    first = next(values)
    return [first] if shape_of(first.type) else [first, *islice(values, size - 1)]


def from_scalars(dtype: DType, values: Iterator[Value]) -> Term:
    """The inverse of `to_scalars`."""
    if isinstance(dtype, StructType):
        return Struct(dtype, {n: from_scalars(types.as_dtype(x), values) for n, x in dtype.fields.items()})
    if isinstance(dtype, TensorType):
        if shape_of((own := next_leaf(values, dtype.size))[0].type):
            return Tensor(dtype, value=own[0])
        return Tensor(dtype, tuple(Scalar(dtype.scalar, value) for value in own))
    if isinstance(dtype, EnumType):
        return Member.of(dtype, Scalar(types.i32, next(values)))
    assert isinstance(dtype, ScalarType)
    return Scalar(dtype, next(values))


def zero(b: Emitter, dtype: DType) -> Term:
    values: list[Value] = []
    for leaf in dtype.leaves:
        scalar = b.constant(0, ir_type(leaf.scalar))
        values += [t.splat(b, scalar, leaf.shape)] if is_large(leaf.shape) else [scalar] * prod(leaf.shape)
    return from_scalars(dtype, iter(values))


def operate(b: Emitter, op: type[k.ElementwiseOp], dtype: ScalarType, *numbers: Term) -> Scalar:
    """One op on numbers, which are first converted to `dtype`."""
    value = b.op(op, *[emit(b, number, dtype) for number in numbers])
    return Scalar(types.bool_ if op.PREDICATE else dtype, value)
