"""Threads that reach their own rows through a cache do what plain Python does."""

import numpy as np
import pytest
from differences import assert_close, check_program, doubles, parameter

import kerngrad as kg

pytestmark = pytest.mark.cpu_only


def scan(i, x, y, starts):
    h = x[i, 0]
    for j in range(x.shape[1]):
        h += x[i, j]
        y[i, j] = h


def backward_in_place(i, x, y, starts):
    for j in range(x.shape[1] - 2, -1, -1):
        x[i, j] += x[i, j + 1] + x[i, j * 37 % x.shape[1]]


def divergent(i, x, y, starts):
    for j in range(x.shape[1] - i % 3):
        if (i + j) % 3 == 0:
            y[i, j] = x[i, j]
        elif x[i, j] > 4:
            y[i, j] = y[i, j] + 1


def bypassed(i, x, y, starts):
    n = x.shape[1]
    for j in range(n):
        y[i, j] = x[i, j]
    y[i, i % n] += 1
    for j in range(n):
        y[i, j] += y[i, 0]


def ragged(i, x, y, starts):
    """A line holds the end of one thread's stretch and the start of the next."""
    start = starts[i]
    for j in range(starts[i + 1] - start):
        y[0, start + j] = x[0, start + j] + x[i, j]


def flat(i, x, y, starts):
    for j in range(9):
        if i * 9 + j < x.shape[1]:
            y[1, i * 9 + j] = 2 * x[0, i * 9 + j]


def guarded(i, x, y, starts):
    row = i if i % 5 else i + 2**30
    previous = x[0, 0]  # A loop that carried nothing would have its trips as lanes, and no cache.
    for j in range(x.shape[1]):
        if row < len(x):
            y[row, j], previous = previous, x[row, j]


@pytest.mark.parametrize(
    ("function", "lanes", "dtype"),
    [
        *((f, 0, np.float32) for f in (scan, backward_in_place, divergent, bypassed, ragged, flat, guarded)),
        (scan, 2, np.int16),
        (divergent, 4, np.int64),
    ],
)
def test_values(function, lanes, dtype, rng, monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", str(lanes))
    compiled = kg.func(function)

    @kg.kernel
    def each(x, y, starts):
        compiled(kg.tid(), x, y, starts)

    for rows, columns in [(2, 2), (37, 7), (70, 150)]:
        x, y = (rng.randint(0, 9, (rows, columns + 2)).astype(dtype) for _ in "xy")
        x[:, 12:-9] *= function is not backward_in_place  # or the sums would outgrow f32
        starts = np.sort(rng.randint(0, columns, rows + 1)).astype(np.int32)
        arrays = kg.array(x), kg.array(y)
        arguments = arrays[0][:, 1:-1], arrays[1][:, 1:-1], kg.array(starts)
        each[rows](*arguments)
        for i in range(rows):
            function(i, x[:, 1:-1], y[:, 1:-1], starts)
        np.testing.assert_array_equal(arrays[0].numpy(), x)
        np.testing.assert_array_equal(arrays[1].numpy(), y)
    assert "row cache" in each.explain(*arguments, dim=rows)


def test_arrays_that_overlap_see_each_other(rng):
    @kg.kernel
    def carry(x, y):
        i = kg.tid()
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] + 1.0

    data = kg.zeros((40, 10))
    carry[40](data[:, :-1], data[:, 1:])
    np.testing.assert_array_equal(data.numpy(), np.tile(np.arange(10), (40, 1)))


def test_the_gradient_of_a_softmax(rng):
    @kg.kernel
    def softmax(x, y):
        i, top, total = kg.tid(), -1e9, 0.0
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            total += kg.exp(x[i, j] - top)
        for j in range(x.shape[1]):
            y[i, j] = kg.exp(x[i, j] - top) / total

    def program(x):
        y = doubles(x.shape)
        softmax[len(x)](x, y)
        return y

    check_program(program, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), [rng.randn(19, 11)])


@pytest.mark.parametrize("shape", [(16400, 1), (3, 1850, 3)])
def test_a_short_last_axis_becomes_a_row(shape, rng):
    @kg.kernel
    def smooth(x, scale, y, total):
        at = kg.tid()
        below = (at[0] + 1, *at[1:])
        if x[at] < -1.0:
            return
        y[at] = x[at] * x[below] * scale[at[-1]]
        total[()] += y[at]

    values, factors = rng.randn(shape[0] + 1, *shape[1:]), rng.randn(shape[-1])
    arguments = x, scale, y, total = parameter(values), parameter(factors), doubles(shape), doubles()
    with kg.Tape(loss=total):
        smooth[shape](*arguments)
    here, below, slopes = values[:-1], values[1:], np.zeros_like(values)
    runs = here >= -1
    slopes[:-1] += runs * below * factors
    slopes[1:] += runs * here * factors
    assert_close(y, runs * here * below * factors)
    assert_close(total, np.sum(runs * here * below * factors))
    assert_close(x.grad, slopes)
    assert_close(scale.grad, (runs * here * below).reshape(-1, shape[-1]).sum(0))
    assert "row cache" in smooth.explain(*arguments, dim=shape)
