"""What a tape saves follows the work that is done, and not the sizes of the arrays."""

import numpy as np
import pytest
from differences import assert_close, check_program, doubles, integers, parameter

import kerngrad as kg
from kerngrad.jit.analysis.intervals import DisjointStores, Regions
from kerngrad.protocol.index_expr import Access, AccessSet, IndexExpr

LARGE = 6000


@kg.kernel
def sum_squares(x, loss):
    loss[()] += x[kg.tid()] ** 2


@kg.kernel
def by_rows(x, t):
    i = kg.tid()
    x[t + 1, i] = kg.sin(x[t, i]) + x[t, (i + 1) % x.shape[1]]


@kg.kernel
def by_loop(x, t):
    for i in range(x.shape[1]):
        x[t + 1, i] = kg.sin(x[t, i]) + x[t, (i + 1) % x.shape[1]]


@kg.kernel
def flattened(x, t):
    i = kg.tid()
    x[(t + 1) * 5 + i] = kg.sin(x[t * 5 + i]) + x[t * 5 + (i + 1) % 5]


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(
    ("kernel", "dim", "shape"), [(by_rows, 5, (9, 5)), (by_loop, 1, (9, 5)), (flattened, 5, 45)]
)
def test_an_array_indexed_by_time_saves_nothing(kernel, dim, shape, checkpoint, rng):
    def program(x):
        for t in range(8):
            kernel[dim](x.reshape(shape), t)
        return x

    def reference(x):
        for t in range(8):
            x[t + 1] = np.sin(x[t]) + np.roll(x[t], -1)
        return x

    check_program(program, reference, [rng.randn(9, 5)], checkpoint=checkpoint)
    x = parameter(np.ones((9, 5)))
    with kg.Tape(checkpoint=checkpoint) as tape:
        program(x)
    assert tape.nbytes == 0


@kg.kernel
def poke(x, at):
    x[at[kg.tid()]] *= 3.0


@kg.kernel
def poke_in_strides(x, at):
    x[kg.tid() * 1999] *= 3.0


@kg.kernel
def poke_in_a_loop(x, at):
    j = 0
    while j < len(at):
        x[at[j]] += 2.0 * kg.tid()
        j += 1


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("kernel", [poke, poke_in_strides, poke_in_a_loop])
def test_a_few_writes_to_a_large_array_save_a_few(kernel, checkpoint, rng):
    data, at = rng.randn(LARGE), integers([0, 1999, 3998])
    x, loss = parameter(data), doubles()
    with kg.Tape(checkpoint=checkpoint) as tape:
        for _ in range(3):
            sum_squares[LARGE](x, loss)
            kernel[3](x, at)
    kernel[3](x, at)
    assert tape.nbytes < 600
    tape.backward(loss)
    expected = 6 * data
    picked = data[::1999][:3]
    expected[:4000:1999] = 6 * picked + 36 if kernel is poke_in_a_loop else 2 * picked * (1 + 9 + 81)
    assert_close(x.grad, expected, 1e-12)


def test_writes_that_are_not_inspectable_or_are_too_many_are_saved_whole(rng):
    @kg.kernel
    def append(x, used):
        x[kg.atomic_add(used, (), 1)] = kg.vec2(7.0)

    @kg.kernel
    def sweep(x, n):
        for j in range(n[()]):
            x[j] = kg.vec2(j)

    data = rng.randn(LARGE // 2, 2)
    for kernel, argument in ((append, 0), (sweep, LARGE // 2)):
        x, loss = parameter(data, kg.vec2d), doubles()
        with kg.Tape() as tape:
            sum_squares[LARGE // 2](x.y, loss)
            kernel[2 if kernel is append else 1](x, integers(argument))
        tape.backward(loss)
        assert_close(x.grad, data * [0, 2], 1e-12)


def test_dropped_arrays_count_as_the_tapes():
    x, loss = parameter(np.ones(10)), doubles()
    with kg.Tape() as tape:
        row = x.copy()[2:]
        sum_squares[8](row, loss)
    assert tape.nbytes == 0
    del row
    assert tape.nbytes == 80


@kg.kernel
def tile(x, y, n):
    i, j = kg.tid()
    if i == 0 and j == 0:
        y[0] = x[0, 0] ** 3
    else:
        y[i * n + j] = x[i, j] ** 2


def test_a_flattened_store_needs_no_residuals_unless_it_collides():
    x, y = parameter(np.arange(1.0, 13.0).reshape(3, 4)), doubles(12)
    with kg.Tape() as tape:
        tile[3, 4](x, y, 4)
    assert tape.nbytes == 0
    with kg.Tape() as tape:
        tile[3, 4](x, y, 3)
    tape.backward(grads={y: np.ones(12)})
    assert np.count_nonzero(x.grad.numpy()) == 10


def random_index(rng, nodes, depth):
    """Adds the nodes of a random index, and gives its position and a function that computes it."""
    choice = rng.randint(3 if depth == 0 else 11)
    if choice < 2:
        nodes.append(IndexExpr("thread", "i32", literal=(choice,)))
        return len(nodes) - 1, lambda ids: ids[choice]
    if choice == 2:
        nodes.append(IndexExpr("constant", "i32", literal=(number := int(rng.randint(-3, 9)),)))
        return len(nodes) - 1, lambda ids: np.full_like(ids[0], number)
    op = ["add", "add", "sub", "mul", "mod", "floordiv", "min", "and"][choice - 3]
    (x, left), (y, right) = (random_index(rng, nodes, depth - 1) for _ in range(2))
    nodes.append(IndexExpr(op, "i32", (x, y)))
    names = {
        "sub": "subtract",
        "mul": "multiply",
        "floordiv": "floor_divide",
        "min": "minimum",
        "and": "bitwise_and",
    }
    return len(nodes) - 1, lambda ids: getattr(np, names.get(op, op))(left(ids), right(ids))


@pytest.mark.cpu_only
def test_regions_hold_what_is_touched_and_disjoint_stores_are_disjoint(rng):
    views, proofs = kg.zeros(60).views, 0
    for _ in range(3000):
        nodes, dim = [], tuple(map(int, rng.randint(1, 5, 2)))
        indices = [random_index(rng, nodes, 3) for _ in range(rng.randint(1, 3))]
        accesses = AccessSet(nodes, [Access(0, "store", (n,), -1, (), ()) for n, _ in indices])
        with np.errstate(all="ignore"):
            touched = {
                (place, thread)
                for _, function in indices
                for thread, place in enumerate(function(np.indices(dim).reshape(2, -1)))
                if 0 <= place < 60
            }
        start, stop, _, _ = Regions(accesses)(dim, views, b"")[0]
        assert all(start <= 4 * place < stop for place, _ in touched)
        if DisjointStores(accesses)(dim, views, b""):
            proofs += 1
            assert len(dict(touched)) == len(touched)
    assert proofs > 200


@pytest.mark.cpu_only
def test_stores_at_wrapped_indices_are_disjoint_only_within_one_period(rng):
    """Each store is to `y[row, (weight * i + shift) % period]`, or has a mask in place of the modulus."""
    views, proofs = kg.zeros((2, 16)).views, 0
    for _ in range(2000):
        threads, nodes, stores, touched = (
            int(rng.randint(2, 9)),
            [IndexExpr("thread", "i32", (), (0,))],
            [],
            set(),
        )
        for _ in range(rng.randint(1, 3)):
            numbers = row, weight, shift, bound = rng.randint([0, -2, -3, 1], [2, 3, 4, 16]).tolist()
            op, n = ["mod", "and"][rng.randint(2)], len(nodes)
            nodes += [IndexExpr("constant", "i32", literal=(number,)) for number in numbers]
            steps = ("mul", (0, n + 1)), ("add", (n + 4, n + 2)), (op, (n + 5, n + 3))
            nodes += [IndexExpr(name, "i32", operands) for name, operands in steps]
            stores.append(Access(0, "store", (n, n + 6), -1, (), ()))
            wrap = np.mod if op == "mod" else np.bitwise_and
            touched |= {((row, wrap(weight * i + shift, bound)), i) for i in range(threads)}
        if DisjointStores(AccessSet(nodes, stores))((threads,), views, b""):
            proofs += 1
            assert len(dict(touched)) == len(touched)
    assert proofs > 250
