"""Threads that wait for one another, and data that atomics guard."""

import re

import numpy as np
import pytest
from differences import integers, marked_line

import kerngrad as kg

THREADS = 70


@kg.func
def acquire(lock, k):
    while kg.atomic_cas(lock, k, 0, 1) == 1:
        pass


@kg.func
def critical(cell, k):
    """Not an update that the compiler could make atomic. After n turns the cell holds 3 ** n % 1009."""
    cell[k] = cell[k] * 3 % 1009


def by_cas(lock, cell):
    acquire(lock, 0)
    critical(cell, 0)
    kg.atomic_exch(lock, 0, 0)


def with_a_plain_store(lock, cell):
    acquire(lock, 0)
    critical(cell, 0)
    lock[0] = 0


def by_exch_after_reading(lock, cell):
    if cell[1] == 0:
        return
    while True:
        while lock[0] == 1:
            pass
        if kg.atomic_exch(lock, 0, 1) == 0:
            break
    critical(cell, 0)
    kg.atomic_exch(lock, 0, 0)


def by_ticket(lock, cell):
    ticket = kg.atomic_add(lock, 0, 1)
    while kg.atomic_add(lock, 1, 0) != ticket:
        pass
    critical(cell, 0)
    lock[1] += 1


def inside_the_loop(lock, cell):
    done = False
    while not done:
        if kg.atomic_cas(lock, 0, 0, 1) == 0:
            critical(cell, 0)
            kg.atomic_exch(lock, 0, 0)
            done = True


def by_a_semaphore_in_a_loop(lock, cell):
    for turn in range(cell[1]):
        while kg.atomic_add(lock, turn, 1) > 0:
            kg.atomic_sub(lock, turn, 1)
            while kg.atomic_or(lock, turn, 0) > 0:
                pass
        critical(cell, 0)
        kg.atomic_sub(lock, turn, 1)


def after_the_thread_before(lock, cell):
    i = kg.tid()
    while i > 0 and lock[i - 1] == 0:
        pass
    critical(cell, 0)
    kg.atomic_exch(lock, i, 1)


@pytest.mark.parametrize(
    "function",
    [by_cas, with_a_plain_store, by_exch_after_reading, by_ticket, inside_the_loop, after_the_thread_before],
)
def test_threads_take_turns(function):
    cell = integers([1, 1])
    kg.kernel(function)[THREADS](kg.zeros(THREADS, int), cell)
    assert cell.numpy()[0] == 3**THREADS % 1009


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [by_cas, by_ticket, by_a_semaphore_in_a_loop, after_the_thread_before])
def test_workers_take_turns_in_a_large_launch(function):
    kernel, n = kg.kernel(function), 140_000
    for _ in range(2):  # The pool changes its direction with each launch.
        cell = integers([1, 1])
        kernel[n](kg.zeros(n, int), cell)
        assert cell.numpy()[0] == pow(3, n, 1009)


def test_a_counter_in_long_hand_beside_an_atomic_loses_nothing():
    @kg.kernel
    def count(counts, at, out):
        k = at[kg.tid()]
        counts[k] = counts[k] + 1
        if kg.atomic_add(counts, 2, 1) == len(at) - 1:
            out[0] = counts[0] + 1000 * counts[1]

    count[THREADS](kg.zeros(3, int), integers(np.arange(THREADS) % 2), out := integers([0]))
    assert out.item() == 1001 * THREADS // 2


def test_a_lock_that_guards_nothing_is_a_race():
    @kg.kernel
    def each_its_own(lock, cell):
        acquire(lock, kg.tid() % THREADS)
        critical(cell, 0)
        kg.atomic_exch(lock, kg.tid() % THREADS, 0)

    @kg.kernel
    def too_late(lock, cell):
        acquire(lock, 0)
        kg.atomic_exch(lock, 0, 0)
        critical(cell, 0)

    for kernel in (each_its_own, too_late):
        with pytest.raises(kg.KernelError, match="threads race on `cell`"):
            kernel[THREADS](kg.zeros(THREADS, int), integers([1]))


def test_a_thread_that_fails_while_it_holds_the_lock_ends_the_launch():
    @kg.kernel
    def fails(lock, cell):
        acquire(lock, 0)
        assert kg.tid() != 5, "five"
        kg.atomic_exch(lock, 0, 0)

    with pytest.raises(kg.KernelError, match="five"):
        fails[THREADS](kg.zeros(1, int), integers([1]))
        kg.synchronize()


def test_the_last_thread_sees_what_the_others_wrote():
    @kg.kernel
    def reduce(x, parts, total, done, out):
        i = kg.tid()
        parts[i] = 2.0 * x[i]
        total[0] += x[i]
        if kg.atomic_add(done, 0, 1) == len(x) - 1:
            for j in range(len(x)):
                out[0] += parts[j]
            out[1] = total[0]
            done[0] = 0

    x, out = np.r_[2.0**20, np.ones(THREADS - 1)], kg.zeros(2)
    reduce[THREADS](kg.array(x, kg.f32), kg.zeros(THREADS), kg.zeros(1), kg.zeros(1, int), out)
    assert out.numpy().tolist() == [2 * x.sum(), x.sum()]


def test_the_second_child_to_arrive_does_the_parent():
    @kg.kernel
    def refit(tree, arrived):
        node = len(tree) // 2 + kg.tid()
        while node > 1:
            node //= 2
            if kg.atomic_add(arrived, node, 1) == 0:
                break
            tree[node] = tree[2 * node] + tree[2 * node + 1]

    tree = kg.array(np.r_[np.zeros(64), np.arange(64.0)], kg.f32)
    refit[64](tree, kg.zeros(64, int))
    assert tree.numpy()[1] == 63 * 32
    with kg.Tape() as tape:
        tree = kg.array(tree.numpy(), requires_grad=True)
        refit[64](tree, kg.zeros(64, int))
    with pytest.raises(kg.GradientError, match="hand to one another"):
        tape.backward(grads={tree: np.ones(128)})


def test_slots_that_are_given_out_under_a_lock_have_derivatives():
    @kg.kernel
    def append(x, lock, count, out, loss):
        acquire(lock, 0)
        slot = count[0]
        count[0] = (slot + 1) % 1000
        out[slot] = x[kg.tid()] ** 2
        kg.atomic_exch(lock, 0, 0)
        loss[()] += x[kg.tid()]

    x, out, loss = kg.array(np.arange(40.0), kg.f32, requires_grad=True), kg.zeros(40), kg.zeros(())
    with kg.Tape(loss=loss):
        append[40](x, kg.zeros(1, int), kg.zeros(1, int), out, loss)
        loss += kg.sum(out)
    assert sorted(out.numpy()) == [n * n for n in range(40)]
    assert x.grad.numpy().tolist() == [2 * n + 1 for n in range(40)]


def test_a_product_under_a_lock_has_a_tangent_and_no_gradient():
    @kg.kernel
    def multiply(x, lock, product):
        acquire(lock, 0)
        product[0] = product[0] * x[kg.tid()]  # <- guarded
        kg.atomic_exch(lock, 0, 0)

    x, product = kg.array([2.0, 3.0, 5.0], requires_grad=True), kg.ones(1)
    with kg.FwdMode(param=x, seed=[1.0, 1.0, 1.0]):
        multiply[3](x, kg.zeros(1, int), product)
    assert (product.item(), product.dual.item()) == (30, 15 + 10 + 6)
    with kg.Tape() as tape:
        multiply[3](x, kg.zeros(1, int), product)
    assert product.item() == 900
    with pytest.raises(kg.GradientError, match="hand to one another") as caught:
        tape.backward(grads={product: np.ones(1)})
    assert caught.value.lineno == marked_line("guarded")


def test_work_that_an_atomic_gives_to_one_thread_has_derivatives():
    @kg.kernel
    def queue(x, taken):
        while (j := kg.atomic_add(taken, 0, 1)) < len(x) // 2:
            x[2 * j] = x[2 * j] * x[2 * j + 1]

    @kg.kernel
    def visit(x, visited):
        for step in range(3):
            j = (kg.tid() + step) % len(x)
            if kg.atomic_cas(visited, j, 0, 1) == 0:
                x[j] = x[j] * x[j]

    @kg.kernel
    def probe(x, table):
        for _ in range(len(x) // 2):
            slot = 0
            while kg.atomic_cas(table, slot, 0, 1) != 0:
                slot += 1
            x[slot] = -x[slot]

    start = kg.array([1.0, 2.0, 3.0, 4.0], requires_grad=True)
    with kg.Tape() as tape:
        x = start * 1.0
        queue[3](x, kg.zeros(1, int))
        visit[4](x, kg.zeros(4, int))
        probe[2](x, kg.zeros(4, int))
    tape.backward(grads={x: -np.ones(4)})
    assert x.numpy().tolist() == [-4, -4, -144, -16]
    assert start.grad.numpy().tolist() == [8, 4 + 4, 96, 72 + 8]


def test_a_threads_own_element_has_derivatives_on_both_sides_of_an_atomic():
    @kg.kernel
    def twice(x, order, count):
        j = order[kg.tid()]
        x[j] = x[j] * x[j]
        if kg.atomic_add(count, 0, 1) < len(x):
            x[j] = x[j] * x[j]
        if x[j] > 0.0:
            kg.atomic_add(x, j, x[j])

    start = kg.array([1.0, 2.0], requires_grad=True)
    with kg.Tape() as tape:
        twice[2](x := start * 1.0, integers([1, 0]), kg.zeros(1, int))
    tape.backward(grads={x: np.ones(2)})
    assert x.numpy().tolist() == [2, 32] and start.grad.numpy().tolist() == [8, 64]


def test_a_load_of_what_only_atomics_write():
    def best_of_rows(x, best):
        for j in range(x.shape[1]):
            if x[kg.tid(), j] > best[0]:
                kg.atomic_max(best, 0, x[kg.tid(), j])

    x, best = kg.array(np.arange(12.0).reshape(4, 3), kg.f32, requires_grad=True), kg.zeros(1)
    with kg.Tape() as tape:
        kg.kernel(best_of_rows)[4](x, best)
    tape.backward(grads={best: np.ones(1)})
    assert best.item() == 11 and x.grad.numpy().ravel().tolist() == [0] * 11 + [1]
    with pytest.raises(kg.KernelError, match="updates an element that thread"):
        kg.kernel(best_of_rows, check_races=True)[4](x, kg.zeros(1))


def test_such_a_load_passes_on_no_derivative():
    @kg.kernel
    def running(x, total, seen):
        kg.atomic_add(total, 0, x[kg.tid()])
        seen[kg.tid()] = total[0]

    x, seen = kg.ones(8, requires_grad=True), kg.zeros(8)
    running[8](x, kg.zeros(1), seen)
    assert seen.numpy().max() == 8
    with pytest.raises(kg.GradientError, match="order of threads"), kg.Tape():
        running[8](x, kg.zeros(1), seen)


@kg.kernel
def insert(keys, table, counts):
    key = keys[kg.tid()]
    slot = key * 7 % len(table)
    while table[slot] != key:
        found = kg.atomic_cas(table, slot, -1, key)
        if found != -1 and found != key:
            slot = (slot + 1) % len(table)
    counts[slot] += 1


@kg.kernel
def retry(x, product):
    expected = product[0]
    while (found := kg.atomic_cas(product, 0, expected, expected * x[kg.tid()] % 1009)) != expected:
        expected = found


def test_lock_free_loops_are_right_and_keep_their_lanes():
    keys, table, counts = np.arange(THREADS) % 10 * 16, kg.full(16, -1, int), kg.zeros(16, int)
    threes, product = kg.full(THREADS, 3, int), integers([1])
    for kernel, arguments in ((insert, (integers(keys), table, counts)), (retry, (threes, product))):
        kernel[THREADS](*arguments)
        code = kernel.lower(*arguments).llvm
        assert "fence" not in code and re.search(r"<\d+ x i1>", code)
    assert sorted(table.numpy()[counts.numpy() == 7]) == sorted(set(keys))
    assert product.item() == 3**THREADS % 1009


def test_a_lock_has_fences_on_a_gpu():
    ptx = kg.kernel(by_cas).lower(kg.zeros(1, int), kg.zeros(1, int), target="sm_80").asm
    steps = re.findall(r"fence\.acq_rel\.gpu|atom\.\S*(?:cas|exch)\.b32|st\.global\.[bu]32", ptx)
    assert re.search("cas.*fence.*st.*fence.*exch", " ".join(steps))
