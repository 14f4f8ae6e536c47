"""The CPU's command lists: jobs of the thread pool, captured so that native code can run them in a loop."""

import ctypes
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.language import types
from kerngrad.runtime import callsites, determinism
from kerngrad.runtime.casts import convert
from kerngrad.runtime.cpu import allocator, pool
from kerngrad.runtime.cpu.strided import transfer
from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import Buffer, CommandList, View
from kerngrad.runtime.overlap import spans_overlap


class _Thread(threading.local):
    capture: "JobList | None" = None
    """The list that the thread is capturing, to which the device hands its operations on memory."""


thread = _Thread()


class JobList(CommandList):
    """The jobs that some work would run.

    Outside a capture, most fills, copies and sums use NumPy. Here each is a job of `native/strided.c`.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._done = ctypes.c_int64()
        self._done_at = ctypes.addressof(self._done)
        self._capture()

    def _capture(self) -> None:
        jobs: list[bytes] = []
        self._sites: list[callsites.CallSite | None] = []
        self._scratch: list[allocator.Bytes] = []
        self._staged: list[object] = []
        """The memory of host data and of temporaries."""
        self._temporary: Buffer | None = None
        self.spares: list[Buffer] = []
        """The memory that earlier launches have used for their temporaries. See `packing.py`."""
        self._threads, self._is_deterministic = 0, determinism.enabled

        def collect(job: bytes) -> None:
            jobs.append(job)
            self._sites.append(callsites.thread.site)

        thread.capture, allocator.thread.captured = self, self._scratch
        try:
            with pool.collecting(collect):
                self._work()
        finally:
            thread.capture = allocator.thread.captured = None
        self._jobs, self._threads = b"".join(jobs), pool.num_threads()

    def run(self, times: int) -> None:
        # Each job has its number of workers and private copies, and a product's has the mode of the capture.
        if self._threads != pool.num_threads() or determinism.enabled > self._is_deterministic:
            self._capture()
        try:
            pool.repeat(self._jobs, times, self._done_at)
        except BaseException as error:
            for block in self._scratch:  # A launch may have stopped before its sums were merged.
                block.fill(0)
            if self._done.value < len(self._sites) and (site := self._sites[self._done.value]):
                site.relocate(error)
            raise

    # The operations of `Device`

    def write(self, view: View, data: NDArray[Any]) -> None:
        scalar = view.buffer.scalar
        data = convert(data, scalar.numpy)
        if view.is_contiguous() and data.size == 1 and not any(data.tobytes()):
            return pool.submit_move(view.buffer.address + view.start, None, view.nbytes)
        self._staged.append(data := np.array(data, order="C"))
        buffer = Buffer(view.buffer.device, scalar, allocator.address_of(data), data.nbytes, data)
        self.copy(view, View(buffer, 0, data.shape, data.strides, data.ndim))

    def copy(self, target: View, source: View) -> None:
        if spans_overlap(target, source):
            source = self._set_aside(source)
        ours, theirs = target.buffer, source.buffer
        is_alike = (ours.scalar, target.shape, target.strides) == (
            theirs.scalar,
            source.shape,
            source.strides,
        )
        if is_alike and target.is_contiguous():
            pool.submit_move(ours.address + target.start, theirs.address + source.start, target.nbytes)
        else:
            transfer(target, source, adds=False)

    def add(self, target: View, source: View) -> None:
        size, count = target.buffer.scalar.numpy.itemsize, math.prod(target.shape)
        if (
            not target.layout.overlapping
            and math.prod(np.broadcast_shapes(target.shape, source.shape)) == count
        ):
            return transfer(
                target, self._set_aside(source) if spans_overlap(target, source) else source, True
            )
        # Several terms go to one element, so they are summed in f64 first.
        is_dense = not target.layout.overlapping
        length, scale = count if is_dense else (target.stop - target.start) // size, 8 // size
        sums = self._temporary_of(target, types.f64, 8 * length)
        pool.submit_move(sums.address, None, sums.nbytes)
        if is_dense:
            wide = flat = View(sums, 0, target.shape, dense_strides(target.shape, 8), target.rank)
        else:
            strides = tuple([scale * stride for stride in target.strides])
            wide = View(sums, scale * (target.offset - target.start), target.shape, strides, target.rank)
            target, flat = target.buffer.flat(target.start, target.stop), sums.whole()
        transfer(wide, source, adds=True)
        transfer(target, flat, adds=True)

    def _set_aside(self, view: View) -> View:
        """A dense copy of a view, which lasts until the next operation."""
        scalar = view.buffer.scalar
        strides = dense_strides(view.shape, scalar.numpy.itemsize)
        copy = View(self._temporary_of(view, scalar, view.nbytes), 0, view.shape, strides, view.rank)
        transfer(copy, view, adds=False)
        return copy

    def _temporary_of(self, beside: View, scalar: types.ScalarType, nbytes: int) -> Buffer:
        """A buffer for one operation. All operations share its memory."""
        device, memory = beside.buffer.device, self._temporary
        if memory is None or memory.nbytes < nbytes:
            self._staged.append(memory := device.allocate(scalar, nbytes + nbytes // 4, False))
            self._temporary = memory
        return Buffer(device, scalar, memory.address, nbytes, memory.owner)
