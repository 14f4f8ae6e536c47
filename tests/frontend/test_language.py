"""A kernel's body means what Python means. Most tests run one function both ways."""

import itertools
import math
import random
import runpy

import numpy as np
import pytest

import kerngrad as kg


@kg.kernel
def tabulate(f, out):
    i, j = kg.tid()
    out[i, j] = f(i - 3, j - 3)


def loops_with_every_exit(a, b):
    total = 0
    for k in range(a + 4):
        if k == b:
            continue
        for m in range(k, -2, -1):
            if m == b + 1:
                break
            if m * k == 12:
                return -total
            total += m
        if total > 14:
            break
        total += 100 * (k % 2)
    return total


def exits_deep_in_branches(a, b):
    total = 0
    for k in range(6):
        if k > a:
            if k % 2:
                if b > 0:
                    continue
                total += 7
            elif k == b:
                break
            total += 1
        total *= 2
    return total


def loop_else(a, b):
    for k in range(a):
        if k == b:
            found = k
            break
    else:
        found = -1
    n = 0
    while n < a:
        n += 1
        for m in range(n):
            if m * n == b:
                break
        else:
            continue
        break
    else:
        n = 50
    return 100 * n + found


def set_inside_an_endless_loop(a, b):
    while True:
        last = a * b
        a += 1
        if a > 4:
            break
    for k in range(3):
        square = k * k
    return last + square + k


def no_test_after_a_break(a, b):
    while 12 // (b + 4) > a:
        b -= 1
        if b == -4:
            break
    return b


def unrolled_exits(a, b):
    total = 0
    for k in kg.static(range(5)):
        if k == a:
            continue
        if k == b:
            break
        if k + a == 7:
            return 1000 + total
        total += kg.static(k * k + 1)
    else:
        total += 500
    for weight in (2, a, b):
        total = total * 2 + weight
    return total


def kept_between_unrolled_trips(a, b):
    total = 0
    for k in kg.static(range(3)):
        if kg.static(k > 0):
            total += previous  # noqa: F821
        if a > k:  # noqa: SIM108
            previous = a
        else:
            previous = b  # noqa: F841
    return total


def boolean_operators(a, b):
    chain = 1 if -2 < a <= b != 3 else 0
    return (a or b) + 10 * (a and b) + 100 * chain + 1000 * (not a) + 10000 * (a in (1, b) or b not in (0, 2))


def bits_and_powers(a, b):
    q, r = divmod(a, b + 4)
    return (a << 3 | b & 5) ^ ~a >> (b + 3) ^ a**3 + (b + 2) ** (a + 3) + q * r + abs(a) * (True + (a > b))


def tuples_and_walrus(a, b):
    pair = a, b
    while (gap := pair[1] - pair[0]) > 1:
        pair = pair[0] + 1, pair[1] - 1
    first, *middle, last = (*pair, gap, 9)
    (a, b), c = (b, a), middle[-1]
    return first + 10 * last + 100 * c + a - b + (4, 5, a)[b % 3] + len(middle) + (pair == (0, 1))


def iterators(a, b):
    total = 0
    for n, k in enumerate(reversed(range(a, b, 2)), 1):
        total += n * k
    for x, y in zip(range(a + 3), range(b, 9)):  # noqa: B905
        total += x * y
    for n, (x, y) in enumerate(zip((a, b), (3, 4))):  # noqa: B905
        total += n * x * y
    return total + len(range(a, b))


def a_variable_that_widens(a, b):
    s, t = 0, 1
    for k in range(a):
        t += s
        s += k / 4
    return t + (0.5 if b > 0 else 2)


def rounding(a, b):
    x = a + b / 4
    return round(x) + 10 * math.floor(x) + 100 * math.ceil(x) + 1000 * int(x) + min(a, x, 2) + max((b, x))


PROGRAMS = [
    loops_with_every_exit,
    exits_deep_in_branches,
    loop_else,
    set_inside_an_endless_loop,
    no_test_after_a_break,
    unrolled_exits,
    kept_between_unrolled_trips,
    boolean_operators,
    bits_and_powers,
    tuples_and_walrus,
    iterators,
    a_variable_that_widens,
    rounding,
    lambda a, b: a if a > b else b * b,
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)
def test_a_function_gives_what_python_gives(program):
    out = kg.zeros((9, 9), kg.f64)
    tabulate[9, 9](kg.func(program), out)
    np.testing.assert_array_equal(out.numpy(), [[program(a, b) for b in range(-3, 6)] for a in range(-3, 6)])


def random_block(choose, depth, in_loop):
    """The lines of a few random statements on the integers a, b and t."""

    def number():
        return choose.choice(["a", "b", "t", "a + b", "t - 3", "(t * 3 + a) % 17", "2", "v[b % 2]"])

    def test():
        simple = f"{number()} {choose.choice(['<', '>', '!=', '<='])} {number()}"
        return choose.choice(
            [simple, simple, f"({number()}) % 2", f"{simple} and t % 3", f"a > 2 or {simple}"]
        )

    def nested(in_loop):
        return ["    " + line for line in random_block(choose, depth - 1, in_loop)]

    lines = []
    for _ in range(choose.randint(1, 3)):
        kind, k = choose.choice(["set", "set", "if", "if", "for", "static", "while"]), f"k{depth}"
        if kind == "set" or not depth:
            lines += [f"{choose.choice(['a', 'b', 't', 't', 'v[a % 2]'])} = ({number()} + 5 * t) % 23"]
            continue
        lines += {
            "if": [f"if {test()}:"],
            "for": [f"for {k} in range(({number()}) % 4):", f"    t += {k}"],
            "static": [f"for {k} in kg.static(range(2)):", f"    t += {k}"],
            "while": [f"{k} = 0", f"while {k} < 3 and ({test()}):", f"    {k} += 1"],
        }[kind] + nested(in_loop or kind != "if")
        if choose.random() < 0.3:
            lines += ["else:", *nested(in_loop)]
    if depth < 3 and choose.random() < 0.4:
        leave = choose.choice([f"return {number()}", *["break", "continue"] * 2 * in_loop])
        lines += choose.choice([[leave], [f"if {test()}:", f"    {leave}", "t += 1"]])
    return lines


@pytest.mark.parametrize("seed", range(8))
def test_random_control_flow(seed, tmp_path):
    body = [
        "t, v = 1, kg.vec2i(a, 4)",
        *random_block(random.Random(seed), 3, False),
        "return t + 30 * a - b + v.y",
    ]
    path = tmp_path / "program.py"
    path.write_text("import kerngrad as kg\ndef program(a, b):\n" + "".join(f"    {line}\n" for line in body))
    test_a_function_gives_what_python_gives(runpy.run_path(str(path))["program"])


def test_ranges_near_the_ends_of_their_type():
    @kg.kernel
    def count(spec, out):
        i = kg.tid()
        start, stop, step = spec[i]
        for k in range(start, stop, step):
            out[i] = out[i].x + 1, k

    top = 2**31 - 1
    spec = [
        (-top, top, top),
        (top, -top - 1, -top - 1),
        (top - 2, top, 5),
        (top, -top, 1),
        (-top, top, 2**30),
    ]
    out = kg.zeros(5, kg.vec2i)
    count[5](kg.array(spec, kg.vec3i), out)
    assert out.numpy().tolist() == [[len(range(*s)), [0, *range(*s)][-1]] for s in spec]
    with pytest.raises(kg.KernelError, match="step of range"):
        count[1](kg.array([(0, 1, 0)], kg.vec3i), out)
        kg.synchronize()


def test_integers_wrap_and_widen():
    @kg.kernel
    def run(small: kg.Array[kg.u8], word: kg.Array[kg.u32], n: int, out: kg.Array[kg.i64]):
        h = 2166136261
        for byte in small:
            h = (h ^ byte ^ word[0]) * 16777619
        trips = 0
        for k in range(word[0], 0, -1):
            trips += 100 + k
        count = 0
        for _ in range(n):
            count += 100
        out[0], out[1], out[2] = h, trips, count + small[0]
        out[3], out[4], out[5] = small[0] + 200, small[0] + kg.i16(200), kg.i64(n) << 40
        out[6], out[7], out[8] = word[0] << n, -n >> 100, word[0] << n * 100
        out[9] = (2**70 + 5) // 2**68

    out, h = kg.zeros(10, kg.i64), 2166136261
    run[1](kg.array([100, 7], kg.u8), kg.array([3], kg.u32), 4, out)
    for byte in (100, 7):
        h = (h ^ byte ^ 3) * 16777619 % 2**32
    assert out.numpy().tolist() == [h, 306, 500, 44, 300, 4 << 40, 48, -1, 0, 4]


def test_python_numbers_keep_their_precision():
    tenth = 0.1

    @kg.func
    def scaled(x, by=0.1):
        return x * by

    @kg.kernel
    def run(x: kg.Array[float], d: kg.Array[kg.f64], given, out: kg.Array[kg.f64]):
        third = 1 / 3
        s = 0.1
        for _ in range(2):
            s += d[0]
        declared: kg.f32 = 0.1
        out[0], out[1], out[2], out[3] = third * d[0], tenth * tenth * d[0], given * d[0], scaled(d[0])
        out[4], out[5], out[6] = (0.1 if x[0] > 0 else 0.2) * d[0], s, math.sqrt(2) * d[0]
        out[7], out[8] = tenth * x[0], declared

    out, single = kg.zeros(9, kg.f64), float(np.float32(0.1))
    run[1](kg.ones(1), kg.ones(1, kg.f64), 0.1, out)
    assert out.numpy().tolist() == [1 / 3, 0.1 * 0.1, 0.1, 0.1, 0.1, 2.1, math.sqrt(2), single, single]


def test_parts_of_vectors_and_matrices():
    @kg.kernel
    def run(m: kg.Array[kg.mat33], out: kg.Array[kg.mat33]):
        r, c = kg.tid()
        a = m[0]
        a[r, c] = a[c][r] + 100
        a[c] *= 2
        a[-1, :2] = a[:2, r]
        a[0].y -= a.T[r, -1]
        out[r, c] = a
        out[r, c][r] += kg.vec3(a[1][1:], 1)
        out[r, c][c, r] *= 3

    m, out = np.arange(9.0).reshape(3, 3), kg.zeros((3, 3), kg.mat33)
    run[3, 3](kg.array([m], kg.mat33), out)
    for r, c in itertools.product(range(3), repeat=2):
        a = m.copy()
        a[r, c] = a[c][r] + 100
        a[c] *= 2
        a[-1, :2] = a[:2, r].copy()
        a[0, 1] -= a.T[r, -1]
        a[r] += [*a[1][1:], 1]
        a[c, r] *= 3
        np.testing.assert_array_equal(out.numpy()[r, c], a)


@kg.struct
class Span:
    low: float
    high: float = 10.0

    @property
    @kg.func
    def width(self):
        return self.high - self.low

    @staticmethod
    @kg.func
    def around(x):
        return Span(x - 1, x + 1)

    @kg.func
    def __add__(self, other):
        return Span(self.low + other.low, self.high + other.high)


@kg.struct
class Item:
    span: Span
    at: kg.vec2
    hits: int


def test_structs_are_values_with_methods():
    @kg.func
    def spoil(item):
        item.span.low = -50
        return item.span.width

    @kg.kernel
    def run(items: kg.Array[Item], total: kg.Array[Item], out):
        i = kg.tid()
        item = items[i]
        for _ in range(i):
            item.span += Span.around(item.at[i % 2])
        out[i] = spoil(item) + item.span.width + Span(low=4).width
        items[i] = item if i != 1 else Item(hits=9)
        total.hits += 1
        total[()].at.y += items.at[i].x

    items, total, out = kg.zeros(3, Item), kg.zeros((), Item), kg.zeros(3)
    items.at.assign([[1, 2], [3, 4], [5, 6]])
    run[3](items, total, out)
    assert out.numpy().tolist() == [56, 63, 72]
    assert items.span.low.numpy().tolist() == [0, 0, 8]
    assert items.hits.numpy().tolist() == [0, 9, 0]
    assert (total.item().hits, list(total.item().at)) == (3, [0, 6])


def test_rows_are_references():
    @kg.func
    def bump(row, by):
        for k in range(len(row)):
            row[k] += by

    @kg.kernel
    def run(a, out):
        i = kg.tid()
        row = a[i, 0] if i % 2 else a[i][-1]
        bump(row, 1)
        for each in a[i]:
            for x in each:
                out[i] += x * row.shape[0]

    data = np.arange(24.0).reshape(4, 2, 3)
    a, out = kg.array(data), kg.zeros(4, kg.f64)
    run[4](a, out)
    data[1::2, 0] += 1
    data[::2, -1] += 1
    np.testing.assert_array_equal(a.numpy(), data)
    np.testing.assert_array_equal(out.numpy(), 3 * data.sum((1, 2)))


def test_an_array_may_be_chosen_at_run_time():
    @kg.kernel
    def run(a, b, c, steps: int):
        i = kg.tid()
        source, target = a, b
        for _ in range(steps + i):
            target[i] = source[i] + len(source)
            source, target = target, source
        last = (a, b, c)[i % 3] if i else c
        last[i] += 100

    a, b, c = np.zeros(4), np.zeros(5), np.zeros(6)
    arrays = [kg.array(x) for x in (a, b, c)]
    run[4](*arrays, 2)
    for i in range(4):
        source, target = a, b
        for _ in range(2 + i):
            target[i] = source[i] + len(source)
            source, target = target, source
        ((a, b, c)[i % 3] if i else c)[i] += 100
    assert [x.numpy().tolist() for x in arrays] == [x.tolist() for x in (a, b, c)]


def test_run_time_failures_name_their_line():
    @kg.kernel
    def run(a, which: int, k: int):
        v = kg.vec3(1.0)
        if which == 0:
            a[0, 0] = v[k]
        elif which == 1:
            v[k] = 2.0
        elif which == 2:
            a[0, 0] = len(a[k])
        elif which == 3:
            a[0, 0] = (1, 2)[k]
        elif which == 4:
            a[0, 0] = 1 // 0
        elif which == 5:
            a[0, 0] = 2**k
        elif which == 6:
            assert k > 0, f"k is {k:+d}, in {{braces}}"

    a = kg.zeros((2, 2))
    run[1](a, 7, -1)
    for which, error, words, line in [
        (0, kg.BoundsError, r"index -1 .* v, which has shape \(3,\)", "= v[k]"),
        (1, kg.BoundsError, "index -1", "v[k] = 2.0"),
        (2, kg.BoundsError, r"a, which has shape \(2, 2\)", "len(a[k])"),
        (3, kg.BoundsError, "index -1", "(1, 2)[k]"),
        (4, kg.KernelError, "division", "1 // 0"),
        (5, kg.KernelError, "negative power -1", "2**k"),
        (6, kg.KernelError, "k is -1, in {braces}", "assert k"),
    ]:
        with pytest.raises(error, match=words) as caught:
            run[1](a, which, -1)
            kg.synchronize()
        assert line in str(caught.value)


def test_print(capsys):
    @kg.kernel
    def run(x, n: int):
        print("{x}", x[0], n > 1, kg.vec2i(n, 2), (n, 0.5), Span(x[0]), sep="|", end="!\n")
        print(f"{x[0]:.2f} and {n:03d} of {'text'!r}")

    run[1](kg.array([1.5]), 7)
    kg.synchronize()
    expected = "{x}|1.5|True|[7, 2]|(7, 0.5)|Span(low=1.5, high=10.0)!\n1.50 and 007 of 'text'\n"
    assert capsys.readouterr().out == expected


def test_static_expressions():
    table = {"a": 2.0, "b": 3.0}

    @kg.func
    def total(v, power=1):
        s = 0.0
        for k in kg.static(range(len(v))):
            s += v[k] ** kg.static(power + 1)
        return s

    @kg.kernel
    def run(out, flag):
        for n, (name, weight) in kg.static(enumerate(table.items())):
            out[n] = weight * kg.static(ord(name))
        out[2] = total(kg.vec3(kg.static([math.factorial(k) for k in range(1, 4)])))
        if kg.static(flag and out.ndim == 1):
            out[3] = 1
        else:
            out[3] = 2

    out = kg.zeros(4)
    run[1](out, True)
    assert out.numpy().tolist() == [194, 294, 41, 1]
    table["b"] = 4.0
    run[1](out, False)
    assert out.numpy().tolist() == [194, 392, 41, 2]


def test_the_power_one_half_is_positive_at_negative_zero_and_infinity():
    @kg.kernel
    def root(x):
        x[kg.tid()] **= 0.5

    x = kg.array([-0.0, -np.inf, 9.0, -1.0])
    root[4](x)
    np.testing.assert_array_equal(x.numpy(), [0, np.inf, 3, np.nan])
    assert not np.signbit(x.numpy()[0])


def test_an_index_past_the_start_is_reported_as_written():
    @kg.kernel
    def fetch(x, out):
        out[()] = x[-5]

    out = kg.zeros(())
    fetch[1](kg.arange(1.0, 6.0), out)
    assert out.item() == 1
    with pytest.raises(kg.BoundsError, match=r"index -5 is out of bounds for x"):
        fetch[1](kg.ones(3), out)
        kg.synchronize()
