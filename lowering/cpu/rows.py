"""Software caches for threads that walk along rows of their own, as in `x[i, j]` in a loop over `j`.

Lanes then lie far apart, and to move four scalars for each costs about as much as to move one. So the
vectorizer keeps lines of four columns on the stack, with a vector for each column. A line is fetched when
an access misses it. What was stored goes to memory when the line is replaced, or when the threads end.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import NamedTuple, cast

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Op, Value, integer_attr, producer, walk
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import i32, i64, info, local_type, with_lanes
from kerngrad.lowering.call_graph import runners
from kerngrad.lowering.cpu.addressing import along_ramp
from kerngrad.lowering.cpu.lanes import Lanes
from kerngrad.passes.analysis.cost import frequencies

_COLUMNS = 4
_READ_BYTES, _WRITTEN_BYTES = 8192, 2048
"""The size of a cache. One that is written is smaller, as all of it is searched when the threads end."""
_FEWEST_ACCESSES = 8
"""The fewest accesses, weighted by how often they run, for which a row gets a cache."""
_MOST_SITES = 16
"""The most cached accesses in a kernel. Each adds the code of a gather or a scatter, and compile time."""
_EMPTY = -(2**63)
"""The tag of a line that holds nothing."""

Addends = list[tuple[type[k.ElementwiseOp], Value]]


class Row(NamedTuple):
    """An array, and the part of each index that differs between lanes, if any. No loop changes those."""

    array: Value
    parts: tuple[Value | None, ...]


class RowAccess(NamedTuple):
    """An access to one scalar of a row."""

    op: Op
    address: k.AddressOp
    addends: Addends
    """The uniform terms of the last index, each with the op that joins it to the others."""


class RowPlan(NamedTuple):
    """The accesses that go through the cache of one row, and the ops that bypass it."""

    sites: list[RowAccess]
    bypassing: set[Op]
    """The top-level ops that reach written memory in other ways. The cache is flushed before each."""


def plan_rows(func: k.FuncOp, varying: set[Hashable]) -> dict[Row, RowPlan]:
    """The rows that are worth a cache."""
    times, groups = dict(frequencies(func.block)), func.alias_groups()
    rows: dict[Row, list[RowAccess]] = defaultdict(list)
    users: dict[int, set[Op]] = defaultdict(set)
    for address in walk(func.block):
        if type(address) is k.AddressOp:
            uses = [cast(Op, use.operation) for use in address.output.uses]
            users[groups[address.array]].update(uses)
            if found := _locate(address, varying):
                rows[found[0]] += [
                    RowAccess(op, address, found[1])
                    for op in uses
                    if _moves_scalar(op, address) and not any(map(_has_own_lanes, _around(op)))
                ]
    gains = {row: sum(times[site.op] for site in sites if _walks(site)) for row, sites in rows.items()}
    plans, room = {}, _MOST_SITES
    for row in sorted(rows, key=gains.__getitem__, reverse=True):
        if gains[row] < _FEWEST_ACCESSES or len(rows[row]) > room:
            continue
        own, all_users = {site.op for site in rows[row]}, users[groups[row.array]]
        written = any(op.EFFECTS.writes or not op.EFFECTS.reads for op in all_users)  # or it escapes
        others = all_users - own if written else set()
        bypassing = set[Op]().union(*map(runners, others))
        direct = all(isinstance(op, machine.MemoryOp) for op in others)
        if direct and bypassing.isdisjoint(map(k.outermost, own)):
            plans[row], room = RowPlan(rows[row], bypassing), room - len(own)
    return plans


def _has_own_lanes(op: Op) -> bool:
    return type(op) is k.FunctionOp or (type(op) is k.LoopOp and op.lanes is not None)


def _moves_scalar(op: Op, address: k.AddressOp) -> bool:
    """Whether `op` loads or stores just one scalar at `address`, in an array with a contiguous last axis."""
    layout, moved = k.layout(address.array), (*op.inputs[1:], *op.outputs)
    if type(op) not in (machine.LoadOp, machine.StoreOp) or len(moved) != 1 or moved[0] is address.output:
        return False
    return moved[0].type is layout.element and info(layout.element).size == layout.strides[-1]


def _locate(address: k.AddressOp, varying: set[Hashable]) -> tuple[Row, Addends] | None:
    """The row that an address lies in and the uniform terms of its last index, if it suits a cache."""
    layout = k.layout(address.array)
    if address.output not in varying or len(address.indices) < len(layout.shape):
        return None
    if not layout.padded or layout.overlapping:  # A line may reach past either end of the array.
        return None
    *outer, last = address.indices
    if info(last.type).bits < 32:  # It might wrap around in the middle of a line.
        return None
    addends: Addends = []
    while last in varying and isinstance(op := producer(last), k.AddOp | k.SubOp):
        rest, term = op.inputs[::-1] if type(op) is k.AddOp and op.lhs not in varying else op.inputs
        if term in varying:
            break
        last = rest
        addends.append((type(op), term))
    parts = tuple(index if index in varying else None for index in (*outer, last))
    if last not in varying:
        addends.append((k.AddOp, last))
    elif type(producer(last)) not in (k.MulOp, machine.LoadOp):
        return None  # Unlike `i * n` or `start[i]`, it probably makes neighbours of the lanes.
    if any(_changes(part, loop) for part in parts if part for loop in _loops_around(address)[-1:]):
        return None
    return Row(address.array, parts), addends


def _around(op: Op) -> list[Op]:
    """The ops that hold this one, from the innermost."""
    found = []
    while type(op := cast(Op, op.parent_op())) is not k.FuncOp:
        found.append(op)
    return found


def _loops_around(op: Op) -> list[Op]:
    return [outer for outer in _around(op) if type(outer) is k.LoopOp]


def _walks(site: RowAccess) -> bool:
    """Whether an access is likely to stay in its line, since its loop changes no index but the last."""
    loops = _loops_around(site.op)
    return bool(loops) and not any(_changes(index, loops[0]) for index in site.address.indices[:-1])


def _changes(value: Value, loop: Op) -> bool:
    """Whether a value may differ from one trip of `loop` to the next, and so is not loop-invariant."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if loop.is_ancestor(value.owner) and value.owner is not loop:
            if (op := producer(value)) is None or not op.EFFECTS.pure:
                return True
            pending += [operand for operand in op.inputs if operand not in seen]
            seen.update(op.inputs)
    return False


class RowCache:
    """A direct-mapped write-back cache. A line's tag is its place in the row, the same for all lanes."""

    def __init__(self, v: Lanes, row: Row, plan: RowPlan, position: int) -> None:
        """Make an empty cache. `position` is that of the row's array among the kernel's."""
        self.v, self.b, self._row = v, v.b, row
        self.bypassing = plan.bypassing
        self._sites = {site.op: site for site in plan.sites}
        self._reads = any(type(op) is machine.LoadOp for op in self._sites)
        self.writes = any(type(op) is machine.StoreOp for op in self._sites)
        self._diverges = any(outer in v.varying for op in self._sites for outer in _around(op))
        self._vector = with_lanes(k.layout(row.array).element, v.width)
        self._size = info(self._vector).size
        self._mark = {"row_of": integer_attr(position)}
        """The attribute by which `remarks.py` recognizes the cache's accesses."""
        room = _WRITTEN_BYTES if self.writes else _READ_BYTES
        self._lines = min(max(room // (_COLUMNS * self._size * v.width), 1), 32)
        self._latest: tuple[tuple[object, ...], Value] | None = None
        """What the last lookup was for, and its slot."""
        self._is_empty = True

        def local(type: Attribute, size: int) -> Value:
            return self.b.make(k.LocalOp, (), [local_type(type, size * self._lines)])[0]

        self._tags = local(i64, 1)
        self._columns = local(self._vector, _COLUMNS)
        self._fetched = local(v.mask.type, 1)
        """The lanes that have reached each line. Only those are known to have an address."""
        self._starts = local(with_lanes(i64, v.width), 1)
        self._stored = local(v.mask.type, _COLUMNS)
        self._each(self._lines, self._drop)

    def access(self, op: Op) -> Sequence[Value]:
        """Build one of the row's loads or stores as an access to the cache, and give what it loads."""
        v, b, site = self.v, self.b, self._sites[op]
        key = site.address, b.block, v.mask
        if self._latest is None or self._latest[0] != key:
            self._latest, self._is_empty = (key, self._look_up(site)), False
        slot = self._latest[1]
        if type(op) is machine.LoadOp:
            (column,) = b.make(k.GetOp, [self._columns, slot], [self._vector], self._mark)
            return [v.zero_idle(column) if self._diverges else column]
        value, stored = v.vector(op.inputs[1]).value, v.mask
        if self._diverges:
            value = b.select(v.mask, value, b.get(self._columns, slot))
            stored = b.op(k.OrOp, v.mask, b.get(self._stored, slot))
        b.make(k.SetOp, [self._columns, slot, value], (), self._mark)
        b.set(self._stored, slot, stored)
        return ()

    def flush(self) -> None:
        """Empty the cache. This may not stand in a loop or a branch."""

        def evict(line: Expr) -> None:
            if self.writes:
                self._write_back(line)
            self._drop(line)

        if not self._is_empty:
            self._each(self._lines, evict)
        self._latest, self._is_empty = None, True

    def _drop(self, line: Expr) -> None:
        self.b.set(self._tags, line.value, self.b.constant(_EMPTY, i64))

    def _each(self, count: int, body: Callable[[Expr], object]) -> None:
        def trip(number: Value, nothing: Sequence[Value]) -> Sequence[Value]:
            body(Expr(self.b, number))
            return nothing

        self.b.for_(self.b.constant(count, i32), (), trip)

    def _look_up(self, site: RowAccess) -> Value:
        """Bring the scalar's line in, and give the slot of its column."""
        v, b = self.v, self.b
        place = self._place(site)
        slot = place.convert(i32) & (self._lines * _COLUMNS - 1)
        tag, line = place >> 2, slot >> 2

        def replace() -> None:
            if self.writes:
                self._write_back(line)
                for column in range(_COLUMNS):
                    b.set(self._stored, (line * _COLUMNS + column).value, b.constant(0, v.mask.type))
            b.set(self._tags, line.value, tag.value)
            if self._diverges:
                b.set(self._fetched, line.value, b.constant(0, v.mask.type))
            else:
                self._fetch(site, line, place & (_COLUMNS - 1), v.all_lanes)

        b.if_(tag.ne(Expr(b, b.get(self._tags, line.value))).value, replace)
        if self._diverges:
            fetched = Expr(b, b.get(self._fetched, line.value))
            new = (Expr(b, v.mask) & ~fetched).value

            def admit() -> None:
                self._fetch(site, line, place & (_COLUMNS - 1), new)
                b.set(self._fetched, line.value, b.op(k.OrOp, fetched.value, new))

            b.if_(v.reduce("any", new), admit)
        return slot.value

    def _place(self, site: RowAccess) -> Expr:
        """How many scalars the uniform parts of the indices lead from the start of the row."""
        v, b, indices = self.v, self.b, site.address.indices
        zero, last = b.constant(0, i32), b.constant(0, indices[-1].type)
        for op, term in site.addends:
            last = b.op(op, last, v.values[term])
        outer = [
            zero if part else v.values[i] for i, part in zip(indices[:-1], self._row.parts, strict=False)
        ]
        here, origin = (
            Expr(b, b.indexed(k.AddressOp, v.values[self._row.array], each, types=[i64])[0])
            for each in ([*outer, zero], [zero] * len(indices))
        )
        return ((here - origin) >> (self._size.bit_length() - 1)) + Expr(b, last).convert(i64)

    def _fetch(self, site: RowAccess, line: Expr, column: Expr, lanes: Value) -> None:
        """Fill a line for the given `lanes`. The access at `site` is to this `column` of it."""
        v, b, known = self.v, self.b, self.v.scattered[site.address.output]
        if known.mask is v.mask:  # Idle lanes have the address of a running one.
            vector, scalar, mask = known.vector, Expr(b, known.scalar) - column * self._size, v.all_lanes
        else:
            vector, scalar, mask = v.values[site.address.output], -column * self._size, v.mask
        starts = b.op(k.AddOp, vector, v.widen(scalar.value))

        def put(local: Value, slot: Expr, value: Value) -> None:
            blended = value if lanes is v.all_lanes else b.select(lanes, value, b.get(local, slot.value))
            b.set(local, slot.value, blended)

        if self.writes:
            put(self._starts, line, starts)
        if self._reads:
            types = [self._vector] * _COLUMNS
            if ramp := v.ramp_of(site.address.output):
                loaded = along_ramp(
                    v, (ramp[0] - column * self._size, ramp[1]), starts, simd.LoadOp, (), types
                )
            else:
                loaded = b.make(simd.LoadOp, [starts, mask], types, self._mark)
            for n, value in enumerate(loaded):
                put(self._columns, line * _COLUMNS + n, value)

    def _write_back(self, line: Expr) -> None:
        """Write a line to memory: only what was stored in it, since the rest may be another thread's."""
        v, b, slots = self.v, self.b, [(line * _COLUMNS + n).value for n in range(_COLUMNS)]

        def whole() -> None:
            columns = [b.get(self._columns, slot) for slot in slots]
            b.make(simd.StoreOp, [b.get(self._starts, line.value), v.all_lanes, *columns])

        def one(column: Expr) -> None:
            slot, shift = (line * _COLUMNS + column).value, v.widen((column.convert(i64) * self._size).value)
            stored, addresses = (
                b.get(self._stored, slot),
                b.op(k.AddOp, b.get(self._starts, line.value), shift),
            )
            operands = [addresses, stored, b.get(self._columns, slot)]
            b.if_(v.reduce("any", stored), lambda: b.make(simd.StoreOp, operands))

        def write() -> None:
            stored = reduce(partial(b.op, k.AndOp), [b.get(self._stored, slot) for slot in slots])
            b.if_(v.reduce("all", stored), whole, lambda: self._each(_COLUMNS, one))

        b.if_(Expr(b, b.get(self._tags, line.value)).ne(_EMPTY).value, write)
