"""How terms pass through an `if` or a loop, whose operands and results are scalars and large tensors.

A *treedef*, as for JAX's pytrees, is the structure of a term: a term with a `Placeholder` for each part that
may differ between paths. `flatten` gives one path's scalars for the placeholders, and `unflatten` makes a
term of the op's results.

    x = (1.0, a)  on one path, and  x = (y, a)  on the other     treedef: (Placeholder(f32), a)
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kerngrad.dialects.base import Value
from kerngrad.frontend.arrays import as_view
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.promotion import (
    NoJoin,
    at_least_i32,
    concrete_scalar_type,
    emit,
    from_scalars,
    join,
    to_scalars,
    whole,
    widened_to_fit,
    zero,
)
from kerngrad.frontend.terms import (
    FIRST_LOCAL,
    WEAK_INT,
    ArrayRef,
    ChunkedIterator,
    Composite,
    CountedIterator,
    Member,
    Method,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    Text,
    Unusable,
    Weak,
    array_number,
    decayed,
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
class Placeholder:
    """A number, vector or matrix in a treedef, of which only the type is known."""

    dtype: DType


class Mismatch(Exception):
    """A term does not fit a treedef."""


def children_of(term: Term) -> Sequence[Term] | None:
    """The terms inside a struct, a tuple, a method, a composite or an array reference. None for any other."""
    if isinstance(term, Composite):
        return term.children
    if isinstance(term, Struct):
        return [*term.fields.values()]
    if isinstance(term, ArrayRef):
        return (array_number(term.arrays) if term.which is None else term.which, *term.indices, *term.view)
    return [term.owner] if isinstance(term, Method) else term if is_tuple(term) else None


def with_children(term: Term, parts: Sequence[Term]) -> Term:
    """`term` with other terms in place of its `children_of`."""
    if isinstance(term, Composite):
        return replace(term, children=tuple(parts))
    if isinstance(term, Struct):
        return Struct(term.dtype, dict(zip(term.fields, parts, strict=True)))
    if isinstance(term, ArrayRef):
        which, taken = parts[0], 1 + len(term.indices)
        path = term.path if is_literal(which) else None
        return replace(term, which=which, indices=tuple(parts[1:taken]), view=tuple(parts[taken:]), path=path)
    return Method(term.function, *parts) if isinstance(term, Method) else tuple(parts)


def local_arrays_in(term: Term, after: int = 0) -> Iterator[ArrayRef]:
    """The references in a term that may be to a local array which was made `after` so many others."""
    if isinstance(term, ArrayRef) and any(array_number(x) > FIRST_LOCAL + after for x in term.choices):
        yield term
    for part in children_of(term) or ():
        yield from local_arrays_in(part, after)


def with_alternatives(array: ArrayRef, choices: Iterable[tuple[Value, ...]]) -> ArrayRef:
    """An array reference that may, at run time, be one of `choices` as well."""
    _, *others = dict.fromkeys([*array.choices, *choices])
    return replace(array, others=tuple(others))


def same_node(x: Term, y: Term) -> bool:
    """Whether two terms are equal, apart from their children."""
    if is_tuple(x) and is_tuple(y):
        return len(x) == len(y)
    if type(x) is not type(y):
        return False
    if isinstance(x, Composite):
        return bool(x.kind == y.kind) and (type(x) is not Record or same_node(x.cls, y.cls))
    if isinstance(x, Struct):
        return bool(x.dtype.generic.key == y.dtype.generic.key)
    if isinstance(x, ArrayRef):
        return (
            x.stored is y.stored
            and x.dtype is y.dtype
            and (x.rank, len(x.indices)) == (y.rank, len(y.indices))
            and [*map(is_tuple, x.view)] == [*map(is_tuple, y.view)]
        )
    if isinstance(x, Method):
        return same_node(x.function, y.function)
    if isinstance(x, Host):
        return x.value is y.value and (x.path == y.path or (x.fixed and y.fixed))
    if isinstance(x, Scalar):
        return x.value is y.value and x.dtype is y.dtype
    return x is y or ((is_literal(x) or isinstance(x, str | range)) and repr(x) == repr(y))


def treedef_of(term: Term, keep_constants: bool = False) -> Term:
    """The treedef in which every number of `term` may vary, or every one that is not a constant."""
    if (parts := children_of(term)) is not None:
        return with_children(term, [treedef_of(part, keep_constants) for part in parts])
    if isinstance(term, Text | CountedIterator | ChunkedIterator):
        return Unusable(f"it is {describe(term)} that was made in a branch or a loop")
    dtype = type_of(term)
    return (
        Placeholder(dtype)
        if isinstance(dtype, DType) and not (keep_constants and known(term) is not None)
        else term
    )


def treedef_key(treedef: Term) -> Hashable:
    """A key that is equal for two treedefs if they have the same placeholders."""
    if isinstance(treedef, Placeholder):
        return id(treedef.dtype)
    kind = treedef.choices if isinstance(treedef, ArrayRef) else id(type(treedef))
    return kind, *map(treedef_key, children_of(treedef) or ())


def concretize_treedef(b: Emitter, treedef: Term) -> Term:
    """`treedef` with the default type for each weak placeholder."""
    if is_tuple(treedef):
        return tuple(concretize_treedef(b, part) for part in treedef)
    is_weak = isinstance(treedef, Placeholder) and isinstance(treedef.dtype, Weak)
    return Placeholder(concrete_scalar_type(b, treedef.dtype)) if is_weak else treedef


def join_terms(b: Emitter, x: Term, y: Term, variable: bool = False) -> Term:
    """The treedef that both terms fit, or an `Unusable`.

    A `variable` that holds an integer literal on one path is at least i32.
    """
    if x is UNSET or y is UNSET:
        return treedef_of(y if x is UNSET else x, keep_constants=True)
    if x is y or isinstance(x, Unusable) or isinstance(y, Unusable):
        return y if isinstance(y, Unusable) else x
    if isinstance(x, ArrayRef) and isinstance(y, ArrayRef) and (x.view or y.view):
        # No slice has a count of -1, so this becomes a placeholder, for which `flatten` gives the extent.
        x, y = (replace(as_view(b, array, [-1] * array.rank), path=None) for array in (x, y))
    if type(x) is Record or type(y) is Record:
        x, y = map((x if type(x) is Record else y).adopt, (x, y))
    if (type(x) is Member or type(y) is Member) and not same_node(x, y):
        x, y = decayed(x), decayed(y)
    if same_node(x, y):
        first, second = children_of(x), children_of(y)
        if first is None or second is None:
            return x
        parts = [join_terms(b, p, q, variable) for p, q in zip(first, second, strict=True)]
        wider = y if isinstance(x, Struct) and join(b, x.dtype, y.dtype) is y.dtype else x
        wider = with_alternatives(x, y.choices) if isinstance(x, ArrayRef) else wider
        wider = replace(x, identities=x.identities | y.identities) if isinstance(x, Record) else wider
        return next((part for part in parts if isinstance(part, Unusable)), None) or with_children(
            wider, parts
        )
    if all(is_number(term) or isinstance(term, Tensor) for term in (x, y)):
        try:
            dtype = join(b, type_of(x), type_of(y))
            assert isinstance(dtype, DType)
            if isinstance(dtype, ScalarType) and not isinstance(dtype, Weak):
                widens = variable and any(type_of(term) is WEAK_INT for term in (x, y))
                dtype = widened_to_fit(b, at_least_i32(dtype) if widens else dtype, (x, y))
            return Placeholder(dtype)
        except NoJoin:
            pass
    return Unusable(f"it is {describe(x)} on one path and {describe(y)} on another")


def flatten(b: Emitter, treedef: Term, term: Term) -> list[Value]:
    """The scalars that `term` has at the placeholders of `treedef`, converted to their types."""
    if isinstance(treedef, Placeholder):
        dtype, term = treedef.dtype, decayed(term)
        if term is UNSET:
            return to_scalars(b, zero(b, dtype))
        if isinstance(dtype, ScalarType) and is_number(term):
            return [emit(b, term, dtype)]
        if isinstance(dtype, TensorType) and isinstance(term, Tensor) and term.dtype.shape == dtype.shape:
            if term.is_large:
                return [whole(b, term, dtype.scalar)]
            return [emit(b, item, dtype.scalar) for item in term.items]
        raise Mismatch
    if type(treedef) is Record:
        term = treedef.adopt(term)
    if type(term) is Member and type(treedef) is not Member:
        term = decayed(term)
    if treedef is term or isinstance(treedef, Unusable):
        return []
    if isinstance(treedef, ArrayRef) and treedef.view and isinstance(term, ArrayRef):
        term = as_view(b, term)
    if term is not UNSET and not same_node(treedef, term):
        raise Mismatch
    if isinstance(term, ArrayRef) and not set(term.choices) <= set(treedef.choices):
        raise Mismatch
    slots = children_of(treedef) or ()
    parts = [UNSET] * len(slots) if term is UNSET else children_of(term) or ()
    return [value for slot, part in zip(slots, parts, strict=True) for value in flatten(b, slot, part)]


def unflatten(treedef: Term, values: Iterator[Value], chosen: bool = False) -> Term:
    """The inverse of `flatten`: a term with `values` at the placeholders. See `Scalar.chosen`."""
    if isinstance(treedef, Placeholder):
        term = from_scalars(treedef.dtype, values)
        return replace(term, chosen=True) if chosen and isinstance(treedef.dtype, Weak) else term
    parts = children_of(treedef)
    return with_children(treedef, [unflatten(part, values, chosen) for part in parts]) if parts else treedef


def choose(b: Emitter, condition: Value, x: Term, y: Term) -> Term:
    """`x if condition else y` for two terms that have both been evaluated, as selects."""
    treedef = join_terms(b, x, y)
    pairs = zip(flatten(b, treedef, x), flatten(b, treedef, y), strict=True)
    return unflatten(treedef, (b.select(condition, p, q) for p, q in pairs), chosen=True)
