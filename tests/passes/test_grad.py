"""`kg.grad`: gradients within a kernel, and their derivatives in every mode."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, constant, doubles, gradients, integers, marked_line, parameter

import kerngrad as kg


@kg.kernel
def apply(f, x, out):
    i = kg.tid()
    out[i] = f(x[i])


def evaluate(f, x):
    out = kg.zeros_like(x)
    apply[len(x)](f, x, out)
    return out


def check_modes(program, reference, values, dtypes=None, forward=True, tolerance=1e-6):
    """`program` must equal `reference`, and have its derivatives under a tape and in forward mode."""
    rng, values = np.random.RandomState(1), [np.array(value, np.float64) for value in values]
    arrays = [parameter(*pair) for pair in zip(values, dtypes or [kg.f64] * len(values), strict=True)]
    expected = np.asarray(reference(*values))
    weights = rng.uniform(0.5, 1.5, expected.shape)
    with kg.Tape() as tape:
        result = program(*arrays)
    assert_close(result, expected, tolerance)
    tape.backward(grads={result: weights})
    slopes = gradients(lambda *moved: np.sum(weights * reference(*moved)), values, step=1e-5)
    for array, slope in zip(arrays, slopes, strict=True):
        assert_close(array.grad, slope, tolerance)
    if forward:
        seeds = [rng.uniform(0.5, 1.5, value.shape) for value in values]
        with kg.FwdMode(param=arrays, seed=seeds):
            result = program(*arrays)
        along = sum(np.sum(seed * slope) for seed, slope in zip(seeds, slopes, strict=True))
        assert_close(np.sum(weights * result.dual.numpy()), along, tolerance)


def complex_gradient(f, x):
    """Exact to rounding, for an `f` that is analytic, so that it can be differenced in turn."""
    steps = 1e-30j * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([f(x + step).imag * 1e30 for step in steps], x.shape)


# Orders


def test_to_the_fifth_order_where_a_lower_derivative_is_zero():
    @kg.func
    def bowl(x: float) -> float:
        return (kg.exp(x) - 1) ** 2

    orders = [bowl]
    for _ in range(5):
        orders.append(kg.grad(orders[-1]))

    @kg.kernel
    def table(x, out):
        for n in kg.static(range(1, 6)):
            out[n - 1, kg.tid()] = orders[n](x[kg.tid()])

    x, out = np.array([0.0, -0.7, 1.0]), doubles((5, 3))
    table[3](constant(x), out)
    assert_close(out, [2**n * np.exp(2 * x) - 2 * np.exp(x) for n in range(1, 6)], 1e-13)


def test_a_discarded_value_stays_out_of_every_order():
    slope = kg.grad(lambda x: kg.where(x > 0, x**2.5, x * x * x))
    assert_close(evaluate(kg.grad(kg.grad(slope)), constant([0.0, -1.0, 4.0])), [6, 6, 1.875 / 2], 1e-13)


def test_a_hessian_vector_product_through_a_gradient():
    slope = kg.grad(lambda x: kg.sin(x) * x)

    def objective(x):
        return kg.sum(evaluate(slope, x))

    x, v = np.array([0.0, 0.4, -2.0]), np.array([1.0, 2.0, 3.0])
    (product,) = kg.hvp(objective, [constant(x)], [v])
    assert_close(product, (-3 * np.sin(x) - x * np.cos(x)) * v, 1e-13)


def test_variables_are_not_confused():
    @kg.func
    def product(x, y):
        return x * x * y

    @kg.func
    def outer(x):
        return x * kg.grad(product, 1)(x, x)  # x ** 3

    scale = constant(3.0)

    @kg.kernel
    def cases(x: float, out: kg.Array[float]):
        out[0] = kg.grad(product)(x, x)
        out[1], out[2] = kg.grad(product, argnums=(1, 0))(x, x)
        out[3] = kg.grad(outer)(x)
        out[4] = kg.grad(scaled)(scale[()])
        out[5] = kg.grad(frozen)(x) + 10 * kg.grad(kg.grad(frozen))(x)

    scaled, frozen = kg.func(lambda x: x * scale[()]), kg.func(lambda x: x * x * kg.detach(x))
    out = doubles(6)
    cases[1](2.0, out)
    assert out.numpy().tolist() == [8, 4, 8, 12, 3, 8 + 40]


# Arguments


@kg.struct
class Spring:
    stiffness: float
    power: int
    anchor: kg.vec2

    @kg.func
    def energy(self, p: kg.vec2) -> float:
        return self.stiffness * kg.length_sq(p - self.anchor) * self.power


def test_a_gradient_has_the_type_of_its_argument():
    @kg.func
    def mixed(m: kg.mat22, pair, narrow: kg.f32, unused: kg.vec2):
        number, (vector, count) = pair
        return kg.determinant(m) * number + count * kg.dot(vector, vector) * narrow

    @kg.kernel
    def cases(m: kg.mat22, spring: Spring, out: kg.Array[float], springs):
        pair = (3, (kg.vec2(1, 2), 5))
        dm, (whole, (dvector, dcount)), dnarrow, dunused = kg.grad(mixed, (0, 1, -2, 3))(m, pair, 0.5, m[0])
        assert type(dm) is kg.mat22d and type(dnarrow) is kg.f32 and whole == 0 and dcount == 0
        out[0], out[1], out[2], out[3], out[4] = dm[0, 0], dm[0, 1], dvector.y, dnarrow, kg.length(dunused)
        springs[0] = kg.grad(Spring.energy)(spring, kg.vec2(1, 1))
        out[5], out[6] = kg.grad(spring.energy)(kg.vec2(1, 1))

    out, springs = doubles(7), kg.zeros(1, Spring)
    cases[1](kg.mat22(1, 2, 3, 4), Spring(2.0, 3, kg.vec2(0, 3)), out, springs)
    assert out.numpy().tolist() == [12, -9, 10, 25, 0, 12, -24]
    assert springs[0].item() == Spring(15.0, 0, kg.vec2(-12, 24))


def test_keywords_defaults_methods_and_built_ins():
    @kg.func
    def power(x, y=2.0, *, scale=1.0):
        return scale * x**y

    class Material:
        def __init__(self, stiffness):
            self.stiffness = stiffness

        @kg.func
        def energy(self, x: float):
            return self.stiffness * x * x

        force = kg.grad(energy, argnums=1)
        __call__ = energy

    soft = Material(5.0)
    bound, rest = kg.grad(soft.energy), kg.grad(lambda a, *b: a * b[0] * b[1], argnums=2)
    others = [kg.grad(kg.sin), kg.grad(kg.grad(math.cos)), kg.grad(abs), kg.grad(soft), bound, soft.force]

    @kg.kernel
    def cases(x: float, which: int, out: kg.Array[float]):
        out[0] = kg.grad(power)(y=3.0, x=x, scale=2.0)
        out[1] = kg.grad(power, which)(x)
        out[2] = rest(x, 7.0, 11.0)
        out[3] = kg.grad(kg.length)(kg.vec2(3, 4)).y + kg.grad(kg.atan2, 1)(1.0, 1.0)
        out[4] = kg.grad(soft.energy)(x)
        for n in kg.static(range(len(others))):
            out[5 + n] = others[n](x)

    out = doubles(11)
    cases[1](3.0, 1, out)
    assert_close(out, [54, 9 * math.log(3), 21, 0.3, 30, math.cos(3), -math.cos(3), 1, 30, 30, 30], 1e-13)
    soft.stiffness = 1.0
    cases[1](3.0, 0, out)
    assert_close(out.numpy()[[1, 4, 8, 9, 10]], [6] * 5, 1e-13)


def test_python_may_call_it():
    @kg.func
    def f(x: float, v: kg.vec2, pair=(1.0, 2.0)):
        return x * x * kg.dot(v, v) * pair[1]

    assert kg.grad(f)(3, (1, 2)) == 60
    dv, dpair = kg.grad(f, (1, 2))(0.1, v=kg.vec2(1, 2))
    assert_close([*dv, *dpair], [0.04, 0.08, 0, 0.05], 1e-15)
    slope = kg.grad(Spring.energy)(Spring(2.0, 3, kg.vec2(0, 3)), kg.vec2(1, 1))
    assert (slope.stiffness, *slope.anchor) == (15, -12, 24)

    def first(a: kg.Array[float]):
        return a[0]

    with pytest.raises(kg.CompileError, match="by an array") as raised:
        kg.grad(first)(doubles(3))  # <- from Python
    assert (raised.value.filename, raised.value.lineno) == (__file__, marked_line("from Python"))
    with pytest.raises(TypeError, match="call it from one"):
        kg.grad(lambda x, *, y: x * y)(1.0, y=2.0)


# Loops, arrays and rules


def test_branches_and_sums_over_arrays_have_mixed_derivatives(rng):
    @kg.func
    def potential(p: kg.vec2, sources, charges, skip):
        total = 0.0
        for j in range(len(sources)):
            if j == skip:
                continue
            squared = kg.length_sq(p - sources[j])
            total += charges[j] / kg.sqrt(squared) if squared > 1 else charges[j] * squared**2
        return total

    @kg.kernel
    def field(x, charges, out):
        i = kg.tid()
        out[i] = kg.grad(potential)(x[i], x, charges, i)

    def program(x, charges):
        out = kg.zeros_like(x)
        field[len(x)](x, charges, out)
        return out

    def reference(x, charges):
        d = x[:, None] - x
        squared = np.sum(d * d, axis=-1, keepdims=True) + np.eye(len(x))[..., None]
        return np.sum(charges[:, None] * d * np.where(squared > 1, -(squared**-1.5), 4 * squared), axis=1)

    check_modes(program, reference, [rng.randn(5, 2), rng.randn(5)], [kg.vec2d, kg.f64])


@pytest.mark.parametrize("size", [2, heavy(5)])
@pytest.mark.heavy
def test_a_recurrence(size, rng, device):
    # Either count outruns the checkpoints. The simulated GPU is slow at loops.
    vector, trips = kg.vector(size, kg.f64), [0, 1, 7, 300 if device == "cpu" else 45]

    @kg.func
    def orbit(v, gain, count):
        a, n = v[0], 0
        while n < count:
            a += 0.01 * gain[n % 2] * kg.sin(a * v[1] + kg.dot(v, v))
            n += 1
        return a * a

    @kg.kernel
    def slopes(x, gain, counts, out):
        i = kg.tid()
        out[i] = kg.grad(orbit)(x[i], gain, counts[i])

    def program(x, gain):
        out = kg.zeros_like(x)
        slopes[len(x)](x, gain, integers(trips), out)
        return out

    def reference(x, gain):
        # Column k of `v` takes a complex step in component k.
        v = x[:, :, None] + 1e-30j * np.eye(size)
        a, squares = v[:, 0], np.sum(v * v, axis=1)
        for n in range(max(trips)):
            a = a + np.less(n, trips)[:, None] * 0.01 * gain[n % 2] * np.sin(a * v[:, 1] + squares)
        return (a * a).imag * 1e30

    check_modes(program, reference, [rng.randn(4, size) / 2, [0.5, 1.5]], [vector, kg.f64])


def test_gradients_of_the_gradient_of_a_long_recurrence(device):
    trips = 2000 if device == "cpu" else 8

    @kg.func
    def grow(v: kg.vec4):
        a = v[0]
        for _ in range(trips):
            a *= 1 + (v[1] + v[2] * v[3]) / trips
        return a

    @kg.func
    def by_rate(v: kg.vec4):
        return kg.grad(grow)(v)[1]

    def reference(x):
        def by_rate(v):
            return v[0] * (1 + (v[1] + v[2] * v[3]) / trips) ** (trips - 1)

        return [complex_gradient(by_rate, x[0])]

    values = [[[1.5, 0.3, -0.4, 0.7]]]
    check_modes(lambda x: evaluate(kg.grad(by_rate), x), reference, values, [kg.vec4d], forward=False)


def test_a_load_sees_what_the_thread_wrote_before(rng):
    @kg.kernel
    def update(x, y):
        i = kg.tid()
        for _ in range(3):
            y[i] = x[i] * y[i]
            y[i] += kg.grad(wave)(x[i], y, i)

    wave = kg.func(lambda x, y, i: kg.sin(x * y[i]))

    def program(x, y):
        y = y.copy()
        update[len(x)](x, y)
        return y

    def reference(x, y):
        for _ in range(3):
            y = x * y
            y = y + y * np.cos(x * y)
        return y

    check_modes(program, reference, rng.uniform(0.5, 1, (2, 3)))


@pytest.mark.heavy
def test_stress_from_an_energy_of_decompositions(rng):
    @kg.func
    def energy(f: kg.mat22):
        rotation, _ = kg.polar(f)
        _, s, _ = kg.svd(f)
        return kg.ddot(f - rotation, f - rotation) + kg.sum(s**4)

    def reference(f):
        u, s, vt = np.linalg.svd(f)
        return 2 * (f - u @ vt) + 4 * u @ (s[..., None] ** 3 * vt)

    values = [np.eye(2) + 0.2 * rng.randn(3, 2, 2)]
    check_modes(lambda f: evaluate(kg.grad(energy), f), reference, values, [kg.mat22d])


def test_a_vjp_rule_in_a_recurrence():
    @kg.func
    def halved(x: float):
        return x

    @halved.defvjp
    def halved_vjp(x, g):
        assert x > 0
        return 0.5 * g

    @kg.func
    def chain(x: float):
        for _ in range(4):
            x = kg.sqrt(halved(x))
        return x

    # The rule halves the slope at each trip, and halves again what passes through each trip's argument.
    x = np.array([0.5, 3.0])
    slope = x ** (1 / 16 - 1) / 16 / 16
    bend = slope / x * -sum(0.25**n for n in range(1, 5))
    point = parameter(x)
    with kg.Tape() as tape:
        out = evaluate(kg.grad(chain), point)
    tape.backward(grads={out: [1.0, 1.0]})
    assert_close(out, slope, 1e-13)
    assert_close(point.grad, bend, 1e-13)
    assert_close(evaluate(kg.grad(kg.grad(chain)), point), bend, 1e-13)
    with pytest.raises(kg.KernelError):
        evaluate(kg.grad(chain), constant([-1.0])).numpy()


def test_in_a_rule_and_with_a_rule():
    @kg.func
    def residual(y, x):
        return y * y * y - x

    @kg.func
    def root(x: float):
        y = 1.0
        for _ in range(20):
            y -= residual(y, x) / kg.grad(residual)(y, x)
        return y

    @root.defjvp
    def root_jvp(x, dx):
        by_y, by_x = kg.grad(residual, (0, 1))(root(x), x)
        return -by_x / by_y * dx

    bend = kg.grad(kg.grad(root))
    check_modes(lambda x: evaluate(bend, x), lambda x: -2 / 9 * x ** (-5 / 3), [[0.5, 8.0]])

    slope = kg.grad(kg.sin)
    slope.defjvp(lambda x, dx: 7 * dx)
    assert_close(evaluate(kg.grad(slope), constant([1.0])), [7], 0)


def test_a_suspended_array_is_a_constant():
    x, w = parameter([2.0]), parameter([3.0])
    slope = kg.grad(lambda x: x * x * w[0])
    kg.suspend_grad(w)
    with kg.Tape() as tape:
        out = evaluate(slope, x)
    kg.resume_grad(w)
    tape.backward(out)
    assert (out.item(), x.grad.item(), w.grad.item()) == (12, 6, 0)


# Checks and errors


def test_checks_and_prints_run_once(capsys):
    table = constant([1.0, 2.0])

    @kg.func
    def lookup(x: float):
        assert x < 10, "too large"
        print("at", x)
        return x * x + table[int(x)]  # <- unused by the gradient

    assert_close(evaluate(kg.grad(kg.grad(lookup)), constant([1.5])), [2], 0)
    assert capsys.readouterr().out == "at 1.5\n"
    with pytest.raises(kg.BoundsError) as raised:
        evaluate(kg.grad(kg.grad(lookup)), constant([2.5])).numpy()
    assert raised.value.lineno == marked_line("unused by the gradient")
    with pytest.raises(kg.KernelError, match="too large"):
        evaluate(kg.grad(kg.grad(lookup)), constant([11.0])).numpy()


def test_a_rule_is_checked_for_bounds():
    table = constant([1.0])
    f = kg.func(lambda x: x)
    f.defjvp(lambda x, dx: table[int(x)] * dx)
    with pytest.raises(kg.BoundsError, match="table"):
        evaluate(kg.grad(f), constant([1e6])).numpy()
    with pytest.raises(kg.BoundsError, match="table"), kg.FwdMode(param=(x := constant([1e6]))):
        evaluate(f, x).numpy()


def test_what_has_no_gradient():
    log = doubles(1)

    def writes(x):
        if x > 0:
            log[0] += x  # <- writes
        return x

    def draws(x):
        return x * kg.random()  # <- draws

    def twiddles(x):
        return kg.bit_cast(kg.bit_cast(x, kg.i64) >> 1, kg.f64)  # <- twiddles

    def pair(x):
        return x, x

    def whole(x):
        return int(x)

    def recursive(x):
        return slope(x)  # <- recursive

    def vector(x):
        return kg.grad(kg.normalize)(kg.vec2(x)).x  # <- vector

    def integer(x):
        return kg.grad(pair)(1)  # <- integer

    def array(x):
        return kg.grad(pair)(log)  # <- array

    def beyond(x):
        return kg.grad(pair, 1)(x)  # <- beyond

    def starred(x):
        return kg.grad(kg.sin, 1)(x)  # <- starred

    def number(x):
        return kg.grad(x)  # <- number

    slope = kg.grad(recursive)
    for f, error, message in [
        (writes, kg.CompileError, "writes to an array"),
        (draws, kg.CompileError, "draws a random number"),
        (twiddles, kg.GradientError, "defjvp"),
        (recursive, kg.CompileError, "is recursive"),
        (vector, kg.CompileError, "returns one float, but normalize.. returns a vec2"),
        (integer, kg.CompileError, "argument `x` of pair.., which is an int and holds no floats"),
        (array, kg.CompileError, "by an array"),
        (beyond, kg.CompileError, r"argnums=1 is out of range for pair\(x\)"),
        (starred, kg.CompileError, "out of range"),
        (number, kg.CompileError, "takes a @kg.func"),
    ]:
        with pytest.raises(error, match=message) as raised:
            evaluate(kg.grad(f), constant([1.0]))
        assert (raised.value.filename, raised.value.lineno) == (__file__, marked_line(f.__name__))
    for f in (pair, whole):
        with pytest.raises(kg.CompileError, match="returns one float"):
            evaluate(kg.grad(f), constant([1.0]))


@pytest.mark.cpu_only
def test_bad_arguments():
    f = kg.func(lambda x, y: x * y)
    for argnums in (2, -3, (0, 2), (0, 0), (1, -1)):
        with pytest.raises(ValueError, match="argnums"):
            kg.grad(f, argnums)
    for argnums in (0.0, "x", None, True, (), (0, "y")):
        with pytest.raises(TypeError, match="argnums"):
            kg.grad(f, argnums)
    with pytest.raises(ValueError, match=r"argnums=1 is out of range for energy\(p\)"):
        kg.grad(Spring().energy, 1)
    for other in (apply, 1.0, Spring):
        with pytest.raises(TypeError, match=r"takes a @kg\.func"):
            kg.grad(other)


# Recompiling


def test_a_launch_follows_the_function():
    x, gain = constant([2.0]), 3.0
    square, cube = kg.func(lambda x: gain * x * x), kg.func(lambda x: x**3)
    results = [evaluate(kg.grad(f), x).item() for f in (square, cube, kg.grad(square), kg.exp, kg.log)]
    assert_close(results, [12, 12, 6, math.exp(2), 0.5], 1e-14)
    gain = 5.0
    assert evaluate(kg.grad(square), x).item() == 20
    slope = kg.grad(cube)
    cube.defjvp(lambda x, dx: -dx)
    assert evaluate(slope, x).item() == -1


SCRIPT = """
import logging
import kerngrad as kg

logging.basicConfig(level=logging.INFO)

@kg.func
def f(x):
    return {}

bend = kg.grad(kg.grad(f))

@kg.kernel
def both(out):
    out[()] = kg.grad(f)(2.0) + 100 * bend(2.0)

out = kg.zeros(())
both[1](out)
print(out.item())
"""


@pytest.mark.cpu_only
def test_the_disk_cache_follows_the_function(tmp_path):
    def run(body):
        (tmp_path / "script.py").write_text(SCRIPT.format(body))
        environment = {**os.environ, "KERNGRAD_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, str(tmp_path / "script.py")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return float(done.stdout), "both" in done.stderr

    assert [run("x * x"), run("x * x"), run("x**3")] == [(204, True), (204, False), (1212, True)]
