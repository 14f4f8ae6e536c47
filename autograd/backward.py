"""The end of a backward pass, when the user's gradients change: all of them, or none."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from kerngrad.autograd import undo
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer, View


def deposit(found: Mapping[Buffer, Buffer], cleared: Sequence[View]) -> None:
    """Zero the gradients of some views, and add to each buffer's gradient what was `found` for it.

    Whatever can fail is done first. The buffers in `found` are used up.
    """
    with undo.lock:
        changes = _changes(found, cleared)
        with _uninterrupted() if len(changes) > 1 else contextlib.nullcontext():
            for change in changes:
                change()


def _changes(found: Mapping[Buffer, Buffer], cleared: Sequence[View]) -> list[Callable[[], None]]:
    replaced = {view.buffer for view in cleared if covers(view) and view.buffer in found}
    changes: list[Callable[[], None]] = []
    for view in cleared:
        if view.buffer not in replaced and view.buffer.grad is not None:
            zero = np.zeros((), view.buffer.scalar.numpy)
            changes.append(functools.partial(view.buffer.device.write, _overwriting(view), zero))
    for buffer, terms in found.items():
        if buffer.grad is None or (buffer in replaced and _is_private(buffer)):
            changes.append(functools.partial(setattr, buffer, "grad", terms))
        else:
            whole, combine = buffer.whole(), buffer.device.copy if buffer in replaced else buffer.device.add
            changes.append(functools.partial(combine, _overwriting(whole), whole.on(terms)))
    return changes


def covers(view: View) -> bool:
    """Whether a view has each scalar of its buffer once."""
    return not view.layout.overlapping and view.is_whole()


def _overwriting(view: View) -> View:
    gradient = view.on(recorders.gradient(view.buffer))
    if gradient.buffer.tapes:
        undo.before_write(gradient)
    return gradient


def _is_private(buffer: Buffer) -> bool:
    """Whether nothing else refers to a buffer's gradient, so that other memory may take its place."""
    assert buffer.grad is not None
    if buffer.grad.foreign or buffer.grad.requires_grad or buffer.grad.suspended or buffer.grad.grad:
        return False
    # One reference is the attribute, and one is the argument.
    return sys.getrefcount(buffer.grad) == 2 and sys.getrefcount(buffer.grad.owner) == 2


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block has ended."""
    handler = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
