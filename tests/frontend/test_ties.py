"""A tie in min(a, b) or max(a, b) gives half to each, but reductions and running extremes have one winner."""

import math

import numpy as np
import pytest

import kerngrad as kg


@kg.struct
class Range:
    low: float
    high: float


@kg.func
def union(a: float, b: float) -> float:
    return min(a, b)


def pairs(x, scratch):
    v = kg.vec2(x[0], x[1])
    return min(x[0], x[1]) + 2 * kg.max(v, x[2]).y


def stable_softplus(x, scratch):
    return max(x[0], 0.0) + kg.log1p(kg.exp(-abs(x[0])))


def clamped(x, scratch):
    return kg.clamp(x[0], x[1], 1.0) + 2 * kg.clamp(x[2], -1.0, x[3])


def reductions(x, scratch):
    return max(x[0], x[1], x[2]) + 2 * kg.min(kg.vec2(x[1], x[2])) + 3 * min((x[2], x[3]))


def running(x, scratch):
    best = -math.inf
    for j in range(len(x)):
        best = max(best, x[j])
    return best


def running_in_a_short_loop(x, scratch):
    best = 0.0
    for j in range(3):
        best = max(x[j], best)
    return best


def running_in_a_static_loop(x, scratch):
    best = 0.0
    for j in kg.static(range(4)):
        best = max(best, x[j])
    return best + x[3]


def running_over_a_tuple(x, scratch):
    bounds = Range(x[0], x[1])
    for item in (x[1], x[2], x[3]):
        if item > 1:
            break
        bounds.low, bounds.high = union(bounds.low, item), max(bounds.high, item)
    return bounds.low + 2 * bounds.high


def running_over_pairs(x, scratch):
    best = kg.vec2(1.0)
    for j in range(len(x) // 2):
        for _ in range(j + 1):
            best = kg.min(best, min(x[2 * j], x[2 * j + 1]))
    return best.y


def started_in_the_loop(x, scratch):
    best = 0.0
    for j in range(len(x)):
        best = x[j] if j == 0 else max(best, x[j])
    return best


def running_in_an_element(x, scratch):
    scratch[0], scratch[1] = x[0], x[1]
    for j in range(1, len(x)):
        scratch[0] = max(scratch[0], x[j])
    for j in kg.static(range(2, 4)):
        scratch[1] = min(scratch[1], x[j])
    return scratch[0] + 2 * scratch[1]


def elements_that_are_updated_once(x, scratch):
    for j in range(len(x) // 2):
        scratch[j] = x[j]
        scratch[j] = max(scratch[j], 0.0)
    y = kg.vec2()
    for j in kg.static(range(2)):
        y[j] = max(x[2 + j], 0.0)
    return scratch[0] + scratch[1] + y.x + y.y


def also_updated_otherwise(x, scratch):
    a = b = x[0]
    for j in range(1, len(x) - 1):
        a = max(a, x[j])
        if j == 1:
            a *= 2
    for j in kg.static(range(2)):
        b = max(b, x[3]) if j == 0 else 4 * b
    return a + b


def the_same_maximum_outside_a_loop(x, scratch):
    a, b = x[0], x[1]
    halved, best = max(a, b), a
    for item in (b, x[2]):
        best = max(best, item)
    return halved + 2 * best


SLOPES_AT_ZERO = {
    pairs: [0.5, 1.5, 1, 0],
    stable_softplus: [0.5, 0, 0, 0],
    clamped: [1, 0, 2, 0],
    reductions: [1, 2, 3, 0],
    running: [1, 0, 0, 0],
    running_in_a_short_loop: [0, 0, 1, 0],
    running_in_a_static_loop: [0, 0, 0, 1],
    running_over_a_tuple: [1, 2, 0, 0],
    running_over_pairs: [0.5, 0.5, 0, 0],
    started_in_the_loop: [1, 0, 0, 0],
    running_in_an_element: [1, 2, 0, 0],
    elements_that_are_updated_once: [0.5, 0.5, 0.5, 0.5],
    also_updated_otherwise: [2.5, 0.5, 0.5, 2],
    the_same_maximum_outside_a_loop: [2.5, 0.5, 0, 0],
}
FUNCTIONS = tuple(map(kg.func, SLOPES_AT_ZERO))


@pytest.mark.parametrize(
    "mode, optimize",
    [("reverse", "1"), ("forward", "1"), pytest.param("reverse", "0", marks=pytest.mark.cpu_only)],
)
def test_where_a_tie_goes(mode, optimize, monkeypatch):
    monkeypatch.setenv("KERNGRAD_OPTIMIZE", optimize)
    monkeypatch.setenv("KERNGRAD_LANES", "1")

    @kg.kernel(bounds_check=False)
    def evaluate(x, scratch, y):
        for n, function in kg.static(enumerate(FUNCTIONS)):
            y[n] = function(x, scratch)

    x, y = kg.zeros(4, requires_grad=True), kg.zeros(len(FUNCTIONS))
    found = kg.jacobian(evaluate, dim=1, inputs=[x, kg.zeros(2)], outputs=[y], mode=mode)[0, 0]
    assert dict(zip(SLOPES_AT_ZERO, found.tolist(), strict=True)) == SLOPES_AT_ZERO


def test_a_running_extreme_is_reversed_without_checkpoints():
    @kg.kernel
    def highest(x, y):
        y[()] = FUNCTIONS[4](x, None)

    code = highest.lower(kg.zeros(9), kg.zeros(()), mode="reverse").mlir
    assert "kernel.max" in code and "kernel.split_max" not in code and "kernel.local" not in code


def test_a_smooth_function_has_its_curvature_at_a_tie():
    @kg.func
    def product(v):
        return kg.sin(min(v.x, v.y) + max(v.x, v.y))

    x, direction = kg.array([[0.5, 0.5]], kg.vec2d), kg.array([[1.0, 2.0]], kg.vec2d)
    (found,) = kg.hvp(lambda x: kg.sum(kg.map(product, x)), [x], [direction])
    np.testing.assert_allclose(found.numpy(), [[-3 * math.sin(1)] * 2], rtol=1e-14)


def test_array_expressions_split_a_tie_and_array_reductions_do_not():
    x, y = (kg.array([1.0, 2.0, 2.0], requires_grad=True) for _ in range(2))
    with kg.Tape() as tape:
        loss = kg.sum(kg.min(x, 1.0)) + kg.max(y)
    tape.backward(loss)
    assert x.grad.numpy().tolist() == [0.5, 0, 0] and sorted(y.grad.numpy()) == [0, 0, 1]


def softplus_by_steps(u, z):
    for _ in range(2):
        rest = kg.log1p(kg.exp(-abs(u[0])))
        u[0] = max(u[0], 0.0)
        u = u + rest
    return u[0]


def softplus_of_a_new_vector(u, z):
    total = 0.0
    for _ in range(2):
        u = z * 1.5
        u[0] = max(u[0], 0.0)
        total += u[0] + kg.log1p(kg.exp(-abs(1.5 * z[0])))
    return total


def softplus_in_scratch_memory(u, z):
    total, kept = 0.0, kg.zeros(2)
    for _ in range(2):
        new = kg.full(2, z[0])
        u[0] = kept[0] = z[0]
        u[0] = max(u[0], 0.0)
        new[0] = max(new[0], 0.0)
        kept[0] = max(kept[0], 0.0)
        total += u[0] + new[0] + kept[0] + 3 * kg.log1p(kg.exp(-abs(z[0])))
    return total


def running_component(u, z):
    for n in (2, 3):
        u[0] = min(u[0], n * z[0])
    for n in range(4, 6):
        u[0] = min(u[0], n * z[0])
    return u[0]


@pytest.mark.parametrize("size", [3, 17])
@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (softplus_by_steps, 1 / 3),
        (softplus_of_a_new_vector, 1.5),
        (softplus_in_scratch_memory, 3),
        (running_component, 1),
    ],
)
def test_a_component_is_a_running_extreme_whatever_the_size_of_its_vector(f, slope, size):
    with kg.FwdMode(param=(x := kg.zeros(1, kg.vector(size, kg.f64))), seed=np.ones((1, size))):
        y = kg.map(lambda z: f(z, z), x)
    assert y.dual.numpy()[0] == pytest.approx(slope)
