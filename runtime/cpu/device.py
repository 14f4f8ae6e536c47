"""Host memory, managed through NumPy."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.language.types import ScalarType
from kerngrad.protocol.code import Target
from kerngrad.runtime.casts import convert
from kerngrad.runtime.cpu import allocator, jit, pool
from kerngrad.runtime.cpu.allocator import address_of
from kerngrad.runtime.cpu.command_list import JobList, thread
from kerngrad.runtime.fenv import in_default_environment
from kerngrad.runtime.memory import Buffer, Device, View, foreign_view
from kerngrad.runtime.overlap import spans_overlap

_LARGE = 1 << 15
"""The bytes from which a call through ctypes is quicker than NumPy."""

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class _ForeignBytes:
    """The bytes that a foreign array spans, in a form that `np.asarray` takes."""

    __slots__ = ("address", "nbytes", "source")

    def __init__(self, source: NDArray[Any], address: int, nbytes: int) -> None:
        self.source = source
        self.address = address
        self.nbytes = nbytes

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, not self.source.flags.writeable)
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": data}


class CpuDevice(Device):
    """The host. A buffer's `owner` is its bytes, as a NumPy array or something that becomes one."""

    name = "cpu"
    dlpack_id = (1, 0)
    pads = can_reserve = True

    def allocate(self, scalar: ScalarType, nbytes: int, zero: bool) -> Buffer:
        owner, address = allocator.take(nbytes, zero)
        return Buffer(self, scalar, address, nbytes, owner, True)

    def clear(self, buffer: Buffer) -> None:
        if thread.capture:
            pool.submit_move(buffer.address, None, buffer.nbytes)
        elif buffer.nbytes < _LARGE:
            buffer.owner.fill(0)
        else:
            pool.move(buffer.address, None, buffer.nbytes)

    def reserve(self, scalar: ScalarType, nbytes: int) -> Buffer:
        most = allocator.PHYSICAL_BYTES // 2
        is_sparse, nbytes = nbytes < most and hasattr(mmap, "MADV_NOHUGEPAGE"), min(nbytes, most)
        while True:
            try:
                pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
                break
            except OSError:  # Address space may be limited too.
                if (nbytes := nbytes // 2) < mmap.PAGESIZE:
                    raise MemoryError("no address space is left") from None
        if is_sparse:  # Many such buffers may live at once, and each would take at least one huge page.
            with contextlib.suppress(OSError):  # The kernel may have no huge pages.
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        block = np.frombuffer(pages, np.uint8)
        return Buffer(self, scalar, address_of(block), nbytes, block)

    def copy_bytes(self, dst: Buffer, dst_offset: int, src: Buffer, src_offset: int, nbytes: int) -> None:
        move = pool.submit_move if thread.capture else pool.move
        move(dst.address + dst_offset, src.address + src_offset, nbytes)

    def holds_bytes(self, buffer: Buffer, offset: int, copy: Buffer) -> bool:
        return not _memcmp(buffer.address + offset, copy.address, copy.nbytes)

    def target(self) -> Target:
        lanes = os.environ.get("KERNGRAD_LANES", "").strip() or "0"
        if lanes not in ("0", "1", "2", "4", "8", "16", "32", "64"):
            raise ValueError(f"KERNGRAD_LANES must be a power of two up to 64, not {lanes!r}")
        return Target("cpu", " ".join(jit.host()), int(lanes))

    def wrap(self, data: NDArray[Any], scalar: ScalarType, rank: int) -> View:
        """A view of a NumPy array's memory, on a new foreign buffer."""
        return foreign_view(self, scalar, data, address_of(data), rank, _ForeignBytes)

    def export(self, view: View) -> NDArray[Any]:
        buffer = view.buffer
        return np.ndarray(
            view.shape, buffer.scalar.numpy, np.asarray(buffer.owner), view.offset, view.strides
        )

    def peek(self, view: View) -> NDArray[Any]:
        data = self.export(view)
        data.flags.writeable = False
        return data

    def read(self, view: View) -> NDArray[Any]:
        return self.export(view).copy()

    def write(self, view: View, data: NDArray[Any]) -> None:
        if thread.capture:
            return thread.capture.write(view, data)
        if view.nbytes >= _LARGE and not data.ndim and view.is_contiguous() and not any(data.tobytes()):
            return pool.move(view.buffer.address + view.start, None, view.nbytes)
        target = self.export(view)
        if data.ndim and np.may_share_memory(target, data):
            data = data.copy()
        target[...] = convert(data, target.dtype)

    def copy(self, dst: View, src: View) -> None:
        if thread.capture:
            return thread.capture.copy(dst, src)
        ours, theirs = dst.buffer, src.buffer
        if (
            theirs.device is self
            and dst.geometry is src.geometry
            and dst.is_contiguous()
            and not spans_overlap(dst, src)
        ):
            pool.move(ours.address + dst.start, theirs.address + src.start, dst.nbytes)
        else:
            self.write(dst, theirs.device.peek(src))

    @in_default_environment
    def add(self, dst: View, src: View) -> None:
        if thread.capture:
            return thread.capture.add(dst, src)
        target, terms = self.export(dst), src.buffer.device.peek(src)
        with np.errstate(all="ignore"):
            if terms.shape != target.shape:
                terms = _sum_to_shape(terms, target.shape)
            if dst.layout.overlapping:
                _add_overlapping(dst, target, terms)
            else:
                np.add(target, terms, out=target, casting="same_kind")

    def capture(self, work: Callable[[], None]) -> JobList:
        return JobList(work)

    def synchronize(self) -> None:
        """Nothing to wait for: a CPU launch has finished when it returns."""


def _sum_to_shape(terms: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Sum over the axes along which an array of `shape` would be broadcast to match `terms`."""
    full = np.broadcast_shapes(terms.shape, shape)
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(full) if padded[axis] != extent)
    wide = np.float64 if terms.dtype.kind == "f" else terms.dtype
    return np.asarray(np.broadcast_to(terms, full).sum(axes, dtype=wide)).reshape(shape)


def _add_overlapping(view: View, target: NDArray[Any], terms: NDArray[Any]) -> None:
    """Add every term, though several indices of the view name the same element."""
    offsets = np.tensordot(view.strides, np.indices(view.shape), axes=1) + (view.offset - view.start)
    room = view.stop - view.start - target.itemsize + 1
    at_each_byte: NDArray[Any] = np.ndarray(
        room, target.dtype, np.asarray(view.buffer.owner), view.start, (1,)
    )
    unique_offsets, inverse = np.unique(offsets.ravel(), return_inverse=True)
    at_each_byte[unique_offsets] += np.bincount(inverse, terms.ravel()).astype(target.dtype)


CPU = CpuDevice()
