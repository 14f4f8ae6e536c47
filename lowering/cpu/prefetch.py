"""Software prefetching of the rows that the next group of threads will use.

A group that works on several rows at once goes through memory in an order that the hardware cannot foresee.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Value, integer_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import ThreadPass, hoist, hoistable
from kerngrad.dialects.types import i32, i64
from kerngrad.lowering.cpu.lanes import Lanes
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.cost import frequencies

_LINE = 64
_LONGEST_ROW = 1024
"""The hardware keeps up with longer rows by itself."""
_FEWEST_BYTES = 32
_MOST_ARRAYS = 16


@dataclass(frozen=True)
class PrefetchRows(ThreadPass):
    """Start the body by prefetching the next rows of each array in which a thread has a row of its own.

    That is a row for each lane, or for each thread that `unroll-and-jam` has joined. `vectorize` expands the
    op. A row is left alone if the thread seems to use less than half of it. A loop that walks along
    long records prefetches a share in each trip instead.

                                                 kernel.prefetch %x[%i] {rows = 1, most = 256}
        kernel.loop %j < %n {              ->    kernel.loop %j < %n {
          %v = kernel.load %x[%i, %j]              %v = kernel.load %x[%i, %j]
    """

    name = "prefetch-rows"

    long_rows: bool = False
    """Whether launches are expected to be large. If not, nothing changes."""

    def run(self, func: k.FuncOp) -> None:
        if not self.long_rows or all(k.layout(array).rank < 2 for array in func.arrays):
            return
        accesses, fixed = Accesses(func), hoistable(func, lambda op: op.EFFECTS.pure)
        heights = {func.lane_axis: 1}
        if func.jam:
            axis, factor = (each.value.data for each in func.jam)
            heights[axis] = factor
        used: Counter[tuple[Value, int, tuple[Value, ...]]] = Counter()
        walking: dict[tuple[Value, int, tuple[Value, ...]], k.AccessOp] = {}
        for op, times in frequencies(func.block):
            if not isinstance(op, k.AccessOp) or k.function_around(op) or _is_private(op):
                continue
            for position, index in enumerate(op.indices[: k.layout(op.array).rank - 1]):
                terms = accesses.linear(index).terms
                if axes := [axis for axis in heights if terms.get(axis) == 1]:
                    if fixed.issuperset(op.indices[:position]):
                        size = times * k.layout(op.array).block_bytes(len(op.indices))
                        used[row := (op.array, axes[0], op.indices[:position])] += size
                        if axes[0] == func.lane_axis and _walks_records(accesses, op, position):
                            walking.setdefault(row, op)
                    break
        # The row of a jammed thread is one that the lanes, and the groups beside them, use up together.
        sizes = Counter(
            {row: size if row[1] == func.lane_axis else _LONGEST_ROW for row, size in used.items()}
        )
        b, known = Builder(func.block, func.location), dict[Value, Value]((x, x) for x in func.block.args)
        b.anchor = func.block.first_op
        for (array, axis, outer), size in sizes.most_common(_MOST_ARRAYS):
            if access := walking.get((array, axis, outer)):
                _prefetch_share(func, access)
            elif size >= _FEWEST_BYTES:
                indices = [*(hoist(b, index, known) for index in outer), b.thread_id(axis)]
                numbers = dict(index_count=len(indices), rows=heights[axis], most=min(2 * size, _LONGEST_ROW))
                b.make(k.PrefetchOp, [array, *indices], (), {x: integer_attr(n) for x, n in numbers.items()})


def _walks_records(accesses: Accesses, op: k.AccessOp, position: int) -> bool:
    """Whether each trip of one loop takes the next of the long records in a row at index `position`."""
    layout, loop = k.layout(op.array), op.parent_op()
    if type(loop) is not k.LoopOp or loop.lanes or loop.parent_op() is not accesses.func:
        return False
    if not position + 2 == layout.rank == len(op.indices) or (layout.strides[position + 1] or 0) <= 8:
        return False
    terms = accesses.linear(op.indices[-1]).terms
    moving = {atom: abs(weight) for atom, weight in terms.items() if atom not in accesses.invariant}
    return moving == {loop.block.args[0]: 1} and loop.count in accesses.invariant


def _prefetch_share(func: k.FuncOp, access: k.AccessOp) -> None:
    """Have each trip prefetch its share. All of them at once would stall the core until most had come."""
    b = Builder(func.block, access.location)
    b.block, b.anchor = access.parent_block() or func.block, access
    numbers = dict(index_count=len(access.indices), rows=1, most=_LONGEST_ROW)
    b.make(
        k.PrefetchOp, [access.array, *access.indices], (), {x: integer_attr(n) for x, n in numbers.items()}
    )


def _is_private(op: k.AccessOp) -> bool:
    """Whether an access may go to a worker's copy, and not to the array."""
    in_place = k.AccumulationPlan.COLORED, k.AccumulationPlan.OWNED
    return type(op) is k.AccumulateOp and op.plan not in in_place


def prefetch(v: Lanes, op: k.PrefetchOp) -> Sequence[Value]:
    """Vectorize a `kernel.prefetch`, as a loop over the cache lines of the rows that follow the group's."""
    b, array, zero = v.b, v.values[op.array], v.b.constant(0, i32)
    layout, indices = k.layout(array), [v.extract(index, zero) for index in v.new(op.indices)]
    share = indices.pop() if len(indices) == layout.rank else None
    (*outer, row), rest = indices, [zero] * (layout.rank - len(indices))
    start, following = (
        Expr(b, b.indexed(k.AddressOp, array, [*outer, index, *rest], types=[i64])[0])
        for index in (row, (Expr(b, row) + 1).value)
    )
    stride = following - start
    if share is not None:
        nbytes = v.width * layout.block_bytes(layout.rank)
        first = start + stride * v.width + Expr(b, share).convert(i64) * nbytes
        for offset in range(0, min(nbytes, _LONGEST_ROW), _LINE):
            b.make(machine.PrefetchOp, [(first + offset).value])
        return ()
    size = stride * op.integer("rows") * (v.width if op.indices[-1] in v.varying else 1)

    def one_line(number: Value, nothing: Sequence[Value]) -> Sequence[Value]:
        b.make(machine.PrefetchOp, [(start + size + Expr(b, number) * _LINE).value])
        return nothing

    lines = where(stride <= op.integer("most"), (size + _LINE - 1) >> _LINE.bit_length() - 1, 0)
    return b.for_(lines.value, (), one_line)


def prefetch_lanes(v: Lanes, address: Value) -> None:
    """Prefetch each lane's element for an atomic, since the cache misses of atomics do not overlap."""

    def one_lane(lane: Value, own: Sequence[Value]) -> Sequence[Value]:
        return v.b.make(machine.PrefetchOp, own, (), {"write": UnitAttr()})

    if v.mask in v.whole:  # Otherwise few lanes may be running.
        v.lane_by_lane([v.values[address]], (), one_lane)
