"""`kg.HashGrid`, and the counting sort that builds it. Queries are in `language/neighbours.py`."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from kerngrad.arrays import creation
from kerngrad.arrays.array import Array
from kerngrad.jit.kernel import kernel
from kerngrad.language import intrinsics as kg
from kerngrad.language import neighbours, types
from kerngrad.language.library.numbers import all as every
from kerngrad.language.neighbours import Table, bucket_and_tag
from kerngrad.language.types import ScalarType, TensorType
from kerngrad.runtime import determinism, graph, recorders, untracked
from kerngrad.runtime.callsites import CallSite
from kerngrad.runtime.commands import Rebind
from kerngrad.runtime.memory import Buffer, View

_MOST_POINTS = 2**29
"""The most points in a grid, so that positions and buckets, which wrap around, stay within i32."""
_FEWEST_BUCKETS = 64
_FAN = 48
"""How many counts a thread sums in the scan. With a power of two, lanes would compete for cache sets."""
_CROWD = 1024
"""The most points in a bucket that is sorted, which is quadratic. A larger one stays in order of arrival."""
_WAYS = 32
"""How many runs are merged at a time, where deterministic mode sorts the larger buckets too."""


class HashGrid:
    """Finds the points near a place: `build(points)`, and in a kernel `for j in cells.query(p, radius)`.

    Space is unbounded. Queries are quickest if `cell_size` is about their radius.
    """

    def __init__(self, cell_size: float) -> None:
        self.cell_size = cell_size
        self._table: Table | None = None

    @property
    def cell_size(self) -> float:
        """The side of a cell. A new one applies from the next build."""
        return self._cell_size

    @cell_size.setter
    def cell_size(self, size: float) -> None:
        if not hasattr(size, "__float__"):
            raise TypeError(f"cell_size must be a number, not a {type(size).__name__}")
        with recorders.paused():  # No result depends on it.
            size = float(size)
        if not 0 < size < math.inf:
            raise ValueError(f"cell_size must be positive and finite, not {size}")
        self._cell_size = size

    @property
    def order(self) -> Array:
        """The indices of the built points, cell by cell. Threads that take them so share their neighbours."""
        if self._table is None:
            raise ValueError("the HashGrid has not been built: call build(points) first")
        order: Array = self._table.order
        return order

    def build(self, points: Any) -> None:
        """File a copy of 2-D or 3-D points, on their device, in place of those of the last build.

        No tape records this, and launches that were recorded keep the build that they used.
        """
        with recorders.paused(), determinism.any_order():
            table = _sorted(_as_vectors(points), min(1 / self._cell_size, sys.float_info.max))
        old = self._table
        if old is None or not graph.readers(old.starts.views[0].buffer):
            return recorders.submit_untracked(_Replace(self, "_table", table))
        # A graph queries the last build. It will see the new one if that goes into the same arrays.
        pairs = [(getattr(old, name), getattr(table, name)) for name in ("starts", "points", "order")]
        forms = [
            [(each.shape, each.dtype, each.device) for each in arrays] for arrays in zip(*pairs, strict=True)
        ]
        if forms[0] == forms[1] and old.cells_per_unit == table.cells_per_unit:
            for ours, theirs in pairs:
                untracked.copy(ours.views[0], theirs.views[0])
            return None
        if graph.recording() in graph.readers(old.starts.views[0].buffer):
            graph.refuse(
                "a build that differs in size or type from the one that its block has queried",
                "Build the grid at the start of the block, before it is queried.",
            )
        return recorders.submit_untracked(_Replace(self, "_table", table))

    query = neighbours.query

    def __repr__(self) -> str:
        built = "not built" if self._table is None else f"{len(self.order)} points on {self.order.device}"
        return f"<HashGrid with cells of {self._cell_size}, {built}>"


class _Replace(Rebind):
    """Gives a grid another table. The graphs that query its last one can then no longer be replayed."""

    __slots__ = ()

    def execute(self) -> None:
        if (old := getattr(self.owner, self.name)) is not None and old is not self.value:
            for each in graph.readers(old.starts.views[0].buffer):
                each.outdated = "a HashGrid that it queries has been built anew, in other arrays"
        super().execute()

    def replaced(self) -> Sequence[Buffer]:
        old = getattr(self.owner, self.name)
        return () if old is None else [each.views[0].buffer for each in (old.starts, old.points, old.order)]


def _as_vectors(data: Any) -> Array:
    """Check the points of a build, and view them as a 1-d array of vectors."""
    points = data if isinstance(data, Array) else creation.array(data)
    view = points.views[0]
    if not isinstance(points.dtype, ScalarType | TensorType) or view.buffer.scalar.kind != "f":
        raise TypeError(f"a HashGrid is built from points of f32 or f64, not from {points.dtype}")
    if view.shape[1:] not in ((2,), (3,)) or not view.rank:
        raise ValueError(
            "a HashGrid is built from a 1-d array of vec2 or vec3, or from scalars of shape (n, 2) or "
            f"(n, 3), not from {points.dtype} of shape {points.shape}"
        )
    if view.shape[0] > _MOST_POINTS:
        raise ValueError(f"a HashGrid holds at most {_MOST_POINTS} points, not {view.shape[0]}")
    dtype = types.vector(view.shape[1], view.buffer.scalar)
    return Array(dtype, (View(view.buffer, view.offset, view.shape, view.strides, 1),), points)


def _sorted(points: Array, cells_per_unit: float) -> Table:
    """The table of some points, by a counting sort on their buckets."""
    (view,), device = points.views, points.device
    count, axes = view.shape
    buckets = max(1 << (count - 1).bit_length(), _FEWEST_BUCKETS)
    starts = creation.zeros(buckets + 1, int, device)
    places, first_bad = creation.empty(count, types.vec2i, device), creation.full((), count, int, device)
    _count[count](points, cells_per_unit, starts, places, first_bad)
    with recorders.unstacked_to(None):  # This check is no part of a graph, and covers all slices of a vmap.
        is_bad = untracked.peek(recorders.all_slices(first_bad.views[0])).min() < count
    if is_bad:
        recorders.unbatch()  # The slice that has the point will raise.
        with graph.unrecorded():
            if (bad := first_bad.item()) < count:
                point = points[bad].numpy().tolist()
                raise ValueError(f"a HashGrid needs finite points, but point {bad} is {point}")
    if recorders.is_repeated():
        with CallSite():
            _check_finite[1](first_bad, count)
    _scan(starts)
    arrived, order = creation.empty(count, int, device), creation.empty(count, int, device)
    copies = creation.empty(count, types.vector(axes + 1, view.buffer.scalar), device)
    _place[count](places, starts, arrived)
    if determinism.enabled and count > _CROWD:
        _sort_crowds(places, starts, arrived, spare=order)
    _sort_buckets[count](points, cells_per_unit, starts, arrived, order, copies)
    return Table(cells_per_unit, starts, copies, order)


def _scan(counts: Array) -> None:
    """Replace each count by the sum of those before it: an exclusive prefix sum, as a tree of kernels."""
    groups = -(-len(counts) // _FAN)
    sums = creation.zeros(groups, int, counts.device)
    if groups > 1:
        _sum_groups[groups](counts, sums)
        _scan(sums)
    _scan_groups[groups](counts, sums)


def _sort_crowds(places: Array, starts: Array, arrived: Array, spare: Array) -> None:
    """Sort the crowded buckets of `arrived`, by a merge sort whose passes do nothing if there are none."""
    crowded, count, run = creation.zeros((), int, starts.device), len(arrived), 1
    _find_crowds[len(starts) - 1](starts, crowded)
    while run < count:
        _merge_runs[count](places, starts, crowded, run, arrived, spare)
        _merge_runs[count](places, starts, crowded, run * _WAYS, spare, arrived)
        run *= _WAYS**2


@kernel
def _count(points: Any, cells_per_unit: Any, counts: Any, places: Any, first_bad: Any) -> None:
    """Count the points of each bucket, and note each point's bucket and its rank there in `places`."""
    i = kg.tid()
    p = points[i]
    if every(kg.isfinite(p)):
        bucket, _ = bucket_and_tag(p, cells_per_unit, len(counts) - 1)
        places[i] = types.vec2i(bucket, kg.atomic_add(counts, bucket, 1))
    else:
        kg.atomic_min(first_bad, (), i)


@kernel
def _check_finite(first_bad: Any, count: int) -> None:
    """The host's test of `first_bad`, for a graph to replay."""
    assert first_bad[()] == count, f"a HashGrid needs finite points, but point {first_bad[()]} is not"


@kernel
def _sum_groups(counts: Any, sums: Any) -> None:
    """The scan's way up: sum each group of counts."""
    group, total = kg.tid(), 0
    for n in range(group * _FAN, kg.min(group * _FAN + _FAN, len(counts))):
        total += counts[n]
    sums[group] = total


@kernel(check_races=False)  # Each thread keeps to its group, which the bounds of `n` do not show.
def _scan_groups(counts: Any, sums: Any) -> None:
    """The scan's way down: scan each group of counts, starting from the sum of the groups before it."""
    group = kg.tid()
    total = sums[group]
    for n in range(group * _FAN, kg.min(group * _FAN + _FAN, len(counts))):
        counts[n], total = total, total + counts[n]


@kernel
def _place(places: Any, starts: Any, arrived: Any) -> None:
    """Scatter the points' indices to their buckets, in the order in which `_count` met them."""
    i = kg.tid()
    bucket, rank = places[i]
    arrived[starts[bucket] + rank] = i


@kernel
def _find_crowds(starts: Any, crowded: Any) -> None:
    bucket = kg.tid()
    if starts[bucket + 1] - starts[bucket] > _CROWD:
        crowded[()] = 1


@kernel
def _merge_runs(places: Any, starts: Any, crowded: Any, run: int, source: Any, target: Any) -> None:
    """Merge each `_WAYS` sorted runs of a crowded bucket. An index goes after their lesser ones."""
    position = kg.tid()
    if crowded[()] != 0:
        i = source[position]
        bucket, _ = places[i]
        start, stop = starts[bucket], starts[bucket + 1]
        if stop - start > _CROWD:
            start = position - (position - start) % (run * _WAYS)
            position, stop = start, kg.min(start + run * _WAYS, stop)
            while start < stop:
                low, high = start, kg.min(start + run, stop)
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if source[middle] < i else (low, middle)
                position += low - start
                start += run
        target[position] = i


@kernel
def _sort_buckets(
    points: Any, cells_per_unit: Any, starts: Any, arrived: Any, order: Any, copies: Any
) -> None:
    """Sort each bucket by index, so that no result depends on which thread came first."""
    position = kg.tid()
    i = arrived[position]
    p = points[i]
    bucket, tag = bucket_and_tag(p, cells_per_unit, len(starts) - 1)
    start, stop = starts[bucket], starts[bucket + 1]
    if stop - start <= _CROWD:
        position = start
        for n in range(start, stop):
            position += int(arrived[n] < i)
    order[position] = i
    copies[position] = copies.dtype(p, tag)
