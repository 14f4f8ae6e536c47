"""Second and higher derivatives of a `torch_op` and a `jax_op`, alone and in batches."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from simulations import with_noise
from torch.autograd import forward_ad

import kerngrad as kg

pytestmark = pytest.mark.cpu_only


@kg.kernel
def raise_in_place(x: kg.Array[float], k: kg.Array[float]):
    i = kg.tid()
    x[i] = k[()] * k[()] * x[i] * x[i] * x[i] * x[i]


def quartic(x, k):
    """k² x⁴."""
    raise_in_place[len(x)](x, k)
    return x


def noisy_quartic(x, k):
    return with_noise(quartic(x, k))


class Square(kg.CustomOp):
    """It has only a rule for reverse mode, which reads what `eval` kept."""

    def eval(self, x):
        self.x = x
        return x * x

    def vjp(self, seed):
        return 2 * self.x * seed


POINT, K = np.array([1.0, 2.0], np.float32), np.array(3.0, np.float32)
BATCH = np.array([[1.0, 2.0], [0.5, -1.0], [3.0, 0.0]], np.float32)
TORCH = types.SimpleNamespace(
    op=kg.torch_op, array=torch.tensor, **{n: getattr(torch.func, n) for n in ("jacfwd", "jacrev", "vmap")}
)
JAX = types.SimpleNamespace(
    op=kg.jax_op, array=jnp.array, jacfwd=jax.jacfwd, jacrev=jax.jacrev, vmap=jax.vmap
)
each_framework = pytest.mark.parametrize("framework", [TORCH, JAX], ids=["torch", "jax"])
MODES = ("jacfwd", "jacrev")


def close(found, expected):
    found = found.detach() if isinstance(found, torch.Tensor) else found
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def leaf(data):
    return torch.tensor(data, requires_grad=True)


@each_framework
@pytest.mark.parametrize("outer, inner", list(itertools.product(MODES, repeat=2)))
def test_any_two_modes(framework, outer, inner):
    op, x, k = framework.op(quartic), framework.array(POINT), framework.array(K)
    gradient = getattr(framework, inner)(lambda x, k: op(x, k).sum())
    by_x, by_k = getattr(framework, outer)(gradient, (0, 1))(x, k)
    close(by_x, np.diag(12 * K**2 * POINT**2))
    close(by_k, 8 * K * POINT**3)


@each_framework
@pytest.mark.parametrize("modes", [MODES[:1] * 3, ("jacrev", "jacfwd", "jacrev")], ids="-".join)
def test_three_modes(framework, modes):
    op, k = framework.op(quartic), framework.array(K)
    third = functools.reduce(lambda f, mode: getattr(framework, mode)(f), modes, lambda x: op(x, k)[0])
    close(third(framework.array(POINT[1:])).reshape(()), 24 * K**2 * 2)


@each_framework
def test_batches_inside_and_outside_derivatives(framework):
    op, xs, k = framework.op(quartic), framework.array(BATCH), framework.array(K)
    hessian = framework.jacfwd(framework.jacrev(lambda x: op(x, k).sum()))
    close(framework.vmap(hessian)(xs), [np.diag(row) for row in 12 * K**2 * BATCH**2])
    shared = framework.jacrev(framework.jacrev(lambda k: framework.vmap(op, (0, None))(xs, k).sum()))
    close(shared(k), 2 * (BATCH**4).sum())
    # Each slice has its own gradient by a shared argument, over two batches that map different ones.
    by_k = framework.jacrev(lambda x, k: op(x, k).sum(), 1)
    table = framework.vmap(framework.vmap(by_k, (0, None)), (None, 0))(xs, framework.array(POINT))
    close(table, np.outer(2 * POINT, (BATCH**4).sum(1)))


@each_framework
@pytest.mark.parametrize("outer, inner", [("jacfwd", "jacrev"), ("jacrev", "jacrev"), ("jacrev", "jacfwd")])
def test_a_second_derivative_sees_the_draws_of_the_value(framework, outer, inner):
    op, x, k = framework.op(noisy_quartic), framework.array(POINT), framework.array(K)
    kg.seed(2)
    value = np.asarray(op(x, k))
    kg.seed(2)
    hessian = getattr(framework, outer)(getattr(framework, inner)(lambda x: op(x, k).sum()))(x)
    close(hessian, np.diag(12 * value / POINT**2))


@each_framework
@pytest.mark.parametrize("checkpoint", [False, True])
def test_through_a_custom_op(framework, checkpoint):
    op = framework.op(lambda x: Square.apply(x * x), checkpoint=checkpoint)
    hessian = framework.jacrev(framework.jacrev(lambda x: op(x).sum()))
    close(hessian(framework.array(POINT)), np.diag(12 * POINT**2))


@each_framework
def test_an_empty_batch(framework):
    gradient = framework.jacrev(lambda x: framework.op(quartic)(x, framework.array(K)).sum())
    assert framework.vmap(gradient)(framework.array(BATCH[:0])).shape == (0, 2)


# PyTorch


@pytest.mark.parametrize("checkpoint", [False, True])
def test_gradgradcheck(checkpoint):
    op, inputs = kg.torch_op(quartic, checkpoint=checkpoint), (leaf(POINT.astype(float)), leaf(np.array(0.7)))
    assert torch.autograd.gradgradcheck(op, inputs, check_fwd_over_rev=True, check_batched_grad=True)


def test_backward_to_the_fourth_order():
    x = leaf(POINT)
    y = kg.torch_op(quartic)(x, torch.tensor(K))
    for expected in (4 * POINT**3, 12 * POINT**2, 24 * POINT, [24, 24]):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        close(y / 9, expected)


def test_a_gradient_of_duals_has_a_tangent():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(leaf(POINT), torch.ones(2))
        (gradient,) = torch.autograd.grad(kg.torch_op(quartic)(x, torch.tensor(K)).sum(), x)
        close(forward_ad.unpack_dual(gradient).tangent, 12 * K**2 * POINT**2)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorized_hessian(strategy):
    hessian = torch.autograd.functional.hessian(
        lambda x: kg.torch_op(quartic)(x, torch.tensor(K)).sum(),
        torch.tensor(POINT),
        vectorize=True,
        outer_jacobian_strategy=strategy,
    )
    close(hessian, np.diag(12 * K**2 * POINT**2))


def test_a_result_that_only_an_outer_derivative_reaches():
    op = kg.torch_op(lambda x, k: (x * x, k * k))

    def inner(k):
        return torch.func.grad(lambda x: torch.mul(*op(x, k)))(torch.tensor(1.0))  # 2 k²

    assert torch.func.grad(inner)(torch.tensor(3.0)) == 12


def test_a_gradient_runs_the_function_once_and_a_penalty_twice():
    runs = []
    op = kg.torch_op(lambda x: runs.append(None) or x * x * x)
    op(x := leaf(POINT)).sum().backward()
    torch.func.grad(lambda x: op(x).sum())(x)
    assert len(runs) == 2
    torch.autograd.grad(op(x).sum(), x, create_graph=True)[0].square().sum().backward()
    assert len(runs) == 4


@pytest.mark.parametrize("reads_on_the_host", [False, True])
@pytest.mark.parametrize("what", ["attribute", "array", "numpy", "harmless"])
def test_a_change_before_a_second_derivative_is_refused(what, reads_on_the_host):
    model = types.SimpleNamespace(gain=1.0, table=kg.ones(2), data=np.ones(2, np.float32), steps=0)

    def f(x):
        assert not reads_on_the_host or x.numpy().min() > 0
        return x * x * x * model.gain * model.table * kg.asarray(model.data)

    y = kg.torch_op(f)(x := leaf(POINT))
    {
        "attribute": lambda: setattr(model, "gain", 2.0),
        "array": lambda: model.table.fill(2),
        "numpy": lambda: model.data.fill(2),
        "harmless": lambda: setattr(model, "steps", 1),
    }[what]()
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    close(gradient, 3 * POINT**2)
    if what == "harmless":
        close(torch.autograd.grad(gradient.sum(), x)[0], 6 * POINT)
    else:
        with pytest.raises(kg.GradientError, match="has changed") as raised:
            gradient.sum().backward()
        assert raised.value.filename == __file__


def test_a_variable_keeps_its_value_for_a_second_derivative():
    x = y = leaf(POINT)
    for k in (2.0, 3.0):
        y = kg.torch_op(lambda a: a * a * k)(y)  # noqa: B023
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    close(torch.autograd.grad(gradient.sum(), x)[0], 144 * POINT**2)


def test_the_slices_of_a_jacobian_inside_a_batch_see_its_draws():
    op, k = kg.torch_op(noisy_quartic), torch.tensor(K)
    jacobians, values = torch.vmap(torch.func.jacrev(lambda x: (op(x, k),) * 2, has_aux=True))(
        torch.ones(3, 2)
    )
    close(jacobians, 4 * torch.diag_embed(values))
    assert len(values.unique()) == 6


# JAX


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_hessian_through_scan_with_seeded_draws(checkpoint):
    def step(x, seed):
        kg.seed(seed)
        return noisy_quartic(x, kg.ones(()))

    def walk(x):  # c x¹⁶
        op = jax.checkpoint(kg.jax_op(step, checkpoint=checkpoint))
        return jax.lax.scan(lambda x, seed: (op(x, seed), None), x, jnp.arange(2))[0][0]

    x = jnp.ones(1)
    close(jax.jit(jax.hessian(walk))(x), [[240 * walk(x)]])


def test_a_pullback_is_differentiated_and_transposed():
    _, pullback = jax.vjp(lambda x: kg.jax_op(quartic)(x, K), POINT)
    slopes = 4 * K**2 * POINT**3
    close(jax.jacfwd(pullback)(POINT)[0], np.diag(slopes))
    close(jax.linear_transpose(pullback, POINT)((np.ones(2, np.float32),))[0], slopes)


@each_framework
def test_a_custom_op_with_only_a_vjp_has_a_hessian_when_its_value_is_used(framework):
    square = framework.op(Square.apply)
    hessian = framework.jacfwd(framework.jacrev(lambda x: (square(x) ** 2).sum()))(framework.array(POINT))
    assert hessian.tolist() == np.diag(12 * POINT**2).tolist()
