"""The random numbers of the slices of a batch.

Slice `k` draws what the function would draw alone, if the seed were `k` steps greater. That holds whether a
launch covers the batch or one slice, so a derivative that runs the function again sees the same numbers.
"""

import contextlib
import threading
from collections.abc import Iterator

from kerngrad.jit import rng

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Its powers are the steps of nested batches. Small multiples of them lie far from one another."""


class _Thread(threading.local):
    depth = 0
    """How many batches are open whose slices draw different numbers."""


_thread = _Thread()


class SliceDraws:
    """The streams of the slices of one batch. The first is the thread's own. Use it in a `with` statement."""

    def __init__(self, are_same: bool) -> None:
        self._start = rng.save()
        self._step = 0 if are_same else pow(_GOLDEN_RATIO, _thread.depth + 1, 2**64)
        self._launches = self._start.launches

    @contextlib.contextmanager
    def for_rule(self, is_inside: bool) -> Iterator["SliceDraws"]:
        """The streams of a rule of an op that these slices applied. It `is_inside` their run, or later."""
        draws, is_seeded = SliceDraws(True), is_inside and rng.save().restarts != self._start.restarts
        draws._step = 0 if is_seeded else self._step
        with draws:
            yield draws
        self._launches = rng.save().launches

    def __enter__(self) -> "SliceDraws":
        _thread.depth += bool(self._step)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.depth -= bool(self._step)

    def take_step(self) -> int:
        """The step between the seeds of the launch that has just taken its key. It is 0 if none has.

        Once the function has called `kg.seed`, it is 0 too, since each slice would have done the same.
        """
        now, before = rng.save(), self._launches
        self._launches = now.launches
        return self._step if now.launches != before and now.restarts == self._start.restarts else 0

    @contextlib.contextmanager
    def of_slice(self, number: int) -> Iterator[None]:
        """Draw the numbers of one slice in a `with` statement. The thread's stream then moves past them."""
        start = self._start
        if start is not rng.UNSEEDED:
            start = start._replace(seed=(start.seed + number * self._step) % 2**64)
        with rng.private_state(start):
            yield
            end = rng.save()
        if end.restarts != start.restarts:
            rng.restore(end)
        elif end.launches > (now := rng.save()).launches and now.restarts == end.restarts:
            rng.restore(now._replace(launches=end.launches))
