"""Long f32 sums that do not lose their terms, as IR. Adjoints and additions in place both build them.

Compensated summation (Kahan's) keeps a *compensation term* for each addition, which is what rounding took off
it, and adds that to the next term. Blocked summation pays for this only once in `BLOCK` trips of a loop: the
terms go to a plain partial sum, which is then moved into a compensated total.
"""

from collections.abc import Mapping, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import f32, i32, local_type

BLOCK = 64


class Variable:
    """An f32 that starts at zero. It is a local of one slot, which LLVM keeps in a register."""

    def __init__(self, b: Builder) -> None:
        (self._local,) = b.make(k.LocalOp, (), [local_type(f32, 1)])
        self.set(Expr(b, b.constant(0.0, f32)))

    def get(self, b: Builder) -> Expr:
        return Expr(b, b.get(self._local, b.constant(0, i32)))

    def set(self, value: Expr) -> None:
        b = value.builder
        b.set(self._local, b.constant(0, i32), value.value)

    def absorb(self, partial: Expr) -> Expr:
        """Add a partial sum, and give the compensation term, which starts the next partial sum."""
        total, compensation = two_sum(self.get(partial.builder), partial)
        self.set(total)
        return valid_compensation(compensation, total)


def two_sum(total: Expr, term: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its compensation term, which is exact if `term` is the smaller (Fast2Sum)."""
    rounded = total + term
    return rounded, term - (rounded - total)


def valid_compensation(compensation: Expr, total: Expr) -> Expr:
    """`compensation`, or zero if it is too large to belong to `total`: after an overflow, say, or a store."""
    return where(abs(compensation) * 2.0**22 < abs(total), compensation, 0.0)


def ends_block(b: Builder, counter: Value, block: int = BLOCK) -> Value:
    """Whether the trip with this loop counter is the last of a block."""
    return (Expr(b, counter) & block - 1).eq(block - 1).value


def absorb_blocks(
    b: Builder, counter: Value, totals: Mapping[int, Variable], partials: Sequence[Value]
) -> list[Value]:
    """The partial sums for the next trip. If a block ends, those with a total, by position, move into it."""
    following = dict(enumerate(partials))

    def absorb() -> list[Value]:
        return [total.absorb(Expr(b, partials[n])).value for n, total in totals.items()]

    if totals:
        results = b.if_(ends_block(b, counter), absorb, lambda: [partials[n] for n in totals])
        following.update(zip(totals, results, strict=True))
    return list(following.values())
