"""Refuses a loss that was updated between its tape's block and `backward`, as by `loss += term`.

A plain overwrite is no mistake, and neither is an update that follows one: that is another evaluation. Nor is
an update of an array that `grads=` seeds, which is usually a state, and is seeded as the block left it.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict

from kerngrad.autograd.undo import UndoLog
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders, untracked, write_hooks
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import blocks

_LARGEST = 1 << 12
"""An array of more bytes is no list of losses but a state, which is not worth a copy."""


def _is_small(buffer: Buffer) -> bool:
    return buffer.nbytes - buffer.last_slice <= _LARGEST


class LossUpdates(write_hooks.BulkHook):
    """A write hook on the buffers that a block has written, since any of their numbers may be the loss."""

    def __init__(self, written: set[Buffer], undo_log: UndoLog) -> None:
        self._written = written
        self._around = weakref.WeakSet(blocks.open)
        """The blocks that were open around the tape's."""
        self._before: dict[Buffer, Buffer] = {}
        """What each updated buffer held before its first update."""
        self._updated: dict[Buffer, set[range]] = defaultdict(set)
        """The bytes that each update may have reached."""
        self._overwritten: dict[Buffer, set[range]] = defaultdict(set)
        """The bytes that were plainly overwritten, or written by another evaluation."""
        rest = undo_log.share_hooks(self, written)
        super().__init__([each for each in rest if _is_small(each) and not each.is_dropped()])

    def is_affected(self, buffer: Buffer, start: int, stop: int) -> bool:
        return _is_small(buffer) and buffer in self._written

    def _is_another_evaluation(self) -> bool:
        """Whether this thread is in a later block, or in a call such as `kg.jacobian`."""
        later = [each for each in blocks.open if each not in self._around]
        return (
            any(each.monitor.thread == threading.get_ident() for each in later) or recorders.is_rolled_back()
        )

    def before_write(self, view: View, command: object, position: int) -> None:
        if not self.is_affected(buffer := view.buffer, view.start, view.stop):
            return
        is_update = isinstance(command, KernelLaunch) and position in command.analyses.reads.arrays
        if is_update and not recorders.thread.no_grad and not self._is_another_evaluation():
            if buffer not in self._before:
                self._before[buffer] = untracked.copy_range(buffer, 0, buffer.nbytes)
            self._updated[buffer].add(range(view.start, view.stop))
        elif not view.is_whole():
            self._overwritten[buffer].add(range(view.start, view.stop))
        if view.is_whole():  # Nothing is left for a later write to tell.
            write_hooks.detach(buffer, self)

    def check(self, loss: View) -> None:
        """Raise if the loss has been updated."""
        buffer, start = loss.buffer, loss.start
        updates = [part for part in self._updated.get(buffer, ()) if start in part]
        if not updates:
            return
        if any(start in part for part in self._overwritten.get(buffer, ())):
            return
        # Where data decide which element a launch updates, only the values show it.
        now, before = (untracked.peek(loss.on(each)).tobytes() for each in (buffer, self._before[buffer]))
        if now != before or range(start, loss.stop) in updates:
            raise GradientError(
                "the loss was updated after the tape's block, so the tape has not recorded all of it",
                hint="Move that line into the block. If the loss is meant as the block left it, update a "
                "copy(), or do so under kg.no_grad().",
            )
