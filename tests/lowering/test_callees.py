"""Functions and calls, from `lower-accesses` on. Any stretch of a kernel or its adjoint may be a callee."""

import math

import numpy as np
import pytest
from differences import assert_close, integers, marked_line, parameter
from outlining import outline

import kerngrad as kg
from kerngrad.lowering.accesses import LowerAccesses
from kerngrad.passes.verify.kernel import verify


@pytest.fixture(autouse=True)
def outlined(monkeypatch):
    run = LowerAccesses.run

    def outline_and_run(self, func):
        outline(func)
        verify(func.parent_op())
        run(self, func)

    monkeypatch.setattr(LowerAccesses, "run", outline_and_run)


def test_divergent_callees_gather_scatter_and_sum(rng):
    @kg.kernel
    def kernel(x, at, out, total):
        i = kg.tid()
        v = x[i]
        for j in range(at[i] % 4):
            v += kg.sin(x[at[j]])
        if at[i] % 3:
            out[at[i]] += v * v
        total[()] += v

    values, at = rng.randn(45), rng.randint(0, 45, 45)
    x, out, total = parameter(values), kg.zeros(45, kg.f64), kg.zeros((), kg.f64)
    with kg.Tape() as tape:
        kernel[45](x, integers(at), out, total)
    tape.backward(grads={out: np.ones(45), total: 2.0})
    terms = np.arange(3) < (at % 4)[:, None]
    v, adds = values + terms @ np.sin(values[at[:3]]), at % 3 != 0
    assert_close(out.numpy(), np.bincount(at, adds * v * v, 45))
    assert_close(total.numpy(), v.sum())
    slope = 2 + 2 * v * adds
    assert_close(x.grad.numpy(), slope + np.bincount(at[:3], slope @ terms * np.cos(values[at[:3]]), 45))
    assert "define internal" in kernel.lower(x, integers(at), out, total).llvm


def test_callees_of_a_loop_that_threads_leave_one_by_one(rng):
    def steps(v):
        count = 0
        while v < 40.0:
            v += 1.5 + math.cos(v)
            count += 1
        return count

    @kg.kernel
    def kernel(x, out):
        i = kg.tid()
        v, count = x[i], 0
        while v < 40.0:
            v += 1.5 + math.cos(v)
            count += 1
        out[i] = count

    values, out = rng.uniform(0, 45, 300), kg.zeros(300, int)
    kernel[300](kg.array(values, kg.f64), out)
    assert out.numpy().tolist() == list(map(steps, values))


def test_callee_sees_what_the_thread_has_stored_in_its_row(rng):
    @kg.kernel
    def kernel(x):
        i = kg.tid()
        for j in range(1, x.shape[1]):
            x[i, j] += x[i, j - 1]
        x[i, 0] = x[i, x.shape[1] - 1]

    values = rng.randn(37, 21)
    x = kg.array(values, kg.f64)
    kernel[37](x)
    assert_close(x.numpy(), np.cumsum(values, 1)[:, [-1, *range(1, 21)]])


def test_failed_check_in_a_callee_stops_the_thread_and_fails_the_launch(capsys):
    @kg.kernel
    def kernel(x, at, out):
        i = kg.tid()
        if at[i] > 0:
            print("thread", i)
            out[i] = x[at[i]]  # <- fails
            print("after", i)

    at = np.zeros(40, int)
    at[33] = 1 << 30
    with pytest.raises(kg.BoundsError, match=str(1 << 30)) as caught:
        kernel[40](kg.zeros(4), integers(at), kg.zeros(40))
        kg.synchronize()
    assert f"line {marked_line('fails')}" in str(caught.value)
    assert capsys.readouterr().out == "thread 33\n"
