"""The memory of a checkpointed tape: enough to return to the start of each segment of the program.

There are about as many segments as there are events in each, so both grow with the square root of the
program's length. Within a segment, bytes are saved only before their first overwrite.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from kerngrad.autograd.undo import Part, Patch, SparseSave, UndoLog, lock
from kerngrad.runtime.memory import Buffer, View


class Stretches:
    """A set of bytes, as the sorted ends of its stretches."""

    def __init__(self) -> None:
        self.ends: list[int] = []

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a stretch that are not in the set."""
        first, last = bisect.bisect_right(self.ends, start), bisect.bisect_left(self.ends, stop)
        ends = [start] * (first % 2 == 0) + self.ends[first:last] + [stop] * (last % 2 == 0)
        return list(zip(ends[::2], ends[1::2], strict=True))

    def add(self, start: int, stop: int) -> None:
        first, last = bisect.bisect_left(self.ends, start), bisect.bisect_right(self.ends, stop)
        self.ends[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


class Segment:
    """A run of events, and what takes memory from its end back to its start.

    Attributes:
        entries: the tape's business.
        sealed: it ends with a write that the tape did not record, so a replay cannot go on from it.
        born: the buffers that were allocated in it, of which nothing needs saving.
        held: those of them that have not been freed.
        used: those that its events or its undos touch.
    """

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.length = 0
        self.sealed = False
        self.undos: list[Part] = []
        self.born: set[Buffer] = set()
        self.held: set[Buffer] = set()
        self.used: set[Buffer] = set()
        self._saved: dict[Buffer, Stretches] = {}
        self._patched: dict[Buffer, int] = {}

    def bear(self, buffer: Buffer) -> None:
        self.born.add(buffer)
        self.held.add(buffer)

    def save(self, view: View, start: int, stop: int, finer: SparseSave | None) -> None:
        """Save what the view has between two bytes of its buffer, unless that was saved before."""
        buffer = view.buffer
        if buffer in self.born or not (gaps := self._saved.setdefault(buffer, Stretches()).gaps(start, stop)):
            return
        self.used.add(buffer)
        # A small part is saved by itself, until those have cost as much as the stretch would.
        budget = sum(end - begin for begin, end in gaps) - self._patched.get(buffer, 0)
        part = finer() if finer and budget > 0 else None
        if part is None and 2 * view.nbytes <= budget:
            part = Patch.of(view)
        if part is not None:
            self._patched[buffer] = self._patched.get(buffer, 0) + part.nbytes
            self.undos.append(part)
        else:
            self.undos += [Patch.of(buffer.flat(begin, end)) for begin, end in gaps]
            self._saved[buffer].add(start, stop)

    def absorb(self, later: Segment) -> None:
        """Take in the next segment, and drop what was saved only to return to its start."""
        for part in later.undos:
            view = part.view
            saved = self._saved.setdefault(view.buffer, Stretches())
            if view.buffer not in self.born and saved.gaps(view.start, view.stop):
                self.undos.append(part)
        for buffer, stretches in later._saved.items():
            for start, stop in zip(stretches.ends[::2], stretches.ends[1::2], strict=True):
                self._saved.setdefault(buffer, Stretches()).add(start, stop)
        self.entries += later.entries
        self.length += later.length
        self.sealed = later.sealed
        self.born |= later.born
        self.held |= later.held
        self.used |= later.used


class Segments(UndoLog):
    """Needs are never dropped here, since a replay reads all that its launches read the first time."""

    def __init__(self, is_recording: Callable[[], bool]) -> None:
        super().__init__(lambda undo: None)
        self.segments = [Segment()]
        self._is_recording = is_recording
        self._limit = 1
        self._events = 0

    def begin_event(self, weight: int) -> Segment:
        """The segment that an event goes into. Call it before the event's writes are announced."""
        with lock:
            if self.segments[-1].sealed or self.segments[-1].length >= self._limit:
                if self._events > 2 * self._limit**2:
                    self._limit *= 2
                    self.segments = list(self._merged())
                self._evict()
                self.segments.append(Segment())
            self._events += weight
            self.segments[-1].length += weight
            return self.segments[-1]

    def _merged(self) -> Iterator[Segment]:
        current, *rest = self.segments
        for later in rest:
            if current.sealed or current.length + later.length > self._limit:
                yield current
                current = later
            else:
                current.absorb(later)
        yield current

    def _evict(self) -> None:
        """Free the arrays that the user has dropped and that a replay will make again."""
        for position, segment in enumerate(self.segments):
            for buffer in [b for b in segment.held if b.is_dropped() and not b.foreign]:
                later = (self.segments[n] for n in range(position + 1, len(self.segments)))
                if len(buffer.tapes or ()) <= 1 and not any(buffer in each.used for each in later):
                    buffer.owner = None
                    segment.held.remove(buffer)

    def save(self, view: View, finer: SparseSave | None) -> None:
        start, stop = self._needs[view.buffer]
        start, stop = max(start, view.start), min(stop, view.stop)
        segment = self.segments[-1]
        if start < stop:
            segment.save(view, start, stop, finer)
        segment.sealed = segment.sealed or not self._is_recording()

    def save_all(self, buffer: Buffer) -> None:
        self.save(buffer.flat(0, buffer.nbytes), None)
