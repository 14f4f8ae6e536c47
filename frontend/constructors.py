"""Calls of types: casts, and the constructors of vectors, matrices and structs."""

from collections.abc import Sequence
from itertools import accumulate

from kerngrad.dialects import tensor as t
from kerngrad.dialects.types import is_large, shape_of
from kerngrad.frontend import enums, records
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.callables import has_method
from kerngrad.frontend.expressions import truth
from kerngrad.frontend.places import class_member, items_of, temporary
from kerngrad.frontend.promotion import cast, cast_tensor, convert_field, whole, zero
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import (
    Generator,
    Member,
    Struct,
    Tensor,
    Term,
    describe,
    is_number,
    is_sequence,
    is_tuple,
)
from kerngrad.language import types, values
from kerngrad.language.captures import Host
from kerngrad.language.types import DType, EnumType, ScalarType, StructType, TensorType


def construct(s: Scope, dtype: DType, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    b = s.b
    if isinstance(dtype, StructType):
        return _struct(s, dtype, args, kwargs)
    if kwargs:
        raise b.error(f"{dtype} takes its arguments by position", "Leave out the keywords.")
    if isinstance(dtype, EnumType):
        if len(args) > 1:
            raise b.error(f"{dtype}() takes one value, not {len(args)}", "Give the value of a member.")
        if args:
            return enums.with_value(s, dtype, args[0])
        return Member.of(dtype, cast(b, dtype.code(dtype()), types.i32))
    if not args:
        return zero(b, dtype)
    args = [loaded(b, x) for x in args]
    if isinstance(dtype, TensorType):
        if is_large(dtype.shape) and (made := _large_tensor(s, dtype, args)):
            return made
        items = components(s, tuple(args)) * (dtype.size if len(args) == 1 and is_number(args[0]) else 1)
        b.copying(len(items))
        if len(items) != dtype.size:
            raise b.error(
                f"{dtype} has {dtype.size} components, but {len(items)} were given",
                "Give every component, one number to fill with, or nothing for zero.",
            )
        return Tensor(dtype, tuple(cast(b, item, dtype.scalar) for item in items))
    assert isinstance(dtype, ScalarType)
    if len(args) > 1:
        raise b.error(f"a cast to {dtype} takes one value, not {len(args)}", "Cast each value by itself.")
    (term,) = args
    if isinstance(term, Tensor):
        return cast_tensor(b, term, term.dtype.of(dtype))
    if dtype is types.bool_:
        return truth(s, term)
    if isinstance(term, str) and dtype.kind == "f":
        try:
            term = float(term)
        except ValueError as error:
            raise b.error(str(error)) from None
    if not is_number(term):
        raise b.error(f"cannot cast {describe(term)} to {dtype}", "Only numbers and vectors can be cast.")
    return cast(b, term, dtype)


def _large_tensor(s: Scope, dtype: TensorType, args: Sequence[Term]) -> Tensor | None:
    """A large vector or matrix that is filled with a number, or joined from large parts. Else None."""
    b, scalar = s.b, dtype.scalar
    if len(args) == 1 and is_number(args[0]):
        return Tensor(dtype, value=t.splat(b, cast(b, args[0], scalar).value, dtype.shape))
    parts = [part for x in args for part in _parts(s, x)]
    sizes = [x.dtype.size if isinstance(x, Tensor) else 1 for x in parts]
    if sum(sizes) != dtype.size or not any(isinstance(x, Tensor) and x.is_large for x in parts):
        return None
    if len(parts) == 1:
        return Tensor(dtype, value=t.reshape(b, whole(b, parts[0], scalar), dtype.shape))
    flat = t.splat(b, cast(b, 0, scalar).value, (dtype.size,))
    for part, start in zip(parts, accumulate(sizes, initial=0), strict=False):
        value = whole(b, part, scalar) if isinstance(part, Tensor) else cast(b, part, scalar).value
        flat = t.insert(b, flat, value, [start], t.row_major(shape_of(value.type)))
    return Tensor(dtype, value=t.reshape(b, flat, dtype.shape))


def components(s: Scope, term: Term) -> tuple[Term, ...]:
    """All the numbers in a number, a vector, a matrix, or nested tuples of them."""
    return tuple(x for part in _parts(s, term) for x in (part.items if isinstance(part, Tensor) else [part]))


def _parts(s: Scope, term: Term) -> tuple[Term, ...]:
    """The numbers, vectors and matrices in nested tuples of them."""
    term = loaded(s.b, term)
    if is_number(term) or isinstance(term, Tensor):
        return (term,)
    if not (is_tuple(term) or is_sequence(term) or isinstance(term, Host | range | Generator)):
        raise s.b.error(
            f"expected numbers, vectors or tuples, not {describe(term)}", "Loop over an array's elements."
        )
    return tuple(part for item in items_of(s, term) for part in _parts(s, item))


def _struct(s: Scope, dtype: StructType, args: Sequence[Term], kwargs: dict[str, Term]) -> Struct:
    b, fields = s.b, {}
    try:
        given = values.name_fields(dtype, args, kwargs)
    except TypeError as error:
        raise b.error(str(error)) from None
    for name, declared in dtype.fields.items():
        if name in given:
            term = loaded(b, given[name]) if isinstance(declared, DType) else given[name]
        else:
            term = _default(s, dtype, name)
        fields[name] = convert_field(b, term, declared, f"field `{name}` of {dtype}")
    return Struct(dtype, fields, fresh=True)


def construct_record(s: Scope, cls: Host, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    """A call of a dataclass or a named tuple."""
    record = records.constructed(s, cls, args, kwargs)
    if record.is_tuple or not has_method(record, "__post_init__"):
        return record
    s.call(class_member(s, record, "__post_init__", place := temporary(record)), [])
    return place.read()


def _default(s: Scope, dtype: StructType, name: str) -> Term:
    cls, declared = s.captures.struct_class(dtype), dtype.fields[name]
    label = f"{dtype.cls.__name__}.{name}"
    term = s.captures.term(s.captures.read(f"getattr({cls.path}, {name!r}, None)", label), label)
    if is_sequence(term):
        return items_of(s, term)
    return construct(s, declared, (), {}) if term is None and isinstance(declared, DType) else term
