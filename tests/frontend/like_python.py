"""Checks that a function means in a kernel what it means in Python, in every mode."""

import numpy as np
import pytest
from differences import assert_close, constant, doubles, gradients, parameter

import kerngrad as kg

POINTS = np.array([0.3, -0.45, 0.62, 0.9, 1.15, 0.21])


@kg.kernel
def on_elements(x: kg.Array[float], f, y: kg.Array[float]):
    i = kg.tid()
    y[i] = f(x[i], i)


@kg.kernel
def on_array(x: kg.Array[float], f, y: kg.Array[float]):
    i = kg.tid()
    y[i] = f(x, i)


def check(f, data=POINTS, kernel=on_elements, threads=None, every_mode=False, reference=None):
    """`f(x[i], i)`, or `f(x, i)` with `on_array`, must have the value and derivatives of Python."""
    data, threads, python = np.array(data, np.float64), threads or len(data), reference or f

    def expected(x):
        return np.array([float(python(x if kernel is on_array else float(x[n]), n)) for n in range(threads)])

    def run(x):
        kernel[threads](x, f, y := doubles(threads))
        return y

    random = np.random.RandomState(0)
    weights, direction = random.uniform(0.5, 1.5, threads), random.randn(*data.shape)

    def slope(x, step=1e-6):
        return (expected(x + step * direction) - expected(x - step * direction)) / (2 * step)

    (gradient,) = gradients(lambda x: weights @ expected(x), [data])
    for checkpoint in (False, True)[: 1 + every_mode]:
        with kg.Tape(checkpoint=checkpoint) as tape:
            y = run(x := parameter(data))
        assert_close(y, expected(data), 1e-12)
        tape.backward(grads={y: weights})
        assert_close(x.grad, gradient)
    if every_mode:
        with kg.FwdMode(param=(x := constant(data)), seed=direction):
            y = run(x)
        assert_close(y.dual, slope(data))
        (product,) = kg.hvp(lambda x: kg.sum(run(x) * weights), [constant(data)], [direction])
        assert_close(product, gradients(lambda x: weights @ slope(x, 1e-4), [data], 1e-4)[0], 1e-4)


def refusal(f, kernel=on_elements, error=kg.CompileError):
    """The error that a launch of `f` raises."""
    with pytest.raises(error) as caught:
        kernel[len(POINTS)](constant(POINTS), f, doubles(len(POINTS)))
        kg.synchronize()
    return caught.value
