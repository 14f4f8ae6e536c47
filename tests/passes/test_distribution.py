"""Sums of products keep their values and derivatives when loop distribution gives each a nest of its own."""

import numpy as np
import optimized
import pytest
from differences import integers, marked_line
from optimized import Products, assert_equal, check_products, check_step, grid, whole_numbers

import kerngrad as kg
from kerngrad.interop.batching import batched

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


def product(a, b, y):
    i, j = kg.tid()
    total = 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    y[i, j] = total


def test_a_dense_product(compiles, rng):
    kernel, (i, j, k) = kg.kernel(product), grid(67, 71, 61)
    model, shapes = Products((i, j), (i, k), (k, j)), [(67, 61), (61, 71), (67, 71)]
    check_products(kernel[67, 71], model, shapes, rng, also_deterministic=True)
    assert {plan.number for plan in compiles.plans} == {0, 1}


def test_a_batch_of_transposed_products(compiles, rng):
    @kg.kernel
    def batched(a, b, y):
        n, i, j = kg.tid()
        for k in range(a.shape[1]):
            y[n, i, j] += a[n, k, i] * b[j, k]

    n, i, j, k = grid(5, 37, 43, 35)
    model, shapes = Products((n, i, j), (n, k, i), (j, k)), [(5, 35, 37), (43, 35), (5, 37, 43)]
    check_products(batched[5, 37, 43], model, shapes, rng, np.float64)
    assert compiles.plans


@pytest.mark.parametrize(("dilation", "sign"), [(1, 1), (3, -1)])
def test_a_convolution_with_borders(dilation, sign, compiles, rng):
    @kg.kernel
    def convolve(a, b, y):
        i, j = kg.tid()
        for u in range(b.shape[0]):
            for v in range(b.shape[1]):
                p, q = i + sign * dilation * (u - 2), j + dilation * v - 3
                if 0 <= p < a.shape[0] and 0 <= q < a.shape[1]:
                    y[i, j] += a[p, q] * b[u, v]

    i, j, u, v = grid(83, 93, 5, 7)
    p, q = i + sign * dilation * (u - 2), j + dilation * v - 3
    model = Products((i, j), (p, q), (u, v), (p >= 0) & (p < 80) & (q >= 0) & (q < 99))
    check_products(convolve[83, 93], model, [(80, 99), (5, 7), (83, 93)], rng)
    assert compiles.plans


def test_a_ragged_loop(compiles, rng):
    @kg.kernel
    def ragged(a, b, y, lengths):
        i, j = kg.tid()
        for k in range(min(lengths[i], a.shape[1])):
            y[i, j] += a[i, k] * b[k, j]

    lengths, (i, j, k) = rng.randint(-5, 70, 67), grid(67, 71, 61)
    model, counts = Products((i, j), (i, k), (k, j), k < lengths[i]), integers(lengths)
    check_products(lambda *xs: ragged[67, 71](*xs, counts), model, [(67, 61), (61, 71), (67, 71)], rng)
    assert compiles.plans


@pytest.mark.parametrize(
    ("count", "is_known"),
    [
        (lambda share, n: min(int(share * 100), 61), False),
        (lambda share, n: (n ^ 8) % 61, False),
        (lambda share, n: n + n // 2, True),
    ],
    ids=["of a float", "of bits", "exact"],
)
def test_a_count_that_the_launch_knows_or_only_bounds(count, is_known, compiles, rng):
    compiled = kg.func(count)

    @kg.kernel
    def partial(a, b, y, share, n):
        i, j = kg.tid()
        for k in range(compiled(share, n)):
            y[i, j] += a[i, k] * b[k, j]

    i, j, k = grid(97, 91, count(0.5, 39))
    model, shapes = Products((i, j), (i, k), (k, j)), [(97, 61), (61, 91), (97, 91)]
    check_products(lambda *xs: partial[97, 91](*xs, 0.5, 39), model, shapes, rng)
    assert bool(compiles.plans) == is_known


def test_a_long_sum_of_f32_is_cut_into_blocks(compiles):
    """Summed in order, these terms would lose four digits."""
    rows, term = 200_003, np.float32(0.1)
    a, b, y = kg.full((rows, 2), term), kg.ones((2, 9), requires_grad=True), kg.zeros((rows, 9))
    with kg.Tape() as tape:
        kg.kernel(product)[rows, 9](a, b, y)
    tape.backward(grads={y: kg.ones((rows, 9))})
    np.testing.assert_allclose(b.grad.numpy(), np.full((2, 9), rows * float(term)), rtol=2e-6)
    assert any(plan.cut >= 0 for plan in compiles.plans)


def test_one_array_as_both_operands(compiles, rng):
    data, seed = whole_numbers(rng, 67, 67), whole_numbers(rng, 67, 67)
    a, y = kg.array(data, requires_grad=True), kg.zeros((67, 67))
    with kg.Tape() as tape:
        kg.kernel(product)[67, 67](a, a, y)
    tape.backward(grads={y: seed})
    assert_equal(a.grad, seed @ data.T + data.T @ seed)
    assert compiles.plans


def test_strided_and_reversed_views(compiles, rng):
    kernel, (i, j, k) = kg.kernel(product), grid(67, 71, 61)

    def launch(a, b, y):
        kernel[67, 71](a[::-1, 1::2], b[:, ::-1, 1], y[::-2, 1:])

    model = Products((133 - 2 * i, j + 1), (66 - i, 2 * k + 1), (k, 70 - j, 1))
    check_products(launch, model, [(67, 122), (61, 71, 2), (134, 72)], rng)
    assert compiles.plans


def test_a_broadcast_operand(compiles, rng):
    row, seed = whole_numbers(rng, 61), whole_numbers(rng, 67, 71)
    b, y = kg.zeros((61, 71), requires_grad=True), kg.zeros((67, 71))
    with kg.Tape() as tape:
        kg.kernel(product)[67, 71](kg.asarray(np.broadcast_to(row, (67, 61))), b, y)
    tape.backward(grads={y: seed})
    assert_equal(b.grad, np.outer(row, seed.sum(0)))
    assert compiles.plans


def test_a_primal_checks_the_indices_of_its_reductions(compiles, rng):
    @kg.kernel
    def spread(a, b, y):
        i, j = kg.tid()
        for k in range(b.shape[0]):
            y[i, j + k] += a[i, j] * b[k]  # <- the addition

    a, b = whole_numbers(rng, 67, 171), whole_numbers(rng, 31)
    y = kg.zeros((67, 201))
    spread[67, 171](kg.array(a), kg.array(b), y)
    assert_equal(y, [np.convolve(row, b) for row in a])
    assert compiles.plans
    for shapes in [((67, 171), (67, 200)), ((67, 171), (66, 201)), ((67, 170), (67, 201))]:
        with pytest.raises(IndexError, match=f"line {marked_line('the addition')}"):
            spread[67, 171](kg.ones(shapes[0]), kg.array(b), kg.zeros(shapes[1]))


def test_an_index_that_is_out_of_bounds_where_it_is_not_used(compiles, rng):
    @kg.kernel
    def chosen(a, b, y, rows):
        i, j = kg.tid()
        for k in range(len(rows)):
            if 0 <= rows[k] < len(b):
                y[i, j] += a[i, k] * b[rows[k], j]

    rows, (i, j, k) = rng.choice([-(2**30), 0, 1, 2, 3, 2**30], 61), grid(67, 71, 61)
    model, given = Products((i, j), (i, k), (rows[k], j), abs(rows[k]) < 4), integers(rows)
    check_products(lambda *xs: chosen[67, 71](*xs, given), model, [(67, 61), (4, 71), (67, 71)], rng)
    assert compiles.plans


def test_tangents_and_second_derivatives(compiles, rng):
    kernel, (a, b, da, db) = kg.kernel(product), (whole_numbers(rng, 67, 67) % 2 for _ in range(4))

    def energy(a, b):
        y = kg.zeros((67, 67))
        kernel[67, 67](a, b, y)
        return kg.sum(y * y) / 2

    y, dy = a @ b, da @ b + a @ db
    by_a, by_b = kg.hvp(energy, [kg.array(a), kg.array(b)], [kg.array(da), kg.array(db)])
    assert_equal(by_a, dy @ b.T + y @ db.T)
    assert_equal(by_b, da.T @ y + a.T @ dy)
    assert compiles.plans


@pytest.mark.parametrize("batches", [(3,), (2, 2, 2)], ids=["one batch", "more axes than a device has"])
def test_under_vmap(batches, compiles, rng):
    kernel = kg.kernel(product)

    def function(arrays):
        kernel[47, 53](*arrays, y := kg.zeros((47, 53)))
        return [y]

    for size in batches:
        function = batched(function, size, (0,), False)
    a, b, seed = (whole_numbers(rng, *shape) for shape in [(*batches, 47, 41), (41, 53), (*batches, 47, 53)])
    arrays = [kg.array(x, requires_grad=True) for x in (a, b)]
    with kg.Tape() as tape:
        (y,) = function(arrays)
    tape.backward(grads={y: seed})
    assert_equal(y, a @ b)
    assert_equal(arrays[0].grad, seed @ b.T)
    assert_equal(arrays[1].grad, a.reshape(-1, 41).T @ seed.reshape(-1, 53))
    assert compiles.plans and compiles.schedules


def test_values_that_the_nest_reads_from_temporaries(compiles, rng):
    """One is computed only in some threads, and another is carried by the outer loop."""

    @kg.kernel
    def layered(a, b, y):
        i, j = kg.tid()
        if a[i, 0] > -2:
            scale = 1.0
            for n in range(len(y)):
                total = 0.0
                for k in range(a.shape[1]):
                    total += a[i, k] * b[n, k, j]
                y[n, i, j] = scale * total * total
                scale = -scale

    a, b, seed = whole_numbers(rng, 47, 41), whole_numbers(rng, 5, 41, 53), whole_numbers(rng, 5, 47, 53)
    arrays, y = [kg.array(x, requires_grad=True) for x in (a, b)], kg.zeros((5, 47, 53))
    with kg.Tape() as tape:
        layered[47, 53](*arrays, y)
    tape.backward(grads={y: seed})
    slopes = 2 * seed * (a @ b) * (a[:, :1] > -2) * (-1) ** np.arange(5)[:, None, None]
    assert_equal(arrays[0].grad, np.einsum("nij,nkj->ik", slopes, b))
    assert_equal(arrays[1].grad, a.T @ slopes)
    assert compiles.plans


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_long_tape_of_products_that_share_their_weights(checkpoint, compiles, rng):
    """The backward pass queues these launches, which then take turns with the memory of their temporaries."""
    kernel, steps = kg.kernel(product), 40
    x, w, seed = (
        whole_numbers(rng, 67, 67),
        np.float32(rng.permutation(np.eye(67))),
        whole_numbers(rng, 67, 67),
    )
    start, weights, given = kg.array(x), kg.array(w, requires_grad=True), kg.array(seed)

    def step():
        with kg.Tape(checkpoint=checkpoint) as tape:
            y = start
            for _ in range(steps):
                kernel[67, 67](y, weights, y := kg.zeros((67, 67)))
            loss = kg.sum(y * given)
        return tape.gradient(loss, [weights])

    powers = [np.linalg.matrix_power(w, n) for n in range(steps)]
    check_step(
        step, [sum((x @ early).T @ seed @ late.T for early, late in zip(powers, powers[::-1], strict=True))]
    )
    assert compiles.plans
