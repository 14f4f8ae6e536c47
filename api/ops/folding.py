"""Constant folding of operations on 0-d arrays of floats, for which a launch would be most of the cost.

It has the bits of the kernel. Python does the arithmetic operators, which are correctly rounded: an f64 is so
much wider than an f32 that rounding twice changes nothing. Any other operation calls its compiled code.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.pending import PendingArray
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.types import SCALARS, bool_, f32, f64, host
from kerngrad.ops import fusion
from kerngrad.ops.fusion import constant
from kerngrad.ops.inference import typing_of
from kerngrad.ops.launching import BUILT_IN, STORE, Node, Operation
from kerngrad.runtime import deferred, recorders, scalars
from kerngrad.runtime.commands import Command
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.write_hooks import lock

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


def _known(operand: Any) -> tuple[float, Any] | None:
    """The value and the type of a Python float, or of a 0-d array of floats that takes no launch to read."""
    if type(operand) is float:
        return operand, None
    if type(operand) is PendingArray:
        node = operand._deferred
        return (node.value, node.dtype) if type(node.value) is float else None
    if type(operand) is Array and not operand.shape and ((dtype := operand.dtype) is f32 or dtype is f64):
        buffer = (view := operand.views[0]).buffer
        if buffer.device is CPU and buffer.taint is None:
            return scalars.cell(view).value, dtype
    return None


def binary(symbol: str, left: Any, right: Any) -> Array | None:
    """`left symbol right` as a pending array whose value is known, if the operands are, and of one type."""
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
        return constant(value, bool_)
    return constant(_single(value).value if dtype is f32 else value, dtype)


class _Evaluator(recorders.BaseRecorder):
    """The kernel of one operation, bound for good to 0-d arrays of its own. It records their one launch."""

    launch: KernelLaunch

    def __init__(self, typed: Operation, operands: Sequence[Any], result: Array) -> None:
        self._inputs = [scalars.cell(each.views[0]) for each in operands if isinstance(each, Array)]
        self._output, self.dtype = scalars.cell(result.views[0]), result.views[0].buffer.scalar
        floats = [each for each in operands if type(each) is float]
        self._pack = struct.Struct(f"<{len(floats)}d").pack
        self._arrays = operands, result
        recorders.thread.base = self  # `recorders.stacked` would evaluate all pending arrays.
        try:
            fusion.launch(typed.name, [Node(STORE, result, Node(typed, *operands))], ())
        finally:
            recorders.thread.base = None
        self.is_sound = self.launch.scalars == self._pack(*floats)
        """Whether the kernel takes just the Python floats as its scalars, and in their order."""
        self._call = self.launch.primal()

    def handle(self, command: Command) -> None:
        if isinstance(command, KernelLaunch):
            self.launch = command
        self.pass_on(command)

    def __call__(self, elements: Sequence[float], floats: Sequence[float]) -> Any:
        with lock:
            for cell, element in zip(self._inputs, elements):  # noqa: B905  `strict` is slow to parse.
                cell.value = element
            self._call(self.launch.views, self._pack(*floats), None)
            return self._output.value


@functools.lru_cache(maxsize=1024)
def _evaluator(untyped: Operation, is_wide: bool, *kinds: Any) -> _Evaluator | None:
    """The evaluator of an operation on built-ins, 0-d arrays (by their type's name) and floats (as None)."""
    operands = [
        n + 0.5 if kind is None else allocate((), SCALARS[kind], CPU, True) if type(kind) is str else kind
        for n, kind in enumerate(kinds)
    ]
    typing = typing_of(untyped, operands)
    if not typing.may_defer or typing.dtypes[0] not in (f32, f64, bool_):
        return None
    evaluator = _Evaluator(typing.operation, operands, allocate((), typing.dtypes[0], CPU, True))
    return evaluator if evaluator.is_sound else None


def call(untyped: Operation, operands: Sequence[Any]) -> Array | None:
    """The result of any operation, as a pending array whose value is known. None if it cannot be folded."""
    kinds: list[object] = []
    elements: list[float] = []
    floats: list[float] = []
    for operand in operands:
        if type(operand) is float:
            kinds.append(None)
            floats.append(operand)
        elif isinstance(operand, BUILT_IN):
            kinds.append(operand)
        elif known := _known(operand):
            kinds.append(known[1].name)
            elements.append(known[0])
        else:
            return None
    if not elements or not scalars.is_unobserved():
        return None
    evaluator = _evaluator(untyped, host.float_type is f64, *kinds)
    return None if evaluator is None else constant(evaluator(elements, floats), evaluator.dtype)


def in_place(symbol: str, target: Array, right: Any) -> bool:
    """Make an augmented assignment if it can be folded, and say whether it could.

    It repeats `binary` and `store` for a plain target, since their calls would be a third of its cost.
    """
    buffer, dtype = (view := target.views[0]).buffer, target.dtype
    if (dtype is not f32 and dtype is not f64) or buffer.device is not CPU or not buffer.writable:
        return False
    if not (known := _known(right)) or not (function := _OPERATORS.get(symbol)):
        return False
    y, other = known
    if (other is not dtype and other is not None) or buffer.taint or not scalars.is_unobserved():
        return False
    if other is None and dtype is f32:
        y = _single(y).value
    if buffer.has_readers:
        deferred.before_change(buffer)
    if buffer.hooks or (symbol == "/" and not y):
        return False
    cell = scalars.cell(view)
    with lock:  # A launch's `+=` on one element is atomic too.
        cell.value = function(cell.value, y)
    return True


def store(target: Array, value: float) -> bool:
    """Store a known value in a 0-d array of its type unless that takes a command, and say if it was done."""
    buffer = (view := target.views[0]).buffer
    if buffer.device is not CPU or not buffer.writable or buffer.taint:
        return False
    if buffer.has_readers:
        deferred.before_change(buffer)
    if buffer.hooks:
        return False
    scalars.cell(view).value = value
    return True
