"""`kg.Graph`: a replay does what its block would do if it ran again, or is refused."""

import functools
import gc
import os
import pickle
import runpy
import signal
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from differences import marked_line

import kerngrad as kg
from kerngrad.autograd import residuals
from kerngrad.autograd.backward import BackwardPass
from kerngrad.jit import launcher
from kerngrad.runtime import commands, recorders
from kerngrad.runtime.casts import convert

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKLOADS = ["elementwise", "nbody", "wave", "springs", "raymarch", "mpm", "tiny"]


@pytest.fixture
def one_thread():
    kg.set_num_threads(1)
    yield
    kg.set_num_threads(None)


def recorded(function):
    with kg.Graph() as graph:
        function()
    gc.collect()  # The commands must keep all of their memory alive.
    return graph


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
        loss.fill(np.nan)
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
    with pytest.raises(kg.GraphError, match="the host reads") as caught, kg.Graph():
        read(x)  # <- the read
    assert (caught.value.filename, caught.value.lineno) == (__file__, marked_line("the read"))
    assert recorders.thread.base is None and x.item() == 1


def test_a_replay_inside_a_block_is_refused():
    x = kg.ones(1, requires_grad=True)
    graph = recorded(lambda: square[1](x))
    with pytest.raises(kg.GraphError, match="takes derivatives"), kg.Tape():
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
    with pytest.raises(kg.GraphError, match="sparse grid"):
        recorded(lambda: total[64](grid, loss))
    with pytest.raises(kg.GraphError, match="sparse grid"):
        recorded(grid.deactivate_all)


# What moves on from one replay to the next


@kg.kernel
def jitter(x, w):
    x[kg.tid()] += w[0] * kg.randn()


def noisy_steps(make_optimizer, is_replayed):
    """The parameters after some steps whose gradient is the sum of that step's draws."""
    w, other, loss = kg.ones(1, requires_grad=True), kg.ones(2, kg.vec2d, requires_grad=True), kg.zeros(())
    optimizer = make_optimizer([w, other])

    def step():
        with kg.Tape(loss=loss):
            jitter[8](x := kg.zeros(8), w)
            total[8](x, loss)
        other.grad.assign(other)
        optimizer.step()

    kg.seed(5)
    graph = recorded(step) if is_replayed else step()
    for times, lr in [(2, 0.1), (0, 0.5), (3, 0.01)]:
        optimizer.lr = lr
        graph.replay(times) if is_replayed else [step() for _ in range(times)]
        step()
    return w.numpy().tobytes(), other.numpy().tobytes(), pickle.dumps(optimizer)


@pytest.mark.parametrize(
    "make", [kg.optim.Adam, functools.partial(kg.optim.SGD, lr=0.1, momentum=0.5)], ids=["adam", "sgd"]
)
def test_draws_and_optimizers_move_on_as_they_do_with_no_graph(make):
    assert noisy_steps(make, is_replayed=True) == noisy_steps(make, is_replayed=False)


def test_a_seed_in_the_block_is_replayed():
    first, second, after, w = kg.zeros(8), kg.zeros(8), kg.zeros(8), kg.ones(1)

    def block():
        jitter[8](first, w)
        kg.seed(3)
        jitter[8](second, w)

    def outcome(run):
        for array in (first, second, after):
            array.fill(0)
        kg.seed(9)
        run()
        run()
        jitter[8](after, w)
        return [array.numpy().tolist() for array in (first, second, after)]

    assert outcome(recorded(block).replay) == outcome(block)


def test_settings_that_a_replay_could_not_follow_are_refused():
    w = kg.ones(1, requires_grad=True)
    optimizer = kg.optim.SGD(w, lr=0.1)
    graph = recorded(optimizer.step)
    optimizer.momentum = 0.5
    with pytest.raises(kg.GraphError, match="momentum"):
        graph.replay()
    with pytest.raises(kg.GraphError, match="settings"), kg.Graph():
        optimizer.step()
        optimizer.lr = 0.2
        optimizer.step()
    with pytest.raises(kg.GraphError, match="making of an optimizer"), kg.Graph():
        kg.optim.Adam(w)
    saved = pickle.dumps(optimizer)
    with pytest.raises(kg.GraphError, match="making of an optimizer"), kg.Graph():
        pickle.loads(saved)


def test_a_parameter_that_the_block_makes_starts_with_no_gradient():
    source = kg.array([1.0, 2.0, 3.0, 4.0])
    with kg.Graph() as graph:
        x, loss = source.copy(), kg.zeros(())
        x.requires_grad = True
        with kg.Tape() as tape:
            total[4](x, loss)
        tape.backward(loss)
    source.fill(5)
    graph.replay(2)
    assert x.grad.numpy().tolist() == [10] * 4


def test_a_parameter_that_the_block_shares_with_numpy_starts_with_no_gradient():
    data = np.arange(4, dtype=np.float32)
    with kg.Graph() as graph:
        x = kg.asarray(data, requires_grad=True)
        with kg.Tape() as tape:
            total[4](x, loss := kg.zeros((), device="cpu"))
        tape.backward(loss)
    data += 1
    graph.replay(2)
    assert x.grad.numpy().tolist() == [2, 4, 6, 8]


def test_gradients_that_come_after_the_block_has_cleared_them_are_cleared():
    x, later = kg.array([1.0, 2.0, 3.0, 4.0]), kg.ones(1)
    with kg.Graph() as graph:
        kg.zero_grad(x, later)
        with kg.Tape() as tape:
            tape.watch(x)
            total[4](x, loss := kg.zeros(()))
        tape.backward(loss)
    assert later.grad is None
    later.requires_grad, later.grad = True, 1.0
    graph.replay(2)
    assert (x.grad.numpy().tolist(), later.grad.item()) == ([2, 4, 6, 8], 0)


def test_a_parameter_that_is_no_longer_frozen_is_refused():
    w, frozen = kg.ones(1, requires_grad=True), kg.ones(1)
    graph = recorded(kg.optim.SGD([w, frozen], lr=0.1).step)
    graph.replay()
    frozen.requires_grad = True
    with pytest.raises(kg.GraphError, match="was None"):
        graph.replay()


def test_duals_from_before_the_block_are_refused():
    x, loss = kg.ones(4), kg.zeros(())

    def push(clears):
        with kg.FwdMode(param=x, clear_gradients=clears):
            total[4](x, loss)

    for block in (lambda: loss.dual, lambda: push(False)):
        with pytest.raises(kg.GraphError, match="duals from before"):
            recorded(block)
    with kg.Graph() as graph:
        push(True)
        push(False)
        slope = loss.dual.copy()
    x.fill(3)
    graph.replay(2)
    assert slope.item() == 12


class Square(kg.CustomOp):
    def eval(self, x, scale):
        self.x, self.scale = x, scale()
        return x * x * self.scale

    def vjp(self, g):
        return 2.0 * g * self.x * self.scale


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_custom_op_sees_what_it_has_kept(overwrites):
    x, scale = kg.ones(4, requires_grad=True), kg.ones(4)
    with kg.Graph() as graph:
        with kg.Tape() as tape:
            loss = kg.sum(Square.apply(x, lambda: scale))
        if overwrites:
            scale.fill(1)  # This changes nothing until the replay.
        (gradient,) = tape.gradient(loss, [x])
    x.fill(3)
    scale.fill(5)
    graph.replay()
    assert gradient.numpy().tolist() == [30] * 4


@pytest.mark.cpu_only
def test_a_block_that_has_caught_an_error_is_refused():
    with kg.Graph() as graph, pytest.raises(kg.BoundsError):
        total[5](kg.ones(4), kg.zeros(()))
    with pytest.raises(kg.GraphError, match="failed"):
        graph.replay()


# Residuals and hash grids


@kg.kernel
def shrink(x, rate):
    i = kg.tid()
    while x[i] > 1:
        x[i] = x[i] * rate[0]  # <- shrink


def shrinking(checkpoint=False):
    start, rate = kg.full(4, 3.0, kg.f64), kg.full(1, 0.5, kg.f64, requires_grad=True)
    loss = kg.zeros((), kg.f64)

    def step():
        with kg.Tape(loss=loss, checkpoint=checkpoint):
            shrink[4](x := start.copy(), rate)
            total[4](x, loss)

    return recorded(step), start, rate


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_loop_with_residuals_may_run_longer_in_a_replay(checkpoint):
    graph, start, rate = shrinking(checkpoint)
    trips = np.array([0, 3, 70, 400])
    start.assign(0.75 * 2.0**trips)
    graph.replay()
    assert rate.grad.item() == (2 * 0.75**2 * trips / 0.5).sum()


def test_residuals_that_outgrow_their_room_are_refused_and_change_no_gradient(monkeypatch):
    for name in ("_RESERVED_ROOM", "_ALLOCATED_ROOM"):
        monkeypatch.setattr(residuals, name, (2, 0))
    graph, start, rate = shrinking()
    start.fill(2.0**900)
    with pytest.raises(kg.GraphError, match="residuals do not fit") as caught:
        graph.replay()
    assert caught.value.filename == __file__ and abs(caught.value.lineno - marked_line("shrink")) <= 1
    assert rate.grad.item() == 4 * 2 * 0.75**2 * 2 / 0.5


@kg.kernel
def count_near(cells, points, counts):
    i = kg.tid()
    counts[i] = 0
    for _ in cells.query(points[i], 1.0):
        counts[i] += 1


def neighbours(points):
    return (np.linalg.norm(points[:, None] - points, axis=2) <= 1).sum(axis=1).tolist()


CLOUDS = np.random.default_rng(0).uniform(0, 4, (3, 20, 2)).astype(np.float32)


def test_a_hash_grid_is_built_again_in_each_replay():
    cells, points, counts = kg.HashGrid(1.0), kg.array(CLOUDS[0], kg.vec2), kg.zeros(20, int)
    with kg.Graph() as graph:
        cells.build(points)  # <- the build
        count_near[20](cells, points, counts)
    cells.build(points[:5])
    points.assign(CLOUDS[1])
    graph.replay()
    assert counts.numpy().tolist() == neighbours(CLOUDS[1]) and len(cells.order) == 20
    points[7] = np.nan
    with pytest.raises(kg.KernelError, match="point 7") as caught:
        graph.replay()
        kg.synchronize()
    assert (caught.value.filename, caught.value.lineno) == (__file__, marked_line("the build"))


def test_a_query_sees_the_last_build_wherever_that_was_made():
    cells, points, counts = kg.HashGrid(1.0), kg.array(CLOUDS[0], kg.vec2), kg.zeros(20, int)
    following = kg.array(CLOUDS[1], kg.vec2)
    cells.build(points)

    def step():
        count_near[20](cells, points, counts)
        points.assign(following)
        cells.build(points)

    graph = recorded(step)
    following.assign(CLOUDS[2])
    for cloud in CLOUDS[1:]:
        graph.replay()
        assert counts.numpy().tolist() == neighbours(cloud)
    points.assign(CLOUDS[0])
    cells.build(points)
    graph.replay()
    assert counts.numpy().tolist() == neighbours(CLOUDS[0])
    cells.build(points[:5])
    with pytest.raises(kg.GraphError, match="built anew"):
        graph.replay()
    with pytest.raises(kg.GraphError, match="differs in size"):
        recorded(step)


# Refusals and errors


def test_a_tape_cannot_cross_the_edge_of_the_block():
    x, loss = kg.ones(4, requires_grad=True), kg.zeros(())
    with kg.Graph() as graph, kg.Tape() as inside:
        total[4](x, loss)
    with pytest.raises(kg.GraphError, match="from before its block"), kg.Graph():
        inside.backward(loss)
    inside.backward(loss, retain_graph=True)
    assert x.grad.numpy().tolist() == [2] * 4
    graph.replay()
    with pytest.raises(kg.GraphError, match="overwritten what it saved"):
        inside.backward(loss)


@kg.kernel(check_races=True)
def checked(x):
    x[kg.tid()] = 1.0


def test_misuse_is_refused():
    x, graph = kg.ones(1), kg.Graph()
    with pytest.raises(ZeroDivisionError), graph:
        square[1](x)
        raise ZeroDivisionError
    for use, message in [(graph.replay, "has not run to its end"), (graph.__enter__, "entered before")]:
        with pytest.raises(kg.GraphError, match=message):
            use()
    graph = recorded(lambda: square[1](x))
    for block in (kg.Graph, kg.Tape):
        for use in (graph.replay, kg.Graph().__enter__):
            with pytest.raises(kg.GraphError, match="inside"), block():
                use()
    with pytest.raises(kg.GraphError, match="check_races"):
        recorded(lambda: checked[1](x))
    for use, error in [(lambda: graph.replay(-1), ValueError), (lambda: graph.replay(1.5), TypeError)]:
        with pytest.raises(error, match="times must"):
            use()
    with pytest.raises(TypeError, match="graph cannot be copied"):
        pickle.dumps(graph)
    kg.set_deterministic(True)
    try:
        with pytest.raises(kg.GraphError, match="deterministic"):
            graph.replay()
    finally:
        kg.set_deterministic(False)


def test_an_error_in_a_replay_names_its_line_and_skips_the_rest():
    x, index = kg.ones(4, requires_grad=True), kg.array([0, 1])
    optimizer, loss = kg.optim.SGD(x, lr=0.25), kg.zeros(())
    with kg.Graph() as graph:
        with kg.Tape(loss=loss):
            total[2](kg.gather(x, index), loss)  # <- the gather
        optimizer.step()
    index.assign([0, 4])
    with pytest.raises(kg.BoundsError) as caught:
        graph.replay(3)
        kg.synchronize()
    assert (caught.value.filename, caught.value.lineno) == (__file__, marked_line("the gather"))
    index.assign([2, 2])
    graph.replay()
    assert x.numpy().tolist() == [0.5, 0.5, 0, 1]


def test_a_replay_in_another_thread_is_not_missed_by_an_open_tape():
    x, y = kg.ones(4, requires_grad=True), kg.zeros(4)
    graph = recorded(lambda: y.assign(x))
    with kg.Tape(), pytest.raises(kg.GradientError, match="another thread"):
        (thread := threading.Thread(target=graph.replay)).start()
        thread.join()
        total[4](y, kg.zeros(()))


@kg.kernel
def count_up(steps):
    steps[kg.tid()] += 1


@pytest.mark.cpu_only
def test_ctrl_c_stops_a_replay_between_two_steps():
    first, second = kg.zeros(1, kg.i64), kg.zeros(1, kg.i64)
    graph = recorded(lambda: [count_up[1](each) for each in [first] * 50 + [second] * 50])
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        (timer := threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))).start()
        with pytest.raises(KeyboardInterrupt):
            graph.replay(10**15)
        timer.join()
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert first.item() == second.item() > 50


# Memory


def test_a_graph_keeps_its_arrays_alive():
    x, y = kg.ones(4), kg.zeros(())
    graph, buffer = recorded(functools.partial(total[4], x, y)), weakref.ref(x.views[0].buffer)
    del x
    gc.collect()
    graph.replay()
    assert y.item() == 8 and buffer()
    del graph
    assert buffer() is None


@pytest.mark.cpu_only
def test_memory_stays_flat_over_many_replays():
    w, loss = kg.ones(1, requires_grad=True), kg.zeros(())
    optimizer = kg.optim.Adam(w)

    def step():
        with kg.Tape(loss=loss):
            jitter[8](x := kg.zeros(8), w)
            total[8](x, loss)
        optimizer.step()

    graph = recorded(step)
    graph.replay(10)
    tracemalloc.start()
    try:
        graph.replay(5000)
        assert tracemalloc.get_traced_memory()[1] < 20_000
    finally:
        tracemalloc.stop()


@kg.kernel
def wobble(x):
    x[kg.tid()] = kg.sin(x[kg.tid()])


@pytest.mark.cpu_only
def test_a_checkpointed_tape_saves_memory_in_a_graph_too():
    steps, n = 400, 1 << 13
    w, loss = kg.ones(n, kg.f64, requires_grad=True), kg.zeros((), kg.f64)

    def step():
        with kg.Tape(loss=loss, checkpoint=True):
            x = w.copy()
            for _ in range(steps):
                wobble[n](x)
            total[n](x, loss)

    step()
    tracemalloc.start()
    try:
        graph = recorded(step)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * n * steps / 2
    w.fill(0.5)
    graph.replay()
    x, slope = 0.5, 1.0
    for _ in range(steps):
        x, slope = np.sin(x), slope * np.cos(x)
    np.testing.assert_allclose(w.grad.numpy(), 2 * x * slope, rtol=1e-11)


# Fills, copies and sums, for which a replay has code of its own

SCALARS = ["f32", "f64", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "bool"]


@pytest.mark.heavy
def test_casts_are_those_of_a_plain_run():
    floats = [
        0.0,
        -0.0,
        1.9,
        -1.9,
        255.5,
        -129.0,
        2.0**31,
        -(2.0**31),
        2.0**63,
        2.0**64,
        np.inf,
        -np.inf,
        np.nan,
    ]
    integers = np.array([0, 1, -1, 127, 128, 256, -(2**15), 2**31, 2**32 + 1, 2**62 + 2**38 + 1, -(2**63)])
    types = [bool if name == "bool" else getattr(kg, name) for name in SCALARS]
    filled = [kg.array(np.array(floats if t in (kg.f32, kg.f64) else integers)).astype(t) for t in types]
    sources = [kg.zeros_like(each) for each in filled]
    with kg.Graph() as graph:
        results = [source.astype(dtype) for source in sources for dtype in types]
    for source, each in zip(sources, filled, strict=True):
        source.assign(each)
    graph.replay()
    expected = [
        convert(each.numpy(), result.numpy().dtype) for each in filled for result in results[: len(types)]
    ]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted, strict=True)


@pytest.mark.parametrize("rows", [5, pytest.param(30_001, marks=pytest.mark.cpu_only)])
def test_strided_overlapping_and_broadcast_writes(rows):
    def block(a, wide, row):
        a[1:] = a[:-1]
        a[::2, ::-1, 0] = row
        a[..., 1:3] = 2.5
        a[0, :, 3] = np.arange(3.0)
        wide[...] = a[::-1]

    rng = np.random.default_rng(0)
    data = [
        rng.normal(size=shape).astype(t) for shape, t in [((rows, 3, 9), "f"), ((rows, 3, 9), "d"), (3, "f")]
    ]
    arrays = [kg.zeros_like(kg.array(each)) for each in data]
    graph = recorded(lambda: block(*arrays))
    for array, each in zip(arrays, data, strict=True):
        array.assign(each)
    graph.replay()
    block(*data)
    for array, each in zip(arrays, data, strict=True):
        np.testing.assert_array_equal(array.numpy(), each)


@pytest.mark.cpu_only
def test_the_adjoint_of_a_broadcast_sums_in_f64():
    data = np.array([1.0, 2.0], np.float32)
    row = kg.ones(3, requires_grad=True)
    repeated = kg.asarray(np.lib.stride_tricks.as_strided(data, (2, 3), (4, 0)), requires_grad=True)
    seed = kg.zeros((50_000, 2, 3))
    with kg.Graph() as graph:
        with kg.Tape() as tape:
            y, z = kg.zeros_like(seed), kg.zeros_like(seed)
            y.assign(row)
            z.assign(repeated)
        tape.backward(grads={y: seed, z: seed})
    seed.fill(0.1)
    graph.replay()
    np.testing.assert_allclose(row.grad.numpy(), 10_000, rtol=2e-7)
    np.testing.assert_allclose(repeated.grad.numpy(), 15_000, rtol=2e-7)


@pytest.mark.cpu_only
def test_a_replay_follows_the_number_of_threads():
    index, out = kg.array(np.arange(300_000, dtype=np.int32) % 7), kg.zeros(7, kg.f64)
    graph = recorded(lambda: kg.scatter_add(out, 1.0, index))
    try:
        for count in (1, 5, 2):
            kg.set_num_threads(count)
            graph.replay()
    finally:
        kg.set_num_threads(None)
    assert out.numpy().tolist() == (4 * np.bincount(index.numpy())).tolist()


@pytest.mark.cuda
def test_a_graph_may_use_both_devices():
    host, device = kg.full(4, 2.0, device="cpu"), kg.zeros(4, device="cuda")

    def step():
        device.assign(host)
        square[4](device)
        host.assign(device)
        square[4](host)

    recorded(step).replay()
    assert host.numpy().tolist() == [2.0**16] * 4


# With the other features


class Cube(kg.CustomOp):
    def eval(self, x):
        self.x = x
        return x * x * x

    def vjp(self, g):
        return 3.0 * g * self.x * self.x


@pytest.mark.heavy
def test_a_gradient_penalty_with_a_product_and_a_custom_op():
    rng = np.random.default_rng(0)
    w, x = (kg.zeros(shape, kg.f64, requires_grad=True) for shape in [(3, 3), (3, 1)])
    with kg.Graph() as graph:
        kg.zero_grad(w)
        with kg.Tape() as outer:
            with kg.Tape() as inner:
                energy = kg.sum(Cube.apply(w @ x))
            (force,) = inner.gradient(energy, [x])
            penalty = kg.sum(force * force)
        outer.backward(penalty)
    for _ in range(2):
        w.assign(a := rng.normal(size=(3, 3)))
        x.assign(v := rng.normal(size=(3, 1)))
        graph.replay()
        y = a @ v
        f = 3 * a.T @ y**2
        np.testing.assert_allclose(force.numpy(), f, rtol=1e-12)
        np.testing.assert_allclose(w.grad.numpy(), 6 * y**2 @ f.T + 12 * (y * (a @ f)) @ v.T, rtol=1e-11)


def test_pending_expressions_keep_their_place_around_a_graph():
    x = kg.array([1.0, 2.0])
    early = x + 1.0
    with kg.Graph() as graph:
        x *= early
        inside = x * 10.0
    late = x - 1.0
    graph.replay()
    assert [each.numpy().tolist() for each in (early, late, inside)] == [[2, 3], [1, 5], [40, 180]]


def test_a_replay_restores_a_part_from_the_middle_of_an_array():
    @kg.kernel
    def tail_squared(x, y):
        y[kg.tid()] = x[kg.tid() + 30] ** 2

    w, y = kg.ones(32, requires_grad=True), kg.zeros(2)
    with kg.Graph() as graph:
        with kg.Tape() as tape:
            tail_squared[2](x := w.copy(), y)
            x.fill(0.0)
        tape.backward(grads={y: np.ones(2)})
    w.fill(3.0)
    graph.replay()
    assert w.grad.numpy().tolist() == [0] * 30 + [2 + 6] * 2


@pytest.mark.cpu_only
def test_numpy_memory_is_read_anew_but_numpy_may_not_write_it_in_the_block():
    table, loss = np.ones((4, 2), np.float32), kg.zeros(())

    def step():
        square[4](table[:, 0])
        kg.asarray(table)[1:3].assign(2.0)
        total[4](table[:, 0], loss)

    graph = recorded(step)
    table[:] = 3
    loss.fill(0)
    graph.replay()
    assert loss.item() == 2 * 81 + 2 * 4
    for later in (table[:, 0], table.ravel()[:4]):
        with pytest.raises(kg.GraphError, match="through NumPy") as caught, kg.Graph():
            total[4](table[:, 0], loss)
            table[0, 0] += 1
            total[4](later, loss)  # <- the second use
        assert caught.value.lineno == marked_line("the second use")
    with pytest.raises(kg.GraphError, match="through NumPy"), kg.Graph():
        total[4](table[:, 0], loss)
        table[0, 0] += 1


@kg.kernel
def wait_for(flags):
    flags[0] = 1
    while kg.atomic_add(flags, 1, 0) == 0:
        pass


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_refuses_a_graph_that_another_thread_was_replaying():
    flags = np.array([0, 1], np.int32)
    graph = recorded(lambda: wait_for[1](flags))
    flags[:] = 0
    (thread := threading.Thread(target=graph.replay)).start()
    while not flags[0]:
        thread.join(0.001)
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            graph.replay()
        except kg.GraphError:
            os._exit(0)
        finally:
            os._exit(1)
    flags[1] = 1
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
