"""Finds additions to neighbouring elements, which can be made as one longer record."""

from collections.abc import Hashable, Iterator

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import ops, walk
from kerngrad.dialects.kernel import AccumulationPlan
from kerngrad.passes.analysis.accesses import Accesses

_LONGEST = 16
"""The most scalars in a coalesced record. A longer one would hold too many registers."""


def runs(func: k.FuncOp) -> Iterator[list[k.AccumulateOp]]:
    """The runs of additions, without atomics, to consecutive elements along the last axis, lowest first.

    A run lies in one block, with no other use of its memory in between, so all of it can sink to its last op.
    """
    if sum(type(op) is k.AccumulateOp and _may_join(op) for op in walk(func.block)) < 2:
        return
    accesses = Accesses(func)
    for block in (func.block, *(region.block for op in walk(func.block) for region in op.regions)):
        for row in _rows(accesses, block):
            run: list[k.AccumulateOp] = []
            for offset in sorted(row):
                if run and (offset - 1 not in row or (len(run) + 1) * len(run[0].values) > _LONGEST):
                    yield run
                    run = []
                run.append(row[offset])
            yield run


def _rows(accesses: Accesses, block: Block) -> Iterator[dict[int, k.AccumulateOp]]:
    """The groups of additions that differ only by a constant in the last index, keyed by that constant."""
    rows: dict[tuple[int, Hashable], dict[int, k.AccumulateOp]] = {}
    for op in ops(block):
        if type(op) is k.AccumulateOp and _may_join(op):
            *outer, last = map(accesses.linear, op.indices)
            others = tuple((frozenset(index.terms.items()), index.offset) for index in outer)
            key = (
                accesses.group[op.array],
                (op.array, op.plan, others, frozenset(last.terms.items())),
            )
            rows.setdefault(key, {}).setdefault(last.offset, op)
        elif op.regions or op.EFFECTS.orders or type(op) is k.CallOp:
            yield from map(rows.pop, list(rows))
        elif isinstance(op, k.AccessOp) and type(op) is not k.AccumulateOp:
            yield from map(rows.pop, [row for row in rows if row[0] == accesses.group[op.array]])
    yield from rows.values()


def _may_join(op: k.AccumulateOp) -> bool:
    """Whether an addition is coloured or privatized, and its array is contiguous along its last index."""
    layout, rank = k.layout(op.array), len(op.indices)
    if (
        not rank
        or op.plan not in (AccumulationPlan.COLORED, AccumulationPlan.PRIVATIZED)
        or not layout.is_packed(rank)
    ):
        return False
    return layout.strides[rank - 1] == layout.block_bytes(rank)
