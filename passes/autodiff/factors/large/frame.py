"""The frame of a large matrix. Entry (p, q) of each of its matrices belongs to the turn of p and q.

The turns of sign 1 lie above the diagonal, and those of sign -1, which only `svd` has, below it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, integer_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import element_of, f32, f64, i32, like, shape_of, tensor_type
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff.factors.frame import (
    Choice,
    Frame,
    Turns,
    linear,
    noise,
    recorded_copies,
    spread,
)

_NEAR = {f32: 2.0**-4, f64: 2.0**-11}
"""The gap, relative to the values or to 1, above which a second derivative can afford a plain quotient."""
_COLUMN: t.Steps = ((1, 0),)


def transposed(matrix: Expr) -> Expr:
    return Expr(matrix.builder, t.transpose(matrix.builder, matrix.value))


def diagonal(matrix: Expr) -> Expr:
    b = matrix.builder
    return Expr(b, t.extract(b, matrix.value, (), t.DIAGONAL, shape_of(matrix.type)[:1]))


def by_column(vector: Expr) -> Expr:
    """The square matrix whose entry (p, q) is `vector[q]`."""
    b = vector.builder
    return Expr(b, t.extract(b, vector.value, (), ((0,), (1,)), shape_of(vector.type) * 2))


def by_row(vector: Expr) -> Expr:
    """The square matrix whose entry (p, q) is `vector[p]`."""
    b = vector.builder
    return Expr(b, t.extract(b, vector.value, (), ((1,), (0,)), shape_of(vector.type) * 2))


def linear_product(lhs: Expr, rhs: Expr, slope: int) -> Expr:
    """The product of two square matrices, in which differentiation takes operand `slope` for a constant."""
    attributes = {"strong_zero": UnitAttr(), "slope": integer_attr(slope)}
    return Expr(lhs.builder, *lhs.builder.make(t.MatmulOp, [lhs.value, rhs.value], [lhs.type], attributes))


def between(left: Expr, middle: Expr, right: Expr) -> Expr:
    """`left @ middle @ right` as a linear function of `middle`."""
    return linear_product(linear_product(left, middle, slope=0), right, slope=1)


class LargeFrame(Frame):
    """The frame of a `kernel.factors` on whole tensors.

    A higher order gives the vectors the derivatives of all turns whose gaps are wide, which takes a few
    products. Only the turns that are *near* in a thread take a trip of a loop each.
    """

    vectors: Mapping[int, Value]

    def __init__(self, func: k.FuncOp, op: k.FactorsOp, activity: Activity) -> None:
        super().__init__(func, op, activity)
        b, n = self._b, self.size
        self.vectors = dict(enumerate(op.outputs[1:]))
        left, right = Expr(b, op.outputs[1]), Expr(b, op.outputs[-1])
        rotated = between(transposed(left), Expr(b, *self._matrix), right)
        self.spectrum = op.outputs[0]
        """The values, with no derivative of their own."""
        # They get theirs as a matrix, since `scalarize` may take a vector apart before the next order.
        self.values = [diagonal(rotated.apply(k.RecordedOp, by_column(Expr(b, self.spectrum)))).value]
        zeros = b.constant(0, tensor_type(i32, (n,)))
        indices = Expr(b, *t.loop_nest(b, (n,), [zeros], lambda at, old: [t.insert(b, old[0], at[0], at)]))
        is_upper, one = by_row(indices) < by_column(indices), left.lift(1.0)
        has_both_signs = len(self.vectors) == 2
        self.exists = (by_row(indices).ne(by_column(indices)) if has_both_signs else is_upper).value
        """Whether an entry belongs to a turn."""
        self._sign = (sign := where(is_upper, one, -1.0) if has_both_signs else one).value
        sizes, values = abs(Expr(b, self.spectrum)).value, Expr(b, *self.values)
        # The vectors of a larger matrix go through more rotations.
        bound = noise(Expr(b, t.extract(b, sizes, t.locate(b, sizes, "max"))), 8 * n**0.5)
        gap, close, repeated = self._gap(
            by_row(values), by_column(values), sign, spread(b, bound.value, (n, n))
        )
        change = (rotated + transposed(rotated) * sign) * 0.5
        self.turns = Turns(change.value, gap.value, close.value, (repeated & Expr(b, self.exists)).value)

    def sense(self, b: Builder, side: int) -> Expr:
        """The directions in which U or V makes the turns."""
        return Expr(b, self._sign) if side else Expr(b, self._sign).lift(1.0)

    def sign(self, b: Builder) -> Expr:
        return Expr(b, self._sign)

    def spin(self, b: Builder, side: int, omitted: Value) -> Expr:
        """A value whose derivative is `transpose(U) @ dU`, or that of V, without the `omitted` turns."""
        is_kept = Expr(b, self.exists) & ~Expr(b, omitted)
        slopes = where(is_kept, self.sense(b, side) / Expr(b, self.turns.gap), 0.0)
        angles = linear(Expr(b, self.turns.change), slopes)
        return angles - transposed(angles)

    def _moved(self, side: int, omitted: Value) -> Expr:
        return linear_product(Expr(self._b, self.vectors[side]), self.spin(self._b, side, omitted), slope=0)

    def turning(self) -> dict[int, Value]:
        b, repeated = self._b, self.turns.repeated
        flags = Expr(b, repeated).convert(like(repeated.type, "i", 32))
        counts = b.constant(0, tensor_type(i32, (self.size,)))
        counts = t.insert(b, counts, (flags + transposed(flags)).value, (), ((0,), (1,)), add=True)
        refused = by_column(Expr(b, counts)).ne(0)
        return {
            side: self.completed(self.refusing(self._moved(side, repeated), refused), value)
            for side, value in self.vectors.items()
        }

    def turning_far(self) -> dict[int, Value]:
        """The vectors with the derivatives of the turns that `count` leaves out."""
        return {
            side: self._b.op(k.RecordedOp, self._moved(side, self._is_near).value, value)
            for side, value in self.vectors.items()
        }

    def columns(self) -> dict[Value, int]:
        """The matrices that have the values, with their derivatives, on the diagonal."""
        users = (use.operation for use in self.spectrum.uses)
        return {copy: 0 for op in users if type(op) is t.ExtractOp for copy in recorded_copies(op.output)}

    def slopes(self) -> list[Value]:
        return [copy for value in self.vectors.values() for copy in (value, *recorded_copies(value))]

    @cached_property
    def _is_near(self) -> Value:
        b = self._b
        scale = abs(by_row(Expr(b, self.spectrum))).apply(k.MaxOp, 1.0)
        is_narrow = abs(Expr(b, self.turns.gap)) < scale * _NEAR[element_of(scale.type)]
        return (Expr(b, self.turns.repeated) | (is_narrow & Expr(b, self.exists))).value

    @cached_property
    def _near(self) -> Sequence[Value]:
        """The number of near turns, and a matrix that starts with a row (p, q) for each."""
        b, n, is_near = self._b, self.size, self._is_near

        def append(indices: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
            count, places = carried
            for axis, index in enumerate(indices):
                places = t.insert(b, places, index, [count, axis])
            return [b.op(k.AddOp, count, b.convert(t.extract(b, is_near, indices), i32)), places]

        return t.loop_nest(
            b, (n, n), [b.constant(0, i32), b.constant(0, tensor_type(i32, (n * n, 2)))], append
        )

    def count(self, b: Builder) -> Value:
        return self._near[0]

    def choose(self, counter: Expr) -> Choice:
        b, n = counter.builder, self.size
        p, q = (t.extract(b, self._near[1], [counter.value, axis]) for axis in range(2))
        turning: dict[Any, Value] = {}
        for side, value in self.vectors.items():
            sense = spread(b, t.extract(b, self.sense(b, side).value, [p, q]), (n,))
            first, second = (Expr(b, t.extract(b, value, [0, each], _COLUMN, (n,))) for each in (p, q))
            tangent = t.insert(b, b.constant(0.0, value.type), (first * sense).value, [0, q], _COLUMN)
            tangent = t.insert(b, tangent, (-second * sense).value, [0, p], _COLUMN)
            turning |= dict.fromkeys([value, *recorded_copies(value)], tangent)
        sign = Expr(b, t.extract(b, self._sign, [p, q]))
        widening = t.insert(b, b.constant(0.0, self.spectrum.type), sign.lift(0.5).value, [q])
        widening = t.insert(b, widening, (sign * -0.5).value, [p])
        turn = Turns(*(t.extract(b, each, [p, q]) for each in self.turns))
        return Choice(turn, turning, dict.fromkeys(self.columns(), by_column(Expr(b, widening)).value))
