"""Sums, means and extremes along the axes of an array. Each computes the pending array that it reduces."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.indexing import Shape
from kerngrad.language import intrinsics, types
from kerngrad.language.library import numbers
from kerngrad.language.library.declare import Numbers, builtin
from kerngrad.language.types import DType, StructType, TensorType
from kerngrad.ops import fusion
from kerngrad.ops.broadcasting import Axes
from kerngrad.ops.fusion import term_of
from kerngrad.ops.launching import STORE, Along, Node, Space, Whole, operation
from kerngrad.ops.operands import device_of
from kerngrad.protocol.expressions import Accumulate, Call, Fold, Operator, Subscript

_FAN_IN, _STREAMS, _CACHED = 64, 16, 1 << 17
"""How many candidates for an extreme one thread compares.

Each is a stream for the CPU to prefetch, so there are fewer along an axis that is too long for the cache.
"""

_ACCUMULATE = operation("sum", Accumulate(), ("total", "x"))
_TEST = operation("test", Call((None,)), ("function", "x"))
_EQUAL = operation("equal", Operator("=="), ("left", "right"))


def sum(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The sum along some axes. Integers and booleans are summed in 64 bits, unless in a struct."""
    dtype, scalar = x.dtype, x.dtype.leaves[0].scalar
    if not isinstance(dtype, StructType) and scalar.kind != "f" and scalar.bits < 64:
        dtype = dtype.of(types.i64) if isinstance(dtype, TensorType) else types.i64
    return _totals("sum", x, term_of(x, x.shape), dtype, axis, keepdims)


def mean(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    count = math.prod([x.shape[n] for n in _axes(axis, x.shape)])
    result: Array = sum(x, axis, keepdims=keepdims) / count
    return result


def _test(test: Any, x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """`any` or `all` along some axes, and over every component of the elements."""
    decisive = test is numbers.any
    decides = Node(_EQUAL, Node(_TEST, test, term_of(x, x.shape)), decisive)
    counts = _totals(test.name, x, decides, types.i64, axis, keepdims)
    result: Array = counts != 0 if decisive else counts == 0
    return result


def _totals(name: str, x: Array, term: Any, dtype: DType, axis: Any, keepdims: bool) -> Array:
    """The sums of a term that has the shape of `x`, in a new array without the reduced axes."""
    axes = _axes(axis, x.shape)
    kept = [n for n in range(len(x.shape)) if n not in axes]
    total = allocate(tuple([x.shape[n] for n in kept]), dtype, device_of((x,)), zero=True)
    fusion.launch(name, (Node(_ACCUMULATE, Along(total, kept), term),), x.shape)
    return total.reshape(_reduced(x.shape, axes, keepdims)) if keepdims else total


@builtin
def _lesser(best: Numbers, other: Numbers) -> Any:
    return intrinsics.where((other < best) | (other != other), other, best)


@builtin
def _greater(best: Numbers, other: Numbers) -> Any:
    return intrinsics.where((other > best) | (other != other), other, best)


def _extreme(name: str, choose: Any, x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The minimum or maximum along some axes, of each component by itself. As in NumPy, NaN wins."""
    if isinstance(x.dtype, StructType):
        raise TypeError(
            f"kg.{name} takes numbers, vectors and matrices, not {x.dtype}; use one of its fields"
        )
    axes, result = _axes(axis, x.shape), x
    if any(x.shape[n] == 0 for n in axes):
        raise ValueError(f"kg.{name} needs at least one element, but the array has shape {x.shape}")
    for n in axes:
        result = _shortened(name, choose, result, n)
        while result.shape[n] > 1:
            result = _shortened(name, choose, result, n)
    return (result if axes else x.copy()).reshape(_reduced(x.shape, axes, keepdims))


def _shortened(name: str, choose: Any, x: Array, axis: int) -> Array:
    """One level of a tree reduction: the best of each group of elements along an axis.

    An atomic would make the threads take turns.
    """
    rank, groups = len(x.shape), -(-x.shape[axis] // (_FAN_IN if x.shape[axis] <= _CACHED else _STREAMS))
    shape = (*x.shape[:axis], groups, *x.shape[axis + 1 :])
    result = allocate(shape, x.dtype, device_of((x,)), zero=False)
    fold = operation(name, Fold(axis), ("x", "choose", "groups", "extent"))
    best = Node(fold, term_of(x, x.shape), choose, groups, x.shape[axis])
    element = Node(operation(name, Subscript(tuple(range(rank))), ("result",)), Whole(result))
    if 0 not in shape:
        fusion.launch(name, (Node(STORE, element, best),), Space(x.shape, rank, shape, checked=False))
    return result


def _axes(axis: Any, shape: Shape) -> Axes:
    """Check an `axis` argument, and return its axes, sorted and not negative."""
    rank = len(shape)
    if axis is None:
        return tuple(range(rank))
    try:
        given = [operator.index(n) for n in (axis if isinstance(axis, tuple | list) else [axis])]
    except TypeError:
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}") from None
    for n in given:
        if not -rank <= n < rank:
            raise ValueError(f"an array of shape {shape} has no axis {n}")
    if len(axes := {n % rank for n in given}) < len(given):
        raise ValueError(f"axis {axis} names an axis twice")
    return tuple(sorted(axes))


def _reduced(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    """The shape of a reduction's result."""
    return tuple([1 if n in axes else extent for n, extent in enumerate(shape) if keepdims or n not in axes])


BY_BUILTIN: dict[object, Callable[..., Array]] = {
    numbers.sum: sum,
    numbers.mean: mean,
    numbers.any: functools.partial(_test, numbers.any),
    numbers.all: functools.partial(_test, numbers.all),
    intrinsics.min: functools.partial(_extreme, "min", _lesser),
    intrinsics.max: functools.partial(_extreme, "max", _greater),
}
"""The reduction that each built-in makes of one array. In a kernel it reduces the components of one value."""
