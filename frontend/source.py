"""A function's syntax tree, and the facts about its names that the evaluator needs ahead of time."""

from __future__ import annotations

import ast
import itertools
import sys
import warnings
import weakref
from collections.abc import Hashable
from copy import copy
from types import CodeType

from kerngrad.frontend.names import Definition, Nested, names_in
from kerngrad.frontend.patterns import MatchToIf
from kerngrad.language.errors import CompileError, Frame
from kerngrad.language.function import Function

Position = tuple[int, int]
_NEVER_DEAD = sys.maxsize, 0


class Source:
    """The syntax of a function that is defined on the host, or of a function or a comprehension in one."""

    def __init__(self, function: Function) -> None:
        code = function.code
        self.filename, self.name, self.lines = code.co_filename, function.name, function.lines
        node = _definition(function)
        nodes = list(ast.walk(node))
        if ast.Match in map(type, nodes):
            nodes = list(ast.walk(MatchToIf().visit(node)))
        if owner := _enclosing_class(code.co_qualname):
            for inner in nodes:
                if field := _NAME_FIELDS.get(type(inner)):
                    setattr(inner, field, _mangled(getattr(inner, field), owner))
        self.is_nested = False
        self._analyse(node, nodes, frozenset())

    def _analyse(self, node: Nested, nodes: list[ast.AST], outer: frozenset[str]) -> None:
        """Find the facts about a scope's names. `outer` are the variables of the scopes around it."""
        self.node = node
        self.body: list[ast.stmt] = (
            [ast.copy_location(ast.Return(node.body), node.body)]
            if isinstance(node, ast.Lambda)
            else getattr(node, "body", [])
        )
        names = names_in(node, nodes)
        self.updated = frozenset(names.updated - outer)
        """The names that only augmented assignments bind. They stand for globals, as in `TOTAL += x`."""
        self.own = frozenset(names.own - self.updated)
        self.locals = self.own | (outer - names.globals)
        """The variables that the compiler keeps: the scope's own, and those that it sees around it."""
        self.captured = sorted(self.own & names.captured)
        """The variables of its own that nested scopes use."""
        self.lasting = names.lasting & self.own
        """The variables of its own that nested functions use, at any time."""
        self.last_read: dict[str, Position] = {}
        for inner in nodes:
            read = inner.target if isinstance(inner, ast.AugAssign) else inner
            if isinstance(read, ast.Name) and (read is not inner or isinstance(read.ctx, ast.Load)):
                self.last_read[read.id] = max(start(read), self.last_read.get(read.id, (0, 0)))
        # A comprehension does not run in the order in which it is written.
        self.last_read |= dict.fromkeys(
            self.lasting if isinstance(node, Definition) else self.own, _NEVER_DEAD
        )
        self._nested: dict[Hashable, Source] = {}

    def nested(self, node: Nested, variant: Hashable = None) -> Source:
        """The source of a function or a comprehension within this one. Each `variant` has its own `body`."""
        if (node, variant) not in self._nested:
            inner = self._nested[node, variant] = copy(self)
            inner.is_nested = True
            inner._analyse(node, list(ast.walk(node)), self.locals)
            if isinstance(node, Definition):
                inner.name = getattr(node, "name", "<lambda>")
        return self._nested[node, variant]

    def frame(self, node: ast.expr | ast.stmt) -> Frame:
        line = self.lines[node.lineno - 1]
        column = node.col_offset  # in bytes
        if not line.isascii():
            column = len(line.encode()[:column].decode(errors="ignore"))
        return Frame(self.filename, node.lineno, column + 1, self.name)


_NAME_FIELDS = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}
_sources: dict[tuple[int, str], Source] = {}
"""The source of each live code object, by its id and its function's name. Closures share it."""


def source_of(function: Function) -> Source:
    if (key := (id(function.code), function.name)) not in _sources:
        _sources[key] = Source(function)
        weakref.finalize(function.code, _sources.pop, key, None).atexit = False
    return _sources[key]


def start(node: ast.expr | ast.stmt) -> Position:
    return node.lineno, node.col_offset


def end(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def root(node: ast.expr) -> ast.Name:
    """The variable that a chain of attributes and subscripts starts with."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    assert isinstance(node, ast.Name)
    return node


def is_enclosing_variable(function: Function, name: str) -> bool:
    """Whether a function that this one is defined in has a variable of this name."""
    line = function.code.co_firstlineno
    if "<locals>" not in function.code.co_qualname:
        return False
    with warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse("".join(function.lines)))
    around = (n for n in nodes if isinstance(n, ast.FunctionDef) and n.lineno < line <= end(n)[0])
    return any(name in names_in(node).own for node in around)


def _definition(function: Function) -> Definition:
    code = function.code
    first, text = code.co_firstlineno, function.text()
    # Parsing only the definition is far quicker than parsing its file, and nearly always possible.
    indented = bool(text) and text[0][:1] in " \t"
    alone = "\n" * (first - 1 - indented) + "if 1:\n" * indented + "".join(text)
    for attempt in [alone] * (code.co_name != "<lambda>") + ["".join(function.lines)]:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(attempt)
        except (SyntaxError, ValueError):
            continue
        candidates = (
            n for n in ast.walk(tree) if isinstance(n, Definition) and _is_definition_of(n, function)
        )
        if found := [*itertools.islice(candidates, None if code.co_name == "<lambda>" else 1)]:
            # Of nested lambdas, ours is the innermost one whose body holds all of our instructions.
            return next(
                (n for n in found[::-1] if isinstance(n, ast.Lambda) and _spans(n.body, code)), found[0]
            )
    raise CompileError(
        f"cannot find the source of `{function.name}`",
        [function.frame],
        "kerngrad compiles a function from its text. Define it in a file or a notebook cell, not in exec() "
        "or `python -c`, and restart Python if the file has changed.",
    )


def _is_definition_of(node: Definition, function: Function) -> bool:
    code = function.code
    if not isinstance(node, ast.Lambda):
        first = min(n.lineno for n in (node, *node.decorator_list))
        return node.name == code.co_name and first == code.co_firstlineno
    names = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
    return (
        node.lineno == code.co_firstlineno
        and _spans(node, code)
        and names == list(code.co_varnames[: code.co_argcount])
    )


def _spans(node: ast.expr, code: CodeType) -> bool:
    """Whether all the instructions of `code` come from within a node, which tells lambdas on a line apart."""
    return all(
        start(node) <= (line, column) and (last_line, last_column) <= end(node)
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    )


def _enclosing_class(qualified_name: str) -> str:
    parts = qualified_name.split(".")
    pairs = itertools.pairwise(parts)
    classes = [name for name, following in pairs if "<locals>" not in (name, following)]
    return classes[-1].lstrip("_") if classes else ""


def _mangled(name: str, owner: str) -> str:
    return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name
