"""Finds accesses to neighbouring elements, which can be made as one longer record.

A gather or a scatter costs about the same for four scalars as for one. And lanes whose records follow one
another, as in `x[2 * i]` and `x[2 * i + 1]`, move them as whole vectors.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from math import prod

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, ops, producer, walk
from kerngrad.dialects.kernel import AccumulationPlan
from kerngrad.dialects.types import i1, i32, i64
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.accesses import Accesses, counted_loop
from kerngrad.passes.analysis.strides import stepped_axis
from kerngrad.passes.analysis.uniformity import Dependences, varying

_LONGEST: dict[type[Op], int] = {k.AccumulateOp: 16, k.LoadOp: 8, k.StoreOp: 8}
"""The most scalars in a coalesced record. A longer one would hold too many registers."""
_PIECE = 4
"""Elements of so many scalars gain nothing by being loaded or stored together."""
_FURTHEST = 64
"""The most accesses to the same memory that a load or a store is moved past."""


def runs(func: k.FuncOp, has_lanes: bool) -> Iterator[list[k.AccessOp]]:
    """The runs of like accesses to consecutive elements along the last axis, each from its lowest element.

    A run lies in one block. Its loads can all rise to the first, and its writes can all sink to the last.
    Only additions without atomics are joined, unless the target `has_lanes`.
    """
    body = list(walk(func.block))
    found = [op for op in body if isinstance(op, k.AccessOp) and _may_join(op, has_lanes)]
    if len({(type(op), op.array) for op in found}) == len(found):
        return
    finder = _Finder(func, set(found))
    for block in (func.block, *(region.block for op in body for region in op.regions)):
        for row in finder.rows(block):
            run: list[k.AccessOp] = []
            for offset, op in sorted(row.members.items()):
                is_full = (len(run) + 1) * prod(op.shape) > _LONGEST[type(op)]
                if run and (is_full or offset - 1 not in row.members):
                    yield run
                    run = []
                run.append(op)
            yield run


@dataclass
class _Row:
    """Accesses that differ only by a constant in the last index, keyed by that constant."""

    members: dict[int, k.AccessOp] = field(default_factory=dict)
    passed: list[k.AccessOp] = field(default_factory=list)
    """The other accesses to the same memory since the first member."""


class _Finder:
    """Sorts the `candidates` of a kernel into rows."""

    def __init__(self, func: k.FuncOp, candidates: set[k.AccessOp]) -> None:
        self._func, self._accesses, self._candidates = func, Accesses(func), candidates
        self._written = set(filter(self._accesses.writes, list(self._accesses.by_group)))

    @cached_property
    def _varying(self) -> Dependences.Set:
        return varying(self._func)

    def rows(self, block: Block) -> Iterator[_Row]:
        accesses, rows = self._accesses, dict[int, dict[Hashable, _Row]]()
        for op in ops(block):
            if op.regions or op.EFFECTS.orders or type(op) is k.CallOp:
                for group in sorted(self._written.intersection(rows)):
                    yield from rows.pop(group).values()
            if not isinstance(op, k.AccessOp):
                continue
            own, (key, offset) = rows.setdefault(group := accesses.group[op.array], {}), self._key(op)
            if group in self._written:
                ended = [each for each, row in own.items() if self._ends(row, op, each == key)]
                yield from map(own.pop, ended)
                for each, row in own.items():
                    row.passed += [op] * (each != key)
            if key is not None:
                own.setdefault(key, _Row()).members.setdefault(offset, op)
        for own in rows.values():
            yield from own.values()

    def _key(self, op: k.AccessOp) -> tuple[Hashable, int]:
        """The row of an access, or None if it joins none, and its offset there."""
        if op not in self._candidates or (type(op) is not k.AccumulateOp and not self._is_scattered(op)):
            return None, 0
        *outer, last = map(self._accesses.linear, op.indices)
        others = tuple((frozenset(index.terms.items()), index.offset) for index in outer)
        kind = type(op), op.array, op.attributes.get("plan")
        return (kind, others, frozenset(last.terms.items())), last.offset

    def _is_scattered(self, op: k.AccessOp) -> bool:
        """Whether the lanes would need a gather or a scatter for an access by itself."""
        terms = self._accesses.linear(op.indices[-1]).terms
        walks = any(
            not isinstance(atom, int) and counted_loop(atom) and abs(w) == 1 for atom, w in terms.items()
        )
        if walks and not op.shape and not _fills_line(op):  # The row cache does better.
            return False
        stepped = stepped_axis(self._accesses, op, self._func.lane_axis, self._varying)
        return stepped != len(op.indices) - 1 and not self._varying.isdisjoint(op.indices)

    def _ends(self, row: _Row, op: k.AccessOp, is_alike: bool) -> bool:
        """Whether an access to the same memory ends a row, since they may not change places."""
        kind, never_meet = type(next(iter(row.members.values()))), self._accesses.never_meet
        if kind is k.AccumulateOp:
            return type(op) is not kind
        if len(row.passed) >= _FURTHEST:
            return True
        if kind is k.StoreOp:
            return not all(never_meet(op, member, False) for member in row.members.values())
        return is_alike and not all(never_meet(op, each, False) for each in row.passed if each.EFFECTS.writes)


def _fills_line(op: k.AccessOp) -> bool:
    """Whether an access is one of the loads by which `stream-rows` runs ahead."""
    users = (use.operation for value in op.outputs for use in value.uses)
    stores = (producer(user.local) for user in users if type(user) is k.SetOp)
    return any(type(local) is k.LocalOp and local.line for local in stores)


def _may_join(op: k.AccessOp, has_lanes: bool) -> bool:
    """Whether an access is of a kind that can be joined, and its array is contiguous along its last index."""
    layout, rank = k.layout(op.array), len(op.indices)
    if not rank or not layout.is_packed(rank) or layout.strides[rank - 1] != layout.block_bytes(rank):
        return False
    if type(op) is k.AccumulateOp:
        return op.plan in (AccumulationPlan.COLORED, AccumulationPlan.PRIVATIZED)
    # A load may rise above its own bounds check, so what lies beside the array must be safe to read.
    is_plain = type(op) is k.StoreOp or (type(op) is k.LoadOp and layout.padded)
    is_plain &= op.indices[-1].type is i32 or op.indices[-1].type is i64  # Its neighbours do not wrap around.
    is_short = prod(op.shape) < _PIECE and layout.element is not i1
    return has_lanes and is_plain and is_short and not (op.relaxed or op.ordered)
