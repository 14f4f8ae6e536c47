"""Calls of `kg.jacobian` and the like inside an open block, which records nothing of them.

What such a call leaves in arrays may depend on live ones, and would then lack its derivative. So the block's
monitor follows the call as it follows another thread, and the call says which of those arrays are lost.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, MutableSet

from kerngrad.runtime import deferred, recorders
from kerngrad.runtime.memory import Buffer
from kerngrad.runtime.monitor import Cause, blocks


class NestedCall:
    """The buffers that one such call has affected, and those of them that the block loses."""

    def __init__(self) -> None:
        self.reached: MutableSet[Buffer] = weakref.WeakSet()
        """The buffers that the call has computed from live ones, and the live ones that it has written."""
        self.lost: set[Buffer] = set()
        """The call puts its results here, and the reached buffers that it does not restore."""


@contextlib.contextmanager
def nested_call(cause: Cause) -> Iterator[NestedCall]:
    """Monitor a call inside the open blocks, if any. At its end, they lose `lost` with `cause`."""
    deferred.flush()  # or the monitors would take earlier expressions for the call's
    recorders.unbatch()
    call = NestedCall()
    monitors = [] if recorders.thread.no_grad else [each.monitor for each in recorders.block_recorders()]
    for monitor in monitors:
        monitor.nested = call.reached
    blocks.update()
    try:
        yield call
    finally:
        for monitor in monitors:
            monitor.nested = None
            for buffer in call.lost:
                monitor.lose(buffer, cause)
        blocks.update()
