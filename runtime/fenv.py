"""The floating-point environment of the calling thread: its rounding mode, its subnormals and its traps.

Libraries change it, as XLA and `torch.set_flush_denormal` do. This module is for the arithmetic that we do
in Python and NumPy. Kernels set the default environment themselves, in `cpu/native/fenv_*.c`.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_libm = ctypes.PyDLL(None if sys.platform == "darwin" else "libm.so.6")
_DEFAULT = _libm._FE_DFL_ENV if sys.platform == "darwin" else ctypes.c_void_p(-1)
"""C's `FE_DFL_ENV`."""
_Environment = ctypes.c_uint64 * 16
"""Larger than `fenv_t` on any platform."""
_enabled_traps = getattr(_libm, "fegetexcept", int)  # macOS has no call that enables or shows them.

_ULP = sys.float_info.epsilon
_QUARTER_ULP, _SMALLEST = _ULP / 4, sys.float_info.min
_THREE_QUARTERS, _ABOVE_SMALLEST = 3 * _QUARTER_ULP, 1.5 * _SMALLEST


def is_default() -> bool:
    """Whether results are rounded to nearest, subnormals are kept, and nothing traps."""
    if _enabled_traps() > 0:
        return False
    rounds_to_nearest = (1.0 + _THREE_QUARTERS) - (1.0 + _QUARTER_ULP) == _ULP
    return rounds_to_nearest and _ABOVE_SMALLEST - _SMALLEST > 0.0


def reset() -> None:
    """Give the calling thread the default environment."""
    _libm.fesetenv(_DEFAULT)


def in_default_environment(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run in the default environment, and then restore its caller's."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_default():
            return function(*args, **kwargs)
        _libm.fegetenv(saved := _Environment())
        try:
            reset()
            return function(*args, **kwargs)
        finally:
            _libm.fesetenv(saved)

    return wrapper
