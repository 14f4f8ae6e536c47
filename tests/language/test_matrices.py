"""Elimination, `qr` and `cholesky` at all sizes, and the other built-ins at large ones, against NumPy."""

import math

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close

import kerngrad as kg


def matrices(m, scalar=kg.f64, **options):
    return kg.array(m, kg.matrix(np.shape(m)[1:], scalar), **options)


def slope(f, m, v, h=1e-3):
    """Central differences, with Richardson's extrapolation."""
    wide, narrow = ((f(m + step * v) - f(m - step * v)) / (2 * step) for step in (h, h / 2))
    return (4 * narrow - wide) / 3


def check(f, reference, m, rng, modes=("reverse",), tolerance=1e-7):
    """`f` must have the value of `reference` at each matrix of m, and in these modes its derivatives."""
    m, f = np.array(m, float), kg.func(f)
    (u, v), expected = rng.randn(2, *m.shape), np.array([*map(reference, m)])
    weights = rng.randn(*expected.shape)

    def all_of(m):
        return np.array([*map(reference, m)])

    def paired(a, b):
        return (a * b).reshape(len(m), -1).sum(1)

    for mode in modes:
        x = matrices(m, requires_grad=True)
        if mode == "forward":
            with kg.FwdMode(param=x, seed=v):
                y = kg.map(f, x)
            assert_close(y.dual, slope(all_of, m, v), tolerance)
        elif mode == "reverse":
            with kg.Tape() as tape:
                y = kg.map(f, x)
            tape.backward(grads={y: weights})
            assert_close(paired(x.grad.numpy(), v), paired(weights, slope(all_of, m, v)), tolerance)
        else:
            y = kg.map(f, x)
            w = kg.array(weights, y.dtype)
            energy = kg.func(lambda m, w: kg.sum(kg.cw_mul(f(m), w)))
            if mode == "hvp":
                second = kg.hvp(lambda x, e=energy, w=w: kg.sum(kg.map(e, x, w)), [x], [v])[0]
            else:
                with kg.FwdMode(param=x, seed=v):
                    slopes = kg.map(kg.grad(energy), x, w)
                second = slopes.dual
            curvature = slope(lambda m: slope(all_of, m, v), m, u)
            assert_close(paired(second.numpy(), u), paired(weights, curvature), 100 * tolerance)
        assert_close(y, expected, 1e-11)


FIRST, OTHERS = ("reverse",), ("forward", "hvp")


def regular(rng, rows, columns=None):
    """Matrices that are well conditioned, the first of which needs pivoting."""
    m = rng.randn(3, rows, columns or rows) / 4 + 2 * np.eye(rows, columns)
    m[0] = np.eye(rows, columns)[::-1]
    return m


def of_rank(rng, n, rank):
    return rng.randn(n, rank) @ rng.randn(rank, n) / math.sqrt(n)


@pytest.mark.parametrize(("n", "modes"), [(7, FIRST), heavy(19, OTHERS)], ids=str)
def test_solve_and_inverse(n, modes, rng):
    def f(m):
        return kg.inverse(m)[1] + kg.solve(m, m[2]) + kg.solve(m, m.T[:, :3])[:, 2]

    check(f, lambda m: np.linalg.inv(m)[1] + 2 * np.linalg.solve(m, m[2]), regular(rng, n), rng, modes)


@pytest.mark.parametrize("modes", [FIRST, heavy(OTHERS)], ids=str)
def test_the_determinant_at_every_rank(modes, rng):
    n = 7
    m = [*regular(rng, n), *(of_rank(rng, n, n - lost) for lost in range(4)), np.zeros((n, n))]
    m += [np.diag(np.roll(np.arange(n) >= lost, 2)) for lost in range(4)]
    check(lambda m: kg.determinant(m), np.linalg.det, m, rng, modes)


def test_a_determinant_whose_partial_products_would_overflow():
    m = np.diag([1e30, 1e-30] * 4)[None, ::-1]
    assert_close(kg.determinant(matrices(m, kg.f32)), [1])


def test_a_singular_matrix_has_no_finite_inverse():
    assert not np.isfinite(kg.inverse(matrices(np.ones((1, 7, 7)))).numpy()).all()


def numpy_qr(m):
    q, r = np.linalg.qr(m)
    signs = np.where(np.diag(r) < 0, -1, 1)
    if len(q) == len(r):
        signs[-1] *= np.sign(np.linalg.det(q * signs))
    return q * signs, r * signs[:, None]


@pytest.mark.parametrize(
    ("shape", "modes"),
    [((3, 3), FIRST), ((8, 7), FIRST), ((1, 1), FIRST), heavy((2, 18), FIRST), heavy((3, 2), OTHERS)],
    ids=str,
)
def test_qr(shape, modes, rng):
    def f(m):
        q, r = kg.qr(m)
        return (q + 1) @ (r * 2 + 1)

    def reference(m):
        q, r = numpy_qr(m)
        return (q + 1) @ (r * 2 + 1)

    m = regular(rng, *shape)
    if shape[0] == shape[1]:
        m[1, :, -1] = m[1, :, 0]  # Q is still unique, since it is a rotation.
    check(f, reference, m, rng, modes)


@pytest.mark.parametrize("n", [3, 9])
def test_qr_of_dependent_and_badly_scaled_columns(n, rng):
    m = [
        rng.randn(n, n) * np.geomspace(1e-36, 1e36, n),
        np.zeros((n, n)),
        np.ones((n, n)),
        of_rank(rng, n, 1),
    ]
    x = matrices(m, kg.f32, requires_grad=True)
    with kg.Tape() as tape:
        factors = kg.qr(x)
    q, r = (part.numpy().astype(float) for part in factors)
    assert_close(q.mT @ q, [np.eye(n)] * 4, 1e-6)
    assert (abs(q @ r - m) <= 2e-6 * np.abs(m).max(1, keepdims=True)).all() and not np.tril(r, -1).any()
    with pytest.raises(kg.GradientError, match=r"linearly dependent.*thread 3 "):
        tape.backward(grads={factors[0]: np.multiply.outer([0, 0, 0, 1], np.ones((n, n)))})


@pytest.mark.parametrize(("n", "modes"), [(3, FIRST), (7, FIRST), heavy(7, OTHERS)], ids=str)
def test_cholesky_reads_the_lower_triangle(n, modes, rng):
    m = rng.randn(3, n, n) / 4 + 2 * np.eye(n)
    check(lambda m: kg.cholesky(m), np.linalg.cholesky, m, rng, modes)


@pytest.mark.parametrize("n", [3, 7])
def test_cholesky_of_what_is_not_positive_definite(n):
    x = matrices([np.eye(n), np.ones((n, n)), -np.eye(n), np.eye(n)[::-1]], requires_grad=True)
    with kg.Tape() as tape:
        lower = kg.cholesky(x)
    assert (lower.numpy()[1] == np.eye(1, n)).all() and np.isnan(lower.numpy()[2:, -1, -1]).all()
    with pytest.raises(kg.GradientError, match=r"singular matrix.*thread 1 "):
        tape.backward(grads={lower: np.multiply.outer([1, 1, 0, 0], np.ones((n, n)))})


@pytest.mark.parametrize(("n", "modes"), [(7, FIRST), heavy(40, OTHERS)], ids=str)
def test_the_angle_between_long_vectors(n, modes, rng):
    def reference(m):
        return np.arccos(m[0] @ m[1] / np.linalg.norm(m[0]) / np.linalg.norm(m[1]))

    check(lambda m: kg.angle(m[0], m[1]), reference, rng.randn(3, 2, n), rng, modes)


def test_the_angle_between_long_vectors_that_are_nearly_parallel_or_zero(rng):
    a = np.float32(rng.randn(40))
    b = np.nextafter(a, np.float32(rng.randn(40) * 9))
    vector = kg.vector(40, kg.f32)
    found = kg.angle(kg.array([a, a, 0 * a, a], vector), kg.array([b, -a, a, 0 * a], vector)).numpy()
    a, gap = a.astype(float), (b - a).astype(float)
    tiny = np.linalg.norm(gap - a * (a @ gap) / (a @ a)) / np.linalg.norm(a)
    np.testing.assert_allclose(found, [tiny, np.pi, 0, 0], rtol=1e-4)


@pytest.mark.parametrize("n", [4, 40])
def test_argmin_and_argmax_give_the_first_of_a_tie(n, rng):
    v = rng.randint(-2, 3, (9, n))
    found = kg.map(lambda v: kg.vec2i(kg.argmin(v), kg.argmax(v * 0.5)), kg.array(v, kg.vector(n, int)))
    assert (found.numpy() == np.c_[v.argmin(1), v.argmax(1)]).all()


def test_argmin_refuses_an_array():
    with pytest.raises(TypeError, match=r"kg.map\(kg.argmin, a\)"):
        kg.argmin(vectors := kg.array([[2.0, 1.0]], kg.vec2))
    assert kg.map(kg.argmin, vectors).numpy().tolist() == [1]


@pytest.mark.cpu_only
@pytest.mark.parametrize("n", [3, 7])
def test_they_run_on_the_host(n, rng):
    m = regular(rng, n)[1]
    value = kg.matrix((n, n), kg.f64)(m)
    assert_close(kg.qr(value), numpy_qr(m), 1e-13)
    assert_close(kg.cholesky(value), np.linalg.cholesky(m), 1e-13)
    assert_close(kg.inverse(value), np.linalg.inv(m), 1e-13)
    assert_close(kg.angle(value[0], value[0] * -2), np.pi)
    assert (kg.argmin(value[1]), kg.argmax(value[1]), kg.rsqrt(4)) == (m[1].argmin(), 1, 0.5)
