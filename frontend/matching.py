"""Evaluates the nodes that `patterns.py` puts in place of a `match`."""

from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.intrinsics import RULES
from kerngrad.frontend.patterns import HasLength, IsInstance, Positional, Unmatched, Unsupported
from kerngrad.frontend.places import items_of
from kerngrad.frontend.scope import Scope, handles
from kerngrad.frontend.statements import fail
from kerngrad.frontend.terms import (
    ArrayRef,
    Member,
    Record,
    Struct,
    Tensor,
    Term,
    Text,
    describe,
    escaped,
    is_number,
    is_sequence,
    is_tuple,
    known,
    type_of,
)
from kerngrad.language import types
from kerngrad.language.captures import Host


@handles(HasLength)
def _has_length(s: Scope, node: HasLength) -> Term:
    term = loaded(s.b, s.evaluate(node.value))
    if isinstance(term, ArrayRef):
        raise s.b.error(
            "an array cannot be matched as a sequence", "Match its len(), or a tuple of elements."
        )
    if not (is_tuple(term) or is_sequence(term) or isinstance(term, Tensor | range)):
        return False
    length = len(items_of(s, term))
    return length >= node.length if node.starred else length == node.length


@handles(IsInstance)
def _is_instance(s: Scope, node: IsInstance) -> Term:
    return RULES[isinstance](s, s.evaluate(node.value), s.evaluate(node.cls))


@handles(Positional)
def _positional(s: Scope, node: Positional) -> Term:
    term = s.evaluate(node.value)
    if isinstance(term, Host | Record):
        cls = term.cls.path if isinstance(term, Record) else f"type({term.path})"
        name = s.captures.read(f"{cls}.__match_args__[{node.position}]", "the pattern").value
        return term.fields[name] if isinstance(term, Record) else s.captures.attribute(term, name, name)
    parts = (
        [*term.fields.values()]
        if isinstance(term, Struct)
        else [term]
        if is_number(term)
        else items_of(s, term)
    )
    if node.position >= len(parts):
        raise s.b.error(f"{describe(term)} has only {len(parts)} parts to match", "Write a pattern for each.")
    return parts[node.position]


@handles(Unsupported)
def _unsupported(s: Scope, node: Unsupported) -> None:
    raise s.b.error(f"{node.what} cannot be used in a kernel", "Write a case of its own for it, or use `if`.")


@handles(Unmatched)
def _unmatched(s: Scope, node: Unmatched) -> None:
    """If the cases cover an enumeration or both booleans, what they all set is set after the `match`."""
    term = s.evaluate(node.value)
    if isinstance(term, Member) and not term.dtype.is_flag:
        values = [s.evaluate(each) for each in node.covered]
        codes = {known(x.code) for x in values if isinstance(x, Member) and x.dtype.key == term.dtype.key}
        if codes >= term.dtype.members.keys():
            fail(s, Text(f"{{}} is not a valid {escaped(str(term.dtype))}", (term.code.value,)))
    elif type_of(term) is types.bool_ and {known(s.evaluate(each)) for each in node.covered} >= {0, 1}:
        s.defined = None
