"""Indexing, loading and storing arrays.

`insert-bounds-checks` checks every access later. Only a row that is taken without an access is checked here,
and an index into a slice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, product, takewhile
from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value
from kerngrad.dialects.types import is_large
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.promotion import cast, convert, emit, from_scalars, next_leaf, operate, to_scalars
from kerngrad.frontend.terms import (
    ArrayRef,
    ArrayShape,
    Member,
    Scalar,
    Term,
    Weak,
    array_number,
    decayed,
    describe,
    escaped,
    is_number,
    is_tuple,
    scalar_type,
)
from kerngrad.language import types
from kerngrad.language.types import DType, StructType, TensorType


class FromEnd(int):
    """A negative literal in a subscript, which counts from the end of the axis."""


def as_index(b: Emitter, term: Term, extent: Term) -> Scalar:
    """`term` as an integer of 32 bits or more. `extent` is used only for a `FromEnd`."""
    if isinstance(term, FromEnd):
        position = operate(b, k.AddOp, types.i32, extent, int(term))
        if term == -1 or not b.checked:
            return position
        # An index before the start stays as it was written, which is what the error should show.
        past = operate(b, k.LtOp, types.i32, position, 0)
        return Scalar(types.i32, b.select(past.value, emit(b, int(term), types.i32), position.value))
    term = loaded(b, term)
    if not is_number(term) or scalar_type(term).kind == "f":
        hint = "Cast it with int(...), or divide with //." if is_number(term) else "Give one for each axis."
        raise b.error(f"an index must be an integer, not {describe(term)}", hint)
    dtype = scalar_type(term)
    return cast(b, term, types.i32 if isinstance(dtype, Weak) or dtype.bits < 32 else dtype)


def check_index(b: Emitter, index: Scalar, extent: Term, subject: str, shape: Sequence[Term]) -> None:
    """Emit a bounds check of one index, unless checks are off. `subject` and `shape` go in the error."""
    if b.checked:
        dtype = types.i64 if index.dtype.bits == 64 else types.i32
        fields = "({},)" if len(shape) == 1 else f"({', '.join(['{}'] * len(shape))})"
        b.check(
            operate(b, k.InRangeOp, dtype, index, extent).value,
            "bounds",
            f"index {{}} is out of bounds for {escaped(subject)}, which has shape {fields}",
            [index.value, *(emit(b, n, types.i32) for n in shape)],
        )


def for_selected_array(
    b: Emitter, array: ArrayRef, action: Callable[[tuple[Value, ...]], Sequence[Value]]
) -> Sequence[Value]:
    """Apply `action` to the array's IR arguments, in a branch for each array that it may be."""

    def among(choices: Sequence[tuple[Value, ...]]) -> Sequence[Value]:
        if len(choices) == 1:
            return action(choices[0])
        here = operate(b, k.EqOp, types.i32, array.which, array_number(choices[0]))
        return b.if_(here.value, lambda: action(choices[0]), lambda: among(choices[1:]))

    return among(array.choices)


def _extent(b: Emitter, array: ArrayRef, axis: int) -> Scalar:
    def extent(arrays: tuple[Value, ...]) -> list[Value]:
        made = t.allocation(arrays[0])
        return [emit(b, made.shape[axis], types.i32) if made else b.dim(arrays[0], axis)]

    return Scalar(types.i32, for_selected_array(b, array, extent)[0])


def shape_of(b: Emitter, array: ArrayRef) -> ArrayShape:
    taken = len(array.indices)
    counts = [part[2] for part in array.view if is_tuple(part)]
    shape = ArrayShape(counts or (_extent(b, array, axis) for axis in range(taken, taken + array.rank)))
    shape.array = array
    return shape


def as_view(b: Emitter, array: ArrayRef, shape: Sequence[Term] | None = None) -> ArrayRef:
    """An array or a row as the slice that holds all of it. A slice is kept."""
    if array.view:
        return array
    start, step = (cast(b, n, types.i32) for n in (0, 1))
    return replace(array, view=tuple((start, step, count) for count in shape or shape_of(b, array)))


def with_view(array: ArrayRef, view: Sequence[Term]) -> ArrayRef:
    """The array with another `view`, whose leading positions join its `indices`."""
    fixed = next((n for n, part in enumerate(view) if is_tuple(part)), len(view))
    return replace(array, indices=(*array.indices, *view[:fixed]), view=tuple(view[fixed:]))


def position_in(
    b: Emitter, window: tuple[Term, ...], term: Term, subject: str, shape: Sequence[Term]
) -> Scalar:
    """The position on an array's axis of an index into a window, which is checked against that window."""
    start, step, count = window
    check_index(b, position := as_index(b, term, count), count, subject, shape)
    return _along(b, start, step, position)


def _along(b: Emitter, start: Term, step: Term, position: Term) -> Scalar:
    return operate(b, k.AddOp, types.i32, start, operate(b, k.MulOp, types.i32, step, position))


def too_few_axes(b: Emitter, array: ArrayRef, wanted: int) -> Exception:
    """The error for code that uses `wanted` axes of an array, beyond those it has indexed already."""
    rank, wanted = k.layout(array.arrays[0]).rank, wanted + len(array.indices)
    wanted += sum(not is_tuple(part) for part in array.view)
    return b.rank_error(
        array.name,
        wanted,
        f"`{array.name}` has {rank} {'axis' if rank == 1 else 'axes'}, but the code uses {wanted}",
        f"{array.name}[()] is the element of a 0-d array." if not rank else "Give one index for each axis.",
    )


def index(b: Emitter, array: ArrayRef, indices: Sequence[Term]) -> ArrayRef:
    """A row or an element of an array, or a row or a component of an element."""
    stored, dtype = array.stored, array.dtype
    if array.element and isinstance(stored, TensorType) and isinstance(dtype, TensorType):
        if len(indices) > len(stored.shape):
            raise b.error(
                f"too many indices for {describe(load(b, array))}",
                "A vector takes one index, and a matrix one or two.",
            )
        if array.part or any(isinstance(x, slice) for x in indices):
            return _part(b, array, indices)
        if indices:
            stored, dtype = (_part_type(x, len(indices)) for x in (stored, dtype))
    elif len(indices) > array.rank:
        raise too_few_axes(b, array, len(indices))
    if array.view:
        subject, shape = array.subject, shape_of(b, array)
        for term in indices:
            array = with_view(array, [position_in(b, array.view[0], term, subject, shape), *array.view[1:]])
        return replace(array, element=not array.view)
    taken = len(array.indices)
    added = tuple(
        as_index(b, x, isinstance(x, FromEnd) and _extent(b, array, axis))
        for axis, x in enumerate(indices, taken)
    )
    element = len(indices) >= array.rank
    return replace(
        array, stored=stored, dtype=dtype, path=None, indices=array.indices + added, element=element
    )


def _part(b: Emitter, element: ArrayRef, subscripts: Sequence[Term]) -> ArrayRef:
    """The components of an element that integers and constant slices select."""
    assert isinstance(element.stored, TensorType) and isinstance(element.dtype, TensorType)
    axes, remaining = list(element.part or map(range, element.stored.shape)), iter(subscripts)
    for n, axis in enumerate(axes):
        if isinstance(axis, range) and isinstance(subscript := next(remaining, slice(None)), slice):
            axes[n] = axis[subscript]
        elif isinstance(axis, range):
            window, subject = (axis.start, axis.step, len(axis)), f"an element of {element.name}"
            axes[n] = position_in(b, window, subscript, subject, element.stored.shape)
    shape = tuple(len(axis) for axis in axes if isinstance(axis, range))
    if 0 in shape:
        raise b.error("the slice is empty", "Choose bounds that keep at least one component.")
    stored, dtype = (
        types.tensor_type("vector" if len(shape) == 1 else "matrix", shape, x.scalar) if shape else x.scalar
        for x in (element.stored, element.dtype)
    )
    fixed: tuple[Term, ...] = tuple(takewhile(lambda axis: type(axis) is Scalar, axes))
    return replace(
        element, stored=stored, dtype=dtype, indices=element.indices + fixed, part=tuple(axes[len(fixed) :])
    )


def _cell(b: Emitter, element: ArrayRef, positions: Sequence[Value | int]) -> list[Value]:
    """The indices in its array of the component at these positions of a part of an element."""
    terms = iter(x if isinstance(x, int) else Scalar(types.i32, x) for x in positions)
    own = (_along(b, x.start, x.step, next(terms)) if isinstance(x, range) else x for x in element.part)
    return [position.value for position in (*element.indices, *own)]


def _cells(b: Emitter, element: ArrayRef) -> list[list[Value]]:
    return [_cell(b, element, at) for at in product(*map(range, element.stored.leaves[0].shape))]


def _load_part(b: Emitter, array: Value, element: ArrayRef) -> Sequence[Value]:
    if not is_large(shape := element.stored.leaves[0].shape):
        return [b.load(array, cell)[0] for cell in _cells(b, element)]
    (around,) = b.load(array, [position.value for position in element.indices], whole=True)
    axes = element.part
    starts = [axis.start if isinstance(axis, range) else axis.value for axis in axes]
    steps = [
        tuple(x.step * (n == m) for m in range(len(axes))) for n, x in enumerate(axes) if type(x) is range
    ]
    return [t.extract(b, around, starts, tuple(steps), shape)]


def _each_of_part(
    b: Emitter, element: ArrayRef, values: Sequence[Value], write: Callable[[list[Value], Value], object]
) -> None:
    """Write each of a part's values to its cell. Other threads may be writing the rest of the element."""
    if not is_large(shape := element.stored.leaves[0].shape):
        for cell, value in zip(_cells(b, element), values, strict=True):
            write(cell, value)
        return

    def one(positions: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
        write(_cell(b, element, positions), t.extract(b, values[0], positions))
        return nothing

    t.loop_nest(b, shape, (), one)


def _part_type(dtype: TensorType, indices: int) -> DType:
    return types.vector(dtype.shape[1], dtype.scalar) if indices < len(dtype.shape) else dtype.scalar


def field(b: Emitter, array: ArrayRef, name: str) -> ArrayRef:
    """The array, row or element that one field of an array of structs makes up."""
    assert isinstance(array.stored, StructType) and isinstance(array.dtype, StructType)
    wanted = [leaf.path[0] == name for leaf in array.stored.leaves]

    def of(arrays: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(compress(arrays, wanted))

    which = None
    if array.others:
        (number,) = for_selected_array(
            b, array, lambda arrays: [emit(b, array_number(of(arrays)), types.i32)]
        )
        which = Scalar(types.i32, number)
    stored, dtype = (types.as_dtype(x.fields[name]) for x in (array.stored, array.dtype))
    first, *others = map(of, array.choices)
    return replace(
        array, arrays=first, stored=stored, dtype=dtype, path=None, others=tuple(others), which=which
    )


def finish(b: Emitter, array: ArrayRef) -> Term:
    """The value of a chain of subscripts: a loaded element, or a row that is known to exist."""
    if array.element:
        return load(b, array)
    if array.indices:
        shape = [_extent(b, array, axis) for axis in range(k.layout(array.arrays[0]).rank)]
        for position, extent in zip(array.indices, shape, strict=False):
            check_index(b, position, extent, array.name, shape)
    return array


def loaded(b: Emitter, term: Term) -> Term:
    """The element if `term` is a 0-d array, and otherwise `term`. For places where only a value will do.

    A member of an enumeration is `decayed`.
    """
    if type(term) is Member:
        return decayed(term)
    return decayed(load(b, term)) if type(term) is ArrayRef and not term.rank else term


def load(b: Emitter, element: ArrayRef) -> Term:
    indices = [position.value for position in element.indices]

    def read(arrays: tuple[Value, ...]) -> Sequence[Value]:
        if element.part:
            return _load_part(b, arrays[0], element)
        return [value for array in arrays for value in b.load(array, indices, whole=True)]

    return convert(b, from_scalars(element.stored, iter(for_selected_array(b, element, read))), element.dtype)


def stored_values(b: Emitter, element: ArrayRef, term: Term, keep_whole: bool = False) -> list[Value]:
    """What `to_scalars` gives for `term`, converted to be written to an element."""
    term = convert(b, loaded(b, term), element.stored, f"a value for `{element.name}`")
    return to_scalars(b, term, keep_whole)


def store(b: Emitter, element: ArrayRef, term: Term, accumulate: bool = False) -> None:
    values = stored_values(b, element, term, keep_whole=not element.part)
    indices, emit_write = (
        [position.value for position in element.indices],
        b.accumulate if accumulate else b.store,
    )

    def write(arrays: tuple[Value, ...]) -> Sequence[Value]:
        if element.part:
            _each_of_part(b, element, values, lambda cell, value: emit_write(arrays[0], cell, [value]))
            return ()
        remaining = iter(values)
        for array, leaf in zip(arrays, element.stored.leaves, strict=True):
            emit_write(array, indices, next_leaf(remaining, prod(leaf.shape)))
        return ()

    for_selected_array(b, element, write)


def atomic(b: Emitter, kind: str, element: ArrayRef, operands: Sequence[Sequence[Value]]) -> Term:
    """Update each scalar of an element atomically, and give the old element."""
    shape = element.stored.leaves[0].shape
    element = replace(element, part=element.part or tuple(map(range, shape)))

    def update(target: tuple[Value, ...]) -> Sequence[Value]:
        def one(positions: Sequence[Value], old: Sequence[Value]) -> list[Value]:
            values = [t.extract(b, each, positions) for (each,) in operands]
            found = b.atomic(kind, target[0], _cell(b, element, positions), *values)
            return [t.insert(b, old[0], found, positions)]

        if is_large(shape):
            return t.loop_nest(b, shape, [b.constant(0, operands[0][0].type)], one)
        cells = zip(_cells(b, element), *operands, strict=True)
        return [b.atomic(kind, target[0], cell, *values) for cell, *values in cells]

    return convert(
        b, from_scalars(element.stored, iter(for_selected_array(b, element, update))), element.dtype
    )


def require_element(b: Emitter, array: ArrayRef) -> None:
    """Refuse a write to an array that has axes left to index."""
    if array.view:
        raise b.error(
            f"a kernel cannot write to {array.subject} as a whole",
            "Loop over range(len(...)) of the slice, and write one element at a time.",
        )
    if array.rank:
        rank = len(array.indices) + array.rank
        raise b.error(
            f"`{array.name}` has {rank} {'axis' if rank == 1 else 'axes'}, but is given "
            f"{len(array.indices)} {'index' if len(array.indices) == 1 else 'indices'}",
            "A kernel writes one element at a time, so give one index for each axis.",
        )
