"""Operators and functions, applied to each element."""

import dis
import functools
import itertools
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from kerngrad.arrays import hostdata, operators
from kerngrad.arrays.array import Array, allocate, check_fit, check_writable
from kerngrad.arrays.creation import array
from kerngrad.language import intrinsics
from kerngrad.language.function import Function, func
from kerngrad.language.types import ScalarType
from kerngrad.ops import reductions
from kerngrad.ops.broadcasting import check_stretches
from kerngrad.ops.launching import Results, launch
from kerngrad.ops.operands import (
    OPERANDS,
    as_matrices,
    copy_if_overlapping,
    device_of,
    holds_floats,
    lined_up,
    weakened,
)
from kerngrad.runtime.memory import Device

_POWER = "{left} ** 2 if right == 2 else {left} ** 0.5 if right == 0.5 else {left} ** right"
"""The code of `**` with a Python float, which is not compiled in. All threads take the same branch."""

_results_code = functools.cache(Results.code)


def _evaluate(name: str, expression: str, count: int | None, device: Device, operands: dict[str, Any]) -> Any:
    """Launch an expression, and return a new array of its values, or a tuple of `count` arrays."""
    results = operands["results"] = Results(device, tuple(operands.values()))
    launch(name, _results_code(expression, count), operands)
    return results.arrays[0] if count is None else tuple(results.arrays.values())


def unary(name: str, symbol: str, operand: Array) -> Any:
    """A unary operator of `Array`."""
    return _evaluate(name, symbol + "({operand})", None, operand.views[0].buffer.device, {"operand": operand})


def binary(name: str, symbol: str, left: Any, right: Any) -> Any:
    """A binary operator of `Array`, in its plain or its reflected form."""
    if not (isinstance(left, OPERANDS) and isinstance(right, OPERANDS)):
        return NotImplemented
    device = device_of((left, right))
    left, right = _pair(symbol, left, right, device)
    if _is_matrix_product(symbol, left, right):
        empties = [allocate((0,), operand.dtype, device, zero=False) for operand in (left, right)]
        return reductions.matrix_product(left, right, binary("mul", "*", *empties).dtype)
    expression = _POWER if _is_power(symbol, left, right) else f"{{left}} {symbol} {{right}}"
    return _evaluate(name, expression, None, device, {"left": left, "right": right})


def in_place(name: str, symbol: str, left: Array, right: Any) -> Any:
    """An augmented assignment to an `Array`, such as `+=`."""
    if not isinstance(right, OPERANDS):
        return NotImplemented
    for view in left.views:
        check_writable(view)
    _, right = _pair(symbol, left, right, device_of((left, right)))
    if _is_matrix_product(symbol, left, right):
        if (product := binary(name, symbol, left, right)).shape != left.shape:
            raise ValueError(f"the product has shape {product.shape}, but the array has shape {left.shape}")
        left.assign(product)
        return left
    if isinstance(right, Array) and right.shape != left.shape:
        check_stretches(right.shape, left.shape)
    if symbol in ("+", "-", "*", "|", "^"):  # Such an operand goes into the array, as a divisor does not.
        if isinstance(right, Array):
            check_fit(right, left.dtype)
        elif isinstance(right, np.integer) and left.views[0].buffer.scalar.kind in "iu":
            hostdata.check_range(np.asarray(right), left.views[0].buffer.scalar)
    # Written as the user wrote it, since `+=` keeps what `no_grad` must not cut.
    code = "{left} = " + _POWER if _is_power(symbol, left, right) else f"{{left}} {symbol}= {{right}}"
    launch(name, code, {"left": left, "right": copy_if_overlapping(left, right, same_index=True)})
    return left


def _pair(symbol: str, left: Any, right: Any, device: Device) -> list[Any]:
    """The two operands of an operator, as its kernel takes them."""
    values = [left, right]
    if symbol == "@" and not _is_matrix_product(symbol, left, right):
        return [as_matrices(x, device) if isinstance(x, np.ndarray) else x for x in values]
    return weakened(lined_up(values, device))


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Array) and isinstance(value.dtype, ScalarType))


def _is_matrix_product(symbol: str, left: Any, right: Any) -> bool:
    """Whether this is `@` between arrays of numbers, whose own axes are then the rows and columns."""
    return symbol == "@" and _holds_numbers(left) and _holds_numbers(right)


def _is_power(symbol: str, left: Any, right: Any) -> bool:
    return symbol == "**" and type(right) is float and holds_floats(left)


def call_builtin(function: Any, args: Sequence[Any], kwargs: dict[str, Any], device: Device) -> Any:
    """Apply a built-in that was called on the host with arrays, or with lists of them."""
    args = [_stacked(value, device) for value in args]
    kwargs = {name: _stacked(value, device) for name, value in kwargs.items()}
    is_choice = len(args) > 1 and function in (intrinsics.min, intrinsics.max)
    if not is_choice and (reduction := reductions.BY_BUILTIN.get(function)):
        return reduction(*args, **kwargs)
    if kwargs:
        args = list(function.signature.bind(*args, **kwargs).args)
    device = device_of(args)
    args, condition = lined_up(args, device), int(function is intrinsics.where)
    return _apply(function.name, function, args[:condition] + weakened(args[condition:]), device)


def _stacked(value: Any, device: Device) -> Any:
    return array(value, device=device.name) if hostdata.holds_arrays(value) else value


def map(function: Callable[..., Any], /, *operands: Any) -> Any:
    """Calls a function on each element of some arrays, in one launch, and gives an array of the results.

    It takes a `@kg.func`, a plain function or lambda in the kernel language, a built-in or a type. The
    operands broadcast, and those that are not arrays go to every call. A tuple gives a tuple of arrays.
    """
    if not callable(function):
        raise TypeError(f"kg.map takes a function and then its operands, not a {type(function).__name__}")
    device = device_of(operands)
    function = func(function) if isinstance(function, FunctionType) else function
    return _apply("map", function, lined_up(list(operands), device), device)


def _apply(name: str, function: Any, values: list[Any], device: Device) -> Any:
    """Launch a call of a function on each element of its broadcast arguments."""
    names, expression = _call_code(len(values))
    operands = dict(zip(names, [function, *values], strict=True))
    return _evaluate(name, expression, _count_results(function), device, operands)


@functools.cache
def _call_code(count: int) -> tuple[list[str], str]:
    """The names of the operands, and the expression, for a call with `count` arguments."""
    names = [f"argument_{n + 1}" for n in range(count)]
    return ["function", *names], f"function({', '.join(f'{{{name}}}' for name in names)})"


def _count_results(function: Any) -> int | None:
    """The length of the tuple that a function returns, if it returns one."""
    function = function.__func__ if isinstance(function, MethodType) else function
    if not isinstance(function, Function):
        return None
    declared = function.annotations.get("return")
    return len(declared) if type(declared) is tuple else _returned_tuple(function.code)


@functools.lru_cache(maxsize=256)
def _returned_tuple(code: CodeType) -> int | None:
    """The length of the first tuple that a `return` statement builds in some bytecode, if any."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return next((a.arg for a, b in pairs if (a.opname, b.opname) == ("BUILD_TUPLE", "RETURN_VALUE")), None)


operators.install(SimpleNamespace(unary=unary, binary=binary, in_place=in_place, call_builtin=call_builtin))
