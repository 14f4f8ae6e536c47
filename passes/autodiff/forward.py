"""Forward mode: beside each active value, compute its tangent."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.rewriting import ThreadPass, fresh_body, set_body
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff.conflicts import conflicting
from kerngrad.passes.autodiff.registry import REGISTRY, unsupported
from kerngrad.passes.autodiff.tangents import TangentBuilder
from kerngrad.passes.verify.differentiable import verify_differentiable
from kerngrad.protocol.code import Role


@dataclass(frozen=True)
class AutodiffForward(ThreadPass):
    """Make a kernel compute tangents as well, in a `tangent` array beside each array that has one.

    The result is an ordinary kernel, which reverse mode can differentiate.

        %v = kernel.load %x[%i]           %v = kernel.load %x[%i]
        %s = kernel.sin %v          ->    %dv = kernel.load %x_tangent[%i]
        kernel.store %y[%i], %s           %s = kernel.sin %v
                                          %c = kernel.cos %v
                                          %ds = kernel.scale %dv, %c
                                          kernel.store %y[%i], %s
                                          kernel.store %y_tangent[%i], %ds
    """

    name = "autodiff-forward"

    order: int = 1
    """Set to 2 if the tangents will be differentiated again, to refuse points with no second derivative."""
    replaces_vjp: bool = False
    """Set if the tangents stand for a gradient, to refuse a jvp rule that is not its vjp rule's transpose."""

    def run(self, func: k.FuncOp) -> None:
        activity, arrays = Activity(func), func.arrays
        verify_differentiable(func, activity, rules=("jvp",))
        for write in conflicting(activity):
            raise self.refuse(write, "threads may collide here: run resolve-write-conflicts first")
        for op, reason in unsupported(func, activity, REGISTRY.no_tangent):
            raise self.refuse(op, reason)
        tangent_arrays = {
            array: func.add_array(array.type, k.Extra(Role.TANGENT, position))
            for position, array in enumerate(arrays)
            if activity.needs_shadow(array)
        }
        for op in walk(func.block):
            if type(op) is k.AtomicOp:  # Its mark goes, so reverse mode must resolve it afresh.
                op.attributes.pop("resolved", None)
        forward = Forward(fresh_body(func), activity)
        forward.tangent_arrays, forward.order = tangent_arrays, self.order
        forward.replaces_vjp = self.replaces_vjp
        forward.block(func.block, forward.b.entry.args)
        set_body(func, forward.b)


class Forward(TangentBuilder):
    """Copies ops, and gives them tangents by the rules of the registry."""

    def op(self, op: Op) -> Sequence[Value]:
        if op.regions or type(op) is k.CallOp:
            return self._apply_rule(op) or ()
        results = () if type(op) is k.MarkWinnerOp else super().op(op)  # Its tangent replaces a mark.
        self.values.update(zip(op.outputs, results, strict=True))
        if not op.EFFECTS.pure or any(map(self.activity.is_active, op.outputs)):
            self.derive(op)
        return results

    def derive(self, op: Op) -> None:
        """Give tangents to what an op computes or writes. It has no regions, and has been copied."""
        self._apply_rule(op)

    def _apply_rule(self, op: Op) -> Sequence[Value] | None:
        rule = REGISTRY.tangent.get(type(op))
        return rule(self, op) if rule else None
