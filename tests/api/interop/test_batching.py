"""`batched`, on which `torch.vmap` and `jax.vmap` rest: its values, derivatives, launches and fallbacks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from batches import Mapped, close, gradients

import kerngrad as kg
from kerngrad.autograd.functional import Pushforward

RANDOM = np.random.default_rng(0)


@kg.kernel
def scaled_square(x: kg.Array[float], k: float):
    i = kg.tid()
    x[i] = k * x[i] * x[i]


@kg.kernel
def add_neighbours(x: kg.Array[float], total: kg.Array[float]):
    i = kg.tid()
    total[()] += x[i] * x[(i + 1) % len(x)]


def ring(x, k):
    scaled_square[len(x)](x, k)
    total = kg.zeros_like(k)
    add_neighbours[len(x)](x, total)
    return total


def ring_reference(x, k):
    """The value of `ring`, and the gradients of the sum of its squares by `x` and by each slice's `k`."""
    k = np.broadcast_to(k, x.shape[:-1])
    products = (x**2 * np.roll(x, -1, -1) ** 2).sum(-1)
    value = k**2 * products
    by_x = (4 * value * k**2)[..., None] * x * (np.roll(x, 1, -1) ** 2 + np.roll(x, -1, -1) ** 2)
    return value, by_x, 4 * value * k * products


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(("size", "threads"), [(3, 40), (20, 3)], ids=["batch first", "batch last"])
def test_each_launch_covers_the_batch(size, threads, checkpoint):
    x, k = RANDOM.normal(size=(size, threads)), RANDOM.normal(size=size)
    with kg.profile() as timings:
        found = gradients(Mapped(ring, size, (0, 1)), x, k, checkpoint=checkpoint)
    for each, expected in zip(found, ring_reference(x, k), strict=True):
        close(each, expected, 1e-10)
    assert checkpoint or sum(times.launches for times in timings.times.values()) == 2


@pytest.mark.heavy
@pytest.mark.parametrize("rows", [2, 7])
def test_steps_through_the_rows_of_one_array(rows):
    @kg.kernel
    def step(u, t: int):
        i, (rows, n) = kg.tid(), u.shape
        u[(t + 1) % rows, i] = u[t % rows, i] * u[t % rows, (i + 1) % n]

    def f(x):
        u = kg.zeros((rows, len(x)), x.dtype)
        u[0] = x
        for t in range(6):
            step[len(x)](u, t)
        return u

    # The logarithm of the last row is linear in those of the first.
    x = RANDOM.uniform(0.98, 1.02, (3, 48))
    weights = np.linalg.matrix_power(np.eye(48) + np.roll(np.eye(48), 1, 0), 6)
    y = np.exp(np.log(x) @ weights)
    start = kg.array(x, requires_grad=True)
    with kg.Tape() as tape:
        u = Mapped(f, 3)(start)
        last = u[:, 6 % rows].copy()
        u[1].fill(0)  # The tape needs this, and so must notice a write to one slice.
    tape.backward(grads={last: 1.0})
    close(last, y)
    close(start.grad, y @ weights.T / x, 1e-10)


def test_shared_inputs_sum_their_gradients_and_stay_as_they_were():
    x, k = RANDOM.normal(size=(3, 40)), RANDOM.normal(size=3)
    _, _, by_k = gradients(Mapped(ring, 3), x, np.array(0.5))
    close(by_k, ring_reference(x, 0.5)[2].sum(), 1e-10)
    value, by_x, _ = gradients(f := Mapped(ring, 3, [1]), x[0], k)
    expected = ring_reference(np.tile(x[0], (3, 1)), k)
    close(value, expected[0])
    close(by_x, expected[1].sum(0), 1e-10)
    shared, batch = kg.array(x[0]), kg.array(x)
    f(shared, k), Mapped(ring, 3, (0, 1))(batch, k)
    assert f.runs == 2 and (shared.numpy() == x[0]).all() and (batch.numpy() == x).all()


def test_a_repeated_launch_notices_that_an_array_has_come_to_vary():
    def f(x):
        k = kg.ones((), x.dtype)
        for _ in range(3):
            scaled_square[len(x)](x, k)
            scaled_square[len(x)](x, k)
            k.assign(x[0])
        return x

    x = RANDOM.uniform(0.99, 1.01, (3, 40))
    y, k = x, 1
    for _ in range(3):
        y = k**3 * y**4
        k = y[:, :1]
    close(Mapped(f, 3)(x), y, 1e-10)


def test_inputs_may_have_any_strides():
    x, k = RANDOM.normal(size=(40, 6)), RANDOM.normal(size=6)
    f, transposed = Mapped(ring, 3, (0, 1)), kg.asarray(x.T).to(kg.zeros(()).device)
    close(f(transposed[::-2, ::-1], kg.array(k)[::2]), ring_reference(x.T[::-2, ::-1], k[::2])[0])
    close(f(transposed[::-2], k[:3]), ring_reference(x.T[::-2], k[:3])[0])
    assert f.runs == 2


def test_forward_mode_differentiates_the_batch():
    x, k, dx = RANDOM.normal(size=(3, 40)), RANDOM.normal(size=3), RANDOM.normal(size=(3, 40))
    value, by_x, _ = ring_reference(x, k)
    inputs, f = (kg.array(x), kg.array(k)), Mapped(ring, 3, (0, 1))
    push = Pushforward([(inputs[0].views[0], kg.array(dx).views[0])])
    with push.recording():
        result = f(*inputs)
    close(push(result), (by_x * dx).sum(1) / (2 * value), 1e-10)
    assert f.runs == 1


def test_batches_nest():
    x, k = RANDOM.normal(size=(2, 3, 40)), RANDOM.normal(size=(2, 3))
    inner = Mapped(ring, 3, (0, 1))
    for found, expected in zip(gradients(Mapped(inner, 2, (0, 1)), x, k), ring_reference(x, k), strict=True):
        close(found, expected, 1e-10)
    assert inner.runs == 1
    table = Mapped(inner := Mapped(ring, 3, [1]), 2, [0])(x[:, 0], k[0])
    close(table, ring_reference(np.repeat(x[:, :1], 3, 1), k[0])[0])
    assert inner.runs == 1


@pytest.mark.heavy
def test_a_launch_of_four_axes_gets_more():
    @kg.kernel
    def weigh(x, y):
        i, j, k, m = kg.tid()
        y[i, j, k, m] = x[i, j, k, m] * x[max(i - 1, 0), j, k, m] + float(i + 10 * j + 100 * x.shape[1])

    def f(x):
        weigh[x.shape](x, y := kg.zeros_like(x))
        return y

    x = RANDOM.normal(size=(2, 3, 4, 2, 3, 13))
    i, j = np.indices(x.shape)[2:4]
    before = x[:, :, [0, 0, 1, 2]]
    y = x * before + i + 10 * j + 200
    by_x = 2 * y * before
    np.add.at(by_x, (slice(None), slice(None), [0, 0, 1, 2]), 2 * y * x)
    value, gradient = gradients(Mapped(inner := Mapped(f, 3), 2), x)
    close(value, y)
    close(gradient, by_x, 1e-10)
    assert inner.runs == 1


@pytest.mark.heavy
def test_host_writes_views_and_expressions():
    def f(x, w):
        y = kg.ones((3, 4), kg.f64)
        y[0] = x
        y[1, ::2] = x[0]
        y[2, 1:] = [7, 8, 9]
        y[1:, 3] = y[:2, 0]
        return y * kg.sum(x * w) + kg.sum(w), w, y[1], y[0], kg.arange(2)

    x, w = RANDOM.normal(size=(5, 4)), RANDOM.normal(size=4)
    y = np.ones((5, 3, 4))
    y[:, 0], y[:, 1, ::2], y[:, 2, 1:] = x, x[:, :1], [7, 8, 9]
    y[:, 1:, 3] = y[:, :2, 0]
    expected = y * (x @ w)[:, None, None] + w.sum(), [w] * 5, y[:, 1], x, [[0, 1]] * 5
    for found, each in zip((mapped := Mapped(f, 5))(x, w), expected, strict=True):
        close(found, each)
    assert mapped.runs == 1


@pytest.mark.heavy
def test_what_is_constant_in_a_slice_is_constant_in_the_batch():
    def f(x, w):
        held = x.copy()
        kg.suspend_grad(held)
        constant = held.copy() * kg.detach(x)
        y = x * w * constant
        kg.disable_grad(w)
        return y + w

    x, w = RANDOM.normal(size=(3, 2)), RANDOM.normal(size=2)
    y = x**3 * w + w
    value, by_x, by_w = gradients(mapped := Mapped(f, 3), x, w)
    close(value, y)
    close(by_x, 2 * y * w * x**2)
    close(by_w, (2 * y * x**3).sum(0))
    assert mapped.runs == 1


def test_a_custom_rule_reads_its_own_slice():
    @kg.func
    def snap(v: float, slopes):
        return kg.floor(v)

    @snap.defjvp
    def _(v, slopes, dv):
        return dv * slopes[len(slopes) - 1]

    @kg.kernel
    def apply(x, slopes):
        i = kg.tid()
        x[i] = snap(x[i], slopes)

    def f(x, slopes):
        apply[len(x)](x, slopes)
        return x

    x, slopes = RANDOM.normal(size=(3, 20)), RANDOM.normal(size=(3, 2))
    mapped, constant = Mapped(f, 3, (0, 1)), kg.array(slopes)
    close(gradients(lambda x: mapped(x, constant), x)[1], 2 * np.floor(x) * slopes[:, 1:])
    assert mapped.runs == 1


def test_atomics_keep_to_their_slice():
    @kg.kernel
    def count(keys, counts, ranks):
        i = kg.tid()
        ranks[i] = kg.atomic_add(counts, keys[i], 1)

    def f(keys):
        count[len(keys)](keys, counts := kg.zeros(4, int), ranks := kg.zeros_like(keys))
        return counts, ranks

    keys = RANDOM.integers(0, 4, (3, 50), np.int32)
    counts, ranks = (each.numpy() for each in Mapped(f, 3)(keys))
    for row, found, order in zip(keys, counts, ranks, strict=True):
        assert found.tolist() == np.bincount(row, minlength=4).tolist()
        assert all(sorted(order[row == key]) == [*range(found[key])] for key in range(4))


# Errors


@kg.kernel
def look_up(x, index, y):
    i = kg.tid()
    y[i] = x[index[i]]


def test_an_error_speaks_of_one_slice():
    def f(x, index):
        look_up[len(index)](x, index, y := kg.zeros(len(index), x.dtype))
        return y

    with pytest.raises(kg.BoundsError, match=r"index 7 is out of bounds for x, which has shape \(4,\)"):
        Mapped(f, 2, (0, 1))(np.zeros((2, 4)), np.array([[0, 1], [2, 7]], np.int32)).numpy()


@pytest.mark.cpu_only
def test_an_error_that_the_function_handles_concerns_only_its_slice():
    failures = kg.zeros((), int)

    def f(x, index):
        try:
            look_up[len(index)](x, index, y := kg.zeros(len(index), x.dtype))
        except kg.BoundsError:
            failures[...] += 1
            y.fill(-1)
        return y

    found = Mapped(f, 3, [1])(np.arange(4.0), np.array([[0, 1], [2, 7], [3, 3]], np.int32))
    close(found, [[0, 1], [-1, -1], [3, 3]])
    assert failures.item() == 1


@pytest.mark.heavy
def test_a_refused_derivative_names_the_thread_of_its_slice():
    @kg.kernel
    def turn(axes: kg.Array[float], out: kg.Array[float]):
        i = kg.tid()
        out[i] = kg.quat_from_axis_angle(kg.vec3(axes[i], 0.0, 0.0), 1.0)[0] + 1.0

    def f(axes):
        turn[len(axes)](axes, out := kg.zeros_like(axes))
        return out

    with pytest.raises(kg.GradientError, match="in thread 2 of kernel"):
        gradients(Mapped(f, 2), np.array([[1.0, 1, 1], [1, 1, 0]]))


@pytest.mark.parametrize(("check_races", "racing"), [(None, 0), (True, 1)])
def test_races_are_checked_on_the_data_of_a_slice(check_races, racing):
    @kg.kernel(check_races=check_races)
    def follow(x, index):
        i = kg.tid()
        x[i] = x[index[i]] + 1

    def f(x, index):
        follow[2](x, index)
        return x

    index = np.array([[2, 3], [2, 3]], np.int32)
    index[racing] = 1, 0
    with pytest.raises(kg.KernelError, match=r"thread [01] stores to an element that thread [01] reads"):
        Mapped(f, 2, (0, 1))(np.zeros((2, 4), np.int32), index)


# Random numbers


@kg.kernel
def draw(x: kg.Array[float]):
    x[kg.tid()] = kg.random()


def noise(x, reads=False):
    draw[20](first := kg.zeros(20))
    if reads:
        x.numpy()
    draw[20](second := kg.zeros(20))
    return kg.array([first, second])


@pytest.mark.heavy
def test_slices_draw_the_same_numbers_whether_or_not_they_run_together():
    def run(reads, same=False):
        kg.seed(3)
        inner = Mapped(lambda x: noise(x, reads), 3, same_draws=same)
        found = Mapped(inner, 2)(np.zeros((2, 3))).numpy()
        assert inner.runs == (6 if reads else 1)
        return np.concatenate([found.ravel(), noise(None).numpy().ravel()]), found

    together, _ = run(False)
    assert len(np.unique(together)) == len(together)
    assert (run(True)[0] == together).all()
    for reads in (False, True):
        _, same = run(reads, same=True)
        assert (same == same[:, :1]).all() and len(np.unique(same)) == 80


@pytest.mark.heavy
def test_a_function_that_seeds_itself_draws_the_same_in_each_slice():
    kg.seed(5)
    alone = noise(None).numpy()
    close(Mapped(lambda x: kg.seed(5) or noise(x), 3)(np.zeros(3)), [alone] * 3, 0)
    seeded = Mapped(lambda n: kg.seed(n) or noise(n), 2)(np.array([4, 5])).numpy()
    assert (seeded[1] == alone).all() and (seeded[0] != alone).all()


# What cannot be done for all slices at once


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_host_read_goes_on_slice_by_slice(checkpoint):
    def f(x, k):
        scaled_square[len(x)](x, k)
        k[...] = 2 * k
        while kg.sum(x).item() > 4:
            x *= 0.5
        return x * k

    x, k = np.array([[1.0, 3], [1, 1], [4, 2]]), np.array(0.5)
    halvings = np.array([[0.5], [1], [0.25]])
    y = 2 * k**2 * x**2 * halvings
    value, by_x, by_k = gradients(mapped := Mapped(f, 3), x, k, checkpoint=checkpoint)
    close(value, y)
    close(by_x, 4 * y**2 / x)
    close(by_k, (4 * y**2 / k).sum())
    assert mapped.runs == 3


@pytest.mark.heavy
def test_a_host_read_of_what_slices_share_needs_no_loop():
    def f(x, steps):
        for _ in range(int(steps)):
            scaled_square[len(x)](x, 1.0)
        return x

    x = RANDOM.normal(size=(3, 40))
    close((mapped := Mapped(f, 3))(x, np.array(2)), x**4)
    assert mapped.runs == 1


def test_a_captured_array_is_updated_once_by_each_slice():
    calls, total = kg.zeros((), int), kg.zeros(2, kg.f64)

    def f(x):
        y = 2 * x
        calls[...] += 1
        total[...] += y
        return total.copy()

    x = RANDOM.normal(size=(4, 2))
    close(Mapped(f, 4)(x), np.cumsum(2 * x, 0))
    assert calls.item() == 4


@pytest.mark.parametrize("first_use", ["fill", "assign", "launch"])
@pytest.mark.heavy
def test_captured_scratch_space_is_batched_and_keeps_the_last_slice(first_use):
    scratch, order, kept = kg.zeros(4, kg.f64), kg.arange(4), []

    def f(x):
        if first_use == "fill":
            scratch.fill(0)
            scratch[...] += x
        elif first_use == "assign":
            scratch.assign(x)
        else:
            look_up[4](x, order, scratch)
        kept.append(-x)
        return 2 * scratch

    x = RANDOM.normal(size=(3, 4))
    close((mapped := Mapped(f, 3))(x), 2 * x)
    close(scratch, x[-1])
    close(kept[0], -x[-1])
    assert mapped.runs == 1


@pytest.mark.heavy
def test_a_partial_store_to_a_captured_array_is_no_scratch_space():
    state, order = kg.ones(4, kg.f64), kg.arange(4)

    def f(x):
        look_up[3](x, order, state)
        state[3] += 1
        return state.copy()

    x = RANDOM.normal(size=(3, 4))
    close(Mapped(f, 3)(x), np.c_[x[:, :3], [2, 3, 4]])


def test_lines_are_printed_once_and_in_order(capsys):
    @kg.kernel
    def show(x):
        print(x[0])

    def f(x):
        show[1](x)
        show[1](x[1:])
        return x

    Mapped(f, 3)(np.arange(6).reshape(3, 2))
    kg.synchronize()
    assert capsys.readouterr().out.split() == list("012345")


def test_a_graph_is_replayed_for_each_slice():
    state = kg.ones(40, kg.f64)
    with kg.Graph() as graph:
        scaled_square[40](state, 1.0)

    def f(x):
        state.assign(x)
        graph.replay(2)
        return state.copy()

    x = RANDOM.normal(size=(3, 40))
    close(Mapped(f, 3)(x), x**4)


@pytest.mark.heavy
def test_a_sparse_grid_is_read_at_once_and_written_slice_by_slice():
    @kg.kernel
    def add(grid, x):
        i = kg.tid()
        grid[100 * i] += x[i]

    @kg.kernel
    def weigh(grid, x):
        i = kg.tid()
        x[i] *= grid[100 * i]

    def grid_of(x):
        add[len(x)](grid := kg.SparseGrid(4000, kg.f64), x)
        return grid

    x, weights = RANDOM.normal(size=(3, 20)), RANDOM.normal(size=20)
    fixed = grid_of(kg.array(weights))
    close((mapped := Mapped(lambda x: weigh[20](fixed, x) or x, 3))(x), x * weights)
    assert mapped.runs == 1
    close(Mapped(lambda x: weigh[20](grid_of(x), x) or x, 3)(x), x * x)


@kg.kernel
def count_neighbours(cells, queries, counts):
    i = kg.tid()
    for _ in cells.query(kg.vec2(queries[i, 0], queries[i, 1]), 0.3):
        counts[i] += 1


def neighbours(cells, queries):
    count_neighbours[len(queries)](cells, queries, counts := kg.zeros(len(queries), int))
    return counts


@pytest.mark.heavy
@pytest.mark.parametrize("moving", [False, True])
def test_a_hash_grid_is_built_for_all_slices_at_once(moving):
    cells = kg.HashGrid(0.3)

    def f(queries, points):
        cells.build(points)
        return neighbours(cells, queries)

    queries, points = RANDOM.random((2, 3, 20, 2), np.float32)
    points = points if moving else points[0]
    distances = np.linalg.norm(queries[:, :, None] - points[..., None, :, :], axis=-1)
    mapped, expected = Mapped(f, 3, range(1 + moving)), (distances <= 0.3).sum(-1)
    for _ in range(2):  # The second call replaces a build from before it.
        close(mapped(queries, points), expected)
    assert mapped.runs == 2
    close(neighbours(cells, kg.array(queries[-1])), expected[-1])


@pytest.mark.heavy
def test_a_slice_may_query_the_build_of_the_last_and_is_told_of_its_own_bad_point():
    def f(points):
        found = neighbours(cells, points)
        cells.build(points)
        return found

    points = RANDOM.random((4, 20, 2), np.float32)
    (cells := kg.HashGrid(0.3)).build(points[0])
    distances = np.linalg.norm(points[1:, :, None] - points[:-1, None], axis=-1)
    close(Mapped(f, 3)(points[1:]), (distances <= 0.3).sum(-1))
    points[2, 7] = np.nan
    with pytest.raises(ValueError, match="point 7 is"):
        Mapped(lambda x: kg.HashGrid(0.3).build(x) or x, 3)(points[1:])


@pytest.mark.parametrize("work", [lambda y: kg.array(y.numpy() + 1), lambda y: y + 1], ids=["read", "launch"])
@pytest.mark.heavy
def test_another_thread_sees_each_slice(work):
    x = RANDOM.normal(size=(3, 2))
    with ThreadPoolExecutor(1) as pool:
        close(Mapped(lambda x: pool.submit(work, 2 * x).result(), 3)(x), 2 * x + 1)


def test_slices_must_agree_on_the_shapes_of_their_results():
    with pytest.raises(ValueError, match="different shapes"):
        Mapped(lambda n: kg.zeros(int(n)), 2)(np.array([1, 2]))


@pytest.mark.parametrize("size", [0, 1])
def test_a_batch_may_have_one_slice_or_none(size):
    x, k = RANDOM.normal(size=(size, 40)), RANDOM.normal(size=size)
    close(Mapped(ring, size, (0, 1))(x, k), ring_reference(x, k)[0])


@pytest.mark.heavy
def test_products_and_operations_on_single_numbers_are_batched():
    def f(x, w):
        y = x @ w
        return y * (kg.sum(y) * 2 + 1)

    x, w = RANDOM.normal(size=(3, 40, 30)), RANDOM.normal(size=(30, 20))
    y = x @ w
    factor = 2 * y.sum((1, 2), keepdims=True) + 1
    by_y = 2 * y * factor**2 + 4 * factor * (y * y).sum((1, 2), keepdims=True)
    value, by_x, by_w = gradients(mapped := Mapped(f, 3), x, w)
    close(value, y * factor, 1e-9)
    close(by_x, by_y @ w.T, 1e-9)
    close(by_w, np.einsum("bij,bik->jk", x, by_y), 1e-9)
    assert mapped.runs == 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("left", "right", "mapped", "formula"),
    [
        ((3, 5, 4), (4, 2), [0], "bij,jk->bik"),
        ((5, 4), (3, 4), [1], "ij,bj->bi"),
        ((5, 4), (3, 4, 2), [1], "ij,bjk->bik"),
        ((3, 2, 5, 4), (3, 2, 4, 2), [0, 1], "bsij,bsjk->bsik"),
        ((3, 2, 5, 4), (2, 4, 2), [0], "bsij,sjk->bsik"),
    ],
)
def test_a_product_may_have_either_operand_mapped(left, right, mapped, formula):
    x, w = RANDOM.normal(size=left), RANDOM.normal(size=right)
    first, second, result = formula.replace("->", ",").split(",")
    y = np.einsum(formula, x, w)
    value, by_x, by_w = gradients(Mapped(lambda x, w: x @ w, 3, mapped), x, w)
    close(value, y)
    close(by_x, np.einsum(f"{result},{second}->{first}", 2 * y, w), 1e-10)
    close(by_w, np.einsum(f"{result},{first}->{second}", 2 * y, x), 1e-10)
