"""What a `for` runs over: ranges, arrays, tuples and vectors, and `enumerate`, `zip` and their kin."""

import ast
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import MAX_NESTING
from kerngrad.frontend import arrays
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.operators import arithmetic_type, binary, select
from kerngrad.frontend.places import item_at, items_of
from kerngrad.frontend.promotion import cast, concrete_scalar_type, operate, whole
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.tensors import term_of
from kerngrad.frontend.terms import (
    ArrayRef,
    ChunkedIterator,
    CountedIterator,
    Generator,
    Scalar,
    Tensor,
    Term,
    describe,
    is_number,
    known,
    scalar_type,
)
from kerngrad.language import types
from kerngrad.language.captures import MAX_ITEMS


def iterable(s: Scope, term: Term) -> CountedIterator | tuple[Term, ...]:
    """What a `for` over `term` runs over: a `CountedIterator`, or the items if it is to be unrolled."""
    b = s.b
    if isinstance(term, range):
        return _counted(b, term.start, term.stop, term.step)
    if isinstance(term, ChunkedIterator):
        raise b.error(f"only a plain `for` can run over {describe(term)}", "Count in a variable instead.")
    if isinstance(term, Generator):
        raise b.error(*Generator.KEPT)
    if isinstance(term, ArrayRef):
        if not term.rank:
            raise arrays.too_few_axes(b, term, 1)
        return CountedIterator(
            arrays.shape_of(b, term)[0], lambda n: arrays.finish(b, arrays.index(b, term, [n]))
        )
    if isinstance(term, Tensor) and term.is_large:
        (rows, *rest), value = term.dtype.shape, whole(b, term)
        steps = t.trailing_steps(1 + len(rest), 1)
        return CountedIterator(
            cast(b, rows, types.i32),
            lambda n: term_of(t.extract(b, value, [n.value], steps, (*rest,)), term.dtype.scalar),
            may_unroll=True,
        )
    return term if isinstance(term, CountedIterator) else items_of(s, term)


def make_range(s: Scope, first: Term, stop: Term = None, step: Term = 1, /) -> Term:
    b = s.b
    bounds = [arrays.loaded(b, x) for x in ((0, first, step) if stop is None else (first, stop, step))]
    for bound in bounds:
        if not is_number(bound) or scalar_type(bound).kind == "f":
            raise b.error(f"range() takes integers, not {describe(bound)}", "Cast it with int(), or use //.")
    numbers = [known(bound) for bound in bounds]
    plain = all(concrete_scalar_type(b, scalar_type(bound)) is types.i32 for bound in bounds)
    if plain and None not in numbers and numbers[2]:
        return range(*(int(number or 0) for number in numbers))
    return _counted(b, *bounds)


def _counted(b: Emitter, start: Term, stop: Term, step: Term) -> CountedIterator:
    sign = known(step)
    dtype = concrete_scalar_type(
        b, arithmetic_type(b, start, stop, *([step] if isinstance(step, Scalar) else []))
    )
    start, stop = cast(b, start, dtype), cast(b, stop, dtype)
    # A negative literal step also suits unsigned bounds.
    step = cast(b, int(dtype(sign)) if sign and sign < 0 and dtype.kind == "u" else step, dtype)

    def item(counter: Scalar) -> Term:
        return operate(b, k.AddOp, dtype, operate(b, k.MulOp, dtype, counter, step), start)

    if sign == 1 and known(start) == 0:
        return CountedIterator(stop, item)
    b.check(operate(b, k.NeOp, dtype, step, 0).value, "kernel", "the step of range() is zero")
    down = sign < 0 if sign else operate(b, k.LtOp, dtype, step, 0)
    low, high = select(b, down, stop, start), select(b, down, start, stop)
    # The distance between two integers always fits the unsigned type of their width.
    unsigned = types.scalar_named(f"u{dtype.bits}")
    stride = cast(b, select(b, down, operate(b, k.NegOp, dtype, step), step), unsigned)
    count = cast(b, operate(b, k.SubOp, dtype, high, low), unsigned)
    if known(stride) != 1:
        last = operate(b, k.FloorDivOp, unsigned, operate(b, k.SubOp, unsigned, count, 1), stride)
        count = operate(b, k.AddOp, unsigned, last, 1)
    count = select(b, operate(b, k.LtOp, dtype, low, high), count, 0)
    trips = known(count)
    return CountedIterator(
        cast(b, count, dtype) if trips is not None and dtype.holds(int(trips)) else count, item
    )


def make_reversed(s: Scope, sequence: Term, /) -> Term:
    b = s.b
    if isinstance(sequence, range):
        return sequence[::-1]
    if not isinstance(items := iterable(s, sequence), CountedIterator):
        return items[::-1]
    dtype = items.count.dtype
    last = operate(b, k.SubOp, dtype, items.count, 1)
    return replace(items, item=lambda n: items.item(operate(b, k.SubOp, dtype, last, n)), factors=())


def make_enumerate(s: Scope, sequence: Term, start: Term = 0) -> Term:
    b = s.b
    if not isinstance(items := iterable(s, sequence), CountedIterator):
        return tuple((binary(b, ast.Add, start, n), item) for n, item in enumerate(items))
    return replace(
        items, item=lambda n: (binary(b, ast.Add, start, cast(b, n, types.i32)), items.item(n)), factors=()
    )


def make_zip(s: Scope, *sequences: Term) -> Term:
    b, found = s.b, [iterable(s, sequence) for sequence in sequences]
    counted: Sequence[CountedIterator] = [items for items in found if isinstance(items, CountedIterator)]
    if not found or len(counted) < len(found):
        return tuple(zip(*(items_of(s, sequence) for sequence in sequences), strict=False))
    counts = [items.count for items in counted]
    dtype = counts[0].dtype if all(count.dtype is counts[0].dtype for count in counts) else types.i64
    count = reduce(lambda x, y: operate(b, k.MinOp, dtype, x, y), counts)
    return CountedIterator(
        count,
        lambda n: tuple(items.item(cast(b, n, items.count.dtype)) for items in counted),
        may_unroll=all(items.may_unroll for items in counted),
    )


def make_product(s: Scope, *sequences: Term, repeat: Term = 1) -> Term:
    """`itertools.product`. It is unrolled if all of its arguments would be."""
    b = s.b
    if type(times := known(repeat)) is not int or not 0 <= times <= MAX_NESTING:
        raise b.error("`repeat` must be a small constant", "Use a literal, or a value from kg.static(...).")
    found = [iterable(s, items_of(s, x) if isinstance(x, Generator) else x) for x in sequences] * times
    tuples = [items for items in found if isinstance(items, tuple)]
    if not all(tuples) or (len(tuples) == len(found) and math.prod(map(len, tuples)) <= MAX_ITEMS):
        return tuple(itertools.product(*tuples))
    factors = tuple(
        CountedIterator(cast(b, len(x), types.i32), partial(item_at, s, x)) if isinstance(x, tuple) else x
        for x in found
    )
    counts = [operate(b, k.MaxOp, types.i64, items.count, 0) for items in factors]

    def item(counter: Scalar) -> Term:
        """For `enumerate`, `zip` and `reversed`, which need one counter."""
        items = []
        for factor, count in zip(factors[::-1], counts[::-1], strict=True):
            count = operate(b, k.MaxOp, types.i64, count, 1)
            items.append(
                factor.item(cast(b, operate(b, k.ModOp, types.i64, counter, count), factor.count.dtype))
            )
            counter = operate(b, k.FloorDivOp, types.i64, counter, count)
        return tuple(items[::-1])

    return CountedIterator(reduce(partial(operate, b, k.MulOp, types.i64), counts), item, factors)
