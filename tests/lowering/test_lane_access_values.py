"""Waterfall loops, loads that run ahead, coalesced accesses and tested atomics keep a kernel's values."""

import numpy as np
import optimized
import pytest
from differences import integers, marked_line
from optimized import Products, assert_equal, check_products, check_step, grid, whole_numbers

import kerngrad as kg
from kerngrad.lowering import accesses
from kerngrad.lowering.cpu import addressing

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


def tiles(a, b, y, size, offset):
    i, j = kg.tid()
    tile = (j + offset) // size + 40
    for c in range(4):
        y[i, j] += a[tile, c] * b[i, c]  # <- the tile


def test_a_waterfall_with_divisors_that_change(compiles, rng):
    kernel, (i, j, c) = kg.kernel(tiles), grid(9, 211, 4)
    for size, offset in [(16, 0), (16, -101), (25, -3), (97, 5), (7, 0), (-16, 3), (64, -1), (1000, -100)]:
        model = Products((i, j), ((j + offset) // size + 40, c), (i, c))
        check_products(
            lambda *xs, own=(size, offset): kernel[9, 211](*xs, *own),
            model,
            [(80, 4), (9, 4), (9, 211)],
            rng,
            also_deterministic=size == 25,
        )
    assert "form-waterfall" in compiles.changed


def test_a_waterfall_checks_the_indices_of_its_own_threads(compiles):
    kernel, b, y = kg.kernel(tiles), kg.ones((9, 4)), kg.zeros((9, 208))
    kernel[9, 208](kg.ones((53, 4)), b, y, 16, 0)
    assert_equal(y, np.full((9, 208), 4))
    for offset in (1, -641):
        with pytest.raises(IndexError, match=f"line {marked_line('the tile')}"):
            kernel[9, 208](kg.ones((53, 4)), b, y, 16, offset)
    assert "form-waterfall" in compiles.changed


def test_a_waterfall_on_two_quotients_around_a_loop_that_threads_leave(compiles, rng):
    def march(i, a, b):
        total = 0.0
        for n in range(90):
            total += a[i // 32, n] + b[(i - 70) // 24 + 3, n]
            if total > i % 50:
                break
        return total

    compiled = kg.func(march)

    @kg.kernel
    def each(a, b, y):
        y[kg.tid()] = compiled(kg.tid(), a, b)

    a, b, y = abs(whole_numbers(rng, 130, 90)), whole_numbers(rng, 180, 90), kg.zeros(4099)
    each[4099](kg.array(a), kg.array(b), y)
    assert_equal(y, [march(i, a, b) for i in range(4099)])
    assert "form-waterfall" in compiles.changed


def sparse_product(a, b, y, starts, columns):
    i = kg.tid()
    for n in range(starts[i], starts[i + 1]):
        y[i] += a[n] * b[columns[n]]  # <- the entry


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ragged_rows_that_are_empty_or_long(dtype, compiles, rng):
    kernel, lengths = kg.kernel(sparse_product), rng.choice([0, 0, 1, 7, 8, 9, 17, 300], 1001)
    lengths[-1] = 1
    starts, columns = np.cumsum([0, *lengths]), rng.randint(0, 50, lengths.sum())
    model = Products((np.arange(1001).repeat(lengths),), (np.arange(len(columns)),), (columns,))
    given, shapes = (integers(starts), integers(columns)), [columns.shape, (50,), (1001,)]
    check_products(lambda *xs: kernel[1001](*xs, *given), model, shapes, rng, dtype, also_deterministic=True)
    assert "stream-rows" in compiles.changed


def test_a_ragged_row_that_passes_the_end_of_its_array(compiles):
    starts, columns = integers(np.arange(101) * 3), integers(np.zeros(300))
    with pytest.raises(IndexError, match=f"index 299 (?s:.*)line {marked_line('the entry')}"):
        kg.kernel(sparse_product)[100](kg.ones(299), kg.ones(1), kg.zeros(100), starts, columns)
    assert "stream-rows" in compiles.changed


def moved_in_memory(i, x, y, rows, lengths):
    for n in range(lengths[i]):
        y[i] += x[rows[i], n] + x[i, n]
        rows[i] = (rows[i] + 1) % len(x)


def moved_in_a_local(i, x, y, rows, lengths):
    own = kg.zeros(40, dtype=int)
    for n in range(lengths[i]):
        y[i] += x[own[rows[i]], n] + x[i, n]
        own[rows[i]] += 1


@pytest.mark.parametrize("function", [moved_in_memory, moved_in_a_local])
def test_a_row_that_its_loop_moves_is_not_loaded_ahead(function, compiles, rng):
    compiled = kg.func(function)

    @kg.kernel
    def each(x, y, rows, lengths):
        compiled(kg.tid(), x, y, rows, lengths)

    x, rows, lengths = whole_numbers(rng, 99, 30), rng.randint(0, 40, 99), rng.randint(0, 30, 99)
    y, first = kg.zeros(99), rows * (function is moved_in_memory)
    each[99](kg.array(x), y, integers(rows), integers(lengths))
    assert_equal(y, [sum(x[(first[i] + n) % 99, n] + x[i, n] for n in range(lengths[i])) for i in range(99)])
    assert "stream-rows" in compiles.changed


def pairs(i, x, y, at):
    y[2 * i + 1], y[2 * i] = x[2 * i] - x[2 * i + 1], x[2 * i] + 2 * x[2 * i + 1]


def gathered(i, x, y, at):
    n = at[i]
    y[4 * i] = x[n + 1] - x[n] * x[n - 1]
    y[4 * i + 1] = x[n + 2]


def read_between_stores(i, x, y, at):
    y[4 * i] = x[4 * i]
    y[4 * i + 1] = y[4 * i + at[i] % 2] + x[4 * i + 1]
    y[4 * i + 2] = y[4 * i + 1] + 1
    y[4 * i] = y[4 * i + 3]


def stored_between_loads(i, x, y, at):
    first = y[4 * i]
    y[4 * i + at[i] % 3] = x[4 * i] + x[4 * i + 1]
    y[4 * i + 3] = first + 2 * y[4 * i + 1] + 3 * y[4 * i + 2]


def masked(i, x, y, at):
    if at[i] % 3:
        y[3 * i], y[3 * i + 1], y[3 * i + 2] = x[3 * i + 2], x[3 * i], x[3 * i + 1]


@pytest.mark.parametrize("function", [pairs, gathered, read_between_stores, stored_between_loads, masked])
def test_coalesced_accesses(function, compiles, rng, monkeypatch):
    compiled, runs, find = kg.func(function), [], accesses.runs

    def recorded(*arguments):
        runs.extend(found := list(find(*arguments)))
        return found

    @kg.kernel
    def each(x, y, at):
        compiled(kg.tid(), x, y, at)

    monkeypatch.setattr(accesses, "runs", recorded)
    for dtype in (np.float32, np.float64, np.int8):
        (x, y), at = whole_numbers(rng, 2, 4 * 131, dtype=dtype), rng.randint(1, 4 * 131 - 2, 131)
        each[131](kg.array(x), result := kg.array(y), integers(at))
        for i in range(131):
            function(i, x, y, at)
        assert_equal(result, y)
    assert max(map(len, runs)) > 1


@pytest.mark.parametrize("name", ["min", "max"])
def test_a_tested_atomic_on_special_values(name, compiles):
    """A number replaces NaN, and NaN replaces nothing."""
    atomic = getattr(kg, f"atomic_{name}")

    @kg.kernel
    def each(x, values, at, old):
        i = kg.tid()
        old[i] = atomic(x, at[i], values[i])

    special = np.float32([np.nan, -np.inf, -1, -0.0, 0.0, 1, np.inf])
    first, values = (x.ravel() for x in np.meshgrid(special, special))
    x, old = kg.array(first), kg.zeros(49)
    each[49](x, kg.array(values), integers(range(49)), old)
    assert old.numpy().tobytes() == first.tobytes()
    assert_equal(x, getattr(np, f"f{name}")(first, values))
    assert "test-before-atomics" in compiles.changed


def test_tested_atomics_that_tie_or_collide(compiles, rng):
    @kg.kernel
    def lowest(x, bins, y, wins):
        i = kg.tid()
        if x[i] < kg.atomic_min(y, bins[i], x[i]) and x[i] == -3:
            wins[bins[i]] += 1

    x, bins = whole_numbers(rng, 100_003), rng.randint(0, 37, 100_003)
    arrays = kg.array(x), integers(bins)

    def step():
        lowest[len(x)](*arrays, y := kg.full(37, 9.0), wins := kg.zeros(37, dtype=int))
        return y, wins

    check_step(step, [np.full(37, -3), np.ones(37)], also_deterministic=True)
    assert "test-before-atomics" in compiles.changed


def test_a_thread_sees_its_own_atomics_along_a_row(compiles, rng):
    @kg.kernel
    def twice(x, y, old):
        i = kg.tid()
        for j in range(x.shape[1] - 1):
            old[i, j] = kg.atomic_max(y, i % len(y), j, x[i, j])
            kg.atomic_max(y, i % len(y), j + 1, x[i, j] - 1)

    x, y, old = whole_numbers(rng, 70, 41), kg.full((70, 41), -9.0), kg.zeros((70, 40))
    twice[70](kg.array(x), y, old)
    assert_equal(old, np.c_[np.full(70, -9), x[:, :39] - 1])
    assert "test-before-atomics" in compiles.changed


@pytest.mark.parametrize("threads", [4096, 16411])
@pytest.mark.parametrize(("length", "dtype"), [(3, kg.f32), (4, kg.f32), (3, kg.f64)])
def test_evenly_spaced_records_in_full_and_partial_groups(threads, length, dtype, compiles, rng, monkeypatch):
    ramps, along_ramp = [], addressing.along_ramp
    monkeypatch.setenv("KERNGRAD_COMPILE_SERVERS", "0")
    monkeypatch.setattr(addressing, "along_ramp", lambda *given: ramps.append(given) or along_ramp(*given))
    vector = kg.vector(length, dtype)

    @kg.kernel
    def running_sums(x, y):
        i, total = kg.tid(), vector()
        for link in reversed(range(x.shape[1])):
            total += x[len(x) - 1 - i, link]
            y[2 * i, link] = total

    values, seed = (whole_numbers(rng, n * threads, 9, length, dtype=dtype.numpy) for n in (1, 2))
    x, y = kg.array(values, vector, requires_grad=True), kg.zeros((2 * threads, 9), vector)
    with kg.Tape() as tape:
        running_sums[threads](x, y)
    tape.backward(grads={y: kg.array(seed, vector)})
    expected = np.zeros_like(seed)
    expected[::2] = values[::-1, ::-1].cumsum(1)[:, ::-1]
    assert_equal(y, expected)
    assert_equal(x.grad, seed[::2].cumsum(1)[::-1])
    assert ramps
