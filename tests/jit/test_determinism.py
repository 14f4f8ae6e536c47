"""Deterministic mode: the same bits with any number of threads, and threads in order where that matters."""

import numpy as np
import pytest
from conftest import TEST_DEVICE

import kerngrad as kg
from kerngrad.runtime.cpu import pool

N = 200_003 if TEST_DEVICE == "cpu" else 523
"""Enough threads for many chunks, or for several blocks of the simulated GPU."""


@pytest.fixture(autouse=True)
def deterministic():
    kg.set_deterministic(True)
    yield
    kg.set_deterministic(False)
    kg.set_num_threads(None)


@pytest.fixture
def workers(monkeypatch):
    """The most workers that each call on the CPU may use, as calls are bound."""
    found, launcher = [], pool.launcher
    monkeypatch.setattr(pool, "launcher", lambda *given: found.append(given[1]) or launcher(*given))
    return found


def repeated(run):
    """What `run` gives, as NumPy data. Its bits must not vary. Every other job of the pool runs backward."""
    results = []
    for threads in (1, 2, 7, 7, 3) if TEST_DEVICE == "cpu" else (1, 2):
        kg.set_num_threads(threads)
        results.append([array.numpy() for array in run()])
    assert len({b"".join(array.tobytes() for array in result) for result in results}) == 1
    return results[0]


def spread(rng, *shape):
    """Numbers of many sizes, whose sum shows the order of its terms."""
    return rng.randn(*shape) * 10 ** rng.uniform(-4, 4, shape)


def assert_close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max())


def differentiated(launch, x0, shape, weights):
    """For `launch(x, y)`: the plain y, and y and the derivatives from a tape and from forward mode."""
    x, plain, taped, pushed = (
        kg.array(x0, kg.f64, requires_grad=True),
        *(kg.zeros(shape, kg.f64) for _ in range(3)),
    )
    launch(x, plain)
    with kg.Tape() as tape:
        launch(x, taped)
    tape.backward(grads={taped: weights})
    with kg.FwdMode(param=x, seed=np.arange(1.0, 1 + len(x0))):
        launch(x, pushed)
    return plain, taped, pushed, x.grad, pushed.dual


def assert_winners(results, x0, winners, weights):
    """Each element of y must have the value and the derivatives of one thread's element of x."""
    *values, gradient, dual = results
    assert all(each.tolist() == x0[winners].tolist() for each in values)
    assert gradient.tolist() == np.bincount(winners, weights, len(x0)).tolist()
    assert dual.tolist() == (winners + 1).tolist()


def last_of_each(index):
    return np.array([np.flatnonzero(index == n)[-1] for n in range(index.max() + 1)])


# Sums


def test_reductions_are_split_and_keep_their_bits(rng, workers):
    @kg.kernel
    def moments(x, sums, count):
        v = x[kg.tid()]
        sums[0] += v
        sums[len(sums) - 1] += v * v
        count[()] += 1

    def run():
        moments[N](kg.array(x, kg.f64), sums := kg.zeros(3, kg.f64), count := kg.zeros((), int))
        return sums, count

    x = spread(rng, N)
    sums, count = repeated(run)
    np.testing.assert_allclose(sums, [x.sum(), 0, x @ x], rtol=1e-11)
    assert count == N and all(most > 1 for most in workers)


@kg.kernel
def deposit(table, index, w, out):
    i = kg.tid()
    out[index[i] // 2] += table[index[i]] ** 2 * w[i]


@pytest.mark.parametrize("dtype, tolerance", [(kg.f32, 1e-5), (kg.f64, 1e-12)])
@pytest.mark.parametrize(
    "bins, used", [(6, 6), (N // 4, N // 4), (40 * N, 50)], ids=["few", "many", "sparse"]
)
def test_scattered_sums_and_their_gradients(rng, bins, used, dtype, tolerance):
    def run():
        table, out = kg.array(t0, dtype, requires_grad=True), kg.zeros(bins, dtype)
        with kg.Tape() as tape:
            deposit[N](table, kg.array(index, int), kg.array(w, dtype), out)
        tape.backward(grads={out: kg.full(bins, 1, dtype)})
        return out[:used], table.grad[:used]

    t0, index, w = np.resize(rng.randn(used), bins), rng.randint(0, used, N), spread(rng, N)
    out, gradient = repeated(run)
    assert_close(out, np.bincount(index // 2, t0[index] ** 2 * w, used), tolerance)
    assert_close(gradient, 2 * t0[:used] * np.bincount(index, w, used), tolerance)


def test_a_stencil_beside_a_reduction_and_a_histogram(rng, workers):
    @kg.kernel
    def blur(x, label, y, total, bins):
        i = kg.tid()
        for k in kg.static(range(3)):
            y[i + k] += x[i]
        total[()] += x[i]
        bins[label[i]] += x[i]

    def run():
        outputs = [kg.zeros(shape, kg.f64) for shape in (N + 2, (), 7)]
        blur[N](kg.array(x, kg.f64), kg.array(label, int), *outputs)
        return outputs

    x, label = spread(rng, N), rng.randint(0, 7, N)
    y, total, bins = repeated(run)
    assert_close(y, np.convolve(x, np.ones(3)))
    assert_close(total, x.sum(), 1e-10)
    assert_close(bins, np.bincount(label, x))
    assert all(most > 1 for most in workers)


@pytest.mark.cpu_only
@pytest.mark.parametrize("bins", [1, 20_000_000])
def test_many_f32_terms_stay_accurate(bins):
    @kg.kernel
    def count(index, out):
        out[index[kg.tid() & 1]] += 0.1

    count[1_000_000](kg.zeros(2, int), out := kg.zeros(bins))
    assert out[0].item() == pytest.approx(100_000, rel=1e-5)


@pytest.mark.cpu_only
def test_earlier_launches_do_not_change_the_bits(rng):
    def total(*sizes):
        @kg.kernel
        def scaled_sum(x, out):
            v = x[kg.tid()]
            for _ in range(len(out) + 3):
                v = v * 0.999 + v * v * 1e-9
            out[0] += v

        for size in sizes:
            scaled_sum[size](x, out := kg.zeros(1, kg.f64))
        return out.numpy().tobytes()

    x = kg.array(spread(rng, N), kg.f64)
    assert total(N) == total(40, N) and total(1000) == total(N, 1000)


@pytest.mark.cpu_only
def test_long_expressions_are_fused_alike_in_each_run(rng):
    def run():
        y, multiples = x, [x * float(k) for k in range(20)]
        for _ in range(40):
            y = y * 0.999 + x
        left_pending.extend(x + float(k) for k in range(7))
        return kg.sum(y), kg.sum(multiples[0] + multiples[1])

    x0, left_pending = spread(rng, N), []
    x = kg.array(x0, kg.f64)
    assert_close(repeated(run)[0], x0.sum() * (1 - 0.999**41) / 0.001, 1e-9)


# Threads in order


def test_tickets_go_out_in_order():
    @kg.kernel
    def once(counts, out):
        i, j = kg.tid()
        out[i, j] = kg.atomic_add(counts, j % 2, 1)

    @kg.kernel
    def twice(count, out):
        i = kg.tid()
        out[i, 0] = kg.atomic_add(count, (), 1)
        out[i, 1] = kg.atomic_add(count, (), 1)

    for _ in range(3):  # A guard makes the third launch.
        once[N, 4](kg.zeros(2, int), out := kg.zeros((N, 4), int))
        assert np.array_equal(out.numpy().ravel(), np.arange(4 * N) // 2)
    twice[N](kg.zeros((), int), out := kg.zeros((N, 2), int))
    assert np.array_equal(out.numpy().ravel(), np.arange(2 * N))


@kg.kernel
def store(x, index, y):
    y[index[kg.tid()]] = x[kg.tid()]


@kg.kernel
def store_twice(x, index, y):
    i = kg.tid()
    y[index[i] // 2] = 2.0 * x[i]
    y[index[i]] = x[i]


@kg.kernel
def exchange(x, index, y):
    kg.atomic_exch(y, index[kg.tid()], x[kg.tid()])


@pytest.mark.parametrize("kernel", [store, store_twice, exchange])
def test_the_last_write_wins_in_every_mode(rng, kernel):
    x, index, weights = rng.randint(1, 3, N).astype(float), rng.randint(0, 5, N), rng.randn(5)
    index[-5:] = np.arange(5)[::-1] if kernel is store_twice else index[-5:]
    on_device = kg.array(index, int)
    results = repeated(lambda: differentiated(lambda x, y: kernel[N](x, on_device, y), x, 5, weights))
    assert_winners(results, x, last_of_each(index), weights)


def test_the_first_of_equal_maxima_wins(rng):
    @kg.kernel
    def highest(x, y):
        kg.atomic_max(y, kg.tid() % 2, x[kg.tid()])

    x, weights = rng.randint(1, 50, N).astype(float), rng.randn(2)
    results = repeated(lambda: differentiated(highest[N], x, 2, weights))
    assert_winners(results, x, np.array([2 * x[n::2].argmax() + n for n in range(2)]), weights)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_tape_keeps_its_order_after_the_mode_is_left(checkpoint):
    x, y = kg.array(np.arange(N), kg.f64, requires_grad=True), kg.zeros(3, kg.f64)
    with kg.Tape(checkpoint=checkpoint) as tape:
        store[N](x, kg.array(np.arange(N) % 3, int), y)
    kg.set_deterministic(False)
    tape.backward(grads={y: np.ones(3)})
    assert np.flatnonzero(x.grad.numpy()).tolist() == [N - 3, N - 2, N - 1]


def test_second_derivatives_follow_the_last_store():
    def energy(x):
        store[7](x, kg.array(np.arange(7) % 2, int), y := kg.zeros(2, kg.f64))
        return kg.sum(y * y * y)

    (product,) = kg.hvp(energy, [kg.array(np.arange(7.0), kg.f64)], [np.ones(7)])
    assert product.numpy().tolist() == [0, 0, 0, 0, 0, 30, 36]


def test_an_unchecked_race_runs_in_order():
    @kg.kernel(check_races=False)
    def chain(before, y):
        i = kg.tid()
        y[i + 1] = y[before[i]] + 1

    chain[N](kg.array(np.arange(N), int), y := kg.zeros(N + 1, int))
    assert np.array_equal(y.numpy(), np.arange(N + 1))


@pytest.mark.cpu_only
def test_stores_that_a_launch_proves_disjoint_stay_parallel(workers):
    @kg.kernel
    def step(u, t: int, n: int):
        i, j = kg.tid()
        u[t + 1, i * n + j] = u[t, (i * n + j + 1) % (n * n)] + 1.0

    step[500, 500](u := kg.zeros((2, 250_000)), 0, 500)
    assert u.numpy()[1].min() == 1 and workers[-1] > 1


def test_explain_says_when_threads_run_in_order():
    x, index = kg.zeros(9), kg.zeros(9, int)
    assert "run in order" in store.explain(x, index, kg.zeros(9), dim=9)
    assert "run in order" not in deposit.explain(x, index, x, kg.zeros(9), dim=9)


def test_a_replay_has_the_bits_of_its_block(rng):
    table, w = kg.array(np.ones(6), kg.f64, requires_grad=True), kg.array(spread(rng, N), kg.f64)
    index = kg.array(rng.randint(0, 6, N), int)
    with kg.Graph() as graph:
        with kg.Tape() as tape:
            deposit[N](table, index, w, out := kg.zeros(6, kg.f64))
            store[N](w * table[0], index, y := kg.zeros(6, kg.f64))
            loss = kg.sum(out) + kg.sum(y) + kg.sum(w)
        tape.backward(loss)
    recorded = [array.numpy().tobytes() for array in (out, y, loss, table.grad)]

    def run():
        table.grad.fill(0)
        graph.replay()
        return out, y, loss, table.grad

    assert [each.tobytes() for each in repeated(run)] == recorded


# The switch


@pytest.mark.cpu_only
def test_the_mode_may_change_between_any_two_launches(rng):
    def run():
        table, out = kg.array(np.ones(6), kg.f64, requires_grad=True), kg.zeros(6, kg.f64)
        with kg.Tape() as tape:
            deposit[N](table, index, w, out)
        tape.backward(grads={out: np.ones(6)})
        store[N](w, index, y := kg.zeros(6, kg.f64))
        return [array.numpy().tobytes() for array in (out, table.grad, y)]

    index, w = kg.array(rng.randint(0, 6, N), int), kg.array(spread(rng, N), kg.f64)
    kg.set_num_threads(3)
    results = []
    for on in (False, False, False, True, False, True, True):
        kg.set_deterministic(on)
        assert kg.is_deterministic() is on
        results.append(run())
    assert results[3] == results[5] == results[6] and results[3][:2] != results[4][:2]
    assert results[3][2] == w.numpy()[last_of_each(index.numpy())].tobytes()


def test_the_mode_is_a_boolean():
    with pytest.raises(TypeError, match="True or False"):
        kg.set_deterministic("no")


# The library


@pytest.mark.heavy
def test_a_hash_grid_sorts_crowded_buckets(rng, workers):
    def run():
        cells.build(kg.array(points, kg.vec2))
        return [cells.order]

    count = 60_000 if TEST_DEVICE == "cpu" else 1_500
    cell = np.where(rng.rand(count) < 0.8, 0, rng.randint(1, 4, count))
    points, cells = np.c_[cell + 0.5, np.full(count, 0.5)], kg.HashGrid(1.0)
    (order,) = repeated(run)
    assert all(np.array_equal(order[cell[order] == n], np.flatnonzero(cell == n)) for n in range(4))
    assert not workers or workers[0] > 1


@pytest.mark.heavy
def test_sparse_grids(rng):
    @kg.kernel
    def splat(x, place, grid):
        grid[place[kg.tid()]] += x[kg.tid()]

    @kg.kernel
    def append(x, count, grid):
        grid[kg.atomic_add(count, (), 1) % 1000 * 37] += x[kg.tid()]

    @kg.kernel
    def energy(grid, loss):
        loss[()] += grid[kg.tid()] ** 2

    def run():
        x, loss = kg.array(x0, kg.f64, requires_grad=True), kg.zeros((), kg.f64)
        grid = kg.SparseGrid(40_000, kg.f64)
        with kg.Tape(loss=loss):
            splat[N](x, kg.array(place, int), grid)
            append[N](x, kg.zeros((), int), grid)
            energy[grid](grid, loss)
        return loss, x.grad

    x0, place, appended = spread(rng, N), rng.randint(0, 400, N) * 100, np.arange(N) % 1000 * 37
    dense = np.bincount(place, x0, 40_000) + np.bincount(appended, x0, 40_000)
    loss, gradient = repeated(run)
    assert_close(loss, dense @ dense)
    assert_close(gradient, 2 * (dense[place] + dense[appended]))
