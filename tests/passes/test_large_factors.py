"""Derivatives through `svd` and `eigh` of large matrices, at repeated values too, against NumPy."""

import numpy as np
import pytest
from conftest import heavy
from test_repeated_values import (
    check,
    check_curvature,
    exponential,
    first_axis,
    kirchhoff,
    numpy_kirchhoff,
    of_eigenvalues,
    of_singular_values,
    paired,
    parameter,
    rayleigh_quotients,
    rotation,
    svd,
    values_from_elsewhere,
)

import kerngrad as kg

SMALL_VALUES, WHOLE_VALUES = 7, 17
"""Two sizes of large matrix. The vector of values is replaced by scalars at the first."""


def near_ties(rng, n, symmetric=False):
    """The identity, and matrices with two clusters of close values, or with none."""
    found = [np.eye(n)]
    for gap in (0, 1e-2, 1e-4, 1e-7, 1e-12):
        u = rotation(rng, n)
        values = 1 + 0.4 * (np.arange(n) % 2) + gap * rng.randn(n)
        found.append(u * values @ (u if symmetric else rotation(rng, n)).T)
    return np.array([*found, u * np.linspace(1, 2, n) @ u.T])


@pytest.mark.parametrize("n", [7, heavy(33)])
@pytest.mark.parametrize("scalar", [kg.f32, heavy(kg.f64)], ids=str)
def test_the_factors(n, scalar, rng):
    hard = [np.zeros((n, n)), np.ones((n, n)), np.eye(n, k=1), -np.eye(n), rotation(rng, n)]
    x, m = parameter([*hard, *near_ties(rng, n), *rng.randn(4, n, n)], scalar)
    u, s, v, w, q = (part.numpy().astype(float) for part in (*kg.svd(x), *kg.eigh(x)))
    bound = 4 * n * np.finfo(scalar.numpy).eps
    for each in (u, v, q):
        assert abs(each @ each.mT - np.eye(n)).max() < bound and (np.linalg.det(each) > 0).all()
    bound *= np.linalg.norm(m, 2, axis=(1, 2), keepdims=True)
    assert (abs(u * s[:, None] @ v.mT - m) <= bound).all() and (s[:, :-1] >= abs(s[:, 1:])).all()
    assert (abs(q * w[:, None] @ q.mT - (m + m.mT) / 2) <= bound).all() and (np.diff(w) >= 0).all()


@pytest.mark.parametrize(
    ("n", "scalar", "mode"),
    [(SMALL_VALUES, kg.f32, "reverse"), heavy(WHOLE_VALUES, kg.f64, "forward")],
    ids=str,
)
def test_functions_of_a_matrix(n, scalar, mode, rng):
    check(exponential, of_eigenvalues(np.exp), near_ties(rng, n, symmetric=True), rng, scalar, mode)


@pytest.mark.heavy
def test_values_that_are_coupled_and_the_same_vectors_on_both_sides(rng):
    check(kirchhoff, numpy_kirchhoff, near_ties(rng, WHOLE_VALUES), rng, mode="checkpoint")


def by_whole_matrices(m):
    u, s, v = kg.svd(m)
    return u @ (kg.diag(2 * kg.log(s)) / 2 @ v.T)


def by_vectors(m):
    u, s, v = kg.svd(m)
    result = m.dtype()
    for k in range(len(m)):
        result[:, k] = u @ kg.where(s > 0.1, kg.log(s) * (v.T @ kg.identity(len(m))[k]), 0)
    return result


def by_entries(m):
    u, s, v = kg.svd(m)
    result = m.dtype()
    for r in range(len(m)):
        for c in range(len(m)):
            result[r, c] = kg.dot(u[r] * kg.log(s), v[c])
    return result


def by_scaled_columns_with_signs(m):
    u, s, v = kg.svd(m)
    u, v = kg.where(u[0, 0] < 0, (-u, -v), (u, v))
    return kg.cw_mul(u, kg.outer(s.dtype(1), kg.log(s))) @ v.T


def by_a_loop_that_stays(m):
    u, s, v = kg.svd(m)
    middle, k = m.dtype(), 0
    while k < len(m):
        middle[k, k] = kg.log(s[k])
        k += 1
    return u @ middle @ v.T


def by_the_matrix_itself(m):
    w, v = kg.eigh(m.T @ m)
    return m @ v @ kg.diag(0.5 * kg.log(w) / kg.sqrt(w)) @ v.T


def by_columns(m):
    u, s, v = kg.svd(m)
    for k in kg.static(range(len(m))):
        u[:, k] *= kg.log(s[k])
    return u @ v.T


def by_outer_products(m):
    u, s, v = kg.svd(m)
    total = m.dtype()
    for k in kg.static(range(len(m))):
        total += kg.log(s[k]) * kg.outer(u[:, k], v[:, k])
    return total


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("f", "n"),
    [
        (by_whole_matrices, SMALL_VALUES),
        (by_vectors, SMALL_VALUES),
        (by_vectors, WHOLE_VALUES),
        (by_entries, SMALL_VALUES),
        (by_entries, WHOLE_VALUES),
        (by_scaled_columns_with_signs, SMALL_VALUES),
        (by_a_loop_that_stays, SMALL_VALUES),
        (by_the_matrix_itself, WHOLE_VALUES),
        (by_columns, SMALL_VALUES),
        (by_outer_products, SMALL_VALUES),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_it_does_not_matter_how_the_product_is_written(f, n, rng):
    check(kg.func(f), of_singular_values(np.log), near_ties(rng, n), rng)


@pytest.mark.heavy
def test_terms_off_the_diagonal_at_distinct_values(rng):
    @kg.func
    def mixed(m):
        w, q = kg.eigh(m)
        return q @ (q.T @ m @ m @ q + kg.diag(w)) @ q.T

    m = rng.randn(3, 7, 7) / 4 + np.diag(np.arange(7.0))
    check(mixed, lambda m: m @ m + (m + m.T) / 2, m, rng)


@pytest.mark.heavy
@pytest.mark.parametrize(("scalar", "mode"), [(kg.f32, "hvp"), (kg.f64, "forward")], ids=str)
def test_the_curvature_of_a_symmetric_function(scalar, mode, rng):
    @kg.func
    def energy(m):
        s = kg.svd(m)[1]
        return kg.length_sq(kg.log(s)) + kg.log(kg.sum(s * s))

    def reference(m):
        s = svd(m)[1]
        return np.sum(np.log(s) ** 2) + np.log(s @ s)

    check_curvature(energy, reference, near_ties(rng, SMALL_VALUES), rng, scalar, mode)


@pytest.mark.heavy
@pytest.mark.parametrize(("n", "mode"), [(WHOLE_VALUES, "hvp"), (SMALL_VALUES, "reverse")])
def test_the_curvature_of_a_function_of_a_matrix(n, mode, rng):
    def reference(m):
        return np.sum(of_eigenvalues(np.exp)(m)[0] ** 2)

    energy = kg.func(lambda m: kg.length_sq(exponential(m)[0]))
    check_curvature(energy, reference, near_ties(rng, n, symmetric=True), rng, kg.f64, mode)


@pytest.mark.heavy
def test_the_curvature_of_a_quadratic_form_whose_vectors_are_scalars(rng):
    @kg.func
    def energy(m):
        w, q = kg.eigh(m)
        return kg.dot(kg.exp(w), (m[0] @ q) * (m[1] @ q))

    def reference(m):
        return m[0] @ of_eigenvalues(np.exp)(m) @ m[1]

    check_curvature(energy, reference, near_ties(rng, SMALL_VALUES, symmetric=True), rng, kg.f64, "hvp")


@pytest.mark.parametrize("mode", ["reverse", heavy("forward")])
def test_the_vector_of_a_single_value_beside_others_that_repeat(mode, rng):
    @kg.func
    def first_image(m):
        q = kg.eigh(m)[1]
        return kg.outer((m @ q)[:, 0], q[:, 0])

    def reference(m):
        normal = np.linalg.eigh((m + m.T) / 2)[1][:, 0]
        return np.outer(m @ normal, normal)

    q, values = rotation(rng, 7), [0.5, 1, 1, 1, 2, 2, 3]
    check(first_image, reference, [np.diag(values), q * values @ q.T], rng, mode=mode)


@kg.func
def unequal_weights(m):
    q = kg.eigh(m)[1]
    return q @ kg.diag(kg.vector(7)(1, 2, 3, 4, 5, 6, 7)) @ q.T


@kg.func
def weights_from_the_matrix(m):
    q = kg.eigh(m)[1]
    return q @ kg.diag(kg.diag(m)) @ q.T


@kg.func
def off_the_diagonal(m):
    q = kg.eigh(m)[1]
    return q @ m.dtype(1) @ q.T


@pytest.mark.parametrize(
    ("f", "mode"),
    [
        (first_axis, "reverse"),
        (first_axis, "forward"),
        heavy(unequal_weights, "forward"),
        heavy(weights_from_the_matrix, "reverse"),
        heavy(off_the_diagonal, "reverse"),
        heavy(rayleigh_quotients, "reverse"),
        heavy(values_from_elsewhere, "reverse"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_any_other_use_is_refused_in_the_thread_that_has_a_tie(f, mode, rng):
    x, m = parameter([np.diag(np.arange(1.0, 8))] * 2 + [np.eye(7)], kg.f64)
    with pytest.raises(kg.GradientError, match=r"values repeat, in thread 2 of kernel `each`") as caught:
        paired(f, x, *rng.randn(2, *m.shape), mode)
    assert caught.value.lineno == f.code.co_firstlineno + 2
    still = np.ones_like(m)
    still[-1] = 0  # No derivative reaches that thread.
    assert np.isfinite(paired(f, x, still, still, mode)).all()
