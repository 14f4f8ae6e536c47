"""How the derivatives that a custom rule takes flow through it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.graph import Graph


def derivatives(op: k.CustomOp, rule: k.FuncOp) -> Sequence[Value]:
    """The tangents or the cotangents among the arguments of one of the op's rules."""
    return rule.block.args[len(op.inputs) :]


def dependents(rule: k.FuncOp, sources: Sequence[Value]) -> set[Hashable]:
    """The floats that are computed from `sources`, by way of floats. Calls are followed into their bodies."""
    graph = Graph()
    for op in walk(rule.block):
        if type(op) is k.CustomBeginOp or type(op) is k.CustomOp:
            for source, result in zip(_passed_on(op), op.outputs, strict=True):
                graph.link([source], [result])
        elif isinstance(op, k.ElementwiseOp | t.TensorOp) and is_float(op.outputs[0].type):
            graph.link(op.inputs, op.outputs)
        else:
            graph.link_merges(op)
    return graph.downstream(sources)


def _passed_on(op: k.CustomBeginOp | k.CustomOp) -> Sequence[Value]:
    return op.values if isinstance(op, k.CustomOp) else op.inputs


@dataclass(frozen=True)
class LegalizeRules(ThreadPass):
    """Write a kernel's custom rules as the built-in ones are written, so that a zero derivative stays zero.

    Where a jvp rule passes a tangent to a function with a rule, the call becomes that function's body.
    Only the body can be transposed: a linear function may be its own rule.

        %d = kernel.mul %slope, %dx    ->    %d = kernel.scale %dx, %slope
    """

    name = "legalize-rules"

    def run(self, func: k.FuncOp) -> None:
        calls = [op for each in (func, *func.rules) for op in walk(each.block) if type(op) is k.CustomOp]
        uses = {rule: (op, kind) for op in calls for kind in k.RULE_KINDS if (rule := op.rule(kind))}
        for rule, (op, kind) in uses.items():
            legalizer = _Legalizer(rule, derivatives(op, rule), opens_calls=kind == "jvp")
            results, end = legalizer.block(rule.block, legalizer.b.entry.args), rule.block.last_op
            set_body(rule, legalizer.b, results)
            assert end and rule.block.last_op
            rule.block.last_op.location = end.location


class _Legalizer(Rebuilder):
    """Copies a rule, with a `kernel.scale` for each product or quotient of a derivative and a slope."""

    def __init__(self, rule: k.FuncOp, sources: Sequence[Value], opens_calls: bool) -> None:
        super().__init__(fresh_body(rule), {})
        self._dependents = dependents(rule, sources)
        self._opens_calls = opens_calls

    def op(self, op: Op) -> Sequence[Value]:
        b, carries = self.b, [operand in self._dependents for operand in op.inputs]
        if (type(op) is k.CustomBeginOp or type(op) is k.CustomOp) and self._opens_calls and any(carries):
            return self.new(_passed_on(op))
        if type(op) is k.MulOp:  # A zero may stand for a derivative, as those in `kg.diag(dv)` do.
            for factor in self.new(op.inputs):
                if k.constant_value(factor) == 0:
                    return [factor]
        if type(op) is k.MulOp and carries[0] != carries[1]:
            return [b.op(k.ScaleOp, *self.new(op.inputs)[:: 1 if carries[0] else -1])]
        if type(op) is t.MatmulOp and any(carries):
            return [t.matmul(b, self.values[op.lhs], self.values[op.rhs], strong_zero=True)]
        if type(op) is k.DivOp and carries == [True, False]:
            derivative, divisor = self.new(op.inputs)
            return [b.op(k.ScaleOp, derivative, (1.0 / Expr(b, divisor)).value)]
        return super().op(op)
