"""What a function on a batch writes to the arrays that it has captured. A loop in NumPy is the reference."""

import numpy as np
import pytest
import torch
from batches import Mapped, close, gradients

import kerngrad as kg

X, START = np.random.default_rng(0).uniform(0, 1, (3, 4)), np.arange(12.0).reshape(3, 4)


@kg.kernel
def step(states, x, t: int):
    i = kg.tid()
    states[t + 1, i] = states[t, i] * x[i]


@kg.kernel
def mark(states, x):
    states[1, int(4 * x[0])] = 9.0


def step_on(states, x, t):
    if isinstance(states, kg.Array):
        step[4](states, x, t)
    else:
        states[t + 1] = states[t] * x


def mark_in(states, x):
    if isinstance(states, kg.Array):
        mark[1](states, x)
    else:
        states[1, int(4 * x[0])] = 9


def steps(states, x):
    step_on(states, x, 0)
    step_on(states, x, 1)


def columns(states, x):
    states[:, 0] = 1
    states[::-1, 2] = x[:3]


def marks_a_new_row(states, x):
    states[1] = x
    mark_in(states, x)


def marks_an_old_row(states, x):
    states[0] = x
    mark_in(states, x)


def goes_on_from_the_last_slice(states, x):
    step_on(states, x, 0)
    states[0] = states[1]


@pytest.mark.parametrize(
    ("write", "runs"),
    [(steps, 1), (columns, 1), (marks_a_new_row, 1), (marks_an_old_row, 3), (goes_on_from_the_last_slice, 3)],
)
def test_scratch_space_may_be_written_in_pieces(write, runs):
    def after(states, x):
        write(states, x)
        return states.copy()

    states, expected = kg.array(START), START.copy()
    close((mapped := Mapped(lambda x: after(states, x), 3))(X), [after(expected, x) for x in X])
    close(states, expected)
    assert mapped.runs == runs


def test_derivatives_pass_through_scratch_space():
    states = kg.array(START)

    def cube(x):
        states[0] = x
        steps(states, x)
        return states[2]

    close(gradients(mapped := Mapped(cube, 3), X)[1], 6 * X**5)
    assert mapped.runs == 1


@kg.kernel
def tally(x, count, total):
    i = kg.tid()
    total[()] += x[i] * x[i]
    if x[i] > 0.5:
        count[()] += 1


def test_slices_add_to_a_captured_array_at_once():
    count, total, x = kg.ones((), int), kg.ones((), kg.f64), kg.array(X, requires_grad=True)
    mapped = Mapped(lambda x: tally[4](x, count, total) or x, 3)
    with kg.Tape() as tape:
        mapped(x)
    close(tape.gradient(total, [x])[0], 2 * X)
    close(total, 1 + (X**2).sum())
    assert count.item() == 1 + (X > 0.5).sum() and mapped.runs == 1


@pytest.mark.heavy
def test_an_op_stays_batched_when_it_finds_what_an_earlier_call_has_left():
    states, runs = kg.array(START, device="cpu"), []
    count, total = kg.zeros((), int, "cpu"), kg.zeros((), kg.f64, "cpu")

    def simulate(x):
        runs.append(len(x))
        tally[4](x, count, total)
        steps(states, x)
        return states[2]

    for calls in (1, 2):
        x = torch.tensor(X, requires_grad=True)
        torch.vmap(kg.torch_op(simulate))(x).sum().backward()
        close(x.grad, 2 * START[0] * X)
        close(total, calls * (X**2).sum())
        assert len(runs) == calls


@pytest.mark.parametrize("use", [kg.Array.copy, lambda total: total], ids=["read", "returned"])
def test_a_slice_that_uses_a_sum_sees_the_terms_of_the_earlier_ones(use):
    count, total = kg.zeros((), int), kg.zeros((), kg.f64)
    close(Mapped(lambda x: tally[4](x, count, total) or use(total), 3)(X), np.cumsum((X**2).sum(1)))
    assert count.item() == (X > 0.5).sum()


@pytest.mark.parametrize("adds", [False, True])
def test_a_slice_sees_what_the_rules_of_earlier_ones_have_written(adds):
    last = kg.zeros(4, kg.f64)

    class Noted(kg.CustomOp):
        def eval(self, x):
            self.x = x
            return x

        def vjp(self, seed):
            last.assign(last + self.x if adds else self.x)
            return seed

    def before(x):
        seen = last.copy()
        with kg.Tape() as tape:
            tape.watch(x)
            y = Noted.apply(x)
        tape.backward(grads={y: 1.0})
        return seen

    close(Mapped(before, 3)(X), [np.zeros(4), X[0], X[1] + adds * X[0]])
