"""Threads that are regrouped inside a loop give what plain Python gives for each."""

import numpy as np
import pytest
from differences import integers, marked_line

import kerngrad as kg
from kerngrad.lowering.cpu import features

pytestmark = pytest.mark.cpu_only


def is_regrouped(kernel, *arguments, dim, mode="primal"):
    """Narrow CPUs never regroup, so there the tests check only the values."""
    return (
        "regrouped" in kernel.explain(*arguments, dim=dim, mode=mode)
        or features.lanes(features.of_host()) < 8
    )


def collatz(start, limit):
    n, steps, peak, odd = start, 0, 0.0, False
    for _ in range(limit):
        if n == 1:
            break
        odd = n % 2 == 1
        n = 3 * n + 1 if odd else n // 2
        steps, peak = steps + 1, max(peak, n + start / 4)
    return n, steps, peak, odd


@pytest.mark.parametrize("lanes", [0, 2, 8, 64])
def test_every_kind_of_value_returns_to_its_thread(lanes, rng, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", str(lanes))
    walk = kg.func(collatz)

    @kg.kernel(precision=kg.f64)
    def follow(starts, limits, out):
        i, j = kg.tid()
        start, scale = starts[i, j], limits[0, 0]
        before = out[i, j].w
        n, steps, peak, odd = walk(start, limits[i, j])
        out[i, j] = kg.vec4d(n, steps + scale * j, peak, before + odd)

    for shape in [(1, 1), (3, 37), (1, 1024), (2, 2500)]:
        starts, limits = rng.randint(1, 2**36, shape), rng.randint(-5, 120, shape)
        starts[:, ::3] >>= 30
        arguments = kg.array(starts, dtype=kg.i64), integers(limits), kg.full(shape, 7.0, kg.vec4d)
        follow[shape](*arguments)
        expected = np.array([*map(collatz, starts.ravel().tolist(), limits.flat)]).reshape(*shape, 4)
        expected[..., 1] += limits[0, 0] * np.arange(shape[1])
        expected[..., 3] += 7
        np.testing.assert_array_equal(arguments[2].numpy(), expected)
    assert is_regrouped(follow, *arguments, dim=shape)


def test_sums_and_scatters_inside_the_loop_and_their_gradient(rng):
    @kg.kernel
    def spread(counts, weights, bins, total):
        count = counts[kg.tid()]
        for j in range(count):
            bins[(count + j) % 7] += weights[j]
            total[()] += weights[j] ** 2

    counts, values = rng.randint(0, 200, 3000), rng.randint(1, 9, 200)
    weights = kg.array(values, dtype=kg.f64, requires_grad=True)
    arguments = integers(counts), weights, kg.zeros(7, kg.f64), kg.zeros((), kg.f64)
    with kg.Tape() as tape:
        spread[3000](*arguments)
    tape.backward(arguments[3])
    runs = np.arange(200) < counts[:, None]
    bins = np.bincount(((counts[:, None] + np.arange(200)) % 7).ravel(), (runs * values).ravel())
    np.testing.assert_array_equal(arguments[2].numpy(), bins)
    assert arguments[3].item() == (runs * values**2).sum()
    np.testing.assert_array_equal(weights.grad.numpy(), 2 * values * runs.sum(0))
    assert is_regrouped(spread, *arguments, dim=3000)


def test_a_value_that_crosses_the_loop_is_used_without_its_operands(rng):
    @kg.kernel
    def count(starts, weights, bins, total):
        start = starts[kg.tid()]
        place, weight = 3 * start + 1, kg.f64(weights[start])
        bins[place - 1] += weight * weight
        n, steps = start + 1, 0
        while n != 1:
            n = 3 * n + 1 if n % 2 == 1 else n // 2
            steps += place % 2
        bins[place] += steps
        total[()] += weight

    starts, weights = rng.randint(0, 50, 3000), rng.randint(1, 9, 50)
    arguments = integers(starts), kg.array(weights, kg.f32), kg.zeros(150, kg.f64), kg.zeros((), kg.f64)
    count[3000](*arguments)
    steps = np.array([collatz(start + 1, 1000)[1] * ((3 * start + 1) % 2) for start in range(50)])
    expected = np.bincount(starts)[:, None] * np.stack([weights**2, steps, np.zeros(50)], axis=1)
    np.testing.assert_array_equal(arguments[2].numpy(), expected.ravel())
    assert arguments[3].item() == weights[starts].sum()
    assert is_regrouped(count, *arguments, dim=3000)


def test_a_failure_in_a_late_round_names_its_own_index():
    @kg.kernel
    def chase(links, ends):
        j = kg.tid()
        while j != 0:
            j = links[j]  # <- off the end
        ends[kg.tid()] = j + 1

    links, ends = np.arange(2000) // 2, kg.zeros(2000, int)
    chase[2000](integers(links), ends)
    assert (ends.numpy() == 1).all() and is_regrouped(chase, integers(links), ends, dim=2000)
    links[1500:] = np.arange(1501, 2001)
    with pytest.raises(kg.BoundsError, match="index 2000 ") as caught:
        chase[2000](integers(links), ends)
    assert caught.value.lineno == marked_line("off the end")


def test_a_loop_of_uneven_length_is_reversed_across_a_long_one():
    @kg.kernel
    def both(x, counts, y, z):
        i = kg.tid()
        for j in range(counts[i]):
            y[i, j] = 2.0 * x[i, j]
        n, steps = i % 97 + 1, 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
            for _ in kg.static(range(12)):
                n = n // 2 if n % 4 == 0 else n
        z[i] = x[i, 0] * steps

    counts = np.where(np.arange(2048) % 1024 < 16, 6, 1)
    x, y, z = kg.ones((2048, 6), requires_grad=True), kg.zeros((2048, 6)), kg.zeros(2048)
    with kg.Tape() as tape:
        both[2048](x, integers(counts), y, z)
    tape.backward(grads={y: np.ones(y.shape), z: np.ones(z.shape)})
    np.testing.assert_array_equal(x.grad.numpy()[:, 1:], 2 * (np.arange(1, 6) < counts[:, None]))
