"""`kg.jacfwd` and `kg.hessian`, against closed forms."""

import functools
import math
import pickle

import numpy as np
import pytest
from differences import assert_close, constant, parameter
from like_python import check, refusal

import kerngrad as kg

vec6 = kg.vector(6)


def polar(scale, p):
    return scale * kg.vec3(p.x * kg.cos(p.y), p.x * kg.sin(p.y), 1.0)


def chain(v):
    return sum((v[k] - v[k + 1]) ** 4 for k in range(5))


def circle(t):
    return kg.vec2(kg.cos(2 * t), kg.sin(2 * t))


def test_a_jacobian_of_a_vector():
    def f(x, n):
        j = kg.jacfwd(polar, 1)(2.0, kg.vec2(x, n + x))
        by_scale, again = kg.jacfwd(lambda s, p: polar(s, p), (0, 1))(2.0, kg.vec2(x, n + x))
        return j[0, 1] + 3 * again[1, 0] + j[2, 0] + by_scale.x + j.shape[0]

    check(f, reference=lambda x, n: (6 - 2 * x) * math.sin(n + x) + x * math.cos(n + x) + 3)


def test_a_large_hessian_is_a_loop_that_every_mode_differentiates():
    def f(x, n):
        return kg.hessian(chain)(vec6(x, 0.0, x * x, 1.0, n, -x))[n, 1]

    check(f, every_mode=True, reference=lambda x, n: 12 * [-(x**2), x**2 + x**4, -(x**4), 0, 0, 0][n])


@pytest.mark.parametrize("n", [8, 20])
def test_large_vectors(n):
    vector = kg.vector(n)

    def curve(t):
        return kg.sin(vector([k + 1 for k in range(n)]) * t)

    def f(x, i):
        v = vector(1.0) + curve(x)
        both = kg.jacfwd(lambda a, w: a * w * w, (0, 1))(x, v) if kg.static(n < 10) else None
        extra = both[1][i, i] - 2 * x * v[i] + both[0][i] - v[i] ** 2 if both else 0.0
        return kg.hessian(lambda w: kg.sum(w**3) + w[0] * w[1])(v)[i, 1] + kg.jacfwd(curve)(x)[i] + extra

    def reference(x, i):
        return (i == 0) + (i == 1) * 6 * (1 + math.sin(2 * x)) + (i + 1) * math.cos((i + 1) * x)

    check(f, reference=reference)


def test_they_nest_in_any_order():
    def f(x, n):
        def g(t):
            return t**5 * x

        third = kg.grad(kg.hessian(g))(x) + kg.hessian(kg.grad(g))(x) + kg.jacfwd(kg.jacfwd(kg.jacfwd(g)))(x)
        (_, mixed), _ = kg.hessian(lambda a, b: a**2 * b**3, (0, 1))(x, 2.0)
        return third + mixed + kg.hessian(circle)(x).y

    check(f, reference=lambda x, n: 180 * x**3 + 24 * x - 4 * math.sin(2 * x))


def test_python_calls_them_on_numbers_and_on_arrays():
    t = 1 / 3
    assert_close(kg.jacfwd(circle)(t), [-2 * math.sin(2 * t), 2 * math.cos(2 * t)], 1e-14)
    assert_close(kg.hessian(np.sin)(t), -math.sin(t), 1e-14)
    jacobian = pickle.loads(pickle.dumps(kg.jacfwd(functools.partial(polar, 1.0))))
    expected = [[math.cos(t), -2 * math.sin(t)], [math.sin(t), 2 * math.cos(t)], [0, 0]]
    assert_close(jacobian(kg.vec2(2.0, t)), expected, 1e-14)
    assert_close(jacobian(constant([[2.0, t]] * 3, kg.vec2d)), [expected] * 3, 1e-14)
    for x in (parameter(t), parameter([t, 1.0])):
        with kg.Tape() as tape:
            loss = kg.sum(kg.hessian(circle)(x).x)
        tape.backward(loss)
        assert_close(x.grad, 8 * np.sin(2 * x.numpy()), 1e-14)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x, n: kg.hessian(polar, 1)(x, kg.vec2(x)), "needs a function that returns a float"),
        (
            lambda x, n: kg.jacfwd(lambda m: m[0])(kg.mat22(x)),
            "no type holds the derivative of a vec2d by a mat22d",
        ),
        (lambda x, n: kg.jacfwd(lambda t: n)(x), "which returns an i32"),
        (lambda x, n: kg.jacfwd(circle)(n), "kg.jacfwd cannot differentiate by argument `t`"),
        (lambda x, n: kg.hessian(lambda t: t * kg.random())(x), "draws a random number"),
        (lambda x, n: kg.hessian(lambda t: t, 1)(x), "argnums=1 is out of range"),
        (lambda x, n: kg.grad(circle)(x), "kg.jacfwd"),
    ],
)
def test_what_has_no_such_derivative(f, words):
    assert words in str(refusal(f))
