"""`kg.zeros` in a kernel: arrays of a thread's own, against the same function run by Python on NumPy's."""

import math

import numpy as np
import pytest
from differences import assert_close, constant, doubles
from like_python import check, on_elements, refusal

import kerngrad as kg

SIZES = [5, 40]
"""One size that becomes scalars, and one that stays in memory."""


def check_with(make, **options):
    """`make(zeros)` gives a function of a float and an integer, for a kernel or for Python."""
    check(kg.func(make(kg.zeros)), reference=make(np.zeros), **options)


@pytest.mark.parametrize("n", SIZES)
def test_a_recurrence_reads_what_earlier_trips_wrote(n):
    def make(zeros):
        def f(x, i):
            a = zeros(n, float)
            a[0] = x
            for k in range(1, n - i % 3):
                a[k] = math.sin(a[k - 1] + a[k // 2]) * x
            total = 0.0
            for k, value in enumerate(a):
                total += value * a[(k * 7 + i) % n]
            return total

        return f

    check_with(make, every_mode=True)


@pytest.mark.heavy
@pytest.mark.parametrize("n", SIZES)
def test_long_loops_add_to_few_elements(n):
    def make(zeros):
        def f(x, i):
            bins = zeros(n, float)
            for k in range(2500 + i):
                if k % 3:
                    bins[k * k % n] += 0.01 * math.cos(k * x * 1e-3 + bins[k % n])
            return bins[1] * bins[4] + len(bins)

        return f

    check_with(make)


@pytest.mark.parametrize("n", SIZES)
def test_two_arrays_are_swapped_sliced_and_chosen(n):
    def make(zeros):
        def f(x, i):
            old, new = zeros(n, float), zeros(n, float)
            old[2] = x
            for _ in range(i + 1):
                inner = new[1:-1]
                for k in range(len(inner)):
                    inner[k] = old[k + 1] + 0.2 * x * (old[k] - 2.0 * old[k + 1] ** 2 + old[k + 2])
                old, new = new, old
            return (old if i % 2 else new)[2] + old[3]

        return f

    check_with(make)


def test_functions_take_and_return_them():
    @kg.func
    def powers(x):
        made = kg.full(20, 1.0)
        for k in range(1, 20):
            made[k] = made[k - 1] * x
        return made

    @kg.func
    def negate(a, k):
        a[k] = -a[k]

    @kg.func
    def f(x, i):
        first, second = powers(x), powers(0.5 * x)
        negate(first, i)
        negate(second, i + 1)
        return first[3] + second[3] + first[19]

    check(
        f, reference=lambda x, i: x**3 * (-1 if i == 3 else 1) + (x / 2) ** 3 * (-1 if i == 2 else 1) + x**19
    )


def test_elements_of_any_type():
    @kg.struct
    class Hit:
        normal: kg.vec3
        count: int

    @kg.func
    def f(x, i):
        hits, seen, one = kg.zeros((2, 9), Hit), kg.zeros(30, bool), kg.ones((), float)
        wide = kg.full(3, kg.vector(20)(x))
        for k in range(i + 2):
            hits[k % 2, k].normal += kg.vec3(x, k, x * x)
            hits[1, 1].count += 2
            seen[3 * k] = True
            wide[k % 3][k] *= x
            one += kg.atomic_add(hits.count, 0, 0, 1)
        return hits[1, 1].normal.z * hits[1, 1].count + seen[9] + kg.sum(wide[1]) + one[()]

    def reference(x, i):
        return (
            x * x * 2 * (i + 2) + (i >= 2) + 20 * x + (x * x - x) * (1 + (i >= 3)) + 1 + (i + 1) * (i + 2) / 2
        )

    check(f, reference=reference)


def test_kg_grad_and_rules_go_through_a_function_that_has_one():
    @kg.func
    def product(t):
        a = kg.zeros(24, float)
        for k in range(24):
            a[k] = t + k
        return a[1] * a[2] * a[int(t > 0.5)]

    @kg.func
    def squared(t):
        a = kg.zeros(24, float)
        a[int(t > 0.5)] = t
        return (a[0] + a[1]) ** 2

    @squared.defjvp
    def _(t, dt):
        a = kg.full(24, 2.0 * t)
        return a[int(t > 0.5)] * dt

    def reference(t, i):
        c = float(t > 0.5)
        return (2 * t + 3) * (t + c) + (t + 1) * (t + 2) + t * t

    check(kg.func(lambda x, i: kg.grad(product)(x) + squared(x)), reference=reference, every_mode=True)


def test_an_f32_cotangent_stays_accurate_over_a_long_loop(device):
    @kg.kernel
    def repeat(x: kg.Array[float], count: int, y: kg.Array[float]):
        a = kg.full(20, x[0])
        for k in range(count):
            y[0] += 0.1 * a[k % 2]

    count = 2_000_000 if device == "cpu" else 200
    with kg.Tape() as tape:
        repeat[1](x := kg.array([1.0], requires_grad=True), count, y := kg.zeros(1))
    tape.backward(grads={y: [1.0]})
    assert_close(x.grad, [0.1 * count], 1e-6)


def test_one_that_is_the_same_in_all_threads_is_read_at_each_threads_index():
    @kg.kernel
    def look_up(c: float, y: kg.Array[float]):
        i = kg.tid()
        table, odd = kg.zeros(20, float), kg.zeros(20, bool)
        for k in range(20):
            table[k], odd[k] = c * k, k % 2 == 1
        y[i] = table[3 * i % 20] * odd[i % 20]

    look_up[50](0.5, y := doubles(50))
    assert_close(y, [0.5 * (3 * i % 20) * (i % 2) for i in range(50)])


def test_a_launch_that_passes_one_array_twice():
    @kg.kernel
    def square(x: kg.Array[float], y: kg.Array[float]):
        i = kg.tid()
        a = kg.full(20, x[i])
        y[i] = a[i] * a[i + 1]

    square[2](x := constant([2.0, 3.0]), x)
    assert_close(x, [4, 9])


def test_an_index_is_checked_and_the_array_named():
    @kg.func
    def f(x, i):
        table = kg.zeros((3, 20), float)
        return table[i, 2]

    assert "index (3, 2) is out of bounds for table, which has shape (3, 20)" in str(
        refusal(f, error=kg.BoundsError)
    )
    on_elements[3](constant([1.0] * 3), f, y := doubles(3))
    assert_close(y, [0, 0, 0])


def run_time_shape(x, i):
    return kg.zeros(i, float)[0]


def too_large(x, i):
    return kg.zeros((300, 300), float)[0, 0]


def no_type(x, i):
    return kg.zeros(3, "float")[0]


def kept_for_the_next_trip(x, i):
    old = kg.zeros(4, float)
    for _ in range(i):
        new = kg.zeros(4, float)
        new[0] = old[0] + x
        old = new
    return old[0]


@kg.func
def first(a):
    return a[0]


first.defjvp(lambda a: 0.0)


def passed_to_a_rule(x, i):
    return first(kg.full(3, x))


@pytest.mark.parametrize(
    ("f", "text"),
    [
        (run_time_shape, "known at compile time"),
        (too_large, "a row for each thread"),
        (no_type, "cannot be a string"),
        (kept_for_the_next_trip, "swap them"),
        (passed_to_a_rule, "cannot cover the local array"),
    ],
)
def test_refusals_say_what_to_write(f, text):
    assert text in str(refusal(kg.func(f)))
