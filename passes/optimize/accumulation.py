"""Chooses how each `+=` on an array stays safe when threads collide."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, producer, string_attr
from kerngrad.dialects.interfaces import EffectKind
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.repeats import Repeats
from kerngrad.passes.optimize.in_place import add_in_place


@dataclass(frozen=True)
class PlanAccumulation(ThreadPass):
    """Give each accumulation the cheapest safe method, so that few need an atomic.

    Where each thread has its elements to itself, it becomes a load, an add and a store, as `in_place.py`
    tells. That is not accurate enough for a loop that comes back to several f32 elements over and over. Any
    other gets a plan. "uniform" sums in registers, for an element that is the same in all threads, and
    "scattered" sums into f64 copies of the array. Both reach the array only when the launch ends, so
    if the kernel may touch those elements in any other way, the plan is "atomic". What `assume` has
    planned stands.

        kernel.accumulate %loss[], %v    ->    kernel.accumulate %loss[], %v {plan = "uniform"}
    """

    name = "plan-accumulation"

    def run(self, func: k.FuncOp) -> None:
        repeats = Repeats(Accesses(func))
        for group in list(repeats.accesses.by_group):
            for op, plan in choose_plans(repeats, group).items():
                op.attributes["plan"] = string_attr(plan)
        add_in_place(repeats)


def choose_plans(repeats: Repeats, group: int) -> dict[k.AccessOp, str]:
    accesses = repeats.accesses
    if not (sums := accesses.of_kind(group, k.AccumulateOp)):
        return {}
    assumed = {op.string("plan") for op in sums if "plan" in op.attributes}
    if "owned" in assumed or repeats.are_private(accesses.with_effect(group, EffectKind.UPDATE)):
        return dict.fromkeys(sums, "owned")
    if "banded" in assumed:
        return dict.fromkeys(sums, "banded")
    others = accesses.other_than(group, k.AccumulateOp)
    plans = {op: _plan(accesses, op, others) for op in sums}
    copied = [
        op for op in sums if plans[op] == "scattered" and op.attributes.get("plan") == string_attr("copied")
    ]
    return plans | dict.fromkeys(copied, "copied")


def _plan(accesses: Accesses, op: k.AccessOp, others: list[k.AccessOp]) -> str:
    if "apart" not in op.attributes and not all(accesses.never_meet(op, other, True) for other in others):
        return "atomic"
    if accesses.invariant.issuperset(op.indices) and _are_cheap(op.indices):
        return "uniform"
    return "scattered" if is_float(op.values[0].type) else "atomic"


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
