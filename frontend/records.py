"""Dataclasses and named tuples that a kernel makes. Unlike a struct's, their fields hold terms of any type.

They are values, as structs are. But Python shares a dataclass between its names, so once one is changed
through one variable, the others that held it cannot be read.
"""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kerngrad.frontend.captures import Captures
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import Record, Term, Unusable, aliased, describe
from kerngrad.frontend.treedefs import children_of, with_children
from kerngrad.language.captures import Host


def is_record_class(value: Any) -> bool:
    return isinstance(value, type) and (
        dataclasses.is_dataclass(value) or (issubclass(value, tuple) and hasattr(value, "_fields"))
    )


def constructed(s: Scope, cls: Host, args: Sequence[Term], kwargs: dict[str, Term]) -> Record:
    """What the generated constructor of a class makes, before any `__post_init__`."""
    b, captures, name, is_tuple = s.b, s.captures, cls.value.__name__, issubclass(cls.value, tuple)
    cls = captures.first(cls)
    captures.read(f"layout_of({cls.path})", name)
    constructor = cls.value.__new__ if is_tuple else cls.value.__init__
    if getattr(getattr(constructor, "__code__", None), "co_filename", None) != "<string>":
        raise b.error(
            f"`{name}` has a constructor of its own, which a kernel cannot run",
            "Leave it out, and make the object in a function or in __post_init__.",
        )
    try:
        _, *given = inspect.signature(constructor).bind(None, *args, **kwargs).arguments.items()
    except TypeError as error:
        raise b.error(f"wrong arguments for {name}(): {error}", "Match the call to the fields.") from None

    def default(text: str, field: str) -> Term:
        return captures.term(captures.read(f"{cls.path}.{text}", f"{name}.{field}"), f"{name}.{field}")

    values, fields = dict(given), {}
    for field in _names(cls.value):
        if field in values:
            fields[field] = aliased(values.pop(field))
        elif is_tuple:
            fields[field] = default(f"_field_defaults[{field!r}]", field)
        elif (declared := cls.value.__dataclass_fields__[field]).default is not dataclasses.MISSING:
            fields[field] = default(f"__dataclass_fields__[{field!r}].default", field)
        elif declared.default_factory is not dataclasses.MISSING:
            fields[field] = aliased(
                s.call(default(f"__dataclass_fields__[{field!r}].default_factory", field), [])
            )
    if values:
        raise b.error(
            f"`{next(iter(values))}` of {name} is an InitVar, which a kernel lacks", "Make it a field."
        )
    return _record(s.captures, cls, fields)


def _record(captures: Captures, cls: Host, fields: dict[str, Term]) -> Record:
    def adopt(term: Term) -> Term:
        if not isinstance(term, Host) or type(term.value) is not cls.value:
            return term
        captures.read(f"type({term.path}) is {cls.path}", cls.value.__name__)
        own = {
            name: captures.attribute(term, name, f"{cls.value.__name__}.{name}") for name in _names(cls.value)
        }
        return _record(captures, cls, own)

    return Record((cls, *fields.values()), tuple(fields), frozenset([object()]), adopt)


def _names(cls: Any) -> list[str]:
    return list(cls._fields) if issubclass(cls, tuple) else [each.name for each in dataclasses.fields(cls)]


def _dataclasses_in(term: Term) -> Iterator[Record]:
    """The dataclasses in a term, those that a closure or a partial holds included."""
    if isinstance(term, Record) and not term.is_tuple:
        yield term
    for part in children_of(term) or ():
        yield from _dataclasses_in(part)


@contextmanager
def forgetting_aliases(s: Scope) -> Iterator[None]:
    """Make unusable each copy, among the variables, of a dataclass that the block changes.

    Of a record or a tuple that holds such a copy, only that part is lost, so `a.b = moved(a.b)` mends it.
    """
    first, before = len(s.shared.changed), list(s.variables.values())
    yield
    if not (changed := s.shared.changed[first:]):
        return
    identities = {identity for record in changed for identity in record.identities}
    held = (record for term in before for record in _dataclasses_in(term))
    stale = {record for record in held if not identities.isdisjoint(record.identities)}

    def forget(term: Term) -> Term:
        if (found := next((x for x in _dataclasses_in(term) if x in stale), None)) is None:
            return term
        if found is not term and type(term) in (Record, tuple):
            return with_children(term, [forget(part) for part in children_of(term) or ()])
        return Unusable(
            f"its {found.cls.value.__name__} was changed under another name, which held a copy",
            "Use that name, or have the function return the object. dataclasses.replace(...) makes a "
            "copy that can change by itself.",
        )

    s.variables.update({name: forget(term) for name, term in s.variables.items() if name[0] != "<"})


def replaced(s: Scope, record: Term, /, **changes: Term) -> Record:
    """`dataclasses.replace`, and a named tuple's `_replace`."""
    if not isinstance(record, Record):
        raise s.b.error(
            f"replace() takes a dataclass that the kernel has made, not {describe(record)}", "Call its class."
        )
    declared = getattr(record.cls.value, "__dataclass_fields__", {})
    kept = {name: x for name, x in record.fields.items() if name not in declared or declared[name].init}
    made: Record = s.call(record.cls, [], kept | changes)
    return made
