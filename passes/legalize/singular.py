"""Derivatives that do not exist fail the threads that use them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import Rule, ThreadPass, dce, formula, fresh_body, rewrite, set_body
from kerngrad.dialects.types import is_float, shape_of
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff.elementwise import carriers
from kerngrad.passes.autodiff.forward import Forward
from kerngrad.passes.autodiff.singular import refuse_derivative
from kerngrad.passes.tensors.lower import LowerTensors


@dataclass(frozen=True)
class ExpandSingular(ThreadPass):
    """Fail a thread that uses a tangent which does not exist, and drop the marks that guided autodiff.

    Such a tangent is a `kernel.singular` of order 0. Its taint follows it through arithmetic, and is checked
    where it is stored or used in any other way. So one that a select or a branch discards does no harm.

        %t = kernel.singular %d, %bad {order = 0}        %taint = kernel.select %bad, %one, %zero
        %u = kernel.select %c, %t, %e              ->    %u = kernel.select %c, %d, %e
        kernel.store %y_tangent[%i], %u                  %left = kernel.select %c, %taint, %zero
                                                         %fine = kernel.ne %left, %one
                                                         kernel.check %fine, %i {error = "gradient"}
                                                         kernel.store %y_tangent[%i], %u
    """

    name = "expand-singular"

    def run(self, func: k.FuncOp) -> None:
        if not any(
            isinstance(op, k.SingularOp | k.FactorsOp | k.LinearOp | k.GaugeOp) for op in walk(func.block)
        ):
            return
        marks: dict[type[Op], Rule] = {
            k.SingularOp: lambda b, op: [op.value] if op.integer("order") else None,
            k.FactorsOp: lambda b, op: op.inputs[len(op.matrix) :],
            k.LinearOp: formula(Expr.__mul__),
            **dict.fromkeys([k.InvariantOp, k.CompleteOp, k.RecordedOp], lambda b, op: [op.rhs]),
        }
        rewrite(func, marks)
        dce(func)
        if k.SingularOp in map(type, walk(func.block)):
            LowerTensors().run(func)  # Each component has a taint of its own.
            checker = _Checker(func, [op for op in walk(func.block) if type(op) is k.SingularOp])
            set_body(func, checker.b, checker.block(func.block, checker.b.entry.args))


class Taint(Forward):
    """Taint tracking. In place of a tangent, a float has the number of a `kernel.singular`, or 0.

    It has the number if it was computed from that op's result while the op's condition held.
    """

    def __init__(self, b: Builder, activity: Activity, numbers: Mapping[k.SingularOp, int]) -> None:
        super().__init__(b, activity)
        self.numbers = numbers

    def derive(self, op: Op) -> None:
        if not op.EFFECTS.pure:  # Locals keep taints as they would keep tangents.
            return super().derive(op)
        b, taints = self.b, [self.tangents[value] for value in _followed(op) if value in self.tangents]
        if type(op) is k.SelectOp and taints:
            self.tangents[op.output] = b.select(self.values[op.condition], *self.dense(op.inputs[1:]))
            return
        for result in op.outputs if taints else ():
            converted = dict.fromkeys(_like(b, taint, result.type, op) for taint in taints)
            self.tangents[result] = reduce(lambda x, y: b.op(k.MaxOp, x, y), converted)
        if type(op) is k.SingularOp and op in self.numbers:
            inherited, condition = Expr(b, *self.dense(op.outputs)), Expr(b, self.values[op.condition])
            self.tangents[op.output] = where(condition, float(self.numbers[op]), inherited).value


def _like(b: Builder, taint: Value, type: Attribute, op: Op) -> Value:
    """A taint as that of a result. An op that mixes a tensor's components taints them all."""
    if shape_of(taint.type) and not isinstance(op, k.ElementwiseOp | k.SingularOp):
        taint = t.extract(b, taint, t.locate(b, taint, "max"))
    return b.convert(taint if shape_of(taint.type) else t.splat(b, taint, shape_of(type)), type)


def _followed(op: Op) -> Sequence[Value]:
    """The operands whose taints pass into the results."""
    if isinstance(op, k.ElementwiseOp):
        return carriers(op) if is_float(op.output.type) else ()
    if isinstance(op, t.TensorOp):
        return [x for x in op.inputs if is_float(x.type)] if is_float(op.outputs[0].type) else ()
    if type(op) is k.CustomOp:
        return op.inputs[: len(op.arguments) + len(op.outputs)]
    return [op.value] if type(op) is k.SingularOp else ()


class _Checker(Taint):
    """Copies a kernel with taints, and checks each where an op that does not pass it on uses its value."""

    def __init__(self, func: k.FuncOp, origins: Sequence[k.SingularOp]) -> None:
        sites = {(op.location, op.string("message")): op for op in origins}
        numbers = {site: number for number, site in enumerate(sites, 1)}
        everything = [value for op in walk(func.block) for value in op.inputs]
        activity = Activity(func, [op.output for op in origins], everything)
        super().__init__(
            fresh_body(func), activity, {op: numbers[op.location, op.string("message")] for op in origins}
        )
        self._sites = list(sites.values())

    def op(self, op: Op) -> Sequence[Value]:
        passes_on = op.regions or type(op) in (k.CallOp, k.GetOp, k.SetOp)  # A local keeps taints too.
        # `lower-tensors` looks for NaNs in all entries of a product, even those that nothing uses.
        passes_on = passes_on or (type(op) is k.NeOp and op.lhs is op.rhs)
        used = () if passes_on else [value for value in op.inputs if value not in _followed(op)]
        for taint in dict.fromkeys(self.tangents[value] for value in used if value in self.tangents):
            for site in self._sites:
                self.b.location = site.location
                refuse_derivative(site, Expr(self.b, taint).eq(self.numbers[site]), site.string("message"))
            self.b.location = op.location
        results = super().op(op)
        return self.new([op.value]) if type(op) is k.SingularOp else results
