"""Every SIMD width gives what one thread at a time gives, forward and in reverse."""

import math

import numpy as np
import pytest
from differences import assert_close, integers, marked_line, parameter

import kerngrad as kg
from kerngrad.compiler import backend

pytestmark = pytest.mark.cpu_only


def divergent(x: kg.Array[kg.vec3], at, out: kg.Array[kg.vec3], total):
    i = kg.tid()
    v = x[i]
    if at[i] % 3 == 0:
        return
    for j in range(at[i] % 7):
        if v.x * j > 2.0:
            break
        if j % 2:
            continue
        v += kg.sin(x[j]) * x[at[j]].y
    out[i] = v if v.z > 0.0 else v * kg.exp(v.z)
    total[()] += v.y


def carried(x: kg.Array[kg.vec3], at, out: kg.Array[kg.vec3], total):
    i = kg.tid()
    v, trips = x[i], 0
    while kg.length_sq(v) < 9.0 and trips < at[i]:
        v[trips % 3] += 0.3 * kg.cos(v.x * v.y) + 0.2
        trips += 1
    out[len(out) - 1 - i] = v


def scattered(x: kg.Array[kg.vec3], at, out: kg.Array[kg.vec3], total):
    i = kg.tid()
    out[at[i]] += x[i] * x[at[i]].x
    if i + 1 < len(x):
        out[i + 1].y += x[i + 1].z * x[i].z
    out[3] += x[i]
    total[()] += x[0].x * math.floor(100 // (at[i] + 1))


def run(function, lanes, values, at, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", str(lanes))
    kernel = kg.kernel(function)
    x, out, total = parameter(values, kg.vec3d), kg.zeros(len(at), kg.vec3d), kg.zeros((), kg.f64)
    arguments = x, integers(at), out, total
    with kg.Tape() as tape:
        kernel[len(at)](*arguments)
    tape.backward(grads={out: values, total: 2.0})
    vectors = f"<{lanes} x double>" in kernel.lower(*arguments, mode="reverse").llvm
    assert vectors or lanes < 2
    return out.numpy(), total.numpy(), x.grad.numpy()


@pytest.mark.parametrize("function", [divergent, carried, scattered])
def test_widths_agree(function, rng, monkeypatch):
    values, at = rng.randn(45, 3), rng.randint(0, 45, 45)
    expected = run(function, 1, values, at, monkeypatch)
    assert expected[2].any()
    for lanes in (0, 4, 16):
        for actual, wanted in zip(run(function, lanes, values, at, monkeypatch), expected, strict=True):
            assert_close(actual, wanted, 1e-13)


@pytest.mark.parametrize("dim", [(1,), (7,), (65,), (3, 1), (5, 17), (2, 3, 9), (2, 3, 2, 11), (301, 1000)])
def test_each_thread_runs_once(dim):
    @kg.kernel
    def count(out):
        out[kg.tid()] += 1

    padded = np.zeros([n + 2 for n in dim], np.int32)
    count[dim](padded[(slice(1, -1),) * len(dim)])
    assert (padded == np.pad(np.ones(dim), 1)).all()


def test_idle_lanes_neither_fail_nor_trap():
    @kg.kernel
    def guarded(x, divisor, out):
        i = kg.tid()
        if i > 0 and divisor[i] != 0:
            out[i] = x[i - 1] // divisor[i]
        if i < 0:
            out[1000] = x[-1000]

    x, divisor = np.int32([-(2**31), 7, 9, 9, 9]), np.int32([0, -1, 0, 2, -4])
    guarded[5](x, divisor, out := np.zeros(5, np.int32))
    assert out.tolist() == [0, -(2**31), 0, 4, -3]


@pytest.mark.parametrize("shape", [(3, 63), (70, 131)])
def test_a_wide_sum_leaves_out_idle_lanes(shape, rng, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", "64")

    @kg.kernel
    def add_up(x, total):
        total[()] += x[kg.tid()] + 1.0

    rows, columns = shape
    data = np.full((rows, columns + 64), np.nan, np.float32)
    data[:, :columns] = rng.randint(0, 100, shape)
    total = kg.zeros(())
    add_up[shape](kg.array(data)[:, :columns], total)
    assert total.item() == np.nansum(data + 1)


def test_the_lane_that_failed_is_the_one_reported():
    @kg.kernel
    def shifted(x, out):
        i = kg.tid()
        if i != 11:
            out[i] = x[i + 2]  # <- past the end

    with pytest.raises(kg.BoundsError, match="index 14 ") as caught:
        shifted[20](kg.zeros(13), kg.zeros(20))
    assert caught.value.lineno == marked_line("past the end")


def test_any_number_of_workers(rng):
    @kg.kernel
    def histogram(x, bins, total):
        v = x[kg.tid()]
        bins[int(v * 10.0)] += v
        total[()] += v

    x = rng.rand(200_003)
    try:
        for threads in (1, 5):
            kg.set_num_threads(threads)
            histogram[len(x)](x, bins := np.zeros(10), total := np.zeros(()))
            assert_close(bins, np.bincount((x * 10).astype(int), x), 1e-12)
            assert_close(total, x.sum(), 1e-12)
    finally:
        kg.set_num_threads(None)


@pytest.mark.parametrize("columns", [33, 65, 7])
def test_a_last_group_that_moves_back_repeats_no_thread(columns):
    @kg.kernel
    def add(x, out, total):
        i, j = kg.tid()
        out[i, j] += x[i, j]
        total[()] += x[i, j]

    data = np.arange(130 * 80, dtype=np.float32).reshape(130, 80) % 11
    for width in (65, columns):  # The first launch has long rows, and its code serves the second.
        out, total, expected = kg.zeros((130, 80)), kg.zeros(()), data * (np.arange(80) < width)
        add[130, width](kg.array(data), out, total)
        assert (out.numpy() == expected).all() and total.item() == expected.sum()


def test_few_threads_get_scalar_code_only_for_a_large_kernel_and_never_lend_it(monkeypatch):
    texts, generate = [], backend.generate
    monkeypatch.setattr(backend, "generate", lambda *both: texts.append(both[0]) or generate(*both))
    monkeypatch.delenv("KERNGRAD_LANES", raising=False)

    @kg.kernel
    def halve(x, times: int):
        v = x[kg.tid()]
        for _ in kg.static(range(times)):
            v = abs(v * 0.5 + 0.625)
        x[kg.tid()] = v

    def compiles_lanes(threads, times):
        texts.clear()
        halve[threads](x, times)
        return " x float>" in texts[-1]

    x = kg.zeros(100)
    assert compiles_lanes(6, 2) and not compiles_lanes(6, 200) and compiles_lanes(100, 200)
    assert_close(x, [1.25] * 100)
