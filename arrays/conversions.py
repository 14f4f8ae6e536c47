"""Implicit conversions of arrays to NumPy data and Python numbers, which hold no derivative.

An array is *live* while it carries a derivative in the calling thread's open block, outside `kg.no_grad()`.
Converting a live array is refused, unless the result has no floats, as that of `np.isnan` or `np.argmax`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import numpy as np

from kerngrad.language.errors import GradientError
from kerngrad.language.types import ArrayBase, SparseBase
from kerngrad.runtime import recorders
from kerngrad.runtime.monitor import blocks

_ONLY_SHAPES = frozenset({"empty_like", "zeros_like", "ones_like"})
"""NumPy's functions that give floats, but read no values."""
_WRITERS = frozenset(
    {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
    | {"save", "savetxt", "savez", "savez_compressed"}
)
"""NumPy's functions that put their floats elsewhere than in their result."""
_TESTS = frozenset({"allclose", "isclose", "array_equal", "array_equiv"})
"""NumPy's comparisons, which tests may call on lists of arrays, where it seeks no `__array_function__`."""
_LIBRARIES = ("numpy", "scipy")
_NUMPY = np.empty(0)
"""An array whose `__array_function__` runs NumPy's own code."""

_REPLACEMENTS = {
    **{f"arc{name}": f"kg.a{name}" for name in ("sin", "cos", "tan", "tan2")},
    **dict.fromkeys(("maximum", "amax", "fmax", "maximum.reduce"), "kg.max"),
    **dict.fromkeys(("minimum", "amin", "fmin", "minimum.reduce"), "kg.min"),
    **dict.fromkeys(("absolute", "fabs"), "kg.abs"),
    **dict.fromkeys(("rint", "around"), "kg.round"),
    **dict.fromkeys(("matmul", "dot", "inner", "vdot"), "the operator @, or kg.dot for vectors"),
    **dict.fromkeys(("stack", "vstack"), "kg.array([a, b])"),
    **dict.fromkeys(("reshape", "ravel"), "the array's reshape()"),
    **dict.fromkeys(("norm", "vector_norm"), "kg.sqrt(kg.sum(a * a)), or kg.length for vectors"),
    **dict.fromkeys(("take", "roll"), "kg.gather"),
    "add": "the operator +",
    "add.at": "kg.scatter_add",
    "add.reduce": "kg.sum",
    "average": "kg.mean",
    "clip": "kg.clamp",
    "copy": "the array's copy()",
    "copyto": "the array's assign()",
    "det": "kg.determinant",
    "divide": "the operator /",
    "expit": "kg.sigmoid",
    "flip": "a[::-1]",
    "inv": "kg.inverse",
    "multiply": "the operator *",
    "negative": "the operator -",
    "power": "the operator **",
    "put": "kg.scatter",
    "square": "a * a",
    "subtract": "the operator -",
}
"""What takes the place of a function of NumPy or SciPy, where that is not kerngrad's of the same name."""


def _is_array(value: Any) -> bool:
    return isinstance(value, ArrayBase) and not isinstance(value, SparseBase)


def is_live(array: Any) -> bool:
    """Whether converting the array would lose a derivative. Every implicit conversion asks this."""
    views = array.views if blocks.open else ()
    return any(view.buffer.scalar.kind == "f" and recorders.is_live(view.buffer) for view in views)


def is_made_constant(array: Any) -> bool:
    """Whether the array is of the kind that would be live, but for `kg.no_grad()` or `kg.suspend_grad`."""
    return any(each.is_live(view.buffer) for each in recorders.block_recorders() for view in array.views)


def holds_live(value: Any) -> bool:
    """Whether this is a live array, or there is one in these nested lists and tuples."""
    if isinstance(value, list | tuple):
        return any(map(holds_live, value))
    return _is_array(value) and is_live(value)


def holds_live_in_any_thread(value: Any) -> bool:
    """`holds_live`, for all threads' blocks. They are told of a launch, but not of NumPy's arithmetic."""
    if isinstance(value, list | tuple):
        return any(map(holds_live_in_any_thread, value))
    buffers = [view.buffer for view in value.views] if blocks.open and _is_array(value) else []
    return holds_live(value) or any(
        each.is_live(buffer) and not recorders.is_constant(buffer)
        for each in blocks.open
        for buffer in buffers
    )


def _refusal(what: str, name: str = "", remedy: str = "") -> GradientError:
    """The error for a conversion by `what`.

    `name` is that of the NumPy function that would convert, and `remedy` is what keeps the derivative.
    """
    replacement = _REPLACEMENTS.get(name) or (f"kg.{name}" if name in sys.modules["kerngrad"].__all__ else "")
    remedy = remedy or f"use {replacement or 'the operators and functions of kerngrad, or a kg.CustomOp'}"
    return GradientError(
        f"{what} would turn an array that carries a derivative into plain numbers, which have none",
        hint=f"To keep the derivative, {remedy}. For a constant, call .numpy() or .item(), or take "
        "kg.detach(...).",
    )


def check(array: Any, what: str) -> None:
    """Refuse to hand a live array to `what`, from a method that knows no more of its caller than that."""
    if not blocks.open or not is_live(array):
        return
    module, name = _outermost_library_call(sys._getframe(2))
    if module.startswith("numpy.testing") or name in _TESTS:
        return
    if not module or name.startswith("_"):
        raise _refusal("SciPy" if module.startswith("scipy") else what)
    raise _refusal(f"{module.partition('.')[0]}'s {name}()", name)


def _outermost_library_call(frame: FrameType | None) -> tuple[str, str]:
    """The module and the name of the function by which the user entered NumPy or SciPy, if in Python."""
    found = "", ""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in _LIBRARIES:
            found = module, frame.f_code.co_name
        elif module != __name__:
            break
        frame = frame.f_back
    return found


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`__array_ufunc__`, for a call that is not one of the arrays' own operators."""
    if not blocks.open:
        return getattr(ufunc, method)(*map(_values, inputs), **{k: _values(v) for k, v in options.items()})
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    written = inputs[:1] if method == "at" else options.get("out", ())
    if _has_floats(written) and holds_live([*inputs, *options.values()]):
        raise _refusal("writing into a NumPy array", remedy="make that a kg.Array")
    return _call(getattr(ufunc, method), name, inputs, options)


def call_function(
    function: Any, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`__array_function__`. Unless an array is live, NumPy goes on as if arrays had no such method."""
    if not all(issubclass(cls, np.ndarray | ArrayBase) for cls in types):
        return NotImplemented

    def default(*args: Any, **kwargs: Any) -> Any:
        return _NUMPY.__array_function__(function, (np.ndarray,), args, kwargs)

    name = function.__name__
    if not blocks.open or not holds_live([*args, *kwargs.values()]):
        return default(*args, **kwargs)
    if name in _WRITERS or _has_floats(kwargs.get("out")):
        raise _refusal(f"`{name}`", name)
    if name == "full_like" and not holds_live([*args[1:], *kwargs.values()]):
        name = "empty_like"
    return _call(default, name, args, kwargs)


def _call(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function on the arrays' values. Only its result shows whether it has lost a derivative."""
    result = function(*_values(args), **{key: _values(value) for key, value in kwargs.items()})
    if name not in _ONLY_SHAPES and _has_floats(result) and holds_live([*args, *kwargs.values()]):
        raise _refusal(f"`{name}`", name)
    return result


def _values(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_values, value))
    if not _is_array(value):
        return value
    return value._peek() if is_live(value) else np.asarray(value)


def _has_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_floats, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "biuSU"
    return isinstance(value, float | complex)
