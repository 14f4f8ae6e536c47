"""Loops keep their values and derivatives when their trips are lanes, or threads along a new axis."""

import numpy as np
import optimized
import pytest
from differences import marked_line
from optimized import Products, assert_equal, check_products, check_step, grid, whole_numbers

import kerngrad as kg
from kerngrad.protocol.code import LoopLanes
from kerngrad.protocol.requests import Extracted, Promoted

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


def loop_lanes(compiles):
    return {each.loops for each in compiles.assumptions} - {LoopLanes.NONE}


def promoted(compiles):
    return [each.variant for each in compiles.requests if isinstance(each.variant, Promoted)]


def scaled_rows(a, b, y):
    i = kg.tid()
    scale = b[i]
    for j in range(a.shape[1]):
        y[i, j] = a[i, j] * scale  # <- a row


@pytest.mark.parametrize(("rows", "dtype"), [(1, np.float32), (5, np.float64), (37, np.float32)])
def test_rows_with_tails_and_blocks(rows, dtype, compiles, rng):
    """The cotangent of `scale` is a sum in blocks, which the longest rows have several of."""
    kernel = kg.kernel(scaled_rows)
    for columns in (24, 33, 64, 1031):
        i, j = grid(rows, columns)
        shapes = (rows, columns), (rows,), (rows, columns)
        model = Products((i, j), (i, j), (i,))
        check_products(kernel[rows], model, shapes, rng, dtype, also_deterministic=rows == 5)
    assert loop_lanes(compiles) == {LoopLanes.ROWS}


@pytest.mark.parametrize("threads", [1, 7])
def test_a_sum_of_cotangents_that_is_the_same_in_all_threads(threads, compiles, rng):
    @kg.kernel
    def shared(a, b, y):
        scale = a[kg.tid()]
        for j in range(b.shape[0]):
            y[j] += scale * b[j]

    i, j = grid(threads, 3001)
    check_products(shared[threads], Products((j,), (i,), (j,)), [(threads,), (3001,), (3001,)], rng)
    assert loop_lanes(compiles) == {LoopLanes.ALL}


@pytest.mark.parametrize("threads", [1, 3, 41])
def test_trips_that_add_to_one_element(threads, compiles, rng):
    @kg.kernel
    def sums(x, bins, halves, table, total):
        i = kg.tid()
        total[0] += x[i, 0]
        for j in range(x.shape[1]):
            halves[i, j // 2] += x[i, j]
            table[bins[i, j]] += x[i, j]
            total[0] += x[i, j]

    x, bins = whole_numbers(rng, threads, 202), rng.randint(0, 5, (threads, 202)).astype(np.int32)
    given = kg.array(x), kg.array(bins)

    def step():
        results = kg.zeros((threads, 101)), kg.zeros(5), kg.zeros(1)
        sums[threads](*given, *results)
        return results

    expected = x[:, ::2] + x[:, 1::2], np.bincount(bins.flat, x.flat), [x.sum() + x[:, 0].sum()]
    check_step(step, expected, also_deterministic=True)
    assert loop_lanes(compiles)


@pytest.mark.parametrize("count", [kg.i64, kg.u32])
def test_counts_of_other_types_in_a_divergent_branch(count, compiles, rng):
    @kg.kernel
    def some(x, n: count, y):
        i = kg.tid()
        if i % 3 != 1:
            for t in range(i % 4):
                for j in range(n):
                    if x[i, j] > 0.0:
                        y[i, j] = 2.0 * y[i, j] + x[i, j] + kg.f32(t)

    x, y, expected = whole_numbers(rng, 21, 255), kg.zeros((21, 255)), np.zeros((21, 255))
    some[21](kg.array(x), 251, y)
    for i in (i for i in range(21) if i % 3 != 1):
        for t in range(i % 4):
            expected[i, :251] = np.where(x[i] > 0, 2 * expected[i] + x[i] + t, 0)[:251]
    assert_equal(y, expected)
    assert loop_lanes(compiles) == {LoopLanes.ROWS}


@pytest.mark.parametrize(("rows", "dtype"), [(1, np.float32), (19, np.float32), (3, np.float64)])
def test_math_functions_with_slow_paths(rows, dtype, compiles, rng):
    @kg.kernel
    def waves(x, y):
        i = kg.tid()
        for j in range(x.shape[1]):
            y[i, j] = kg.sin(x[i, j]) + kg.tan(x[i, j]) + kg.abs(x[i, j]) ** kg.cos(x[i, j])

    x = (rng.randn(rows, 45) * rng.choice([1, 1e12], (rows, 45))).astype(dtype)
    y, wide = kg.zeros_like(kg.array(x)), x.astype(float)
    waves[rows](kg.array(x), y)
    terms = np.array([np.sin(wide), np.tan(wide), abs(wide) ** np.cos(wide)])
    assert (abs(y.numpy() - terms.sum(0)) <= 64 * np.finfo(dtype).eps * abs(terms).sum(0)).all()
    assert loop_lanes(compiles)


def test_vectors_as_elements(compiles, rng):
    a, b, seed = whole_numbers(rng, 11, 75, 3), whole_numbers(rng, 11), whole_numbers(rng, 11, 75, 3)
    arrays = kg.array(a, dtype=kg.vec3, requires_grad=True), kg.array(b, requires_grad=True)
    y = kg.zeros((11, 75), dtype=kg.vec3)
    with kg.Tape() as tape:
        kg.kernel(scaled_rows)[11](*arrays, y)
    tape.backward(grads={y: kg.array(seed, dtype=kg.vec3)})
    assert_equal(y, a * b[:, None, None])
    assert_equal(arrays[0].grad, seed * b[:, None, None])
    assert_equal(arrays[1].grad, (seed * a).sum((1, 2)))
    assert loop_lanes(compiles) == {LoopLanes.ROWS}


def test_a_row_that_a_sum_in_order_walks_too(compiles, rng):
    """The sum keeps its order, and reaches the row through a cache that the other loop goes past."""

    @kg.kernel
    def running(x, y):
        i = kg.tid()
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total
        for j in range(x.shape[1]):
            y[i, j] = y[i, j] - total
        for j in range(1, x.shape[1]):
            y[i, j] = y[i, j] + y[i, j - 1]

    x, y = rng.randn(35, 77).astype(np.float32), kg.zeros((35, 77))
    running[35](kg.array(x), y)
    assert_equal(y, (x.cumsum(1) - x.cumsum(1)[:, -1:]).cumsum(1))
    assert loop_lanes(compiles) == {LoopLanes.ROWS}


def test_a_loop_after_one_that_regroups_its_threads(compiles, rng):
    @kg.kernel
    def halving(start, x, y):
        i = kg.tid()
        n, steps = start[i], 0
        while n > 1:
            n, steps = n // 2, steps + 1
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] + kg.f32(steps + i)

    powers, x, y = rng.randint(0, 30, 20_001), whole_numbers(rng, 20_001, 25), kg.zeros((20_001, 25))
    halving[20_001](kg.array((1 << powers).astype(np.int32)), kg.array(x), y)
    assert_equal(y, x + (powers + np.arange(20_001))[:, None])
    assert loop_lanes(compiles) == {LoopLanes.ROWS}


@pytest.mark.parametrize("columns", [70, 100_003], ids=["lanes", "promoted"])
def test_a_row_that_is_too_short(columns, compiles):
    kernel, framed = kg.kernel(scaled_rows), kg.zeros((3, columns))
    with pytest.raises(
        kg.BoundsError, match=rf"index \(\d, {columns - 1}\) is out of bounds for y"
    ) as caught:
        kernel[3](kg.ones((3, columns)), kg.ones(3), framed[:, :-1])
    assert caught.value.lineno == marked_line("a row")
    assert not framed.numpy()[:, -1].any()
    assert promoted(compiles) if columns > 70 else loop_lanes(compiles)


def dense_layer(a, b, y):
    i = kg.tid()
    for j in range(b.shape[1]):
        total = 0.0
        for k in range(b.shape[0]):
            total += a[i, k] * b[k, j]
        y[i, j] = total


def test_a_promoted_loop_whose_adjoint_is_distributed(compiles, rng):
    i, j, k = grid(67, 71, 73)
    model, shapes = Products((i, j), (i, k), (k, j)), [(67, 73), (73, 71), (67, 71)]
    check_products(kg.kernel(dense_layer)[67], model, shapes, rng, also_deterministic=True)
    variants = [each.variant for each in compiles.requests]
    assert any(isinstance(each, Extracted) and isinstance(each.whole, Promoted) for each in variants)


def test_two_loops_are_promoted_in_turn(compiles, rng):
    @kg.kernel
    def outer(a, b, y):
        for i in range(a.shape[0]):
            for j in range(b.shape[0]):
                y[i, j] = a[i] * b[j]

    i, j = grid(9, 30_011)
    check_products(outer[1], Products((i, j), (i,), (j,)), [(9,), (30_011,), (9, 30_011)], rng)
    assert any(isinstance(each.whole, Promoted) for each in promoted(compiles))


def test_a_promoted_loop_as_a_fifth_axis_with_a_count_that_changes(compiles, rng):
    @kg.kernel
    def fifth(x, n: kg.i64, y):
        i, j, p, q = kg.tid()
        for t in range(n):
            y[6 * i + 2 * j + p, q, t] = x[t] + kg.f32(i)

    x = whole_numbers(rng, 12_001)
    for n in (12_001, 11_111, 0, -3):
        y, expected = kg.zeros((12, 2, 12_001)), np.zeros((12, 2, 12_001))
        fifth[2, 3, 2, 2](kg.array(x), n, y)
        expected[:, :, : max(n, 0)] = x[: max(n, 0)] + np.arange(12)[:, None, None] // 6
        assert_equal(y, expected)
    assert promoted(compiles)


def test_a_promoted_update_in_place_keeps_its_residuals(compiles, rng):
    @kg.kernel
    def squares(y):
        i = kg.tid()
        for j in range(y.shape[1]):
            y[i, j] = y[i, j] * y[i, j]

    values, seed = whole_numbers(rng, 2, 3, 100_003)
    x = kg.array(values, requires_grad=True)
    with kg.Tape() as tape:
        squares[3](y := x.copy())
    assert_equal(y, values**2)
    tape.backward(grads={y: kg.array(seed)})
    assert_equal(x.grad, 2 * values * seed)
    assert promoted(compiles)


@pytest.mark.parametrize("columns", [101, 100_003], ids=["lanes", "promoted"])
def test_tangents_and_second_derivatives(columns, compiles, rng):
    (a, u, weights), (b, v) = whole_numbers(rng, 3, 3, columns), whole_numbers(rng, 2, 3)
    kernel = kg.kernel(scaled_rows)

    def scaled(a, b):
        kernel[3](a, b, y := kg.zeros((3, columns)))
        return y

    with kg.FwdMode(param=(arrays := [kg.array(a), kg.array(b)]), seed=[u, v]):
        y = scaled(*arrays)
    assert_equal(y.dual, u * b[:, None] + a * v[:, None])
    arrays = [kg.array(x, requires_grad=True) for x in (a, b)]
    da, db = kg.hvp(lambda *x: kg.sum(scaled(*x) * kg.array(weights)), arrays, [kg.array(u), kg.array(v)])
    assert_equal(da, weights * v[:, None])
    assert_equal(db, (weights * u).sum(1))
    assert promoted(compiles) if columns > 101 else loop_lanes(compiles)


def test_the_trips_of_a_promoted_loop_share_their_threads_draw(compiles):
    @kg.kernel
    def noisy(w, y):
        i, draw = kg.tid(), kg.random()
        for j in range(y.shape[1]):
            total = 0.0
            for k in range(w.shape[0]):
                total += w[k, j]
            y[i, j] = total * draw

    @kg.kernel
    def draws(y):
        y[kg.tid()] = kg.random()

    y, expected = kg.zeros((67, 71)), kg.zeros(67)
    kg.seed(3)
    noisy[67](kg.ones((64, 71)), y)
    kg.seed(3)
    draws[67](expected)
    assert_equal(y, np.outer(expected.numpy(), np.full(71, 64)))
    assert promoted(compiles)


@pytest.mark.parametrize("columns", [101, 100_003], ids=["lanes", "promoted"])
def test_a_batch(columns, compiles, rng):
    import torch

    a, b, kernel = whole_numbers(rng, 2, 3, columns), whole_numbers(rng, 3), kg.kernel(scaled_rows)

    def scaled(a):
        kernel[3](a, kg.array(b), y := kg.zeros_like(a))
        return y

    assert_equal(torch.vmap(kg.torch_op(scaled))(torch.tensor(a)), a * b[:, None])
    assert promoted(compiles) if columns > 101 else loop_lanes(compiles)


@pytest.mark.parametrize("extent", [7, 101, 50_001])
def test_additions_at_wrapped_and_clamped_indices(extent, compiles, rng):
    @kg.kernel
    def shifted(a, b, y):
        i, n = kg.tid(), a.shape[0]
        y[i] = a[(i + 5) % n] * b[kg.min(kg.max(i - 3, 0), n - 1)]

    i = np.arange(50_011)
    model = Products((i,), ((i + 5) % extent,), (np.clip(i - 3, 0, extent - 1),))
    check_products(shifted[i.size], model, [(extent,), (extent,), i.shape], rng)


@pytest.mark.parametrize("idle", [-(2**31), 2**31 - 1])
def test_additions_in_runs_beside_an_idle_lane_with_a_far_index(idle, compiles, rng):
    @kg.kernel
    def wrapped(x, idle: int, y):
        i = kg.tid()
        j = (i + 90) % y.shape[0] if i % 64 != 0 else idle
        if j != idle:
            y[j] += x[i]

    i, x, y = np.arange(50_001), whole_numbers(rng, 50_001), kg.zeros(101)
    wrapped[50_001](kg.array(x), idle, y)
    assert_equal(y, np.bincount((i + 90) % 101, x * (i % 64 != 0)))
