"""Lays the operands of an expression over the axes of one launch.

Code is specialised on the axes that index each operand, so those follow from ranks and not from extents,
with one exception. An operand that is broadcast along its last axes is not indexed by them, since a last
stride of 0 would turn each load into a gather. Along any other axis it just gets that stride.

Neighbouring axes are then merged wherever all operands allow, to give SIMD lanes long rows. The launch
keeps its rank, and so its code: contiguous operands of shape (1000, 3) run as (1, 3000).
"""

import functools
import itertools
import math
from typing import NamedTuple

from kerngrad.arrays.indexing import Shape, check_extents
from kerngrad.runtime.memory import MAX_EXTENT

Axes = tuple[int, ...]
Strides = tuple[tuple[int, ...], ...]
"""The strides of each leaf of an array's element type."""
OperandLayout = tuple[Shape, Strides, Axes | None]
"""An array's shape and strides, and the launch's axis for each of its own. None aligns them at the right."""


class Arrangement(NamedTuple):
    """How the operands of an expression lie over the axes of its launch."""

    extents: Shape
    """The shape of the launch, which is that of the expression with axes merged."""
    axes: tuple[Axes | None, ...]
    """For each operand that is an array, the axes that index it."""
    windows: tuple[tuple[Shape, Strides] | None, ...]
    """For each operand, the view of it that the launch takes, unless that is the operand itself."""


@functools.lru_cache(maxsize=1024)
def broadcast(shapes: tuple[Shape, ...]) -> Shape:
    """The shape to which some shapes broadcast, as in NumPy."""
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(stretched := set(extents) - {1}) > 1:
            listed = " and ".join(map(str, shapes))
            raise ValueError(f"arrays of shapes {listed} cannot be broadcast together")
        result.append(stretched.pop() if stretched else 1)
    check_extents(shape := tuple(reversed(result)))
    return shape


def check_stretches(source: Shape, target: Shape) -> None:
    """Raise unless one shape broadcasts to another."""
    pairs = zip(reversed(source), reversed(target), strict=False)
    if len(source) > len(target) or any(extent not in (1, wanted) for extent, wanted in pairs):
        raise ValueError(f"an array of shape {source} cannot be broadcast to shape {target}")


@functools.lru_cache(maxsize=4096)
def arrange(layouts: tuple[OperandLayout | None, ...], shape: Shape, fixed: int) -> Arrangement:
    """Lay operands over a launch, given the layout of each that is an array.

    They broadcast to `shape`, whose last `fixed` axes are never merged.
    """
    placed = [layout and _place(layout, shape) for layout in layouts]
    arrays = [placement for placement in placed if placement is not None]
    extents = list(shape)
    if 0 not in shape:
        for _, run in itertools.groupby(range(len(shape) - fixed), lambda n: [n in a for a in arrays]):
            _merge(list(run), extents, arrays)
    windows = [
        _window(layout, placement, extents) if layout and placement is not None else None
        for layout, placement in zip(layouts, placed, strict=True)
    ]
    axes = tuple(None if placement is None else tuple(placement) for placement in placed)
    return Arrangement(tuple(extents), axes, tuple(windows))


_Placement = dict[int, tuple[int, ...]]
"""For each axis that indexes an array, the stride of each leaf."""


def _place(layout: OperandLayout, shape: Shape) -> _Placement:
    """The axes of the launch that index an array, with its strides along them. A broadcast axis has 0."""
    own, strides, axes = layout
    axes = tuple(range(len(shape) - len(own), len(shape))) if axes is None else axes
    stretched = [extent != shape[axis] for extent, axis in zip(own, axes, strict=True)]
    kept = max((n + 1 for n, extent in enumerate(own) if extent != 1), default=0)
    kept = kept if any(stretched[kept:]) else len(own)
    return {axes[n]: tuple(0 if stretched[n] else leaf[n] for leaf in strides) for n in range(kept)}


def _merge(run: list[int], extents: list[int], arrays: list[_Placement]) -> None:
    """Merge some axes that index the same arrays, toward the last. Those left over get the extent 1."""
    arrays = [placement for placement in arrays if run[0] in placement]
    into = run[-1]
    for axis in reversed(run[:-1]):
        extent, extents[axis] = extents[axis], 1
        if extent == 1:
            continue
        follows = extent * extents[into] <= MAX_EXTENT and all(
            each[axis] == tuple(stride * extents[into] for stride in each[into]) for each in arrays
        )
        if extents[into] == 1 or not follows:
            into -= extents[into] != 1
            for placement in arrays:
                placement[into] = placement[axis]
        extents[into] *= extent


def _window(layout: OperandLayout, placement: _Placement, extents: list[int]) -> tuple[Shape, Strides] | None:
    """The shape and strides of the view of an array that the launch takes, or None if they are its own."""
    own, strides, _ = layout
    shape = tuple(extents[axis] for axis in placement)
    leaves = tuple(
        (*(step[n] for step in placement.values()), *leaf[len(own) :]) for n, leaf in enumerate(strides)
    )
    return None if (shape, leaves) == (own, strides) else (shape, leaves)


def grid(extents: Shape, most_axes: int) -> Shape:
    """The `dim` of a launch, whose first axis stands for all those that there are too many of."""
    surplus = len(extents) - most_axes
    return extents if surplus <= 0 else (math.prod(extents[: surplus + 1]), *extents[surplus + 1 :])
