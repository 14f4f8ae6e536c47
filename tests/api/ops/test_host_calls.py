"""Funcs with rules, and gradients, that Python calls on arrays."""

import numpy as np
import pytest
from conftest import heavy

import kerngrad as kg

X = np.array([1.0, 2.0, 3.0])
every_mode = pytest.mark.parametrize("mode", ["reverse", heavy("checkpoint"), "forward"])


def gradient(f, mode="reverse"):
    x = kg.array(X, requires_grad=True)
    if mode == "forward":
        return kg.jacobian(f, inputs=[x], mode=mode)[0, 0][0]
    with kg.Tape(checkpoint=mode == "checkpoint") as tape:
        loss = f(x)
    tape.backward(loss)
    return x.grad.numpy()


@kg.func
def rounded(a, scale=1.0):
    return kg.round(a) * scale


@rounded.defjvp
def rounded_jvp(a, scale, da, dscale):
    return da * scale + a * dscale


@kg.func
def cube(a):
    return a * a * a


@every_mode
def test_a_rule_holds_inside_another_func_and_with_keywords(mode):
    outer = kg.func(lambda x: kg.sum(rounded(scale=x[0], a=1.1 * x)))
    np.testing.assert_allclose(gradient(outer, mode), [1.1 + 6.6, 1.1, 1.1])


def test_second_derivatives_are_those_of_the_rule():
    (product,) = kg.hvp(lambda x: kg.sum(rounded(x, x)), [kg.array(X)], [np.ones(3)])
    assert product.numpy().tolist() == [2, 2, 2]


def test_a_method_with_tuples_and_a_whole_array():
    class Quantizer:
        gain = 5.0

        @kg.func
        def apply(self, pair, table: kg.Array[float]):
            return kg.floor(pair[0]) * table[1], pair[1]

        @apply.defvjp
        def apply_vjp(self, pair, table, g):
            return g[0] * self.gain, 2 * g[1]

    def f(x):
        first, second = Quantizer().apply((x, x * x), kg.array([0.0, 7.0], kg.f64))
        assert first.numpy().tolist() == [7, 14, 21]
        return kg.sum(first + second)

    np.testing.assert_allclose(gradient(f), 5 + 4 * X)


def test_structs_in_and_out_and_a_body_that_branches():
    @kg.struct
    class Mote:
        mass: float

    @kg.func
    def capped(m: Mote) -> Mote:
        return m if m.mass < 2.5 else Mote(2.5)

    capped.defjvp(lambda m, dm: Mote(3 * dm.mass))

    def f(x):
        (motes := kg.zeros(3, Mote).astype(kg.f64)).mass.assign(x)
        masses = capped(motes).mass
        assert masses.numpy().tolist() == [1, 2, 2.5]
        return kg.sum(masses)

    assert gradient(f).tolist() == [3, 3, 3]


def test_a_func_for_whole_arrays_works_unless_its_rule_would_be_lost():
    @kg.func
    def energy(x):
        return kg.sum(x * x)

    assert gradient(energy).tolist() == [2, 4, 6]
    energy.defjvp(lambda x, dx: kg.sum(dx))
    assert [energy(kg.array(X)).item() for _ in range(2)] == [14, 14]
    with pytest.raises(kg.GradientError, match="rule of `energy`") as raised:
        gradient(energy)
    assert raised.value.frames[0].filename == __file__


def test_a_sum_is_over_the_array_unless_an_annotation_asks_for_elements():
    @kg.func
    def shares(x):
        return x / kg.sum(x)

    @kg.func
    def vector_shares(v: kg.vec2):
        return v / kg.sum(v)

    for f in (shares, vector_shares):
        f.defjvp(lambda x, dx: dx)
    assert shares(kg.array([1.0, 3.0])).numpy().tolist() == [0.25, 0.75]
    assert vector_shares(kg.array([[1, 3], [2, 2]], kg.vec2)).numpy().tolist() == [[0.25, 0.75], [0.5, 0.5]]


def test_a_rule_is_not_lost_for_an_array_that_the_func_captures():
    def f(x):
        scaled = kg.func(lambda a: a * x[0])
        scaled.defjvp(lambda a, da: da)
        return scaled(2.0)

    with pytest.raises(kg.GradientError, match="reads an array that carries a derivative"):
        gradient(f)


@every_mode
def test_a_gradient_at_each_element_is_differentiable(mode):
    np.testing.assert_allclose(gradient(lambda x: kg.sum(kg.grad(cube)(x)), mode), 6 * X)


def test_a_gradient_of_a_gradient_at_one_element():
    assert gradient(lambda x: kg.grad(kg.grad(cube))(x[1])).tolist() == [0, 6, 0]


def test_a_gradient_by_several_arrays():
    by_a, by_b = kg.grad(lambda a, b: a * a * b, (0, 1))(kg.array(X), 2.0)
    assert (by_a.numpy().tolist(), by_b.numpy().tolist()) == ([4, 8, 12], [1, 4, 9])
    assert kg.grad(lambda a, b: a * b)(2.0, kg.array(X)).numpy().tolist() == [1, 2, 3]


def test_a_gradient_at_a_number_is_an_array_if_it_has_a_derivative():
    slope = kg.grad(lambda a, table: a * a * table[2])
    assert slope(2.0, kg.array(X)) == 12 and type(slope(2.0, kg.array(X))) is float
    assert gradient(lambda x: slope(2.0, x)).tolist() == [0, 0, 4]
    assert gradient(lambda x: kg.grad(lambda a: a * x[0] * x[1])(1.0)).tolist() == [2, 1, 0]
    assert gradient(lambda x: kg.sum(slope(x, x))).tolist() == [6, 6, 18]
