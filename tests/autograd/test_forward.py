"""`kg.FwdMode` and `kg.hvp`, through loops, overwrites, collisions and host writes."""

import threading

import numpy as np
import pytest
from differences import assert_close, constant, doubles, gradients, integers, marked_line, parameter

import kerngrad as kg


@kg.kernel
def multiply(a, b, out):
    i = kg.tid()
    out[i] = a[i] * b[i]


@kg.kernel
def cubes(x, loss):
    loss[()] += x[kg.tid()] ** 3


def check_second_order(program, reference, values, rng):
    """The slope along a direction, and the Hessian's product with it, against differences."""
    directions = [rng.randn(*np.shape(value)) for value in values]

    def slope(*at, h=1e-4):
        ahead, behind = (
            reference(*(x + s * h * v for x, v in zip(at, directions, strict=True))) for s in (1, -1)
        )
        return (ahead - behind) / (2 * h)

    arrays = [constant(value) for value in values]
    products = kg.hvp(program, arrays, directions)
    for array, value, product, expected in zip(
        arrays, values, products, gradients(slope, values, 1e-4), strict=True
    ):
        assert (array.numpy() == value).all() and array.grad is None
        assert_close(product, expected, 1e-5)
    with kg.FwdMode(param=arrays, seed=directions):
        loss = program(*arrays)
    assert_close(loss.dual, slope(*values, h=1e-6))


def test_loops_overwrites_and_host_writes(rng):
    @kg.kernel
    def wander(x, rate):
        i, trips = kg.tid(), 0
        while trips < 2 * i:
            x[i] += rate[()] * kg.sin(x[i]) if x[i] > 0.0 else x[i] * rate[()] ** 2
            trips += 1

    def program(x, rate):
        y, loss = x.copy(), doubles()
        wander[5](x, rate)
        y[1:] = x[:-1]
        y[2] = 0.5
        multiply[5](x, y, x)
        cubes[5](x, loss)
        return loss

    def reference(x, rate):
        y, x = x.copy(), x.copy()
        for trip in range(8):
            x += (trip < 2 * np.arange(5)) * np.where(x > 0, rate * np.sin(x), x * rate**2)
        y[1:], y[2] = x[:-1], 0.5
        return np.sum((x * y) ** 3)

    check_second_order(program, reference, [rng.randn(5), np.array(0.2)], rng)


def test_scatters_and_slots_from_atomics(rng):
    @kg.kernel
    def compact(x, used, packed, sums):
        i = kg.tid()
        sums[i % 2] += kg.exp(x[i])
        if x[i] > 0.0:
            packed[kg.atomic_add(used, (), 1)] = x[i] * x[0]

    def program(x):
        packed, sums, loss = doubles(9), doubles(2), doubles()
        compact[9](x, integers(0), packed, sums)
        cubes[9](packed, loss)
        cubes[2](sums, loss)
        return loss

    def reference(x):
        return np.sum((x[x > 0] * x[0]) ** 3) + np.exp(x[::2]).sum() ** 3 + np.exp(x[1::2]).sum() ** 3

    check_second_order(program, reference, [0.5 * rng.randn(9)], rng)


def test_atomic_max_in_a_loop(rng):
    @kg.kernel
    def rising(x, top):
        for j in range(len(x)):
            kg.atomic_max(top, kg.tid() // 2, x[j] ** 2 * (1 + kg.tid()))

    def program(x, top):
        rising[1](x, top)
        rising[4](x[:3], top)
        cubes[3](top, loss := doubles())
        return loss

    def reference(x, top):
        return np.sum(np.maximum(top, [max(x[-1] ** 2, 2 * x[2] ** 2), 4 * x[2] ** 2, 0]) ** 3)

    check_second_order(program, reference, [np.linspace(0.5, 1.5, 40), np.array([0.1, 0.1, 0.7])], rng)


@pytest.mark.parametrize("how", ["store", "exch", "cas", "min"])
def test_the_winner_of_a_collision_brings_its_own_tangent(how, rng):
    @kg.kernel
    def fight(x, at, out, firsts):
        i = kg.tid()
        if kg.static(how == "store"):
            out[at[i]] = x[i]
        elif kg.static(how == "exch"):
            firsts[()] += kg.atomic_exch(out, at[i], x[i]) == 999.0
        elif kg.static(how == "cas"):
            kg.atomic_cas(out, at[i], 999.0, x[i])
        else:
            kg.atomic_min(out, at[i], x[i])

    data = rng.permutation(300) + 1.0
    x, out = constant(data), constant([999.0] * 4)
    with kg.FwdMode(param=[x, out], seed=[3 * data, [3 * 999.0] * 4]):
        fight[300](x, integers(rng.randint(0, 3, 300)), out, integers(0))
    assert (out.numpy() != 999).tolist() == [True, True, True, False]
    assert (out.dual.numpy() == 3 * out.numpy()).all()


def test_a_discarded_value_has_no_tangent():
    @kg.kernel
    def root(x, y):
        y[kg.tid()] = kg.sqrt(x[kg.tid()])

    x, y = constant([0.0, -1.0, 4.0]), doubles(3)
    with kg.FwdMode(param=x, seed=[0, 0, 1]):
        root[3](x, y)
    assert y.dual.numpy().tolist() == [0, 0, 0.25]


def test_refusals_come_at_the_launch_and_across_launches():
    @kg.kernel
    def to_bits(x, bits):
        bits[0] = kg.bit_cast(x[0], kg.i64)

    @kg.kernel
    def from_bits(bits, y):
        y[0] = kg.bit_cast(bits[0], kg.f64)  # <- cast

    x, bits, y = constant([1.5]), kg.zeros(1, kg.i64), doubles(1)
    with kg.FwdMode(param=x):
        to_bits[1](x, bits)
        with pytest.raises(kg.GradientError) as caught:
            from_bits[1](bits.copy(), y)
    assert (caught.value.lineno, y.item()) == (marked_line("cast"), 0)


@pytest.mark.cpu_only
def test_a_tangent_cannot_be_written_into_numpy():
    x = constant([1.0])
    with kg.FwdMode(param=x), pytest.raises(kg.GradientError, match="`out`"):
        multiply[1](x, x, np.zeros(1))


def test_setting_a_parameter_before_its_first_use_keeps_its_seed():
    x, y = doubles(2), doubles(2)
    with kg.FwdMode(param=x, seed=[1, 10]):
        x.assign([3.0, 4.0])
        multiply[2](x, x, y)
        x.fill(5.0)
    assert (y.dual.numpy().tolist(), x.dual.numpy().tolist()) == ([6, 80], [0, 0])


def test_setting_a_parameter_undoes_an_earlier_write_to_a_part_of_it():
    x, y = doubles(2), doubles(2)
    with kg.FwdMode(param=x, seed=[1, 10]):
        x[1] = 7.0
        assert x.dual.numpy().tolist() == [1, 0]
        x.assign([3.0, 4.0])
        multiply[2](x, x, y)
    assert y.dual.numpy().tolist() == [6, 80]


def test_a_write_around_a_parameter_sets_it():
    x, y = doubles(4), doubles(4)
    with kg.FwdMode(param=x[1:3], seed=[1, 10]):
        x[:3] = 5.0
        multiply[4](x, x, y)
    assert y.dual.numpy().tolist() == [0, 10, 100, 0]


def test_a_dual_ends_with_its_value_or_with_the_next_block():
    x, y, z = constant([1.0, 2.0, 3.0]), doubles(3), doubles(3)
    with kg.FwdMode(param=x[1:], seed=[1, 1]):
        multiply[3](x, x, y)
        z.assign(y)
    y[1] = 0.0
    assert y.dual.numpy().tolist() == [0, 0, 6]
    multiply[3](x, x, y)
    with kg.FwdMode(param=y, seed=[1, 1, 1], clear_gradients=False):
        multiply[3](y, z, y)
    assert (y.dual.numpy().tolist(), z.dual.numpy().tolist()) == ([1, 4 + 16, 9 + 54], [0, 4, 6])
    with kg.FwdMode(param=x):
        pass
    assert not z.dual.numpy().any()


def test_threads_keep_their_tangents_apart():
    x, together, results = constant([3.0]), threading.Barrier(2, timeout=120), {}

    def work(seed):
        with kg.FwdMode(param=x, seed=[seed]):
            together.wait()
            multiply[1](x, x, y := doubles(1))
            together.wait()
        results[seed] = y

    threads = [threading.Thread(target=work, args=[seed]) for seed in (1.0, 10.0)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert {seed: y.dual.item() for seed, y in results.items()} == {1: 6, 10: 60}


@pytest.mark.parametrize(
    ("seed", "complaint"),
    [([1.0], "one entry"), ([[1, 2], 1.0], "shape"), ([[1, 2, 3], [1, 2]], r"shape \(3,\)")],
)
def test_a_seed_must_match(seed, complaint):
    with pytest.raises(ValueError, match=complaint):
        kg.FwdMode(param=[doubles(2), doubles(2)], seed=seed)


def test_hvp_is_invisible_and_gives_zeros_for_what_is_linear():
    def program(x, count, unused):
        cubes[count](x, loss := doubles())
        return loss

    x, loss = parameter([1.0, 2.0]), doubles()
    with kg.Tape(loss=loss):
        cubes[2](x, loss)
        products = kg.hvp(program, [x, 2, doubles(1)], [[1, 10], [1]])
    assert [product.numpy().tolist() for product in products] == [[6, 120], [0]]
    assert x.grad.numpy().tolist() == [3, 12]
    assert kg.hvp(lambda x: x[0], [x], [[1, 1]])[0].numpy().tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["max", "min", "exch"])
def test_a_thread_loads_what_its_own_atomic_left(kind):
    atomic = getattr(kg, f"atomic_{kind}")

    @kg.kernel
    def running(x, order, best, out):
        i = kg.tid()
        for n in range(x.shape[1]):
            atomic(best, order[i], x[i, n])
            out[i, n] = best[order[i]] ** 3

    def program(x):
        running[2](x, kg.array([1, 0]), best := kg.zeros(2, kg.f64), out := kg.zeros((2, 4), kg.f64))
        return kg.sum(out) + kg.sum(best**3)

    data = np.array([[1.0, -3.0, 2.0, 4.0], [-1.0, 2.0, 1.5, -2.0]])
    direction = np.arange(1.0, 9.0).reshape(2, 4)
    held = {"max": np.maximum, "min": np.minimum}.get(kind)
    seen = held.accumulate(held(data, 0), axis=1) if held else data
    uses = np.array(
        [[np.sum(row == v) + (row[-1] == v) for v in x] for x, row in zip(data, seen, strict=True)]
    )
    x = kg.array(data, requires_grad=True)
    with kg.FwdMode(param=x, seed=direction):
        total = program(x)
    assert_close(total.dual, np.sum(uses * 3 * data**2 * direction))
    assert_close(kg.hvp(program, [x], [direction])[0], uses * 6 * data * direction)


def test_of_two_exchanges_of_one_value_the_later_leaves_its_tangent():
    @kg.kernel
    def twice(x, at, y):
        for n in range(len(x)):
            kg.atomic_exch(y, at[kg.tid()], x[n])

    x, y = kg.ones(50), kg.zeros(1)
    with kg.FwdMode(param=x, seed=np.arange(50.0)):
        twice[1](x, kg.array([0]), y)
    assert y.dual.item() == 49
