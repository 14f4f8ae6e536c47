"""The vectorizer's rules for everything but control flow."""

from collections.abc import Callable, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Op, Value, string_attr
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import copy_op
from kerngrad.dialects.types import f32, i1, i32, i64, info, local_type, with_lanes
from kerngrad.lowering.cpu.addressing import VectorAccess, address, thread_id
from kerngrad.lowering.cpu.lanes import Lanes
from kerngrad.lowering.cpu.math.symbols import vector_version
from kerngrad.lowering.cpu.prefetch import prefetch, prefetch_lanes
from kerngrad.lowering.cpu.products import add_outer

_WIDE_MASK = 32
"""The width from which masking the terms of a sum costs more than testing whether the group is full."""


def _total(v: Lanes, old: Value) -> Value:
    """The sum of a value over the running lanes. A few f32 terms need no wider type."""
    source = v.source(old)
    narrow = source.operand if type(source) is k.ConvertOp and source.operand.type is f32 else old
    narrow = narrow if info(old.type).kind == "f" else old
    return v.b.convert(v.reduce("add", v.masked(v.vector(narrow).value)), old.type)


def _add_to(v: Lanes, op: machine.AddToOp) -> Sequence[Value]:
    """Vectorize a `machine.add_to`. If its address is uniform, the lanes are summed first."""
    if op.address in v.varying:
        return VectorAccess(v, op, simd.AddToOp).build()
    if v.width >= 4 and info(op.values[0].type).kind == "f":
        terms = [v.masked(v.vector(value).value) for value in op.values]
        return v.b.make(simd.AddTotalsOp, [v.values[op.address], *terms])
    return copy_op(v.b, op, [v.values[op.address], *(_total(v, value) for value in op.values)])


def _sum(v: Lanes, op: machine.SumOp) -> Sequence[Value]:
    """Vectorize a `machine.sum`. Where no lanes have diverged, a wide group masks only if it is not full."""
    b, terms = v.b, v.vector(op.value).value
    if v.width >= _WIDE_MASK and (is_full := v.whole.get(v.mask)) is not None:
        is_partial = b.op(k.UnlikelyOp, b.op(k.NotOp, is_full))
        (masked,) = b.if_(is_partial, lambda: [v.masked(terms)], lambda: [terms])
    else:
        masked = v.masked(terms)
    return copy_op(b, op, [v.values[op.address], masked])


def scalarize(v: Lanes, op: Op) -> Sequence[Value]:
    """Scalarize an op: run it once for each running lane."""
    return v.lane_by_lane(v.new(op.inputs), op.outputs, lambda _, scalars: copy_op(v.b, op, scalars))


def _function(v: Lanes, op: machine.FunctionOp) -> Sequence[Value]:
    """Call the vector version of a function if the library has one, and otherwise scalarize the call."""
    if not v.has_library or not (version := vector_version(op.callee.data, v.width)):
        return scalarize(v, op)
    operands, callee = [v.mask, *map(v.widen, v.new(op.inputs))], {"callee": string_attr(str(version))}
    return v.b.make(machine.FunctionOp, operands, [with_lanes(x.type, v.width) for x in op.outputs], callee)


def _atomic(v: Lanes, op: machine.AtomicOp) -> Sequence[Value]:
    """Scalarize an atomic. An addition to a uniform address whose result is unused is made only once."""
    if op.kind.data == "add" and op.address not in v.varying and op.output.first_use is None:
        return copy_op(v.b, op, [v.values[op.address], _total(v, op.inputs[1])])
    if op.address in v.varying:
        prefetch_lanes(v, op.address)
    return scalarize(v, op)


def _buffered_add(v: Lanes, op: machine.BufferedAddOp) -> Sequence[Value]:
    """Vectorize a `machine.buffered_add`. A total of several lanes belongs to `ANY_THREAD`."""
    if op.address in v.varying:
        prefetch_lanes(v, op.address)
        return scalarize(v, op)
    thread = v.values[op.thread]
    if op.thread in v.varying:
        running = v.reduce("add", v.b.convert(v.mask, with_lanes(i32, v.width)))
        thread = where(Expr(v.b, running).eq(1), Expr(v.b, _total(v, op.thread)), op.ANY_THREAD).value
    return copy_op(v.b, op, [v.values[op.address], _total(v, op.value), thread])


def _shared_add(v: Lanes, op: machine.SharedAddOp) -> Sequence[Value]:
    """Vectorize a `machine.shared_add`. If its address is uniform, the lanes are summed first."""
    if op.address not in v.varying:
        return copy_op(v.b, op, [*v.new(op.inputs[:2]), *(_total(v, value) for value in op.values)])
    terms = [v.masked(v.vector(value).value) for value in op.values]
    return copy_op(v.b, op, [v.vector(op.address).value, v.values[op.origin], *terms])


def _check(v: Lanes, op: k.CheckOp) -> Sequence[Value]:
    """Vectorize a check, which then reports the first lane that fails."""
    b, failing = v.b, Expr(v.b, v.mask) & ~v.vector(op.condition)

    def report() -> None:
        from_end = v.reduce("max", where(failing, v.width - 1 - v.iota(), 0).value)
        lane = (v.width - 1 - Expr(b, from_end)).value
        copy_op(b, op, [b.constant(0, i1), *(v.extract(value, lane) for value in v.new(op.values))])

    def test() -> None:
        uniform = op.condition not in v.varying
        b.if_(b.op(k.NotOp, v.values[op.condition]) if uniform else v.reduce("any", failing.value), report)

    source = v.source(op.condition)
    index = v.strided.get(source.lhs) if type(source) is k.InRangeOp else None
    if (
        source
        and index
        and not index.only_if
        and source.inputs[1] not in v.varying
        and abs(index.step) * v.width < 2**30
    ):
        # If both ends are in bounds then all lanes are, and two scalar compares show it.
        first, extent = Expr(b, index.first), Expr(b, v.values[source.inputs[1]])
        last = first + index.step * (v.width - 1)
        b.if_((~(first.apply(k.InRangeOp, extent) & last.apply(k.InRangeOp, extent))).value, test)
    else:
        test()
    return ()


def _local(v: Lanes, op: k.LocalOp) -> Sequence[Value]:
    """Widen a local, so that each slot holds a vector."""
    element, size = k.slots(op.output)
    v.owners[op.output] = v.mask
    return v.b.make(k.LocalOp, (), [local_type(with_lanes(element, v.width), size)])


def _own_slots(v: Lanes, op: k.GetOp | k.SetOp) -> Value | None:
    """The address of each lane's scalar in a slot that varies. None for booleans, which are bits."""
    b, (kind, bits, _) = v.b, info(k.slots(op.local).element)
    if kind == "b" or op.slot not in v.varying:
        return None
    first = Expr(b, v.widen(b.make(machine.AddressOfOp, [v.values[op.local]], [i64])[0]))
    slots = v.vector(op.slot) * v.width + v.iota() if op.local in v.varying else v.vector(op.slot)
    return ((slots * (bits // 8)).convert(first.type) + first).value


def _get(v: Lanes, op: k.GetOp) -> Sequence[Value]:
    """Read a slot of a local, by a gather if the slot varies. A local that all lanes share is not widened."""
    local, slot = v.new(op.inputs)
    if op.slot not in v.varying:
        value = v.b.get(local, slot)
        return [v.zero_idle(value) if op.local in v.blended else value]
    if addresses := _own_slots(v, op):
        return v.b.make(simd.LoadOp, [addresses, v.mask], [with_lanes(op.output.type, v.width)])
    return v.lane_by_lane([slot], op.outputs, lambda lane, own: [v.extract(v.b.get(local, *own), lane)])


def _set(v: Lanes, op: k.SetOp) -> Sequence[Value]:
    """Write a slot of a widened local. Lanes that have the local but are masked off keep their values."""
    b, (local, slot, _), value = v.b, v.new(op.inputs), v.vector(op.value).value

    def set_lane(lane: Value, scalars: Sequence[Value]) -> tuple[()]:
        own, scalar = scalars
        b.set(local, own, v.insert(b.get(local, own), lane, scalar))
        return ()

    # A lane that is off where `stream-rows` fills a line has left the loop, and reads that no more.
    is_line = type(owner := op.local.owner) is k.LocalOp and owner.line is not None
    keeps = v.mask is not v.owners[op.local] and not is_line
    if op.slot in v.varying or keeps:
        v.blended.add(op.local)
    if addresses := _own_slots(v, op):
        return b.make(simd.StoreOp, [addresses, v.mask, value])
    if op.slot in v.varying:
        return v.lane_by_lane([slot, value], (), set_lane)
    b.set(local, slot, b.select(v.mask, value, b.get(local, slot)) if keeps else value)
    return ()


RULES: dict[type[Op], Callable[..., Sequence[Value]]] = {
    k.ThreadIdOp: thread_id,
    k.CommonBoundOp: lambda v, op: [v.reduce("max", v.masked(v.values[op.operand]))],
    k.AddressOp: address,
    k.CheckOp: _check,
    k.PrintOp: scalarize,
    k.PrefetchOp: prefetch,
    k.LocalOp: _local,
    k.GetOp: _get,
    k.SetOp: _set,
    machine.LoadOp: lambda v, op: VectorAccess(v, op, simd.LoadOp).build(),
    machine.StoreOp: lambda v, op: VectorAccess(v, op, simd.StoreOp).build(),
    machine.AddToOp: _add_to,
    machine.AddOuterOp: add_outer,
    machine.SumOp: _sum,
    machine.AtomicOp: _atomic,
    machine.BufferedAddOp: _buffered_add,
    machine.SharedAddOp: _shared_add,
    machine.FunctionOp: _function,
}
"""The rule for each op that takes or gives a varying value, or whose effect each thread must have."""
