"""Large scatters keep their sums: in a shared copy, in copies that are merged late, and by two-colouring."""

import gc

import numpy as np
import optimized
import pytest
from differences import integers
from optimized import Products, assert_equal, check_products, check_step, grid, whole_numbers

import kerngrad as kg
from kerngrad.runtime.cpu import allocator, executable
from kerngrad.runtime.cpu.privatization import MOST_PRIVATE_BYTES, PendingCopies

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


def scatter(x, bins, table):
    i = kg.tid()
    table[bins[i]] += x[i]


@pytest.fixture
def scratch(monkeypatch):
    """The bytes of scratch memory that each launch takes."""
    sizes, take = [], allocator.take_scratch
    monkeypatch.setattr(allocator, "take_scratch", lambda nbytes: sizes.append(nbytes) or take(nbytes))
    return sizes


@pytest.mark.parametrize(("dtype", "record"), [(np.float32, ()), (np.float64, (3,))])
def test_workers_share_one_copy_of_a_large_table(dtype, record, compiles, scratch, rng):
    kernel, scalars, threads = kg.kernel(scatter), 1_500_000, 400_003
    rows, element = scalars // np.prod(record, dtype=int), kg.vector(3, kg.f64) if record else kg.f32
    x, bins = whole_numbers(rng, threads, *record, dtype=dtype), rng.randint(0, rows, threads)
    bins[::3], bins[:2] = 5, (0, rows - 1)
    arrays, expected = (kg.array(x, dtype=element), integers(bins)), np.zeros((rows, *record))
    np.add.at(expected, bins, x)

    def step():
        kernel[threads](*arrays, table := kg.zeros(rows, dtype=element))
        return [table]

    for workers in (3, 8):
        kg.set_num_threads(workers)
        check_step(step, [expected])
    assert scratch and all(8 * scalars <= nbytes < 9 * scalars for nbytes in scratch)
    check_step(step, [expected], also_deterministic=True)


def test_code_for_few_workers_runs_on_many_in_bounded_memory(compiles, scratch, rng):
    kernel, bins = kg.kernel(scatter), rng.randint(0, 1_500_000, 2_000_000)
    arrays = kg.ones(len(bins)), integers(bins)
    for workers in (2, 16, 1):
        kg.set_num_threads(workers)
        kernel[len(bins)](*arrays, table := kg.zeros(1_500_000))
        assert_equal(table, np.bincount(bins, minlength=len(table)))
    assert 0 < max(scratch) <= MOST_PRIVATE_BYTES


def test_a_failed_launch_leaves_nothing_in_the_shared_copy(compiles, scratch, rng):
    kernel, bins = kg.kernel(scatter), rng.randint(0, 1_500_000, 400_000)
    with pytest.raises(IndexError):
        kernel[len(bins)](kg.ones(len(bins)), integers([*bins[1:], -(2**30)]), kg.zeros(1_500_000))
    kernel[len(bins)](kg.ones(len(bins)), integers(bins), table := kg.zeros(1_500_000))
    assert_equal(table, np.bincount(bins, minlength=len(table)))
    assert len(scratch) == 2


class Lookups:
    """A program of launches that all read one parameter, and the gradient that each of them gives it."""

    def __init__(self, rng):
        @kg.kernel
        def look_up(table, bins, y):
            i = kg.tid()
            y[i] += table[bins[i]]

        bins = rng.randint(0, 3000, 20_011)
        self.table, self.counts = kg.ones(3001, requires_grad=True), np.bincount(bins, minlength=3001)
        self._kernel, self._bins = look_up[len(bins)], integers(bins)

    def run(self, launches, table=None):
        y = kg.zeros(len(self._bins))
        for _ in range(launches):
            self._kernel(self.table if table is None else table, self._bins, y)
        return kg.sum(y)


@pytest.fixture
def lookups(compiles, rng, monkeypatch):
    """Some `Lookups`, for a test in which workers must keep their copies of a shadow between launches."""
    kept, address = [], PendingCopies.address
    monkeypatch.setattr(PendingCopies, "address", lambda *xs: kept.append(address(*xs)) or kept[-1])
    yield Lookups(rng)
    assert any(kept)


@pytest.mark.parametrize("launches", [3, 300])
def test_pending_copies_of_many_launches(launches, lookups):
    for checkpoint in (False, True):
        with kg.Tape(checkpoint=checkpoint) as tape:
            loss = lookups.run(launches)
        tape.backward(loss, retain_graph=True)
        assert_equal(lookups.table.grad, (1 + checkpoint) * launches * lookups.counts)
        kg.set_num_threads(2)
        assert_equal(tape.gradient(loss, [lookups.table])[0], launches * lookups.counts)


def test_pending_copies_of_overlapping_views_and_of_host_copies(lookups):
    table = lookups.table

    def step():
        with kg.Tape() as tape:
            loss = lookups.run(3, table[1:]) + lookups.run(3, table.copy()) + lookups.run(3, table[::-1])
            loss = loss + lookups.run(3, table[:-1]) + kg.sum(table * table)
        return tape.gradient(loss, [table])

    counts = lookups.counts
    check_step(step, [3 * (np.roll(counts, 1) + 2 * counts + counts[::-1]) + 2], also_deterministic=True)


@kg.kernel
def double(x):
    x[kg.tid()] *= 2


@pytest.mark.parametrize(
    ("write", "factor"),
    [(double[3001], 2), (lambda x: x.assign(2 * x), 2), (lambda x: x.fill(5), 0)],
    ids=["kernel", "assign", "fill"],
)
def test_pending_copies_beside_a_parameter_that_is_overwritten(write, factor, lookups):
    other = kg.ones(3001, requires_grad=True)
    with kg.Tape() as tape:
        loss = lookups.run(3, other) + lookups.run(3)
        write(other)
        loss = loss + lookups.run(3, other)
    tape.backward(loss)
    assert_equal(other.grad, 3 * (1 + factor) * lookups.counts)
    assert_equal(lookups.table.grad, 3 * lookups.counts)


def test_pending_copies_around_a_custom_op_that_fails_once(lookups):
    failures = [ZeroDivisionError()]

    class Tripled(kg.CustomOp):
        def eval(self, x):
            return kg.array(3 * x.numpy())

        def vjp(self, gradient):
            if failures:
                raise failures.pop()
            return kg.array(3 * gradient.numpy())

    with kg.Tape() as tape:
        loss = lookups.run(3) + lookups.run(2, Tripled.apply(lookups.table)) + lookups.run(4)
    with pytest.raises(ZeroDivisionError):
        tape.backward(loss, retain_graph=True)
    gc.collect()
    tape.backward(loss)
    assert_equal(lookups.table.grad, 13 * lookups.counts)


def test_pending_copies_under_an_outer_tape(lookups):
    table = lookups.table
    with kg.Tape() as outer:
        with kg.Tape() as inner:
            loss = lookups.run(3) * table[0]
        (slope,) = inner.gradient(loss, [table])
        first = slope[0] + lookups.run(3)
    outer.backward(first)
    assert_equal(table.grad, 6 * lookups.counts + 3 * lookups.counts[0] * (np.arange(3001) == 0))


@pytest.fixture
def reaches(monkeypatch):
    """The `Reach` of each launch of two-coloured code."""
    found, bind = [], executable.CpuExecutable.bind

    def recorded(self, dim, views, reach, parts):
        found.extend([reach] * bool(self.code.colored))
        return bind(self, dim, views, reach, parts)

    monkeypatch.setattr(executable.CpuExecutable, "bind", recorded)
    return found


def test_a_periodic_stencil(compiles, reaches, rng):
    @kg.kernel
    def stencil(a, b, y):
        i, j = kg.tid()
        n, m = a.shape
        y[i, j] = (a[(i - 2) % n, j] + a[(i + 1) % n, (j + 1) % m] + a[i, (j + m - 1) % m]) * b[i, j]

    for n, m in [(301, 203), (20_003, 3), (5, 9001), (2, 1), (64, 1024)]:
        i, j, term = grid(n, m, 3)
        near = (i + np.array([-2, 1, 0])[term]) % n, (j + np.array([0, 1, -1])[term]) % m
        model = Products((i, j), near, (i, j))
        check_products(stencil[n, m], model, [(n, m)] * 3, rng, also_deterministic=n == 301)
    assert any(reach.wraps for reach in reaches)


def test_a_ring_whose_threads_go_around_less_or_more_than_once(compiles, reaches, rng):
    @kg.kernel
    def ring(a, b, y, shift):
        i = kg.tid()
        y[i] = (a[(i + shift) & len(a) - 1] + a[(i - 1) & len(a) - 1]) * b[i]

    for size, threads, shift in [
        (65536, 65536, 1),
        (65536, 65000, 700),
        (65536, 65536, 32768),
        (8, 65536, 1),
    ]:
        i, term = grid(threads, 2)
        model = Products((i,), ((i + np.array([shift, -1])[term]) & size - 1,), (i,))
        shapes = [(size,), (threads,), (threads,)]
        check_products(lambda *xs, n=threads, shift=shift: ring[n](*xs, shift), model, shapes, rng)
    assert any(reach.wraps for reach in reaches)


def test_a_ring_that_also_sums_and_scatters(compiles, reaches, rng):
    @kg.kernel
    def ring(x, bins, y, table, total):
        i = kg.tid()
        y[(i + 1) % len(y)] += x[i]
        y[(i - 3) % len(y)] += 2 * x[i]
        table[bins[i]] += x[i]
        total[()] += x[i]

    for size in (9001, 20_011, 300_007):
        x, bins = whole_numbers(rng, size), rng.randint(0, 9, size)
        arrays = kg.array(x), integers(bins)

        def step(arrays=arrays, size=size):
            results = kg.zeros(size), kg.zeros(9), kg.zeros(())
            ring[size](*arrays, *results)
            return results

        expected = np.roll(x, 1) + 2 * np.roll(x, -3), np.bincount(bins, x), x.sum()
        check_step(step, expected, also_deterministic=True)
    assert any(reach.wraps for reach in reaches)


@pytest.mark.parametrize("channels", [3, 16])
def test_channels_that_add_to_one_pixel(channels, compiles, reaches, rng):
    @kg.kernel
    def shade(a, b, y, picked):
        i, j, c = kg.tid()
        y[i, j, c] = (a[i, j] + a[i + 1, j + 1]) * b[i, j, picked[c]]

    picked, shape = rng.randint(0, 2, channels), (131, 67, channels)
    i, j, c, term = grid(*shape, 2)
    model, given = Products((i, j, c), (i + term, j + term), (i, j, picked[c])), integers(picked)
    shapes = [(132, 68), (131, 67, 2), shape]
    check_products(lambda *xs: shade[shape](*xs, given), model, shapes, rng, also_deterministic=True)
    assert reaches
