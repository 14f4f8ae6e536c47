"""The derivatives of one decomposition, stated in the basis of its own vectors.

With `Z = transpose(U) @ dm @ V`, the values change by the diagonal of Z. Each pair of vectors p < q makes a
turn for each sign in 1 and -1, by the angle

    (Z[p, q] + sign * Z[q, p]) / 2 / (s[q] - sign * s[p])

U turns by that angle, and V by `sign` times it. For `eigh`, U and V are both Q, and the sign is only 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple, cast

import numpy as np
from xdsl.ir import Attribute, Block, Use

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, Operand, where
from kerngrad.dialects.rewriting import replace
from kerngrad.dialects.types import Shape, element_of, f32, f64, i32, info, shape_of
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

    def spin(self, entry: Entry, other: int) -> float:
        """How much of another column a turn by a unit angle adds to the column of `entry`."""
        share = {(self.q, self.p): 1.0, (self.p, self.q): -1.0}.get((entry.column, other), 0.0)
        return self.sense(entry.side) * share


class Turns(NamedTuple):
    """What a `Turn` computes at run time: for a turn that is chosen then, or as matrices for all turns."""

    change: Value
    gap: Value
    close: Value
    repeated: Value


def epsilon(type: Attribute) -> float:
    """The machine epsilon of a float type."""
    return float(np.finfo(f"f{info(type).size}").eps)


def noise(largest: Expr, ulps: float = _NOISE) -> Expr:
    """A bound on the error of a computed value, given the largest."""
    tiny = float(np.finfo(f"f{info(largest.type).size}").tiny)
    return (largest * (ulps * epsilon(largest.type))).apply(k.MaxOp, tiny)


def spread(b: Builder, value: Value, shape: Shape) -> Expr:
    """A tensor itself, or a scalar in every component of this shape."""
    return Expr(b, value if shape_of(value.type) else t.splat(b, value, shape))


def data_uses(value: Value) -> list[Use]:
    """The uses of a value, but for those in which it only names a decomposition."""
    return [use for use in value.uses if use.index or not isinstance(use.operation, k.GaugeOp)]


def recorded_copies(value: Value) -> list[Value]:
    """The copies of a value to which a `kernel.recorded` has given a derivative."""
    users = (use.operation for use in value.uses if use.index == 1)
    return [user.output for user in users if type(user) is k.RecordedOp]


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


class Choice(NamedTuple):
    """One turn, which a loop's counter has chosen, and the tangents that describe it."""

    turn: Turns
    turning: dict[Value, Value]
    """The tangents of the vectors, for a unit angle."""
    widening: dict[Value, Value]
    """The tangents of the values that widen its gap by 1."""


class Frame(ABC):
    """The changes, gaps and turns from which all derivatives of one `kernel.factors` are built.

    Constructing it emits them, just after that op.
    """

    vectors: Mapping[Any, Value]
    """U and V, or their entries, with no derivative of their own. They serve as slopes."""
    values: list[Value]
    """The singular values or eigenvalues, with their derivatives."""

    def __init__(self, func: k.FuncOp, op: k.FactorsOp, activity: Activity) -> None:
        self.func, self.op, self.name = func, op, op.name_of_marks
        self.origins = _origins(op, activity)
        self.size = op.integer("size")
        self._b = b = builder_at(func, cast(Op, op.next_op))
        b.location = op.location
        self._matrix = [b.op(k.CompleteOp, self.name, value) for value in op.matrix]

    @abstractmethod
    def turning(self) -> dict[Any, Value]:
        """The vectors with derivatives of their own, which are refused where they do not exist."""

    @abstractmethod
    def count(self, b: Builder) -> Value:
        """The number of turns whose shares a higher order adds one by one."""

    @abstractmethod
    def choose(self, counter: Expr) -> Choice:
        """Emit one of the turns that `count` counts."""

    def slopes(self) -> list[Value]:
        """The copies of the vectors whose derivatives lack the turns that `count` counts."""
        return list(self.vectors.values())

    def _gap(self, first: Expr, second: Expr, sign: Operand, noise: Expr) -> tuple[Expr, Expr, Expr]:
        """The gap of a turn, and whether it is close, and repeated. Any gap within `noise` is both."""
        gap = second - first * sign
        repeated = abs(gap) <= (abs(first) * _REPEATED[element_of(gap.type)]).apply(k.MaxOp, noise)
        return gap, repeated | (abs(gap) < abs(first) * _CLOSE), repeated

    def owns(self, op: Op) -> bool:
        """Whether `op` is a `kernel.invariant` or a `kernel.complete` of this decomposition."""
        return isinstance(op, k.GaugeOp) and op.lhs is self.name

    def columns(self) -> dict[Value, int]:
        """The position of each copy of a value that has its derivative, from earlier orders too."""
        return {
            copy: column
            for column, value in enumerate(self.op.outputs[: len(self.values)])
            for copy in recorded_copies(value)
        }

    def turned(self, turn: Turn | Turns, numerator: Estimate, probe: Estimate | None) -> Expr:
        """A value whose derivative is `numerator` times the angle of a turn.

        Where rounding explains the difference between the quotient by the gap and its limit, the limit is
        the better. Elsewhere the quotient is, as when a kink lies between two close values. A numerator that
        does not vanish with the gap is refused. So is a limit that may lack a term, which `probe` shows by
        not vanishing. It is the numerator's derivative by what the limit leaves out.
        """
        b, type, limit = numerator.value.builder, numerator.value.type, numerator.limit
        change, gap, close, repeated = (spread(b, value, shape_of(type)) for value in turn[-4:])
        change, gap = change.convert(type), gap.convert(type)
        quotient, closed, error = numerator.value / gap, gap.eq(0.0), _finite(numerator.error)
        # The values of exp(m) for a small m are far apart for their size, but close on the scale of exp.
        flat = numerator.steepness * abs(gap) * epsilon(type) < error * (_CLOSE / 4)
        agrees = abs(numerator.value - limit * gap) <= error
        by_limit = closed | (agrees & (close | flat))
        # Across a wide gap the two may agree by chance, as where the function is level. Their derivatives
        # then differ.
        narrow = close | (abs(gap) < _CLOSE)
        slope = where(by_limit & narrow, limit, quotient).apply(
            k.RecordedOp, where(by_limit, limit, quotient)
        )
        unsound = _remains(numerator, gap) | (by_limit & _remains(probe, gap) if probe else 0)
        refused = repeated & unsound
        return self.refusing(linear(change, where(refused, 0.0, slope)), refused)

    def complete(self, op: k.InvariantOp, derivative: Expr) -> None:
        """Replace a `kernel.invariant` by its value, with the derivative of another."""
        replace(op, [self.completed(derivative, op.rhs)])

    def completed(self, derivative: Expr, value: Value) -> Value:
        """`value` with the derivative of `derivative`, marked by a `kernel.complete`."""
        b = derivative.builder
        return b.op(k.CompleteOp, self.name, b.op(k.RecordedOp, derivative.value, value))

    def refusing(self, value: Expr, condition: Expr) -> Expr:
        """`value`, marked so that a derivative through it fails at run time where `condition` holds."""
        value.builder.location = self.op.location
        return singular(value, condition, _MESSAGE, self._matrix)


class SmallFrame(Frame):
    """The frame of a matrix whose entries are scalars. Each turn has code of its own."""

    vectors: Mapping[Entry, Value]

    def __init__(self, func: k.FuncOp, op: k.FactorsOp, activity: Activity) -> None:
        super().__init__(func, op, activity)
        b, n = self._b, self.size
        self.sides = range((len(op.outputs) - n) // (n * n))
        entries = [Entry(side, i, j) for side in self.sides for i in range(n) for j in range(n)]
        self.vectors = dict(zip(entries, op.outputs[n:], strict=True))
        self.values = [b.op(k.RecordedOp, self._change(p, p).value, op.outputs[p]) for p in range(n)]
        bound = noise(reduce(lambda x, y: x.apply(k.MaxOp, y), (abs(Expr(b, s)) for s in op.outputs[:n])))
        signs = (1, -1)[: len(self.sides)]
        self.turns = [self._turn(p, q, sign, bound) for p, q in combinations(range(n), 2) for sign in signs]

    def _change(self, p: int, q: int) -> Expr:
        """A value whose derivative is Z[p, q]."""
        b, n, right = self._b, self.size, self.sides[-1]

        def rotated(j: int) -> Expr:
            column = (Expr(b, value) for value in self._matrix[j::n])
            return total(linear(x, Expr(b, self.vectors[Entry(0, i, p)])) for i, x in enumerate(column))

        return total(linear(rotated(j), Expr(b, self.vectors[Entry(right, j, q)])) for j in range(n))

    def _turn(self, p: int, q: int, sign: int, noise: Expr) -> Turn:
        """Emit the turn of the vectors p and q."""
        first, second = (Expr(self._b, self.values[column]) for column in (p, q))
        gap, close, repeated = self._gap(first, second, sign, noise)
        change = (self._change(p, q) + self._change(q, p) * sign) * 0.5
        return Turn(p, q, sign, change.value, gap.value, close.value, repeated.value)

    def turning(self) -> dict[Entry, Value]:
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
                value = self.completed(self.refusing(total(terms), reduce(Expr.__or__, refused)), value)
            found[entry] = value
        return found

    def count(self, b: Builder) -> Value:
        return b.constant(len(self.turns), i32)

    def choose(self, counter: Expr) -> Choice:
        b, turns = counter.builder, self.turns

        def chosen(choices: Sequence[Value]) -> Value:
            found = choices[0]
            for number, choice in enumerate(choices[1:], 1):
                found = b.select(counter.eq(number).value, choice, found)
            return found

        def number(choices: Sequence[float]) -> Value:
            return chosen([b.constant(choice, self.name.type) for choice in choices])

        def turning(entry: Entry) -> Value:
            others = [column for column in range(self.size) if column != entry.column]
            spins = [number([turn.spin(entry, other) for turn in turns]) for other in others]
            sources = [self.vectors[entry._replace(column=other)] for other in others]
            return total(Expr(b, spin) * Expr(b, x) for spin, x in zip(spins, sources, strict=True)).value

        return Choice(
            Turns(*map(chosen, list(zip(*turns, strict=True))[-4:])),
            {value: turning(entry) for entry, value in self.vectors.items()},
            {value: number([turn.widening(n) for turn in turns]) for value, n in self.columns().items()},
        )


def _finite(error: Expr) -> Expr:
    return where(error.apply(k.IsFiniteOp), error, 0.0)


def _remains(estimate: Estimate, gap: Expr) -> Expr:
    """Whether an estimate is too large to vanish with the gap. A kink in the gap may double its slope."""
    return abs(estimate.value) > 4.0 * abs(estimate.limit * gap) + _finite(estimate.error)
