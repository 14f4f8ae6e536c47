"""Refuses a loss that was updated between its tape's block and `backward`, as by `loss += term`.

A plain overwrite is no mistake, and neither is an update that follows one: that is another evaluation. Nor is
an update of an array that `grads=` seeds, which is usually a state, and is seeded as the block left it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable

from kerngrad.autograd import undo
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import blocks
from kerngrad.verification import sandbox

_LARGEST = 1 << 12
"""An array of more bytes is no list of losses but a state, which is not worth a copy."""


def _is_another_evaluation() -> bool:
    """Whether this thread is in a block, or in a call such as `kg.jacobian`."""
    is_in_a_block = any(each.monitor.thread == threading.get_ident() for each in blocks.open)
    return is_in_a_block or sandbox.is_open()


class LaterTerms(undo.UpdateListener):
    """Listens to the buffers that a block has written, since any of their numbers may be the loss."""

    def __init__(self, written: Iterable[Buffer]) -> None:
        super().__init__([each for each in written if each.nbytes <= _LARGEST and not each.is_dropped()])
        self._before: dict[Buffer, Buffer] = {}
        """What each updated buffer held before its first update."""
        self._updated: dict[Buffer, set[range]] = defaultdict(set)
        """The bytes that each update may have reached."""
        self._overwritten: dict[Buffer, set[range]] = defaultdict(set)
        """The bytes that were plainly overwritten, or written by another evaluation."""
        self._update: View | None = None
        """The update of which `save` is about to hear."""

    def before_update(self, view: View) -> None:
        buffer = view.buffer
        if recorders.thread.no_grad or _is_another_evaluation():
            return
        if buffer not in self._before:
            self._before[buffer] = undo.span_copy(buffer.flat(0, buffer.nbytes)).buffer
        self._updated[buffer].add(range(view.start, view.stop))
        self._update = view

    def save(self, view: View, finer: object) -> None:
        if view is self._update:
            self._update = None
        elif not view.is_whole():
            self._overwritten[view.buffer].add(range(view.start, view.stop))
            return
        if view.is_whole():  # Nothing is left for a later write to tell.
            undo.unsubscribe(view.buffer, self)

    def check(self, loss: View) -> None:
        """Raise if the loss has been updated."""
        buffer, start = loss.buffer, loss.start
        updates = [part for part in self._updated.get(buffer, ()) if start in part]
        if not updates:
            return
        if any(start in part for part in self._overwritten.get(buffer, ())):
            return
        # Where data decide which element a launch updates, only the values show it.
        now, before = (buffer.device.peek(loss.on(each)).tobytes() for each in (buffer, self._before[buffer]))
        if now != before or range(start, loss.stop) in updates:
            raise GradientError(
                "the loss was updated after the tape's block, so the tape has not recorded all of it",
                hint="Move that line into the block. If the loss is meant as the block left it, update a "
                "copy(), or do so under kg.no_grad().",
            )
