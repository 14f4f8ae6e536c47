"""A tape's undo log, by which each adjoint launch sees the arrays that its forward launch started with.

Nothing is copied when a launch is recorded. The log only notes which bytes the adjoint will read, and hooks
their buffer. Any later write, recorded or not, first lets the log save those bytes. The backward pass then
undoes the writes in reverse order, in memory of its own (`restored.py`).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from kerngrad.autograd.restored import Saved, SavedBuffer, SavedView
from kerngrad.autograd.sparse_undo import sparse_save
from kerngrad.runtime import recorders, untracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.recorders import thread
from kerngrad.runtime.write_hooks import WriteHook, attach, detach, lock

_ALIGNMENT = 64


class UndoLog(WriteHook):
    """Saves the bytes that one tape needs, just before they are overwritten, and hands them to `keep`."""

    def __init__(self, keep: Callable[[Saved], None]) -> None:
        self._keep = keep
        self._base = thread.base
        """Only this recorder, and those below it, may see its saves. A later graph would repeat them."""
        self._needs: dict[Buffer, tuple[int, int]] = {}
        """The hull of the bytes that are needed of each buffer."""
        self._sole_hooks = (weakref.ref(self),)
        """The `hooks` of all the buffers that have no other hook, which most are."""
        self._foreign: dict[tuple[int, int], Buffer] = {}
        """The latest copy of each range of foreign memory, by its address and size."""

    def __del__(self) -> None:
        """Spare later writes the trouble of finding that the log is gone. This must not wait for the lock."""
        for buffer in self._needs:
            if buffer.hooks is self._sole_hooks:
                buffer.hooks = None

    def need(self, buffer: Buffer, start: int, stop: int) -> None:
        """Keep what the buffer now holds between two bytes. An empty range only hooks the buffer."""
        needs = self._needs
        if (hull := needs.get(buffer)) and ((stop <= hull[1] and hull[0] <= start) or start == stop):
            return
        with lock:
            if buffer in needs:
                low, high = needs[buffer]
                if low < high:
                    start, stop = low if low < start else start, high if high > stop else stop
            elif buffer.hooks:
                attach(buffer, self)
            else:
                buffer.hooks = self._sole_hooks
            needs[buffer] = start, stop

    def is_affected(self, buffer: Buffer, start: int, stop: int) -> bool:
        hull = self._needs.get(buffer)
        return hull is None or (start < hull[1] and hull[0] < stop)

    def before_write(self, view: View, command: object, position: int) -> None:
        if thread.base is not None and thread.base is not self._base:
            with recorders.unstacked_to(self._base):
                return self._save_view(view, command, position)
        self._save_view(view, command, position)

    def _save_view(self, view: View, command: object, position: int) -> None:
        """Save what is needed of a view: single scalars, the view, or all that is needed of its buffer."""
        buffer = view.buffer
        start, stop = self._needs[buffer]
        if view.stop <= start or stop <= view.start or start == stop or view.start == view.stop:
            return
        scalars = sparse_save(view, command, position) if stop - start >= view.nbytes // 2 else None
        if scalars is None and 2 * view.nbytes >= stop - start:
            self.save_buffer(buffer)
        else:
            self._keep(scalars or SavedView.of(view))

    def before_export(self, buffer: Buffer) -> None:
        self.save_buffer(buffer)

    def save_buffer(self, buffer: Buffer) -> None:
        """Save all that is needed of a buffer, after which anything may be done to it."""
        with lock:
            start, stop = self._needs[buffer]
            if start < stop:
                start -= start % _ALIGNMENT
                self._keep(SavedBuffer(buffer, start, self._copy(buffer, start, stop - start)))
            del self._needs[buffer]
            detach(buffer, self)

    def pin(self, view: View, parts: list[View]) -> View:
        """A copy of a view, with the same strides, that is valid only in some parts. Never write to it."""
        parts = [part for part in parts if part.nbytes] or parts
        start = min(part.start for part in parts) // _ALIGNMENT * _ALIGNMENT
        copy = self._copy(view.buffer, start, max(part.stop for part in parts) - start)
        return View(copy, view.offset - start, view.shape, view.strides, view.rank)

    def _copy(self, buffer: Buffer, start: int, nbytes: int) -> Buffer:
        """A copy of some bytes. Foreign memory is saved at each use, so an equal copy is used again."""
        if not buffer.foreign or recorders.is_repeated():
            return untracked.copy_range(buffer, start, nbytes)
        copy = self._foreign.get(place := (buffer.address + start, nbytes))
        if copy is None or copy.scalar is not buffer.scalar or not untracked.holds_bytes(buffer, start, copy):
            copy = self._foreign[place] = untracked.copy_range(buffer, start, nbytes)
        return copy

    def close(self) -> None:
        """Save nothing more."""
        with lock:
            for buffer in self._needs:
                if buffer.hooks is self._sole_hooks:
                    buffer.hooks = None
                else:
                    detach(buffer, self)
            self._needs.clear()
            self._foreign.clear()
