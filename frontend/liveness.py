"""Refuses a dead write to a part of a copy, since it was meant for the original.

The copies are a function's arguments and a loop's items. Liveness analysis runs on a control-flow graph of
the syntax tree, so a read counts even in a branch that is not compiled.
"""

import ast
from collections.abc import Iterator, Sequence

from kerngrad.frontend.scope import Scope, Write
from kerngrad.frontend.source import root
from kerngrad.frontend.terms import Record, Struct, Tensor, Term
from kerngrad.language.errors import CompileError
from kerngrad.language.values import AXES

ProgramPoint = ast.AST | None
"""A node of the control-flow graph: a simple statement, or part of another's header. None is the exit."""


def refuse_lost_writes(s: Scope) -> None:
    """Raise a CompileError if a finished call has a dead write to an argument or a loop's item."""
    escaping = {s.receiver, *s.outer, *s.source.lasting}
    writes = [write for write in s.writes if root(write.node).id not in escaping]
    if s.is_library or not writes:
        return
    reads = Reads(s)
    # Last write first: if an earlier one is read only by it, the last is the clearer one to report.
    for write in reversed({write.node: write for write in writes}.values()):
        if reads.misses(write):
            name = root(write.node).id
            is_argument = name not in s.rebound
            raise CompileError(
                f"this write is lost: `{name}` is a copy of {'the argument' if is_argument else 'an item'}, "
                "and nothing reads what is written",
                write.frames,
                f"Return `{name}` and assign the result, or pass the array and an index. Only a method "
                "changes the object that it is called on."
                if is_argument
                else "Loop over the indices, and write to the array's element.",
            )


class Reads:
    """Liveness for a finished call: which parts of its variables may be read after each statement."""

    def __init__(self, s: Scope) -> None:
        self._following: dict[ast.AST, list[ProgramPoint]] = {}
        self._link(s.source.body, None, None, None)
        self._points = {node: point for point in self._following for node in _own_nodes(point)}
        self._parents = {child: node for node in self._points for child in ast.iter_child_nodes(node)}
        self._parts = {write.node for write in s.writes}
        # A statement that only writes to a part of a variable reads that variable for the write's sake alone.
        self._only_writes = {self._points[write.node]: write for write in s.writes if write.alone}
        for write in s.writes:
            if not write.alone or _has_other_targets(self._points[write.node]):
                self._only_writes.pop(self._points[write.node], None)

    def _link(
        self,
        statements: Sequence[ast.stmt],
        after: ProgramPoint,
        broken: ProgramPoint,
        continued: ProgramPoint,
    ) -> ProgramPoint:
        """Add statements to the graph, and give their entry. The other arguments are their successors."""
        edges = self._following
        for node in reversed(statements):
            if isinstance(node, ast.If):
                edges[node.test] = [self._link(s, after, broken, continued) for s in (node.body, node.orelse)]
                after = node.test
            elif isinstance(node, ast.While):
                ended = self._link(node.orelse, after, broken, continued)
                edges[node.test] = [self._link(node.body, node.test, after, node.test), ended]
                after = node.test
            elif isinstance(node, ast.For):
                edges[node] = [node.target, self._link(node.orelse, after, broken, continued)]
                edges[node.target], edges[node.iter] = [self._link(node.body, node, after, node)], [node]
                after = node.iter
            else:
                exits: dict[type, ProgramPoint] = {
                    ast.Break: broken,
                    ast.Continue: continued,
                    ast.Return: None,
                    ast.Raise: None,
                }
                edges[node], after = [exits.get(type(node), after)], node
        return after

    def misses(self, write: Write) -> bool:
        """Whether a write is dead: nothing reads what it wrote, except to make more dead writes."""
        pending, found = [write], {write.node}
        while pending:
            if (each := pending.pop()).seen:
                return False
            for point in self._readers(each):
                other = self._only_writes.get(point)
                if other is None or root(other.node).id != root(write.node).id:
                    return False
                if other.node not in found:
                    found.add(other.node)
                    pending.append(other)
        return True

    def _readers(self, write: Write) -> Iterator[ast.AST]:
        """The points that may read the part that `write` wrote, before its variable is assigned anew."""
        variable, first = root(write.node), self._points[write.node]
        written = self._path(variable, write.term, write.node)

        def reads(point: ast.AST, but: ast.AST | None = None) -> bool:
            names = (n for n in _own_nodes(point) if isinstance(n, ast.Name) and n.id == variable.id)
            paths = (self._path(n, write.term) for n in names if n is not but and self._is_read(n))
            return any(all(x == y for x, y in zip(path, written, strict=False)) for path in paths)

        # A method writes in the middle of its statement, but an assignment at the end.
        is_target = not isinstance(getattr(write.node, "ctx", None), ast.Load)
        if not is_target and first not in self._only_writes and reads(first, but=variable):
            yield first
        pending, visited = list(self._following[first]), set()
        while pending:
            if (point := pending.pop()) is None or point in visited:
                continue
            visited.add(point)
            if reads(point):
                yield point
            if not _assigns(point, variable.id):
                pending += self._following[point]

    def _chain(self, name: ast.Name) -> Iterator[ast.expr]:
        """A variable, and the attributes and subscripts that are applied to it in turn."""
        node: ast.AST | None = name
        while isinstance(node, ast.expr):
            yield node
            parent = self._parents.get(node)
            node = (
                parent if isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node else None
            )

    def _is_read(self, name: ast.Name) -> bool:
        """Whether a use of a variable reads it. A target may: for `+=`, a setter, or an array in a field."""
        *_, whole = self._chain(name)
        is_stored = isinstance(getattr(whole, "ctx", None), ast.Store) and (
            whole is name or whole in self._parts
        )
        return not is_stored or isinstance(self._parents.get(whole), ast.AugAssign)

    def _path(self, name: ast.Name, term: Term, last: ast.expr | None = None) -> list[int | str]:
        """The fields and constant indices by which an expression narrows a variable that holds `term`."""
        path: list[int | str] = []
        for node in self._chain(name):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(term, Struct | Record)
                and node.attr in term.fields
            ):
                path.append(node.attr)
                term = term.fields[node.attr]
            elif isinstance(term, Tensor) and (indices := _constant_indices(node)) is not None:
                path += indices
            elif node is not name:
                break
            if node is last:
                break
        return path


def _own_nodes(point: ast.AST) -> Iterator[ast.AST]:
    return iter(()) if isinstance(point, ast.For) else ast.walk(point)


def _constant_indices(node: ast.expr) -> list[int] | None:
    if isinstance(node, ast.Attribute):
        return [AXES[node.attr]] if node.attr in AXES else None
    if not isinstance(node, ast.Subscript):
        return None
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    numbers = [part.value for part in parts if isinstance(part, ast.Constant) and type(part.value) is int]
    return numbers if len(numbers) == len(parts) else None


def _targets(point: ast.AST) -> Iterator[ast.expr]:
    """What an assignment or a loop assigns to, with tuples taken apart."""
    pending = list(point.targets) if isinstance(point, ast.Assign) else [point]
    while pending:
        if isinstance(node := pending.pop(), ast.Tuple | ast.List):
            pending += node.elts
        elif isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", None), ast.Store):
            yield node


def _assigns(point: ast.AST, name: str) -> bool:
    return any(isinstance(target, ast.Name) and target.id == name for target in _targets(point))


def _has_other_targets(point: ast.AST) -> bool:
    return len(list(_targets(point))) > 1
