"""`@` of arrays of numbers, by BLAS and by the tiled kernel, against NumPy."""

import operator

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, check_program, constant, marked_line, parameter

import kerngrad as kg
from kerngrad.ops import gemm


@pytest.fixture(params=["plain", pytest.param("deterministic", marks=pytest.mark.cpu_only)])
def routine(request):
    """Has the CPU use BLAS, and then the tiled kernel, which a GPU always uses."""
    before = kg.is_deterministic()
    kg.set_deterministic(request.param == "deterministic")
    yield
    kg.set_deterministic(before)


def gradients(function, values, seed, **options):
    arrays = list(map(parameter, values))
    with kg.Tape(**options) as tape:
        result = function(*arrays)
    tape.backward(grads={result: seed})
    return result, *(array.grad for array in arrays)


@pytest.mark.parametrize("checkpoint", [False, heavy(True)])
def test_sizes_that_fill_no_whole_tile(checkpoint, routine, rng):
    a, b, g = rng.randn(2, 9, 5), rng.randn(2, 5, 11), rng.randn(2, 9, 11)
    found = gradients(operator.matmul, [a, b], g, checkpoint=checkpoint)
    for ours, expected in zip(found, [a @ b, g @ b.mT, a.mT @ g], strict=True):
        assert_close(ours, expected, 1e-13)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "shapes",
    [((3, 2, 4), (4, 2)), ((2, 4), (3, 4, 2)), ((2, 1, 2, 3), (3, 3, 2)), ((2, 0), (0, 3))],
)
def test_broadcast_batches_and_empty_axes(shapes, rng):
    check_program(operator.matmul, operator.matmul, [rng.randn(*shape) for shape in shapes])


@pytest.mark.cpu_only
def test_strided_and_aliased_operands(rng):
    def program(x):
        return x[::-1, ::2] @ x[:2] + x @ x

    check_program(program, program, [rng.randn(4, 4)])
    assert (kg.ones((0, 2)) @ kg.ones((2, 3))).shape == (0, 3)


def test_integers_and_mixed_types():
    a = np.arange(6, dtype=np.int32).reshape(2, 3)
    whole, mixed = kg.array(a) @ kg.array(a.T), kg.array(a) @ constant(a.T / 2)
    assert (whole.dtype, whole.numpy().tolist()) == (kg.i32, (a @ a.T).tolist())
    assert (mixed.dtype, mixed.numpy().tolist()) == (kg.f64, (a @ a.T / 2).tolist())


@pytest.mark.cpu_only
def test_blas_computes_tangents_and_second_derivatives(rng, monkeypatch):
    monkeypatch.delattr(gemm, "_by_tiles")
    a, b, v, w = rng.randn(4, 3, 3)
    with kg.FwdMode(param=[x := constant(a), y := constant(b)], seed=[v, w]):
        with kg.no_grad():
            frozen = x @ y
        z = x @ y + frozen
    assert_close(z.dual, v @ b + a @ w, 1e-13)
    (product,) = kg.hvp(lambda x: kg.sum((x @ x) * b), [parameter(a)], [constant(v)])
    assert_close(product, b @ v.T + v.T @ b, 1e-13)
    x = parameter(a)
    with kg.Tape() as outer:
        with kg.Tape() as inner:
            loss = kg.sum((x @ x) * b)
        slope = kg.sum(inner.gradient(loss, [x])[0] * v)
    assert_close(outer.gradient(slope, [x])[0], b @ v.T + v.T @ b, 1e-13)


def test_a_suspended_operand_gets_no_gradient(rng):
    def program(x, y):
        kg.suspend_grad(y)
        return x @ y

    a, b = rng.randn(2, 9, 9)
    _, dx, dy = gradients(program, [a, b], np.eye(9))
    assert_close(dx, b.T, 1e-13)
    assert not dy.numpy().any()


def test_a_row_with_no_cotangent_may_hold_anything(routine, rng):
    a, b, g = rng.randn(3, 9, 9)
    a[4], g[4] = np.nan, 0
    _, _, db = gradients(operator.matmul, [a, b], g)
    assert_close(db, np.nan_to_num(a).T @ g, 1e-13)


def test_a_sum_that_is_split(rng):
    a, b = rng.randint(-9, 9, (2, 4100)), rng.randint(-9, 9, (4100, 1))
    assert (kg.array(a) @ kg.array(b)).numpy().tolist() == (a @ b).tolist()


@pytest.mark.cpu_only
def test_millions_of_single_precision_terms(routine, rng):
    a = rng.uniform(0, 1, (2, 3_000_000)).astype(np.float32)
    assert_close(kg.array(a) @ kg.array(a[0]), a.astype(np.float64) @ a[0], 1e-6)


def test_a_graph_replays_a_product_and_its_adjoint(rng):
    a, b, later = rng.randn(3, 9, 9)
    x, y, loss = parameter(a), parameter(b), kg.zeros((), kg.f64)
    with kg.Graph() as graph, kg.Tape(loss=loss):
        loss += kg.sum(x @ y)
    x.assign(later)
    graph.replay(2)
    assert_close(loss, (later @ b).sum(), 1e-13)
    assert_close(y.grad, later.T @ np.ones((9, 9)), 1e-13)


@pytest.mark.cpu_only
def test_check_nan_names_the_line():
    x = parameter([[1.0, 2.0]])
    with kg.Tape() as tape:
        loss = kg.sum(x @ constant([[np.inf], [1.0]]))  # <- product
    with pytest.raises(kg.GradientError) as raised:
        tape.backward(loss, check_nan=True)
    assert raised.value.lineno == marked_line("product")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "shapes", [((131, 129), (129, 127)), ((181, 530), (530, 183)), ((2, 1, 183, 515), (2, 515, 181))]
)
def test_large_products_take_the_tiled_kernel(shapes, rng, monkeypatch):
    """The last two are summed in panels. Small integers make each sum exact."""
    monkeypatch.delattr(gemm, "_by_blas")
    a, b = (rng.randint(-3, 4, shape).astype(float) for shape in shapes)
    g = rng.randint(-3, 4, (a @ b).shape).astype(float)
    da, db = g @ b.mT, a.mT @ g
    expected = (a @ b, da, db) if a.ndim == 2 else (a @ b, da.sum(1, keepdims=True), db.sum(0))
    for ours, wanted in zip(gradients(operator.matmul, [a, b], g), expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), wanted)


@pytest.mark.cpu_only
def test_rows_with_no_cotangent_may_hold_anything_in_any_panel(rng, monkeypatch):
    monkeypatch.delattr(gemm, "_by_blas")
    a, b, g = rng.randn(530, 181), rng.randn(181, 183), rng.randn(530, 183)
    g[[4, 300, 529]] = 0
    expected = a.T @ g
    a[4], a[300, 7], a[529, 180] = np.nan, np.inf, -np.inf
    assert_close(gradients(operator.matmul, [a, b], g)[2], expected, 1e-12)
