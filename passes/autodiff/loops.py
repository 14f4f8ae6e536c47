"""The derivatives of a loop: a tangent beside each active carried value, and three forms of adjoint.

The trips of a sum do not pass derivatives to one another, so its adjoint is one more loop in the same
order, which stores nothing. So is that of a loop whose trips write elements of their own. A value that
trips only keep or replace, such as a minimum, owes its derivative to the last trip that replaced it, and
only that one is reversed. Any other loop is reversed from its last trip to its first, and each trip needs
the values that were carried into it. `Checkpoints` supplies those from a fixed amount of memory.
"""

from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import i32
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.autodiff.carried import Chain, active_slots, choice_chain, is_recurrence, is_sum
from kerngrad.passes.autodiff.checkpoints import Checkpoints
from kerngrad.passes.autodiff.choices import WinnerSearch
from kerngrad.passes.autodiff.free_sums import FreeSums
from kerngrad.passes.autodiff.kept_sums import KeptSums
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder

_MOST_CHOICES = 16
"""The most values whose winning trips are searched for. Each keeps a copy of all that the loop carries."""
_ADDING = k.AccumulateOp, k.AtomicOp
"""The writes whose adjoints leave the shadow as it is, so that they can be reversed in any order."""


def tangent(forward: TangentBuilder, op: k.LoopOp) -> Sequence[Value]:
    """Copy a loop so that it also carries the tangent of each active value."""
    arguments, is_active = op.block.args[1:], forward.activity.is_active
    active = [n for n, result in enumerate(op.outputs) if is_active(result) or is_active(arguments[n])]

    def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
        following = forward.block(op.block, [counter, *forward.split(arguments, active, carried)])
        return following + forward.dense([k.yielded(op.block)[1 + n] for n in active])

    count, *initial = forward.new(op.inputs)
    results = forward.b.loop(count, initial + forward.dense([op.inputs[1 + n] for n in active]), trip)
    return forward.split(op.outputs, active, results)


def adjoint(sweep: Sweep, op: k.LoopOp) -> OpPullback | None:
    """Replay a loop, and choose the form of its adjoint from what it carries and what it writes."""
    if sweep.is_inactive(op):
        sweep.repeat(op)
        return None
    accesses = sweep.shadowed_accesses(op)
    through_memory = _has_memory_recurrence(sweep.activity.accesses, op, accesses)
    active = active_slots(sweep.activity, op)
    others = [slot for slot in active if not is_sum(sweep.activity, op, slot)]
    chains = {
        slot: chain for slot in others[:_MOST_CHOICES] if (chain := choice_chain(sweep.activity, op, slot))
    }
    writes = any(access.EFFECTS.writes for access in accesses)
    if through_memory or len(chains) < len(others) or (chains and writes):
        return _backward(sweep, op, active)
    if not chains:
        return _in_order(sweep, op)
    sums = _in_order(sweep, op) if others != active else lambda _: None
    chosen = _winners_only(sweep, op, chains)

    def pullback(outer: Cotangents) -> None:
        chosen(outer)  # It takes its own seeds, and leaves those of the sums.
        sums(outer)

    return pullback


def _has_memory_recurrence(known: Accesses, op: k.LoopOp, accesses: Sequence[k.AccessOp]) -> bool:
    """Whether the trips of a loop may pass derivatives to one another through some of its `accesses`."""
    for group in {known.group[access.array] for access in accesses if access.EFFECTS.writes}:
        own = [access for access in accesses if known.group[access.array] == group]
        if not all(type(access) in _ADDING for access in own) and not known.are_apart_by_trip(own, op):
            return True
    return False


def _in_order(sweep: Sweep, op: k.LoopOp) -> OpPullback:
    """The adjoint of a loop's sums: another loop in the same order, with the same seeds for every trip."""
    sweep.repeat(op)

    def pullback(outer: Cotangents) -> None:
        seeds = [outer.known.pop(result, None) for result in op.outputs]
        sums, (count, *initial) = (
            FreeSums(sweep, op, outer, not _may_regroup(sweep, op)),
            sweep.replay.new(op.inputs),
        )

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            inner = sums.scope(carried[len(initial) :])
            following = sweep.block(op.block, [counter, *carried[: len(initial)]], [None, *seeds], inner)
            sweep.b.location = op.location
            return following + sums.end_trip(counter, sums.add(carried[len(initial) :], inner))

        sums.add_to_scope(sweep.b.loop(count, initial + sums.initial, trip)[len(initial) :], outer)
        for value, seed in zip(op.inputs[1:], seeds, strict=True):
            outer.add(value, seed)

    return pullback


def _may_regroup(sweep: Sweep, op: k.LoopOp) -> bool:
    """Whether threads may leave an outermost loop one by one. A local would bar `plan-compaction` from it."""
    controls = op.inputs[0], k.yielded(op.block)[0]
    return type(op.parent_op()) is k.FuncOp and not sweep.activity.accesses.invariant.issuperset(controls)


def _winners_only(sweep: Sweep, op: k.LoopOp, chains: dict[int, Chain]) -> OpPullback:
    """The adjoint of values that trips only keep or replace. It reverses just the last trip to replace each.

    Slots that were last replaced in the same trip are reversed together.
    """
    b, search, slots = sweep.b, WinnerSearch(sweep.replay, op, chains), list(chains)

    def pullback(outer: Cotangents) -> None:
        seeds = [Expr(b, seed) for seed in outer.dense([op.outputs[slot] for slot in slots])]
        sums = FreeSums(sweep, op, outer, trips=len(slots))

        def reverse_winner(turn: Value, carried: Sequence[Value]) -> list[Value]:
            waiting, cotangents = carried[: len(slots)], carried[len(slots) :]
            number, *state = search.pick(turn, waiting)
            due = [Expr(b, each).eq(Expr(b, number)) for each in waiting]

            def reverse() -> list[Value]:
                own = [where(is_due, seed, 0.0).value for is_due, seed in zip(due, seeds, strict=True)]
                arguments = [search.counter(number), *state]
                return _reverse_trip(sweep, op, arguments, slots, sums, [*own, *cotangents])[len(slots) :]

            left = [where(is_due, 0, Expr(b, each)).value for is_due, each in zip(due, waiting, strict=True)]
            return [*left, *b.if_(Expr(b, number).ne(0).value, reverse, lambda: cotangents)]

        results = b.for_(b.constant(len(slots), i32), [*search.numbers, *sums.initial], reverse_winner)
        pairs = zip(search.numbers, seeds, strict=True)
        initial = [where(Expr(b, number).eq(0), seed, 0.0).value for number, seed in pairs]
        _add_to_outer_scope(op, slots, sums, [*initial, *results[len(slots) :]], outer)
        for slot in slots:
            outer.known.pop(op.outputs[slot], None)

    return pullback


def _backward(sweep: Sweep, op: k.LoopOp, active: list[int]) -> OpPullback:
    """The general adjoint of a loop, which uses checkpoints to reverse its trips from last to first."""
    b = sweep.b
    checkpoints = Checkpoints(
        sweep.replay, op, sweep.stack_bytes, op.count in sweep.activity.accesses.invariant
    )

    def pullback(outer: Cotangents) -> None:
        sums, kept, own = FreeSums(sweep, op, outer), KeptSums(sweep, op, active), len(active)

        def reverse(counter: Value, top: Value, cotangents: Sequence[Value]) -> list[Value]:
            with checkpoints.recalling(top):
                arguments = [counter, *checkpoints.state(top)]
                seeds = kept.seeds(arguments, cotangents[:own])
                return _reverse_trip(sweep, op, arguments, active, sums, [*seeds, *cotangents[own:]])

        def trip(done: Value, carried: Sequence[Value]) -> list[Value]:
            top, *cotangents = carried
            position = checkpoints.length - 1 - Expr(b, done)
            top = checkpoints.seek(top, position)
            updated = checkpoints.if_reached(
                position, lambda counter: reverse(counter, top, cotangents), cotangents
            )
            partials = kept.end_trip(done, updated[:own]) + sums.end_trip(done, updated[own:])
            return [b.op(k.SubOp, top, b.constant(1, i32)), *partials]

        start = [checkpoints.first_top(), *outer.dense([op.outputs[slot] for slot in active]), *sums.initial]
        _, *results = b.for_(checkpoints.length.value, start, trip)
        _add_to_outer_scope(op, active, sums, [*kept.whole(results[:own]), *results[own:]], outer)

    return pullback


def without_checkpoints(sweep: Sweep, op: k.LoopOp) -> OpPullback | None:
    """An adjoint rule for a loop that writes nothing. It recomputes each trip of a recurrence from the first.

    That takes quadratic time, but uses no local, so reverse mode can go through the adjoint in turn.
    """
    if sweep.is_inactive(op) or not is_recurrence(sweep.activity, op):
        return adjoint(sweep, op)
    b, replay, active = sweep.b, sweep.replay, active_slots(sweep.activity, op)
    count, *initial = replay.new(op.inputs)

    def counted(counter: Value, carried: Sequence[Value]) -> list[Value]:
        return [*replay.block(op.block, [counter, *carried[:-1]]), (Expr(b, counter) + 1).value]

    *results, trips = b.loop(count, [*initial, b.constant(0, count.type)], counted)
    replay.values.update(zip(op.outputs, results, strict=True))

    def pullback(outer: Cotangents) -> None:
        sums = FreeSums(sweep, op, outer, may_have_locals=False)

        def trip(done: Value, cotangents: Sequence[Value]) -> list[Value]:
            counter = (Expr(b, trips) - 1 - Expr(b, done)).value
            state = b.for_(counter, initial, lambda i, carried: replay.block(op.block, [i, *carried])[1:])
            return _reverse_trip(sweep, op, [counter, *state], active, sums, cotangents)

        final = b.for_(trips, outer.dense([op.outputs[slot] for slot in active]) + sums.initial, trip)
        _add_to_outer_scope(op, active, sums, final, outer)

    return pullback


def _reverse_trip(
    sweep: Sweep,
    op: k.LoopOp,
    arguments: Sequence[Value],
    active: list[int],
    sums: FreeSums,
    cotangents: Sequence[Value],
) -> list[Value]:
    """Take the cotangents of the `active` slots, and then the `sums`, from after a trip to before it."""
    seeds, inner = dict(zip(active, cotangents, strict=False)), sums.scope(cotangents[len(active) :])
    sweep.block(op.block, arguments, [None, *map(seeds.get, range(len(op.outputs)))], inner)
    sweep.b.location = op.location
    carried = inner.dense([op.block.args[1 + slot] for slot in active])
    return carried + sums.add(cotangents[len(active) :], inner)


def _add_to_outer_scope(
    op: k.LoopOp, active: list[int], sums: FreeSums, cotangents: Sequence[Value], outer: Cotangents
) -> None:
    """Give the scope around a loop the cotangents from before its first trip."""
    sums.add_to_scope(cotangents[len(active) :], outer)
    for slot, cotangent in zip(active, cotangents, strict=False):
        outer.add(op.inputs[1 + slot], cotangent)
