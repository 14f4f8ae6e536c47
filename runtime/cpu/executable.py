"""Launching compiled code on the thread pool."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kerngrad.protocol.code import PARTIAL_SUMS_OFFSET, Code, Reach
from kerngrad.protocol.reports import Site
from kerngrad.runtime.cpu import allocator, jit, packing, partition, pool
from kerngrad.runtime.cpu.allocator import address_of
from kerngrad.runtime.cpu.privatization import (
    CACHE_LINE,
    FEWEST_SHARES,
    MOST_PRIVATE_BYTES,
    NO_COPY,
    Copies,
    is_private,
    is_worth_copies,
)
from kerngrad.runtime.executable import Call, ErrorSink, Executable, Parts
from kerngrad.runtime.memory import Region, View

_FEW_THREADS = 8
"""So few threads sum on one worker. They fit in one group of lanes, and so round alike in every run."""
_WORTH_A_WORKER = 100_000
"""The work, in instructions of single threads, that pays for waking one more worker."""
_WORTH_A_CHUNK = 50_000
"""The work that pays for taking one more chunk. Small chunks balance the load of uneven threads."""
_MOST_CHUNKS = 1 << 16
_SPILLED_PER_BYTE = 16
"""The most stack that a byte of code can spill to: a register of 64 bytes takes an instruction of four."""
_CALLEES_STACK = 64 << 10
"""The bytes of stack for what a kernel calls: the pool, libm, and Python to report."""

_pack_header = struct.Struct("<4qQ3q").pack
_pack_address = struct.Struct("<Q").pack
_pack_lane_copies = struct.Struct("<2q").pack
_PADDING = (1, 1, 1, 1)

_Launchers = Callable[[int, int], list[Callable[..., int]]]
"""Given the numbers of workers and of chunks, the native call for each round of a launch."""


def _report(sites: Sequence[Site], number: int, address: int) -> None:
    """The callback by which a thread prints or fails at site `number`, with its values at `address`."""
    site = sites[number]
    words = (ctypes.c_int64 * len(site.types)).from_address(address)[:]
    if site.error:
        raise site.exception(words)
    print(site.text(words), end="")


class CpuExecutable(Executable):
    """Object code that is linked into this process."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self._library = jit.load([code.image, *code.libraries], "kernel")
        self._function = self._library.address("kernel")
        self._reporter = functools.partial(_report, code.sites)
        self._stack = code.stack + _SPILLED_PER_BYTE * len(code.image) + _CALLEES_STACK

    def bind(self, dim: tuple[int, ...], views: Sequence[View], reach: Reach, parts: Parts | None) -> Call:
        if not self.code.cost:  # as when loop distribution has taken all of a kernel's work
            return lambda views, scalars, sink: None
        call = self._bind(dim, reach, parts)
        return packing.with_packed(call, self.code.packed, views) if self.code.packed else call

    def _bind(self, dim: tuple[int, ...], reach: Reach, parts: Parts | None) -> Call:
        code, threads = self.code, math.prod(dim)
        work = threads * code.cost
        max_workers = max(min(work // _WORTH_A_WORKER, threads, pool.MAX_THREADS), 1)
        has_sums = code.sums or code.scratch or code.atomic_sums
        max_workers = 1 if code.sequential or (has_sums and threads <= _FEW_THREADS) else max_workers
        chunks = min(work // _WORTH_A_CHUNK, _MOST_CHUNKS) if max_workers > 1 else 1
        padded = *dim, *_PADDING[len(dim) :]

        @functools.cache
        def launchers(workers: int, chunks: int) -> list[Callable[..., int]]:
            # Two-colouring: the even chunks run first, and then the odd ones that lie between them.
            # If the last may meet the first, that has a round to itself.
            starts = (-1, 2, 1) if reach.wraps else (0, 1)
            rounds = (
                [(reach.rows + 1, start) for start in starts] if code.colored and chunks > 1 else [(0, 0)]
            )
            headers = [_pack_header(*padded, id(self._reporter), chunks, *each) for each in rounds]
            workers = min(workers, chunks)
            return [pool.launcher(self._function, workers, header, self, self._stack) for header in headers]

        if code.deterministic:
            chunks = partition.fixed_chunks(code, threads, chunks)
            if code.scratch or (code.partial_sums and chunks > 1):
                return _DeterministicLaunch(code, threads, max_workers, chunks, launchers, parts).run
        elif code.scratch:
            return _PrivatizedLaunch(code, threads, max_workers, chunks, launchers, parts).run
        calls = launchers(max_workers, chunks)
        return calls[0] if len(calls) == 1 else functools.partial(_in_turn, calls)


def _in_turn(calls: Sequence[Call], *arguments: Any) -> None:
    for call in calls:
        call(*arguments)


class _ScratchLaunch:
    """A launch whose sums pass through scratch memory."""

    def __init__(
        self,
        code: Code,
        threads: int,
        max_workers: int,
        chunks: int,
        launchers: _Launchers,
        parts: Parts | None,
    ) -> None:
        self._code = code
        self._threads = threads
        self._max_workers = max_workers
        self._chunks = chunks
        self._launchers = launchers
        self._parts = parts


class _PrivatizedLaunch(_ScratchLaunch):
    """A launch with privatization: workers sum into f64 copies, where that beats atomics."""

    _latest: tuple[object, tuple[Copies, int, int]] | None = None

    def _lay_out(
        self, views: Sequence[View], parts: Mapping[int, Region], available: int
    ) -> tuple[Copies, int, int]:
        """The copies, how many of the `available` workers take part, and the replicas of each."""
        threads = self._threads
        copies = Copies(
            self._code.scratch,
            views,
            parts,
            lambda view, nbytes, terms: is_private(view, nbytes, threads * terms, available),
            lambda view, nbytes, terms: is_worth_copies(view, nbytes, threads * terms, 1),
        )
        # Code that was compiled for fewer threads may count on a copy for each worker, however large.
        largest = max((place[0].length for place in copies.places if place and not place[2]), default=0)
        workers = min(available, max(MOST_PRIVATE_BYTES // max(8 * largest, 1), FEWEST_SHARES))
        return copies, workers, copies.replicas(threads * self._code.scattered // workers)

    def run(self, views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
        """Make the launch, and merge the workers' copies into the arrays."""
        available, latest = min(self._max_workers, pool.num_threads()), self._latest
        key = self._parts(views, scalars) if self._parts else {}, available
        if latest is None or latest[0] != key:
            latest = self._latest = key, self._lay_out(views, *key)
        copies, workers, replicas = latest[1]
        # It is put back only once it has been merged, and so is zero again.
        memory = allocator.take_scratch(
            copies.shared_bytes + copies.spacing * workers * replicas + CACHE_LINE
        )
        base, merged = -(-address_of(memory) // CACHE_LINE) * CACHE_LINE, []
        for place in copies.places:
            if place is None:
                scalars += NO_COPY
                continue
            copy, first, is_shared = place
            view, first = views[copy.position], base + first + (0 if is_shared else copies.shared_bytes)
            pending = view.buffer.pending if replicas == 1 and not is_shared else None
            if pending and (kept := pending.address(copy, view, workers)):
                scalars += copy.words(view, kept, copy.spacing)
            else:
                scalars += copy.words(view, first, 0 if is_shared else copies.spacing * replicas)
                merged.append((copy, view, first, is_shared))
        scalars += _pack_lane_copies(replicas - 1, copies.spacing) if self._code.scattered else b""
        used = 0
        for launch in self._launchers(workers, self._chunks):
            used = max(used, abs(launch(views, scalars)))
        for copy, view, first, is_shared in merged:
            copy.merge(view, first, copies.spacing, 1 if is_shared else used * replicas, workers)
        allocator.give_scratch(memory)


class _DeterministicLaunch(_ScratchLaunch):
    """A launch in which each chunk has its own copies, and its own row in a table of partial sums."""

    _whole: tuple[Copies, int] | None = None

    def _lay_out(self, views: Sequence[View], scalars: bytes) -> tuple[Copies, int]:
        is_fixed = not (self._parts and self._code.scratch)
        parts = self._parts(views, scalars) if self._parts and not is_fixed else {}
        layout = partition.with_copies(self._code, self._threads, self._chunks, views, parts)
        self._whole = layout if is_fixed else None
        return layout

    def run(self, views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
        """Make the launch, and merge the chunks' copies into the arrays."""
        copies, sets = self._whole or self._lay_out(views, scalars)
        code, size = self._code, copies.spacing * sets
        # The two colours take turns, so they share each set.
        chunks = 2 * sets if code.colored and sets > 1 and copies.spacing else sets
        memory = allocator.take_scratch(
            CACHE_LINE + size + PARTIAL_SUMS_OFFSET + 8 * code.partial_sums * sets
        )
        base = -(-address_of(memory) // CACHE_LINE) * CACHE_LINE
        for place in copies.places:
            copy, offset, _ = place or (None, 0, False)
            scalars += copy.words(views[copy.position], base + offset, copies.spacing) if copy else NO_COPY
        scalars += (_pack_lane_copies(0, 0) if code.scattered else b"") + _pack_address(base + size)
        for launch in self._launchers(self._max_workers, chunks):
            launch(views, scalars)
        workers = min(self._max_workers, pool.num_threads())
        for copy, offset, _ in filter(None, copies.places):
            copy.merge(views[copy.position], base + offset, copies.spacing, sets, workers)
        allocator.give_scratch(memory)
