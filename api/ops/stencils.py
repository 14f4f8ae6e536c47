"""Shifted slices of one array, as in `x[1:] - x[:-1]`, which a kernel takes as one array and some offsets.

As separate arrays they would alias, so the adjoint would need atomics or private copies to add to them. As
one, the launch can prove that each thread adds near its own index.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.runtime.memory import MAX_EXTENT, View


class Hull(NamedTuple):
    """The smallest view that has each of some others as a slice.

    Attributes:
        first: the number of the view from which `distance` counts, in bytes, to the hull's element 0.
        shifts: by the number of each view, the index that its element 0 has in the hull.
    """

    first: int
    distance: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    shifts: dict[int, tuple[np.int32, ...]]

    @staticmethod
    def of(view: View, distances: dict[int, int]) -> Hull | None:
        """The hull, if any, of the copies of a view that lie so many bytes from it. The first is itself."""
        found = {number: _shifts(view, distance) for number, distance in distances.items()}
        shifts = {number: each for number, each in found.items() if each is not None}
        if len(shifts) < 2 or view.layout.overlapping:
            return None
        low, high = (np.array([*shifts.values()]).min(0), np.array([*shifts.values()]).max(0))
        outer = (np.array(view.shape[: view.rank]) + high - low).tolist()
        shape = (*outer, *view.shape[view.rank :])
        if max(outer) > MAX_EXTENT or View(view.buffer, 0, shape, view.strides, view.rank).layout.overlapping:
            return None
        indices = {number: tuple(map(np.int32, each - low)) for number, each in shifts.items()}
        return Hull(next(iter(distances)), int(low @ view.strides[: view.rank]), shape, view.strides, indices)

    def around(self, first: Array) -> Array | None:
        """The hull as an array, given the first of its slices. None if a corner lies outside the buffer."""
        (view,) = first.views
        rank = len(self.shifts[self.first])
        hull = View(view.buffer, view.offset + self.distance, self.shape, self.strides, rank)
        return (
            Array(first.dtype, (hull,), first)
            if hull.start >= 0 and hull.stop <= view.buffer.nbytes
            else None
        )


def _shifts(view: View, distance: int) -> list[int] | None:
    """The small steps along the axes of a view that add up to a distance in bytes, if there are any."""
    shifts = [0] * view.rank
    for axis in sorted(range(view.rank), key=lambda axis: -abs(view.strides[axis])):
        if view.shape[axis] > 1 and view.strides[axis]:
            shifts[axis] = round(distance / view.strides[axis])
            distance -= shifts[axis] * view.strides[axis]
    return None if distance else shifts
