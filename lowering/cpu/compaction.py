"""Thread compaction: which loop is worth regrouping its threads for. `regrouping.py` carries it out."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import lcm
from typing import ClassVar, NamedTuple

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Op, Value, integer_attr, ops, walk
from kerngrad.dialects.interfaces import (
    SCALAR_CPU,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import i64, info
from kerngrad.lowering.call_graph import captures
from kerngrad.lowering.cpu import features
from kerngrad.passes.analysis.cost import frequencies
from kerngrad.passes.analysis.uniformity import varying

_PERMUTED_LANES = 8
"""The fewest lanes that compaction needs. A CPU with narrower registers has no quick permutation."""
_MOST_BYTES = 160
"""The most bytes of state that one thread may have. That of a whole batch lies on the stack."""
_OPS_PER_MOVE = 32
"""How many ops a round runs for each value that it moves, so that moving takes a small share of the time."""
_MOST_TRIPS = 64
"""The most trips from one regrouping to the next."""


@dataclass(frozen=True)
class PlanCompaction(KernelPass):
    """Mark the loop in which `vectorize` is to close the gaps that threads leave as they finish.

    It takes what `lower-accesses` gives. The loop must be most of the kernel's work, stand in no branch, hold
    no other loop in which lanes idle, and have no access that relies on neighbouring threads.
    The mark is the number of trips from one regrouping to the next.

        kernel.loop %k < %n (%t = %zero) {          kernel.loop %k < %n (%t = %zero) {
          kernel.yield %varying, %next       ->       kernel.yield %varying, %next
        }                                           } {regroup = 4}
    """

    name = "plan-compaction"
    STAGES: ClassVar[Stages] = SCALAR_CPU

    register: int = 0
    """The f32 values in a register, or 0 for this machine's."""

    def run(self, func: k.FuncOp) -> None:
        loops = [op for op in ops(func.block) if type(op) is k.LoopOp]
        if not loops or (self.register or features.lanes(features.of_host())) < _PERMUTED_LANES:
            return
        varies, counted = varying(func), dict(frequencies(func.block))
        trips = {loop: counted[ops(loop.block)[-1]] for loop in loops}
        work = {loop: 1 + sum(times for _, times in frequencies(loop.block, trips[loop])) for loop in loops}
        loop = max(loops, key=work.__getitem__)
        nests = any(type(op) is k.LoopOp and op in varies for op in k.reached(ops(loop.block)))
        if 2 * work[loop] < sum(counted.values()) or nests or obstacle(func, loop, varies):
            return
        inside, after = live_ins(func, loop, varies)
        moved = [*inside.kept, *loop.outputs]
        if sum(max(info(value.type).size, 4) for value in {*moved, *after.kept}) <= _MOST_BYTES:
            moves = 2 + sum(value in varies for value in moved)
            trip = sum(times for _, times in frequencies(loop.block))
            trips_a_round = min(-(-_OPS_PER_MOVE * moves // trip), _MOST_TRIPS)
            loop.attributes["regroup"] = integer_attr(
                trips_a_round + -trips_a_round % line_length(func, loop, varies)
            )


def line_length(func: k.FuncOp, loop: k.LoopOp, varies: set[Hashable]) -> int:
    """The trips that the lines of `stream-rows` last. A round must use them up, since lanes then move."""
    lines = [op for op in live_ins(func, loop, varies)[0].recomputed if type(op) is k.LocalOp]
    return lcm(*(k.slots(op.output).size for op in lines))


def obstacle(func: k.FuncOp, loop: k.LoopOp, varies: set[Hashable]) -> str | None:
    """Why the threads in a loop cannot be regrouped, if they cannot."""
    if loop.parent is not func.block or loop not in varies:
        return "it is nested, or all threads make the same trips"
    if loop.lanes:
        return "its trips are the lanes"
    if func.axes[-1] != func.lane_axis:
        return "the groups of lanes do not follow one another"
    if not all(info(value.type).bits for needs in live_ins(func, loop, varies) for value in needs.kept):
        return "a local outlives the code before it"
    body = ops(func.block)
    if any(
        type(op) is k.CommonBoundOp and body.index(k.outermost(op)) <= body.index(loop)
        for op in walk(func.block)
    ):
        return "a kernel.common_bound, in it or before it, holds for only one group of lanes"
    placed: set[Value] = set()  # the values that follow from the thread's index, and so may run in order
    pending = list(walk(func.block))[::-1]
    while pending:
        op = pending.pop()
        if type(op) is k.CallOp:
            pairs = zip(op.arguments, op.callee.block.args, strict=True)
            if passed := {parameter for argument, parameter in pairs if argument in placed} - placed:
                placed |= passed
                pending += list(walk(op.callee.block))[::-1]
        sources = [*op.inputs, *(value for region in op.regions for value in k.yielded(region.block))]
        follows = (op.EFFECTS.pure or type(op) is k.IfOp) and all(
            value in placed or value not in varies for value in sources
        )
        placed.update(value for value in op.outputs if follows and value in varies)
    for op in k.reached(ops(loop.block)):
        commutes = isinstance(op, machine.AddToOp | machine.SumOp | machine.SharedAddOp)
        if op.EFFECTS.updates and not commutes:
            return f"it has a {op.name}"
        if isinstance(op, machine.MemoryOp) and op.inputs[0] in placed:
            return "it accesses memory by the thread's index"
        if type(op) is k.ThreadIdOp and op.output in varies:
            return "it asks for the thread's index"
    return None


class LiveIns(NamedTuple):
    """The live-in values of the loop, or of the code after it, from the code before the loop."""

    recomputed: list[Op]
    """The ops that are rematerialized, in program order."""
    kept: list[Value]
    """The values that are saved instead."""


def live_ins(func: k.FuncOp, loop: k.LoopOp, varies: set[Hashable]) -> tuple[LiveIns, LiveIns]:
    """The live-in values of the loop, and those of the code that follows it.

    What depends only on arguments and the thread's index is rematerialized, and so is every address and
    function. The vectorizer then knows as much about them as ever. In the loop, a lane's index is no longer
    known.
    """
    body = ops(func.block)
    before, rest = body[: body.index(loop)], body[body.index(loop) + 1 :]
    fixed = set[Value](func.block.args)
    for op in before:
        if op.EFFECTS.pure and fixed.issuperset(op.inputs):
            fixed.update(op.outputs)

    def needs(used: Iterable[Value], in_loop: bool) -> LiveIns:
        wanted, found = set(used), LiveIns([], [])
        for op in reversed(before):
            if outputs := [value for value in op.outputs if value in wanted]:
                first = outputs[0]
                known = first in fixed and not (in_loop and first in varies)
                if type(op) is k.FunctionOp:
                    found.recomputed.append(op)
                    wanted.update(captures(op))
                elif known or "line" in op.attributes or (op.EFFECTS.pure and first.type is i64):
                    found.recomputed.append(op)
                    wanted.update(op.inputs)
                else:
                    found.kept.extend(outputs)
        return LiveIns(found.recomputed[::-1], found.kept[::-1])

    nested = [inner for op in rest for region in op.regions for inner in walk(region.block)]
    return (
        needs([loop.count, *(value for op in walk(loop.block) for value in op.inputs)], True),
        needs([value for op in (*rest, *nested) for value in op.inputs], False),
    )
