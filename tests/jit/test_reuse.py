"""What launches and tapes use again: analyses, adjoints and memory. None of it may change a result."""

import logging
import runpy
import signal

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.compiler import backend
from kerngrad.jit.analysis.intervals import DisjointStores, Regions
from kerngrad.jit.analysis.memo import LaunchParams
from kerngrad.protocol.index_expr import Access, AccessSet, IndexExpr
from kerngrad.runtime.cpu import allocator


@pytest.fixture
def adjoints(caplog, monkeypatch, tmp_path):
    """Gives how many adjoints have been compiled, from an empty cache."""
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "kerngrad")
    return lambda: sum("(adjoint): compiled" in message for message in caplog.messages)


def test_no_adjoint_is_compiled_until_backward_needs_it(adjoints):
    @kg.kernel
    def square(x, y):
        y[kg.tid()] = x[kg.tid()] ** 2

    @kg.kernel
    def aside(x, y):
        y[kg.tid()] = kg.sin(x[kg.tid()])

    x, y, z = kg.array([1.0, 2.0], requires_grad=True), kg.zeros(2), kg.zeros(2)
    with kg.Tape() as tape:
        square[2](x, y)
        aside[2](x, z)
    assert adjoints() == 0
    tape.backward(grads={y: [1, 1]})
    assert (adjoints(), x.grad.numpy().tolist()) == (1, [2, 4])


def test_the_ends_of_a_simulation_borrow_the_adjoint_of_its_middle(adjoints):
    @kg.kernel
    def step(x, v, new_x, new_v):
        i = kg.tid()
        new_x[i], new_v[i] = x[i] * x[i] + v[i], x[i] + 2.0 * v[i]

    x = start = kg.array([0.5])
    v = v0 = kg.array([0.25], requires_grad=True)
    with kg.Tape() as tape:
        for _ in range(4):
            step[1](x, v, new_x := kg.zeros(1), new_v := kg.zeros(1))
            x, v = new_x, new_v
    start.fill(np.nan)  # The first step had no need of it.
    tape.backward(grads={x: [1]})
    x, v, dx, dv = 0.5, 0.25, 0, 1
    for _ in range(4):
        x, v, dx, dv = x * x + v, x + 2 * v, 2 * x * dx + dv, dx + 2 * dv
    assert (adjoints(), v0.grad.item()) == (1, pytest.approx(dx))


def test_no_adjoint_is_borrowed_that_would_follow_stale_indices():
    @kg.kernel
    def add(a, b, at, out):
        out[kg.tid()] = a[kg.tid()] + b[at[kg.tid()]]

    a, at, (first, second) = kg.ones(1, requires_grad=True), kg.array([0]), (kg.zeros(1), kg.zeros(1))
    with kg.Tape() as tape:
        add[1](a, kg.ones(1), at, first)
        add[1](first, a, kg.array([0]), second)
    at.fill(1000)
    tape.backward(grads={second: [1]})
    assert a.grad.item() == 2


@pytest.mark.cpu_only
def test_a_rule_for_a_range_of_arguments_agrees_with_each_of_them(rng):
    views, ops = (
        kg.zeros((9, 30)).views,
        ["add", "sub", "add", "sub", "mul", "min", "max", "floordiv", "mod", "and", "shl", "lt", "eq"],
    )
    for _ in range(60):
        nodes = [
            IndexExpr("thread", "i32", (), (0,)),
            *(IndexExpr("argument", "i32", (), (n,)) for n in range(2)),
        ]
        nodes += [IndexExpr("constant", "i32", (), (int(n),)) for n in rng.randint(1, 5, 2)]
        for op in rng.choice(ops, 3):
            nodes.append(IndexExpr(str(op), "i32", tuple(rng.randint(len(nodes), size=2).tolist())))
        accesses = [Access(0, "store", (int(rng.randint(8)), n), -1, (), ()) for n in (6, 7)]
        for analysis in Regions(AccessSet(nodes, accesses)), DisjointStores(AccessSet(nodes, accesses)):
            for numbers in rng.randint(-3, 12, (40, 2)):
                expected = analysis.compute(LaunchParams((4,), views, dict(enumerate(numbers.tolist()))))
                assert analysis((4,), views, numbers.astype("<i8").tobytes()) == expected


def test_a_moving_index_is_worked_out_a_few_times_and_still_checked(monkeypatch):
    @kg.kernel
    def advance(x, t: int):
        x[t + 1, kg.tid()] = 0.5 * x[t, kg.tid()] ** 2 + 0.5

    calls, compute = [], Regions.compute
    monkeypatch.setattr(Regions, "compute", lambda *args: calls.append(1) or compute(*args))
    x = kg.ones((41, 2), requires_grad=True)
    with kg.Tape() as tape:
        for t in range(40):
            advance[2](x, t)
    tape.backward(grads={x[40]: [1, 1]})
    assert x.grad.numpy().tolist() == [[1, 1]] + [[0, 0]] * 40 and len(calls) < 12
    with pytest.raises(IndexError):
        advance[2](x, 40)
        kg.synchronize()


@kg.kernel
def add_squares(x, loss):
    loss[()] += x[kg.tid()] ** 2


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("replace", [False, True])
def test_a_failure_in_backward_leaves_the_gradients_as_they_were(error, replace):
    class Failing(kg.CustomOp):
        def eval(self, x):
            return x

        def vjp(self, grad):
            raise error

    x, loss = kg.ones(2, requires_grad=True), kg.zeros(())
    x.grad = [5, 6]
    with pytest.raises(error), kg.Tape(loss=loss, clear_gradients=replace):
        add_squares[2](Failing.apply(x), loss)
        add_squares[2](x, loss)
    assert x.grad.numpy().tolist() == [5, 6]


@pytest.mark.cpu_only
def test_ctrl_c_waits_while_gradients_change(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    a, b, loss = kg.ones(1, requires_grad=True), kg.ones(1, requires_grad=True), kg.zeros(())
    a.grad = b.grad = [1]
    device = a.views[0].buffer.device

    def add(dst, src, add=device.add):
        add(dst, src)
        if dst.buffer is not loss.views[0].buffer and dst.shape:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(device, "add", add)
    with pytest.raises(KeyboardInterrupt), kg.Tape(loss=loss, clear_gradients=False):
        add_squares[1](a, loss)
        add_squares[1](b, loss)
    assert (a.grad.item(), b.grad.item()) == (3, 3)


@pytest.mark.cpu_only
@pytest.mark.parametrize("size", [3, 200_000])
@pytest.mark.parametrize("hold", [lambda grad: grad, np.asarray, np.from_dlpack])
def test_whatever_refers_to_a_gradient_sees_it_replaced(size, hold):
    x, loss = kg.ones(size, requires_grad=True), kg.zeros(())
    held = hold(x.grad)
    for value in (1, 2):
        x.fill(value)
        with kg.Tape(loss=loss):
            add_squares[size](x, loss)
        assert (np.asarray(held) == 2 * value).all()


@pytest.mark.cpu_only
def test_memory_is_used_again_zeroed_but_not_while_a_view_of_it_lives():
    allocator.release()
    size = 1 << 18
    row = np.asarray(kg.ones(size))[5:]
    freed = np.asarray(kg.full(size, 2.0)).ctypes.data
    again = np.asarray(kg.zeros(size))
    assert abs(again.ctypes.data - freed) < 4096 and not again.any() and (row == 1).all()


@pytest.mark.cpu_only
def test_the_unused_memory_is_bounded():
    arrays = [kg.empty(1 << 20) for _ in range(40)]
    arrays.clear()
    assert allocator.SPARE_BYTES // 2 < sum(map(len, allocator._free_list.blocks)) <= allocator.SPARE_BYTES


def test_a_kernel_that_has_only_moved_shares_machine_code_but_not_its_errors(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path))
    texts, generate = [], backend.generate
    monkeypatch.setattr(backend, "generate", lambda text, *rest: texts.append(text) or generate(text, *rest))
    source = "import kerngrad as kg\n@kg.kernel\ndef put(x, at):\n    x[at[0]] = {}\n"
    counts = []
    for blank_lines, number in [(0, 1.0), (10, 1.0), (20, 2.0)]:
        (path := tmp_path / f"after_{blank_lines}.py").write_text("\n" * blank_lines + source.format(number))
        put, x = runpy.run_path(str(path))["put"], kg.zeros(2)
        put[1](x, kg.array([1]))
        assert x.numpy().tolist() == [0, number]
        with pytest.raises(IndexError, match=f"line {blank_lines + 4}"):
            put[1](x, kg.array([2]))
            x.numpy()
        counts.append(len(texts))
    assert 0 < counts[0] == counts[1] < counts[2]
