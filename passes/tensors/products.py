"""Matrix products as loops, for `lower-tensors`.

A product is blocked for registers: the sums of several rows are made side by side, so that they share each
component of the other operand. If all threads share the matrix, as a network's weights, `vectorize` then
broadcasts each entry once for all lanes, and the inner loop is little but fused multiply-adds.

The strong zeros of a derivative would double that work. So a product is first made without them, and again
in a thread where that gave a NaN.
"""

from collections.abc import Callable, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.tensor import loop_nest
from kerngrad.dialects.types import i1, i32, is_float
from kerngrad.passes.tensors.views import Buffer, Index, Indices, Reader, View, Writer, for_each


def as_matrices(x: View, y: View) -> tuple[View, View]:
    """The operands of a product, with a vector on the left as a row, and one on the right as a column."""
    return (
        x if len(x.shape) == 2 else x.part((1, *x.shape), lambda indices: indices[1:]),
        y if len(y.shape) == 2 else y.part((*y.shape, 1), lambda indices: indices[:1]),
    )


def _term(b: Builder, x: Value, y: Value, strong_zero: bool) -> Expr:
    p, q = Expr(b, x), Expr(b, y)
    return where(p.eq(0) | q.eq(0), 0, p * q) if strong_zero else p * q


def outer_product(x: View, y: View, strong_zero: bool) -> View:
    """The product of a column and a row, which needs no loop of its own."""

    def component(read: Reader, indices: Indices) -> Value:
        row, column = indices
        return _term(read.b, read(x, (row, Index())), read(y, (Index(), column)), strong_zero).value

    return View((x.shape[0], y.shape[1]), x.element, component, 1 + max(x.cost, y.cost), x.reads | y.reads)


def multiply(b: Builder, x: View, y: View, write: Writer, block: int, strong_zero: bool) -> None:
    """Hand each entry of the product of two matrices to `write`, perhaps twice. `block` rows go together."""
    if y.shape[1] > x.shape[0]:
        return multiply(
            b, y.transposed(), x.transposed(), lambda at, v: write(at[::-1], v), block, strong_zero
        )
    has_nan = _blocked(b, x, y, write, block, False)
    if strong_zero:

        def again() -> None:
            _blocked(b, x, y, write, 1, True)

        b.if_(b.op(k.UnlikelyOp, has_nan), again)


def _blocked(b: Builder, x: View, y: View, write: Writer, most: int, strong_zero: bool) -> Value:
    """Add the loops of a product, with at most `most` rows in a block. Gives whether an entry is a NaN."""
    (rows, depth), columns = x.shape, y.shape[1]
    blocks = -(-rows // most)
    height, zero = -(-rows // blocks), b.constant(0, x.element)

    def one_block(counters: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
        column, first = Index.of(counters[0]), Index().plus(Index.of(counters[1]), height)
        if rows % height:  # The last block moves back to end with the last row.
            first = Index.of(b.op(k.MinOp, first.emit(b, i32), b.constant(rows - height, i32)))
        own = [first.plus(Index((), n)) for n in range(height)]

        def add_terms(counter: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
            read, step = Reader(b), Index.of(counter[0])
            pairs = [(read(x, (row, step)), read(y, (step, column))) for row in own]
            if strong_zero or not is_float(x.element):
                return [
                    (Expr(b, s) + _term(b, *pair, strong_zero)).value
                    for s, pair in zip(sums, pairs, strict=True)
                ]
            return [b.op(k.FmaOp, *pair, s) for s, pair in zip(sums, pairs, strict=True)]

        has_nan = Expr(b, carried[0])
        for row, total in zip(own, loop_nest(b, (depth,), [zero] * height, add_terms), strict=True):
            write((row, column), total)
            has_nan |= Expr(b, total).ne(Expr(b, total))
        return [has_nan.value]

    return loop_nest(b, (columns, blocks), [b.constant(0, i1)], one_block)[0]


def add_product(
    b: Builder, x: View, y: View, strong_zero: bool, add_outer: Callable[[Value, Value], None], add: Writer
) -> None:
    """Add the product of two matrices to an array, as one outer product for each column of `x`.

    `add_outer` takes the two locals of an outer product. If that needs strong zeros, `add` takes its entries.
    """

    def one_term(counter: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
        step = Index.of(counter[0])
        column = x.part((x.shape[0], 1), lambda indices: (indices[0], step))
        row = y.part((1, y.shape[1]), lambda indices: (step, indices[1]))
        (left, is_left_finite), (right, is_right_finite) = _copy(b, column), _copy(b, row)
        is_plain = b.op(k.AndOp, is_left_finite, is_right_finite) if strong_zero else b.constant(1, i1)
        b.if_(
            b.op(k.UnlikelyOp, b.op(k.NotOp, is_plain)),
            lambda: for_each(b, outer_product(left.view, right.view, True), add),
            lambda: add_outer(left.local, right.local),
        )
        return nothing

    loop_nest(b, x.shape[1:], (), one_term)


def _copy(b: Builder, view: View) -> tuple[Buffer, Value]:
    """A copy of a view, and whether all of its components are finite."""
    buffer = Buffer(b, view.shape, view.element)

    def move(counters: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
        indices = tuple(map(Index.of, counters))
        buffer.write(indices, value := Reader(b)(view, indices))
        difference = b.op(k.SubOp, value, value)
        return [b.op(k.AndOp, carried[0], b.op(k.EqOp, difference, difference))]

    return buffer, loop_nest(b, view.shape, [b.constant(1, i1)], move)[0]
