"""Loop interchange, for the loops over a launch's axes."""

from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import integer_attr, walk
from kerngrad.dialects.rewriting import ThreadPass


@dataclass(frozen=True)
class InterchangeAxes(ThreadPass):
    """Choose the `order` of a worker's loops over the launch's axes, and the axis that the lanes lie along.

    Threads may run in any order, so only attributes change, for `vectorize` and `map-to-workers`.

        kernel.func @f attributes {rank = 2}    ->    ... {rank = 2, order = [1, 0], vector_axis = 0}
    """

    name = "interchange-axes"

    order: tuple[int, ...] = ()
    """The axes, from that of the outermost loop. If there are none, nothing changes."""
    lane_axis: int = -1
    """By default, the last of the `order`."""

    def run(self, func: k.FuncOp) -> None:
        if not self.order:
            return
        lane_axis = self.order[-1] if self.lane_axis < 0 else self.lane_axis
        if sorted(self.order) != list(range(func.integer("rank"))) or lane_axis not in self.order:
            raise self.refuse(func, "the order must have each axis of the launch once, the lanes' among them")
        if func.sequential:
            raise self.refuse(func, "it would change the order of a sequential kernel's threads")
        for op in walk(func.block) if self.order[0] else ():
            if type(op) is k.AccumulateOp and op.plan is k.AccumulationPlan.COLORED:
                raise self.refuse(op, "two-colouring needs the first axis as the outermost loop")
        func.attributes["order"] = ArrayAttr([integer_attr(axis) for axis in self.order])
        func.attributes["vector_axis"] = integer_attr(lane_axis)
