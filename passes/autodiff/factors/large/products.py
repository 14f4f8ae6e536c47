"""The derivatives of sums over all columns of a large decomposition's vectors.

Each is a linear map of some matrices `U @ diag(g) @ transpose(V)`. The derivative of such a matrix is
`U @ D @ transpose(V)`, where D has the change of g on its diagonal, and elsewhere the turns' changes times
divided differences of g.

Tensors are followed as forms. A vector of up to 16 components has been replaced by scalars, which are
followed as polynomials, as in the small case. Their variables are the components of linear forms.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import element_of, i1, i32, is_float, like, shape_of, tensor_type
from kerngrad.passes.autodiff.factors.frame import Entry, Estimate, total
from kerngrad.passes.autodiff.factors.large.components import LARGEST, ComponentExpansion, Components
from kerngrad.passes.autodiff.factors.large.forms import (
    Factor,
    Form,
    Term,
    as_type_of,
    compose,
    form_of,
    is_diagonal,
    is_summed,
    like_scale,
    row_of,
)
from kerngrad.passes.autodiff.factors.large.frame import (
    LargeFrame,
    between,
    by_column,
    by_row,
    diagonal,
    linear_product,
    transposed,
)
from kerngrad.passes.autodiff.factors.products import (
    Expansion,
    Monomial,
    Polynomial,
    diagonal_of,
    is_product,
    is_zero,
    rows_of,
)
from kerngrad.passes.autodiff.factors.slices import Slice
from kerngrad.passes.autodiff.singular import is_nonzero

_MOST_CORES = 32
"""The most matrices `U @ diag(g) @ transpose(V)` that get code. Any other sum is left to the vectors."""


def complete_large_products(frame: LargeFrame, vectors: Mapping[int, Value]) -> None:
    """Give a derivative to each of the earliest values that are sums of `g[k] * a[k] * b[k]`."""
    _Products(frame, vectors).block(frame.func.block)


class _Products:
    """One pass over a kernel. It completes each product at once, since a later one may use it."""

    def __init__(self, frame: LargeFrame, vectors: Mapping[int, Value]) -> None:
        self._frame, self._b = frame, Builder(frame.func.block, frame.op.location)
        ones = self._b.constant(1.0, frame.spectrum.type)
        self._forms = {value: Form((Term((Factor(side),), ones),), 1) for side, value in vectors.items()}
        self._expansion = Expansion({})
        self._rows: list[Form] = []
        """The vector whose components are the variables with each `Entry.row`."""
        self._numbers: dict[tuple[Value, Value | float | None], int] = {}
        self._components: dict[Value, Components] = {}
        self._tensors = ComponentExpansion(self._components_of)
        self._cores: dict[tuple[Block, int, int, Value], Value] = {}

    def block(self, block: Block) -> None:
        b = self._b
        for op in ops(block):
            for region in op.regions:
                with b.inside(region.block):
                    self.block(region.block)
            if op.regions or not op.outputs or not any(map(self._is_followed, op.inputs)):
                continue
            b.anchor, b.location = op.next_op, self._frame.op.location
            uses = [use for result in op.outputs for use in result.uses]
            if (derivative := self._visit(op)) is not None:
                completed = self._frame.completed(derivative, op.output)
                for use in uses:
                    use.operation.operands[use.index] = completed

    def _is_followed(self, value: Value) -> bool:
        return value in self._forms or value in self._components or value in self._expansion.polynomials

    def _visit(self, op: Op) -> Expr | None:
        """Follow an op. If it gives a product, emit a value that has the product's derivative."""
        b, forms = self._b, self._forms
        if not any(shape_of(value.type) for value in op.inputs + op.outputs):
            polynomial = self._expansion.visit(op, b)
            return self._polynomial(polynomial) if polynomial else None
        if not isinstance(op, k.ElementwiseOp | t.TensorOp) or not is_float(op.outputs[0].type):
            return None
        if type(op) is t.PackOp:
            self._pack(op)
        elif not forms.keys().isdisjoint(op.inputs) and self._components.keys().isdisjoint(op.inputs):
            if type(op) is t.UnpackOp or (type(op) is t.ExtractOp and not op.steps):
                self._unpack(op)
                return None
            if type(op) is t.SumOp and (sums := self._summed(forms[op.whole])) is not None:
                return Expr(b, t.total(b, sums.value))
            if type(op) is t.MatmulOp and (derivative := self._matmul(op)) is not None:
                return derivative
            if shape_of(op.output.type) and (form := form_of(b, op, forms, self._frame.size)):
                forms[op.output] = form
        return None if op.outputs[0] in forms or self._frame.size > LARGEST else self._by_component(op)

    # Tensors

    def _matmul(self, op: t.MatmulOp) -> Expr | None:
        b, forms = self._b, [self._forms.get(operand) for operand in op.inputs]
        if op.slope is not None or not all(is_summed(op, n, form) for n, form in enumerate(forms) if form):
            return None
        x, y = forms
        if x and y:
            return self._paired(x, y) if x.degree == y.degree == 1 else None
        weights = Expr(b, op.lhs if y else op.rhs)
        if len(shape_of(weights.type)) == 2:
            return None
        return self._summed(cast(Form, x or y).scaled(b, lambda scale: scale * like_scale(weights, scale)))

    def _paired(self, x: Form, y: Form) -> Expr | None:
        """The derivative of `x @ transpose(y)`, for linear forms with their columns last."""
        b, terms = self._b, list[Sequence[Factor | Expr]]()
        for p, q in product(x.terms, y.terms):
            second = Expr(b, q.scale)
            second = transposed(second) if len(shape_of(second.type)) == 2 else second
            terms.append((*p.factors, *q.factors, compose(Expr(b, p.scale), second)))
        return None if (found := self._mapped(terms)) is None else total(found)

    def _summed(self, form: Form) -> Expr | None:
        """The derivative of the sum over the columns of a quadratic form."""
        terms: list[Sequence[Factor | Expr]] = [
            (*term.factors, Expr(self._b, term.scale)) for term in form.terms
        ]
        if form.degree != 2 or (found := self._mapped(terms)) is None:
            return None
        return total(diagonal(each) if shape_of(each.type) else each for each in found)

    def _mapped(self, terms: Iterable[Sequence[Factor | Expr]]) -> list[Expr] | None:
        """For two factors and what stands between them, a value with the derivative of their product."""
        b, found = self._b, []
        for left, right, middle in cast(Iterable[tuple[Factor, Factor, Expr]], terms):
            key = b.block, left.side, right.side, middle.value
            if key not in self._cores:
                if len(self._cores) == _MOST_CORES:
                    return None
                self._cores[key] = _core(self._frame, left.side, right.side, middle).value
            half = left.apply(Expr(b, self._cores[key]))
            if len(shape_of(half.type)) == 2:
                both = right.apply(transposed(half))
                found.append(transposed(both) if len(shape_of(both.type)) == 2 else both)
            else:
                both = right.apply(Expr(b, t.reshape(b, half.value, (self._frame.size, 1))))
                rest = shape_of(both.type)[:-1]
                found.append(Expr(b, t.extract(b, both.value, (), ((1, 0),) * len(rest), rest)))
        return found

    # Scalars

    def _variable(self, whole: Value, place: Sequence[Value | int]) -> Polynomial | None:
        """A component of a linear form as the variable of a polynomial, if its column is known."""
        form, known = self._forms[whole], [n if isinstance(n, int) else k.constant_value(n) for n in place]
        if form.degree != 1 or (column := known.pop(form.axis)) is None or not 0 <= column < self._frame.size:
            return None
        start = place[1 - form.axis] if known else None
        key = whole, start if known in ([], [None]) else known[0]
        if key not in self._numbers:
            self._numbers[key] = len(self._rows)
            self._rows.append(form if start is None else form.mapped(row_of(start), 0))
        one = self._b.constant(1.0, element_of(whole.type))
        return {(Entry(0, self._numbers[key], int(column)),): Expr(self._b, one)}

    def _unpack(self, op: t.UnpackOp | t.ExtractOp) -> None:
        places: Iterable[Sequence[Value | int]] = (
            [op.starts] if type(op) is t.ExtractOp else _places(op.inputs[0])
        )
        for result, place in zip(op.outputs, places, strict=True):
            if variable := self._variable(op.inputs[0], place):
                self._expansion.polynomials[result] = variable

    def _components_of(self, value: Value) -> Components:
        b, shape = self._b, shape_of(value.type)
        if not shape:
            return [self._expansion.polynomials.get(value, {(): Expr(b, value)})]
        if value in self._components:
            return self._components[value]
        if value in self._forms and self._forms[value].degree == 1:
            return [cast(Polynomial, self._variable(value, place)) for place in _places(value)]
        zero, has_zeros = b.constant(0, element_of(value.type)), shape[:1] == shape[1:] and is_diagonal(value)
        pairs = zip(_places(value), t.unpack(b, value), strict=True)
        return [{(): Expr(b, zero if has_zeros and at[0] != at[1] else x)} for at, x in pairs]

    def _by_component(self, op: Op) -> Expr | None:
        """Follow an op as polynomials. It gives a product if each component is one, or is a constant."""
        b, shape = self._b, shape_of(op.outputs[0].type)
        if (found := self._tensors.visit(op)) is None:
            return None
        if not shape:
            pairs = zip(op.outputs, found, strict=True)
            self._expansion.polynomials.update(pair for pair in pairs if any(pair[1]))
            return self._polynomial(found[0]) if len(found) == 1 else None
        self._components[op.output] = found
        if not all(self._is_product(each) for each in found if any(each)):
            return None
        parts = [self._polynomial(each) if any(each) else each[()] for each in found]
        values = [part.value for part in parts if part is not None]
        return Expr(b, t.pack(b, values, shape)) if len(values) == len(parts) else None

    def _pack(self, op: t.PackOp) -> None:
        """Give a form to a vector whose component k is linear in column k alone."""
        b, n, element = self._b, self._frame.size, element_of(op.output.type)
        if shape_of(op.output.type) != (n,):
            return
        scales: dict[int, list[Value]] = {}
        for column, value in enumerate(op.inputs):
            for monomial, c in self._expansion.polynomials.get(value, {(): Expr(b, value)}).items():
                if is_zero(c):
                    continue
                if [entry.column for entry in monomial] != [column]:
                    return
                row = scales.setdefault(monomial[0].row, [b.constant(0.0, element)] * n)
                row[column] = cast(Expr, c).value
        terms = [term for row, scale in scales.items() for term in self._scaled(row, scale).terms]
        if terms:
            self._forms[op.output] = Form(tuple(terms), 0)

    def _scaled(self, row: int, coefficients: Sequence[Value]) -> Form:
        b = self._b
        vector = Expr(b, t.pack(b, coefficients, (len(coefficients),)))
        return self._rows[row].scaled(b, lambda scale: compose(as_type_of(scale, vector), vector))

    def _is_product(self, polynomial: Polynomial) -> bool:
        """Whether a polynomial is a constant plus sums over all columns."""
        if len(polynomial) < self._frame.size or not is_product(self._frame, polynomial):
            return False
        return all(m[0].column == m[1].column or is_zero(c) for m, c in polynomial.items() if m)

    def _polynomial(self, polynomial: Polynomial) -> Expr | None:
        """A value with the derivative of a polynomial, if that is a product."""
        if not self._is_product(polynomial):
            return None
        b, frame, terms = self._b, self._frame, cast(dict[Monomial, Expr], polynomial)
        parts = [Expr(b, terms[()].value)] if () in terms else []
        for rows in dict.fromkeys(rows_of(monomial) for monomial in terms if monomial):
            x = self._scaled(rows[0].row, [terms[monomial].value for monomial in diagonal_of(frame, rows)])
            like_x = Expr(b, x.terms[0].scale)
            y = self._rows[rows[1].row].scaled(b, lambda scale: as_type_of(scale, like_x))  # noqa: B023
            if (part := self._paired(x, y)) is None:
                return None
            parts.append(part)
        return total(parts)


def _places(tensor: Value) -> list[tuple[int, ...]]:
    return list(product(*map(range, shape_of(tensor.type))))


def _core(frame: LargeFrame, left: int, right: int, middle: Expr) -> Expr:
    """A value with the derivative of `U @ middle @ transpose(V)`, where a vector stands for a diagonal."""
    b, is_dense = middle.builder, len(shape_of(middle.type)) == 2
    g = diagonal(middle) if is_dense else middle
    senses = [as_type_of(frame.sense(b, side), g) for side in (left, right)]
    numerator, *probe = (_estimate(frame, senses, *each) for each in _variations(frame, g))
    turned = frame.turned(frame.turns, numerator, probe[0] if probe else None)
    turned = where(Expr(b, frame.exists), turned, 0.0)
    change = turned + transposed(turned * (senses[0] * senses[1]))
    if is_dense:
        change += middle + _off_diagonal(frame, left, right, middle)
    else:
        change = Expr(b, t.insert(b, change.value, g.value, (), t.DIAGONAL))
    first, second = (as_type_of(Expr(b, frame.vectors[side]), g) for side in (left, right))
    return between(first, change, transposed(second))


def _variations(frame: LargeFrame, g: Expr) -> list[tuple[Expr, Expr, Expr]]:
    """g with its Jacobian by the values and its error, and then the same for its probe, unless that is 0."""
    b, n, columns = g.builder, frame.size, list(frame.columns())
    anchor, location = cast(Op, b.anchor), b.location
    probes = Slice(frame, anchor, columns, [g.value], b, holding=True).probes()
    wanted = [g.value, *(probe for probe in probes if k.constant_value(probe) != 0)]
    errors = Slice(frame, anchor, columns, wanted, b, holding=True).errors(columns)
    zeros = [b.constant(0.0, tensor_type(element_of(g.type), (n, n)))] * len(wanted)
    # A slice looks for its ops before the end of the loop, which must therefore be in place.
    with b.inside(Block(arg_types=[i32, *(each.type for each in zeros)])) as body:
        b.yield_([b.constant(1, i1), *body.args[1:]])
    jacobians, end = b.loop_op(b.constant(n, i32), zeros, body), cast(Op, body.last_op)
    with b.inside(body):
        b.anchor, (counter, *carried) = end, body.args
        one = b.constant(1.0, element_of(frame.spectrum.type))
        unit = t.insert(b, b.constant(0.0, frame.spectrum.type), one, [counter])
        unit = by_column(Expr(b, unit)).value
        slopes = Slice(frame, end, columns, wanted, b, holding=True).tangents(dict.fromkeys(columns, unit))
        following = (
            t.insert(b, *pair, [0, counter], ((1, 0),)) for pair in zip(carried, slopes, strict=True)
        )
        end.operands = [end.inputs[0], *following]
    b.location = location
    triples = zip(wanted, jacobians, errors, strict=True)
    return [(Expr(b, value), Expr(b, jacobian), Expr(b, error)) for value, jacobian, error in triples]


def _estimate(frame: LargeFrame, senses: Sequence[Expr], g: Expr, jacobian: Expr, error: Expr) -> Estimate:
    """For each turn, the `Estimate` of `g[q] - g[p]`, with the signs that the turn gives them."""
    (left, right), own = senses, diagonal(jacobian)
    sign = as_type_of(frame.sign(g.builder), g)
    slopes = [
        by_column(own) * left,
        transposed(jacobian) * -(left * sign),
        jacobian * -right,
        by_row(own) * (right * sign),
    ]
    return Estimate(
        by_column(g) * left - by_row(g) * right,
        total(slopes) * 0.5,
        total(map(abs, slopes)) * 0.5,
        by_column(error) + by_row(error),
    )


def _off_diagonal(frame: LargeFrame, left: int, right: int, middle: Expr) -> Expr:
    """A value with the derivative that the turns give the entries off the diagonal, in the vectors' basis.

    Where values repeat, those must be zeros, which shows only at run time. A second derivative would also
    need theirs to be zero, so it is refused.
    """
    b, repeated = middle.builder, frame.turns.repeated
    zeros = b.constant(0.0, tensor_type(element_of(middle.type), (frame.size,)))
    others = Expr(b, t.insert(b, middle.value, zeros, (), t.DIAGONAL))
    has_tie = Expr(b, t.total(b, b.convert(repeated, like(repeated.type, "i", 32)))).ne(0)
    slope = frame.refusing(others, has_tie)
    first, second = (as_type_of(frame.spin(b, side, repeated), middle) for side in (left, right))
    turned = linear_product(first, slope, slope=1) - linear_product(slope, second, slope=0)
    return frame.refusing(turned, has_tie & is_nonzero(others))
