"""Vectors and matrices that are too large for scalar replacement, against NumPy and finite differences."""

import numpy as np
import pytest
from differences import assert_close, doubles

import kerngrad as kg

ROWS, COLUMNS, THREADS = 19, 21, 5
Input, Output, Weights = (
    kg.vector(COLUMNS, kg.f64),
    kg.vector(ROWS, kg.f64),
    kg.matrix((ROWS, COLUMNS), kg.f64),
)
Square = kg.matrix((ROWS, ROWS), kg.f64)


@kg.kernel
def shared(w, x, f, y: kg.Array[float]):
    i = kg.tid()
    y[i] = f(w[0], x[i], i)


@kg.kernel
def chosen(w, x, f, y: kg.Array[float]):
    i = kg.tid()
    y[i] = f(w[i % 2], x[i], i)


def check(run, reference, data, dtypes, every_mode=False):
    """`run` on arrays must have the value of `reference` on NumPy's, and its directional derivatives."""
    random, expected = np.random.RandomState(3), reference(*data)
    weights = random.randn(*expected.shape)
    directions = [[random.randn(*x.shape) * (n == m) for m, x in enumerate(data)] for n in range(len(data))]

    def arrays(requires_grad=False):
        return [
            kg.array(x, dtype, requires_grad=requires_grad) for x, dtype in zip(data, dtypes, strict=True)
        ]

    def slope(point, direction, step=1e-6):
        ends = (reference(*(x + h * d for x, d in zip(point, direction, strict=True))) for h in (step, -step))
        return np.subtract(*ends) / (2 * step)

    for checkpoint in (False, True)[: 1 + every_mode]:
        with kg.Tape(checkpoint=checkpoint) as tape:
            y = run(*(parameters := arrays(True)))
        assert_close(y, expected, 1e-11)
        tape.backward(grads={y: weights})
        for n, direction in enumerate(directions):
            found = np.sum(parameters[n].grad.numpy() * direction[n])
            assert_close(found, np.sum(weights * slope(data, direction)))
    if every_mode:
        u, v = ([random.randn(*x.shape) for x in data] for _ in range(2))
        with kg.FwdMode(param=(parameters := arrays()), seed=v):
            y = run(*parameters)
        assert_close(y.dual, slope(data, v))
        products = kg.hvp(
            lambda *x: kg.sum(kg.map(kg.sum, run(*x) * kg.array(weights, y.dtype))), arrays(), v
        )
        ends = (slope([x + h * d for x, d in zip(data, u, strict=True)], v, 1e-4) for h in (1e-4, -1e-4))
        found = sum(np.sum(product.numpy() * d) for product, d in zip(products, u, strict=True))
        assert_close(found, np.sum(weights * np.subtract(*ends)) / 2e-4, 1e-4)


def check_function(f, reference, kernel=shared, every_mode=False, threads=THREADS):
    def run(w, x):
        kernel[threads](w, x, kg.func(f), y := doubles(threads))
        return y

    def expected(w, x):
        return np.array(
            [reference(w[i % 2 * (kernel is chosen)].copy(), x[i].copy(), i) for i in range(threads)]
        )

    random = np.random.RandomState(1)
    data = random.randn(2, ROWS, COLUMNS) / 4, random.randn(threads, COLUMNS)
    check(run, expected, data, [Weights, Input], every_mode)


@pytest.mark.parametrize("kernel", [shared, chosen])
def test_products_on_either_side(kernel):
    def f(w, x, i):
        h = kg.tanh(w @ x)
        return kg.dot(h @ w, kg.transpose(w) @ h) + x @ x

    def reference(w, x, i):
        h = np.tanh(w @ x)
        return (h @ w) @ (w.T @ h) + x @ x

    check_function(f, reference, kernel, every_mode=kernel is shared)


@pytest.mark.parametrize("dtype", [kg.f32, kg.f64])
@pytest.mark.parametrize(
    "shape", [(19, 21), (3, 70), (40, 3), (17, 1), pytest.param((64, 64), marks=pytest.mark.cpu_only)]
)
def test_the_gradient_of_shared_weights_over_many_groups_of_lanes(rng, device, dtype, shape):
    @kg.kernel
    def layer(w, x, y):
        i = kg.tid()
        if i < 64 or i % 7:  # Some groups are complete, and some are not.
            y[i] = w[0] @ x[i]

    count = 1003 if device == "cpu" else 75
    types = [kg.matrix(shape, dtype), kg.vector(shape[1], dtype), kg.vector(shape[0], dtype)]
    w0, x0, seed = rng.randn(1, *shape), rng.randn(count, shape[1]), rng.randn(count, shape[0])
    w, x = (kg.array(data, t, requires_grad=True) for data, t in zip((w0, x0), types, strict=False))
    with kg.Tape() as tape:
        layer[count](w, x, y := kg.zeros(count, types[2]))
    tape.backward(grads={y: seed})
    runs = np.array([[i < 64 or i % 7 > 0] for i in range(count)])
    tolerance = 1e-12 if dtype is kg.f64 else 2e-5
    for found, expected in (
        (y, x0 @ w0[0].T * runs),
        (w.grad, [(seed * runs).T @ x0]),
        (x.grad, seed * runs @ w0[0]),
    ):
        assert np.abs(found.numpy() - expected).max() <= tolerance * np.abs(expected).max()


def test_products_of_matrices_and_outer_products():
    def f(w, x, i):
        m = w @ kg.outer(x, kg.sin(w @ x))
        return kg.trace(m @ m.T) + kg.ddot(m, kg.diag(x[:ROWS])) + kg.mean(w @ w.T + kg.identity(ROWS))

    def reference(w, x, i):
        m = w @ np.outer(x, np.sin(w @ x))
        return np.trace(m @ m.T) + np.diag(m) @ x[:ROWS] + np.mean(w @ w.T + np.eye(ROWS))

    check_function(f, reference, threads=2)


def test_parts_at_constant_and_run_time_indices():
    def f(w, x, i):
        x[i], x[3:6] = x[i + 1] * x[-1], w[i, 2:5] * x[2]
        w[i] = w[i + 1] * x[i]
        w[:, 0], w[:, i + 1] = w[:, i + 1], w[:, 0]
        return kg.sum(kg.sin(w[2:, ::-1] @ x)) + kg.length(w[i]) + w[3, i]

    def reference(w, x, i):
        x[i], x[3:6] = x[i + 1] * x[-1], w[i, 2:5] * x[2]
        w[i] = w[i + 1] * x[i]
        w[:, [0, i + 1]] = w[:, [i + 1, 0]]
        return np.sum(np.sin(w[2:, ::-1] @ x)) + np.linalg.norm(w[i]) + w[3, i]

    check_function(f, reference, threads=3)


def test_branches_and_loops_carry_them():
    def f(w, x, i):
        h, g = w @ x, Output(0.5)
        for k in range(i + 1):
            h, g = kg.tanh(w @ (h @ w + x)), h
            if h[k] > 0:
                g[k] = g[k + 1] * 2.0
            else:
                h = h + g
        return kg.dot(h, g)

    def reference(w, x, i):
        h, g = w @ x, np.full(ROWS, 0.5)
        for k in range(i + 1):
            h, g = np.tanh(w @ (h @ w + x)), h
            if h[k] > 0:
                g[k] = g[k + 1] * 2.0
            else:
                h = h + g
        return h @ g

    check_function(f, reference, threads=3)


def test_reductions_constructors_and_integers():
    def f(w, x, i):
        joined, whole = kg.vector(COLUMNS + 2)(1.0, x, x[0] * x[1]), int(x * 3.0) // (i + 1)
        total = (
            sum(joined * joined) + max(x) * kg.min(w) + kg.sum(whole) + kg.any(x > 2.0) + 2 * kg.all(x > -2.0)
        )
        for k, value in enumerate(kg.vector(ROWS * COLUMNS)(w)):
            total += k * value**2
        return total + kg.normalize(x).x + (x == x)[0]

    def reference(w, x, i):
        total = 1 + x @ x + (x[0] * x[1]) ** 2 + x.max() * w.min() + np.sum(np.trunc(x * 3) // (i + 1))
        total += (x > 2).any() + 2 * (x > -2).all() + np.arange(w.size) @ w.ravel() ** 2
        return total + x[0] / np.linalg.norm(x) + 1

    check_function(f, reference)


def test_a_gradient_within_a_thread():
    @kg.func
    def energy(x, w):
        h = w @ x
        for _ in range(2):
            h = kg.sin(h)
        return kg.sum(h)

    def f(w, x, i):
        return kg.length_sq(kg.grad(energy)(x, w))

    def reference(w, x, i):
        return np.sum(((np.cos(np.sin(w @ x)) * np.cos(w @ x)) @ w) ** 2)

    check_function(f, reference, threads=2)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_rule_takes_and_gives_them(kind):
    @kg.func
    def layer(w, x):
        return kg.sin(kg.detach(w) @ kg.detach(x))

    if kind == "jvp":
        layer.defjvp(lambda w, x, dw, dx: kg.cos(w @ x) * (dw @ x + w @ dx))
    else:
        layer.defvjp(lambda w, x, d: (kg.outer(d * kg.cos(w @ x), x), (d * kg.cos(w @ x)) @ w))
    check_function(
        lambda w, x, i: kg.length_sq(layer(w, x)),
        lambda w, x, i: np.sum(np.sin(w @ x) ** 2),
        every_mode=kind == "jvp",
        threads=2,
    )


def test_a_second_derivative_of_a_length_at_zero_is_refused():
    @kg.kernel
    def pull(x, y):
        y[0] = 2.0 * kg.grad(kg.length)(x[0])

    with pytest.raises(kg.GradientError, match="zero vector"):
        with kg.Tape() as tape:
            pull[1](kg.zeros(1, Input, requires_grad=True), y := kg.zeros(1, Input))
        tape.backward(grads={y: np.ones((1, COLUMNS))})
        kg.synchronize()


def test_one_that_is_passed_by_value_or_captured_is_read_at_each_launch(rng):
    captured = kg.matrix((ROWS, ROWS))(rng.randn(ROWS, ROWS))

    @kg.kernel
    def layers(w: kg.matrix((ROWS, COLUMNS)), x, y):
        y[kg.tid()] = captured @ (w @ x[kg.tid()])

    x0, y = rng.randn(2, COLUMNS), kg.zeros(2, Output)
    for w0 in rng.randn(3, ROWS, COLUMNS):
        with kg.Tape() as tape:
            layers[2](w0, x := kg.array(x0, Input, requires_grad=True), y)
        product = np.array(captured) @ w0
        captured[0, 0] += 1.0
        tape.backward(grads={y: np.ones((2, ROWS))})
        assert_close(y, x0 @ product.T, 1e-12)
        assert_close(x.grad, [product.sum(0)] * 2, 1e-12)


def test_elements_are_updated_in_place_and_read_again(rng):
    @kg.kernel
    def relax(x, total):
        i = kg.tid()
        x[i] = kg.sin(x[i])
        x[i][2] *= x[i][3]
        x[i] = x[i] * x[i]
        x[i] += kg.cos(x[i])
        total[i % 2] = total[i % 2] + x[i]

    def run(x):
        relax[THREADS](x.copy(), total := kg.zeros(2, Input))
        return total

    def reference(x):
        x = np.sin(x)
        x[:, 2] *= x[:, 3]
        x = x * x + np.cos(x * x)
        return np.array([x[0::2].sum(0), x[1::2].sum(0)])

    check(run, reference, [rng.randn(THREADS, COLUMNS)], [Input], every_mode=True)


def test_one_of_the_colliding_stores_wins_whole(rng):
    @kg.kernel
    def collide(x, y):
        y[kg.tid() // 9] = 2.0 * x[kg.tid()]

    x0 = rng.randn(9, COLUMNS)
    with kg.Tape() as tape:
        collide[9](x := kg.array(x0, Input, requires_grad=True), y := kg.zeros(1, Input))
    tape.backward(grads={y: np.ones((1, COLUMNS))})
    winners = (2 * x0 == y.numpy()).all(1)
    assert winners.sum() == 1
    assert_close(x.grad, np.outer(winners, np.full(COLUMNS, 2.0)))


def test_a_zero_cotangent_beats_an_infinite_input_or_weight():
    @kg.kernel
    def first_rows(w, x, y: kg.Array[float]):
        i = kg.tid()
        y[i] = kg.where(i > 0, (w[0] @ x[i])[0], 0.0)

    w0, x0 = np.ones((1, ROWS, COLUMNS)), np.ones((300, COLUMNS))
    w0[0, 1], x0[0] = np.inf, np.inf
    w, x = kg.array(w0, Weights, requires_grad=True), kg.array(x0, Input, requires_grad=True)
    with kg.Tape() as tape:
        first_rows[300](w, x, y := doubles(300))
    tape.backward(grads={y: np.ones(300)})
    assert_close(w.grad, [np.outer(np.arange(ROWS) == 0, np.full(COLUMNS, 299))])
    assert_close(x.grad, np.outer(np.arange(300) > 0, np.ones(COLUMNS)))


def test_atomics_races_and_bounds():
    @kg.kernel
    def most(x, y):
        kg.atomic_max(y, 0, x[kg.tid()])

    @kg.kernel
    def shift(x, order: kg.Array[int]):
        x[order[kg.tid()]] = 2.0 * x[kg.tid()]

    @kg.kernel
    def peek(x, k: int, y: kg.Array[float]):
        y[0] = kg.sin(x[0])[k]

    x0 = np.random.RandomState(0).randn(4, COLUMNS)
    most[4](x := kg.array(x0, Input), y := kg.zeros(1, Input))
    assert_close(y, [np.maximum(x0.max(0), 0)])
    with pytest.raises(kg.Error, match="race"):
        shift[4](x, kg.array([1, 2, 3, 0]))
    with pytest.raises(kg.BoundsError, match=f"index {COLUMNS}"):
        peek[1](x, COLUMNS, doubles(1))
        kg.synchronize()


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", ["primal", "reverse", "forward"])
def test_the_code_does_not_grow_with_the_size(mode):
    def f(w, x, i):
        h = kg.sigmoid(w @ x)
        return kg.length(h) + kg.max(kg.outer(h, x).T @ h) + kg.trace(w)

    def size(n):
        w, x = kg.zeros(1, kg.matrix((n, n))), kg.zeros(9, kg.vector(n))
        return len(shared.lower(w, x, kg.func(f), kg.zeros(9), mode=mode, dim=9).llvm)

    assert size(128) < 1.3 * size(24)


@pytest.mark.parametrize("n", [4, 40])
def test_threads_write_their_own_slices_of_an_element_and_add_to_a_shared_one(rng, n):
    @kg.kernel
    def write(x, m, bits):
        i = kg.tid()
        m[0][1:, i] = x[i][:0:-1]
        m[0][:1, :][0][::2] += x[i][1::2]
        bits[0][1:] |= kg.vector(n - 1, int)(1 << i)

    data, seed = rng.randn(3, n), rng.randn(1, n, n)
    x, bits = kg.array(data, kg.vector(n, kg.f64), requires_grad=True), kg.zeros(1, kg.vector(n, int))
    with kg.Tape() as tape:
        write[3](x, m := kg.zeros(1, kg.matrix((n, n), kg.f64)), bits)
    tape.backward(grads={m: seed})
    expected, slopes = np.zeros((1, n, n)), np.zeros((3, n))
    expected[0, 1:, :3], expected[0, 0, ::2] = data[:, :0:-1].T, data[:, 1::2].sum(0)
    slopes[:, :0:-1] = seed[0, 1:, :3].T
    slopes[:, 1::2] += seed[0, 0, ::2]
    assert_close(m, expected)
    assert_close(x.grad, slopes)
    assert bits.numpy().tolist() == [[0] + [7] * (n - 1)]
