"""An abstract interpretation that follows the columns of a large decomposition's vectors through tensor ops.

A `Form` is a vector or a matrix with one axis that runs over those columns, such as `U @ diag(g)`,
`transpose(Q) @ x` or the square of that. Its components for column k depend on no other column, unless it has
been multiplied by a matrix that is not known to be diagonal.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, producer
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import element_of, is_float, shape_of, tensor_type
from kerngrad.passes.autodiff.factors.frame import spread
from kerngrad.passes.autodiff.factors.large.frame import by_column, by_row, diagonal, transposed

_PRODUCTS = k.MulOp, k.ScaleOp, k.PairOp
_MOST_TERMS = 16

RowMap = Callable[[Expr], Expr]
"""A linear map that acts alike on each column of a matrix. It gives a matrix, or one of its rows."""


class Factor(NamedTuple):
    """U (side 0) or V (side 1), after some maps of its rows."""

    side: int
    maps: tuple[RowMap, ...] = ()

    def apply(self, matrix: Expr) -> Expr:
        for each in self.maps:
            matrix = each(matrix)
        return matrix


class Term(NamedTuple):
    """The component-wise product of one or two factors, times a scale."""

    factors: tuple[Factor, ...]
    scale: Value
    """A vector, which scales the columns, or for one factor a square matrix, which mixes them."""


class Form(NamedTuple):
    """A sum of terms of one degree."""

    terms: tuple[Term, ...]
    axis: int
    """The axis that runs over the columns."""

    @property
    def degree(self) -> int:
        return len(self.terms[0].factors)

    @property
    def mixes(self) -> bool:
        return any(len(shape_of(term.scale.type)) == 2 for term in self.terms)

    def scaled(self, b: Builder, change: Callable[[Expr], Expr]) -> "Form":
        """The form with each scale changed."""
        terms = (term._replace(scale=change(Expr(b, term.scale)).value) for term in self.terms)
        return Form(tuple(terms), self.axis)

    def mapped(self, function: RowMap, axis: int) -> "Form":
        """The form after a map of its rows, which leaves the columns on this axis."""
        terms = (
            Term(tuple(Factor(side, (*maps, function)) for side, maps in term.factors), term.scale)
            for term in self.terms
        )
        return Form(tuple(terms), axis)


def like_scale(vector: Expr, scale: Expr) -> Expr:
    """A vector with one component for each column, in the shape of `scale`."""
    return by_column(vector) if len(shape_of(scale.type)) == 2 else vector


def as_type_of(x: Expr, other: Expr) -> Expr:
    """`x` with the scalars of another tensor."""
    return x.convert(tensor_type(element_of(other.type), shape_of(x.type)))


def row_of(start: Value | int) -> RowMap:
    """The map that takes one row of a matrix."""

    def row(m: Expr) -> Expr:
        b, width = m.builder, shape_of(m.type)[1]
        return Expr(b, t.extract(b, m.value, [start], t.trailing_steps(2, 1), (width,)))

    return row


def form_of(b: Builder, op: Op, forms: Mapping[Value, Form], size: int) -> Form | None:
    """The form of the tensor that `op` gives, if it has one. `b` builds its scales."""
    if not is_float(op.output.type):
        return None
    if type(op) is t.ExtractOp:
        return _part(op, forms[op.whole], size)
    if type(op) is t.MatmulOp:
        return _product(b, op, forms, size) if op.slope is None else None
    if type(op) is k.FmaOp:
        return _sum(_times(b, k.MulOp, op.inputs[:2], forms, size), forms.get(op.inputs[2]))
    if isinstance(op, _PRODUCTS):
        return _times(b, type(op), op.inputs, forms, size)
    if type(op) is k.SelectOp:
        return _choice(b, op, forms, size)
    x, y = forms.get(op.inputs[0]), forms.get(op.inputs[-1])
    if type(op) is k.AddOp or type(op) is k.SubOp:
        return _sum(x, y and (y if type(op) is k.AddOp else y.scaled(b, Expr.__neg__)))
    if x and type(op) is k.NegOp:
        return x.scaled(b, Expr.__neg__)
    if x and type(op) is k.ConvertOp:
        return x.scaled(b, lambda scale: as_type_of(scale, Expr(b, op.output)))
    if x and not y and type(op) is k.DivOp and (divisor := _along(b, op.rhs, x.axis, size)) is not None:
        return x.scaled(b, lambda scale: scale / like_scale(divisor, scale))
    return None


def _sum(x: Form | None, y: Form | None) -> Form | None:
    if x and y and (x.axis, x.degree) == (y.axis, y.degree) and len(x.terms + y.terms) <= _MOST_TERMS:
        return Form(x.terms + y.terms, x.axis)
    return None


def _times(
    b: Builder, kind: type[k.ElementwiseOp], operands: Sequence[Value], forms: Mapping[Value, Form], size: int
) -> Form | None:
    """The form of a component-wise product."""
    x, y = map(forms.get, operands)
    if x and y:
        fits = x.degree == y.degree == 1 and x.axis == y.axis and not (x.mixes or y.mixes)
        terms = [
            Term(p.factors + q.factors, b.op(kind, p.scale, q.scale))
            for p in x.terms
            for q in y.terms
            if fits
        ]
        return Form(tuple(terms), x.axis) if 0 < len(terms) <= _MOST_TERMS else None
    if (form := x or y) is None or (other := _along(b, operands[x is not None], form.axis, size)) is None:
        return None
    if x:
        return x.scaled(b, lambda scale: scale.apply(kind, like_scale(other, scale)))
    return form.scaled(b, lambda scale: like_scale(other, scale).apply(kind, scale))


def _choice(b: Builder, op: k.SelectOp, forms: Mapping[Value, Form], size: int) -> Form | None:
    """The form of a select between two forms, or between a form and zeros."""
    sides = []
    for value, is_first in zip(op.inputs[1:], (True, False), strict=True):
        if k.constant_value(value) == 0:
            continue
        if (form := forms.get(value)) is None or (holds := _along(b, op.condition, form.axis, size)) is None:
            return None
        kept = holds if is_first else ~holds
        sides.append(form.scaled(b, lambda scale: where(like_scale(kept, scale), scale, 0.0)))  # noqa: B023
    return _sum(*sides) if len(sides) == 2 else sides[0]


def _part(op: t.ExtractOp, form: Form, size: int) -> Form | None:
    """The form of a part of a matrix that has all columns, in order: its transpose, or some of its rows."""
    shape, across = shape_of(op.output.type), 1 - form.axis
    if len(op.starts) == 1 or k.constant_value(op.starts[form.axis]) != 0:
        return None
    moving = [axis for axis, step in enumerate(op.steps) if step[form.axis]]
    if len(moving) != 1 or shape[axis := moving[0]] != size or op.steps[axis][across]:
        return None
    if len(shape) == 1:
        return form.mapped(row_of(op.starts[across]), 0)
    start, step, count = op.starts[across], op.steps[1 - axis][across], shape[1 - axis]

    def rows(m: Expr) -> Expr:
        b = m.builder
        return Expr(b, t.extract(b, m.value, [start], ((step, 0), (0, 1)), (count, shape_of(m.type)[1])))

    return form.mapped(rows, axis)


def is_summed(op: t.MatmulOp, position: int, form: Form) -> bool:
    """Whether a product sums over the columns of its operand at this position."""
    return form.axis == (0 if position else len(shape_of(op.lhs.type)) - 1)


def _product(b: Builder, op: t.MatmulOp, forms: Mapping[Value, Form], size: int) -> Form | None:
    """The form of a product of a linear form and something else."""
    position = int(op.rhs in forms)
    form, other = forms[op.inputs[position]], op.inputs[1 - position]
    if other in forms or form.degree != 1:
        return None
    if not is_summed(op, position, form):

        def combined(m: Expr) -> Expr:
            weights = as_type_of(Expr(m.builder, other), m)
            if not position and len(shape_of(other.type)) == 2:
                weights = transposed(weights)
            return Expr(m.builder, t.matmul(m.builder, weights.value, m.value))

        return form.mapped(combined, position * (len(shape_of(op.output.type)) - 1))
    if shape_of(other.type) != (size, size):
        return None
    if is_diagonal(other):
        return form.scaled(b, lambda scale: compose(scale, diagonal(Expr(b, other))))
    mixing = transposed(Expr(b, other)) if position else Expr(b, other)
    return form.scaled(b, lambda scale: compose(scale, mixing))


def compose(first: Expr, second: Expr) -> Expr:
    """The scale that has the effect of one scale and then another."""
    b = first.builder
    if len(shape_of(second.type)) == 1:
        return first * like_scale(second, first)
    if len(shape_of(first.type)) == 1:
        return by_row(first) * second
    return Expr(b, t.matmul(b, first.value, second.value))


_DEEPEST = 8
"""How many ops back the structure of a matrix is looked for."""


def _along(b: Builder, value: Value, axis: int, size: int, depth: int = 0) -> Expr | None:
    """A number or a tensor as a vector along one of its axes, if it is the same along any other."""
    shape, op = shape_of(value.type), producer(value)
    if len(shape) < 2:
        return spread(b, value, (size,))
    if type(op) is t.MatmulOp and shape_of(op.lhs.type)[1] == 1:  # as `outer(ones, g)`
        same = k.constant_value(op.inputs[1 - axis]) is not None or _is_uniform(op.inputs[1 - axis])
    elif isinstance(op, k.ElementwiseOp) and depth < _DEEPEST:
        same = all(_along(b, operand, axis, size, depth + 1) is not None for operand in op.inputs)
    else:
        same = _is_uniform(value)
    return Expr(b, t.extract(b, value, (), (t.trailing_steps(2, 0)[axis],), (size,))) if same else None


def _is_uniform(value: Value) -> bool:
    return not shape_of(value.type) or type(producer(value)) in (k.ConstantOp, t.SplatOp)


def is_diagonal(matrix: Value, depth: int = 0) -> bool:
    """Whether the compiler can see that a square matrix is zero off its diagonal."""
    op = producer(matrix)
    if k.constant_value(matrix) == 0:
        return True
    if op is None or depth > _DEEPEST:
        return False

    def holds(position: int) -> bool:
        return is_diagonal(op.inputs[position], depth + 1)

    if type(op) is t.InsertOp:
        row, column = op.starts
        is_on_it = row is column or k.constant_value(row) == k.constant_value(column) is not None
        # A chain of insertions, as from an unrolled loop, does not count as deep.
        return is_on_it and op.steps in (t.DIAGONAL, ()) and is_diagonal(op.whole, depth)
    if type(op) is t.ExtractOp:
        return op.steps == t.TRANSPOSED and op.whole.type is matrix.type and holds(0)
    if type(op) is t.PackOp:
        size = shape_of(matrix.type)[0]
        return all(k.constant_value(x) == 0 for n, x in enumerate(op.inputs) if n % (size + 1))
    if type(op) in (k.AddOp, k.SubOp, k.SelectOp) or (type(op) is t.MatmulOp and op.lhs.type is matrix.type):
        return holds(-1) and holds(-2)
    if type(op) in (*_PRODUCTS, k.FmaOp):
        return (holds(0) or holds(1)) and (type(op) is not k.FmaOp or holds(2))
    return type(op) in (k.NegOp, k.ConvertOp, k.DivOp) and holds(0)
