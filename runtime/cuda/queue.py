"""One GPU's context and stream, and the driver's objects that live in them.

All work goes to one stream, so it runs in the order of the calls, whichever Python threads made them.
The stream is a blocking one, which also orders it against the default stream that PyTorch and CuPy use.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from kerngrad.language.errors import DeviceError, DeviceMemoryError
from kerngrad.protocol.cuda_abi import BLOCK_THREADS
from kerngrad.runtime.cuda.driver import call, cu, is_inherited

LEGACY_STREAM = 1
"""The handle of the default stream, in the driver as in DLPack and the CUDA array interface."""

_Extra = ctypes.c_size_t * 6
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_JIT_LOG = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]


class Arguments:
    """A kernel's one block of bytes, as the driver's `extra` list. Passed this way, its size is checked."""

    __slots__ = ("_block", "_extra", "address")

    def __init__(self, words: bytes) -> None:
        self._block = ctypes.create_string_buffer(words, len(words))
        self._extra = _Extra(
            _BUFFER_POINTER, ctypes.addressof(self._block), _BUFFER_SIZE, 0, _END, len(words)
        )
        self.address = ctypes.addressof(self._extra)
        self._extra[3] = self.address + 5 * ctypes.sizeof(ctypes.c_size_t)  # The last word holds the size.


class Queue:
    """A GPU's context, stream and memory pool.

    `with queue:` makes the context current in this thread, and then puts back what was there before.

    Attributes:
        followers: the loans whose streams are held back until our work is done, by their ids. The CUDA
            array interface asks that of us.
    """

    def __init__(self, ordinal: int) -> None:
        self._device = call(cu.cuDeviceGet, ordinal)
        capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < (7, 5):
            raise DeviceError(
                "GPU {} is too old: its compute capability is {}.{}".format(ordinal, *capability),
                hint="kerngrad needs 7.5 (Turing) or later.",
            )
        self.ordinal = ordinal
        self.max_blocks = 32 * self._attribute("MULTIPROCESSOR_COUNT")
        self.followers: dict[int, weakref.ref[Loan]] = {}
        self._context = call(cu.cuDevicePrimaryCtxRetain, self._device)
        with self:
            self.stream = call(cu.cuStreamCreate, 0)
            self._pool = self._create_pool() if self._attribute("MEMORY_POOLS_SUPPORTED") else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self._device))

    def _create_pool(self) -> Any:
        """A pool that keeps what is freed. It is our own, so that other libraries' settings stand."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = call(cu.cuMemPoolCreate, properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(2**64 - 1))
        return pool

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call one of the driver's functions whose last argument is a stream."""
        with self:
            call(function, *arguments, self.stream)
            self._hold_back_followers()

    def blocks(self, threads: int, most: int | None = None) -> int:
        """The size of the grid for a kernel that strides over `threads`."""
        return min(-(-threads // BLOCK_THREADS), most or self.max_blocks)

    def launch(self, module: Module, blocks: int, words: bytes) -> None:
        """Start a kernel that takes one block of bytes."""
        arguments, shape = Arguments(words), (blocks, 1, 1, BLOCK_THREADS, 1, 1)
        with self:
            call(cu.cuLaunchKernel, module.function, *shape, 0, self.stream, 0, arguments.address)
            self._hold_back_followers()

    def read_words(self, address: int, count: int) -> list[int]:
        """Wait for the stream, and give some 64-bit integers of device memory."""
        words = np.empty(count, np.int64)
        self.submit(cu.cuMemcpyDtoHAsync, words, address, words.nbytes)
        self.wait()
        return list(words.tolist())

    def wait(self) -> None:
        """Block until the stream has done all of its work."""
        with self:
            call(cu.cuStreamSynchronize, self.stream)

    def order(self, first: Any, then: Any) -> None:
        """Let stream `then` go on only when `first` has done all that it has been given so far."""
        with self:
            event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                call(cu.cuEventRecord, event, first)
                call(cu.cuStreamWaitEvent, then, event, 0)
            finally:
                cu.cuEventDestroy(event)

    def _hold_back_followers(self) -> None:
        if self.followers:
            # A stream lives only as long as its lender, so that is held while the stream is used.
            loans = {loan.stream: loan for each in self.followers.copy().values() if (loan := each())}
            for stream in loans:
                self.order(self.stream, stream)

    def allocate(self, nbytes: int) -> Allocation:
        """New device memory. If there is none, garbage is collected and the pool trimmed before giving up."""
        with self:
            try:
                return Allocation(self, self._allocate(nbytes))
            except DeviceMemoryError:
                self._release_unused()
            try:
                return Allocation(self, self._allocate(nbytes))
            except DeviceMemoryError:
                free = call(cu.cuMemGetInfo)
        raise DeviceMemoryError(
            f"GPU {self.ordinal} is out of memory: {nbytes:,} bytes were asked for, and {free:,} are free",
            hint="Drop arrays and tapes that are no longer needed, or make the problem smaller.",
        )

    def _allocate(self, nbytes: int) -> int:
        nbytes = max(nbytes, 1)
        if self._pool is None:
            return int(call(cu.cuMemAlloc, nbytes))
        return int(call(cu.cuMemAllocFromPoolAsync, nbytes, self._pool, self.stream))

    def _release_unused(self) -> None:
        gc.collect()
        self.wait()
        if self._pool is not None:
            call(cu.cuMemPoolTrimTo, self._pool, 0)

    def free(self, address: int) -> None:
        """Release memory from `allocate`, after the work that is queued. The context must be current."""
        if self._pool is None:
            self.wait()
            call(cu.cuMemFree, address)
        else:
            call(cu.cuMemFreeAsync, address, self.stream)


class Resource:
    """Something that is released when it is dropped, in whichever thread that happens."""

    __slots__ = ("queue",)

    queue: Queue

    def release(self) -> None:
        raise NotImplementedError

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting() or is_inherited() or not hasattr(self, "queue"):
            return
        try:
            with self.queue:
                self.release()
        except DeviceError:  # The context is lost, and its next use will say so.
            pass


class Memory(Resource):
    """The `owner` of a buffer on a GPU.

    Attributes:
        lent: another library may be using it in a stream that is not ordered against ours.
    """

    __slots__ = ("lent",)

    lent: bool


class Allocation(Memory):
    """Device memory of our own."""

    __slots__ = ("address",)

    def __init__(self, queue: Queue, address: int) -> None:
        self.address = address
        self.lent = False
        self.queue = queue

    def release(self) -> None:
        if self.lent:
            call(cu.cuCtxSynchronize)
        self.queue.free(self.address)


class Loan(Memory):
    """Another library's memory, which `lender` keeps alive, and the stream that it uses it in."""

    __slots__ = ("__weakref__", "lender", "stream")

    def __init__(self, queue: Queue, lender: object, stream: int | None) -> None:
        self.lender = lender
        self.lent = False
        self.stream = None if stream == LEGACY_STREAM else stream
        if self.stream is not None:
            queue.order(self.stream, queue.stream)
            queue.followers[id(self)] = weakref.ref(self)
        self.queue = queue

    def release(self) -> None:
        self.queue.followers.pop(id(self), None)
        if self.lent:
            call(cu.cuCtxSynchronize)
        self.queue.wait()  # The lender may reuse the memory at once.


class Module(Resource):
    """PTX that the driver has compiled, and its entry point `kernel`."""

    __slots__ = ("_handle", "function")

    def __init__(self, queue: Queue, ptx: bytes) -> None:
        log = bytearray(4096)
        with queue:
            try:
                self._handle = call(cu.cuModuleLoadDataEx, ptx + b"\0", 2, _JIT_LOG, [log, len(log)])
            except DeviceError as error:
                details = log.partition(b"\0")[0].decode(errors="replace")
                raise type(error)(f"{error.message}\n{details}".strip(), hint=error.hint) from None
            self.queue = queue
            self.function = call(cu.cuModuleGetFunction, self._handle, b"kernel")

    def release(self) -> None:
        self.queue.wait()
        call(cu.cuModuleUnload, self._handle)
