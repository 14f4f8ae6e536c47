"""List comprehensions, generators, and `itertools.product`."""

import itertools
import math

import numpy as np
import pytest
from differences import constant, doubles, marked_line, parameter
from like_python import check, on_array, refusal

import kerngrad as kg

FUNCTIONS = (math.sin, math.cos, math.exp)


def lists(x, n):
    k = 3
    rows = [[x * r + c for c in range(r + 1) if c != 1] for r in range(k)]
    for _ in range(n):
        x += 0.1 * [k * x for k in (1, 2)][1]
    flat = [x for row in rows for x in row]
    squares = [y * y for a, b in zip(flat, range(9)) if b and (y := a * b + x) is not None]  # noqa: B905
    a, b = (math.sin(x * j) for j in (1, 2))
    v = kg.vector(k)([*[0.5] * 2, y])
    return sum(squares) + len(flat) * a * b + kg.dot(v, kg.vec3(*(f(x) for f in FUNCTIONS))) + k


def reductions(x, n):
    total = sum((x * j - k for j in range(n) if j != 2 for k in range(j, 0, -1)), x)
    total += sum(max(math.sin(x * j + k) for k in range(j + 1)) for j in range(n))
    total += min((math.cos(x * k) for k in range(n) if k % 2), default=x) + sum(
        [x / (k + 1) for k in range(n)]
    )
    total += math.prod(x + k for k in range(n)) + sum(FUNCTIONS[k](x) for k in range(3))
    total += sum(kg.vec2(x, k) * x for k in range(n + 1))[1] + sum(k * x > 1 for k in range(n))
    return total + sum(range(n)) + math.fsum(x * t for t in (1.0, x))


def best(x, n):
    nearest = min(range(n + 1), key=lambda k: abs(k * 0.3 - x))
    value, where = max((math.sin(3 * k * x), k) for k in range(1, n + 2))
    low, _ = min((x, 1), (0.5, 2))
    return nearest * x + value * where + low + max(x, -2 * x, 0.1, key=abs)


def over_arrays(x, n):
    tail = x[n:]
    shifted = sum(k * v for k, v in enumerate(reversed(tail)))
    return shifted + sum(tail) * max(tail) + min(x[: n + 1]) + any(v > 1 for v in x[:n]) + all(x[:n])


def products(x, n):
    total = x
    for a, b, c in itertools.product(range(n), (1, 3), range(2, 0, -1)):
        if a == 1:
            continue
        if a + b + c > 7:
            break
        if total > 3:
            return total
        total = math.sin(total + a) * x + b * c * 0.4
    else:
        total *= x
    for m, (a, b) in enumerate(itertools.product(range(n - 2), repeat=2)):
        total += x * m * (a - 2 * b)
    pairs = [a * x + b for a, b in itertools.product(range(2), range(3))]
    return total + pairs[4] + sum(f(x) * k for f, k in itertools.product(FUNCTIONS, (1, 2)))


@pytest.mark.parametrize("f", [lists, reductions, best, products])
def test_it_means_what_it_means_in_python(f):
    check(f, every_mode=f is best)


def test_reductions_over_arrays():
    check(over_arrays, kernel=on_array)


def test_any_and_all_stop_at_the_first_item_that_decides():
    def f(x, n):
        return (
            any(x[k] > 1 for j in range(2) for k in range(99)) + 2 * all(x[k] > 0 for k in range(99)) + x[n]
        )

    check(f, kernel=on_array)
    refusal(lambda x, n: any([x[k] > 1 for k in range(7)]), on_array, kg.BoundsError)


def test_the_first_item_of_a_tie_gets_the_derivative():
    @kg.kernel
    def extremes(x: kg.Array[float], y: kg.Array[float]):
        y[0] = min(v for v in x) + 10 * max(x[k] for k in range(len(x))) + 100 * max(x[1:], key=abs)

    with kg.Tape() as tape:
        extremes[1](x := parameter([1, 2, 1, 2]), y := doubles(1))
    tape.backward(grads={y: [1.0]})
    assert x.grad.numpy().tolist() == [1, 110, 0, 0]


def test_a_sum_of_bytes_does_not_wrap():
    @kg.kernel
    def total(x, out):
        out[0], out[1], out[2] = sum(v for v in x), sum(x), sum(v for v in (x[0], x[1]))

    total[1](kg.full(3, 200, kg.u8), out := kg.zeros(3, int))
    assert out.numpy().tolist() == [600, 600, 400]


def test_an_extreme_of_nothing_is_an_error():
    def f(x, n):
        return max(x * k for k in range(n))  # <- empty

    error = refusal(f, error=kg.KernelError)
    assert error.lineno == marked_line("empty") and "`default`" in str(error)


def test_a_generator_over_neighbours():
    points = np.random.RandomState(0).rand(20, 3)
    at, grid = constant(points, kg.vec3d), kg.HashGrid(0.4)
    grid.build(at)

    @kg.kernel
    def crowding(out: kg.Array[float]):
        p = at[kg.tid()]
        out[kg.tid()] = sum(kg.length_sq(at[j] - p) for j in grid.query(p, 0.4) if kg.length(at[j] - p) < 0.4)

    crowding[20](out := doubles(20))
    squares = ((points[:, None] - points) ** 2).sum(2)
    assert np.allclose(out.numpy(), (squares * (squares < 0.16)).sum(1))
