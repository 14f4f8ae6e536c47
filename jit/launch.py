"""The command that launches a user's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from kerngrad.jit.analysis.intervals import Regions
from kerngrad.jit.binding import AccessAnalyses, BoundLaunch
from kerngrad.jit.program import Program
from kerngrad.jit.variants import CallsByScalars, CompiledVariant
from kerngrad.protocol.requests import ActivitySummaryOf, Primal
from kerngrad.protocol.summaries import ActivitySummary, Positions
from kerngrad.runtime import determinism
from kerngrad.runtime.commands import Command, Launch, Operation, Place
from kerngrad.runtime.executable import Call, ErrorSink
from kerngrad.runtime.memory import Device, View, within
from kerngrad.runtime.write_hooks import before_region_write


class KernelLaunch(Command):
    """A program with all of its arguments. Unlike a plain `Launch`, it knows which elements it may access.

    Attributes:
        scalars: the kernel's scalars as 8-byte words, and then its random key if it draws.
        sink: is told if the launch fails on a GPU.
    """

    __slots__ = ("bound", "program", "scalars", "sink", "views")

    def __init__(
        self, program: Program[Any], bound: BoundLaunch, views: Sequence[View], scalars: bytes
    ) -> None:
        self.program = program
        self.bound = bound
        self.views = views
        self.scalars = scalars
        self.sink: ErrorSink | None = None

    def execute(self) -> None:
        bound, views = self.bound, self.views
        call = bound.call or self._bind_primal()
        for position in bound.written:
            if views[position].buffer.hooks:
                part = bound.writes.of(views, self.scalars)[position]
                before_region_write(views[position], part, self, position)
        if type(call) is CallsByScalars:
            call = call.known.get(self.scalars, call)
        call(views, self.scalars, self.sink)

    def operation(self, place: Place) -> Operation:
        return partial(self.primal(), [*map(place, self.views)], self.scalars, None)

    def primal(self) -> Call:
        """The call that runs this launch, and any other that differs only in its scalars and addresses."""
        return self.bound.call or self._bind_primal()

    def _bind_primal(self) -> Call:
        bound = self.bound
        primal = self.program.executable(bound.device, Primal(bound.analyses.aliasing))
        return determinism.cache_call(bound, lambda: primal.bind(bound.dim, self.views, self.scalars))

    # What it is

    @property
    def name(self) -> str:
        return self.program.interface.name

    @property
    def device(self) -> Device:
        return self.bound.device

    @property
    def dim(self) -> tuple[int, ...]:
        return self.bound.dim

    @property
    def analyses(self) -> AccessAnalyses:
        return self.bound.analyses

    # What it accesses

    @property
    def reads(self) -> Sequence[View]:
        return self._regions(self.analyses.reads)

    @property
    def writes(self) -> Sequence[View]:
        return self._regions(self.analyses.writes)

    def _regions(self, accesses: Regions) -> list[View]:
        return [self.region(accesses, position) for position in accesses.arrays]

    def region(self, accesses: Regions, position: int) -> View:
        """A part of an array that holds all that some accesses may reach."""
        return within(self.views[position], accesses(self.dim, self.views, self.scalars)[position])

    def disjoint(self) -> Positions:
        """The arrays whose stores might collide in another launch, but cannot in this one."""
        analysis = self.bound.disjoint
        return analysis.of(self.views, self.scalars) if analysis else ()

    def activity(self, active: Positions) -> ActivitySummary:
        """How derivatives pass through the launch if some of its arrays are active."""
        return self.program.get(ActivitySummaryOf(self.analyses.aliasing, active, self.disjoint()))

    def receivers(self, active: Positions) -> Positions:
        """The arrays into which the launch writes something that has a derivative by the `active` ones."""
        return self.activity(active).receivers if active else ()

    # Related commands

    def on(self, views: Sequence[View]) -> KernelLaunch:
        """A copy of this launch that takes other views of the same geometries."""
        launch = KernelLaunch(self.program, self.bound, views, self.scalars)
        launch.sink = self.sink
        return launch

    def auxiliary(self, code: CompiledVariant, extras: Sequence[View]) -> Launch:
        """The launch of a variant that writes only its extra arrays, such as an inspector."""
        views = [*self.views, *extras]
        call = code.bind(self.dim, views, self.scalars)
        return Launch(call, views, self.scalars, range(len(self.views), len(views)), self.sink)


class VariantLaunch(KernelLaunch):
    """Runs a variant in a launch's place, such as the augmented primal. It writes what the primal would."""

    __slots__ = ("_launch",)

    def __init__(self, launch: KernelLaunch, code: CompiledVariant, extras: Sequence[View] = ()) -> None:
        super().__init__(launch.program, launch.bound, launch.views, launch.scalars)
        self.sink = launch.sink
        self._launch = launch.auxiliary(code, extras)

    def _regions(self, accesses: Regions) -> list[View]:
        return [*super()._regions(accesses), *self._launch.writes]

    def execute(self) -> None:
        for position, part in self.bound.writes.of(self.views, self.scalars).items():
            before_region_write(self.views[position], part, self, position)
        self._launch.execute()

    def operation(self, place: Place) -> Operation:
        return self._launch.operation(place)
