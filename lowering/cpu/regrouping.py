"""Thread compaction: vector code for a kernel with one long loop, whose lanes stay full as threads leave.

The body runs a batch of groups in three stages. The first runs the code before the loop, and queues each
thread that enters it. The second goes over the queue in rounds of a few trips, and each round closes the
gaps. The third runs the code after the loop, with every thread back in its place.

All threads in the queue have made as many trips, so what was uniform in the loop still is.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Value, integer_attr, ops
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import i32, i64, info, like, local_type, with_lanes
from kerngrad.lowering.cpu.compaction import LiveIns, live_ins
from kerngrad.lowering.cpu.lanes import Lanes
from kerngrad.lowering.cpu.vectorizer import Vectorizer

_THREADS = 1024
"""The threads in a batch. Its last rounds run few of them, and a larger one would not fit in the cache."""

_Group = Callable[[Expr, Expr, Sequence[Value]], Sequence[Value]]
"""The body of a loop over a table, a vector of rows at a time.

It takes the first row's number, the mask of the rows that exist and the carried values, and gives the next
carried values.
"""


class _Table:
    """A table on the stack with a row for each thread of a batch. A value takes one or two 32-bit columns."""

    def __init__(self, v: Lanes, types: Sequence[Attribute]) -> None:
        self.v, self.types = v, [with_lanes(type, v.width) for type in types]
        self._words = [[self._column() for _ in range(1 + (info(type).bits > 32))] for type in types]

    def _column(self) -> Expr:
        b, rows = self.v.b, _THREADS + self.v.width  # `simd.pack` may write a vector past the last.
        return Expr(b, b.make(machine.AddressOfOp, b.make(k.LocalOp, (), [local_type(i32, rows)]), [i64])[0])

    def _at(self, column: Expr, row: Expr) -> Value:
        start = Expr(self.v.b, self.v.widen(column.value)) if info(row.type).lanes else column
        return (start + row.convert(start.type) * 4).value

    def load(self, row: Expr) -> list[Value]:
        """A vector for each value of the table, from the rows that start at `row`."""
        v, word, values = self.v, with_lanes(i32, self.v.width), []
        for type, columns in zip(self.types, self._words, strict=True):
            low, *high = (
                Expr(v.b, v.b.make(simd.LoadOp, [self._at(column, row), v.all_lanes], [word])[0])
                for column in columns
            )
            if high:
                low = low.convert(like(type, "i")) & 0xFFFFFFFF | high[0].convert(like(type, "i")) << 32
            values.append((low.bit_cast(type) if info(type).bits >= 32 else low.convert(type)).value)
        return values

    def write(self, op: type[simd.MemoryOp], row: Expr, mask: Value, values: Sequence[Value]) -> None:
        """Write `values` by a `simd.store` or a `simd.pack`, from `row` on, or to a vector of rows."""
        v, word = self.v, with_lanes(i32, self.v.width)
        for value, columns in zip(values, self._words, strict=True):
            whole = Expr(v.b, v.widen(value))
            whole = whole.bit_cast(like(whole.type, "i")) if info(whole.type).kind == "f" else whole
            for n, column in enumerate(columns):
                v.b.make(op, [self._at(column, row), mask, (whole >> 32 * n).convert(word).value])

    def append(self, length: Expr, mask: Expr, values: Sequence[Value]) -> Value:
        """Add a row for each lane that is on, and give the new length."""
        self.write(simd.PackOp, length, mask.value, values)
        return (
            length + Expr(self.v.b, self.v.reduce("add", mask.convert(like(mask.type, "i", 32)).value))
        ).value


class Regrouping:
    """Builds the three stages for one kernel and the loop that `plan-compaction` has marked in it."""

    def __init__(self, v: Vectorizer, func: k.FuncOp, loop: k.LoopOp) -> None:
        self.v, self.b, self.loop = v, v.b, loop
        body = ops(func.block)
        self.before, self.after = body[: body.index(loop)], body[body.index(loop) + 1 : -1]
        self.inside, self.later = live_ins(func, loop, v.varying)
        self.shared = [x for x in dict.fromkeys(self.inside.kept + self.later.kept) if x not in v.varying]
        """The uniform values from before the loop that a later stage uses."""
        self.carried_along = [value for value in self.inside.kept if value in v.varying]
        """The varying values from before the loop that it uses, which move with their thread in the queue."""
        self.set_aside = [value for value in self.later.kept if value in v.varying]
        """The varying values from before the loop that the code after it uses, which stay in place."""
        self.used = [slot for slot, result in enumerate(loop.outputs) if result.first_use]
        results = [loop.outputs[slot].type for slot in self.used]
        # The first column of the queue, and of those who have left it, is the thread's place in the batch.
        self.queue = _Table(v, [i32, *(value.type for value in (*self.carried_along, *loop.outputs))])
        self.leavers = _Table(v, [i32, *results] if results else [])
        self.results = _Table(v, results)
        self.aside = _Table(v, [value.type for value in self.set_aside])
        self.early = loop.integer("regroup") if loop.integer("regroup") > 1 else 0
        """The trips made before queueing. For a short loop they may be all, and its copy is small."""
        self.first = Expr(v.b, v.first_thread)
        self.lasting = dict(v.values)
        """The new values that every stage may use: the arguments, and then the shared ones."""
        func.attributes["batch"] = integer_attr(_THREADS // v.width)

    def build(self) -> None:
        b, zero = self.b, self.b.constant(0, i32)
        (groups,) = b.make(machine.BatchOp, (), [i32])
        queued, *shared = b.for_(groups, [zero, *(b.constant(0, x.type) for x in self.shared)], self._enter)
        self.lasting.update(zip(self.shared, shared, strict=True))
        b.location = self.loop.location
        # Idle lanes compute too, and what lies on the stack may be subnormal, which is slow.
        zeros = [b.constant(0, type) for type in self.queue.types]
        self.queue.write(simd.StoreOp, Expr(b, queued), self.v.all_lanes, zeros)
        b.loop(None, [queued, zero, b.constant(self.early, self.loop.count.type)], self._round)
        if self.used:
            self._each_group(Expr(b, queued), (), self._put_back)
        b.for_(groups, (), self._finish)

    def _enter(self, group: Value, carried: Sequence[Value]) -> list[Value]:
        """The first stage for one group: run the code before the loop, and queue the threads that remain."""
        v, b, row = self.v, self.b, Expr(self.b, group) * self.v.width
        v.start_group((self.first + row).value)
        v.run(self.before)
        b.location = self.loop.location
        count, *state = map(v.widen, v.new(self.loop.inputs))
        v.mask = stays = (Expr(b, v.mask) & (Expr(b, count) > 0)).value

        def start() -> list[Value]:
            done = Expr(b, b.constant(0, self.loop.count.type))
            remaining, following = v.some_trips(self.loop, state, done, done.lift(self.early).value)
            return [remaining, *following]

        def queue() -> list[Value]:
            columns = [(v.iota() + Expr(b, v.widen(row.value))).value, *v.new(self.carried_along), *state]
            return [self.queue.append(Expr(b, carried[0]), Expr(b, stays), columns)]

        if self.early:
            stays, *state = b.if_(v.reduce("any", stays), start, lambda: [stays, *state])
        self.aside.write(simd.StoreOp, row, v.all_lanes, v.new(self.set_aside))
        self.results.write(simd.StoreOp, row, v.all_lanes, [state[slot] for slot in self.used])
        return [*b.if_(v.reduce("any", stays), queue, lambda: carried[:1]), *v.new(self.shared)]

    def _round(self, _: Value, carried: Sequence[Value]) -> list[Value]:
        """One round of the second stage: run a few trips of each queued thread, and compact the queue."""
        v, b, loop = self.v, self.b, self.loop
        queued, left, counter = (Expr(b, value) for value in carried)
        # The last group has no others to join.
        trips = where(queued <= v.width, counter.lift(info(counter.type).bounds[1]), loop.integer("regroup"))

        def group(row: Expr, mask: Expr, lengths: Sequence[Value]) -> list[Value]:
            place, *columns = self.queue.load(row)
            along, state = columns[: len(self.carried_along)], columns[len(self.carried_along) :]
            self._resume(self.inside, self.carried_along, along, mask.value)
            stays, following = v.some_trips(loop, state, counter, trips.value)
            results = [place, *(following[slot] for slot in self.used)] if self.used else []
            return [
                self.queue.append(Expr(b, lengths[0]), Expr(b, stays), [place, *along, *following]),
                self.leavers.append(Expr(b, lengths[1]), mask & ~Expr(b, stays), results),
            ]

        staying, gone = self._each_group(queued, [b.constant(0, i32), left.value], group)
        return [(Expr(b, staying) > 0).value, staying, gone, (counter + trips).value]

    def _put_back(self, row: Expr, mask: Expr, nothing: Sequence[Value]) -> Sequence[Value]:
        """Scatter the results of threads that have left the loop to their places in the batch."""
        place, *results = self.leavers.load(row)
        self.results.write(simd.StoreOp, Expr(self.b, place), mask.value, results)
        return nothing

    def _finish(self, group: Value, nothing: Sequence[Value]) -> Sequence[Value]:
        """The third stage for one group: run the code after the loop."""
        v, row = self.v, Expr(self.b, group) * self.v.width
        v.start_group((self.first + row).value)
        kept = [*self.set_aside, *(self.loop.outputs[slot] for slot in self.used)]
        self._resume(self.later, kept, self.aside.load(row) + self.results.load(row), v.mask)
        v.run(self.after)
        return nothing

    def _resume(self, needs: LiveIns, old: Sequence[Value], new: Sequence[Value], mask: Value) -> None:
        """Restart the vectorizer with the `new` values of the `old` ones, and rematerialize the others."""
        self.v.restart(self.lasting | dict(zip(old, new, strict=True)))
        self.v.mask = mask
        self.v.run(needs.recomputed)

    def _each_group(self, rows: Expr, initial: Sequence[Value], body: _Group) -> tuple[Value, ...]:
        """Loop over the first `rows` rows of a table, a vector of them at a time."""
        v, b = self.v, self.b

        def trip(group: Value, carried: Sequence[Value]) -> Sequence[Value]:
            row = Expr(b, group) * v.width
            return body(row, v.iota() < Expr(b, v.widen((rows - row).value)), carried)

        return b.for_((rows + (v.width - 1) >> v.width.bit_length() - 1).value, initial, trip)
