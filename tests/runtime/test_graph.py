"""Commands describe a program completely: a tape and its `backward` are replayed from them alone."""

import functools
import gc
import runpy
from pathlib import Path

import numpy as np
import pytest
from differences import marked_line

import kerngrad as kg
from kerngrad.autograd.backward import BackwardPass
from kerngrad.jit import launcher
from kerngrad.runtime import commands, recorders
from kerngrad.runtime.graph import Graph

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKLOADS = ["elementwise", "nbody", "wave", "springs", "raymarch", "mpm", "tiny"]


@pytest.fixture
def one_thread():
    kg.set_num_threads(1)
    yield
    kg.set_num_threads(None)


def recorded(function):
    with (graph := Graph()).recording():
        function()
    gc.collect()  # The commands must keep all of their memory alive.
    return graph


def spoil(graph, keep):
    """Fill the floats that a graph writes with NaN, except the buffers of some arrays."""
    kept = {view.buffer for array in keep for view in array.views}
    for view in (view for command in graph.commands for view in command.writes):
        if view.buffer.scalar.kind == "f" and view.buffer not in kept:
            view.buffer.device.write(view, np.array(np.nan))


def workload(name, checkpoint):
    """A benchmark's step, its loss and its parameters."""
    parts = {}

    def closures(simulate, wrt):
        loss = kg.zeros(())

        def step():
            with kg.Tape(loss=loss, checkpoint=checkpoint):
                simulate(loss, True)

        parts.update(step=step, loss=loss, parameters=list(wrt.values()))

    make = runpy.run_path(str(BENCHMARKS / "with_kerngrad.py"))[name]
    make.__globals__["closures"] = closures
    make(runpy.run_path(str(BENCHMARKS / "workloads.py"))[name].inputs("small"))
    return parts["step"], parts["loss"], parts["parameters"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_replay_has_the_bits_of_a_fresh_run(name, checkpoint, one_thread, monkeypatch):
    step, loss, parameters = workload(name, checkpoint)

    def results():
        return [array.numpy().tobytes() for array in (loss, *(each.grad for each in parameters))]

    graph, seen = recorded(step), []
    for _ in range(2):
        for each in parameters:
            each.assign(each.numpy() * np.float32(0.97))
            each.grad.fill(np.nan)
        loss.fill(np.nan)
        with monkeypatch.context() as patch:  # Nothing that made the commands may run again.
            patch.setattr(launcher, "launch", None)
            patch.setattr(BackwardPass, "sweep", None)
            graph.replay()
        seen.append(results())
        assert all(np.isfinite(each.grad.numpy()).all() and each.grad.numpy().any() for each in parameters)
        step()
        assert results() == seen[-1]
    assert all(first != second for first, second in zip(*seen, strict=True))


@kg.kernel
def square(x):
    x[kg.tid()] *= x[kg.tid()]


@kg.kernel
def store_some(x, places, w):
    x[places[kg.tid()]] = w[0]


@kg.kernel
def total(x, loss):
    loss[()] += x[kg.tid()] ** 2


@pytest.mark.parametrize("checkpoint", [False, True])
def test_overwritten_data_is_saved_again_in_each_replay(checkpoint):
    w, loss = kg.ones(4, kg.f64, requires_grad=True), kg.zeros((), kg.f64)

    def step():
        with kg.Tape(loss=loss, checkpoint=checkpoint):
            x = w.copy()
            for _ in range(2):
                square[4](x)
            x[3] = 5.0
            total[4](x, loss)

    graph = recorded(step)
    for values in ([1.0, 2.0, 0.5, 3.0], [1.5, -1.0, 2.0, 1.0]):
        w.assign(values)
        spoil(graph, keep=[w])
        graph.replay()
        v = np.array(values[:3])
        assert loss.item() == (v**8).sum() + 25
        assert w.grad.numpy().tolist() == [*8 * v**7, 0]


def test_a_few_writes_to_a_large_array_need_no_count_on_the_host():
    w, loss = kg.array([2.0], requires_grad=True), kg.zeros(())
    x, places = kg.zeros(4096), kg.array([5, 7])

    def step():
        with kg.Tape(loss=loss):
            x.assign(w)
            total[4096](x, loss)
            store_some[2](x, places, kg.zeros(1))

    graph = recorded(step)
    w.fill(3.0)
    places.assign([1, 4000])
    graph.replay()
    assert (loss.item(), w.grad.item()) == (4096 * 9, 4096 * 6)
    assert np.flatnonzero(x.numpy() == 0).tolist() == [1, 4000]


def test_gradients_accumulate_and_tangents_follow_as_they_did_in_the_recording():
    x, y = kg.array([1.0, 2.0], requires_grad=True), kg.zeros(())
    slope = kg.zeros(())

    def step():
        with kg.Tape() as tape:
            loss = kg.sum(x * x)
        tape.backward(loss)
        with kg.FwdMode(param=x, seed=[1.0, 10.0]):
            y.assign(kg.sum(x * x * x))
        slope.assign(y.dual)

    graph = recorded(step)
    x.assign([3.0, 4.0])
    graph.replay()
    assert x.grad.numpy().tolist() == [2 + 6, 4 + 8]
    assert (y.item(), slope.item()) == (27 + 64, 27 + 480)


def test_host_data_is_kept_as_it_was():
    x, data = kg.zeros(3), np.arange(3, dtype=np.float32)
    graph = recorded(lambda: x.assign(data))
    data[:] = x[0] = 9
    graph.replay()
    assert x.numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "read",
    [
        kg.Array.numpy,
        kg.Array.item,
        float,
        repr,
        np.asarray,
        kg.Array.__dlpack__,
        functools.partial(kg.Array.__dlpack__, copy=True),
    ],
)
def test_a_read_on_the_host_is_refused_at_its_line(read):
    x = kg.ones(1)
    with pytest.raises(kg.Error, match="cannot be replayed") as caught, Graph().recording():
        read(x)  # <- the read
    assert (caught.value.filename, caught.value.lineno) == (__file__, marked_line("the read"))
    assert recorders.thread.base is None and x.item() == 1


def test_a_replay_inside_a_block_is_refused():
    x = kg.ones(1, requires_grad=True)
    graph = recorded(lambda: square[1](x))
    with pytest.raises(kg.Error, match="cannot be differentiated"), kg.Tape():
        graph.replay()


@pytest.mark.parametrize(
    "block", [kg.Tape, lambda: kg.Tape(checkpoint=True), lambda: kg.FwdMode(param=kg.ones(1))]
)
def test_a_block_refuses_a_command_whose_derivative_it_does_not_know(block):
    x = kg.ones(1)
    with block(), pytest.raises(NotImplementedError, match="Add"):
        recorders.submit(commands.Add(*x.views, *kg.ones(1).views))
    assert x.item() == 1


def test_clearing_a_gradient_that_does_not_exist_yet_is_replayed():
    x = kg.array([1.0, 2.0], requires_grad=True)

    def step():
        kg.zero_grad(x)
        with kg.Tape() as tape:
            loss = kg.sum(x * x)
        tape.backward(loss)

    graph = recorded(step)
    graph.replay()
    assert x.grad.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_replay_spares_what_an_earlier_tape_has_saved(checkpoint):
    x, loss = kg.array([2.0, 3.0], requires_grad=True), kg.zeros(())
    with kg.Tape(checkpoint=checkpoint) as tape:
        total[2](x, loss)
    recorded(lambda: square[2](x)).replay()
    tape.backward(loss)
    assert (x.numpy().tolist(), x.grad.numpy().tolist()) == ([16, 81], [4, 6])


def test_a_replay_leaves_duals_until_they_are_overwritten():
    x, y = kg.array([1.0, 2.0]), kg.zeros(2)

    def step():
        with kg.FwdMode(param=x, seed=[1.0, 1.0]):
            y.assign(x * x)

    graph = recorded(step)
    x.assign([3.0, 4.0])
    graph.replay()
    assert y.dual.numpy().tolist() == [6, 8]
    y.fill(1)
    assert y.dual.numpy().tolist() == [0, 0]


def test_a_sparse_grid_is_refused():
    grid, loss = kg.SparseGrid(64), kg.zeros(())
    with pytest.raises(kg.Error, match="cannot be replayed"):
        recorded(lambda: total[64](grid, loss))
