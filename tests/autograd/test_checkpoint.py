"""`Tape(checkpoint=True)`: the same gradients from the square root of the memory."""

import threading

import numpy as np
import pytest
from conftest import heavy
from differences import assert_close, check_program, constant, doubles, integers, parameter

import kerngrad as kg


@kg.kernel
def swirl(x, y):
    i = kg.tid()
    y[i] = x[i] + 0.1 * kg.sin(x[i])


@kg.kernel
def scale(x, factor):
    i = kg.tid()
    x[i] *= factor[i]


def swirled(x, steps):
    """The result, and its slope."""
    slope = np.ones_like(x)
    for _ in range(steps):
        x, slope = x + 0.1 * np.sin(x), slope * (1 + 0.1 * np.cos(x))
    return x, slope


def in_place(x, steps):
    for _ in range(steps):
        swirl[len(x)](x, x)
    return x


def in_parts(x, steps):
    for _ in range(steps):
        for third in x.reshape(3, -1):
            swirl[len(third)](third, third)
    return x


def by_new_arrays(x, steps):
    for _ in range(steps):
        swirl[len(x)](x, x := kg.empty_like(x))
    return x


@pytest.mark.parametrize("program", [in_place, heavy(in_parts), heavy(by_new_arrays)])
def test_memory_grows_with_the_square_root(program, rng):
    sizes = []
    for steps in (16, 256):
        data = rng.uniform(2.5, 3.5, 30) + np.pi
        x = parameter(data)
        with kg.Tape(checkpoint=True) as tape:
            result = program(x, steps)
        sizes.append(tape.nbytes / data.nbytes)
        final = result.numpy()
        for rounds in (1, 2):
            tape.backward(grads={result: 1.0}, retain_graph=rounds == 1)
            assert_close(x.grad, rounds * swirled(data, steps)[1], 1e-9)
        assert (result.numpy() == final).all()
    assert 0 < sizes[1] < min(6 * sizes[0], 256 / 4)


def test_host_writes_copies_and_accumulation_into_new_arrays(rng):
    @kg.kernel
    def spread(x, y):
        i = kg.tid()
        y[i // 2] += x[i] ** 2

    def program(x):
        for step in range(11):
            spread[6](x, y := doubles(6))
            y[3:] = x[:3]
            x.assign(y.copy()[::-1])
            x[step % 6] = 0.3
        return x

    def reference(x):
        for step in range(11):
            x = np.concatenate([(x**2).reshape(3, 2).sum(1), x[:3]])[::-1]
            x[step % 6] = 0.3
        return x

    check_program(program, reference, [rng.uniform(0.3, 0.7, 6)], checkpoint=True)


def test_the_results_of_atomics_are_kept_and_the_rest_replayed(rng):
    @kg.kernel
    def queue(count, order):
        order[kg.atomic_add(count, (), 1)] = kg.tid()

    @kg.kernel
    def shuffle(x, count, y, slots):
        i = kg.tid()
        slots[i] = slot = kg.atomic_add(count, (), 1)
        y[slot] = kg.sin(x[i])

    @kg.kernel
    def unshuffle(y, slots, order, x):
        i = order[kg.tid()]
        x[i] += 0.1 * y[slots[i]]

    data = rng.randn(40)
    x, y, count = parameter(data), doubles(40), integers(0)
    slots, order = kg.zeros(40, int), kg.zeros(5000, int)
    with kg.Tape(checkpoint=True) as tape:
        for _ in range(9):
            count.fill(0)
            queue[40](count, order)
            count.fill(0)
            shuffle[40](x, count, y, slots)
            unshuffle[40](y, slots, order, x)
    assert tape.nbytes < 5000 * 4 * 9 / 2
    tape.backward(grads={x: 1.0})
    assert_close(x.grad, swirled(data, 9)[1], 1e-12)
    assert count.item() == 40


def test_residuals_that_can_be_made_again_are_not_kept_and_prints_come_once(rng, capsys):
    @kg.kernel
    def chain(x):
        for j in range(1, x.shape[1]):
            x[kg.tid(), j] = kg.sin(x[kg.tid(), j - 1] + x[kg.tid(), j])
        print("step")

    def program(x):
        for _ in range(5):
            chain[1](x)
        return x

    def reference(x):
        for _ in range(5):
            for j in range(1, 4):
                x[:, j] = np.sin(x[:, j - 1] + x[:, j])
        return x

    check_program(program, reference, [rng.randn(1, 4)], checkpoint=True)
    assert capsys.readouterr().out == "step\n" * 5


def test_writes_that_the_tape_did_not_record(rng):
    factors = rng.uniform(0.5, 1.5, (12, 3))
    x = parameter(np.ones(3))
    with kg.Tape(checkpoint=True) as tape:
        factor = doubles(3)
        for row in factors:
            (writer := threading.Thread(target=factor.assign, args=[row])).start()
            writer.join()
            scale[3](x, factor)
    factor.fill(0)
    tape.backward(grads={x: 1.0})
    assert_close(x.grad, factors.prod(0), 1e-12)


@pytest.mark.cpu_only
def test_numpy_arguments_are_kept_as_they_were_and_never_written_again(rng):
    @kg.kernel
    def tally(x, factor, seen):
        x[kg.tid()] *= factor[kg.tid()]
        seen[kg.tid()] += 1

    factors, factor, seen = rng.uniform(0.5, 1.5, (12, 3)), np.zeros(3), np.zeros(3, np.int32)
    x = parameter(np.ones(3))
    with kg.Tape(checkpoint=True) as tape:
        for factor[:] in factors:
            tally[3](x, factor, seen)
    tape.backward(grads={x: 1.0})
    assert_close(x.grad, factors.prod(0), 1e-12)
    assert seen.tolist() == [12] * 3


def test_a_replay_that_departs_is_a_gradient_error():
    @kg.kernel
    def pick(x, at, y):
        y[0] = y[0] * x[at[0]]

    x, at, y = parameter([2.0]), integers([0]), constant([1.0])
    with kg.Tape(checkpoint=True) as tape:
        pick[1](x, at, y)
    (view,) = at.views
    view.buffer.device.write(view, np.array(9))  # behind the tape's back
    with pytest.raises(kg.GradientError, match="departed"):
        tape.backward(y)


def test_an_empty_array_may_happen_to_hold_what_is_written_to_it(monkeypatch):
    @kg.kernel
    def number(count, slots):
        slots[kg.tid()] = 1 + kg.min(kg.atomic_add(count, (), 1), 0)

    @kg.kernel
    def pick(x, slots, y):
        y[0] = x[slots[0]] ** 2

    x, y, count = parameter([2.0, 3.0]), doubles(1), integers(0)
    device = x.views[0].buffer.device
    allocate = device.allocate

    def reuse(scalar, nbytes, zero):  # as when an earlier step has freed the memory
        buffer = allocate(scalar, nbytes, zero)
        if not zero:
            device.write(buffer.whole(), np.array(1))
        return buffer

    with kg.Tape(checkpoint=True) as tape:
        with monkeypatch.context() as patch:
            patch.setattr(device, "allocate", reuse)
            slots = kg.empty(1024, int)
        for _ in range(3):
            number[1024](count, slots)
        pick[1](x, slots, y)
        for _ in range(30):  # These merge the segments above.
            count.fill(0)
    tape.backward(y)
    assert_close(x.grad, [0, 6])


def test_an_array_is_not_freed_while_an_unrecorded_write_to_it_must_be_undone():
    x, y = parameter(np.ones(3)), doubles(3)
    with kg.Tape(checkpoint=True) as tape:
        swirl[3](x, between := doubles(3))
        swirl[3](between, y)
        in_place(y, 8)
        (writer := threading.Thread(target=between.fill, args=[0])).start()
        writer.join()
        buffer = between.views[0].buffer
        del between, writer
        in_place(y, 8)
    assert buffer.owner is not None
    tape.backward(grads={y: 1.0})
    assert_close(x.grad, swirled(np.ones(3), 18)[1], 1e-12)


def test_of_shared_memory_only_the_rows_that_a_launch_touches_are_kept(rng):
    @kg.kernel
    def advance(x, t):
        i = kg.tid()
        x[t + 1, i] = x[t, i] + 0.1 * kg.sin(x[t, i])

    data = rng.randn(41, 16)
    x = parameter(data)
    x.__dlpack__()
    with kg.Tape(checkpoint=True) as tape:
        for t in range(40):
            advance[16](x, t)
    assert tape.nbytes < 4 * data.nbytes
    for rounds in (1, 2):
        tape.backward(grads={x[40]: 1.0}, retain_graph=True)
        assert_close(x.grad[0], rounds * swirled(data[0], 40)[1], 1e-12)


@pytest.mark.cpu_only
def test_a_numpy_argument_that_is_only_stored_to_is_not_copied_for_a_replay(monkeypatch):
    @kg.kernel
    def film(x, frames, t):
        i = kg.tid()
        x[i] += 0.1 * kg.sin(x[i])
        frames[t, i] = kg.detach(x[i])

    x, frames, copied = parameter(np.ones(4)), np.zeros((30, 4)), []
    with kg.Tape(checkpoint=True) as tape:
        for t in range(30):
            film[4](x, frames, t)
    device = x.views[0].buffer.device
    copy_bytes = device.copy_bytes
    monkeypatch.setattr(device, "copy_bytes", lambda *given: (copied.append(given[-1]), copy_bytes(*given)))
    frames[:] = 7
    tape.backward(grads={x: 1.0})
    assert_close(x.grad, swirled(np.ones(4), 30)[1], 1e-12)
    assert max(copied) < frames.nbytes and (frames == 7).all()
