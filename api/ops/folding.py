"""Constant folding of arithmetic on 0-d arrays of floats, for which a launch would be most of the cost.

It has the bits of the kernel. These operators are correctly rounded, and an f64 is so much wider than an f32
that rounding twice changes nothing.
"""

import ctypes
import operator
from collections.abc import Callable
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.arrays.pending import PendingArray
from kerngrad.language.types import bool_, f32, f64
from kerngrad.ops.fusion import constant
from kerngrad.runtime import deferred, scalars
from kerngrad.runtime.cpu.device import CPU

_single = ctypes.c_float
_OPERATORS: dict[str, Callable[[float, float], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def _known(operand: Any) -> tuple[float, object] | None:
    """The value and the type of a Python float, or of a 0-d array of floats that takes no launch to read."""
    if type(operand) is float:
        return operand, None
    if type(operand) is PendingArray:
        node = operand._deferred
        return (node.value, node.dtype) if type(node.value) is float else None
    if type(operand) is Array and not operand.shape and ((dtype := operand.dtype) is f32 or dtype is f64):
        buffer = (view := operand.views[0]).buffer
        if buffer.device is CPU and buffer.taint is None:
            return scalars.load(view), dtype
    return None


def _fold(symbol: str, left: Any, right: Any) -> tuple[Any, Any] | None:
    """The value and the type of `left symbol right`, if the operands are known and of one type."""
    if not (first := _known(left)) or not (second := _known(right)):
        return None
    if not (function := _OPERATORS.get(symbol)) or not scalars.is_unobserved():
        return None
    (x, dtype), (y, other) = first, second
    if dtype is None:
        dtype, x = other, _single(x).value if other is f32 else x
    elif other is None:
        y = _single(y).value if dtype is f32 else y
    elif other is not dtype:
        return None
    if symbol == "/" and not y:
        return None
    if type(value := function(x, y)) is bool:
        return value, bool_
    return _single(value).value if dtype is f32 else value, dtype


def binary(symbol: str, left: Any, right: Any) -> Array | None:
    """The result of an operator, as a pending array whose value is known. None if it cannot be folded."""
    if type(left) is PendingArray and left._deferred.value is None:  # the usual case, in a chain
        return None
    folded = _fold(symbol, left, right)
    return None if folded is None else constant(*folded)


def in_place(symbol: str, target: Array, right: Any) -> bool:
    """Make an augmented assignment if it can be folded, and say whether it could."""
    folded = _fold(symbol, target, right)
    return folded is not None and store(target, *folded)


def store(target: Array, value: float, dtype: object) -> bool:
    """Store a known value in a 0-d array of its type unless that takes a command, and say if it was done."""
    buffer = (view := target.views[0]).buffer
    if target.dtype is not dtype or buffer.device is not CPU or not buffer.writable or buffer.taint:
        return False
    if buffer.has_readers:
        deferred.before_change(buffer)
    if buffer.hooks:
        return False
    scalars.store(view, value)
    return True
