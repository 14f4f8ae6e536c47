"""The methods of a `CustomOp`: how they are called, and what they may keep on its instance."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, describe, float_views, mapped
from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.opaque.monitor import OpaqueCallMonitor
from kerngrad.language.errors import Frame, GradientError
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import View


class Op:
    """The methods of a `CustomOp`, none of which is implemented."""

    def eval(self, *inputs: Any) -> Any:
        """Return an array or a tuple. Arrays come as read-only copies, which later writes cannot change."""
        raise NotImplementedError(f"{type(self).__name__} must define eval")

    def vjp(self, *output_grads: Array) -> Any:
        """Return the gradients of the inputs."""
        raise NotImplementedError

    def jvp(self, *input_duals: Array) -> Any:
        """Return the tangents of the outputs."""
        raise NotImplementedError


class WrappedOp(Op):
    """An op whose methods call those of another, as for a batch. Errors speak of that one."""

    op: Op


def class_of(op: Op) -> type[Op]:
    """The user's class behind an op."""
    return class_of(op.op) if isinstance(op, WrappedOp) else type(op)


def read_only_copies(inputs: Any) -> tuple[Any, list[tuple[View, View]]]:
    """The inputs with a read-only copy in place of each array, and each view paired with that of its copy."""
    pairs: list[tuple[View, View]] = []

    def read_only(array: Array) -> Array:
        copy = array.copy()
        for view in copy.views:
            view.buffer.foreign, view.buffer.writable = True, False
        pairs.extend(zip(array.views, copy.views, strict=True))
        return copy

    return mapped(read_only, inputs), pairs


def evaluate(op: Op, copies: Any, varied: list[View], monitor: OpaqueCallMonitor | None) -> tuple[Any, Any]:
    """Run `eval`, and return its result twice: as it is, and as copies, since the instance may keep it."""
    arguments = [view for array in arrays_in(copies) for view in array.views]
    with monitor.open(arguments, varied) if monitor else contextlib.nullcontext():
        result = op.eval(*copies)
        if not arrays_in(result):
            raise TypeError(f"{class_of(op).__name__}.eval must return kg.Arrays, not {describe(result)}")
        with recorders.hidden():
            return result, mapped(Array.copy, result)


def attribute_arrays(op: Op, shared: bool) -> list[Array | NDArray[Any]]:
    """The arrays among an op's attributes: if `shared` those that others can reach too, else the rest."""
    found, attributes = [], vars(op)
    for name in [name for name, value in attributes.items() if isinstance(value, Array | np.ndarray)]:
        base = attributes[name]._base if isinstance(attributes[name], Array) else attributes[name].base
        # A private one has two references here: that of the instance, and the argument.
        if shared == (base is not None or sys.getrefcount(attributes[name]) > 2):
            found.append(attributes[name])
    return found


def float_arrays(value: Any) -> list[Array]:
    """The arrays that hold floats, in order, and as often as they occur."""
    found: list[Array] = []
    mapped(lambda array: found.append(array) or array, value)  # type: ignore[func-returns-value]
    return [array for array in found if float_views(array)]


def floats_in(value: Any) -> list[View]:
    """The views of floats in the `float_arrays`, in order."""
    return [view for array in float_arrays(value) for view in float_views(array)]


_copies: weakref.WeakValueDictionary[int, Array | NDArray[Any]] = weakref.WeakValueDictionary()
"""The latest copy of each array, by the array's id. All nodes that find the array unchanged share it."""


def fingerprint(array: Array | NDArray[Any]) -> object:
    """A value that changes with an array's type, shape or contents."""
    if isinstance(array, Array):
        return array.dtype, array.device, [(view.shape, checksum(view)) for view in array.views]
    return array.dtype, array.shape, 0 if array.dtype.hasobject else checksum(array)


def shared_copy(array: Array | NDArray[Any]) -> Any:
    """A copy of an array, which is an earlier one if the array has not changed since."""
    copy = _copies.get(id(array))
    if type(copy) is not type(array) or fingerprint(copy) != fingerprint(array):
        with recorders.paused():
            copy = _copies[id(array)] = array.copy()
    return copy


def frame_of(op: Op, method: str = "eval") -> Frame:
    """The source location of one of an op's methods, for an error."""
    code = getattr(getattr(class_of(op), method), "__code__", Op.eval.__code__)
    return Frame(code.co_filename, code.co_firstlineno, 1, method)


def has_rule(op: Op, rule: str) -> bool:
    return getattr(class_of(op), rule) is not getattr(Op, rule)


def require_rule(op: Op, rule: str) -> None:
    if not has_rule(op, rule):
        mode = "forward" if rule == "jvp" else "reverse"
        message = f"a derivative passes through {class_of(op).__name__}, which has no rule for {mode} mode"
        raise GradientError(message, [frame_of(op)], f"Give it a method `{rule}`.")


def call_rule(op: Op, rule: str, arguments: Sequence[Array], wanted: Any) -> list[tuple[View, View]]:
    """Run `vjp` or `jvp`, and pair each view of floats in `wanted` with the derivative returned for it."""
    result, targets = getattr(op, rule)(*arguments), float_arrays(wanted)
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(results) != len(targets) and isinstance(wanted, tuple) and len(results) == len(wanted):
        results = [
            r for r, each in zip(results, wanted, strict=True) if float_arrays(each)
        ]  # one for every input
    what = f"{class_of(op).__name__}.{rule}"
    if len(results) != len(targets):
        message = f"{what} returned {len(results)} derivatives for {len(targets)} arrays that hold floats"
        raise GradientError(message, [frame_of(op, rule)], "Return one for each, or None for zeros.")
    pairs: list[tuple[View, View]] = []
    for target, data in zip(targets, results, strict=True):
        if data is not None:
            shape = data.views[0].shape if isinstance(data, Array) else getattr(data, "shape", None)
            if shape != target.views[0].shape:
                message = f"{what} returned {describe(data)} for {describe(target)}"
                raise GradientError(message, [frame_of(op, rule)], "A derivative has the shape of its array.")
            (staged := zeros_like(target)).assign(data)
            pairs += zip(float_views(target), float_views(staged), strict=True)
    return pairs
