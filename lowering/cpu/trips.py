"""Loop vectorization: the trips of a thread's loop as lanes, where neighbouring threads would do badly."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, ops, walk, with_nested
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, hoist
from kerngrad.dialects.types import f64, i32, info
from kerngrad.lowering.cpu import features
from kerngrad.lowering.cpu.lanes import Lanes, Strided
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.graph import Graph, controls
from kerngrad.passes.analysis.parallel_loops import ParallelLoops, block_ends, partial_sums
from kerngrad.protocol.code import FEWEST_TRIPS, LoopLanes

_MOST_LANES = 32
"""A strip must not straddle the end of a block. The shortest that `block_ends` finds have so many trips."""


@dataclass(frozen=True)
class PlanLoopLanes(ThreadPass):
    """Mark the innermost loops that `vectorize` is to run for one thread at a time, with trips as lanes.

    Their trips must be independent. They may sum cotangents, but the user's own sums keep their order.

        kernel.loop %j < %n {                  kernel.loop %j < %n {
          kernel.store %y[%i, %j], ...   ->      kernel.store %y[%i, %j], ...
        }                                      } {lanes = 32}
    """

    name = "plan-loop-lanes"

    loops: int = LoopLanes.NONE
    """Which loops a launch has found to be long. See `LoopLanes`."""
    register: int = 0
    """The f32 values in a register, or 0 for this machine's."""

    def run(self, func: k.FuncOp) -> None:
        if self.loops not in list(LoopLanes):
            raise self.refuse(func, "the loops are 0 for none, 1 for those along rows, or 2 for all")
        if self.loops == LoopLanes.NONE:
            return
        register = self.register or features.lanes(features.of_host())
        for loop, is_row in ParallelLoops(Accesses(func)).for_lanes().items():
            is_short = (count := k.constant_value(loop.count)) is not None and count < FEWEST_TRIPS
            if (is_row or self.loops == LoopLanes.ALL) and not is_short:
                is_double = any(value.type is f64 for op in walk(loop.block) for value in op.outputs)
                loop.attributes["lanes"] = integer_attr(min(register * (1 if is_double else 2), _MOST_LANES))


def live_ins(loop: k.LoopOp) -> list[Value]:
    """The values from outside that a loop uses."""
    inside = with_nested(loop)
    own = {value for op in inside for value in op.outputs}
    own.update(value for op in inside for region in op.regions for value in region.block.args)
    return list(dict.fromkeys(value for op in inside for value in op.inputs if value not in own))


def varying_by_trip(loop: k.LoopOp) -> set[Hashable]:
    """The values and the ifs in a marked loop that differ between its trips."""
    graph = Graph()
    for op in walk(loop.block):
        if op.regions:
            graph.link_merges(op)
            graph.link(controls(op), [op, *op.outputs])
        else:
            graph.link(op.inputs, op.outputs)
    return graph.downstream(loop.block.args)


def in_strips(
    v: Lanes, run: Callable[[Sequence[Op]], None], loop: k.LoopOp, outside: Mapping[Value, Value], own: Value
) -> Sequence[Value]:
    """Build a marked loop for one thread, given its `live_ins`, and its `own` lane in widened locals.

    The vectorizer `v` has the trips as its lanes, and `run` is its method.
    """
    b, ends, sums = v.b, block_ends(loop), partial_sums(loop)
    counter, *arguments = loop.block.args
    count = Expr(b, outside[loop.count]).apply(k.MaxOp, 0)

    def strip(number: Value, carried: Sequence[Value]) -> list[Value]:
        first = Expr(b, number) * v.width
        trips = (count - first).apply(k.MinOp, v.width)
        lane = v.iota()
        v.mask = (lane < Expr(b, v.widen(b.convert(trips.value, i32)))).value
        v.whole[v.mask] = trips.eq(v.width).value
        start = Expr(b, v.widen(first.value))
        v.values = {**outside, counter: (start + lane.convert(start.type)).value}
        v.values.update(zip(arguments, v.zeros(arguments), strict=True))
        v.strided[counter] = Strided(first.value, 1)
        v.computed.add(counter)
        v.counting.add(counter)
        run([op for op in ops(loop.block)[:-1] if op not in ends])
        b.location = loop.location
        known = {**outside, counter: (first + trips - 1).value}
        for total, before in zip(sums, carried, strict=True):
            known[total] = b.op(k.AddOp, before, v.reduce("add", v.masked(v.vector(total).value)))
        for op in ends:
            hoist(b, op.condition, known)
            known.update(zip(op.outputs, _OneLane(v, known, own).op(op), strict=True))
        return [known[value] for value in k.yielded(loop.block)[1:]]

    shift = v.width.bit_length() - 1
    strips = (count >> shift) + (count & v.width - 1).apply(k.MinOp, 1)
    results = b.for_(strips.value, [outside[value] for value in loop.inputs[1:]], strip)
    if type(made := b.anchor.prev_op if b.anchor else b.block.last_op) is k.LoopOp:
        made.attributes["in_strips"] = UnitAttr()  # for `remarks.py`
    return results


class _OneLane(Rebuilder):
    """Copies scalar ops for one thread, which has one lane of each slot in the locals that are widened."""

    def __init__(self, v: Lanes, values: Mapping[Value, Value], lane: Value) -> None:
        super().__init__(v.b, values)
        self._v, self._lane = v, lane

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) not in (k.GetOp, k.SetOp):
            return super().op(op)
        local, slot, *stored = self.new(op.inputs)
        old = self.b.get(local, slot)
        if not stored:
            return [self._v.extract(old, self._lane)]
        self.b.set(
            local, slot, self._v.insert(old, self._lane, *stored) if info(old.type).lanes else stored[0]
        )
        return ()
