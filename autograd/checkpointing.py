"""`Tape(checkpoint=True)`: keep the state at the start of each segment, and run each again to reverse it.

Besides the steps of a plain tape, the journal holds an event for everything that changes memory. The
backward pass takes the segments from last to first. It returns its own copy of memory to the segment's
start, replays the events on that as a plain tape would record them, and reverses the steps.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.autograd import undo
from kerngrad.autograd.nodes import Backward, LaunchNode, Node
from kerngrad.autograd.recorder import TapeRecorder, run_step
from kerngrad.autograd.segments import Segment, Segments
from kerngrad.autograd.undo import Part, Patch, RestoredMemory, Undo, UndoLog
from kerngrad.jit.launch import Launch
from kerngrad.language.errors import GradientError, KernelError
from kerngrad.runtime import profiling, recorders
from kerngrad.runtime.memory import Buffer, View

_WORTH_COMPARING = 4096
"""The bytes from which an array's changes are listed, rather than the array copied."""


class Replay:
    """The state of one segment's second run."""

    def __init__(self, past: RestoredMemory) -> None:
        self.past = past
        self.entries: list[Node | Undo] = []
        self.history = UndoLog(self.entries.append)
        self.failure: BaseException | None = None

    def writable(self, view: View) -> View:
        return view.on(self.past.clone(view.buffer))

    def overwriting(self, view: View) -> View:
        view = self.writable(view)
        if view.buffer.tapes:
            undo.before_write(view)
        return view


class Event(abc.ABC):
    __slots__ = ()

    @abc.abstractmethod
    def replay(self, run: Replay) -> None: ...


class Birth(Event):
    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    def replay(self, run: Replay) -> None:
        run.past.clones[self.buffer] = self.buffer.zeros()


class Write(Event):
    """From the host: of data that was kept, or of another view."""

    __slots__ = ("source", "target")

    def __init__(self, target: View, source: View | NDArray[Any]) -> None:
        self.target = target
        self.source = source

    def replay(self, run: Replay) -> None:
        target = run.overwriting(self.target)
        if isinstance(self.source, View):
            target.buffer.device.copy(target, run.past.view(self.source))
        else:
            target.buffer.device.write(target, self.source)


class _Kept(NamedTuple):
    """What a launch left in an array."""

    region: View
    contents: Part


class Run(Event):
    """A launch.

    Attributes:
        pinned: copies of the arrays that a replay could not give exactly as they were, by position.
        results: all that the launch wrote, if that depends on the order of its threads. Else it runs again.
    """

    __slots__ = ("launch", "pinned", "results", "step")

    def __init__(self, launch: Launch, step: LaunchNode | None) -> None:
        self.launch = launch
        self.step = step
        self.pinned: dict[int, View] = {}
        self.results: list[_Kept] | None = None

    def replay(self, run: Replay) -> None:
        launch, written = self.launch, self.launch.plan.writes.arrays
        own = dict(self.pinned)  # What no other event sees.
        for position in written:
            view = launch.views[position]
            if position in own:
                if self.results is None:
                    own[position] = own[position].on(RestoredMemory().clone(own[position].buffer))
            elif view.buffer.borrowed:  # It is only stored to, and whatever reads it later has a copy.
                own[position] = view.on(launch.device.allocate(view.buffer.scalar, view.buffer.nbytes, False))
            else:
                run.writable(view)
        again = launch.on([own.get(n) or run.past.view(view) for n, view in enumerate(launch.views)])
        step = self.step.on(again) if self.step and self.step.planned else None
        if self.step:
            run.entries.append(step or self.step)
        if step:
            step.need(run.history)
        if self.results is not None:
            for region, contents in self.results:
                run.overwriting(region)
                contents.undo(run.past)
        elif step and step.flow.extras:
            run_step(step, run, launch.plan.survey.prints)
        else:
            again.run(run, "quiet" if launch.plan.survey.prints else "primal")


class CheckpointingRecorder(TapeRecorder):
    history: Segments

    def __init__(self, flags: bool = True) -> None:
        super().__init__(flags)
        identity = id(self)  # A reference would make a cycle, and keep the tape's memory until it is found.
        self.history = Segments(lambda: id(recorders.thread.recorder) == identity)
        self._inexact: set[Buffer] = set()
        """The buffers that a replay gives only to within the rounding of a sum across threads."""

    def steps(self) -> list[Node]:
        return [step for segment in self.history.segments for step in _steps(segment)]

    def _append(self, step: Node) -> None:
        self.history.segments[-1].entries.append(step)

    def _happen(self, event: Event, views: list[View]) -> Segment:
        # An allocation weighs nothing, so that it stays with the launch that fills it.
        segment = self.history.begin_event(type(event) is not Birth)
        segment.entries.append(event)
        for view in views:
            segment.used.add(view.buffer)
            self.history.need(view.buffer, 0, 0)  # to hear of writes that are not recorded
        return segment

    def born(self, view: View) -> None:
        # A replay starts from zeros, and a list of changes is only right on top of what it was made from.
        view.buffer.device.write(view, np.zeros((), view.buffer.scalar.numpy))
        self._happen(Birth(view.buffer), [view]).bear(view.buffer)

    def write(self, view: View, data: NDArray[Any]) -> None:
        if not view.buffer.foreign:
            self._happen(Write(view, data.copy()), [view])
        super().write(view, data)

    def copy(self, dst: View, src: View) -> None:
        if src.buffer.foreign and not dst.buffer.foreign:
            self._happen(Write(dst, self.history.pin(src, [src])), [dst])
        elif not dst.buffer.foreign:
            self._happen(Write(dst, src), [dst, src])
            self.history.need(src.buffer, src.start, src.stop)
        if src.buffer in self._inexact:
            self._inexact.add(dst.buffer)
        super().copy(dst, src)

    def _execute(self, launch: Launch, step: LaunchNode | None) -> None:
        plan, views, event = launch.plan, launch.views, Run(launch, step)
        self._happen(event, [view for view in views if not view.buffer.foreign])
        written = [views[n].buffer for n in plan.writes.arrays]
        collides = not set(plan.survey.colliding).issubset(launch.distinct())
        repeatable = plan.survey.repeatable and not collides
        repeatable = repeatable and not (plan.aliasing and any(buffer.foreign for buffer in written))
        for n in plan.reads.arrays:
            buffer = views[n].buffer
            # A log suits only the very values that its launch saw.
            logged = step and step.flow.extras and not repeatable and n in step.route.regions.arrays
            if buffer.foreign or (logged and buffer in self._inexact):
                event.pinned[n] = self.history.pin(views[n], _touched(launch, step, n))
            else:
                region = launch.region(plan.reads, n)
                self.history.need(buffer, region.start, region.stop)
        if not repeatable:
            self._keep_results(event)
            return
        if not self._inexact.isdisjoint(
            [views[n].buffer for n in plan.reads.arrays if n not in plan.survey.sums]
        ):
            self._inexact.update(written)
        self._inexact.update([views[n].buffer for n in plan.survey.sums])
        launch.run(self)

    def _keep_results(self, event: Run) -> None:
        from kerngrad.autograd.sparse_undo import changes

        launch, step = event.launch, event.step
        regions = [launch.region(launch.plan.writes, n) for n in launch.plan.writes.arrays]
        regions = [region for region in regions if region.nbytes and not region.buffer.foreign]
        spans = [region.buffer.flat(region.start, region.stop) for region in regions]
        before = [
            launch.device.dense_copy(span)
            if _WORTH_COMPARING <= span.nbytes <= 4 * region.nbytes and span.buffer not in self._inexact
            else None
            for region, span in zip(regions, spans, strict=True)
        ]
        if step:
            run_step(step, self)
        else:
            launch.run(self)
        event.results = [
            _Kept(region, (old and changes(span, old)) or Patch.of(region))
            for region, span, old in zip(regions, spans, before, strict=True)
        ]

    def reverse(self, backward: Backward, retain: bool) -> None:
        segments, past = list(self.history.segments), RestoredMemory()
        if not retain:
            self.close()
        while segments:
            segment = segments.pop()
            _rewind(segment, past)
            if any(step.planned for step in _steps(segment)) and not _is_intact(segment):
                self._reverse_segment(segment, past, backward)
                _rewind(segment, past)
            else:
                backward.reverse([*_steps(segment)], past)
            for buffer in [b for b in past.clones if b.borrowed or b in segment.born]:
                del past.clones[buffer]

    def _reverse_segment(self, segment: Segment, past: RestoredMemory, backward: Backward) -> None:
        run = Replay(past)
        try:
            for entry in segment.entries:
                if profiling.running and type(entry) is Run:
                    with profiling.span(entry.launch.name, "backward", "replay", entry.launch.device):
                        entry.replay(run)
                elif isinstance(entry, Event):
                    entry.replay(run)
                else:
                    run.entries.append(entry)
            run.history.close()
            backward.reverse(run.entries, RestoredMemory())
            for device in self.devices:
                device.synchronize()
        except KernelError as error:
            raise GradientError(
                "the replay of a checkpointed tape departed from what was recorded: " + error.message,
                error.frames,
                "A sum across threads may have rounded differently, or a kernel may race. Record with "
                "checkpoint=False, or look for the race with @kg.kernel(check_races=True).",
            ) from error
        finally:
            run.history.close()

    def close(self) -> None:
        super().close()
        self.history.segments = [Segment()]


def _touched(launch: Launch, step: LaunchNode | None, position: int) -> list[View]:
    """The parts of an array that the replay of a launch which reads it may touch."""
    plan = launch.plan
    if step and any(extra.role == "final" and extra.source == position for extra in step.flow.extras):
        return [launch.views[position]]
    return [launch.region(each, position) for each in (plan.reads, plan.writes) if position in each.arrays]


def _steps(segment: Segment) -> Iterator[Node]:
    found = (entry.step if type(entry) is Run else entry for entry in segment.entries)
    return (step for step in found if isinstance(step, Node))


def _is_intact(segment: Segment) -> bool:
    """Whether all that its adjoints read is still there, as after `x[t + 1, i] = f(x[t, i])`."""
    runs = [entry for entry in segment.entries if type(entry) is Run]
    lacking = any(run.pinned or (run.step and run.step.flow.extras and not run.step.extras) for run in runs)
    return not (lacking or segment.undos or segment.born)


def _rewind(segment: Segment, past: RestoredMemory) -> None:
    for part in reversed(segment.undos):
        part.undo(past)
