"""Finds quotients of the thread's index that neighbours mostly share, such as the number of its tile."""

from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.types import info
from kerngrad.passes.analysis.cost import frequencies
from kerngrad.passes.analysis.uniformity import Dependences

FEWEST_SHARERS = 8
_FEWEST_SCALARS = 4
"""The scalars that a thread must be spared gathering or scattering."""


def shared_quotients(func: k.FuncOp) -> list[Op]:
    """The quotients that are worth making uniform. Each divides the lanes' index by what the launch knows."""
    body = list(walk(func.block))
    if func.sequential or not any(type(op) in (k.FloorDivOp, k.ShrOp) for op in body):
        return []
    if any(type(op) in (k.FunctionOp, k.PauseOp) or op.EFFECTS.orders for op in body):
        return []
    invariant, uniform, counting, found = set[Value](func.block.args), set[Value](), set[Value](), []
    for op in body:
        if type(op) is k.ThreadIdOp:
            (counting if op.integer("axis") == func.lane_axis else uniform).add(op.output)
        elif not op.EFFECTS.pure:
            pass
        elif invariant.issuperset(op.inputs):
            invariant.update(op.outputs)
        elif not (varying := [x for x in op.inputs if x not in invariant and x not in uniform]):
            uniform.update(op.outputs)
        elif len(varying) == 1 and varying[0] in counting and info(op.output.type).kind in "iu":
            divides = op.inputs[-1] in invariant
            if type(op) in (k.AddOp, k.SubOp, k.ConvertOp) or (type(op) in (k.ModOp, k.AndOp) and divides):
                counting.add(op.output)
            elif type(op) in (k.FloorDivOp, k.ShrOp) and divides and _may_be_large(op):
                found.append(op)
    return found if found and _spared(func, found) >= _FEWEST_SCALARS else []


def _may_be_large(op: Op) -> bool:
    if (number := k.constant_value(op.inputs[1])) is None:
        return type(op) is k.FloorDivOp
    return number >= (FEWEST_SHARERS if type(op) is k.FloorDivOp else FEWEST_SHARERS.bit_length() - 1)


def _spared(func: k.FuncOp, quotients: list[Op]) -> int:
    """About how many scalars a thread accesses at addresses that vary only through the `quotients`."""
    dependences = Dependences(func, of_lanes=True)
    before = dependences.on_axis(func.lane_axis)
    after = dependences.apart_from(func.lane_axis, {op.output for op in quotients})
    return sum(
        times * prod(op.shape)
        for op, times in frequencies(func.block)
        if isinstance(op, k.AccessOp) and after.isdisjoint(op.indices) and not before.isdisjoint(op.indices)
    )
