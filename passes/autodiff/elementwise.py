"""The derivatives of element-wise ops. Both modes take their terms from the table in `rules.py`."""

from functools import reduce

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import info
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.rules import Derivative, primals, terms
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder


def carriers(op: k.ElementwiseOp) -> list[Value]:
    """The operands whose derivatives pass into the result.

    An integer has no derivative, but may hold the bits of a float that has one. Those are followed
    too, so that a cast back to float cannot lose a derivative unnoticed.
    """
    source, target = info(op.inputs[-1].type).kind, info(op.output.type).kind
    if type(op) is k.BitCastOp:
        return list(op.inputs)
    if "b" in (source, target) or (source == "f") != (target == "f") or type(op) is k.DetachOp:
        return []
    if target == "f":
        return [operand for operand, term in zip(op.inputs, terms(op), strict=True) if term]
    return [operand for operand in op.inputs if info(operand.type).kind != "b"]


def activity(graph: ActivityGraph, op: k.ElementwiseOp) -> None:
    graph.link(carriers(op), op.outputs)


def tangent(forward: TangentBuilder, op: k.ElementwiseOp) -> None:
    if shares := forward.shares(op):
        forward.tangents[op.output] = reduce(Expr.__add__, shares).value


def adjoint(sweep: Sweep, op: k.ElementwiseOp) -> OpPullback | None:
    sweep.repeat(op)
    if not sweep.activity.is_active(op.output):
        return None

    def pullback(cotangents: Cotangents) -> None:
        if (cotangent := cotangents.known.pop(op.output, None)) is None:
            return
        d = Derivative(Expr(sweep.b, cotangent))
        values = primals(sweep.b, op, sweep.replay.new([op.output, *op.inputs]), sweep.activity.exponentials)
        for operand, term in zip(op.inputs, terms(op), strict=True):
            if term and sweep.activity.is_active(operand):
                cotangents.add(operand, term(d, *values).value.convert(operand.type).value)

    return pullback
