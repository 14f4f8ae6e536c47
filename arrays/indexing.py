"""The arithmetic of shapes and strides behind host indexing and `reshape`."""

import math
import operator
from typing import Any

from kerngrad.runtime.memory import MAX_EXTENT, View

MAX_RANK = 32
_MAX_ELEMENTS = 2**48

Shape = tuple[int, ...]


def as_shape(shape: Any) -> Shape:
    """A shape from an integer or a sequence of integers, checked."""
    if type(shape) is int and 0 <= shape <= MAX_EXTENT:
        return (shape,)
    extents = _integers(shape)
    check_extents(extents)
    return extents


def check_extents(shape: Shape) -> None:
    """Refuse a shape that kernels could not index."""
    elements = 1
    for extent in shape:
        if extent < 0:
            raise ValueError(f"shape {shape} has a negative extent")
        if extent > MAX_EXTENT:
            raise ValueError(f"shape {shape} has an axis too long for an i32 index; split it into two axes")
        elements *= extent or 1
    if len(shape) > MAX_RANK or elements > _MAX_ELEMENTS:
        raise ValueError(f"shape {shape} is too large: the limits are {MAX_RANK} axes and 2**48 elements")


def _integers(shape: Any) -> Shape:
    if type(shape) is int:
        return (shape,)
    try:
        if isinstance(shape, tuple | list) or getattr(shape, "shape", None):
            return tuple(map(operator.index, shape))
        return (operator.index(shape),)
    except TypeError:
        raise TypeError(f"a shape is an integer or a tuple of integers, not {shape!r}") from None


def select(view: View, index: tuple[Any, ...]) -> View:
    """The part of a view that integers, slices, `...` and None pick out of its outer axes, as in NumPy."""
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = view.offset, 0
    for position, item in enumerate(index):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        if item is ...:
            later = [other for other in index[position + 1 :] if other is not None]
            if any(other is ... for other in later):
                raise IndexError("an index can have only one ...")
            end = max(view.rank - len(later), axis)
            shape += view.shape[axis:end]
            strides += view.strides[axis:end]
            axis = end
            continue
        if axis == view.rank:
            raise IndexError(f"too many indices for an array of shape {view.shape[: view.rank]}")
        extent, stride = view.shape[axis], view.strides[axis]
        if type(item) is slice:
            picked = range(extent)[item]
            count = len(picked)
            shape.append(count)
            strides.append(stride * picked.step if count > 1 else stride)
            offset += picked.start * stride
        else:
            k = item if type(item) is int else _as_index(item)
            if not -extent <= k < extent:
                raise IndexError(
                    f"index {k} is out of bounds for axis {axis} of shape {view.shape[: view.rank]}"
                )
            offset += k % extent * stride
        axis += 1
    new_shape = (*shape, *view.shape[axis:])
    if 0 in new_shape:
        offset = view.offset  # An empty slice may start anywhere, and a view must point into its buffer.
    return View(
        view.buffer, offset, new_shape, (*strides, *view.strides[axis:]), len(shape) + view.rank - axis
    )


def _as_index(item: Any) -> int:
    if not isinstance(item, bool):
        try:
            return operator.index(item)
        except TypeError:
            pass
    raise TypeError(
        f"an array is indexed by integers, slices, ... and None, not by a {type(item).__name__}, since "
        "indexing always gives a view. To read elements by an array of indices use kg.gather(a, index), "
        "and to write them kg.scatter(a, values, index). To choose by a mask, use kg.where(mask, a, b)."
    )


def infer_shape(request: Any, old: Shape) -> Shape:
    """The shape that `reshape` was asked for, with -1 replaced by the extent that is left over."""
    shape = asked = _integers(request)
    size = math.prod(old)
    if shape.count(-1) > 1:
        raise ValueError(f"shape {shape} has more than one -1")
    if -1 in shape and (known := -math.prod(shape)) > 0:
        shape = tuple(size // known if extent == -1 else extent for extent in shape)
    if math.prod(shape) != size or -1 in shape:
        raise ValueError(f"an array of shape {old} cannot be reshaped to {asked}")
    check_extents(shape)
    return shape


def reshape(view: View, shape: Shape) -> View:
    """A view's elements in row-major order under other outer axes. ValueError if no strides give that."""
    rank, element = view.rank, view.buffer.scalar.numpy.itemsize * math.prod(view.shape[view.rank :])
    # Runs of axes that step evenly act as one axis. The new axes, innermost first, must divide them up.
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(view.shape[:rank], view.strides[:rank], strict=True):
        if extent > 1 and 0 not in shape:
            if runs and runs[-1][1] == extent * stride:
                extent *= runs.pop()[0]
            runs.append((extent, stride))
    strides = []
    remaining, stride = 1, element
    for extent in reversed(shape):
        if extent > 1 and 0 not in shape:
            if remaining == 1:
                remaining, stride = runs.pop()
            if remaining % extent:
                raise ValueError(
                    f"this view of shape {view.shape[:rank]} is not contiguous enough to be reshaped to "
                    f"{shape} in place; reshape a copy() of it"
                )
            remaining //= extent
        strides.append(stride)
        stride *= extent or 1
    new_strides = (*reversed(strides), *view.strides[rank:])
    return View(view.buffer, view.offset, shape + view.shape[rank:], new_strides, len(shape))


def surplus_axes(source: Shape, target: Shape) -> int:
    """How many leading axes of extent 1 to drop so that `source` broadcasts to `target`, or ValueError."""
    if not source or source == target:
        return 0
    surplus = max(len(source) - len(target), 0)
    padded = (1,) * surplus + target
    if any(n not in (1, wanted) for n, wanted in zip(source[::-1], padded[::-1], strict=False)):
        raise ValueError(f"data of shape {source} cannot be broadcast to shape {target}")
    return surplus
