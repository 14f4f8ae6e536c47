"""Calls that stay calls mean what they would if they were inlined, in every mode."""

import math

import numpy as np
import pytest
from differences import (
    assert_close,
    check_program,
    constant,
    doubles,
    gradients,
    integers,
    marked_line,
    parameter,
)

import kerngrad as kg

POINTS = np.array([-1.3, -0.4, 0.2, 0.9, 1.7])


@pytest.fixture(autouse=True)
def never_inline(monkeypatch):
    monkeypatch.setenv("KERNGRAD_INLINE", "never")


def launcher(f):
    """A program that applies `f(x[i], x, i)`, by a kernel that no other mode of the inliner has compiled."""

    @kg.kernel
    def apply(x, y):
        i = kg.tid()
        y[i] = f(x[i], x, i)

    def program(x):
        y = kg.zeros_like(x)
        apply[len(x)](x, y)
        return y

    program.kernel = apply
    return program


def calls_in(f, mode="reverse"):
    return launcher(f).kernel.lower(parameter(POINTS), doubles(5), mode=mode, dim=5).mlir.count("kernel.call")


def check_modes(program, reference, second_order=True):
    check_program(program, reference, [POINTS])
    x, v = constant(POINTS), np.cos(np.arange(len(POINTS)))
    with kg.FwdMode(param=x, seed=v):
        y = program(x)
    assert_close(y.dual, (reference(POINTS + 1e-6 * v) - reference(POINTS - 1e-6 * v)) / 2e-6)
    if second_order:
        ahead, behind = (
            gradients(lambda x: reference(x).sum(), [POINTS + h * v], 1e-4) for h in (1e-4, -1e-4)
        )
        (product,) = kg.hvp(lambda x: kg.sum(program(x)), [constant(POINTS)], [v])
        assert_close(product, (ahead[0] - behind[0]) / 2e-4, 1e-5)


def each(f):
    return lambda x: np.array([f(t, x, i) for i, t in enumerate(x)])


def functions(declare):
    """Some functions that Python runs too. `declare` is `kg.func`, or leaves them as they are."""

    @declare
    def bend(t, a):
        if t > 0.5:
            return math.sin(t) * a, t * t
        return math.exp(t * a), 1.0

    @declare
    def relax(t, a, n):
        for _ in range(n):
            t = t - 0.1 * bend(t, a)[0]
        return t

    @declare
    def window(x, i, width):
        total = 0.0
        for j in range(width):
            total += bend(x[(i + j) % len(x)], 0.5)[0] * x[0]
        return total

    @declare
    def branches(t, x, i):
        p, q = bend(t, 2.0)
        return p * bend(q, t)[1] + bend(0.25, t)[0] + bend(t, 3.0)[0]

    @declare
    def loops(t, x, i):
        for _ in range(i):
            t = relax(t, 0.7, i) + relax(0.1, t, 2)
        return t

    @declare
    def loads(t, x, i):
        return window(x, i, 2) * window(x, i + 1, i) + t

    return {"branches": branches, "loops": loops, "loads": loads}


@pytest.mark.parametrize("name", ["branches", "loops", "loads"])
def test_callees_that_branch_loop_and_load(name):
    f = functions(kg.func)[name]
    assert calls_in(f) > 3
    check_modes(launcher(f), each(functions(lambda f: f)[name]), second_order=name != "loops")


def test_a_callee_that_adds_to_an_array():
    @kg.func
    def spread(y, j, t):
        y[j % len(y)] += kg.sin(t)
        y[0] += t * t

    @kg.kernel
    def scatter(x, y):
        i = kg.tid()
        spread(y, i + 1, x[i])
        if x[i] > 0:
            spread(y, 2 * i, 3 * x[i])

    def program(x):
        y = doubles(3)
        scatter[len(x)](x, y)
        return y

    def reference(x):
        y = np.zeros(3)
        for j, t in [(i + 1, t) for i, t in enumerate(x)] + [
            (2 * i, 3 * t) for i, t in enumerate(x) if t > 0
        ]:
            y[j % 3] += np.sin(t)
            y[0] += t * t
        return y

    assert "kernel.call" in scatter.lower(parameter(POINTS), doubles(3), mode="reverse", dim=5).mlir
    check_modes(program, reference)


def test_a_callee_that_loads_what_the_kernel_writes_sees_the_write():
    @kg.func
    def twice(x, i):
        return 2 * x[i]

    @kg.kernel
    def run(x, y):
        i = kg.tid()
        y[i] = twice(x, i) + 1
        y[i] *= twice(x, i)

    x = constant([1.0, 2.0])
    run[2](x, x)
    assert x.numpy().tolist() == [18, 50]


def test_a_derivative_does_not_leak_from_one_call_into_another():
    @kg.func
    def scrambled(t):
        return kg.bit_cast(kg.bit_cast(t, kg.i64) >> 1 << 1, kg.f64)

    @kg.func
    def both(t, u):
        return kg.sin(t), scrambled(u)

    @kg.func
    def f(t, x, i):
        fixed = kg.f64(i + 2)
        return both(t, fixed)[1] * both(t, t)[0] + both(fixed, t)[0]

    check_program(launcher(f), lambda x: np.arange(2, 7) * np.sin(x) + np.sin(np.arange(2, 7)), [POINTS])


def test_gradients_of_calls_and_within_them():
    relax = functions(kg.func)["loops"]

    @kg.func
    def energy(t, a):
        return kg.sin(t * a) * t

    @kg.func
    def force(t, a):
        return kg.grad(energy)(t, a)

    @kg.func
    def f(t, x, i):
        return force(t, 2.0) + force(t, 3.0) + kg.grad(force)(t, 0.5)

    def reference(t):
        first = sum(a * t * np.cos(a * t) + np.sin(a * t) for a in (2, 3))
        return first + np.cos(t / 2) - t * np.sin(t / 2) / 4

    check_modes(launcher(f), reference)
    plain = functions(lambda f: f)["loops"]
    slopes = [(plain(t + 1e-6, None, i) - plain(t - 1e-6, None, i)) / 2e-6 for i, t in enumerate(POINTS)]
    assert_close(launcher(kg.grad(relax))(constant(POINTS)), slopes)


def test_a_rule_and_a_singular_point_in_a_callee():
    @kg.func
    def snap(t):
        return kg.floor(t)

    snap.defjvp(kg.func(lambda t, dt: 3 * dt))

    @kg.func
    def turned(t):
        axis = kg.vec3d(t, 0, 0)
        return snap(t) + kg.quat_from_axis_angle(kg.normalize(axis), 1.0).x  # <- turns

    program = launcher(kg.func(lambda t, x, i: turned(t) + turned(2 * t)))
    for point in (1.5, 0.0):
        x = constant([point])
        try:
            with kg.FwdMode(param=x, seed=[1.0]):
                assert_close(program(x).dual, [9.0])
        except kg.GradientError as error:
            assert (point, error.lineno) == (0, marked_line("turns"))
        else:
            assert point


def test_callees_draw_the_numbers_that_their_bodies_would():
    @kg.func
    def noisy(t):
        return t * kg.random() if t > 0 else t

    @kg.func
    def by_calls(t, x, i):
        return noisy(t) + kg.random() + noisy(noisy(-t))

    @kg.func
    def by_hand(t, x, i):
        if t > 0:
            return t * kg.random() + kg.random() - t
        return t + kg.random() - t * kg.random() * kg.random()

    def draw(f):
        kg.seed(3)
        return launcher(f)(constant(POINTS)).numpy()

    assert calls_in(by_calls)
    assert_close(draw(by_calls), draw(by_hand), 1e-12)


def test_an_update_through_calls_is_safe_when_threads_collide():
    @kg.func
    def plus(a, b):
        return a + kg.abs(b)

    @kg.func
    def bin_of(t):
        return int(t > 0)

    @kg.kernel
    def count(x, h):
        t = x[kg.tid()]
        h[bin_of(t)] = plus(h[bin_of(t)], t)

    h = doubles(2)
    count[500](constant(np.tile(POINTS, 100)), h)
    assert_close(h, [170, 280])


def test_bits_that_pass_through_calls_keep_their_derivative():
    @kg.func
    def bits(t):
        return kg.bit_cast(t, kg.i64)

    @kg.func
    def masked(n, mask):
        return kg.bit_cast(n & mask, kg.f64)

    f = kg.func(lambda t, x, i: masked(bits(t), 2**63 - 1) + masked(bits(t), -1))
    check_program(launcher(f), lambda x: abs(x) + x, [POINTS])


def test_a_running_minimum_through_calls_has_one_winner():
    @kg.func
    def least(a, b):
        return min(a, b)

    @kg.func
    def closer(best, t):
        return least(best, 2 * t)

    @kg.func
    def f(t, x, i):
        best = x[0] * 2
        for j in range(1, len(x)):
            best = closer(best, x[j])
        return best + closer(2 * x[1], x[2])

    x = parameter([1.0, 1.0, 1.0])
    with kg.Tape() as tape:
        y = launcher(f)(x)
    tape.backward(grads={y: [1.0, 0, 0]})
    assert x.grad.numpy().tolist() == [2, 1, 1]


def test_a_race_whose_index_a_call_decides_is_found():
    @kg.func
    def wander(t):
        for _ in range(kg.tid() % 3):
            t = t + 0.125
        return t

    @kg.kernel
    def run(place, y):
        i = kg.tid()
        y[i] = y[int(wander(kg.f64(place[i])))] * 2

    run[4](integers([0, 1, 2, 3]), doubles(4))
    with pytest.raises(kg.Error, match="race"):
        kg.kernel(run.__wrapped__)[4](integers([0, 1, 1, 3]), doubles(4))


@pytest.mark.parametrize(("mode", "chain"), [("never", ["asserts"]), ("always", ["second", "asserts"])])
def test_an_error_names_no_call_that_it_is_not_in(mode, chain, monkeypatch):
    monkeypatch.setenv("KERNGRAD_INLINE", mode)

    @kg.func
    def root(t):
        assert t >= 0  # <- asserts
        return kg.sqrt(t)

    @kg.kernel
    def run(x):
        x[0] = root(x[0])
        x[1] = root(x[1])  # <- second

    with pytest.raises(kg.KernelError) as caught:
        run[1](x := constant([1.0, -1.0]))
        x.numpy()
    lines = {"asserts": marked_line("asserts"), "second": marked_line("second")}
    assert [frame.lineno for frame in caught.value.frames] == [lines[name] for name in chain]


def test_a_body_knows_its_literals_and_is_shared_all_the_same(monkeypatch):
    monkeypatch.delenv("KERNGRAD_INLINE")

    @kg.func
    def step(t, a, n):
        return kg.sin(t * a) ** kg.static(n) + t

    @kg.func
    def f(t, x, i):
        for j in kg.static(range(100)):
            t = step(t, 0.011 * (j + 1), 2 + j % 2)
        return t

    def reference(t):
        for j in range(100):
            t = np.sin(t * (0.011 * (j + 1))) ** (2 + j % 2) + t
        return t

    source = launcher(f).kernel.lower(constant(POINTS), doubles(5), dim=5).mlir
    assert source.count("kernel.sin") == 2
    assert calls_in(f) >= 100
    assert_close(launcher(f)(constant(POINTS)), reference(POINTS))


def test_a_small_program_has_no_calls_left(monkeypatch):
    monkeypatch.delenv("KERNGRAD_INLINE")
    assert calls_in(functions(kg.func)["branches"]) == 0


def test_a_program_that_is_too_large_to_inline_is_refused(monkeypatch):
    monkeypatch.setenv("KERNGRAD_INLINE", "always")

    def nest(depth):
        inner = nest(depth - 1) if depth else kg.sin
        return kg.func(lambda t: inner(inner(t)))

    deep = nest(30)
    with pytest.raises(kg.CompileError, match="too large"):
        launcher(kg.func(lambda t, x, i: deep(t)))(constant(POINTS))
