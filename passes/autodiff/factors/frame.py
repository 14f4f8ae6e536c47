"""The derivatives of one decomposition, stated in the basis of its own vectors.

With `Z = transpose(U) @ dm @ V`, the values change by the diagonal of Z. Each pair of vectors p < q makes a
turn for each sign in 1 and -1, by the angle

    (Z[p, q] + sign * Z[q, p]) / 2 / (s[q] - sign * s[p])

U turns by that angle, and V by `sign` times it. For `eigh`, U and V are both Q, and the sign is only 1.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import combinations
from typing import NamedTuple, cast

import numpy as np
from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import replace
from kerngrad.dialects.types import f32, f64, info
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff.singular import singular

_REPEATED = {f32: 2.0**-12, f64: 2.0**-28}
"""The relative gap below which a plain quotient by it keeps too few digits."""
_NOISE = 16
"""The error of a computed value, in ulps of the largest."""
_CLOSE = 1 / 16
"""The relative gap below which a quotient's limit may be better than the quotient."""

_MESSAGE = (
    "a derivative reaches the vectors of this decomposition, which have none where its values repeat\n"
    "Use them as in U @ kg.diag(g) @ kg.transpose(V), with a g that treats equal values alike, or use "
    "kg.polar. Do that, and any work on the values that needs a second derivative, in the kernel that "
    "decomposes, or in one kg.map. kg.detach(...) makes the vectors constants."
)


class Entry(NamedTuple):
    """A scalar of U (side 0) or of V (side 1)."""

    side: int
    row: int
    column: int


class Turn(NamedTuple):
    """A rotation of the vectors p and q in their plane, by the derivative of `change` over `gap`."""

    p: int
    q: int
    sign: int
    change: Value
    gap: Value
    close: Value
    repeated: Value

    def sense(self, side: int) -> int:
        """The direction in which U or V makes this turn."""
        return self.sign if side else 1

    def widening(self, column: int) -> float:
        """The change of a value that widens the gap by 1."""
        return {self.p: -0.5 * self.sign, self.q: 0.5}.get(column, 0.0)


def epsilon(type: Attribute) -> float:
    """The machine epsilon of a float type."""
    return float(np.finfo(f"f{info(type).size}").eps)


def total(terms: Iterable[Expr]) -> Expr:
    return reduce(Expr.__add__, terms)


def linear(x: Expr, slope: Expr) -> Expr:
    """`x * slope`, in which differentiation takes `slope` for a constant."""
    return x.apply(k.LinearOp, slope)


def contents(op: Op) -> Iterator[Op]:
    """An op, and all that are in its regions."""
    yield op
    for region in op.regions:
        yield from walk(region.block)


def builder_at(func: k.FuncOp, op: Op) -> Builder:
    """A builder that inserts before `op`."""
    b = Builder(func.block, op.location)
    b.block, b.anchor = cast(Block, op.parent), op
    return b


def _origins(op: k.FactorsOp, activity: Activity) -> list[Value]:
    """The active loads, variables and carried values that the matrix is computed from, within one trip."""
    found, seen, pending = [], set[Value](), list(op.matrix)
    while pending:
        if (value := pending.pop()) in seen or not activity.is_active(value):
            continue
        seen.add(value)
        if (source := producer(value)) is None:
            found += [value] if cast(Block, value.owner).is_ancestor(op) else []
        elif source.regions or source.EFFECTS.pure:
            pending += [operand for inner in contents(source) for operand in inner.inputs]
        else:
            found.append(value)
    return found


class Estimate(NamedTuple):
    """A quantity that should vanish with the gap of a turn."""

    value: Expr
    limit: Expr
    """The derivative of `value` by the gap, which is the limit of their quotient."""
    steepness: Expr
    """The sum of the magnitudes of the terms of `limit`."""
    error: Expr
    """A bound on the rounding error of `value`."""


class Frame:
    """The changes, gaps and turns from which all derivatives of one `kernel.factors` are built.

    Constructing it emits them, just after that op.
    """

    def __init__(self, func: k.FuncOp, op: k.FactorsOp, activity: Activity) -> None:
        self.func, self.op, self.name = func, op, op.outputs[0]
        self.origins = _origins(op, activity)
        self.size = n = op.integer("size")
        self.sides = range((len(op.outputs) - n) // (n * n))
        entries = [Entry(side, i, j) for side in self.sides for i in range(n) for j in range(n)]
        self.vectors = dict(zip(entries, op.outputs[n:], strict=True))
        """The entries of U and V with no derivative of their own, which serve as slopes."""
        self._b = b = builder_at(func, cast(Op, op.next_op))
        b.location = op.location
        self._matrix = [b.op(k.CompleteOp, self.name, value) for value in op.matrix]
        self.values = [b.op(k.RecordedOp, self._change(p, p).value, op.outputs[p]) for p in range(n)]
        """The singular values or eigenvalues, with their derivatives."""
        largest = reduce(lambda x, y: x.apply(k.MaxOp, y), (abs(Expr(b, s)) for s in op.outputs[:n]))
        tiny = float(np.finfo(f"f{info(largest.type).size}").tiny)
        noise = (largest * (_NOISE * epsilon(largest.type))).apply(k.MaxOp, tiny)
        signs = (1, -1)[: len(self.sides)]
        self.turns = [self._turn(p, q, sign, noise) for p, q in combinations(range(n), 2) for sign in signs]

    def _change(self, p: int, q: int) -> Expr:
        """A value whose derivative is Z[p, q]."""
        b, n, right = self._b, self.size, self.sides[-1]

        def rotated(j: int) -> Expr:
            column = (Expr(b, value) for value in self._matrix[j::n])
            return total(linear(x, Expr(b, self.vectors[Entry(0, i, p)])) for i, x in enumerate(column))

        return total(linear(rotated(j), Expr(b, self.vectors[Entry(right, j, q)])) for j in range(n))

    def _turn(self, p: int, q: int, sign: int, noise: Expr) -> Turn:
        """Emit the turn of the vectors p and q. Any gap within `noise` counts as a repeated value."""
        first, second = (Expr(self._b, self.values[column]) for column in (p, q))
        gap = second - first * sign
        repeated = abs(gap) <= (abs(first) * _REPEATED[gap.type]).apply(k.MaxOp, noise)
        close = repeated | (abs(gap) < abs(first) * _CLOSE)
        change = (self._change(p, q) + self._change(q, p) * sign) * 0.5
        return Turn(p, q, sign, change.value, gap.value, close.value, repeated.value)

    def owns(self, op: Op) -> bool:
        """Whether `op` is a `kernel.invariant` or a `kernel.complete` of this decomposition."""
        return isinstance(op, k.GaugeOp) and op.lhs is self.name

    def columns(self) -> dict[Value, int]:
        """The column of each copy of a value that has its derivative, from earlier orders too."""
        return {
            use.operation.output: column
            for column, value in enumerate(self.op.outputs[: self.size])
            for use in value.uses
            if type(use.operation) is k.RecordedOp and use.index == 1
        }

    def turning(self) -> dict[Entry, Value]:
        """The vectors with derivatives of their own, which are refused where they do not exist."""
        b, found = self._b, {}
        for entry, value in self.vectors.items():
            terms, refused = [], []
            for turn in self.turns:
                if entry.column in (turn.p, turn.q):
                    other, sense = (turn.q, -1) if entry.column == turn.p else (turn.p, 1)
                    refused.append(repeated := Expr(b, turn.repeated))
                    angle = linear(Expr(b, turn.change), where(repeated, 0.0, 1.0 / Expr(b, turn.gap)))
                    slope = Expr(b, self.vectors[entry._replace(column=other)])
                    terms.append(linear(angle, slope * (sense * turn.sense(entry.side))))
            if terms:
                value = self._completed(self._refusing(total(terms), reduce(Expr.__or__, refused)), value)
            found[entry] = value
        return found

    def turned(self, turn: Turn, numerator: Estimate, probe: Estimate | None) -> Expr:
        """A value whose derivative is `numerator` times the angle of a turn.

        Where rounding explains the difference between the quotient by the gap and its limit, the limit is
        the better. Elsewhere the quotient is, as when a kink lies between two close values. A numerator that
        does not vanish with the gap is refused. So is a limit that may lack a term, which `probe` shows by
        not vanishing. It is the numerator's derivative by what the limit leaves out.
        """
        b, type, limit = numerator.value.builder, numerator.value.type, numerator.limit
        change, gap = (Expr(b, value).convert(type) for value in (turn.change, turn.gap))
        quotient, closed, error = numerator.value / gap, gap.eq(0.0), _finite(numerator.error)
        # The values of exp(m) for a small m are far apart for their size, but close on the scale of exp.
        close, flat = (
            Expr(b, turn.close),
            numerator.steepness * abs(gap) * epsilon(type) < error * (_CLOSE / 4),
        )
        agrees = abs(numerator.value - limit * gap) <= error
        by_limit = closed | (agrees & (close | flat))
        # Across a wide gap the two may agree by chance, as where the function is level. Their derivatives
        # then differ.
        narrow = close | (abs(gap) < _CLOSE)
        slope = where(by_limit & narrow, limit, quotient).apply(
            k.RecordedOp, where(by_limit, limit, quotient)
        )
        unsound = _remains(numerator, gap) | (by_limit & _remains(probe, gap) if probe else 0)
        refused = Expr(b, turn.repeated) & unsound
        return self._refusing(linear(change, where(refused, 0.0, slope)), refused)

    def complete(self, op: k.InvariantOp, derivative: Expr) -> None:
        """Replace a `kernel.invariant` by its value, with the derivative of another."""
        replace(op, [self._completed(derivative, op.rhs)])

    def _completed(self, derivative: Expr, value: Value) -> Value:
        """`value` with the derivative of `derivative`, marked by a `kernel.complete`."""
        b = derivative.builder
        return b.op(k.CompleteOp, self.name, b.op(k.RecordedOp, derivative.value, value))

    def _refusing(self, value: Expr, condition: Expr) -> Expr:
        """`value`, marked so that a derivative through it fails at run time where `condition` holds."""
        value.builder.location = self.op.location
        return singular(value, condition, _MESSAGE, self._matrix)


def _finite(error: Expr) -> Expr:
    return where(error.apply(k.IsFiniteOp), error, 0.0)


def _remains(estimate: Estimate, gap: Expr) -> Expr:
    """Whether an estimate is too large to vanish with the gap. A kink in the gap may double its slope."""
    return abs(estimate.value) > 4.0 * abs(estimate.limit * gap) + _finite(estimate.error)
