"""kerngrad's types as a type checker sees them. Nothing imports this at run time.

At run time they are objects, which a checker does not accept as annotations. Types that convert to each other
in a kernel are the same here.
"""

import builtins
from collections.abc import Iterator
from typing import Any, TypeAlias


class _Tensor:
    """The base of the vectors and matrices, whose operators accept anything."""

    shape: tuple[int, ...]
    dtype: Any

    def __init__(self, *components: Any) -> None:
        """From components (row by row), one number to fill with, or nothing for zero."""

    def _any(self, *operands: Any) -> Any: ...

    __getitem__ = __setitem__ = __neg__ = __pos__ = __abs__ = __invert__ = _any
    __add__ = __sub__ = __mul__ = __matmul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _any
    __radd__ = __rsub__ = __rmul__ = __rmatmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _any
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _any

    def __getattr__(self, swizzle: str) -> Any: ...

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


class vec2(_Tensor):
    """A vector of two numbers."""

    x: Any
    y: Any


class vec3(_Tensor):
    """A vector of three numbers."""

    x: Any
    y: Any
    z: Any


class vec4(_Tensor):
    """A vector of four numbers."""

    x: Any
    y: Any
    z: Any
    w: Any


class quat(vec4):
    """A quaternion (x, y, z, w). `*` of two is their product."""


class mat22(_Tensor):
    """A 2 by 2 matrix. `@` is the matrix product."""


class mat33(_Tensor):
    """A 3 by 3 matrix. `@` is the matrix product."""


class mat44(_Tensor):
    """A 4 by 4 matrix. `@` is the matrix product."""


f32: TypeAlias = float
f64: TypeAlias = float
i8: TypeAlias = int
i16: TypeAlias = int
i32: TypeAlias = int
i64: TypeAlias = int
u8: TypeAlias = int
u16: TypeAlias = int
u32: TypeAlias = int
u64: TypeAlias = int
bool: TypeAlias = builtins.bool
vec2f: TypeAlias = vec2
vec2d: TypeAlias = vec2
vec2i: TypeAlias = vec2
vec3f: TypeAlias = vec3
vec3d: TypeAlias = vec3
vec3i: TypeAlias = vec3
vec4f: TypeAlias = vec4
vec4d: TypeAlias = vec4
vec4i: TypeAlias = vec4
mat22f: TypeAlias = mat22
mat22d: TypeAlias = mat22
mat33f: TypeAlias = mat33
mat33d: TypeAlias = mat33
mat44f: TypeAlias = mat44
mat44d: TypeAlias = mat44
quatf: TypeAlias = quat
quatd: TypeAlias = quat
