"""Reading and writing the elements that an array of indices picks."""

from typing import Any

import numpy as np

from kerngrad.arrays import hostdata
from kerngrad.arrays.array import Array, allocate, check_fit, check_writable
from kerngrad.arrays.indexing import Shape, check_extents
from kerngrad.language.types import StructType
from kerngrad.language.values import StructValue, TensorValue
from kerngrad.ops.broadcasting import check_stretches
from kerngrad.ops.launching import Along, Whole, additions, launch, subscript
from kerngrad.ops.operands import constant, copy_if_overlapping, device_of
from kerngrad.runtime.memory import Device


def gather(source: Any, index: Any) -> Array:
    """A new array with `source[i]` for each `i` in `index`. Differentiable.

    An integer picks along the first axis, and a vector of integers along as many as it has components. The
    result has the shape of `index`, and then the axes that were not picked along.
    """
    device = device_of((source, index))
    if isinstance(source, np.ndarray):
        source = constant(source, None, device)
    elif not isinstance(source, Array):
        raise TypeError(f"the source must be a kg.Array or a NumPy array, not a {type(source).__name__}")
    index = _indices(index, device)
    shape = _shape_of_picks(source, index)
    result = allocate(shape, source.dtype, device, zero=False)
    _launch("gather", "{result} = PICKED", "source", source, index, {"result": result}, shape)
    return result


def scatter(target: Array, values: Any, index: Any) -> None:
    """Stores `values` in the places that `kg.gather(target, index)` reads. Differentiable.

    The values broadcast to the shape of that. Where indices repeat, each scalar takes one of its values.
    """
    _write("scatter", target, values, index)


def scatter_add(target: Array, values: Any, index: Any) -> None:
    """As `kg.scatter`, but adds the values, all of them where indices repeat. Structs add field by field."""
    _write("scatter_add", target, values, index)


def _write(name: str, target: Array, values: Any, index: Any) -> None:
    """Check the arguments of `scatter` or `scatter_add`, and launch it."""
    if not isinstance(target, Array):
        raise TypeError(f"the target must be a kg.Array, not a {type(target).__name__}")
    for view in target.views:
        check_writable(view)
    device = device_of((target, values, index))
    index = _indices(index, device)
    shape = _shape_of_picks(target, index)
    if not isinstance(values, Array):
        is_one = isinstance(values, int | float | np.generic | TensorValue | StructValue)
        data, values = values, allocate(() if is_one else shape, target.dtype, device, zero=False)
        values.assign(data)
    check_stretches(values.shape, shape)
    _check_structs(values, target)
    check_fit(values, target.dtype)
    code = "PICKED = {values}" if name == "scatter" else additions("PICKED", "{values}", target.dtype)
    operands = {"values": copy_if_overlapping(target, values)}
    _launch(name, code, "target", target, copy_if_overlapping(target, index), operands, shape)


def _check_structs(values: Array, target: Array) -> None:
    """Raise unless the values and the target hold the same struct, or neither holds one.

    The compiler checks the other types, but code that goes field by field would take any struct with those
    fields.
    """
    ours, theirs = (
        x.dtype.generic.key if isinstance(x.dtype, StructType) else None for x in (values, target)
    )
    if ours != theirs:
        raise TypeError(f"an array of {values.dtype} does not convert to {target.dtype}")


def _launch(
    name: str, code: str, role: str, array: Array, index: Array, operands: dict[str, Any], shape: Shape
) -> None:
    """Launch code in which `PICKED` stands for the element of `array` that `index` picks.

    Errors call that array by its `role`.
    """
    rest = range(len(index.shape), len(shape))
    picked = f"{role}[{{index}}]"
    if rest:  # A row is checked by itself, so that an error shows only the index that the user gave.
        code, picked = f"row = {picked}\n{code}", f"row[{subscript(rest)}]"
    operands = {role: Whole(array), "index": Along(index, range(len(index.shape))), **operands}
    launch(name, code.replace("PICKED", picked), operands, shape, len(rest))


def _indices(index: Any, device: Device) -> Array:
    """Check an `index` argument, and return it as an array."""
    if hostdata.holds_arrays(index):
        raise TypeError("the index must be one array; for several axes, give an array of integer vectors")
    if not isinstance(index, Array):
        data = hostdata.as_numpy(index)
        is_empty_list = isinstance(index, list | tuple) and not data.size
        index = constant(data.astype(np.int64) if is_empty_list else data, None, device)
    leaf = index.dtype.leaves[0]
    if leaf.path or leaf.scalar.kind not in "iu" or len(leaf.shape) > 1:
        raise TypeError(f"the index must hold integers or vectors of integers, not {index.dtype}")
    result: Array = index
    return result


def _shape_of_picks(array: Array, index: Array) -> Shape:
    """The shape of `gather(array, index)`."""
    if (axes := index.dtype.size) > len(array.shape):
        raise ValueError(f"an array of shape {array.shape} has too few axes for an index of {index.dtype}")
    check_extents(shape := index.shape + array.shape[axes:])
    return shape
