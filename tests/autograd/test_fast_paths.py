"""The native code for long tapes gives what the Python does, and leaks nothing."""

import gc
import sys
import weakref

import numpy as np
import pytest
from differences import marked_line

import kerngrad as kg
from kerngrad.autograd import fast_paths

STEPS = 300
START, RATES = np.linspace(0.1, 1, 5), np.linspace(0.5, 1.5, 5)


@pytest.fixture(params=["native", "python"], autouse=True)
def way(request, monkeypatch):
    if request.param == "python":
        for name in ("shortest_tape", "_SHORTEST_ONCE_LOADED"):
            monkeypatch.setattr(fast_paths, name, sys.maxsize)
    return request.param


@kg.kernel
def step(x, w, new):
    i = kg.tid()
    new[i] = x[i] * (1.0 + 0.01 * w[i])


@kg.kernel
def step_row(x, w, t: int):
    i = kg.tid()
    x[t + 1, i] = x[t, i] * (1.0 + 0.01 * w[i])  # <- the row


@kg.kernel
def step_in_place(x, w):
    x[kg.tid()] *= 1.0 + 0.01 * w[kg.tid()]


def between_arrays(x, w):
    for _ in range(STEPS):
        step[5](x, w, x := kg.empty_like(x))
    return x


def between_two_arrays(x, w):
    x, other = x.copy(), kg.zeros_like(x)
    for _ in range(STEPS):
        step[5](x, w, other)
        x, other = other, x
    return x


def between_rows(x, w):
    rows = kg.zeros((STEPS + 1, 5), kg.f64)
    rows[0] = x
    for t in range(STEPS):
        step_row[5](rows, w, t)
    return rows[-1]


def in_place_with_host_writes(x, w):
    x, unused = x.copy(), kg.zeros_like(x)
    for t in range(STEPS):
        step_in_place[5](x, w)
        if t % 50 == 7:
            x = x.copy()
            step[5](x, w, unused)
    return x


PROGRAMS = [between_arrays, between_two_arrays, between_rows, in_place_with_host_writes]


def parameters():
    return kg.array(START, requires_grad=True), kg.array(RATES, requires_grad=True)


@pytest.mark.parametrize(
    "program", [pytest.param(each, marks=pytest.mark.heavy) for each in PROGRAMS[1:]] + PROGRAMS[:1]
)
def test_gradients_of_long_programs(program):
    x, w = parameters()
    factor = 1 + 0.01 * RATES
    for checkpoint in (False, False, True):  # The second tape finds everything cached.
        kg.zero_grad(x, w)
        with kg.Tape(checkpoint=checkpoint) as tape:
            result = program(x, w)
        saved = w.numpy()
        w.fill(np.nan)
        for retains in (True, False):
            tape.backward(grads={result: 0.5}, retain_graph=retains)
        w.assign(saved)
        np.testing.assert_allclose(x.grad.numpy(), factor**STEPS, rtol=1e-12)
        np.testing.assert_allclose(w.grad.numpy(), 0.01 * STEPS * START * factor ** (STEPS - 1), rtol=1e-12)


@pytest.mark.cpu_only
def test_a_long_tape_needs_little_python(way):
    x, w = parameters()

    def calls():
        with kg.Tape() as tape:
            result = between_rows(x, w)
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event == "call"))
        tape.backward(grads={result: 1.0})
        sys.setprofile(None)
        return sum(events)

    calls()
    assert (calls() < 2 * STEPS) == (way == "native")


@pytest.mark.cpu_only
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_reference_is_leaked(program):
    x, w = parameters()

    def counts():
        with kg.Tape() as tape:
            result = program(x, w)
        tape.backward(grads={result: 1.0})
        del tape, result
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(w.views[0]), sys.getrefcount(None)

    *_, before, after = [counts() for _ in range(4)]
    assert after[1] == before[1] and abs(np.subtract(after, before)).max() < STEPS / 3


@pytest.mark.cpu_only
def test_a_failed_launch_spoils_the_tape_which_is_still_freed():
    _, w = parameters()
    rows = kg.zeros((STEPS, 5), kg.f64)
    memory = weakref.ref(rows.views[0].buffer)
    for _ in range(2):
        with kg.Tape() as tape, pytest.raises(kg.BoundsError) as caught:
            for t in range(STEPS):
                step_row[5](rows, w, t)
        assert caught.value.lineno == marked_line("the row")
        with pytest.raises(kg.GradientError, match="failed"):
            tape.backward(grads={rows: 1.0})
    del rows, tape, caught
    gc.collect()
    assert memory() is None


@kg.kernel
def turn(axis, angle, q):
    q[kg.tid()] += kg.quat_from_axis_angle(axis[kg.tid()], angle)  # <- the turn


@pytest.mark.cpu_only
def test_a_refusal_in_the_queue_names_its_line_and_changes_no_gradient():
    axes = [kg.array([[0.0, 0.0, float(n != 40)]], kg.vec3, requires_grad=True) for n in range(100)]
    with kg.Tape() as tape:
        q = kg.zeros(1, kg.quat)
        for axis in axes:
            turn[1](axis, 1.0, q)
    with pytest.raises(kg.GradientError) as caught:
        tape.backward(grads={q: np.ones((1, 4))})
    assert caught.value.lineno == marked_line("the turn")
    assert not any(axis.grad.numpy().any() for axis in axes)
