"""Derivatives through `svd` and `eigh` at and near repeated values, against differences in NumPy."""

import numpy as np
import pytest
from conftest import heavy

import kerngrad as kg

GAPS = [0, 1e-1, 2e-2, 5e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-9, 1e-12]
FIRST_ORDER = {kg.f32: 5e-5, kg.f64: 1e-9}
SECOND_ORDER = {kg.f32: 4e-3, kg.f64: 2e-5}


def rotation(rng, n):
    q = np.linalg.qr(rng.randn(n, n))[0]
    q[:, 0] *= np.sign(np.linalg.det(q))
    return q


def svd(m):
    u, s, vt = np.linalg.svd(m)
    left, right = np.sign(np.linalg.det([u, vt]))
    u[:, -1], vt[-1], s[-1] = left * u[:, -1], right * vt[-1], left * right * s[-1]
    return u, s, vt


def of_singular_values(g):
    def f(m):
        u, s, vt = svd(m)
        return u * g(s) @ vt

    return f


def of_eigenvalues(g):
    def f(m):
        w, q = np.linalg.eigh((m + m.T) / 2)
        return q * g(w) @ q.T

    return f


def near_ties(rng, n, centre=1.0, symmetric=False):
    """Matrices with all of their values close, and with two close beside a third."""
    found = [centre * np.eye(n)]
    for gap in GAPS:
        u = rotation(rng, n)
        v = u if symmetric else rotation(rng, n)
        for values in (centre + gap * np.array([1.1, 0.2, -0.7]), centre + np.array([0.3, gap, 0])):
            found.append(u * values[-n:] @ v.T)
    return np.array(found)


def slope(f, m, v, h=1e-3):
    """Central differences, with Richardson's extrapolation."""
    wide, narrow = ((f(m + step * v) - f(m - step * v)) / (2 * step) for step in (h, h / 2))
    return (4 * narrow - wide) / 3


@kg.kernel
def each(f, x, y):
    y[kg.tid()] = f(x[kg.tid()])


def launch(f, x, y):
    each[len(x)](f, x, y) if not hasattr(f, "lower") else f[len(x)](x, y)
    return y


def paired(f, x, v, w, mode):
    """For each matrix, `w . df(v)`."""
    y = kg.zeros_like(x)
    if mode == "forward":
        with kg.FwdMode(param=x, seed=v):
            launch(f, x, y)
        return (y.dual.numpy() * w).sum((1, 2))
    with kg.Tape(checkpoint=mode == "checkpoint") as tape:
        launch(f, x, y)
    tape.backward(grads={y: w})
    return (x.grad.numpy() * v).sum((1, 2))


def parameter(m, scalar):
    x = kg.array(m, kg.matrix(np.shape(m)[1:], scalar), requires_grad=True)
    return x, x.numpy().astype(np.float64)


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).mean())


def check(f, reference, m, rng, scalar=kg.f64, mode="reverse", h=1e-3):
    (x, m), (v, w) = parameter(m, scalar), rng.randn(2, *np.shape(m))
    expected = [np.sum(slope(reference, *pair, h) * weight) for *pair, weight in zip(m, v, w, strict=True)]
    assert_close(paired(f, x, v, w, mode), expected, FIRST_ORDER[scalar])


def check_curvature(energy, reference, m, rng, scalar, mode):
    (x, m), (v, w) = parameter(m, scalar), rng.randn(2, *np.shape(m))
    if mode == "hvp":
        (product,) = kg.hvp(lambda x: kg.sum(kg.map(energy, x)), [x], [kg.array(v, x.dtype)])
        found = (product.numpy() * w).sum((1, 2))
    else:
        found = paired(kg.grad(energy), x, v, w, mode)
    expected = [slope(lambda a, v=v: slope(reference, a, v), m, w) for m, v, w in zip(m, v, w, strict=True)]
    assert_close(found, expected, SECOND_ORDER[scalar])


# First derivatives of functions of a matrix


@kg.func
def exponential(m):
    w, q = kg.eigh(m)
    return q @ kg.diag(kg.exp(w)) @ q.T


@kg.func
def kirchhoff(m):
    u, s, _ = kg.svd(m)
    strain = kg.log(s)
    return 2.0 * u @ kg.diag(2 * strain + 3 * kg.sum(strain)) @ u.T


def numpy_kirchhoff(m):
    u, s, _ = svd(m)
    return 2 * u * (2 * np.log(s) + 3 * np.log(s).sum()) @ u.T


@pytest.mark.parametrize(("scalar", "mode"), [(kg.f32, "reverse"), heavy(kg.f64, "forward")], ids=str)
@pytest.mark.heavy
def test_a_clamp_of_singular_values_at_rest(scalar, mode, rng):
    @kg.func
    def clamped(m):
        u, s, v = kg.svd(m)
        return u @ kg.diag(kg.clamp(s, 0.8, 1.2)) @ v.T

    check(clamped, of_singular_values(lambda s: s.clip(0.8, 1.2)), near_ties(rng, 3), rng, scalar, mode)


@pytest.mark.parametrize("mode", ["reverse", "checkpoint", "forward"])
@pytest.mark.heavy
def test_values_that_are_coupled_and_the_same_vectors_on_both_sides(mode, rng):
    check(kirchhoff, numpy_kirchhoff, near_ties(rng, 2), rng, kg.f32, mode)


def test_values_that_are_close_only_on_the_scale_of_the_function(rng):
    m = near_ties(rng, 2, centre=0.0, symmetric=True)
    check(exponential, of_eigenvalues(np.exp), m, rng, kg.f32)


def test_a_kink_between_close_values_gives_the_divided_difference():
    @kg.func
    def narrow(m):
        w, q = kg.eigh(m)
        return q @ kg.diag(kg.clamp(w, 1.0, 1.001)) @ q.T

    x, _ = parameter([np.diag([1 - 3e-9, 1 + 1e-9]), np.diag([0.999, 1.003])], kg.f64)
    shear = np.array([[[0.0, 1.0], [1.0, 0.0]]] * 2)
    np.testing.assert_allclose(paired(narrow, x, shear, shear, "reverse"), [2 / 4, 2 / 4], rtol=1e-6)


def test_a_zero_matrix_a_reflection_and_a_low_rank(rng):
    @kg.func
    def odd(m):
        u, s, v = kg.svd(m)
        return u @ (kg.diag(kg.sinh(s)) @ v.T)

    values = [[0, 0], [1, -1], [1, 1e-9 - 1], [2, 0], [1e-9, 1e-10]]
    m = [rotation(rng, 2) * s @ rotation(rng, 2) for s in values]
    check(odd, of_singular_values(np.sinh), m, rng)


@kg.func
def by_outer_products(m):
    u, s, v = kg.svd(m)
    total = m.dtype()
    for k in range(2):
        total += kg.log(s[k]) * kg.outer(u.T[k], v.T[k])
    return total


@kg.func
def by_a_loop_that_stays(m):
    u, s, v = kg.svd(m)
    middle, k = m.dtype(), 0
    while k < 2:
        middle[k, k] = kg.log(s[k])
        k += 1
    return u @ middle @ v.T


@kg.func
def by_scaled_columns_with_signs(m):
    u, s, v = kg.svd(m)
    if u[0, 0] < 0:
        u, v = -u, -v
    return kg.cw_mul(u, kg.outer(kg.vec2(1), kg.log(s))) @ v.T


@kg.func
def by_the_matrix_itself(m):
    w, v = kg.eigh(m.T @ m)
    return m @ v @ kg.diag(0.5 * kg.log(w) / kg.sqrt(w)) @ v.T


@kg.func
def logarithm(x: float):
    return kg.log(x)


logarithm.defvjp(lambda x, g: g / x)


@kg.func
def by_a_rule(m):
    u, s, v = kg.svd(m)
    return u @ m.dtype(logarithm(s.x), 0, 0, logarithm(s.y)) @ v.T


@kg.func
def by_two_decompositions(m):
    u, s, v = kg.svd(m)
    u, s, v = kg.svd(u @ kg.diag(kg.sqrt(s)) @ v.T)
    return u @ (2 * kg.diag(kg.log(s))) @ v.T


@kg.func
def by_two_calls(m):
    u, _, v = kg.svd(m)
    return u @ kg.diag(kg.log(kg.svd(m)[1])) @ v.T


@pytest.mark.parametrize(
    "f",
    [
        by_outer_products,
        by_two_calls,
        by_a_loop_that_stays,
        *map(heavy, [by_scaled_columns_with_signs, by_the_matrix_itself, by_a_rule, by_two_decompositions]),
    ],
    ids=lambda f: f.name,
)
@pytest.mark.heavy
def test_it_does_not_matter_how_the_product_is_written(f, rng):
    check(f, of_singular_values(np.log), near_ties(rng, 2), rng)


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_plastic_flow_whose_branch_reads_and_writes_its_state(mode, rng):
    @kg.kernel
    def flow(x, y):
        i = kg.tid()
        y[i] = x[i]
        hardening[i] = 0.5
        for _ in range(steps[0]):
            u, s, v = kg.svd(y[i])
            if s.x > 0.1:
                volume = s.x * s.y
                s = s ** hardening[i]
                hardening[i] += 0.1 * volume
            y[i] = u @ kg.diag(s) @ v.T

    def reference(m):
        power = 0.5
        for _ in range(2):
            m, power = of_singular_values(lambda s, p=power: s**p)(m), power + 0.1 * np.linalg.det(m)
        return m

    m = near_ties(rng, 2)
    hardening, steps = kg.zeros(len(m), kg.f64), kg.array([2])
    check(flow, reference, m, rng, mode=mode)


@pytest.mark.heavy
def test_a_factor_that_comes_from_the_values_by_way_of_an_array(rng):
    @kg.kernel
    def stress(x, y):
        i = kg.tid()
        u, s, v = kg.svd(x[i])
        if s.x > 0.1:
            volume[i] *= s.x * s.y
        y[i] = volume[i] * u @ kg.diag(kg.log(s)) @ v.T

    m = near_ties(rng, 2)
    volume = kg.ones(len(m), kg.f64)
    check(stress, of_singular_values(lambda s: s.prod() * np.log(s)), m, rng)


def test_terms_off_the_diagonal_at_distinct_values(rng):
    @kg.func
    def mixed(m):
        w, q = kg.eigh(m)
        return q @ (q.T @ m @ m @ q + kg.diag(w)) @ q.T

    m = rng.randn(5, 2, 2) + np.diag([0, 4])
    check(mixed, lambda m: m @ m + (m + m.T) / 2, m, rng)


# Second derivatives


@kg.func
def hencky(m):
    s = kg.svd(m)[1]
    return kg.length_sq(kg.log(s)) + (s.x * s.y + s.y * s.z + s.x * s.z) ** 2


def numpy_hencky(m):
    s = svd(m)[1]
    return np.sum(np.log(s) ** 2) + (s @ np.roll(s, 1)) ** 2


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["hvp", "reverse"])
def test_the_curvature_of_a_symmetric_function_of_three_values(mode, rng):
    check_curvature(hencky, numpy_hencky, near_ties(rng, 3), rng, kg.f32, mode)


@pytest.mark.parametrize("mode", [heavy("hvp"), heavy("reverse"), "forward"])
@pytest.mark.heavy
def test_the_curvature_of_a_corotated_energy(mode, rng):
    @kg.func
    def energy(m):
        u, s, v = kg.svd(m)
        return kg.ddot(m - u @ v.T, m - u @ v.T) + kg.sum(kg.exp(s))

    def reference(m):
        u, s, vt = svd(m)
        return np.sum((m - u @ vt) ** 2) + np.exp(s).sum()

    check_curvature(energy, reference, near_ties(rng, 2), rng, kg.f64, mode)


@pytest.mark.heavy
def test_the_curvature_of_a_function_of_a_matrix(rng):
    weights = rng.randn(2, 2)
    matrix = kg.mat22d(weights)
    energy = kg.func(lambda m: kg.ddot(kirchhoff(m), matrix))
    m = near_ties(rng, 2)
    check_curvature(energy, lambda m: np.sum(numpy_kirchhoff(m) * weights), m, rng, kg.f64, "hvp")


@pytest.mark.heavy
def test_curvature_through_a_loop_that_stores_is_right_at_distinct_values_and_refused_at_a_tie(rng):
    @kg.kernel
    def powers(x, out):
        w = term = kg.eigh(x[0])[0]
        for k in range(len(out)):
            term = term * w
            out[k] = kg.sum(term)

    def loss(x):
        powers[1](x, out := kg.zeros(2, kg.f64))
        return kg.sum(out)

    m, v = np.array([[1.0, 0.5], [0.5, 3.0]]), np.array([[1.0, 2.0], [2.0, -1.0]])
    (product,) = kg.hvp(loss, [kg.array([m], kg.mat22d)], [[v]])
    np.testing.assert_allclose(product.numpy()[0], 2 * v + 3 * (m @ v + v @ m), rtol=1e-12)
    with pytest.raises(kg.GradientError, match="values repeat"):
        kg.hvp(loss, [kg.array([np.eye(2)], kg.mat22d)], [[v]])


# Refusals


@kg.func
def first_axis(m):
    q = kg.eigh(m)[1]
    return kg.outer(q.T[0], q.T[0])


@kg.func
def unequal_weights(m):
    u, _, v = kg.svd(m)
    return u @ kg.diag(kg.vec2(1, 2)) @ v.T


@kg.func
def rayleigh_quotients(m):
    q = kg.eigh(m)[1]
    return q @ kg.diag(kg.exp(kg.diag(q.T @ m @ q))) @ q.T


@kg.func
def values_from_elsewhere(m):
    q = kg.eigh(m)[1]
    return q @ kg.diag(kg.eigh(m @ m)[0]) @ q.T


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize(
    "f",
    [first_axis, unequal_weights, heavy(rayleigh_quotients), heavy(values_from_elsewhere)],
    ids=lambda f: f.name,
)
def test_any_other_use_is_refused_in_the_thread_that_has_a_tie(f, mode, rng):
    x, m = parameter([np.diag([2.0, 1.0])] * 19 + [np.eye(2)], kg.f64)
    with pytest.raises(kg.GradientError, match=r"values repeat, in thread 19 of kernel `each`") as caught:
        paired(f, x, *rng.randn(2, *m.shape), mode)
    assert (caught.value.filename, caught.value.lineno) == (__file__, f.code.co_firstlineno + 2)
    assert not x.grad.numpy().any()
    still = np.ones_like(m)
    still[-1] = 0  # No derivative reaches that thread.
    assert np.isfinite(paired(f, x, still, still, mode)).all()


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_vector_that_is_discarded_at_a_tie_is_not_refused(mode, rng):
    @kg.func
    def guarded(m):
        w, q = kg.eigh(m)
        return kg.where(w.y - w.x > 0.1, kg.outer(q.T[0], q.T[0]), m)

    def reference(m):
        w, q = np.linalg.eigh((m + m.T) / 2)
        return np.outer(q[:, 0], q[:, 0]) if w[1] - w[0] > 0.1 else m

    check(guarded, reference, [np.eye(2), np.diag([1.0, 2.0])], rng, mode=mode)


@pytest.mark.heavy
def test_the_vector_of_a_single_value_beside_two_that_repeat(rng):
    def reference(m):
        normal = np.linalg.eigh((m + m.T) / 2)[1][:, 0]
        return np.outer(normal, normal)

    q = rotation(rng, 3)
    check(first_axis, reference, [np.diag([0.0, 1, 1]), q * [0.0, 1, 1] @ q.T], rng)


def test_vectors_that_pass_through_an_array_are_refused_at_a_tie():
    x = kg.array([np.eye(2)], kg.mat22, requires_grad=True)
    with kg.Tape() as tape:
        w, q = kg.eigh(x)
        y = q @ kg.diag(kg.exp(w)) @ kg.transpose(q)
    with pytest.raises(kg.GradientError, match="in the kernel that decomposes"):
        tape.backward(grads={y: [[[0, 1], [1, 0]]]})


@pytest.mark.parametrize("m", [np.diag([1.0, -1.0]), heavy(np.diag([2.0, 1.0, -1.0]))], ids=["2", "3"])
def test_polar_is_refused_where_no_single_rotation_is_nearest(m):
    x, _ = parameter([np.eye(len(m)), m], kg.f32)
    ones = np.ones((2, *m.shape))
    with pytest.raises(kg.GradientError, match=r"nearest rotation.*thread 1 "):
        paired(kg.func(lambda m: kg.polar(m)[0]), x, ones, ones, "reverse")


@pytest.mark.parametrize("n", [2, heavy(7)])
def test_a_product_whose_diagonal_depends_on_an_earlier_product(n, rng):
    start, change, weights = np.diag(np.maximum(np.arange(n) / 4, 0.25)), rng.randn(n, n), rng.randn(n, n)
    matrices = tuple(map(kg.matrix((n, n), kg.f64), (start, change, weights)))

    def curve(t, scale):
        w, q = kg.eigh(matrices[0] + t * matrices[1])
        first = q @ kg.diag(kg.exp(w)) @ kg.transpose(q)
        return kg.ddot(matrices[2], q @ kg.diag(kg.sin(w * scale(first))) @ kg.transpose(q))

    def reference(t):
        first = of_eigenvalues(np.exp)(m := start + t * change)
        return np.sum(weights * of_eigenvalues(lambda w: np.sin(w * (first[0, 0] + first[0, 1])))(m))

    def derivative(f):
        with kg.Tape() as tape:
            y = kg.map(f, t := kg.zeros(1, kg.f64, requires_grad=True))
        return tape.gradient(y, [t])[0].item()

    found = derivative(kg.grad(lambda t: curve(t, lambda first: first[0, 0] + first[0, 1])))
    assert found == pytest.approx(slope(lambda t: slope(reference, t, 1), 0, 1), SECOND_ORDER[kg.f64])
    with pytest.raises(kg.GradientError, match="where its values repeat"):  # Equal values are treated apart.
        derivative(lambda t: curve(t, lambda first: first[0] + first[1]))
