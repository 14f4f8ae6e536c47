"""Where intermediate results leave the range of their type or cancel, and the results do not."""

import itertools

import mpmath as mp
import numpy as np
import pytest

import kerngrad as kg

THROUGH_EXP = [
    lambda m, z, a: a / (1 + m.exp(-z)),
    lambda m, z, a: z / (1 + m.exp(-10 * z)),
    lambda m, z, a: m.sqrt(a * m.exp(-z * z)),
    lambda m, z, a: m.sqrt(a / (1 + m.exp(z * z))),
    lambda m, z, a: m.log(1 + a * m.exp(-z * z)),
    lambda m, z, a: a * m.exp(-m.exp(z)),
    lambda m, z, a: m.tanh(a * m.exp(z)) + m.atan(m.exp(-z)),
    lambda m, z, a: (a + m.exp(z)) ** -2 + (a + m.exp(-z)) ** -1.5,
    lambda m, z, a: a / m.cosh(z) ** 2,
]
FUNCTIONS = tuple(map(kg.func, THROUGH_EXP))
POINTS = [-500, -200, -88.5, -60, -11, -8.8, -8.7, 0.5, 11, 60, 88.5, 200, 500]


@kg.kernel(bounds_check=False)
def through_exp(z, a, y):
    i = kg.tid()
    for n, f in kg.static(enumerate(FUNCTIONS)):
        y[n, i] = f(kg, z[n, i], a[n, i])


def slopes(function, inputs):
    """Of an element-wise function, by each input, in reverse and in forward mode."""
    with kg.Tape() as tape:
        y = function(*inputs)
    tape.backward(grads={y: kg.ones_like(y)})
    for x in inputs:
        with kg.FwdMode(param=inputs, seed=[np.full(x.shape, float(x is other)) for other in inputs]):
            y = function(*inputs)
        yield x.grad.numpy(), y.dual.numpy()


def test_the_modes_agree_where_exp_has_left_its_range(monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", "1")

    def function(z, a):
        y = kg.zeros_like(z)
        through_exp[len(POINTS)](z, a, y)
        return y

    z = kg.array([POINTS] * len(FUNCTIONS), kg.f32, requires_grad=True)
    inputs = [z, kg.full(z.shape, 2.0, kg.f32, requires_grad=True)]
    for order, found in zip([(1, 0), (0, 1)], slopes(function, inputs), strict=True):
        # Beyond 30, these derivatives have long reached their limits, and mpmath would be slow.
        points = [(min(max(z, -30), 30), 2) for z in POINTS]
        expected = [
            [float(mp.diff(lambda *x, f=f: f(mp, *x), p, order)) for p in points] for f in THROUGH_EXP
        ]
        for actual in found:
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-12)


def test_the_same_holds_from_one_array_expression_to_the_next():
    z = kg.array(POINTS, kg.f32, requires_grad=True)
    (found,) = slopes(lambda z: 1.0 / (1.0 + kg.exp(-10.0 * z)), [z])
    tail = np.exp(-10 * np.abs(POINTS))
    np.testing.assert_allclose(found, [10 * tail / (1 + tail) ** 2] * 2, rtol=1e-5, atol=1e-30)
    z = kg.array([11.0, -200.0], kg.f32, requires_grad=True)
    (found,) = slopes(lambda z: kg.sqrt(abs(z) * kg.exp(-z * z)), [z])
    np.testing.assert_allclose(found, 0, atol=1e-20)


@kg.func
def root_of_a_sum(z):
    total = 0.0
    for n in range(2 + int(z < 0)):
        if z > n:
            total += kg.sin(kg.exp(-z))
    return kg.sqrt(total * z)


def test_the_same_holds_through_loops_branches_and_other_functions():
    z = kg.array([200.0], kg.f32, requires_grad=True)
    (found,) = slopes(lambda z: kg.map(root_of_a_sum, z), [z])
    np.testing.assert_allclose(found, 0, atol=1e-20)


@pytest.mark.parametrize("fused", [False, True])
def test_the_modes_agree_where_exp_is_subnormal(fused):
    def f(z):
        return kg.log(kg.exp(z)) + kg.exp(z) / (kg.exp(z) + kg.exp(z - 1))

    z = kg.array([-80.0, -95.0, -102.0], kg.f32, requires_grad=True)
    (found,) = slopes((lambda z: kg.map(kg.func(f), z)) if fused else f, [z])
    np.testing.assert_allclose(found, [[1, 0, 0]] * 2, atol=1e-6)


def test_the_curvature_of_polar_at_any_scale():
    def rotation(m):
        u, _, vt = np.linalg.svd(m)
        return u @ vt

    m, direction = np.array([[1.2, 0.3], [-0.4, 0.9]]), np.array([[0.5, 1.0], [3.0, -2.0]])
    scales = np.array([1, 1e23, 1e35, 1e-23, 1e-35])[:, None, None]
    trace = kg.func(lambda m: kg.trace(kg.polar(m)[1]))  # Its gradient is the rotation.
    x = kg.array(m * scales, kg.mat22f)
    (found,) = kg.hvp(lambda x: kg.sum(kg.map(trace, x)), [x], [direction * scales])
    expected = (rotation(m + 1e-6 * direction) - rotation(m - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(found.numpy(), [expected] * len(scales), atol=1e-5)


def minor(m, rows, columns):
    return np.linalg.det(np.delete(np.delete(m, rows, 0), columns, 1))


@pytest.mark.heavy
def test_the_determinant_of_singular_matrices_to_second_order(rng, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", "1")
    n = 5
    m = rng.randint(-3, 4, (7, n, n)).astype(float)
    m[1, :, 0], m[2, 1], m[3, :, 1], m[4, :, :2], m[5] = 0, 0, m[3, :, 0], 0, 0
    m[6, :, 2] = m[6, :, 0] / 3 + m[6, :, 1] / 7
    x, direction = kg.array(m, kg.matrix((n, n), kg.f64), requires_grad=True), rng.randn(7, n, n)

    def cofactors(m):
        pairs = itertools.product(range(n), repeat=2)
        return np.reshape([(-1) ** (r + c) * minor(m, r, c) for r, c in pairs], (n, n))

    with kg.Tape() as tape:
        loss = kg.sum(kg.determinant(x))
    tape.backward(loss)
    np.testing.assert_allclose(x.grad.numpy(), [*map(cofactors, m)], atol=1e-10)
    (found,) = kg.hvp(lambda x: kg.sum(kg.determinant(x)), [x], [direction])
    expected = [cofactors(each).imag / 1e-6 for each in m + 1e-6j * direction]
    np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)


def test_matrices_whose_rows_or_columns_have_far_different_scales(rng):
    core, scales = np.eye(3) + rng.uniform(0.1, 0.3, (3, 3)), np.array([1e-25, 1e-22, 1e3])
    m = np.float32([core * scales, (core * scales).T, core / scales])
    found = kg.inverse(kg.array(m, kg.mat33f)).numpy()
    inverse = np.linalg.inv(core)
    np.testing.assert_allclose(
        found, [(inverse.T / scales).T, inverse.T / scales, (inverse.T * scales).T], 1e-5
    )
    five = kg.matrix((5, 5), kg.f32)(np.diag([1e-25, 1e25, 2, 1e25, 1e-25]))
    assert kg.determinant(five) == pytest.approx(2, rel=1e-6)


@pytest.mark.parametrize("dtype", [kg.vec3f, kg.vec3d])
def test_the_angle_between_nearly_parallel_vectors(dtype, rng):
    eps = np.finfo(dtype.scalar.numpy).eps
    a = rng.randn(8, 3).astype(eps.dtype)
    b = (3 * a + 100 * eps * rng.randn(8, 3)).astype(eps.dtype)
    b[0], b[1] = a[0], -a[1]
    with mp.workprec(300):
        u, v = (np.vectorize(mp.mpf)(x.astype(float)) for x in (a, b))
        sines = np.roll(u, -1, 1) * np.roll(v, 1, 1) - np.roll(u, 1, 1) * np.roll(v, -1, 1)
        expected = [float(mp.atan2(mp.norm(s), x @ y)) for s, x, y in zip(sines, u, v, strict=True)]
    np.testing.assert_allclose(kg.angle(kg.array(a, dtype), kg.array(b, dtype)).numpy(), expected, rtol=1e-4)


def test_sums_of_narrow_integers_do_not_wrap():
    pixels = kg.array([[200, 210, 220]], kg.vector(3, kg.u8))
    found = kg.map(lambda p: kg.vec3(kg.sum(p), kg.mean(p), kg.sum((1, p.x, p.y))), pixels)
    assert found.numpy().tolist() == [[630, 210, 411]]
    assert kg.sum(kg.vector(2, kg.i8)(-100, -100)) == -200


@pytest.mark.cpu_only
@pytest.mark.parametrize("vec3", [kg.vec3, kg.vec3f])
def test_values_on_the_host(vec3):
    def check(actual, expected):
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-6)

    for scale in (1e-30, 1, 1e30):
        v = vec3(3, 0, 4) * scale
        check(kg.length(v), 5 * scale)
        check(kg.normalize(v), [0.6, 0, 0.8])
        check(kg.angle(v, vec3(0, 0, -1)), np.atan2(3, -4))
        check(kg.inverse(kg.diag(vec3(1, 2, 4) * scale)), np.diag([1, 0.5, 0.25]) / scale)
    for w in (vec3(), vec3(0.1, 0.2, 0), vec3(1, -2, 1)):
        q = kg.quat_from_rotvec(w)
        check(kg.quat_to_rotvec(q), w)
        check(kg.quat_slerp(q, q, 0.3), q)
    check(
        [kg.length(vec3()), kg.length(kg.vec2i()), kg.angle(vec3(), vec3(-1)), kg.sum(kg.normalize(vec3()))],
        0,
    )
    check([kg.sigmoid(0), kg.softplus(1000), kg.logaddexp(-1000, -1000.0)], [0.5, 1000, np.log(2) - 1000])
    check(kg.sigmoid(vec3(-50, 0, 1000)), [np.exp(-50), 0.5, 1])
    check(kg.smoothstep(0, 4, vec3(1, 3, 5)), [5 / 32, 27 / 32, 1])
