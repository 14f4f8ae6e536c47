"""Gradients stay right with dense residuals, speculation on guards, and results that adopt their memory."""

import numpy as np
import optimized
import pytest
from differences import check_program
from optimized import assert_equal, check_step, whole_numbers

import kerngrad as kg
from kerngrad.jit import workspace
from kerngrad.protocol.code import Role
from kerngrad.runtime.memory import Buffer

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


@pytest.fixture
def slots(monkeypatch):
    """The shape of each array of residuals that has an element for each trip of some loops."""
    shapes, dense = [], workspace._dense

    def recorded(launch, extra, outer, *options, **named):
        shapes.extend([outer] * bool(extra.role is Role.SLOT and extra.trips))
        return dense(launch, extra, outer, *options, **named)

    monkeypatch.setattr(workspace, "_dense", recorded)
    return shapes


def test_residuals_of_counts_that_change_between_launches(compiles, slots, rng):
    @kg.kernel
    def power(x, y, outer: int, inner: int):
        i = kg.tid()
        for _ in range(outer):
            for n in range(min(inner - 4, 3)):
                y[i, n % y.shape[1]] *= x[i]

    data = rng.choice([-2.0, -1, 1, 2], 37)
    x = kg.array(data, requires_grad=True)
    for outer, inner in [(2, 6), (3, 99), (0, 6), (2, -5), (-1, -1), (1, 5), (2, 6)]:

        def step(counts=(outer, inner)):
            with kg.Tape() as tape:
                power[37](x, y := kg.ones((37, 1), dtype=kg.f64), *counts)
                loss = kg.sum(y)
            return tape.gradient(loss, [x])

        trips = max(outer, 0) * len(range(min(inner - 4, 3)))
        check_step(step, [trips * data ** (trips - 1)], also_deterministic=outer == 3)
    assert {(2, 2, 37), (3, 3, 37)} <= set(slots)


def test_residuals_of_loops_in_turn_and_of_one_that_the_launch_only_bounds(compiles, slots, rng):
    @kg.kernel
    def power(x, y, n: int, share):
        i, j = kg.tid()
        for t in range(n):
            y[i, j, t % y.shape[2]] *= x[i, j]
        for t in range(min(int(share * 10), 9)):
            y[i, j, t % y.shape[2]] *= x[i, j]
        for t in range(n - n + 1):
            y[i, j, t % y.shape[2]] *= x[i, j]
        for t in range(len(x)):
            y[i, j, t % y.shape[2]] *= x[i, j]

    data = rng.choice([-2.0, -1, 1, 2], (3, 19))
    x, y = kg.array(data, requires_grad=True), kg.ones((3, 19, 1), dtype=kg.f64)
    with kg.Tape() as tape:
        power[3, 19](x, y, 4, 0.25)
    tape.backward(grads={y: np.ones(y.shape)})
    assert_equal(x.grad, 10 * data**9)
    assert {(4, 3, 19), (3, 3, 19)} <= set(slots)


@pytest.mark.parametrize("size", [9, 67], ids=["in place", "distributed"])
def test_a_zero_cotangent_beats_an_infinite_operand(size, compiles, rng):
    @kg.kernel
    def product(a, b, y):
        i, j = kg.tid()
        for k in range(a.shape[1]):
            y[i, j] += a[i, k] * b[k, j] + a[i, 0] * b[k, 0]

    a, b, seed = (whole_numbers(rng, size, size) for _ in range(3))
    seed[3], seed[:, 5] = 0, 0
    by_a, by_b = seed @ b.T, a.T @ seed
    by_a[:, 0] += seed.sum(1) * b[:, 0].sum()
    by_b[:, 0] += seed.sum(1) @ a[:, 0]
    a[3, ::2], b[::2, 5], b[1, 5] = np.inf, -np.inf, np.nan
    arrays, weights = [kg.array(x, requires_grad=True) for x in (a, b)], kg.array(seed)

    def step():
        for array in arrays:
            array.grad.fill(0)
        with kg.Tape() as tape:
            product[size, size](*arrays, y := kg.zeros((size, size)))
        tape.backward(grads={y: weights})
        return [array.grad.copy() for array in arrays]

    check_step(step, [by_a, by_b], also_deterministic=True)
    assert size == 9 or "speculate-guards" in compiles.changed


def test_a_tangent_is_nan_only_where_the_infinity_counts(compiles, rng):
    @kg.kernel
    def rows(a, x, y):
        i, total = kg.tid(), 0.0
        for k in range(len(x)):
            total += a[i, k] * x[k]
        y[i] = total

    a, tangent = whole_numbers(rng, 41, 23), np.float32(np.arange(23) % 3)
    expected = a @ tangent
    a[::5, 3], a[7, 1], a[8, 2], a[9, 1:3] = np.inf, np.nan, np.inf, (np.inf, -np.inf)
    expected[7:10] = np.nan, np.inf, np.nan
    x, y = kg.ones(23), kg.zeros(41)
    with kg.FwdMode(param=x, seed=tangent):
        rows[41](kg.array(a), x, y)
    assert_equal(y.dual, expected)
    assert "speculate-guards" in compiles.changed


@pytest.fixture
def adopted(monkeypatch):
    """The buffers whose memory another has taken over."""
    found, point_at = [], Buffer.point_at
    monkeypatch.setattr(Buffer, "point_at", lambda *xs: found.append(xs[1].nbytes) or point_at(*xs))
    return found


def test_gradients_share_memory_with_nothing(adopted):
    x, y, unused = (kg.array([1.0, 2, 3], requires_grad=True) for _ in range(3))
    with kg.Tape() as tape:
        loss = kg.sum(x * x + y)
    first = tape.gradient(loss, [x, y, unused], retain_graph=True)
    twice = tape.gradient(loss, [x, x, y[::-1]], retain_graph=True)
    tape.backward(loss)
    results = [*first, *twice, x.grad, y.grad]
    expected = [[2, 4, 6], [1, 1, 1], [0, 0, 0], [2, 4, 6], [2, 4, 6], [1, 1, 1], [2, 4, 6], [1, 1, 1]]
    for result in results:
        result.assign(result + 10)
        kg.full(3, 99.0)  # It would take memory that had been freed.
    for result, wanted in zip(results, expected, strict=True):
        assert_equal(result, np.add(wanted, 10))
    assert adopted


def test_gradients_of_parts_and_of_a_seed_itself(adopted):
    x, alone = kg.array([[1.0, 2], [3, 4]], requires_grad=True), kg.array(5.0, requires_grad=True)
    with kg.Tape() as tape:
        loss = kg.sum(x * x) * alone
    for part, wanted in [(x[0], [10, 20]), (x[::-1], [[30, 40], [10, 20]]), (x.reshape(4), [10, 20, 30, 40])]:
        assert_equal(tape.gradient(loss, [part], retain_graph=True)[0], wanted)
    (one,) = tape.gradient(alone, [alone], retain_graph=True)
    assert one.item() == 1
    one.fill(7)
    assert tape.gradient(loss, [alone])[0].item() == 30
    assert adopted


def test_gradients_of_an_inner_tape_after_the_outer_has_ended(adopted):
    x, y = (kg.array([1.0, 2, 3], requires_grad=True) for _ in range(2))
    with kg.Tape(), kg.Tape() as inner:
        loss = kg.sum((x + y) ** 2)
    for _ in range(2):
        for result in inner.gradient(loss, [x, y], retain_graph=True):
            assert_equal(result, [4, 8, 12])
            result.fill(7)
    assert adopted


def stores_of_its_own(i, x, y):
    for j in range(x.shape[1]):
        y[i, j] = y[i, j] * x[i, j] + x[i, 0]
        if x[i, j] > 1.3:
            break


def a_running_maximum(i, x, y):
    top = x[i, 0]
    for j in range(x.shape[1]):
        top = max(top, x[i, j])
        y[i, j] = y[i, j] * top


def a_maximum_of_what_it_stores(i, x, y):
    top = x[i, 0]
    for j in range(x.shape[1]):
        y[i, j] = y[i, j] * x[i, j]
        top = max(top, y[i, j])
    y[i, 0] = top


def a_sum_of_what_it_replaces(i, x, y):
    total = 0.0
    for j in range(x.shape[1]):
        total += y[i, j] * y[i, j]
        y[i, j] = x[i, j] * y[i, j]
        y[i, j] += y[i, j] * x[i, 0]
    y[i, 0] *= total


def rows_in_turn(i, x, y):
    for n in range(1, x.shape[1] - 6):
        for j in range(x.shape[1] - n):
            y[i, n + j] = y[i, n + j] * x[i, j]


@pytest.mark.parametrize(
    "function",
    [
        stores_of_its_own,
        a_running_maximum,
        a_maximum_of_what_it_stores,
        a_sum_of_what_it_replaces,
        rows_in_turn,
    ],
)
def test_a_loop_whose_trips_write_their_own_elements(function, rng):
    compiled = kg.func(function)

    @kg.kernel
    def each(x, y):
        compiled(kg.tid(), x, y)

    def program(x, y):
        each[3](x, y := y.copy())
        return y

    def reference(x, y):
        for i in range(3):
            function(i, x, y)
        return y

    check_program(program, reference, rng.uniform(0.5, 1.5, (2, 3, 10)))
