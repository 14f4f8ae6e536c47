"""Switching derivatives on and off, and `kg.CustomOp`."""

import collections
import dataclasses

import numpy as np
import pytest
from differences import assert_close, constant, doubles, parameter

import kerngrad as kg


@kg.kernel
def multiply(a, b, out):
    i = kg.tid()
    out[i] = a[i] * b[i]


@kg.kernel
def add_product(a, b, out):
    i = kg.tid()
    out[i] += a[i] * b[i]


@pytest.fixture(params=["reverse", "checkpointed", "forward"])
def slope(request):
    """The derivative of `program(x)`, element by element, at x = [2, 3]."""

    def measure(program):
        x = parameter([2.0, 3.0])
        if request.param == "forward":
            with kg.FwdMode(param=x, seed=[1, 1]):
                result = program(x)
            return result.dual.numpy().tolist()
        with kg.Tape(checkpoint=request.param == "checkpointed") as tape:
            result = program(x)
        tape.backward(grads={result: [1, 1]})
        return x.grad.numpy().tolist()

    return measure


def test_no_grad_overwrites_with_constants_and_adds_them(slope):
    def program(x):
        kept, lost, copied = x.copy(), x.copy(), x.copy()
        with kg.no_grad():
            add_product[2](x, x, kept)
            multiply[2](lost, x, lost)
            copied[:1] = x[:1]
        add_product[2](lost, copied, kept)
        return kept

    assert slope(program) == [1, 1 + 9]


def test_a_suspended_array_is_read_as_a_constant_and_resumes(slope):
    def program(x):
        y, out = x.copy(), doubles(2)
        kg.suspend_grad([y[:1]])
        assert kg.grad_suspended(y) and not kg.grad_enabled(y)
        add_product[2](x, y, out)
        add_product[2](y.copy(), y, out)
        kg.resume_grad(y)
        assert kg.grad_enabled(y) and not kg.grad_suspended(y)
        add_product[2](y, y, out)
        return out

    assert slope(program) == [2 + 4, 3 + 6]


def test_disabling_affects_only_later_launches(slope):
    def program(x):
        y, out = x.copy(), doubles(2)
        add_product[2](x, y, out)
        kg.disable_grad(x)
        add_product[2](x, y, out)
        kg.disable_grad(y)
        add_product[2](y, y, out)
        return out

    assert slope(program) == [4 + 2, 6 + 3]


@kg.struct
class Bundle:
    values: kg.Array[kg.f64]
    count: int


@dataclasses.dataclass(frozen=True)
class Scene:
    bundle: Bundle
    rest: object


def test_structures_keep_their_form():
    pair = collections.namedtuple("Pair", "ints floats")(kg.zeros(1, int), kg.ones(2, kg.vec2))
    scene = Scene(Bundle(constant([1.0, 2.0]), 7), {"pair": pair, "name": "text"})
    kg.enable_grad(scene)
    assert pair.floats.requires_grad and not pair.ints.requires_grad
    kg.set_grad(scene, 2.0)
    kg.accum_grad(scene, kg.detach(scene))
    grads = kg.get_grad(scene)
    kg.zero_grad(scene)
    assert (grads.bundle.values.numpy().tolist(), grads.bundle.count) == ([3, 4], 7)
    assert (grads.rest["pair"].floats.numpy() == 3).all() and grads.rest["name"] == "text"
    assert not kg.get_dual(scene).bundle.values.numpy().any()
    with pytest.raises(ValueError, match="structure"):
        kg.set_grad(scene.rest, {"other": 1.0})


class Scaled(kg.CustomOp):
    """`factor * a * b`, and how many elements it has."""

    def eval(self, a, factor, b):
        self.a, self.factor, self.b = a, factor, b
        return kg.array(factor * a.numpy() * b.numpy()), kg.array(len(a))

    def vjp(self, g):
        return [self.factor * g.numpy() * other.numpy() for other in (self.b, self.a)]

    def jvp(self, da, db):
        return kg.array(self.factor * (da.numpy() * self.b.numpy() + db.numpy() * self.a.numpy()))


def test_a_custom_op_keeps_its_inputs_as_they_were(slope):
    def program(x):
        y, count = Scaled.apply(x, 10.0, x)
        assert count.item() == 2
        x.fill(1.0)
        with kg.no_grad():
            frozen, _ = Scaled.apply(y, 1.0, x)
        multiply[2](y, frozen, y)
        return y

    assert slope(program) == [40 * 40, 60 * 90]


def test_a_custom_op_may_run_a_tape_of_its_own():
    class Square(kg.CustomOp):
        def eval(self, x):
            self.x, self.y, x.requires_grad = x, doubles(2), True
            with kg.Tape() as self.tape:
                multiply[2](x, x, self.y)
            return self.y

        def vjp(self, g):
            self.tape.backward(grads={self.y: g})
            return self.x.grad

    x = parameter([2.0, 3.0])
    with kg.Tape() as tape:
        y = Square.apply(Square.apply(x))
    tape.backward(grads={y: [1, 1]})
    assert_close(x.grad, [32, 108])


def test_missing_and_wrong_rules():
    class Bare(kg.CustomOp):
        def eval(self, x):
            return x

    class Short(Bare):
        def vjp(self, g):
            return np.zeros(1)

    x = parameter([2.0, 3.0])
    for op, complaint in ((Bare, "no rule for reverse mode"), (Short, "returned a ndarray")):
        with kg.Tape() as tape:
            y = op.apply(x)
        with pytest.raises(kg.GradientError, match=complaint) as caught:
            tape.backward(grads={y: [1, 1]})
        assert caught.value.filename == __file__
    with kg.FwdMode(param=x):
        Bare.apply(doubles(1))
        with pytest.raises(kg.GradientError, match="no rule for forward mode"):
            Bare.apply(x)
    with pytest.raises(kg.GradientError, match="no second derivative"):
        kg.hvp(lambda x: Scaled.apply(x, 1.0, x)[0][0], [x], [[1, 1]])


def test_forward_mode_refuses_an_op_without_a_rule_before_it_runs():
    class Loud(kg.CustomOp):
        def eval(self, x):
            pytest.fail("eval ran")

    x = kg.ones(1)
    with kg.FwdMode(param=x), pytest.raises(kg.GradientError, match="no rule for forward mode"):
        Loud.apply(x)


def test_a_dual_can_be_assigned_to_its_own_array_in_the_block():
    x = kg.array([3.0])
    with kg.FwdMode(param=x):
        y = x * x
        y.assign(y.dual)
    assert y.item() == 6
