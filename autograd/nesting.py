"""Calls of `kg.hvp`, `kg.jacobian` and the like inside an open block, which records nothing of them.

What such a call leaves in arrays may depend on live ones, and would then lack its derivative. So the block's
monitor follows the call as it follows another thread, and the call says which of those arrays are lost.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, MutableSet

from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer
from kerngrad.runtime.monitor import Cause, Monitor, blocks


class NestedCall:
    def __init__(self) -> None:
        self.reached: MutableSet[Buffer] = weakref.WeakSet()
        """The buffers that the call has computed from live ones, and the live ones that it has written."""
        self.lost: set[Buffer] = set()
        """For the call to fill, with those that it does not put back and with its results."""


@contextlib.contextmanager
def nested_call(cause: Cause) -> Iterator[NestedCall]:
    call, recorder = NestedCall(), recorders.thread.block
    if recorder is None or recorders.thread.no_grad:
        yield call
        return
    monitor: Monitor = recorder.monitor
    monitor.nested = call.reached
    blocks.update()
    try:
        yield call
    finally:
        monitor.nested = None
        for buffer in call.lost:
            monitor.lose(buffer, cause)
        blocks.update()
