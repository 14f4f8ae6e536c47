"""What the steps of a tape share when they launch alike, and which compiled adjoint serves each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kerngrad.jit.analysis.assumptions import Variant
from kerngrad.jit.analysis.intervals import Regions
from kerngrad.protocol.summaries import ActivitySummary, Positions
from kerngrad.runtime.executable import Call

if TYPE_CHECKING:
    from kerngrad.jit.launch import Launch
    from kerngrad.jit.program import Program


class LaunchActivity:
    """How derivatives pass through the launches of one setting in which the same arrays are active."""

    __slots__ = ("demands", "flow", "logged", "matters", "reads", "receivers", "regions")

    def __init__(self, launch: Launch, active: int) -> None:
        """`active` has a bit for each array."""
        positions = tuple(n for n in range(len(launch.views)) if active >> n & 1)
        flow: ActivitySummary = launch.program.summary(
            "flow", launch.plan.aliasing, positions, launch.distinct()
        )
        self.flow = flow
        self.matters, self.logged, self.receivers = bool(flow.active), bool(flow.extras), flow.receivers
        self.regions = Regions(flow.reads)
        self.reads = self.regions.at(launch.dim, launch.views)
        self.demands: dict[Positions, AdjointKey] = {}


class AdjointKey:
    """What a backward pass asks of a route: the cotangents of `sources`, given those of `seeded`."""

    __slots__ = ("adjoint", "aliasing", "device", "flow", "seeded", "sources")

    def __init__(self, launch: Launch, flow: ActivitySummary, seeded: Positions) -> None:
        self.device, self.aliasing = launch.device, launch.plan.aliasing
        self.flow = flow
        self.seeded = seeded
        self.sources = [n for n, reached in flow.reach.items() if not {n, *reached}.isdisjoint(seeded)]
        self.adjoint: Adjoint | None = None

    def covers(self, other: AdjointKey) -> bool:
        """Whether the adjoint for this demand meets another of the same program.

        The extra seeds are zeros, and the extra cotangents go to arrays that depend on no parameter. What
        only those need has not been kept and may have changed, which is harmless if it steers nothing.
        """
        ours, theirs = self.flow, other.flow
        if (self.device, self.aliasing, ours.distinct) != (other.device, other.aliasing, theirs.distinct):
            return False
        if not {*self.seeded} >= {*other.seeded} or not {*ours.active} >= {*theirs.active}:
            return False
        if ours.active == theirs.active:
            return True
        loads, kept = (Counter(access.array for access in flow.reads.accesses) for flow in (ours, theirs))
        return not (ours.extras or theirs.extras) and all(
            kept[n] == count or not (kept[n] or n in ours.control_inputs) for n, count in loads.items()
        )


class Adjoint:
    """The code that meets a demand."""

    __slots__ = ("call", "shadowed", "variant")

    def __init__(self, variant: Variant, logs: int) -> None:
        self.variant = variant
        self.shadowed = [extra.source for extra in variant.extras[logs:]]
        """The arrays whose shadows it takes."""
        self.call: Call | None = None


def blaming(program: Program, demand: AdjointKey) -> Adjoint:
    """The adjoint for `check_nan`. It is never a wider one, whose needless work may well give NaN."""
    flow = demand.flow
    code = program.variant(
        demand.device, "blaming", demand.aliasing, flow.active, flow.distinct, demand.seeded
    )
    return Adjoint(code, len(flow.extras))


def meet(program: Program, steps: Mapping[AdjointKey, int]) -> None:
    """Give an adjoint to each demand that a tape makes of a program, given how many steps make it.

    The first and last steps of a simulation ask for less than the others. They use the others' adjoint,
    since that does its needless work in far less time than another would take to compile.
    """
    kinds: dict[object, list[AdjointKey]] = {}
    for each in steps:
        kind = each.device, each.aliasing, each.flow.active, each.flow.distinct, each.seeded
        kinds.setdefault(kind, []).append(each)
    chosen: list[tuple[AdjointKey, int]] = []
    for alike in sorted(kinds.values(), key=lambda a: len(a[0].seeded) + len(a[0].flow.active), reverse=True):
        first, count = alike[0], sum(steps[each] for each in alike)
        host = next((wider for wider, uses in chosen if uses >= count and wider.covers(first)), first)
        if host is first:
            chosen.append((first, count))
        flow = host.flow
        code = program.variant(host.device, "adjoint", host.aliasing, flow.active, flow.distinct, host.seeded)
        for each in alike:
            if each.adjoint is None or each.adjoint.variant is not code:
                each.adjoint = Adjoint(code, len(flow.extras))
