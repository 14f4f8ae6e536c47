"""Strings for `print` and `assert`. The kernel sends only numbers, and the host formats them."""

import ast
import re
from collections.abc import Iterable
from typing import cast

from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.places import items_of
from kerngrad.frontend.scope import Scope, handles
from kerngrad.frontend.terms import (
    Member,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    Text,
    class_of,
    describe,
    escaped,
    is_literal,
    is_sequence,
    is_tuple,
    known,
)
from kerngrad.language.captures import Host
from kerngrad.language.types import DType

MAX_CHARACTERS = 1 << 16


def _joined(s: Scope, parts: Iterable[Text], separator: str = "", before: str = "", after: str = "") -> Text:
    kept, length = [], 0
    for part in parts:
        kept.append(part)
        if (length := length + len(part.template)) > MAX_CHARACTERS:
            raise s.b.error(f"the string has more than {MAX_CHARACTERS} characters", "Print it in pieces.")
    s.b.copying(length)
    template = before + separator.join(part.template for part in kept) + after
    return Text(template, tuple(value for part in kept for value in part.values))


def show(s: Scope, term: Term, spec: str = "") -> Text:
    """`format(term, spec)`. The format of a vector, a tuple or a struct applies to each of its numbers."""
    b = s.b
    term = items_of(s, term) if is_sequence(term) and type(term) is not Record else loaded(b, term)
    if isinstance(term, Text) and not spec:
        return term
    if isinstance(term, Scalar):
        show(s, {"f": 0.0, "b": False}.get(term.dtype.kind, 0), spec)  # a bad format fails now, not later
        return Text(f"{{:{spec}}}" if spec else "{}", (term.value,))
    if isinstance(term, Tensor):
        return _joined(s, (show(s, row, spec) for row in items_of(s, term)), ", ", "[", "]")
    if isinstance(term, Member):
        if (code := known(term.code)) is None:
            before, after = ("(", ")") if term.dtype.by_value else (" number ", "")
            return _joined(s, [show(s, term.code)], before=f"{term.dtype}{before}", after=after)
        term = str(term.dtype.member(int(code)))
    if isinstance(term, Struct | Record):
        fields = (_joined(s, [show(s, x, spec)], before=f"{name}=") for name, x in term.fields.items())
        return _joined(s, fields, ", ", f"{cast(type, class_of(term)).__name__}(", ")")
    if is_tuple(term):
        return _joined(s, (show(s, x, spec) for x in term), ", ", "(", ",)" if len(term) == 1 else ")")
    if isinstance(term, Host) and isinstance(term.value, DType):
        term = str(term.value)
    if not (term is None or is_literal(term) or isinstance(term, str | range)):
        raise b.error(f"{describe(term)} cannot be printed", "Print numbers, vectors, structs and strings.")
    try:
        if "{" in spec or "}" in spec:
            raise ValueError("a format cannot hold braces")
        if any(int(digits) > MAX_CHARACTERS for digits in re.findall(r"\d+", spec)):
            raise ValueError(f"a width or a precision is at most {MAX_CHARACTERS}")
        return Text(escaped(format(term, spec)))
    except (TypeError, ValueError, OverflowError) as error:
        raise b.error(f"cannot format {describe(term)}: {error}") from None


@handles(ast.JoinedStr)
def _formatted_string(s: Scope, node: ast.JoinedStr) -> Term:
    parts = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            spec = s.evaluate(part.format_spec) if part.format_spec else ""
            if not isinstance(spec, str):
                raise s.b.error(
                    "a format must be known at compile time", "Use a literal, or a value from kg.static(...)."
                )
            term = s.evaluate(part.value)
            if isinstance(term, str):
                term = {ord("r"): repr, ord("a"): ascii}.get(part.conversion, str)(term)
            parts.append(show(s, term, spec))
        else:
            parts.append(show(s, s.evaluate(part)))
    text = _joined(s, parts)
    return text if text.values else text.template.format()


def print_terms(s: Scope, *terms: Term, sep: Term = " ", end: Term = "\n", flush: Term = False) -> None:
    if not isinstance(sep, str) or not isinstance(end, str):
        raise s.b.error(
            "`sep` and `end` must be strings that are known at compile time",
            "Use a literal, or a value from kg.static(...).",
        )
    text = _joined(s, (show(s, term) for term in terms), show(s, sep).template, after=show(s, end).template)
    s.b.print(text.template, text.values)
