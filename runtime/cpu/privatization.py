"""Privatization: f64 copies of arrays for workers to sum into, and whether those beat atomics."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kerngrad.runtime.cpu import pool
from kerngrad.runtime.memory import Region, View

CACHE_LINE = 64
FEWEST_SHARES = 2
"""The fewest copies with which a launch is parallel. Deterministic mode decides for this many."""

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


def is_worth_copies(view: View, nbytes: int, terms: int, workers: int) -> bool:
    """Whether `nbytes` of a view can be privatized, and that beats atomics for so many `terms`."""
    size = view.buffer.scalar.numpy.itemsize
    if any(stride % size for stride in view.strides):
        return False
    return nbytes * workers <= size * max(_MERGES_PER_ATOMIC * terms, _ALWAYS_COPIED)


class _PrivateCopy(NamedTuple):
    """Where the f64 copy of a part of an array lies in a set of copies."""

    position: int
    start: int
    """The first byte of the array that the copy stands for, from the view's offset."""
    length: int
    widening: int
    offset: int


class Copies:
    """The layout of one set of private copies. A launch has several sets, `spacing` bytes apart."""

    __slots__ = ("_copies", "is_complete", "spacing")

    def __init__(
        self,
        arrays: Sequence[tuple[int, int | None]],
        views: Sequence[View],
        parts: Mapping[int, Region],
        pays: Callable[[View, int, int], bool],
    ) -> None:
        """`arrays` is `Code.scratch`. `pays` takes a view, the bytes to copy, and the terms of one thread."""
        self._copies: list[_PrivateCopy | None] = []
        self.spacing = 0
        for position, traffic in arrays:
            view, copy = views[position], None
            start, stop = (
                parts[position][:2] if position in parts else (view.geometry.low, view.geometry.high)
            )
            if traffic is None or pays(view, stop - start, traffic):
                size = view.buffer.scalar.numpy.itemsize
                copy = _PrivateCopy(position, start, (stop - start) // size, 8 // size, self.spacing)
                # The code may add zero to the scalar after the last.
                self.spacing += -(-8 * (copy.length + 1) // CACHE_LINE) * CACHE_LINE
            self._copies.append(copy)
        self.is_complete = None not in self._copies

    def replicas(self, terms: int) -> int:
        """How many sets a worker's lanes should share, if it scatters so many terms.

        In a small table most terms collide with one that is still in flight, and would wait for it.
        """
        fitting = min(_CACHED_BYTES, 8 * terms // _TERMS_PER_REPLICA) // max(self.spacing, 1)
        return min(1 << max(fitting, 1).bit_length() - 1, _MOST_REPLICAS)

    def arguments(self, views: Sequence[View], base: int, replicas: int = 1) -> bytes:
        """The words that follow a kernel's scalars, if the first set is at the address `base`.

        Each worker has so many `replicas` of the set.
        """
        words = b""
        for copy in self._copies:
            if copy is None:
                words += _pack_scratch(0, 0)
                continue
            view = views[copy.position]
            first = view.buffer.address + view.offset + copy.start
            words += _pack_scratch(
                (base + copy.offset - first * copy.widening) % 2**64, self.spacing * replicas
            )
        return words

    def merge(self, views: Sequence[View], base: int, sets: int, workers: int) -> None:
        """Add so many sets to their arrays, in order, and zero them."""
        for position, start, length, _, offset in filter(None, self._copies):
            buffer = (view := views[position]).buffer
            mergers = workers if length * sets > _WORTH_A_MERGER else 1
            first = buffer.address + view.offset + start
            pool.merge(first, buffer.scalar, length, base + offset, self.spacing, sets, mergers)
