"""Folding of the last axis, for launches such as `(n, 3)` in which it would leave most lanes idle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.interfaces import (
    SCALAR_CPU,
    Stage,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, Rebuilder, fresh_body, set_body


@dataclass(frozen=True)
class FoldLastAxis(KernelPass):
    """Run the threads along the launch's last axis as a loop, so that lanes lie along the axis before it.

    It takes what `lower-accesses` gives, and does nothing unless the launch is said to be `narrow`.

        %c = kernel.thread_id {axis = 1}          %n = kernel.launch_dim {axis = 1}
        ...                                 ->    kernel.loop %c < %n { ... }
    """

    name = "fold-last-axis"
    STAGES: ClassVar[Stages] = SCALAR_CPU

    narrow: bool = False

    def run(self, func: k.FuncOp) -> None:
        if not self.narrow:
            return
        if func.folded or func.order or func.jam or func.integer("rank") < 2:
            raise self.refuse(func, "it takes the program of one thread, in a launch of two or more axes")
        if func.sequential:
            raise self.refuse(func, "it would change the order of a sequential kernel's threads")
        b = fresh_body(func)
        folder = _Folder(b, {})
        folder.axis = func.lane_axis

        def thread(index: Value, nothing: Sequence[Value]) -> Sequence[Value]:
            folder.index = index
            folder.block(func.block, b.entry.args)
            return nothing

        b.for_(b.launch_dim(folder.axis), (), thread)
        set_body(func, b)
        self.advance(func, Stage.CPU_THREAD)
        func.attributes["folded"] = UnitAttr()


class _Folder(Rebuilder):
    """Copies the body with the loop's `index` in place of the thread's index along `axis`."""

    axis: int
    index: Value

    def op(self, op: Op) -> Sequence[Value]:
        return (
            [self.index] if type(op) is k.ThreadIdOp and op.integer("axis") == self.axis else super().op(op)
        )
