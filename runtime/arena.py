"""An arena for the small copies that a tape saves, each of which would take microseconds to allocate."""

from kerngrad.runtime import untracked
from kerngrad.runtime.cpu import allocator
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import Buffer
from kerngrad.runtime.recorders import thread

_LARGEST_COPY = 2048
_LARGEST_BLOCK = 32 << 10


class Arena:
    """Carves copies out of blocks of host memory. A block is freed with the last of its copies."""

    _block: allocator.Bytes
    _address = _used = _size = 0

    def copy_range(self, buffer: Buffer, start: int, nbytes: int) -> Buffer:
        """`untracked.copy_range`, for one thread at a time."""
        is_small = 0 < nbytes <= _LARGEST_COPY
        if not is_small or buffer.device is not CPU or not buffer.padded or thread.base is not None:
            return untracked.copy_range(buffer, start, nbytes)
        if self._used + nbytes > self._size:
            size = max(min(2 * self._size, _LARGEST_BLOCK), nbytes)
            (self._block, self._address), self._used, self._size = allocator.take(size, zero=False), 0, size
        first = self._used
        self._used -= -nbytes // allocator.ALIGNMENT * allocator.ALIGNMENT
        owner = self._block[first : first + nbytes]
        owner[...] = buffer.owner[start : start + nbytes]
        return Buffer(CPU, buffer.scalar, self._address + first, nbytes, owner, True)
