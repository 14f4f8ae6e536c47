"""Watches the function of a `CustomOp`, a `torch_op` or a `jax_op` for derivatives that would be lost.

Only the function's arguments and results carry derivatives in and out. It may still reach other arrays, by a
closure, a global, `self` or a kernel's captures. Reading one is refused if it is a parameter, or if an
earlier call has left a derivative in it (`autograd/taint.py`), unless the function has first overwritten it.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.masks import ScalarMask, Window, store_key, window
from kerngrad.autograd.opaque import staging
from kerngrad.autograd.opaque.trace import TraceDigest
from kerngrad.autograd.taint import Taint, taint_in, trace_taint
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import GradientError, calling_frame
from kerngrad.runtime import recorders
from kerngrad.runtime.commands import Command, Copy
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Cause, Derivatives, MemoryUse, Monitor, blocks

_MOST_SEEN_LAUNCHES = 64
_Write = tuple[Window, Hashable]
"""The window that is written, and the `store_key` of the write or None."""


class _BufferState:
    """What one run of the function has done with one buffer.

    Attributes:
        is_own: whether it is an argument, or the function has made it.
        is_exported: whether the function has given it to another library.
        is_launched: whether a launch has written it, or what it is a copy of.
        tainted: the scalars that the function must not read, if any.
        varies: whether it depends on an argument with a derivative.
        writes: the window of each write, with its `store_key` if it has one.
    """

    __slots__ = ("is_exported", "is_launched", "is_own", "tainted", "varies", "writes")

    def __init__(self, is_own: bool, tainted: ScalarMask | None = None) -> None:
        self.is_own, self.tainted, self.varies, self.is_launched = is_own, tainted, False, False
        self.is_exported = False
        self.writes: set[_Write] = set()


class PlaceholderRecorder(recorders.BlockRecorder):
    """Puts a monitor among the open blocks. It is on no stack, so each command reaches `Monitor.missed`."""

    def __init__(self, monitor: Monitor) -> None:
        self.outer, self.monitor = None, monitor


class Caller(NamedTuple):
    """The open block, and whether it is under `no_grad`, where an opaque function is called."""

    block: recorders.BlockRecorder | None
    no_grad: bool

    @staticmethod
    def now() -> Caller:
        return Caller(recorders.thread.block, recorders.thread.no_grad)


class OpaqueCallMonitor(Monitor):
    """Monitors one run of an opaque function, as a block that records nothing and is told of every access.

    Args:
        name: the function's name, for errors.
        in_framework: whether PyTorch or JAX differentiates the call, and not the open block.
        uses_requires_grad: whether that flag makes an array a parameter even if no block is open.
        trace: is told of each access that the function itself makes.
        infers_shapes: whether its launches are skipped, in which case no buffer counts as tainted.
        caller: where the function is called from, if that is not where the monitor is made.
    """

    def __init__(
        self,
        name: str,
        in_framework: bool,
        uses_requires_grad: bool = False,
        trace: TraceDigest | None = None,
        infers_shapes: bool = False,
        caller: Caller | None = None,
    ) -> None:
        super().__init__()
        self._name, self._uses_requires_grad, self._trace, self._infers_shapes = (
            name,
            uses_requires_grad,
            trace,
            infers_shapes,
        )
        self._outer, self._is_constant = caller or Caller.now()
        self._around = list(self._outer.chain()) if self._outer else []
        self._block = None if in_framework else self._outer
        self._enclosing = cast(OpaqueCallMonitor | None, recorders.thread.opaque_call)
        self._recorder: recorders.BlockRecorder | None = None
        """The recorder that records the function, if any."""
        self._states: weakref.WeakKeyDictionary[Buffer, _BufferState] = weakref.WeakKeyDictionary()
        self._seen_launches: dict[tuple[object, ...], int] = {}
        """The launches that would change nothing in `_states`, each with its part of the digest."""
        self._in_dry_run = False
        self.nested = set()  # which keeps `blocks` alert

    @contextlib.contextmanager
    def open(self, arguments: Sequence[View], varied: Iterable[View] = ()) -> Iterator[None]:
        """Monitor the run of the function that the `with` statement makes.

        `varied` has the arguments with derivatives. They need be named only if nothing records the run.
        """
        thread = recorders.thread
        self._recorder = thread.block
        for view in arguments:
            self.own(view.buffer)
            self._states[view.buffer].writes.add((window(view), None))
        for view in varied:
            self._states[view.buffer].varies = True
        if self._trace:
            self._trace.start(arguments)
        thread.opaque_call = self
        try:
            with blocks.entered(PlaceholderRecorder(self)):
                yield
        finally:
            thread.opaque_call = self._enclosing

    def _is_own_work(self) -> bool:
        """Whether the thread is in no block but the function's. That of a batch may have left the stack."""
        block, ours = recorders.thread.block, self._recorder
        return block is ours or recorders.still_open(block) is recorders.still_open(ours)

    def own(self, buffer: Buffer) -> None:
        """Note a buffer that the function has made."""
        self._states[buffer] = _BufferState(is_own=True)
        self._seen_launches.clear()  # It may have the address of one that is gone.
        if self._trace and not self._is_own_work():  # as in a `CustomOp`
            self._trace.hashes_results = True
        if self._enclosing is not None and buffer not in self._enclosing._states:
            self._enclosing.own(buffer)

    def owns(self, buffer: Buffer) -> bool:
        """Whether a buffer is an argument or the function's own, and only its commands can change that.

        A framework waits while its memory is copy-on-write. Shape inference must answer as a real run would.
        """
        if (state := self._states.get(buffer)) is None or not state.is_own or state.is_exported:
            return False
        return not buffer.foreign or buffer.views is not None or self._infers_shapes

    def note_export(self, buffer: Buffer) -> None:
        """Note that the function gives another library a buffer."""
        self._state(buffer).is_exported = True

    def own_parameter(self, buffer: Buffer) -> None:
        """Note a buffer that is about to get `requires_grad`, for a tape of the function's own."""
        self._state(buffer)  # This fixes its taint before it becomes a parameter.
        if self._enclosing is not None:
            self._enclosing.own_parameter(buffer)

    def note_readback(self) -> None:
        """Note that the function reads floats on the host."""
        if self._trace:
            self._trace.hashes_results = True
        if self._enclosing is not None:
            self._enclosing.note_readback()

    def withholds(self, buffer: Buffer) -> bool:
        """Whether converting a buffer would lose a derivative that the function must not read."""
        enclosing = self._enclosing
        return self._is_tainted(buffer.whole()) or (enclosing is not None and enclosing.withholds(buffer))

    def handles_alone(self, launch: Command) -> bool:
        """Note a launch and return True, unless another monitor must be told of it too.

        This is the fast path, which makes no `MemoryUse`.
        """
        assert isinstance(launch, KernelLaunch)
        if self._in_dry_run:
            return True
        recorder = (thread := recorders.thread).block
        ours: Sequence[object] = [*recorder.chain()] if recorder and recorder.outer else (recorder,)
        for other in blocks.open:
            if other in ours:
                is_concerned = bool(other.monitor.lost)
            elif other is self._outer:
                is_concerned = other.monitor.nested is not None
            else:
                is_concerned = other.monitor is not self
            if is_concerned:
                return False
        for position, view in enumerate(launch.views):
            buffer = view.buffer
            is_compared = recorder is not None and buffer.views is None  # for writes by its other owner
            if buffer.suspended or (buffer.foreign and (is_compared or position in launch.bound.written)):
                return False
        trace = self._trace if self._is_own_work() else None
        key = launch.bound, launch.scalars, thread.no_grad, trace, *[view.descriptor for view in launch.views]
        if (part := self._seen_launches.get(key)) is None:
            if len(self._seen_launches) >= _MOST_SEEN_LAUNCHES:
                self._seen_launches.clear()
            self._on_launch(launch)
            self._seen_launches[key] = trace.last if trace else 0
        elif trace:
            trace.add(part)
        return True

    def missed(self, recorder: Derivatives, use: MemoryUse) -> None:
        if self.thread != threading.get_ident() or self._in_dry_run:
            return
        if isinstance(use.command, KernelLaunch):
            return self._on_launch(use.command)
        if self._trace and self._is_own_work():
            self._trace.add_write(use.command)
        self._check_reads(use.reads)
        varies = any(self._state(view.buffer).varies for view in use.reads)
        for view in use.writes:
            state = self._state(view.buffer)
            self._set_varies(state, varies or (state.varies and not use.replaces))
            state.writes.add((window(view), None))
            if isinstance(use.command, Copy):
                state.is_launched |= self._state(use.command.source.buffer).is_launched
            if state.tainted:
                state.tainted.clear(window(view))

    def _state(self, buffer: Buffer) -> _BufferState:
        """The state of a buffer. One that is met here for the first time is a captured one."""
        if (state := self._states.get(buffer)) is None:
            state = self._states[buffer] = _BufferState(False, self._initial_taint(buffer))
        return state

    def _has_written(self, buffer: Buffer) -> bool:
        return bool(self._state(buffer).writes)

    def _initial_taint(self, buffer: Buffer) -> ScalarMask | None:
        """The scalars of a captured buffer that have a derivative."""
        if buffer.scalar.kind != "f" or self._infers_shapes:
            return None
        is_live = not self._is_constant and any(
            each.is_live(buffer) or (each.needs_primitives and each.carries(buffer)) for each in self._around
        )
        taint = taint_in(buffer, self._block)
        if self._block and not is_live:
            return None
        if (is_live and not (taint and self._block)) or (self._uses_requires_grad and buffer.requires_grad):
            return ScalarMask.full(buffer)
        return taint

    # Launches

    def _on_launch(self, launch: KernelLaunch) -> None:
        """Note what a launch writes, refuse it if it reads taint, and propagate `varies` through it."""
        views, bound = launch.views, launch.bound
        reads = bound.analyses.reads.arrays
        if staging.uncomputed:
            staging.check_computed(self._name, [views[n] for n in reads], self._has_written)
        states, writes = [self._state(view.buffer) for view in views], {}
        for n, (_, _, offset, shape) in bound.writes.of(views, launch.scalars).items():
            key = None if states[n].is_own else store_key(launch, n)
            writes[n] = (views[n].offset + offset, shape, views[n].strides), key
            states[n].writes.add(writes[n])
            states[n].is_launched = True
        if self._infers_shapes and staging.pending:
            regions = [launch.region(bound.analyses.reads, n) for n in reads]
            staging.check_pending(self._name, regions, self._has_written)
        if self._trace and self._is_own_work():
            self._add_to_trace(launch, self._trace, states, writes)
        for state in states:
            if state.tainted:
                self._check_launch(launch, states, writes)
                break
        if sources := [n for n in reads if states[n].varies and not recorders.is_constant(views[n].buffer)]:
            # Only the compiler can say which arrays depend on these. For the run's own that hardly matters.
            is_known = all(states[n].is_own or states[n].varies for n in writes)
            for n in writes if is_known else _receivers(launch, sources):
                self._set_varies(states[n], True)

    def _set_varies(self, state: _BufferState, varies: bool) -> None:
        if state.varies != varies:
            state.varies = varies
            self._seen_launches.clear()

    def _add_to_trace(
        self,
        launch: KernelLaunch,
        trace: TraceDigest,
        states: Sequence[_BufferState],
        writes: Mapping[int, _Write],
    ) -> None:
        """Add a launch to the digest. A captured array that it overwrites before reading is scratch space."""
        for n in _loaded(launch):
            buffer = launch.views[n].buffer
            if n in writes and not (states[n].is_own or self._infers_shapes or trace.knows(buffer)):
                read, written = (launch.region(x, n) for x in (launch.analyses.reads, launch.analyses.writes))
                if read.stop <= written.start or written.stop <= read.start:
                    continue
                # The launch may well store each scalar before it loads it.
                tainted = ScalarMask.full(buffer)
                if buffer.scalar.kind == "f" and not self._trace_taint(launch, {buffer: tainted}):
                    trace.add_scratch([] if tainted.intersects(writes[n][0]) else [buffer])
        trace.add_launch(launch)

    def _check_launch(
        self, launch: KernelLaunch, states: Sequence[_BufferState], writes: Mapping[int, _Write]
    ) -> None:
        """Raise if a launch's results depend on tainted scalars. Clear the taint of what it overwrites."""
        views, reads = launch.views, launch.analyses.reads
        read = [
            n
            for n in _loaded(launch)
            if states[n].tainted and not recorders.is_constant(views[n].buffer)
            if self._is_tainted(launch.region(reads, n))
        ]
        if read and not _receivers(launch, read):
            read = []
        undecided = {views[n].buffer: tainted for n in read if (tainted := states[n].tainted)}
        for n, (part, key) in writes.items():
            is_stored = n not in launch.analyses.memory.accumulators
            if (tainted := states[n].tainted) and is_stored and tainted.intersects(part):
                if key in tainted.store_keys and views[n].buffer not in undecided:
                    tainted.clear(part)  # It overwrites just what it wrote before.
                else:
                    undecided[views[n].buffer] = tainted
        if undecided and self._trace_taint(launch, undecided) and read:
            raise self._refusal(views[read[0]].buffer)

    def _trace_taint(self, launch: KernelLaunch, masks: Mapping[Buffer, ScalarMask]) -> bool:
        """`trace_taint`, with the commands of its dry run hidden from this monitor."""
        self._in_dry_run = True
        try:
            return trace_taint(launch, masks)
        finally:
            self._in_dry_run = False

    # Other reads

    def check_results(self, views: Sequence[View]) -> None:
        """Check the function's results as reads, since one may be a captured array itself."""
        self._check_reads(views)
        if self._trace:
            self._trace.add_reads(views)

    def _check_reads(self, views: Sequence[View]) -> None:
        staging.check_computed(self._name, views, self._has_written)
        if self._infers_shapes:
            staging.check_pending(self._name, views, self._has_written)
        for view in views:
            if self._is_tainted(view) and not recorders.is_constant(view.buffer):
                raise self._refusal(view.buffer)

    def _is_tainted(self, view: View) -> bool:
        return (tainted := self._state(view.buffer).tainted) is not None and tainted.intersects(window(view))

    def _refusal(self, buffer: Buffer) -> GradientError:
        """The error for a read of a tainted buffer."""
        if isinstance(tainted := self._state(buffer).tainted, Taint):
            message = f"in which an earlier call of {tainted.name} left a derivative"
            hint = "Pass the state in as an argument and return it as a result"
        else:
            message, hint = "that is a parameter or depends on one", "Pass it as an argument"
        return GradientError(
            f"{self._name} reads a captured array {message}, but only its arguments can carry derivatives",
            [calling_frame()],
            f"{hint}, or read kg.detach(...) of it for a constant.",
        )

    # After the run

    def taint_writes(self, private: Collection[Buffer] = ()) -> None:
        """Taint the scalars in which the run has left derivatives, apart from those of `private` buffers."""
        recorder = self._recorder
        for buffer, state in list(self._states.items()):
            if not state.writes or buffer.is_dropped() or buffer in private:
                continue
            if self._infers_shapes and state.is_own and state.is_launched and not state.varies:
                staging.note_uncomputed(buffer)
            if not self._infers_shapes:
                staging.pending.pop(buffer, None)
            elif state.varies:
                staging.note_pending(self._name, buffer, [part for part, _ in state.writes])
            if self._infers_shapes or buffer.scalar.kind != "f":
                continue
            taint = taint_in(buffer, self._block) if state.tainted is None else state.tainted
            taint = taint if isinstance(taint, Taint) else None
            varies = state.varies or (recorder is not None and recorder.carries(buffer))
            was_live = [each for each in self._around if not state.is_own and each.carries(buffer)]
            for outer in self._around if varies and self._block else was_live:
                outer.monitor.lose(buffer, self._cause())
            if varies and (taint or not was_live):
                taint = taint or Taint(buffer, self._name, self._block)
                for part, key in state.writes:
                    taint.add(part)
                    taint.store_keys.update([key] if key else [])
            if taint and buffer.foreign and not state.is_own:
                taint.contents = checksum(buffer.whole())

    def _cause(self) -> Cause:
        return Cause(
            f"{self._name} wrote to this array, but only its results can carry derivatives",
            "Return the array as a result, or take kg.detach(...) of it for a constant.",
        )


def _loaded(launch: KernelLaunch) -> list[int]:
    """The arrays whose contents a launch may see. One that it only adds to needs no dry run."""
    return [n for n in launch.analyses.reads.arrays if n not in launch.analyses.memory.accumulators]


def _receivers(launch: KernelLaunch, sources: Sequence[int]) -> Sequence[int]:
    """The arrays in which a launch writes a value that has a derivative by the floats among `sources`."""
    return launch.receivers(tuple([n for n in sources if launch.views[n].buffer.scalar.kind == "f"]))
