"""The built-ins, against NumPy and Python's `math`."""

import math

import numpy as np
import pytest

import kerngrad as kg


def close(actual, expected, tolerance=1e-11):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=tolerance, atol=tolerance)


@kg.kernel
def apply_each(functions, x, y, out):
    i = kg.tid()
    for n, f in kg.static(enumerate(functions)):
        out[n, i] = f(x[i], y[i])


def evaluated(functions, x, y, dtype=kg.f64):
    out = kg.zeros((len(functions), len(x)), dtype)
    apply_each[len(x)]([kg.func(f) for f in functions], kg.array(x, dtype), kg.array(y, dtype), out)
    return out


def test_the_math_module(rng):
    functions = [
        lambda x, y: math.fabs(x) + math.degrees(x) + math.radians(y) + math.log(y, 3) + math.log(y),
        lambda x, y: math.hypot(x, y, 2) + math.dist((x, y), (1, 2)) + math.pow(y, x) + math.tau,
        lambda x, y: math.asinh(x) + math.acosh(1 + y) + math.atanh(x / 10),
        lambda x, y: math.erfc(x) / math.erfc(y) + x * (math.factorial(20) / 1e18),
        lambda x, y: math.gamma(x) + math.lgamma(x) + math.lgamma(9 * y) + (math.gamma(x // 1 + 6.0) % 1 > 0),
        lambda x, y: (
            math.remainder(x, y) + math.remainder(x // 1, 2) + math.frexp(x)[0] + math.frexp(y // 1)[1]
        ),
        lambda x, y: (math.nextafter(x, y) - x + math.ulp(y)) * 2**52 + (math.nextafter(0 * x, x) < 0),
        lambda x, y: math.fmod(x, y) + math.modf(x)[0] + math.ldexp(x, 5) + math.copysign(y, x),
        lambda x, y: math.isclose(x, x + 1e-12) + 2 * math.isclose(x, y) + math.trunc(x) + round(x, 1),
        lambda x, y: math.prod((x, y, 2)) + math.fsum((x, y)) + sum((x, y)) + pow(x, 2) + x**-3 + y**0.5,
        lambda x, y: any((x > 3, y > 3)) + 2 * all((x > 0, y > 1)) + float("inf") ** -1,
    ]
    x, y = rng.uniform(-5, 5, 20), rng.uniform(0.1, 5, 20)
    close(
        evaluated(functions, x, y), [[f(a, b) for a, b in zip(x, y, strict=True)] for f in functions], 1e-10
    )


def test_the_math_module_on_integers(rng):
    functions = [
        lambda x, y: math.gcd(x, -y) + 100 * math.lcm(x, y),
        lambda x, y: math.isqrt(x * y) + math.factorial(x % 9),
        lambda x, y: math.comb(x, y % 7) + math.perm(x, y % 5) + math.perm(y % 6),
    ]
    x, y = rng.randint(0, 30, (2, 25)).tolist()
    close(evaluated(functions, x, y, int), [[f(a, b) for a, b in zip(x, y, strict=True)] for f in functions])


def test_element_wise_functions_on_vectors(rng):
    table = {
        lambda x, y: kg.sin(x) + kg.atan2(x, y) + kg.pow(2, y): lambda x, y: (
            np.sin(x) + np.arctan2(x, y) + 2**y
        ),
        lambda x, y: kg.sign(x) + 2 * kg.frac(y): lambda x, y: np.sign(x) + 2 * (y - np.trunc(y)),
        lambda x, y: kg.round(x) + kg.ceil(y) - kg.trunc(x): lambda x, y: (
            x.round() + np.ceil(y) - np.trunc(x)
        ),
        lambda x, y: kg.clamp(x, -1, abs(y)) + kg.min(x, y): lambda x, y: x.clip(-1, abs(y)) + np.fmin(x, y),
        lambda x, y: kg.lerp(x, y, 0.25) + kg.cw_div(x, y): lambda x, y: 0.75 * x + 0.25 * y + x / y,
        lambda x, y: kg.where(x < y, x, 7) + kg.signbit(x): lambda x, y: np.where(x < y, x, 7) + (x < 0),
        lambda x, y: x % y + x // y - 1 / y + -x: lambda x, y: x % y + x // y - 1 / y - x,
        lambda x, y: kg.vec3(kg.vec3i(x)) + kg.max(y): lambda x, y: np.trunc(x) + y.max(1, keepdims=True),
        lambda x, y: kg.vec3(kg.any(x > 2), kg.all(x < 2), 1 if x == y else 5): lambda x, y: np.transpose(
            [(x > 2).any(1), (x < 2).all(1), np.where((x == y).all(1), 1, 5)]
        ),
    }
    x, y = 3 * rng.randn(2, 12, 3)
    x[0, 0], x[1] = 0, y[1]
    close(evaluated(list(table), x, y, kg.vec3d), [f(x, y) for f in table.values()])


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_square_matrices(n, rng):
    @kg.kernel
    def run(m, b, inverse, x, numbers):
        i = kg.tid()
        inverse[i], x[i] = kg.inverse(m[i]), kg.solve(m[i], b[i])
        numbers[i] = kg.determinant(m[i]), kg.trace(m[i]), b[i] @ m[i] @ b[i]

    m, b = rng.randn(6, n, n), rng.randn(6, n)
    m[0] = np.eye(n)[::-1]  # needs pivoting
    matrices, vectors = kg.array(m, kg.matrix((n, n), kg.f64)), kg.array(b, kg.vector(n, kg.f64))
    inverse, x, numbers = kg.zeros_like(matrices), kg.zeros_like(vectors), kg.zeros(6, kg.vec3d)
    run[6](matrices, vectors, inverse, x, numbers)
    close(inverse, np.linalg.inv(m))
    close(x, np.linalg.solve(m, b[..., None])[..., 0])
    close(numbers, np.transpose([np.linalg.det(m), m.trace(0, 1, 2), np.einsum("ir,irc,ic->i", b, m, b)]))


def test_matrices_that_are_not_square(rng):
    wide = kg.matrix((2, 3))

    @kg.kernel
    def run(m: kg.Array[wide], out: kg.Array[kg.mat33]):
        a = m[0]
        out[0] = kg.transpose(a) @ a + kg.outer(a[0], a[1]) + kg.diag(kg.vec2(1, 2) @ a) + kg.identity(3)
        out[1] = kg.mat33(a[0], kg.cross(a[0], a[1]), kg.vector(3)(kg.ddot(a, wide(2))))

    a, out = rng.randn(2, 3), kg.zeros(2, kg.mat33d)
    run[1](kg.array([a], kg.matrix((2, 3), kg.f64)), out)
    first = a.T @ a + np.outer(*a) + np.diag([1, 2] @ a) + np.eye(3)
    close(out, [first, [a[0], np.cross(*a), [2 * a.sum()] * 3]])


def test_quaternions(rng):
    @kg.kernel
    def run(axis, angle, matrices, same, halfway):
        i = kg.tid()
        q = kg.quat_from_axis_angle(axis[i], angle[i])
        matrices[i] = kg.quat_to_matrix(q)
        same[i] = abs((kg.quat_from_matrix(matrices[i]) * kg.quat_inverse(q)).w)
        halfway[i] = kg.quat_slerp(kg.quat_identity(), q, 0.5)

    axis, angle = rng.randn(24, 3), np.r_[0, 1e-3, rng.uniform(2, 3.1, 22)]
    axis /= np.linalg.norm(axis, axis=1, keepdims=True)
    matrices, same, halfway = kg.zeros(24, kg.mat33d), kg.zeros(24, kg.f64), kg.zeros(24, kg.quatd)
    run[24](kg.array(axis, kg.vec3d), kg.array(angle), matrices, same, halfway)
    cross, a = np.cross(np.eye(3), axis[:, None]), angle[:, None, None]
    close(matrices, np.eye(3) + np.sin(a) * cross + (1 - np.cos(a)) * cross @ cross)
    close(same, np.ones(24))
    close(halfway, np.c_[axis * np.sin(angle / 4)[:, None], np.cos(angle / 4)])


def test_slopes_at_kinks():
    @kg.kernel
    def run(v, x, loss):
        loss += kg.length(v[0]) + kg.sum(kg.normalize(v[1])) + abs(x[0]) + x[1] ** 2 + x[1] ** 0
        loss += math.hypot(x[0], x[1]) + math.dist(v[0], v[1]) + kg.angle(v[0] + 1, v[1] + 3)
        loss += min(x[2], x[3]) + 10 * max(x[3], x[2]) + kg.sign(x[4]) + kg.detach(x[4])

    v, x, loss = kg.zeros(2, kg.vec3, requires_grad=True), kg.zeros(5, requires_grad=True), kg.zeros(())
    with kg.Tape(loss=loss):
        run[1](v, x, loss)
    assert loss.item() == 1
    assert not v.grad.numpy().any()
    assert x.grad.numpy().tolist() == [0, 0, 5.5, 5.5, 0]


def test_bit_casts():
    @kg.kernel
    def run(x: kg.Array[kg.vec2f], bits, back):
        bits[0] = kg.bit_cast(x[0], kg.u32)
        back[0] = kg.bit_cast(0xBF800000, kg.f32), kg.bit_cast(kg.bit_cast(0.1, kg.i64) + 1, kg.f64)

    x, bits, back = np.float32([[1.5, -0.0]]), kg.zeros(1, kg.vector(2, kg.u32)), kg.zeros(1, kg.vec2d)
    run[1](kg.array(x, kg.vec2f), bits, back)
    assert bits.numpy().tolist() == x.view(np.uint32).tolist()
    assert back.numpy().tolist() == [[-1, np.nextafter(0.1, 1)]]


def test_atomics(rng):
    @kg.kernel
    def run(values, cells, tickets, low: kg.Array[kg.vec2]):
        i = kg.tid()
        v = values[i]
        tickets[0, i] = kg.atomic_add(cells, 0, 0, 1)
        tickets[1, i] = kg.atomic_exch(cells, kg.vec2i(0, 1), i + 1)
        tickets[2, i] = kg.atomic_cas(cells[0], 2, 0, 7)
        kg.atomic_sub(cells, 0, 3, v)
        kg.atomic_max(cells, 1, 0, v)
        kg.atomic_or(cells, 1, 1, v)
        kg.atomic_xor(cells, 1, 2, v)
        kg.atomic_and(cells, 1, 3, v | 6)
        kg.atomic_min(low, kg.vec2(v, -v))

    values = rng.randint(1, 1000, 50)
    cells, tickets, low = (
        kg.array([[0, 0, 0, 0], [0, 0, 0, -1]]),
        kg.zeros((3, 50), int),
        kg.zeros((), kg.vec2),
    )
    run[50](kg.array(values, int), cells, tickets, low)
    cells, tickets = cells.numpy(), tickets.numpy()
    assert sorted(tickets[0]) == list(range(50))
    assert sorted([*tickets[1], cells[0, 1]]) == list(range(51))
    assert sorted(tickets[2]) == [0] + [7] * 49
    assert cells[0, 3] == -values.sum()
    folded = np.bitwise_or.reduce(values), np.bitwise_xor.reduce(values), np.bitwise_and.reduce(values | 6)
    assert cells[1].tolist() == [values.max(), *folded]
    assert low.numpy().tolist() == [0, -values.max()]


def test_functions_also_run_on_the_host():
    @kg.func
    def mixed(v, m):
        q = kg.quat_from_axis_angle(kg.normalize(v), 0.3)
        w = kg.quat_rotate(q, kg.cross(v, m @ v)) + kg.solve(m, v) + kg.inverse(m)[1]
        return w * kg.smoothstep(0, 9, kg.length(v)) + kg.clamp(kg.sin(v), 0, 0.5) + kg.determinant(m)

    @kg.kernel
    def run(v, m, out):
        out[()] = mixed(v, m)

    v, m, out = kg.vec3(1, 2, 3), kg.mat33(2, 1, 0, 0, 3, 1, 1, 0, 4), kg.zeros((), kg.vec3d)
    run[1](v, m, out)
    close(out, np.asarray(mixed(v, m)))
