"""Additions that collide: in rows that a launch chooses, and in f32 where they need atomics."""

import numpy as np
import pytest
from differences import assert_close, check_program, constant, doubles, integers, parameter

import kerngrad as kg

MILLIONS = 3_000_000
TENTH = float(np.float32(0.1))


@pytest.fixture(params=[1, 7])
def threads(request):
    kg.set_num_threads(request.param)
    yield
    kg.set_num_threads(None)


@kg.kernel
def spread(u, at, old: int, new: int):
    i = kg.tid()
    u[new, at[i]] += u[old, i] * u[old, at[i]]


@pytest.mark.parametrize("step", [1, -1])
def test_rows_that_only_the_launch_can_tell_apart(step, rng):
    at, moves = rng.randint(0, 9, 9), [(0, 2), (2, 0), (0, 3), (3, 1), (1, 0)]

    def program(u):
        for old, new in moves:
            spread[9](u[::step], integers(at), old, new)
        return u

    def reference(u):
        u = u.copy()[::step]
        for old, new in moves:
            np.add.at(u[new], at, u[old] * u[old, at])
        return u[::step]

    check_program(program, reference, [0.3 * rng.randn(4, 9)])


def test_a_thread_sees_its_sum_once_the_rows_are_the_same():
    @kg.kernel
    def add_and_look(u, at, seen, old: int, new: int):
        i = kg.tid()
        u[new, at[i]] += 1.0
        seen[i] = u[old, at[i]]

    u, at, seen = kg.zeros((2, 300)), integers(np.arange(300)[::-1]), kg.zeros(300)
    for old, new, expected in (0, 1, 0), (1, 1, 2), (1, 0, 2), (0, 0, 2):
        add_and_look[300](u, at, seen, old, new)
        assert (seen.numpy() == expected).all()


def test_sums_in_a_range_of_rows_that_moves_and_leaves_the_array(rng):
    @kg.kernel
    def deposit(u, at, t: int):
        i = kg.tid()
        u[t, at[i]] += kg.vec2(1.0, 2.0)
        if 2 * t < len(u):
            u[2 * t, at[i]] += kg.vec2(4.0, 8.0)

    at, u, expected = rng.randint(0, 7, 300), kg.zeros((12, 7), kg.vec2), np.zeros((24, 7, 2))
    for t in range(12):
        deposit[300](u, integers(at), t)
        expected[t] += np.outer(np.bincount(at), [1, 2])
        expected[2 * t] += np.outer(np.bincount(at), [4, 8])
    assert_close(u, expected[:12], 0)
    with pytest.raises(kg.BoundsError):
        deposit[300](u, integers(at), 12)
        kg.synchronize()


@pytest.mark.cpu_only
def test_one_row_of_many_needs_no_atomics():
    u, at = doubles((1000, 500)), integers(np.zeros(500))
    assert "atomic" not in spread.explain(u, at, 3, 900, dim=500)
    assert "atomic" in spread.explain(u, at, 3, 3, dim=500)


@kg.kernel
def weigh(at, weight, out):
    i = kg.tid()
    out[at[i]] += weight[at[i]]


@pytest.mark.cpu_only
@pytest.mark.parametrize("others", [1, 200_000], ids=["beside one", "among more than the cache holds"])
def test_millions_of_terms_beside_what_the_kernel_reads(others, threads, rng):
    at = rng.permutation(np.append(np.zeros(MILLIONS, int), np.arange(others).repeat(3) + 1))
    cells = kg.array(np.full((others + 1, 2), [100, TENTH]), kg.vec2)
    assert "atomic" in weigh.explain(integers(at), cells.y, cells.x, dim=len(at))
    weigh[len(at)](integers(at), cells.y, cells.x)
    np.testing.assert_allclose(cells.x.numpy(), 100 + TENTH * np.bincount(at), rtol=2e-6)


@pytest.mark.cpu_only
def test_millions_of_terms_in_a_much_larger_array(threads):
    column, at, weight = kg.zeros((3000, 20_000))[:, 0], kg.full(MILLIONS, 7, int), kg.full(8, 0.1)
    assert "atomic" in weigh.explain(at, weight, column, dim=MILLIONS)
    weigh[MILLIONS](at, weight, column)
    assert_close(column, (np.arange(3000) == 7) * TENTH * MILLIONS, 2e-6)


@pytest.mark.cpu_only
def test_millions_of_terms_in_the_gradient_of_a_double_buffer(threads):
    @kg.kernel
    def step(u, at, t: int):
        i = kg.tid()
        u[(t + 1) % 2, i] = 0.1 * u[t % 2, at[i]]

    u = parameter(np.ones((2, MILLIONS)), kg.f32)
    with kg.Tape() as tape:
        step[MILLIONS](u, kg.zeros(MILLIONS, int), 0)
    tape.backward(grads={u[1]: 1.0})
    assert_close(u.grad[0, 0], TENTH * MILLIONS, 2e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dim", [(1, 1), (3, 50)])
def test_small_terms_are_not_held_back_from_a_thread_that_has_the_element_to_itself(dim, threads):
    @kg.kernel
    def count(x, at, seen, trips: int):
        i, j = kg.tid()
        for _ in range(trips):
            x[at[i, j]] += 1.0
            if j == 0:
                x[len(x) - 1 - i] += 2.0  # one address for all lanes, of which one runs
        seen[i, j] = x[at[i, j]] + (x[len(x) - 1 - i] if j == 0 else 0.0)
        x[at[i, j]] = 0.0

    n = np.prod(dim)
    x, seen = constant(np.full(n + dim[0], 4096), kg.f32), kg.zeros(dim)
    count[dim](x, integers(np.arange(n).reshape(dim)), seen, 10)
    assert_close(seen, np.broadcast_to(4106 + 4116 * (np.arange(dim[1]) == 0), dim), 0)
    assert_close(x, [0] * n + [4116] * dim[0], 0)


@pytest.mark.cpu_only
def test_an_atomic_sees_its_threads_small_terms():
    @kg.kernel
    def add_and_look(x, at, seen):
        i = kg.tid()
        x[at[i]] += 1.0
        seen[i] = kg.atomic_max(x, at[i], 0.0)

    x, seen = kg.full(1, 4096.0), kg.zeros(100)
    add_and_look[100](x, kg.zeros(100, int), seen)
    assert seen.numpy().max() == 4196
