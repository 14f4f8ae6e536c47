"""Loops that keep or replace a value, whose adjoints reverse only the trips that decided the result."""

import numpy as np
from differences import check_program, doubles, integers, parameter

import kerngrad as kg


def check_function(function, values, threads=21):
    """Runs `function(i, *arrays)` in each thread, and as plain Python for the reference."""
    compiled = kg.func(function)

    @kg.kernel
    def each(x, w, y):
        y[kg.tid()] = compiled(kg.tid(), x, w)

    def program(x, w):
        y = doubles(threads)
        each[threads](x, w, y)
        return y

    check_program(program, lambda x, w: [function(i, x, w) for i in range(threads)], values)


def test_a_hit_brings_its_companions_even_where_they_are_equal(rng):
    def nearest(i, x, w):
        best, colour, last = 0.3 * x[i] ** 2, x[i], 1.0
        for j in range(i % 7):
            distance = (x[i] - w[j, 0]) ** 2
            if distance < best:
                best, colour = distance, w[j, 1] * x[i]
            if j % 3 == 1:
                last = w[j, 0] * distance
        return best + colour * last

    check_function(nearest, [rng.randn(21), np.stack([rng.randn(6), np.full(6, 0.5)], axis=1)])


def test_extremes_and_a_sum_in_nested_loops_with_an_exit(rng):
    def spread(i, x, w):
        low, high, total, t = x[i], x[i] - 1.0, 0.0, 0.0
        for a in range(len(w)):
            t += 1.0
            for b in range(a % 3 + i % 2):
                value = w[a, b] * x[i] + 0.1 * t
                low, high, total = min(low, value), max(value, high), total + value * value
            if high > 1.5:
                break
        return (high - low) * total + low

    check_function(spread, [rng.randn(21), rng.randn(5, 3)])


def test_a_recurrence_around_a_choice_and_one_inside_it(rng):
    def march(i, x, w):
        t = x[i]
        for _ in range(3):
            step, j = 2.0, 0
            while j < len(w):
                v = t
                for _ in range(j):
                    v = 0.5 * v * w[j] + 0.1
                step, j = min(step, (v - w[j]) ** 2), j + 1
            t += 0.5 * step
        return t

    check_function(march, [rng.randn(21), rng.randn(4)])


def test_values_that_replace_one_another(rng):
    def runner_up(i, x, w):
        first, second = 9.0, 9.0
        for j in range(len(w)):
            distance = abs(x[i] - w[j])
            first, second = min(first, distance), min(second, max(first, distance))
        return first + 2.0 * second

    check_function(runner_up, [rng.randn(21), rng.randn(5)])


def test_ties_go_to_the_first_argument_and_a_loser_may_be_singular():
    @kg.kernel
    def least(w, counts, y):
        early = late = w[0]
        for j in range(1, counts[kg.tid()]):
            early, late = min(early, w[j]), min(kg.sqrt(w[j] * w[j] - 1.0) + w[j], late)
        y[kg.tid()] = early + 10.0 * late

    for count, expected in [(1, [11, 0, 0, 0]), (4, [10, 1, 0, 0])]:
        w, y = parameter([1.5, 1.25, 1.25, 3.0]), doubles(1)
        with kg.Tape(loss=y):
            least[1](w, integers([count]), y)
        assert w.grad.numpy().tolist() == expected

    @kg.kernel
    def most(w, y):
        late = -1.0
        for j in range(len(w)):
            late = max(kg.sqrt(w[j]), late)
        y[()] = late

    w, y = parameter([4.0, 0.0, 4.0, 1.0]), doubles()
    with kg.Tape(loss=y):
        most[1](w, y)
    assert w.grad.numpy().tolist() == [0, 0, 0.25, 0]


def test_second_order(rng):
    @kg.kernel
    def farthest(x, y):
        best = 0.0
        for j in range(len(x)):
            best = max(best, x[j] ** 4)
        y[()] = best

    def function(x):
        y = doubles()
        farthest[1](x, y)
        return y

    (product,) = kg.hvp(function, [parameter([1.0, -3.0, 2.0])], [np.array([5.0, 0.5, 7.0])])
    assert product.numpy().tolist() == [0, 12 * 9 * 0.5, 0]
