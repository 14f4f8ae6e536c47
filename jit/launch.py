"""The command that launches a user's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kerngrad.jit.analysis.intervals import Regions
from kerngrad.jit.binding import AccessAnalyses, BoundLaunch
from kerngrad.jit.program import Program
from kerngrad.jit.variants import CompiledVariant
from kerngrad.protocol.requests import ActivitySummaryOf, Primal
from kerngrad.protocol.summaries import ActivitySummary, Positions
from kerngrad.runtime import write_hooks
from kerngrad.runtime.commands import Command, Launch
from kerngrad.runtime.executable import Call, ErrorSink
from kerngrad.runtime.memory import Device, View, within


class KernelLaunch(Command):
    """A program with all of its arguments. Unlike a plain `Launch`, it knows which elements it may touch.

    Attributes:
        views: the kernel's arrays, and after them the extra arrays of `call`.
        scalars: the kernel's scalars as 8-byte words, and then its random key if it draws.
        sink: is told if the launch fails on a GPU.
        call: what runs in place of the primal, if anything. It writes the kernel's arrays as that would.
    """

    __slots__ = ("bound", "call", "program", "scalars", "sink", "views")

    def __init__(
        self, program: Program[Any], bound: BoundLaunch, views: Sequence[View], scalars: bytes
    ) -> None:
        self.program = program
        self.bound = bound
        self.views = views
        self.scalars = scalars
        self.sink: ErrorSink | None = None
        self.call: Call | None = None

    def execute(self) -> None:
        bound, views = self.bound, self.views
        call = self.call or bound.call or self._bind_primal()
        for position in bound.written:
            if views[position].buffer.hooks:
                self._tell_hooks(position)
        call(views, self.scalars, self.sink)

    def _bind_primal(self) -> Call:
        bound = self.bound
        primal = self.program.executable(bound.device, Primal(bound.analyses.aliasing))
        bound.call = primal.bind(bound.dim, self.views, self.scalars)
        return bound.call

    def _tell_hooks(self, position: int) -> None:
        view, part = self.views[position], self.bound.writes.of(self.views, self.scalars)[position]
        if write_hooks.is_hooked(view, part):
            write_hooks.before_write(within(view, part), self, position)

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

    # What it touches

    @property
    def reads(self) -> Sequence[View]:
        return self._regions(self.analyses.reads)

    @property
    def writes(self) -> Sequence[View]:
        return self._regions(self.analyses.writes)

    def _regions(self, accesses: Regions) -> list[View]:
        extras = self.views[len(self.program.interface.names) :]
        return [*(self.region(accesses, position) for position in accesses.arrays), *extras]

    def region(self, accesses: Regions, position: int) -> View:
        """A part of an array that holds all that some accesses may touch."""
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
        """The same launch on other memory."""
        launch = KernelLaunch(self.program, self.bound, views, self.scalars)
        launch.sink = self.sink
        return launch

    def substitute(self, code: CompiledVariant, extras: Sequence[View] = ()) -> KernelLaunch:
        """The launch of a variant that takes the primal's place, such as the augmented primal."""
        launch = self.on([*self.views, *extras])
        launch.call = code.bind(self.dim, launch.views, self.scalars)
        return launch

    def auxiliary(self, code: CompiledVariant, extras: Sequence[View]) -> Launch:
        """The launch of a variant that writes only its extra arrays, such as an inspector."""
        count = len(self.program.interface.names)
        views = [*self.views[:count], *extras]
        call = code.bind(self.dim, views, self.scalars)
        return Launch(call, views, self.scalars, range(count, len(views)), self.sink)
