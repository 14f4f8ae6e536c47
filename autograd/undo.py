"""A tape's memory. It lets each adjoint launch see the arrays that its forward launch started with.

Nothing is copied when a launch is recorded. The tape only notes which bytes it will need, and every
write, recorded or not, first lets the tapes that need those bytes save them. The backward pass undoes
the writes in reverse order, in memory of its own.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from kerngrad.jit.analysis.intervals import Region
from kerngrad.runtime.memory import Buffer, View

_ALIGNMENT = 64

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Snapshot(NamedTuple):
    """All that earlier launches need of a buffer: its bytes from `start` on, as far as `copy` reaches."""

    buffer: Buffer
    start: int
    copy: Buffer

    def undo(self, past: RestoredMemory) -> None:
        past.snapshots[self.buffer] = self
        past.clones.pop(self.buffer, None)


class Part(Protocol):
    """What some scalars of a view held."""

    @property
    def view(self) -> View: ...

    @property
    def nbytes(self) -> int: ...

    def undo(self, past: RestoredMemory) -> None:
        """Put them back."""


class Patch(NamedTuple):
    """What all of a view held."""

    view: View
    copy: View

    @classmethod
    def of(cls, view: View) -> Patch:
        return cls(view, view.buffer.device.dense_copy(view))

    @property
    def nbytes(self) -> int:
        return self.copy.buffer.nbytes

    def undo(self, past: RestoredMemory) -> None:
        self.view.buffer.device.copy(self.view.on(past.clone(self.view.buffer)), self.copy)


Undo = Snapshot | Part
SparseSave = Callable[[], Part | None]
"""Tries to save only the very scalars that a write will change, which are few."""


class RestoredMemory:
    """Memory as it was at some point of a tape. Where nothing has been undone, it is the present."""

    def __init__(self) -> None:
        self.snapshots: dict[Buffer, Snapshot] = {}
        self.clones: dict[Buffer, Buffer] = {}

    def view(self, view: View) -> View:
        """A view for compiled code to read. It is valid only in the bytes that were needed."""
        if (clone := self.clones.get(view.buffer)) is not None:
            return view.on(clone)
        if (snapshot := self.snapshots.get(view.buffer)) is not None:
            return View(snapshot.copy, view.offset - snapshot.start, view.shape, view.strides, view.rank)
        return view

    def clone(self, buffer: Buffer) -> Buffer:
        """A copy that may be written. Snapshots may not, since the tape may be run again."""
        if buffer not in self.clones:
            _, start, source = self.snapshots.pop(buffer, (buffer, 0, buffer))
            clone = self.clones[buffer] = buffer.device.allocate(buffer.scalar, buffer.nbytes, False)
            buffer.device.copy_bytes(clone, start, source, 0, source.nbytes)
        return self.clones[buffer]


class UndoLog:
    """What one tape needs of memory. Whatever it saves, it hands to `keep`."""

    def __init__(self, keep: Callable[[Undo], None]) -> None:
        self._keep = keep
        self._needs: dict[Buffer, tuple[int, int]] = {}
        """The hull of the bytes that are needed of each buffer."""
        self._alone = (weakref.ref(self),)
        """The `tapes` of all the buffers that no other tape needs, which most are."""
        self._foreign: dict[tuple[int, int], Buffer] = {}
        """The latest copy of each stretch of foreign memory, by its address and size."""

    def __del__(self) -> None:
        """Spare later writes the trouble of finding that it is gone. This must not wait for the lock."""
        for buffer in self._needs:
            if buffer.tapes is self._alone:
                buffer.tapes = None

    def need(self, buffer: Buffer, start: int, stop: int) -> None:
        """Keep what the buffer now holds between two bytes. They may be equal."""
        needs = self._needs
        if (hull := needs.get(buffer)) and ((stop <= hull[1] and hull[0] <= start) or start == stop):
            return
        with lock:
            if buffer in needs:
                low, high = needs[buffer]
                if low < high:
                    start, stop = low if low < start else start, high if high > stop else stop
            elif buffer.tapes:
                subscribe(buffer, self)
            else:
                buffer.tapes = self._alone
            needs[buffer] = start, stop

    def save(self, view: View, finer: SparseSave | None) -> None:
        """Save what is needed of a view, which is about to be overwritten."""
        buffer = view.buffer
        start, stop = self._needs[buffer]
        if view.stop <= start or stop <= view.start or start == stop or view.start == view.stop:
            return
        part = finer() if finer and stop - start >= view.nbytes // 2 else None
        if part is None and 2 * view.nbytes >= stop - start:
            self.save_all(buffer)
        else:
            self._keep(part or Patch.of(view))

    def save_all(self, buffer: Buffer) -> None:
        """Save all that is needed of a buffer, after which anything may be done to it."""
        with lock:
            start, stop = self._needs[buffer]
            if start < stop:
                start -= start % _ALIGNMENT
                self._keep(Snapshot(buffer, start, self._copy(buffer, start, stop - start)))
            del self._needs[buffer]
            unsubscribe(buffer, self)

    def pin(self, view: View, parts: list[View]) -> View:
        """A copy, with the same strides, that is valid only in some parts and must never be written."""
        parts = [part for part in parts if part.nbytes] or parts
        start = min(part.start for part in parts) // _ALIGNMENT * _ALIGNMENT
        copy = self._copy(view.buffer, start, max(part.stop for part in parts) - start)
        return View(copy, view.offset - start, view.shape, view.strides, view.rank)

    def _copy(self, buffer: Buffer, start: int, nbytes: int) -> Buffer:
        device, place = buffer.device, (buffer.address + start, nbytes)
        copy = self._foreign.get(place) if buffer.foreign else None
        if copy is None or copy.scalar is not buffer.scalar or not device.holds_bytes(buffer, start, copy):
            copy = device.allocate(buffer.scalar, nbytes, False)
            device.copy_bytes(copy, 0, buffer, start, nbytes)
            if buffer.foreign:
                self._foreign[place] = copy
        return copy

    def close(self) -> None:
        """Save nothing more."""
        with lock:
            for buffer in self._needs:
                if buffer.tapes is self._alone:
                    buffer.tapes = None
                else:
                    unsubscribe(buffer, self)
            self._needs.clear()
            self._foreign.clear()


class Listener(Protocol):
    """Is told before a buffer changes, as a `UndoLog` is."""

    def save(self, view: View, finer: SparseSave | None) -> None: ...

    def save_all(self, buffer: Buffer) -> None: ...


class UpdateListener:
    """A `Listener` of many buffers, which is also told of each write that builds on what its buffer holds."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        # Most buffers have the same `tapes`. They go on sharing them, which is far quicker than `subscribe`.
        self._subscriptions: list[tuple[Buffer, object, object]] = []
        reference = weakref.ref(self)
        before = None
        after: tuple[object, ...] = (reference,)
        with lock:
            for buffer in buffers:
                if buffer.tapes is not before:
                    before, after = buffer.tapes, (*(buffer.tapes or ()), reference)
                buffer.tapes = after
                self._subscriptions.append((buffer, before, after))

    def close(self) -> None:
        with lock:
            for buffer, before, after in self._subscriptions:
                if buffer.tapes is after:
                    buffer.tapes = before
                else:
                    unsubscribe(buffer, self)
            self._subscriptions.clear()

    def before_update(self, view: View) -> None:
        raise NotImplementedError

    def save(self, view: View, finer: SparseSave | None) -> None:
        raise NotImplementedError

    def save_all(self, buffer: Buffer) -> None:
        """What others will write cannot be known."""


def subscribe(buffer: Buffer, listener: Listener) -> None:
    unsubscribe(buffer, listener)
    buffer.tapes = [*(buffer.tapes or ()), weakref.ref(listener)]


def unsubscribe(buffer: Buffer, listener: Listener) -> None:
    if buffer.tapes:
        buffer.tapes = [tape for tape in buffer.tapes if tape() not in (listener, None)] or None


def _tapes(buffer: Buffer) -> list[Listener]:
    alive = []
    for tape in buffer.tapes or ():
        if (history := tape()) is not None:
            alive.append(history)
    if not alive:
        buffer.tapes = None
    return alive


def is_of_interest(view: View, part: Region) -> bool:
    """False if a write to a part of a view need not be announced, as no tape needs what is there."""
    for tape in view.buffer.tapes or ():
        if type(history := tape()) is not UndoLog or (hull := history._needs.get(view.buffer)) is None:
            return True
        if view.offset + part[0] < hull[1] and hull[0] < view.offset + part[1]:
            return True
    return False


def before_write(view: View, finer: SparseSave | None = None) -> None:
    """Every write to a buffer that has `tapes` must call this first."""
    with lock:
        for history in _tapes(view.buffer):
            history.save(view, finer)


def before_update(view: View) -> None:
    """A launch calls this before `before_write` if it also reads the buffer, as `+=` does."""
    for listener in _tapes(view.buffer):
        if isinstance(listener, UpdateListener):
            listener.before_update(view)


def before_losing_track(buffer: Buffer) -> None:
    """Likewise before others are let write to it."""
    with lock:
        for history in _tapes(buffer):
            history.save_all(buffer)


def span_copy(view: View) -> View:
    """A copy with the same strides."""
    device, nbytes = view.buffer.device, view.stop - view.start
    copy = device.allocate(view.buffer.scalar, nbytes, False)
    device.copy_bytes(copy, 0, view.buffer, view.start, nbytes)
    return View(copy, view.offset - view.start, view.shape, view.strides, view.rank)
