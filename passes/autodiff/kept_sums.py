"""The cotangents of carried values that a long loop uses in every trip, but seldom replaces.

    for k in range(n):
        loss[()] += u * x[k]
        if k == m:
            u = 2.0 * u

While trips keep `u`, its cotangent is a plain sum, which is made by blocks as those of `free_sums.py` are.
"""

from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import f32
from kerngrad.passes.analysis.repeats import most_trips
from kerngrad.passes.autodiff.carried import passthrough_chain
from kerngrad.passes.autodiff.choices import ChainSlopes
from kerngrad.passes.autodiff.sweep import Sweep
from kerngrad.passes.summation import BLOCK, Variable, absorb_blocks


class KeptSums:
    """Blocked sums for the cotangents of the carried values that a trip may keep.

    Each cotangent is a compensated total, which is held here, plus the partial sum that the adjoint carries.

    Each method takes what is carried for all `active` slots, and gives that anew.
    """

    def __init__(self, sweep: Sweep, loop: k.LoopOp, active: Sequence[int]) -> None:
        self._b = sweep.b
        long = [slot for slot in active if loop.outputs[slot].type is f32 and most_trips(loop) > BLOCK]
        chains = {slot: chain for slot in long if (chain := passthrough_chain(loop, slot))}
        self._slopes = ChainSlopes(sweep.replay, loop, chains)
        self._totals = {active.index(slot): Variable(sweep.b) for slot in chains}

    def seeds(self, arguments: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
        """The cotangents to pull back through the trip that has these `arguments`.

        A total goes through the trip only if the trip replaces the value.
        """
        b, seeds = self._b, list(carried)
        slopes = self._slopes.trip(arguments)[1] if self._totals else []
        for (n, total), slope in zip(self._totals.items(), slopes, strict=True):
            kept, before = Expr(b, slope).eq(1.0), total.get(b)
            seeds[n] = (Expr(b, seeds[n]) + where(kept, 0.0, before)).value
            total.set(where(kept, before, 0.0))
        return seeds

    def end_trip(self, counter: Value, carried: Sequence[Value]) -> list[Value]:
        """The partial sums for the next trip. At the end of a block they move into their totals."""
        return absorb_blocks(self._b, counter, self._totals, carried)

    def whole(self, carried: Sequence[Value]) -> list[Value]:
        """The complete cotangents: each partial sum plus its total, if it has one."""
        b, totals = self._b, self._totals
        return [(totals[n].get(b) + Expr(b, x)).value if n in totals else x for n, x in enumerate(carried)]
