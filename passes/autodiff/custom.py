"""The derivatives of a call that has a custom rule.

Forward mode copies a jvp rule in, and reverse mode a vjp rule.
A jvp rule is linear in its tangents, so its own adjoint with respect to them,
taken where they are zero, is its transpose. Either way the rule gets the replayed arguments and results,
which still have their derivatives. So the adjoint can be differentiated again, and that gives the
derivative of the rule.
"""

import math
from collections.abc import Sequence
from functools import reduce

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import Rebuilder
from kerngrad.dialects.types import element_of, info, shape_of
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.linear import derivatives
from kerngrad.passes.autodiff.singular import is_nonzero, refuse_derivative
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Replay, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder

_TOLERANCE = 2.0**-8
"""By how much of their terms two rules may differ, since either may be an approximation."""
_ROUNDING = {32: 2.0**-14, 64: 2.0**-30}
_NOT_TRANSPOSES = (
    "a gradient through this call has no derivative, since the function's defjvp and defvjp rules disagree\n"
    "Make each the transpose of the other, or drop defvjp. To scale a gradient, do so afterwards."
)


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
    if forward.replaces_vjp and op.rule("vjp"):
        _check_transpose(forward, op, tangents)


def _check_transpose(forward: TangentBuilder, op: k.CustomOp, pushed: Sequence[Value]) -> None:
    """Emit a dot-product test: that `<u, jvp(v)> = <vjp(u), v>`, for the call's tangents `v` and a fixed `u`.

    It takes the actual tangents, since rules may agree only on those that occur, such as symmetric ones.
    """
    b, rule = forward.b, op.rule("vjp")
    assert rule is not None
    narrowest = min(
        (element_of(value.type) for value in (*op.arguments, *op.outputs)), key=lambda type: info(type).bits
    )

    def total(values: Sequence[Expr]) -> Expr:
        return reduce(Expr.__add__, [Expr(b, t.total(b, x.value)).convert(narrowest) for x in values])

    def size(values: Sequence[Value]) -> Expr:
        return total([abs(Expr(b, value)) for value in values])

    probes = [_probe(b, n, result.type) for n, result in enumerate(op.outputs)]
    pulled = Rebuilder(b, {}).block(rule.block, [*forward.new(rule_operands(op)), *probes])
    tangents = forward.dense(op.arguments)
    terms = [Expr(b, u) * Expr(b, jv) for u, jv in zip(probes, pushed, strict=True)]
    terms += [-Expr(b, uj) * Expr(b, v) for uj, v in zip(pulled, tangents, strict=True)]
    # Where a slope is small by cancellation, its error goes by the function's typical slope.
    slope = (1.0 + size(forward.new(op.outputs))) / (1.0 + size(forward.new(op.arguments)))
    rounding = _ROUNDING[info(narrowest).bits] * (1.0 + slope) * size(tangents)
    differs = abs(total(terms)) > _TOLERANCE * size([term.value for term in terms]) + rounding
    refuse_derivative(op, differs, _NOT_TRANSPOSES)


def _probe(b: Builder, n: int, type: Attribute) -> Value:
    """The fixed cotangent of result `n` in a dot-product test. Each component of a tensor has its own."""
    first, element = math.cos(2.0 * n + 1.0), element_of(type)

    def step(indices: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
        following = 1.0 - 1.9 * Expr(b, carried[1]) * Expr(b, carried[1])  # a chaotic map of [-1, 1]
        return [t.insert(b, carried[0], following.value, indices), following.value]

    initial = [b.constant(first, type), b.constant(first, element)]
    return t.loop_nest(b, shape, initial, step)[0] if (shape := shape_of(type)) else initial[0]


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
    nothing = reduce(Expr.__and__, (~is_nonzero(Expr(b, seed)) for seed in seeds if seed))
    flags = (Expr(b, t.splat(b, nothing.value, shape_of(share.type))) for share in shares)
    return [
        where(flag & Expr(b, x).ne(0.0), 0.0, Expr(b, x)).value for flag, x in zip(flags, shares, strict=True)
    ]


def _transpose(
    sweep: Sweep, op: k.CustomOp, rule: k.FuncOp, seeds: Sequence[Value | None]
) -> list[Value | None]:
    """Emit the transpose of a jvp rule on the cotangents `seeds`, and give those of the call's arguments."""
    b, tangents = sweep.b, derivatives(op, rule)
    arguments = [*sweep.replay.new(rule_operands(op)), *(b.constant(0.0, x.type) for x in tangents)]
    if any(isinstance(inner, k.ReportOp) for inner in walk(rule.block)):
        Rebuilder(b, {}).block(rule.block, arguments)  # for its checks, which a replay leaves out
    graph = ActivityGraph(
        rule,
        sweep.activity.rules,
        sources=[d for d, x in zip(tangents, op.arguments, strict=True) if sweep.activity.is_active(x)],
        sinks=[result for result, seed in zip(k.yielded(rule.block), seeds, strict=True) if seed],
    )
    # No tangent reaches a call in a rule that is legal. One that does must not be expanded for ever.
    rules = {kind: each for kind, each in sweep.rules.items() if kind is not k.CustomOp}
    inner = Sweep(Replay(b, {}, set()), graph, {}, rules, sweep.stack_bytes)
    cotangents = inner.cotangents()
    inner.block(rule.block, arguments, seeds, cotangents)
    return [cotangents.known.get(tangent) for tangent in tangents]
