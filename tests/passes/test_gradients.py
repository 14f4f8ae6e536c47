"""Reverse mode within one launch: branches, sums, gathers, and where calculus is silent."""

import math

import numpy as np
import pytest
from differences import assert_close, check_program, constant, doubles, integers, marked_line, parameter

import kerngrad as kg


def elementwise(function, reference, *values):
    @kg.kernel
    def apply(x, y, out):
        i = kg.tid()
        out[i] = function(x[i], y[i])

    def program(x, y):
        out = kg.zeros_like(x)
        apply[len(x)](x, y, out)
        return out

    check_program(program, np.vectorize(reference, otypes=[float]), values)


def operators(x, y):
    return (x * y - x / y) % 0.7 + x**3 * y**-2 + abs(x) ** y + (x // y) * x - (-y)


def branches(x, y):
    if x < -1.0:
        return x * y
    if x < 0.0:
        z = math.exp(x * y) * math.sin(y)
    elif y > 1.0 and x > 0.5:
        z = math.log(x + y) if x > 1.0 else y * y
    else:
        z = 2.0
    return z * x


def ragged_sums(x, y):
    total = x
    for a in range(int(abs(x) * 5.0)):
        if a == 2:
            continue
        for b in range(a, -1, -1):
            if b * y > 5.0:
                break
            total += math.sin(x * b + y)
        if a > 6:
            return total * y
    return total * total


@pytest.mark.parametrize("function", [operators, branches, ragged_sums])
def test_a_function_that_python_runs_too(function, rng):
    elementwise(kg.func(function), function, rng.uniform(-2, 2, 37), rng.uniform(0.5, 1.5, 37))


def test_gathers_and_colliding_additions_of_vectors(rng):
    @kg.kernel
    def pull(x: kg.Array[kg.vec3], k: float, ends: kg.Array[int], force: kg.Array[kg.vec3]):
        a, b = ends[kg.tid(), 0], ends[kg.tid(), 1]
        f = k * kg.normalize(x[b] - x[a])
        force[a] += f
        force[b] -= f

    ends = np.array([rng.choice(7, 2, replace=False) for _ in range(50)])

    def program(x, k):
        force = kg.zeros_like(x)
        pull[len(ends)](x, k, integers(ends), force)
        return force

    def reference(x, k):
        d, force = x[ends[:, 1]] - x[ends[:, 0]], np.zeros_like(x)
        f = k * d / np.linalg.norm(d, axis=1, keepdims=True)
        np.add.at(force, ends[:, 0], f)
        np.add.at(force, ends[:, 1], -f)
        return force

    check_program(program, reference, [rng.randn(7, 3), 1.5], [kg.vec3d, kg.f64])


@pytest.mark.parametrize("size", [5, 50_000], ids=["copies", "atomics"])
def test_a_gather_from_an_array_of_any_size(size, rng):
    @kg.kernel
    def pick(x, at, loss):
        loss[()] += x[at[kg.tid()]] ** 2

    values, at = rng.randn(size), rng.randint(0, size, 40).repeat(2)
    x, loss = parameter(values), doubles()
    with kg.Tape(loss=loss):
        pick[len(at)](x, integers(at), loss)
    assert_close(x.grad, 2 * values * np.bincount(at, minlength=size), 1e-12)


def test_a_stencil(rng):
    @kg.kernel
    def laplace(u, out):
        i, j = kg.tid()
        if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
            out[i, j] = u[i, j] * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    def program(u):
        out = kg.zeros_like(u)
        laplace[u.shape](u, out)
        return out

    def reference(u):
        return np.pad(u[1:-1, 1:-1] * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]), 1)

    check_program(program, reference, [rng.randn(4, 19)])


def test_all_pairs(rng):
    @kg.kernel
    def attract(x: kg.Array[kg.vec2], mass, out: kg.Array[kg.vec2]):
        i = kg.tid()
        for j in range(len(x)):
            d = x[j] - x[i]
            out[i] += mass[j] * d / (kg.length_sq(d) + 0.1)

    def program(x, mass):
        out = kg.zeros_like(x)
        attract[len(x)](x, mass, out)
        return out

    def reference(x, mass):
        d = x[None] - x[:, None]
        return (mass[:, None] * d / ((d * d).sum(2, keepdims=True) + 0.1)).sum(1)

    check_program(program, reference, [rng.randn(11, 2), rng.rand(11)], [kg.vec2d, kg.f64])


@pytest.mark.cpu_only
@pytest.mark.parametrize("bins", [1, 3])
def test_millions_of_single_precision_terms(bins, rng):
    @kg.kernel
    def total(x, gain, out):
        i = kg.tid()
        out[i % len(out)] += gain[i % len(out)] * x[i]

    values = rng.uniform(0.1, 0.11, 3_000_000).astype(np.float32)
    gain, out = parameter(np.full(bins, 2.0), kg.f32), kg.zeros(bins)
    with kg.Tape() as tape:
        total[len(values)](kg.array(values), gain, out)
    tape.backward(grads={out: 1.0})
    sums = values.reshape(-1, bins).sum(0, dtype=np.float64)
    assert_close(out, 2 * sums, 1e-6)
    assert_close(gain.grad, sums, 1e-6)


def test_a_discarded_value_contributes_nothing_across_launches():
    @kg.kernel
    def risky(x, y):
        i = kg.tid()
        v = kg.vec2(kg.sqrt(x[i]), 1.0 / x[i])
        y[i] = kg.dot(v, v)

    @kg.kernel
    def keep_finite(y, loss):
        v = y[kg.tid()]
        loss[()] += kg.where(kg.isfinite(v), v, 0.0)

    x, y, loss = parameter([2.0, 0.0, -1.0, math.nan]), doubles(4), doubles()
    with kg.Tape(loss=loss):
        risky[4](x, y)
        keep_finite[4](y, loss)
    assert_close(x.grad, [1 - 2 / 8, 0, 0, 0], 1e-12)


def test_bits_that_are_a_float_operation_or_only_an_index():
    @kg.kernel
    def disguised(x: kg.Array[kg.f64], table, out):
        i = kg.tid()
        bits = kg.bit_cast(x[i], kg.i64)
        magnitude = kg.bit_cast(bits & 0x7FFFFFFFFFFFFFFF, kg.f64)
        out[i] = magnitude * table[(bits >> 63) & 1] + kg.bit_cast(bits, kg.f64)

    def program(x, table):
        out = kg.zeros_like(x)
        disguised[len(x)](x, table, out)
        return out

    check_program(program, lambda x, t: abs(x) * t[(x < 0) * 1] + x, [[1.5, -2.0, 0.3], [2.0, 5.0]])


@kg.kernel
def nudge(x: kg.Array[kg.f64], scale, out):
    i = kg.tid()
    out[i] = scale[i] * kg.bit_cast(kg.bit_cast(x[i], kg.i64) + 1, kg.f64)  # <- nudged


def test_other_bit_work_is_refused_only_on_the_path():
    scale, out = parameter([1.0, 1.0]), doubles(2)
    with kg.Tape() as tape:
        nudge[2](constant([2.0, 3.0]), scale, out)
    tape.backward(grads={out: 1.0})
    assert_close(scale.grad, [2, 3], 1e-12)

    with kg.Tape() as tape:
        nudge[2](parameter([2.0, 3.0]), scale, out)
    with pytest.raises(kg.GradientError, match=r"(?s)kg\.detach.*defjvp") as caught:
        tape.backward(grads={out: 1.0})
    assert caught.value.lineno == marked_line("nudged")
    assert_close(scale.grad, [2, 3], 1e-12)


def test_bits_are_followed_through_an_integer_array():
    @kg.kernel
    def pack(x: kg.Array[kg.f32], bits):
        bits[0] = kg.bit_cast(x[0], kg.i32)

    @kg.kernel
    def unpack(bits, loss):
        loss[()] = kg.bit_cast(bits[0], kg.f32)  # <- unpacked

    bits, loss = kg.zeros(1, int), kg.zeros(())
    with kg.Tape() as tape:
        pack[1](parameter([2.0], kg.f32), bits)
        unpack[1](bits.copy(), loss)
    with pytest.raises(kg.GradientError) as caught:
        tape.backward(loss)
    assert caught.value.lineno == marked_line("unpacked")


@pytest.mark.parametrize("checkpoint", [False, True])
def test_loads_between_atomics_on_an_element_that_is_not_proved_to_be_the_threads_own(checkpoint):
    @kg.kernel
    def running_maximum(x, order, best, out):
        i = kg.tid()
        for n in range(x.shape[1]):
            kg.atomic_max(best, order[i], x[i, n])
            out[i, n] = best[order[i]]

    x = kg.array([[1.0, 3.0, 2.0, 4.0], [-1.0, 2.0, 2.0, 1.0]], requires_grad=True)
    best, out = kg.zeros(2, requires_grad=True), kg.zeros((2, 4))
    with kg.Tape(checkpoint=checkpoint) as tape:
        running_maximum[2](x, kg.array([1, 0]), best, out)
    tape.backward(grads={out: np.ones((2, 4)), best: [10.0, 20.0]})
    assert x.grad.numpy().tolist() == [[1, 2, 0, 21], [0, 13, 0, 0]]
    assert best.grad.numpy().tolist() == [1, 0]


@pytest.mark.parametrize("rows", [3, 3000])  # a short loop keeps its inner loop's results
def test_a_loop_that_carries_nothing_stores_what_an_inner_loop_gave(rng, rows):
    @kg.kernel
    def square_sums(x: kg.Array[float], out: kg.Array[float]):
        for row in range(len(x)):
            total = 0.0
            for value in x[row]:
                total += value
            out[row] = total * total

    data = rng.uniform(1, 2, (rows, 2))
    x, out = kg.array(data, requires_grad=True), kg.zeros(rows, kg.f64)
    with kg.Tape() as tape:
        square_sums[1](x, out)
    tape.backward(grads={out: np.ones(rows)})
    np.testing.assert_allclose(x.grad.numpy(), np.repeat(2 * data.sum(1, keepdims=True), 2, 1), 1e-14)


def test_a_matrix_that_its_thread_has_written_is_saved_for_the_adjoint():
    @kg.kernel
    def scale(x, m):
        i = kg.tid()
        m[i][5, 2] = 1.0
        m[i] = m[i] * x[i]

    start = np.arange(36.0).reshape(2, 6, 3)

    def program(x):
        m = kg.array(start, kg.matrix((6, 3), kg.f64))
        scale[2](x, m)
        return m

    written = np.where(start % 18 == 17, 1, start)
    check_program(program, lambda x: written * x[:, None, None], [[0.5, 2.0]])
