"""Vectors, matrices, quaternions and structs on the host, as launch arguments, captures and fill values.

A value of an unpinned type keeps f64 components, so that it loses nothing if a launch runs in f64.
"""

from __future__ import annotations

import copy
import enum
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from kerngrad.language import annotations as annotation_text
from kerngrad.language import types
from kerngrad.language.errors import GradientError
from kerngrad.language.types import ArrayOf, DType, EnumType, ScalarType, StructType, TensorType

AXES = {"x": 0, "y": 1, "z": 2, "w": 3}


def swizzle(dtype: object, name: str) -> list[int] | None:
    """The components of a vector that an attribute such as `zx` names, or None if it is no such name."""
    axes = [AXES.get(letter, sys.maxsize) for letter in name]
    is_vector = isinstance(dtype, TensorType) and len(dtype.shape) == 1 and max(axes, default=0) < dtype.size
    return axes if is_vector and 0 < len(axes) <= len(AXES) else None


def storage(scalar: ScalarType) -> np.dtype[Any]:
    """The NumPy type in which the host keeps scalars of this type."""
    return types.f64.numpy if scalar is types.unpinned else scalar.numpy


def refuse_masked(data: object) -> None:
    """Raise TypeError for a masked array, since a conversion would take masked entries for data."""
    # NumPy imports the module on first use, and until then there are no such arrays.
    if isinstance(data, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(
            "a masked array would lose its mask; pass data.filled(value) or data.compressed() instead"
        )


def _require_constant(data: object, depth: int = 3) -> None:
    """Refuse `data` that holds an array with a derivative, which NumPy would read as plain numbers.

    Lists are searched to `depth`, since no value takes deeper ones.
    """
    refuse_masked(data)
    if isinstance(data, list | tuple):
        for part in data if depth else ():
            _require_constant(part, depth - 1)
    elif isinstance(data, types.ArrayBase) and data._carries_a_derivative():
        raise GradientError(
            "a value on the host cannot hold the derivative of this array, which would be lost",
            hint="Join arrays with kg.array([...]), or pass the array itself to the kernel. "
            "For a constant, call .item() or .numpy(), or take kg.detach(...).",
        )


def checked(data: object, scalar: ScalarType) -> NDArray[Any]:
    """A copy of numeric `data` as `scalar`s, refusing what a store in a kernel would refuse."""
    _require_constant(data)
    array = np.asarray(data)
    if array.dtype.kind == "O" and all(isinstance(item, int) for item in array.flat):
        kind = "i"  # integers too large for NumPy
    elif (kind := array.dtype.kind) not in "fiub":
        raise TypeError(f"expected numbers, not {type(data).__name__}")
    if scalar.kind != "f" and array.size:
        if kind == "f":
            raise TypeError(f"a float does not convert to {scalar} by itself; cast it with int()")
        for extreme in (int(array.min()), int(array.max())):
            if not scalar.holds(extreme):
                raise ValueError(f"{extreme} does not fit in {scalar}")
    with np.errstate(over="ignore"):
        return array.astype(storage(scalar))


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: TensorValue, other: Any) -> Any:
        if not isinstance(other, TensorValue | int | float | np.generic):
            return NotImplemented
        return elementwise(operation, *((other, self) if reflected else (self, other)))

    return method


class TensorValue:
    """A vector, a matrix or a quaternion."""

    __slots__ = ("data", "dtype")
    __array_priority__ = 1.0

    def __init__(self, dtype: TensorType, data: NDArray[Any]) -> None:
        self.dtype: TensorType = dtype
        self.data: NDArray[Any] = data

    @staticmethod
    def build(dtype: TensorType, parts: Sequence[Any]) -> TensorValue:
        """A value from its components, from shorter vectors or rows, from one number, or from none."""
        _require_constant(parts)
        items = [item for part in parts for item in np.asarray(part, dtype=object).flat]
        if not parts or (len(parts) == 1 and np.ndim(parts[0]) == 0):
            items = (items or [0]) * dtype.size
        if len(items) != dtype.size:
            raise TypeError(f"{dtype} has {dtype.size} components, but {len(items)} were given")
        data = np.array([dtype.scalar(item) for item in items], storage(dtype.scalar))
        return TensorValue(dtype, data.reshape(dtype.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dtype.shape

    @property
    def T(self) -> Any:
        """The transpose of a matrix."""
        return wrap(self.data.T.copy(), self.dtype.scalar)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.data, dtype=dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return wrap(np.array(self.data[index]), self.dtype.scalar)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.data[index] = checked(value, self.dtype.scalar)

    def _axis(self, name: str) -> int | list[int]:
        if (axes := swizzle(self.dtype, name)) is None:
            raise AttributeError(f"{self.dtype} has no component {name!r}")
        return axes if axes[1:] else axes[0]

    def __getattr__(self, name: str) -> Any:
        if not AXES.keys() >= set(name):
            raise AttributeError(name)
        return self[self._axis(name)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        elif len(set(name)) < len(name) and swizzle(self.dtype, name):
            raise AttributeError(f"{name!r} names a component twice, so it cannot be assigned")
        else:
            self[self._axis(name)] = value

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, TensorValue):
            return NotImplemented
        return np.array_equal(self.data, other.data)

    def __repr__(self) -> str:
        return f"{self.dtype}({', '.join(map(str, self.data.flat))})"

    def __neg__(self) -> Any:
        return elementwise(np.negative, self)

    def __pos__(self) -> TensorValue:
        return copy.deepcopy(self)

    def __abs__(self) -> Any:
        return elementwise(np.abs, self)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, TensorValue):
            if "matrix" in (self.dtype.kind, other.dtype.kind):
                raise TypeError("* is ambiguous on matrices; use @ for the matrix product, or kg.cw_mul")
            if self.dtype.kind == other.dtype.kind == "quat":
                (*u, a), (*v, b) = self.data, other.data
                axis = a * np.array(v) + b * np.array(u) + np.cross(u, v)
                return self.dtype(axis, a * b - np.dot(u, v))
        return self.__rmul__(other)

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, TensorValue):
            return NotImplemented
        return wrap(np.asarray(self.data @ other.data), self.dtype.scalar)

    __add__, __radd__ = _arithmetic(np.add), _arithmetic(np.add, True)
    __sub__, __rsub__ = _arithmetic(np.subtract), _arithmetic(np.subtract, True)
    __truediv__, __rtruediv__ = _arithmetic(np.divide), _arithmetic(np.divide, True)
    __floordiv__, __rfloordiv__ = _arithmetic(np.floor_divide), _arithmetic(np.floor_divide, True)
    __mod__, __rmod__ = _arithmetic(np.mod), _arithmetic(np.mod, True)
    __pow__, __rpow__ = _arithmetic(np.power), _arithmetic(np.power, True)
    __rmul__ = _arithmetic(np.multiply, True)


TensorType.make_value = TensorValue.build


def wrap(data: NDArray[Any], like: ScalarType) -> Any:
    """A number, vector or matrix for NumPy `data`, with components of type `like` if `data` fits that."""
    scalar = like if storage(like) == data.dtype else types.as_scalar(data.dtype)
    if data.ndim == 0:
        return data.item() if scalar in (types.unpinned, types.i32, types.bool_) else data[()]
    return TensorValue(types.tensor_type("vector" if data.ndim == 1 else "matrix", data.shape, scalar), data)


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a NumPy function to numbers, or to each component of vectors and matrices."""
    with np.errstate(all="ignore"):
        data = np.asarray(function(*(x.data if isinstance(x, TensorValue) else x for x in operands)))
    tensors = [x.dtype for x in operands if isinstance(x, TensorValue)]
    if not tensors:
        return data.item() if all(type(x) in (float, int, bool) for x in operands) else data[()]
    floats = [t.scalar for t in tensors if t.scalar.kind == "f"]
    result = wrap(data, floats[0] if floats else types.unpinned)
    return TensorValue(tensors[0].of(result.dtype.scalar), data) if data.ndim else result  # as from max(v)


class StructValue:
    """The base that `@kg.struct` gives a class. An assignment to a field converts and copies the value."""

    _dtype: StructType

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._initialize(self._dtype, args, kwargs)

    def _initialize(self, dtype: StructType, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if dtype is not self._dtype:
            self.__dict__["_dtype"] = dtype
        given = name_fields(dtype, args, kwargs)
        for name, field in dtype.fields.items():
            if name in given:
                setattr(self, name, given[name])
            elif hasattr(type(self), name):
                setattr(self, name, getattr(type(self), name))
            else:
                setattr(self, name, None if isinstance(field, ArrayOf) else field())

    @classmethod
    def astype(cls, dtype: Any) -> StructType:
        """This struct with its unpinned float fields in `dtype`, which is f32 or f64."""
        return cls._dtype.astype(dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if (field := self._dtype.fields.get(name)) is None:
            if isinstance(getattr(type(self), name, None), property):
                return object.__setattr__(self, name, value)
            raise AttributeError(f"{self._dtype} has no field {name!r}")
        # An array in a scalar's place is a 0-d array, which a launch checks.
        if isinstance(field, DType) and not isinstance(value, types.ArrayBase):
            try:
                value = coerce(value, field)
            except (TypeError, ValueError) as error:
                raise type(error)(f"field {name!r} of {self._dtype}: {error}") from None
        self.__dict__[name] = value

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        pairs = ((getattr(self, name), getattr(other, name), t) for name, t in self._dtype.fields.items())
        return all(a is b if isinstance(t, ArrayOf) else a == b for a, b, t in pairs)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)}" for name in self._dtype.fields)
        return f"{type(self).__name__}({fields})"


T = TypeVar("T")


def name_fields(dtype: StructType, args: Sequence[T], kwargs: dict[str, T]) -> dict[str, T]:
    """The arguments of a struct's constructor, by field."""
    if len(args) > len(dtype.fields):
        raise TypeError(f"{dtype} has {len(dtype.fields)} fields, but {len(args)} values were given")
    given = dict(zip(dtype.fields, args, strict=False))
    for name in kwargs:
        if name not in dtype.fields:
            raise TypeError(f"{dtype} has no field {name!r}; its fields are {', '.join(dtype.fields)}")
        if name in given:
            raise TypeError(f"field {name!r} of {dtype} was given twice")
    return given | kwargs


@dataclass_transform(eq_default=True)
def struct(cls: type[T]) -> type[T]:
    """Makes a class with annotated fields into a struct, built by position or keyword.

    Fields that are left out are zero, unless the class gives a default. A struct with `kg.Array`
    fields bundles arguments, and cannot be an array element.
    """
    if not isinstance(cls, type):
        raise TypeError(f"@kg.struct goes on a class, not on {type(cls).__name__}")
    if "__init__" in cls.__dict__:
        raise TypeError(f"struct {cls.__name__} is built from its fields, so it cannot define __init__")
    fields: dict[str, DType | ArrayOf] = {}
    for base in reversed(cls.__mro__[1:]):
        if isinstance(inherited := base.__dict__.get("_dtype"), StructType):
            fields |= inherited.fields
    declared = inspect.get_annotations(cls)
    frame = sys._getframe(1)
    names = annotation_text.local_names(declared.values(), frame.f_globals)
    for name, annotation in declared.items():
        try:
            fields[name] = types.as_type(annotation_text.evaluate(annotation, frame.f_globals, names))
        except (TypeError, NameError, AttributeError) as error:
            raise TypeError(f"field {name!r} of struct {cls.__name__}: {error}") from None
    if not fields:
        raise TypeError(f"struct {cls.__name__} has no fields; annotate them, as in `mass: float`")
    dtype = StructType(cls, fields)
    if dtype.size > types.MAX_COMPONENTS:
        raise ValueError(f"struct {cls.__name__} has more than {types.MAX_COMPONENTS} components")
    # A new class rather than a patched one, so that isinstance(value, StructValue) is cheap.
    body = {k: v for k, v in cls.__dict__.items() if k not in ("__dict__", "__weakref__")}
    bases = [base for base in cls.__bases__ if base is not object]
    if not issubclass(cls, StructValue):
        bases.append(StructValue)
    dtype.cls = type(cls.__name__, tuple(bases), {**body, "__qualname__": cls.__qualname__, "_dtype": dtype})
    return dtype.cls


def coerce(value: Any, dtype: DType) -> Any:
    """A copy of a host value as a `dtype`. Vectors and matrices may be given as sequences or NumPy data."""
    if isinstance(dtype, StructType):
        if not isinstance(value, StructValue) or value._dtype.generic.key != dtype.generic.key:
            raise TypeError(f"expected a {dtype}, not {type(value).__name__}")
        return dtype(*(getattr(value, name) for name in dtype.fields))
    if isinstance(dtype, EnumType):
        if isinstance(value, enum.Enum) and (own := types.enum_type(type(value))) and own.key == dtype.key:
            return value
        if not dtype.is_integer or isinstance(value, enum.Enum) or not isinstance(value, int | np.integer):
            raise TypeError(f"expected a member of {dtype}, not {type(value).__name__}")
        return dtype.cls(value)
    ((_, scalar, shape),) = dtype.leaves
    data = checked(value, scalar)
    if data.shape != shape:
        found = f"data of shape {data.shape}" if data.ndim else "a number"
        raise TypeError(f"expected a {dtype}, not {value.dtype if isinstance(value, TensorValue) else found}")
    return TensorValue(dtype, data) if isinstance(dtype, TensorType) else wrap(data, scalar)


def code_of(member: enum.Enum) -> int:
    """The number by which memory holds a member of an enumeration."""
    return cast(EnumType, types.as_type(type(member))).code(member)


def to_leaves(value: Any, dtype: DType) -> list[NDArray[Any]]:
    """A host value of type `dtype`, as one NumPy array for each of the type's leaves."""
    value = coerce(value, dtype)
    arrays = []
    for leaf in dtype.leaves:
        part = value
        for name in leaf.path:
            part = getattr(part, name)
        _require_constant(part)
        part = code_of(part) if isinstance(part, enum.Enum) else part
        arrays.append(np.array(part, storage(leaf.scalar)))
    return arrays


def from_leaves(arrays: Sequence[NDArray[Any]], dtype: DType) -> Any:
    """The inverse of `to_leaves`: the host value of type `dtype` that has these leaves."""
    remaining = iter(arrays)

    def build(part: Any) -> Any:
        if isinstance(part, StructType):
            # The fields are not checked again, since one of an enumeration may hold a code of no member.
            value = part()
            vars(value).update({name: build(field) for name, field in part.fields.items()})
            return value
        if isinstance(part, EnumType):
            return part.member(int(next(remaining)))
        return coerce(next(remaining), part)

    return build(dtype)
