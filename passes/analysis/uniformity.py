"""Uniformity (divergence) analysis: the values that may differ between threads that run as SIMD lanes."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, string_attr, walk
from kerngrad.dialects.interfaces import (
    UNMAPPED,
    VECTORIZED,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import LocalType
from kerngrad.passes.analysis.graph import Graph, controls


class Dependences:
    """What may change along an axis of the launch, or from one trip of a loop to the next."""

    Set = set[Hashable]
    """Some values, and the ops whose regions they decide."""

    def __init__(self, func: k.FuncOp, of_lanes: bool = False) -> None:
        """`of_lanes` says that the threads to be compared run in lockstep, and so have common bounds."""
        self._func = func
        self._graph = graph = Graph()
        self._always: list[Hashable] = []
        self._threads: dict[int, list[Value]] = defaultdict(list)
        self._found: dict[Op | int, Dependences.Set] = {}
        for op in walk(func.block):
            if type(op) is k.CallOp:
                # All calls share one body, in which an argument varies if it does at any.
                graph.link_call(op)
                graph.link(_regions_between(op, func), [op.callee])
            elif type(op) is k.FunctionOp:
                pass
            elif op.regions:
                graph.link_merges(op)
                graph.link(controls(op), [op])
                # Not a loop's arguments: the lanes that remain have all made as many trips.
                graph.link([op], op.outputs)
                if type(op) is k.LoopOp and op.lanes:  # Each thread runs it by itself.
                    self._always.append(op)
            elif op.EFFECTS.writes:
                # Each thread runs it in turn, so an atomic gives each another result.
                self._always += op.outputs
                for local in op.written([x for x in op.inputs if type(x.type) is LocalType]):
                    graph.link([*op.inputs, *_regions_between(op, local.owner.parent_op())], [local])
            elif type(op) is k.ThreadIdOp:
                self._threads[op.integer("axis")].append(op.output)
            elif not (of_lanes and type(op) is k.CommonBoundOp):
                graph.link(op.inputs, op.outputs)

    def on_axis(self, axis: int) -> Set:
        """What may differ between threads that are neighbours along an axis."""
        if axis not in self._found:
            self._found[axis] = self._graph.downstream(self._always + self._threads[axis])
        return self._found[axis]

    def apart_from(self, axis: int, uniform: set[Value]) -> Set:
        """What would still differ along an axis if some values did not."""
        others = self.on_axis(axis) - uniform
        return self._graph.downstream(self._always + self._threads[axis], others) - uniform

    def on_loop(self, loop: k.LoopOp) -> Set:
        """What may differ between the trips of a loop, by way of its arguments or of what it writes."""
        if loop not in self._found:
            self._found[loop] = self._graph.downstream([*self._always, *loop.block.args, *self._reread(loop)])
        return self._found[loop]

    def _reread(self, loop: k.LoopOp) -> list[Value]:
        """The values that a loop reads from memory which may change between its trips."""
        body, group = [op for op in walk(loop.block) if not op.regions], self._func.alias_groups()
        is_fenced = any(op.EFFECTS.orders for op in body)
        written = {group[array] for op in body for array in op.written(group)}
        return [
            value
            for op in body
            if not op.EFFECTS.pure and (type(op) is not k.LoadOp or is_fenced or group[op.array] in written)
            for value in op.outputs
        ]


def varying(func: k.FuncOp, axis: int | None = None) -> Dependences.Set:
    """The values that may differ along an axis, by default the lanes', and the ops that may diverge."""
    return Dependences(func, axis is None).on_axis(func.lane_axis if axis is None else axis)


def _regions_between(op: Op, outer: object) -> list[Hashable]:
    """The ops that enclose `op` and lie inside `outer`."""
    found: list[Hashable] = []
    parent = op.parent_op()
    while parent is not None and parent is not outer:
        found.append(parent)
        parent = parent.parent_op()
    return found


@dataclass(frozen=True)
class PrintUniformity(KernelPass):
    """Mark each op as uniform or varying across SIMD lanes, for tests and for the curious.

    %y = kernel.load %x[%i] : f32    ->    %y = kernel.load %x[%i] {lanes = "varying"} : f32
    """

    name = "print-uniformity"
    STAGES: ClassVar[Stages] = UNMAPPED - VECTORIZED

    def run(self, func: k.FuncOp) -> None:
        found = varying(func)
        for op in walk(func.block):
            if op.results and not op.regions:
                op.attributes["lanes"] = string_attr("varying" if op.outputs[0] in found else "uniform")
