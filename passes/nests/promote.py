"""Promotion of a thread's parallel loop to an axis of the launch, where it can be scheduled as any other."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, ops, walk, with_nested
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.cost import frequencies
from kerngrad.passes.analysis.footprints import Footprints
from kerngrad.passes.analysis.parallel_loops import ParallelLoops
from kerngrad.protocol.nests import OuterLoop


@dataclass(frozen=True)
class PromoteLoop(ThreadPass):
    """Make the trips of the loop that a kernel ends with threads of their own, along a new last axis.

    The launch must have the loop's count as its extent there. What stood before the loop runs in each trip.

        thread i:                                    thread i, j:
          kernel.loop %j < %n {                ->      %s = kernel.loop %k < %m { ... }
            %s = kernel.loop %k < %m { ... }           kernel.store %y[%i, %j], %s
            kernel.store %y[%i, %j], %s
    """

    name = "promote-loop"

    def run(self, func: k.FuncOp) -> None:
        if (loop := _last_loop(func)) is None:
            raise self.refuse(func, "it takes a kernel that only reads, and then ends with a parallel loop")
        promoter = _Promoter(fresh_body(func), {})
        promoter.loop, promoter.axis = loop, func.integer("rank")
        promoter.block(func.block, promoter.b.entry.args)
        set_body(func, promoter.b)
        func.attributes["rank"] = integer_attr(promoter.axis + 1)


class _Promoter(Rebuilder):
    loop: k.LoopOp
    axis: int

    def op(self, op: Op) -> Sequence[Value]:
        if op is not self.loop:
            return super().op(op)
        counter = self.b.convert(self.b.thread_id(self.axis), op.inputs[0].type)
        return self.block(self.loop.block, [counter])[1:]


def _last_loop(func: k.FuncOp) -> k.LoopOp | None:
    """The loop that a kernel ends with, if its trips may be threads."""
    *before, loop = ops(func.block)[:-1] or [func]
    if type(loop) is not k.LoopOp or loop.outputs or func.integer("rank") >= k.MOST_AXES:
        return None
    accesses = Accesses(func)
    for op in (inner for each in before for inner in with_nested(each)):
        is_load = type(op) is k.LoadOp and not accesses.writes(accesses.group[op.array])
        if not (is_load or op.EFFECTS.pure or type(op) in (k.CheckOp, k.IfOp, k.YieldOp)):
            return None
    return loop if ParallelLoops(accesses).is_parallel(loop) else None


def outer_loop(func: k.FuncOp) -> OuterLoop | None:
    """What a launch needs to decide on `promote-loop`, or None if that is not worth a thought."""
    if func.library or (loop := _last_loop(func)) is None:
        return None
    each_trip = sum(times for _, times in frequencies(loop.block))
    if sum(len(with_nested(op)) for op in ops(func.block)[:-2] if op.inputs) > each_trip:
        return None
    footprints = Footprints(func)
    inner = [op for op in walk(loop.block) if type(op) is k.LoopOp]
    counts = footprints.exactly(loop.count), *(footprints.node(op.count) for op in inner)
    return OuterLoop(footprints.bounds(counts))
