"""`kg.FwdMode`: forward mode over a program of launches."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerngrad.arrays import conversions, hostdata
from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import describe, float_views
from kerngrad.autograd import buffers
from kerngrad.autograd.batching.inner_blocks import NO_BATCHES, open_batches
from kerngrad.autograd.duals import InnerDuals, PublishDuals, WithdrawDuals
from kerngrad.autograd.tangent_recorder import TangentRecorder
from kerngrad.language.errors import GradientError
from kerngrad.language.types import StructType
from kerngrad.runtime import graph, recorders, tracked


class FwdMode:
    """Pushes tangents through every launch and host write of the thread that enters it.

        with kg.FwdMode(param=x, seed=direction):
            simulate[n](x, y)
        y.dual

    It may be opened inside a `Tape` or another `FwdMode`, which then differentiates its duals.

    Args:
        loss: the array or arrays of interest. Every array gets its `dual`, so this changes nothing.
        param: an array, or a list of them, to differentiate by.
        seed: the tangent of each. By default it is 1 for the first scalar of the first, and 0 elsewhere.
        clear_gradients: whether the duals that earlier blocks left count as zero.
    """

    def __init__(
        self, loss: Any = None, param: Any = None, seed: Any = None, clear_gradients: bool = True
    ) -> None:
        for each in loss if isinstance(loss, list | tuple) else [] if loss is None else [loss]:
            if not isinstance(each, Array):
                raise TypeError(f"`loss` must be a kg.Array or a list of them, not {describe(each)}")
        if param is None:
            raise TypeError("name the array to differentiate by, as in FwdMode(param=x); `loss` comes first")
        several = isinstance(param, list | tuple)
        self._parameters = list(param) if several else [param]
        if not self._parameters:
            raise ValueError("`param` is empty: name at least one array to differentiate by")
        for each in self._parameters:
            if not isinstance(each, Array) or not float_views(each):
                raise TypeError(
                    f"`param` must be a kg.Array that holds floats, or a list of them, not {describe(each)}"
                )
        # An outer block records the copy, so that it can differentiate by a seed too.
        self._seeds = seeds_for(self._parameters, seed if several or seed is None else [seed], "seed")
        self._clear_gradients = clear_gradients
        self._recorder: TangentRecorder | None = None
        self._batches = NO_BATCHES
        self._entered = False

    def __enter__(self) -> FwdMode:
        if self._entered:
            raise GradientError("this FwdMode has been entered before", hint="Make a new kg.FwdMode(...).")
        self._entered, self._batches = True, open_batches()
        parameters, seeds = ([*map(self._batches.lower_array, x)] for x in (self._parameters, self._seeds))
        with self._batches.entering():
            self._enter(parameters, seeds)
        return self

    def _enter(self, parameters: Sequence[Array], seeds: Sequence[Array]) -> None:
        outer, inherits = recorders.enclosing_block(), not self._clear_gradients
        if around := _forward_mode_around(outer):
            recorder, earlier, around.inner_duals = TangentRecorder(outer), around.inner_duals, None
            recorder.written = weakref.WeakSet()
            if inherits and earlier:
                recorder.duals.update({buffer: dual for buffer, dual in earlier.tangents.items() if dual})
                recorder.monitor.lost.update(earlier.lost)
        else:
            if repeating := graph.recording():
                if inherits:
                    repeating.note_earlier_duals()
                repeating.has_own_duals = True
            recorders.submit_untracked(WithdrawDuals(self._clear_gradients))
            recorder = TangentRecorder(outer, inherits)
            if inherits:
                recorder.monitor.lost.update(recorders.thread.lost_duals)
            recorders.thread.lost_duals.clear()
        with recorders.recorded_by(outer, no_grad=False):
            set_tangents(recorder, parameters, seeds)
        recorders.enter(recorder)
        self._recorder, self._parameters, self._seeds = recorder, [], []

    def __exit__(self, *_: object) -> None:
        batches, self._batches = self._batches, NO_BATCHES
        with batches.leaving():
            self._leave()

    def _leave(self) -> None:
        assert self._recorder is not None
        recorder, self._recorder = self._recorder, None
        recorders.leave(recorder)
        lost = recorder.monitor.losses()
        if around := _forward_mode_around(recorders.thread.block):
            around.inner_duals = InnerDuals(recorder.duals, recorder.written or (), lost)
        else:
            recorders.submit_untracked(PublishDuals(recorder.duals, lost))


def _forward_mode_around(block: recorders.BlockRecorder | None) -> TangentRecorder | None:
    """The innermost recorder of forward mode in a chain."""
    return (
        next((each for each in block.chain() if isinstance(each, TangentRecorder)), None) if block else None
    )


def set_tangents(recorder: TangentRecorder, parameters: Sequence[Array], seeds: Sequence[Array]) -> None:
    """Give each parameter its seed as its tangent."""
    # Backward, so that a default seed's 1 survives where parameters overlap.
    for parameter, seed in reversed(list(zip(parameters, seeds, strict=True))):
        for view, source in zip(float_views(parameter), float_views(seed), strict=True):
            recorder.seed(view, source)


def seeds_for(parameters: Sequence[Array], given: Any, name: str) -> list[Array]:
    """A copy of each seed, laid out as its parameter's elements are."""
    seeds = [buffers.keep(zeros_like(parameter)) for parameter in parameters]
    if given is None:
        first = float_views(seeds[0])[0].buffer
        tracked.fill(first.flat(0, min(first.nbytes, first.scalar.numpy.itemsize)), np.ones(()))
        return seeds
    if not isinstance(given, list | tuple | np.ndarray) or len(given) != len(seeds):
        raise ValueError(
            f"`{name}` must be a list with one entry for each of the {len(seeds)} arrays, as in [v]"
        )
    for seed, data in zip(seeds, given, strict=True):
        try:
            seed.assign(_reshaped(data, seed))
        except (TypeError, ValueError) as error:
            raise ValueError(f"`{name}` does not suit {describe(seed)}: {error}") from None
    return seeds


def _reshaped(data: Any, seed: Array) -> Any:
    """The data in the seed's shape. It may be flat, but is never broadcast, which could hide a mistake."""
    wanted = seed.views[0].shape
    if isinstance(data, Array):
        found = data.views[0].shape
    elif hostdata.holds_arrays(data):
        return data
    else:
        found = hostdata.split(data, seed.dtype, cast=False)[0].shape
    if found == wanted:
        return data
    if len(found) > 1 or math.prod(found) != math.prod(wanted) or isinstance(seed.dtype, StructType):
        raise ValueError(f"it has shape {found}")
    if isinstance(data, Array) and conversions.is_live(data):
        return data.copy().reshape(wanted)
    return np.reshape(np.asarray(data), wanted)
