"""Dataclasses and named tuples as a kernel's local values."""

import collections
import dataclasses
import math
import typing

import pytest
from differences import constant, doubles, marked_line
from like_python import check, on_array, on_elements, refusal

import kerngrad as kg
from kerngrad.dialects.text import print_module
from kerngrad.jit.dispatch import translate


@dataclasses.dataclass
class Hit:
    depth: float
    count: int = 0
    at: kg.vec2 = dataclasses.field(default_factory=lambda: kg.vec2(1.0, 2.0))
    square: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.square = self.depth**2

    def deepen(self, by):
        if by > 0:
            self.depth += by
            self.count += 1

    @property
    def weight(self):
        return self.depth * self.count


@dataclasses.dataclass(frozen=True, order=True)
class Dual:
    real: float
    tiny: float = 1.0

    def __mul__(self, other):
        return Dual(self.real * other.real, self.real * other.tiny + self.tiny * other.real)

    @classmethod
    def one(cls):
        return cls(1.0, tiny=0.0)


class Span(typing.NamedTuple):
    low: float
    high: float = 2.0

    def width(self):
        return self.high - self.low


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Two:
    first: Hit
    second: Hit


def moved(hit, by):
    hit.at.x += by
    return hit


def mutable(x, n):
    best = Hit(x)
    for k in range(n):
        other = Hit(math.sin(k + x), count=k)
        other.at[1] = x
        if other.depth > best.depth:
            best = other
        best.deepen(x * 0.1)
    best = moved(best, x)
    copy = dataclasses.replace(best, depth=2 * x)
    copy.count = 7
    return best.weight + best.square + copy.square * copy.count + best.at.x * best.at.y


def frozen(x, n):
    power = Dual.one()
    for _ in range(n):
        power *= Dual(x)
    match power:
        case Dual(real, tiny=tiny) if real < 0.7:
            return real * tiny
        case Span():
            return 0.0
    return power.tiny + (power < Dual(1.0, 0.5)) + 2 * (power == Dual.one()) + max(power, Dual(x, 9.0)).tiny


def tuples(x, n):
    span = Span(x) if n % 2 else Span(high=x * x, low=-1)
    pair = Pair(span._replace(high=span[-1] * x), second=(n, x))
    (low, high), (k, _) = pair
    nearest = min(Pair(abs(x - 0.37 * j), j) for j in range(n + 1))
    total = sum(span) + len(span) + pair.first.width() + kg.vec2(span).y + (span == (x, 2.0))
    return total + low * high * k + span[n % 2] + nearest.first * nearest.second + math.hypot(*span)


NOTHING, SHALLOW = Span(0.0, 0.5), Hit(0.25)


def from_the_host(x, n):
    def around(t):
        if t < 0.6:
            return NOTHING
        return Span(t, t * t)

    widest, hit = NOTHING, SHALLOW
    for k in range(n):
        if (span := around(k * x)).width() > widest.width():
            widest, hit = span, Hit(x)
    return widest.low * widest.high + hit.square * x


@pytest.mark.parametrize("f", [mutable, frozen, tuples, from_the_host])
def test_it_means_what_it_means_in_python(f):
    check(f)


def test_fields_hold_arrays_and_functions():
    def f(x, n):
        pair = Pair(x[n:], lambda t: t * x[0])
        return pair.second(pair.first[0]) + x[Pair(0, 1)[:1]]

    check(f, kernel=on_array)


def test_a_gradient_by_a_record_is_a_record():
    check(
        lambda x, n: kg.grad(lambda s: s.low * s.high**2)(Span(x, x + n)).high,
        reference=lambda x, n: 2 * x * (x + n),
    )


def test_a_change_that_python_would_share_is_refused():
    def assigned(x, n):
        first = second = Hit(x)
        second.depth = 1.0
        return first.depth  # <- assigned

    def passed(x, n):
        hit = Hit(x)
        other = moved(hit, x)
        return hit.at.x + other.at.x  # <- passed

    def looped(x, n):
        hit = Hit(x)
        both = hit, 1
        for _ in range(n):
            x += both[0].depth  # <- looped
            hit.deepen(x)
        return x

    def held_twice(x, n):
        both = Two(hit := Hit(x), hit)
        both.first.depth = 1.0
        return both.second.depth  # <- held_twice

    def in_default(x, n):
        hit = Hit(x)
        depth = lambda kept=hit: kept.depth  # noqa: E731
        hit.depth = 1.0
        return depth()  # <- in_default

    def same_statement(x, n):
        hit = Hit(x)
        return moved(hit, x).at.x + hit.at.x  # <- same_statement

    def two_targets(x, n):
        first = second = Hit(x)
        first.depth, second.at = 1.0, first.at  # <- two_targets
        return second.depth

    for f in (assigned, passed, looped, held_twice, in_default, same_statement, two_targets):
        error = refusal(f)
        assert error.lineno == marked_line(f.__name__) and "changed under another name" in error.message


def test_a_changed_part_may_be_replaced():
    def f(x, n):
        both, hits = Two(Hit(x), Hit(x * x)), (Hit(x), Hit(2 * x))
        for _ in range(n):
            both.first = moved(both.first, x)
            hits = moved(hits[0], x), moved(hits[1], both.second.depth)
        return both.first.at.x + hits[0].at.x * hits[1].at.x

    check(f)


def test_what_python_refuses():
    def assigns(x, n):
        dual = Dual(x)
        dual.real = 1.0

    assert "dataclasses.replace" in refusal(assigns).hint
    assert "missing a required argument: 'low'" in refusal(lambda x, n: Span().low).message
    assert "Its fields are low, high" in refusal(lambda x, n: Span(x).middle).hint
    assert "no one type" in refusal(lambda x, n: (Span(x, x) if n else Pair(x, x))[0]).message


def test_calls_that_pass_records_and_closures_share_one_body():
    def step(span, hit, f):
        return Span(f(span.high) * hit.depth, span.low + math.tanh(span.high))

    def repeated(count):
        def f(x, n):
            span, hit, g = Span(x, x * x), Hit(x), lambda t: math.sin(t * x)
            for _ in kg.static(range(count)):
                span = step(span, hit, g)
            return span.low + span.high

        return f

    check(repeated(5))
    values = [constant([1.0]), repeated(40), doubles(1)]
    module = translate([on_elements._function, *values], 1, on_elements._options)[0].module
    assert print_module(module).count("kernel.tanh") == 1
