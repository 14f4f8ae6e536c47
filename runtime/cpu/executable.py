"""Launching compiled code on the thread pool."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kerngrad.protocol.code import Code
from kerngrad.protocol.reports import Site
from kerngrad.runtime.cpu import allocator, jit, pool
from kerngrad.runtime.cpu.allocator import address_of
from kerngrad.runtime.cpu.privatization import is_worth_copies
from kerngrad.runtime.executable import Call, ErrorSink, Executable, Parts
from kerngrad.runtime.memory import Region, View

_WORTH_A_WORKER = 100_000
"""The work, in instructions of single threads, that pays for waking one more worker."""
_WORTH_A_CHUNK = 50_000
"""The work that pays for taking one more chunk. Small chunks balance the load of uneven threads."""
_MOST_CHUNKS = 1 << 16
_WORTH_A_MERGER = 16_000
"""The number of terms above which all workers help to merge the private copies."""
_CACHE_LINE = 64
_SPILLED_PER_BYTE = 16
"""The most stack that a byte of code can spill to: a register of 64 bytes takes an instruction of four."""
_CALLEES_STACK = 64 << 10
"""The bytes of stack for what a kernel calls: the pool, libm, and Python to report."""

_pack_header = struct.Struct("<4qQ3q").pack
_pack_scratch = struct.Struct("<2Q").pack
_PADDING = (1, 1, 1, 1)

_Launchers = Callable[[int], list[Callable[..., int]]]
"""Given a number of workers, the native call for each round of a launch."""


def _report(sites: Sequence[Site], number: int, address: int) -> None:
    """The callback by which a thread prints or fails at site `number`, with its values at `address`."""
    site = sites[number]
    words = (ctypes.c_int64 * len(site.types)).from_address(address)[:]
    if site.error:
        raise site.exception(words)
    print(site.text(words), end="")


class _PrivateCopy(NamedTuple):
    """Where each worker's private f64 copy of a part of an array lies in that worker's scratch memory."""

    position: int
    start: int
    """The first byte of the array that the copy stands for, from the view's offset."""
    length: int
    widening: int
    offset: int


class CpuExecutable(Executable):
    """Object code that is linked into this process."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self._library = jit.load(code.image, "kernel")
        self._function = self._library.address("kernel")
        self._reporter = functools.partial(_report, code.sites)
        self._stack = code.stack + _SPILLED_PER_BYTE * len(code.image) + _CALLEES_STACK

    def bind(self, dim: tuple[int, ...], views: Sequence[View], reach: int, parts: Parts | None) -> Call:
        threads = math.prod(dim)
        work = threads * self.code.cost
        max_workers = max(min(work // _WORTH_A_WORKER, threads, pool.MAX_THREADS), 1)
        chunks = min(work // _WORTH_A_CHUNK, _MOST_CHUNKS) if max_workers > 1 else 1
        # Two-colouring: the even chunks run first, and then the odd ones that lie between them.
        rounds = [(reach + 1, 0), (reach + 1, 1)] if self.code.colored and max_workers > 1 else [(0, 0)]
        padded = *dim, *_PADDING[len(dim) :]
        headers = [_pack_header(*padded, id(self._reporter), chunks, *each) for each in rounds]

        @functools.cache
        def launchers(workers: int) -> list[Callable[..., int]]:
            return [pool.launcher(self._function, workers, header, self, self._stack) for header in headers]

        if self.code.scratch:
            return _PrivatizedLaunch(self.code, views, threads, max_workers, launchers, parts).run
        calls = launchers(max_workers)
        return calls[0] if len(calls) == 1 else functools.partial(_in_turn, *calls)


def _in_turn(first: Call, second: Call, *arguments: Any) -> None:
    first(*arguments)
    second(*arguments)


class _PrivatizedLaunch:
    """A launch with privatization: workers sum into f64 copies of their own, where that beats atomics."""

    def __init__(
        self,
        code: Code,
        views: Sequence[View],
        threads: int,
        max_workers: int,
        launchers: _Launchers,
        parts: Parts | None,
    ) -> None:
        self._arrays = code.scratch
        self._threads = threads
        self._max_workers = max_workers
        self._launchers = launchers
        self._parts = parts
        self._whole = self._lay_out(views, {})

    def _lay_out(
        self, views: Sequence[View], parts: Mapping[int, Region]
    ) -> tuple[list[_PrivateCopy | None], int]:
        """One worker's copies, and the bytes that they take."""
        copies: list[_PrivateCopy | None] = []
        spacing, workers = 0, min(self._max_workers, pool.num_threads())
        for position, traffic in self._arrays:
            view, copy = views[position], None
            start, stop = (
                parts[position][:2] if position in parts else (view.geometry.low, view.geometry.high)
            )
            if traffic is None or is_worth_copies(view, stop - start, self._threads * traffic, workers):
                size = view.buffer.scalar.numpy.itemsize
                copy = _PrivateCopy(position, start, (stop - start) // size, 8 // size, spacing)
                # The code may add zero to the scalar after the last.
                spacing += -(-8 * (copy.length + 1) // _CACHE_LINE) * _CACHE_LINE
            copies.append(copy)
        return copies, spacing

    def run(self, views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
        """Make the launch, and merge the workers' copies into the arrays."""
        copies, spacing = self._lay_out(views, self._parts(views, scalars)) if self._parts else self._whole
        workers = min(self._max_workers, pool.num_threads())
        # It is put back only once it has been merged, and so is zero again.
        memory = allocator.take_scratch(spacing * workers + _CACHE_LINE)
        base = -(-address_of(memory) // _CACHE_LINE) * _CACHE_LINE
        merges = []
        for copy in copies:
            if copy is None:
                scalars += _pack_scratch(0, 0)
                continue
            position, start, length, widening, offset = copy
            view = views[position]
            first = view.buffer.address + view.offset + start
            scalars += _pack_scratch((base + offset - first * widening) % 2**64, spacing)
            merges.append((first, view.buffer.scalar, length, base + offset))
        used = 0
        for launch in self._launchers(workers):
            used = max(used, abs(launch(views, scalars)))
        for first, scalar, length, sums in merges:
            mergers = workers if length * used > _WORTH_A_MERGER else 1
            pool.merge(first, scalar, length, sums, spacing, used, mergers)
        allocator.give_scratch(memory)
