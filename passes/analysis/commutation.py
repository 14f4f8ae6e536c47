"""Which of a kernel's writes commute, and so how strictly its threads must take turns to run in order."""

from collections.abc import Sequence
from itertools import combinations

from kerngrad.dialects import kernel as k
from kerngrad.dialects.interfaces import EffectKind
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.accesses import Accesses, loop_depth
from kerngrad.passes.analysis.ordering import is_read


def update_kind(op: k.AccessOp) -> str:
    """The kind of atomic that an update amounts to. One that is not known to commute counts as a "cas"."""
    return op.string("kind") if type(op) is k.AtomicOp else "add" if type(op) is k.AccumulateOp else "cas"


def commute(updates: Sequence[k.AccessOp]) -> bool:
    """Whether some updates leave the same value in any order, but for rounding, and give no results."""
    kinds = set(map(update_kind, updates))
    return len(kinds) <= 1 and kinds.isdisjoint(["exch", "cas"]) and not any(map(is_read, updates))


def may_tie(updates: Sequence[k.AccessOp]) -> bool:
    """Whether updates take an extreme of floats. At a tie, order picks a zero's sign and a derivative."""
    return any(update_kind(op) in ("min", "max") and is_float(op.values[0].type) for op in updates)


def allows_lockstep(accesses: Accesses) -> bool:
    """Whether a race-free kernel's threads are as if in order, when each op runs for several of them in turn.

    They are if each element at which order matters is reached by one op, which a thread runs at most once.
    """
    if accesses.fenced:
        return False
    for group, members in accesses.by_group.items():
        if not members or accesses.are_owned(members):
            continue
        updates, stores = (
            accesses.with_effect(group, each) for each in (EffectKind.UPDATE, EffectKind.WRITE)
        )
        if any(op.relaxed for op in members) or not commute(updates) or may_tie(updates):
            ordered = members
        elif stores and not accesses.are_owned(stores):
            ordered = [op for op in stores if "resolved" not in op.attributes]
        else:
            continue
        if any(map(loop_depth, ordered)):
            return False
        if not all(accesses.never_meet(*pair, across_threads=True) for pair in combinations(ordered, 2)):
            return False
    return True
