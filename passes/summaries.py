"""Works out the summaries (`summaries.py`) from a kernel's IR."""

from collections.abc import Mapping, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, walk
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.cost import frequencies
from kerngrad.passes.analysis.footprints import Footprints
from kerngrad.passes.analysis.graph import controls
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.analysis.races import carrying, doubts, race_kind, rehearsed, suspects
from kerngrad.passes.analysis.repeats import Repeats
from kerngrad.passes.autodiff.conflicts import are_resolved
from kerngrad.passes.autodiff.reverse import differentiate
from kerngrad.protocol.code import ExtraArray
from kerngrad.protocol.index_expr import Access
from kerngrad.protocol.summaries import ActivitySummary, MemorySummary, Positions, RaceCheckSummary

_TAG = "origin"


def survey(func: k.FuncOp) -> MemorySummary:
    """Of a kernel as `prepare` gives it."""
    accesses, footprints = Accesses(func), Footprints(func)
    repeats = Repeats(accesses)
    position = {array: n for n, array in enumerate(func.arrays)}
    doubtful, colliding, sums, repeatable = list[k.AccessOp](), set[int](), set[int](), True
    for group in accesses.by_group:
        stores = accesses.of_kind(group, k.StoreOp)
        if not are_resolved(stores) and not accesses.are_owned(stores):
            if len(arrays := {op.array for op in stores}) == 1 and not k.layout(stores[0].array).overlapping:
                doubtful += stores
            if len(stores) > 1 or not accesses.invariant.issuperset(stores[0].values):
                colliding.update(position[array] for array in arrays)
        updates = accesses.of_kind(group, k.AccumulateOp, k.AtomicOp)
        if updates and not accesses.are_owned(updates):
            kinds = {op.string("kind") if type(op) is k.AtomicOp else "add" for op in updates}
            results_used = any(value.first_use for op in updates for value in op.outputs)
            repeatable = (
                repeatable and len(kinds) == 1 and kinds.isdisjoint(["exch", "cas"]) and not results_used
            )
            sums.update(
                position[op.array] for op in updates if "add" in kinds and is_float(op.values[0].type)
            )
        elif not repeats.are_few(updates):  # How these round depends on the version of the code.
            sums.update(position[op.array] for op in updates)
    touches = {op: footprints.accesses[op]._replace(kind=race_kind(op)) for op in suspects(accesses)}
    repeatable = repeatable and not any(op.relaxed for op in touches)
    # Indices convict no access that atomics may order.
    fenced = k.FenceOp in map(type, walk(func.block))
    certain = [touch for op, touch in touches.items() if footprints.is_certain(op) and not fenced]
    traffic: dict[int, int] = {}
    for op, times in frequencies(func.block):
        if isinstance(op, k.AccessOp) and op.EFFECTS.writes:
            traffic[position[op.array]] = traffic.get(position[op.array], 0) + times * len(op.values)
    writes = [op for op in footprints.accesses if op.EFFECTS.writes]
    uncertain = {op.array for op in writes if type(op) is not k.StoreOp or not footprints.is_certain(op)}
    return MemorySummary(
        writes=footprints.of(writes),
        reads=footprints.of(op for op in footprints.accesses if type(op) is not k.StoreOp),
        stores=footprints.of(doubtful),
        suspects=footprints.of((), guarded=True, also=certain),
        doubts=footprints.of((), also=[touches[op] for op in doubts(accesses)]),
        rehearsal=_rehearsal(accesses, touches),
        traffic=traffic,
        colliding=tuple(sorted(colliding)),
        repeatable=repeatable,
        sums=tuple(sorted(sums)),
        prints=any(type(op) is k.PrintOp for op in walk(func.block)),
        certain_stores=footprints.of((op for op in writes if op.array not in uncertain), guarded=True),
    )


def _rehearsal(accesses: Accesses, sites: Mapping[k.AccessOp, Access]) -> RaceCheckSummary:
    func, ops = accesses.func, rehearsed(accesses) if sites else ()
    needed, passing = {op.array for op in ops if isinstance(op, k.AccessOp)}, carrying(func, sites)
    return RaceCheckSummary(
        sites=[*sites.values()],
        carrying=frozenset(n for n, op in enumerate(sites) if op in passing),
        needed=tuple(n for n, array in enumerate(func.arrays) if array in needed),
    )


def flow(
    func: k.FuncOp, writes: Sequence[int], distinct: Positions, extras: Sequence[ExtraArray]
) -> ActivitySummary:
    """Of a kernel that is ready for `autodiff-reverse`, and which this differentiates."""
    own, activity = func.arrays[: len(func.arrays) - len(extras)], Activity(func)
    position = {array: n for n, array in enumerate(own)}
    written = [own[n] for n in writes]
    reach = {
        position[array]: tuple(map(position.__getitem__, activity.reached_from(array, written)))
        for array in func.chosen("active")
    }
    receivers = tuple(sorted({n for reached in reach.values() for n in reached}))
    # Leaving out what makes no difference lets the steps of a simulation share their code.
    reach = {n: reached for n, reached in reach.items() if reached or (n in writes and n not in receivers)}
    # The adjoint's own indices are hard to bound, as its loops run backward. Its loads keep their tags.
    footprints = Footprints(func)
    loads = [
        op for op, touch in footprints.accesses.items() if touch.kind == "load" and touch.array < len(own)
    ]
    for n, load in enumerate(loads):
        load.attributes[_TAG] = integer_attr(n)
    differentiate(func, activity)
    needed = live(func)
    tags = {op.integer(_TAG) for op in walk(func.block) if _TAG in op.attributes and op in needed}
    reads = footprints.of(loads[n] for n in sorted(tags))
    control_inputs = sorted(map(func.arrays.index, _steering(func, needed)))
    if control_inputs and control_inputs[-1] >= len(own):  # Any value may pass through a shadow.
        control_inputs = [*range(len(own))]
    return ActivitySummary(tuple(reach), reach, receivers, reads, distinct, extras, tuple(control_inputs))


def _steering(func: k.FuncOp, needed: set[Op | Value]) -> set[Value]:
    """The arrays whose contents may decide an index, a branch, a check or a message."""
    roots: list[Value] = []
    for op in walk(func.block):
        if op not in needed or type(op) is k.YieldOp:
            continue
        if isinstance(op, k.AccessOp):
            roots += op.indices
        elif op.regions:
            roots += controls(op)
        elif type(op) in (k.GetOp, k.SetOp):
            roots.append(op.inputs[1])
        elif not op.EFFECTS.pure:
            roots += op.inputs
    return {op.array for op in live(func, roots=roots) if isinstance(op, k.AccessOp)}
