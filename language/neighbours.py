"""The part of `kg.HashGrid` that runs in kernels: the spatial hash of a point, and the radius query.

A *row* is a line of cells along x. Only rows are hashed, and a row's cells take consecutive buckets, so a
query reads one run of the sorted points for each row that it touches. Rows may share buckets. Each point
therefore carries its row's *tag*, and counts only in the run of that row.

A query tests a chunk of points in a loop without branches, and then runs its body for those that passed. So
SIMD lanes and a warp's threads stay busy, though few of the points are in range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kerngrad.language import intrinsics as kg
from kerngrad.language.function import LibraryFunction
from kerngrad.language.library.declare import Real, RealVector
from kerngrad.language.library.linalg import length_sq
from kerngrad.language.library.numbers import all as every
from kerngrad.language.types import f32, f64, i32, i64, u32, u64, vector


class _InKernels(LibraryFunction):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.name}() of a HashGrid runs only in a kernel")


_library: Callable[[Callable[..., Any]], Any] = _InKernels

_TAGS = 4096
"""Rows that are fewer than this apart on each axis have different tags, and f32 holds each tag exactly."""
_FARTHEST = 2.0**62
"""The largest coordinate of a cell. Cells beyond it are merged with it."""
_CHUNK = 32
"""The most points in a chunk, which has one bit of a u32 for each."""


@dataclass(frozen=True)
class Table:
    """The result of one build of a `HashGrid`. Only a later build that a graph must see overwrites it."""

    cells_per_unit: float
    starts: Any
    """Each bucket's start in `points`, and then their length. The number of buckets is a power of two."""
    points: Any
    """The points, sorted by bucket. Each has its tag as one more component."""
    order: Any
    """The index that each of `points` had in the user's array."""


def chunked_iterator(table: Any, search: Any, cursor: Any, more: Any, next_chunk: Any, next_item: Any) -> Any:
    """An iterable that a kernel's `for` runs over in chunks. See `frontend.terms.ChunkedIterator`."""
    raise TypeError("a query runs only in a kernel")


@_library
def cell_of(x: Any, cells_per_unit: Any) -> Any:
    """The cell of a coordinate, as a whole f64. It is monotonic, and the same in either precision."""
    return kg.min(kg.max(kg.floor(f64(x) * cells_per_unit), -_FARTHEST), _FARTHEST)


@_library
def _wrapped(cell: Any) -> Any:
    return u32(i64(cell))


@_library
def _bucket(x: Any, y: Any, z: Any, buckets: Any) -> Any:
    # The factors are 2**32 over the plastic number and over its square. They spread a compact set of
    # rows evenly, so that fewer overlap than if they fell at random.
    row = y * 0xC13FA9A9 + z * 0x91E10DA5
    return i32(u32((u64(row) * u64(u32(buckets))) >> 32) + x) & (buckets - 1)


@_library
def _tag(y: Any, z: Any) -> Any:
    return i32(y % _TAGS + z % _TAGS * _TAGS)


@_library
def bucket_and_tag(p: Any, cells_per_unit: Any, buckets: Any) -> Any:
    """The bucket and the tag of a point."""
    x, y = _wrapped(cell_of(p[0], cells_per_unit)), _wrapped(cell_of(p[1], cells_per_unit))
    z = _wrapped(cell_of(p[2], cells_per_unit)) if len(p) == 3 else u32(0)
    return _bucket(x, y, z, buckets), _tag(y, z)


@_library
def _cells_near(x: Any, reach: Any, cells_per_unit: Any) -> Any:
    """Along one axis, the first cell within `reach` of x, and the number of such cells."""
    first = cell_of(f64(x) - reach, cells_per_unit)
    return _wrapped(first), cell_of(f64(x) + reach, cells_per_unit) - first + 1


@_library
def _scale_for(radius: Any) -> Any:
    """A power of two that keeps the square of the radius from overflowing or vanishing."""
    real = radius.dtype
    large, factor = (2.0**300, 2.0**600) if real is f64 else (2.0**40, 2.0**100)
    return kg.where(radius > large, real(1 / factor), kg.where(radius < 1 / large, real(factor), real(1)))


@_library
def _count_bits(x: Any) -> Any:
    """The population count of a u32."""
    pairs = (x & 0x55555555) + (x >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return i32(((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24)


@_library
def _next_chunk(table: Any, search: Any, cursor: Any) -> Any:
    """Test the next points of a row. Gives the number of hits, the chunk, the cursor, and whether to go on.

    A chunk is the position of its first point, and a mask with a bit for each hit.
    """
    (centre, scales, limit), (x, y, z), (width, height, depth), everywhere = search
    dy, dz, done = cursor
    starts, points = table.starts, table.points
    buckets, total = len(starts) - 1, len(points)

    # A run that passes the last bucket goes on from the first.
    bucket = _bucket(x, y + u32(dy), z + u32(dz), buckets)
    wraps = bucket + width > buckets
    start = kg.where(everywhere, 0, starts[bucket])
    stop = starts[bucket + width - kg.where(wraps, buckets, 0)] + kg.where(wraps, total, 0)
    left = kg.where(everywhere, total, stop - start) - done
    first = start + done - kg.where(start + done >= total, total, 0)
    size = kg.min(kg.min(left, total - first), _CHUNK)

    here, hits = scales.dtype(centre, _tag(y + u32(dy), z + u32(dz))), u32(0)
    for n in range(size):
        offset = (points[first + size - 1 - n] - here) * scales
        hits += hits + u32(length_sq(offset) <= limit)

    row_ends = size == left
    plane_ends = row_ends & (dy + 1 == height)
    following = (
        kg.where(plane_ends, 0, dy + i32(row_ends)),
        dz + i32(plane_ends),
        kg.where(row_ends, 0, done + size),
    )
    return _count_bits(hits), (first, hits), following, following[1] < depth


@_library
def _next_item(table: Any, chunk: Any) -> Any:
    """The index of a chunk's first hit, and the chunk without that hit."""
    first, hits = chunk
    lowest = i32(hits) & -i32(hits)
    n = (kg.bit_cast(f32(lowest), i32) >> 23 & 0xFF) - 127  # the exponent of a power of two
    return table.order[first + n], (first, hits ^ u32(lowest))


@_library
def query(self: Any, p: RealVector, radius: Real) -> Any:
    """For a kernel's `for`: the index of each built point within `radius` of `p`, inclusive, once.

    The test has no derivative. A negative or NaN radius finds nothing, nor does a `p` that is not finite.
    """
    hash_grid = self._table  # Errors call its arrays by this name.
    assert hash_grid is not None, "the HashGrid is queried before it has been built: call build(points) first"
    axes = hash_grid.points.dtype.size - 1
    assert len(p) == axes, f"the HashGrid holds {axes}-D points, but is queried with a {len(p)}-D one"
    real = f64 if p[0].dtype is f64 else hash_grid.points.dtype.scalar
    centre, bound = vector(axes, real)(kg.detach(p)), real(kg.detach(radius))

    reach = f64(bound) * 1.000001  # Rounding lets the test pass points that are a little too far.
    x, width = _cells_near(centre[0], reach, hash_grid.cells_per_unit)
    y, height = _cells_near(centre[1], reach, hash_grid.cells_per_unit)
    z, depth = _cells_near(centre[2], reach, hash_grid.cells_per_unit) if axes == 3 else (u32(0), f64(1))
    # With so many cells in range, it is cheaper to test every point, as one run.
    everywhere = (width * height * depth >= len(hash_grid.starts)) | (kg.max(height, depth) > _TAGS)
    extents = (
        kg.where(everywhere, 1, i32(width)),
        kg.where(everywhere, 1, i32(height)),
        kg.where(everywhere, 1, i32(depth)),
    )
    # The tag counts as one more coordinate, on a scale at which any other row is out of range.
    scale, apart = (
        _scale_for(bound),
        kg.where(everywhere, real(0), real(2.0**500 if real is f64 else 2.0**62)),
    )
    scales = vector(axes + 1, real)(centre.dtype(scale), apart)
    search = (centre, scales, (bound * scale) * (bound * scale)), (x, y, z), extents, everywhere
    more = (bound >= 0) & every(kg.isfinite(centre))
    return chunked_iterator(hash_grid, search, (i32(0), i32(0), i32(0)), more, _next_chunk, _next_item)
