"""The optimizers, against NumPy transcriptions of the formulas in PyTorch's manual."""

import logging

import numpy as np
import pytest
from differences import assert_close, constant, parameter

import kerngrad as kg


def sgd(x, gradient, rates, momentum=0.0):
    b = None
    for lr in rates:
        g = gradient(x)
        b = g if b is None else momentum * b + g
        x = x - lr * b
    return x


def adam(x, gradient, rates, betas=(0.9, 0.999), eps=1e-8):
    m = v = 0
    for t, lr in enumerate(rates, 1):
        g = gradient(x)
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        x = x - lr * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return x


def train(optimizer, loss, rates):
    for optimizer.lr in rates:
        optimizer.zero_grad()
        with kg.Tape() as tape:
            total = loss()
        tape.backward(total)
        optimizer.step()


RATES = [0.1, 0.1, 0.05, 1, 0.02]
CASES = [
    (kg.optim.SGD, sgd, {}),
    (kg.optim.SGD, sgd, {"momentum": 0.9}),
    (kg.optim.Adam, adam, {}),
    (kg.optim.Adam, adam, {"betas": (0.0, 0.5), "eps": 0.1}),
]


@kg.struct
class Body:
    position: kg.vec3
    mass: kg.f64
    label: int


@pytest.mark.parametrize("dtype, tolerance", [(kg.f64, 1e-13), (kg.f32, 1e-5)])
@pytest.mark.parametrize("optimizer, reference, options", CASES)
def test_the_formulas(optimizer, reference, options, dtype, tolerance, rng):
    start = rng.randn(13)
    x = parameter(start, dtype)
    train(optimizer(x, 0.1, **options), lambda: kg.sum(kg.sin(x)), RATES)
    assert_close(x, reference(start, np.cos, RATES, **options), tolerance)


@pytest.mark.parametrize("optimizer, reference, options", CASES[1:3])
def test_structs_views_and_structures(optimizer, reference, options, rng):
    bodies = kg.array([Body((k, 1, -2), k, k) for k in range(3)], requires_grad=True)
    start = rng.randn(4, 2)
    table, frozen = parameter(start), constant([1.0])
    before = bodies.numpy()
    chosen = optimizer({"a": [bodies, bodies.mass], "b": (table[::2, 1], frozen, "text")}, 0.1, **options)
    for chosen.lr in RATES:
        kg.set_grad([bodies, table], 2.0)
        chosen.step()
    moved = reference(0.0, lambda x: 2.0, RATES, **options)
    assert_close(bodies.position, before["position"] + moved, 1e-6)
    assert_close(bodies.mass, before["mass"] + moved, 1e-13)
    assert_close(table, start + moved * np.array([[0, 1], [0, 0]] * 2), 1e-13)
    assert bodies.label.numpy().tolist() == [0, 1, 2] and frozen.item() == 1
    chosen.zero_grad()
    assert not bodies.grad.mass.numpy().any() and table.grad.numpy().tolist() == [[2, 0], [2, 2]] * 2


def test_a_parameter_counts_its_own_steps():
    early, late = parameter(0.0), constant(0.0)
    optimizer = kg.optim.Adam(iter([early, late]), 0.1)
    train(optimizer, lambda: kg.sin(early), [0.1] * 3)
    late.requires_grad = True
    train(optimizer, lambda: kg.sin(late), [0.1] * 2)
    assert_close(late, adam(0.0, np.cos, [0.1] * 2), 1e-13)


@pytest.mark.parametrize("optimizer, options", [case[::2] for case in CASES[:3]])
def test_new_settings_compile_nothing(optimizer, options, caplog):
    chosen = optimizer(parameter([1.0, 2.0]), 0.1, **options)
    chosen.step()
    caplog.set_level(logging.DEBUG, "kerngrad")
    for chosen.lr in (0.5, 1, np.float32(0.25), kg.full((), 0.1)):
        chosen.step()
    assert not caplog.records


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_step_is_not_recorded_but_a_live_tape_keeps_the_old_values(checkpoint):
    x = parameter([1.0, 2.0])
    optimizer = kg.optim.SGD(x, 0.5, momentum=0.5)
    x.grad = [2.0, 2.0]
    with kg.Tape(checkpoint=checkpoint) as tape:
        first = kg.sum(x * x)
        optimizer.step()
        optimizer.zero_grad()
        loss = first + kg.sum(x * x)
    optimizer.step()
    assert x.numpy().tolist() == [-0.5, 0.5]
    tape.backward(loss)
    assert x.grad.numpy().tolist() == [2 * 1 + 2 * 0, 2 * 2 + 2 * 1]


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda x: kg.optim.SGD([], 0.1), ValueError, "no kg.Array of floats"),
        (lambda x: kg.optim.SGD(x.numpy(), 0.1), ValueError, "no kg.Array of floats"),
        (lambda x: kg.optim.SGD([x, x[1:]], 0.1), ValueError, "overlap"),
        (lambda x: kg.optim.SGD(kg.asarray(np.asarray(x)), 0.1), ValueError, "read-only"),
        (lambda x: kg.optim.Adam([{"params": [x], "lr": 0.5}]), TypeError, "groups are not supported"),
        (lambda x: kg.optim.SGD(x, -1), ValueError, "lr must be at least 0"),
        (lambda x: kg.optim.SGD(x, "fast"), TypeError, "lr must be a number"),
        (lambda x: kg.optim.SGD(x, 0.1, np.nan), ValueError, "momentum must be"),
        (lambda x: kg.optim.Adam(x, 0.1, betas=(0.9, 1)), ValueError, "less than 1"),
        (lambda x: kg.optim.Adam(x, 0.1, betas=0.9), TypeError, "a pair"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(parameter([1.0, 2.0]))


def test_a_step_with_no_gradient_at_all_warns():
    with pytest.warns(RuntimeWarning, match="requires_grad"):
        kg.optim.SGD(kg.ones(2), 0.1).step()
