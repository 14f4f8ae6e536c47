"""Loads that run ahead along a ragged row, as that of a sparse matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import ThreadPass, replace
from kerngrad.dialects.types import i1, i32, i64, info, local_type
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.strides import stepped_axis
from kerngrad.passes.analysis.uniformity import Dependences

COLUMNS = 8
_MOST_STREAMS = 8


@dataclass(frozen=True)
class StreamRows(ThreadPass):
    """Load eight trips' scalars at once, where a loop of the thread's own length walks along a row.

    Each lane then loads a record in one trip of eight, where it had a gather in each. Only the first scalar
    is known to be in bounds, so the array must be padded. The others are used only after their own checks.

        kernel.loop %k < %n {                 kernel.loop %k < %n {
          %v = kernel.load %a[%s + %k]  ->      kernel.if %k & 7 == 0 { %line = %a[%s + %k], and 7 more }
        }                                       %v = kernel.get %line, %k & 7
    """

    name = "stream-rows"

    lanes: int = 0
    """The SIMD width, if it is known. With 1, nothing changes."""

    def run(self, func: k.FuncOp) -> None:
        loops = [op for op in walk(func.block) if type(op) is k.LoopOp]
        if self.lanes == 1 or func.sequential or all(k.constant_value(x.count) is not None for x in loops):
            return
        accesses = Accesses(func)
        if accesses.invariant.issuperset(loop.count for loop in loops):
            return
        dependences = Dependences(func, of_lanes=True)
        streams = [
            (loop, op)
            for loop in loops
            if loop.count in dependences.on_axis(func.lane_axis) and not k.function_around(loop)
            for op in ops(loop.block)
            if type(op) is k.LoadOp and _is_stream(accesses, dependences, loop, op)
        ]
        for loop, load in streams[:_MOST_STREAMS]:
            _run_ahead(func, loop, load)


def _is_stream(accesses: Accesses, dependences: Dependences, loop: k.LoopOp, load: k.LoadOp) -> bool:
    layout, axis, counter = k.layout(load.array), accesses.func.lane_axis, loop.block.args[0]
    if not layout.padded or not layout.shape or layout.rank < len(layout.shape) or layout.element is i1:
        return False
    if layout.strides[-1] != info(layout.element).size or accesses.writes(accesses.group[load.array]):
        return False
    last, in_loop, by_lane = layout.rank - 1, dependences.on_loop(loop), dependences.on_axis(axis)
    return (
        stepped_axis(accesses, load, counter, in_loop) == last
        and accesses.linear(load.indices[-1]).terms.get(counter) == 1
        and load.indices[-1].type in (i32, i64)
        and not by_lane.isdisjoint(load.indices)
        and stepped_axis(accesses, load, axis, by_lane) != last
    )


def _run_ahead(func: k.FuncOp, loop: k.LoopOp, load: k.LoadOp) -> None:
    b = Builder(func.block, load.location)
    b.block, b.anchor = loop.parent_block() or func.block, loop
    (line,) = b.make(k.LocalOp, (), [local_type(load.output.type, COLUMNS)], {"line": UnitAttr()})
    b.block, b.anchor = loop.block, load
    column, (*outer, last) = Expr(b, loop.block.args[0]).convert(i32) & COLUMNS - 1, load.indices

    def fill() -> Sequence[Value]:
        for n in range(COLUMNS):
            b.set(line, b.constant(n, i32), *b.load(load.array, [*outer, (Expr(b, last) + n).value]))
        return ()

    b.if_(column.eq(0).value, fill)
    replace(load, [b.get(line, column.value)])
