"""Sharing GPU memory with other libraries, by DLPack and by `__cuda_array_interface__`.

Both describe a strided array as NumPy does, so NumPy does the describing: a `Phantom` is an array at a
device's address. NumPy also makes and takes the DLPack capsules, in which only the device is changed.
That way their destructors are native code, which is safe in any thread and at exit.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from kerngrad.language.errors import DeviceError
from kerngrad.language.types import ScalarType
from kerngrad.runtime.cuda.driver import call, count_devices, cu, ordinal_at
from kerngrad.runtime.cuda.queue import LEGACY_STREAM, Loan, Memory
from kerngrad.runtime.device import cuda_name, get_device
from kerngrad.runtime.memory import View, foreign_view

if TYPE_CHECKING:
    from kerngrad.runtime.cuda.device import CudaDevice

DLPACK_CPU, DLPACK_CUDA = 1, 2

_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}
"""Where the device's type and ordinal lie in each of DLPack's two structures."""
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_field(capsule: object) -> ctypes.Array[ctypes.c_int32]:
    if (name := _capsule_name(capsule)) not in _DEVICE_OFFSETS:
        raise BufferError("__dlpack__ did not give an unused DLPack capsule")
    return (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name])


class Phantom(np.ndarray):
    """The geometry of an array in a GPU's memory. Its elements must never be touched."""

    def __repr__(self) -> str:
        return f"<device array of {self.dtype} with shape {self.shape}>"

    __str__ = __repr__


class _Described:
    """An interface for NumPy to read, and what keeps its memory alive."""

    def __init__(self, interface: dict[str, Any], keep: object) -> None:
        self.__array_interface__ = {**interface, "version": 3}
        self._keep = keep

    def phantom(self) -> Phantom:
        return np.asarray(self).view(Phantom)


class Export:
    """A view as other libraries take it."""

    def __init__(self, device: CudaDevice, view: View) -> None:
        self._device = device
        self._view = view

    def _interface(self) -> dict[str, Any]:
        view, buffer = self._view, self._view.buffer
        return {
            "shape": view.shape,
            "strides": view.strides,
            "typestr": buffer.scalar.numpy.str,
            "data": (buffer.address + view.offset, not buffer.writable),
        }

    def _lend(self) -> None:
        cast(Memory, self._view.buffer.owner).lent = True

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend()
        interface = {**self._interface(), "stream": int(self._device.queue.stream), "version": 3}
        if 0 in self._view.shape:
            interface["data"] = (0, interface["data"][1])
        return interface

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        device, queue = self._device, self._device.queue
        if dl_device is not None and tuple(dl_device) != device.dlpack_id:
            if dl_device[0] != DLPACK_CPU or copy is False:
                raise BufferError(f"the array is on {device.name}: move it with to() first")
            return device.read(self._view).__dlpack__(max_version=max_version, copy=True)
        if copy:
            copied = Export(device, device.dense_copy(self._view))
            return copied.__dlpack__(stream=stream, max_version=max_version)
        if stream is not None and (not isinstance(stream, int) or stream < -1):
            raise ValueError(f"stream must be None, -1 or a CUDA stream's handle, not {stream!r}")
        if stream not in (None, 0, LEGACY_STREAM):  # The default stream follows ours by itself.
            self._lend()
            if stream != -1:
                queue.order(queue.stream, stream)
        capsule = _Described(self._interface(), self._view).phantom().__dlpack__(max_version=max_version)
        _device_field(capsule)[:] = [*device.dlpack_id]
        return capsule


class Import:
    """Another library's array: `data` describes it, and `wrap` makes views of it or of its fields."""

    def __init__(self, device: CudaDevice, data: Phantom, lender: object, stream: int | None) -> None:
        self.data = data
        self._device = device
        self._loan = Loan(device.queue, lender, stream)

    def wrap(self, data: Any, scalar: ScalarType, rank: int) -> View:
        address = data.__array_interface__["data"][0]
        if not data.flags.aligned:
            raise ValueError(f"a GPU needs each {scalar} at a multiple of its size; share an aligned copy")
        return foreign_view(self._device, scalar, data, address, rank, lambda *_: self._loan)


class _Capsule:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def from_dlpack(tensor: Any, ordinal: int) -> Import:
    device = cast("CudaDevice", get_device(cuda_name(ordinal)))
    stream = int(device.queue.stream)
    with device.queue:  # PyTorch exports only from the current device, to which the stream must belong.
        try:
            capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # It predates DLPack 1.0.
            capsule = tensor.__dlpack__(stream=stream)
    field = _device_field(capsule)
    actual, field[:] = field[:], [DLPACK_CPU, 0]
    try:  # NumPy decides whether it may be written, as on the CPU. An unversioned capsule may not.
        data = np.from_dlpack(cast(Any, _Capsule(capsule))).view(Phantom)
    finally:
        field[:] = [*actual]
    return Import(device, data, data, None)


def from_interface(array: Any) -> Import:
    interface = dict(array.__cuda_array_interface__)
    stream, (address, read_only) = interface.pop("stream", None), interface["data"]
    if interface.pop("mask", None) is not None:
        raise TypeError("a masked array cannot be shared; fill in its masked elements first")
    if stream == 0:
        raise ValueError("__cuda_array_interface__ forbids stream 0, which is ambiguous")
    if 0 in interface["shape"]:
        empty = np.empty(interface["shape"], interface["typestr"]).view(Phantom)
        empty.flags.writeable = not read_only
        return Import(_device_of(None), empty, None, None)
    return Import(_device_of(address), _Described(interface, None).phantom(), array, stream)


def _device_of(address: int | None) -> CudaDevice:
    count_devices()
    call(cu.cuInit, 0)  # It says what to do after a fork.
    if address is None:  # An empty array is nowhere.
        default = get_device()
        return cast("CudaDevice", default if default.dlpack_id[0] == DLPACK_CUDA else get_device("cuda"))
    if (ordinal := ordinal_at(address)) is None:
        raise DeviceError(f"the array's address {address:#x} is not a GPU's memory")
    return cast("CudaDevice", get_device(cuda_name(ordinal)))
