"""`kg.grad`: a gradient within one thread, as ordinary code that any mode can differentiate again.

That code is the adjoint of the function's body, with one exception. The adjoint of a recurrence keeps
checkpoints in locals, through which reverse mode cannot go. So there the adjoint gives only the gradient's
value, and a `kernel.recorded` takes the derivative from a slower form that has no locals, and which a
launch that is not differentiated drops.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.locations import frames
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, replace, set_body
from kerngrad.dialects.types import i32, shape_of
from kerngrad.language.errors import GradientError
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.autodiff import loops, singular
from kerngrad.passes.autodiff.carried import is_recurrence
from kerngrad.passes.autodiff.factors.differentiate import differentiate_factors
from kerngrad.passes.autodiff.forward import Forward
from kerngrad.passes.autodiff.linear import LegalizeRules, dependents, derivatives
from kerngrad.passes.autodiff.registry import REGISTRY
from kerngrad.passes.autodiff.sweep import AdjointRule, Replay, Sweep
from kerngrad.passes.legalize.bounds import check_accesses
from kerngrad.passes.legalize.cast_bits import LegalizeCastBits
from kerngrad.passes.legalize.singular import Taint
from kerngrad.passes.optimize.simplify import Simplify
from kerngrad.passes.verify.differentiable import verify_differentiable

_STACK_BYTES = 512
"""The memory for one loop's checkpoints. The target is not known yet, and a GPU thread can spare this."""
_FEW_VARIABLES = 3
"""Up to this many forward passes over a recurrence cost no more than its adjoint."""


@dataclass(frozen=True)
class ExpandGradients(ThreadPass):
    """Replace each `kernel.gradient`, in a kernel and its rules, by the ops that compute it, innermost first.

    The function's own body stays, for the sake of its checks and prints. It writes nothing, so the loads
    that the gradient repeats see what it saw.

        %v = kernel.grad_begin %x
        %y = kernel.sin %v             ->    %g = kernel.cos %x
        %g = kernel.gradient %y, %v
    """

    name = "expand-gradients"

    def run(self, func: k.FuncOp) -> None:
        if not any(map(_has_markers, (func, *func.rules))):
            return
        LegalizeRules().run(func)
        for rule in func.rules:
            _expand(rule, func)
        if _has_markers(func):
            _expand(func, func)
            # The check of a load that only a derivative needs would keep the slower form alive.
            check_accesses(func, among=live(func, values_only=True))
            Simplify().run(func)


def _has_markers(func: k.FuncOp) -> bool:
    return any(type(op) is k.GradBeginOp for op in walk(func.block))


def _expand(func: k.FuncOp, kernel: k.FuncOp, waiting: Sequence[k.FuncOp] = ()) -> None:
    """Expand the gradients of a kernel or of one of its rules. The `waiting` ones need this one first."""
    if not _has_markers(func):
        return
    while True:
        LegalizeCastBits().run(func)  # Rules have not been through it, nor has what was copied from them.
        differentiate_factors(func, _innermost_activity)
        gradients = [op for op in walk(func.block) if type(op) is k.GradientOp]
        innermost, activity = _innermost(func), _innermost_activity(func)
        rules = _rules([inner for op in innermost for inner in op.contents()], activity)
        if unready := [(call, rule) for call, rule in rules if _has_markers(rule)]:
            call, rule = unready[0]
            if rule is func or rule in waiting:
                raise GradientError(
                    "kg.grad needs the derivative rule of this call, which in turn needs this gradient",
                    frames(call.location),
                    "In the rule, take the gradient of a function that has no rule.",
                )
            _expand(rule, kernel, [*waiting, func])
            continue
        verify_differentiable(func, activity)
        kept = {producer(op.inputs[1]) for op in gradients if op not in innermost}
        expander = _Expander(fresh_body(func), activity, {*kept, *gradients} - {*innermost})
        set_body(func, expander.b, expander.block(func.block, expander.b.entry.args))
        Simplify().run(func)
        if not _has_markers(func):
            break
    if func is not kernel:
        LegalizeRules().run(kernel)


def _innermost(func: k.FuncOp) -> list[k.GradientOp]:
    """The gradients of a function that have no other gradient inside them."""
    gradients = (op for op in walk(func.block) if type(op) is k.GradientOp)
    return [op for op in gradients if k.GradientOp not in map(type, op.contents())]


def _innermost_activity(func: k.FuncOp) -> Activity:
    """The activity of all innermost gradients at once, since a derivative ends at its own gradient."""
    gradients = _innermost(func)
    return Activity(func, [v for op in gradients for v in op.inputs[1:]], [op.inputs[0] for op in gradients])


def _rules(ops: Sequence[Op], activity: Activity) -> list[tuple[k.CustomOp, k.FuncOp]]:
    """The calls among `ops` that a derivative passes through, each with the rule that an adjoint uses."""
    calls = [op for op in ops if type(op) is k.CustomOp and any(map(activity.is_active, op.outputs))]
    return [(call, rule) for call in calls if (rule := call.rule("vjp") or call.rule("jvp"))]


class _Expander(Rebuilder):
    """Copies a function, and replaces each gradient that is not `kept` by the ops that compute it."""

    def __init__(self, b: Builder, activity: Activity, kept: set[Op | None]) -> None:
        super().__init__(b, {})
        self._activity = activity
        self._kept = kept

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.GradBeginOp and op not in self._kept:
            return self.new(op.inputs)
        if type(op) is not k.GradientOp or op in self._kept:
            return super().op(op)
        contents = op.contents()
        slopes = self._slopes(op, contents)
        kinks = [each for each in contents if type(each) is k.SingularOp and each.integer("order") == 2]
        if not (kinks := [each for each in kinks if self._activity.is_active(each.output)]):
            return slopes
        # A zero cotangent does not tell whether the function discards such a point, or is flat there.
        taint = _SingularTaint(self.b, self._activity, dict.fromkeys(kinks, 1))
        reached = self._jvp(taint, op).ne(0.0)
        message = kinks[0].string("message")
        return [singular.singular(Expr(self.b, slope), reached, message).value for slope in slopes]

    def _jvp(self, forward: Forward, op: k.GradientOp) -> Expr:
        """Copy the body of a gradient's function with `forward`, and give the tangent of its value."""
        forward.values.update(self.values)
        forward.versions = self.versions
        for inner in op.body():
            self.b.location = inner.location
            forward.values.update(zip(inner.outputs, forward.op(inner), strict=True))
        self.b.location = op.location
        return Expr(self.b, *forward.dense(op.inputs[:1]))

    def _slopes(self, op: k.GradientOp, contents: Sequence[Op]) -> Sequence[Value]:
        """Emit a gradient: as an adjoint, as forward passes, or for a recurrence in two forms at once."""
        rules = _rules(contents, self._activity)
        recurs = self._has_recurrence(op, rules)
        # Forward mode cannot use a vjp rule, and would take a pass for each component of a tensor.
        is_reversed = any(call.vjp for call, _ in rules) or any(shape_of(x.type) for x in op.outputs)
        if (recurs or op.forward is not None) and not is_reversed and len(op.outputs) <= _FEW_VARIABLES:
            return self._forward_passes(op)
        if not recurs:
            return self._adjoint(op, loops.adjoint)
        values, last = self._adjoint(op, loops.adjoint), self.b.block.last_op
        slower = self._adjoint(op, loops.without_checkpoints) if is_reversed else self._forward_passes(op)
        self._erase_reports(after=last)
        return [self.b.op(k.RecordedOp, *pair) for pair in zip(slower, values, strict=True)]

    def _has_recurrence(self, gradient: k.GradientOp, rules: Sequence[tuple[k.CustomOp, k.FuncOp]]) -> bool:
        """Whether a derivative passes through a recurrence in a gradient's body, or a loop in a jvp rule."""
        for call, rule in rules:
            carriers = set() if call.vjp else dependents(rule, derivatives(call, rule))
            if any(type(op) is k.LoopOp and not carriers.isdisjoint(op.outputs) for op in walk(rule.block)):
                return True
        contents = self._activity.walk(gradient.body())
        return any(type(op) is k.LoopOp and is_recurrence(activity, op) for op, activity in contents)

    def _adjoint(self, op: k.GradientOp, loop: AdjointRule) -> list[Value]:
        """Emit a gradient in reverse mode, with `loop` as the adjoint rule of loops."""
        value, *variables = op.inputs
        rules = REGISTRY.adjoint | {k.LoopOp: loop}
        sweep = Sweep(
            _DifferentiableReplay(self.b, self.values, set()), self._activity, {}, rules, _STACK_BYTES
        )
        sweep.replay.versions, cotangents = self.versions, sweep.cotangents()
        sweep.span(op.body(), [value], [self.b.constant(1.0, value.type)], cotangents)
        self.b.location = op.location
        return cotangents.dense(variables)

    def _forward_passes(self, op: k.GradientOp) -> Sequence[Value]:
        """Emit a gradient in forward mode, with one pass for each variable, as the trips of a loop."""
        b, variables = self.b, op.inputs[1:]
        zeros = [b.constant(0.0, variable.type) for variable in variables]

        def trip(counter: Value, slopes: Sequence[Value]) -> list[Value]:
            picks = [Expr(b, counter).eq(n) for n in range(len(variables))]
            forward = _Tangents(b, self._activity)
            for variable, picked, zero in zip(variables, picks, zeros, strict=True):
                forward.tangents[variable] = where(picked, 1.0, Expr(b, zero)).value
            slope = self._jvp(forward, op)
            return [
                (Expr(b, total) + where(picked, slope.convert(total.type), 0.0)).value
                for total, picked in zip(slopes, picks, strict=True)
            ]

        count = len(variables)
        return trip(b.constant(0, i32), zeros) if count == 1 else b.for_(b.constant(count, i32), zeros, trip)

    def _erase_reports(self, after: Operation | None) -> None:
        """Erase the checks and prints of custom rules from the latest ops, since others have them already."""
        op, added = self.b.block.last_op, list[Operation]()
        while op is not None and op is not after:
            added += op.walk()
            op = op.prev_op
        for inner in added:
            if isinstance(inner, k.ReportOp):
                replace(inner, ())


class _DifferentiableReplay(Replay):
    """A replay that will be differentiated, and so keeps both forms of an inner gradient."""

    def op(self, op: Op) -> Sequence[Value]:
        return Rebuilder.op(self, op) if type(op) is k.RecordedOp else super().op(op)


class _Tangents(Forward):
    """Forward mode that leaves out checks and prints, which the function's own body makes."""

    def op(self, op: Op) -> Sequence[Value]:
        return () if isinstance(op, k.ReportOp) else super().op(op)


class _SingularTaint(_Tangents, Taint):
    """Finds whether a function's value depends on a point that has no second derivative."""
