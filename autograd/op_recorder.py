"""Traces the methods of a `CustomOp`, so that outer blocks can differentiate its rules.

One trace has `eval` and then a rule. So it gives the rule's results as a function of its arguments and of the
op's inputs and outputs, whatever `eval` has kept for it and wherever.

A value that has been through the host has lost its derivative. Once a method has read a varied array there,
all floats that come from the host are suspect, and so are integers that are wide enough to stand for one. A
rule whose results depend on any is refused. After `eval` they are trusted again if it has left none within
the rules' reach (`opaque/host_floats.py`).
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kerngrad.autograd.opaque.host_floats import HostFloats, are_counts
from kerngrad.autograd.opaque.monitor import PlaceholderRecorder
from kerngrad.autograd.primitives import Application
from kerngrad.autograd.tracer import Tracer
from kerngrad.autograd.traces import Input, Replay
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import Frame, GradientError, calling_frame
from kerngrad.protocol.summaries import Bindings
from kerngrad.runtime import deferred, recorders, untracked
from kerngrad.runtime.commands import Alloc, Command, Copy, Export, Fill, Readback, Rebind
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Derivatives, MemoryUse, Monitor, blocks
from kerngrad.runtime.recorders import BaseRecorder, BlockRecorder
from kerngrad.runtime.snapshots import Snapshots


class OpRecorder(BlockRecorder):
    """Traces each command that touches a varied buffer, that is, one computed from the op's live inputs.

    No array is live in it, since the methods may hand any to NumPy.
    """

    differentiates = needs_primitives = True

    def __init__(self, name: str, around: Sequence[BlockRecorder]) -> None:
        """`around` has the blocks in which the op is applied."""
        super().__init__()
        self._host_read: Frame | None = None
        """Where the method that is running first read a varied array on the host."""
        self._eval_host_read: Frame | None = None
        self._distrusts_host = False
        """Whether floats from the host are suspect."""
        self._before_host_read: Callable[[], object] | None = None
        self._name, self._around = name, [weakref.ref(each) for each in around]
        self._varied: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._own: weakref.WeakSet[Buffer] = weakref.WeakSet()
        """The op's inputs, and the buffers that its methods have allocated."""
        self._suspects: weakref.WeakKeyDictionary[Buffer, GradientError] = weakref.WeakKeyDictionary()
        """The buffers whose derivative is unknown, and which no traced command has used yet."""
        self._tracer = Tracer(None, self._varied)
        self._inputs: list[Input] = []
        self._size = 0
        """How many scalars the largest of the op's own buffers has."""
        self._in_rule = False
        self._has_escaped = False
        """Whether another thread has read a varied buffer, which leaves a gap in the trace."""

    def carries(self, buffer: Buffer) -> bool:
        return buffer in self._varied

    def use(self, buffer: Buffer) -> bool:
        if self._distrusts_host and buffer.foreign and buffer not in self._own:
            self._suspect_contents(buffer)
        elif self._in_rule and self._is_captured_parameter(buffer):
            self._suspects[buffer] = GradientError(
                f"a rule of {self._name} reads a captured array that carries a derivative",
                [calling_frame()],
                "Pass it to apply(), and keep it on self in eval.",
            )
        if error := self._suspects.pop(buffer, None):
            self._tracer.refuse(buffer, error)
            self._varied.add(buffer)
        return buffer in self._varied

    def _is_captured_parameter(self, buffer: Buffer) -> bool:
        if buffer in self._own or buffer in self._varied or recorders.is_constant(buffer):
            return False
        blocks = [block for each in self._around if (block := each()) is not None]
        return any(each.is_live(buffer) and buffer not in each.monitor.lost for each in blocks)

    def _suspect(self, buffer: Buffer) -> None:
        self._suspects[buffer] = self.host_error(self._host_read or self._eval_host_read)

    def _suspect_contents(self, buffer: Buffer) -> None:
        if self._may_be_floats(buffer.whole()):
            self._suspect(buffer)

    def _may_be_floats(self, view: View, data: Any = None) -> bool:
        """Whether a view's values, or some `data` for it, are floats or integers that may stand for them."""
        if (kind := view.buffer.scalar.kind) not in "iu":
            return kind == "f"
        with recorders.unstacked_to(None):  # This read is not the op's.
            return not are_counts(untracked.peek(view) if data is None else data, self._size)

    def _takes_floats(self, launch: KernelLaunch) -> bool:
        """Whether a launch may take a float from the host, as a scalar or compiled in."""
        if not isinstance(info := launch.program.info, Bindings):
            return bool(launch.scalars)
        if info.has_static_floats or any(name.startswith("f") for name in info.scalar_types):
            return True
        integers = np.frombuffer(launch.scalars, np.int64, len(info.scalar_types)).tolist()
        return not are_counts([*integers, info.largest_static_integer], self._size)

    def _add_own(self, buffer: Buffer) -> None:
        self._own.add(buffer)
        self._size = max(self._size, buffer.nbytes // buffer.scalar.numpy.itemsize)

    def host_error(self, host_read: Frame | None) -> GradientError:
        """The refusal of a derivative that has been lost where an array was read on the host."""
        return GradientError(
            f"{self._name} has no second derivative, since its rule depends on what this reads on the host",
            [host_read] if host_read else [],
            "Keep the inputs and outputs on self, and write the rule as launches on those.",
        )

    # Commands

    def handle(self, command: Command) -> None:
        if isinstance(command, Application):
            self._tracer.trace_call(command)
            return self._varied.update(command.outputs)
        if isinstance(command, KernelLaunch):
            return self._launch(command)
        if not isinstance(command, Fill | Copy):
            return self.pass_on(command)
        target = command.target
        is_varied = isinstance(command, Copy) and self.use(command.source.buffer)
        if target.is_whole():
            self._suspects.pop(target.buffer, None)
        else:
            is_varied = self.use(target.buffer) or is_varied
        if is_varied:
            self._note_writes([target.buffer])
            self._tracer.trace(command, self.pass_on)
            self._varied.add(target.buffer)
        else:
            self._varied.discard(target.buffer)
            self.pass_on(command)

    def _launch(self, launch: KernelLaunch) -> None:
        written = [launch.views[n].buffer for n in launch.bound.written]
        if sum(self.use(view.buffer) for view in launch.views):  # `any` would not use them all.
            self._note_writes(written)
            self._tracer.trace(launch, self.pass_on)
            self._varied.update(written)
        else:
            self.pass_on(launch)
        for buffer in written if self._distrusts_host and self._takes_floats(launch) else ():
            self._suspect_contents(buffer)

    def observe(self, command: Command) -> None:
        """Note a command of the methods on its way to the device. No block recorder need have seen it."""
        if isinstance(command, Alloc):
            self._add_own(command.view.buffer)
        elif isinstance(command, Fill) and self._distrusts_host:
            if self._may_be_floats(command.target, command.data):
                self._suspect(command.target.buffer)
        elif isinstance(command, Readback | Export):
            buffer = command.reads[0].buffer
            if (buffer in self._varied or buffer in self._suspects) and self._may_be_floats(command.reads[0]):
                self._note_host_read()
            if isinstance(command, Export) and buffer.writable:  # The host may write it from now on.
                self._own.discard(buffer)

    def _note_host_read(self) -> None:
        if self._before_host_read and not self._distrusts_host:
            self._before_host_read()
        self._host_read, self._distrusts_host = self._host_read or calling_frame(), True

    def _note_writes(self, varied: Iterable[Buffer]) -> None:
        """Note that buffers are about to be varied. The host needs no command to read one that it shares."""
        if any(buffer.foreign and buffer.scalar.kind == "f" for buffer in varied):
            self._note_host_read()

    def note_opaque_results(self, results: Sequence[Buffer]) -> None:
        """Note the results of an op that a method has applied, which may have used any float of the host."""
        for buffer in results if self._distrusts_host else ():
            self._suspect_contents(buffer)

    # The methods

    @contextlib.contextmanager
    def evaluating(
        self, copies: Sequence[Buffer], live: Sequence[Buffer], host_floats: Callable[[], HostFloats]
    ) -> Iterator[None]:
        """Trace `eval`, which is given `copies`. The `live` ones become the trace's first inputs."""
        for buffer in copies:
            self._add_own(buffer)
        self._inputs += [self._declare(buffer) for buffer in live]
        noted: list[HostFloats] = []
        self._before_host_read = lambda: noted.append(host_floats())
        try:
            with self._tracing():
                yield
        finally:
            self._before_host_read = None
        changes = [value for each in noted for value in each.changes(self._size)]
        self._distrusts_host = not all(isinstance(value, Buffer) for value in changes)
        for buffer in [value for value in changes if isinstance(value, Buffer)]:
            if buffer.foreign or buffer not in self._varied:
                self._suspect_contents(buffer)
        self._eval_host_read, self._host_read = self._host_read, None

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Trace a method. Fusion would move its launches past a host read, or bypass a result's array."""
        threads = _OtherThreads(self._varied)
        with (
            blocks.entered(PlaceholderRecorder(threads)),
            recorders.recorded_by(self, no_grad=False),
            recorders.stacked(_Observer(self)),
            deferred.eagerly(),
        ):
            yield
        self._has_escaped |= threads.have_read

    def note_output(self, view: View, value: View) -> None:
        """Make a result of `eval` the next input, since it owes its derivative to the rules."""
        self.use(view.buffer)
        self._inputs.append(self._tracer.substitute(view, value))
        self._varied.add(view.buffer)
        self._own.add(view.buffer)

    def _declare(self, buffer: Buffer) -> Input:
        step = self._tracer.declare(buffer)
        self._varied.add(buffer)
        return step

    def trace_rule(
        self, rule: Callable[[], list[Buffer]], arguments: Sequence[Buffer]
    ) -> tuple[Replay, Frame | None]:
        """A rule as a function of its arguments, inputs and outputs, and where it read any on the host."""
        with self.undoing(), self._tracing():
            declared = [self._declare(buffer) for buffer in arguments]
            results = rule()
            for result in results:
                self.use(result)
            slots = [self._tracer.read(result.whole()).buffer for result in results]
            replay, host_read = Replay(self._tracer.steps, slots, declared + self._inputs), self._host_read
        if self._has_escaped:
            raise GradientError(
                f"{self._name} has no second derivative, since another thread has read one of its arrays",
                [calling_frame()],
                "Use the op's arrays only in the thread that calls its methods.",
            )
        return replay, host_read

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo what a rule does to existing arrays and to the trace, since it will be called again."""
        state = self._host_read, self._distrusts_host, list(self._varied), dict(self._suspects)
        self._in_rule = True
        with self._tracer.rolled_back():
            try:
                with recorders.stacked(rollback := _Rollback()):
                    yield
            finally:
                rollback.restore()
                self._host_read, self._distrusts_host, varied, suspects = state
                self._varied.clear()
                self._varied.update(varied)
                self._suspects = weakref.WeakKeyDictionary(suspects)


class _Observer(BaseRecorder):
    """Shows an `OpRecorder` the reads and writes of the host, which bypass the block recorders."""

    def __init__(self, recorder: OpRecorder) -> None:
        self._recorder = recorder

    def handle(self, command: Command) -> None:
        self._recorder.observe(command)
        self.pass_on(command)


class _OtherThreads(Monitor):
    """Notes whether another thread reads any of some buffers."""

    def __init__(self, buffers: Container[Buffer]) -> None:
        super().__init__()
        self._buffers, self.have_read = buffers, False

    def missed(self, recorder: Derivatives, use: MemoryUse) -> None:
        for view in use.reads:
            self.missed_readback(recorder, view)

    def missed_readback(self, recorder: Derivatives, view: View) -> None:
        if self.thread != threading.get_ident() and view.buffer in self._buffers:
            self.have_read = True


class _Rollback(BaseRecorder):
    """Keeps what commands overwrite, apart from the buffers that they allocate."""

    def __init__(self) -> None:
        self._new: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._snapshots = Snapshots()
        self._rebinds: list[Rebind] = []

    def handle(self, command: Command) -> None:
        if isinstance(command, Alloc):
            self._new.add(command.view.buffer)
        elif isinstance(command, Rebind):
            self._rebinds.append(command.inverse())
        for view in () if isinstance(command, Export) else command.writes:
            if view.buffer not in self._new and not view.buffer.borrowed:
                with recorders.unstacked_to(self.outer):
                    self._snapshots.save(view)
        self.pass_on(command)

    def restore(self) -> None:
        self._snapshots.restore(untracked.copy)
        for command in reversed(self._rebinds):
            recorders.submit_untracked(command)
