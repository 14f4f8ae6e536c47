"""The format of pickles. Users store them, so every later release must load what this module writes.

A pickle of kerngrad's data names this module and no other, so the rest can be renamed freely.
It calls one of four functions, whose names and parameters therefore never change:

    load_array(format, dict)    an array
    new(name, *args)            an instance of a class, whose attributes the pickle then restores
    call(name, *args)           what a function makes: a type, an error, a kernel, a `@kg.func`
    find(name)                  a built-in

A `name` is public, or is a key of `_INTERNAL`. The arguments are those of the object's own `__reduce__`, and
the attributes those of its `__getstate__`, so both are part of the format. Python pickles a plain function or
a class by its `__module__` and asks nobody, so that of the public ones is where users find them.

Format 1 of an array is a dict:

    dtype           the element type
    values, grad    for each leaf of that type, by its path of field names, a NumPy array. `grad` may be None
    device, layout, requires_grad
    block           only for an array that was live, a name for the open block. A reader may ignore it

Release 0.1.0 named each object by the module that defined it. `_OLD_MODULES` keeps those names loadable.
`tests/samples/` has pickles of everything that a release could store.
"""

import copyreg
import os
import sys
import warnings
import weakref
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import FunctionType
from typing import Any

from numpy.typing import NDArray

from kerngrad.arrays import conversions, layouts
from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import empty
from kerngrad.arrays.pytree import float_views
from kerngrad.interop import _Operation
from kerngrad.jit.kernel import Kernel, load_kernel
from kerngrad.language import function, gradient, types
from kerngrad.language.errors import DeviceError, DeviceMemoryError, Error, Frame, RankError
from kerngrad.language.intrinsics import Intrinsic
from kerngrad.language.neighbours import Table
from kerngrad.language.values import StructValue, TensorValue
from kerngrad.optim import SGD, Adam
from kerngrad.runtime import profiling, recorders, tracked, untracked
from kerngrad.runtime.devices import get_device
from kerngrad.runtime.monitor import Cause, Monitor, blocks
from kerngrad.spatial.hashgrid import HashGrid
from kerngrad.verification.plots import Jacobians

FORMAT = 1

_INTERNAL: dict[str, Any] = {
    # Types and values
    "scalar_named": types.scalar_named,
    "tensor_type": types.tensor_type,
    "load_struct": types.load_struct,
    "StructType": types.StructType,
    "StructType.pin": types.StructType.pin,
    "ArrayOf": types.ArrayOf,
    "TensorValue": TensorValue,
    "StructValue": StructValue,
    # Other data
    "SGD": SGD,
    "Adam": Adam,
    "Table": Table,
    "Jacobians": Jacobians,
    "Profile": profiling.Profile,
    "Times": profiling.Times,
    "_Span": profiling._Span,
    "Frame": Frame,
    "RankError": RankError,
    "DeviceMemoryError": DeviceMemoryError,
    # Code
    "load_function": function.load_function,
    "Gradient": gradient.Gradient,
    "_calling": gradient._calling,
    "load_kernel": load_kernel,
    "Kernel": Kernel,
    "Kernel.__get__": Kernel.__get__,
    "_Operation": _Operation,
}
"""What pickles refer to that has no public name. A key never changes, whatever its object is called now."""

_OLD_MODULES = {
    "array": "Array",
    "checking": "gradcheck",
    "controls": "accum_grad disable_grad enable_grad get_dual get_grad grad_enabled grad_suspended no_grad "
    "resume_grad set_grad suspend_grad zero_grad",
    "creation": "arange array asarray empty empty_like from_dlpack full full_like linspace ones ones_like "
    "zeros zeros_like",
    "custom_op": "CustomOp",
    "expressions": "",
    "expressions.elementwise": "map",
    "expressions.gathering": "gather scatter scatter_add",
    "frameworks": "_Operation jax_op torch_op",
    "fwdmode": "FwdMode",
    "hashgrid": "HashGrid",
    "jacobians": "jacobian jacobian_fd",
    "kernel": "Kernel kernel load_kernel",
    "language.errors": "DeviceMemoryError Frame",
    "language.function": "func load_function",
    "language.gradient": "Gradient _calling grad",
    "language.neighbours": "Table",
    "language.types": "ArrayOf StructType load_struct matrix scalar_named tensor_type vector",
    "language.values": "StructValue TensorValue struct",
    "plots": "Jacobians jacobian_plot",
    "profiling": "Profile Times _Span profile",
    "seeding": "seed",
    "sparse": "",
    "sparse.grid": "SparseGrid deactivate_all",
    "tape": "Tape",
    "transforms": "hvp",
}
"""The modules of kerngrad that pickles of 0.1.0 name, with the names in each. A package precedes its modules.

A built-in, or another name that is still defined where it was, needs no entry until it moves.
"""

_CLASSES = (
    *(types.DType, types.ArrayOf, TensorValue),
    *(SGD, Adam, HashGrid, Table, Jacobians),
    *(profiling.Profile, profiling.Times, profiling._Span, Error, Frame),
    *(Intrinsic, function.Function, Kernel, _Operation),
)
"""The classes whose instances are pickled by way of `new`, `call` or `find`."""

_by_name: dict[str, Any] = {}
_names: dict[int, str] = {}
"""The inverse of `_by_name`, by id, since types that differ may compare equal."""


def install(public: Mapping[str, Any]) -> None:
    """Make pickles use this format, and old ones load. The package calls this once, with its public names."""
    _by_name.update({**public, **_INTERNAL})
    _names.update({id(value): name for name, value in _by_name.items()})
    for value in public.values():
        if isinstance(value, FunctionType | type):
            value.__module__ = "kerngrad"
    # Methods rather than entries of `copyreg`, which subclasses do not inherit and a pickler may ignore.
    Array.__reduce__ = _reduce_array  # type: ignore[method-assign, assignment]
    for cls in _CLASSES:
        cls.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
    _provide_old_modules()


def _provide_old_modules() -> None:
    """Put each old module in `sys.modules`, or add the names that it has lost if it still exists.

    An unpickler that imports `kerngrad.kernel` imports the package first, which runs this, and then finds the
    module there. Were it loaded from a file or by a finder, Python would also bind it in the package, in
    place of the function `kg.kernel`.
    """
    for old, names in _OLD_MODULES.items():
        path = f"kerngrad.{old}"
        module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
        for name in names.split():
            vars(module).setdefault(name, find(name))


# Everything but arrays


def find(name: str) -> Any:
    """The object that pickles call `name`."""
    if name not in _by_name:
        raise ValueError(f"this pickle refers to `{name}`, which this kerngrad does not have: upgrade it")
    return _by_name[name]


def call(name: str, *args: Any) -> Any:
    """The result of the function or class that pickles call `name`."""
    return find(name)(*args)


def new(name: str, *args: Any) -> Any:
    """An instance of the class that pickles call `name`, made without `__init__`."""
    cls = find(name)
    return cls.__new__(cls, *args)


def _reduce(value: object, protocol: int) -> str | tuple[Any, ...]:
    """Python's own reduction of `value`, with its reference to kerngrad replaced by a name that lasts."""
    reduction = object.__reduce_ex__(value, max(protocol, 2))
    if isinstance(reduction, str):
        return (find, (_names[id(value)],)) if id(value) in _names else reduction
    maker, args, *state = reduction
    if maker is copyreg.__newobj__ and id(args[0]) in _names:  # type: ignore[attr-defined]
        return new, (_names[id(args[0])], *args[1:]), *state
    if id(maker) in _names:
        return call, (_names[id(maker)], *args), *state
    return reduction  # A user's subclass, which the pickle names in the user's module.


# Arrays

Leaves = dict[tuple[str, ...], NDArray[Any]]

_PICKLED = Cause(
    "this array was pickled while it carried a derivative, and a pickle holds only values",
    "Copy it with copy() or copy.deepcopy, or take kg.detach(...) of it for a constant.",
)
_block_names: weakref.WeakKeyDictionary[Monitor, str] = weakref.WeakKeyDictionary()


def _reduce_array(array: Array) -> tuple[Any, ...]:
    return load_array, (FORMAT, describe_array(array))


def describe_array(array: Array) -> dict[str, Any]:
    """The dict that a pickle holds for an array."""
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
    """A random name for the outermost open block, by which it recognises a live array that it has pickled."""
    chain = list(recorders.block_recorders())
    return _block_names.setdefault(chain[-1].monitor, os.urandom(16).hex()) if chain else ""


def load_array(version: int, stored: dict[str, Any]) -> Array:
    """The array that `describe_array` described, in format `version`."""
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
        untracked.fill(view, values[leaf.path])
        if stored["grad"] is not None:
            untracked.fill(view.on(tracked.gradient(view.buffer)), stored["grad"][leaf.path])
    for monitor in (each.monitor for each in blocks.open if "block" in stored):
        if _block_names.get(monitor) == stored["block"]:
            for view in float_views(array):
                monitor.lose(view.buffer, _PICKLED)
    return array


def _read(array: Array) -> Leaves:
    pairs = zip(array.dtype.leaves, array.views, strict=True)
    return {leaf.path: untracked.read(view) for leaf, view in pairs}


def _usable(device: str) -> str:
    """The name of the device to load an array on: its own, or with a warning the CPU."""
    try:
        return get_device(device).name
    except DeviceError as error:
        message = f"an array that was pickled on {device} is loaded on the CPU: {error.message}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return "cpu"
