"""NumPy's functions, swizzles, optional arrays, global totals, and operators of structs in f64."""

import math
import typing

import numpy as np
import pytest
from differences import assert_close, constant, doubles, parameter
from like_python import check

import kerngrad as kg


def scalars(x, n):
    total = np.sin(x) * np.arccos(x / 2) + np.hypot(x, n) + np.arcsinh(x) + np.logaddexp(x, 1) + np.square(x)
    total += np.clip(x, 0.25, 1) + np.clip(x, None, 0.5) + np.where(np.greater(x, 0.5), x, -x) + np.sign(x)
    total += (
        np.floor(3 * x) + np.round(x + 0.01, 1) * x + np.mod(x, 0.4) + np.power(x, 3) + np.deg2rad(x) * np.e
    )
    total += np.fmax(np.nan, x) + np.minimum(x, 0.4) + np.logical_and(n, x > 0.5) + np.floor_divide(n, 2)
    return total + np.reciprocal(np.float64(x)) + np.negative(x) + np.add(x > 0, n > 0) + np.isfinite(x)


def vectors(x, n):
    v, w = kg.vec3(x, n, 1.0), kg.vec3(1.0, x * x, 2.0)
    total = np.dot(v, w) + np.linalg.norm(np.cross(v, w)) + np.sum(np.tanh(v)) + np.max(w) * np.mean(v)
    return total + x * np.argmax(v) + np.argmin(w)


def swizzles(x, n):
    v = kg.vec4(x, n, x * x, 2.0)
    v.zx = v.xz
    v.yw += kg.vec2(x, 1.0)
    return kg.dot(v.xyz, v.wwx) * v.zyx.xy.y + kg.quat(x, 1.0, n, 3.0).xyz[2]


def items_of_a_large_vector(x, n):
    v, total, kept = kg.vector(17, kg.f64)([x + k for k in range(17)]), 0.0, ()
    for k, (p, q) in enumerate(zip(v, reversed(v))):  # noqa: B905
        if kg.static(k % 2):  # Each of these lines needs the loop unrolled.
            total += (math.sin, math.cos, abs)[k % 3](p)
        kept += (q,)
    return total + kept[3] * math.prod(v / 8) + (x + 2 in v) + 2 * (x + n + 0.5 in v)


@pytest.mark.parametrize("f", [scalars, vectors, swizzles, items_of_a_large_vector])
def test_it_means_what_it_means_in_python(f):
    check(f)


def test_adding_to_a_swizzle_of_an_element_is_safe_when_threads_collide():
    @kg.kernel
    def gather(v: kg.Array[kg.vec3], total: kg.Array[kg.vec3]):
        total[0].zx += v[kg.tid()].xy

    with kg.Tape() as tape:
        gather[5000](v := parameter([[1, 2, 3]] * 5000, kg.vec3d), total := kg.zeros(1, kg.vec3d))
    tape.backward(grads={total: constant([[1, 2, 3]], kg.vec3d)})
    assert total.numpy().tolist() == [[10000, 0, 5000]] and (v.grad.numpy() == [3, 1, 0]).all()


def test_a_write_to_a_swizzle_of_an_argument_may_be_lost():
    def flatten(v):
        v.xy = kg.vec2()

    with pytest.raises(kg.CompileError, match="write is lost"):
        kg.kernel(lambda: flatten(kg.vec3()))[1]()


TOTAL = None


def test_adding_to_a_global_array(monkeypatch):
    def add(value):
        TOTAL += value  # noqa: F823, F841

    @kg.kernel
    def squares(x: kg.Array[float]):
        add(x[kg.tid()] ** 2)
        TOTAL -= 1.0  # noqa: F823, F841

    for _ in range(2):
        monkeypatch.setitem(globals(), "TOTAL", total := doubles())
        x = parameter([1, 2, 3])
        with kg.Tape(loss=total):
            squares[3](x)
        assert total.item() == 11 and x.grad.numpy().tolist() == [2, 4, 6]


def test_a_variable_of_the_enclosing_function_needs_nonlocal():
    total = kg.zeros(())

    @kg.kernel
    def without():
        total += 1.0  # noqa: F823, F841

    @kg.kernel
    def declared():
        nonlocal total
        total += 1.0

    declared[4]()
    assert total.item() == 4
    with pytest.raises(kg.CompileError, match="nonlocal total"):
        without[1]()


@pytest.mark.parametrize(
    "annotation",
    [kg.Array[float] | None, None | kg.Array[float], typing.Optional[kg.Array[float]], kg.Array | None],  # noqa: UP045
)
def test_an_optional_array(annotation):
    @kg.struct
    class Options:
        bias: annotation

    def weight(w: annotation, i):
        return 1.0 if w is None else w[i]

    @kg.kernel
    def weigh(w: annotation, options: Options, y: kg.Array[float]):
        y[0] = weight(w, 0) + weight(options.bias, 1) * weight(Options().bias, 2)

    w, y = constant([2, 5]), doubles(1)
    for given, options, expected in ((None, Options(), 2), (w, Options(), 3), (w, Options(w), 7)):
        weigh[1](given, options, y)
        assert y.item() == expected
    with pytest.raises(TypeError, match=r"`w` must be a kg.Array.* \| None, not a float"):
        weigh[1](1.0, Options(), y)


@kg.struct
class Complex:
    re: float
    im: float

    @kg.func
    def __mul__(self, other: "Complex") -> "Complex":
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __add__(self, other):
        return Complex(self.re + other.re, self.im + other.im)

    def __neg__(self):
        return Complex(-self.re, -self.im)

    def __rmul__(self, scale: float):
        return Complex(scale * self.re, scale * self.im)


def test_operators_of_a_struct_work_in_f64():
    @kg.kernel
    def formula(z: kg.Array[Complex], c: Complex, out: kg.Array[Complex]):
        i = kg.tid()
        out[i] = z[i] * z[i] + 0.1 * -c
        out[i] *= z[i]

    wide, z, c = Complex.astype(kg.f64), 1 / 3 + 1j / 7, 1 / 9 + 1j / 11
    given = kg.array([wide(z.real, z.imag)], wide)
    formula[1](given, Complex(c.real, c.imag), out := kg.zeros(1, wide))
    on_arrays = (given * given + 0.1 * -kg.array([wide(c.real, c.imag)], wide)) * given
    on_values = (given[0].item() * given[0].item() + 0.1 * -wide(c.real, c.imag)) * given[0].item()
    expected = (z * z - 0.1 * c) * z
    for result in (out[0].item(), on_arrays[0].item(), on_values):
        assert_close([result.re, result.im], [expected.real, expected.imag], 1e-14)
