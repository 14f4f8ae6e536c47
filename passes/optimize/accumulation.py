"""Chooses how each `+=` on an array stays safe when threads collide."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, producer
from kerngrad.dialects.interfaces import EffectKind
from kerngrad.dialects.kernel import AccumulationPlan
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.accesses import Accesses, AccessTrie
from kerngrad.passes.analysis.repeats import Repeats
from kerngrad.passes.optimize.in_place import add_in_place


@dataclass(frozen=True)
class PlanAccumulation(ThreadPass):
    """Give each accumulation the cheapest safe method, so that few need an atomic.

    Where each thread has its elements to itself, it becomes a load, an add and a store, as `in_place.py`
    tells. That is not accurate enough for a loop that comes back to several f32 elements over and over. Any
    other gets a plan. A `reduction` sums in registers, for an element that is the same in all threads, and
    `maybe_privatized` sums into f64 copies of the array (privatization). Both reach the array only when the
    launch ends, so if the kernel may touch those elements in any other way, the plan is `atomic`. What
    `assume` has planned stands.

        kernel.accumulate %loss[], %v    ->    kernel.accumulate %loss[], %v {plan = #kernel.plan<reduction>}
    """

    name = "plan-accumulation"

    def run(self, func: k.FuncOp) -> None:
        repeats = Repeats(Accesses(func))
        for group in list(repeats.accesses.by_group):
            for op, plan in choose_plans(repeats, group).items():
                op.attributes["plan"] = k.PlanAttr(plan)
        add_in_place(repeats)


def choose_plans(repeats: Repeats, group: int) -> dict[k.AccumulateOp, AccumulationPlan]:
    """The plan of each `+=` on the arrays of an alias group."""
    accesses = repeats.accesses
    if not (sums := [op for op in accesses.by_group[group] if type(op) is k.AccumulateOp]):
        return {}
    assumed = {op.plan for op in sums}
    if AccumulationPlan.OWNED in assumed or repeats.are_private(
        accesses.with_effect(group, EffectKind.UPDATE)
    ):
        return dict.fromkeys(sums, AccumulationPlan.OWNED)
    if AccumulationPlan.COLORED in assumed:
        return dict.fromkeys(sums, AccumulationPlan.COLORED)
    others = AccessTrie(accesses, accesses.other_than(group, k.AccumulateOp))
    return {op: _plan(accesses, op, others) for op in sums}


def _plan(accesses: Accesses, op: k.AccumulateOp, others: AccessTrie) -> AccumulationPlan:
    """The plan of a `+=` that cannot be made in place, given the `others` that access its alias group."""
    if not op.no_overlap and others.may_meet(op, across_threads=True):
        return AccumulationPlan.ATOMIC
    if accesses.invariant.issuperset(op.indices) and _are_cheap(op.indices) and not op.is_whole:
        return AccumulationPlan.REDUCTION
    if not is_float(op.values[0].type):
        return AccumulationPlan.ATOMIC
    return op.plan if op.plan is AccumulationPlan.PRIVATIZED else AccumulationPlan.MAYBE_PRIVATIZED


def _are_cheap(values: Sequence[Value]) -> bool:
    """Whether lowering will keep the ops behind these values pure, so that they can be moved."""
    pending, seen = list(values), set(values)
    while pending:
        if op := producer(pending.pop()):
            if getattr(op, "COST", 0) >= k.UnaryFunctionOp.COST:
                return False
            pending += [operand for operand in op.inputs if operand not in seen]
            seen.update(op.inputs)
    return True
