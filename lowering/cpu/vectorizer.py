"""The engine of `vectorize`: it copies a body for a group of lanes, and turns divergence into masks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from types import MappingProxyType

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import copy_op
from kerngrad.dialects.types import i32
from kerngrad.lowering.cpu.addressing import elementwise
from kerngrad.lowering.cpu.callees import Callee
from kerngrad.lowering.cpu.lane_rules import RULES
from kerngrad.lowering.cpu.lanes import Lanes
from kerngrad.lowering.cpu.rows import RowCache, plan_rows
from kerngrad.lowering.cpu.trips import in_strips, live_ins, varying_by_trip

_MOST_CONJUNCTS = 8


class Vectorizer(Lanes):
    """Vectorizes control flow itself, and every other op by its rule in `lane_rules.py`."""

    cached: Mapping[Op, RowCache] = MappingProxyType({})
    """The cache of each access that goes through one."""

    def __init__(self, b: Builder, width: int, varying: set[Hashable], axis: int, long_rows: bool) -> None:
        super().__init__(b, width, varying, axis, long_rows)
        self.callees: dict[k.FunctionOp, Callee] = {}

    def whole_body(self, func: k.FuncOp) -> None:
        """Vectorize the body of a kernel, with a cache for each row that is worth one."""
        fenced = any(op.EFFECTS.orders for op in walk(func.block))  # A cache would hold stores back.
        plans = {} if fenced else plan_rows(func, self.varying)
        caches = {row: RowCache(self, row, plan, func.arrays.index(row.array)) for row, plan in plans.items()}
        self.cached = {site.op: caches[row] for row, plan in plans.items() for site in plan.sites}
        for op in ops(func.block)[:-1]:
            for cache in caches.values():
                if op in cache.bypassing:
                    cache.flush()
            self.run([op])
        for cache in caches.values():
            if cache.writes:
                cache.flush()

    def block(self, block: Block, arguments: Sequence[Value], mask: Value) -> list[Value]:
        """Copy the ops of `block` for the lanes in `mask`, and give what it yields."""
        outer, self.mask = self.mask, mask
        self.values.update(zip(block.args, arguments, strict=True))
        *body, end = ops(block)
        self.run(body)
        self.mask = outer
        return self.new(end.inputs)

    def run(self, body: Sequence[Op]) -> None:
        """Vectorize a sequence of ops under the present mask."""
        for op in body:
            self.b.location = op.location
            if type(op) is k.FunctionOp:
                self.callees[op] = Callee(self, op, self.block)
                continue
            self.values.update(zip(op.outputs, self.op(op), strict=True))
            sources = [*op.inputs, *(value for region in op.regions for value in k.yielded(region.block))]
            if not (op.EFFECTS.reads or type(op) in (k.LoopOp, k.CallOp)) and all(
                value in self.computed or value not in self.varying for value in sources
            ):
                self.computed.update(op.outputs)

    def op(self, op: Op) -> Sequence[Value]:
        """Vectorize one op, and give its new results. A uniform op stays scalar."""
        if type(op) is k.IfOp:
            return self.divergent_if(op) if op in self.varying else self.uniform_if(op)
        if type(op) is k.LoopOp and op.lanes:
            return self.loop_by_thread(op)
        if type(op) is k.LoopOp:
            return self.divergent_loop(op) if op in self.varying else self.uniform_loop(op)
        if type(op) is k.CallOp:
            return self.callees[op.callee].call(op)
        if op in self.cached:
            return self.cached[op].access(op)
        # An update does more when more threads run it, even on uniform operands.
        if not op.EFFECTS.updates and self.varying.isdisjoint(op.inputs + op.outputs):
            return copy_op(self.b, op, self.new(op.inputs))
        return elementwise(self, op) if isinstance(op, k.ElementwiseOp) else RULES[type(op)](self, op)

    def shaped(self, new: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """The `new` values, each widened if its counterpart in `like` is varying."""
        return [self.widen(x) if old in self.varying else x for x, old in zip(new, like, strict=True)]

    def uniform_if(self, op: k.IfOp) -> Sequence[Value]:
        """Copy an `if` on a uniform condition, which stays a branch under the same mask."""

        def side(block: Block) -> list[Value]:
            return self.shaped(self.block(block, (), self.mask), op.outputs)

        then, otherwise = op.blocks
        return self.b.if_(self.values[op.condition], lambda: side(then), lambda: side(otherwise))

    def divergent_if(self, op: k.IfOp) -> Sequence[Value]:
        """Predicate an `if`. A side runs if any lane takes it, and only then are its results blended in."""

        def side(
            block: Block, taken: Expr, before: Sequence[Value] | None, only_if: Value | None = None
        ) -> Sequence[Value]:
            mask = (Expr(self.b, self.mask) & taken).value

            def run() -> Sequence[Value]:
                results = self.shaped(self.block(block, (), mask), op.outputs)
                if before is None:
                    return results
                return [self.b.select(taken.value, *pair) for pair in zip(results, before, strict=True)]

            if block.first_op is block.last_op:
                return run()
            runs = self.reduce("any", mask)
            runs = self.b.op(k.AndOp, only_if, runs) if only_if else runs
            return self.b.if_(runs, run, lambda: before or self.zeros(op.outputs))

        (then, otherwise), condition = op.blocks, self.vector(op.condition)
        if op.is_unlikely:
            # The first test leaves out the mask, which takes several shuffles if it spans two registers.
            usual = side(otherwise, ~condition, None)
            is_possible = self.b.op(k.UnlikelyOp, self.reduce("any", condition.value))
            return self.b.if_(is_possible, lambda: side(then, condition, usual), lambda: usual)
        if otherwise.first_op is otherwise.last_op:
            usual, (shared, own) = side(otherwise, ~condition, None), self._conjuncts(op.condition)
            if shared and then.first_op is not then.last_op:
                # A border's test of the row, say, is scalar, and its mask of columns is then invariant.
                return side(then, reduce(Expr.__and__, map(self.vector, own)), usual, shared)
            return side(then, condition, usual)
        return side(otherwise, ~condition, side(then, condition, None))

    def _conjuncts(self, condition: Value) -> tuple[Value | None, list[Value]]:
        """A varying condition as the conjunction of a new scalar, if any, and of some old values."""
        shared, own, pending = None, list[Value](), [condition]
        while pending:
            value = pending.pop()
            if value not in self.varying:
                shared = self.b.op(k.AndOp, shared, self.values[value]) if shared else self.values[value]
            elif type(op := self.source(value)) is k.AndOp and len(pending) + len(own) < _MOST_CONJUNCTS:
                pending += op.inputs
            else:
                own.append(value)
        return (shared, own) if own else (None, [condition])

    def loop_by_thread(self, op: k.LoopOp) -> Sequence[Value]:
        """Run a loop that `plan-loop-lanes` has marked for each thread in turn."""
        old = live_ins(op)

        def one_thread(lane: Value, scalars: Sequence[Value]) -> Sequence[Value]:
            inner = TripVectorizer(self.b, op, self.axis, self.has_gathers)
            inner.first_thread = self.b.op(k.AddOp, self.first_thread, lane)
            return inner.build(dict(zip(old, scalars, strict=True)), lane)

        return self.lane_by_lane(self.new(old), op.outputs, one_thread)

    def uniform_loop(self, op: k.LoopOp) -> Sequence[Value]:
        """Copy a loop in which all lanes make the same trips, under the same mask."""

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            go, *following = self.block(op.block, [counter, *carried], self.mask)
            return [go, *self.shaped(following, op.outputs)]

        count, *initial = self.new(op.inputs)
        return self.b.loop(count, self.shaped(initial, op.outputs), trip)

    def divergent_loop(self, op: k.LoopOp) -> Sequence[Value]:
        """Predicate a loop. It runs while any lane does, and keeps each result as its lane leaves."""
        b, (count, *initial) = self.b, self.new(op.inputs)
        if op.count not in self.varying:
            return self._trips(op, count, self.mask, initial, lambda counter: counter, None)[1]
        longest = self.reduce("max", self.masked(count))
        mask = (Expr(b, self.mask) & (Expr(b, count) > 0)).value
        return self._trips(op, longest, mask, initial, lambda counter: counter, count)[1]

    def some_trips(
        self, op: k.LoopOp, state: Sequence[Value], done: Expr, most: Value
    ) -> tuple[Value, Sequence[Value]]:
        """Go on for at most `most` trips with a loop that has `done` some.

        It gives the lanes that remain, and their state.
        """
        first, pairs = self.b.constant(0, i32), zip(state, op.block.args[1:], strict=True)
        state = [new if old in self.varying else self.extract(new, first) for new, old in pairs]
        count = None if k.constant_value(op.count) == k.UNBOUNDED else self.widen(self.values[op.count])
        return self._trips(op, most, self.mask, state, lambda n: (done + Expr(self.b, n)).value, count, True)

    def _trips(
        self,
        op: k.LoopOp,
        most: Value,
        mask: Value,
        initial: Sequence[Value],
        counter_at: Callable[[Value], Value],
        counts: Value | None,
        may_end: bool = False,
    ) -> tuple[Value, Sequence[Value]]:
        """Build a predicated loop of at most `most` trips, and give the lanes that remain and the results.

        The lanes that remain have all made as many trips, so a carried value may still be uniform.

        `counts` limit the trips of each lane. Unless the loop `may_end` by those, one lane makes the `most`.
        """
        b, arguments = self.b, op.block.args[1:]
        uniform = [slot for slot, argument in enumerate(arguments) if argument not in self.varying]

        def trip(number: Value, carried: Sequence[Value]) -> list[Value]:
            counter, (mask, *kept) = counter_at(number), carried[: 1 + len(arguments)]
            scalars = dict(zip(uniform, carried[1 + len(arguments) :], strict=True))
            state = [scalars.get(slot, vector) for slot, vector in enumerate(kept)]
            go, *following = self.block(op.block, [counter, *state], mask)
            b.location = op.location
            kept = [
                b.select(mask, self.widen(new), old) if result.first_use else self.widen(new)
                for new, old, result in zip(following, kept, op.outputs, strict=True)
            ]
            mask = b.op(k.AndOp, mask, self.widen(go))
            if counts is not None:
                following_trip = self.widen((Expr(b, counter) + 1).value)
                mask = b.op(k.AndOp, mask, b.op(k.LtOp, following_trip, counts))
            more = go if k.constant_value(go) == 1 and not may_end else self.reduce("any", mask)
            return [more, mask, *kept, *(following[slot] for slot in uniform)]

        start = [mask, *map(self.widen, initial), *(initial[slot] for slot in uniform)]
        mask, *results = b.loop(most, start, trip)
        return mask, results[: len(arguments)]


class TripVectorizer(Vectorizer):
    """Vectorizes a marked loop of the thread whose index is `first_thread`, with its trips as the lanes."""

    def __init__(self, b: Builder, loop: k.LoopOp, axis: int, has_gathers: bool) -> None:
        super().__init__(b, loop.integer("lanes"), varying_by_trip(loop), axis, long_rows=False)
        self._loop, self.has_gathers = loop, has_gathers

    def build(self, outside: Mapping[Value, Value], lane: Value) -> Sequence[Value]:
        """Build the loop, and give its results. See `in_strips`."""
        return in_strips(self, self.run, self._loop, outside, lane)

    def op(self, op: Op) -> Sequence[Value]:
        is_own = type(op) is k.ThreadIdOp and op.integer("axis") == self.axis
        return [self.first_thread] if is_own else super().op(op)
