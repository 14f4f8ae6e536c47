"""Privatization: f64 copies of arrays for workers to sum into, and whether those beat atomics.

Each worker has a copy of a small array. All share one of a large array (`native/scatter.c`), so that scratch
memory does not grow with the cores. Without enough terms to pay for merging that, they use atomics.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kerngrad.runtime.cpu import allocator, pool
from kerngrad.runtime.memory import Buffer, Region, View

CACHE_LINE = 64
FEWEST_SHARES = 2
"""The fewest copies with which a launch is parallel. Deterministic mode decides for this many."""
MOST_PRIVATE_BYTES = 32 << 20
"""The most memory for all workers' copies of one array, if there are more workers than that."""

_MERGES_PER_ATOMIC = 16
"""About how many elements of a scratch copy can be merged in the time of one atomic addition."""
_ALWAYS_COPIED = 1 << 14
"""Private copies of up to this many scalars, over all workers, pay however few the terms are."""
_WORTH_A_MERGER = 16_000
"""The number of terms above which all workers help to merge the private copies."""
_MOST_REPLICAS, _CACHED_BYTES = 8, 32 << 10
"""A worker's replicas must all stay in its first cache."""
_TERMS_PER_REPLICA = 32
"""The terms that pay for merging one more scalar."""

_pack_scratch = struct.Struct("<2Q").pack
NO_COPY = _pack_scratch(0, 0)
"""The words for an array that has none."""


def is_worth_copies(view: View, nbytes: int, terms: int, copies: int) -> bool:
    """Whether `nbytes` of a view can be privatized, and so many `copies` beat atomics for so many `terms`."""
    size = view.buffer.scalar.numpy.itemsize
    if any(stride % size for stride in view.strides):
        return False
    return nbytes * copies <= size * max(_MERGES_PER_ATOMIC * terms, _ALWAYS_COPIED)


def is_private(view: View, nbytes: int, terms: int, workers: int) -> bool:
    """Whether each worker should have its own copy of `nbytes` of a view."""
    scalars = nbytes // view.buffer.scalar.numpy.itemsize
    fits = workers <= FEWEST_SHARES or 8 * scalars * workers <= MOST_PRIVATE_BYTES
    return fits and is_worth_copies(view, nbytes, terms, workers)


class Copy(NamedTuple):
    """The f64 copies of a part of an array. They lie one after another, `spacing` bytes apart."""

    position: int
    start: int
    """The first byte of the array that a copy stands for, from the view's offset."""
    length: int
    widening: int

    @property
    def spacing(self) -> int:
        return -(-8 * (self.length + 1) // CACHE_LINE) * CACHE_LINE  # The code may add zero after the last.

    def words(self, view: View, first: int, spacing: int) -> bytes:
        """The words that tell the code of copies from the address `first` on. See the pass `lower-arrays`."""
        start = view.buffer.address + view.offset + self.start
        return _pack_scratch((first - start * self.widening) % 2**64, spacing)

    def merge(self, view: View, first: int, spacing: int, count: int, workers: int) -> None:
        """Add so many copies to their array, in order, and zero them."""
        buffer, mergers = view.buffer, workers if self.length * count > _WORTH_A_MERGER else 1
        target = buffer.address + view.offset + self.start
        pool.merge(target, buffer.scalar, self.length, first, spacing, count, mergers)


class Copies:
    """The layout of a launch's copies: the shared ones, and then sets of the others, `spacing` apart."""

    __slots__ = ("is_complete", "places", "shared_bytes", "spacing")

    def __init__(
        self,
        arrays: Sequence[tuple[int, int | None]],
        views: Sequence[View],
        parts: Mapping[int, Region],
        pays: Callable[[View, int, int], bool],
        pays_shared: Callable[[View, int, int], bool] = lambda view, nbytes, terms: False,
    ) -> None:
        """`arrays` is `Code.scratch`. The tests take a view, the bytes to copy, and one thread's terms."""
        self.places: list[tuple[Copy, int, bool] | None] = []
        """For each array: its copies, their offset in a set or among the shared, and if they are shared."""
        self.spacing = self.shared_bytes = 0
        for position, traffic in arrays:
            view, size = views[position], views[position].buffer.scalar.numpy.itemsize
            start, stop = (
                parts[position][:2] if position in parts else (view.geometry.low, view.geometry.high)
            )
            copy = Copy(position, start, (stop - start) // size, 8 // size)
            if traffic is None or pays(view, stop - start, traffic):
                self.places.append((copy, self.spacing, False))
                self.spacing += copy.spacing
            elif pays_shared(view, stop - start, traffic):
                self.places.append((copy, self.shared_bytes, True))
                self.shared_bytes += copy.spacing
            else:
                self.places.append(None)
        self.is_complete = None not in self.places

    def replicas(self, terms: int) -> int:
        """How many sets a worker's lanes should share, if it scatters so many terms.

        In a small table most terms collide with one that is still in flight, and would wait for it.
        """
        fitting = min(_CACHED_BYTES, 8 * terms // _TERMS_PER_REPLICA) // max(self.spacing, 1)
        return min(1 << max(fitting, 1).bit_length() - 1, _MOST_REPLICAS)


class PendingCopies:
    """The workers' copies of an array that launches only add to for a while, as to a parameter's shadow.

    From the second launch that adds to a part of it, its copies are kept, and are merged once at the end.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int, int, int], tuple[Copy, View, object, int] | None] = {}

    def address(self, copy: Copy, view: View, workers: int) -> int | None:
        """Where the kept copies start, or None if this launch is to merge its own."""
        key = view.offset + copy.start, copy.length, workers
        if key not in self._kept:
            self._kept[key] = None
            return None
        if (kept := self._kept[key]) is None:
            scalars = sum(each[0].length for each in self._kept.values() if each)
            if 8 * scalars > copy.widening * view.buffer.nbytes:
                return None  # Overlapping parts could take any amount of memory.
            kept = self._kept[key] = copy, view, *allocator.take(copy.spacing * workers, True)
        return kept[3]

    @staticmethod
    def merge(buffer: Buffer) -> None:
        """Add the copies of a buffer to it, and keep no more."""
        pending, buffer.pending = buffer.pending, None
        for (_, _, workers), kept in pending._kept.items():
            if kept:
                copy, view, _, first = kept
                copy.merge(view, first, copy.spacing, workers, workers)
