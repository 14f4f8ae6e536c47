"""`kg.CustomOp`: an operation on the host, with derivative rules of its own."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, describe, float_views, mapped
from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.cotangents import Cotangents
from kerngrad.autograd.nodes import HostCall, Node, is_finite
from kerngrad.autograd.opaque.monitor import OpaqueCallMonitor
from kerngrad.language.errors import Frame, GradientError
from kerngrad.runtime import recorders, tracked, untracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import blocks


class CustomOp:
    """Subclass it with `eval`, and `vjp` for reverse mode or `jvp` for forward mode. Then call `apply`.

    The methods may launch kernels, run a tape or call NumPy, and nothing of that is recorded. Each call
    of `apply` makes one instance, so `eval` may keep on `self` what the rules need.

    The rules take one array for each output or input that holds floats, and return one for each input or
    output that does, in a tuple if there are several. None stands for zeros.
    """

    def eval(self, *inputs: Any) -> Any:
        """Return an array or a tuple. Arrays come as read-only copies, which later writes cannot change."""
        raise NotImplementedError(f"{type(self).__name__} must define eval")

    def vjp(self, *output_grads: Array) -> Any:
        """Return the gradients of the inputs."""
        raise NotImplementedError

    def jvp(self, *input_duals: Array) -> Any:
        """Return the tangents of the outputs."""
        raise NotImplementedError

    @classmethod
    def apply(cls, *inputs: Any) -> Any:
        """Run `eval`, and let the open `Tape` or `FwdMode` use the rules."""
        recorder, arrays = recorders.thread.block, _float_arrays(inputs)
        tracked.check_use(sources := [view for array in arrays for view in float_views(array)])
        live = [
            view
            for array in arrays
            for view in float_views(array)
            if recorder and recorder.use(view.buffer) and not recorders.is_constant(view.buffer)
        ]
        op = cls()
        if live and recorder and recorder.tangent_order:
            _require_rule(op, "jvp")
            if recorder.tangent_order > 1:
                message = f"{cls.__name__} has no second derivative, as its rules are not recorded"
                raise GradientError(
                    message, [_frame(op)], "Write it with kernels, and use defjvp for the rule."
                )
        monitor = OpaqueCallMonitor(f"{cls.__name__}.eval", in_framework=False) if recorder else None
        with recorders.hidden():
            result = _evaluate(op, inputs, {view.buffer for view in live}, monitor)
        if monitor:
            private = [
                *arrays_in(result),
                *(each for each in _attribute_arrays(op, shared=False) if isinstance(each, Array)),
            ]
            monitor.taint_writes({view.buffer for array in private for view in array.views})
        if live:
            recorders.submit(_Application(op, inputs, live, result))
        if len(blocks.open) > (recorder is not None):
            tracked.note_results(
                sources, [v.buffer for each in _float_arrays(result) for v in float_views(each)]
            )
        return result


def _evaluate(op: CustomOp, inputs: Any, live: set[Buffer], monitor: OpaqueCallMonitor | None) -> Any:
    """Run `eval` on read-only copies of the inputs, and return copies of its results."""
    pairs: list[tuple[View, View]] = []

    def read_only(array: Array) -> Array:
        copy = array.copy()
        for view in copy.views:
            view.buffer.foreign, view.buffer.writable = True, False
        pairs.extend(zip(array.views, copy.views, strict=True))
        return copy

    copies = mapped(read_only, inputs)
    arguments, varied = [copy for _, copy in pairs], [copy for view, copy in pairs if view.buffer in live]
    with monitor.open(arguments, varied) if monitor else contextlib.nullcontext():
        result = op.eval(*copies)
        if not arrays_in(result):
            raise TypeError(f"{type(op).__name__}.eval must return kg.Arrays, not {describe(result)}")
        return mapped(Array.copy, result)  # The instance may keep its own.


def _attribute_arrays(op: CustomOp, shared: bool) -> list[Array | NDArray[Any]]:
    """The arrays among an op's attributes: if `shared` those that others can reach too, else the rest."""
    found, attributes = [], vars(op)
    for name in [name for name, value in attributes.items() if isinstance(value, Array | np.ndarray)]:
        base = attributes[name]._base if isinstance(attributes[name], Array) else attributes[name].base
        # A private one has two references here: that of the instance, and the argument.
        if shared == (base is not None or sys.getrefcount(attributes[name]) > 2):
            found.append(attributes[name])
    return found


def _float_arrays(value: Any) -> list[Array]:
    """The arrays that hold floats, in order, and as often as they occur."""
    found: list[Array] = []
    mapped(lambda array: found.append(array) or array, value)  # type: ignore[func-returns-value]
    return [array for array in found if float_views(array)]


_copies: weakref.WeakValueDictionary[int, Array | NDArray[Any]] = weakref.WeakValueDictionary()
"""The latest copy of each array, by the array's id. All nodes that find the array unchanged share it."""


def _fingerprint(array: Array | NDArray[Any]) -> object:
    """A value that changes with an array's type, shape or contents."""
    if isinstance(array, Array):
        return array.dtype, array.device, [(view.shape, checksum(view)) for view in array.views]
    return array.dtype, array.shape, 0 if array.dtype.hasobject else checksum(array)


def _shared_copy(array: Array | NDArray[Any]) -> Any:
    """A copy of an array, which is an earlier one if the array has not changed since."""
    copy = _copies.get(id(array))
    if type(copy) is not type(array) or _fingerprint(copy) != _fingerprint(array):
        with recorders.paused():
            copy = _copies[id(array)] = array.copy()
    return copy


def _frame(op: CustomOp, method: str = "eval") -> Frame:
    """The source location of one of an op's methods, for an error."""
    code = getattr(getattr(type(op), method), "__code__", CustomOp.eval.__code__)
    return Frame(code.co_filename, code.co_firstlineno, 1, method)


def _require_rule(op: CustomOp, rule: str) -> None:
    if getattr(type(op), rule) is getattr(CustomOp, rule):
        mode = "forward" if rule == "jvp" else "reverse"
        message = f"a derivative passes through {type(op).__name__}, which has no rule for {mode} mode"
        raise GradientError(message, [_frame(op)], f"Give it a method `{rule}`.")


def _call_rule(op: CustomOp, rule: str, arguments: Sequence[Array], wanted: Any) -> list[tuple[View, View]]:
    """Run `vjp` or `jvp`, and pair each view of floats in `wanted` with the derivative returned for it."""
    result, targets = getattr(op, rule)(*arguments), _float_arrays(wanted)
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(results) != len(targets) and isinstance(wanted, tuple) and len(results) == len(wanted):
        results = [
            r for r, each in zip(results, wanted, strict=True) if _float_arrays(each)
        ]  # one for every input
    what = f"{type(op).__name__}.{rule}"
    if len(results) != len(targets):
        message = f"{what} returned {len(results)} derivatives for {len(targets)} arrays that hold floats"
        raise GradientError(message, [_frame(op, rule)], "Return one for each, or None for zeros.")
    pairs: list[tuple[View, View]] = []
    for target, data in zip(targets, results, strict=True):
        if data is not None:
            shape = data.views[0].shape if isinstance(data, Array) else getattr(data, "shape", None)
            if shape != target.views[0].shape:
                message = f"{what} returned {describe(data)} for {describe(target)}"
                raise GradientError(message, [_frame(op, rule)], "A derivative has the shape of its array.")
            (staged := zeros_like(target)).assign(data)
            pairs += zip(float_views(target), float_views(staged), strict=True)
    return pairs


class _Application(HostCall):
    """One call of `apply` through which a derivative passes. `live` has the inputs' views that carry one."""

    __slots__ = ("inputs", "live", "op", "result")

    def __init__(self, op: CustomOp, inputs: Any, live: list[View], result: Any) -> None:
        self.op, self.inputs, self.live, self.result = op, inputs, live, result

    def node(self) -> Node:
        return _CustomNode(self.op, self.inputs, self.live, _float_arrays(self.result))

    def push_tangents(self, tangent_of: Callable[[View], View]) -> None:
        op, inputs = self.op, _float_arrays(self.inputs)
        with recorders.hidden():
            duals = [zeros_like(array) for array in inputs]
            for array, dual in zip(inputs, duals, strict=True):
                for view, target in zip(array.views, dual.views, strict=True):
                    if view in self.live:
                        tracked.copy(target, tangent_of(view))
            for view, dual_view in _call_rule(op, "jvp", duals, self.result):
                tracked.copy(tangent_of(view), dual_view)


class _CustomNode(Node):
    """The node of an `_Application`, whose adjoint is the `vjp` rule."""

    __slots__ = ("inputs", "live", "op", "outputs", "saved")

    def __init__(self, op: CustomOp, inputs: Any, live: list[View], outputs: list[Array]) -> None:
        self.op = op
        self.inputs = mapped(lambda array: array[...], inputs)  # The user's lists may change.
        self.live = {view.buffer for view in live}
        self.outputs = outputs
        self.saved = [(array, _shared_copy(array)) for array in _attribute_arrays(op, shared=True)]
        """The arrays on the instance that others may overwrite before `vjp` reads them, each with a copy."""
        self.killed = [view.buffer for array in outputs for view in float_views(array)]

    def views(self) -> Sequence[View]:
        return [view for array in (*_float_arrays(self.inputs), *self.outputs) for view in array.views]

    def plan(self, needed: set[Buffer]) -> bool:
        if needed.isdisjoint(self.killed):
            return False
        _require_rule(self.op, "vjp")
        for array, copy in self.saved:
            if _fingerprint(array) != _fingerprint(copy):
                with recorders.paused():  # The rule may write to it, and other nodes may share the copy.
                    vars(self.op).update({k: copy.copy() for k, v in vars(self.op).items() if v is array})
        self.saved = []
        needed.update(self.live)
        return True

    def reverse(self, cotangents: Cotangents) -> None:
        with recorders.hidden():
            grads = [zeros_like(array) for array in self.outputs]
            for array, grad in zip(self.outputs, grads, strict=True):
                for view, target in zip(float_views(array), float_views(grad), strict=True):
                    tracked.copy(target, cotangents.shadow(view))
            for view, terms in _call_rule(self.op, "vjp", grads, self.inputs):
                if view.buffer in self.live:
                    if cotangents.check_nan and not is_finite(terms):
                        message = (
                            f"{type(self.op).__name__}.vjp returned a derivative that is NaN or infinite"
                        )
                        raise GradientError(message, [_frame(self.op, "vjp")])
                    untracked.add(cotangents.shadow(view), terms)
