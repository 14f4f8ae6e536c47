"""The memory of a checkpointed tape: enough to return to the start of each segment of the program.

There are about as many segments as there are commands in each, so both grow with the square root of the
program's length. Within a segment, bytes are saved only before their first overwrite.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kerngrad.autograd.nodes import LaunchNode, Node
from kerngrad.autograd.restored import SavedPart, SavedView
from kerngrad.autograd.sparse_undo import sparse_save
from kerngrad.autograd.undo import UndoLog
from kerngrad.jit.launch import KernelLaunch
from kerngrad.runtime.commands import Command
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.write_hooks import count_readers, lock


class ByteRanges:
    """A set of bytes, as the sorted ends of its ranges."""

    def __init__(self) -> None:
        self.ends: list[int] = []

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a range that are not in the set."""
        first, last = bisect.bisect_right(self.ends, start), bisect.bisect_left(self.ends, stop)
        ends = [start] * (first % 2 == 0) + self.ends[first:last] + [stop] * (last % 2 == 0)
        return list(zip(ends[::2], ends[1::2], strict=True))

    def add(self, start: int, stop: int) -> None:
        first, last = bisect.bisect_left(self.ends, start), bisect.bisect_right(self.ends, stop)
        self.ends[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


class KeptResult(NamedTuple):
    """What a launch left in a region of an array."""

    region: View
    contents: SavedPart


class KeptLaunch:
    """A launch on a checkpointed tape, with its node if a derivative passes through it.

    Attributes:
        pinned: copies of the arrays that a replay could not give exactly as they were, by position.
        results: all that the launch wrote, if that depends on the order of its threads. Else it runs again.
    """

    __slots__ = ("launch", "node", "pinned", "results")

    def __init__(self, launch: KernelLaunch, node: LaunchNode | None) -> None:
        self.launch = launch
        self.node = node
        self.pinned: dict[int, View] = {}
        self.results: list[KeptResult] | None = None


class Segment:
    """A run of commands, and what takes memory from its end back to its start.

    Attributes:
        entries: the commands and the nodes, in order.
        length: how many commands it has, apart from allocations.
        saved: the old values of what it overwrites, which are its checkpoint.
        sealed: whether it ends with a write that the tape did not record, so a replay cannot go on from it.
        allocated: the buffers that were allocated in it, of which nothing needs saving.
        held: the allocated buffers that have not been freed.
        used: the buffers that its commands touch, or that it has saved.
    """

    def __init__(self) -> None:
        self.entries: list[Node | Command | KeptLaunch] = []
        self.length = 0
        self.sealed = False
        self.saved: list[SavedPart] = []
        self.allocated: set[Buffer] = set()
        self.held: set[Buffer] = set()
        self.used: set[Buffer] = set()
        self._covered: dict[Buffer, ByteRanges] = {}
        """The ranges of each buffer that have been saved whole."""
        self._partial_bytes: dict[Buffer, int] = {}
        """How many bytes have been spent on smaller parts of each buffer."""

    def on_alloc(self, buffer: Buffer) -> None:
        self.allocated.add(buffer)
        self.held.add(buffer)

    def save(self, view: View, start: int, stop: int, command: object, position: int) -> None:
        """Save what the view has between two bytes of its buffer, unless that was saved before."""
        buffer = view.buffer
        if buffer in self.allocated:
            return
        if not (gaps := self._covered.setdefault(buffer, ByteRanges()).gaps(start, stop)):
            return
        self.used.add(buffer)
        # A small part is saved by itself, until those have cost as much as the range would.
        budget = sum(end - begin for begin, end in gaps) - self._partial_bytes.get(buffer, 0)
        part: SavedPart | None = sparse_save(view, command, position) if budget > 0 else None
        if part is None and 2 * view.nbytes <= budget:
            part = SavedView.of(view)
        if part is not None:
            self._partial_bytes[buffer] = self._partial_bytes.get(buffer, 0) + part.nbytes
            self.saved.append(part)
        else:
            self.saved += [SavedView.of(buffer.flat(begin, end)) for begin, end in gaps]
            self._covered[buffer].add(start, stop)

    def absorb(self, later: Segment) -> None:
        """Merge the next segment into this one, and drop what was saved only to return to its start."""
        for part in later.saved:
            view = part.view
            covered = self._covered.setdefault(view.buffer, ByteRanges())
            if view.buffer not in self.allocated and covered.gaps(view.start, view.stop):
                self.saved.append(part)
        for buffer, ranges in later._covered.items():
            for start, stop in zip(ranges.ends[::2], ranges.ends[1::2], strict=True):
                self._covered.setdefault(buffer, ByteRanges()).add(start, stop)
        self.entries += later.entries
        self.length += later.length
        self.sealed = later.sealed
        self.allocated |= later.allocated
        self.held |= later.held
        self.used |= later.used


class SegmentedUndoLog(UndoLog):
    """An undo log that saves by segments. What is needed stays so, since a replay reads it all again."""

    def __init__(self, is_recording: Callable[[], bool]) -> None:
        super().__init__(lambda saved: None)
        self.segments = [Segment()]
        self._is_recording = is_recording
        self._limit = 1
        """The most commands in a segment. It doubles as the program grows, and segments are then merged."""
        self._commands = 0

    def segment_for(self, weight: int) -> Segment:
        """The segment that the next command goes into. Call it before the command is executed."""
        with lock:
            if self.segments[-1].sealed or self.segments[-1].length >= self._limit:
                if self._commands > 2 * self._limit**2:
                    self._limit *= 2
                    self.segments = list(self._merged())
                self._evict()
                self.segments.append(Segment())
            self._commands += weight
            self.segments[-1].length += weight
            return self.segments[-1]

    def _merged(self) -> Iterator[Segment]:
        """The segments, with neighbours merged wherever they fit within the limit."""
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
                if count_readers(buffer) <= 1 and not any(buffer in each.used for each in later):
                    buffer.owner = None
                    segment.held.remove(buffer)

    def is_affected(self, buffer: Buffer, start: int, stop: int) -> bool:
        return True  # Any write that the tape did not record ends the segment.

    def _save_view(self, view: View, command: object, position: int) -> None:
        start, stop = self._needs[view.buffer]
        start, stop = max(start, view.start), min(stop, view.stop)
        segment = self.segments[-1]
        if start < stop:
            segment.save(view, start, stop, command, position)
        segment.sealed = segment.sealed or not self._is_recording()

    def save_buffer(self, buffer: Buffer) -> None:
        self.before_write(buffer.flat(0, buffer.nbytes), None, 0)
