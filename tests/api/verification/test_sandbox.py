"""The sandbox of `kg.jacobian` and its kin: what it puts back, and what it keeps alive meanwhile."""

import gc
import weakref

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.runtime.snapshots import Snapshots

EVALUATORS = {
    "forward": lambda f, x: kg.jacobian(f, inputs=[x], mode="forward"),
    "reverse": lambda f, x: kg.jacobian(f, inputs=[x], mode="reverse"),
    "differences": lambda f, x: kg.jacobian_fd(f, inputs=[x]),
}


def parameter(*values):
    return kg.array(values, kg.f64, requires_grad=True)


def with_dual():
    a = kg.array([1.0, 2.0], kg.f64)
    with kg.FwdMode(param=a, seed=[1.0, 1.0]):
        return a * a


@pytest.mark.parametrize("evaluate", EVALUATORS.values(), ids=EVALUATORS)
def test_only_differences_intercept_the_slots_of_arrays(evaluate):
    plain, seen = vars(kg.Array)["views"], set()
    evaluate(lambda x: seen.add(vars(kg.Array)["views"] is plain) or x * x, parameter(1.0))
    assert seen == {evaluate is not EVALUATORS["differences"]}


def test_duals_outlast_a_function_with_a_forward_mode_of_its_own():
    w = with_dual()

    def slope(x):
        with kg.FwdMode(param=x, seed=[1.0, 1.0]):
            y = x * x * w
        return y.dual.copy()

    found = kg.jacobian_fd(slope, inputs=[parameter(3.0, 5.0)])
    np.testing.assert_allclose(found[0, 0], np.diag([2.0, 8.0]), atol=1e-6)
    assert w.dual.numpy().tolist() == [2, 4]
    w.fill(0)
    assert w.dual.numpy().tolist() == [0, 0]


def test_each_evaluation_starts_from_the_same_gradients():
    w = parameter(3.0)

    def gradient(x):
        with kg.Tape() as tape:
            loss = kg.sum(w * w * x)
        tape.backward(loss)
        return w.grad.copy()

    np.testing.assert_allclose(kg.jacobian_fd(gradient, inputs=[parameter(1.0)])[0, 0], [[6.0]], rtol=1e-6)
    assert w.grad.item() == 0


def test_a_jacobian_inside_gradcheck_puts_back_what_it_is_first_to_use():
    state, seen = kg.ones(1), []

    def inner(x):
        state.assign(state + 1)
        return x * state

    def outer(x):
        with kg.no_grad():
            seen.append(kg.jacobian(inner, inputs=[kg.ones(1, requires_grad=True)])[0, 0].item())
        return x * x

    assert kg.gradcheck(outer, inputs=[parameter(1.0)])
    assert set(seen) == {2} and state.item() == 1


def test_the_builds_of_a_hash_grid_are_freed_as_they_are_replaced():
    cells, points, alive = kg.HashGrid(1.0), kg.zeros(4, kg.vec2), []

    def rebuild(x):
        builds = []
        for _ in range(4):
            cells.build(points)
            builds.append(weakref.ref(cells.order))
        gc.collect()  # A first compile leaves cycles that refer to its arguments.
        alive.append(sum(build() is not None for build in builds))
        return x * x

    kg.jacobian(rebuild, inputs=[parameter(1.0)])
    assert set(alive) == {1} and "not built" in repr(cells)


@kg.kernel
def pick(big, places, x, y):
    y[kg.tid()] += big[places[kg.tid()]] * x[kg.tid()]


@kg.kernel
def clear(big, places):
    big[places[kg.tid()]] = 0.0


def test_a_backward_pass_needs_no_snapshot_of_its_own_memory(monkeypatch):
    places, saved, save = kg.array([5, 9000]), [], Snapshots.save

    def f(x):
        big, y = kg.full(10_000, 3.0, kg.f64), kg.zeros(2, kg.f64)
        pick[2](big, places, x, y)
        clear[2](big, places)
        return y

    monkeypatch.setattr(
        Snapshots, "save", lambda self, view, **k: (saved.append(view), save(self, view, **k))
    )
    assert kg.jacobian(f, inputs=[parameter(1.0, 1.0)], mode="reverse")[0, 0].tolist() == [[3, 0], [0, 3]]
    assert saved == []
