"""Python and NumPy data on its way into and out of arrays.

An array keeps one NumPy-like block per leaf of its element type, so data is split up that way here.
"""

import enum
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.language import types, values
from kerngrad.language.types import ArrayBase, DType, EnumType, Leaf, ScalarType, StructType, TensorType
from kerngrad.language.values import StructValue, TensorValue
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.casts import convert

_PYTHON_INTEGERS = frozenset({bool, int, range})
_PYTHON_NUMBERS = _PYTHON_INTEGERS | {float}
_TYPED = (StructValue, TensorValue, ArrayBase)
_MAX_NESTING = 40
_WAYS_TO_FIT = "choose a wider dtype, or cast the data with astype"


def examples_by_type(data: Any) -> dict[type, Any]:
    """One example of each class of item in nested lists and tuples, of which none may be masked."""
    if not isinstance(data, list | tuple):
        return {type(data): data}
    examples: dict[type, Any] = {}
    level = data
    for _ in range(_MAX_NESTING):
        found = dict(zip(map(type, level), level, strict=True))
        items = {cls: item for cls, item in found.items() if not issubclass(cls, list | tuple)}
        for item in items.values():
            values.refuse_masked(item)
        examples |= items
        if len(items) == len(found):
            return examples
        level = [part for item in level if isinstance(item, list | tuple) for part in item]
    raise ValueError("the data is nested too deeply to be an array")


def holds_arrays(data: Any) -> bool:
    """Whether this is a list with kerngrad arrays in it, whose derivatives NumPy would drop."""
    return isinstance(data, list | tuple) and any(
        issubclass(cls, ArrayBase) for cls in examples_by_type(data)
    )


def scalar_of(dtype: np.dtype[Any]) -> ScalarType:
    """The scalar type for a NumPy dtype in this machine's byte order."""
    if not dtype.isnative:
        raise TypeError(
            f"the data's byte order ({dtype.str}) is not this machine's; kg.array(data) makes a copy that is"
        )
    if dtype.names is not None:
        raise TypeError("structured NumPy data needs a @kg.struct class as its element type")
    try:
        return types.as_scalar(dtype)
    except TypeError:
        raise TypeError(
            f"arrays hold f32, f64, integers or booleans, not {dtype}; convert the data first"
        ) from None


def infer_dtype(data: Any) -> DType:
    """The element type of data that was given without one."""
    examples = examples_by_type(data)
    if examples.keys() <= _PYTHON_NUMBERS:
        if float in examples or not examples:
            return types.resolve(types.unpinned)
        return types.bool_ if examples.keys() == {bool} else types.i32
    if any(issubclass(cls, _TYPED) for cls in examples):
        return _joined_dtype(list(_items(data)))
    if (
        len(examples) == 1
        and issubclass(cls := next(iter(examples)), enum.Enum)
        and not issubclass(cls, int | float)
    ):
        return types.as_dtype(cls)
    return scalar_of(as_numpy(data).dtype.newbyteorder("="))


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, list | tuple):
        for part in data:
            yield from _items(part)
    else:
        yield data


def _joined_dtype(items: list[Any]) -> DType:
    """The element type that holds all of these items, of which some have a kerngrad type."""
    typed: list[Any] = [x for x in items if isinstance(x, _TYPED)]
    found = (x._dtype if isinstance(x, StructValue) else x.dtype for x in typed)
    dtypes = [types.resolve(types.as_dtype(dtype)) for dtype in dict.fromkeys(found)]
    if structs := [dtype for dtype in dtypes if isinstance(dtype, StructType)]:
        return max(structs, key=lambda dtype: record_dtype(dtype).itemsize)
    scalars = [dtype.leaves[0].scalar for dtype in dtypes]
    scalars += [infer_dtype(x).leaves[0].scalar for x in items if isinstance(x, np.ndarray | np.generic)]
    if floats := [scalar for scalar in scalars if scalar.kind == "f"]:
        scalar = max(floats, key=lambda scalar: scalar.bits)
    elif any(type(x) is float for x in items):
        scalar = types.resolve(types.unpinned).leaves[0].scalar
    elif set(scalars) == {types.bool_} and any(type(x) is int for x in items):
        scalar = types.i32
    else:
        scalar = scalar_of(np.result_type(*{scalar.numpy for scalar in scalars}))
    return next((dtype.of(scalar) for dtype in dtypes if isinstance(dtype, TensorType)), scalar)


def as_numpy(data: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """`np.asarray`, which refuses masked arrays and has a clearer word on ragged lists."""
    values.refuse_masked(data)
    try:
        return np.asarray(data, dtype)
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise ValueError("the data is ragged: its rows do not all have the same length") from None
        raise


def shape_of(data: Any) -> tuple[int, ...]:
    """The shape of host data, in which there may be live arrays."""
    with recorders.paused():
        return as_numpy(data).shape


def check_range(data: NDArray[Any], scalar: ScalarType) -> None:
    """Refuse numbers that, without their fractions, are not values of an integer type."""
    if data.size and not np.can_cast(data.dtype, scalar.numpy):
        for extreme in (data.min(), data.max()):
            if not np.isfinite(extreme) or not scalar.holds(int(extreme)):
                raise ValueError(f"{extreme} does not fit in {scalar}; {_WAYS_TO_FIT}")


def split(data: Any, dtype: DType, cast: bool) -> list[NDArray[Any]]:
    """The data of each leaf of `dtype`, in the leaf's scalar type, with shapes unchecked.

    Without `cast`, a float becomes an integer only if it is one already.
    """
    if isinstance(dtype, EnumType) and any(issubclass(cls, enum.Enum) for cls in examples_by_type(data)):
        return _struct_values(data, dtype)
    if type(data) in (int, float) and not isinstance(dtype, StructType):
        return [_number(data, data == 0 and str(data), dtype.leaves[0].scalar.name, cast)]
    if not isinstance(dtype, StructType):
        return [_numbers(data, dtype.leaves[0].scalar, cast)]
    values.refuse_masked(data)
    if isinstance(data, int | float | np.number | np.bool_):
        parts: list[Any] = [data] * len(dtype.leaves)
    elif isinstance(data, np.ndarray | np.void) and data.dtype.names is not None:
        parts = [field(np.asarray(data), leaf, dtype) for leaf in dtype.leaves]
    else:
        parts = _struct_values(data, dtype)
    return [_numbers(part, leaf.scalar, cast) for part, leaf in zip(parts, dtype.leaves, strict=True)]


@functools.lru_cache(maxsize=256, typed=True)
def _number(number: float, zero: object, scalar: str, cast: bool) -> NDArray[Any]:
    """`_numbers` for one number, memoized since fills repeat the same few. `zero` tells 0.0 from -0.0."""
    data = _numbers(number, types.SCALARS[scalar], cast)
    data.flags.writeable = False
    return data


def _numbers(data: Any, scalar: ScalarType, cast: bool) -> NDArray[Any]:
    """Host data as a NumPy array of one scalar type. It refuses what does not fit."""
    classes = examples_by_type(data).keys()
    if isinstance(data, np.ndarray):
        tracked.check_host_data(data)
    try:
        if scalar.kind in "iu" and classes <= _PYTHON_INTEGERS:
            return as_numpy(data, scalar.numpy)
        array = as_numpy(data, types.f64.numpy if classes <= _PYTHON_NUMBERS else None)
    except OverflowError:
        extremes = np.array(data, object).ravel()
        worst = min(extremes) if min(extremes) < scalar.limits[0] else max(extremes)
        raise ValueError(f"{worst} does not fit in {scalar}; choose a wider dtype") from None
    if array.dtype.kind not in "fiub":
        found = array.dtype if isinstance(data, np.ndarray) else ", ".join(cls.__name__ for cls in classes)
        raise TypeError(f"an array of {scalar} takes real numbers, not {found}")
    result = convert(array, scalar.numpy)
    if not cast and array.dtype.kind == "f" and scalar.kind in "iu" and (result != array).any():
        raise TypeError(
            f"{array[result != array][0]} does not convert to {scalar} by itself; "
            f"cast the data, as kg.array(data, dtype=kg.{scalar}) does"
        )
    if scalar.kind in "iu":
        check_range(array, scalar)
    return result


def _struct_values(data: Any, dtype: DType) -> list[NDArray[Any]]:
    """The leaves of a struct value or a member of an enumeration, or of nested lists of them."""
    objects = as_numpy(data, np.dtype(object))
    rows = [values.to_leaves(item, dtype) for item in objects.flat]
    return [
        np.array([row[k] for row in rows], leaf.scalar.numpy).reshape(objects.shape + leaf.shape)
        for k, leaf in enumerate(dtype.leaves)
    ]


def field(data: NDArray[Any], leaf: Leaf, dtype: DType) -> NDArray[Any]:
    """The part of a structured NumPy array that holds one leaf of a struct."""
    part = data
    for name in leaf.path:
        if name not in (part.dtype.names or ()):
            raise TypeError(f"the data has no field {'.'.join(leaf.path)!r}, which {dtype} needs")
        part = part[name]
    if part.shape != data.shape + leaf.shape:
        found = part.shape[data.ndim :]
        raise ValueError(f"field {'.'.join(leaf.path)!r} has shape {found}, but {dtype} needs {leaf.shape}")
    return part


def outer_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """What is left of the first leaf's shape once its trailing axes are folded into components."""
    components = dtype.leaves[0].shape
    rank = len(shape) - len(components)
    if shape == (0,):  # An empty list has no rows to show their length.
        return shape
    if rank < 0 or shape[rank:] != components:
        wanted = ", ".join(["...", *map(str, components)])
        raise ValueError(f"an array of {dtype} needs data of shape ({wanted}), not {shape}")
    return shape[:rank]


def record_dtype(dtype: Any) -> np.dtype[Any]:
    """The NumPy dtype of one element; for a struct, a structured one."""
    if isinstance(dtype, StructType):
        return np.dtype([(name, record_dtype(part)) for name, part in dtype.fields.items()], align=True)
    if isinstance(dtype, TensorType):
        return np.dtype((dtype.scalar.numpy, dtype.shape))
    return types.as_scalar(dtype).numpy
