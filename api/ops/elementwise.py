"""Operators and functions, applied to each element."""

import builtins
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from kerngrad.arrays import hostdata, operators
from kerngrad.arrays.array import Array, allocate, check_fit, check_writable
from kerngrad.arrays.creation import array
from kerngrad.arrays.pending import PendingArray
from kerngrad.language import intrinsics, types
from kerngrad.language.function import func
from kerngrad.language.library.declare import builtin
from kerngrad.language.types import ScalarType
from kerngrad.ops import folding, fusion, products, reductions
from kerngrad.ops.broadcasting import check_stretches
from kerngrad.ops.fusion import defer, shape_of, term_of
from kerngrad.ops.inference import typing_of
from kerngrad.ops.launching import STORE, Node, Operation, operation
from kerngrad.ops.operands import (
    OPERANDS,
    as_matrices,
    copy_if_overlapping,
    device_of,
    holds_floats,
    lined_up,
    weakened,
)
from kerngrad.protocol.expressions import Call, Item, Operator, TreeDef, Write
from kerngrad.runtime import deferred
from kerngrad.runtime.monitor import blocks
from kerngrad.runtime.recorders import thread
from kerngrad.runtime.scalars import is_unobserved

_PLAIN = frozenset([Array, PendingArray, float])
"""The classes of the operands that an operator takes as they are."""


def apply(untyped: Operation, operands: Sequence[Any]) -> Any:
    """The array of an operation's results on each element of its operands, or the tuples of such arrays."""
    if thread.block is None and (result := folding.call(untyped, operands)) is not None:
        return result
    result = defer(untyped, operands)
    return _launch(untyped, operands) if result is None else result


def _launch(untyped: Operation, operands: Sequence[Any]) -> Any:
    """`apply`, at once."""
    typing = typing_of(untyped, operands)
    device, shape = device_of(operands), shape_of(operands)
    if typing.writes:  # which may be to what an operand reads
        deferred.flush()
    node = Node(typing.operation, *[term_of(operand, shape) for operand in operands])
    results = [allocate(shape, dtype, device, zero=False) for dtype in typing.dtypes]
    if results:
        writes = [Node(STORE, *results, node)] if typing.structure is None else _unpacking(results, node)
        fusion.launch(untyped.name, writes, shape)
    return _unflatten(typing.structure, iter(results))


def _unpacking(targets: Sequence[Array], call: Node) -> list[Node]:
    """The nodes that store each leaf of a call's result."""
    return [Node(STORE, target, Node(_item(n), call)) for n, target in enumerate(targets)]


def _unflatten(structure: TreeDef, arrays: Iterator[Array]) -> Any:
    return next(arrays) if structure is None else tuple([_unflatten(part, arrays) for part in structure])


@functools.cache
def _item(position: int) -> Operation:
    return operation("item", Item(position), ("results",))


@functools.cache
def _operator(name: str, symbol: str, count: int) -> Operation:
    return operation(name, Operator(symbol), ("left", "right") if count == 2 else ("operand",))


@functools.cache
def _augmented(name: str, symbol: str) -> Operation:
    return operation(name, Write(symbol), ("left", "right"))


@functools.cache
def calling(
    name: str, count: int, arguments: tuple[TreeDef, ...] | None = None, keywords: tuple[str, ...] = ()
) -> Operation:
    """The operation that calls its first operand with `count` others, by default each as one argument."""
    names = ("function", *(f"argument_{n + 1}" for n in range(count)))
    return operation(name, Call((None,) * count if arguments is None else arguments, keywords), names)


# Operators


def unary(name: str, symbol: str, operand: Array) -> Any:
    """A unary operator of `Array`."""
    if symbol == "abs":
        return apply(calling(name, 1), (intrinsics.abs, operand))
    return apply(_operator(name, symbol, 1), (operand,))


def binary(name: str, symbol: str, left: Any, right: Any) -> Any:
    """A binary operator of `Array`, in its plain or its reflected form."""
    if type(right) is int and holds_floats(left):
        right = float(right)
    if type(left) not in _PLAIN or type(right) not in _PLAIN or symbol in ("**", "@"):
        if not (isinstance(left, OPERANDS) and isinstance(right, OPERANDS)):
            return NotImplemented
        left, right = _pair(symbol, left, right)
        if _is_matrix_product(symbol, left, right):
            dtype = typing_of(_operator("multiply", "*", 2), (left, right)).dtypes[0]
            return products.matrix_product(left, right, dtype)
        if _is_power(symbol, left, right):
            return apply(calling(name, 2), (_power, left, right))
    if thread.block is None and (result := folding.binary(symbol, left, right)) is not None:
        return result
    result = defer(untyped := _operator(name, symbol, 2), (left, right))  # `apply`, without a call's cost
    return _launch(untyped, (left, right)) if result is None else result


@builtin
def _power(left: Any, right: Any) -> Any:
    """`**` with a Python float, which is not compiled in. All threads take the same branch."""
    return left**2 if right == 2 else left**0.5 if right == 0.5 else left**right


def in_place(name: str, symbol: str, left: Array, right: Any) -> Any:
    """An augmented assignment to an `Array`, such as `+=`."""
    if type(right) is int and holds_floats(left):
        right = float(right)
    if not left.shape and folding.in_place(symbol, left, right):
        return left
    if not isinstance(right, OPERANDS):
        return NotImplemented
    for view in left.views:
        check_writable(view)
    if type(right) not in _PLAIN:
        _, right = _pair(symbol, left, right)
    if _is_matrix_product(symbol, left, right):
        if (product := binary(name, symbol, left, right)).shape != left.shape:
            raise ValueError(f"the product has shape {product.shape}, but the array has shape {left.shape}")
        left.assign(product)
        return left
    shape = left.shape
    if isinstance(right, Array):
        device_of((left, right))
        if right.shape != shape:
            check_stretches(right.shape, shape)
    if symbol in ("+", "-", "*", "|", "^"):  # Such an operand goes into the array, as a divisor does not.
        if isinstance(right, Array):
            check_fit(right, left.dtype)
        elif isinstance(right, np.integer) and left.views[0].buffer.scalar.kind in "iu":
            hostdata.check_range(np.asarray(right), left.views[0].buffer.scalar)
    for view in left.views:
        deferred.before_change(view.buffer)
    right = copy_if_overlapping(left, term_of(right, shape), same_index=True)
    if _is_power(symbol, left, right):
        write = Node(STORE, left, Node(calling(name, 2), _power, left, right))
    else:  # Written as the user wrote it, since `+=` keeps what `no_grad` must not cut.
        write = Node(_augmented(name, symbol), left, right)
    fusion.launch(name, (write,), shape)
    return left


def _pair(symbol: str, left: Any, right: Any) -> list[Any]:
    """The two operands of an operator, as its kernel takes them."""
    values, device = [left, right], device_of((left, right))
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


# Copies of pending arrays, which need no launch of their own


def cast(source: Array, dtype: Any) -> Array | None:
    """`source.astype(dtype)` as an operation on each element, if the type is a scalar one."""
    wanted = types.resolve(types.as_dtype(dtype))
    return apply(calling("astype", 1), (wanted, source)) if isinstance(wanted, ScalarType) else None


def store(target: Array, source: Array) -> bool:
    """Compute a pending array straight into a target, if that means the same as a copy. Say if it did."""
    pending = source._deferred
    # To a block, a copy of constants may set a parameter's value, and it clears what monitors have marked.
    if blocks.open or pending.dtype is not target.dtype or pending.shape != target.shape:
        return False
    if pending.value is not None and is_unobserved():
        return folding.store(target, pending.value)
    (view,) = target.views
    if view.buffer.taint or source.device != view.buffer.device.name:
        return False
    check_writable(view)
    deferred.before_change(view.buffer)
    if not isinstance(node := term_of(source, target.shape), Node):
        return False
    fusion.launch("store", (Node(STORE, target, node),), target.shape)
    return True


# Functions


def call_builtin(function: Any, args: Sequence[Any], kwargs: dict[str, Any], found: Array) -> Any:
    """Apply a built-in that was called on the host with arrays or lists of them, of which one was `found`."""
    if len(args) == 1 and args[0] is found and not kwargs and function not in reductions.BY_BUILTIN:
        return apply(calling(function.name, 1), (function, found))
    is_plain = not kwargs and _PLAIN.issuperset(builtins.map(type, args))
    if not is_plain:
        args = [_stacked(value, found.device) for value in args]
        kwargs = {name: _stacked(value, found.device) for name, value in kwargs.items()}
    is_choice = len(args) > 1 and function in (intrinsics.min, intrinsics.max)
    if not is_choice and (reduction := reductions.BY_BUILTIN.get(function)):
        return reduction(*args, **kwargs)
    if not is_plain:
        args = list(function.signature.bind(*args, **kwargs).args if kwargs else args)
        args, condition = lined_up(args, device_of(args)), int(function is intrinsics.where)
        args = args[:condition] + weakened(args[condition:])
    return apply(calling(function.name, len(args)), (function, *args))


def _stacked(value: Any, device: str) -> Any:
    return array(value, device=device) if hostdata.holds_arrays(value) else value


def map(function: Callable[..., Any], /, *operands: Any) -> Any:
    """Calls a function on each element of some arrays, in one launch, and gives an array of the results.

    It takes a `@kg.func`, a plain function or lambda in the kernel language, a built-in or a type. The
    operands broadcast, and those that are not arrays go to every call. A tuple gives a tuple of arrays.
    """
    if not callable(function):
        raise TypeError(f"kg.map takes a function and then its operands, not a {type(function).__name__}")
    device = device_of(operands)
    function = func(function) if isinstance(function, FunctionType) else function
    return apply(calling("map", len(operands)), (function, *lined_up(list(operands), device)))


def update(name: str, targets: Sequence[Array], rule: Any, *operands: Any) -> None:
    """Store what `rule(*operands)` returns, a tuple, in the `targets`, at each element and in one launch.

    An array among the operands stands for its element, unless it is in a `Whole`. It may be a target itself,
    but must not overlap one in any other way.
    """
    for target in targets:
        for view in target.views:
            deferred.before_change(view.buffer)
    shape = targets[0].shape
    call = Node(calling(name, len(operands)), rule, *[term_of(operand, shape) for operand in operands])
    fusion.launch(name, _unpacking(targets, call), shape)


operators.install(
    SimpleNamespace(
        unary=unary, binary=binary, in_place=in_place, call_builtin=call_builtin, cast=cast, store=store
    )
)
