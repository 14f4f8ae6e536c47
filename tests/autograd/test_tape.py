"""The tape: chains of launches, seeds, host writes, what it saves, and what it refuses."""

import gc
import threading
import weakref

import numpy as np
import pytest
from differences import assert_close, check_program, constant, doubles, marked_line, parameter

import kerngrad as kg


@kg.kernel
def multiply(a, b, out):
    i = kg.tid()
    out[i] = a[i] * b[i]  # <- product


@kg.kernel
def sum_squares(x, loss):
    loss[()] += x[kg.tid()] ** 2


def product(a, b):
    out = kg.zeros_like(a)
    multiply[len(a)](a, b, out)
    return out


def test_a_chain_of_launches_needs_no_flags_on_intermediates(rng):
    def program(x, y):
        return product(product(x, y), product(x, x))

    check_program(program, lambda x, y: x**3 * y, rng.randn(2, 9))


def test_gradients_accumulate_until_they_are_cleared():
    x, loss = parameter([1.0, 2.0]), doubles()
    for rounds in (1, 2):
        with kg.Tape() as tape:
            sum_squares[2](x, loss)
        tape.backward(loss)
        assert_close(x.grad, [2 * rounds, 4 * rounds])
    assert loss.grad is None
    with kg.Tape(loss=loss, clear_gradients=False):
        sum_squares[2](x, loss)
    assert (loss.item(), *x.grad.numpy()) == (5, 6, 12)
    with kg.Tape(loss=loss) as tape:
        sum_squares[2](x, loss)
    assert_close(x.grad, [2, 4])
    tape.zero()
    assert_close(x.grad, [0, 0])
    x.grad = [1, 1]
    kg.zero_grad({"nested": [x]})
    assert_close(x.grad, [0, 0])


def test_seeds_for_several_arrays_and_for_a_view():
    x, seed = parameter([1.0, 2.0, 3.0]), constant([10.0, 20.0])
    with kg.Tape() as tape:
        square = product(x, x)
        cube = product(square, x)
    tape.backward(grads={square[1:]: seed, cube: [1, 0, 0], x: np.ones(3)})
    assert_close(x.grad, [4, 41, 121])
    assert_close(seed, [10, 20])


def test_host_copies_casts_and_broadcasts_are_differentiable(rng):
    def program(x, k):
        grid = doubles((3, 4))
        grid.assign(x)
        grid[1] = k
        grid[2, 1:] = grid[2, :-1]
        grid[0, 0] = 5.0
        flat = kg.array(grid).reshape(12).to(grid.device)
        return product(flat, flat.astype(kg.f32).astype(kg.f64))

    def reference(x, k):
        return np.concatenate([[5.0], x[1:], [k] * 4, x[:1], x[:-1]]) ** 2

    check_program(program, reference, [rng.randn(4), 0.5])


def test_arrays_may_be_overwritten_before_backward(rng):
    values = rng.randn(100)
    x, c, loss = parameter(values), constant(np.arange(100.0)), doubles()
    with kg.Tape() as tape:
        y = product(x, c)
        sum_squares[100](y, loss)
    assert tape.nbytes == 0
    c[7] = -1.0
    assert tape.nbytes == 8
    multiply[100](c, c, y)
    c.fill(3.0)
    y.fill(4.0)
    assert tape.nbytes == 8 + 2 * 800
    tape.backward(loss)
    assert_close(x.grad, 2 * values * np.arange(100.0) ** 2, 1e-12)
    assert (c.numpy() == 3).all() and (y.numpy() == 4).all()


@pytest.mark.cpu_only
def test_memory_that_others_can_write_is_saved_once_for_each_value():
    x, data, late, loss = parameter([1.0, 2.0]), np.array([3.0, 4.0]), constant([1.0, 1.0]), doubles()
    products = [doubles(2) for _ in range(3)]
    with kg.Tape() as tape:
        for y in products:
            multiply[2](x, data, y)
            sum_squares[2](y, loss)
        assert tape.nbytes == 16
        data[:] = 1.0
        multiply[2](x, data, y := doubles(2))
        sum_squares[2](product(y, late), loss)
    data[:] = np.from_dlpack(late)[:] = np.nan
    tape.backward(loss)
    assert_close(x.grad, [2 * (27 + 1), 4 * (48 + 1)])


@pytest.mark.cpu_only
def test_a_parameter_on_a_field_of_numpy_records():
    records = np.zeros(3, [("tag", "u1"), ("value", "f8")])
    records["value"] = [1, 2, 3]
    x = kg.asarray(records["value"])
    x.requires_grad = True
    with kg.Tape() as tape:
        multiply[3](x, x, x)
    tape.backward(grads={x: 1.0})
    assert_close(x.grad, [2, 4, 6])


@pytest.mark.cpu_only
def test_a_derivative_is_not_written_into_numpy():
    x, out = parameter([1.0, 2.0]), np.zeros(2)
    with kg.Tape(), pytest.raises(kg.GradientError, match="`out`") as caught:
        multiply[2](x, x, out)
    assert caught.value.lineno == marked_line("product")
    assert not out.any()


def test_retain_graph_and_the_end_of_a_recording():
    x = parameter([3.0])
    with kg.Tape() as tape:
        multiply[1](x, x, x)
        multiply[1](x, x, x)
    tape.backward(x, retain_graph=True)
    tape.backward(x)
    assert (x.item(), x.grad.item()) == (81, 2 * 4 * 27)
    with pytest.raises(kg.GradientError, match="retain_graph"):
        tape.backward(x)
    with tape:  # A freed tape starts afresh.
        y = product(x, x)
    tape.zero()
    tape.backward(y)
    assert x.grad.item() == 162


def test_watch():
    x, c = parameter([2.0]), constant([5.0])
    with kg.Tape() as tape:
        y = product(x, x)
        tape.watch(y, c, x)
        z = product(y, c)
        multiply[1](y, y, y)
        z = product(z, y)
    tape.backward(z)  # c y^3
    assert (y.grad.item(), c.grad.item(), x.grad.item(), z.grad) == (240, 64, 960, None)


def test_misuse():
    x, loss = parameter([1.0, 2.0]), doubles()
    with kg.Tape() as tape:
        y = product(x, x)
        sum_squares[2](constant([1.0, 2.0]), loss)
    with pytest.raises(kg.GradientError, match="already holds"), tape:
        pass
    with pytest.raises(kg.GradientError, match="requires_grad"):
        tape.backward(loss)
    with pytest.raises(ValueError, match="one number"):
        tape.backward(y)
    with pytest.raises(ValueError, match="seed"):
        tape.backward(grads={y: [1, 2, 3]})
    with pytest.raises(TypeError, match=r"kg\.Array"):
        tape.backward(1.0)
    with pytest.raises(TypeError, match="loss"):
        tape.backward()
    tape.backward(grads={y: 1})
    assert_close(x.grad, [2, 4])


def test_a_failed_launch_spoils_its_tape_and_no_other():
    x, loss = parameter([1.0, 2.0]), doubles()
    with kg.Tape() as sound:
        y = product(x, x)
    with kg.Tape() as tape, pytest.raises(kg.BoundsError):
        sum_squares[3](x, loss)
        kg.synchronize()
    with pytest.raises(kg.GradientError, match="failed"):
        tape.backward(loss)
    sound.backward(grads={y: 1})
    assert_close(x.grad, [2, 4])


def test_a_dropped_tape_holds_nothing():
    x = parameter([1.0])
    gc.disable()
    try:
        with kg.Tape() as tape:
            buffer = weakref.ref(product(x, x).views[0].buffer)
        assert buffer() is not None
        del tape
        assert buffer() is None
    finally:
        gc.enable()


def test_threads_share_an_input():
    shared, start = parameter(np.ones(50)), threading.Barrier(3, timeout=120)

    def work(factor):
        start.wait()
        for _ in range(10):
            with kg.Tape() as tape:
                y = product(shared, constant(np.full(50, factor)))
            tape.backward(grads={y: 1})

    threads = [threading.Thread(target=work, args=(factor,)) for factor in (1.0, 10.0, 100.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(shared.grad, np.full(50, 1110))
