"""Turns a kernel's body into a job for the thread pool: the function that each worker runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, cast

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Op, Value, ops, string_attr, walk
from kerngrad.dialects.builder import Builder, LoopBody
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.interfaces import (
    SCALAR_CPU,
    Stage,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, Rule, dce, hoist, hoistable, rewrite, set_body
from kerngrad.dialects.types import (
    SCALARS,
    f32,
    f64,
    i1,
    i32,
    i64,
    info,
    is_float,
    like,
    local_type,
    with_lanes,
)
from kerngrad.lowering.cpu import features, partial_sums
from kerngrad.lowering.cpu.invariants import is_speculatable
from kerngrad.lowering.cpu.lane_sums import LaneSums
from kerngrad.lowering.reports import number_sites, reported, to_word

_REPORTER, _CHUNKS, _ROWS, _ROUND, _HEADER_WORDS = 4, 5, 6, 7, 8
"""The words of the arguments that follow the four launch dimensions."""
_INVARIANT = {"invariant": UnitAttr()}
_CHUNKS_PER_WORKER = 32
_CHANGING = k.ThreadIdOp, machine.BatchOp
"""The pure ops whose results differ from one run of the body to the next."""
_TOTAL_LANES = 8
"""The most lanes of a sum's f64 total. Any more would not stay in registers."""
_PASSED_AS: dict[Attribute, Attribute] = {i1: SCALARS["u8"], f32: f64}
"""The type in which an argument's word holds it, where that is not its own."""
_TAKE, _REPORT, _BUFFERED_ADD, _CACHE, _BACKWARD, _SCATTER_ADD = 0, 1, 2, 3, 7, 10
"""The words of a `WorkerContext`. See `runtime/cpu/native/job.h`."""


@dataclass(frozen=True)
class MapToWorkers(KernelPass):
    """Wrap the body in the loops of a worker, which takes chunks of the launch until none remain.

    It takes what `lower-arrays` gives. The worker reads 8-byte words at `arguments`: four launch
    dimensions, a reporter for the host, the most chunks that pay, a number of rows and a round,
    then the kernel's arguments. If the rows are not 0, a chunk spans at least so many along the first axis,
    and the worker takes every other chunk from the round's number on, or in round -1 just the first. It
    keeps each `machine.sum` in a wide register until it is done, and returns 1 after a failed check. An f32
    argument comes as an f64, and atomic additions of f32 go through the worker's `AccumulatorCache`.

    A `deterministic` worker cuts the launch into as many chunks as it is told, however many workers there
    are. Each chunk has its own scratch copies, and its own totals of floats (see `partial_sums.py`).

        kernel.func @f(%x: i64) {     kernel.func @f(%arguments, %context, %worker, %workers) {
          ...                    ->     kernel.loop {
        }                                 %chunk = machine.callback %take, %context, %count
                                          kernel.loop { ... }
    """

    name = "map-to-workers"
    STAGES: ClassVar[Stages] = SCALAR_CPU | {Stage.SIMD}

    deterministic: bool = False
    register: int = 0
    """The f32 values in a register, or 0 for this machine's."""

    def run(self, func: k.FuncOp) -> None:
        if func.arrays:
            raise self.refuse(func, "it takes a function without arrays, as lower-arrays gives")
        if func.batch and not 0 < func.integer("batch") < 2**20:
            raise self.refuse(func, "a batch has from one to a million groups")
        found: dict[type[Op], list[Any]] = defaultdict(list)
        for op in walk(func.block):
            found[type(op)].append(op)
        if found[machine.SumOp]:
            fixed = hoistable(func, lambda op: is_speculatable(op) and type(op) not in _CHANGING)
            for op in found[machine.SumOp]:
                if op.inputs[0] not in fixed:
                    raise self.refuse(op, "the address of a sum must depend only on the kernel's arguments")
        _Worker(func, self.deterministic).build(found, self.register or features.lanes(features.of_host()))
        self.advance(func, Stage.CPU_WORKER)


class _Worker:
    """Builds the body of a worker around that of a kernel."""

    def __init__(self, func: k.FuncOp, deterministic: bool) -> None:
        self.func, self.deterministic = func, deterministic
        self.b = b = Builder(Block(arg_types=[i64] * 4), func.location)
        for argument, name in zip(b.entry.args, ("arguments", "context", "worker", "workers"), strict=True):
            argument.name_hint = name
        self.launch_dims = [self.word(axis) for axis in range(func.integer("rank"))]
        self.steps = dict.fromkeys(func.axes, 1)
        """For each axis, from that of the outermost loop, the threads along it that the body runs."""
        self.steps[func.lane_axis] = func.integer("lanes") if func.lanes else 1
        if func.jam:
            axis, factor = (each.value.data for each in func.jam)
            self.steps[axis] = factor
        self.batch = func.integer("batch") if func.batch else 1
        self.covered = b.constant(1, i32)
        self.thread: dict[int, Value] = {}
        self.owner: Value = b.entry.args[2]
        """The number of the scratch copies that are added to: the worker's, or else the chunk's."""
        self.sites = number_sites(func)
        self.caches: dict[tuple[Attribute, int], LaneSums] = {}
        self.totals: dict[tuple[Value, int], Value] = {}
        """The local that holds each sum, by its address and its number of lanes."""
        self.terms: dict[Value, Attribute] = {}
        """For each of those locals, the type of the element that it is added to."""

    def word(self, position: int, like_this: Value | None = None) -> Expr:
        """Load a word of the arguments, as an i64 or in the type of `like_this`."""
        b, type = self.b, like_this.type if like_this else i64
        address = Expr(b, b.entry.args[0]) + 8 * position
        (stored,) = b.make(machine.LoadOp, [address.value], [_PASSED_AS.get(type, type)], _INVARIANT)
        return Expr(b, stored).convert(type)

    def build(self, found: dict[type[Op], list[Any]], register: int) -> None:
        """Build the worker, given the kernel's ops of each class."""
        b, func, body = self.b, self.func, ops(self.func.block)[:-1]
        known: dict[Value, Value] = {}
        for position, argument in enumerate(func.block.args):
            if argument.first_use is not None:
                loaded = self.word(_HEADER_WORDS + position, argument).value
                loaded.name_hint = argument.name_hint
                argument.replace_all_uses_with(known.setdefault(loaded, loaded))
        dims = [dim.convert(i32).value for dim in self.launch_dims]
        known |= {op.output: dims[op.integer("axis")] for op in found[k.LaunchDimOp]}
        sums = {op: self.total_for(op, known) for op in found[machine.SumOp]}
        shapes = {op: LaneSums.shape_of(op, register) for op in found[simd.AddTotalsOp] if op.cached}
        self.caches = {shape: LaneSums(b, *shape) for shape in dict.fromkeys(shapes.values())}
        atomics = set(found[machine.AtomicOp])
        self.host = Host(b)
        room = max((len(reported(op)) for op in self.sites), default=0)
        (self.report_words,) = b.make(k.LocalOp, (), [local_type(i64, max(room, 1))])
        if found[k.PauseOp]:  # Earlier threads, which it may wait for, go first.
            backward = Expr(b, b.entry.args[1]) + 8 * _BACKWARD
            b.make(machine.StoreOp, [backward.value, b.constant(0, i64)])
        self.terms = {total: with_lanes(op.value.type, 0) for op, total in sums.items()}
        of_chunks = {
            key: total
            for key, total in self.totals.items()
            if self.deterministic and is_float(self.terms[total])
        }
        self.chunks(body, of_chunks)
        for key, total in self.totals.items():
            if key not in of_chunks:
                self.flush(key[0], self.reduced(total), self.terms[total])
        for cache in () if self.deterministic else self.caches.values():
            cache.flush(b)
        set_body(func, b, [b.constant(0, i32)])
        func.attributes.pop("names", None)
        rules: dict[type[Op], Rule] = {
            k.ThreadIdOp: lambda b, op: [self.thread[op.integer("axis")]],
            k.LaunchDimOp: lambda b, op: [dims[op.integer("axis")]],
            k.CommonBoundOp: lambda b, op: op.inputs,
            k.CheckOp: self.check,
            k.PrintOp: self.report,
            k.PauseOp: lambda b, op: b.make(machine.CallOp, (), (), {"callee": string_attr("sched_yield")}),
            machine.BatchOp: lambda b, op: [self.covered],
            machine.WorkerOp: lambda b, op: [self.owner],
            machine.SumOp: lambda b, op: _add(b, sums[op], op.value),
            simd.AddTotalsOp: lambda b, op: self.caches[shapes[op]].add(b, op) if op in shapes else None,
            machine.BufferedAddOp: lambda b, op: _buffered_add(b, op.inputs)[:0],
            machine.SharedAddOp: _shared_add,
            machine.AtomicOp: lambda b, op: _atomic(b, op) if op in atomics else None,
        }
        rewrite(func, rules)
        dce(func)

    def chunks(self, body: list[Op], totals: dict[tuple[Value, int], Value]) -> None:
        """Build the loops that take chunks from the pool, and move `body` into the innermost.

        The unit of work is a group of threads that run together. A chunk is a run of groups. Each chunk
        starts `totals` afresh.
        """
        b = self.b
        counts = [_quotient(self.launch_dims[axis] + (step - 1), step) for axis, step in self.steps.items()]
        (*outer_axes, last), across, groups = self.steps, counts[-1], prod(counts[1:], start=counts[0])
        rows, height = self.word(_ROWS), next(iter(self.steps.values()))
        shortest = prod(counts[1:], start=_quotient(rows + (height - 1), height))
        workers = Expr(b, b.entry.args[3])
        planned = self.word(_CHUNKS)
        if not self.deterministic:
            planned = planned.apply(k.MinOp, workers * _CHUNKS_PER_WORKER)
        size = ((groups - 1).apply(machine.QuotientOp, planned) + 1).apply(k.MaxOp, shortest)
        step, first = where(rows.eq(0), size, size + size), self.word(_ROUND).apply(k.MaxOp, 0) * size
        chunks = where(self.word(_ROUND) < 0, 1, (groups - first + step - 1).apply(machine.QuotientOp, step))
        chunks = chunks.apply(k.MaxOp, 0)

        def row(position: Expr, end: Expr) -> list[Value]:
            """Run the groups from `position` to the end of its row or of the chunk."""
            coordinates, rest = [], position
            for extent in counts[:0:-1]:
                quotient = rest.apply(machine.QuotientOp, extent)
                coordinates.append(rest - quotient * extent)
                rest = quotient
            *outer, column = [rest, *coordinates[::-1]]
            for axis, coordinate in zip(outer_axes, outer, strict=True):
                self.thread[axis] = (coordinate.convert(i32) * self.steps[axis]).value
            count = (across - column).apply(k.MinOp, end - position)

            def group(step: Value, nothing: Sequence[Value]) -> Sequence[Value]:
                done = Expr(b, step) * self.batch
                self.thread[last] = ((column.convert(i32) + done) * self.steps[last]).value
                self.covered = (count.convert(i32) - done).apply(k.MinOp, self.batch).value
                for op in body:
                    b.insert(self.func.block.detach_op(op))
                return nothing

            steps = (count - 1).apply(machine.QuotientOp, self.batch) + 1 if self.batch > 1 else count
            b.for_(steps.convert(i32).value, (), group)
            return [(position + count < end).value, (position + count).value]

        def chunk(_: Value, __: Sequence[Value]) -> list[Value]:
            operands = [_from_context(b, _TAKE), b.entry.args[1], chunks.value]
            number = Expr(b, *b.make(machine.CallbackOp, operands, [i64]))
            start = number * step + first
            end, more = (start + size).apply(k.MinOp, groups), (number >= 0).value
            self.owner = number.value if self.deterministic else self.owner

            def run() -> None:
                if len(counts) == 1:
                    row(start, end)
                else:
                    _delegating_loop(b, [start.value], lambda _, at: row(Expr(b, at[0]), end))
                for cache in self.caches.values() if self.deterministic else ():
                    cache.flush(b)
                if totals:
                    self.end_chunk(number, chunks, totals)

            b.if_(more, run)
            return [more]

        _delegating_loop(b, (), chunk)

    def total_for(self, op: machine.SumOp, known: dict[Value, Value]) -> Value:
        """The local in which the worker keeps the total of a sum. Floats are summed in f64."""
        b, type = self.b, op.value.type
        key = hoist(b, op.address, known), info(type).lanes
        if key not in self.totals:
            wide = with_lanes(f64, min(key[1], _TOTAL_LANES)) if is_float(type) else type
            (self.totals[key],) = b.make(k.LocalOp, (), [local_type(wide, 1)])
            b.set(self.totals[key], b.constant(0, i32), b.constant(0, wide))
        return self.totals[key]

    def reduced(self, local: Value) -> Value:
        """The total in a local, summed over its lanes."""
        b = self.b
        total = b.get(local, b.constant(0, i32))
        if not info(total.type).lanes:
            return total
        return b.make(simd.ReduceOp, [total], [with_lanes(total.type, 0)], {"kind": string_attr("add")})[0]

    def end_chunk(self, number: Expr, chunks: Expr, totals: dict[tuple[Value, int], Value]) -> None:
        """Hand in a chunk's totals, and zero them. The chunk that ends last adds all of them to memory."""
        b, own = self.b, [self.reduced(local) for local in totals.values()]
        for local in totals.values():
            b.set(local, b.constant(0, i32), b.constant(0, k.slots(local).element))
        after_arguments = _HEADER_WORDS + len(self.func.block.args)
        sums = b.if_(
            (chunks > 1).value,
            lambda: partial_sums.combine(self.func, self.word(after_arguments), number, chunks, own),
            lambda: own,
        )
        for ((address, _), local), total in zip(totals.items(), sums, strict=True):
            self.flush(address, total, self.terms[local])

    def flush(self, address: Value, total: Value, type: Attribute) -> None:
        """Add a total to an element of this type by one atomic, unless it is zero."""
        b, term = self.b, self.b.convert(total, type)

        def add() -> None:
            b.make(machine.AtomicOp, [address, term], [type], {"kind": string_attr("add")})

        b.if_(Expr(b, term).ne(0).value, add)

    def report(self, b: Builder, op: Op) -> tuple[()]:
        """Send the values of a check or a print to the host."""
        for slot, value in enumerate(reported(op)):
            b.set(self.report_words, b.constant(slot, i32), to_word(b, value))
        (words,) = b.make(machine.AddressOfOp, [self.report_words], [i64])
        stops = self.host.call(b, self.sites[op], words)
        if type(op) is k.PrintOp:
            b.if_(stops, lambda: exit_with_failure(b))
        return ()

    def check(self, b: Builder, op: k.CheckOp) -> tuple[()]:
        """Lower a check to a branch that reports the failure and stops the worker."""

        def fail() -> None:
            self.report(b, op)
            exit_with_failure(b)

        b.if_(b.op(k.NotOp, op.condition), fail)
        return ()


class Host:
    """How a worker calls the host. What every call needs is loaded once, where this is made."""

    def __init__(self, b: Builder) -> None:
        arguments, context = b.entry.args[:2]
        (reporter,) = b.make(machine.LoadOp, [(Expr(b, arguments) + 8 * _REPORTER).value], [i64], _INVARIANT)
        self._leading = _from_context(b, _REPORT), context, reporter

    def call(self, b: Builder, site: int, words: Value) -> Value:
        """Report, and give whether the launch is to stop. A negative site reports nothing."""
        operands = [*self._leading, b.constant(site, i64), words]
        return Expr(b, *b.make(machine.CallbackOp, operands, [i32])).ne(0).value


def _quotient(x: Expr, divisor: int) -> Expr:
    """`x // divisor`, for an `x` that is not negative."""
    return x >> divisor.bit_length() - 1 if divisor.bit_count() == 1 else x.apply(machine.QuotientOp, divisor)


def _delegating_loop(b: Builder, initial: Sequence[Value], body: LoopBody) -> None:
    """Add a loop of which each trip but the last runs a loop inside it, and so need not poll by itself."""
    b.loop(None, initial, body)
    cast(Op, b.block.last_op).attributes["delegates"] = UnitAttr()


def _from_context(b: Builder, word: int) -> Value:
    """Load one of the first words of the `WorkerContext`, which never change."""
    return b.make(machine.LoadOp, [(Expr(b, b.entry.args[1]) + 8 * word).value], [i64], _INVARIANT)[0]


def _buffered_add(b: Builder, operands: Sequence[Value]) -> Sequence[Value]:
    function, cache = _from_context(b, _BUFFERED_ADD), _from_context(b, _CACHE)
    return b.make(machine.CallbackOp, [function, cache, *operands], [f32])


def _shared_add(b: Builder, op: machine.SharedAddOp) -> tuple[()]:
    """Lower a `machine.shared_add` to a call of `scatter_add`, which takes its vectors on the stack."""

    def on_stack(values: Sequence[Value]) -> Value:
        (local,) = b.make(k.LocalOp, (), [local_type(values[0].type, len(values))])
        for slot, value in enumerate(values):
            b.set(local, b.constant(slot, i32), value)
        return b.make(machine.AddressOfOp, [local], [i64])[0]

    facts, terms = info(op.values[0].type), [b.convert(x, like(x.type, "f", 64)) for x in op.values]
    sizes = (b.constant(number, i64) for number in (max(facts.lanes, 1), len(terms), facts.size))
    leading = _from_context(b, _SCATTER_ADD), _from_context(b, _CACHE)
    b.make(machine.CallbackOp, [*leading, on_stack([op.address]), on_stack(terms), *sizes, op.origin])
    return ()


def _atomic(b: Builder, op: machine.AtomicOp) -> Sequence[Value] | None:
    """Make an atomic addition of f32 a `buffered_add` as thread 0: one thread's terms are never deferred."""
    if op.kind.data != "add" or op.output.type is not f32:
        return None
    return _buffered_add(b, [*op.inputs, b.constant(0, i64)])


def exit_with_failure(b: Builder) -> None:
    """Return from the worker with a status of 1, for failure."""
    b.make(machine.ExitOp, [b.constant(1, i32)])


def _add(b: Builder, total: Value, term: Value) -> tuple[()]:
    slot, type = b.constant(0, i32), k.slots(total).element
    if info(term.type).lanes > info(type).lanes:
        (term,) = b.make(simd.FoldOp, [term], [type])
    b.set(total, slot, b.op(k.AddOp, b.get(total, slot), b.convert(term, type)))
    return ()
