"""Static race analysis: which of a kernel's accesses may take part in a race, judging by its code alone."""

from collections.abc import Iterable, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.footprints import kind_of
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.analysis.ordering import enclosing
from kerngrad.protocol.index_expr import CONFLICTS, OBSERVATION


def race_kind(op: k.AccessOp) -> str:
    """The member of `KINDS` that an access counts as. An atomic that was demoted still counts as one."""
    atomic = type(op) is k.AtomicOp or (op.EFFECTS.writes and op.relaxed)
    return "atomic" if atomic else kind_of(op)


def race_sites(
    accesses: Accesses, conflicts: Sequence[tuple[str, str]] = (*CONFLICTS, OBSERVATION)
) -> list[k.AccessOp]:
    """All accesses, in program order, to the arrays in which two threads may make conflicting accesses."""
    found: set[k.AccessOp] = set()
    for members in accesses.by_group.values():
        kinds = set(map(race_kind, members))
        if any(kinds.issuperset(pair) for pair in conflicts) and not accesses.are_owned(members):
            found.update(members)
    return [op for op in walk(accesses.func.block) if isinstance(op, k.AccessOp) and op in found]


def race_candidates(accesses: Accesses) -> list[k.AccessOp]:
    """The race sites for whose sake a first launch is preceded by an instrumented run.

    A load of what only atomics write is among them only if it may pass on a derivative.
    """
    if accesses.func.library:
        return []
    found, racing = race_sites(accesses), race_sites(accesses, CONFLICTS)
    loads = active_atomic_loads(accesses.func, [op for op in found if op not in racing])
    groups = {accesses.group[op.array] for op in (*racing, *loads)}
    return [op for op in found if accesses.group[op.array] in groups]


def active_atomic_loads(func: k.FuncOp, among: Iterable[k.AccessOp]) -> list[k.AccessOp]:
    """The loads `among` some accesses that may pass on the derivative of what an atomic has written."""
    loads = [op for op in among if type(op) is k.LoadOp and op.relaxed]
    if not loads:
        return []
    activity = Activity(func)
    return [op for op in loads if any(map(activity.is_active, op.outputs))]


def race_check_slice(accesses: Accesses) -> set[Op | Value]:
    """The backward slice that decides the indices of the race sites, and whether a thread reaches them.

    A write is in the slice if one of the slice's values may be loaded from its array.
    """
    func, marked = accesses.func, set(race_sites(accesses))
    roots: list[Op | Value] = []
    for op in walk(func.block):
        if isinstance(op, k.AccessOp) and (op in marked or op.ordered):
            roots += [*op.indices, *enclosing(op)]
        elif type(op) in (k.CheckOp, k.PauseOp):
            roots.append(op)
    while True:
        needed = live(func, roots=roots)
        read = {accesses.group[op.array] for op in needed if isinstance(op, k.AccessOp)}
        writes = [op for group in read for op in accesses.writes(group)]
        if needed.issuperset(writes):
            return needed
        roots += writes
