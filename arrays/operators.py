"""Python's operators on `kg.Array`, and its place among NumPy's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from kerngrad.arrays import conversions
from kerngrad.language.types import ArrayBase
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import View

_Method = Callable[[Any, Any], Any]
_BY_UFUNC: dict[np.ufunc, tuple[str, str]] = {}
"""For each ufunc, the name and the symbol of the operator for which a NumPy array calls it."""


class Expressions(Protocol):
    """What carries out the operators, by launching kernels. That is a layer above, in `api/ops/`."""

    def unary(self, name: str, symbol: str, operand: Any) -> Any: ...

    def binary(self, name: str, symbol: str, left: Any, right: Any) -> Any: ...

    def in_place(self, name: str, symbol: str, left: Any, right: Any) -> Any: ...

    def call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], found: Any) -> Any: ...

    def cast(self, source: Any, dtype: Any) -> Any:
        """`astype` of a pending array as a further operation, or None if it cannot be one."""

    def store(self, target: Any, source: Any) -> bool:
        """Compute a pending array straight into another if that may be done, and say whether it was."""


expressions: Expressions


def install(given: Expressions) -> None:
    """Give arrays their operators. `import kerngrad` does this."""
    global expressions
    expressions = given


def _unary(name: str, symbol: str) -> Callable[[Any], Any]:
    return lambda self: expressions.unary(name, symbol, self)


def _comparison(symbol: str, ufunc: np.ufunc) -> _Method:
    """The method of an operator with the array on its left. It also enters the operator in `_BY_UFUNC`."""
    name, _ = _BY_UFUNC[ufunc] = ufunc.__name__, symbol
    return lambda self, other: expressions.binary(name, symbol, self, other)


def _binary(symbol: str, ufunc: np.ufunc) -> tuple[_Method, _Method, _Method]:
    """The plain, the reflected and the in-place method."""
    name = ufunc.__name__
    return (
        _comparison(symbol, ufunc),
        lambda self, other: expressions.binary(name, symbol, other, self),
        lambda self, other: expressions.in_place(name, symbol, self, other),
    )


class Operators(ArrayBase):
    """The operators of `Array`. It has no public name, since each would hide a struct's field."""

    __slots__ = ()

    views: tuple[View, ...]

    __add__, __radd__, __iadd__ = _binary("+", np.add)
    __sub__, __rsub__, __isub__ = _binary("-", np.subtract)
    __mul__, __rmul__, __imul__ = _binary("*", np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary("/", np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("//", np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary("%", np.remainder)
    __pow__, __rpow__, __ipow__ = _binary("**", np.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary("@", np.matmul)
    __and__, __rand__, __iand__ = _binary("&", np.bitwise_and)
    __or__, __ror__, __ior__ = _binary("|", np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary("^", np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary("<<", np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(">>", np.right_shift)

    __neg__ = _unary("negative", "-")
    __pos__ = _unary("positive", "+")
    __invert__ = _unary("invert", "~")
    __abs__ = _unary("absolute", "abs")

    __eq__ = _comparison("==", np.equal)
    __ne__ = _comparison("!=", np.not_equal)
    __lt__ = _comparison("<", np.less)
    __le__ = _comparison("<=", np.less_equal)
    __gt__ = _comparison(">", np.greater)
    __ge__ = _comparison(">=", np.greater_equal)

    # No two live arrays have the same hash, so a dict or a set never needs `==` to tell them apart.
    __hash__ = object.__hash__

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return expressions.call_builtin(function, args, kwargs, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`data * array` is an expression. Any other use of a ufunc converts the array."""
        is_operator = method == "__call__" and ufunc in _BY_UFUNC
        if is_operator and not options and isinstance(inputs[0], np.ndarray | np.generic):
            return expressions.binary(*_BY_UFUNC[ufunc], *inputs)
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(array, ArrayBase) for array in written):
            return NotImplemented
        return conversions.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Any, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return conversions.call_function(function, types, args, kwargs)

    def _carries_a_derivative(self) -> bool:
        buffers = [view.buffer for view in self.views]
        return any(
            buffer.scalar.kind == "f"
            and not recorders.is_constant(buffer)
            and (buffer.requires_grad or recorders.carries(buffer))
            for buffer in buffers
        )
