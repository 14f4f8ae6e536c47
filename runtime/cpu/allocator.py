"""Host memory. Large blocks are used again, since the system hands out new pages slowly, one at a time."""

import ctypes
import itertools
import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.protocol.layout import PADDING
from kerngrad.runtime.cpu import pool

ALIGNMENT = 64
"""The alignment of the memory that we allocate: a cache line, and the widest vector."""
PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
SPARE_BYTES = 64 << 20
"""The most memory that the free list keeps."""
_LARGE = 1 << 16
_PAGE = 4096
_SLACK = ALIGNMENT + 2 * PADDING
"""The bytes that are added to a small block."""
_SMALL_OBJECT_BYTES, _LARGE_OBJECT_BYTES = 60, 420
"""About the size of what stands behind an owner: a bytearray, or an array object and a memoryview."""

Bytes = NDArray[np.uint8]

_BYTE, _ndarray = np.dtype(np.uint8), np.ndarray  # NumPy's `__getattr__` makes its attributes slow.
_HEADER = object.__basicsize__
_word_at, _first_byte, _address = ctypes.c_size_t.from_address, ctypes.c_char.from_buffer, ctypes.addressof
# Arrays that start at the same place in a page compete for the same lines of the cache, and a load from
# one waits for a store to another. An odd number of lines visits every place.
_page_offsets = itertools.count(0, 17 * ALIGNMENT)


class _Thread(threading.local):
    captured: list[Bytes] | None = None
    """While the thread captures a command list, the scratch memory that the list's jobs share."""


thread = _Thread()


def address_of(data: NDArray[Any]) -> int:
    """The address of an array's element 0.

    NumPy's C ABI puts it right after the object header. Reading it there is ten times as fast as
    `data.ctypes.data`, and each NumPy argument of each launch pays for it.
    """
    return _word_at(id(data) + _HEADER).value


class _FreeList:
    """The blocks that nothing uses, oldest first.

    A block may be given back by the garbage collector at any point, even from in here. It is then dropped.
    """

    def __init__(self) -> None:
        self.blocks: list[Bytes] = []
        self.nbytes = 0
        self.scratch: list[Bytes] = []
        """One block of zeros or none. It is a list so that taking it needs no lock."""
        self._lock = threading.Lock()

    def take(self, size: int) -> Bytes | None:
        """Remove and return the latest block of a size, which is the likeliest to be in the cache."""
        if not self._lock.locked():
            with self._lock:
                for position in range(len(self.blocks) - 1, -1, -1):
                    if len(self.blocks[position]) == size:
                        self.nbytes -= size
                        return self.blocks.pop(position)
        return None

    def give(self, block: Bytes) -> None:
        """Add a block, and drop the oldest ones while there are more than `SPARE_BYTES`."""
        if not self._lock.locked():
            with self._lock:
                self.blocks.append(block)
                self.nbytes += len(block)
                if self._excess() > 0:
                    self.scratch = [each for each in self.scratch if len(each) <= SPARE_BYTES // 2]
                    self._trim()

    def give_scratch(self, block: Bytes) -> None:
        if self.nbytes + len(block) <= SPARE_BYTES:
            self.scratch = [block]
        elif len(block) <= SPARE_BYTES and not self._lock.locked():
            with self._lock:
                self.scratch = [block]
                self._trim()

    def _excess(self) -> int:
        return self.nbytes + sum(map(len, self.scratch)) - SPARE_BYTES

    def _trim(self) -> None:
        while self._excess() > 0 and self.blocks:
            self.nbytes -= len(self.blocks.pop(0))


_free_list = _FreeList()


def release() -> None:
    """Give the unused blocks back to the system."""
    global _free_list
    _free_list = _FreeList()


os.register_at_fork(after_in_child=release)


class _Lease(weakref.ref[Bytes]):
    """Returns a block to the free list when its owner dies. Each NumPy view of the owner keeps that alive."""

    __slots__ = ("block",)
    block: Bytes


_leases: dict[int, _Lease] = {}


def _end_lease(lease: _Lease) -> None:
    if _leases is not None:  # at exit
        del _leases[id(lease)]
        _free_list.give(lease.block)


def take(nbytes: int, zero: bool) -> tuple[Bytes, int]:
    """Allocate memory, and give its owner and its address.

    It is aligned and has `PADDING` on either side. NumPy's views of it refer to the owner.
    """
    if nbytes < _LARGE:
        # Unlike a memoryview, a bytearray gives the collector no work, and NumPy's views stop at its array.
        zeros = bytearray(nbytes + _SLACK)
        address = _address(_first_byte(zeros))
        skipped = PADDING + -address % ALIGNMENT
        return _ndarray(nbytes + PADDING, _BYTE, zeros, skipped), address + skipped
    size = _large_size(nbytes)
    spare = _free_list.take(size)
    block = _new(size, zero) if spare is None else spare
    address = address_of(block)
    skipped = PADDING + (next(_page_offsets) - address) % _PAGE
    if zero and spare is not None:
        pool.move(address + skipped, None, nbytes)
    owner = _owner(block, skipped)
    if size <= SPARE_BYTES // 2:
        lease = _Lease(owner, _end_lease)
        lease.block, _leases[id(lease)] = block, lease
    return owner, address + skipped


def _large_size(nbytes: int) -> int:
    return -(-(nbytes + 2 * PADDING) // _PAGE) * _PAGE + _PAGE


def overhead(nbytes: int) -> int:
    """What the memory from `take` occupies beyond the bytes that were asked for."""
    if nbytes < _LARGE:
        return _SMALL_OBJECT_BYTES + _SLACK
    return _LARGE_OBJECT_BYTES + _large_size(nbytes) - nbytes


def take_scratch(nbytes: int) -> Bytes:
    """A block of at least `nbytes` zeros, for the private copies of one launch."""
    if (kept := thread.captured) is not None:
        if not kept or len(kept[-1]) < nbytes:
            kept.append(_new(nbytes + nbytes // 4, zero=True))  # so that growing launches need few blocks
        return kept[-1]
    try:
        block = _free_list.scratch.pop()
    except IndexError:
        return _new(nbytes, zero=True)
    return block if len(block) >= nbytes else _new(nbytes, zero=True)


def give_scratch(block: Bytes) -> None:
    """Take back a block that is all zeros again. It is kept only if it fits among the `SPARE_BYTES`."""
    if thread.captured is None:
        _free_list.give_scratch(block)


def _owner(block: Bytes, skipped: int) -> Bytes:
    """The array through which a block is used.

    It is made by way of a memoryview, or NumPy would have its views refer straight to the block.
    """
    return np.frombuffer(block.data, np.uint8, -1, skipped)


def _new(size: int, zero: bool) -> Bytes:
    make = np.zeros if zero else np.empty
    try:
        return make(size, np.uint8)
    except MemoryError:
        release()
    return make(size, np.uint8)
