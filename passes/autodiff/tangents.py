"""The state of forward mode, on which the tangent rules work. `forward.py` applies them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.rules import Derivative, primals, terms

TangentRule = Callable[["TangentBuilder", Any], Sequence[Value] | None]
"""Gives tangents to what an op computes or writes. An op without regions has been copied already. One with
regions, or a call, is copied by its rule, which returns the new results."""


class TangentBuilder(Rebuilder):
    """A copy of some ops in the making, with the tangents of their active values."""

    order = 1
    """The highest order of derivative that the tangents must be good for."""
    replaces_vjp = False
    """Whether a jvp rule stands for the transpose of its function's vjp rule, which must be checked."""

    def __init__(self, b: Builder, activity: ActivityGraph) -> None:
        super().__init__(b, {})
        self.activity = activity
        self.tangents: dict[Value, Value] = {}
        """The tangent of each value of the original code. One that is absent is zero."""
        self.tangent_arrays: Mapping[Value, Value] = {}
        """The array that holds the tangents of each array that has any. Other arrays hold constants."""

    def dense(self, values: Sequence[Value]) -> list[Value]:
        """The tangents of some old values, with zeros for those that have none."""
        return [self.tangents.get(value) or self.b.constant(0.0, value.type) for value in values]

    def split(self, old: Sequence[Value], active: Sequence[int], new: Sequence[Value]) -> Sequence[Value]:
        """Give the copies of `old`, which start `new`, and keep the rest as the `active` ones' tangents."""
        self.tangents.update(zip([old[n] for n in active], new[len(old) :], strict=True))
        return new[: len(old)]

    def shares(self, op: k.ElementwiseOp) -> list[Expr]:
        """What each operand that has a tangent adds to that of the result."""
        values = primals(self.b, op, self.new([op.output, *op.inputs]), self.activity.exponentials)
        return [
            term(Derivative(Expr(self.b, self.tangents[operand])), *values).value.convert(op.output.type)
            for operand, term in zip(op.inputs, terms(op), strict=True)
            if term and operand in self.tangents
        ]
