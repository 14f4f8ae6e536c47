"""Launching compiled code on a GPU."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from kerngrad.language import types
from kerngrad.protocol import cuda_abi
from kerngrad.protocol.code import Code, Reach
from kerngrad.protocol.sums import MOST_ROUNDINGS
from kerngrad.runtime.cuda import capture
from kerngrad.runtime.cuda.device import CudaDevice
from kerngrad.runtime.cuda.queue import Module
from kerngrad.runtime.cuda.status import must_wait
from kerngrad.runtime.cuda.sums import Bins
from kerngrad.runtime.executable import Call, ErrorSink, Executable, Parts
from kerngrad.runtime.memory import Buffer, View, within

_SUMMING_BLOCKS = 512
"""The most blocks for a reduction. Each ends with an atomic, and those on one element wait for each other.

It is the same on every GPU, since the bits of a deterministic reduction depend on it.
"""
_WORTH_A_COPY = 256
"""The number of terms above which a launch sums into an f64 copy of an f32 array."""
_MERGES_PER_ATOMIC = 8
_BINADES = 32
"""About how many binades a growing element passes through. Each takes an entry in the compensation table."""
_ENTRIES_FOR_SUMS, _ENTRIES_FOR_LOOPS, _MOST_ENTRIES = 1 << 14, 1 << 18, 1 << 24
_ENTRY_BYTES = cuda_abi.COMPENSATION_ENTRY_BYTES

_pack_header = struct.Struct("<4q4Q").pack
_pack_scratch = struct.Struct("<2Q").pack
_PADDING = (1, 1, 1, 1)


class CudaExecutable(Executable):
    """PTX that is loaded on a GPU."""

    def __init__(self, code: Code, device: CudaDevice) -> None:
        super().__init__(code)
        self._device = device
        self._module = Module(device.queue, code.image)
        self._max_blocks = 1 if code.sequential else _SUMMING_BLOCKS if code.sums else None
        self._is_binned = code.deterministic and not code.sequential
        self._waits = must_wait(code.sites)

    def bind(self, dim: tuple[int, ...], views: Sequence[View], reach: Reach, parts: Parts | None) -> Call:
        return lambda views, scalars, sink: self.run(dim, parts, views, scalars, sink)

    def run(
        self,
        dim: tuple[int, ...],
        parts: Parts | None,
        views: Sequence[View],
        scalars: bytes,
        sink: ErrorSink | None,
    ) -> None:
        """Queue one launch. Where it adds many terms to an f32 array, they are summed in an f64 copy.

        Deterministic code sums all floats in bins, unless it is sequential.
        """
        device, threads = self._device, math.prod(dim)
        arguments, sums = b"".join([*[view.descriptor for view in views], scalars]), []
        collides, binned = self.code.collides, list[Bins]()
        for position, traffic in self.code.scratch:
            view, terms = views[position], threads * (traffic or 0)
            if parts and (part := parts(views, scalars).get(position)):
                view = within(view, part)
            count = (view.stop - view.start) // 4
            narrow = view.buffer.scalar is types.f32
            if self._is_binned:
                binned.append(Bins(view, None if traffic is None else terms))
                arguments += _pack_scratch(*binned[-1].words)
            elif narrow and terms > _WORTH_A_COPY and 0 < count <= _MERGES_PER_ATOMIC * terms:
                sums.append((view, wide := device.wide_zeros(view)))
                first = view.buffer.address + view.start
                arguments += _pack_scratch((wide.buffer.address - 2 * first) % 2**64, 1)
            else:
                arguments += _pack_scratch(0, 0)
                collides |= narrow
        table = None if self._is_binned else self._compensation_table(views, threads, collides)
        table_word = self._word_of(table) if table else 0
        status, queue = device.status, device.queue

        def start(token: int, flag: int) -> None:
            header = _pack_header(*dim, *_PADDING[len(dim) :], status.address, token, flag, table_word)
            capture.launch(queue, self._module, queue.blocks(threads, self._max_blocks), header + arguments)
            for view, wide in sums:
                device.add_wide(view, wide)
            for bins in binned:
                device.add_bins(bins)

        if graph := capture.current(queue):
            start(graph.sites.token(self.code.sites), graph.flag)
            return
        with status.lock:
            if self._waits:
                status.collect()
            token = status.token(self.code.sites, sink) if self.code.sites else 0
            start(token, status.flag(token))
            if self._waits:
                status.collect()

    def _compensation_table(self, views: Sequence[View], threads: int, collides: bool) -> Buffer | None:
        """The table for a launch, if that may round an f32 element too often. See `protocol/cuda_abi.py`."""
        if collides:
            wanted = min(max(2 * threads, _ENTRIES_FOR_LOOPS), _MOST_ENTRIES)
        elif self.code.sums and threads > MOST_ROUNDINGS * cuda_abi.BLOCK_THREADS:
            wanted = _ENTRIES_FOR_SUMS
        else:
            return None
        scalars = sum(view.nbytes // 4 for view in views if view.buffer.scalar is types.f32)
        if not (entries := min(wanted, _BINADES * scalars)):
            return None
        entries = (1 << (entries - 1).bit_length()) + self.code.sequential
        return self._device.allocate(types.u64, _ENTRY_BYTES * entries, True)

    def _word_of(self, table: Buffer) -> int:
        """The argument that describes a compensation table."""
        log2_entries = (table.nbytes // _ENTRY_BYTES).bit_length() - 1
        return table.address + log2_entries + cuda_abi.IN_ORDER * self.code.sequential
