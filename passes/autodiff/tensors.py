"""The derivatives of the tensor dialect's ops. All are linear, apart from the product, which is bilinear.

y = W @ x     ->   dy = dW @ x + W @ dx           W' += outer(y', x);  x' += y' @ W
v = t[k]      ->   dv = dt[k]                     t'[k] += v'
u = t; u[k] = v    du = dt; du[k] = dv            v' += u'[k];  u'[k] = 0;  t' += u'
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.rewriting import copy_op
from kerngrad.dialects.types import info, shape_of
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder


def _numbers(op: Op) -> Sequence[Value]:
    """The operands of an op, without its indices."""
    return op.inputs[: -len(op.starts)] if isinstance(op, t.PartOp) else op.inputs


def carriers(op: Op) -> Sequence[Value]:
    """The operands whose derivatives pass into the results."""
    return [op.inputs[1 - op.integer("slope")]] if "slope" in op.attributes else _numbers(op)


def activity(graph: ActivityGraph, op: Op) -> None:
    if info(op.outputs[0].type).kind != "b":
        graph.link(carriers(op), op.outputs)


def tangent(forward: TangentBuilder, op: Op) -> None:
    b, numbers = forward.b, _numbers(op)
    if not any(number in forward.tangents for number in carriers(op)):
        return
    if type(op) is t.MatmulOp:
        x, y = forward.new(numbers)
        dx, dy = (forward.tangents.get(each) if each in carriers(op) else None for each in numbers)
        terms = (t.matmul(b, p, q, strong_zero=True) for p, q in ((dx, y), (x, dy)) if p and q)
        forward.tangents[op.output] = reduce(partial(b.op, k.AddOp), terms)
    else:
        operands = [*forward.dense(numbers), *forward.new(op.inputs[len(numbers) :])]
        forward.tangents.update(zip(op.outputs, copy_op(b, op, operands), strict=True))


def adjoint(sweep: Sweep, op: Op) -> OpPullback | None:
    sweep.repeat(op)
    if not any(map(sweep.activity.is_active, op.outputs)):
        return None

    def pullback(cotangents: Cotangents) -> None:
        if any(result in cotangents.known for result in op.outputs):
            seeds = cotangents.dense(op.outputs)
            for result in op.outputs:
                cotangents.known.pop(result, None)
            _TRANSPOSES[type(op)](sweep, op, cotangents, *seeds)

    return pullback


def _splat(sweep: Sweep, op: t.SplatOp, cotangents: Cotangents, seed: Value) -> None:
    cotangents.add(op.scalar, t.total(sweep.b, seed))


def _sum(sweep: Sweep, op: t.SumOp, cotangents: Cotangents, seed: Value) -> None:
    cotangents.add(op.whole, t.splat(sweep.b, seed, shape_of(op.whole.type)))


def _pack(sweep: Sweep, op: t.PackOp, cotangents: Cotangents, seed: Value) -> None:
    for component, share in zip(op.inputs, t.unpack(sweep.b, seed), strict=True):
        cotangents.add(component, share)


def _unpack(sweep: Sweep, op: t.UnpackOp, cotangents: Cotangents, *seeds: Value) -> None:
    cotangents.add(op.whole, t.pack(sweep.b, seeds, shape_of(op.whole.type)))


def _extract(sweep: Sweep, op: t.ExtractOp, cotangents: Cotangents, seed: Value) -> None:
    """Add to the part of the cotangent so far, which then takes no more time than reading the part did."""
    (before,), starts = cotangents.dense([op.whole]), sweep.replay.new(op.starts)
    cotangents.known[op.whole] = t.insert(sweep.b, before, seed, starts, op.steps, add=True)


def _insert(sweep: Sweep, op: t.InsertOp, cotangents: Cotangents, seed: Value) -> None:
    b, starts = sweep.b, sweep.replay.new(op.starts)
    cotangents.add(op.part, t.extract(b, seed, starts, op.steps, shape_of(op.part.type)))
    cotangents.add(
        op.whole, seed if op.add else t.insert(b, seed, b.constant(0, op.part.type), starts, op.steps)
    )


def _matmul(sweep: Sweep, op: t.MatmulOp, cotangents: Cotangents, seed: Value) -> None:
    b, (x, y), is_active = sweep.b, sweep.replay.new(op.inputs), sweep.activity.is_active
    product = partial(t.matmul, b, strong_zero=True)
    shares: Sequence[Callable[[], Value]]
    match len(shape_of(x.type)), len(shape_of(y.type)):
        case 2, 2:
            shares = lambda: product(seed, t.transpose(b, y)), lambda: product(t.transpose(b, x), seed)
        case 2, 1:
            shares = lambda: _outer(b, seed, y), lambda: product(seed, x)
        case 1, 2:
            shares = lambda: product(y, seed), lambda: _outer(b, x, seed)
        case _:
            spread = t.splat(b, seed, shape_of(x.type))
            shares = lambda: b.op(k.PairOp, spread, y), lambda: b.op(k.PairOp, spread, x)
    for operand, share in zip(op.inputs, shares, strict=True):
        if is_active(operand) and operand in carriers(op):
            cotangents.add(operand, share())


def _outer(b: Builder, x: Value, y: Value) -> Value:
    (rows,), (columns,) = shape_of(x.type), shape_of(y.type)
    return t.matmul(b, t.reshape(b, x, (rows, 1)), t.reshape(b, y, (1, columns)), strong_zero=True)


_TRANSPOSES: dict[type[Op], Callable[..., None]] = {
    t.SplatOp: _splat,
    t.SumOp: _sum,
    t.PackOp: _pack,
    t.UnpackOp: _unpack,
    t.ExtractOp: _extract,
    t.InsertOp: _insert,
    t.MatmulOp: _matmul,
}
OPS = tuple(_TRANSPOSES)
"""The ops that these rules are for."""
