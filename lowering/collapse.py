"""Collapsing of a launch's leading axes, for the batches that give it more than devices take."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, integer_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import ThreadPass, rewrite
from kerngrad.dialects.types import i32
from kerngrad.protocol.code import DEVICE_AXES


@dataclass(frozen=True)
class CollapseAxes(ThreadPass):
    """Merge the leading axes of a launch until four remain, as loop collapsing does to a nest of loops.

    The extents of the merged axes become the kernel's last scalars. It runs after every analysis, since a
    quotient is not affine. For a launch of five axes:

                                                  %t = kernel.thread_id {axis = 0}
        %a = kernel.thread_id {axis = 0}          %a = kernel.floordiv %t, %extent1
        %b = kernel.thread_id {axis = 1}    ->    %b = kernel.mod %t, %extent1
        %c = kernel.thread_id {axis = 2}          %c = kernel.thread_id {axis = 1}
    """

    name = "collapse-axes"

    def run(self, func: k.FuncOp) -> None:
        if (surplus := func.integer("rank") - DEVICE_AXES) <= 0:
            return
        extents = [func.add_argument(i32, f"extent{axis}_") for axis in range(surplus + 1)]

        def thread_id(b: Builder, op: k.ThreadIdOp) -> Sequence[Value]:
            if (axis := op.integer("axis")) > surplus:
                return [b.thread_id(axis - surplus)]
            index = Expr(b, b.thread_id(0))
            for extent in extents[:axis:-1]:
                index //= Expr(b, extent)
            return [(index.apply(k.ModOp, Expr(b, extents[axis])) if axis else index).value]

        def launch_dim(b: Builder, op: k.LaunchDimOp) -> Sequence[Value]:
            axis = op.integer("axis")
            return [b.launch_dim(axis - surplus) if axis > surplus else extents[axis]]

        rewrite(func, {k.ThreadIdOp: thread_id, k.LaunchDimOp: launch_dim})
        func.attributes["rank"] = integer_attr(DEVICE_AXES)
        func.attributes.pop("batch_axes", None)
