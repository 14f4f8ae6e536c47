"""Loop-invariant code motion, which is far quicker on structured loops than as one of LLVM's passes."""

from dataclasses import dataclass
from typing import ClassVar, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.interfaces import MAPPED, ON_CPU, Stages
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.lowering.branch_prediction import expected_condition


@dataclass(frozen=True)
class HoistInvariants(KernelPass):
    """Move each pure op out of the loops that change none of its operands.

    It takes what `map-to-workers` gives. An op leaves neither a cold branch, where it costs nothing and holds
    no register, nor a function.

        kernel.loop %i < %n {             %s = simd.splat %a
          %s = simd.splat %a        ->    kernel.loop %i < %n {
          %y = kernel.mul %s, %x            %y = kernel.mul %s, %x
    """

    name = "hoist-invariants"
    STAGES: ClassVar[Stages] = ON_CPU & MAPPED

    def run(self, func: k.FuncOp) -> None:
        if len(func.body.blocks) > 1:
            raise self.refuse(func, "it takes a worker with loops and ifs, as map-to-workers gives")
        _hoist(func.block, [], 0, {})


def is_speculatable(op: Op) -> bool:
    """Whether an op may run where it would not have. A mathematical function takes any argument."""
    return op.EFFECTS.pure or type(op) is machine.FunctionOp


def _hoist(block: Block, loops: list[Op], floor: int, depths: dict[Value, int]) -> None:
    """Hoist from a block that lies in these `loops`, outermost first, but out of none of the first `floor`.

    `depths` has the number of loops around each value's definition, where that is not 0.
    """
    inside = len(loops)
    depths.update(dict.fromkeys(block.args, inside))
    for op in ops(block):
        depth = inside
        if type(op) is k.LoopOp:
            _hoist(op.block, [*loops, op], floor, depths)
        elif type(op) is k.IfOp:
            expected = expected_condition(op)
            for side, is_cold in zip(op.blocks, (expected is False, expected is True), strict=True):
                _hoist(side, loops, inside if is_cold else floor, depths)
        elif type(op) is k.FunctionOp:
            _hoist(op.block, loops, inside, depths)
        elif floor < inside and is_speculatable(op) and type(op) is not k.UnlikelyOp:
            depth = max([floor, *(depths.get(value, 0) for value in op.inputs)])
            if depth < inside:
                cast(Block, loops[depth].parent).insert_op_before(block.detach_op(op), loops[depth])
        for value in op.results:
            depths[value] = depth
