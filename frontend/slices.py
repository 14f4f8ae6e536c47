"""Slices of arrays. A slice is an `ArrayRef` with a `view`, so the IR sees only accesses to the whole array.

x[a:b][k]    ->    check 0 <= k < count;  x[start + k]
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from kerngrad.dialects import kernel as k
from kerngrad.frontend import arrays
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.operators import select
from kerngrad.frontend.promotion import cast, operate
from kerngrad.frontend.terms import ArrayRef, Scalar, Term, describe, is_number, is_tuple, known, scalar_type
from kerngrad.language.types import i32, i64, u64

_MOST = i32.limits[1]


def sliced(b: Emitter, array: ArrayRef, subscripts: Sequence[Term]) -> ArrayRef:
    """The view that slices and integers select, one for each of an array's first axes."""
    if len(subscripts) > array.rank:
        raise arrays.too_few_axes(b, array, len(subscripts))
    array = arrays.as_view(b, arrays.finish(b, array))
    shape, view = arrays.shape_of(b, array), list(array.view)
    windows = [axis for axis, part in enumerate(view) if is_tuple(part)]
    for axis, subscript in zip_longest(windows, subscripts, fillvalue=slice(None)):
        assert isinstance(axis, int)
        if isinstance(subscript, slice):
            view[axis] = _narrowed(b, view[axis], subscript)
        else:
            view[axis] = arrays.position_in(b, view[axis], subscript, array.subject, shape)
    return arrays.with_view(replace(array, path=None), view)


def _bound(b: Emitter, term: Term) -> Scalar:
    """An end or a step as an i32. A wider one saturates, which selects the same elements."""
    term = arrays.loaded(b, term)
    if not is_number(term) or (dtype := scalar_type(term)).kind == "f":
        raise b.error(
            f"a slice takes integers, not {describe(term)}", "Cast it with int(...), or divide with //."
        )
    if isinstance(term, Scalar) and dtype is not i32 and dtype.bits >= 32:
        term = operate(b, k.MinOp, u64 if dtype is u64 else i64, term, _MOST)
        term = operate(b, k.MaxOp, i64, term, -_MOST)
    return cast(b, term if isinstance(term, Scalar) else max(-_MOST, min(term, _MOST)), i32)


def _narrowed(b: Emitter, window: tuple[Scalar, ...], part: slice) -> tuple[Scalar, ...]:
    """A slice of one axis of a view, by the rules of Python's `slice.indices`."""
    if part.start is part.stop is part.step is None:
        return window

    def op(kind: type[k.ElementwiseOp], *numbers: Term) -> Scalar:
        return operate(b, kind, i32, *numbers)

    def choice(condition: Scalar, x: Term, y: Term) -> Scalar:
        return cast(b, select(b, condition, x, y), i32)

    origin, stride, extent = window
    step = _bound(b, 1 if part.step is None else part.step)
    b.check(op(k.NeOp, step, 0).value, "kernel", "the step of a slice is zero")
    down = op(k.LtOp, step, 0)
    least, most = choice(down, -1, 0), choice(down, op(k.SubOp, extent, 1), extent)

    def end(term: Term, default: Scalar) -> Scalar:
        if term is None:
            return default
        given = _bound(b, term)
        from_end = op(k.MaxOp, op(k.AddOp, given, extent), least)
        return choice(op(k.LtOp, given, 0), from_end, op(k.MinOp, given, most))

    start, stop = end(part.start, choice(down, most, least)), end(part.stop, choice(down, least, most))
    count = op(k.MaxOp, op(k.SubOp, choice(down, start, stop), choice(down, stop, start)), 0)
    if known(step) not in (1, -1):
        size = op(k.MaxOp, op(k.AbsOp, op(k.MaxOp, step, -_MOST)), 1)
        count = op(k.AddOp, op(k.FloorDivOp, op(k.SubOp, count, 1), size), 1)
    return op(k.AddOp, origin, op(k.MulOp, stride, start)), op(k.MulOp, stride, step), count
