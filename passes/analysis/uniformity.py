"""Uniformity (divergence) analysis: the values that may differ between threads that run as SIMD lanes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, string_attr, walk
from kerngrad.dialects.interfaces import (
    UNMAPPED,
    VECTORIZED,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import LocalType
from kerngrad.passes.analysis.graph import Graph, controls


def varying(func: k.FuncOp) -> set[Hashable]:
    """The values that may differ along the launch's last axis, and the ops whose regions may diverge."""
    graph = Graph()
    sources: list[Hashable] = []
    for op in walk(func.block):
        if type(op) is k.CallOp:  # All calls share one body, in which an argument varies if it does at any.
            block = op.callee.block
            for source, target in zip(op.arguments + k.yielded(block), block.args + op.outputs, strict=True):
                graph.link([source], [target])
            graph.link(_regions_between(op, func), [op.callee])
        elif type(op) is k.FunctionOp:
            pass
        elif op.regions:
            graph.link_merges(op)
            graph.link(controls(op), [op])
            # Not a loop's arguments: the lanes that remain have all made as many trips.
            graph.link([op], op.outputs)
        elif op.EFFECTS.writes:
            sources += op.outputs  # Each thread runs it in turn, so an atomic gives each another result.
            for local in op.written([x for x in op.inputs if type(x.type) is LocalType]):
                graph.link([*op.inputs, *_regions_between(op, local.owner.parent_op())], [local])
        elif type(op) is k.ThreadIdOp:
            sources += op.outputs * (op.integer("axis") == func.lane_axis)
        elif type(op) is not k.CommonBoundOp:
            graph.link(op.inputs, op.outputs)
    return graph.downstream(sources)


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
