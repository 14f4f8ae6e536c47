"""Computes from a kernel's IR the summaries that the host keeps in its place (`protocol/summaries.py`)."""

from collections.abc import Mapping, Sequence
from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, integer_attr, walk
from kerngrad.dialects.interfaces import EffectKind
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.commutation import commute, may_tie, update_kind
from kerngrad.passes.analysis.cost import frequencies
from kerngrad.passes.analysis.footprints import Footprints
from kerngrad.passes.analysis.graph import controls
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.analysis.races import (
    active_atomic_loads,
    race_candidates,
    race_check_slice,
    race_kind,
    race_sites,
)
from kerngrad.passes.analysis.repeats import Repeats
from kerngrad.passes.autodiff.conflicts import are_resolved
from kerngrad.passes.autodiff.reverse import differentiate
from kerngrad.protocol.code import ExtraArray
from kerngrad.protocol.index_expr import Access
from kerngrad.protocol.summaries import ActivitySummary, MemorySummary, Positions, RaceCheckSummary

_TAG = "origin"
"""An attribute that numbers the primal's loads, and that their copies in the adjoint keep."""


def memory_summary(func: k.FuncOp) -> MemorySummary:
    """How a kernel uses memory. It must have been through `prepare`."""
    accesses, footprints = Accesses(func), Footprints(func)
    repeats = Repeats(accesses)
    position = {array: n for n, array in enumerate(func.arrays)}
    maybe_colliding, colliding, sums, repeatable = list[k.AccessOp](), set[int](), set[int](), True
    ties, accumulators = False, set[int]()
    for group, members in accesses.by_group.items():
        stores = accesses.with_effect(group, EffectKind.WRITE)
        if not are_resolved(stores) and not accesses.are_owned(stores):
            if len(arrays := {op.array for op in stores}) == 1 and not k.layout(stores[0].array).overlapping:
                maybe_colliding += stores
            if len(stores) > 1 or not accesses.invariant.issuperset(stores[0].values):
                colliding.update(position[array] for array in arrays)
        updates = accesses.with_effect(group, EffectKind.UPDATE)
        if len(updates) == len(members) and commute(updates):
            accumulators.update(position[op.array] for op in updates if update_kind(op) == "add")
        if updates and not accesses.are_owned(updates):
            kinds = set(map(update_kind, updates))
            repeatable, ties = repeatable and commute(updates), ties or may_tie(updates)
            sums.update(
                position[op.array] for op in updates if "add" in kinds and is_float(op.values[0].type)
            )
        elif not repeats.are_few(updates):  # Their rounding depends on how the code was specialized.
            sums.update(position[op.array] for op in updates)
    racing = {op: footprints.accesses[op]._replace(kind=race_kind(op)) for op in race_sites(accesses)}
    repeatable = repeatable and not any(op.relaxed for op in racing)
    # Equal indices do not prove a race if atomics may order the accesses.
    certain = [access for op, access in racing.items() if footprints.is_certain(op) and not accesses.fenced]
    traffic: dict[int, int] = {}
    for op, times in frequencies(func.block):
        if isinstance(op, k.AccessOp) and op.EFFECTS.writes:
            traffic[position[op.array]] = traffic.get(position[op.array], 0) + times * prod(op.shape)
    writes = [op for op in footprints.accesses if op.EFFECTS.writes]
    uncertain = {op.array for op in writes if op.EFFECTS.reads or not footprints.is_certain(op)}
    return MemorySummary(
        writes=footprints.of(writes),
        reads=footprints.of(op for op in footprints.accesses if op.EFFECTS.reads),
        stores=footprints.of(maybe_colliding),
        exact_race_candidates=footprints.of((), guarded=True, also=certain),
        race_candidates=footprints.of((), also=[racing[op] for op in race_candidates(accesses)]),
        race_check=_race_check_summary(accesses, racing),
        traffic=traffic,
        colliding=tuple(sorted(colliding)),
        repeatable=repeatable,
        ties=ties,
        sequential=bool(func.sequential),
        sums=tuple(sorted(sums)),
        accumulators=tuple(sorted(accumulators)),
        prints=any(type(op) is k.PrintOp for op in walk(func.block)),
        certain_stores=footprints.of((op for op in writes if op.array not in uncertain), guarded=True),
    )


def _race_check_summary(accesses: Accesses, sites: Mapping[k.AccessOp, Access]) -> RaceCheckSummary:
    """What the host needs for an instrumented run, given the accesses that may race."""
    func, ops = accesses.func, race_check_slice(accesses) if sites else ()
    needed, active_loads = (
        {op.array for op in ops if isinstance(op, k.AccessOp)},
        active_atomic_loads(func, sites),
    )
    return RaceCheckSummary(
        sites=[*sites.values()],
        active_loads=frozenset(n for n, op in enumerate(sites) if op in active_loads),
        needed=tuple(n for n, array in enumerate(func.arrays) if array in needed),
    )


def activity_summary(
    func: k.FuncOp, writes: Sequence[int], disjoint: Positions, extras: Sequence[ExtraArray]
) -> ActivitySummary:
    """How derivatives pass through a kernel that is ready for `autodiff-reverse`.

    This replaces the kernel by its adjoint, to see which loads that repeats.
    """
    own, activity = func.arrays[: len(func.arrays) - len(extras)], Activity(func)
    position = {array: n for n, array in enumerate(own)}
    written = [own[n] for n in writes]
    reach = {
        position[array]: tuple(map(position.__getitem__, activity.reached_from(array, written)))
        for array in func.chosen("active")
    }
    receivers = tuple(sorted({n for reached in reach.values() for n in reached}))
    # Active arrays that make no difference are left out, so that more launches share one adjoint.
    reach = {n: reached for n, reached in reach.items() if reached or (n in writes and n not in receivers)}
    # The adjoint's loops run backward, so its indices are hard to bound. The primal's are used instead.
    footprints = Footprints(func)
    loads = [
        op for op, access in footprints.accesses.items() if access.kind == "load" and access.array < len(own)
    ]
    for n, load in enumerate(loads):
        load.attributes[_TAG] = integer_attr(n)
    differentiate(func, activity)
    needed = live(func)
    tags = {op.integer(_TAG) for op in walk(func.block) if _TAG in op.attributes and op in needed}
    reads = footprints.of(loads[n] for n in sorted(tags))
    control_inputs = sorted(map(func.arrays.index, _control_inputs(func, needed)))
    if control_inputs and control_inputs[-1] >= len(own):  # Any value may pass through a shadow.
        control_inputs = [*range(len(own))]
    return ActivitySummary(tuple(reach), reach, receivers, reads, disjoint, extras, tuple(control_inputs))


def _control_inputs(func: k.FuncOp, needed: set[Op | Value]) -> set[Value]:
    """The arrays whose contents may decide an index, a branch, a check or a message."""
    roots: list[Value] = []
    for op in walk(func.block):
        if op not in needed or type(op) in (k.YieldOp, k.CallOp):
            continue
        if isinstance(op, k.AccessOp):
            roots += op.indices
        elif op.regions:
            roots += controls(op)
        elif type(op) in (k.GetOp, k.SetOp):
            roots.append(op.inputs[1])
        elif isinstance(op, t.PartOp):
            roots += op.starts
        elif not op.EFFECTS.pure:
            roots += op.inputs
    return {op.array for op in live(func, roots=roots) if isinstance(op, k.AccessOp)}
