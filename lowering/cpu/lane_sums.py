"""A write-back cache of sums that have not been reduced over the lanes yet.

All lanes often add to one element, as in the gradient of a parameter that a loop selects. Reducing them each
time takes a long chain of shuffles. The cache keeps a vector of partial sums for each element that it holds,
and reduces that only when the line is replaced, or has taken so many terms that it would lose accuracy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import simd
from kerngrad.dialects.base import Value, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.interfaces import SCALAR_CPU, Stage, Stages
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import f32, f64, i32, i64, info, local_type, with_lanes

_MOST_TERMS = 128
_MOST_LINES, _BYTES = 128, 16 << 10
"""The size of the cache for one shape of record."""
_MOST_SCALARS = 16
_MOST_SITES = 32


@dataclass(frozen=True)
class CacheLaneSums(KernelPass):
    """Mark the sums over lanes that may wait in a worker's cache, which `map-to-workers` builds.

    It takes what `vectorize` gives. Those that go to a private copy may, since nothing reads that before the
    launch ends. A launch must be large to pay for emptying the cache.

        simd.add_totals %in_copy, %v    ->    simd.add_totals %in_copy, %v {cached}
    """

    name = "cache-lane-sums"
    STAGES: ClassVar[Stages] = SCALAR_CPU | {Stage.SIMD}

    long_rows: bool = False
    """Whether launches are expected to be large. If not, nothing changes."""

    def run(self, func: k.FuncOp) -> None:
        sums = [op for op in walk(func.block) if type(op) is simd.AddTotalsOp] if self.long_rows else []
        # A tile has summed its terms in registers already.
        for op in sums if len(sums) <= _MOST_SITES and not func.jam else ():
            offset = producer(op.address)
            is_private = offset and any(type(producer(x)) is k.ScratchOp for x in offset.inputs)
            if is_private and len(op.values) <= _MOST_SCALARS:
                op.attributes["cached"] = UnitAttr()


class LaneSums:
    """The direct-mapped cache for records of one shape. A line's tag is its address, or 0 if it is empty."""

    def __init__(self, b: Builder, vector: Attribute, length: int) -> None:
        """Make an empty cache for records of `length` scalars, each with a `vector` of partial sums."""
        self._length = length
        fitting = _BYTES // (length * info(vector).lanes * info(vector).size)
        self._lines = min(1 << max(fitting, 1).bit_length() - 1, _MOST_LINES)
        self._tags, self._counts, self._sums = (
            b.make(k.LocalOp, (), [local_type(type, size * self._lines)])[0]
            for type, size in ((i64, 1), (i32, 1), (vector, length))
        )
        self._each_line(b, lambda line: b.set(self._tags, line.value, b.constant(0, i64)))

    @staticmethod
    def shape_of(op: simd.AddTotalsOp, register: int) -> tuple[Attribute, int]:
        """The vector of partial sums and the length of the records, for the cache that takes an addition."""
        terms = [_narrowed(value) for value in op.values]
        element = f32 if all(info(term.type).bits == 32 for term in terms) else f64
        lanes = min(info(terms[0].type).lanes, max(register * 32 // info(element).bits, 4))
        return with_lanes(element, lanes), len(terms)

    def add(self, b: Builder, op: simd.AddTotalsOp) -> tuple[()]:
        """Add the terms of an op to their line, or put them in its place."""
        address, vector = Expr(b, op.address), k.slots(self._sums).element
        terms = [_folded(b, value, vector) for value in op.values]
        line = (address >> 2 + (self._length & -self._length).bit_length()).convert(i32) & self._lines - 1
        count, slots = Expr(b, b.get(self._counts, line.value)), self._slots(line)

        def hit() -> None:
            b.set(self._counts, line.value, (count + 1).value)
            for slot, term in zip(slots, terms, strict=True):
                b.set(self._sums, slot, b.op(k.AddOp, b.get(self._sums, slot), term))

        def miss() -> None:
            self._write_back(line)
            b.set(self._tags, line.value, address.value)
            b.set(self._counts, line.value, count.lift(1).value)
            for slot, term in zip(slots, terms, strict=True):
                b.set(self._sums, slot, term)

        b.if_((address.eq(Expr(b, b.get(self._tags, line.value))) & (count < _MOST_TERMS)).value, hit, miss)
        return ()

    def flush(self, b: Builder) -> None:
        """Write all lines back, and empty the cache."""

        def evict(line: Expr) -> None:
            self._write_back(line)
            b.set(self._tags, line.value, b.constant(0, i64))

        self._each_line(b, evict)

    def _slots(self, line: Expr) -> list[Value]:
        return [(line * self._length + n).value for n in range(self._length)]

    def _write_back(self, line: Expr) -> None:
        b = line.builder
        tag = b.get(self._tags, line.value)

        def write() -> None:
            sums = [b.get(self._sums, slot) for slot in self._slots(line)]
            wide = with_lanes(f64, info(sums[0].type).lanes)
            b.make(simd.AddTotalsOp, [tag, *(b.convert(each, wide) for each in sums)])

        b.if_(Expr(b, tag).ne(0).value, write)

    def _each_line(self, b: Builder, body: Callable[[Expr], None]) -> None:
        def trip(line: Value, nothing: Sequence[Value]) -> Sequence[Value]:
            body(Expr(b, line))
            return nothing

        b.for_(b.constant(self._lines, i32), (), trip)


def _narrowed(value: Value) -> Value:
    """The f32 vector that a value was widened from, or else the value itself."""
    source = producer(value)
    is_widened = type(source) is k.ConvertOp and with_lanes(source.operand.type, 0) is f32
    return source.inputs[0] if source and is_widened else value


def _folded(b: Builder, value: Value, vector: Attribute) -> Value:
    """A term as a vector of this type, with the sum of its parts if it is longer."""
    value = _narrowed(value) if info(vector).bits == 32 else value
    return value if value.type is vector else b.make(simd.FoldOp, [value], [vector])[0]
