"""Traces: programs of commands as functions of buffers, which any recorder can differentiate by a replay.

A trace refers to no array of the user's. Its commands have views on *slots*, which are buffers with no
memory, and each replay binds those to new buffers. `tracer.py` records one.

A replay is always given the values that were recorded. Only the recorders that it runs under differ.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from kerngrad.autograd import buffers
from kerngrad.autograd.primitives import Primitive, bind
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language.errors import GradientError
from kerngrad.protocol.requests import RuleSummaryOf
from kerngrad.protocol.summaries import RuleSummary
from kerngrad.runtime import callsites, recorders, tracked, untracked, write_hooks
from kerngrad.runtime.commands import Copy, Fill
from kerngrad.runtime.memory import Buffer, View


def slot_like(buffer: Buffer) -> Buffer:
    """A new slot, onto which any view of a buffer maps."""
    slot = Buffer(buffer.device, buffer.scalar, 0, buffer.nbytes, None)
    slot.source_geometry = buffer.source_geometry
    return slot


class _Lifetime:
    """Takes the place of an array as a buffer's `user`, so that a checkpointed tape may free the buffer."""


class Environment:
    """The buffer that one replay has for each slot."""

    def __init__(self, kept: set[Buffer]) -> None:
        """The buffers of the `kept` slots outlive the replay."""
        self.buffers: dict[Buffer, Buffer] = {}
        self._kept = kept
        self._lifetimes: dict[Buffer, _Lifetime] = {}

    def allocate(self, slot: Buffer, zero: bool) -> Buffer:
        buffer = self.buffers[slot] = tracked.allocate_like(slot, zero)
        if slot not in self._kept:
            self._lifetimes[slot] = _Lifetime()
            buffer.user = weakref.ref(self._lifetimes[slot])
        return buffer

    def view(self, view: View) -> View:
        """A view on a slot, moved to the slot's buffer. That is allocated if the slot has none yet."""
        return view.on(self.buffers.get(view.buffer) or self.allocate(view.buffer, zero=False))

    def release(self, slot: Buffer) -> None:
        self.buffers.pop(slot, None)
        self._lifetimes.pop(slot, None)


class Step:
    """One entry of a trace.

    Attributes:
        uses: the slots whose earlier contents matter, which includes those that it overwrites in part.
        writes: the slots that it changes.
    """

    __slots__ = ("uses", "writes")

    def __init__(self, uses: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        self.uses = uses
        self.writes = writes

    def replay(self, environment: Environment) -> None:
        raise NotImplementedError

    def rules(self) -> RuleSummary:
        return RuleSummary(False, ())


def _unless_whole(target: View) -> list[Buffer]:
    return [] if target.is_whole() else [target.buffer]


class Input(Step):
    """An argument of the trace. Nothing writes to its slot, or to `value`, which is what it was."""

    __slots__ = ("slot", "value")

    def __init__(self, value: Buffer) -> None:
        self.slot, self.value = slot_like(value), value
        super().__init__((), [self.slot])

    def replay(self, environment: Environment) -> None:
        pass


class CopyOnWrite(write_hooks.WriteHook):
    """Keeps what a buffer holds now. It is copied only if something is about to change it."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._base = recorders.thread.base
        if buffer.foreign:  # No hook would hear of a write.
            self.before_export(buffer)
        else:
            with write_hooks.lock:
                write_hooks.attach(buffer, self)

    def before_write(self, view: View, command: object, position: int) -> None:
        self.before_export(view.buffer)

    def before_export(self, buffer: Buffer) -> None:
        with recorders.unstacked_to(self._base):  # A later graph would repeat the copy.
            self.buffer = untracked.copy_range(buffer, 0, buffer.nbytes)
        self.buffer.source_geometry = buffer.source_geometry
        write_hooks.detach(buffer, self)


class Constant(Step):
    """The contents of a buffer that has no derivative at any level. Nothing writes to its slot."""

    __slots__ = ("_contents", "slot")

    def __init__(self, buffer: Buffer) -> None:
        self.slot, self._contents = slot_like(buffer), CopyOnWrite(buffer)
        super().__init__((), [self.slot])

    def replay(self, environment: Environment) -> None:
        environment.buffers[self.slot] = self._contents.buffer


class Zeros(Step):
    """The allocation of a zeroed buffer."""

    __slots__ = ()

    def __init__(self, slot: Buffer) -> None:
        super().__init__((), [slot])

    def replay(self, environment: Environment) -> None:
        environment.allocate(self.writes[0], zero=True)


class FillStep(Step):
    __slots__ = ("_data", "_target")

    def __init__(self, target: View, data: NDArray[Any]) -> None:
        super().__init__(_unless_whole(target), [target.buffer])
        self._target, self._data = target, data.copy()

    def replay(self, environment: Environment) -> None:
        recorders.submit(Fill(environment.view(self._target), self._data))


class CopyStep(Step):
    """A `Copy`. One that `is_constant` was made under `kg.no_grad`, or from a suspended array."""

    __slots__ = ("_is_constant", "_source", "_target")

    def __init__(self, target: View, source: View, is_constant: bool = False) -> None:
        super().__init__([source.buffer, *_unless_whole(target)], [target.buffer])
        self._target, self._source, self._is_constant = target, source, is_constant

    def replay(self, environment: Environment) -> None:
        command = Copy(environment.view(self._target), environment.view(self._source))
        with recorders.recorded_by(recorders.thread.block, no_grad=self._is_constant):
            recorders.submit(command)


class UnrecordedWrite(Step):
    """A write that no block saw, such as an optimizer's. It changes values, and leaves their derivatives."""

    __slots__ = ("_target", "_values")

    def __init__(self, target: View, values: View) -> None:
        super().__init__([target.buffer], [target.buffer])
        self._target, self._values = target, values

    def replay(self, environment: Environment) -> None:
        target = environment.view(self._target)
        with recorders.paused():
            untracked.copy(target, self._values)


class Perturbation(Step):
    """Adds an input of zeros to a view. A derivative by that input is one by what the view holds here."""

    __slots__ = ("_target", "_zeros")

    def __init__(self, target: View, zeros: View) -> None:
        super().__init__([target.buffer, zeros.buffer], [target.buffer])
        self._target, self._zeros = target, zeros

    def replay(self, environment: Environment) -> None:
        buffers.add(environment.view(self._target), environment.view(self._zeros))


class Substitution(Step):
    """Replaces what a view holds by an input with the same values, and so with another derivative."""

    __slots__ = ("_source", "_target")

    def __init__(self, target: View, source: View) -> None:
        super().__init__([source.buffer, *_unless_whole(target)], [target.buffer])
        self._target, self._source = target, source

    def replay(self, environment: Environment) -> None:
        slot = self._target.buffer
        before = None if self._target.is_whole() else environment.buffers.get(slot)
        after = environment.allocate(slot, zero=False)  # The old buffer may be a constant's.
        if before is not None:
            buffers.copy(after.whole(), before.whole())
        buffers.copy(self._target.on(after), environment.view(self._source))


class LaunchStep(Step):
    __slots__ = ("_launch", "_site")

    def __init__(self, launch: KernelLaunch) -> None:
        """The launch's views are on slots."""
        slots = [view.buffer for view in launch.views]
        super().__init__(slots, [slots[position] for position in launch.bound.written])
        self._launch, self._site = launch, callsites.thread.site

    def replay(self, environment: Environment) -> None:
        launch = self._launch.on([environment.view(view) for view in self._launch.views])
        is_elsewhere = self._site is not None and callsites.thread.site is not self._site
        with self._site if self._site and is_elsewhere else contextlib.nullcontext():
            recorders.submit(launch)

    def rules(self) -> RuleSummary:
        return self._launch.program.get(RuleSummaryOf(self._launch.analyses.aliasing))


class Call(Step):
    """The application of a primitive. Nothing writes to its inputs or its outputs afterwards."""

    __slots__ = ("_primitive",)

    def __init__(self, primitive: Primitive, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        super().__init__(inputs, outputs)
        self._primitive = primitive

    def replay(self, environment: Environment) -> None:
        inputs = [environment.view(slot.whole()).buffer for slot in self.uses]
        environment.buffers.update(zip(self.writes, bind(self._primitive, inputs), strict=True))

    def rules(self) -> RuleSummary:
        return self._primitive.rules


class Refusal(Step):
    """Says that the derivative of a slot is unknown. It is an error for a replay to depend on the slot."""

    __slots__ = ("error",)

    def __init__(self, slot: Buffer, error: GradientError) -> None:
        super().__init__([slot], [slot])
        self.error = error


class Replay:
    """The steps of a trace that some outputs depend on, as a function from buffers to buffers.

    Calling it submits those steps to the thread's block recorders.

    Attributes:
        inputs: what its arguments stand for. Those that were asked for come first.
    """

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[Buffer], inputs: Iterable[Input] = ()
    ) -> None:
        self._outputs, self._kept = outputs, set(outputs)
        self._steps: list[tuple[Step, list[Buffer]]] = []
        """Each step, with the slots that it is the last to touch."""
        needed, touched, found = set(outputs), set(outputs), dict.fromkeys(inputs)
        for step in reversed(steps):
            if needed.isdisjoint(step.writes):
                continue
            if isinstance(step, Refusal):
                raise GradientError(step.error.message, step.error.frames, step.error.hint)
            if isinstance(step, Input):
                found[step] = None
            elif isinstance(step, Call):  # Its rules read them later.
                self._kept.update(step.uses)
            needed.difference_update(step.writes)
            needed.update(step.uses)
            last = [slot for slot in (*step.uses, *step.writes) if slot not in touched]
            touched.update(last)
            self._steps.append((step, last))
        self._steps.reverse()
        self.inputs = list(found)

    @property
    def recorded_inputs(self) -> list[Buffer]:
        return [each.value for each in self.inputs]

    def rules(self) -> RuleSummary:
        """The user's rules that the derivatives of its steps follow."""
        found = [rules for step, _ in self._steps if (rules := step.rules()).has_rules]
        return RuleSummary(
            bool(found), next((each.nonlinear_vjp for each in found if each.nonlinear_vjp), ())
        )

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        environment = Environment(self._kept)
        environment.buffers.update(zip([each.slot for each in self.inputs], inputs, strict=True))
        for step, last in self._steps:
            step.replay(environment)
            for slot in last:
                environment.release(slot)
        return [environment.view(slot.whole()).buffer for slot in self._outputs]
