"""The tangents that a block of forward mode leaves on arrays as their `dual`, until those are written."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from kerngrad.runtime import recorders, tracked, write_hooks
from kerngrad.runtime.commands import Command
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause


class _Published(threading.local):
    """The buffers on which this thread's blocks have left duals, or lost them."""

    def __init__(self) -> None:
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()


_published = _Published()

_PARTLY_ENDED = Cause(
    "part of this dual's array was overwritten after its FwdMode had ended, inside an outer block",
    "Take kg.get_dual(...) of the array before that write, or move the write into the FwdMode.",
)


class _Expiry(write_hooks.WriteHook):
    """A write hook that drops or zeroes a dual, since a value written outside forward mode has no tangent."""

    def before_write(self, view: View, command: object, position: int) -> None:
        buffer = view.buffer
        if view.is_whole():
            recorders.thread.lost_duals.pop(buffer, None)
        if buffer.dual is None:
            return
        if view.is_whole():
            recorders.submit_untracked(_Expire(buffer))
        else:
            for recorder in recorders.block_recorders():
                if recorder.carries(buffer.dual):
                    recorder.monitor.lose(buffer.dual, _PARTLY_ENDED)
            with recorders.paused():
                tracked.fill(view.on(buffer.dual), np.zeros((), np.float32))


_expiry = _Expiry()


def _forget(buffer: Buffer) -> None:
    buffer.dual = None
    write_hooks.detach(buffer, _expiry)


class _Expire(Command):
    """Drops the dual of a buffer that is overwritten. It is a command so that a graph does the same."""

    __slots__ = ("_buffer",)

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = weakref.ref(buffer)

    def execute(self) -> None:
        if (buffer := self._buffer()) is not None:
            _forget(buffer)


def _publish(buffer: Buffer) -> None:
    write_hooks.attach(buffer, _expiry)
    _published.buffers.add(buffer)


class WithdrawDuals(Command):
    """Starts a block. Writes no longer end the thread's duals, which it will `clear` or update itself."""

    __slots__ = ("clear",)

    def __init__(self, clear: bool) -> None:
        self.clear = clear

    def execute(self) -> None:
        with write_hooks.lock:
            for buffer in list(_published.buffers):
                write_hooks.detach(buffer, _expiry)
                if self.clear:
                    buffer.dual = None


class PublishDuals(Command):
    """Ends a block. It leaves its `tangents` as duals, and marks the buffers whose tangents it `lost`."""

    __slots__ = ("lost", "tangents")

    def __init__(self, tangents: Mapping[Buffer, Buffer | None], lost: Mapping[Buffer, Cause]) -> None:
        self.tangents = tangents
        self.lost = lost

    def execute(self) -> None:
        with write_hooks.lock:
            kept = {buffer: buffer.dual for buffer in _published.buffers} | dict(self.tangents)
            _published.buffers.clear()
            for buffer, dual in kept.items():
                if dual is not None:
                    buffer.dual = dual
                    _publish(buffer)
            for buffer, cause in self.lost.items():
                if buffer in kept or buffer.dual is None:  # Else another thread's block gave it its dual.
                    recorders.thread.lost_duals[buffer] = cause
                    _publish(buffer)


def lose_dual(buffer: Buffer, cause: Cause) -> None:
    """Refuse to show a buffer's `dual` until the buffer is overwritten, or the thread's next block begins."""
    with write_hooks.lock:
        recorders.thread.lost_duals[buffer] = cause
        _publish(buffer)


class InnerDuals(write_hooks.WriteHook):
    """The duals that a block of forward mode leaves inside another, which has tangents of its own.

    They show for the buffers that the inner block wrote or had tangents for, until those are written again.
    """

    needs_contents = False

    def __init__(
        self,
        tangents: Mapping[Buffer, Buffer | None],
        written: Iterable[Buffer],
        lost: Mapping[Buffer, Cause],
    ) -> None:
        self.tangents = weakref.WeakKeyDictionary(dict.fromkeys(written) | dict(tangents))
        self.lost = weakref.WeakKeyDictionary(lost)
        with write_hooks.lock:
            for buffer in (*self.tangents, *self.lost):
                write_hooks.attach(buffer, self)

    def has(self, buffer: Buffer) -> bool:
        return buffer in self.tangents or buffer in self.lost

    def dual(self, buffer: Buffer) -> Buffer | None:
        if cause := self.lost.get(buffer):
            raise cause.error()
        return self.tangents[buffer]

    def before_write(self, view: View, command: object, position: int) -> None:
        buffer = view.buffer
        if view.is_whole() or (self.tangents.get(buffer) is None and buffer not in self.lost):
            self.tangents.pop(buffer, None)
            self.lost.pop(buffer, None)
            write_hooks.detach(buffer, self)
        else:
            self.lost[buffer] = _PARTLY_ENDED


class HiddenDuals:
    """Takes the duals off buffers whose writes will be rolled back, so that `_Expiry` spares them."""

    def __init__(self) -> None:
        self._duals: dict[Buffer, Buffer] = {}

    def hide(self, buffer: Buffer) -> None:
        if buffer.dual is not None:
            self._duals.setdefault(buffer, buffer.dual)
            buffer.dual = None

    def reveal(self) -> None:
        for buffer, dual in self._duals.items():
            buffer.dual = buffer.dual or dual

    @contextlib.contextmanager
    def hiding_all(self) -> Iterator[None]:
        """Start a `with` statement with none of the thread's duals. At its end they replace any new ones."""
        thread = recorders.thread
        before = _published.buffers, thread.lost_duals
        for buffer in _published.buffers:
            self.hide(buffer)
        _published.buffers, thread.lost_duals = weakref.WeakSet(), weakref.WeakKeyDictionary()
        try:
            yield
        finally:
            with write_hooks.lock:
                for buffer in _published.buffers:
                    _forget(buffer)
                _published.buffers, thread.lost_duals = before
                self.reveal()
                for buffer in _published.buffers:
                    write_hooks.attach(buffer, _expiry)

    def hide_other_threads(self, buffer: Buffer) -> None:
        """Within `hiding_all`, hide a dual that another thread's block has left."""
        if buffer.dual is not None and buffer not in _published.buffers:
            self.hide(buffer)
