"""What is worked out once, for all the launches of a program that differ only in scalars and addresses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kerngrad.jit.analysis.intervals import DisjointStores, Regions
from kerngrad.jit.analysis.memo import AnalysisCache
from kerngrad.jit.analysis.races import Race, RaceFilter, RaceProver
from kerngrad.protocol.summaries import Aliasing, MemorySummary
from kerngrad.runtime.executable import Call
from kerngrad.runtime.memory import Device, View

_FEW = 4
"""Up to so many buffers, comparing each pair is quicker than making a set."""


class AccessAnalyses:
    """The launch analyses of a program whose arrays overlap in one way, and the state of its race check.

    Attributes:
        writes, reads: the region of each array that a launch may write, or read.
        disjoint: the arrays whose stores might collide for all that the code shows, but cannot in a launch.
        prover: finds a race from a launch's indices alone.
        conflicts: says whether a launch's threads may race, as far as its indices show.
        filter: `conflicts`, while such a launch needs an instrumented run. None once one has found no race.
        may_need_order: whether a launch's results may depend on the order of its threads, beyond rounding.
        instrumented_runs: how many of those have been made.
        raced: whether one of them found a race.
        observation: a load that one of them found to pass on what another thread's atomic left.
    """

    def __init__(self, memory: MemorySummary, aliasing: Aliasing | None, checked: bool = False) -> None:
        """If it is `checked`, the first launch that may race gets an instrumented run."""
        self.memory = memory
        self.aliasing = aliasing
        self.writes = Regions(memory.writes)
        self.reads = Regions(memory.reads)
        self.disjoint = DisjointStores(memory.stores) if memory.stores.accesses else None
        self.prover = (
            RaceProver(memory.exact_race_candidates) if memory.exact_race_candidates.accesses else None
        )
        self.conflicts = RaceFilter(memory.race_candidates) if memory.race_candidates.accesses else None
        self.filter = self.conflicts if checked else None
        self.may_need_order = not memory.sequential and bool(
            not memory.repeatable or memory.ties or memory.colliding or self.conflicts
        )
        self.instrumented_runs = 0
        self.raced = False
        self.observation: Race | None = None


class BoundLaunch:
    """A program's analyses and code, bound to one device, one `dim` and arrays of given geometries.

    Attributes:
        call: the primal's packed call, once a launch has needed it.
        written: the positions of the arrays that the kernel may write.
        writes, disjoint, conflicts: the cached results of those analyses.
        may_race: gives a true value for a launch that needs `race_check.check`.
        may_need_order: whether deterministic mode has to ask `needs_order`.
        autograd_cache: what `autograd/` has worked out for these launches.
    """

    __slots__ = (
        "__weakref__",
        "analyses",
        "autograd_cache",
        "call",
        "conflicts",
        "device",
        "dim",
        "disjoint",
        "may_need_order",
        "may_race",
        "writes",
        "written",
    )

    def __init__(
        self,
        analyses: AccessAnalyses,
        device: Device,
        dim: tuple[int, ...],
        views: Sequence[View],
        placement: object,
    ) -> None:
        self.analyses = analyses
        self.device = device
        self.dim = dim
        self.call: Call | None = None
        self.written = analyses.writes.arrays
        self.writes = analyses.writes.at(dim, views)
        self.disjoint = analyses.disjoint.at(dim, views) if analyses.disjoint else None
        self.conflicts = analyses.conflicts.at(dim, views, placement) if analyses.conflicts else None
        self.may_need_order = analyses.may_need_order and math.prod(dim) > 1
        self.may_race: AnalysisCache[Any] | None = None
        self.choose_race_test(views, placement)
        self.autograd_cache: dict[object, Any] = {}

    def choose_race_test(self, views: Sequence[View], placement: object) -> None:
        """Set `may_race` from the filter, or once an instrumented run has retired that, from the prover."""
        analysis = self.analyses.filter or self.analyses.prover
        self.may_race = analysis.at(self.dim, views, placement) if analysis else None

    def needs_order(self, views: Sequence[View], scalars: bytes) -> bool:
        """Whether more than the rounding of its sums may depend on the order of a launch's threads."""
        memory = self.analyses.memory
        if not memory.repeatable or memory.ties:
            return True
        if memory.colliding:
            disjoint = self.disjoint.of(views, scalars) if self.disjoint else ()
            if not set(memory.colliding).issubset(disjoint):
                return True
        return self.may_conflict(views, scalars)

    def may_conflict(self, views: Sequence[View], scalars: bytes) -> bool:
        """Whether a launch's indices leave open that its threads race, whatever an instrumented run found."""
        return self.conflicts is not None and self.conflicts.of(views, scalars)


# The key under which a program keeps a bound launch. It is computed by generated code, for speed.


def define(lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    """The function named `function`, given its `def` line and then its body, and its globals."""
    exec("\n    ".join(lines), names)
    function: Callable[..., Any] = names.pop("function")
    return function


@functools.lru_cache(maxsize=256)
def classifier(count: int) -> Callable[[tuple[int, ...], Sequence[View]], tuple[tuple[object, ...], bool]]:
    """A function of a `dim` and so many views, which gives their key and whether they are plain.

    Plain views are on different buffers, none of which is foreign, suspended or tainted.
    """
    lines, key, not_plain = classification(count)
    return define(["def function(dim, views):", *lines, f"return {key}, not ({not_plain})"], {})


def classification(count: int) -> tuple[list[str], str, str]:
    """The code of `classifier`: lines that unpack `views`, the key, and a test that they are not plain."""
    each = range(count)
    lines = [
        f"[{', '.join(f'view{n}' for n in each)}] = views",
        *(f"buffer{n} = view{n}.buffer" for n in each),
    ]
    key = "".join(f"buffer{n}.device, view{n}.geometry, " for n in each)
    not_plain = [f"buffer{n}.foreign or buffer{n}.suspended or buffer{n}.taint" for n in each]
    if count <= _FEW:
        not_plain += [f"buffer{m} is buffer{n}" for n in each for m in range(n)]
    else:
        not_plain.append(f"len({{{', '.join(f'buffer{n}' for n in each)}}}) < {count}")
    return lines, f"(dim, {key})", " or ".join(not_plain) or "False"
