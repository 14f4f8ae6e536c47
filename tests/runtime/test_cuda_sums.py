"""Deterministic sums on a GPU: bins, and the device's own additions. `tests/jit` has those of all devices."""

import math

import gpusim
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kerngrad as kg
from kerngrad.runtime.devices import get_device
from kerngrad.runtime.memory import View

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def deterministic():
    kg.set_deterministic(True)
    yield
    kg.set_deterministic(False)


@kg.kernel
def scatter(index, terms, out):
    i = kg.tid()
    out[index[i]] += terms[i]


@kg.kernel
def columns(terms, out):
    """All lanes of a warp add to one element, along two paths."""
    i = kg.tid()
    for j in range(len(out)):
        if i % 3 == 0:
            out[j] += terms[i, j]
        else:
            out[j] -= -terms[i, j]


def scattered(index, terms, size):
    scatter[len(index)](kg.array(index, int), kg.array(terms), out := kg.zeros(size, terms.dtype))
    return out.numpy()


def spread(rng, shape, decades=12):
    return rng.randn(*shape) * 10 ** rng.uniform(-decades, decades, shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [7, 100_000], ids=["dense", "hashed"])
def test_a_sum_is_accurate_and_ignores_the_order_of_its_terms(rng, dtype, size):
    index, terms = rng.randint(0, 7, 900), spread(rng, (900,), 25).astype(dtype)
    first, *others = (scattered(index[p], terms[p], size) for p in (rng.permutation(900) for _ in range(3)))
    assert all(first.tobytes() == each.tobytes() for each in others) and not first[7:].any()
    assert_allclose(first[:7], [math.fsum(terms[index == n]) for n in range(7)], 2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_lone_term_of_any_size_arrives_unchanged(rng, dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    terms = np.ldexp(rng.choice([-1, 1], len(exponents)) * rng.uniform(1, 1.99, len(exponents)), exponents)
    terms = terms.astype(dtype)
    assert_array_equal(scattered(np.arange(len(terms)), terms, len(terms)), terms)


def test_infinities_and_nans_are_kept():
    inf, nan, big = np.inf, np.nan, 1.5e308
    sums = [(inf, 1, inf), (-inf, -inf, big), (inf, -inf, 1), (nan, -nan, 0), (1, nan, -inf)]
    sums += [(big, big, -big), (-big, -big, 0), (3, -3, 0)]
    expected, terms = [inf, -inf, nan, nan, nan, big, -inf, 0], np.array(sums)
    assert_array_equal(scattered(np.arange(8).repeat(3), terms.ravel(), 8), expected)
    in_one_warp = np.zeros((6, 8))
    in_one_warp[[1, 2, 4]] = terms.T
    columns[6](kg.array(in_one_warp), out := kg.zeros(8, kg.f64))
    assert_array_equal(out.numpy(), expected)


@pytest.mark.simulated
def test_lanes_share_their_atomics_under_any_schedule(rng, monkeypatch):
    terms, results, driver = spread(rng, (600, 3), 2), [], gpusim.driver()
    terms[1:3] = [[1e15], [-1e15]]  # They decide which digits are kept, even if they cancel in a warp.
    for schedule in ("lowest", "highest", "lowest"):
        monkeypatch.setattr(driver, "schedule", schedule)
        driver.launches.clear()
        columns[600](kg.array(terms), out := kg.zeros(3, kg.f64))
        results.append(out.numpy().tobytes())
        assert_allclose(out.numpy(), [math.fsum(column) for column in terms.T], atol=600 * 1e15 * 2.0**-66)
        assert driver.counts.atomics < terms.size
        terms = terms[rng.permutation(600)]
    assert len(set(results)) == 1


@pytest.mark.simulated
def test_a_few_terms_in_a_large_array_take_little_memory(monkeypatch):
    out, driver = kg.zeros(2**20), gpusim.driver()
    kg.synchronize()
    monkeypatch.setattr(driver, "memory_limit", driver.contexts[0].used + 2**16)
    scatter[3](kg.array([5, 2**20 - 1, 5], int), kg.ones(3), out)
    assert (out[5].item(), out[-1].item()) == (2, 1)


def test_a_sum_that_the_kernel_reads_runs_in_order_and_stays_accurate():
    @kg.kernel
    def count(index, out, seen):
        seen[kg.tid()] = kg.atomic_add(out, index[kg.tid()], 0.1)

    out, seen = kg.full(1, 2.0**21), kg.zeros(400)
    count[400](kg.zeros(400, int), out, seen)
    assert_allclose(seen.numpy() - 2.0**21, 0.1 * np.arange(400), atol=0.5)


def test_a_sum_beside_stores_to_its_array_runs_in_order_and_explain_says_so():
    @kg.kernel
    def fold(x):
        i = kg.tid()
        x[3] += x[i + 10]
        x[i % 3] += x[i + 10]
        x[i + 10] = 0.0

    x, index = kg.arange(310.0), kg.zeros(4, int)
    assert "also read or store" in fold.explain(x, dim=300, target="sm_90")
    assert "in order" not in scatter.explain(index, kg.ones(4), x, dim=4, target="sm_90")
    fold[300](x)
    terms = np.arange(10.0, 310.0)
    assert x.numpy()[:4].tolist() == [*(n + terms[n::3].sum() for n in range(3)), 3 + terms.sum()]


@pytest.mark.simulated
@pytest.mark.parametrize("shape, strides", [((1, 4), (0, 8)), ((37, 4), (8, 8)), ((37, 4), (8, 0))])
def test_the_device_sums_into_an_overlapping_view_without_atomics(rng, shape, strides):
    terms, out, driver = rng.randn(5, 37, 4), kg.ones(40, kg.f64), gpusim.driver()
    source, expected = kg.array(terms), np.ones(40)
    driver.launches.clear()
    get_device("cuda").add(View(out.views[0].buffer, 0, shape, strides, 2), source.views[0])
    places = np.add.outer(np.arange(37) * strides[0], np.arange(4) * strides[1]) // 8
    np.add.at(expected, places, terms.sum(axis=0))
    assert_allclose(out.numpy(), expected, atol=1e-13)
    assert driver.counts.atomics == 0


def test_a_graph_clears_its_bins_for_each_replay(rng):
    index, terms = kg.array(rng.randint(0, 3, 300), int), kg.array(spread(rng, (300,)))
    outs = [kg.zeros(size, kg.f64) for size in (3, 100_000)]

    def work():
        for out in outs:
            get_device("cuda").clear(out.views[0].buffer)
            scatter[300](index, terms, out)

    work()
    eager = outs[0].numpy()
    get_device("cuda").capture(work).run(2)
    assert eager.any() and all(out[:3].numpy().tobytes() == eager.tobytes() for out in outs)
