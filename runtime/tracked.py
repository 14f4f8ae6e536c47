"""The host's operations on the user's arrays. Each tells the open blocks' monitors, and submits a command.

Derivatives flow through these, or are cut by them. `untracked.py` has the operations for private memory.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.runtime import deferred, write_hooks
from kerngrad.runtime.commands import Alloc, Copy, Export, Fill
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Derivatives, MemoryUse, blocks
from kerngrad.runtime.recorders import (
    base_recorders,
    block_recorders,
    is_constant,
    is_repeated,
    submit,
    submit_untracked,
    thread,
)


def allocate_like(buffer: Buffer, zero: bool) -> Buffer:
    """A new buffer, onto which any view of another maps. No array refers to it."""
    result = buffer.device.allocate(buffer.scalar, buffer.nbytes, zero)
    result.source_geometry = buffer.source_geometry
    _announce(result.whole(), zero)
    return result


def dense_like(view: View, zero: bool) -> View:
    """A C-contiguous view of a new buffer, with the shape of another view."""
    result = view.buffer.device.dense(view.buffer.scalar, view.shape, view.rank, zero)
    _announce(result, zero)
    return result


def _announce(view: View, zero: bool) -> None:
    if thread.opaque_call is not None:
        thread.opaque_call.own(view.buffer)
    submit(Alloc(view, zero))


def fill(view: View, data: NDArray[Any]) -> None:
    """Store constants, broadcast to the view's shape."""
    if view.buffer.has_readers:
        deferred.before_change(view.buffer)
    command = Fill(view, data)
    if blocks.open and blocks.are_concerned(view.buffer.foreign):
        with monitored(MemoryUse((), (view,), lambda _: (), view.is_whole(), command)):
            return submit(command)
    submit(command)


def copy(target: View, source: View) -> None:
    """Store one view in another, converted and broadcast. Derivatives flow through."""
    if target.buffer.has_readers:
        deferred.before_change(target.buffer)
    command, taint = Copy(target, source), source.buffer.taint
    spreads = taint is not None and carries_over(target, source) and taint.is_read_through(source)
    if blocks.open and blocks.are_concerned(target.buffer.foreign or source.buffer.foreign):
        reads = (source,) if carries_over(target, source) else ()
        with monitored(MemoryUse(reads, (target,), lambda _: (target.buffer,), target.is_whole(), command)):
            submit(command)
    else:
        submit(command)
    if spreads:
        taint.spread_to(target)


def carries_over(target: View, source: View) -> bool:
    """Whether a copy keeps a derivative: between floats, or between integers that hold the bits of one."""
    kinds = target.buffer.scalar.kind, source.buffer.scalar.kind
    return kinds.count("f") != 1 and kinds[0] != "b" and not is_constant(source.buffer)


def note_readback(views: Sequence[View]) -> None:
    """Tell an opaque function's monitor, and other threads' blocks, that the user reads views on the host."""
    for each in blocks.open:
        for view in views if each.monitor.thread != threading.get_ident() else ():
            each.monitor.missed_readback(each, view)
    if thread.opaque_call is not None and any(view.buffer.scalar.kind == "f" for view in views):
        thread.opaque_call.note_readback()


def export(buffer: Buffer) -> None:
    """Get ready to give another library write access to a buffer."""
    note_readback([buffer.whole()])
    if thread.opaque_call is not None:
        thread.opaque_call.note_export(buffer)
    deferred.before_change(buffer)
    submit_untracked(Export(buffer))
    if buffer.requires_grad:
        blocks.add_shared_parameter(buffer)
    for each in blocks.open:
        if each.carries(buffer):
            each.monitor.expect(buffer)


def gradient(buffer: Buffer) -> Buffer:
    """The buffer's gradient, allocated on first use."""
    if buffer.grad is None:
        with write_hooks.lock:
            if buffer.grad is None:
                zeros = buffer.device.allocate(buffer.scalar, buffer.nbytes, True)
                zeros.source_geometry, buffer.grad = buffer.source_geometry, zeros
                for recorder in base_recorders():
                    recorder.note_new_gradient(buffer)
    return buffer.grad


def has_gradient(buffer: Buffer) -> bool:
    """Whether a buffer has a gradient to clear. If a program repeats, one may come before its next run."""
    return buffer.grad is not None or (buffer.requires_grad and is_repeated())


def zero_gradient(view: View) -> None:
    """Clear the view's part of the gradient, if there is one."""
    if has_gradient(view.buffer):
        fill(view.on(gradient(view.buffer)), np.zeros((), view.buffer.scalar.numpy))
    else:
        note_no_gradient([view], clears=True)


def note_no_gradient(views: Sequence[View], clears: bool) -> None:
    """Tell the base recorders that the program has found no gradient for some views."""
    for recorder in base_recorders():
        for view in views:
            if view.buffer.scalar.kind == "f":
                recorder.note_no_gradient(view, clears)


# Telling the monitors


@contextlib.contextmanager
def monitored(use: MemoryUse) -> Iterator[None]:
    """Tell the open blocks of a use of memory by this thread, which the `with` statement makes."""
    ours = list(block_recorders())
    recording: list[Derivatives] = [each for each in blocks.open if each in ours]
    for each in recording:
        each.monitor.before(each, use)
    for each in blocks.open:
        if each not in ours:
            each.monitor.missed(each, use)
    yield
    for each in recording:
        each.monitor.after(each, use)
    for each in blocks.open:
        if each not in ours and each.monitor.thread == threading.get_ident():  # as in an optimizer's step
            for view in use.writes:
                each.monitor.accept(view)


def check_host_data(data: NDArray[Any]) -> None:
    """Refuse to take NumPy data for a constant if it is the memory of a live array."""
    if thread.block is not None and not thread.no_grad:
        for recorder in block_recorders():
            recorder.monitor.check_host_data(recorder, data)


def check_use(views: Sequence[View]) -> None:
    """Refuse a use of the views, by other means than a launch or a copy, that would lose a derivative."""
    with monitored(MemoryUse([view for view in views if not is_constant(view.buffer)], (), lambda _: ())):
        pass


def note_results(sources: Sequence[View], results: Sequence[Buffer]) -> None:
    """Tell other threads' blocks that buffers were computed from views, not by a launch or a copy."""
    use = MemoryUse([view for view in sources if not is_constant(view.buffer)], (), lambda _: results)
    for each in blocks.open:
        if each.monitor.thread != threading.get_ident():
            each.monitor.missed(each, use)
