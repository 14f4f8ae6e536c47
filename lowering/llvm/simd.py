"""The simd dialect as LLVM instructions.

Memory holds a record per lane, and registers hold a vector per scalar of the record. Short records
that follow one another move as whole vectors, which shuffles take apart. Otherwise each lane moves
its own record, in pieces of up to four scalars that are transposed in registers.

Lanes that are masked off are then sent to a dummy record, so that nothing branches. LLVM's own gathers
and scatters branch on every lane, on the many CPUs that have no fast instruction for them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

from xdsl.dialects import llvm
from xdsl.ir import Attribute

from kerngrad.dialects import llvmx, simd
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.types import i1, i32, i64, info, number_type, with_lanes
from kerngrad.lowering.llvm.builder import LLVMBuilder, signless
from kerngrad.lowering.llvm.machine import Rule

_SHORT_RECORD = 3
"""The most scalars in a record that moves as part of whole vectors. Past that, transposing is cheaper."""
_PACKED = 8
"""The lanes that `simd.pack` compresses by one permutation."""
_FORWARDED_WORDS = 4
"""The widest store from which a load of one word is served at once. After a wider one, Intel cores stall."""


def _lane(b: LLVMBuilder, vector: Value, lane: Value) -> Value:
    """`lane`, wrapped into the vector's range, since any other lane number would make poison."""
    lanes = info(vector.type).lanes
    return lane if 0 <= b.known.get(lane, -1) < lanes else b.op(llvm.URemOp, lane, b.constant(lanes, i32))


def _reduce(b: LLVMBuilder, op: Op, vector: Value) -> list[Value]:
    kind = info(op.inputs[0].type).kind
    if kind != "f":
        names = {"any": "or", "all": "and", "add": "add", "max": "smax" if kind == "i" else "umax"}
        name = f"llvm.vector.reduce.{names[op.string('kind')]}"
        return [b.intrinsic(name, vector, type=with_lanes(vector.type, 0))]
    return [_sum_of_lanes(b, vector)]


def _sum_of_lanes(b: LLVMBuilder, vector: Value) -> Value:
    # Without a fast-math flag, LLVM's reduction would add the lanes one by one.
    vector = _tree_reduce(b, vector, 1)
    total = b.extract(vector, 0)
    for lane in range(1, info(vector.type).lanes):
        total = b.plus(total, b.extract(vector, lane))
    return total


def _tree_reduce(b: LLVMBuilder, vector: Value, least: int) -> Value:
    """A tree reduction: add one half of a vector to the other, as long as it has halves of `least` lanes."""
    while (lanes := info(vector.type).lanes) % (2 * least) == 0:
        vector = b.plus(b.pick(vector, range(lanes // 2)), b.pick(vector, range(lanes // 2, lanes)))
    return vector


def _fold(b: LLVMBuilder, op: Op, vector: Value) -> list[Value]:
    # Widened as a whole, a masked vector would have its mask widened too, which costs more than the sum.
    type = op.outputs[0].type
    lanes = info(type).lanes
    parts = [b.pick(vector, range(n, n + lanes)) for n in range(0, info(vector.type).lanes, lanes)]
    parts = [part if part.type == type else b.op(llvm.FPExtOp, part, type=type) for part in parts]
    while len(parts) > 1:
        parts = [*parts[2:], b.plus(parts[0], parts[1])]
    return parts


def _fill(b: LLVMBuilder, op: Op, vector: Value, mask: Value) -> list[Value]:
    lanes = info(vector.type).lanes
    bits = b.bit_cast(mask, number_type("i", lanes))
    first = b.intrinsic("llvm.cttz", bits, b.constant(0, i1))
    first = first if lanes == 32 else b.op(llvm.ZExtOp if lanes < 32 else llvm.TruncOp, first, type=i32)
    return [b.select(mask, vector, b.splat(b.extract(vector, _lane(b, vector, first)), lanes))]


def _ramp(b: LLVMBuilder, op: Op, first: Value, step: Value) -> list[Value]:
    type = op.output.type
    offsets = b.op(llvm.MulOp, b.steps(type), b.splat(step, info(type).lanes))
    b.ramps[addresses := b.plus(offsets, b.splat(first, info(type).lanes))] = first, step
    return [addresses]


def _bits(b: LLVMBuilder, op: Op, mask: Value) -> list[Value]:
    bits = b.bit_cast(mask, number_type("i", info(mask.type).lanes))
    return [bits if bits.type is i64 else b.op(llvm.ZExtOp, bits, type=i64)]


def _lowest(b: LLVMBuilder, op: Op, bits: Value) -> list[Value]:
    return [b.op(llvm.TruncOp, b.intrinsic("llvm.cttz", bits, b.constant(0, i1)), type=i32)]


def _shift(b: LLVMBuilder, op: Op, vector: Value) -> list[Value]:
    lanes = info(vector.type).lanes
    sources = (lane - op.integer("by") for lane in range(lanes))
    return [b.shuffle(vector, b.constant(0, vector.type), [n if 0 <= n < lanes else lanes for n in sources])]


def _shuffle_many(b: LLVMBuilder, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """A shuffle of any number of vectors, whose lanes `picks` numbers on from the first through the last.

    The result has as many lanes as each of the vectors.
    """
    lanes, result = len(picks), vectors[0]
    if len(vectors) == 1:
        return result if [*picks] == [*range(lanes)] else b.pick(result, picks)
    places = [pick % lanes for pick in picks]
    for n, vector in enumerate(vectors[1:], 1):
        own = [
            lanes + pick % lanes if pick // lanes == n else at for pick, at in zip(picks, places, strict=True)
        ]
        result, places = b.shuffle(result, vector, own), [*range(lanes)]
    return result


def _transpose(b: LLVMBuilder, vectors: Sequence[Value]) -> Sequence[Value]:
    """Transpose each square of n lanes by n vectors, for n a power of two, by interleaving halves."""
    n = len(vectors)
    for _ in range(n.bit_length() - 1):
        pairs = zip(vectors[: n // 2], vectors[n // 2 :], strict=True)
        vectors = [half for first, second in pairs for half in _interleaved(b, first, second, n)]
    return vectors


def _interleaved(b: LLVMBuilder, first: Value, second: Value, n: int) -> tuple[Value, Value]:
    """The lower and the upper halves of each n lanes, taken from two vectors in turn."""
    lanes = info(first.type).lanes
    low = [lane - lane % n + lane % n // 2 + lane % 2 * lanes for lane in range(lanes)]
    return b.shuffle(first, second, low), b.shuffle(first, second, [pick + n // 2 for pick in low])


class _Spilled:
    """A vector that is taken apart by way of the stack, since loads are plentiful and shuffles are not.

    The accesses are volatile, or LLVM would turn them back into shuffles.
    """

    def __init__(self, b: LLVMBuilder, vector: Value, number: int, step: int) -> None:
        """Store `vector`, `step` lanes at a time, over any earlier one of the same `number`."""
        self.b, self.place = b, b.temporary(number, vector.type)
        self.scalar, lanes = with_lanes(vector.type, 0), info(vector.type).lanes
        for first in range(0, lanes, step):
            part = vector if lanes <= step else b.pick(vector, range(first, min(first + step, lanes)))
            b.store(b.offset(self.place, self.scalar, first), part, volatile=True)

    def take(self, first: int, count: int) -> Value:
        """Load `count` lanes from `first` on, as a scalar if that is one."""
        type = self.scalar if count == 1 else with_lanes(self.scalar, count)
        return self.b.load(self.b.offset(self.place, self.scalar, first), type, volatile=True)


class _Access:
    """One access by all lanes, to records of `length` scalars. `type` is the vector of one of them."""

    def __init__(self, b: LLVMBuilder, address: Value, mask: Value, type: Attribute, length: int) -> None:
        if b.gpu:
            raise b.refuse("a GPU has no SIMD accesses")
        self.b, self.address, self.type, self.length = b, address, type, length
        self.mask = None if b.known.get(mask) else mask
        self.lanes, self.scalar = info(type).lanes, with_lanes(type, 0)
        self.record_size = length * info(type).size
        self.is_wide = address.type is i64 and length <= _SHORT_RECORD
        """Whether the records follow one another and are short, so that they move as whole vectors."""

    def load(self) -> list[Value]:
        if not self.is_wide:
            return self._gather()
        parts = [self._load_part(pointer, mask) for pointer, mask in self._parts()]
        whole = self.lanes * self.length
        return [_shuffle_many(self.b, parts, range(n, whole, self.length)) for n in range(self.length)]

    def store(self, values: Sequence[Value], add: bool) -> None:
        if not self.is_wide:
            self._scatter(values, add)
            return
        b, lanes = self.b, self.lanes
        order = [n * lanes + lane for lane in range(lanes) for n in range(self.length)]
        for n, (pointer, mask) in enumerate(self._parts()):
            part = _shuffle_many(b, values, order[n * lanes : (n + 1) * lanes])
            if add:
                part = b.plus(self._load_part(pointer, mask), part)
            if mask is None:
                b.store(pointer, part)
            else:
                b.call("llvm.masked.store", [part, pointer, mask], [])

    def _parts(self) -> list[tuple[Value, Value | None]]:
        """Consecutive records as whole vectors, each with its mask. LLVM takes a longer one apart badly."""
        b, first, lanes = self.b, self.b.pointer(self.address), self.lanes
        return [
            (
                b.offset(first, self.scalar, start),
                self.mask
                and _shuffle_many(b, [self.mask], [n // self.length for n in range(start, start + lanes)]),
            )
            for start in range(0, lanes * self.length, lanes)
        ]

    def _load_part(self, pointer: Value, mask: Value | None) -> Value:
        b, type = self.b, self.type
        if mask is None:
            return b.load(pointer, type)
        return b.intrinsic("llvm.masked.load", pointer, mask, b.constant(0, type), type=type)

    def _gather(self) -> list[Value]:
        """Load each lane's record in pieces, and transpose those into a vector for each scalar."""
        b, pointers = self.b, list(map(self._pointers(writes=False), range(self.lanes)))
        vectors: list[Value] = []
        for start, width in self._pieces(16):
            type = self.scalar if width == 1 else with_lanes(self.type, width)
            pieces = [b.load(b.offset(pointer, self.scalar, start), type) for pointer in pointers]
            if width == 1:
                vectors.append(b.constant(0, self.type))
                for lane, piece in enumerate(pieces):
                    vectors[-1] = b.insert(vectors[-1], lane, piece)
            else:
                vectors += _transpose(b, [b.concatenate(pieces[n::width]) for n in range(width)])
        return vectors

    def _scatter(self, values: Sequence[Value], add: bool) -> None:
        """Store or add each lane's record in turn, so that lanes that collide see each other's sums.

        Neighbours are the likeliest to collide, and then have to wait, so their additions go far apart.
        """
        b, squares = self.b, []
        for start, width in self._pieces(32):
            part = values[start : start + width]
            part = _narrowed(b, part) if width > 1 else part
            rows = enumerate(_transpose(b, part), start + 1)
            squares.append((start, [_Spilled(b, row, number, self.lanes) for number, row in rows]))
        pointer_of = self._pointers(writes=True)
        for lane in sorted(range(self.lanes), key=lambda lane: f"{lane:06b}"[::-1] if add else ""):
            pointer = pointer_of(lane)
            for start, square in squares:
                width = len(square)
                piece = square[lane % width].take(lane - lane % width, width)
                if info(piece.type).bits < info(self.type).bits:
                    piece = b.op(llvm.FPExtOp, piece, type=with_lanes(self.type, width))
                place = b.offset(pointer, self.scalar, start)
                b.store(place, b.plus(b.load(place, piece.type), piece) if add else piece)

    def _pieces(self, most_bytes: int) -> list[tuple[int, int]]:
        """The start and the width of each piece of a record. None reaches past its end."""
        width = min(4, most_bytes // info(self.type).size, self.lanes) if self.lanes.bit_count() == 1 else 1
        pieces, start = [], 0
        while start < self.length:
            while start + width > self.length:
                width //= 2
            pieces.append((start, width))
            start += width
        return pieces

    def _pointers(self, writes: bool) -> Callable[[int], Value]:
        """A function that gives the pointer of a lane: to its record, or to a dummy if it is masked off."""
        b, addresses, shift = self.b, self.address, None
        if addresses.type is i64:
            if self.mask is None:
                first = b.pointer(addresses)
                return lambda lane: b.offset(first, self.scalar, lane * self.length)
            addresses = self._consecutive(addresses)
        elif self.mask is None and addresses in b.ramps:
            start, step = b.ramps[addresses]
            return list(
                map(b.pointer, accumulate([step] * (self.lanes - 1), b.plus, initial=start))
            ).__getitem__
        elif self.mask is None and (parts := _shifted(addresses)):
            addresses, shift = parts  # An instruction adds the scalar at no cost.
        if self.mask is not None:
            if writes:  # Each lane has its own dummy, or their additions would wait for one another.
                dummies = self._consecutive(b.address(b.stack_slots(self.scalar, self.lanes * self.length)))
            else:
                dummies = b.splat(b.address(b.zeros(self.record_size)), self.lanes)
            addresses = b.select(self.mask, addresses, dummies)
        spilled = _Spilled(b, addresses, 0, _FORWARDED_WORDS) if writes else None  # Loads share extractions.

        def pointer(lane: int) -> Value:
            address = spilled.take(lane, 1) if spilled else b.extract(addresses, lane)
            return b.pointer(address if shift is None else b.plus(address, shift))

        return pointer

    def _consecutive(self, first: Value) -> Value:
        """The addresses of one record for each lane, one after another from `first`."""
        addresses = self.b.splat(first, self.lanes)
        return self.b.plus(addresses, self.b.steps(addresses.type, self.record_size))


def _narrowed(b: LLVMBuilder, vectors: Sequence[Value]) -> Sequence[Value]:
    """The f32 vectors that `vectors` were widened from, or else themselves. A load can widen as it goes."""
    sources = [v.owner.arg if isinstance(v.owner, llvm.FPExtOp) else None for v in vectors]
    if sources[0] is None or any(b.known.get(v) != 0 for v, s in zip(vectors, sources, strict=True) if not s):
        return vectors
    return [source or b.constant(0, sources[0].type) for source in sources]


def _shifted(addresses: Value) -> tuple[Value, Value] | None:
    """The vector and the scalar whose sum is `addresses`, if it is such a sum."""
    if isinstance(total := addresses.owner, llvm.AddOp) and isinstance(
        splat := total.rhs.owner, llvmx.SplatOp
    ):
        return total.lhs, splat.operands[0]
    return None


def load(b: LLVMBuilder, op: Op, address: Value, mask: Value) -> list[Value]:
    """Convert a `simd.load`."""
    return _Access(b, address, mask, signless(op.outputs[0].type), len(op.outputs)).load()


def _write(b: LLVMBuilder, op: Op, address: Value, mask: Value, *values: Value) -> None:
    _Access(b, address, mask, values[0].type, len(values)).store(values, add=type(op) is simd.AddToOp)


def _add_totals(b: LLVMBuilder, op: Op, address: Value, *values: Value) -> None:
    """Convert a `simd.add_totals`. Four vectors at a time are folded into one, to share the later steps."""
    pointer, scalar = b.pointer(address), with_lanes(values[0].type, 0)
    for start in range(0, len(values), 4):
        vectors = [*_narrowed(b, values[start : start + 4])]
        if (count := len(vectors)) == 1:
            total, place = _sum_of_lanes(b, vectors[0]), b.offset(pointer, scalar, start)
            total = total if total.type is scalar else b.op(llvm.FPExtOp, total, type=scalar)
            b.store(place, b.plus(b.load(place, scalar), total))
            continue
        vectors += [b.constant(0, vectors[0].type)] * (4 - count)
        while len(vectors) > 1:
            half = len(vectors) // 2
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [b.plus(*_interleaved(b, first, second, 4)) for first, second in pairs]
        totals = _tree_reduce(b, vectors[0], 4)
        if totals.type is not with_lanes(scalar, 4):
            totals = b.op(llvm.FPExtOp, totals, type=with_lanes(scalar, 4))
        for first, width in [(0, 2), (2, 1)] if count == 3 else [(0, count)]:
            place, piece = (
                b.offset(pointer, scalar, start + first),
                b.pick(totals, range(first, first + width)),
            )
            b.store(place, b.plus(b.load(place, piece.type), piece))


@cache
def _compress_table() -> tuple[int, ...]:
    """For each mask of `_PACKED` lanes, the numbers of those that are on, a byte for each."""
    masks = [[lane for lane in range(_PACKED) if bits >> lane & 1] for bits in range(1 << _PACKED)]
    return tuple(int.from_bytes(bytes(lanes), "little") for lanes in masks)


def _pack(b: LLVMBuilder, op: Op, address: Value, mask: Value, vector: Value) -> None:
    """Convert a `simd.pack` by a table of permutations.

    LLVM's own compress works lane by lane before AVX-512, but it compiles this form to one permutation.
    """
    if b.gpu:
        raise b.refuse("a GPU has no SIMD accesses")
    lanes, scalar, pointer = info(vector.type).lanes, with_lanes(vector.type, 0), b.pointer(address)
    bits = b.bit_cast(mask, number_type("i", lanes))
    bits = bits if lanes == 64 else b.op(llvm.ZExtOp, bits, type=i64)
    for first in range(0, lanes, _PACKED):
        width = min(_PACKED, lanes - first)
        own = b.op(llvm.AndOp, b.op(llvm.LShrOp, bits, b.constant(first, i64)), b.constant(2**width - 1, i64))
        order = b.load(b.offset(b.table("orders", _compress_table()), i64, own), number_type("i", 8, width))
        order = b.op(llvm.ZExtOp, order, type=with_lanes(i32, width))
        piece = packed = b.pick(vector, range(first, first + width))
        for lane in range(width):
            packed = b.insert(packed, lane, b.extract(piece, b.extract(order, lane)))
        b.store(pointer, packed)
        pointer = b.offset(pointer, scalar, b.intrinsic("llvm.ctpop", own))


def compress(b: LLVMBuilder, op: Op, address: Value, mask: Value, vector: Value) -> None:
    """Convert a `simd.pack` for AVX-512, which compresses a register by one instruction."""
    lanes, scalar, pointer = info(vector.type).lanes, with_lanes(vector.type, 0), b.pointer(address)
    width = min(lanes, 512 // info(scalar).bits)
    for first in range(0, lanes, width):
        piece, on = (b.pick(each, range(first, min(first + width, lanes))) for each in (vector, mask))
        b.store(
            pointer, b.intrinsic("llvm.experimental.vector.compress", piece, on, b.constant(0, piece.type))
        )
        bits = b.bit_cast(on, number_type("i", info(on.type).lanes))
        bits = bits if bits.type is i64 else b.op(llvm.ZExtOp, bits, type=i64)
        pointer = b.offset(pointer, scalar, b.intrinsic("llvm.ctpop", bits))


RULES: dict[type[Op], Rule] = {
    simd.SplatOp: lambda b, op, scalar: [b.splat(scalar, info(op.output.type).lanes)],
    simd.IotaOp: lambda b, op: [b.steps(signless(op.output.type))],
    simd.ExtractOp: lambda b, op, vector, lane: [b.extract(vector, _lane(b, vector, lane))],
    simd.InsertOp: lambda b, op, vector, lane, scalar: [b.insert(vector, _lane(b, vector, lane), scalar)],
    simd.FillOp: _fill,
    simd.RampOp: _ramp,
    simd.BitsOp: _bits,
    simd.LowestOp: _lowest,
    simd.ShiftOp: _shift,
    simd.FoldOp: _fold,
    simd.ReduceOp: _reduce,
    simd.LoadOp: load,
    simd.StoreOp: _write,
    simd.AddToOp: _write,
    simd.AddTotalsOp: _add_totals,
    simd.PackOp: _pack,
}
