"""Races that are proved before a launch, and those that `check_races` finds."""

import contextlib
import logging
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from differences import integers, marked_line

import kerngrad as kg
from kerngrad.jit.analysis.sampling import sample_threads


@kg.kernel
def shift(source, target, distance):
    i = kg.tid()
    v = source[i]  # <- read
    target[i + distance] = v  # <- write


def test_a_proved_race_names_both_lines_and_does_not_run():
    x = kg.arange(9.0)
    with pytest.raises(
        kg.CompileError, match=r"race on `source`: thread \d stores to .* thread \d reads"
    ) as caught:
        shift[4](x, x, 3)
    assert caught.value.lineno == marked_line("write")
    assert f"line {marked_line('read')}" in str(caught.value)
    assert x.numpy().tolist() == list(range(9))
    for dim, distance in ((4, 4), (1, 1), (9, 0)):
        shift[dim](x, x, distance)


@pytest.mark.parametrize("distance", [1, 777, 49_999])
def test_any_distance_is_found_in_a_long_launch(distance):
    x = kg.zeros(100_000)
    with pytest.raises(kg.CompileError, match="race"):
        shift[50_000](x, x, distance)


def test_overlapping_views_race_and_interleaved_ones_do_not():
    x = kg.arange(8.0)
    with pytest.raises(kg.CompileError, match=r"`target`.* through `source`"):
        shift[7](x[:-1], x[1:], 0)
    shift[4](x[::2], x[1::2], 0)
    assert x.numpy().tolist() == [0, 0, 2, 2, 4, 4, 6, 6]


def product_without_atomics(x, y):
    y[0, 0] = y[0, 0] * x[kg.tid()]


def stencil_in_place(x, y):
    i, j = kg.tid()
    if 0 < i < len(x) - 1:
        x[i, j] = x[i - 1, j] + x[i + 1, j]


def clear_and_add(x, y):
    i, j = kg.tid()
    if i == 0 and j == 0:
        y[0, 0] = 0.0
    y[0, 0] += x[i, j]


def rows_in_a_loop(x, y):
    i, j = kg.tid()
    if j == 0 and i > 0:
        for c in range(1, x.shape[1]):
            x[i, c] = x[i - 1, c - 1]


def red_and_black(x, y):
    i, j = kg.tid()
    if (i + j) % 2 == 0 and 0 < i < len(x) - 1:
        x[i, j] = x[i - 1, j] + x[i + 1, j]


def one_thread_does_it(x, y):
    i, j = kg.tid()
    if i != 2 or j != 3:
        return
    y[0, 0] = y[0, 0] + 1.0


def guarded_by_data(x, y):
    i, j = kg.tid()
    if x[i, j] > 5.0:
        y[0, 0] = y[0, 1] = y[0, 0] + 1.0


def leaves_its_loop_at_once(x, y):
    i, j = kg.tid()
    for c in range(j, x.shape[1]):
        y[i, c] = 2.0 * y[i, c]
        if x[i, c] < 5.0:
            break


def colliding_stores(x, y):
    y[0, 0] = x[kg.tid()]


@pytest.mark.parametrize(
    "function", [product_without_atomics, stencil_in_place, clear_and_add, rows_in_a_loop]
)
@pytest.mark.parametrize("n", [5, 90])
def test_races_are_proved(function, n):
    with pytest.raises(kg.CompileError, match="threads race"):
        kg.kernel(function)[n, n](kg.ones((n, n)), kg.ones((n, n)))


@pytest.mark.parametrize(
    ("function", "total"),
    [
        (red_and_black, 57),
        (one_thread_does_it, 51),
        (guarded_by_data, 50),
        (leaves_its_loop_at_once, 75),
        (colliding_stores, 50),
    ],
)
def test_race_free_launches_pass_both_checks(function, total):
    x, y = kg.ones((5, 5)), kg.ones((5, 5))
    kg.kernel(function, check_races=True)[5, 5](x, y)
    assert x.numpy().sum() + y.numpy().sum() == total


@kg.kernel(check_races=True)
def follow(source, target, at):
    i = kg.tid()
    v = source[at[i]].y  # <- gather
    target[i] = kg.vec2(v + 1.0)  # <- store
    print("ran")


def test_check_races_finds_what_depends_on_data_and_writes_nothing(capsys):
    x = kg.zeros(5, kg.vec2)
    follow[4](x, x, integers([0, 1, 4, 4]))
    follow[2](x[1:], x[:-1], integers([1, 0]))
    assert x.numpy()[:, 0].tolist() == [2, 2, 1, 1, 0]
    for source, at in ((x, [0, 1, 3, 3]), (x[1:], [3, 1, 3, 3])):
        with pytest.raises(
            kg.KernelError, match=r"thread [23] stores to an element that thread [12] reads"
        ) as caught:
            follow[4](source, x, integers(at))
        assert caught.value.lineno == marked_line("store")
        assert f"line {marked_line('gather')}" in str(caught.value)
    assert x.numpy()[:, 0].tolist() == [2, 2, 1, 1, 0]
    assert capsys.readouterr().out == "ran\n" * 6


def test_check_races_on_a_tape_and_a_store_among_additions():
    @kg.kernel(check_races=True)
    def mix(x, at, y):
        i = kg.tid()
        if at[i] < 0:
            y[-at[i]] = x[i]
        else:
            y[at[i]] += x[i] ** 2

    x, y = kg.array([1.0, 2.0, 3.0], requires_grad=True), kg.zeros(2)
    with kg.Tape() as tape:
        mix[3](x, integers([0, 0, -1]), y)
    tape.backward(grads={y: np.ones(2)})
    assert x.grad.numpy().tolist() == [2, 4, 1]
    with pytest.raises(kg.KernelError, match="thread 2 stores to an element that thread 1 updates"):
        mix[3](x, integers([0, 1, -1]), y)


# The check of a first launch


def greatest(a, at, v):
    k = at[kg.tid()]
    a[k] = max(a[k], v[kg.tid()])


def product(a, at, v):
    a[at[kg.tid()]] *= v[kg.tid()]


def greater(a, at, v):
    k = at[kg.tid()]
    if v[kg.tid()] > a[k]:
        a[k] = v[kg.tid()]


def add_and_read(a, at, v):
    a[at[kg.tid()]] += 1.0
    v[kg.tid()] = a[at[kg.tid()]]


@pytest.mark.parametrize("function", [greatest, product, greater, add_and_read])
def test_a_race_is_refused_each_time_and_writes_nothing(function):
    kernel, a, v = kg.kernel(function), kg.ones(4), kg.full(4, 2.0)
    for _ in range(3):
        with pytest.raises(kg.KernelError, match=r"threads race on `a`: thread [13] .* thread [13] "):
            kernel[4](a, integers([0, 1, 2, 1, 0]), v)
    assert a.numpy().tolist() == [1] * 4 and v.numpy().tolist() == [2] * 4
    kernel[4](a, integers([0, 1, 2, 3, 0]), v)
    with pytest.raises(kg.KernelError, match="threads race"):
        kernel[4](kg.ones(4), integers([0, 1, 2, 1, 0]), v)


def test_a_counter_orders_nothing_that_does_not_depend_on_it():
    @kg.kernel
    def between(a, at, count, tickets):
        before = kg.atomic_add(count, 0, 1)
        a[at[kg.tid()]] *= 0.5
        tickets[kg.tid()] = kg.atomic_add(count, 0, 1) - before

    with pytest.raises(kg.KernelError, match="threads race on `a`"):
        between[2](kg.ones(1), integers([0, 0]), integers([0]), integers([0, 0]))


def test_only_the_first_launch_that_may_race_is_checked():
    a, v, collide = kg.ones(4), kg.full(4, 2.0), integers([1, 1])
    kernel = kg.kernel(greatest)
    for dim in (0, 1, 1, 1):
        kernel[dim](a, collide, v)
    with pytest.raises(kg.BoundsError):
        kernel[2](a, integers([9, 9]), v)
        kg.synchronize()
    with pytest.raises(kg.KernelError, match="check_races=False"):
        kernel[2](a, collide, v)
    kernel = kg.kernel(greatest)
    kernel[2](a, integers([2, 3]), v)
    kernel[2](a, collide, v)
    kg.kernel(greatest, check_races=False)[2](a, integers([0, 0]), v)
    assert a.numpy().tolist() == [2] * 4


def test_a_proof_holds_without_the_check():
    with pytest.raises(kg.CompileError, match="threads race"):
        kg.kernel(stencil_in_place, check_races=False)[5, 5](kg.ones((5, 5)), kg.ones((5, 5)))


def test_a_launch_that_its_numbers_clear_gets_no_instrumented_run(caplog):
    @kg.kernel
    def step(x, flat, t: int, width: int):
        i, j = kg.tid()
        x[t + 1, i, j] = x[t, (i + 1) % 3, j]
        flat[i * width + j] = 2.0 * flat[i * width + j]

    x, flat = kg.ones((5, 3, 4)), kg.ones(12)
    with caplog.at_level(logging.DEBUG, "kerngrad"):
        for t in range(4):
            step[3, 4](x, flat, t, 4)
    assert "primal" in caplog.text and "race instrumented" not in caplog.text
    assert flat.numpy().tolist() == [16] * 12


@pytest.mark.parametrize("rival", ["neighbour", "far", "last"])
def test_a_sample_finds_the_races_of_a_large_launch(rival):
    n = 1_000_000
    at = {
        "neighbour": np.arange(n) // 2,
        "far": np.arange(n) * 7919 % (n // 2),
        "last": np.minimum(np.arange(n), n - 2),
    }[rival]
    with pytest.raises(kg.KernelError, match="threads race"):
        kg.kernel(product)[n](kg.ones(n), integers(at), kg.ones(n))


@pytest.mark.parametrize("dim", [(5000,), (1, 300_000), (3, 2, 70_000), (2**31 - 1, 2**31 - 1), (9, 9, 9, 9)])
def test_a_sample_has_different_threads_of_its_launch(dim):
    threads = sample_threads(dim)
    assert len(np.unique(threads, axis=0)) == len(threads) >= min(math.prod(dim), 50_000)
    assert threads.min(axis=0).tolist() == [0] * len(dim) and (threads.max(axis=0) + 1).tolist() == [*dim]


@pytest.mark.cpu_only
def test_the_check_takes_no_memory_for_what_no_thread_touches():
    a, at, v = kg.zeros(2**26), integers(np.arange(1000) * 60_000), kg.ones(1000)
    kg.kernel(greater, check_races=True)[1000](a, at, v)  # so that the compiler's own memory is left out
    tracemalloc.start()
    kg.kernel(greater)[1000](a, at, v + 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25 and a[60_000] == 2


def test_the_check_follows_a_threads_own_writes_and_draws_and_prints_nothing(capsys):
    def scramble(cells, scratch, at):
        i = at[kg.tid()]
        scratch[i] = i
        for _ in range(len(at)):
            cells[scratch[i]].x = cells[(i + 1) % len(at)].y + kg.random()
        print("ran")

    results = []
    for check_races in (None, False):
        kg.seed(1)
        cells = kg.zeros(3, kg.vec2)
        kg.kernel(scramble, check_races=check_races)[3](cells, kg.zeros(3, int), integers([2, 0, 1]))
        results.append(cells.numpy().tolist())
    assert results[0] == results[1] and capsys.readouterr().out == "ran\n" * 6


@pytest.mark.parametrize("mode", ["tape", "checkpoints", "forward", "gradcheck"])
def test_the_first_launch_is_checked_in_each_mode(mode):
    kernel, v = kg.kernel(product), kg.array([2.0, 3.0], requires_grad=True)

    def run(v):
        kernel[2](a := kg.ones(1), integers([0, 0]), v)
        return a

    blocks = {
        "tape": kg.Tape,
        "checkpoints": lambda: kg.Tape(checkpoint=True),
        "forward": lambda: kg.FwdMode(param=v),
    }
    with pytest.raises(kg.KernelError, match="threads race"), blocks.get(mode, contextlib.nullcontext)():
        kg.gradcheck(run, inputs=[v]) if mode == "gradcheck" else run(v)


def test_a_race_on_a_sparse_grid():
    grid, v = kg.SparseGrid((1000,), float), kg.ones(3)
    kg.kernel(greatest)[3](grid, integers([5, 500, 900]), v)
    with pytest.raises(kg.KernelError, match="threads race on `a`"):
        kg.kernel(greatest)[3](grid, integers([5, 700, 700]), v)


def test_the_choice_of_checks_survives_pickling():
    a, collide, v = kg.ones(1), integers([0, 0]), kg.full(2, 2.0)
    with pytest.raises(kg.KernelError, match="threads race"):
        pickle.loads(pickle.dumps(kg.kernel(greatest)))[2](a, collide, v)
    pickle.loads(pickle.dumps(kg.kernel(greatest, check_races=False)))[2](a, collide, v)
    assert a.item() == 2


@pytest.mark.parametrize("dim", [(65536, 65536, 2**30, 256), [2**30] * 3])
def test_too_many_threads(dim):
    with pytest.raises(ValueError, match=r"fewer than 2\*\*63 threads"):
        shift[dim]


@pytest.mark.cpu_only
def test_the_first_launch_is_checked_under_pytorch_and_jax():
    import jax
    import torch

    def function_of(kernel):
        def scatter(v, at):
            kernel[2](a := kg.ones(2), at, v)
            return a

        return scatter

    with pytest.raises(kg.KernelError, match="threads race"):
        kg.torch_op(function_of(kg.kernel(product)))(torch.ones(2), torch.tensor([1, 1], dtype=torch.int32))
    # To find the shapes, JAX's trace passes zeros, which would collide.
    apart, colliding = (jax.jit(kg.jax_op(function_of(kg.kernel(product)))) for _ in range(2))
    assert apart(np.float32([2, 3]), np.int32([1, 0])).tolist() == [3, 2]
    with pytest.raises(Exception, match="threads race"):
        colliding(np.float32([2, 3]), np.int32([1, 1])).block_until_ready()
