"""Derivatives of Python functions of arrays. Unlike `Tape` and `FwdMode`, these leave no trace on arrays.

They go by the arrays that they are given, not by `requires_grad`, and touch no `grad` or `dual`. Call
them inside `recorders.hidden()`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, describe, float_views
from kerngrad.autograd.backward import BackwardPass
from kerngrad.autograd.checkpointing import CheckpointingRecorder
from kerngrad.autograd.duals import HiddenDuals
from kerngrad.autograd.forward import seeds_for
from kerngrad.autograd.nesting import nested_call
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.autograd.tangent_recorder import TangentRecorder
from kerngrad.language.types import ScalarType
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.memory import View
from kerngrad.runtime.monitor import Cause
from kerngrad.runtime.snapshots import Snapshots

_SECOND_ORDER = Cause(
    "kg.hvp computed this array from one that carries a derivative, which the block has not seen",
    "Take kg.detach(...) of it for a constant, or use kg.grad in a kernel, which every mode differentiates.",
)


class Pullback:
    """Reverse mode by what `inputs` hold now. Run code inside `recording()`, and then call it with seeds."""

    def __init__(self, inputs: Sequence[Array], checkpoint: bool = False) -> None:
        self.recorder = (CheckpointingRecorder if checkpoint else TapeRecorder)(uses_requires_grad=False)
        self._inputs = inputs
        for buffer in dict.fromkeys(view.buffer for array in inputs for view in float_views(array)):
            self.recorder.add_parameter(buffer)
            self.recorder.use(buffer)  # or data from the host would set its value, and not overwrite it

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return recorders.block(self.recorder)

    def __call__(self, seeds: Sequence[tuple[Array, Array]], retain: bool = True) -> list[Array]:
        """The gradient of each input, given pairs of an output and a seed of the same shape and type."""
        views = [
            pair for out, seed in seeds for pair in zip(float_views(out), float_views(seed), strict=True)
        ]
        self.plan([view for view, _ in views])
        gradient = self.run(views, retain)
        results = [zeros_like(array) for array in self._inputs]
        for array, result in zip(self._inputs, results, strict=True):
            for view, target in zip(float_views(array), float_views(result), strict=True):
                tracked.copy(target, gradient(view))
        return results

    def plan(self, outputs: Sequence[View]) -> None:
        """Get ready for any number of runs with seeds for these views, or for parts of them."""
        self.recorder.check_success()
        self.recorder.plan(outputs)

    def run(self, seeds: Sequence[tuple[View, View]], retain: bool = True) -> Callable[[View], View]:
        """One backward pass. The result maps a view of an input to its gradient."""
        backward = BackwardPass(seeds)
        self.recorder.reverse(backward, retain)
        self.recorder.note_gradients([view for view, _ in seeds], [*backward.gradients.values()], retain)
        return lambda view: view.on(backward.gradient(view.buffer))


class Pushforward:
    """Forward mode on the code inside `recording()`. Each seed is the initial tangent of a view of floats."""

    def __init__(
        self, seeds: Sequence[tuple[View, View | None]], outer: recorders.BlockRecorder | None = None
    ) -> None:
        """A view with no seed is active all the same, so that the same code serves other seeds."""
        self.recorder = TangentRecorder(outer)
        for view, seed in seeds:
            self.recorder.monitor.expect(view.buffer)
            tangent = self.recorder.tangent(view)
            if seed is not None:
                with recorders.recorded_by(outer):
                    tracked.copy(tangent, seed)

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return recorders.block(self.recorder)

    def __call__(self, output: Array) -> Array:
        """The tangent of an array, as a view."""
        with self.recording():
            return output.dual

    def tangent(self, view: View) -> View:
        """The tangent of a view of floats, once the recording has ended."""
        self.recorder.monitor.check(view)
        return self.recorder.tangent(view)


@contextlib.contextmanager
def restoring(values: Any) -> Iterator[None]:
    """At the end of the block, put back what the arrays in a structure hold, and their duals."""
    views = [view for array in arrays_in(values) for view in array.views]
    snapshots = Snapshots(view for view in views if view.buffer.writable and not view.layout.overlapping)
    duals = HiddenDuals()
    for view in views:
        duals.hide(view.buffer)
    try:
        yield
    finally:
        snapshots.restore(tracked.copy)
        duals.reveal()


def hvp(fn: Callable[..., Array], inputs: Any, vectors: Any) -> list[Array]:
    """The Hessian of `fn(*inputs)` times `vectors`, as one array for each array of floats in `inputs`.

    `fn` launches kernels and returns an array of one element. It may overwrite `inputs`, which are restored.
    `vectors` has one entry for each array of floats in `inputs`.
    """
    if not isinstance(inputs, list | tuple):
        inputs, vectors = (
            [inputs],
            vectors if isinstance(vectors, list | tuple) and len(vectors) == 1 else [vectors],
        )
    if not (parameters := [array for array in arrays_in(inputs) if float_views(array)]):
        raise ValueError("`inputs` has no kg.Array that holds floats")
    if isinstance(vectors, list | tuple) and len(vectors) == len(inputs) != len(parameters):
        pairs = [
            (v, [a for a in arrays_in(x) if float_views(a)]) for v, x in zip(vectors, inputs, strict=True)
        ]
        vectors = [each for v, found in pairs if found for each in (arrays_in(v) if len(found) > 1 else [v])]
    with nested_call(_SECOND_ORDER) as call, recorders.hidden(), restoring(inputs):
        pullback = Pullback(parameters)
        seeds = [view for seed in seeds_for(parameters, vectors, "vectors") for view in float_views(seed)]
        views = [view for array in parameters for view in float_views(array)]
        # Backward, so that where inputs overlap the first one's vector counts, as in FwdMode.
        push = Pushforward(list(zip(views, seeds, strict=True))[::-1], pullback.recorder)
        with push.recording():
            loss = fn(*inputs)
        if not isinstance(loss, Array) or not isinstance(loss.dtype, ScalarType) or loss.dtype.kind != "f":
            raise TypeError(f"`fn` must return a kg.Array of floats, not {describe(loss)}")
        if math.prod(loss.shape) != 1:
            raise ValueError(f"`fn` must return one number, not {describe(loss)}")
        one = zeros_like(loss)
        one.fill(1)
        # The gradient of the slope along `vectors` is the product, since a Hessian is symmetric.
        products = pullback([(push(loss), one)], retain=False)
        call.lost = set(call.reached) - {view.buffer for array in arrays_in(inputs) for view in array.views}
        return products
