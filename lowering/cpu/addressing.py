"""How the vectorizer accesses memory: the shapes that addresses have across lanes, and what each allows.

Addresses that follow one another move as whole vectors. Those that usually do, such as `(i + 1) % n`, are
tested when the code runs. Records that are evenly spaced get their addresses by scalar additions. Any others
are a vector that neighbouring accesses share, plus a scalar.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import cast

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Op, Value, integer_attr, producer
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import copy_op
from kerngrad.dialects.types import i32, i64, info, with_lanes
from kerngrad.lowering.cpu.lanes import Lanes, Scattered, Strided
from kerngrad.lowering.llvm import gathers
from kerngrad.protocol.layout import PADDING

_RUN, _MOST_BREAKS = 4, 4
"""The lanes that a run of contiguous records must have on average, and the most breaks between runs."""
_SCALAR: dict[type[Op], type[Op]] = {
    simd.LoadOp: machine.LoadOp,
    simd.StoreOp: machine.StoreOp,
    simd.AddToOp: machine.AddToOp,
}
_NEARBY = 1024
"""The largest constant that is split off an index. A larger one might make it wrap around."""


def elementwise(v: Lanes, op: k.ElementwiseOp) -> Sequence[Value]:
    """Widen an element-wise op, and track the shape that an integer result has across the lanes."""
    operands = [v.widen(v.values[value]) for value in op.inputs]
    if type(op) is k.SelectOp:
        operands[0] = v.values[op.condition]
    if op.output.type in (i32, i64):
        _track_stride(v, op)
        _track_scattered(v, op)
    return [v.b.op(type(op), *operands, type=with_lanes(op.output.type, v.width))]


def _track_stride(v: Lanes, op: Op) -> None:
    """Record that the result of `op` is affine in the lane number, if that follows from its operands."""
    known = [stride for value in op.inputs if (stride := v.stride_of(value))]
    if len(known) < len(op.inputs):
        return
    if type(op) is k.AddOp:
        step = known[0].step + known[1].step
    elif type(op) is k.SubOp:
        step = known[0].step - known[1].step
    elif type(op) is k.MulOp and (factor := k.constant_value(op.rhs)) is not None:
        step = known[0].step * int(factor)
    elif type(op) is k.ConvertOp and op.operand in v.counting:
        step = known[0].step  # Any other integer may wrap between two lanes, which a wider type would not do.
    else:
        return
    (first,) = copy_op(v.b, op, [stride.first for stride in known])
    v.strided[op.output] = Strided(first, step, _all_of(v, known), _drift(known))


def _drift(strides: Sequence[Strided]) -> Value | None:
    """The drift of a linear function of some integers, if only one of them differs between lanes."""
    moving = [stride for stride in strides if stride.step or stride.only_if]
    return moving[0].drift if len(moving) == 1 else None


def _all_of(v: Lanes, strides: Sequence[Strided]) -> Value | None:
    """The conjunction of the conditions under which the `strides` hold, or None if they always do."""
    result = None
    for stride in strides:
        if stride.only_if is not None:
            result = stride.only_if if result is None else v.b.op(k.AndOp, result, stride.only_if)
    return result


def _track_scattered(v: Lanes, op: k.ElementwiseOp) -> None:
    """Track an address as a vector plus a scalar through a sum or a product with a uniform value.

    The address in a scratch copy is such a multiple of the array's own, plus an origin.
    """
    for address, other in (op.inputs, op.inputs[::-1]) if type(op) in (k.AddOp, k.MulOp) else ():
        if (known := v.scattered.get(address)) and other not in v.varying:
            vector = v.b.op(type(op), known.vector, v.widen(v.values[other]))
            scalar = known.scalar if type(op) is k.AddOp else v.b.op(k.MulOp, known.scalar, v.values[other])
            v.scattered[op.output] = Scattered(vector, scalar, known.mask)
            if type(scratch := producer(other)) is k.ScratchOp:
                v.private[op.output] = prod(extent or 1 for extent in k.layout(scratch.array).shape)


def thread_id(v: Lanes, op: k.ThreadIdOp) -> Sequence[Value]:
    """Widen the thread's index along the lanes' axis, which has a stride of 1."""
    first = v.first_thread
    v.strided[op.output] = Strided(first, 1)
    v.counting.add(op.output)
    return [(v.iota() + Expr(v.b, v.widen(first))).value]


def address(v: Lanes, op: k.AddressOp) -> Sequence[Value]:
    """Widen an address. Record it as a vector plus a scalar, and also its stride if it has one."""
    b, array, wide = v.b, v.values[op.array], [with_lanes(i64, v.width)]

    def at(indices: Sequence[Value]) -> Expr:
        return Expr(b, b.indexed(k.AddressOp, array, indices, types=[i64])[0])

    axes = list(zip(op.indices, k.layout(array).strides, strict=False))
    known = [v.stride_of(index) or (stride and _speculate_stride(v, index)) for index, stride in axes]
    if all(each and (stride or not each.step) for each, (_, stride) in zip(known, axes, strict=True)):
        strides = [each for each in known if each]
        step = sum(each.step * (stride or 0) for each, (_, stride) in zip(strides, axes, strict=True))
        first = at([each.first for each in strides]).value
        v.strided[op.output] = Strided(first, step, _all_of(v, strides), _drift(strides))
    exact = [each for index in op.indices if (each := v.stride_of(index)) and not each.only_if]
    if len(exact) == len(op.indices) and all(abs(each.step) <= _NEARBY for each in exact):
        start, second = (at([(Expr(b, x.first) + n * x.step).value for x in exact]) for n in range(2))
        v.ramps[op.output] = start, second - start
    vectors, scalars = zip(*(_split(v, index) for index in op.indices), strict=True)
    shift = at(scalars) - at([b.constant(0, i32)] * len(scalars))
    v.scattered[op.output] = Scattered(
        b.indexed(k.AddressOp, array, vectors, types=wide)[0], shift.value, v.mask
    )
    if k.layout(array).padded:
        v.padded.add(op.output)
    return b.indexed(k.AddressOp, array, v.new(op.indices), types=wide)


def _speculate_stride(v: Lanes, index: Value) -> Strided | None:
    """Speculate that an index has a stride of 1, under a test at run time.

    An index that is computed from the thread's alone, by wrapping or clamping, mostly counts up.
    """
    if (
        index not in v.computed
        or index.type is not i32
        or type(producer(index)) in (k.MulOp, k.ShlOp, k.ShrOp)
    ):
        return None
    vector = v.vector(index)
    first = v.extract(vector.value, v.b.constant(0, i32))
    drift = vector - (v.iota() + Expr(v.b, v.widen(first)))
    return Strided(first, 1, v.reduce("all", drift.eq(0).value), drift.value)


def _split(v: Lanes, index: Value) -> tuple[Value, Value]:
    """An index as a vector, in which idle lanes repeat a running one, plus a uniform scalar."""
    b, constant = v.b, 0
    if index not in v.varying:
        return b.constant(0, i32), v.values[index]
    while index.type is i32 and type(op := v.source(index)) in (k.AddOp, k.SubOp) and op is not None:
        if (number := k.constant_value(op.inputs[1])) is None or abs(number) + abs(constant) > _NEARBY:
            break
        index, constant = op.inputs[0], constant + int(number if type(op) is k.AddOp else -number)
    vector = v.vector(index).value
    return b.make(simd.FillOp, [vector, v.mask], [vector.type])[0], b.constant(constant, i32)


def along_ramp(
    v: Lanes,
    ramp: tuple[Expr, Expr],
    addresses: Value,
    kind: type[simd.MemoryOp],
    values: Sequence[Value],
    types: Sequence[Attribute],
) -> Sequence[Value]:
    """An access to `addresses` that lie on a `ramp`. A partial group goes lane by lane, in little code."""
    b, scalars = v.b, [with_lanes(type, 0) for type in types]

    def in_turn() -> Sequence[Value]:
        like = [b.constant(0, type) for type in scalars]
        return v.lane_by_lane([addresses, *values], like, lambda _, own: b.make(_SCALAR[kind], own, scalars))

    def whole() -> Sequence[Value]:
        (spaced,) = b.make(simd.RampOp, [each.value for each in ramp], [addresses.type])
        return b.make(kind, [spaced, v.all_lanes, *values], types)

    return b.if_(b.op(k.UnlikelyOp, b.op(k.NotOp, v.all_running())), in_turn, whole)


class VectorAccess:
    """A load, a store or an addition by all running lanes."""

    def __init__(self, v: Lanes, op: machine.MemoryOp, kind: type[simd.MemoryOp]) -> None:
        self.v, self.kind, self.place = v, kind, op.inputs[0]
        self.values = [v.vector(value).value for value in op.inputs[1:]]
        self.types = [with_lanes(result.type, v.width) for result in op.outputs]
        moved = op.outputs + op.inputs[1:]
        self.scalar_size = info(moved[0].type).size
        self.size = len(moved) * self.scalar_size

    def build(self) -> Sequence[Value]:
        """Build the cheapest access that the stride of the addresses allows, and give what it loads."""
        stride = self.v.stride_of(self.place)
        if stride and stride.step == self.size:
            usual = self._contiguous
        elif stride and self.kind is simd.AddToOp and self._overlaps(stride.step):
            usual = self._overlapping
        elif self.size > 8 and (ramp := self.v.ramp_of(self.place)):
            # Four scalars move as one piece, and three as two.
            extra = self.types[:1] if len(self.types) % 4 == 3 and self.place in self.v.padded else []
            addresses, types = self.v.values[self.place], self.types + extra
            return along_ramp(self.v, ramp, addresses, self.kind, self.values, types)[: len(self.types)]
        else:
            return self._gather_or_scatter()
        if stride.only_if is None:
            return usual(stride)
        has_runs = stride.drift and self.kind is simd.AddToOp and self.v.width > _RUN
        otherwise = partial(self._in_runs, stride) if has_runs and stride.step == self.size else None
        return self.v.b.if_(stride.only_if, lambda: usual(stride), otherwise or self._gather_or_scatter)

    def _in_runs(self, stride: Strided) -> Sequence[Value]:
        """An addition whose records follow one another in runs, as where an index wraps or is clamped.

        Each run is one masked vector addition, unless there are too many. A load gains nothing that way.
        """
        v, b, drift = self.v, self.v.b, Expr(self.v.b, cast(Value, stride.drift))

        def trip(number: Value, carried: Sequence[Value]) -> list[Value]:
            waiting, lane = Expr(b, carried[0]), v.lowest(v.bits(carried[0]))
            run = drift.eq(Expr(b, v.widen(v.extract(drift.value, lane))))
            # The drift itself is no offset: it wraps around if lane 0 is idle and has a far index.
            own = Expr(b, v.extract(v.vector(self.place).value, lane))
            first = own - Expr(b, lane).convert(i64) * stride.step
            self._move(first.value, (run & waiting).value, self.values)
            waiting &= ~run
            return [v.reduce("any", waiting.value), waiting.value]

        def by_runs() -> None:
            b.loop(b.constant(v.width, i32), [v.mask], trip)

        (before,) = b.make(simd.ShiftOp, [drift.value], [drift.type], {"by": integer_attr(1)})
        breaks = v.bits((Expr(b, v.mask) & drift.ne(Expr(b, before))).value)
        for _ in range(min(v.width // _RUN, _MOST_BREAKS)):
            breaks &= breaks - 1
        return b.if_(breaks.eq(0).value, by_runs, self._gather_or_scatter)

    def _overlaps(self, step: int) -> bool:
        """Whether the records of lanes `step` bytes apart overlap in the way that `_overlapping` takes."""
        return (
            step > 0
            and self.size % step == 0 == step % self.scalar_size
            and self.size // step <= self.v.width
        )

    def _move(self, address: Value, mask: Value, values: Sequence[Value]) -> Sequence[Value]:
        return self.v.b.make(self.kind, [address, mask, *values], self.types)

    def _gather_or_scatter(self) -> Sequence[Value]:
        """A gather or a scatter, for addresses that do not follow one another."""
        v, known = self.v, self.v.scattered.get(self.place)
        is_native = (
            v.has_gathers and self.types and gathers.suits(v.width, 8 * self.scalar_size, len(self.types))
        )
        if known is None or known.mask is not v.mask or self.kind is simd.StoreOp or is_native:
            return self._move(v.vector(self.place).value, v.mask, self.values)
        if self.kind is simd.AddToOp:
            return self._scatter_add(known)
        # Idle lanes load what a running one does. Four scalars move as one piece, and three as two.
        addresses = v.b.op(k.AddOp, known.vector, v.widen(known.scalar))
        if len(self.types) % 4 == 3 and self.place in v.padded:
            return v.b.make(self.kind, [addresses, v.all_lanes], [*self.types, self.types[0]])[:-1]
        return self._move(addresses, v.all_lanes, ())

    def _scatter_add(self, known: Scattered) -> tuple[()]:
        v, vector, element = self.v, Expr(self.v.b, known.vector), self.v.private.get(self.place)
        # Idle lanes can add nothing where a running one adds, but each then waits for the one before.
        mask = v.all_lanes if v.mask in v.whole else v.mask
        terms = list(map(v.masked, self.values)) if mask is v.all_lanes else [*self.values]
        if element:
            bits, spacing = (Expr(v.b, v.widen(x)) for x in v.b.make(machine.LaneCopiesOp, (), [i64, i64]))
            vector += (v.iota().convert(bits.type) & bits) * spacing
        if element and len(terms) % 4 == 3 and not 1 < element < len(terms):
            terms.append(v.b.constant(0, terms[0].type))
        # Nearby lanes reach the same elements, and a load that overlaps only part of a store is slow.
        length = element if element and 1 < element < len(self.values) else len(terms)
        for start in range(0, len(terms), length):
            shift = Expr(v.b, v.widen((Expr(v.b, known.scalar) + start * self.scalar_size).value))
            self._move((vector + shift).value, mask, terms[start : start + length])
        return ()

    def _contiguous(self, stride: Strided) -> Sequence[Value]:
        """A vector load, store or addition, for records that follow one another."""
        v, first = self.v, stride.first
        if self.types and self.place in v.padded and self.size * v.width <= PADDING:
            loaded = self._move(first, v.all_lanes, ())
            return loaded if v.long_rows else list(map(v.zero_idle, loaded))
        # A masked access is slow on some CPUs, and usually every lane is running.
        return v.b.if_(
            v.all_running(),
            lambda: self._move(first, v.all_lanes, self.values),
            lambda: self._move(first, v.mask, self.values),
        )

    def _overlapping(self, stride: Strided) -> Sequence[Value]:
        """An addition by each lane to its own element and the next few, as in the adjoint of a stencil.

        The terms for one element meet in registers. In memory each would have to wait for the one before.
        """
        v, b, first = self.v, self.v.b, Expr(self.v.b, stride.first)
        length = stride.step // self.scalar_size
        elements = [self.values[start : start + length] for start in range(0, len(self.values), length)]

        def total(part: int, back: int) -> Value:
            terms = [(element[part], n - back) for n, element in enumerate(elements) if n or not back]
            moved = (b.make(simd.ShiftOp, [x], [x.type], {"by": integer_attr(by)})[0] for x, by in terms)
            return reduce(partial(b.op, k.AddOp), moved)

        def merged() -> None:
            self._move(first.value, v.all_lanes, [total(part, 0) for part in range(length)])
            beyond = [total(part, v.width) for part in range(length)]
            lanes = [b.constant(lane, i32) for lane in range(len(elements) - 1)]
            spilled = [v.extract(vector, lane) for lane in lanes for vector in beyond]
            b.make(machine.AddToOp, [(first + stride.step * v.width).value, *spilled])

        def apart() -> None:
            for n, element in enumerate(elements):
                self._move((first + n * stride.step).value, v.mask, element)

        return b.if_(v.all_running(), merged, apart)
