"""Fusing never breaks a cancellation: equal products give zero, and swapped ones the opposite sign."""

import numpy as np
import pytest

import kerngrad as kg


def summed(a, b, c, d):
    total = 0.0
    for x, y in ((a, b), (-c, d)):
        total += x * y
    return total


def used_twice(a, b, c, d):
    product = a * b
    return product - c * d if product != 7 else product


def chosen(a, b, c, d):
    return (a * b if a != 7 else kg.sin(a)) + kg.vec2(-1, 1)[int(a == 7)] * c * d


DIFFERENCES = [
    lambda a, b, c, d: a * b - c * d,
    lambda a, b, c, d: a * b + -c * d,
    lambda a, b, c, d: -(c * d) + a * b,
    lambda a, b, c, d: kg.cross(kg.vec3(a, c, 1), kg.vec3(d, b, 2)).z,
    lambda a, b, c, d: kg.determinant(kg.mat22(a, c, d, b)),
    lambda a, b, c, d: kg.dot(kg.vec3(0, a, c), kg.vec3(a, b, -d)),
    lambda a, b, c, d: (kg.skew(kg.vec3(a, c, 1)) @ kg.vec3(d, b, 2)).z,
    summed,
    used_twice,
    chosen,
]
FUNCTIONS = tuple(map(kg.func, DIFFERENCES))


@kg.kernel(bounds_check=False)
def differences(x, stored, out):
    i = kg.tid()
    for n, f in kg.static(enumerate(FUNCTIONS)):
        # Each loads numbers of its own, so that no product is shared.
        out[n, i] = f(x[n, 0, i], x[n, 1, i], x[n, 2, i], x[n, 3, i])
    last = len(FUNCTIONS)
    out[last, i] = stored[i] - x[last, 2, i] * x[last, 3, i]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_difference_of_products_is_that_of_the_rounded_products(dtype, rng):
    a, b, c, d = numbers = rng.randn(4, 64).astype(dtype)
    c[:32], d[:32] = b[:32], a[:32]
    x, out = np.stack([numbers] * (len(FUNCTIONS) + 1)), kg.zeros((len(FUNCTIONS) + 1, 64), dtype)
    differences[64](kg.array(x), kg.array(a * b), out)
    np.testing.assert_array_equal(out.numpy(), np.broadcast_to(a * b - c * d, out.shape))


def test_a_root_of_equal_squares_is_zero(rng):
    @kg.func
    def roots(r, x, v, w):
        gram = kg.dot(v, v) * kg.dot(w, w) - kg.dot(v, w) ** 2
        return kg.sqrt(kg.vec3(r * r - x**2, kg.length_sq(kg.vec3(0, x, 0)) - r * r, gram))

    r, v = kg.array(rng.randn(64), kg.f32), kg.array(rng.randn(64, 3), kg.vec3f)
    assert not kg.map(roots, r, r.copy(), v, v.copy()).numpy().any()


def test_derivatives_cancel_too(rng):
    x, y = kg.array(rng.randn(64), requires_grad=True), kg.array(rng.randn(64))
    with kg.Tape() as tape:
        gaps = kg.map(lambda x, y, z: x * y - x * z, x, y, y.copy())
    tape.backward(grads={gaps: y})
    assert not x.grad.numpy().any()
