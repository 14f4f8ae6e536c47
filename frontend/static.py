"""`kg.static(expression)`."""

import ast

from kerngrad.frontend.captures import literal
from kerngrad.frontend.places import items_of, outer_host
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import CountedIterator, Generator, Scalar, Struct, Tensor, Term, describe, known


def evaluate_static(s: Scope, node: ast.expr) -> Term:
    """Evaluate the argument of `kg.static` in Python, as a capture, and compile the result in.

    Python cannot evaluate an expression that mentions something which exists only in the kernel, as
    `range(len(v))` does. The frontend evaluates that one, and it must come out as a constant.
    """
    if not s.is_library and (names := _bindings(s, node)) is not None:
        text = ast.unparse(node)
        table = ", ".join(f"{name!r}: {value}" for name, value in names.items())
        capture = f"static({f'({text})'!r}, {{{table}}})"
        return s.captures.term(s.captures.read(capture, text, "static"), text, "static")
    if isinstance(term := s.evaluate(node), Generator):
        term = term.items()
    if isinstance(term, CountedIterator | Tensor | Struct) or (
        isinstance(term, Scalar) and known(term) is None
    ):
        raise s.b.error(
            f"kg.static needs a value that is known at compile time, but {describe(term)} here is not",
            "Use only constants, arguments and the host's variables in it, or leave kg.static out.",
        )
    return items_of(s, term) if isinstance(term, range) else term


def _bindings(s: Scope, node: ast.expr) -> dict[str, str] | None:
    """The text by which a capture gets each variable of the expression, or None if one has no such text."""
    names = [inner for inner in ast.walk(node) if isinstance(inner, ast.Name)]
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    own |= {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
    found = {}
    for name in names:
        if name.id in s.source.locals and (name.id not in own or name.id in (s.defined or ())):
            text = literal(s.evaluate(name))
            if text is None and name.id not in own:
                return None
        else:
            host = outer_host(s, name.id)
            text = host.path if host else None
        if text is not None:
            found[name.id] = text
    return found
