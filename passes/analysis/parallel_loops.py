"""Finds the loops of a thread whose trips may run side by side, as lanes or as threads of their own."""

from collections.abc import Hashable, Sequence
from typing import cast

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, producer, walk, with_nested
from kerngrad.dialects.types import is_float, shape_of
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.cost import period
from kerngrad.passes.analysis.graph import Graph, merges
from kerngrad.passes.analysis.strides import stepped_axis
from kerngrad.passes.analysis.uniformity import Dependences
from kerngrad.protocol.code import Role

_SIDE_BY_SIDE = k.LoadOp, k.StoreOp, k.AccumulateOp, k.CheckOp, k.IfOp, k.LoopOp, k.YieldOp
"""The ops with effects that such trips may have."""
_ADDENDS: dict[type[Op], tuple[int, ...]] = {k.AddOp: (0, 1), k.SubOp: (0,), k.FmaOp: (2,)}


def block_ends(loop: k.LoopOp) -> list[k.IfOp]:
    """The ifs by which a loop works on what it carries after every 2ⁿ trips, as a blocked sum does."""

    def is_end(op: k.IfOp) -> bool:
        masked, last = cast(Op, producer(op.condition)).inputs
        counter, mask = cast(Op, producer(masked)).inputs
        is_last = counter is loop.block.args[0] and last is mask and k.constant_value(mask) == period(op) - 1
        return is_last and len(ops(op.blocks[1])) == 1  # The other trips of a strip skip the whole op.

    found = [op for op in ops(loop.block) if type(op) is k.IfOp and period(op) > 1 and is_end(op)]
    end = loop.block.last_op
    return [
        op for op in found if op.outputs and all(use.operation is end for x in op.outputs for use in x.uses)
    ]


def partial_sums(loop: k.LoopOp) -> list[Value]:
    """For each value that a loop carries, what a trip makes of it before any of the `block_ends`."""
    skipping: dict[Value, Value] = {}
    for op in block_ends(loop):
        skipping |= zip(op.outputs, k.yielded(op.blocks[1]), strict=True)
    return [skipping.get(value, value) for value in k.yielded(loop.block)[1:]]


class ParallelLoops:
    """The parallel loops of one kernel."""

    def __init__(self, accesses: Accesses) -> None:
        self._func, self._accesses = accesses.func, accesses

    def is_parallel(self, loop: k.LoopOp, ends: Sequence[k.IfOp] = ()) -> bool:
        """Whether all threads make the same trips, which meet in no memory except to add to it.

        What the loop carries is not considered, nor are some of its `ends`.
        """
        accesses = self._accesses
        if self._func.sequential or accesses.fenced or k.function_around(loop):
            return False
        if loop.count not in accesses.invariant or k.constant_value(k.yielded(loop.block)[0]) != 1:
            return False
        body = [inner for op in ops(loop.block) if op not in ends for inner in with_nested(op)]
        if any(shape_of(value.type) for op in body for value in (*op.inputs, *op.outputs)):
            return False
        if not all(op.EFFECTS.pure or type(op) in _SIDE_BY_SIDE for op in body):
            return False
        own = [op for op in body if isinstance(op, k.AccessOp)]
        for group in {accesses.group[op.array] for op in own if op.EFFECTS.writes}:
            members = [op for op in own if accesses.group[op.array] == group]
            only_adds = all(type(op) is k.AccumulateOp for op in members)
            if not only_adds and not accesses.are_apart_by_trip(members, loop):
                return False
        return not any(op.relaxed or op.ordered for op in own)

    def for_lanes(self) -> dict[k.LoopOp, bool]:
        """The innermost loops that could run as lanes, and for each whether it walks along a thread's row."""
        found = {}
        for loop in (op for op in walk(self._func.block) if type(op) is k.LoopOp):
            if any(type(op) is k.LoopOp for op in walk(loop.block)):
                continue
            if self.is_parallel(loop, ends := block_ends(loop)) and self._only_sums(loop, ends):
                contiguous = self._contiguous(loop)
                if any(by_trip for by_trip, _ in contiguous) and (False, True) not in contiguous:
                    found[loop] = (True, False) in contiguous
        return found

    @cached_property
    def _dependences(self) -> Dependences:
        return Dependences(self._func)

    @cached_property
    def _cotangents(self) -> set[Hashable]:
        """The values that are computed from what a shadow holds."""
        graph, extras = Graph(), self._func.extra_arrays()
        for op in walk(self._func.block):
            graph.link_merges(op) if op.regions else graph.link(op.inputs, op.outputs)
        loads = (op for op in walk(self._func.block) if type(op) is k.LoadOp and op.array in extras)
        return graph.downstream(x for op in loads if extras[op.array].role is Role.SHADOW for x in op.outputs)

    def _contiguous(self, loop: k.LoopOp) -> set[tuple[bool, bool]]:
        """For each access that moves with a loop: whether it is contiguous by trip, and by thread."""
        axis, found = self._func.lane_axis, set()
        by_trip, by_lane = self._dependences.on_loop(loop), self._dependences.on_axis(axis)
        for op in walk(loop.block):
            if isinstance(op, k.AccessOp) and not by_trip.isdisjoint(op.indices):
                last = len(op.indices) - 1
                walks = stepped_axis(self._accesses, op, loop.block.args[0], by_trip) == last
                is_shared = by_lane.isdisjoint(op.indices)
                is_regular = is_shared or stepped_axis(self._accesses, op, axis, by_lane) == last
                found.add((walks and k.layout(op.array).strides[last] is not None, is_regular))
        return found

    def _only_sums(self, loop: k.LoopOp, ends: Sequence[k.IfOp]) -> bool:
        """Whether a loop carries only sums of cotangents, whose order decides no forward branch."""
        sums, at_ends = partial_sums(loop), {inner for op in ends for inner in with_nested(op)}
        inside = {value for op in walk(loop.block) if op not in at_ends for value in op.outputs}
        inside = inside.union(loop.block.args).difference(sums)
        for op in at_ends.difference(ends):
            is_plain = op.EFFECTS.pure or type(op) in (k.GetOp, k.SetOp, k.YieldOp)
            if not is_plain or not inside.isdisjoint(op.inputs):
                return False
        for slot, (argument, total) in enumerate(zip(loop.block.args[1:], sums, strict=True)):
            if not is_float(total.type) or total not in self._cotangents or sums.count(total) > 1:
                return False
            chain, users = _sum_chain(argument, total), set[Op]()
            for use in (use for value in chain for use in value.uses):
                if use.operation is loop.block.last_op:
                    if use.index != 1 + slot or k.yielded(loop.block)[use.index] is not total:
                        return False
                elif use.operation not in at_ends:
                    users.add(cast(Op, use.operation))
            if not chain or not all(_passes_on(user, chain) for user in users):
                return False
        return True


def _sum_chain(start: Value, total: Value) -> set[Value]:
    """The partial sums by which `total` is `start` plus other terms on each path, or none if it is not."""
    known: dict[Value, set[Value]] = {start: {start}}

    def chain(value: Value) -> set[Value]:
        if value not in known:
            known[value], op = set(), producer(value)
            if type(op) in (k.IfOp, k.SelectOp) and op is not None:
                sides = merges(op)[op.outputs.index(value)][0] if op.regions else op.inputs[1:]
                if all(found := [chain(side) for side in sides]):
                    known[value] = {value}.union(*found)
            elif op is not None and type(op) in _ADDENDS:
                found = [each for n in _ADDENDS[type(op)] if (each := chain(op.inputs[n]))]
                known[value] = {value, *found[0]} if len(found) == 1 else set()
        return known[value]

    return chain(total)


def _passes_on(user: Op, chain: set[Value]) -> bool:
    """Whether an op that uses some partial sums only makes another from them."""
    if type(user) is k.YieldOp:
        pairs = zip(user.inputs, cast(Op, user.parent_op()).outputs, strict=True)
        return all(result in chain for value, result in pairs if value in chain)
    used = sum(value in chain for value in user.inputs)
    return bool(user.outputs) and user.outputs[0] in chain and used == 1 + (type(user) is k.SelectOp)
