"""The vectorizer's state."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import VectorType

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Op, Value, producer, string_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.types import f32, i1, i32, i64, info, is_float, like, local_type, u64, with_lanes


class Strided(NamedTuple):
    """An integer that is `first + step * lane`, always or `only_if` a scalar condition holds."""

    first: Value
    step: int
    only_if: Value | None = None
    drift: Value | None = None
    """Where the condition fails, if it is known: a vector of i32, equal in lanes that keep the step."""


class Scattered(NamedTuple):
    """Addresses as a vector plus a scalar. Lanes outside `mask` have the address of one within it."""

    vector: Value
    scalar: Value
    mask: Value


class _Spill:
    """A vector on the stack, where each lane has an address. Booleans are bytes there."""

    def __init__(self, b: Builder, initial: Value) -> None:
        self._b, self._type = b, initial.type
        self._stored = like(initial.type, "u", 8) if info(initial.type).kind == "b" else initial.type
        (self._local,) = b.make(k.LocalOp, (), [local_type(self._stored, 1)])
        b.set(self._local, b.constant(0, i32), b.convert(initial, self._stored))
        self._start = Expr(b, b.make(machine.AddressOfOp, [self._local], [i64])[0])

    def _address(self, lane: Value) -> Value:
        return (self._start + Expr(self._b, lane).convert(i64) * info(self._stored).size).value

    def load(self, lane: Value) -> Value:
        (scalar,) = self._b.make(machine.LoadOp, [self._address(lane)], [with_lanes(self._stored, 0)])
        return self._b.convert(scalar, with_lanes(self._type, 0))

    def store(self, lane: Value, scalar: Value) -> None:
        self._b.make(
            machine.StoreOp, [self._address(lane), self._b.convert(scalar, with_lanes(self._stored, 0))]
        )

    def vector(self) -> Value:
        return self._b.convert(self._b.get(self._local, self._b.constant(0, i32)), self._type)


class Lanes:
    """The vectorizer's map from each old value to a new one: a scalar if it is uniform, or else a vector.

    `mask` says which lanes are running. Code is reached only if one is, so a uniform op needs no mask.
    """

    has_library = True
    """Whether functions may be called by their vector versions, which is not so within those."""
    has_gathers = False
    """Whether a masked gather of short records is one instruction."""

    def __init__(self, b: Builder, width: int, varying: set[Hashable], axis: int, long_rows: bool) -> None:
        self.b = b
        self.long_rows = long_rows
        self.axis = axis
        self.first_thread = b.thread_id(axis)
        """The index, along that last axis of the launch, of the thread in lane 0."""
        self.width = width
        self.varying = varying
        self.values: dict[Value, Value] = {}
        self.strided: dict[Value, Strided] = {}
        self.scattered: dict[Value, Scattered] = {}
        self.ramps: dict[Value, tuple[Expr, Expr]] = {}
        """For the addresses that are evenly spaced: that of lane 0, and the step."""
        self.computed: set[Value] = set()
        """The varying values that vary only with the thread's index, and not with what it has loaded."""
        self.counting: set[Value] = set()
        """The thread's index or a loop's counter, which does not wrap around between two lanes."""
        self.padded: set[Value] = set()
        """The addresses around which it is safe to read."""
        self.private: dict[Value, int] = {}
        """The addresses in a scratch copy, each with the number of scalars in an element of its array.

        There, zero may be added to the scalar that follows a record.
        """
        self.whole: dict[Value, Value] = {}
        """For some masks, a scalar that says whether all lanes are on."""
        self.mask = self.all_lanes = b.constant(1, with_lanes(i1, width))
        self.owners: dict[Value, Value] = {}
        """For each local, the mask of the threads that have it."""
        self.blended: set[Value] = set()
        """The locals in which only some lanes have been set, so that others hold what lay on the stack."""

    def start_group(self, first_thread: Value) -> None:
        """Set the mask for the group of threads that starts at `first_thread`, as far as the launch has any.

        With `long_rows`, a row's last group moves back to end with the row. Its idle lanes then stand on
        threads that have been run, and load what those did, so that loads need no mask.
        """
        extent, first = Expr(self.b, self.b.launch_dim(self.axis)), Expr(self.b, first_thread)
        remaining, lane = extent - first, self.iota()
        if self.long_rows:
            moved = first.apply(k.MinOp, (extent - self.width).apply(k.MaxOp, 0))
            in_row = where(lane < Expr(self.b, self.widen(extent.value)), lane, -1)  # the same for all groups
            self.first_thread = moved.value
            self.mask = (in_row >= Expr(self.b, self.widen((first - moved).value))).value
        else:
            self.first_thread = first_thread
            self.mask = (lane < Expr(self.b, self.widen(remaining.value))).value
        self.whole[self.mask] = (remaining >= self.width).value

    def restart(self, values: dict[Value, Value]) -> None:
        """Go on with only these values, and no facts about them, since other threads have taken the lanes."""
        self.values = values
        for facts in (self.strided, self.scattered, self.ramps, self.computed):
            facts.clear()

    def forget(self, values: Sequence[Value]) -> None:
        """Drop the facts about some old values, since their ops are to be vectorized again."""
        for value in values:
            self.strided.pop(value, None)
            self.scattered.pop(value, None)
            self.ramps.pop(value, None)
        self.computed.difference_update(values)

    def source(self, old: Value) -> Op | None:
        """The op that made a value, if its operands have new values too. After a `restart` they may not."""
        op = producer(old)
        return op if op is not None and all(operand in self.values for operand in op.inputs) else None

    def new(self, old: Sequence[Value]) -> list[Value]:
        return [self.values[value] for value in old]

    def widen(self, value: Value) -> Value:
        """A new value as a vector: a scalar is broadcast to all lanes."""
        if info(value.type).lanes:
            return value
        type, number = with_lanes(value.type, self.width), k.constant_value(value)
        return (
            self.b.make(simd.SplatOp, [value], [type])[0] if number is None else self.b.constant(number, type)
        )

    def vector(self, old: Value) -> Expr:
        """The new value of an old one, as a vector."""
        return Expr(self.b, self.widen(self.values[old]))

    def masked(self, vector: Value) -> Value:
        """The vector with zeros in the idle lanes."""
        source = producer(vector)
        if type(source) is k.ConvertOp and source.operand.type is with_lanes(f32, self.width):
            return self.b.convert(self.masked(source.operand), vector.type)  # while it is narrow
        return where(Expr(self.b, self.mask), Expr(self.b, vector), 0).value

    def zero_idle(self, vector: Value) -> Value:
        """The vector with zeros in its idle lanes if it has floats. Some CPUs are slow at subnormal junk."""
        return self.masked(vector) if is_float(vector.type) else vector

    def iota(self) -> Expr:
        return Expr(self.b, self.b.make(simd.IotaOp, (), [with_lanes(i32, self.width)])[0])

    def reduce(self, kind: str, vector: Value) -> Value:
        return self.b.make(
            simd.ReduceOp, [vector], [with_lanes(vector.type, 0)], {"kind": string_attr(kind)}
        )[0]

    def all_running(self) -> Value:
        """A scalar that says whether every lane of the mask is on."""
        return self.whole.get(self.mask) or self.reduce("all", self.mask)

    def extract(self, value: Value, lane: Value) -> Value:
        """One lane of a new value. A scalar is the same in all lanes."""
        if not info(value.type).lanes:
            return value
        return self.b.make(simd.ExtractOp, [value, lane], [with_lanes(value.type, 0)])[0]

    def first_running(self, value: Value) -> Value:
        """A new value as a scalar, if all running lanes are known to agree."""
        if not info(value.type).lanes:
            return value
        (filled,) = self.b.make(simd.FillOp, [value, self.mask], [value.type])
        return self.extract(filled, self.b.constant(0, i32))

    def insert(self, vector: Value, lane: Value, scalar: Value) -> Value:
        return self.b.make(simd.InsertOp, [vector, lane, scalar], [vector.type])[0]

    def zeros(self, like: Sequence[Value]) -> list[Value]:
        return [self.b.constant(0, with_lanes(value.type, self.width)) for value in like]

    def bits(self, mask: Value) -> Expr:
        """A mask as an integer, with lane 0 in its lowest bit."""
        return Expr(self.b, self.b.make(simd.BitsOp, [mask], [u64])[0])

    def lowest(self, bits: Expr) -> Value:
        """The first lane that is on in the `bits` of a mask."""
        return self.b.make(simd.LowestOp, [bits.value], [i32])[0]

    def lane_by_lane(
        self,
        operands: Sequence[Value],
        outputs: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """Run `body` for each running lane in turn, with its number and its scalars of some new `operands`.

        It gives a scalar for each of some old `outputs`. Both ways lead over the stack, since LLVM
        would spill a whole vector in each trip to reach one lane.
        """
        b = self.b
        given = [_Spill(b, x) if isinstance(x.type, VectorType) else x for x in operands]
        results = [_Spill(b, zero) for zero in self.zeros(outputs)]

        def run(lane: Value) -> None:
            scalars = [x.load(lane) if isinstance(x, _Spill) else x for x in given]
            for result, scalar in zip(results, body(lane, scalars), strict=True):
                result.store(lane, scalar)

        def trip(number: Value, waiting: Sequence[Value]) -> list[Value]:
            bits = Expr(b, waiting[0])
            run(self.lowest(bits))
            bits &= bits - 1
            return [bits.ne(0).value, bits.value]

        b.loop(b.constant(self.width, i32), [self.bits(self.mask).value], trip)
        return [result.vector() for result in results]

    def ramp_of(self, address: Value) -> tuple[Expr, Expr] | None:
        """The entry in `ramps` of an old address, if all lanes are likely to be running here."""
        return self.ramps.get(address) if self.long_rows and self.mask in self.whole else None

    def stride_of(self, old: Value) -> Strided | None:
        """An old value as an affine function of the lane number, if known. A uniform one has a step of 0."""
        return self.strided.get(old) if old in self.varying else Strided(self.values[old], 0)
