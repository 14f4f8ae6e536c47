"""Plain functions, lambdas, partials, methods and closures, on the host and within a kernel."""

import colorsys
import functools
import gc
import importlib
import logging
import math
import operator
import sys
import weakref

import numpy as np
import pytest
from differences import constant, doubles, marked_line
from like_python import check, on_array, on_elements, refusal

import kerngrad as kg


def bump(t, height=2.0, *, width=1.0):
    return height * math.exp(-t * t / width)


def doubled(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return (
            2 * f(*args, **kwargs)
            + len(kwargs)
            + kwargs.get("height", 0)
            + ("width" in kwargs) * kwargs["width"]
        )

    return wrapper


class Wave:
    def __init__(self, frequency):
        self.__frequency = frequency

    def __call__(self, x, n):
        return self.at(x) * self.unit(n) * self.named(x)

    def at(self, x):
        return math.sin(self.__frequency * x)

    @staticmethod
    def unit(n):
        return 1 / (n + 1)

    @classmethod
    def named(cls, x):
        return cls.unit(2) + x


twice, wave, narrow, options = doubled(bump), Wave(1.5), functools.partial(bump, width=0.5), {"width": 3.0}
cached = functools.lru_cache(bump)


def from_the_host(x, n):
    total = narrow(x, n) + twice(x, width=x * x + 1) + wave(x, n) + wave.at(x) + bump(x, **options)
    return total + cached(x) + operator.mul(x, n) + colorsys.rgb_to_yiq(x, x * x, 0.5)[1]


def late_binding(x, n):
    scale = 1.0
    f = lambda t: scale * t  # noqa: E731
    composed = compose(f, f)
    total = 0.0
    for k in range(n):
        scale = scale * x + k
        total += composed(x) + apply(f, total * 0.1)
    if n > 2:
        scale = x
    early, late = [lambda k=k: k * x for k in range(3)], [lambda: k * x for k in range(3)]  # noqa: B023
    return total + f(2.0) + early[1]() + 10 * late[0]()


def compose(f, g):
    return lambda t: f(g(t))


def apply(f, t):
    return f(t)


def escaping(x, n):
    def scaled(by):
        def inner(t, x=3.0):  # It shadows what its sibling uses.
            return by * t + x * sibling()

        def sibling():
            return x * by

        if n > 3:
            by = by + 1
        return inner

    a, b = scaled(x), scaled(2.0)
    partial = functools.partial(functools.partial(bump, height=a(x)), width=2.0)
    return a(b(x)) + apply(partial, x) + (lambda p: lambda q: p - q)(x)(n)


def with_nonlocal(x, n):
    count, total, v = 0, 0, kg.vec2(x, 1.0)

    def add(t):
        nonlocal count, total
        count += 1
        if t > 1:
            return
        total = total * 0.5 + t
        v[count % 2] += total

    def add_both(t):
        for _ in range(2):
            add(t)

    for k in range(n):
        add_both(k * x)
    return total * count + v.x * v.y


def chebyshev(x, order: int):
    return (1.0, x)[order] if order < 2 else 2 * x * chebyshev(x, order - 1) - chebyshev(x, order - 2)


def recursion(x, n):
    def horner(coefficients):
        return coefficients[0] + x * horner(coefficients[1:]) if coefficients else 0.0

    def even(k):
        return x if k == 0 else odd(k - 1) * x

    def odd(k):
        return 1.0 if k == 0 else even(k - 1) + n

    return chebyshev(x, 6) + horner((1.0, n, x)) + apply(even, 4)


def derivatives(x, n):
    def f(t):
        return math.sin(t * x) * n

    return kg.grad(f)(x) + kg.grad(functools.partial(bump, height=x))(0.5) + kg.grad(wave.at)(x)


@pytest.mark.parametrize("f", [from_the_host, late_binding, escaping, with_nonlocal, recursion])
def test_it_means_what_it_means_in_python(f):
    check(f, every_mode=f is late_binding)


def test_the_gradient_of_a_closure_is_not_by_what_it_captures():
    check(
        derivatives,
        reference=lambda x, n: x * math.cos(x * x) * n - x * math.exp(-0.25) + 1.5 * math.cos(1.5 * x),
    )


def run(f, x=3.0):
    on_elements[1](constant([x]), f, y := doubles(1))
    return y.item()


def test_arguments_are_told_apart():
    def typed(dtype):
        def f(x, n: dtype):
            return (n + 200) * 2 + x

        return f

    functions = [lambda x, n: x + 1, lambda x, n: x * x, (lambda x, n: lambda x, n: x - 7)(0, 0)]
    functions += [Wave(2.0), Wave(3.0), narrow, functools.partial(bump, width=4.0), functools.partial(bump)]
    functions += [np.add, np.subtract, np.hypot, operator.add, operator.mul]
    for f in functions:
        assert [run(f) for _ in range(3)] == pytest.approx([f(3.0, 0)] * 3)
    assert [run(typed(dtype)) for dtype in (int, kg.u8, int)] == [403, 147, 403]


def test_a_new_closure_of_the_same_code_compiles_nothing_and_is_not_kept(caplog):
    def scaled(by, table):
        return functools.partial(lambda offset, x, n: by * x + table[n] + offset, by)

    first = weakref.ref(table := doubles(1))
    run(scaled(1.0, table))
    gc.disable()
    try:
        with caplog.at_level(logging.DEBUG, "kerngrad"):
            for by in (2.0, 3.0, 4.0):
                alive = weakref.ref(table := constant([by]))
                assert run(scaled(by, table)) == 5 * by
        del table
        assert alive() is None and not caplog.records
    finally:
        gc.enable()
    gc.collect()
    assert first() is None


def test_a_global_function_that_is_replaced_takes_effect(monkeypatch):
    def outer(x, n):
        return apply(abs, -x)

    assert [run(outer) for _ in range(3)] == [3] * 3
    monkeypatch.setitem(globals(), "apply", lambda f, t: f(t) + 1)
    assert run(outer) == 4


@pytest.mark.cpu_only
def test_editing_the_file_of_a_plain_function_changes_nothing(tmp_path, monkeypatch):
    text = "def used(x, n):\n    return 2.0 * x\ndef unused(x, n):\n    return 4.0 * x\n"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    modules = []
    for name in ("plain_early", "plain_late"):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        modules.append(importlib.import_module(name))
        del sys.modules[name]
    assert run(modules[0].used) == 6
    for module in modules:
        (tmp_path / f"{module.__name__}.py").write_text(text.replace("*", "+"))
    assert (run(modules[0].used), run(modules[0].unused)) == (6, 12)
    error = refusal(modules[1].used)
    assert (
        "has changed since Python loaded it" in error.message and error.frames[-1].function == "on_elements"
    )


def test_a_function_without_source_is_refused_at_the_call():
    error = refusal(eval("lambda x, n: x"))
    assert "cannot find the source" in error.message and error.frames[-1].function == "on_elements"


def test_an_annotation_that_only_a_type_checker_knows_is_ignored():
    def f(x: "Unknown", n: "int") -> "float":  # noqa: F821
        return x + n

    assert run(f) == 3


def test_recursion_may_be_deep():
    def total(x, k):
        if k == 0:
            return x
        return total(x, k - 1) + 1.0

    limit = sys.getrecursionlimit()
    assert run(lambda x, n: total(x, 200)) == 203 and sys.getrecursionlimit() == limit
    assert "calls deep" in refusal(lambda x, n: total(x, -1)).message


def test_an_error_deep_in_a_recursion_names_its_line():
    def walk(x, k):
        return x[k + 2] if k == 5 else walk(x, k + 1) * x[k]  # <- walk

    assert refusal(lambda x, n: walk(x, 0), on_array, kg.BoundsError).lineno == marked_line("walk")


def test_recursion_on_a_run_time_value_is_refused_at_the_call():
    def same(x, n):
        return 1.0 if n == 0 else x * same(x, n - 1)  # <- same

    def counting(x, n, depth=0):
        if n <= depth:
            return x
        return counting(x, n, depth + 1) + counting(x, n, depth + 2)  # <- counting

    for f, line in ((same, marked_line("same")), (counting, marked_line("counting"))):
        error = refusal(f)
        assert error.lineno == line and "no constant ends" in error.message and len(error.frames) < 5


def test_only_the_enclosing_function_can_call_one_that_changes_its_variables():
    def counter():
        count = 0

        def step():
            nonlocal count
            count += 1
            return count

        return step

    def passed(x, n):
        def add(t):
            nonlocal x
            x += t
            return x

        return apply(add, 1.0) + x

    def differentiated(x, n):
        def add(t):
            nonlocal x
            x += t
            return x

        return kg.grad(add)(1.0) + x

    for f in (lambda x, n: counter()(), passed, differentiated):
        assert "a variable of the function around it" in refusal(f).message


def test_a_closure_writes_arrays_and_changes_the_object_of_its_method():
    @kg.struct
    class Counter:
        count: int

        def next(self):
            self.count += 1
            return self.count

        def several(self, n):
            return sum(self.next() for _ in range(n))

    @kg.kernel
    def count(counters: kg.Array[Counter], out: kg.Array[int]):
        i, own = kg.tid(), Counter(10)

        def put(column, value: int):
            out[i, column] = value

        put(0, counters[i].several(i + 1))
        put(1, own.several(2) + Counter.next(own))

    counters, out = kg.zeros(2, Counter), kg.zeros((2, 2), int)
    count[2](counters, out)
    assert out.numpy().tolist() == [[1, 36], [3, 36]] and counters.count.numpy().tolist() == [1, 2]


def test_a_closure_over_an_array_and_a_slice():
    def f(x, n):
        tail = x[n:]
        return apply(lambda k: x[k] * tail[0] * len(tail), n // 2)

    check(f, kernel=on_array)
