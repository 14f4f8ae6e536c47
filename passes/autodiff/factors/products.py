"""Values that are sums of `g[k] * a[k] * b[k]` over all columns k, where a and b are rows of U or V.

Each entry of `U @ diag(g) @ transpose(V)` is one. They are found by expanding the code into polynomials in
the vectors, so it does not matter how the product is written. A turn of the vectors p and q changes such a
sum in proportion to `g[q] - g[p]`, or `g[q] + g[p]`, so its quotient by the gap is a divided difference of g.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import rewrite
from kerngrad.dialects.types import element_of, is_float
from kerngrad.passes.autodiff.factors.frame import (
    Entry,
    Estimate,
    Frame,
    SmallFrame,
    Turn,
    builder_at,
    linear,
    total,
)
from kerngrad.passes.autodiff.factors.slices import Slice

Monomial = tuple[Entry, ...]
Polynomial = dict[Monomial, Expr | None]
"""The coefficient of each monomial, which is None while no code has been built for it."""
Rows = tuple[Entry, Entry]
"""Two rows, each named by its entry in column 0."""

_PRODUCTS = k.MulOp, k.ScaleOp, k.PairOp
ARITHMETIC = *_PRODUCTS, k.AddOp, k.SubOp, k.NegOp, k.FmaOp, k.DivOp, k.SelectOp, k.ConvertOp


def mark_products(frame: SmallFrame, vectors: Mapping[Entry, Value]) -> None:
    """Put a `kernel.invariant` on the earliest values that are sums of `g[k] * a[k] * b[k]`."""
    expansion = Expansion(vectors)
    for op in list(walk(frame.func.block)):
        if (polynomial := expansion.visit(op)) and is_product(frame, polynomial):
            uses, b = list(op.output.uses), builder_at(frame.func, cast(Op, op.next_op))
            marked = b.op(k.InvariantOp, frame.name, op.output)
            for use in uses:
                use.operation.operands[use.index] = marked


def complete_products(
    frame: SmallFrame, vectors: Mapping[Entry, Value], opaque: Container[Value] = ()
) -> None:
    """Give a derivative to each `kernel.invariant` on a sum of `g[k] * a[k] * b[k]`.

    One that has a coefficient in `opaque` is left alone.
    """
    expansion, marks = Expansion(vectors, opaque), defaultdict[Block, list[k.InvariantOp]](list)
    for op in walk(frame.func.block):
        expansion.visit(op)
        if type(op) is k.InvariantOp and frame.owns(op):
            polynomial = expansion.polynomials.get(op.rhs, {})
            # A term off the diagonal needs vectors that have derivatives of their own.
            fits = vectors is not frame.vectors or all(len({e.column for e in m}) < 2 for m in polynomial)
            if fits and is_product(frame, polynomial):
                marks[cast(Block, op.parent)].append(op)
    expansion.build(frame.func, [op.rhs for group in marks.values() for op in group])
    completions = [_Completion(frame, vectors, group, expansion.polynomials) for group in marks.values()]
    for completion in completions:
        completion.differentiate_diagonals()
    for completion in completions:
        completion.state_derivatives()
    for completion in completions:
        completion.replace_marks()


def rows_of(monomial: Monomial) -> Rows:
    first, second = monomial
    return first._replace(column=0), second._replace(column=0)


def diagonal_of(frame: Frame, rows: Rows) -> list[Monomial]:
    """The monomials `a[k] * b[k]` of two rows, for all columns k."""
    return [tuple(row._replace(column=column) for row in rows) for column in range(frame.size)]


def is_product(frame: Frame, polynomial: Polynomial) -> bool:
    """Whether a polynomial is a constant plus quadratic terms, with the whole diagonal of each row pair."""
    if set(map(len, polynomial)) - {0} != {2}:
        return False
    pairs = {rows_of(monomial) for monomial in polynomial if monomial}
    return all(monomial in polynomial for rows in pairs for monomial in diagonal_of(frame, rows))


class Expansion:
    """The values that are polynomials of degree 1 or 2 in the vectors. Any other is a coefficient."""

    def __init__(self, vectors: Mapping[Entry, Value], opaque: Container[Value] = ()) -> None:
        self._vectors, self._opaque = vectors, opaque
        self.polynomials: dict[Value, Polynomial] = {v: {(entry,): None} for entry, v in vectors.items()}

    def visit(self, op: Op, b: Builder | None = None) -> Polynomial | None:
        """Expand the result of `op`. Given a builder, it builds the coefficients."""
        if type(op) not in ARITHMETIC or self.polynomials.keys().isdisjoint(op.inputs):
            return None
        if not is_float(op.output.type) or (type(op) is k.DivOp and op.inputs[1] in self.polynomials):
            return None
        if any(value in self._opaque and value not in self.polynomials for value in op.inputs):
            return None
        operands = [self._operand(value, b) for value in op.inputs]
        if max(map(len, polynomial := expand(op, operands))) > 2:
            return None
        self.polynomials[op.output] = polynomial
        return polynomial

    def _operand(self, value: Value, b: Builder | None) -> Polynomial:
        if b is None:
            return self.polynomials.get(value, {(): None})
        polynomial = self.polynomials.get(value, {(): Expr(b, value)})
        return {monomial: Expr(b, value).lift(1.0) if c is None else c for monomial, c in polynomial.items()}

    def build(self, func: k.FuncOp, wanted: Iterable[Value]) -> None:
        """Build the coefficients of some values, each just before the op that it follows."""
        needed, pending = set[Value](), list(wanted)
        while pending:
            if (value := pending.pop()) in self.polynomials and value not in needed:
                needed.add(value)
                pending += () if value in self._vectors.values() else cast(Op, value.owner).inputs

        def rule(b: Builder, op: Op) -> None:
            if op.output in needed:
                self.visit(op, b)

        if needed:
            rewrite(func, dict.fromkeys(ARITHMETIC, rule))


def expand(op: Op, operands: Sequence[Polynomial]) -> Polynomial:
    """The polynomial of an arithmetic op's result, given those of its operands."""
    kind, x, y = type(op), operands[0], operands[1] if len(operands) > 1 else {}
    if kind in _PRODUCTS:
        return multiply(cast(type[k.ElementwiseOp], kind), x, y)
    if kind is k.FmaOp:
        return add(multiply(k.MulOp, x, y), operands[2])
    if kind is k.AddOp or kind is k.SubOp:
        return add(x, y if kind is k.AddOp else _negate(y))
    if kind is k.NegOp:
        return _negate(x)
    if kind is k.ConvertOp:
        return {
            monomial: None if c is None else c.convert(element_of(op.output.type))
            for monomial, c in x.items()
        }
    if kind is k.DivOp:
        return {
            monomial: c if is_zero(c) or c is None else c / cast(Expr, y[()]) for monomial, c in x.items()
        }
    condition, z = x[()], operands[2]
    if condition is None:
        return y | z
    return {monomial: _select(condition, y.get(monomial), z.get(monomial)) for monomial in y | z}


def is_zero(c: Expr | None) -> bool:
    return c is not None and k.constant_value(c.value) == 0


def _select(condition: Expr, x: Expr | None, y: Expr | None) -> Expr:
    if all(c is None or is_zero(c) for c in (x, y)):
        return cast(Expr, y if x is None else x)
    return where(condition, 0.0 if x is None else x, 0.0 if y is None else y)


def _negate(x: Polynomial) -> Polynomial:
    return {monomial: None if c is None else -c for monomial, c in x.items()}


def add(x: Polynomial, y: Polynomial) -> Polynomial:
    found = dict(x)
    for monomial, c in y.items():
        before = found.get(monomial)
        if before is None or is_zero(before):
            found[monomial] = c
        elif c is not None and not is_zero(c):
            found[monomial] = before + c
    return found


def multiply(kind: type[k.ElementwiseOp], x: Polynomial, y: Polynomial) -> Polynomial:
    if (degree := max(map(len, x)) + max(map(len, y))) > 2:
        return {(Entry(0, 0, 0),) * degree: None}  # Only its degree will be looked at.

    def times(c: Expr | None, d: Expr | None) -> Expr | None:
        return c if c is None or is_zero(c) else d if d is None or is_zero(d) else c.apply(kind, d)

    rows = ({tuple(sorted(m + n)): times(c, d) for n, d in y.items()} for m, c in x.items())
    return reduce(add, rows)


class _Completion:
    """Derivatives for the products of one block.

    Each step is taken for all blocks before the next, since one product may be a coefficient of another.
    """

    def __init__(
        self,
        frame: SmallFrame,
        vectors: Mapping[Entry, Value],
        marks: Sequence[k.InvariantOp],
        polynomials: Mapping[Value, Polynomial],
    ) -> None:
        self._frame, self._vectors = frame, vectors
        self._terms = {op: {m: cast(Expr, c).value for m, c in polynomials[op.rhs].items()} for op in marks}
        self._probes: dict[Value, Value] = {}
        self._slopes: list[dict[Value, Value]] = []
        """For each column, the derivatives by its value of the diagonal coefficients and their probes."""
        self._errors: dict[Value, Value] = {}
        self._derivatives: dict[k.InvariantOp, Expr] = {}

    def differentiate_diagonals(self) -> None:
        """Emit the probes, the slopes and the error bounds of the coefficients on the diagonals."""
        frame, terms, columns = self._frame, self._terms.values(), self._frame.columns()
        diagonal = (c for each in terms for m, c in each.items() if m and m[0].column == m[1].column)
        wanted, end = list(dict.fromkeys(diagonal)), list(self._terms)[-1]
        probes = Slice(frame, end, list(columns), wanted, holding=True).probes()
        self._probes = dict(zip(wanted, probes, strict=True))
        wanted += self._probes.values()
        between = Slice(frame, end, list(columns), wanted, holding=True)
        one = Builder(frame.func.block).constant(1.0, frame.name.type)
        for column in range(frame.size):
            slopes = between.tangents({value: one for value in columns if columns[value] == column})
            self._slopes.append(dict(zip(wanted, slopes, strict=True)))
        self._errors = dict(zip(wanted, between.errors(list(columns)), strict=True))

    def state_derivatives(self) -> None:
        """Emit, for each product, an expression that has the product's derivative."""
        b = Builder(self._frame.func.block, self._frame.op.location)
        for op, terms in self._terms.items():
            b.block, b.anchor = cast(Block, op.parent), op
            coefficients = {monomial: Expr(b, value) for monomial, value in terms.items()}
            parts = [coefficients[()]] if () in coefficients else []
            for rows in dict.fromkeys(rows_of(monomial) for monomial in terms if monomial):
                parts += self._of_rows(rows, coefficients)
            self._derivatives[op] = total(parts)

    def replace_marks(self) -> None:
        for op, derivative in self._derivatives.items():
            derivative.builder.anchor = op
            self._frame.complete(op, derivative)

    def _of_rows(self, rows: Rows, coefficients: Mapping[Monomial, Expr]) -> list[Expr]:
        """Terms whose derivative is that of `a @ D @ b`, for two rows a and b and their coefficients D."""
        frame, n = self._frame, self._frame.size
        g = [coefficients[monomial] for monomial in diagonal_of(frame, rows)]
        b, type, terms = g[0].builder, g[0].type, []
        middle = defaultdict[tuple[int, ...], list[Expr]](list)
        for monomial, c in coefficients.items():
            place = tuple(entry.column for entry in monomial)
            if monomial and rows_of(monomial) == rows and (place[0] == place[1] or not is_zero(c)):
                middle[place].append(c)
                terms += [self._off_diagonal(monomial, c)] if place[0] != place[1] else []
        for turn in frame.turns:
            left, right = (turn.sense(row.side) for row in rows)
            terms_of_g = [(g[turn.q], left), (g[turn.p], -right)]
            probes = [(Expr(b, self._probes[c.value]), sense) for c, sense in terms_of_g]
            probe = None if all(is_zero(c) for c, _ in probes) else self._estimate(turn, probes)
            turned = frame.turned(turn, self._estimate(turn, terms_of_g), probe)
            middle[turn.p, turn.q].append(turned)
            middle[turn.q, turn.p].append(turned * (left * right))
        first, second = (
            [Expr(b, frame.vectors[row._replace(column=c)]).convert(type) for c in range(n)] for row in rows
        )
        halves = (total(linear(total(middle[r, c]), first[r]) for r in range(n)) for c in range(n))
        return [*terms, *(linear(half, slope) for half, slope in zip(halves, second, strict=True))]

    def _estimate(self, turn: Turn, terms: Sequence[tuple[Expr, int]]) -> Estimate:
        """The `Estimate` of a sum of coefficients, each of which has a sign in `terms`."""
        b = terms[0][0].builder
        slopes = [
            Expr(b, self._slopes[column][c.value]) * (sign * turn.widening(column))
            for c, sign in terms
            for column in (turn.p, turn.q)
        ]
        error = total(Expr(b, self._errors[c.value]) for c, _ in terms)
        return Estimate(total(c * sign for c, sign in terms), total(slopes), total(map(abs, slopes)), error)

    def _off_diagonal(self, monomial: Monomial, c: Expr) -> Expr:
        """A value with the derivative that the turns give a term off the diagonal.

        The term's coefficient `c` may be zero, which shows only at run time.
        """
        b = c.builder
        first, second = (Expr(b, self._vectors[entry]).convert(c.type) for entry in monomial)
        repeated = reduce(Expr.__or__, (Expr(b, turn.repeated) for turn in self._frame.turns))
        return where(repeated & c.eq(0.0), 0.0, linear(first * second, c))
