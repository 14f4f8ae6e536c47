"""The derivatives of a call that has a custom rule.

Forward mode copies a jvp rule in, and reverse mode a vjp rule.
A jvp rule is linear in its tangents, so its own adjoint with respect to them,
taken where they are zero, is its transpose. Either way the rule gets the replayed arguments and results,
which still have their derivatives. So the adjoint can be differentiated again, and that gives the
derivative of the rule.
"""

from collections.abc import Sequence
from functools import reduce

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import Rebuilder
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.linear import derivatives
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Replay, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder


def activity(graph: ActivityGraph, op: k.CustomOp) -> None:
    graph.link(op.arguments, op.outputs)
    for value, result in zip(op.values, op.outputs, strict=True):
        graph.link([value], [result])  # for a derivative that no rule covers, which is refused


def tangent(forward: TangentBuilder, op: k.CustomOp) -> None:
    """Inline the call's jvp rule."""
    rule = op.rule("jvp")
    assert rule is not None
    arguments = [*forward.new(rule_operands(op)), *forward.dense(op.arguments)]
    tangents = Rebuilder(forward.b, {}).block(rule.block, arguments)
    forward.tangents.update(zip(op.outputs, tangents, strict=True))


def adjoint(sweep: Sweep, op: k.CustomOp) -> OpPullback | None:
    """Replay the call. Its pullback inlines the vjp rule, or else the transpose of the jvp rule."""
    sweep.repeat(op)
    if not any(map(sweep.activity.is_active, op.outputs)):
        return None

    def pullback(cotangents: Cotangents) -> None:
        seeds = [cotangents.known.pop(result, None) for result in op.outputs]
        shares: Sequence[Value | None] = ()
        if any(seeds) and (vjp := op.rule("vjp")):
            shares = _apply(sweep, op, vjp, seeds)
        elif any(seeds) and (jvp := op.rule("jvp")):
            shares = _transpose(sweep, op, jvp, seeds)
        for argument, share in zip(op.arguments, shares, strict=False):
            cotangents.add(argument, share)

    return pullback


def rule_operands(op: k.CustomOp) -> list[Value]:
    """What a rule takes before its derivatives: the operands, with the results in place of the values."""
    return [*op.arguments, *op.outputs, *op.inputs[len(op.arguments) + len(op.outputs) :]]


def _apply(sweep: Sweep, op: k.CustomOp, rule: k.FuncOp, seeds: Sequence[Value | None]) -> list[Value]:
    """Inline a vjp rule on the cotangents `seeds`, and give the cotangents of the call's arguments."""
    b = sweep.b
    dense = [seed or b.constant(0.0, result.type) for seed, result in zip(seeds, op.outputs, strict=True)]
    shares = Rebuilder(b, {}).block(rule.block, [*sweep.replay.new(rule_operands(op)), *dense])
    # A rule that is not linear may make something of nothing, as g / abs(g) does. A share that is
    # zero already is left alone, since it may have a derivative that is not.
    nothing = reduce(Expr.__and__, (Expr(b, seed).eq(0.0) for seed in seeds if seed))
    return [where(nothing & Expr(b, share).ne(0.0), 0.0, Expr(b, share)).value for share in shares]


def _transpose(
    sweep: Sweep, op: k.CustomOp, rule: k.FuncOp, seeds: Sequence[Value | None]
) -> list[Value | None]:
    """Emit the transpose of a jvp rule on the cotangents `seeds`, and give those of the call's arguments."""
    b, tangents = sweep.b, derivatives(op, rule)
    arguments = [*sweep.replay.new(rule_operands(op)), *(b.constant(0.0, t.type) for t in tangents)]
    if any(isinstance(inner, k.ReportOp) for inner in walk(rule.block)):
        Rebuilder(b, {}).block(rule.block, arguments)  # for its checks, which a replay leaves out
    graph = ActivityGraph(
        rule,
        sweep.activity.rules,
        sources=[t for t, x in zip(tangents, op.arguments, strict=True) if sweep.activity.is_active(x)],
        sinks=[result for result, seed in zip(k.yielded(rule.block), seeds, strict=True) if seed],
    )
    # No tangent reaches a call in a rule that is legal. One that does must not be expanded for ever.
    rules = {kind: each for kind, each in sweep.rules.items() if kind is not k.CustomOp}
    inner = Sweep(Replay(b, {}, set()), graph, {}, rules, sweep.stack_bytes)
    cotangents = inner.cotangents()
    inner.block(rule.block, arguments, seeds, cotangents)
    return [cotangents.known.get(tangent) for tangent in tangents]
