"""The bottom of the CPU compiler alone: workers are built op by op, run, and compared with NumPy."""

import ctypes
import itertools
from functools import partial

import numpy as np
import pytest
from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import string_attr
from kerngrad.dialects.builder import Builder, kernel_module
from kerngrad.dialects.interfaces import Stage
from kerngrad.dialects.locations import UNKNOWN
from kerngrad.dialects.text import context, parse_module, print_module
from kerngrad.dialects.types import SCALARS, f64, i1, i32, i64, info, local_type, with_lanes
from kerngrad.lowering.control_flow import LowerControlFlow
from kerngrad.lowering.cpu.codegen import emit_object
from kerngrad.lowering.llvm.convert import ConvertToLLVM
from kerngrad.lowering.llvm.emit import emit
from kerngrad.passes.legalize.arithmetic import LegalizeArithmetic
from kerngrad.passes.verify.kernel import verify
from kerngrad.runtime.cpu import jit

pytestmark = pytest.mark.cpu_only

INTEGERS = [name for name in SCALARS if name[0] in "iu"]


def dtype(name):
    return np.dtype(f"{name[0]}{int(name[1:]) // 8}")


def worker(build, through_text=False):
    """Compile `build(b, four addresses)` into a function of up to four NumPy arrays."""
    b = Builder(Block(arg_types=[i64] * 4))
    build(b, *b.entry.args)
    b.yield_([b.constant(0, i32)])
    module = kernel_module("worker", 1, b.entry, "abcd", UNKNOWN)
    module.body.block.first_op.attributes["stage"] = k.StageAttr(Stage.CPU_WORKER)
    for step in (LegalizeArithmetic(), LowerControlFlow(), ConvertToLLVM()):
        step.apply(context(), module)
        if through_text:
            text = print_module(module)
            module = parse_module(text)
            assert print_module(module) == text
        verify(module)
    library = jit.load(emit_object(emit(module), partial(jit.machine, jit.host())), "kernel")

    def run(*arrays):
        function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 4)(library.address("kernel"))
        return function(*[array.ctypes.data for array in arrays], *[0] * (4 - len(arrays)))

    return run


def at(b, address, offset):
    return b.op(k.AddOp, address, b.constant(offset, i64))


def load(b, address, type):
    if lanes := info(type).lanes:
        return b.make(simd.LoadOp, [address, b.constant(1, with_lanes(i1, lanes))], [type])[0]
    return b.make(machine.LoadOp, [address], [type])[0]


def store(b, address, value):
    if lanes := info(value.type).lanes:
        b.make(simd.StoreOp, [address, b.constant(1, with_lanes(i1, lanes)), value])
    else:
        b.make(machine.StoreOp, [address, value])


def elementwise(functions, x, y, source, target, lanes):
    """The results of each `function(b, x, y)` over two arrays, as rows."""
    step = lanes or 1
    size = -(-len(x) // step) * step
    result = np.zeros((len(functions), size), dtype(target))

    def build(b, xs, ys, out, _):
        def trip(i, carried):
            def element(base, name):
                return b.op(k.AddOp, base, b.op(k.MulOp, i, b.constant(step * dtype(name).itemsize, i64)))

            operands = [
                load(b, element(base, source), with_lanes(SCALARS[source], lanes)) for base in (xs, ys)
            ]
            for row, function in enumerate(functions):
                store(b, at(b, element(out, target), row * result.strides[0]), function(b, *operands))
            return []

        b.for_(b.constant(size // step, i64), [], trip)

    assert worker(build)(np.resize(x, size), np.resize(y, size), result) == 0
    return result[:, : len(x)]


def pairs(numbers, name):
    return np.array(list(itertools.product(numbers, repeat=2)), dtype(name)).T.copy()


@pytest.mark.parametrize("lanes", [0, 8])
@pytest.mark.parametrize("name", INTEGERS)
def test_integer_division_and_shifts_are_pythons(name, lanes):
    (low, high), bits = info(SCALARS[name]).bounds, info(SCALARS[name]).bits
    numbers = [n for n in (low, low + 1, -8, -7, -1, 0, 1, 2, 7, 8, bits, 100, high - 1, high) if n >= low]
    x, y = pairs(numbers, name)
    meanings = {
        k.FloorDivOp: lambda x, y: x // y if y else None,
        k.ModOp: lambda x, y: x % y if y else None,
        k.ShlOp: lambda x, y: x << y if 0 <= y < bits else 0,
        k.ShrOp: lambda x, y: x >> (y if 0 <= y < bits else bits),
        k.MinOp: min,
    }
    cases = [(op, n) for op in meanings for n in [None, *(n for n in (low, -1, 0, 7, 8, high) if n >= low)]]
    functions = [
        lambda b, x, y, op=op, n=n: b.op(op, x, y if n is None else b.constant(n, x.type)) for op, n in cases
    ]
    for (op, n), row in zip(cases, elementwise(functions, x, y, name, name, lanes).tolist(), strict=True):
        for left, right, got in zip(x.tolist(), y.tolist(), row, strict=True):
            expected = meanings[op](left, right if n is None else n)
            assert expected is None or (got - expected) % 2**bits == 0, (op.name, left, right, n)


@pytest.mark.parametrize("lanes", [0, 4])
@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("target", INTEGERS)
def test_floats_saturate_on_their_way_to_integers(source, target, lanes):
    low, high = info(SCALARS[target]).bounds
    edges = np.array([low, high, low - 1, high + 1, 0.0, 1.0, -1.0, 99.9, -99.9], dtype(source))
    x = np.concatenate([edges, np.nextafter(edges, 0), np.array([np.nan, np.inf, -np.inf], edges.dtype)])
    type = with_lanes(SCALARS[target], lanes)
    (got,) = elementwise([lambda b, x, y: b.convert(x, type)], x, x, source, target, lanes)
    assert got.tolist() == [0 if n != n else int(max(low, min(n, high))) for n in x.tolist()]


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("name", "lanes"), [("f32", 4), ("f32", 8), ("f32", 16), ("f64", 4), ("f64", 8), ("u8", 8), ("i16", 6)]
)
def test_records_move_for_exactly_the_lanes_that_are_on(name, lanes, masked, scattered):
    """Records of several lengths are loaded, then stored and added elsewhere, with collisions."""
    rng = np.random.default_rng(lanes)
    lengths, size, type = (1, 2, 3, 4, 7, 9), dtype(name).itemsize, with_lanes(SCALARS[name], lanes)
    on = np.arange(lanes) % 3 != 1 if masked else np.ones(lanes, bool)
    records = rng.integers(0, lanes // 2, lanes) if scattered else np.arange(lanes)
    control = np.stack([np.where(on, records, 1 << 40), on]).astype(np.int64)
    source = rng.integers(1, 9, (len(lengths), lanes * max(lengths))).astype(dtype(name))
    stored, added = np.full_like(source, 77), np.ones_like(source)

    def build(b, control, source, stored, added):
        words, flags = with_lanes(i64, lanes), with_lanes(i1, lanes)
        mask = b.convert(load(b, at(b, control, 8 * lanes), words), flags) if masked else b.constant(1, flags)
        for row, length in enumerate(lengths):
            places = [at(b, base, row * lanes * max(lengths) * size) for base in (source, stored, added)]
            if scattered:
                offsets = b.op(k.MulOp, load(b, control, words), b.constant(length * size, words))
                places = [b.op(k.AddOp, b.make(simd.SplatOp, [p], [words])[0], offsets) for p in places]
            values = b.make(simd.LoadOp, [places[0], mask], [type] * length)
            # Each vector gets a mark, so that an error in loading cannot cancel one in storing.
            marks = b.convert(b.make(simd.IotaOp, [], [words])[0], type)
            values = [
                b.op(k.AddOp, b.op(k.AddOp, v, marks), b.constant(n, type)) for n, v in enumerate(values)
            ]
            b.make(simd.StoreOp, [places[1], mask, *values])
            b.make(simd.AddToOp, [places[2], mask, *values])

    expected = stored.copy(), added.copy()
    for (row, length), lane in itertools.product(enumerate(lengths), np.flatnonzero(on)):
        record = row, slice(records[lane] * length, (records[lane] + 1) * length)
        value = (source[record] + lane + np.arange(length)).astype(source.dtype)
        expected[0][record] = value
        expected[1][record] += value
    worker(build, through_text=lanes == 4)(control, source, stored, added)
    np.testing.assert_array_equal(stored, expected[0])
    np.testing.assert_array_equal(added, expected[1])


def test_loops_branches_and_exits():
    """Count the steps of the Collatz sequence from each of n starts, and fail at a start of 0."""

    def build(b, starts, count, out, _):
        zero, one, two, three = (b.constant(n, i64) for n in range(4))

        def step(trips, carried):
            odd = b.convert(b.op(k.ModOp, carried[0], two), i1)
            (n,) = b.if_(
                odd,
                lambda: [b.op(k.AddOp, b.op(k.MulOp, carried[0], three), one)],
                lambda: [b.op(k.FloorDivOp, carried[0], two)],
            )
            return [b.op(k.NeOp, n, one), n, b.op(k.AddOp, trips, one)]

        def start(i, carried):
            n = load(b, b.op(k.AddOp, starts, b.op(k.ShlOp, i, three)), i64)
            b.if_(b.op(k.EqOp, n, zero), lambda: b.make(machine.ExitOp, [b.constant(5, i32)]))
            return [b.op(k.AddOp, carried[0], b.loop(None, [n, zero], step)[1])]

        store(b, out, b.for_(load(b, count, i64), [zero], start)[0])

    run, starts = worker(build, through_text=True), np.array([6, 27, 0])
    for count, status, total in [(-1, 0, 0), (0, 0, 0), (1, 0, 8), (2, 0, 119), (3, 5, -1)]:
        out = np.array([-1])
        assert (run(starts, np.array([count]), out), out[0]) == (status, total)


@pytest.mark.parametrize(("name", "lanes"), [("f32", 8), ("f64", 6), ("i32", 16), ("u8", 4)])
def test_work_across_lanes(name, lanes):
    x, type = (np.arange(lanes) * 37 % 11 - 3).astype(dtype(name)), SCALARS[name]
    out, changed = np.zeros(6, x.dtype), np.zeros_like(x)

    def build(b, xs, out, changed, _):
        def reduced(vector, kind):
            attributes = {"kind": string_attr(kind)}
            return b.make(simd.ReduceOp, [vector], [with_lanes(vector.type, 0)], attributes)[0]

        vector = load(b, xs, with_lanes(type, lanes))
        lane = b.convert(load(b, at(b, xs, x.itemsize), type), i32)  # 1, but not as a constant
        large = b.op(k.LtOp, b.constant(3, vector.type), vector)
        results = [
            reduced(vector, "add"),
            reduced(b.convert(vector, with_lanes(i32, lanes)), "max"),
            reduced(large, "any"),
            reduced(large, "all"),
            b.make(simd.ExtractOp, [vector, lane], [type])[0],
            b.make(simd.ExtractOp, [vector, b.constant(3, i32)], [type])[0],
        ]
        b.make(machine.StoreOp, [out, *(b.convert(result, type) for result in results)])
        store(b, changed, b.make(simd.InsertOp, [vector, lane, b.constant(50, type)], [vector.type])[0])

    worker(build, through_text=True)(x, out, changed)
    assert out.tolist() == [x.sum(dtype=x.dtype), x.max(), 1, 0, x[1], x[3]]
    assert changed.tolist() == [x[0], 50, *x[2:]]


@pytest.mark.parametrize("name", ["i8", "u16", "i32", "u64", "f32", "f64"])
def test_atomics_give_the_old_value_and_leave_the_new(name):
    old, new = np.array([-6, 3]).astype(dtype(name))
    expected = {"add": (old + np.array([new]))[0], "min": min(old, new), "max": max(old, new), "exch": new}
    if name[0] != "f":
        expected |= {"and": old & new, "or": old | new, "xor": old ^ new}
    cases = [(kind, [new], result) for kind, result in expected.items()]
    cases += [("cas", [old, new], new), ("cas", [new, new], old)]
    memory, results = np.full(len(cases), old), np.zeros(len(cases), old.dtype)

    def build(b, memory, results, *_):
        for n, (kind, numbers, _) in enumerate(cases):
            operands = [
                at(b, memory, n * old.itemsize),
                *(b.constant(v.item(), SCALARS[name]) for v in numbers),
            ]
            (result,) = b.make(machine.AtomicOp, operands, [SCALARS[name]], {"kind": string_attr(kind)})
            store(b, at(b, results, n * old.itemsize), result)

    worker(build, through_text=True)(memory, results)
    assert memory.tolist() == [result for *_, result in cases]
    assert (results == old).all()


def test_locals_calls_and_callbacks():
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_double), ctypes.c_int64)
    def callback(slots, count):
        seen.extend(slots[:count])
        return 7

    def build(b, function, out, *_):
        (local,) = b.make(k.LocalOp, [], [local_type(f64, 3)])

        def fill(i, carried):
            cube = b.convert(b.op(k.MulOp, i, b.op(k.MulOp, i, i)), f64)
            b.set(local, i, b.make(machine.FunctionOp, [cube], [f64], {"callee": string_attr("cbrt")})[0])
            return []

        b.for_(b.constant(3, i32), [], fill)
        arguments = [load(b, function, i64), *b.make(machine.AddressOfOp, [local], [i64]), b.constant(3, i64)]
        (answer,) = b.make(machine.CallbackOp, arguments, [i32])
        b.make(machine.AddToOp, [out, b.convert(answer, f64), b.get(local, b.constant(2, i32))])

    out = np.array([10.0, 20.0])
    worker(build, through_text=True)(np.array([ctypes.cast(callback, ctypes.c_void_p).value]), out)
    assert (seen, out.tolist()) == ([0, 1, 2], [17, 22])
