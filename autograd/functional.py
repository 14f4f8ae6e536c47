"""Derivatives of Python functions of arrays. Unlike `Tape` and `FwdMode`, these leave no trace on arrays.

They go by the arrays that they are given, not by `requires_grad`, and touch no `grad` or `dual`. They nest
in the thread's open blocks, unless they are made and called inside `recorders.hidden()`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, describe, float_views
from kerngrad.autograd import buffers
from kerngrad.autograd.backward import BackwardPass
from kerngrad.autograd.batching.inner_blocks import open_batches
from kerngrad.autograd.duals import HiddenDuals
from kerngrad.autograd.forward import seeds_for
from kerngrad.autograd.nested_tape import NestedTapeRecorder, tape_recorder
from kerngrad.autograd.tangent_recorder import TangentRecorder
from kerngrad.language.types import ScalarType
from kerngrad.runtime import recorders, tracked, untracked
from kerngrad.runtime.memory import View


class Pullback:
    """Reverse mode by what `inputs` hold now. Run code inside `recording()`, and then call it with seeds.

    A block that is open now, and still is at a call, differentiates the gradients, also by the seeds.
    """

    def __init__(self, inputs: Sequence[Array], checkpoint: bool = False) -> None:
        self.recorder = tape_recorder(checkpoint, uses_requires_grad=False)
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
        recorder = self.recorder
        if isinstance(recorder, NestedTapeRecorder):
            found = recorder.gradients(seeds)
            if not retain:
                recorder.close()
        else:
            recorder.reverse(backward := BackwardPass(seeds), retain)
            found = backward.gradients
        recorder.note_gradients([view for view, _ in seeds], [*found.values()], retain)

        def gradient(view: View) -> View:
            if view.buffer not in found:
                found[view.buffer] = untracked.zeros_like(view.buffer)
            return view.on(found[view.buffer])

        return gradient


class Pushforward:
    """Forward mode on the code inside `recording()`. Each seed is the initial tangent of a view of floats."""

    def __init__(
        self, seeds: Sequence[tuple[View, View | None]], outer: recorders.BlockRecorder | None = None
    ) -> None:
        """A view with no seed is active all the same, so that the same code serves other seeds.

        `outer` differentiates the tangents, also by the seeds. By default it is the block that is open now.
        """
        outer = outer or recorders.thread.block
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
        self.recorder.inner_duals = None  # The function may have had a FwdMode of its own.
        with self.recording():
            return output.dual

    def tangent(self, view: View) -> View:
        """The tangent of a view of floats, once the recording has ended."""
        self.recorder.monitor.check(view)
        return self.recorder.tangent(view)


@contextlib.contextmanager
def restoring(values: Any) -> Iterator[None]:
    """At the end of the block, put back what the arrays in a structure hold, with their derivatives."""
    views = [view for array in arrays_in(values) for view in array.views]
    kept = {(v.buffer, v.descriptor): v for v in views if v.buffer.writable and not v.layout.overlapping}
    with recorders.recorded_by(recorders.thread.block, no_grad=False):
        copies = [(view, buffers.dense_copy(view)) for view in kept.values()]
    duals = HiddenDuals()
    for view in views:
        duals.hide(recorders.all_slices(view).buffer)
    try:
        yield
    finally:
        with recorders.recorded_by(recorders.thread.block, no_grad=False):
            for view, contents in copies:
                tracked.copy(view, contents)
        duals.reveal()


def hvp(fn: Callable[..., Array], inputs: Any, vectors: Any) -> list[Array]:
    """The Hessian of `fn(*inputs)` times `vectors`, as one array for each array of floats in `inputs`.

    `fn` launches kernels and returns an array of one element. It may overwrite `inputs`, which are restored.
    `vectors` has one entry for each array of floats in `inputs`. An open block differentiates the result.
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
    with recorders.hidden() if recorders.thread.no_grad else contextlib.nullcontext(), restoring(inputs):
        seeds, batches = seeds_for(parameters, vectors, "vectors"), open_batches()
        if not batches:
            return _hessian_times(lambda: _one_number(fn(*inputs)), parameters, seeds)

        def lowered_loss() -> Array:
            with batches.resumed():
                loss = _one_number(fn(*inputs))
                tracked.check_use(loss.views)
                return batches.lower_array(loss)

        products = [zeros_like(array) for array in parameters]
        targets, *arguments = ([*map(batches.lower_array, each)] for each in (products, parameters, seeds))
        with batches.beneath():
            for target, product in zip(targets, _hessian_times(lowered_loss, *arguments), strict=True):
                target.assign(product)
        return products


def _hessian_times(loss: Callable[[], Array], parameters: list[Array], seeds: list[Array]) -> list[Array]:
    """The Hessian of the sum of what `loss` gives, times some vectors."""
    pullback = Pullback(parameters)
    views, tangents = (
        [view for array in each for view in float_views(array)] for each in (parameters, seeds)
    )
    # Backward, so that where inputs overlap the first one's vector counts, as in FwdMode.
    push = Pushforward(list(zip(views, tangents, strict=True))[::-1], pullback.recorder)
    with push.recording():
        value = loss()
    one = zeros_like(value)
    one.fill(1)
    # The gradient of the slope along the vectors is the product, since a Hessian is symmetric.
    return pullback([(push(value), one)], retain=False)


def _one_number(loss: object) -> Array:
    if not isinstance(loss, Array) or not isinstance(loss.dtype, ScalarType) or loss.dtype.kind != "f":
        raise TypeError(f"`fn` must return a kg.Array of floats, not {describe(loss)}")
    if math.prod(loss.shape) != 1:
        raise ValueError(f"`fn` must return one number, not {describe(loss)}")
    return loss
