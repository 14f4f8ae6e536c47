"""Reachability, which is all that activity and uniformity need once their edges are listed."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value

Within = Container[Hashable] | None
"""The nodes through which a search may go on, if not all."""


class Graph:
    """A directed graph that answers reachability queries in both directions."""

    def __init__(self) -> None:
        self._after: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._before: dict[Hashable, list[Hashable]] = defaultdict(list)

    def link(self, sources: Iterable[Hashable], targets: Iterable[Hashable]) -> None:
        """Add an edge from each source to each target."""
        for source in sources:
            for target in targets:
                self._after[source].append(target)
                self._before[target].append(source)

    def link_merges(self, op: Op) -> None:
        """Add the edges along which values enter and leave the regions of `op`."""
        for sources, targets in merges(op):
            self.link(sources, targets)

    def link_call(self, op: k.CallOp) -> None:
        """Add the edges into a call's function and out of it. A path may leave it by another call."""
        block = op.callee.block
        for source, target in zip(op.arguments + k.yielded(block), block.args + op.outputs, strict=True):
            self.link([source], [target])

    def downstream(self, starts: Iterable[Hashable], within: Within = None) -> set[Hashable]:
        """The nodes that can be reached from `starts`, including those."""
        return _closure(starts, self._after, within)

    def upstream(self, starts: Iterable[Hashable], within: Within = None) -> set[Hashable]:
        """The nodes from which one of `starts` can be reached, including those."""
        return _closure(starts, self._before, within)


def _closure(
    starts: Iterable[Hashable], edges: dict[Hashable, list[Hashable]], within: Within
) -> set[Hashable]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in reached:
                reached.add(node)
                if within is None or node in within:
                    pending.append(node)
    return reached


def merges(op: Op) -> list[tuple[tuple[Value, ...], tuple[Value, ...]]]:
    """The phi nodes of an `if` or a loop: for each result, the two values that merge and what they become."""
    if type(op) is k.IfOp:
        return list(zip(zip(*map(k.yielded, op.blocks), strict=True), zip(op.outputs), strict=True))
    if type(op) is k.LoopOp:
        sources = zip(op.inputs[1:], k.yielded(op.block)[1:], strict=True)
        return list(zip(sources, zip(op.outputs, op.block.args[1:], strict=True), strict=True))
    return []


def controls(op: Op) -> tuple[Value, ...]:
    """The values that decide whether, and how often, the regions of `op` run."""
    return (op.inputs[0], k.yielded(op.block)[0]) if type(op) is k.LoopOp else op.inputs[:1]
