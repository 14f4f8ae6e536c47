"""The sum of all lanes' outer products, as a matrix product. It is the weight gradient of a network's layer.

    M[r, c] += sum over lanes l of A[r][l] * B[c][l]

Summing across lanes for each entry would cost far more than the products. So B is transposed first, which
puts neighbouring columns in a vector, and the lanes become the inner loop of a product that is blocked for
registers.
"""

from collections.abc import Sequence

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.tensor import loop_nest
from kerngrad.dialects.types import f64, i1, i32, i64, info, local_type, with_lanes
from kerngrad.lowering.cpu.lanes import Lanes


def add_outer(v: Lanes, op: machine.AddOuterOp) -> Sequence[Value]:
    """Vectorize a `machine.add_outer` whose address is uniform."""
    b, lanes, (element, rows), columns = v.b, v.width, k.slots(op.rows), k.slots(op.columns).size
    size, pitch = info(element).size, columns + columns % 2
    blocks = -(-rows // (8 if lanes * size >= 128 else 4))
    height, span = -(-rows // blocks), min(lanes, 1 << max(columns - 1, 1).bit_length())
    left = _masked_copy(v, v.values[op.rows], blocks * height)
    right = _transposed(v, _masked_copy(v, v.values[op.columns], pitch + 1), pitch, element)
    vector, everything = with_lanes(element, span), b.constant(1, with_lanes(i1, span))

    def one_block(counters: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
        column, row = Expr(b, counters[0]).convert(i64) * span, Expr(b, counters[1]).convert(i64) * height

        def add_lane(counter: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
            lane = Expr(b, counter[0]).convert(i64)
            (shared,) = b.make(
                simd.LoadOp, [(right + (lane * pitch + column) * size).value, everything], [vector]
            )
            first = left + (row * lanes + lane) * size
            own = (
                b.make(machine.LoadOp, [(first + n * lanes * size).value], [element]) for n in range(height)
            )
            factors = (b.make(simd.SplatOp, scalar, [vector])[0] for scalar in own)
            return [b.op(k.FmaOp, x, shared, total) for x, total in zip(factors, sums, strict=True)]

        sums = loop_nest(b, (lanes,), [b.constant(0.0, vector)] * height, add_lane)
        mask = _below(b, span, (columns - column).convert(i32)) if columns % span else everything
        corner = Expr(b, v.values[op.address]) + (row * columns + column) * 8
        for n, total in enumerate(sums):
            operands = [(corner + n * columns * 8).value, mask, b.convert(total, with_lanes(f64, span))]
            is_inside = (row + n < rows).value if (blocks - 1) * height + n >= rows else b.constant(1, i1)
            b.if_(is_inside, lambda operands=operands: b.make(simd.AddToOp, operands))  # type: ignore[misc]
        return nothing

    return loop_nest(b, (-(-columns // span), blocks), (), one_block)


def _below(b: Builder, lanes: int, count: Expr) -> Value:
    """The mask of the first `count` lanes."""
    type = with_lanes(i32, lanes)
    return b.op(k.LtOp, b.make(simd.IotaOp, (), [type])[0], b.make(simd.SplatOp, [count.value], [type])[0])


def _slots(v: Lanes, element: Attribute, count: int) -> tuple[Value, Expr]:
    """A new local of `count` vectors, and its address."""
    (local,) = v.b.make(k.LocalOp, (), [local_type(with_lanes(element, v.width), count)])
    return local, Expr(v.b, v.b.make(machine.AddressOfOp, [local], [i64])[0])


def _masked_copy(v: Lanes, local: Value, count: int) -> Expr:
    """The address of a copy of a local, padded to `count` vectors with zeros, as are its idle lanes."""
    b, (type, size) = v.b, k.slots(local)
    copy, address = _slots(v, type, count)

    def move(slot: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
        b.set(copy, slot[0], v.masked(b.get(local, slot[0])))
        return nothing

    loop_nest(b, (size,), (), move)
    for slot in range(size, count):
        b.set(copy, b.constant(slot, i32), b.constant(0.0, type))
    return address


def _transposed(v: Lanes, source: Expr, count: int, element: Attribute) -> Expr:
    """The address of an even `count` of vectors, transposed: the scalars of each lane in turn.

    Each round moves the scalars at even positions to the first half, and the others to the second, which
    takes one bit of the lane's number to the top. A spare vector of zeros follows, for loads that reach past
    the end.
    """
    b, vector = v.b, with_lanes(element, v.width)
    spare, other = _slots(v, element, count + 1)
    b.set(spare, b.constant(count, i32), b.constant(0.0, vector))
    step = v.width * info(element).size

    def one_round(_: Sequence[Value], buffers: Sequence[Value]) -> Sequence[Value]:
        old, new = (Expr(b, address) for address in buffers)

        def unzip(counter: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
            offset = Expr(b, counter[0]).convert(i64) * step
            halves = b.make(simd.LoadOp, [(old + offset * 2).value, v.all_lanes], [vector] * 2)
            for n, half in enumerate(halves):
                b.make(simd.StoreOp, [(new + offset + n * (count // 2) * step).value, v.all_lanes, half])
            return nothing

        loop_nest(b, (count // 2,), (), unzip)
        return buffers[::-1]

    return Expr(b, loop_nest(b, (v.width.bit_length() - 1,), [source.value, other.value], one_round)[0])
