"""What a `torch_op` or a `jax_op` captures: parameters, state, scratch space, and values that change."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import kerngrad as kg

pytestmark = pytest.mark.cpu_only

REFUSALS = kg.Error, jax.errors.JaxRuntimeError, ValueError  # JAX raises the last after the first call
GAIN = 2.0


def by_torch(f, calls):
    x = y = torch.tensor([1.0, 2.0], requires_grad=True)
    for _ in range(calls):
        y = kg.torch_op(f)(y)
    return torch.autograd.grad(y.sum(), x)[0].tolist()


def by_torch_forward(f, calls):
    def chain(y):
        for _ in range(calls):
            y = kg.torch_op(f)(y)
        return y

    return torch.func.jvp(chain, (torch.tensor([1.0, 2.0]),), (torch.ones(2),))[1].tolist()


def by_jax(f, calls, wrap=lambda f: f):
    def chain(y):
        for _ in range(calls):
            y = kg.jax_op(f)(y)
        return y.sum()

    return wrap(jax.grad(chain))(jnp.array([1.0, 2.0])).tolist()


def by_jit(f, calls):
    return by_jax(f, calls, jax.jit)


each_way = pytest.mark.parametrize("gradient", [by_torch, by_torch_forward, by_jax, by_jit])


@each_way
def test_a_captured_parameter_is_refused_unless_it_is_detached(gradient):
    w = kg.full(2, 3.0, requires_grad=True)

    @kg.kernel
    def scale(a):
        a[kg.tid()] *= w[0]

    for f in (lambda a: a * w, lambda a: scale[2](a) or a):
        with pytest.raises(REFUSALS, match=r"(?s)is a parameter.*test_framework_captures"):
            gradient(f, 1)
    for f in (lambda a: a * kg.detach(w), lambda a: a * w.numpy()):
        assert gradient(f, 1) == [3, 3]
    assert gradient(lambda a: kg.map(lambda v: v * kg.detach(w[0]), a), 1) == [3, 3]


def test_a_captured_tensor_with_a_derivative_is_refused():
    p = torch.nn.Parameter(torch.full((2,), 3.0))
    for read in (kg.array, kg.asarray, lambda t: kg.asarray(t * 1), lambda t: float(t[0])):
        with pytest.raises(kg.GradientError, match="captured tensor") as raised:
            by_torch(lambda a, read=read: a * read(p), 1)
        assert raised.value.filename == __file__
        assert by_torch(lambda a, read=read: a * read(p.detach()), 1) == [3, 3]
    with forward_ad.dual_level(), pytest.raises(kg.GradientError, match="captured tensor"):
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        kg.torch_op(lambda a: a * kg.asarray(dual))(torch.ones(2))


def test_a_parameter_may_be_captured_where_nothing_is_differentiated():
    w = kg.full(2, 3.0, requires_grad=True)
    assert jax.jit(kg.jax_op(lambda a: a * w))(jnp.ones(2)).tolist() == [3, 3]
    with torch.no_grad():
        assert kg.torch_op(lambda a: a * w)(torch.ones(2)).tolist() == [3, 3]
        with kg.Tape(), pytest.raises(kg.GradientError, match="is a parameter"):
            kg.torch_op(lambda a: a * w)(torch.ones(2))


@each_way
@pytest.mark.parametrize("how", ["in place", "rebound", "argument"])
def test_state_is_refused(gradient, how):
    held = types.SimpleNamespace(state=kg.zeros(2))

    def step(a):
        total = held.state + (a - kg.detach(a))  # The state's value never changes.
        if how == "in place":
            held.state.assign(total)
        else:
            held.state = total if how == "rebound" else a
        return total + a

    with pytest.raises(REFUSALS, match=r"an earlier call|has changed"):
        gradient(step, 3)


@pytest.mark.parametrize("read", [lambda a, state: state, lambda a, state: a * state])
def test_state_is_refused_though_jit_would_drop_the_call_that_writes_it(read):
    state = kg.zeros(2)
    store, load = kg.jax_op(lambda a: state.assign(2 * a) or a), kg.jax_op(lambda a: read(a, state))

    def loss(x):
        store(x)
        return load(x).sum()

    with pytest.raises(kg.GradientError, match="an earlier call"):
        jax.jit(jax.grad(loss))(jnp.ones(2))
    jax.jit(store)(jnp.ones(2)).block_until_ready()  # Once it has run, the state is a constant.
    assert jax.jit(load)(jnp.ones(2)).tolist() == [2, 2]


def test_state_that_is_reset_is_a_constant():
    state = kg.zeros(2)
    for reset in (lambda: None, lambda: state.fill(0), lambda: [state[k].fill(0) for k in (0, 1)]):
        reset()
        assert by_torch(lambda a: state.__iadd__(a) * 2, 1) == [2, 2]


@kg.kernel
def clear_below(values, count):
    if kg.tid() < count[0]:
        values[kg.tid()] = 0.0


@kg.kernel
def clear_aloud(values):
    print("clearing")
    values[kg.tid()] = 0.0


def halve_without_a_derivative(state):
    with kg.no_grad():
        state *= 0.5


BETWEEN_CALLS = {  # What the next call reads, and whether that has a derivative by the first call's argument.
    "updated": (lambda state: state.__imul__(0.5), True),
    "computed": (lambda state: kg.sin(state * 2), True),
    "copied": (lambda state: state.copy(), True),
    "partly cleared": (lambda state: clear_below[2](state, kg.array([1])) or state, True),
    "cleared": (lambda state: clear_below[2](state, kg.array([2])) or state, False),
    "cleared aloud": (lambda state: clear_aloud[2](state) or state, False),
    "detached": (kg.detach, False),
    "under no_grad": (lambda state: halve_without_a_derivative(state) or state, False),
    "compared": (lambda state: kg.where(state > 1, 1.0, 0.0), False),
}


@pytest.mark.parametrize("name", BETWEEN_CALLS)
def test_state_is_followed_between_calls(name):
    change, has_derivative = BETWEEN_CALLS[name]
    state = kg.zeros(2)

    def gradient():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        y = kg.torch_op(lambda a: state.assign(a) or 3 * a)(x)
        kept = change(state)
        return torch.autograd.grad(kg.torch_op(lambda a: a + kept)(y).sum(), x)[0].tolist()

    for _ in range(3):  # Launches that repeat take a shorter way.
        if has_derivative:
            with pytest.raises(kg.GradientError, match="left a derivative"):
                gradient()
        else:
            assert gradient() == [3, 3]


@kg.kernel
def advance(rows, t: int):
    i = kg.tid()
    if i < rows.shape[1]:
        rows[t + 1, i] = 2 * rows[t, i]


@kg.kernel
def through(a, scratch):
    i = kg.tid()
    if a[i] > 1.5:
        scratch[i] = 3 * a[i]
    else:
        scratch[i] = 5 * a[i]
    for _ in range(len(a) - 2):
        scratch[i] += a[i]


@each_way
def test_scratch_space_is_no_state(gradient):
    rows, scratch, total = kg.zeros((3, 2)), kg.zeros(4), kg.zeros(2)

    def f(a):
        rows[0] = a
        for t in range(2):
            advance[8](rows, t)
        through[2](rows[2], scratch)
        total.fill(0)
        return total.__iadd__(scratch[:2])

    assert gradient(f, 3) == [12**3] * 2


class Model:
    def __init__(self):
        self.gain, self.options, self.steps = 2.0, {"gain": 1.0}, 0
        self.table, self.data = kg.ones(2), np.ones(2, np.float32)

    def __call__(self, a):
        return self.scaled(a) * self.options["gain"] * self.table * self.data

    def scaled(self, a):
        return a * self.gain * GAIN


CHANGES = {
    "self.gain": lambda model, _: setattr(model, "gain", 3.0),
    "self.options": lambda model, _: model.options.update(gain=3.0),
    "self.table": lambda model, _: model.table.fill(3),
    "self.data": lambda model, _: model.data.fill(3),
    "GAIN": lambda _, patch: patch.setitem(globals(), "GAIN", 3.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_a_call_and_its_run_is_refused(name, monkeypatch):
    model, x = Model(), jnp.ones(2)
    pullback = jax.vjp(kg.jax_op(model.__call__), x)[1]
    traced = jax.jit(kg.jax_op(model.__call__))
    declared = jax.jit(kg.jax_op(model.__call__, result_shapes=lambda a: a)).lower(x).compile()
    model.steps += 1
    assert traced(x).tolist() == pullback(x)[0].tolist() == [4, 4]
    CHANGES[name](model, monkeypatch)
    for run in (pullback, traced, declared):
        with pytest.raises(REFUSALS, match=f"`{name}.*` has changed"):
            jax.block_until_ready(run(x))


def in_a_loop(op):
    def run(y):
        for k in (2.0, 3.0):
            y = op(lambda a: a * k)(y)  # noqa: B023
        return y

    return run


def test_a_variable_keeps_the_value_that_it_had_at_the_call(monkeypatch):
    run, one = in_a_loop(kg.jax_op), jnp.ones(())
    assert run(one) == jax.jit(run)(one) == jax.grad(run)(one) == jax.jit(jax.grad(run))(one) == 6
    assert torch.vmap(torch.func.grad(in_a_loop(kg.torch_op)))(torch.ones(2)).tolist() == [6, 6]
    scaled = jax.jit(kg.jax_op(lambda a: a * GAIN))
    assert scaled(one) == 2
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert scaled(one) == 2


def test_a_variable_that_only_a_kernel_captures_is_refused():
    run = in_a_loop(lambda f: kg.jax_op(lambda a: kg.map(f, a)))
    with pytest.raises(kg.GradientError, match="`k` has changed"):
        jax.grad(run)(jnp.ones(()))


def test_a_constant_that_would_be_cached_without_its_launches_is_refused():
    table = functools.cache(lambda: kg.ones(2) * 3)
    for gradient in (by_jit, by_jax):
        with pytest.raises(REFUSALS, match="never computed"):
            gradient(lambda a: a * table(), 1)
    table.cache_clear()
    table()
    assert by_jit(lambda a: a * table(), 1) == [3, 3]


def test_a_change_that_makes_no_difference_is_not_refused():
    runs = []
    assert by_jit(lambda a: runs.append(1) or 2 * a, 2) == [4, 4] and len(runs) > 2


def test_a_function_that_reads_its_arguments_is_judged_by_what_it_captures():
    model = Model()
    op = jax.jit(kg.jax_op(lambda a: kg.array(a.numpy() * model.gain)))
    for value in (1.0, 2.0):
        model.steps += 1
        assert op(jnp.full(2, value)).tolist() == [2 * value] * 2
    model.gain = 3.0
    with pytest.raises(REFUSALS, match=r"`model.gain` has changed"):
        op(jnp.full(2, 1.0)).block_until_ready()
