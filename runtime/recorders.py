"""The host's operations on arrays, in the form that tapes see."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kerngrad.autograd import undo
from kerngrad.language.errors import GradientError
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause, Derivatives, MemoryUse, blocks


class Recorder(Derivatives, Protocol):
    """Is told of each new array, and of each host write before it happens."""

    def cut(self, buffer: Buffer) -> None:
        """Make a buffer's contents constants."""

    def born(self, view: View) -> None: ...

    def write(self, view: View, data: NDArray[Any]) -> None: ...

    def copy(self, dst: View, src: View) -> None: ...


class _Thread(threading.local):
    recorder: Any = None
    """The `Recorder` of the tape that this thread has entered."""
    no_grad = False
    enclosure: Any = None
    """The `Enclosure` of the `CustomOp`, `torch_op` or `jax_op` that this thread is running."""

    def __init__(self) -> None:
        self.lost_duals: weakref.WeakKeyDictionary[Buffer, Cause] = weakref.WeakKeyDictionary()
        """What this thread's last block of forward mode had lost when it ended."""


thread = _Thread()


@contextlib.contextmanager
def recorded_by(recorder: Recorder | None, no_grad: bool | None = None) -> Iterator[None]:
    before = thread.recorder, thread.no_grad
    thread.recorder, thread.no_grad = recorder, thread.no_grad if no_grad is None else no_grad
    try:
        yield
    finally:
        thread.recorder, thread.no_grad = before


@contextlib.contextmanager
def block(recorder: Recorder) -> Iterator[None]:
    """`recorded_by`, for all that a recorder will record, so that its monitor watches meanwhile."""
    with blocks.entered(recorder), recorded_by(recorder):
        yield


def paused() -> contextlib.AbstractContextManager[None]:
    """Hide work that has no derivative from the thread's open tape."""
    return recorded_by(None, no_grad=True)


def hidden() -> contextlib.AbstractContextManager[None]:
    """Likewise for code that may open a tape of its own."""
    return recorded_by(None, no_grad=False)


def refuse_nesting() -> None:
    if thread.recorder is not None:
        raise GradientError(
            "Tape and FwdMode blocks do not nest",
            hint="End the outer block first. For second derivatives, use kg.grad or kg.hvp.",
        )


def is_constant(buffer: Buffer) -> bool:
    """Whether what is read from a buffer now has no derivative, whatever it depends on."""
    return thread.no_grad or buffer.suspended


def is_live(buffer: Buffer) -> bool:
    """Whether what is read from a buffer now has a derivative in the thread's open block."""
    recorder, enclosure = thread.recorder, thread.enclosure
    if enclosure is not None and not is_constant(buffer) and enclosure.withholds(buffer):
        return True
    return recorder is not None and not is_constant(buffer) and recorder.is_live(buffer)


@contextlib.contextmanager
def monitored(access: MemoryUse) -> Iterator[None]:
    """Tell the open blocks of an access by this thread, which the `with` statement makes."""
    ours = thread.recorder, getattr(thread.recorder, "inner", None)
    recording = [each for each in blocks.open if each in ours]
    for each in recording:
        each.monitor.before(each, access)
    for each in blocks.open:
        if each not in ours:
            each.monitor.missed(each, access)
    yield
    for each in recording:
        each.monitor.after(each, access)
    for each in blocks.open:
        if each not in ours and each.monitor.thread == threading.get_ident():  # as in an optimizer's step
            for view in access.writes:
                each.monitor.accept(view)


def check_host_data(data: NDArray[Any]) -> None:
    """Refuse to take NumPy data for a constant if it is the memory of a live array."""
    if (recorder := thread.recorder) is not None and not thread.no_grad:
        recorder.monitor.check_host_data(recorder, data)


def check_use(views: Sequence[View]) -> None:
    """Refuse a use of the views, by other means than a launch or a copy, that would lose a derivative."""
    with monitored(MemoryUse([view for view in views if not is_constant(view.buffer)], (), lambda _: ())):
        pass


def note_results(sources: Sequence[View], results: Sequence[Buffer]) -> None:
    """Tell other threads' blocks that buffers were computed from views, not by a launch or a copy."""
    access = MemoryUse([view for view in sources if not is_constant(view.buffer)], (), lambda _: results)
    for each in blocks.open:
        if each.monitor.thread != threading.get_ident():
            each.monitor.missed(each, access)


def write(view: View, data: NDArray[Any]) -> None:
    """Store constants, broadcast to the view's shape."""
    if blocks.open and blocks.are_concerned(view.buffer.foreign):
        with monitored(MemoryUse((), (view,), lambda _: (), view.is_whole(), source=data)):
            return _write(view, data)
    _write(view, data)


def _write(view: View, data: NDArray[Any]) -> None:
    if thread.recorder is not None:
        thread.recorder.write(view, data)
    if view.buffer.tapes:
        undo.before_write(view)
    view.buffer.device.write(view, data)


def copy(dst: View, src: View) -> None:
    """Store `src`, converted and broadcast. Derivatives flow through."""
    if blocks.open and blocks.are_concerned(dst.buffer.foreign or src.buffer.foreign):
        reads = (src,) if carries_over(dst, src) else ()
        with monitored(MemoryUse(reads, (dst,), lambda _: (dst.buffer,), dst.is_whole(), source=src)):
            return _copy(dst, src)
    _copy(dst, src)


def carries_over(dst: View, src: View) -> bool:
    """Whether a copy keeps a derivative: between floats, or between integers that hold the bits of one."""
    kinds = dst.buffer.scalar.kind, src.buffer.scalar.kind
    return kinds.count("f") != 1 and kinds[0] != "b" and not is_constant(src.buffer)


def _copy(dst: View, src: View) -> None:
    if thread.recorder is not None:
        thread.recorder.copy(dst, src)
    leftover = src.buffer.leftover
    is_passed_on = leftover is not None and carries_over(dst, src) and leftover.is_read_through(src)
    if dst.buffer.tapes:
        undo.before_write(dst)
    dst.buffer.device.copy(dst, src)
    if is_passed_on:
        leftover.spread_to(dst)


def share(buffer: Buffer) -> None:
    """Note that others are about to be given write access to the buffer."""
    undo.before_losing_track(buffer)
    buffer.foreign = True
    if buffer.requires_grad:
        blocks.add_shared_parameter(buffer)
    for each in blocks.open:
        if each.carries(buffer):
            each.monitor.expect(buffer)


def gradient(buffer: Buffer) -> Buffer:
    """The buffer's gradient, allocated as zeros on first use."""
    if buffer.grad is None:
        with undo.lock:
            buffer.grad = buffer.grad or buffer.zeros()
    return buffer.grad


def zero_gradient(view: View) -> None:
    """Clear the view's part of the gradient, if there is one."""
    if view.buffer.grad is not None:
        write(view.on(view.buffer.grad), np.zeros((), view.buffer.scalar.numpy))
