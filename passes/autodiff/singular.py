"""Refusals that depend on values: the derivatives of `kernel.singular`, and the check that fails."""

from collections.abc import Sequence
from functools import reduce
from typing import cast

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, integer_attr, string_attr
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import i32, shape_of
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder


def singular(
    value: Expr, condition: Expr, message: str, sources: Sequence[Value] = (), order: int = 1
) -> Expr:
    """Wrap `value` in a `kernel.singular`: where `condition` holds, it has no derivative of this `order`."""
    if k.constant_value(condition.value) == 0:
        return value
    b, attributes = value.builder, {"order": integer_attr(order), "message": string_attr(message)}
    return Expr(b, *b.make(k.SingularOp, [value.value, condition.value, *sources], [value.type], attributes))


def refuse_derivative(within: Op, condition: Expr, message: str) -> None:
    """Fail with a `GradientError` that names the thread, where `condition` holds.

    `within` is the kernel or one of its ops. The second line of `message` says how to avoid the error.
    """
    while (parent := within.parent_op()) is not None and isinstance(parent, Op):
        within = parent
    b, kernel = condition.builder, cast(k.FuncOp, within)
    added = [axis.value.data for axis in kernel.batch_axes or ()]
    thread = [b.thread_id(axis) for axis in range(kernel.integer("rank")) if axis not in added]
    thread = thread or [b.constant(0, i32)]
    fields = "{}" if len(thread) == 1 else f"({', '.join(['{}'] * len(thread))})"
    problem, _, hint = _escaped(message).partition("\n")
    text = f"{problem}, in thread {fields} of kernel `{_escaped(kernel.sym_name.data)}`\n{hint}"
    b.check((~condition).value, "gradient", text, thread)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def is_nonzero(derivative: Expr) -> Expr:
    """Whether a derivative, or some component of it, is not zero."""
    b = derivative.builder
    return (Expr(b, t.total(b, abs(derivative).value)) if shape_of(derivative.type) else derivative).ne(0.0)


def activity(graph: ActivityGraph, op: k.SingularOp) -> None:
    graph.link([op.value, *op.sources], op.outputs)


def tangent(forward: TangentBuilder, op: k.SingularOp) -> None:
    """Pass the tangent on. Where it does not exist, mark it so that `expand-singular` can follow it."""
    b, order, message = forward.b, op.integer("order"), op.string("message")
    result, condition = Expr(b, *forward.dense([op.value])), Expr(b, forward.values[op.condition])
    if 0 < order <= forward.order:
        if order == 1:
            result = singular(result, condition, message, forward.new(op.sources))
        if op.sources:
            moves = reduce(Expr.__or__, (is_nonzero(Expr(b, each)) for each in forward.dense(op.sources)))
            condition &= Expr(b, t.splat(b, moves.value, shape_of(condition.type)))
        result = singular(result, condition, message, order=0)
    forward.tangents[op.output] = result.value


def adjoint(sweep: Sweep, op: k.SingularOp) -> OpPullback | None:
    """Pass the cotangent on. Where no first derivative exists, one that is not zero fails the thread."""
    sweep.repeat(op)
    if not sweep.activity.is_active(op.output):
        return None

    def pullback(cotangents: Cotangents) -> None:
        if (found := cotangents.known.pop(op.output, None)) is None:
            return
        cotangent, condition = Expr(sweep.b, found), Expr(sweep.b, sweep.replay.values[op.condition])
        if op.integer("order") == 1:
            if shape_of(condition.type):
                reaches = is_nonzero(where(condition, cotangent, 0.0))
            else:
                reaches = condition & is_nonzero(cotangent)
            refuse_derivative(op, reaches, op.string("message"))
            # A cotangent that is zero may still have a derivative, if this is the code of a kg.grad.
            cotangent = singular(cotangent, condition, op.string("message"), [found])
        cotangents.add(op.value, cotangent.value)

    return pullback
