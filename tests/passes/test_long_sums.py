"""Sums of very many f32 terms: in one thread, in adjoints and tangents, beside atomics, and across launches.

Where a GPU has to run the test too, the sum starts so large that f32 would ignore each of its few terms.
"""

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, integers, parameter

import kerngrad as kg

TENTH = float(np.float32(0.1))
LARGE = 2.0**24


@pytest.fixture(params=[1, 5])
def threads(request):
    kg.set_num_threads(request.param)
    yield
    kg.set_num_threads(None)


def one_element(a, v, trips):
    for _ in range(trips):
        a[kg.tid(), 0] += v


def nested(a, v, trips):
    for _ in range(trips // 50):
        for j in range(100):
            if j % 2 == 0:
                a[kg.tid(), 0] += v


def watched(a, v, trips):
    while trips > 0:
        a[kg.tid(), 0] += v
        trips -= 1 if a[kg.tid(), 0] > 0.0 else trips


def in_turn(a, v, trips):
    for k in range(2 * trips):
        a[kg.tid(), k % 2] += v


def in_turn_and_read(a, v, trips):
    for k in range(2 * trips):
        a[kg.tid(), k % 2] += v
    assert a[kg.tid(), 0] == a[kg.tid(), 1]


def along_a_row(a, v, trips):
    for _ in range(trips):
        for j in range(a.shape[1]):
            a[kg.tid(), j] += v


def with_neighbours(a, v, trips):
    for _ in range(trips // 2):
        a[kg.tid(), 0] += v
        a[kg.min(kg.tid() + 1, len(a) - 1), 0] += v * (kg.tid() < len(a) - 1)
        a[kg.tid(), 0] += v * (kg.tid() == 0)


def own_atomic(a, v, trips):
    for _ in range(trips):
        assert kg.atomic_add(a, (kg.tid(), 0), v) >= 0.0


def shared_atomic(a, v, trips):
    for k in range(trips):
        assert kg.atomic_add(a, ((kg.tid() + k) % len(a), 0), v) >= 0.0


def beside_an_atomic(a, v, trips):
    for k in range(trips):
        a[(kg.tid() + k) % len(a), 0] += v
        kg.atomic_max(a, (kg.tid(), 0), 0.0)


IN_LOOPS = [one_element, nested, watched, in_turn, in_turn_and_read, along_a_row, with_neighbours]
IN_LOOPS += [own_atomic, shared_atomic, beside_an_atomic]


@pytest.mark.parametrize("body", IN_LOOPS)
def test_terms_that_are_small_beside_their_element(body):
    a, add = kg.full((3, 2), LARGE), kg.kernel(body)
    add[3](a, 0.75, 400)
    np.testing.assert_allclose(a.numpy()[:, 0], LARGE + 300, rtol=0, atol=8)


@pytest.mark.cpu_only
@pytest.mark.parametrize("body", IN_LOOPS)
def test_millions_of_terms(body, threads):
    a, add = kg.zeros((3, 2)), kg.kernel(body)
    add[3](a, 0.1, 10)  # Code for a short loop must not serve a long one.
    add[3](a, 0.1, 1_000_000)
    assert_close(a[:, 0], [TENTH * (1_000_010 if body is not nested else 1_000_000)] * 3, 3e-6)


@pytest.mark.cpu_only
def test_a_hundred_million_terms_from_one_thread():
    kg.kernel(one_element)[1](a := kg.zeros((1, 1)), 0.1, 100_000_000)
    assert_close(a, [[TENTH * 1e8]], 2e-6)


@pytest.mark.cpu_only
def test_a_short_loop_still_adds_in_place():
    add, a = kg.kernel(along_a_row), kg.zeros((64, 50))
    assert "private copy" not in add.explain(a, 0.1, 100, dim=64)
    assert "private copy" in add.explain(a, 0.1, 1000, dim=64)


def test_a_variable_is_still_summed_in_f32():
    @kg.kernel
    def total(a, trips: int):
        s = a[1]
        for _ in range(trips):
            s += 0.75
        a[0] = s

    total[1](a := kg.array([0.0, LARGE]), 100)
    assert a.numpy()[0] == LARGE


@pytest.mark.parametrize("shared", [False, True])
def test_a_store_ends_what_rounding_left_over(shared):
    @kg.kernel
    def restart(a, at, trips: int):
        i = at[kg.tid()] if kg.static(shared) else kg.tid()
        for k in range(trips):
            if k == 3:
                a[i] = 1.0
            a[i] += 0.25 if k < 3 else 2.0**-10

    restart[2](a := kg.full(2, LARGE), integers([1, 0]), 5)
    assert_close(a, [1 + 2.0**-9] * 2, 0)


@pytest.mark.parametrize("body", [one_element, watched, in_turn_and_read, shared_atomic])
def test_a_sum_that_overflows_is_infinite(body):
    kg.kernel(body)[2](a := kg.zeros((2, 2)), 2e36, 300)
    assert (a.numpy()[:, 0] == np.inf).all()


def test_an_addition_that_never_runs_touches_nothing():
    @kg.kernel
    def add(a, trips: int):
        for _ in range(trips):
            if kg.tid() < len(a):
                a[kg.tid()] += 1.0

    memory = kg.zeros(40)
    add[40](memory[:3], 70)
    assert_close(memory, [70] * 3 + [0] * 37, 0)


@pytest.mark.parametrize("extent", [8, heavy(1 << 20)], ids=["with a copy", "with none"])
def test_threads_add_small_and_subnormal_terms(extent):
    @kg.kernel
    def scatter(a, at, v, total):
        i = kg.tid()
        a[at[i]] += v[at[i]]
        total[()] += v[1]

    a, total, tiny = kg.zeros(extent), kg.full((), 2.0**-140), 2.0**-145
    a[0], a[1], a[-1] = LARGE, tiny, tiny
    scatter[900](
        a,
        integers(np.tile([0, 1, extent - 1], 300)),
        kg.array(np.r_[0.75, tiny, np.zeros(extent - 2)], kg.f32),
        total,
    )
    np.testing.assert_allclose(a.numpy()[0], LARGE + 225, rtol=0, atol=4)
    assert a.numpy()[[1, -1]].tolist() == [301 * tiny, tiny] and total.item() == 932 * tiny


# Derivatives


def hoisted(w, x, trips, loss):
    u = w[kg.tid()]
    for k in range(trips):
        loss[()] += u * x[kg.min(k, 1)]


def reloaded(w, x, trips, loss):
    for k in range(trips):
        loss[()] += w[kg.tid()] * x[kg.min(k, 1)]


def diverging(w, x, trips, loss):
    u, k = w[kg.tid()], 0
    while k < trips and u > 0.0:
        loss[()] += u * x[kg.min(k, 1)]
        k += 1


def in_two_loops(w, x, trips, loss):
    u = w[kg.tid()]
    for j in range(trips // 50):
        for k in range(50):
            loss[()] += u * x[kg.min(j + k, 1)]


def in_a_recurrence(w, x, trips, loss):
    u = w[kg.tid()]
    gain = u
    for k in range(trips):
        loss[()] += u * x[kg.min(k, 1)] + (gain - kg.detach(gain)) * 2.0**-100
        gain = kg.sin(gain)


def seldom_replaced(w, x, trips, loss):
    u = 0.5 * w[kg.tid()]
    for k in range(trips):
        loss[()] += u * x[kg.min(k, 1)] * (2.0 if k <= trips // 2 else 0.5)
        if k == trips // 2:
            u = 4.0 * u if x[0] > 0.0 else u


@kg.func
def weighed(u, x, trips):
    s = 0.0
    for k in range(trips):
        s += u * x[kg.min(k, 1)]
    return s


def within_the_kernel(w, x, trips, loss):
    loss[()] += kg.detach(kg.grad(weighed)(w[kg.tid()], x, trips)) * w[kg.tid()]


ADJOINTS = [hoisted, reloaded, diverging, in_two_loops, in_a_recurrence, seldom_replaced, within_the_kernel]


def slopes(body, x, trips, mode):
    w, loss, weigh = parameter([1.0, 1.0], kg.f32), kg.zeros(()), kg.kernel(body)
    if mode == "forward":
        with kg.FwdMode(param=w, seed=[1.0, 0.0]):
            weigh[2](w, kg.array(x), trips, loss)
        return [loss.dual.item()] * 2
    with kg.Tape(loss=loss, checkpoint=mode == "checkpoint"):
        weigh[2](w, kg.array(x), trips, loss)
    return w.grad.numpy()


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", ["reverse", "checkpoint", "forward"])
@pytest.mark.parametrize("body", ADJOINTS)
def test_the_derivative_of_a_sum_of_a_million_terms(body, mode):
    assert_close(slopes(body, [0.1, 0.1], 1_000_000, mode), [TENTH * 1e6] * 2, 3e-6)


@pytest.mark.parametrize("body", [hoisted, reloaded, heavy(diverging), heavy(within_the_kernel)])
def test_the_derivative_of_a_sum_with_one_large_term(body):
    """The terms of its own block may be lost beside it."""
    np.testing.assert_allclose(slopes(body, [LARGE, 0.75], 600, "reverse"), LARGE + 450, rtol=0, atol=52)


@pytest.mark.cpu_only
def test_an_unrolled_sum_and_its_derivative():
    @kg.kernel
    def weigh(w, x, y):
        u = w[kg.tid()]
        for k in kg.static(range(250)):
            y[kg.tid()] += u * x[k]

    w, y = parameter([1.0], kg.f32), kg.full(1, LARGE)
    with kg.Tape() as tape:  # The adjoint meets the large term first, and may lose the rest of its block.
        weigh[1](w, kg.array([0.75] * 249 + [LARGE]), y)
    tape.backward(grads={y: 1.0})
    np.testing.assert_allclose(y.numpy(), 2 * LARGE + 187, rtol=0, atol=4)
    np.testing.assert_allclose(w.grad.numpy(), LARGE + 187, rtol=0, atol=52)


@pytest.mark.cpu_only
def test_second_derivatives_of_a_long_sum():
    @kg.kernel
    def squares(w, trips: int, loss):
        u = w[kg.tid()]
        for _ in range(trips):
            loss[()] += 0.1 * u * u

    def energy(w):
        squares[1](w, 1_000_000, loss := kg.zeros(()))
        return loss

    assert_close(kg.hvp(energy, [kg.ones(1)], [kg.ones(1)])[0], [2 * TENTH * 1e6], 3e-6)


@pytest.mark.parametrize("checkpoint", [False, heavy(True)])
@pytest.mark.parametrize("launches", [330, pytest.param(20_000, marks=pytest.mark.cpu_only)])
def test_a_gradient_that_many_launches_add_to(launches, checkpoint):
    @kg.kernel
    def weigh(w, factor: float, t: int, y):
        y[t] = factor * w[kg.tid()]

    w, y = parameter([1.0], kg.f32), kg.zeros(launches + 1)
    with kg.Tape(checkpoint=checkpoint) as tape:
        weigh[1](w, 0.1, 0, y)
        doubled = 2.0 * w  # Its cotangent is gathered, and then read.
        for t in range(launches):
            weigh[1](w if t % 2 else doubled, 0.1, t + 1, y)
        loss = kg.sum(y)
    tape.backward(loss)
    assert_close(w.grad, [TENTH * (1 + 1.5 * launches)], 3e-6)
