"""Terms as the scalar operands of the ops for custom derivative rules and `kg.grad`.

Each float has a *slot*: an operand for which a rule takes or gives a derivative. A number that is known, or
is an argument of the kernel, reaches the rule unchanged, so `kg.static` works on it there too.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from operator import is_
from typing import NamedTuple

from kerngrad.dialects.base import Value
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.places import items_of
from kerngrad.frontend.promotion import concrete_scalar_type, concrete_type, concretize, convert, whole
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import (
    ArrayRef,
    ChunkedIterator,
    Closure,
    Composite,
    CountedIterator,
    Method,
    Partial,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    Text,
    Unusable,
    Weak,
    describe,
    is_literal,
    is_number,
    is_tuple,
    known,
    scalar_type,
    type_of,
)
from kerngrad.frontend.treedefs import children_of, treedef_of, with_children
from kerngrad.language.captures import Host

Change = Callable[[Term], Term]


def _same(term: Term) -> Term:
    return term


def map_floats(term: Term, floats: Change, others: Change = _same, hidden: Change = _same) -> Term:
    """`term` with `floats` applied to each of its floats, and `others` to its other leaves.

    The numbers in an array's row or in a function have no derivatives. `hidden` is applied to those.
    A large vector or matrix counts as one number, if it is whole.
    """
    if isinstance(term, Tensor) and term.is_large and term.value:
        changed = map_floats(Scalar(term.dtype.scalar, term.value), floats, others)
        return Tensor(term.dtype, value=changed and changed.value)
    if isinstance(term, Tensor):
        return Tensor(term.dtype, tuple(map_floats(item, floats, others) for item in term.items))
    if (parts := children_of(term)) is None:
        return floats(term) if is_number(term) and scalar_type(term).kind == "f" else others(term)
    if isinstance(term, ArrayRef | Method | Closure | Partial):
        floats = others = hidden
    return with_children(term, [map_floats(part, floats, others, hidden) for part in parts])


def floats_in(term: Term) -> list[Term]:
    """The floats in `term` that can have derivatives, in the order of their slots."""
    found: list[Term] = []
    map_floats(term, found.append)
    return found


def with_wholes(b: Emitter, term: Term) -> Term:
    """`term` with each large vector and matrix in it as one IR value, so that it takes one slot."""
    if isinstance(term, Tensor):
        return Tensor(term.dtype, value=whole(b, term)) if term.is_large and not term.value else term
    if not (isinstance(term, Struct) or is_tuple(term)):
        return term
    old = children_of(term) or ()
    new = [with_wholes(b, part) for part in old]
    return term if all(map(is_, old, new)) else with_children(term, new)


def read_sequences(s: Scope, term: Term) -> Term:
    """`term` with the host's tuples and lists replaced by their items, whose floats have slots too."""
    if type(term) is tuple or (isinstance(term, Host) and type(term.value) in (tuple, list)):
        return tuple(read_sequences(s, item) for item in items_of(s, term))
    return with_wholes(s.b, term)


def with_floats(term: Term, values: Iterable[Value]) -> Term:
    """`term` with `values` in place of its floats."""
    remaining = iter(values)
    return map_floats(term, lambda x: Scalar(x.dtype, next(remaining)))


def varies(term: Term) -> bool:
    """Whether `term` is a number that the thread computes, and not a constant or a kernel's argument."""
    return type(term) is Scalar and term.path is None and known(term) is None


def variables_in(term: Term) -> list[Value]:
    """The IR values of all the numbers in `term` that the thread computes."""
    found: list[Term] = []
    map_floats(term, found.append, found.append, found.append)
    return [leaf.value for leaf in found if varies(leaf)]


def is_strong(number: Term) -> bool:
    """Whether a float may have a derivative. A weak one comes from the host's numbers alone."""
    return varies(number) and not isinstance(number.dtype, Weak)


class Operands(NamedTuple):
    """The operands for a term: one for each float, and the other numbers that the thread computes."""

    slots: list[Value]
    rest: list[Value]


def to_operands(b: Emitter, term: Term) -> Operands:
    """Flatten a term into operands."""
    found = Operands([], [])

    def slot(number: Term) -> None:
        found.slots.append(concretize(b, number).value)
        if not is_strong(number):
            other(number)

    def other(leaf: Term) -> None:
        if varies(leaf):
            found.rest.append(leaf.value)

    map_floats(term, slot, other, other)
    return found


def from_operands(term: Term, slots: Iterator[Value], rest: Iterator[Value]) -> Term:
    """The inverse of `to_operands`: a term like `term`, made of other IR values."""

    def slot(number: Term) -> Term:
        value = next(slots)
        return replace(number, value=value) if is_strong(number) else other(number)

    def other(leaf: Term) -> Term:
        if isinstance(leaf, Text | CountedIterator | ChunkedIterator):
            return treedef_of(leaf)
        return replace(leaf, value=next(rest)) if varies(leaf) else leaf

    return map_floats(term, slot, other, other)


def structure_key(term: Term, identify: Callable[[Host], Hashable]) -> Hashable:
    """A key that is equal for two terms if they differ only in the values that `to_operands` gives."""
    if isinstance(term, Scalar):
        return term.dtype.key, isinstance(term.dtype, Weak), term.chosen, varies(term) or term.value
    if isinstance(term, Host):
        return identify(term)
    if isinstance(term, Text | CountedIterator | ChunkedIterator | Unusable):
        return Unusable
    if isinstance(term, Tensor) and term.is_large and term.value:
        return id(term.dtype), structure_key(Scalar(term.dtype.scalar, term.value), identify)
    parts = term.items if isinstance(term, Tensor) else children_of(term)
    if parts is None:
        return repr(term)
    kind: Hashable = id(term.dtype) if isinstance(term, Tensor | Struct) else None
    if isinstance(term, ArrayRef):
        kind = id(term.stored), id(term.dtype), term.choices
    elif isinstance(term, Method):
        kind = identify(term.function)
    elif isinstance(term, Composite):
        kind = id(type(term)), term.kind
    return kind, *(structure_key(part, identify) for part in parts)


def derivative_like(b: Emitter, term: Term, values: Iterator[Value]) -> Term:
    """A term of the same structure, with `values` for its floats and zero for its other numbers."""

    def zero(leaf: Term) -> Term:
        if type(leaf) is Scalar:
            return Scalar(leaf.dtype, b.constant(0, leaf.value.type))
        return type(leaf)() if is_literal(leaf) else leaf

    return map_floats(term, lambda x: Scalar(concrete_scalar_type(b, scalar_type(x)), next(values)), zero)


def derivative_of(b: Emitter, term: Term, given: Term, what: str) -> list[Scalar]:
    """The scalars that `given` holds for the floats of `term`. A tuple may omit items without floats."""
    if isinstance(term, Record):
        term = term.children[1:]
        given = given.children[1:] if isinstance(given, Record) else given
    if not is_tuple(term):
        if not floats_in(term):
            return []
        return floats_in(with_wholes(b, convert(b, loaded(b, given), concrete_type(b, type_of(term)), what)))
    items = term if is_tuple(given) and len(given) == len(term) else [x for x in term if floats_in(x)]
    if len(items) == 1 and items is not term:
        given = (given,)
    if not is_tuple(given) or len(given) != len(items):
        raise b.error(
            f"{what} must be a tuple of {len(items)}, not {describe(given)}",
            "Give one derivative for each item that holds floats, and 0.0 where it is zero.",
        )
    parts = (what if len(items) == 1 else f"item {n} of {what}" for n in range(len(items)))
    return [x for each in zip(items, given, parts, strict=True) for x in derivative_of(b, *each)]
