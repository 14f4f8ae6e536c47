"""Accurate sums for the cotangents of a loop's free values, which are those that it uses from outside.

The loop may have added millions of terms to an array, which is accurate, so these sums must be too. Each
starts from zero, and is added to the outer scope's when the loop ends, so nested loops do not pile up errors.
"""

from collections.abc import Sequence
from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import element_of, f32, f64, i1, i32, like, local_type, shape_of
from kerngrad.passes.analysis.repeats import most_trips
from kerngrad.passes.autodiff.sweep import Cotangents, Sweep
from kerngrad.passes.summation import BLOCK, Variable, absorb_blocks, ends_block

_LONGEST_BLOCK = 4096


class FreeSums:
    """One sum for each free value of a loop. The adjoint carries them, starting with `initial`.

    A long f32 sum is blocked, which takes a local. If it may have no locals, it is made in f64 instead.

    A trip may add to a few components of a tensor, and must not pay for all. So the sum for a tensor goes on
    from the `outer` scope's, and trips add to it in place.
    """

    def __init__(
        self, sweep: Sweep, loop: k.LoopOp, outer: Cotangents, may_have_locals: bool = True, trips: int = 0
    ) -> None:
        """`trips` is the trip count of the adjoint, if that does not reverse every trip of the loop."""
        self._b = b = sweep.b
        self._sweep = sweep
        self._values = sweep.free_values(loop)
        most = trips or most_trips(loop)
        long = [value for value in self._values if element_of(value.type) is f32 and most > _block(value)]
        # Without shadows this is the adjoint of `kg.grad` or of a rule, which may be reversed in turn.
        blocked = may_have_locals and bool(sweep.shadows)
        self._totals = {value: Variable(b) for value in long if blocked and value.type is f32}
        self._wide = {value: _WideTotal(b, value) for value in long if blocked and shape_of(value.type)}
        wide = set() if blocked else {value for value in long if value.type is f32}
        begun = {value: outer.known.pop(value, None) for value in self._values if shape_of(value.type)}
        self.initial = [
            begun.get(value) or b.constant(0.0, f64 if value in wide else value.type)
            for value in self._values
        ]

    def scope(self, carried: Sequence[Value]) -> Cotangents:
        """The cotangents that a trip starts with, given the `carried` partial sums."""
        pairs = zip(self._values, carried, strict=True)
        return self._sweep.cotangents({value: partial for value, partial in pairs if shape_of(value.type)})

    def add(self, carried: Sequence[Value], trip: Cotangents) -> list[Value]:
        """The `carried` partial sums, plus the cotangents that one trip has found."""
        b, terms = self._b, map(trip.known.get, self._values)
        return [
            (term or partial)
            if term is None or shape_of(term.type)
            else b.op(k.AddOp, partial, b.convert(term, partial.type))
            for partial, term in zip(carried, terms, strict=True)
        ]

    def end_trip(self, counter: Value, carried: Sequence[Value]) -> list[Value]:
        """The partial sums for the next trip. At the end of a block they move into their totals."""
        totals = {n: self._totals[value] for n, value in enumerate(self._values) if value in self._totals}
        pairs = zip(self._values, absorb_blocks(self._b, counter, totals, carried), strict=True)
        return [
            self._wide[x].absorb(counter, partial) if x in self._wide else partial for x, partial in pairs
        ]

    def add_to_scope(self, results: Sequence[Value], outer: Cotangents) -> None:
        """Add the finished sums to the cotangents of the scope around the loop."""
        for value, result in zip(self._values, results, strict=True):
            partial = Expr(self._b, result).convert(value.type)
            if value in self._wide:
                partial = Expr(self._b, self._wide[value].whole(result))
            total = self._totals.get(value)
            outer.add(value, (total.get(self._b) + partial if total else partial).value)


def _block(value: Value) -> int:
    """The trips in a block of a value's sum: for a tensor, enough to pay for moving all its components."""
    return max(BLOCK, min(1 << (prod(shape_of(value.type)) - 1).bit_length(), _LONGEST_BLOCK))


class _WideTotal:
    """The f64 total of a tensor's blocks. A loop that ends within its first block never touches it."""

    def __init__(self, b: Builder, value: Value) -> None:
        self._b, self._type, self._slot = b, like(value.type, "f", 64), b.constant(0, i32)
        self._total, self._is_set = (b.make(k.LocalOp, (), [local_type(x, 1)])[0] for x in (self._type, i1))
        b.set(self._is_set, self._slot, b.constant(0, i1))

    def _plus(self, partial: Value) -> list[Value]:
        b = self._b
        return [b.op(k.AddOp, b.get(self._total, self._slot), b.convert(partial, self._type))]

    def absorb(self, counter: Value, partial: Value) -> Value:
        """The partial sum for the next trip. At the end of a block it has moved into the total."""
        b, slot = self._b, self._slot

        def move() -> list[Value]:
            (total,) = b.if_(
                b.get(self._is_set, slot),
                lambda: self._plus(partial),
                lambda: [b.convert(partial, self._type)],
            )
            b.set(self._total, slot, total)
            b.set(self._is_set, slot, b.constant(1, i1))
            return [b.constant(0.0, partial.type)]

        return b.if_(ends_block(b, counter, _block(partial)), move, lambda: [partial])[0]

    def whole(self, partial: Value) -> Value:
        b = self._b
        is_set = b.get(self._is_set, self._slot)
        return b.if_(is_set, lambda: [b.convert(self._plus(partial)[0], partial.type)], lambda: [partial])[0]
