"""The types of the kernel language: scalars, vectors, matrices, quaternions, structs and arrays.

`float`, and what is built on it (`vec3`, a struct with a `float` field), is *unpinned*: its width is
chosen by each launch, and is f32 on the host. Types are interned. `is` tells them apart exactly, while
`==` and `hash` take the host's view, in which `f32 == float` and `vec3f == vec3`. So key a cache by
`dtype.key`, not by the type, if unpinned types can reach it.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import threading
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from kerngrad.language.lazy import cached_property

MAX_COMPONENTS = 16384
"""The most scalars in one vector, matrix or struct. Each becomes a value of its own in compiled code."""


class Leaf(NamedTuple):
    """A scalar, vector or matrix within a type, and the field names that lead to it."""

    path: tuple[str, ...]
    scalar: ScalarType
    shape: tuple[int, ...]


class DType:
    """The type of a value. Calling it makes one, in a kernel or on the host."""

    name: str
    """The type as the user writes it."""
    key: str
    """A full description of the type, which is the same in every process."""
    leaves: tuple[Leaf, ...]

    @cached_property
    def pinned(self) -> bool:
        """Whether no part of the type follows the launch's precision."""
        return all(leaf.scalar is not unpinned for leaf in self.leaves)

    @cached_property
    def size(self) -> int:
        """The number of scalars in a value."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    def pin(self, float_type: ScalarType) -> DType:
        """This type with `float_type` for every unpinned float."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        try:
            return self.pin(f32) is as_dtype(other).pin(f32)
        except TypeError:
            return NotImplemented

    def __hash__(self) -> int:
        return hash(self.pin(f32).key)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> DType:
        return self

    def __or__(self, other: Any) -> Any:
        """A union such as `kg.vec3 | None`. As an annotation, it leaves the type to the argument."""
        return typing.Union[self, other]  # noqa: UP007

    __ror__ = __or__


class ScalarType(DType):
    """A float ("f"), a signed ("i") or unsigned ("u") integer, or a boolean ("b")."""

    def __init__(self, name: str, numpy: type[np.generic], python: type | None = None) -> None:
        self.name = self.key = name
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.dtype = self.numpy  # lets NumPy take `dtype=kg.f32`
        self.kind: str = self.numpy.kind
        self.bits: int = 1 if self.kind == "b" else 8 * self.numpy.itemsize
        self.leaves = (Leaf((), self, ()),)
        self._hash = hash(python or name)
        SCALARS[name] = self

    def pin(self, float_type: ScalarType) -> ScalarType:
        return float_type if self is unpinned else self

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean type."""
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def holds(self, value: int) -> bool:
        """Whether an integer is within this integer type's limits."""
        return self.limits[0] <= value <= self.limits[1]

    def __call__(self, value: Any = 0) -> Any:
        """Casts as a kernel does: a float truncates and saturates to an integer, and an integer wraps."""
        if self is unpinned:
            return float(value)
        if self.kind in "iu":
            low, high = self.limits
            if isinstance(value, int | np.integer):
                value = (int(value) - low) % (1 << self.bits) + low
            else:
                value = 0 if math.isnan(value) else int(min(max(float(value), low), high))
        with np.errstate(over="ignore"):
            return self.numpy.type(value)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar_named, (self.name,)


SCALARS: dict[str, ScalarType] = {}

unpinned = ScalarType("float", np.float32, float)
f32 = ScalarType("f32", np.float32, float)
f64 = ScalarType("f64", np.float64)
i8 = ScalarType("i8", np.int8)
i16 = ScalarType("i16", np.int16)
i32 = ScalarType("i32", np.int32, int)
i64 = ScalarType("i64", np.int64)
u8 = ScalarType("u8", np.uint8)
u16 = ScalarType("u16", np.uint16)
u32 = ScalarType("u32", np.uint32)
u64 = ScalarType("u64", np.uint64)
bool_ = ScalarType("bool", np.bool_, bool)

_FROM_NUMPY = {scalar.numpy: scalar for scalar in SCALARS.values() if scalar is not unpinned}
_FROM_PYTHON: dict[type, ScalarType] = {float: unpinned, int: i32, bool: bool_}


def scalar_named(name: str) -> ScalarType:
    """The scalar type with this `name`."""
    return SCALARS[name]


class EnumType(ScalarType):
    """The type of an enumeration's members. Memory holds each as an i32, its *code*.

    The code is the member's value if all values are integers that fit, and otherwise its position.
    """

    def __init__(self, cls: type[enum.Enum]) -> None:
        vars(self).update(vars(i32))
        self.cls = cls
        members = list(dict.fromkeys(cls.__members__.values()))
        self.by_value = all(type(each._value_) is int and i32.holds(each._value_) for each in members)
        self.members = {each._value_ if self.by_value else n: each for n, each in enumerate(members)}
        """The members by their codes."""
        self.is_integer = self.by_value and issubclass(cls, int)
        self.is_flag = issubclass(cls, enum.Flag)
        values = [x if isinstance(x := each._value_, int | float | str) else ... for each in members]
        listed = ", ".join(f"{each._name_}={value!r}" for each, value in zip(members, values, strict=True))
        bases = [base.__name__ for base in (int, float, str, enum.Flag) if issubclass(cls, base)]
        self.key = " ".join([*bases, f"{cls.__qualname__}({listed})", *special_methods(cls)])

    def code(self, member: enum.Enum) -> int:
        return int(member._value_) if self.by_value else list(self.members.values()).index(member)

    def member(self, code: int) -> Any:
        """The member with this code, or else the code. An array of zeros may hold one of no member."""
        return self.cls(code) if self.is_flag else self.members.get(code, code)

    def __call__(self, value: Any = None) -> Any:
        """The member that has a value. Without one, the member whose code is 0, or else the first."""
        if value is None:
            return self.member(0 if self.is_flag or 0 in self.members else next(iter(self.members)))
        return self.cls(value)

    def __repr__(self) -> str:
        return self.cls.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_type, (self.cls,)


def special_methods(cls: type) -> list[str]:
    """The names, such as `__eq__`, of the special methods that a class and its bases are written with."""
    written = (base for base in cls.__mro__ if base.__module__ not in ("builtins", "enum"))
    return sorted(
        {name for base in written for name, x in vars(base).items() if name[:2] == "__" and callable(x)}
    )


@functools.cache
def enum_type(cls: type[enum.Enum]) -> EnumType | None:
    """The type of an enumeration. It has none without members, or if they are integers beyond i32."""
    found = EnumType(cls)
    return found if found.members and (found.by_value or not issubclass(cls, int | enum.Flag)) else None


TensorKind = Literal["vector", "matrix", "quat"]


class TensorType(DType):
    """A vector, a matrix (stored row by row) or a quaternion (x, y, z, w). Made by `tensor_type`."""

    make_value: ClassVar[Callable[[TensorType, Sequence[Any]], Any]]
    """Makes a value on the host from a constructor's arguments. `values.py` sets it."""

    def __init__(self, kind: TensorKind, shape: tuple[int, ...], scalar: ScalarType) -> None:
        self.kind = kind
        self.shape = shape
        self.scalar = scalar
        self.leaves = (Leaf((), scalar, shape),)
        suffix = {"float": "", "f32": "f", "f64": "d", "i32": "i"}.get(scalar.name)
        if kind == "quat":
            self.name = f"quat{suffix}"
        elif kind == "vector":
            short = suffix is not None and 2 <= shape[0] <= 4
            self.name = f"vec{shape[0]}{suffix}" if short else f"vector({shape[0]}, {scalar})"
        else:
            short = suffix not in (None, "i") and 2 <= shape[0] == shape[1] <= 4
            self.name = f"mat{shape[0]}{shape[1]}{suffix}" if short else f"matrix({shape}, {scalar})"
        self.key = self.name

    def of(self, scalar: ScalarType) -> TensorType:
        """The same shape with other components. A quaternion of anything but floats is a plain vector."""
        kind = "vector" if self.kind == "quat" and scalar.kind != "f" else self.kind
        return tensor_type(kind, self.shape, scalar)

    def pin(self, float_type: ScalarType) -> TensorType:
        return self.of(float_type) if self.scalar is unpinned else self

    def __call__(self, *components: Any) -> Any:
        return TensorType.make_value(self, components)

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor_type, (self.kind, self.shape, self.scalar)


_TENSORS: dict[tuple[str, tuple[int, ...], str], TensorType] = {}


def tensor_type(kind: TensorKind, shape: tuple[int, ...], scalar: ScalarType) -> TensorType:
    """The one type with this kind, shape and component type."""
    key = kind, shape, scalar.name
    if key not in _TENSORS:
        if min(shape) < 1 or math.prod(shape) > MAX_COMPONENTS:
            raise ValueError(f"a {kind} has from 1 to {MAX_COMPONENTS} components, not shape {shape}")
        _TENSORS.setdefault(key, TensorType(kind, shape, scalar.leaves[0].scalar))
    return _TENSORS[key]


def vector(n: int, dtype: Any = float) -> TensorType:
    """The type of vectors of `n` scalars."""
    return tensor_type("vector", (operator.index(n),), as_scalar(dtype))


def matrix(shape: tuple[int, int], dtype: Any = float) -> TensorType:
    """The type of matrices of `(rows, columns)` scalars."""
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise TypeError(f"the shape of a matrix is (rows, columns), not {shape!r}")
    return tensor_type("matrix", tuple(map(operator.index, shape)), as_scalar(dtype))


def quaternion(dtype: Any = float) -> TensorType:
    """The type of quaternions of a float type."""
    if (scalar := as_scalar(dtype)).kind != "f":
        raise TypeError(f"a quaternion holds floats, not {scalar}")
    return tensor_type("quat", (4,), scalar)


class ArrayBase:
    """The base of `kg.Array`, by which layers below the API recognise an array or the bare annotation."""

    __slots__ = ()

    def _carries_a_derivative(self) -> bool:
        return False


class SparseBase(ArrayBase):
    """The base of `kg.SparseGrid`."""

    __slots__ = ()


@dataclass(frozen=True, eq=False)
class ArrayOf:
    """The annotation `kg.Array[T]`. `dtype` is None for arrays of any element type."""

    dtype: DType | None
    optional: bool = False
    """Set for `kg.Array[T] | None`."""

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype))

    @property
    def key(self) -> str:
        return ("Array" if self.dtype is None else f"Array[{self.dtype.key}]") + " | None" * self.optional

    def pin(self, float_type: ScalarType) -> ArrayOf:
        return self if self.dtype is None else ArrayOf(self.dtype.pin(float_type), self.optional)

    def __or__(self, other: Any) -> Any:
        return ArrayOf(self.dtype, True) if other is None else typing.Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        return ("Array" if self.dtype is None else f"Array[{self.dtype}]") + " | None" * self.optional


class StructType(DType):
    """The type of a `@kg.struct` class, or of that class with its unpinned floats pinned.

    One with an array in any field is a *bundle*: it groups arguments, and cannot be an array element.
    """

    def __init__(
        self,
        cls: type[Any],
        fields: dict[str, DType | ArrayOf],
        generic: StructType | None = None,
        suffix: str = "",
    ) -> None:
        self.cls = cls
        self.fields = fields
        self.generic: StructType = generic or self
        """The type as it was declared, before any pinning."""
        self.name = cls.__name__ + suffix
        self.key = f"{cls.__name__}({', '.join(f'{name}: {t.key}' for name, t in fields.items())})"
        self.bundle: bool = any(
            isinstance(t, ArrayOf) or (isinstance(t, StructType) and t.bundle) for t in fields.values()
        )
        self.leaves = tuple(
            leaf._replace(path=(name, *leaf.path))
            for name, t in fields.items()
            if isinstance(t, DType)
            for leaf in t.leaves
        )
        self._pins: dict[str, StructType] = {}
        self.array_keys: dict[tuple[int, ...], Any] = {}
        """The dispatch keys of arrays of this type. A global table would keep the class alive."""

    def pin(self, float_type: ScalarType) -> StructType:
        if self.pinned or float_type is unpinned:
            return self
        if float_type.name not in self._pins:
            fields = {n: t.pin(float_type) if isinstance(t, DType) else t for n, t in self.fields.items()}
            suffix = "" if float_type is f32 else f".astype({float_type})"
            self._pins.setdefault(float_type.name, StructType(self.cls, fields, self, suffix))
        return self._pins[float_type.name]

    def astype(self, dtype: Any) -> StructType:
        """This struct with its unpinned float fields in `dtype`, which is f32 or f64."""
        if (scalar := as_scalar(dtype)).kind != "f":
            raise TypeError(f"{self.cls.__name__}.astype takes kg.f32 or kg.f64, not {scalar}")
        return self.generic.pin(scalar)

    def has_method(self, function: object) -> bool:
        """Whether a function takes this struct as its `self`, as a method or a property's accessor does."""
        return is_method_of(self.cls, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value = object.__new__(self.cls)
        value._initialize(self, args, kwargs)
        return value

    def __hash__(self) -> int:
        return hash(self.cls)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.generic is self:
            return load_struct, (self.cls, self.fields)
        return StructType.pin, (self.generic, f32 if self is self.generic.pin(f32) else f64)


def is_method_of(cls: type, function: Any) -> bool:
    """Whether a `Function` is a method of a class, or an accessor of one of its properties."""
    members = [member for base in cls.__mro__[:-1] for member in vars(base).values()]
    accessors = [f for member in members if isinstance(member, property) for f in (member.fget, member.fset)]
    written = function.python if function.is_plain else function
    return any(member is written for member in (*members, *accessors))


def load_struct(cls: type[Any], fields: dict[str, DType | ArrayOf]) -> StructType:
    """Unpickle a struct type. A class that was pickled by value gets its attributes only after this."""
    declared: StructType = vars(cls).get("_dtype") or StructType(cls, fields)
    return declared


def as_type(x: object) -> DType | ArrayOf:
    """The type that an annotation names: a value type, a bundle or an array. Raises TypeError if none."""
    if isinstance(x, DType | ArrayOf):
        return x
    if isinstance(x, type):
        if x in _FROM_PYTHON:
            return _FROM_PYTHON[x]
        if issubclass(x, ArrayBase):
            return ArrayOf(None)
        if isinstance(declared := x.__dict__.get("_dtype"), StructType):
            return declared
        if issubclass(x, enum.Enum) and (members := enum_type(x)) is not None:
            return members
        if issubclass(x, np.generic):
            x = np.dtype(x)
    elif typing.get_origin(x) in (typing.Union, UnionType):
        first, *others = (each for each in typing.get_args(x) if each is not NoneType)
        if not others and isinstance(array := as_type(first), ArrayOf):
            return ArrayOf(array.dtype, optional=True)
    if isinstance(x, np.dtype) and x in _FROM_NUMPY:
        return _FROM_NUMPY[x]
    shown = x.__name__ if isinstance(x, type) else repr(x)
    raise TypeError(f"{shown} is not a kerngrad type such as float, kg.i64, kg.vec3 or a @kg.struct class")


def as_dtype(x: object) -> DType:
    """The element type that `x` names: `float`, `int`, `bool`, a NumPy dtype, a type or a struct class."""
    found = as_type(x)
    if isinstance(found, ArrayOf):
        raise TypeError("an array cannot be an element of an array; use an array of higher rank")
    if isinstance(found, StructType) and found.bundle:
        raise TypeError(f"{found} has array fields, so it bundles arguments and cannot be an array element")
    return found


def as_scalar(x: object) -> ScalarType:
    """The scalar type that `x` names."""
    found = as_type(x)
    if not isinstance(found, ScalarType):
        raise TypeError(f"expected a scalar type such as float or kg.i32, not {found}")
    return found


class _Host(threading.local):
    float_type = f32
    """What `float` means in this thread's new arrays. It is f64 while `kg.gradcheck` runs."""


host = _Host()


def resolve(dtype: DType, float_type: ScalarType | None = None) -> DType:
    """`dtype` with its unpinned floats pinned, by default as they are on the host."""
    return dtype.pin(float_type or host.float_type)


def leaves(dtype: DType) -> tuple[Leaf, ...]:
    """The scalars, vectors and matrices that make up `dtype`, in the order of its fields."""
    return dtype.leaves


def matches(declared: DType, actual: DType) -> bool:
    """Whether `actual` is `declared` in some precision. A struct that was defined again still matches."""
    return actual.key in (declared.key, declared.pin(f32).key, declared.pin(f64).key)


vec2, vec3, vec4 = (vector(n) for n in (2, 3, 4))
vec2f, vec3f, vec4f = (vector(n, f32) for n in (2, 3, 4))
vec2d, vec3d, vec4d = (vector(n, f64) for n in (2, 3, 4))
vec2i, vec3i, vec4i = (vector(n, i32) for n in (2, 3, 4))
mat22, mat33, mat44 = (matrix((n, n)) for n in (2, 3, 4))
mat22f, mat33f, mat44f = (matrix((n, n), f32) for n in (2, 3, 4))
mat22d, mat33d, mat44d = (matrix((n, n), f64) for n in (2, 3, 4))
quat, quatf, quatd = (quaternion(scalar) for scalar in (unpinned, f32, f64))
