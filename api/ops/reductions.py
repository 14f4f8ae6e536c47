"""Sums, means, extremes and products of matrices, along the axes of an array."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.indexing import Shape, check_extents
from kerngrad.language import intrinsics, types
from kerngrad.language.library import numbers
from kerngrad.language.library.declare import Numbers, builtin
from kerngrad.language.types import DType, StructType, TensorType
from kerngrad.ops.broadcasting import Axes, broadcast
from kerngrad.ops.launching import Along, Whole, additions, launch, subscript

_FAN_IN = 64
"""How many candidates for an extreme one thread compares."""


def sum(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The sum along some axes. Integers and booleans are summed in 64 bits, unless in a struct."""
    dtype, scalar = x.dtype, x.dtype.leaves[0].scalar
    if not isinstance(dtype, StructType) and scalar.kind != "f" and scalar.bits < 64:
        dtype = dtype.of(types.i64) if isinstance(dtype, TensorType) else types.i64
    return _totals("sum", additions("{total}", "{x}", dtype), {"x": x}, dtype, axis, keepdims)


def mean(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    count = math.prod([x.shape[n] for n in _axes(axis, x.shape)])
    result: Array = sum(x, axis, keepdims=keepdims) / count
    return result


def _test(test: Any, x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """`any` or `all` along some axes, and over every component of the elements."""
    decisive = test is numbers.any
    code, operands = "{total} += test({x}) == decisive", {"x": x, "test": test, "decisive": decisive}
    counts = _totals(test.name, code, operands, types.i64, axis, keepdims)
    result: Array = counts != 0 if decisive else counts == 0
    return result


def _totals(name: str, code: str, operands: dict[str, Any], dtype: DType, axis: Any, keepdims: bool) -> Array:
    """Launch code that adds each element of `x` to `total`, a new array without the reduced axes."""
    x = operands["x"]
    axes = _axes(axis, x.shape)
    kept = [n for n in range(len(x.shape)) if n not in axes]
    total = allocate(tuple([x.shape[n] for n in kept]), dtype, x.views[0].buffer.device, zero=True)
    launch(name, code, {**operands, "total": Along(total, kept)}, x.shape)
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
    rank, groups = len(x.shape), -(-x.shape[axis] // _FAN_IN)
    shape = (*x.shape[:axis], groups, *x.shape[axis + 1 :])
    result = allocate(shape, x.dtype, x.views[0].buffer.device, zero=False)
    other = ", ".join("k" if n == axis else f"i{n}" for n in range(rank))
    code = (
        f"best = x[{subscript(range(rank))}]\n"
        f"for k in range(i{axis} + groups, x.shape[{axis}], groups):\n"
        f"    best = choose(best, x[{other}])\n"
        "{result} = best"
    )
    operands = {"x": Whole(x), "choose": choose, "groups": groups, "result": result}
    launch(name, code, operands, shape, fixed=rank, checked=False)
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


def matrix_product(left: Array, right: Array, dtype: DType) -> Array:
    """`left @ right` for arrays of numbers, as NumPy has it."""
    rows, columns = left.shape[-2:-1], right.shape[-1:] if len(right.shape) > 1 else ()
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-1 - len(columns)]:
        raise ValueError(f"the shapes do not match for `@`: {left.shape} and {right.shape}")
    batch = broadcast([left.shape[:-2], right.shape[:-2]])
    check_extents(batch + rows + columns)
    total = allocate(batch + rows + columns, dtype, left.views[0].buffer.device, zero=True)
    # With the columns last, `right` and `total` are both read along their rows.
    shape = (*batch, *rows, left.shape[-1], *columns)
    inner = len(batch) + len(rows)
    batches = range(len(batch) - len(right.shape[:-2]), len(batch))
    operands = {
        "left": Along(left, range(inner + 1 - len(left.shape), inner + 1)),
        "right": Along(right, [*batches, *range(inner, len(shape))]),
        "total": Along(total, [n for n in range(len(shape)) if n != inner]),
    }
    launch("matmul", "{total} += {left} * {right}", operands, shape)
    return total


BY_BUILTIN: dict[object, Callable[..., Array]] = {
    numbers.sum: sum,
    numbers.mean: mean,
    numbers.any: functools.partial(_test, numbers.any),
    numbers.all: functools.partial(_test, numbers.all),
    intrinsics.min: functools.partial(_extreme, "min", _lesser),
    intrinsics.max: functools.partial(_extreme, "max", _greater),
}
"""The reduction that each built-in makes of one array. In a kernel it reduces the components of one value."""
