"""Launches keep their values under each schedule, and reuse a scheduled version only where it is valid."""

import numpy as np
import optimized
import pytest
from differences import marked_line
from optimized import assert_equal, check_step, whole_numbers

import kerngrad as kg
from kerngrad.jit.analysis import schedules
from kerngrad.protocol.nests import Schedule

pytestmark = pytest.mark.cpu_only
compiles = optimized.compiles


def transposed_product(a, b, y):
    i, j = kg.tid()
    total = 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[j, k]  # <- the product
    y[i, j] = total


def test_one_kernel_on_many_shapes(compiles, rng):
    """There are more shapes than versions, and the small launches take whichever is valid."""
    kernel = kg.kernel(transposed_product)
    shapes = [
        (96, 64, 40),
        (97, 65, 41),
        (5, 3, 2),
        (3, 300, 301),
        (301, 3, 300),
        (1, 700, 257),
        (24, 64, 20_001),
    ]
    shapes += [*rng.randint(40, 130, (12, 3)).tolist(), (2, 2, 0), (256, 256, 2), (5, 70, 3)]
    for rows, columns, inner in shapes:
        a, b = whole_numbers(rng, rows, inner), whole_numbers(rng, columns, inner)
        framed = kg.zeros((rows + 8, columns + 2))
        kernel[rows, columns](kg.array(a), kg.array(b), framed[:rows, :columns])
        assert_equal(framed, np.pad(a @ b.T, [(0, 8), (0, 2)]))
    assert {each.divides for each in compiles.schedules if each.factor > 1} == {False, True}
    assert any(each.packed for each in compiles.schedules)


def test_one_kernel_on_many_layouts(compiles, rng):
    kernel, b = kg.kernel(transposed_product), whole_numbers(rng, 71, 256)
    a, y = whole_numbers(rng, 67, 256), kg.zeros((67, 71))
    layouts = [
        kg.array,
        lambda x: kg.array(np.pad(x, 1))[1:-1, 1:-1],
        lambda x: kg.array(x[::-1, ::-1].copy())[::-1, ::-1],
        lambda x: kg.array(x.repeat(2, 1))[:, ::2],
        lambda x: kg.asarray(np.asfortranarray(x)),
    ]
    for layout in layouts:
        for result in (y, kg.asarray(np.zeros((71, 67), np.float32).T)):
            kernel[67, 71](layout(a), layout(b), result)
            assert_equal(result, a @ b.T)
    kernel[67, 71](kg.array(a), kg.asarray(np.broadcast_to(b[0], b.shape)), y)
    assert_equal(y, np.tile(a @ b[0], (71, 1)).T)
    assert any(each.packed for each in compiles.schedules)


def test_a_replay_packs_what_the_operand_holds_by_then(compiles, rng):
    kernel, a, b = kg.kernel(transposed_product), whole_numbers(rng, 131, 64), whole_numbers(rng, 64, 64)
    first, second, given = kg.array(a), kg.zeros((64, 64)), kg.array(b)

    def step():
        y, z = kg.zeros((131, 64)), kg.zeros((131, 64))
        second.assign(given)
        kernel[131, 64](first, second, y)
        second.assign(-given)
        kernel[131, 64](y, second, z)
        return y, z

    check_step(step, [a @ b.T, -a @ b.T @ b.T], also_deterministic=True)
    assert any(each.packed for each in compiles.schedules)


def test_jammed_threads_check_their_indices(compiles):
    kernel = kg.kernel(transposed_product)
    for a, b in [((66, 61), (71, 61)), ((67, 61), (70, 61)), ((67, 61), (71, 60))]:
        with pytest.raises(IndexError, match=f"line {marked_line('the product')}"):
            kernel[67, 71](kg.ones(a), kg.ones(b), kg.zeros((67, 71)))
    assert any(each.factor > 1 for each in compiles.schedules)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_a_transpose(dtype, compiles, rng):
    @kg.kernel
    def transpose(x, y):
        i, j = kg.tid()
        y[j, i] = x[i, j]

    for shape in [(512, 512), (397, 403)]:
        x, y = whole_numbers(rng, *shape, dtype=dtype), kg.array(np.zeros(shape[::-1], dtype))
        transpose[shape](kg.array(x), y)
        assert_equal(y, x.T)
    assert any(each.factor > 1 for each in compiles.schedules)


def test_jammed_threads_that_diverge(compiles, rng, monkeypatch):
    """The schedule is given, since the cost model would not choose it on every CPU."""
    monkeypatch.setattr(schedules._Model, "best", lambda *_: Schedule((0, 1), 1, jam_axis=0, factor=4))

    @kg.kernel
    def nearest(a, b, y, which):
        i, j = kg.tid()
        best, at = 1e9, -1
        for k in range(a.shape[1]):
            if (distance := abs(a[i, k] - b[k, j])) < best:
                best, at = distance, k
        if i % 3 == 1:
            return
        y[i, j], which[i, j] = best, at

    a, b = (rng.randint(0, 999, shape).astype(np.float32) for shape in [(67, 61), (61, 131)])
    y, which = kg.zeros((67, 131)), kg.zeros((67, 131), dtype=int)
    nearest[67, 131](kg.array(a), kg.array(b), y, which)
    distances = abs(a[:, :, None] - b) * (np.arange(67) % 3 != 1)[:, None, None]
    assert_equal(y, distances.min(1))
    assert_equal(which, distances.argmin(1))
    assert any(each.factor > 1 for each in compiles.schedules)
