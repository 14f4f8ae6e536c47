"""Tensors whose components are polynomials in the vectors, for code that takes the columns one by one.

`g[0] * outer(Q[:, 0], Q[:, 0]) + g[1] * ...` has no form until its last term. So an op that `forms.py` cannot
follow is expanded as if it had been replaced by scalars. That takes time for each component, up to a limit.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.types import shape_of
from kerngrad.passes.autodiff.factors.products import ARITHMETIC, Polynomial, add, expand, is_zero, multiply

Components = Sequence[Polynomial]
"""Those of a tensor, row by row, or one for a scalar."""

LARGEST = 16
"""The size of the largest decomposition for which tensors are expanded."""
_MOST_TERMS = 30_000


class ComponentExpansion:
    """Expands tensor ops, until the terms that it has multiplied exceed a budget."""

    def __init__(self, components: Callable[[Value], Components]) -> None:
        self._of, self._budget = components, _MOST_TERMS

    def visit(self, op: Op) -> Components | None:
        """The components of all results of an op, if they have degree 2 at most."""
        if self._budget < 0 or any(prod(shape_of(x.type)) > LARGEST**2 for x in op.inputs + op.outputs):
            return None
        found = self._expand(op)
        return found if found and 0 < max(len(monomial) for each in found for monomial in each) <= 2 else None

    def _expand(self, op: Op) -> Components | None:
        size = prod(shape_of(op.outputs[0].type))
        if type(op) in (t.PackOp, t.UnpackOp):
            return [each for operand in op.inputs for each in self._of(operand)]
        if type(op) is t.SplatOp:
            return [*self._of(op.scalar)] * size
        if type(op) is t.SumOp:
            return [reduce(add, self._of(op.whole))]
        if isinstance(op, t.PartOp):
            return self._part(op)
        if type(op) is t.MatmulOp and op.slope is None:
            x, y, depth = self._of(op.lhs), self._of(op.rhs), shape_of(op.rhs.type)[0]
            places = product(range(0, len(x), depth), range(width := len(y) // depth))
            sums = [self._dot(x[row : row + depth], y[column::width]) for row, column in places]
            return None if self._budget < 0 else sums
        if type(op) not in ARITHMETIC:
            return None
        operands = [self._of(x) if shape_of(x.type) else [*self._of(x)] * size for x in op.inputs]
        if type(op) is k.DivOp and any(any(each) for each in operands[1]):
            return None
        if type(op) not in (k.AddOp, k.SubOp):
            self._budget -= sum(map(len, operands[0]))
        return [expand(op, row) for row in zip(*operands, strict=True)]

    def _dot(self, row: Components, column: Components) -> Polynomial:
        pairs = [pair for pair in zip(row, column, strict=True) if not any(map(_vanishes, pair))]
        self._budget -= sum(len(x) * len(y) for x, y in pairs)
        if not pairs or self._budget < 0:
            return next(filter(_vanishes, [*row, *column]), row[0])
        return reduce(add, (multiply(k.MulOp, x, y) for x, y in pairs))

    def _part(self, op: t.PartOp) -> Components | None:
        shape, part = shape_of(op.whole.type), op.part if type(op) is t.InsertOp else op.output
        starts = []
        for start, (low, high) in zip(
            op.starts, t.start_ranges(shape, shape_of(part.type), op.steps), strict=True
        ):
            if (number := k.constant_value(start)) is None:
                return None
            starts.append(min(max(int(number), low), high))
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        first, *moves = (sum(map(int.__mul__, row, strides)) for row in (starts, *op.steps))
        indices = product(*map(range, shape_of(part.type)))
        places, whole = (
            [first + sum(map(int.__mul__, index, moves)) for index in indices],
            [*self._of(op.whole)],
        )
        if type(op) is not t.InsertOp:
            return [whole[place] for place in places]
        for place, each in zip(places, self._of(part), strict=True):
            whole[place] = add(whole[place], each) if op.add else each
        return whole


def _vanishes(polynomial: Polynomial) -> bool:
    return all(map(is_zero, polynomial.values()))
