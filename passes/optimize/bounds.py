"""Removal of bounds checks that cannot fail."""

from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, producer
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.rewriting import ThreadPass, dce, rewrite
from kerngrad.passes.analysis.accesses import counted_loop


@dataclass(frozen=True)
class ElideBoundsChecks(ThreadPass):
    """Drop the bounds checks that a loop's own count implies, as in `for j in range(len(x))`.

    kernel.loop %j < %n {
      %ok = kernel.in_range %j, %n      ->    kernel.loop %j < %n {
      kernel.check %ok
    """

    name = "elide-bounds-checks"

    def run(self, func: k.FuncOp) -> None:
        rewrite(func, {k.CheckOp: _elide})
        dce(func)


def _elide(b: Builder, op: k.CheckOp) -> tuple[()] | None:
    test = producer(op.condition)
    return () if type(test) is k.InRangeOp and _is_below(*test.inputs) else None


def _is_below(index: Value, extent: Value) -> bool:
    """Whether `index` is the counter of a loop whose count is at most `extent`."""
    if (loop := counted_loop(index)) is None:
        return False
    trips, limit = k.constant_value(loop.count), k.constant_value(extent)
    return loop.count is extent or (trips is not None and limit is not None and trips <= limit)
