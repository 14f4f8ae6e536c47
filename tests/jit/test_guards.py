"""A launch that repeats the last one passes its guard, and a changed one never does."""

import numpy as np
import pytest

import kerngrad as kg

TERMS = [1, 2]


@kg.struct
class Line:
    slope: float
    offset: float


@kg.func
def height(line: Line, x: float) -> float:
    return line.slope * x + line.offset


@kg.kernel
def draw(line, out):
    total = 0.0
    for k in kg.static(range(3)):
        total += height(line, k)
    for term in kg.static(TERMS):
        total += kg.static(isinstance(term, float)) + term
    out[kg.tid()] = total


def launch(times):
    out = kg.zeros(2)
    for _ in range(times):
        draw[2](Line(2.0, 1.0), out)
    return out.numpy()


def test_a_repeated_launch_does_not_search_for_its_code(monkeypatch):
    launch(3)
    monkeypatch.setattr(draw, "_search", lambda *_: pytest.fail("the guard refused"))
    np.testing.assert_array_equal(launch(1), 9 + 3)


@pytest.mark.parametrize(("terms", "total"), [([1, 5], 6), ([1.0, 2.0], 5), ([1, 2, 3], 6), ([], 0)])
def test_a_changed_static_value_fails_the_guard(monkeypatch, terms, total):
    launch(3)
    monkeypatch.setitem(globals(), "TERMS", terms)
    np.testing.assert_array_equal(launch(1), 9 + total)


def test_a_built_in_that_becomes_a_global_fails_the_guard(monkeypatch):
    launch(3)
    monkeypatch.setitem(globals(), "range", lambda n: [n, n])
    np.testing.assert_array_equal(launch(1), 14 + 3)


def test_text_that_looks_like_a_capture_is_left_alone(monkeypatch):
    v = [3.0]

    @kg.kernel
    def put(out):
        out[0] = kg.static(v[0] + len("v[0]'"))

    for v[0] in (3.0, 3.0, 3.0, 4.0, 4.0):
        put[1](out := kg.zeros(1))
        assert out.item() == v[0] + 5
    monkeypatch.setattr(put, "_search", lambda *_: pytest.fail("the guard refused"))
    put[1](out)


@pytest.fixture
def square():
    """A kernel whose next launch on two arrays of 4 takes the shortcut, if nothing stands against it."""

    @kg.kernel
    def square(x, y):
        y[kg.tid()] = x[3 - kg.tid()] ** 2

    for _ in range(3):
        square[4](kg.ones(4), kg.ones(4))
    return square


def test_the_shortcut_saves_what_a_tape_needs(square):
    x, y = kg.full(4, 3.0, requires_grad=True), kg.zeros(4)
    with kg.Tape() as tape:
        square[4](x, y)
    square[4](kg.zeros(4), x)
    tape.backward(grads={y: kg.ones(4)})
    np.testing.assert_array_equal(x.grad.numpy(), 6)


@pytest.mark.parametrize("suspended", [False, True])
def test_the_shortcut_records_no_constants(square, suspended):
    x, y = kg.full(4, 3.0, requires_grad=True), kg.zeros(4)
    with kg.Tape() as tape:
        if suspended:
            kg.suspend_grad(x)
            square[4](x, y)
            kg.resume_grad(x)
        else:
            with kg.no_grad():
                square[4](x, y)
        z = x * y
    tape.backward(grads={z: kg.ones(4)})
    np.testing.assert_array_equal(x.grad.numpy(), 9)


def test_the_shortcut_misses_no_race_and_no_profile(square):
    x = kg.ones(4)
    with pytest.raises(kg.CompileError, match="race"):
        square[4](x, x)
    with kg.profile() as profile:
        square[4](x, kg.ones(4))
    assert "square" in str(profile)
