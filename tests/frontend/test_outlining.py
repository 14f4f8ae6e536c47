"""Which calls the frontend keeps, and that a kept call means what its body would."""

import dataclasses
import enum
import math

import numpy as np
import pytest
from differences import assert_close, check_program, constant, doubles, marked_line, parameter

import kerngrad as kg

POINTS = np.array([-0.7, 0.3, 1.1])


@kg.kernel
def apply(f, x, y):
    y[kg.tid()] = f(x[kg.tid()])


def program(f):
    def run(x):
        y = kg.zeros_like(x)
        apply[len(x)](f, x, y)
        return y

    return run


def sines(f):
    return apply.lower(f, constant(POINTS), doubles(3), dim=3).mlir.count("kernel.sin")


class Shape(enum.Enum):
    ROUND = 1
    FLAT = 2


@dataclasses.dataclass
class Pair:
    a: float
    b: float


def swung(pair, shape):
    return Pair(math.sin(pair.b) if shape == Shape.ROUND else pair.b, pair.a)


def records(t):
    first = swung(Pair(t, t * t), Shape.ROUND)
    second = swung(Pair(t * 2, t * 3), Shape.ROUND)
    first.a += t
    return first.a * second.a + second.b


def test_dataclasses_from_two_calls_are_two_objects():
    assert sines(records) == 1
    check_program(program(records), np.vectorize(records), [POINTS])


def test_a_dataclass_that_a_call_returns_is_the_one_that_it_was_given():
    def f(t):
        pair = Pair(t, t * t)
        same = (lambda p: p)(pair)
        same.a = 1.0
        return pair.a

    with pytest.raises(kg.CompileError, match="changed under another name"):
        program(f)(constant(POINTS))


def test_a_whole_vector_keeps_its_ties_through_a_call():
    def lower(best, v):
        return kg.min(best, v)

    @kg.kernel
    def least(x, y):
        best = x[0]
        for j in kg.static(range(1, 3)):
            best = lower(best, x[j])
        y[0] = best.x

    x, y = parameter(np.ones((3, 2)), kg.vec2d), doubles(1)
    with kg.Tape() as tape:
        least[1](x, y)
    tape.backward(grads={y: [1.0]})
    assert x.grad.numpy()[:, 0].tolist() == [1, 0, 0]


def fibonacci(t, n):
    if n < 2:
        assert t > -5  # <- leaf
        return math.sin(t) * n + 0.5
    return 0.7 * fibonacci(t, n - 1) + 0.3 * fibonacci(t, n - 2)


@pytest.mark.heavy
def test_a_recursion_has_one_body_for_each_constant():
    def f(t):
        return fibonacci(t, 18)

    assert sines(f) <= 2
    check_program(program(f), np.vectorize(f), [POINTS])
    with pytest.raises(kg.KernelError) as caught:
        program(f)(constant([-6.0, 0.0, 0.0])).numpy()
    assert caught.value.lineno == marked_line("leaf")


def test_a_deep_recursion_is_differentiated(monkeypatch):
    monkeypatch.setenv("KERNGRAD_INLINE", "never")

    def chain(t, n):
        return t if n == 0 else 0.99 * chain(t, n - 1) + 0.01

    assert_close(program(lambda t: kg.grad(chain)(t, 120))(constant(POINTS)), [0.99**120] * 3)
    check_program(program(lambda t: chain(t, 120)), lambda t: chain(t, 120), [POINTS])


def nested(t):
    scale = t * t

    def step(v):
        return math.sin(v * scale) + t

    def shrink():
        nonlocal scale
        scale *= 0.5

    v = t * 2
    for _ in kg.static(range(4)):
        v = step(v)
        shrink()
    return v


def test_a_nested_function_has_one_body_and_sees_its_variables_change():
    def reference(t):
        v = 2 * t
        for n in range(4):
            v = np.sin(v * t * t / 2**n) + t
        return v

    assert sines(nested) == 1
    check_program(program(nested), reference, [POINTS])


def test_a_method_that_changes_nothing_has_one_body():
    @kg.struct
    class Wave:
        k: float

        @kg.func
        def at(self, t):
            return kg.sin(self.k * t)

        @kg.func
        def double(self):
            self.k *= 2

    def f(t):
        wave = Wave(t + 1)
        first = wave.at(t)
        wave.double()
        return first + wave.at(first)

    assert sines(f) == 1
    check_program(program(f), lambda t: (y := np.sin((t + 1) * t)) + np.sin(2 * (t + 1) * y), [POINTS])


def test_a_function_with_a_local_array_has_one_body(monkeypatch):
    monkeypatch.setenv("KERNGRAD_INLINE", "never")

    def pick(t, n):
        table = kg.zeros(40, float)
        for j in range(40):
            table[j] += math.sin(t * j)
        return table[n]

    def f(t):
        return pick(t, 3 + kg.tid()) * pick(2 * t, 1 + kg.tid())

    assert sines(f) == 1
    check_program(program(f), lambda t: np.sin(t * [3, 4, 5]) * np.sin(2 * t * [1, 2, 3]), [POINTS])
