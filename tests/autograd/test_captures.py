"""What a `CustomOp` captures. `test_framework_captures.py` tests that for `torch_op` and `jax_op`."""

import numpy as np
import pytest

import kerngrad as kg

X = np.array([1.0, 2.0, 3.0])
both_modes = pytest.mark.parametrize("mode", ["reverse", "forward"])


def slopes(f, mode="reverse"):
    """The slope of the sum of `f`, along a direction whose digits tell the elements apart."""
    x, direction = kg.array(X, requires_grad=True), [1, 100, 10000]
    with kg.FwdMode(param=x, seed=direction) if mode == "forward" else kg.Tape() as block:
        loss = kg.sum(f(x))
    if mode == "forward":
        return loss.dual.item()
    block.backward(loss)
    return x.grad.numpy() @ direction


def doubling(evaluate):
    class Double(kg.CustomOp):
        def eval(self, x):
            return evaluate(x)

        def vjp(self, g):
            return 2 * g

        jvp = vjp

    return Double.apply


@kg.kernel
def interior(x, out):
    i = kg.tid()
    if i > 0:
        out[i] = x[i]


@kg.kernel
def where_large(x, out):
    i = kg.tid()
    if x[i] > 1.5:
        out[i] = x[i]


@both_modes
@pytest.mark.parametrize(
    "use",
    [lambda x, w: x + w, lambda x, w: w, lambda x, w: x + np.asarray(w), lambda x, w: x * float(w[0])],
    ids=["launch", "result", "numpy", "float"],
)
def test_a_captured_live_array_is_refused(use, mode):
    for live in (lambda x: x, lambda x: x * 1):
        with pytest.raises(kg.GradientError) as raised:
            slopes(lambda x, live=live: doubling(lambda a, w=live(x): use(a, w))(kg.array(X)), mode)  # noqa: B008
        assert raised.value.filename in (__file__, None)


@both_modes
def test_constants_may_be_captured(mode):
    def f(x):
        def evaluate(a):
            with kg.no_grad():
                frozen = x * 1
            return 2 * a + (kg.detach(x) - x.numpy()) + (frozen - table) + kg.zeros_like(x)

        return doubling(evaluate)(x)

    table = kg.array(X)
    assert slopes(f, mode) == 20202


def test_outside_a_block_a_parameter_may_be_captured():
    w = kg.array(X, requires_grad=True)
    assert doubling(lambda a: a + w)(w).numpy().tolist() == [2, 4, 6]


@both_modes
def test_state_is_refused_when_the_next_call_or_the_block_reads_it(mode):
    def accumulate(a):
        state.assign(state + a)
        return 2 * a

    state, op = kg.zeros(3, kg.f64), doubling(accumulate)
    assert [slopes(op, mode) for _ in range(2)] == [20202] * 2  # A new block starts from constants.
    with pytest.raises(kg.GradientError, match="left a derivative") as raised:
        slopes(lambda x: op(op(x)), mode)
    assert raised.value.filename == __file__
    with pytest.raises(kg.GradientError, match="only its results"):
        slopes(lambda x: op(x) + state, mode)


def test_an_argument_that_is_kept_for_the_next_call_is_state_too():
    kept = []
    op = doubling(lambda a: kept.append(a) or a + kept[0])
    with pytest.raises(kg.GradientError, match="left a derivative"):
        slopes(lambda x: op(op(x)))


def test_overwriting_a_live_array_is_refused_when_the_block_reads_it():
    def f(x):
        y = x * 1
        return doubling(lambda a: y[:1].fill(0) or 2 * a)(x) + y

    with pytest.raises(kg.GradientError, match="only its results"):
        slopes(f)


@both_modes
def test_scratch_space_is_no_state(mode):
    def evaluate(a):
        interior[3](a, scratch)  # Its first element stays a constant.
        other.assign(a)
        return 2 * other + 0 * scratch

    scratch, other, op = kg.zeros(3, kg.f64), kg.zeros(3, kg.f64), doubling(evaluate)
    assert slopes(lambda x: op(op(op(x))), mode) == 8 * 10101


@both_modes
def test_the_block_may_use_the_same_scratch_space(mode):
    @kg.kernel
    def triple(x, out):
        out[kg.tid()] = 3 * x[kg.tid()]

    def f(x, threads):
        for _ in range(2):
            triple[threads](op(x), scratch)
            x = scratch.copy()
        return x

    scratch = kg.zeros(3, kg.f64)
    op = doubling(lambda a: scratch.assign(a) or 2 * scratch)
    assert slopes(lambda x: f(x, 3), mode) == 36 * 10101
    with pytest.raises(kg.GradientError, match="only its results"):
        slopes(lambda x: f(x, 2), mode)


def test_a_store_that_depends_on_data_overwrites_only_what_it_does():
    def evaluate(a):
        where_large[3](a, scratch)
        return a + scratch

    scratch, op = kg.zeros(3, kg.f64), doubling(evaluate)
    assert slopes(lambda x: op(op(x + 1))) == 4 * 10101
    with pytest.raises(kg.GradientError, match="left a derivative"):
        slopes(lambda x: op(x + 1) + op(x))


@pytest.mark.parametrize("make", [np.zeros, lambda n: kg.zeros(n, kg.f64)], ids=["numpy", "kg"])
def test_a_rule_sees_a_kept_array_as_eval_did(make):
    class Scale(kg.CustomOp):
        def eval(self, x):
            self.factors = factors
            return x * factors

        def vjp(self, g):
            return g * self.factors

    def f(x):
        for factor in (2.0, 3.0):
            factors[...] = factor
            x = Scale.apply(x)
        return x

    factors = make(3)
    assert slopes(f) == 6 * 10101
