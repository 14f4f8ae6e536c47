"""What a device must do, and the devices by name."""

from __future__ import annotations

import abc
import math
import os
import re
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.language.errors import DeviceError
from kerngrad.runtime.fenv import in_default_environment
from kerngrad.runtime.memory import Buffer, View, dense_strides

if TYPE_CHECKING:
    from kerngrad.language.types import ScalarType
    from kerngrad.protocol.code import Code, Target
    from kerngrad.runtime.executable import Executable


class Device(abc.ABC):
    """A place where arrays live and kernels run. There is one object per device.

    These operations know nothing of tapes; `kerngrad.runtime.recorders` has the forms that do.
    Conversions are those of kernels: integers wrap, and floats truncate and saturate.
    """

    name: str
    dlpack_id: tuple[int, int]
    """DLPack's device type and ordinal."""

    @abc.abstractmethod
    def allocate(self, scalar: ScalarType, nbytes: int, zero: bool) -> Buffer:
        """A new buffer, zeroed if `zero`."""

    def clear(self, buffer: Buffer) -> None:
        """Zero a buffer that `allocate` gave."""
        self.write(buffer.whole(), np.zeros((), buffer.scalar.numpy))

    def reserve(self, scalar: ScalarType, nbytes: int) -> Buffer | None:
        """Zeros, up to `nbytes`, whose unused part costs nothing, if the device has such a thing."""
        return None

    @abc.abstractmethod
    def copy_bytes(self, dst: Buffer, dst_offset: int, src: Buffer, src_offset: int, nbytes: int) -> None:
        """Copy between two different buffers of this device."""

    @abc.abstractmethod
    def holds_bytes(self, buffer: Buffer, offset: int, copy: Buffer) -> bool:
        """Whether the buffer has the bytes of `copy` at `offset`."""

    @abc.abstractmethod
    def target(self) -> Target:
        """What the device's code is compiled for."""

    @abc.abstractmethod
    def load(self, code: Code) -> Executable: ...

    @abc.abstractmethod
    def read(self, view: View) -> NDArray[Any]:
        """A C-contiguous copy of the view in host memory."""

    @abc.abstractmethod
    def write(self, view: View, data: NDArray[Any]) -> None:
        """Store host data, converted and broadcast."""

    @abc.abstractmethod
    def copy(self, dst: View, src: View) -> None:
        """Store `src`, converted and broadcast. It may overlap `dst`, or be on another device."""

    @abc.abstractmethod
    def add(self, dst: View, src: View) -> None:
        """Add `src` to `dst`. Where `dst` would be broadcast to match, it receives the sum."""

    @abc.abstractmethod
    def export(self, view: View) -> Any:
        """An object that shares the view's memory and has a `__dlpack__` method."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that was started on the device."""

    def peek(self, view: View) -> NDArray[Any]:
        """The view's values in host memory, read-only. Shared with the view if the device allows."""
        data = self.read(view)
        data.flags.writeable = False
        return data

    def dense(self, scalar: ScalarType, shape: tuple[int, ...], rank: int = 0, zero: bool = False) -> View:
        """A C-contiguous view of a new buffer."""
        size = scalar.numpy.itemsize
        buffer = self.allocate(scalar, math.prod(shape) * size, zero)
        return View(buffer, 0, shape, dense_strides(shape, size), rank)

    def dense_copy(self, view: View) -> View:
        copy = self.dense(view.buffer.scalar, view.shape, view.rank)
        self.copy(copy, view)
        return copy

    def is_usable(self) -> bool:
        """False if this process only inherited the device, by `fork`."""
        return True

    def __repr__(self) -> str:
        return f"<Device {self.name}>"


def convert(data: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Host data cast as a kernel would cast it. Returns `data` itself if it has that type already."""
    return data if data.dtype == dtype else _cast(data, dtype)


@in_default_environment
def _cast(data: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if data.dtype.kind != "f" or dtype.kind not in "iu":
            return data.astype(dtype)
        # Both limits are zero or a power of two, so f64 holds them exactly.
        limits, wide = np.iinfo(dtype), data.astype(np.float64)
        below, above = wide <= float(limits.min), wide >= float(limits.max + 1)
        result = np.where(below | above | np.isnan(wide), 0.0, wide).astype(dtype)
    result[below] = limits.min
    result[above] = limits.max
    return result


_default = "cpu"
_devices: dict[str, Device] = {}
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def get_device(name: str | Device | None = None) -> Device:
    """The device of that name, or the default one."""
    if name is None:
        return _open(_default)
    if isinstance(name, str):
        return _open(name)
    if isinstance(name, Device):
        return name
    raise TypeError(f'a device is named by a string such as "cpu" or "cuda:0", not by {name!r}')


def set_default_device(name: str | Device) -> None:
    """Choose where arrays are created when no device is named."""
    global _default
    _default = get_device(name).name


def cuda_name(ordinal: int) -> str:
    return f"cuda:{ordinal}" if ordinal else "cuda"


def available_names() -> list[str]:
    """The names of the devices that can be used, the CPU's first. It starts CUDA's driver, but no GPU."""
    try:
        from kerngrad.runtime.cuda.driver import count_devices, is_inherited

        return ["cpu", *map(cuda_name, range(0 if is_inherited() else count_devices()))]
    except DeviceError:
        return ["cpu"]


def devices_in_use() -> list[Device]:
    return [device for device in dict.fromkeys(_devices.values()) if device.is_usable()]


def _open(name: str) -> Device:
    if name not in _devices:
        with _lock:
            _devices[name] = _devices.get(name) or _create(name)
    return _devices[name]


def _create(name: str) -> Device:
    if name == "cpu":
        from kerngrad.runtime.cpu.device import CPU

        return CPU
    hint = "kg.devices() lists those that can be used."
    if not (parts := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name)):
        raise DeviceError(f"there is no device named {name!r}", hint=hint)
    if name != cuda_name(ordinal := int(parts[1] or 0)):
        return _open(cuda_name(ordinal))
    from kerngrad.runtime.cuda.device import CudaDevice
    from kerngrad.runtime.cuda.driver import count_devices

    if ordinal >= count_devices():
        raise DeviceError(f"there is no device {name!r}: CUDA sees {count_devices()} GPU(s)", hint=hint)
    return CudaDevice(ordinal)
