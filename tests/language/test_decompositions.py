"""`svd`, `polar` and `eigh`, against NumPy and closed forms."""

import numpy as np
import pytest
from conftest import heavy

import kerngrad as kg

every_type = pytest.mark.parametrize("dtype", [kg.mat22f, kg.mat22d, kg.mat33f, heavy(kg.mat33d)], ids=str)
PARTS = ["U", "s", "V", "R", "S", "w", "Q", "UVt", "cubed", "squared"]


@kg.kernel
def decompose(m, out):
    """One kernel for all tests, since compiling takes longer than they do. s and w become diagonals."""
    i = kg.tid()
    u, s, v = kg.svd(m[i])
    w, q = kg.eigh(m[i])
    rotation, stretch = kg.polar(m[i])
    cubed, squared = u @ kg.diag(s * s * s) @ v.T, q @ kg.diag(w * w) @ q.T
    parts = u, kg.diag(s), v, rotation, stretch, kg.diag(w), q, u @ v.T, cubed, squared
    for n in kg.static(range(len(parts))):
        out[n, i] = parts[n]


def rounded(m, dtype):
    return np.asarray(m, dtype.scalar.numpy).astype(np.float64)


def parts_of(m, dtype):
    out = kg.zeros((len(PARTS), len(m)), dtype)
    decompose[len(m)](kg.array(m, dtype), out)
    return dict(zip(PARTS, out.numpy().astype(np.float64), strict=True))


def gradient(m, dtype, **seeds):
    m, out = kg.array(m, dtype, requires_grad=True), kg.zeros((len(PARTS), len(m)), dtype)
    with kg.Tape() as tape:
        decompose[len(m)](m, out)
    tape.backward(grads={out: np.array([seeds.get(name, np.zeros_like(m.numpy())) for name in PARTS])})
    return m.grad.numpy()


def t(m):
    return np.swapaxes(m, -1, -2)


def diagonal(m):
    return np.diagonal(m, axis1=-2, axis2=-1)


def epsilon(dtype):
    return float(np.finfo(dtype.scalar.numpy).eps)


def within(actual, expected, bound):
    assert np.all(np.abs(actual - expected) <= bound), np.nanmax(np.abs(actual - expected) / bound)


def rotations(rng, count, n):
    q = np.linalg.qr(rng.randn(count, n, n))[0]
    q[:, 0] *= np.sign(np.linalg.det(q))[:, None]
    return q


def with_values(rng, values, n):
    """Matrices with the last n of these signed singular values, and their U and V."""
    s = np.array(values, np.float64)[:, -n:]
    u, v = rotations(rng, len(s), n), rotations(rng, len(s), n)
    return u * s[:, None] @ t(v), u, s, v


def awkward(rng, n):
    values = [[1, 1, 1], [1, 1, -1], [2, 1, 1], [2, 2, 1], [1, 1, 0], [1, 0, 0], [1, 1e-5, 1e-9]]
    values += [[1 + 2 * gap, 1 + gap, 1] for gap in 10.0 ** -np.arange(3, 17, 2)]
    exact = [np.zeros((n, n)), np.eye(n), -np.eye(n), np.eye(n)[::-1], np.ones((n, n)), np.eye(n, k=1)]
    exact += [np.diag([0.0, -3.0, 2.0, 1.0][:n]), np.r_[rng.randn(n - 1, n), np.zeros((1, n))]]
    turned = with_values(rng, [[row[0], *row] for row in values], n)[0]
    return np.concatenate([exact, turned, rng.randn(10, n, n), rng.randint(-1, 2, (10, n, n))])


def check_factors(m, u, s, v, w, q, eps):
    n, bound = m.shape[-1], 12 * eps * np.linalg.norm(m, 2, axis=(1, 2))[:, None]
    for rotation in (u, v, q):
        within(rotation @ t(rotation), np.eye(n), 12 * eps)
        assert (np.linalg.det(rotation) > 0).all()
    within(u * s[:, None] @ t(v), m, bound[:, None])
    within(q * w[:, None] @ t(q), (m + t(m)) / 2, bound[:, None])
    assert (s[:, :-1] >= np.abs(s[:, 1:])).all() and (w[:, :-1] <= w[:, 1:]).all()


@every_type
@pytest.mark.parametrize("size", ["tiny", "ordinary", "huge"])
def test_factors(dtype, size, rng):
    n, eps, exponent = dtype.shape[0], epsilon(dtype), np.finfo(dtype.scalar.numpy).maxexp
    scale = 2.0 ** {"tiny": 24 - exponent, "ordinary": 0, "huge": exponent - 4}[size]
    m = rounded(awkward(rng, n) * scale, dtype)
    found, m = parts_of(m, dtype), m / scale
    s, w, r, stretch = (
        diagonal(found["s"]) / scale,
        diagonal(found["w"]) / scale,
        found["R"],
        found["S"] / scale,
    )
    check_factors(m, found["U"], s, found["V"], w, found["Q"], eps)
    within(r @ t(r), np.eye(n), 16 * eps)
    within(r @ stretch, m, 16 * eps * s[:, :1, None])
    assert (stretch == t(stretch)).all() and (np.linalg.det(r) > 0).all()
    within(np.trace(stretch, axis1=1, axis2=2), s.sum(1), 32 * eps * s[:, 0])  # no rotation is nearer


@every_type
def test_small_singular_values_of_a_graded_matrix_keep_their_digits(dtype, rng):
    n, grades = dtype.shape[0], np.array([2.0**-36, 1, 2.0**-18])[: dtype.shape[0]]
    plain = rounded(rotations(rng, 8, n) + 0.1 * rng.randn(8, n, n), dtype)
    s = diagonal(parts_of(np.r_[plain * grades, plain * grades[:, None]], dtype)["s"])
    within(s.prod(1) / grades.prod(), np.tile(np.linalg.det(plain), 2), 16 * epsilon(dtype))


@every_type
def test_a_diagonal_matrix_gives_its_entries_exactly(dtype):
    entries = rounded([[0.3, -7.1, 1e-9], [1e-40, 3e-40, 2e-40], [1, 1, 1]], dtype)[:, : dtype.shape[0]]
    found = parts_of([np.diag(row) for row in entries], dtype)
    assert (np.abs(diagonal(found["s"])) == -np.sort(-np.abs(entries))).all()
    assert (diagonal(found["w"])[[0, 2]] == np.sort(entries)[[0, 2]]).all()
    assert all((found[name][2] == np.eye(dtype.shape[0])).all() for name in "UVRSQ")


@every_type
def test_a_matrix_that_is_not_finite_gives_nans_and_no_gradient_unless_used(dtype, rng):
    m = rng.randn(4, *dtype.shape)
    m[0, 0, 1], m[1, 1, 1], m[2] = np.nan, -np.inf, np.nan
    for name, part in parts_of(m, dtype).items():
        assert np.isnan(diagonal(part[:3])).all() and np.isfinite(part[3]).all(), name
    seed = np.zeros_like(m)
    seed[3] = 1
    slopes = gradient(m, dtype, **dict.fromkeys(PARTS, seed))
    assert not slopes[:3].any() and np.isfinite(slopes).all()


@every_type
def test_derivatives_at_distinct_values(dtype, rng):
    n, bound = dtype.shape[0], 300 * epsilon(dtype)
    m, u, _, v = with_values(rng, [[2, 1.2, 0.5], [2, 1.2, -0.5], [2, 1, 0], [1.1, 1, 0.9]], n)
    g, a = rng.randn(4, n, n), (m + t(m)) / 2
    cubed = g @ t(m) @ m + m @ t(g) @ m + m @ t(m) @ g
    within(gradient(m, dtype, cubed=g), cubed, bound * np.abs(cubed).max())
    within(gradient(m, dtype, s=g), u * diagonal(g)[:, None] @ t(v), bound)
    squared = g @ a + a @ g
    within(gradient(m, dtype, squared=g), (squared + t(squared)) / 2, bound * np.abs(squared).max())


@every_type
@pytest.mark.parametrize("scale", [1e-25, 1, 1e12])
def test_the_rotation_is_smooth_at_and_near_repeated_values(dtype, scale, rng):
    n, eps = dtype.shape[0], epsilon(dtype)
    values = [[1, 1, 1], [3, 1, 1], [2, 2, 1], [2, 2, -1], [1, 1, 0], [3, 2, 1]]
    values += [[1 + 2 * gap, 1 + gap, 1] for gap in 10.0 ** -np.arange(1, 17)]
    m, u, s, v = with_values(rng, values, n)
    g = rng.randn(*m.shape)

    def of_rotation(g):
        p, sums = t(u) @ g @ v, s[:, None] + s[..., None] + 9 * np.eye(n)
        return u @ ((p - t(p)) / sums) @ t(v)

    within(gradient(m * scale, dtype, R=g) * scale, of_rotation(g), 100 * eps)
    within(gradient(m * scale, dtype, S=g), u @ t(v) @ (h := (g + t(g)) / 2) + of_rotation(m @ h), 200 * eps)
    within(gradient(m * scale, dtype, UVt=g) * scale, of_rotation(g), 100 * eps)


@every_type
def test_functions_of_a_matrix_and_symmetric_functions_have_exact_derivatives_everywhere(dtype, rng):
    m = rounded(awkward(rng, dtype.shape[0]), dtype)
    g, a, bound = rng.randn(*m.shape), (m + t(m)) / 2, 100 * epsilon(dtype)
    cubed, squared = g @ t(m) @ m + m @ t(g) @ m + m @ t(m) @ g, g @ a + a @ g
    # Between close and distant values, a divided difference keeps two thirds of the digits.
    within(gradient(m, dtype, cubed=g), cubed, epsilon(dtype) ** (2 / 3) * np.abs(cubed).max())
    within(gradient(m, dtype, squared=g), (squared + t(squared)) / 2, bound * np.abs(squared).max())
    # Half the sums of the squares of s, of w and of S are |m|^2 / 2, |m + m^T|^2 / 8 and |m|^2 / 2.
    found = parts_of(m, dtype)
    within(gradient(m, dtype, s=found["s"]), m, bound)
    within(gradient(m, dtype, w=found["w"]), a, bound)
    one_rotation = (diagonal(found["s"])[:, -2:].sum(1) > 1e-4)[:, None, None]
    within(gradient(m, dtype, S=found["S"] * one_rotation), m * one_rotation, bound)


@pytest.mark.parametrize("n", [1, heavy(4)])
def test_other_sizes(n, rng):
    @kg.kernel
    def run(m, rotations, values):
        i = kg.tid()
        rotations[0, i], values[0, i], rotations[1, i] = kg.svd(m[i])
        values[1, i], rotations[2, i] = kg.eigh(m[i])

    m, dtype = awkward(rng, n), kg.matrix((n, n), kg.f64)
    matrices, values = kg.zeros((3, len(m)), dtype), kg.zeros((2, len(m)), kg.vector(n, kg.f64))
    run[len(m)](kg.array(m, dtype), matrices, values)
    (u, v, q), (s, w) = matrices.numpy(), values.numpy()
    check_factors(m, u, s, v, w, q, epsilon(dtype))


@every_type
@pytest.mark.cpu_only
def test_they_run_on_the_host(dtype, rng):
    m = rounded(awkward(rng, dtype.shape[0])[::4], dtype)
    found = [(*kg.svd(dtype(each)), *kg.eigh(dtype(each)), *kg.polar(dtype(each))) for each in m]
    *factors, r, stretch = (np.array(part, np.float64) for part in zip(*found, strict=True))
    check_factors(m, *factors, epsilon(dtype))
    within(r @ stretch, m, 50 * epsilon(dtype))


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [(kg.svd, kg.matrix((2, 3)), "must be a square matrix"), (kg.polar, kg.mat44, "2 by 2 or 3 by 3")],
)
def test_a_wrong_shape_is_an_error_at_the_call(function, dtype, message):
    @kg.kernel
    def run(m):
        function(m[0])

    with pytest.raises(kg.CompileError, match=message) as caught:
        run[1](kg.zeros(1, dtype))
    assert caught.value.filename == __file__
