"""Deferred and fused array expressions: how few launches they take, and that nothing else shows."""

import itertools
import operator
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, check_program, constant, marked_line, parameter

import kerngrad as kg
from kerngrad.jit import launcher
from kerngrad.ops import fusion


@pytest.fixture
def launches(monkeypatch):
    """A list that collects the program of each launch of an expression."""
    kg.synchronize()
    seen, launch = [], launcher.launch
    monkeypatch.setattr(
        launcher, "launch", lambda program, *rest: (seen.append(program), launch(program, *rest))
    )
    return seen


def written(launches):
    """How many arrays each launch has written."""
    return [len(program.writes) for program in launches]


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@kg.kernel
def overwrite(x: kg.Array[float]):
    x[kg.tid()] = 7.0


# What is fused


def test_a_reduction_computes_its_chain_and_stores_no_named_intermediate(rng, launches):
    def loss(xp, x, gain):
        r, d = gain * xp.tanh(x) - 0.5, x[1:] - x[:-1]
        return xp.mean(xp.sqrt(r * r + 1.0)) + 0.5 * xp.mean(xp.log1p(d**2))

    a, total = rng.randn(50), kg.zeros((), kg.f64)
    total += loss(kg, constant(a), constant(1.5))
    kg.synchronize()
    assert written(launches) in ([1, 1], [1, 1, 1])  # The CPU needs no launch for single numbers.
    assert_close(total, loss(np, a, 1.5), 1e-13)
    check_program(lambda *xs: loss(kg, *xs), lambda *xs: loss(np, *xs), [a[:6], np.array(1.5)])


def test_each_kind_of_consumer_computes_its_operand(launches):
    x, out, index = constant([1.0, -2.0, 3.0]), kg.zeros(3, kg.f64), kg.array([0, 1, 1])
    for consume, expected in [
        (lambda: kg.max(x * x - 1.0), 8),
        (lambda: (x * 1.5).astype(int) + 1, [2, -2, 5]),
        (lambda: kg.map(lambda a: a if a > 0 else 0.0, x * 2.0), [2, 0, 6]),
        (lambda: kg.gather(x, index + 1), [-2, 3, 3]),
        (lambda: out.assign(x * x) or out, [1, 4, 9]),
        (lambda: kg.scatter_add(out, -x, index) or out, [0, 3, 9]),
    ]:
        launches.clear()
        assert consume().numpy().tolist() == expected and len(launches) == 1


def test_a_result_that_nobody_reads_is_not_computed(launches):
    y = kg.sin(kg.ones((2, 3))) > 0.5
    assert (y.shape, y.dtype, y.device, y.ndim, len(y)) == ((2, 3), kg.bool, kg.get_device(), 2, 2)
    del y
    kg.synchronize()
    assert not launches


def test_an_intermediate_is_stored_when_a_second_launch_needs_it(launches):
    e = kg.exp(constant([0.0, 1.0]))
    for _ in range(3):
        assert_close(kg.sum(e * e), 1 + np.e**2, 1e-14)
    assert_close(e, [1, np.e], 1e-14)
    assert written(launches) == [1, 2, 1]


def test_only_a_cheap_operand_is_computed_for_each_element_of_a_broadcast(launches):
    x, row = kg.ones((4, 2), kg.f64), constant([0.0, 1.0])
    assert kg.sum(x * (row + 1.0)).item() == 12 and len(launches) == 1
    assert_close(kg.sum(x * kg.exp(kg.sin(row))), 4 + 4 * np.exp(np.sin(1)), 1e-14)
    assert len(launches) == 3


def test_a_long_loop_repeats_a_few_kernels(launches):
    def simulate(x, v):
        energy = x * 0.0
        for _ in range(700):
            v = v - 0.01 * x
            x = x + 0.01 * v
            energy = energy + x * x
        return energy

    assert simulate(constant([1.0]), constant([0.0])).item() == simulate(1.0, 0.0)
    assert len(launches) < 300 and len(set(launches)) <= 4


@pytest.mark.cpu_only
def test_pending_arrays_keep_little_dropped_memory_alive():
    rows, buffers = [], []
    for n in range(12):
        large = kg.full((8, 1 << 20), n)
        rows.append(large[0, :2] * 2)
        buffers.append(weakref.ref(large.views[0].buffer))
        assert sum(buffer() is not None for buffer in buffers) <= 4
    assert [row.numpy()[0] for row in rows] == [2 * n for n in range(12)]


def test_shifted_slices_of_one_array_are_one_argument(rng, launches):
    def laplacian(u):
        return u[1:-1, :-2] + u[:-2, 1:-1] * u[2:, 1:-1] + u[1:-1, 2:] - 4.0 * u[1:-1, 1:-1]

    def wrapped(u):  # Its hull would start before the array does.
        flat = u.reshape(-1)
        return flat[:15].reshape(3, 5)[:, :4] * flat[4:19].reshape(3, 5)[:, :4]

    for program, arrays in [(laplacian, 2), (wrapped, 3)]:
        launches.clear()
        check_program(program, program, [rng.randn(4, 5)])
        assert len(launches[0].interface.names) == arrays


# What each step means


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_on_single_numbers_takes_no_launch_and_rounds_as_numpy_does(dtype, rng, launches):
    numbers = [*rng.randn(6), 0.0, -0.0, 1e-40, 3e38, np.inf, np.nan]
    for a, b in itertools.product(map(dtype, numbers), repeat=2):
        for name in ("add", "sub", "mul", "lt", "ne") + ("truediv",) * bool(a and b):
            function, x = getattr(operator, name), kg.array(a, dtype)
            with np.errstate(all="ignore"):
                expected = function(a, b), function(dtype(0.1), a), function(a * b, dtype(3))
            found = function(x, kg.array(b, dtype)), function(0.1, x), function(x * float(b), 3)
            np.testing.assert_array_equal([each.numpy() for each in found], expected, strict=True)
    total, half = kg.zeros((), dtype), kg.array(0.5, dtype)
    before = kg.ones(2, dtype) * total
    total += half * half
    half.assign(total - 1.0)
    assert len(launches) == 1 and (before.numpy().tolist(), total.item(), half.item()) == (
        [0, 0],
        0.25,
        -0.75,
    )
    assert (half / 0.0).item() == -np.inf and (kg.ones(2, dtype) * (half + 1.0)).numpy().tolist() == [
        0.25
    ] * 2


def test_no_product_is_fused_with_a_sum_of_a_later_step(rng):
    a, b, c = rng.randn(3, 200).astype(np.float32)
    np.testing.assert_array_equal((kg.array(a) * kg.array(b) + kg.array(c)).numpy(), a * b + c)


def test_each_step_has_its_own_precision():
    n, x = kg.array([1, 2]), constant([1.0, 1.0])
    assert ((n / 3) * x).numpy().tolist() == [np.float32(1) / np.float32(3), np.float32(2) / np.float32(3)]
    side = kg.array(100_000)
    assert (side * side * 1.0).item() == np.float32(10**10 - 2 * 2**32)
    assert (~(n > 1) * 5).numpy().tolist() == [5, 0]


def test_what_may_fail_or_draw_is_launched_at_its_line():
    with pytest.raises(kg.KernelError, match="division") as raised:
        (kg.arange(3) + 1) // (kg.arange(3) * 2)  # <- zero
        kg.synchronize()
    assert raised.value.lineno == marked_line("zero")
    x, noise = kg.zeros(4), lambda a: a + kg.random()
    kg.seed(1)
    first, second = kg.map(noise, x), kg.map(noise, x)
    late = second.numpy()
    kg.seed(1)
    assert kg.map(noise, x).numpy().tolist() == first.numpy().tolist() != late.tolist()


def test_an_error_of_an_adjoint_names_the_line_of_its_step():
    x = parameter([0.0, 1.0])
    with kg.Tape() as tape:
        y = x * 2.0
        y = kg.sqrt(y)  # <- root
        loss = kg.sum(y + 1.0)
    with pytest.raises(kg.GradientError) as raised:
        tape.backward(loss, check_nan=True)
    assert raised.value.lineno == marked_line("root")


# What it reads


def test_operands_keep_their_values_through_repeated_launches_and_other_threads():
    x = constant([1.0, 2.0])
    for write in [lambda: overwrite[2](x)] * 4 + [lambda: in_a_thread(lambda: overwrite[2](x))]:
        x.assign([1.0, 2.0])
        y = x * x
        z = y + 1.0
        write()
        assert z.numpy().tolist() == [2, 5]
    y = x * 2.0
    z = y + 1.0
    y.fill(0.0)
    assert z.numpy().tolist() == [15, 15]


def test_a_host_value_and_a_gradient_keep_their_values():
    shift, x = kg.vec2(1, 2), parameter([1.0, 2.0])
    moved = kg.zeros(1, kg.vec2) + shift
    shift[0] = 9
    assert pickle.loads(pickle.dumps(moved)).numpy().tolist() == [[1, 2]]
    seen = []
    for _ in range(2):
        with kg.Tape() as tape:
            loss = kg.sum(x * x)
        tape.backward(loss)
        seen.append(x.grad * 1.0)
    assert [each.numpy().tolist() for each in seen] == [[2, 4], [4, 8]]


def test_another_thread_may_be_the_first_to_read_what_a_tape_has_recorded():
    x = parameter([1.0, 2.0])
    with kg.Tape() as tape:
        y = x * x
        assert in_a_thread(y.numpy).tolist() == [1, 4]
        loss = kg.sum(y)
    tape.backward(loss)
    assert x.grad.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("stop", [kg.suspend_grad, kg.disable_grad])
def test_a_derivative_is_stopped_from_that_line_on(stop):
    x = parameter([1.0, 2.0])
    with kg.Tape() as tape:
        middle = x * 3.0
        before = middle * middle
        stop(middle)
        loss = kg.sum(before + middle * 100.0)
    tape.backward(loss)
    assert x.grad.numpy().tolist() == [18, 36]


def test_a_watch_counts_only_later_uses():
    x = constant([1.0, 2.0])
    with kg.Tape() as tape:
        before = x * 100.0
        tape.watch(x)
        loss = kg.sum(before + x * x)
    tape.backward(loss)
    assert x.grad.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("checkpoint", [False, heavy(True)])
def test_arrays_that_are_pending_at_the_end_of_a_block_are_on_its_tape(checkpoint, launches):
    x = parameter([1.0, 2.0])
    with kg.Tape(checkpoint=checkpoint) as tape:
        square = x * x
        cube = square * x
    assert written(launches) == [2]
    tape.backward(grads={square: [1, 0], cube: [0, 1]})
    assert x.grad.numpy().tolist() == [2, 12]


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_single_numbers_have_the_bits_of_a_launch(dtype, launches):
    numbers = np.array([0.3, -2.5, 0.0, 1e30, np.inf, np.nan], dtype)
    functions = [
        kg.sin,
        operator.neg,
        kg.isnan,
        lambda x: x**2,
        lambda x: kg.clamp(x, 0.25, 1.0),
        lambda x: kg.max(x, -x),
    ]
    for function in functions:
        launched = function(kg.array(numbers)).numpy()
        function(kg.array(numbers[0]))
        launches.clear()
        found = [function(kg.array(number)).numpy() for number in numbers]
        np.testing.assert_array_equal(found, launched, strict=True)
        assert not launches
    assert kg.clamp(kg.array(dtype(5)), 2.0, 3.0).item() == 3
    np.testing.assert_allclose(kg.sin(kg.array(dtype(0.3))).item(), np.sin(0.3), rtol=1e-6)


def test_a_loop_that_branches_on_the_host_stops_making_kernels(rng, launches, monkeypatch):
    monkeypatch.setattr(fusion, "_MOST_ORDERS", 1)
    x, expected = kg.ones(3, kg.f64), np.ones(3)
    for _ in range(5):
        for choice in rng.rand(8) < 0.5:
            x, expected = (x + 1.0, expected + 1) if choice else (x * 0.5, expected * 0.5)
        assert x.numpy().tolist() == expected.tolist()
    assert len(launches) == 1 + 4 * 8


@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_chain_keeps_few_dropped_arrays_alive(in_a_block, monkeypatch):
    monkeypatch.setattr(fusion, "_MOST_RETAINED_BYTES", 1000)
    x, total, frames = kg.ones(100), kg.zeros(100), []
    with kg.FwdMode(param=kg.ones(1)) if in_a_block else kg.no_grad():
        for _ in range(20):
            frame = kg.ones(100) if in_a_block else x * 1.0
            total = total + frame
            frames.append(weakref.ref(frame.views[0].buffer))
            assert sum(each() is not None for each in frames) <= 6
    assert total.numpy().tolist() == [20] * 100


def test_a_struct_of_one_field_is_not_taken_for_that_field():
    @kg.struct
    class One:
        m: float

    p = kg.zeros(3, One)
    p.m = 2.0
    assert kg.map(lambda s, m: s.m + m, p, p.m).numpy().tolist() == [4] * 3


def test_what_another_thread_wrote_before_a_block_is_a_constant():
    w = kg.array([1.0, 2.0], requires_grad=True)
    with ThreadPoolExecutor(1) as worker:
        target = worker.submit(lambda: w * 2.0).result()
        with kg.Tape() as tape:
            h = w.copy()
            worker.submit(target.numpy).result()
            loss = kg.sum(h * target)
    tape.backward(loss)
    assert w.grad.numpy().tolist() == [2, 4]


@pytest.mark.cpu_only
def test_threads_lose_no_update_of_a_single_number():
    total = kg.zeros((), kg.f64)
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda _: [operator.iadd(total, 1.0) for _ in range(30_000)], range(3)))
    assert total.item() == 90_000


@pytest.mark.cpu_only
def test_a_broadcast_that_could_not_fit_fails_at_its_line():
    a = kg.zeros(3_000_000)
    with pytest.raises(MemoryError):
        a[:, None] - a


def test_a_checkpointed_tape_keeps_the_copy_of_a_broadcast_batch(rng):
    left, right = rng.rand(2, 1, 2, 3), rng.rand(3, 3, 2)
    a = kg.array(left, requires_grad=True)
    with kg.Tape(checkpoint=True) as tape:
        loss = kg.sum(a @ kg.array(right))
    tape.backward(loss)
    np.testing.assert_allclose(a.grad.numpy(), np.broadcast_to(right.sum((0, 2)), left.shape))


def test_a_failed_expression_raises_when_it_is_read_and_at_no_other_line():
    kept = []

    def energy(x):
        kept.append(kg.length(x))
        kept.append(kept[0] * 2.0)
        return kg.sum(kept[1] ** 2)

    with pytest.raises(kg.GradientError, match="length"):
        kg.hvp(energy, [kg.zeros(1, kg.vec3d)], [[[1.0, 2.0, 3.0]]])
    with kg.Tape():
        assert (kg.ones(2) + 1.0).numpy().tolist() == [2, 2]
    with pytest.raises(kg.GradientError, match="length"):
        kept[1].numpy()
