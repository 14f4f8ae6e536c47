"""A function's syntax tree, and the facts about its names that the evaluator needs ahead of time."""

import ast
import itertools
import warnings
import weakref
from collections.abc import Iterable

from kerngrad.language.errors import CompileError, Frame
from kerngrad.language.function import Function

Position = tuple[int, int]
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source:
    def __init__(self, function: Function) -> None:
        code = function.code
        self.filename, self.name, self.lines = code.co_filename, function.name, function.lines
        self.node = node = _definition(function)
        self.body: list[ast.stmt] = (
            [ast.copy_location(ast.Return(node.body), node.body)]
            if isinstance(node, ast.Lambda)
            else node.body
        )
        self.locals = frozenset(code.co_varnames + code.co_cellvars)
        self.last_read: dict[str, Position] = {}
        owner = _enclosing_class(code.co_qualname)
        for inner in ast.walk(node):
            if isinstance(inner, ast.Attribute):
                inner.attr = _mangled(inner.attr, owner)
            elif isinstance(inner, ast.Name):
                inner.id = _mangled(inner.id, owner)
            read = inner.target if isinstance(inner, ast.AugAssign) else inner
            if isinstance(read, ast.Name) and (read is not inner or isinstance(read.ctx, ast.Load)):
                self.last_read[read.id] = max(start(read), self.last_read.get(read.id, (0, 0)))

    def frame(self, node: ast.expr | ast.stmt) -> Frame:
        line = self.lines[node.lineno - 1]
        column = node.col_offset  # in bytes
        if not line.isascii():
            column = len(line.encode()[:column].decode(errors="ignore"))
        return Frame(self.filename, node.lineno, column + 1, self.name)


_sources: weakref.WeakKeyDictionary[Function, Source] = weakref.WeakKeyDictionary()


def source_of(function: Function) -> Source:
    if function not in _sources:
        _sources[function] = Source(function)
    return _sources[function]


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


def assigned_names(nodes: Iterable[ast.AST]) -> dict[str, bool]:
    """The variables that the nodes may change, each with whether it may be rebound, not just updated."""
    found: dict[str, bool] = {}
    updated: set[ast.AST] = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.AugAssign):
            updated.add(node.target)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            base = node
            while isinstance(base, ast.Attribute | ast.Subscript):
                base = base.value
            if isinstance(base, ast.Name):
                found[base.id] = found.get(base.id, False) or (base is node and node not in updated)
    return found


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
        found = [n for n in ast.walk(tree) if isinstance(n, Definition) and _is_definition_of(n, function)]
        if found:
            return found[0]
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
    # Of several lambdas on a line, ours is the one whose body spans just what our instructions do.
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    ]
    inside = all(start(node) <= low and high <= end(node) for low, high in spans)
    names = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
    return (
        node.lineno == code.co_firstlineno
        and inside
        and names == list(code.co_varnames[: code.co_argcount])
        and not isinstance(node.body, ast.Lambda)
    )


def _enclosing_class(qualified_name: str) -> str:
    parts = qualified_name.split(".")
    pairs = itertools.pairwise(parts)
    classes = [name for name, following in pairs if "<locals>" not in (name, following)]
    return classes[-1].lstrip("_") if classes else ""


def _mangled(name: str, owner: str) -> str:
    return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name
