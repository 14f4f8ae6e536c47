"""`kg.FwdMode`: forward mode over a program of launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerngrad.arrays import hostdata
from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import describe, float_views
from kerngrad.autograd.duals import PublishDuals, WithdrawDuals
from kerngrad.autograd.tangent_recorder import TangentRecorder
from kerngrad.language.errors import GradientError
from kerngrad.language.types import StructType
from kerngrad.runtime import recorders, untracked
from kerngrad.runtime.monitor import blocks


class FwdMode:
    """Pushes tangents through every launch and host write of the thread that enters it.

        with kg.FwdMode(param=x, seed=direction):
            simulate[n](x, y)
        y.dual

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
        with recorders.paused():
            self._seeds = seeds_for(self._parameters, seed if several or seed is None else [seed], "seed")
        self._clear_gradients = clear_gradients
        self._recorder: TangentRecorder | None = None
        self._entered = False

    def __enter__(self) -> FwdMode:
        recorders.refuse_nesting()
        if self._entered:
            raise GradientError("this FwdMode has been entered before", hint="Make a new kg.FwdMode(...).")
        self._entered = True
        recorders.submit_untracked(WithdrawDuals(self._clear_gradients))
        self._recorder = TangentRecorder(inherits=not self._clear_gradients)
        if not self._clear_gradients:
            self._recorder.monitor.lost.update(recorders.thread.lost_duals)
        recorders.thread.lost_duals.clear()
        set_tangents(self._recorder, self._parameters, self._seeds)
        blocks.enter(self._recorder)
        recorders.thread.block, self._parameters, self._seeds = self._recorder, [], []
        return self

    def __exit__(self, *_: object) -> None:
        assert self._recorder is not None
        recorders.thread.block, recorder, self._recorder = None, self._recorder, None
        blocks.leave(recorder)
        recorders.submit_untracked(PublishDuals(recorder.duals, recorder.monitor.losses()))


def set_tangents(recorder: TangentRecorder, parameters: Sequence[Array], seeds: Sequence[Array]) -> None:
    """Give each parameter its seed as its tangent."""
    # Backward, so that a default seed's 1 survives where parameters overlap.
    for parameter, seed in reversed(list(zip(parameters, seeds, strict=True))):
        for view, source in zip(float_views(parameter), float_views(seed), strict=True):
            recorder.seed(view, source)


def seeds_for(parameters: Sequence[Array], given: Any, name: str) -> list[Array]:
    """A copy of each seed, laid out as its parameter's elements are."""
    seeds = [zeros_like(parameter) for parameter in parameters]
    if given is None:
        first = float_views(seeds[0])[0].buffer
        untracked.fill(first.flat(0, min(first.nbytes, first.scalar.numpy.itemsize)), np.ones(()))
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
    return np.reshape(np.asarray(data), wanted)
