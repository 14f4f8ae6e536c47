"""`defjvp` and `defvjp`. Many rules here are unlike the true slopes, so that their use shows."""

import numpy as np
import pytest
from differences import assert_close, check_program, constant, doubles, marked_line, parameter

import kerngrad as kg


@kg.kernel
def apply(f, x, y):
    i = kg.tid()
    y[i] = f(x[i])


def slopes(f, x, seed=None, dtype=kg.f64):
    x = parameter(x, dtype)
    y = kg.zeros_like(x)
    with kg.Tape() as tape:
        apply[len(x)](kg.func(f), x, y)
    tape.backward(grads={y: np.ones_like(x.numpy()) if seed is None else seed})
    return x.grad.numpy()


def with_rule(kind, function, rule):
    made = kg.func(function)
    getattr(made, f"def{kind}")(rule)
    return made


# What rules take and give


@kg.struct
class Body:
    position: kg.vec2
    kind: int
    mass: float


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_structures(kind):
    @kg.func
    def mix(body: Body, n: int, pair, row, gain=2.0):
        return kg.floor(body.position), n + body.kind, (kg.floor(pair[0]), Body())

    def jvp(body, n, pair, row, gain, dbody, dpair, dgain):
        moved = Body(gain * dbody.position, 0, row[n] * dpair[0] + pair[1] * dbody.mass)
        return body.mass * dbody.position, (body.kind * dpair[0] + dgain + dpair[1], moved)

    def vjp(body, n, pair, row, gain, g):
        position, _, (first, moved) = g
        dbody = Body(body.mass * position + gain * moved.position, 0, pair[1] * moved.mass)
        return dbody, (body.kind * first + row[n] * moved.mass, 0), first

    with_rule(kind, mix, {"jvp": jvp, "vjp": vjp}[kind])

    @kg.kernel
    def run(x, table, loss):
        i = kg.tid()
        v, count, (first, moved) = mix(Body(kg.vec2(x[0], x[1]), 3, x[2]), i, (x[3], i + 5), table[i])
        loss += v.x + 10 * v.y + count * first + moved.position.x + moved.mass

    x, loss = parameter([1.5, 2.5, 7.0, 4.5]), doubles()
    with kg.Tape(loss=loss):
        run[2](x, constant([[100, 0], [0, 1000]]), loss)
    assert loss.item() == 2 * 21 + 7 * 4
    assert x.grad.numpy().tolist() == [2 * 9, 2 * 70, 5 + 6, 3 * 7 + 1100]


def test_methods_and_captured_values():
    class Layer:
        def __init__(self):
            self.gain, self.table = 2.0, constant([10, 20])

        @kg.func
        def snap(self, x):
            return kg.floor(x)

        @snap.defjvp
        def snap_jvp(self, x, dx):
            return (self.gain + self.table[kg.tid()] + self.snap(x)) * dx

    @kg.struct
    class Spring:
        stiffness: float

        @kg.func
        def force(self, x):
            return 0.0

        @force.defvjp
        def force_vjp(self, x, g):
            return Spring(g * x), g * self.stiffness

    layer = Layer()
    assert slopes(lambda x: layer.snap(x), [1.5, 3.5]).tolist() == [13, 25]
    layer.gain = 3.0
    assert slopes(lambda x: layer.snap(x), [1.5, 3.5]).tolist() == [14, 26]
    assert slopes(lambda x: Spring(5 * x).force(x), [1.0, 2.0]).tolist() == [10, 20]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_tape_saves_an_array_that_only_a_rule_reads(checkpoint):
    table = constant([3, 4])
    f = with_rule("vjp", lambda x: x, lambda x, g: g * table[kg.tid()])
    refill = kg.func(lambda x: 100 * x)
    x, y, z = parameter([1, 2]), doubles(2), doubles(2)
    with kg.Tape(checkpoint=checkpoint) as tape:
        apply[2](f, x, y)
        apply[2](refill, constant([1, 2]), table)
        apply[2](f, y, z)
    table.fill(0)
    tape.backward(grads={z: [1, 1]})
    assert x.grad.numpy().tolist() == [300, 800]


def test_constants_stay_static_and_lists_count():
    weights = [2.0, 3.0]

    @kg.func
    def series(x, terms, weights, *more):
        return x

    @series.defjvp
    def series_jvp(x, terms, weights, a, b, dx, dweights, da, db):
        total = 0
        for n in kg.static(range(terms)):
            total += weights[n] * dx + dweights[n]
        return total + a * db + b * da

    assert slopes(lambda x: series(x, 2, weights, x, 10.0) + series(x, 1, weights, 0.0, x), [1.0]) == [17]


def test_mixed_precision():
    @kg.func
    def narrow(x: kg.f32):
        return 1.0 if x > 0 else 0.0

    narrow.defjvp(lambda x, dx: kg.f64(dx) * 3)
    assert slopes(narrow, [1.0, -1.0]).tolist() == [3, 3]


def test_reverse_mode_prefers_the_vjp():
    f = with_rule("jvp", lambda x: x, lambda x, dx: 2 * dx)
    f.defvjp(lambda x, g: 3 * g)
    assert slopes(f, [1.0]) == [3]


def test_a_rule_that_is_added_or_replaced_later_takes_effect():
    f = kg.func(lambda x: x * x)
    outer = kg.func(lambda x: f(x))
    assert slopes(outer, [3.0]) == [6]
    f.defjvp(lambda x, dx: 7 * dx)
    assert slopes(outer, [3.0]) == [7]
    f.defjvp(lambda x, dx: 8 * dx)
    assert slopes(outer, [3.0]) == [8]


# Rules that call functions with rules


def test_a_rule_gets_the_result_without_computing_it_again():
    @kg.func
    def noisy(x):
        return x * kg.random()

    noisy.defjvp(lambda x, dx: noisy(x) / x * dx)
    x, y = parameter([2, 4]), doubles(2)
    with kg.Tape() as tape:
        apply[2](noisy, x, y)
    tape.backward(grads={y: [1, 1]})
    assert_close(x.grad, y.numpy() / [2, 4], 1e-15)


def test_rules_that_call_each_other_or_never_end():
    sine, cosine = kg.func(lambda x: kg.detach(kg.sin(x))), kg.func(lambda x: kg.detach(kg.cos(x)))
    sine.defjvp(lambda x, dx: cosine(x) * dx)
    cosine.defjvp(lambda x, dx: -sine(x) * dx)
    power = with_rule("jvp", lambda x, n: kg.detach(x**n), lambda x, n, dx: n * power(x, n - 1) * dx)
    x = np.array([0.5, 2.0])
    assert_close(slopes(lambda x: sine(x) + power(x, 3), x), np.cos(x) + 3 * x**2, 1e-14)


def test_a_linear_solve_is_its_own_rule(rng):
    @kg.func
    def solve(m, b):
        return kg.solve(m, b)

    @solve.defjvp
    def solve_jvp(m, b, dm, db):
        return solve(m, db - dm @ solve(m, b))

    @kg.kernel
    def run(m, b, x):
        x[0] = solve(m[0], b[0])

    def program(m, b):
        run[1](m, b, x := kg.zeros_like(b))
        return x

    values = [rng.randn(1, 2, 2), rng.randn(1, 2)]
    check_program(program, lambda m, b: np.linalg.solve(m[0], b[0])[None], values, [kg.mat22d, kg.vec2d])


# Control flow


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_loops_and_branches_around_and_inside_a_rule(kind):
    @kg.func
    def root(x):
        guess = x
        while abs(guess * guess - x) > 1e-14 * x:
            guess = 0.5 * (guess + x / guess)
        return kg.bit_cast(kg.bit_cast(guess, kg.i64) | 1, kg.f64)

    def rule(x, d):
        if x > 100:
            return 0.5 * d / root(x)
        total = 0  # solves 2 root(x) total = d by iteration
        for _ in range(400):
            total += (d - 2 * root(x) * total) / 20
        return total

    with_rule(kind, root, rule)

    @kg.func
    def repeated(x):
        total = x
        for n in range(kg.tid() + 1):
            if n != 1:
                total = total + root(total)
        return total

    def reference(x):
        return np.array([(y := x[0]) + y**0.5, (y := x[1]) + y**0.5, (y := x[2] + x[2] ** 0.5) + y**0.5])

    def program(x):
        apply[3](repeated, x, y := doubles(3))
        return y

    check_program(program, reference, [[2.0, 400.0, 9.0]])


def test_a_call_in_a_loop_is_not_taken_for_a_sum():
    halve = with_rule("jvp", lambda x: x, lambda x, dx: 0.5 * dx)

    def run(x):
        total = x
        for _ in range(3):
            total = total + halve(total)
        return total

    assert slopes(run, [1.0]) == [1.5**3]


def test_a_rule_gets_a_value_that_the_launch_overwrote():
    cube = with_rule("vjp", lambda x: x, lambda x, g: g * x * x)

    @kg.kernel
    def run(x, n):
        for _ in range(n):
            x[0] = 2 * cube(x[0])

    x = parameter([3.0])
    with kg.Tape() as tape:
        run[1](x, 2)
    tape.backward(x)
    assert x.grad.item() == 2 * 9 * 2 * 36


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_rule_checks_its_asserts_in_the_backward_pass(kind):
    def rule(x, d):
        assert x > 0, "no slope here"  # <- assert
        return d

    x, y = parameter([-1.0]), doubles(1)
    with kg.Tape() as tape:
        apply[1](with_rule(kind, lambda x: x, rule), x, y)
    assert y.item() == -1
    with pytest.raises(kg.KernelError, match="no slope here") as caught:
        tape.backward(y)
        kg.synchronize()
    assert caught.value.lineno == marked_line("assert")


# Zero stays zero


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_zero_derivative_beats_a_slope_that_is_not_finite(kind):
    f = with_rule(kind, lambda v: v, lambda v, d: d * kg.sqrt(v) + d / (v + 1))
    found = slopes(f, [[-1, 1], [np.nan, np.inf]], [[0, 2], [0, 0]], kg.vec2d)
    assert found.tolist() == [[0, 3], [0, 0]]


def test_a_nonlinear_vjp_makes_nothing_of_zero():
    f = with_rule("vjp", lambda x: x, lambda x, g: g / abs(g))
    assert slopes(f, [1, 1, 1], [-3, 0, 2]).tolist() == [-1, 0, 1]


# Errors


def two(x: float, y: float) -> float:
    return x * y


def too_few(x, y, dx):  # <- too few
    return dx


def one_cotangent(x, y, g):
    return g  # <- one cotangent


def vector_tangent(x, y, dx, dy):
    if x > 0:
        return dx
    return kg.vec2(dx, dy)  # <- vector tangent


def no_result(x, y, dx, dy):  # <- no result
    pass


def draws(x, y, g):
    return g * kg.random(), g  # <- draws


@pytest.mark.parametrize(
    ("kind", "rule", "message"),
    [
        ("jvp", too_few, r"must take \(x, y, dx, dy\)"),
        ("vjp", one_cotangent, "must be a tuple of 2, not an f64"),
        ("jvp", vector_tangent, "must be an f64, not a vec2d"),
        ("jvp", no_result, "returns nothing"),
        ("vjp", draws, "cannot write to an array or draw"),
    ],
)
def test_a_malformed_rule_is_an_error_at_its_line(kind, rule, message):
    f = with_rule(kind, two, rule)
    with pytest.raises(kg.CompileError, match=message) as caught:
        slopes(lambda x: f(x, x), [1.0])
    assert caught.value.lineno == marked_line(rule.__name__.replace("_", " "))
    assert "f(x, x)" in str(caught.value)


def product(x, y, dx, dy):
    slope = dx * dy  # <- product
    return x * slope


def offset(x, y, dx, dy):
    total = dx + y  # <- offset
    return 2 * total


def no_tangent(x, y, dx, dy):
    return x  # <- no tangent


def compares(x, y, dx, dy):
    if dx > 0:  # <- compares
        return dx
    return dy


def squares_in_a_loop(x, y, dx, dy):
    total = x
    for _ in range(3):
        total = total * dx  # <- squares in a loop
    return total


@pytest.mark.parametrize("rule", [product, offset, no_tangent, compares, squares_in_a_loop])
def test_a_jvp_that_is_not_linear_is_refused_at_its_line(rule):
    f, x, y = with_rule("jvp", two, rule), parameter([2.0]), doubles(1)
    with kg.Tape() as tape:
        apply[1](kg.func(lambda x: f(x, 3.0)), x, y)
    assert y.item() == 6
    with pytest.raises(kg.GradientError, match="must be linear") as caught:
        tape.backward(y)
    assert caught.value.lineno == marked_line(rule.__name__.replace("_", " "))


def test_a_rule_does_not_cover_an_array_that_the_function_reads():
    weight = parameter([3.0])

    def weigh(x):
        return x * weight[0]  # <- reads

    def rule(x, dx):
        return weight[0] * dx

    with pytest.raises(kg.GradientError, match="does not cover") as caught:
        slopes(with_rule("jvp", weigh, rule), [1.0])
    assert caught.value.lineno == marked_line("reads")
    assert slopes(with_rule("jvp", lambda x: x * kg.detach(weight[0]), rule), [1.0]) == [3]


def test_a_rule_does_not_cover_what_the_function_writes():
    seen, calls = doubles(1), kg.zeros((), int)

    @kg.func
    def logged(x):
        calls[()] += 1
        if x > 0:
            seen[0] = 2 * x  # <- writes
        return x

    logged.defjvp(lambda x, dx: 5 * dx)
    x, y = parameter([1.0]), doubles(1)
    with kg.Tape() as tape:
        apply[1](logged, x, y)
    tape.backward(y, retain_graph=True)
    assert (x.grad.item(), seen.item(), calls.item()) == (5, 2, 1)
    with pytest.raises(kg.GradientError, match="covers only its result") as caught:
        tape.backward(seen)
    assert caught.value.lineno == marked_line("writes")


def test_a_rule_cannot_read_what_the_launch_has_written():
    scratch = doubles(1)
    f = with_rule("vjp", lambda x: x, lambda x, g: g * scratch[0])  # <- stale

    def run(x):
        scratch[0] = 4.0
        return f(x)

    with pytest.raises(kg.GradientError, match="reads `scratch`") as caught:
        slopes(run, [1.0])
    assert caught.value.lineno == marked_line("stale")


def test_only_functions_of_ones_own_take_rules():
    with pytest.raises(TypeError, match="built in"):
        kg.length.defjvp(lambda v, dv: dv.x)
    with pytest.raises(TypeError, match="expected a function"):
        kg.func(two).defvjp(3)
