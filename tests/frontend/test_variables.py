"""The types of variables, and integers that must not wrap on their way to a float."""

import math

import numpy as np
import pytest

import kerngrad as kg

BIG = 123_456_789
"""f32 rounds it, so a remainder shows whether it has passed through a float."""


@kg.func
def later_line(h, n):
    digit = h % 10
    h = h / 2.0
    d = kg.vec2(3.0, 4.0) * n
    d = kg.length(d)
    return digit + d + h * 0.0


@kg.func
def after_return(h, n):
    if n > 1:
        if n > 2:
            h = 0.5
            return h
        h += 1
    return h % 10


@kg.func
def after_break(h, n):
    total = 0
    for k in range(4):
        total += h % 10
        if k == n:
            h = h % 7 + 0.5
            break
        h += 3
    else:
        h = 0
    return total + h


@kg.func
def only_at_break(h, n):
    k = 0
    while True:
        h = h + 1
        if k >= n:
            k = k + 0.25
            break
        k += 1 + (h % 2)
    return k


@kg.func
def after_continue(h, n):
    total, last = 0, 0.0
    for k in range(4):
        last = h + k
        if k != n:
            if k % 2:
                last = 0.5
                continue
            last += 1
        total += last % 10
        last = 0.25
    return total + last


@kg.func
def unrolled_exit(h, n):
    total = 0
    for k in (0, 1, 2):
        if k == n:
            h = 0.5
            break
        total += h % 10
        h += 1
    return total


@kg.func
def name_reused_in_a_loop(h, n):
    d, total = kg.vec2(1.0, 2.0), 0.0
    total += d.y
    for k in range(n):
        d = kg.vec2(3.0, 4.0) * k
        if k == 1:
            continue
        d = kg.length(d)
        total += d
    return total


@kg.func
def joined_in_a_loop(h, n):
    x, y = 1, 0
    for _ in range(n):
        y = y + x
        x = x / 2
    return y


FUNCTIONS = [
    *(later_line, after_return, after_break, only_at_break, after_continue, unrolled_exit),
    *(name_reused_in_a_loop, joined_in_a_loop),
]


def test_types_join_only_where_paths_meet():
    @kg.kernel
    def run(h: int, out: kg.Array[float]):
        n = kg.tid()
        for row, f in kg.static(enumerate(FUNCTIONS)):
            out[row, n] = f(h, n)

    out = kg.zeros((len(FUNCTIONS), 5))
    run[5](BIG, out)
    assert out.numpy().tolist() == [[f(BIG, n) for n in range(5)] for f in FUNCTIONS]


@pytest.mark.cpu_only
def test_a_variable_whose_types_have_no_join_cannot_be_read():
    @kg.kernel
    def run(out: kg.Array[float]):
        d = kg.vec2(3.0, 4.0)
        for _ in range(len(out)):
            d = kg.length(d)

    with pytest.raises(kg.CompileError, match=r"a vec2\w* before the loop and an f32 after a trip"):
        run[1](kg.zeros(2))


def test_an_accumulator_that_starts_from_a_literal_is_at_least_i32():
    @kg.kernel
    def run(row: kg.Array[kg.u8], out: kg.Array[kg.i64]):
        a = b = c = d = word = 0
        e, pixel = 1000, (row[0], row[1], row[2])
        for x in row:
            a += x
        for x in pixel:
            b = b + x + x
            kept = c + x
            c = kept
            word = word << 8 | x
        d += row[0]
        d += row[1]
        e += row[0]
        f, h = 0, 0
        for x in row:
            f += x
            f *= 1000
            h = (h ^ x) * kg.u32(16777619)
        scale = 2 if row[0] > 0 else 300
        for n, value in enumerate((a, b, c, d, e, word, sum(pixel), f, h, scale * row[0], 2 * row[0])):
            out[n] = value

    out, h = kg.zeros(11, kg.i64), 0
    run[1](kg.array(np.uint8([200, 210, 220])), out)
    for x in (200, 210, 220):
        h = (h ^ x) * 16777619 % 2**32
    wrapped = (200_210_220_000 + 2**31) % 2**32 - 2**31
    assert out.numpy().tolist() == [630, 1260, 630, 410, 1200, 0xC8D2DC, 630, wrapped, h, 400, 144]


def test_so_is_one_in_a_tuple():
    @kg.kernel
    def run(row: kg.Array[kg.u8], out: kg.Array[int]):
        sums = (0, (0, 0.5))
        for n in kg.static(range(2)):
            sums = (sums[0] + row[n], (sums[1][0] - row[n], sums[1][1]))
        out[0], out[1] = sums[0], sums[1][0]

    out = kg.zeros(2, int)
    run[1](kg.array(np.uint8([200, 210])), out)
    assert out.numpy().tolist() == [410, -410]


@kg.func
def volume(n: int):
    return n * n * n


def test_a_product_of_sizes_does_not_wrap_on_its_way_to_a_float():
    @kg.kernel
    def run(n: int, weak, wide: kg.Array[kg.u8], out: kg.Array[float]):
        i, cells = kg.tid(), 1
        for _ in range(len(wide.shape) + i + n // 100_000):
            cells *= n
        either = n * n
        if n < 0:
            out[0] = 0.0
            either = n
        products = (n**3, wide.size, volume(n), volume(2000), cells, either, n * (n - 1) // 2, n * 100_000)
        hashes = (n * 747796405 + 1, (n * n) ^ 5, (i + n) * (i + n))
        for row, value in enumerate((*products, weak**5, 2 ** (n // 2500), n * n + i, *hashes)):
            out[row] = value

    n, out = 100_000, kg.zeros(14, kg.f64)
    wide = (
        kg.asarray(np.broadcast_to(np.uint8(0), (n, n))) if out.device == "cpu" else kg.zeros((2, 3), kg.u8)
    )
    run[1](n, n, wide, out)
    exact = [
        n**3,
        math.prod(wide.shape),
        n**3,
        2000**3,
        n**3,
        n * n,
        n * (n - 1) // 2,
        n * n,
        n**5,
        2**40,
        n * n,
    ]
    wrapped = np.array([n * 747796405 + 1, (n * n) ^ 5, n * n]).astype(np.int32)
    np.testing.assert_allclose(out.numpy(), np.array([*exact, *wrapped], float), rtol=1e-15)


@kg.kernel
def apply(f, x, out: kg.Array[float]):
    out[()] = f(x)


@pytest.mark.parametrize(
    "f, good, bad",
    [
        (kg.func(lambda x: round(x)), -(2.0**31), [2.0**31 - 0.25, math.nan]),
        (
            kg.func(lambda x: math.floor(x) + math.ceil(x) // 2 - math.trunc(x)),
            2.0**31 - 1.5,
            [-3e9, math.inf],
        ),
        (kg.func(lambda n: math.factorial(int(n))), 12, [13, -1]),
        (kg.func(lambda n: math.comb(int(n), 17)), 33, [34]),
        (kg.func(lambda n: 64 >> int(n)), 3, [-1]),
    ],
    ids=["round", "floor", "factorial", "comb", "shift"],
)
def test_an_integer_that_would_differ_from_pythons_is_refused(f, good, bad):
    out = kg.zeros((), kg.f64)
    apply[1](f, good, out)
    assert out.item() == f(good)
    for x in bad:
        with pytest.raises(kg.KernelError) as caught:
            apply[1](f, x, out)
            kg.synchronize()
        assert caught.value.lineno == f.code.co_firstlineno


def test_rounding_to_digits_does_not_overflow():
    out = kg.zeros((), kg.f64)
    apply[1](kg.func(lambda x: round(x, 20)), 1e300, out)
    assert out.item() == 1e300


@pytest.mark.cpu_only
def test_an_inverted_boolean_is_a_mask_but_not_a_number():
    out = kg.zeros(())
    apply[1](kg.func(lambda x: kg.where(~(x > 0) & (x > -5), 1.0, 2.0)), -1.0, out)
    assert out.item() == 1
    with pytest.raises(kg.CompileError, match="not b"):
        apply[1](kg.func(lambda x: ~(x > 0) * x), -1.0, out)
