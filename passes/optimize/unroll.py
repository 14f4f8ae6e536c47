"""Full unrolling of short loops."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.dialects.types import shape_of
from kerngrad.passes.optimize.simplify import Simplify

_MOST_TRIPS = 8
_MOST_OPS = 640
"""The most ops that one loop may have, once it and those inside it are unrolled."""
_MOST_GROWTH = 2000
_LARGE = k.LoopOp, k.CustomOp, k.GradientOp
_IN_PLACE = k.ConstantOp, k.IfOp, t.InsertOp
"""The ops that give a tensor without a loop of their own."""


@dataclass(frozen=True)
class Unroll(ThreadPass):
    """Unroll each short loop that has a constant count and no exit, and that uses its counter.

    What depends on the counter then folds, such as the choice of a vector's component. Additions to
    neighbouring elements can be joined, and the adjoint needs no checkpoints.

        kernel.loop %j < %two {                kernel.accumulate %y[%zero], %v
          kernel.accumulate %y[%j], %v    ->   kernel.accumulate %y[%one], %v
        }
    """

    name = "unroll"

    def run(self, func: k.FuncOp) -> None:
        chooser = _LoopChooser()
        chooser.size(func.block)
        if chooser.loops:
            unroller = _Unroller(fresh_body(func), {})
            unroller.loops = chooser.loops
            set_body(func, unroller.b, unroller.block(func.block, unroller.b.entry.args))
            Simplify().run(func)


class _LoopChooser:
    """Chooses the loops to unroll, within the limits on code size. `loops` has the trip count of each."""

    def __init__(self) -> None:
        self.loops: dict[Op, int] = {}
        self._growth = 0

    def size(self, block: Block) -> int:
        """Choose among the loops of a block, from the inside out, and give the ops that it will have."""
        total = 0
        for op in ops(block):
            inner = sum(self.size(region.block) for region in op.regions)
            trips = _trips(op) if type(op) is k.LoopOp else 0
            growth = self._growth + (trips - 1) * inner
            if trips and trips * inner <= _MOST_OPS and growth <= _MOST_GROWTH:
                self.loops[op], self._growth, inner = trips, growth, trips * inner
            # What autodiff makes of these is too large to copy.
            is_large = type(op) in _LARGE or (
                type(op) not in _IN_PLACE and any(shape_of(x.type) for x in op.outputs)
            )
            total += _MOST_OPS if is_large and op not in self.loops else 1 + inner
        return total


def _trips(loop: k.LoopOp) -> int:
    """The trip count of a loop that qualifies for unrolling, or 0 for one that is to stay."""
    count, go = k.constant_value(loop.count) or 0, k.constant_value(k.yielded(loop.block)[0])
    return int(count) if 0 < count <= _MOST_TRIPS and go == 1 and loop.block.args[0].first_use else 0


class _Unroller(Rebuilder):
    """Copies a kernel, with the body of each of `loops` repeated once for each trip."""

    loops: dict[Op, int]

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is not k.LoopOp or op not in self.loops:
            return super().op(op)
        carried = self.new(op.inputs[1:])
        for trip in range(self.loops[op]):
            _, *carried = self.block(op.block, [self.b.constant(trip, op.count.type), *carried])
        return carried
