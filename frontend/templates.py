"""How terms cross the border of an `if` or a loop, which passes only scalars.

A *template* is a term with a `Hole` for each part that may differ between paths. `spill` gives the
scalars that one path puts in the holes, and `fill` makes a term of the op's results.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kerngrad.dialects.base import Value
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.promotion import (
    NoJoin,
    assemble,
    at_least_i32,
    emit,
    flatten,
    holding,
    join,
    settled,
    zero,
)
from kerngrad.frontend.terms import (
    WEAK_INT,
    ArrayRef,
    Batched,
    Counted,
    Method,
    Scalar,
    Struct,
    Tensor,
    Term,
    Text,
    Unusable,
    Weak,
    array_number,
    describe,
    is_literal,
    is_number,
    is_tuple,
    known,
    type_of,
)
from kerngrad.language.captures import Host
from kerngrad.language.types import DType, ScalarType, TensorType

UNSET = object()
"""What a variable holds on a path that has not assigned it. No such path reads it, so zeros will do."""


@dataclass(frozen=True, eq=False)
class Hole:
    dtype: DType


class Mismatch(Exception):
    """A term does not fit a template."""


def parts_of(term: Term) -> Sequence[Term] | None:
    if isinstance(term, Struct):
        return [*term.fields.values()]
    if isinstance(term, ArrayRef):
        return (array_number(term.arrays) if term.which is None else term.which, *term.indices)
    return [term.owner] if isinstance(term, Method) else term if is_tuple(term) else None


def with_parts(term: Term, parts: Sequence[Term]) -> Term:
    if isinstance(term, Struct):
        return Struct(term.dtype, dict(zip(term.fields, parts, strict=True)))
    if isinstance(term, ArrayRef):
        which, *indices = parts
        path = term.path if is_literal(which) else None
        return replace(term, which=which, indices=tuple(indices), path=path)
    return Method(term.function, *parts) if isinstance(term, Method) else tuple(parts)


def either(array: ArrayRef, choices: Iterable[tuple[Value, ...]]) -> ArrayRef:
    """An array that is allowed to be some others as well."""
    _, *others = dict.fromkeys([*array.choices, *choices])
    return replace(array, others=tuple(others))


def are_alike(x: Term, y: Term) -> bool:
    """Whether two terms are equal, but for their parts."""
    if is_tuple(x) and is_tuple(y):
        return len(x) == len(y)
    if type(x) is not type(y):
        return False
    if isinstance(x, Struct):
        return bool(x.dtype.generic.key == y.dtype.generic.key)
    if isinstance(x, ArrayRef):
        return (
            x.stored is y.stored
            and x.dtype is y.dtype
            and (x.rank, len(x.indices)) == (y.rank, len(y.indices))
        )
    if isinstance(x, Method):
        return are_alike(x.function, y.function)
    if isinstance(x, Host):
        return x.value is y.value and (x.path == y.path or (x.fixed and y.fixed))
    if isinstance(x, Scalar):
        return x.value is y.value and x.dtype is y.dtype
    return x is y or ((is_literal(x) or isinstance(x, str | range)) and repr(x) == repr(y))


def holes(term: Term, keep_constants: bool = False) -> Term:
    """The template in which every number may vary."""
    if (parts := parts_of(term)) is not None:
        return with_parts(term, [holes(part, keep_constants) for part in parts])
    if isinstance(term, Text | Counted | Batched):
        return Unusable(f"it is {describe(term)} that was made in a branch or a loop")
    dtype = type_of(term)
    return (
        Hole(dtype) if isinstance(dtype, DType) and not (keep_constants and known(term) is not None) else term
    )


def template_key(template: Term) -> Hashable:
    """Equal for two templates that have the same holes."""
    if isinstance(template, Hole):
        return id(template.dtype)
    kind = template.choices if isinstance(template, ArrayRef) else id(type(template))
    return kind, *map(template_key, parts_of(template) or ())


def settled_holes(b: Emitter, template: Term) -> Term:
    """A template in which weak numbers have their default types."""
    if is_tuple(template):
        return tuple(settled_holes(b, part) for part in template)
    is_weak = isinstance(template, Hole) and isinstance(template.dtype, Weak)
    return Hole(settled(b, template.dtype)) if is_weak else template


def common(b: Emitter, x: Term, y: Term, variable: bool = False) -> Term:
    """The template that two terms fit. A `variable` with an integer literal on one path is at least i32."""
    if x is UNSET or y is UNSET:
        return holes(y if x is UNSET else x, keep_constants=True)
    if x is y or isinstance(x, Unusable) or isinstance(y, Unusable):
        return y if isinstance(y, Unusable) else x
    if are_alike(x, y):
        first, second = parts_of(x), parts_of(y)
        if first is None or second is None:
            return x
        parts = [common(b, p, q, variable) for p, q in zip(first, second, strict=True)]
        wider = y if isinstance(x, Struct) and join(b, x.dtype, y.dtype) is y.dtype else x
        wider = either(x, y.choices) if isinstance(x, ArrayRef) else wider
        return next((part for part in parts if isinstance(part, Unusable)), None) or with_parts(wider, parts)
    if all(is_number(term) or isinstance(term, Tensor) for term in (x, y)):
        try:
            dtype = join(b, type_of(x), type_of(y))
            assert isinstance(dtype, DType)
            if isinstance(dtype, ScalarType) and not isinstance(dtype, Weak):
                widens = variable and any(type_of(term) is WEAK_INT for term in (x, y))
                dtype = holding(b, at_least_i32(dtype) if widens else dtype, (x, y))
            return Hole(dtype)
        except NoJoin:
            pass
    return Unusable(f"it is {describe(x)} on one path and {describe(y)} on another")


def spill(b: Emitter, template: Term, term: Term) -> list[Value]:
    if isinstance(template, Hole):
        dtype = template.dtype
        if term is UNSET:
            return flatten(b, zero(b, dtype))
        if isinstance(dtype, ScalarType) and is_number(term):
            return [emit(b, term, dtype)]
        if isinstance(dtype, TensorType) and isinstance(term, Tensor) and term.dtype.shape == dtype.shape:
            return [emit(b, item, dtype.scalar) for item in term.items]
        raise Mismatch
    if template is term or isinstance(template, Unusable):
        return []
    if term is not UNSET and not are_alike(template, term):
        raise Mismatch
    if isinstance(term, ArrayRef) and not set(term.choices) <= set(template.choices):
        raise Mismatch
    slots = parts_of(template) or ()
    parts = [UNSET] * len(slots) if term is UNSET else parts_of(term) or ()
    return [value for slot, part in zip(slots, parts, strict=True) for value in spill(b, slot, part)]


def fill(template: Term, values: Iterator[Value], chosen: bool = False) -> Term:
    if isinstance(template, Hole):
        term = assemble(template.dtype, values)
        return replace(term, chosen=True) if chosen and isinstance(template.dtype, Weak) else term
    parts = parts_of(template)
    return with_parts(template, [fill(part, values, chosen) for part in parts]) if parts else template


def choose(b: Emitter, condition: Value, x: Term, y: Term) -> Term:
    """One of two terms that have both been evaluated."""
    template = common(b, x, y)
    pairs = zip(spill(b, template, x), spill(b, template, y), strict=True)
    return fill(template, (b.select(condition, p, q) for p, q in pairs), chosen=True)
