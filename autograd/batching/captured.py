"""How all slices can write to an array that the function has captured, as if they ran one after another.

These are the two transformations that make a loop parallel:

- *Privatization.* Each slice gets a copy, and the last is kept. No slice may read what an earlier one has
  written, and all must write the same scalars.
- *Reduction.* Each slice adds to zeros of its own, which are summed at the end. The array has no other use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.autograd.nodes import covers
from kerngrad.jit import launcher
from kerngrad.jit.analysis.intervals import StoredRegions
from kerngrad.jit.kernel import kernel, resolve
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.intrinsics import tid
from kerngrad.runtime.commands import Command, Copy, Fill
from kerngrad.runtime.memory import Buffer, View, within

_EXPOSED, _STORED = 1, 2


class Uses(NamedTuple):
    """The parts of one buffer that a command may read, may write, and is sure to overwrite."""

    reads: Sequence[View]
    writes: Sequence[View]
    stores: Sequence[View]

    @staticmethod
    def of(command: Command, buffer: Buffer) -> Uses:
        parts = command.reads, command.writes, _stores(command)
        return Uses(*[[view for view in each if view.buffer is buffer and view.nbytes] for each in parts])

    def replace_all(self) -> bool:
        """Whether nothing that the buffer held is read or left."""
        return not self.reads and any(map(covers, self.stores))


def _stores(command: Command) -> Sequence[View]:
    if type(command) is not KernelLaunch:
        return command.writes if isinstance(command, Fill | Copy) else ()
    cache, views = command.bound.autograd_cache, command.views
    if (analysis := cache.get(StoredRegions)) is None:
        stores = StoredRegions(command.analyses.memory.certain_stores)
        analysis = cache[StoredRegions] = stores.at(command.dim, views)
    return [within(views[n], part) for n, part in analysis.of(views, command.scalars)]


class Footprint:
    """Which scalars of a buffer a slice has overwritten, and which it has read before that."""

    def __init__(self, buffer: Buffer) -> None:
        self._itemsize = buffer.scalar.numpy.itemsize
        self._marks = np.zeros(buffer.nbytes // self._itemsize, np.uint8)

    def add(self, uses: Uses) -> bool:
        """Note a command, and say whether the buffer can still be private."""
        for marks in map(self._marks_of, uses.reads):
            np.maximum(marks, _EXPOSED, out=marks)
        for marks in map(self._marks_of, uses.stores):
            if (marks == _EXPOSED).any():
                return False
            marks[...] = _STORED
        return all(self._marks_of(view).min() == _STORED for view in uses.writes)

    def _marks_of(self, view: View) -> NDArray[np.uint8]:
        offset, *strides = [n // self._itemsize for n in (view.offset, *view.strides)]
        return np.ndarray(view.shape, np.uint8, self._marks, offset, strides)


def only_adds(launch: KernelLaunch, buffer: Buffer) -> bool:
    """Whether all that a launch does with a buffer is to add to it."""
    accumulators = launch.analyses.memory.accumulators
    return all(n in accumulators for n, view in enumerate(launch.views) if view.buffer is buffer)


@kernel
def add_slices(total: Any, terms: Any) -> None:
    i = tid()
    for number in range(len(terms)):
        total[i] += terms[number, i]


def reduction(total: View, terms: View) -> KernelLaunch:
    """The launch that adds each row of `terms` to `total`."""
    program, _ = resolve(add_slices, 1, *[Array(view.buffer.scalar, (view,)) for view in (total, terms)])
    return launcher.unchecked(program, total.shape, (total, terms), b"")
