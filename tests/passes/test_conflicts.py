"""Atomics that overwrite: one winner carries the derivative, in both modes and in reverse over forward."""

import numpy as np
import pytest
from differences import assert_close, constant, doubles, integers, parameter

import kerngrad as kg

EMPTY = 99.0


def scatter_by(how):
    @kg.kernel
    def scatter(x, at, y):
        i = kg.tid()
        if kg.static(how == "min"):
            kg.atomic_min(y, at[i], x[i] ** 2)
        elif kg.static(how == "exch"):
            kg.atomic_exch(y, at[i], x[i] ** 2)
        else:
            kg.atomic_cas(y, at[i], EMPTY, x[i] ** 2)

    return scatter


@kg.kernel
def lowest(x, y):
    kg.atomic_min(y, 0, x[kg.tid()])


@kg.kernel
def total(y, loss):
    loss[()] += y[kg.tid()]


@pytest.mark.parametrize(
    ("held", "offered", "winner"),
    [
        (5.0, [7.0, 5.0], "held"),
        (0.0, [-0.0], "held"),
        (-0.0, [0.0], "held"),
        (5.0, [np.nan, 6.0], "held"),
        (np.nan, [np.nan], "held"),
        (np.nan, [np.nan, 3.0, np.nan], 1),
        (5.0, [4.0, -np.inf, 3.0], 1),
    ],
)
def test_both_modes_break_ties_alike(held, offered, winner):
    expected = np.eye(len(offered) + 1)[-1 if winner == "held" else winner]
    seeds = np.arange(1.0, len(expected) + 1)
    x, y = constant(offered), constant([held])
    with kg.FwdMode(param=[x, y], seed=[seeds[:-1], seeds[-1:]]):
        lowest[len(x)](x, y)
    assert y.dual.item() == seeds @ expected

    x, start, y = parameter(offered), parameter([held]), doubles(1)
    with kg.Tape() as tape:
        y.assign(start)
        lowest[len(x)](x, y)
    tape.backward(grads={y: [1.0]})
    assert [*x.grad.numpy(), *start.grad.numpy()] == expected.tolist()


@pytest.mark.parametrize("how", ["min", "exch", "cas"])
def test_of_many_equal_values_exactly_one_leaves_its_tangent(how):
    x, y = constant(np.ones(300)), constant([EMPTY] * 3)
    with kg.FwdMode(param=x, seed=np.arange(300.0)):
        scatter_by(how)[300](x, integers(np.arange(300) % 3), y)
    winners = y.dual.numpy() / 2
    assert (winners % 3).tolist() == [0, 1, 2] and (winners < 300).all()


@pytest.mark.parametrize("how", ["min", "exch", "cas"])
def test_a_hessian_follows_the_winner_even_if_all_tangents_are_equal(how, rng):
    """With a direction of 1 / x, every x ** 2 has the tangent 2, so only the values tell who won."""
    data, at, seen = 2.0 ** -rng.permutation(24), rng.permutation(24) % 3, []

    def program(x):
        y, loss = constant([EMPTY] * 3), doubles()
        scatter_by(how)[24](x, integers(at), y)
        total[3](y, loss)
        seen.append(y.numpy().copy())
        return loss

    (product,) = kg.hvp(program, [constant(data)], [1 / data])
    won = data**2 == seen[0][at]
    assert won.sum() == 3
    assert_close(product, won * 2 / data)


def test_a_tangent_follows_values_that_depend_on_the_order_of_threads(rng):
    @kg.kernel
    def race(x, arrivals, y):
        i = kg.tid()
        weight = kg.f64((i + kg.atomic_add(arrivals, (), 1)) % 7 + 1)
        kg.atomic_max(y, i % 2, x[i] * weight)

    data = rng.rand(200) + 1
    x, y = constant(data), doubles(2)
    with kg.FwdMode(param=x, seed=2 * data):
        race[200](x, integers(0), y)
    assert y.numpy().min() > 1 and (y.dual.numpy() == 2 * y.numpy()).all()


def test_overlapping_views_of_vectors_share_their_winners(rng):
    @kg.kernel
    def highest(x, first, second):
        i = kg.tid()
        kg.atomic_max(first, 1, x[i])
        kg.atomic_max(second, 0, x[i] * x[i])

    data = rng.rand(40, 2) * [0.9, 3] + 0.05
    x, y = kg.array(data, dtype=kg.vec2), kg.zeros(3, dtype=kg.vec2)
    with kg.FwdMode(param=x, seed=data):
        highest[40](x, y, y[1:])
    top = data.max(axis=0)
    np.testing.assert_allclose(y.dual.numpy(), [[0, 0], [top[0], 2 * top[1] ** 2], [0, 0]], rtol=1e-6)


def test_a_launch_with_many_writes_runs_once(capfd):
    @kg.kernel
    def rising(x, at, y):
        print("ran")
        for n in range(len(x)):
            kg.atomic_max(y, at[kg.tid()], x[n])

    x, y = constant(np.arange(1.0, 2001)), doubles(1)
    with kg.FwdMode(param=x, seed=-np.arange(1.0, 2001)):
        rising[1](x, integers([0]), y)
    assert y.dual.item() == -2000
    assert capfd.readouterr().out == "ran\n"


@pytest.mark.cpu_only
@pytest.mark.parametrize("how", ["min", "exch", "cas"])
def test_workers_that_meet_leave_each_value_with_its_own_tangent(how):
    """Every worker sweeps the same few elements, with ever smaller values."""
    data = np.linspace(2, 1, 400_000)
    scatter, at = scatter_by(how), integers(np.arange(len(data)) % 64)
    for _ in range(5):
        x, y = constant(data), constant([EMPTY] * 64)
        with kg.FwdMode(param=x, seed=data):
            scatter[len(data)](x, at, y)
        assert (y.dual.numpy() == 2 * y.numpy()).all()


def test_an_overwriting_atomic_among_used_counters_is_no_data_under_a_lock():
    @kg.kernel
    def queue(x, counter, slots, best):
        i = kg.tid()
        v, trips = x[i], 0
        while trips < kg.atomic_add(counter, 0, 1) % 2:
            trips += 1
            slots[kg.atomic_add(counter, 1, 1)] = 1
        kg.atomic_max(best, 0, v * v + 0.0 * trips)
        slots[kg.atomic_add(counter, 1, 1)] += 1

    for mode in ("forward", "reverse"):
        x, counter, best = kg.array([1.0, 3.0, 2.0], requires_grad=True), kg.zeros(2, int), kg.zeros(1)
        with kg.FwdMode(param=x, seed=[1.0, 10.0, 100.0]) if mode == "forward" else kg.Tape(loss=best):
            queue[3](x, counter, kg.zeros(16, int), best)
        assert best.item() == 9
        assert best.dual.item() == 60 if mode == "forward" else x.grad.numpy().tolist() == [0, 6, 0]
