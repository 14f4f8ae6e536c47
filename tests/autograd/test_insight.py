"""Seeing inside: `tape.summary()`, `kg.profile()`, `check_nan` and the log."""

import json
import logging
import re
import time

import numpy as np
import pytest

import kerngrad as kg


@kg.kernel
def square(x: kg.Array[float], y: kg.Array[float]):
    i = kg.tid()
    y[i] = x[i] * x[i]


@kg.kernel
def clear(x: kg.Array[float]):
    x[kg.tid()] = 0.0


@kg.kernel
def pack(x: kg.Array[float], count: kg.Array[int], y: kg.Array[float]):
    y[kg.atomic_add(count, (), 1)] = x[kg.tid()]


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()[1:]]


# The summary


def test_the_summary_says_what_each_launch_saved_and_why():
    x, y, z = kg.ones(100, requires_grad=True), kg.zeros(100), kg.zeros(100)
    with kg.Tape() as tape:
        clear[100](z)
        square[100](x, y)
        square[100](y, y)
        square[100](y, z)
        clear[100](y)
        square[100](z, y)
    z.fill(1)
    assert rows(tape.summary()) == [
        ["1", "clear", "100", "0", "nothing: no derivative passes through it"],
        ["2", "square", "100", "0", "nothing: its adjoint recomputes what it needs"],
        ["3", "square", "100", "400", "`x`, which its adjoint reads and it overwrites"],
        ["4", "square", "100", "400", "`x`, which its adjoint reads and launch 5 overwrites"],
        ["5", "clear", "100", "0", "nothing: its adjoint recomputes what it needs"],
        [
            "6",
            "square",
            "100",
            "400",
            "`x`, which its adjoint reads and the host or an unrecorded launch overwrites",
        ],
        ["The tape holds 1,200 bytes."],
    ]
    assert repr(tape.summary()) == tape.summary()
    tape.backward(grads={y: np.ones(100)})
    with pytest.raises(kg.GradientError, match="holds no recording"):
        tape.summary()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_summary_accounts_for_residuals_shared_memory_and_checkpoints(checkpoint):
    x, y, count = kg.ones(100, requires_grad=True), kg.zeros(100), kg.zeros((), int)
    shared = kg.from_dlpack(x[:].copy(), requires_grad=True)
    shared.__dlpack__()
    with kg.Tape(checkpoint=checkpoint) as tape:
        square[100](shared, y)
        pack[100](x, count, y)
        for _ in range(9):
            square[100](y, y)
    text = tape.summary()
    assert "`x`, since others can write its memory" in text and "residuals, since" in text
    assert ("a checkpoint, from which" in text) == ("order of its threads" in text) == checkpoint
    assert sum(int(row[-2].replace(",", "")) for row in rows(text)[:-1]) == tape.nbytes


# The profile


def test_a_profile_times_each_phase_of_each_kernel(tmp_path):
    @kg.kernel
    def größe(x: kg.Array[float]):
        x[kg.tid()] = kg.sin(x[kg.tid()])

    x, y = kg.ones(8, requires_grad=True), kg.zeros(8)
    start = time.perf_counter()
    with kg.profile() as timings:
        clear[8](y)
        with kg.Tape(checkpoint=True) as tape:
            for _ in range(3):
                größe[8](x)
        tape.backward(grads={x: np.ones(8)})
        with kg.FwdMode(param=x):
            größe[8](x)
    elapsed = time.perf_counter() - start
    clear[8](y)

    times = timings.times
    assert {name: each.launches for name, each in times.items()} == {"größe": 4, "clear": 1}
    assert min(times["größe"]) > 0 and times["clear"].backward == 0
    assert sum(each.total for each in times.values()) <= elapsed  # Nothing counts twice.
    assert {row[0]: row[1] for row in rows(str(timings))} == {"größe": "4", "clear": "1", "all": "5"}

    timings.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {(e["cat"], e["ph"]) for e in events} == {("compile", "X"), ("forward", "X"), ("backward", "X")}
    assert sum(e["cat"] == "backward" and e["args"]["detail"] == "dim (8,)" for e in events) == 3
    assert all(e["ts"] >= 0 and e["ts"] + e["dur"] <= 1e6 * elapsed for e in events)


def test_an_empty_profile():
    with kg.profile() as timings:
        pass
    assert rows(timings.table()) == [["all", "0", "0.00", "0.00", "0.00", "0.00"]]


def test_compiles_and_cache_hits_are_logged(caplog, capfd):
    def define():
        @kg.kernel
        def logged(x: kg.Array[float]):
            x[0] = 1.0

        return logged

    with caplog.at_level(logging.DEBUG, "kerngrad"):
        define()[1](kg.zeros(1))
        assert "logged (primal): compiled in" in caplog.text
        define()[1](kg.zeros(1))
        assert "logged (primal): found in the cache" in caplog.text
    assert capfd.readouterr() == ("", "")


# check_nan


@kg.func
def root(v: float) -> float:
    return kg.sqrt(v)  # the culprit


@kg.kernel
def rough(x: kg.Array[float], y: kg.Array[float]):
    i, j = kg.tid()
    s = x[i, j]
    harmless = kg.length(kg.vec2(s - s, 0.0)) + kg.sqrt(kg.max(-1.0 - s, 0.0))
    for _ in range(i + 1):
        s = s * (1.0 + kg.sin(s))
        if s < 100.0:
            s = root(s)
    y[i * 3 + j] = s + harmless + kg.where(s < -1.0, kg.log(-1.0 - s), 0.0)


def recorded(data, **options):
    x, y, z = kg.array(data, float, requires_grad=True), kg.zeros(6), kg.zeros(6)
    with kg.Tape(**options) as tape:
        rough[2, 3](x, y)
        y += 1
        square[6](y, z)
    return tape, x, {z: np.ones(6)}


@pytest.mark.parametrize("checkpoint", [False, True])
def test_check_nan_names_the_kernel_the_line_and_the_thread(checkpoint):
    tape, x, seeds = recorded([[1, 2, 3], [4, 5, 0]], checkpoint=checkpoint)
    with pytest.raises(kg.GradientError, match=r"thread \(1, 2\) of kernel `rough`") as raised:
        tape.backward(grads=seeds, check_nan=True)
    assert (raised.value.filename, raised.value.lineno) == (__file__, root.code.co_firstlineno + 2)
    assert "s = root(s)" in str(raised.value)
    assert not x.grad.numpy().any()
    tape.backward(grads=seeds)
    assert np.isfinite(x.grad.numpy()).tolist() == [[True] * 3, [True, True, False]]


def test_check_nan_passes_over_what_is_discarded():
    (tape, x, seeds), (plain, same, its_seeds) = (recorded([[1, 2, 3], [4, 5, 6]]) for _ in range(2))
    tape.backward(grads=seeds, check_nan=True)
    plain.backward(grads=its_seeds)
    assert x.grad.numpy().all() and x.grad.numpy().tolist() == same.grad.numpy().tolist()
    with pytest.raises(kg.GradientError, match="holds no recording"):
        tape.backward(grads=seeds)


def test_check_nan_outside_kernels():
    class Broken(kg.CustomOp):
        def eval(self, x):
            return x

        def vjp(self, g):
            return np.full(g.shape, np.nan)

    x = kg.ones(1, requires_grad=True)
    with kg.Tape() as tape:
        broken, first, second = Broken.apply(x), x.copy(), x.copy()
    for seeds, message in [
        ({broken: [1.0]}, r"Broken\.vjp returned"),
        ({first: [np.inf]}, "a seed"),
        ({first: [3e38], second: [3e38]}, "their sum overflowed"),
    ]:
        with pytest.raises(kg.GradientError, match=message):
            tape.backward(grads=seeds, check_nan=True)
