"""A digest of what one run of a function does, by which a later run is seen to do the same."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from kerngrad.autograd.checksums import checksum
from kerngrad.jit.launch import KernelLaunch
from kerngrad.runtime.commands import Command, Fill
from kerngrad.runtime.memory import Buffer, View


class TraceDigest:
    """Hashes a run's launches and writes, and the contents of the arrays that it reads before it writes them.

    Buffers are numbered as they are met, since each run has new ones.
    """

    def __init__(self) -> None:
        self.digest = 0
        self.scratch: weakref.WeakSet[Buffer] = weakref.WeakSet()
        """The buffers that the run writes before it reads them."""
        self._numbers: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self._count = 0

    def start(self, arguments: Iterable[View]) -> None:
        """Number the arguments, whose contents are not hashed since they may differ from run to run."""
        for view in arguments:
            self._number(view.buffer)

    def knows(self, buffer: Buffer) -> bool:
        return buffer in self._numbers

    def add_launch(self, launch: KernelLaunch) -> None:
        views = launch.views
        if None in (numbers := [self._numbers.get(view.buffer) for view in views]):
            self.add_reads([views[n] for n in launch.analyses.reads.arrays])
            self.add_scratch([views[n].buffer for n in launch.bound.written])
            numbers = [self._number(view.buffer) for view in views]
        places = [(view.offset, view.geometry.words) for view in views]
        self._add(launch.program.key, launch.dim, launch.scalars, *numbers, *places)

    def add_write(self, command: Command | None) -> None:
        """Add a `Fill` or a `Copy`. None stands for a use of memory that writes nothing."""
        reads, writes = (command.reads, command.writes) if command else ((), ())
        self.add_reads(reads)
        if isinstance(command, Fill):
            self._add(checksum(command.data))
        self.add_scratch([view.buffer for view in writes])
        self._add(
            *[(self._number(view.buffer), view.offset, view.geometry.words) for view in (*reads, *writes)]
        )

    def add_reads(self, views: Iterable[View]) -> None:
        """Hash the contents of each buffer that the run meets for the first time by reading it."""
        for view in views:
            if not self.knows(view.buffer):
                self._add(self._number(view.buffer), checksum(view.buffer.whole()))

    def add_scratch(self, buffers: Iterable[Buffer]) -> None:
        """Number each buffer that the run meets for the first time by writing it."""
        for buffer in buffers:
            if not self.knows(buffer):
                self._number(buffer)
                self.scratch.add(buffer)

    def _number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            self._numbers[buffer], self._count = self._count, self._count + 1
        return self._numbers[buffer]

    def _add(self, *parts: object) -> None:
        self.digest = hash((self.digest, parts))
