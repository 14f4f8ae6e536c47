"""Dynamic race detection: an instrumented run of a launch, which writes none of the kernel's arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, Operand, where
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body, unknown_effects
from kerngrad.dialects.types import array_type, i1, i32, i64, info, like, u64
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.ordering import Ordering, is_read
from kerngrad.passes.analysis.races import race_check_slice, race_kind, race_sites
from kerngrad.passes.legalize.atomics import updated
from kerngrad.passes.tensors.split import split_accesses
from kerngrad.protocol.code import Role
from kerngrad.protocol.index_expr import CONFLICTS, KINDS, OBSERVATION, SITE_BITS, State

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_OPS_PER_SCALAR = 32
"""What a look into the table costs, in fuel."""
_PATIENCE = 16
"""The pauses that a thread may make. No other runs meanwhile, so a wait that goes on will never end."""
_AS_ATOMIC: dict[type[Op], str] = {k.StoreOp: "exch", k.AccumulateOp: "add"}
"""For each plain write, the kind of atomic that leaves the same value."""


@dataclass(frozen=True)
class MarkAccesses(ThreadPass):
    """Turn a kernel into one thread that runs a sample of its threads in turn, and notes where they meet.

    A hash table has a row for each scalar that they touch, found by its address. The row keeps the first
    access of each kind, so that a later thread finds a conflicting access, its rival, there. If the scalar
    may decide an index or a branch, the row also keeps what was written to it, in place of the array.

    Any sample that is run so is a possible start of the launch, so each race that it finds is real. A
    thread that fails a check, waits, or runs out of fuel stops the run, which the host then resumes.

    Two accesses are not reported if atomics may have ordered them: the first thread has released since its
    access, and the second access depends on an acquire of something that was released since. That errs only
    toward silence.

    It takes five more arrays of 64-bit words:

        marks 0   the `State`
        marks 1   for each thread of the sample its indices, and the time of its last release
        marks 2   for each array its address, and the stride of each axis
        marks 3   the table
        marks 4   for each race site and each of `KINDS`, its mark and a rival's, or zeros

                                       kernel.loop %position < %sample {
        %v = kernel.load %x[%j]  ->      %row = (that of the address of %x[%j])
                                         kernel.if %stored_by_another { (record the race) }
                                         kernel.if %not_loaded_yet { kernel.store %marks_3_[%row, %c], %mark }
                                       }
    """

    name = "mark-accesses"

    def run(self, func: k.FuncOp) -> None:
        split_accesses(func, set(walk(func.block)))
        accesses = Accesses(func)
        if len(race_sites(accesses)) >> SITE_BITS:
            raise self.refuse(func, "the kernel has too many accesses")
        run = _InstrumentedRun(accesses)
        run.run_sample()
        set_body(func, run.b)
        func.attributes["rank"] = integer_attr(1)


class _Words:
    """One of the instrumented run's own arrays of 64-bit words. Indexing it emits a load or a store."""

    def __init__(self, run: Rebuilder, array: Value) -> None:
        self._run, self._array = run, run.values[array]
        self.rows = Expr(run.b, run.b.dim(self._array, 0)).convert(i64)

    @property
    def _b(self) -> Builder:
        return self._run.b

    def __getitem__(self, place: tuple[Operand, Operand]) -> Expr:
        return Expr(self._b, self._b.load(self._array, [self.rows.lift(n).value for n in place])[0])

    def __setitem__(self, place: tuple[Operand, Operand], word: Operand) -> None:
        *indices, value = (self.rows.lift(n).value for n in (*place, word))
        self._b.store(self._array, indices, [value])


class _InstrumentedRun(Rebuilder):
    """Builds the body that `mark-accesses` gives a kernel."""

    position: Expr
    """The position in the sample of the thread that is being run."""

    def __init__(self, accesses: Accesses) -> None:
        self.func = func = accesses.func
        self.accesses, self.needed = accesses, race_check_slice(accesses)
        self.sites = {op: n for n, op in enumerate(race_sites(accesses))}
        self.numbers = {array: n for n, array in enumerate(func.arrays)}
        self.rank = func.integer("rank")
        every = [op for members in accesses.by_group.values() for op in members]
        self.overlaid = {accesses.group[op.array] for op in every if op in self.needed and op.values}
        """The alias groups whose writes go to the table."""
        self.ordering = Ordering.of_marked(accesses)
        kinds = [kind for kind in KINDS if kind in map(race_kind, self.sites)]
        times = ["released", *(f"{kind} time" for kind in kinds)] * bool(self.ordering)
        names = ["address", *kinds, *["change"] * bool(self.overlaid), *times]
        self.columns = {name: n for n, name in enumerate(names)}
        axes = max((len(k.layout(array).shape) for array in func.arrays), default=0)
        widths = 1, self.rank + 1, axes + 1, len(names), 2 * len(KINDS)
        types = [array_type(i64, (None, width), (8 * width, 8)) for width in widths]
        extras = [func.add_array(type, k.Extra(Role.MARKS, n)) for n, type in enumerate(types)]
        b = fresh_body(func)
        super().__init__(b, dict(zip(func.block.args, b.entry.args, strict=True)))
        self.state, self.sample, self.places, self.table, self.found_races = (_Words(self, a) for a in extras)

    def run_sample(self) -> None:
        """Emit the loop that runs the sample's threads in turn, until the sample or the budget ends."""
        b, state = self.b, self.state

        def run_thread() -> None:
            state[State.NEXT, 0] = self.position + 1
            state[State.FUEL, 0] = state[State.ALLOWANCE, 0]
            state[State.PATIENCE, 0], state[State.ACQUIRED, 0] = _PATIENCE, 0
            self.charge_fuel(self.func.block)
            self.block(self.func.block, b.entry.args)

        def trip(counter: Value, nothing: Sequence[Value]) -> list[Value]:
            self.position = state[State.NEXT, 0]
            more = ((self.position < self.sample.rows) & (state[State.BUDGET, 0] > 0)).value
            b.if_(more, run_thread)
            return [more]

        b.loop(None, (), trip)

    def spend(self, word: State, amount: Operand) -> None:
        """Take from a word of the state, and stop if that leaves it negative."""
        self.state[word, 0] = left = self.state[word, 0] - amount
        self.b.check((left >= 0).value, "kernel", f"the instrumented run is out of {word.name.lower()}")

    def charge_fuel(self, block: Block) -> None:
        """Take the cost of one run of a block from the thread's fuel and from the run's budget."""
        cost = 1
        for op in walk(block):
            scalars = len(op.outputs + op.values) if isinstance(op, k.AccessOp) and op in self.sites else 0
            cost += (op in self.needed) + _OPS_PER_SCALAR * scalars
        self.state[State.BUDGET, 0] = self.state[State.BUDGET, 0] - cost
        self.spend(State.FUEL, cost)

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.FunctionOp or type(op) is k.CallOp:  # No function may stand in the sample's loop.
            return self.call_copy(op) if type(op) is k.CallOp else op.outputs
        if type(op) is k.ThreadIdOp:
            position = self.state[State.NEXT, 0] - 1 if k.function_around(op) else self.position
            return [self.sample[position, op.integer("axis")].convert(i32).value]
        if type(op) is k.LaunchDimOp:
            return [self.state[State.DIM + op.integer("axis"), 0].convert(i32).value]
        if type(op) is k.LoopOp and op in self.needed:

            def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
                self.charge_fuel(op.block)
                return self.block(op.block, [counter, *carried])

            count, *initial = self.new(op.inputs)
            return self.b.loop(count, initial, trip)
        if type(op) is k.CustomOp:
            return self.new(op.values)
        if type(op) is k.PauseOp:
            self.spend(State.PATIENCE, 1)
        if type(op) in (k.PauseOp, k.FenceOp, k.PrintOp, k.MarkWinnerOp):  # One thread runs, in silence.
            return ()
        return self.access(op) if isinstance(op, k.AccessOp) else super().op(op)

    def access(self, op: k.AccessOp) -> Sequence[Value]:
        """Emit an access: advance the logical clocks, mark it if it may race, and perform it if needed."""
        b, ordered = self.b, op.ordered
        scalars = b.components(self.values[op.array], self.new(op.indices))
        rows = [self.row(self.address(op, indices)) for indices in scalars] if ordered else []
        for row in rows if is_read(op) else ():
            released = self.table[row, self.columns["released"]]
            self.state[State.ACQUIRED, 0] = self.state[State.ACQUIRED, 0].apply(k.MaxOp, released)
        if op in self.sites:
            for first, count in self.runs(op):
                self.mark_run(op, self.address(op, scalars[first]), count)
        for row in rows if op.values else ():
            self.state[State.CLOCK, 0] = now = self.state[State.CLOCK, 0] + 1
            self.table[row, self.columns["released"]] = self.sample[self.position, self.rank] = now
        results = [b.constant(0, value.type) for value in op.outputs]
        for n, indices in enumerate(scalars) if op in self.needed else ():
            if op.values or op.outputs[n] in self.needed:
                results[n : n + 1] = [self.perform(op, n, indices)] * bool(op.outputs)
        return results

    def perform(self, op: k.AccessOp, n: int, indices: Sequence[Value]) -> Value:
        """Make the access to the `n`th scalar of its block, and give what that held.

        The table has the bits in which the scalar differs from the array's, so a new row needs no copy.
        """
        b = self.b
        original = Expr(b, b.load(self.values[op.array], indices)[0])
        if self.accesses.group[op.array] not in self.overlaid:
            return original.value
        place = self.row(self.address(op, indices)), self.columns["change"]
        bits = _to_word(original) ^ self.table[place]
        old = (
            bits.ne(0)
            if original.type is i1
            else bits.convert(like(original.type, "u")).bit_cast(original.type)
        )
        if op.values:
            if (kind := op.string("kind") if type(op) is k.AtomicOp else _AS_ATOMIC.get(type(op))) is None:
                raise unknown_effects(op)
            new = updated(kind, old, self.new(op.values if type(op) is k.AtomicOp else op.values[n : n + 1]))
            self.table[place] = _to_word(new) ^ _to_word(original)
        return old.value

    def address(self, op: k.AccessOp, indices: Sequence[Value]) -> Expr:
        """The byte address of the scalar at `indices` in the array of `op`."""
        number = self.numbers[op.array]
        address = self.places[number, 0]
        for axis, index in enumerate(indices, 1):
            address += Expr(self.b, index).convert(i64) * self.places[number, axis]
        return address

    def row(self, address: Expr) -> Expr:
        """The table's row for a scalar, which is found by linear probing, and made if there is none."""
        b, last = self.b, self.table.rows - 1

        def probe(counter: Value, carried: Sequence[Value]) -> list[Value]:
            row = Expr(b, carried[0])
            taken = self.table[row, 0].ne(0) & self.table[row, 0].ne(address)
            return [taken.value, where(taken, (row + 1) & last, row).value]

        def make() -> None:
            self.spend(State.ROOM, 1)
            self.table[row, 0] = address

        scrambled = address.convert(u64) * _GOLDEN_RATIO
        scrambled = (scrambled ^ scrambled >> 32) * _GOLDEN_RATIO
        row = Expr(b, b.loop(None, [((scrambled >> 32).convert(i64) & last).value], probe)[0])
        b.if_(self.table[row, 0].eq(0).value, make)
        return row

    def runs(self, op: k.AccessOp) -> Iterator[tuple[int, int]]:
        """The start and the length of each stretch of adjacent scalars that an access writes or uses."""
        moved = op.values[: 1 if type(op) is k.AtomicOp else None] or op.outputs
        packed = k.layout(op.array).is_packed(len(op.indices))
        for used, stretch in groupby(range(len(moved)), lambda n: moved[n].first_use is not None):
            numbers = list(stretch) if used else []
            yield from [(numbers[0], len(numbers))] if numbers and packed else [(n, 1) for n in numbers]

    def mark_run(self, op: k.AccessOp, start: Expr, count: int) -> None:
        """Mark an access to `count` adjacent scalars from the address `start`.

        Where arrays of different types overlap, each piece as large as their smallest scalar is marked.
        """
        members = self.accesses.by_group[self.accesses.group[op.array]]
        unit = min(info(k.layout(each.array).element).size for each in members)
        pieces = count * info(k.layout(op.array).element).size // unit

        def mark_piece(n: Value, nothing: Sequence[Value] = ()) -> Sequence[Value]:
            self.mark(op, self.row(start + Expr(self.b, n) * unit), set(map(race_kind, members)))
            return nothing

        if pieces == 1:
            mark_piece(start.lift(0).value)
        else:
            self.b.for_(start.lift(pieces).value, (), mark_piece)

    def mark(self, op: k.AccessOp, row: Expr, present: set[str]) -> None:
        """Record an access in a row of the table, and report its races with those that are there already.

        `present` has the kinds of access that the kernel makes to its alias group.
        """
        b, table, own, me = self.b, self.table, race_kind(op), self.position + 1
        mark = me << SITE_BITS | self.sites[op]
        guarded = self.ordering and (op.ordered or self.ordering.is_guarded(op))

        def meet(n: int, kind: str) -> None:
            rival = table[row, self.columns[kind]]

            def report() -> None:
                self.found_races[self.sites[op], 2 * n], self.found_races[self.sites[op], 2 * n + 1] = (
                    mark,
                    rival,
                )

            def report_unless_ordered() -> None:
                time = table[row, self.columns[f"{kind} time"]]
                released = self.sample[(rival >> SITE_BITS) - 1, self.rank]
                b.if_(((released <= time) | (self.state[State.ACQUIRED, 0] <= time)).value, report)

            met = rival.ne(0) & (rival >> SITE_BITS).ne(me)
            b.if_(met.value, report_unless_ordered if guarded else report)

        def leave() -> None:
            table[row, self.columns[own]] = mark
            if self.ordering:
                table[row, self.columns[f"{own} time"]] = self.state[State.CLOCK, 0]

        for n, kind in enumerate(KINDS):
            if kind in present and {own, kind} in map(set, (*CONFLICTS, OBSERVATION)):
                meet(n, kind)
        b.if_(table[row, self.columns[own]].eq(0).value, leave)


def _to_word(x: Expr) -> Expr:
    return (x if x.type is i1 else x.bit_cast(like(x.type, "u"))).convert(i64)
