"""One launch: a program with all of its arguments, and what it will touch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kerngrad.autograd import undo
from kerngrad.jit.analysis.intervals import Distinct, Regions, within
from kerngrad.jit.analysis.memo import AnalysisCache
from kerngrad.jit.analysis.races import Prover, Race, Screen
from kerngrad.protocol.summaries import Aliasing, MemorySummary, Positions
from kerngrad.runtime.device import Device
from kerngrad.runtime.executable import Call
from kerngrad.runtime.memory import View

if TYPE_CHECKING:
    from kerngrad.autograd.adjoints import LaunchActivity
    from kerngrad.jit.program import Program

_SPARSE_BYTES = 8192
"""A region smaller than this is copied, however little of it is written."""
_SPARSE_RATIO = 16


class AccessAnalyses:
    """A program's survey, ready to be asked about launches whose arrays overlap in one way."""

    def __init__(self, survey: MemorySummary, aliasing: Aliasing | None, checked: bool = False) -> None:
        """If it is `checked`, the first launch that may race is rehearsed."""
        self.survey = survey
        self.aliasing = aliasing
        self.writes = Regions(survey.writes)
        self.reads = Regions(survey.reads)
        self.distinct = Distinct(survey.stores) if survey.stores.accesses else None
        self.prover = Prover(survey.suspects) if survey.suspects.accesses else None
        self.screen = Screen(survey.doubts) if checked and survey.doubts.accesses else None
        """None once a launch has passed its rehearsal."""
        self.rehearsals = 0
        self.raced = False
        self.observation: Race | None = None
        """A load that a rehearsal found to pass on what another thread's atomic left."""


class BoundLaunch:
    """All that is worked out once for the launches of a program that differ only in scalars and addresses."""

    __slots__ = ("calls", "device", "dim", "distinct", "plan", "race", "routes", "writes", "written")

    def __init__(
        self,
        plan: AccessAnalyses,
        device: Device,
        dim: tuple[int, ...],
        views: Sequence[View],
        placement: object,
    ) -> None:
        self.plan = plan
        self.device = device
        self.dim = dim
        self.written = plan.writes.arrays
        self.writes = plan.writes.at(dim, views)
        self.distinct = plan.distinct and plan.distinct.at(dim, views)
        self.race: AnalysisCache[Any] | None = None
        """Its answer is true for a launch that needs `racecheck.check`."""
        self.watch(views, placement)
        self.calls: dict[str, Call] = {}
        """By the name of the variant."""
        self.routes: dict[object, LaunchActivity] = {}
        """By the arrays that are active, and those that are distinct."""

    def watch(self, views: Sequence[View], placement: object) -> None:
        """Look out for the launches that may race while the plan has a screen, and then for those that do."""
        question = self.plan.screen or self.plan.prover
        self.race = question.at(self.dim, views, placement) if question else None


class Launch:
    __slots__ = ("program", "scalars", "setting", "views")

    def __init__(self, program: Program, setting: BoundLaunch, views: Sequence[View], scalars: bytes) -> None:
        self.program = program
        self.setting = setting
        self.views = views
        self.scalars = scalars

    @property
    def name(self) -> str:
        return self.program.interface.name

    @property
    def device(self) -> Device:
        return self.setting.device

    @property
    def plan(self) -> AccessAnalyses:
        return self.setting.plan

    @property
    def dim(self) -> tuple[int, ...]:
        return self.setting.dim

    def on(self, views: Sequence[View]) -> Launch:
        """The same launch on other memory."""
        return Launch(self.program, self.setting, views, self.scalars)

    def run(self, sink: Any = None, variant: str = "primal") -> None:
        setting, views = self.setting, self.views
        if variant not in setting.calls:
            code = self.program.variant(setting.device, variant, setting.plan.aliasing)
            setting.calls[variant] = code.bind(setting.dim, views, self.scalars)
        for position in setting.written:
            if (view := views[position]).buffer.tapes:
                part = setting.writes.of(views, self.scalars)[position]
                if undo.is_of_interest(view, part):
                    self._announce(position, within(view, part), sink)
        setting.calls[variant](views, self.scalars, sink)

    def announce_writes(self, sink: Any) -> None:
        """As `run` does first."""
        for position, part in self.setting.writes.of(self.views, self.scalars).items():
            if undo.is_of_interest(self.views[position], part):
                self._announce(position, within(self.views[position], part), sink)

    def _announce(self, position: int, region: View, sink: Any) -> None:
        nbytes, finer = region.geometry.nbytes, None
        if nbytes >= _SPARSE_BYTES and nbytes > _SPARSE_RATIO * self._written_bytes(position):
            from kerngrad.autograd.sparse_undo import overwritten

            finer = functools.partial(overwritten, self, position, nbytes, sink)
        if position in self.plan.reads.arrays:
            undo.before_update(region)
        undo.before_write(region, finer)

    def _written_bytes(self, position: int) -> int:
        """A guess."""
        size = self.views[position].buffer.scalar.numpy.itemsize
        return math.prod(self.dim) * self.plan.survey.traffic[position] * size

    def region(self, accesses: Regions, position: int) -> View:
        """A part of an array that holds all that some accesses may touch."""
        return within(self.views[position], accesses(self.dim, self.views, self.scalars)[position])

    def receivers(self, active: Positions) -> Positions:
        """The arrays into which it writes something that has a derivative by the `active` ones."""
        if not active:
            return ()
        return tuple(self.program.summary("flow", self.plan.aliasing, active, self.distinct()).receivers)

    def distinct(self) -> Positions:
        """The arrays whose stores might collide in another launch, but cannot in this one."""
        answers = self.setting.distinct
        return answers.of(self.views, self.scalars) if answers else ()
