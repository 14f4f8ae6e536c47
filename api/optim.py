"""Optimizers, which move arrays against their gradients with the formulas that PyTorch documents."""

import abc
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array, check_writable
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.layouts import as_scalars
from kerngrad.arrays.pytree import arrays_in, describe, float_views
from kerngrad.autograd.controls import zero_grad
from kerngrad.language.errors import GradientError, GraphError, calling_frame
from kerngrad.language.intrinsics import sqrt
from kerngrad.language.library.declare import builtin
from kerngrad.language.types import ScalarType, vector
from kerngrad.ops.elementwise import update
from kerngrad.runtime import graph, recorders, untracked
from kerngrad.runtime.memory import Buffer, Device, View
from kerngrad.runtime.overlap import overlap

__all__ = ["SGD", "Adam"]


class _Slot:
    """A parameter, which is an array of floats or one such field of structs, and its optimizer state."""

    def __init__(self, view: View) -> None:
        # Vectors and matrices count as more axes of scalars, so that one kernel serves them all.
        self.view = as_scalars(view)
        self.value = Array(view.buffer.scalar, (self.view,))
        self.steps = 0
        self.kept: list[Array] = []

    def averages(self, count: int) -> list[Array]:
        """The first `count` moving averages of the parameter, which start as zeros."""
        while len(self.kept) < count:
            with graph.unrecorded():
                self.kept.append(zeros_like(self.value))
        return self.kept


def _is_group_with_settings(item: object) -> bool:
    """Whether `item` is a PyTorch parameter group with settings, which would be ignored."""
    return isinstance(item, Mapping) and "params" in item and len(item) > 1


class _Optimizer(abc.ABC):
    """The base of the optimizers. It keeps a `_Slot` for each parameter, and a subclass gives the update."""

    def __init__(self, params: Any) -> None:
        graph.refuse("the making of an optimizer", "Make it before the block.")
        params = list(params) if isinstance(params, Iterator | ValuesView) else params
        if isinstance(params, list | tuple) and any(map(_is_group_with_settings, params)):
            raise TypeError("parameter groups are not supported: make an optimizer for each group")
        # Kept, since a tape counts the memory of an array that is dropped as its own.
        self._params = arrays_in(params)
        self._slots = [_Slot(view) for view in _distinct(self._params)]
        if not self._slots:
            raise ValueError(f"there is no kg.Array of floats to optimize in {describe(params)}")
        self._check()

    def step(self) -> None:
        """Update each parameter that has a gradient, in one launch. No tape records this."""
        self._check()
        if recorders.thread.block is not None and not recorders.thread.no_grad:
            self._refuse_differentiated_gradients()
        with recorders.paused():
            found = [(slot, grad) for slot in self._slots if (grad := slot.value.grad) is not None]
            if not found:
                warnings.warn("no parameter has a gradient: set requires_grad", RuntimeWarning, stacklevel=2)
            feed = None
            if recorder := graph.recording():
                feed = _Steps(self, [slot for slot, _ in found], recorder)
            for slot, grad in found:
                self._update(slot, grad, feed.numbers[slot] if feed else self._numbers(slot.steps + 1))
                slot.steps += 1

    def zero_grad(self) -> None:
        """Clear the gradients of the parameters."""
        zero_grad(self._params)

    def _refuse_differentiated_gradients(self) -> None:
        """Raise if an open block differentiates a gradient, since it would not see the step."""
        grads = [grad for slot in self._slots if (grad := slot.view.buffer.grad) is not None]
        blocks = list(recorders.block_recorders())
        if any(each.is_live(grad) and grad not in each.monitor.lost for each in blocks for grad in grads):
            raise GradientError(
                "an outer block differentiates these gradients, but cannot record an optimizer's step",
                [calling_frame()],
                "To differentiate the step, write it as `w - lr * g`. Otherwise take it under kg.no_grad().",
            )

    def __getstate__(self) -> dict[str, Any]:
        """The attributes to pickle. Slots refer to memory, so only their steps and averages are stored."""
        if any(array.base_views is not array.views for array in self._params):
            raise TypeError(
                "an optimizer of a view cannot be pickled or copied, since the view would be cut loose"
            )
        return vars(self) | {"_slots": [(slot.steps, slot.kept) for slot in self._slots]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        graph.refuse("the making of an optimizer", "Make it before the block.")
        vars(self).update(state)
        self._slots = [_Slot(view) for view in _distinct(self._params)]
        for slot, remembered in zip(self._slots, state["_slots"], strict=True):
            slot.steps, slot.kept = remembered

    @abc.abstractmethod
    def _check(self) -> None:
        """Refuse bad settings, which may have been changed since the last step."""

    @abc.abstractmethod
    def _numbers(self, step: int) -> tuple[float, ...]:
        """What the update of a step, counted from 1, needs of the settings."""

    @abc.abstractmethod
    def _update(self, slot: _Slot, grad: Array, numbers: tuple[float, ...] | Array) -> None:
        """Launch one parameter's update. In a graph, the `_numbers` come as a 0-d array of one vector."""

    def _form(self) -> object:
        """Stands for those of the settings that choose the update's kernel."""
        return None


class _Steps(graph.Feed):
    """One `step` in a graph's block. Each replay counts it, and gives its launches the present settings."""

    def __init__(self, optimizer: _Optimizer, slots: list[_Slot], recorder: graph.GraphRecorder) -> None:
        self._optimizer, self._slots = optimizer, slots
        self._form, self._settings = optimizer._form(), optimizer._numbers(1)
        first = recorder.feeds.get(optimizer, self)
        if isinstance(first, _Steps) and first._settings != self._settings:
            graph.refuse("a change of an optimizer's settings between its steps", "Set them between replays.")
        recorder.feeds[optimizer if first is self else self] = self
        alike: dict[tuple[Device, ScalarType], list[_Slot]] = {}
        for slot in slots:
            alike.setdefault((slot.view.buffer.device, slot.view.buffer.scalar), []).append(slot)
        self._tables: list[tuple[View, list[_Slot]]] = []
        self.numbers: dict[_Slot, Array] = {}
        width = len(self._settings)
        with graph.unrecorded():
            for (device, scalar), group in alike.items():
                self._tables.append((table := untracked.dense(device, scalar, (len(group), width), 1), group))
                self.numbers.update(zip(group, Array(vector(width, scalar), (table,)), strict=True))
            self._store()

    def _store(self) -> None:
        rows = {steps: self._optimizer._numbers(steps + 1) for steps in {slot.steps for slot in self._slots}}
        for table, group in self._tables:
            untracked.fill(table, np.array([rows[slot.steps] for slot in group]))

    def advance(self) -> None:
        self._optimizer._check()
        if self._optimizer._form() != self._form:
            raise GraphError(
                "this graph cannot be replayed, since its optimizer's momentum has been turned on or off",
                [calling_frame()],
                "Record it again.",
            )
        self._store()
        for slot in self._slots:
            slot.steps += 1

    def retreat(self) -> None:
        for slot in self._slots:
            slot.steps -= 1


class SGD(_Optimizer):
    """Gradient descent: `velocity = momentum * velocity + grad`, and then `x -= lr * velocity`.

    Args:
        params: an array, or a struct, dataclass, list, tuple or dict of them. Only floats are changed.
        lr, momentum: these are attributes too, and may be set between steps.
    """

    def __init__(self, params: Any, lr: float, momentum: float = 0.0) -> None:
        self.lr = lr
        self.momentum = momentum
        super().__init__(params)

    def _check(self) -> None:
        _check_range("lr", self.lr)
        _check_range("momentum", self.momentum)

    def _numbers(self, step: int) -> tuple[float, ...]:
        return float(self.lr), float(self.momentum)

    def _form(self) -> object:
        return bool(self.momentum)

    def _update(self, slot: _Slot, grad: Array, numbers: tuple[float, ...] | Array) -> None:
        x = slot.value
        if not self.momentum:
            return update("sgd", [x], _descent, x, grad, numbers)
        (velocity,) = slot.averages(1)
        update("sgd", [x, velocity], _momentum, x, grad, velocity, numbers)


@builtin
def _descent(x: Any, grad: Any, numbers: Any) -> Any:
    return (x - numbers[0] * grad,)


@builtin
def _momentum(x: Any, grad: Any, velocity: Any, numbers: Any) -> Any:
    lr, momentum = numbers
    velocity = momentum * velocity + grad
    return x - lr * velocity, velocity


class Adam(_Optimizer):
    """Adam: `x -= lr * m / (sqrt(v) + eps)`, for unbiased moving averages of the gradient and its square.

    Args:
        params: an array, or a struct, dataclass, list, tuple or dict of them. Only floats are changed.
        betas: how much of each average is kept at a step. With `lr` and `eps`, it may be set between steps.
    """

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self.lr = lr
        self.betas = betas
        self.eps = eps
        super().__init__(params)

    def _check(self) -> None:
        _check_range("lr", self.lr)
        _check_range("eps", self.eps)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {self.betas!r}")
        for beta in self.betas:
            _check_range("each of betas", beta, 1)

    def _numbers(self, step: int) -> tuple[float, ...]:
        # These are computed on the host, so that no thread computes in f64.
        first, second = map(float, self.betas)
        rate, unbias = float(self.lr) / (1 - first**step), 1 / math.sqrt(1 - second**step)
        return first, 1 - first, second, 1 - second, rate, unbias, float(self.eps)

    def _update(self, slot: _Slot, grad: Array, numbers: tuple[float, ...] | Array) -> None:
        m, v = slot.averages(2)
        update("adam", [slot.value, m, v], _adam, slot.value, grad, m, v, numbers)


@builtin
def _adam(x: Any, grad: Any, m: Any, v: Any, numbers: Any) -> Any:
    m_kept, m_new, v_kept, v_new, rate, unbias, eps = numbers
    m = m_kept * m + m_new * grad
    v = v_kept * v + v_new * grad * grad
    return x - rate * m / (sqrt(v) * unbias + eps), m, v


def _check_range(name: str, value: Any, limit: float = math.inf) -> None:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {describe(value)}")
    if not 0 <= float(value) < limit:
        bound = "finite" if limit == math.inf else f"less than {limit}"
        raise ValueError(f"{name} must be at least 0 and {bound}, not {float(value)}")


def _distinct(arrays: list[Array]) -> list[View]:
    """The views of floats in `arrays`, each once. Overlaps are refused, since they would be stepped twice."""
    by_buffer: dict[Buffer, dict[bytes, View]] = {}
    for view in itertools.chain.from_iterable(map(float_views, arrays)):
        check_writable(view)
        by_buffer.setdefault(view.buffer, {}).setdefault(view.descriptor, view)
    for views in by_buffer.values():
        if any(itertools.starmap(overlap, itertools.combinations(views.values(), 2))):
            raise ValueError("two of the parameters are views that overlap; give each element only once")
    return [view for views in by_buffer.values() for view in views.values()]
