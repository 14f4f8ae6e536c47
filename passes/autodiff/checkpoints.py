"""Binomial checkpointing: the carried values of each trip of a loop, in reverse order, in fixed memory.

The slots form a stack of (position, values). The replay of the loop fills them trip by trip, and if
the loop is short that is all. Otherwise the adjoint starts again from the first slot, and on its way to
each trip leaves checkpoints at binomial distances (Griewank's schedule). With S slots, running each
trip at most r more times covers C(S + r, r) trips, so a long loop costs time and never overflows.

Threads that run in lockstep share one schedule, that of the longest, and sit out the trips they lack.

A short loop also keeps what the loops directly inside it gave, which saves running those once more.

A trip may read and write a few components of a large tensor, as of a local array, and copying all of it would
cost far more than the trip. So a short loop keeps just what each trip has read, and counts as short for as
many trips as the tensor has components.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import prod

from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import f64, i1, i32, i64, info, is_large, local_type, shape_of
from kerngrad.passes.analysis.repeats import most_trips
from kerngrad.passes.autodiff.sweep import Replay

_FEWEST_SLOTS, _MOST_SLOTS = 8, 1024
_FEWEST_READS, _MOST_READS = 128, 4096
"""The bounds on the trips for which a loop keeps what it has read from its tensors."""
_LARGE_STATE = 16 << 10
"""The bytes of carried tensors beyond which even the fewest slots would crowd a thread's stack."""


class Checkpoints:
    """The checkpoint stack of one loop. Constructing it emits the loop's replay, which fills the stack."""

    def __init__(self, replay: Replay, loop: k.LoopOp, stack_bytes: int, is_invariant: bool) -> None:
        """`is_invariant` says that the loop's count is the same in all threads."""
        self.b = b = replay.b
        self._replay = replay
        self._loop = loop
        nested: list[Op] = [op for op in _own_ops(loop.block) if type(op) is k.LoopOp]
        types = [value.type for each in (loop, *nested) for value in each.outputs]
        state_bytes = sum(info(type).size * prod(shape_of(type)) for type in types)
        fewest = _FEWEST_SLOTS if state_bytes <= _LARGE_STATE else 2
        self._last = self._short = max(fewest, min(stack_bytes // max(state_bytes, 1), _MOST_SLOTS))
        self._unkept: list[int] = []
        """The positions of the carried tensors that a short loop does not keep."""
        if (reads := _reads(loop)) is not None:
            self._unkept = [n for n, value in enumerate(loop.outputs) if shape_of(value.type)]
            size = max(prod(shape_of(value.type)) for value in loop.outputs)
            self._short, nested = max(self._last, min(max(size, _FEWEST_READS), _MOST_READS)), nested + reads
        self._positions = self._local(i64, self._short)
        self._stacks = [
            self._local(x, self._last if shape_of(x) else self._short) for x in loop.results.types
        ]
        self._kept = {inner: [self._local(x, self._short) for x in inner.results.types] for inner in nested}

        def keep(inner: Op, slot: Value) -> Sequence[Value]:
            results = replay.recompute(inner)
            for stack, value in zip(self._kept[inner], results, strict=True):
                b.set(stack, slot, value)
            return results

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            slot = Expr(b, counter).convert(i64).apply(k.MinOp, self._short).convert(i32).value
            for n, stack in enumerate(self._stacks):
                if n not in self._unkept:
                    b.set(stack, slot, carried[n])
            with self._shortcut(keep, slot):
                return [*replay.block(loop.block, [counter, *carried[:-1]]), (Expr(b, counter) + 1).value]

        count, *initial = replay.new(loop.inputs)
        self._is_surely_short = most_trips(loop) <= self._short
        for n in () if self._is_surely_short else self._unkept:
            b.set(self._stacks[n], b.constant(0, i32), initial[n])
        *results, trips = b.loop(count, [*initial, b.constant(0, count.type)], trip)
        replay.values.update(zip(loop.outputs, results, strict=True))
        if runs_to_its_end := k.constant_value(k.yielded(loop.block)[0]) == 1:
            trips = Expr(b, count).apply(k.MaxOp, 0).value
        self._trips = Expr(b, trips)
        self._is_uniform = runs_to_its_end and is_invariant
        longest = trips if self._is_uniform else b.make(k.CommonBoundOp, [trips], [trips.type])[0]
        self.length = Expr(b, longest).convert(i64)
        """The number of positions in the schedule."""
        self._is_short = Expr(b, b.constant(1, i1)) if self._is_surely_short else self.length <= self._short

    def _local(self, type: Attribute, last: int) -> Value:
        return self.b.make(k.LocalOp, (), [local_type(type, last + 1)])[0]

    @contextmanager
    def _shortcut(self, way: Callable[[Op, Value], Sequence[Value]], slot: Value) -> Iterator[None]:
        """A context in which the replay takes the results of the nested loops and the reads from `way`."""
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

            return self.b.if_(self._is_short.value, kept, lambda: self._replay.recompute(inner))

        return self._shortcut(recall, top)

    def state(self, slot: Value) -> list[Value]:
        """The carried values that the checkpoint in `slot` holds."""
        b = self.b

        def value(n: int, stack: Value) -> Value:
            if n not in self._unkept:
                return b.get(stack, slot)
            empty = partial(b.make, t.EmptyOp, (), [k.slots(stack).element])
            return b.if_(self._is_short.value, empty, lambda: [b.get(stack, slot)])[0]

        return [value(n, stack) for n, stack in enumerate(self._stacks)]

    def first_top(self) -> Value:
        """The top of the stack after the replay."""
        b = self.b
        if not self._stacks and not self._kept:
            return b.constant(0, i32)
        b.set(self._positions, b.constant(0, i32), b.constant(0, i64))  # A short loop needs no positions.
        return (where(self._is_short, self.length, 1).convert(i32) - 1).value

    def if_reached(
        self, position: Expr, then: Callable[[Value], Sequence[Value]], otherwise: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Build `then(counter)` for the threads whose loop has a trip at `position`."""
        counter = position.convert(self._trips.type)
        if self._is_uniform:
            return tuple(then(counter.value))
        return self.b.if_((counter < self._trips).value, lambda: then(counter.value), lambda: otherwise)

    def seek(self, top: Value, target: Expr) -> Value:
        """Push checkpoints until the one on top is for the trip at `target`, and give the new top."""
        b = self.b
        if not self._stacks or self._is_surely_short:
            return top

        def step(_: Value, carried: Sequence[Value]) -> list[Value]:
            top = Expr(b, carried[0])
            position = Expr(b, b.get(self._positions, top.value))
            short = (position < target).value
            return [short, *b.if_(short, lambda: [self._push(top, position, target)], lambda: carried)]

        return b.if_(self._is_short.value, lambda: [top], lambda: b.loop(None, [top], step))[0]

    def _push(self, top: Expr, position: Expr, target: Expr) -> Value:
        """Run on from the top checkpoint toward `target`, push a new checkpoint, and give its slot."""
        b, body = self.b, self._loop.block
        stride = _stride(target - position, self._last - top)

        def advance(offset: Value, state: Sequence[Value]) -> Sequence[Value]:
            at = position + Expr(b, offset)
            return self.if_reached(at, lambda counter: self._replay.block(body, [counter, *state])[1:], state)

        slot = (top + 1).value
        reached = b.for_(stride.value, [b.get(stack, top.value) for stack in self._stacks], advance)
        for stack, value in zip(self._stacks, reached, strict=True):
            b.set(stack, slot, value)
        b.set(self._positions, slot, (position + stride).value)
        return slot


def _own_ops(block: Block) -> Iterator[Op]:
    """The ops in a block, or in its branches, that are not inside one of its loops."""
    for op in ops(block):
        yield op
        for side in op.blocks if type(op) is k.IfOp else ():
            yield from _own_ops(side)


def _reads(loop: k.LoopOp) -> list[Op] | None:
    """The ops by which a trip reads small parts of its carried tensors. None if it needs more of them."""
    own, reads = list(_own_ops(loop.block)), list[Op]()
    carried: set[Value] = {value for value in loop.block.args if shape_of(value.type)}
    pending: list[Value] = [*carried]
    if not carried or any(type(op) is k.LoopOp and any(map(shape_of, op.results.types)) for op in own):
        return None
    inside = set(own)
    while pending:
        for use in pending.pop().uses:
            user, owner = use.operation, use.operation.parent_op()
            if user not in inside:
                return None
            if type(user) is t.ExtractOp and not is_large(shape_of(user.output.type)):
                reads.append(user)
                continue
            if type(user) is k.YieldOp:
                results = owner.outputs[use.index : use.index + 1] if type(owner) is k.IfOp else ()
            elif type(user) is t.InsertOp and use.index == 0:
                results = user.outputs
            else:
                return None
            pending += [result for result in results if result not in carried]
            carried.update(results)
    return [op for op in own if op in reads]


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
