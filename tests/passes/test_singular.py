"""Refusals that depend on values: a zero axis, and second derivatives through a zero length."""

import numpy as np
import pytest

import kerngrad as kg

both_modes = pytest.mark.parametrize("mode", ["reverse", "forward"])
V = np.array([1.0, 2.0, 3.0])


@kg.kernel
def each(f, x, y):
    y[kg.tid()] = f(x[kg.tid()])


def jacobian(f, points, mode):
    x, y = kg.array(points, kg.vec3d, requires_grad=True), kg.zeros(len(points), kg.vec3d)
    return kg.jacobian(each, dim=len(x), inputs=[f, x], outputs=[y], mode=mode)[1, 0]


def curvature(f, points):
    x = kg.array(points, kg.vec3d)
    return kg.hvp(lambda x: kg.sum(kg.map(f, x)), [x], [[V] * len(x)])[0].numpy()


@kg.func
def turned(w):
    return kg.quat_rotate(kg.quat_from_axis_angle(kg.normalize(w), kg.length(w)), kg.vec3(1, 2, 3))


@both_modes
def test_a_zero_axis_is_refused_at_its_line_and_thread(mode):
    assert kg.map(turned, kg.zeros(1, kg.vec3d)).numpy().tolist() == [V.tolist()]
    with pytest.raises(kg.GradientError, match=r"zero axis, in thread 1 (.|\n)*quat_from_rotvec") as caught:
        jacobian(turned, [[0, 0, 1], [0, 0, 0]], mode)
    assert (caught.value.filename, caught.value.lineno) == (__file__, turned.code.co_firstlineno + 2)


@both_modes
def test_a_zero_axis_whose_rotation_is_discarded_is_not_refused(mode):
    guarded = kg.func(lambda w: kg.where(kg.length(w) > 0, turned(w), 2 * w))
    assert jacobian(guarded, [[0, 0, 0]], mode).tolist() == (2 * np.eye(3)).tolist()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_refusal_changes_no_gradient(checkpoint):
    w, other = kg.zeros(1, kg.vec3d, requires_grad=True), kg.ones(2, kg.f64, requires_grad=True)
    with kg.Tape(checkpoint=checkpoint) as tape:
        loss = kg.sum(kg.map(turned, w).x) + kg.sum(other)
    with pytest.raises(kg.GradientError, match="zero axis"):
        tape.backward(loss)
    assert not w.grad.numpy().any() and not other.grad.numpy().any()


@kg.func
def bump(d):
    return kg.exp(-0.5 * kg.length(d) ** 2)


@kg.func
def guarded_bump(d):
    r = kg.length(d)
    return kg.exp(-0.5 * r * r) if r > 1e-3 else 1 - 0.5 * kg.length_sq(d)


def test_the_curvature_of_a_length_at_zero_is_refused_unless_it_is_discarded():
    with pytest.raises(kg.GradientError, match=r"second derivative.*length"):
        curvature(bump, [[1, 0, 0], [0, 0, 0]])
    expected = [np.exp(-0.5) * (np.array([1, 0, 0]) - V), -V]
    np.testing.assert_allclose(curvature(guarded_bump, [[1, 0, 0], [0, 0, 0]]), expected, atol=1e-14)


@kg.func
def drifted(d):
    for _ in range(3 + int(d.x > 9)):
        d = kg.sin(d) + kg.length(d) ** 2
    return kg.sum(d)


@kg.func
def shrunk(d):
    for _ in range(3 + int(d.x > 9)):
        d = d * kg.length(d)
    return kg.length_sq(d)


@pytest.mark.heavy
def test_a_length_in_a_recurrence_has_its_curvature_or_is_refused_at_zero():
    point = np.array([0.6, 0.0, 0.8])  # The function is the length to the power of 16.
    np.testing.assert_allclose(curvature(shrunk, [point]), [16 * V + 16 * 14 * (point @ V) * point])
    with pytest.raises(kg.GradientError, match=r"second derivative.*length"):
        curvature(drifted, [[0, 0, 0]])


def test_the_length_is_refused_where_a_later_launch_squares_it():
    with pytest.raises(kg.GradientError, match=r"second derivative.*length"):
        kg.hvp(lambda x: kg.sum(kg.length(x) ** 2), [kg.zeros(1, kg.vec3d)], [[V]])


def test_a_length_that_stays_zero_has_no_curvature():
    assert curvature(kg.func(lambda d: bump(d - d) + d.x**2), [[1, 1, 1]]).tolist() == [[2, 0, 0]]


@both_modes
@pytest.mark.heavy
def test_the_derivative_of_a_gradient_through_a_zero_length(mode):
    assert kg.map(kg.grad(bump), kg.zeros(1, kg.vec3d)).numpy().tolist() == [[0, 0, 0]]
    with pytest.raises(kg.GradientError, match=r"second derivative.*length"):
        jacobian(kg.grad(bump), [[0, 0, 0]], mode)
    np.testing.assert_allclose(jacobian(kg.grad(guarded_bump), [[0, 0, 0]], mode), -np.eye(3))
