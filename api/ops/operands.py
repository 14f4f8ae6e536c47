"""What may stand in an expression, and how it gets to the kernel."""

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays import hostdata
from kerngrad.arrays.array import Array, borrow, from_host, share
from kerngrad.arrays.pending import PendingArray
from kerngrad.language import types
from kerngrad.language.types import DType, ScalarType, StructType, TensorType
from kerngrad.language.values import StructValue, TensorValue, refuse_masked
from kerngrad.runtime import tracked
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.devices import get_device
from kerngrad.runtime.memory import Device
from kerngrad.runtime.overlap import overlap

OPERANDS = (Array, int, float, np.ndarray, np.number, np.bool_, TensorValue, StructValue, enum.Enum)


def device_of(values: Iterable[Any]) -> Device:
    """The device of the arrays among some values, or the default device if there are none."""
    device = None
    for value in values:
        if isinstance(value, Array):
            own = value._deferred.device if type(value) is PendingArray else value.views[0].buffer.device
            if device is not None and own is not device:
                raise ValueError(
                    f"one array is on {device.name} and another on {own.name}. "
                    "The arrays of an expression must be on one device: move one with to()."
                )
            device = own
    return device or get_device()


def constant(data: NDArray[Any], dtype: DType | None, device: Device) -> Array:
    """NumPy data as an array that is only read. `dtype` gives the form of an element, as in `share`."""
    data = hostdata.as_numpy(data)
    return borrow(data, dtype) if device is CPU else from_host(data, share(data, dtype).dtype, device)


def lined_up(values: list[Any], device: Device) -> list[Any]:
    """The values, with an array for each NumPy array.

    Beside an array of vectors or matrices, NumPy data means what it would beside that array's `numpy()`.
    """
    if not any(isinstance(value, np.ndarray) for value in values):
        return values
    dtypes = (value.dtype for value in values if isinstance(value, Array))
    like = next((dtype for dtype in dtypes if not isinstance(dtype, ScalarType)), None)
    return [_as_operand(value, like, device) if isinstance(value, np.ndarray) else value for value in values]


def _as_operand(data: NDArray[Any], like: DType | None, device: Device) -> Any:
    """NumPy data as a constant array, or a scalar, whose elements suit an array of `like`."""
    refuse_masked(data)
    if isinstance(like, StructType) and data.dtype.names:
        return constant(data, like.generic, device)
    if not data.ndim:
        hostdata.scalar_of(data.dtype)
        tracked.check_host_data(data)
        return data[()]
    if isinstance(like, TensorType):
        axes = len(like.shape)
        if data.shape[-axes:] == like.shape:
            return constant(data, like, device)
        if set(data.shape[-axes:]) != {1}:
            raise ValueError(
                f"beside an array of {like}, the last axes of NumPy data must be {like.shape}, or 1 for a "
                f"number, but its shape is {data.shape}. kg.array(data, dtype) says what its elements are."
            )
        data = data.reshape(data.shape[:-axes])
    return constant(data, None, device)


def as_matrices(data: NDArray[Any], device: Device) -> Array:
    """NumPy data as an operand of `@`: one vector, or an array of matrices."""
    shape = data.shape[-2:]
    return constant(
        data, types.matrix(shape) if shape[1:] else types.vector(*shape) if shape else None, device
    )


def holds_floats(value: Any) -> bool:
    """Whether a value is an array of floats, or of vectors or matrices of them."""
    return (
        isinstance(value, Array)
        and not isinstance(dtype := value.dtype, StructType)
        and dtype.leaves[0].scalar.kind == "f"
    )


def weakened(values: list[Any]) -> list[Any]:
    """The values, with Python ints made floats if any array holds floats.

    So `x * 2` and `x * 0.5` share code.
    """
    if int in map(type, values) and any(map(holds_floats, values)):
        return [float(value) if type(value) is int else value for value in values]
    return values


def copy_if_overlapping(target: Array, value: Any, same_index: bool = False) -> Any:
    """The value, or a copy if it is an array that a write to `target` could change.

    With `same_index`, each thread reads the value at the index that it writes, so the very same view is safe.
    The caller has evaluated the pending arrays that read the target.
    """
    if isinstance(value, Array) and type(value) is not PendingArray:
        for ours in value.views:
            for theirs in target.views:
                if overlap(ours, theirs) and not (same_index and ours.same_elements(theirs)):
                    return value.copy()
    return value
