"""Rough counts of a thread's work, from which the runtime decides how to spread a launch."""

from collections.abc import Iterator

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, ops, walk
from kerngrad.dialects.types import f32

_GUESSED_TRIPS = 32
"""For a loop whose count is not a constant. Guessing high costs less than guessing low."""


def frequencies(block: Block, times: int = 1) -> Iterator[tuple[Op, int]]:
    """Each op, and about how often a thread runs it."""
    for op in ops(block):
        yield op, times
        trips = 1
        if type(op) is k.LoopOp:
            count = k.constant_value(op.count)
            trips = _GUESSED_TRIPS if count in (None, k.UNBOUNDED) else max(int(count or 0), 1)
        for region in op.regions:
            yield from frequencies(region.block, min(times * trips, 2**20))


def instructions(func: k.FuncOp) -> int:
    return sum(times * getattr(op, "COST", len(op.inputs)) for op, times in frequencies(func.block))


def collides(func: k.FuncOp) -> bool:
    """Whether a kernel whose sums are planned adds to f32 elements with atomics, whatever copies it gets."""
    return any(
        op.values[0].type is f32 and (op.plan is None or op.plan.data == "atomic")
        if type(op) is k.AccumulateOp
        else type(op) is k.AtomicOp and op.kind.data == "add" and op.output.type is f32
        for op in walk(func.block)
    )


def additions(func: k.FuncOp) -> list[int]:
    """For each array, the scalars that a thread adds to it."""
    counts = dict.fromkeys(func.arrays, 0)
    for op, times in frequencies(func.block):
        if type(op) is k.AccumulateOp:
            counts[op.array] += times * len(op.values)
    return list(counts.values())
