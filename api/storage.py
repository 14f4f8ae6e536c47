"""The form in which an array is pickled. Users store these, so `load_array` keeps its name and its formats.

Format 1 is a dict:

    dtype           the element type
    values, grad    for each leaf of that type, by its path of field names, a NumPy array. `grad` may be None
    device, layout, requires_grad
    block           only for an array that was live, a name for the open block. A reader may ignore it
"""

import uuid
import warnings
import weakref
from typing import Any

from numpy.typing import NDArray

from kerngrad.arrays import conversions, layouts
from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import empty
from kerngrad.arrays.pytree import float_views
from kerngrad.language.errors import DeviceError
from kerngrad.runtime import recorders
from kerngrad.runtime.device import get_device
from kerngrad.runtime.monitor import Cause, Monitor, blocks

FORMAT = 1

Leaves = dict[tuple[str, ...], NDArray[Any]]

_PICKLED = Cause(
    "this array was pickled while it carried a derivative, and a pickle holds only values",
    "Copy it with copy() or copy.deepcopy, or take kg.detach(...) of it for a constant.",
)
_block_names: weakref.WeakKeyDictionary[Monitor, str] = weakref.WeakKeyDictionary()


def describe_array(array: Array) -> dict[str, Any]:
    has_gradient = any(view.buffer.grad is not None for view in array.views)
    return {
        "dtype": array.dtype,
        "values": _read(array),
        "grad": _read(array.grad) if has_gradient else None,
        "device": array.device,
        "layout": layouts.chosen(None, array.views),
        "requires_grad": array.requires_grad,
    } | ({"block": _name_of_block()} if conversions.is_live(array) else {})


def _name_of_block() -> str:
    return _block_names.setdefault(recorders.thread.recorder.monitor, uuid.uuid4().hex)


def load_array(version: int, stored: dict[str, Any]) -> Array:
    if version != FORMAT:
        raise ValueError(
            f"this array was pickled in format {version}, and this kerngrad reads up to {FORMAT}: upgrade it"
        )
    dtype, values = stored["dtype"], stored["values"]
    shapes = {
        data.shape[: data.ndim - len(leaf.shape)]
        for leaf in dtype.leaves
        if (data := values.get(leaf.path)) is not None
    }
    shape = shapes.pop() if shapes else ()
    expected = {leaf.path: (leaf.scalar.numpy.name, shape + leaf.shape) for leaf in dtype.leaves}
    if expected != {path: (data.dtype.name, data.shape) for path, data in values.items()}:
        fields = ", ".join(
            f"{'.'.join(path)}: {data.dtype}{list(data.shape)}" for path, data in values.items()
        )
        raise ValueError(f"struct {dtype} has changed since this array was pickled with the fields {fields}")
    with recorders.paused():
        array = empty(shape, dtype, _usable(stored["device"]), stored["requires_grad"], stored["layout"])
    for view, leaf in zip(array.views, dtype.leaves, strict=True):
        view.buffer.device.write(view, values[leaf.path])
        if stored["grad"] is not None:
            view.buffer.device.write(view.on(recorders.gradient(view.buffer)), stored["grad"][leaf.path])
    for monitor in (each.monitor for each in blocks.open if "block" in stored):
        if _block_names.get(monitor) == stored["block"]:
            for view in float_views(array):
                monitor.lose(view.buffer, _PICKLED)
    return array


def _read(array: Array) -> Leaves:
    pairs = zip(array.dtype.leaves, array.views, strict=True)
    return {leaf.path: view.buffer.device.read(view) for leaf, view in pairs}


def _usable(device: str) -> str:
    try:
        return get_device(device).name
    except DeviceError as error:
        message = f"an array that was pickled on {device} is loaded on the CPU: {error.message}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return "cpu"
