"""Classifies a loop's carried values as sums, choices or recurrences, which decides its adjoint's form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.types import shape_of
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.analysis.graph import merges
from kerngrad.passes.autodiff.elementwise import carriers

_Operands = Mapping[type[Op], tuple[int, ...]]

_ADDENDS: _Operands = {k.AddOp: (0, 1), k.SubOp: (0,), k.FmaOp: (2,), k.SelectOp: (1, 2)}
"""The operands that pass into an op's result with a slope of 1."""
_CANDIDATES: _Operands = {k.MinOp: (0, 1), k.MaxOp: (0, 1), k.SelectOp: (1, 2)}
"""For min, max and select, the operands that the result may equal."""


def is_recurrence(activity: ActivityGraph, op: k.LoopOp) -> bool:
    """Whether a loop's trips pass derivatives to one another through the values that they carry."""
    return not all(is_sum(activity, op, slot) for slot in active_slots(activity, op))


def active_slots(activity: ActivityGraph, op: k.LoopOp) -> list[int]:
    """The slots of a loop, which are the positions of its carried values, that have derivatives."""
    return [slot for slot in range(len(op.outputs)) if _carries(activity, op, slot)]


def _carries(activity: ActivityGraph, op: k.LoopOp, slot: int) -> bool:
    return activity.is_active(op.block.args[1 + slot]) or activity.is_active(op.outputs[slot])


class Chain(NamedTuple):
    """The active values of one trip that a carried value's derivative passes into."""

    values: set[Value]
    joints: list[tuple[Sequence[Value], int]]
    """Each group of operands that are combined, and how many of them a sum would have on the chain."""


def is_sum(activity: ActivityGraph, op: k.LoopOp, slot: int) -> bool:
    """Whether each trip adds to a carried value, and differentiates it in no other way."""
    found = _chain(activity, op, slot, _ADDENDS)
    return found is not None and all(
        sum(value in found.values for value in values) == count for values, count in found.joints
    )


def choice_chain(activity: ActivityGraph, op: k.LoopOp, slot: int) -> Chain | None:
    """The chain of a carried value that each trip only keeps or replaces, as a running minimum is."""
    # Each component of a tensor may have a winner of its own, and a search would copy it in each trip.
    return None if any(map(shape_of, op.results.types)) else _chain(activity, op, slot, _CANDIDATES)


def passthrough_chain(op: k.LoopOp, slot: int) -> Chain | None:
    """The values through which a trip may yield a carried value unchanged, whatever other uses that has."""
    values: set[Value] = {op.block.args[1 + slot]}

    def scan(block: Block) -> None:
        for inner in ops(block):
            if type(inner) is k.IfOp:
                for side in inner.blocks:
                    scan(side)
                    pairs = zip(inner.outputs, k.yielded(side), strict=True)
                    values.update([result for result, source in pairs if source in values])
            elif any(inner.inputs[n] in values for n in _CANDIDATES.get(type(inner), ())):
                values.add(inner.output)

    scan(op.block)
    return Chain(values, []) if k.yielded(op.block)[1 + slot] in values else None


def _chain(activity: ActivityGraph, op: k.LoopOp, slot: int, ways: _Operands) -> Chain | None:
    """The chain of the carried value in `slot`, found by following its uses through one trip.

    It is None if the derivative goes into memory, into another slot, or through an operand not among `ways`.
    """
    pending: list[Value] = [op.block.args[1 + slot]]
    chain = Chain(set(pending), [([k.yielded(op.block)[1 + slot]], 1)])
    while pending:
        for use in pending.pop().uses:
            user, value = cast(Op, use.operation), use.operation.operands[use.index]
            owner = cast(Op, user.parent_op()) if type(user) is k.YieldOp else user
            results: Sequence[Value] = ()
            if owner is op:
                if use.index != 1 + slot and _carries(activity, op, use.index - 1):
                    return None
            elif owner.regions:
                sources, results = merges(owner)[use.index - (type(owner) is k.LoopOp)]
                if any(map(activity.is_active, results)):
                    chain.joints.append((sources, 2))
            elif isinstance(user, k.ElementwiseOp):
                if not activity.is_active(user.output) or value not in carriers(user):
                    continue
                if use.index not in ways.get(type(user), ()):
                    return None
                results = user.outputs
                chain.joints.append((user.inputs, 2 if type(user) is k.SelectOp else 1))
            elif isinstance(user, k.AccessOp):
                if activity.needs_shadow(user.array):
                    return None
            elif type(user) is k.CallOp:
                if activity.inside(user).is_active(user.callee.block.args[use.index - 1]):
                    return None
            elif any(map(activity.is_active, user.outputs)):
                return None
            fresh = [
                result for result in results if activity.is_active(result) and result not in chain.values
            ]
            chain.values.update(fresh)
            pending += fresh
    return chain
