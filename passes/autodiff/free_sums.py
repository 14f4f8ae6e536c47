"""Accurate sums for the cotangents of a loop's free values, which are those that it uses from outside.

The loop may have added millions of terms to an array, which is accurate, so these sums must be too. Each
starts from zero, and is added to the outer scope's when the loop ends, so nested loops do not pile up errors.
"""

from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import f32, f64
from kerngrad.passes.analysis.repeats import most_trips
from kerngrad.passes.autodiff.sweep import Cotangents, Sweep
from kerngrad.passes.summation import BLOCK, Variable, absorb_blocks


class FreeSums:
    """One sum for each free value of a loop. The adjoint carries them, starting with `initial`.

    A long f32 sum is blocked, which takes a local. If it may have no locals, it is made in f64 instead.
    """

    def __init__(self, sweep: Sweep, loop: k.LoopOp, may_have_locals: bool = True, trips: int = 0) -> None:
        """`trips` is the trip count of the adjoint, if that does not reverse every trip of the loop."""
        self._b = b = sweep.b
        self._values = sweep.free_values(loop)
        long = [value for value in self._values if value.type is f32 and (trips or most_trips(loop)) > BLOCK]
        # Without shadows this is the adjoint of `kg.grad` or of a rule, which may be reversed in turn.
        blocked = may_have_locals and bool(sweep.shadows)
        self._totals = {value: Variable(b) for value in long if blocked}
        wide = set() if blocked else set(long)
        self.initial = [b.constant(0.0, f64 if value in wide else value.type) for value in self._values]

    def add(self, carried: Sequence[Value], trip: Cotangents) -> list[Value]:
        """The `carried` partial sums, plus the cotangents that one trip has found."""
        b, terms = self._b, map(trip.known.get, self._values)
        return [
            partial if term is None else b.op(k.AddOp, partial, b.convert(term, partial.type))
            for partial, term in zip(carried, terms, strict=True)
        ]

    def end_trip(self, counter: Value, carried: Sequence[Value]) -> list[Value]:
        """The partial sums for the next trip. At the end of a block they move into their totals."""
        totals = {n: self._totals[value] for n, value in enumerate(self._values) if value in self._totals}
        return absorb_blocks(self._b, counter, totals, carried)

    def add_to_scope(self, results: Sequence[Value], outer: Cotangents) -> None:
        """Add the finished sums to the cotangents of the scope around the loop."""
        for value, result in zip(self._values, results, strict=True):
            partial = Expr(self._b, result).convert(value.type)
            total = self._totals.get(value)
            outer.add(value, (total.get(self._b) + partial if total else partial).value)
