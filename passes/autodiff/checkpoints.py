"""Binomial checkpointing: the carried values of each trip of a loop, in reverse order, in fixed memory.

The slots form a stack of (position, values). The replay of the loop fills them trip by trip, and if
the loop is short that is all. Otherwise the adjoint starts again from the first slot, and on its way to
each trip leaves checkpoints at binomial distances (Griewank's schedule). With S slots, running each
trip at most r more times covers C(S + r, r) trips, so a long loop costs time and never overflows.

Threads that run in lockstep share one schedule, that of the longest, and sit out the trips they lack.

A short loop also keeps what the loops directly inside it gave, which saves running those once more.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import prod

from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import f64, i32, i64, info, local_type, shape_of
from kerngrad.passes.autodiff.sweep import Replay

_FEWEST_SLOTS, _MOST_SLOTS = 8, 1024
_LARGE_STATE = 16 << 10
"""The bytes of carried tensors beyond which even the fewest slots would crowd a thread's stack."""


class Checkpoints:
    """The checkpoint stack of one loop. Constructing it emits the loop's replay, which fills the stack."""

    def __init__(self, replay: Replay, loop: k.LoopOp, stack_bytes: int) -> None:
        self.b = b = replay.b
        self._replay = replay
        self._loop = loop
        nested = list(_nested_loops(loop.block))
        types = [value.type for each in (loop, *nested) for value in each.outputs]
        state_bytes = sum(info(type).size * prod(shape_of(type)) for type in types)
        fewest = _FEWEST_SLOTS if state_bytes <= _LARGE_STATE else 2
        self._last = max(fewest, min(stack_bytes // max(state_bytes, 1), _MOST_SLOTS))
        self._positions, *self._stacks = map(self._local, [i64, *loop.results.types])
        self._kept = {inner: list(map(self._local, inner.results.types)) for inner in nested}

        def keep(inner: Op, slot: Value) -> Sequence[Value]:
            results = replay.recompute(inner)
            for stack, value in zip(self._kept[inner], results, strict=True):
                b.set(stack, slot, value)
            return results

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            slot = Expr(b, counter).convert(i64).apply(k.MinOp, self._last).convert(i32).value
            self._put(slot, carried[:-1])
            with self._shortcut(keep, slot):
                return [*replay.block(loop.block, [counter, *carried[:-1]]), (Expr(b, counter) + 1).value]

        count, *initial = replay.new(loop.inputs)
        *results, trips = b.loop(count, [*initial, b.constant(0, count.type)], trip)
        replay.values.update(zip(loop.outputs, results, strict=True))
        if k.constant_value(k.yielded(loop.block)[0]) == 1:
            trips = Expr(b, count).apply(k.MaxOp, 0).value
        self._trips = Expr(b, trips)
        self.length = Expr(b, b.make(k.CommonBoundOp, [trips], [trips.type])[0]).convert(i64)
        """The number of positions in the schedule."""

    def _local(self, type: Attribute) -> Value:
        return self.b.make(k.LocalOp, (), [local_type(type, self._last + 1)])[0]

    @contextmanager
    def _shortcut(self, way: Callable[[Op, Value], Sequence[Value]], slot: Value) -> Iterator[None]:
        """A context in which the replay takes the results of the nested loops from `way`."""
        self._replay.shortcuts.update({inner: partial(way, inner, slot) for inner in self._kept})
        yield
        for inner in self._kept:
            del self._replay.shortcuts[inner]

    def recalling(self, top: Value) -> AbstractContextManager[None]:
        """A context in which to reverse the trip on top of the stack.

        In it the replay reads the kept results of the nested loops, if the loop was short enough to keep
        them.
        """

        def recall(inner: Op, slot: Value) -> Sequence[Value]:
            def kept() -> list[Value]:
                return [self.b.get(stack, slot) for stack in self._kept[inner]]

            return self.b.if_((self.length <= self._last).value, kept, lambda: self._replay.recompute(inner))

        return self._shortcut(recall, top)

    def _put(self, slot: Value, state: Sequence[Value]) -> None:
        for stack, value in zip(self._stacks, state, strict=True):
            self.b.set(stack, slot, value)

    def state(self, slot: Value) -> list[Value]:
        """The carried values that the checkpoint in `slot` holds."""
        return [self.b.get(stack, slot) for stack in self._stacks]

    def first_top(self) -> Value:
        """The top of the stack after the replay."""
        b = self.b
        if not self._stacks:
            return b.constant(0, i32)
        kept = where(self.length <= self._last, self.length, 1).convert(i32)

        def number(slot: Value, nothing: Sequence[Value]) -> Sequence[Value]:
            b.set(self._positions, slot, b.convert(slot, i64))
            return nothing

        b.for_(kept.value, (), number)
        return (kept - 1).value

    def if_reached(
        self, position: Expr, then: Callable[[Value], Sequence[Value]], otherwise: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Build `then(counter)` for the threads whose loop has a trip at `position`."""
        counter = position.convert(self._trips.type)
        return self.b.if_((counter < self._trips).value, lambda: then(counter.value), lambda: otherwise)

    def seek(self, top: Value, target: Expr) -> Value:
        """Push checkpoints until the one on top is for the trip at `target`, and give the new top."""
        b = self.b
        if not self._stacks:
            return top

        def step(_: Value, carried: Sequence[Value]) -> list[Value]:
            top = Expr(b, carried[0])
            position = Expr(b, b.get(self._positions, top.value))
            short = (position < target).value
            return [short, *b.if_(short, lambda: [self._push(top, position, target)], lambda: carried)]

        return b.loop(None, [top], step)[0]

    def _push(self, top: Expr, position: Expr, target: Expr) -> Value:
        """Run on from the top checkpoint toward `target`, push a new checkpoint, and give its slot."""
        b, body = self.b, self._loop.block
        stride = _stride(target - position, self._last - top)

        def advance(offset: Value, state: Sequence[Value]) -> Sequence[Value]:
            at = position + Expr(b, offset)
            return self.if_reached(at, lambda counter: self._replay.block(body, [counter, *state])[1:], state)

        slot = (top + 1).value
        self._put(slot, b.for_(stride.value, self.state(top.value), advance))
        b.set(self._positions, slot, (position + stride).value)
        return slot


def _nested_loops(block: Block) -> Iterator[Op]:
    """The loops in a block, or in its branches, that are not inside another of its loops."""
    for op in ops(block):
        if type(op) is k.LoopOp:
            yield op
        elif type(op) is k.IfOp:
            for side in op.blocks:
                yield from _nested_loops(side)


def _stride(distance: Expr, free: Expr) -> Expr:
    """How far toward a trip `distance` ahead the next checkpoint goes, with `free` slots left."""
    b, trips, slots = distance.builder, (distance + 1).convert(f64), free.convert(f64)

    def one_more_repeat(_: Value, carried: Sequence[Value]) -> list[Value]:
        repeats = Expr(b, carried[0]) + 1.0
        covered = Expr(b, carried[1]) * (slots + repeats) / repeats
        return [(covered < trips).value, repeats.value, covered.value]

    repeats = Expr(b, b.loop(None, [b.constant(0.0, f64), b.constant(1.0, f64)], one_more_repeat)[0])
    share = (trips * repeats / (slots + repeats)).apply(k.CeilOp).convert(i64)
    # The last slot must land on the trip itself, whatever the rounding.
    return where(free.eq(1), distance, share.apply(k.MinOp, distance))
