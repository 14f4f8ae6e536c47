"""Taint analysis: the scalars in which a `CustomOp`, a `torch_op` or a `jax_op` has left a derivative.

A later call cannot differentiate through a tainted scalar. An array that is only scratch space is tainted
too, but each call overwrites it before it reads it. To tell state from scratch space, taint is tracked scalar
by scalar. That goes on between a framework's calls, where launches and copies propagate it to their results.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.masks import ScalarMask, window
from kerngrad.autograd.restored import RestoredMemory
from kerngrad.autograd.tangents import launch_with_tangents
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders, untracked, write_hooks
from kerngrad.runtime.commands import Command
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Monitor


class Taint(ScalarMask, write_hooks.WriteHook):
    """The tainted scalars of a buffer, which outlast a call. As a write hook, it clears those overwritten.

    Attributes:
        name: the name of the function that tainted them.
        block: for a `CustomOp`, a weak reference to the recorder in which they have a derivative.
    """

    def __init__(self, buffer: Buffer, name: str, block: recorders.BlockRecorder | None) -> None:
        super().__init__(buffer)
        self.name, self.block = name, block and weakref.ref(block)
        self.contents: int | None = None
        """The buffer's checksum, if other libraries can write it. Any change of that ends the taint."""
        buffer.taint = self
        with write_hooks.lock:
            write_hooks.attach(buffer, self)

    def before_write(self, view: View, command: object, position: int) -> None:
        if recorders.thread.opaque_call is not None:  # Its monitor tracks the write more precisely.
            return
        if view.is_whole() or self.block:  # The block knows what it has written.
            view.buffer.taint = None
        else:
            self.clear(window(view))

    def before_export(self, buffer: Buffer) -> None:
        if buffer.user is not None and not buffer.is_dropped():
            self.contents = checksum(buffer.whole())

    def is_read_through(self, view: View) -> bool:
        """Whether reading a view now, between a framework's calls, gives something with a derivative."""
        if recorders.thread.opaque_call is not None or recorders.is_constant(view.buffer):
            return False
        return taint_in(view.buffer, None) is self and self.intersects(window(view))

    def spread_to(self, view: View) -> None:
        """Taint a view that has just been computed from tainted scalars."""
        if view.buffer.scalar.kind == "f":
            _ensure_taint(view.buffer, self.name).add(window(view))

    def propagating(self, launch: KernelLaunch) -> contextlib.AbstractContextManager[None]:
        """A context for a launch that takes this buffer. It propagates the taint of all its arrays."""
        return _propagating(launch)


def taint_in(buffer: Buffer, block: recorders.BlockRecorder | None) -> Taint | None:
    """The buffer's taint, if that has a derivative in the recorder `block`, or with None in a framework."""
    found: Taint | None = buffer.taint
    if found is None or found.block != (block and weakref.ref(block)):
        return None
    if found.contents is not None and found.contents != checksum(buffer.whole()):
        buffer.taint = None
        return None
    return found


def _ensure_taint(buffer: Buffer, name: str) -> Taint:
    """The framework's taint on a buffer that has just been written. It is made if there is none."""
    found: Taint | None = buffer.taint
    if found is None or found.block:
        found = Taint(buffer, name, None)
    found.contents = checksum(buffer.whole()) if buffer.foreign else None
    return found


@contextlib.contextmanager
def _propagating(launch: KernelLaunch) -> Iterator[None]:
    """Propagate taint through the launch that the `with` statement makes between a framework's calls."""
    views, analyses = launch.views, launch.analyses
    found = {view.buffer: taint for view in views if (taint := taint_in(view.buffer, None))}
    sources = tuple(
        n
        for n in analyses.reads.arrays
        if views[n].buffer in found
        and found[views[n].buffer].is_read_through(launch.region(analyses.reads, n))
    )
    receivers = launch.receivers(sources)
    surviving = {
        views[n].buffer: found[views[n].buffer].copy()
        for n in analyses.writes.arrays
        if views[n].buffer in found
    }
    # It may overwrite only some of the tainted scalars, or overwrite them before it reads them.
    if surviving and not trace_taint(launch, {**found, **surviving}):
        receivers = ()
    elif not sources:  # No dry run could be made. It reads no tainted scalar, so it stores constants.
        surviving = {}
    yield
    for buffer, mask in surviving.items():
        if mask.flags().any():
            _ensure_taint(buffer, found[buffer].name).flags()[...] = mask.flags()
        else:
            buffer.taint = None
    for n in receivers:
        found[views[sources[0]].buffer].spread_to(launch.region(analyses.writes, n))


def trace_taint(launch: KernelLaunch, masks: Mapping[Buffer, ScalarMask]) -> bool:
    """Clear from the masks what a launch will overwrite, and say whether its writes may depend on them.

    A dry run in forward mode shows both. It runs on copies, and only the scalars in the masks have tangents.
    """
    if launch.analyses.memory.prints:  # The dry run would print too.
        return True
    memory, seeds, duals = RestoredMemory(), dict[Buffer, NDArray[Any]](), dict[Buffer, Buffer]()
    copies = {
        buffer: memory.clone(buffer) for buffer in (launch.views[n].buffer for n in launch.program.writes)
    }

    def tangent_of(view: View) -> View:
        if view.buffer not in duals:
            duals[view.buffer] = untracked.zeros_like(view.buffer)
        return view.on(duals[view.buffer])

    for buffer, mask in masks.items():
        # Tangents that all differ show a value that moves, and do not cancel.
        ramp = np.random.default_rng(len(seeds)).uniform(1, 2, len(mask.flags()))
        seeds[buffer] = (mask.flags() * ramp).astype(buffer.scalar.numpy)
        untracked.fill(tangent_of(_flat(copies.get(buffer, buffer))), seeds[buffer])
    dry_run = launch.on([memory.view(view) for view in launch.views])
    active = tuple([n for n, view in enumerate(dry_run.views) if view.buffer in duals])
    try:
        with recorders.paused():
            launch_with_tangents(dry_run, active, tangent_of, order=1)
    except GradientError:
        return True
    depends = False
    for buffer, clone in copies.items():
        if clone in duals:
            found = untracked.peek(tangent_of(_flat(clone)))
            depends = depends or bool(((found != 0) & (found != seeds.get(buffer, 0))).any())
            if buffer in masks:
                masks[buffer].flags()[: len(found)] &= found != 0
    return depends


def recover_lost(launch: Command, monitor: Monitor) -> None:
    """Remove from `monitor.lost` each buffer that a launch overwrites completely, as scratch space."""
    assert isinstance(launch, KernelLaunch)
    for position in launch.bound.written:
        buffer = launch.views[position].buffer
        if buffer in monitor.lost and buffer.scalar.kind == "f":
            mask = ScalarMask.full(buffer)
            if not trace_taint(launch, {buffer: mask}) and not mask.intersects(window(buffer.whole())):
                del monitor.lost[buffer]


def _flat(buffer: Buffer) -> View:
    return buffer.flat(0, buffer.nbytes)
