"""The one place where differentiation refuses a user's code."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.dialects.types import is_float
from kerngrad.language.errors import Frame, GradientError
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.analysis.ordering import protected_accesses
from kerngrad.passes.verify.custom import verify_call


@dataclass(frozen=True)
class VerifyDifferentiable(ThreadPass):
    """Refuse a kernel if a derivative would have to pass through an op that has none.

    It changes nothing. Only the ops between an `active` array and a `seeded` one count.

        %y = kernel.bit_cast %shifted_bits_of_x : f32    // GradientError at this op's location
    """

    name = "verify-differentiable"

    def run(self, func: k.FuncOp) -> None:
        verify_differentiable(func, Activity(func))


def verify_differentiable(func: k.FuncOp, activity: Activity, rules: Sequence[str] = ("vjp", "jvp")) -> None:
    """Run `verify-differentiable` on a function. `rules` are the kinds of rule that the mode can use."""
    ordered = protected_accesses(activity.accesses)
    for op, context in activity.walk():
        if op in ordered:
            _verify_ordered(op, context, reverse="vjp" in rules)
        _verify_op(op, context, rules)


def _verify_op(op: Op, activity: ActivityGraph, rules: Sequence[str]) -> None:
    if type(op) is k.BitCastOp and activity.is_active(op.output) and not is_float(op.operand.type):
        raise _refusal(
            activity.frames(op),
            "a gradient passes through this cast from bits, and the bit work before it has no derivative",
            "To treat the result as a constant, wrap it in kg.detach(...). To give it a derivative, "
            "put the bit work in a @kg.func and write a rule for that with defjvp.",
        )
    if type(op) is k.AtomicOp and activity.is_active(op.output):
        raise _refusal(
            activity.frames(op),
            "a gradient passes through the old value of a float atomic, which depends on the order "
            "in which threads arrive",
            "To treat it as a constant, wrap it in kg.detach(...). Otherwise compute it in an order "
            "that is fixed, such as by a loop in a launch of its own.",
        )
    if type(op) is k.AtomicOp and op.kind.data != "add" and activity.needs_shadow(op.array):
        _verify_sole_writer(op, activity)
    if type(op) is k.CustomOp and any(map(activity.is_active, op.outputs)):
        verify_call(op, activity, rules)


def _verify_ordered(op: Op, activity: ActivityGraph, reverse: bool) -> None:
    """Refuse a derivative through data that threads pass to one another, unless the mode can follow it.

    A tangent is written under the same lock as its value. An adjoint cannot retrace the threads' order.
    """
    assert isinstance(op, k.AccessOp)
    overwrites = type(op) is k.AtomicOp and op.kind.data != "add"
    if reverse or overwrites:
        stored = type(op) is k.StoreOp and activity.needs_shadow(op.array)
        if stored or any(map(activity.is_active, op.values[-1:] if overwrites else op.outputs)):
            raise _refusal(
                activity.frames(op),
                "a gradient passes through data that threads hand to one another, as under a lock, and so "
                "depends on the order in which they arrive",
                "Combine the threads' values with `+=` or an atomic, and read the result in a later launch.",
            )


def _verify_sole_writer(op: k.AtomicOp, activity: ActivityGraph) -> None:
    """Refuse an overwriting atomic if the launch may also store or add to its element.

    The winner of such an atomic is known by the element's final value, which nothing else may change.
    """
    accesses = activity.accesses
    for other in accesses.writes(accesses.group[op.array]):
        alike = type(other) is k.MarkWinnerOp or (type(other) is k.AtomicOp and other.kind.data != "add")
        if not alike and not accesses.never_meet(op, other, across_threads=True):
            raise _refusal(
                activity.frames(op),
                f"a gradient passes through this atomic_{op.kind.data}, but the launch may also store or add "
                "to the same element, so the result depends on the order in which threads arrive",
                "Move the other write to a launch of its own, or to another array.",
            )


def _refusal(place: Sequence[Frame], message: str, hint: str) -> GradientError:
    return GradientError(message, place, hint)
