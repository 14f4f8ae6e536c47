"""`kg.Tape`: reverse mode over a program of launches."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Mapping
from typing import Any, NoReturn

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.pytree import describe, float_views
from kerngrad.autograd.backward import BackwardPass, accumulate_grads
from kerngrad.autograd.checkpointing import CheckpointingRecorder
from kerngrad.autograd.nodes import is_finite
from kerngrad.autograd.recorder import TapeRecorder
from kerngrad.autograd.report import summary
from kerngrad.autograd.retention import retained_by
from kerngrad.language.errors import GradientError
from kerngrad.language.types import ScalarType
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.memory import View
from kerngrad.runtime.monitor import blocks

_lock = threading.RLock()
"""Held while gradients change, since the tapes of several threads may share an input."""
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Tape:
    """Records the launches and host writes of the thread that enters it, to differentiate them.

        with kg.Tape() as tape:
            simulate[n](x, loss)
        tape.backward(loss)

    Args:
        loss: if given, it is zeroed on entry, and `backward(loss)` runs when the block ends cleanly.
        clear_gradients: whether that automatic `backward` replaces earlier gradients or adds to them.
        checkpoint: save only about the square root of the states, and run the launches again in `backward`.
    """

    def __init__(
        self, loss: Array | None = None, clear_gradients: bool = True, checkpoint: bool = False
    ) -> None:
        if loss is not None:
            _check_loss(loss)
        self._loss = loss
        self._checkpoint = checkpoint
        self._clear_gradients = clear_gradients
        self._recorder: TapeRecorder | None = None
        self._open: list[TapeRecorder] = []
        """The recorder while the block lasts, which a `backward` inside it does not cut short."""
        self._watched: list[View] = []
        """The views whose gradients `zero` clears once the recorder is gone."""

    def __enter__(self) -> Tape:
        recorders.refuse_nesting()
        if self._recorder is not None:
            raise GradientError("this tape already holds a recording", hint="Make a new kg.Tape().")
        if self._loss is not None:
            self._loss.fill(0)
        self._recorder = recorders.thread.block = (
            CheckpointingRecorder() if self._checkpoint else TapeRecorder()
        )
        self._open.append(self._recorder)
        blocks.enter(self._recorder)
        self._watched = []
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        recorders.thread.block = None
        blocks.leave(self._open.pop())
        if self._loss is None and self._recorder:
            self._recorder.await_backward()
        if self._loss is not None:
            try:
                if kind is None:
                    self._run(_seeds(self._loss, None), retain=False, replace=self._clear_gradients)
            finally:
                if self._recorder:
                    self._recorder.close()
                self._forget()

    @property
    def nbytes(self) -> int:
        """The memory that only the tape keeps alive: old values, logs, dropped arrays and its own records."""
        return retained_by(self._recorder).nbytes if self._recorder else 0

    def watch(self, *arrays: Array) -> None:
        """Ask for the derivative with respect to what the arrays hold now. It goes to their `grad`."""
        recorder = self._recorder
        if recorder is None or recorders.thread.block is not recorder:
            raise GradientError("watch() must be called inside the tape's block")
        for array in arrays:
            if not isinstance(array, Array) or not (views := float_views(array)):
                raise TypeError(f"only a kg.Array that holds floats can be watched, not {describe(array)}")
            for view in views:
                if not view.buffer.requires_grad:
                    recorder.watch(view)
                    tracked.gradient(view.buffer)
                elif not recorder.use(view.buffer) or view.buffer in recorder.overwritten:
                    raise GradientError(
                        "this array has requires_grad, so its grad is for what it held before it was written",
                        hint="Go on with a copy() of it, and watch that.",
                    )

    def backward(
        self,
        loss: Array | None = None,
        grads: Mapping[Array, Any] | None = None,
        retain_graph: bool = False,
        check_nan: bool = False,
    ) -> None:
        """Add to the `grad` of each array with `requires_grad`.

        Args:
            loss: an array of one element, to differentiate.
            grads: a seed for each of any arrays: the derivative of the quantity of interest by that array.
            retain_graph: keep the recording, so that `backward` can be called again.
            check_nan: if a gradient would be NaN or infinite, raise `kg.GradientError` with the kernel, line
                and thread where that began. The gradients and the recording then stay as they were.
        """
        with recorders.paused():
            seeds = _seeds(loss, grads)
            if loss is not None:
                self._recording().check_loss(loss.views[0])
            self._run(seeds, retain_graph, replace=False, check_nan=check_nan)

    def zero(self) -> None:
        """Clear the gradients of the arrays that this tape differentiates by."""
        with recorders.paused(), _lock:
            for view in self._watched if self._recorder is None else [w.view for w in self._recorder.watches]:
                tracked.zero_gradient(view)

    def summary(self) -> str:
        """A table of the launches, with what the tape has saved for each and why. Ask before `backward`."""
        return summary(self._recording())

    def _recording(self) -> TapeRecorder:
        if self._recorder is None:
            raise GradientError(
                "this tape holds no recording: it was never entered, or backward has freed it",
                hint="To use the tape again after backward, pass retain_graph=True.",
            )
        return self._recorder

    def _run(
        self, seeds: list[tuple[View, View]], retain: bool, replace: bool, check_nan: bool = False
    ) -> None:
        """Run one backward pass, and add its gradients to the user's, or `replace` those."""
        recorder = self._recording()
        recorder.check_success()
        for view, _ in seeds:
            recorder.monitor.check(view)
        seeds = [(view, seed) for view, seed in seeds if recorder.use(view.buffer)]
        if not seeds:
            hint = "Set requires_grad=True on the inputs, and launch the kernels inside the tape's block."
            if self._loss is not None:
                hint += " There, add to the loss with +=, since = makes a new array."
            raise GradientError("the loss does not depend on any array with requires_grad", hint=hint)
        recorder.plan([view for view, _ in seeds])
        with _lock:
            backward = BackwardPass(seeds)
            if check_nan:
                recorder.reverse(backward, retain=True)
                if not all(is_finite(found.whole()) for found in backward.gradients.values()):
                    _locate_non_finite(recorder, seeds)
                if not retain:
                    self._forget()
                    recorder.close()
            else:
                if not retain:
                    self._forget()
                recorder.reverse(backward, retain)
            accumulate_grads(
                backward.gradients, [watch.view for watch in recorder.watches] if replace else ()
            )
            gradients = [buffer.grad for buffer in backward.gradients if buffer.grad]
            recorder.note_gradients([view for view, _ in seeds], gradients, retain)

    def _forget(self) -> None:
        """Drop the recorder, and keep only the views that it watched."""
        if recorder := self._recorder:
            self._watched, self._recorder = [watch.view for watch in recorder.watches], None


def _locate_non_finite(recorder: TapeRecorder, seeds: list[tuple[View, View]]) -> NoReturn:
    """Raise where a derivative stops being finite, by a backward pass whose adjoints check each value."""
    if not all(is_finite(seed) for _, seed in seeds):
        raise GradientError("a seed in `grads` is NaN or infinite")
    recorder.reverse(BackwardPass(seeds, check_nan=True), retain=True)
    raise GradientError(
        "a gradient is infinite though each thread's share is finite: their sum overflowed",
        hint="Scale the loss down, or use f64.",
    )


def _seeds(loss: Array | None, grads: Mapping[Array, Any] | None) -> list[tuple[View, View]]:
    """Each seeded view of floats, with a copy of its seed."""
    if loss is None and not grads:
        raise TypeError("backward needs a loss, or seeds as grads={array: seed}")
    pairs = list((grads or {}).items())
    if loss is not None:
        _check_loss(loss)
        pairs.append((loss, 1.0))
    seeds: list[tuple[View, View]] = []
    for array, data in pairs:
        if not isinstance(array, Array) or not float_views(array):
            raise TypeError(f"only a kg.Array that holds floats can have a seed, not {describe(array)}")
        seed = allocate(array.shape, array.dtype, array.views[0].buffer.device, zero=False)
        try:
            seed.assign(data)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the seed in `grads` does not suit {describe(array)}: {error}") from None
        seeds += zip(float_views(array), float_views(seed), strict=True)
    return seeds


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Array) or not float_views(loss):
        raise TypeError(f"the loss must be a kg.Array of floats, not {describe(loss)}")
    if math.prod(loss.shape) != 1 or not isinstance(loss.dtype, ScalarType):
        raise ValueError(
            f"the loss must be one number, not {describe(loss)}; for other arrays use grads={{array: seed}}"
        )
