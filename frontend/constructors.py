"""Calls of types: casts, and the constructors of vectors, matrices and structs."""

from collections.abc import Sequence

from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.expressions import truth
from kerngrad.frontend.places import items_of
from kerngrad.frontend.promotion import cast, convert_field, zero
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import Struct, Tensor, Term, describe, is_number, is_sequence, is_tuple
from kerngrad.language import types, values
from kerngrad.language.captures import Host
from kerngrad.language.types import DType, ScalarType, StructType, TensorType


def construct(s: Scope, dtype: DType, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    b = s.b
    b.copying(dtype.size if isinstance(dtype, TensorType) else 0)
    if isinstance(dtype, StructType):
        return _struct(s, dtype, args, kwargs)
    if kwargs:
        raise b.error(f"{dtype} takes its arguments by position", "Leave out the keywords.")
    if not args:
        return zero(b, dtype)
    args = [loaded(b, x) for x in args]
    if isinstance(dtype, TensorType):
        items = components(s, tuple(args)) * (dtype.size if len(args) == 1 and is_number(args[0]) else 1)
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
        return Tensor(term.dtype.of(dtype), tuple(cast(b, item, dtype) for item in term.items))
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


def components(s: Scope, term: Term) -> tuple[Term, ...]:
    """All the numbers in a number, a vector, a matrix, or nested tuples of them."""
    term = loaded(s.b, term)
    if is_number(term) or isinstance(term, Tensor):
        return term.items if isinstance(term, Tensor) else (term,)
    if not (is_tuple(term) or isinstance(term, Host | range)):
        raise s.b.error(
            f"expected numbers, vectors or tuples, not {describe(term)}", "Loop over an array's elements."
        )
    return tuple(number for item in items_of(s, term) for number in components(s, item))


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


def _default(s: Scope, dtype: StructType, name: str) -> Term:
    cls, declared = s.captures.struct_class(dtype), dtype.fields[name]
    label = f"{dtype.cls.__name__}.{name}"
    term = s.captures.term(s.captures.read(f"getattr({cls.path}, {name!r}, None)", label), label)
    if is_sequence(term):
        return items_of(s, term)
    return construct(s, declared, (), {}) if term is None and isinstance(declared, DType) else term
