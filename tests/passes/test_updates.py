"""Updates of an array's element that stay right when threads collide."""

import numpy as np
import pytest

import kerngrad as kg

AT = np.random.RandomState(0).randint(0, 3, (2, 40))
X = np.linspace(-1.0, 2.0, 40)


@kg.struct
class Cell:
    velocity: kg.vec2
    mass: float


@kg.func
def bin_of(at, i):
    k = 0
    while k < at[0, i]:
        k += 1
    return k


@kg.kernel(check_races=True)
def long_hand(x: kg.Array[float], at: kg.Array[int], a: kg.Array[float], cells: kg.Array[Cell]):
    i = kg.tid()
    k, j, v = at[0, i], at[1, i], x[i] * x[i]
    a[0, k] = v + a[0, k]
    a[1, at[0, i]] = a[1, at[0, i]] - v
    a[2, bin_of(at, i)] = a[2, bin_of(at, i)] + 2.0 * v - v
    old = a[3, k]
    if j > 0:
        for _ in range(j):
            old += v
    a[3, k] = old
    first, second = a[4, k], a[4, j]
    a[4, k], a[4, j] = first + v, second - 3.0 * v
    a[5, k] = a[5, k] + v
    a[5, k] = a[5, k] + v if j else a[5, k]
    cell = cells[k]
    cell.velocity.y += v
    cells[k] = cell
    cells[j].velocity = cells[j].velocity + kg.vec2(v, 0.0)


def weights():
    """How much of each thread's term goes to each element of `a`."""
    (k, j), found, i = AT, np.zeros((6, 3, 40)), np.arange(40)
    found[:, k, i] = [*np.outer([1, -1, 1], np.ones(40)), j, k != j, 1 + (j > 0)]
    found[4, j, i] -= 3
    return found


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_sum_in_long_hand(mode):
    x, a, cells = kg.array(X, requires_grad=True), kg.ones((6, 3), kg.f64), kg.zeros(3, Cell.astype(kg.f64))
    with kg.Tape() if mode == "reverse" else kg.FwdMode(param=x, seed=np.ones(40)) as block:
        long_hand[40](x, kg.array(AT, int), a, cells)
    np.testing.assert_allclose(a.numpy(), 1 + weights() @ X**2)
    np.testing.assert_allclose(cells.velocity.numpy().T, [np.bincount(at, X**2) for at in AT[::-1]])
    if mode == "reverse":
        seed = np.arange(18.0).reshape(6, 3)
        block.backward(grads={a: seed})
        np.testing.assert_allclose(x.grad.numpy(), 2 * X * np.tensordot(seed, weights()))
    else:
        np.testing.assert_allclose(a.dual.numpy(), weights() @ (2 * X))


def test_what_is_not_a_sum_keeps_its_meaning():
    @kg.kernel
    def run(order: kg.Array[int], a: kg.Array[float], out: kg.Array[float]):
        k = order[kg.tid()]
        a[0, k] = a[0, k] + a[0, k]
        a[1, k] = 1.0 - a[1, k]
        old = a[2, k]
        for _ in range(k + 1):
            a[2, k] = old + 1.0
        old = a[3, k]
        a[3, k] = old + 1.0
        a[3, k] = old + 2.0
        a[4, k] = a[4, k] * 2.0 + 1.0
        old = a[5, k]
        if k > 0:
            old = 0.0
        a[5, k] = old + 1.0
        out[k] = new = a[6, k] + 1.0
        a[6, k] = new

    a, out = kg.full((7, 2), 3.0, kg.f64), kg.zeros(2, kg.f64)
    run[2](kg.array([1, 0]), a, out)
    assert a.numpy().T.tolist() == [[6, -2, 4, 5, 7, 4, 4], [6, -2, 4, 5, 7, 1, 4]]
    assert out.numpy().tolist() == [4, 4]


@pytest.mark.parametrize("dtype", [bool, kg.u8, kg.vector(2, kg.i16)])
def test_bit_operations_when_threads_collide(dtype):
    @kg.kernel(check_races=True)
    def run(at: kg.Array[int], bits, flags):
        i = kg.tid()
        flags[0, at[i]] |= bits[i]
        flags[1, at[i]] &= ~bits[i]
        flags[2, at[i]] ^= bits[i]
        flags[3, at[i]] = flags[3, at[i]] ^ bits[i]

    start = kg.zeros((4, 3), dtype).numpy()
    start[1] = ~start[1]
    data = np.random.RandomState(1).randint(0, 8, (40, *start.shape[2:]))
    bits = (data == 0) if dtype is bool else (1 << data).astype(start.dtype)
    flags = kg.array(start, dtype)
    run[40](kg.array(AT[0], int), kg.array(bits, dtype), flags)
    either, odd = (
        np.array([f.reduce(bits[AT[0] == k]) for k in range(3)]) for f in (np.bitwise_or, np.bitwise_xor)
    )
    np.testing.assert_array_equal(flags.numpy(), [either, ~either, odd, odd])


def test_a_bit_operation_on_elements_that_the_launch_shows_to_be_distinct():
    @kg.kernel
    def run(flags: kg.Array[int], width: int):
        i, j = kg.tid()
        flags[i * width + j] |= 1 << (i + j)

    for width in (5, 2):
        flags, expected = kg.zeros(15, int), np.zeros(15, int)
        run[3, 5](flags, width)
        for i, j in np.ndindex(3, 5):
            expected[i * width + j] |= 1 << (i + j)
        assert flags.numpy().tolist() == expected.tolist()


def test_an_element_is_read_before_the_right_side_writes_it():
    @kg.func
    def overwrite(a, k):
        a[k] = 10
        return 1

    @kg.func
    def bump(a, k):
        a[k] += 10
        return 1

    @kg.kernel
    def run(a: kg.Array[int], other: kg.Array[int], k: int):
        a[0] += overwrite(a, k)
        a[1] -= overwrite(other, 1)
        a[2] |= overwrite(a, 2)
        a[3] += bump(a, 3 + k)

    a = kg.full(5, 4, int)
    run[1](a, a, 0)
    assert a.numpy().tolist() == [5, 3, 5, 5, 4]
    a = kg.full(5, 4, int)
    run[1](a, kg.zeros(5, int), 1)
    assert a.numpy().tolist() == [5, 9, 5, 5, 14]


def test_a_sum_in_long_hand_on_a_sparse_grid():
    @kg.kernel
    def run(grid, at: kg.Array[int]):
        k = at[kg.tid()]
        grid[k, k] = grid[k, k] + 1.0

    grid = kg.SparseGrid((16, 16), float)
    run[40](grid, kg.array(AT[0], int))
    assert np.diag(grid.to_dense().numpy()).tolist() == np.bincount(AT[0], minlength=16).tolist()
