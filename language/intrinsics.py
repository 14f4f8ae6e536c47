"""The built-ins that the frontend implements. Those written in the kernel language are in `library`.

Each is declared here once. Its body gives its meaning on the host and on constants, and its rule in
`frontend/intrinsics.py` emits its IR. A `@math_function` needs no rule: it becomes the op of the same name.
"""

import builtins
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol, TypeVar, cast

import numpy as np

from kerngrad.language import types
from kerngrad.language.errors import Error
from kerngrad.language.lazy import cached_property
from kerngrad.language.values import TensorValue, elementwise

F = TypeVar("F", bound=Callable[..., Any])


def array_among(values: Iterable[Any]) -> Any:
    """The first `kg.Array` among a call's arguments or their items, to which the call is dispatched."""
    for value in values:
        if isinstance(value, types.ArrayBase):
            return value
        for item in value if isinstance(value, list | tuple) else ():
            if isinstance(item, types.ArrayBase):
                return item
    return None


class Intrinsic:
    """A built-in that has a rule in the frontend."""

    def __init__(self, host: Callable[..., Any]) -> None:
        functools.update_wrapper(self, host)
        self.host = host
        self.name = host.__name__

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.host)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.host(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<built-in kg.{self.name}>"


class PerElement(Intrinsic):
    """An intrinsic on values that, on the host, also applies to each element of arrays."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (array := array_among((*args, *kwargs.values()) if kwargs else args)) is not None:
            return array._call_builtin(self, args, kwargs)
        return self._on_values(*self.signature.bind(*args, **kwargs).args)

    def _on_values(self, *operands: Any) -> Any:
        return self.host(*operands)


class Elementwise(PerElement):
    """An intrinsic on numbers that also applies to each component of vectors and matrices."""

    def _on_values(self, *operands: Any) -> Any:
        return elementwise(self.host, *operands)


class MathFunction(Elementwise):
    """An element-wise function from floats to a float."""

    def _on_values(self, *operands: Any) -> Any:
        return elementwise(self._on_floats, *operands)

    def _on_floats(self, *operands: Any) -> Any:
        return self.host(*(x * 1.0 for x in operands))


class Declaring(Protocol):
    """The type of a decorator that keeps a built-in's signature and docstring visible to editors."""

    def __call__(self, function: F, /) -> F: ...


intrinsic, per_element, componentwise, math_function = (
    cast(Declaring, kind) for kind in (Intrinsic, PerElement, Elementwise, MathFunction)
)


def _only_in_kernels(name: str) -> NoReturn:
    raise Error(f"kg.{name} has a meaning only in a kernel", hint="Launch one with kernel[dim](...).")


# The thread and the compiler


@intrinsic
def tid() -> Any:
    """The thread's index in the launch, or a tuple of them if `dim` has several axes."""
    _only_in_kernels("tid")


@intrinsic
def is_active(grid: Any, *index: Any) -> Any:
    """Whether the block of a sparse grid's cell was active when the launch began. False outside the grid."""
    _only_in_kernels("is_active")


@intrinsic
def static(value: Any) -> Any:
    """Evaluates an expression in Python at compile time. A `for` over the result is unrolled."""
    return value


@intrinsic
def components(x: Any) -> Any:
    """The scalars of a number, a vector, a matrix (row by row) or a tuple of them, as a tuple."""
    return tuple(np.asarray(x, dtype=object).flat)


@intrinsic
def widened(x: Any) -> Any:
    """x, or its `components`, ready to be summed: integers of fewer than 32 bits become i32."""
    return tuple(int(item) if isinstance(item, np.integer) else item for item in components(x))


@intrinsic
def wrapping_sum(x: Any) -> Any:
    """The sum of the `components` in their own type. A boolean counts as an integer."""
    first, *rest = components(x)
    return functools.reduce(operator.add, rest, +first)


@intrinsic
def is_large(x: Any) -> bool:
    """Whether x is a vector or a matrix for which the library must not unroll its loops."""
    return False


@intrinsic
def diagonal(x: Any) -> Any:
    """`kg.diag` as one op, for a large matrix."""
    _only_in_kernels("diagonal")


@intrinsic
def local_zeros(shape: Any, dtype: Any = None) -> Any:
    """What `kg.zeros` and `kg.empty` are in a kernel."""
    _only_in_kernels("zeros")


@intrinsic
def local_ones(shape: Any, dtype: Any = None) -> Any:
    """What `kg.ones` is in a kernel."""
    _only_in_kernels("ones")


@intrinsic
def local_full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """What `kg.full` is in a kernel."""
    _only_in_kernels("full")


IN_KERNELS: dict[object, Callable[..., Any]] = {}
"""The intrinsic that each of some functions of the host stands for in a kernel. The layers above fill it."""


@intrinsic
def random() -> Any:
    """The thread's next random `float`, uniform in [0, 1). See `kg.seed`."""
    _only_in_kernels("random")


@intrinsic
def randn() -> Any:
    """The thread's next random `float`, normal with mean 0 and variance 1. See `kg.seed`."""
    _only_in_kernels("randn")


# Floats


@math_function
def sin(x: Any) -> Any:
    """The sine of an angle in radians."""
    return np.sin(x)


@math_function
def cos(x: Any) -> Any:
    """The cosine of an angle in radians."""
    return np.cos(x)


@math_function
def tan(x: Any) -> Any:
    """The tangent of an angle in radians."""
    return np.tan(x)


@math_function
def asin(x: Any) -> Any:
    """The inverse sine."""
    return np.arcsin(x)


@math_function
def acos(x: Any) -> Any:
    """The inverse cosine."""
    return np.arccos(x)


@math_function
def atan(x: Any) -> Any:
    """The inverse tangent."""
    return np.arctan(x)


@math_function
def atan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y), from -pi to pi."""
    return np.arctan2(y, x)


@math_function
def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    return np.sinh(x)


@math_function
def cosh(x: Any) -> Any:
    """The hyperbolic cosine."""
    return np.cosh(x)


@math_function
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(x)


@math_function
def exp(x: Any) -> Any:
    """e to the power x."""
    return np.exp(x)


@math_function
def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate near 0."""
    return np.expm1(x)


@math_function
def exp2(x: Any) -> Any:
    """2 to the power x."""
    return np.exp2(x)


@math_function
def log(x: Any) -> Any:
    """The natural logarithm."""
    return np.log(x)


@math_function
def log1p(x: Any) -> Any:
    """log(1 + x), accurate near 0."""
    return np.log1p(x)


@math_function
def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return np.log2(x)


@math_function
def log10(x: Any) -> Any:
    """The logarithm to base 10."""
    return np.log10(x)


@math_function
def pow(x: Any, y: Any) -> Any:
    """x to the power y, as a float."""
    return np.power(x, y)


@math_function
def sqrt(x: Any) -> Any:
    """The square root."""
    return np.sqrt(x)


@math_function
def cbrt(x: Any) -> Any:
    """The cube root, of negative numbers too."""
    return np.cbrt(x)


@math_function
def erf(x: Any) -> Any:
    """The error function."""
    return np.vectorize(math.erf, otypes=[np.result_type(x)])(x)


@math_function
def floor(x: Any) -> Any:
    """Rounds down, to a float."""
    return np.floor(x)


@math_function
def ceil(x: Any) -> Any:
    """Rounds up, to a float."""
    return np.ceil(x)


@math_function
def trunc(x: Any) -> Any:
    """Rounds toward zero, to a float."""
    return np.trunc(x)


@math_function
def round(x: Any) -> Any:
    """Rounds to the nearest whole float, ties to even."""
    return np.rint(x)


@math_function
def copysign(x: Any, y: Any) -> Any:
    """The magnitude of x with the sign of y."""
    return np.copysign(x, y)


@componentwise
def isnan(x: Any) -> Any:
    """Whether x is NaN."""
    return np.isnan(x)


@componentwise
def isinf(x: Any) -> Any:
    """Whether x is infinite."""
    return np.isinf(x)


@componentwise
def isfinite(x: Any) -> Any:
    """Whether x is neither NaN nor infinite."""
    return np.isfinite(x)


@componentwise
def signbit(x: Any) -> Any:
    """Whether the sign bit is set, as it is in -0.0."""
    return np.signbit(x)


# Any numbers


@componentwise
def abs(x: Any) -> Any:
    """The magnitude. Its slope at 0 is 0."""
    return np.abs(x)


@componentwise
def sign(x: Any) -> Any:
    """-1, 0 or 1, in the type of x. The sign of NaN is NaN."""
    return np.sign(x)


@componentwise
def min(a: Any, *others: Any) -> Any:
    """The least of the arguments, or of the components of a lone one. In a tie of two, each gets half."""
    if not others:
        return builtins.min(np.ravel(a))
    return functools.reduce(lambda x, y: np.where(y < x, y, x), others, a)


@componentwise
def max(a: Any, *others: Any) -> Any:
    """The greatest of the arguments, or of the components of a lone one. In a tie of two, each gets half."""
    if not others:
        return builtins.max(np.ravel(a))
    return functools.reduce(lambda x, y: np.where(y > x, y, x), others, a)


@componentwise
def cw_mul(a: Any, b: Any) -> Any:
    """The product of corresponding components."""
    return a * b


@componentwise
def cw_div(a: Any, b: Any) -> Any:
    """The quotient of corresponding components."""
    return np.divide(a, b)


@componentwise
def where(cond: Any, a: Any, b: Any) -> Any:
    """`a` where `cond` holds and `b` elsewhere. Both are evaluated; the one left out adds no derivative."""
    return np.where(cond, a, b)


@per_element
def bit_cast(x: Any, dtype: Any) -> Any:
    """The bits of x, read as another type of the same width."""
    target = types.as_dtype(dtype).leaves[0].scalar.pin(types.f32)
    data = np.asarray(x)
    if not isinstance(x, np.generic) and not (isinstance(x, TensorValue) and x.dtype.pinned):
        data = data.astype(f"{data.dtype.kind}{target.numpy.itemsize}")
    if data.itemsize != target.numpy.itemsize:
        raise TypeError(f"kg.bit_cast needs equal widths, and {data.dtype} is not as wide as {target}")
    bits = data.view(target.numpy)
    return TensorValue(x.dtype.of(target), bits) if isinstance(x, TensorValue) else bits[()]


@intrinsic
def detach(x: Any) -> Any:
    """The same value, with no derivative."""
    return x


# Atomics: the array, one index per axis (or integer vectors), then the operands.


@intrinsic
def atomic_add(array: Any, *index_and_value: Any) -> Any:
    """Adds the value to an element, and returns what the element held."""
    _only_in_kernels("atomic_add")


@intrinsic
def atomic_sub(array: Any, *index_and_value: Any) -> Any:
    """Subtracts the value from an element, and returns what the element held."""
    _only_in_kernels("atomic_sub")


@intrinsic
def atomic_min(array: Any, *index_and_value: Any) -> Any:
    """Lowers an element to the value, and returns what the element held."""
    _only_in_kernels("atomic_min")


@intrinsic
def atomic_max(array: Any, *index_and_value: Any) -> Any:
    """Raises an element to the value, and returns what the element held."""
    _only_in_kernels("atomic_max")


@intrinsic
def atomic_and(array: Any, *index_and_value: Any) -> Any:
    """Applies `&=` to an integer element, and returns what the element held."""
    _only_in_kernels("atomic_and")


@intrinsic
def atomic_or(array: Any, *index_and_value: Any) -> Any:
    """Applies `|=` to an integer element, and returns what the element held."""
    _only_in_kernels("atomic_or")


@intrinsic
def atomic_xor(array: Any, *index_and_value: Any) -> Any:
    """Applies `^=` to an integer element, and returns what the element held."""
    _only_in_kernels("atomic_xor")


@intrinsic
def atomic_exch(array: Any, *index_and_value: Any) -> Any:
    """Stores the value in an element, and returns what the element held."""
    _only_in_kernels("atomic_exch")


@intrinsic
def atomic_cas(array: Any, *index_expected_and_new: Any) -> Any:
    """Stores `new` in an element if it holds `expected`, and returns what the element held."""
    _only_in_kernels("atomic_cas")
