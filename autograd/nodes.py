"""The steps that a tape holds, and the adjoint of each.

The backward pass goes over them twice, last to first. `plan` decides whether a step lies on a path to
a seed, and so which adjoints have to be compiled. Then `reverse` runs.
Neither touches the user's gradients, so a failure on the way leaves those as they were.
"""

from __future__ import annotations

import abc
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from kerngrad.autograd.adjoints import AdjointKey, LaunchActivity, blaming
from kerngrad.autograd.backward import covers
from kerngrad.autograd.undo import RestoredMemory, Undo, UndoLog
from kerngrad.jit.launch import Launch
from kerngrad.language import types
from kerngrad.protocol.summaries import ActivitySummary, Positions
from kerngrad.runtime import callsites, profiling
from kerngrad.runtime.memory import Buffer, View

_SPARE_BYTES = 4 << 20
"""Shadows that have ended are kept for later steps, up to this total. That is quicker than allocating."""
_SAMPLING = 127
"""In steps. It is a prime, so that the samples come to each step of a loop's body in turn."""
_LAUNCH_COST, _WIDENING_COST = 4096, 16
"""In the time of a thread. The second is that of a scalar, times how much longer the launches should take."""
_ZERO = np.zeros((), np.float32)


class Backward:
    """The state of one backward pass. One that `blames` raises where a derivative stops being finite."""

    def __init__(self, blames: bool = False) -> None:
        self.blames = blames
        self.past = RestoredMemory()
        self.shadows: dict[Buffer, View] = {}
        """For each buffer, a view on the cotangents of what it holds at this point. Those absent are zero."""
        self.gradients: dict[Buffer, Buffer] = {}
        """What has been found for each watched buffer. Those absent are zero."""
        self.failure: BaseException | None = None
        self._ended: dict[tuple[object, int], list[View]] = defaultdict(list)
        self._spare_bytes = 0
        self.totals: dict[Buffer, View] = {}
        """In f64, the part of a shadow's cotangents that has been taken out of it."""
        self._until_sample = _SAMPLING
        self._samples: dict[int, int] = {}
        """How many sampled steps have added to a shadow since it was widened, by its buffer's identity."""

    def gradient(self, buffer: Buffer) -> Buffer:
        if buffer not in self.gradients:
            self.gradients[buffer] = buffer.zeros()
        return self.gradients[buffer]

    def shadow(self, view: View) -> View:
        """The cotangents of a view."""
        self.restore(view.buffer)
        return self.partial_shadow(view)

    def restore(self, buffer: Buffer) -> None:
        if (total := self.totals.pop(buffer, None)) is not None:
            buffer.device.add(self.shadows[buffer].buffer.whole(), total)

    def partial_shadow(self, view: View) -> View:
        """Those that are not in `totals`, which will do for adding to."""
        buffer = view.buffer
        if (shadow := self.shadows.get(buffer)) is None:
            if ended := self._ended[buffer.device, buffer.nbytes]:
                shadow = ended.pop()
                self._spare_bytes -= buffer.nbytes
            if shadow is not None and shadow.buffer.scalar is buffer.scalar:
                shadow.buffer.form = buffer.form
                buffer.device.clear(shadow.buffer)
            else:
                shadow = view.on(buffer.zeros())
            self.shadows[buffer] = shadow
        if shadow.geometry is not view.geometry or shadow.offset != view.offset:
            shadow = self.shadows[buffer] = view.on(shadow.buffer)
        return shadow

    def _sample(self, step: Node) -> None:
        """Move an f32 shadow that steps keep adding to into an f64 total, before it ignores their terms.

        Counting each step's additions would slow small launches. A shadow is met by as many samples as it
        has had additions, over `_SAMPLING`. If it is large beside its launches it waits for more.
        """
        self._until_sample = _SAMPLING
        threads, buffers = 0, {view.buffer for view in step.views()}
        if type(step) is LaunchNode:
            launch = step.launch
            threads = math.prod(launch.dim)
            buffers -= {launch.views[position].buffer for position in launch.program.writes}
        for buffer in buffers:
            if buffer.scalar is not types.f32 or buffer not in self.shadows or not buffer.nbytes:
                continue
            count = self._samples[id(buffer)] = self._samples.get(id(buffer), 0) + 1
            affordable = _WIDENING_COST * (buffer.nbytes // 4) <= count * _SAMPLING * (threads + _LAUNCH_COST)
            if affordable and (count > 1 or buffer in self.totals):
                shadow, device = self.shadows[buffer].buffer.whole(), buffer.device
                if buffer not in self.totals:
                    self.totals[buffer] = device.dense(types.f64, shadow.shape, zero=True)
                device.add(self.totals[buffer], shadow)
                device.clear(shadow.buffer)
                self._samples[id(buffer)] = 0

    def reverse(self, entries: list[Node | Undo], past: RestoredMemory) -> None:
        """Take the entries from last to first, out of the list, so that each is freed as soon as may be."""
        self.past, totals = past, self.totals
        while entries:
            entry = entries.pop()
            if not isinstance(entry, Node):
                entry.undo(past)
                continue
            if entry.planned:
                entry.reverse(self)
                self._until_sample -= 1
                if not self._until_sample:
                    self._sample(entry)
            for buffer in entry.fresh:
                if buffer in totals:
                    del totals[buffer]
                shadow = self.shadows.pop(buffer, None)
                if shadow and (spare := self._spare_bytes + buffer.nbytes) <= _SPARE_BYTES:
                    self._spare_bytes = spare
                    self._ended[buffer.device, buffer.nbytes].append(shadow)


class Node:
    """Abstract, but no `abc.ABC`, for which `isinstance` is slow."""

    __slots__ = ("fresh", "planned")

    planned: bool
    """What `plan` said for the present backward pass."""
    fresh: Sequence[Buffer]
    """The buffers whose earlier contents have no effect or no derivative, so that their shadows end here."""

    @abc.abstractmethod
    def plan(self, needed: set[Buffer]) -> bool:
        """Whether to reverse the step. `needed` has the buffers with cotangents, and gains its inputs."""

    @abc.abstractmethod
    def reverse(self, backward: Backward) -> None: ...

    @abc.abstractmethod
    def views(self) -> Sequence[View]:
        """Those that it keeps alive."""


class InactiveLaunch(Node):
    """A launch through which no derivative passes. Only a summary shows it, so it keeps no array alive."""

    __slots__ = ("dim", "name", "written")

    def __init__(self, launch: Launch) -> None:
        self.name, self.dim, self.fresh = launch.name, launch.dim, ()
        self.written = [id(launch.views[position].buffer) for position in launch.program.writes]

    def plan(self, needed: set[Buffer]) -> bool:
        return False

    def views(self) -> Sequence[View]:
        return ()

    def reverse(self, backward: Backward) -> None:
        pass


class Watch(Node):
    """Adds the cotangents that a view has at this point to its gradient."""

    __slots__ = ("cancelled", "view")

    def __init__(self, view: View, fresh: Sequence[Buffer]) -> None:
        self.view = view
        self.fresh = fresh
        self.cancelled = False

    def plan(self, needed: set[Buffer]) -> bool:
        return not self.cancelled and self.view.buffer in needed

    def views(self) -> Sequence[View]:
        return [self.view]

    def reverse(self, backward: Backward) -> None:
        buffer = self.view.buffer
        if buffer not in backward.shadows:
            return
        if self.fresh and buffer not in backward.gradients and covers(self.view):
            backward.gradients[buffer] = backward.shadow(self.view).buffer
            del backward.shadows[buffer]
        else:
            buffer.device.add(self.view.on(backward.gradient(buffer)), backward.shadow(self.view))


class HostWrite(Node):
    """A write from the host: a copy of `source`, or constants if that is None."""

    __slots__ = ("source", "target")

    def __init__(self, target: View, source: View | None, fresh: Sequence[Buffer]) -> None:
        self.target = target
        self.source = source
        self.fresh = fresh

    def plan(self, needed: set[Buffer]) -> bool:
        if self.target.buffer not in needed:
            return False
        if self.source is not None:
            needed.add(self.source.buffer)
        return self.target.buffer.scalar.kind == "f"

    def views(self) -> Sequence[View]:
        return [self.target, self.source] if self.source else [self.target]

    def reverse(self, backward: Backward) -> None:
        target, source = self.target, self.source
        if target.buffer not in backward.shadows:
            return
        cotangent = shadow = backward.shadow(target)
        if source is not None and source.buffer is target.buffer:
            cotangent = target.buffer.device.dense_copy(shadow)
            target.buffer.device.write(shadow, _ZERO)
        if source is not None:
            source.buffer.device.add(backward.partial_shadow(source), cotangent)
        if cotangent is shadow and not self.fresh:
            target.buffer.device.write(shadow, _ZERO)


class LaunchNode(Node):
    """`launch` says whose derivatives these are, and `actual`, which a replay changes, where values lie."""

    __slots__ = ("actual", "demand", "extras", "launch", "route", "site")

    demand: AdjointKey
    fresh: tuple[Buffer, ...]

    def __init__(self, launch: Launch, route: LaunchActivity, fresh: tuple[Buffer, ...]) -> None:
        self.launch = self.actual = launch
        self.route = route
        self.fresh = fresh
        self.extras: Sequence[View] = ()
        self.site = callsites.thread.site

    @property
    def flow(self) -> ActivitySummary:
        return self.route.flow

    def on(self, actual: Launch) -> LaunchNode:
        step = LaunchNode(self.launch, self.route, self.fresh)
        step.actual, step.extras, step.demand, step.planned = actual, self.extras, self.demand, True
        step.site = self.site
        return step

    def views(self) -> Sequence[View]:
        return self.launch.views

    def need(self, history: UndoLog) -> None:
        """Have what the adjoint will read kept. Memory that others can write is saved at once."""
        views, foreign = self.actual.views, False
        regions = self.route.reads.of(views, self.actual.scalars)
        for position in regions:
            view, (start, stop, _, _) = views[position], regions[position]
            history.need(view.buffer, view.offset + start, view.offset + stop)
            foreign = foreign or view.buffer.foreign
        if foreign:
            _save_foreign(history, views, regions)

    def plan(self, needed: set[Buffer]) -> bool:
        launch, route = self.launch, self.route
        views = launch.views
        seeded: Positions = ()
        for position in launch.program.writes:
            if views[position].buffer in needed:
                seeded += (position,)
        if (demand := route.demands.get(seeded)) is None:
            demand = route.demands.setdefault(seeded, AdjointKey(launch, route.flow, seeded))
        for position in demand.sources:
            needed.add(views[position].buffer)
        self.demand = demand
        return bool(demand.sources)

    def reverse(self, backward: Backward) -> None:
        if self.site is not None and callsites.thread.site is not self.site:
            with self.site:
                return self.reverse(backward)
        launch, past = self.launch, backward.past
        adjoint = blaming(launch.program, self.demand) if backward.blames else self.demand.adjoint
        assert adjoint is not None
        views = [*self.actual.views, *self.extras]
        if past.snapshots or past.clones:
            for position in self.route.regions.arrays:
                views[position] = past.view(views[position])
        if totals := backward.totals:  # The adjoint reads the shadows of what the launch wrote.
            for position in launch.program.writes:
                if launch.views[position].buffer in totals:
                    backward.restore(launch.views[position].buffer)
        shadows = backward.shadows
        for position in adjoint.shadowed:
            shadow = shadows.get((view := launch.views[position]).buffer)
            if shadow is None or shadow.geometry is not view.geometry or shadow.offset != view.offset:
                shadow = backward.partial_shadow(view)
            views.append(shadow)
        call = adjoint.call or adjoint.variant.bind(launch.dim, views, launch.scalars)
        if not self.extras:  # Each log has a size of its own.
            adjoint.call = call
        if profiling.running:
            with profiling.span(launch.name, "backward", f"dim {launch.dim}", launch.device):
                call(views, launch.scalars, backward)
        else:
            call(views, launch.scalars, backward)


def is_finite(view: View) -> bool:
    return bool(np.isfinite(view.buffer.device.peek(view)).all())


def _save_foreign(history: UndoLog, views: Sequence[View], positions: Iterable[int]) -> None:
    for buffer in {views[position].buffer for position in positions}:
        if buffer.foreign:
            history.save_all(buffer)
