"""Reading and writing the elements that an array of indices picks."""

from typing import Any

import numpy as np

from kerngrad.arrays import hostdata
from kerngrad.arrays.array import Array, allocate, check_fit, check_writable
from kerngrad.arrays.indexing import Shape, check_extents
from kerngrad.language.types import StructType
from kerngrad.language.values import StructValue, TensorValue
from kerngrad.ops import fusion
from kerngrad.ops.broadcasting import check_stretches
from kerngrad.ops.fusion import term_of
from kerngrad.ops.launching import STORE, Along, Node, Space, Whole, operation
from kerngrad.ops.operands import constant, copy_if_overlapping, device_of
from kerngrad.protocol.expressions import Accumulate, Subscript, Write
from kerngrad.runtime import deferred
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
    picked = _picked("source", source, index, shape)
    fusion.launch("gather", (Node(STORE, result, picked),), Space(shape, len(shape) - len(index.shape)))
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
    for view in target.views:
        deferred.before_change(view.buffer)
    picked = _picked("target", target, copy_if_overlapping(target, index), shape)
    write = operation(name, Write() if name == "scatter" else Accumulate(), ("target", "values"))
    node = Node(write, picked, copy_if_overlapping(target, term_of(values, shape)))
    fusion.launch(name, (node,), Space(shape, len(shape) - len(index.shape)))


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


def _picked(role: str, array: Array, index: Array, shape: Shape) -> Node:
    """The node for the element of `array` that `index` picks. Errors call that array by its `role`."""
    rest = tuple(range(len(index.shape), len(shape)))
    term = Along(index, range(len(index.shape))) if rest else term_of(index, shape)
    return Node(operation("subscript", Subscript(rest), (role, "index")), Whole(array), term)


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
