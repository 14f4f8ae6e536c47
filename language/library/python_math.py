"""The functions of Python's `math` module that have no `kg.` built-in of the same name and meaning."""

import math
from typing import Any

from kerngrad.language import intrinsics as kg
from kerngrad.language.library.declare import Real, Reals, builtin
from kerngrad.language.library.linalg import length
from kerngrad.language.library.numbers import sum
from kerngrad.language.types import f64, i32, i64, vector


@builtin
def fabs(x: Reals) -> Any:
    return abs(x)


@builtin
def degrees(x: Reals) -> Any:
    return x * (180 / math.pi)


@builtin
def radians(x: Reals) -> Any:
    return x * (math.pi / 180)


@builtin
def log(x: Reals, base: Any = None) -> Any:
    return kg.log(x) if base is None else kg.log(x) / kg.log(base)


@builtin
def hypot(*coordinates: Any) -> Any:
    items = kg.components(coordinates)
    return length(vector(len(items), type(fsum(items)))(*items)) if items else 0.0


@builtin
def dist(p: Any, q: Any) -> Any:
    assert len(p) == len(q), "both points must have the same number of coordinates"
    if len(p) == 0:
        return 0.0
    gaps = vector(len(p), type(fsum((*p, *q))))()
    for k in kg.static(range(len(p))):
        gaps[k] = p[k] - q[k]
    return hypot(gaps)


@builtin
def asinh(x: Real) -> Any:
    sign = kg.copysign(1, kg.detach(x))
    size = sign * x  # unlike abs, this has a slope at 0
    if size > 1e9:
        return sign * (kg.log(size) + math.log(2))
    return sign * kg.log1p(size + size * size / (1 + kg.sqrt(1 + size * size)))


@builtin
def acosh(x: Real) -> Any:
    if x > 1e9:
        return kg.log(x) + math.log(2)
    return kg.log1p(x - 1 + kg.sqrt(x - 1) * kg.sqrt(x + 1))


@builtin
def atanh(x: Real) -> Any:
    return 0.5 * (kg.log1p(x) - kg.log1p(-x))


@builtin
def erfc(x: Real) -> Any:
    if x < 2 or x > 30:
        return 1 - kg.erf(x)
    # In the tail, 1 - erf(x) would cancel. Laplace's continued fraction converges quickly there.
    fraction = x
    for k in range(60, 0, -1):
        fraction = x + k * (0.5 / fraction)
    return kg.exp(-x * x) / (math.sqrt(math.pi) * fraction)


@builtin
def fmod(x: Real, y: Real) -> Any:
    sign = kg.copysign(1, kg.detach(x))
    return sign * ((sign * x) % abs(y))


@builtin
def modf(x: Real) -> Any:
    whole = kg.trunc(x)
    return kg.where(kg.isinf(x), 0, x - whole), whole


@builtin
def ldexp(x: Real, i: Any) -> Any:
    # In two steps, so that the factor overflows no sooner than the result does.
    half = i // 2
    return x * kg.exp2(type(x)(half)) * kg.exp2(type(x)(i - half))


@builtin
def frexp(x: Real) -> Any:
    exponent = 0
    if x != 0 and kg.isfinite(x):
        exponent = int(kg.floor(kg.log2(abs(x))))
        # The logarithm may have rounded up to a whole number.
        exponent += abs(ldexp(x, -exponent)) >= 1
    return ldexp(x, -exponent), exponent


@builtin
def remainder(x: Real, y: Real) -> Any:
    sign, size = kg.copysign(1, kg.detach(x)), abs(y)
    rest = (sign * x) % (2 * size)  # within two periods, which shows whether the quotient is even
    if 2 * rest > size:
        rest -= size
        if 2 * rest >= size:
            rest -= size
    return sign * rest


@builtin
def nextafter(x: Real, y: Real) -> Any:
    real: Any = type(x + y)
    bits = kg.bit_cast(abs(real(kg.detach(x))), i64 if real is f64 else i32)
    sign = kg.copysign(1, kg.detach(y if x == 0 else x))
    stepped = sign * kg.bit_cast(bits + (1 if sign * x < sign * y else -1), real)
    result = kg.detach(stepped if x < y or x > y else y if x == y else x + y)
    return result - kg.where(kg.isfinite(x), kg.detach(x) - x, 0)  # a zero, with the slope of x


@builtin
def ulp(x: Real) -> Any:
    size = abs(type(x)(kg.detach(x)))
    above = nextafter(size, math.inf)
    return size if kg.isinf(x) else size - nextafter(size, 0) if kg.isinf(above) else above - size


@builtin
def lgamma(x: Real) -> Any:
    # In f64 whatever the argument, since the terms cancel near the roots at 1 and 2.
    z, shifted = f64(x if x > 0 else 1 - f64(x)), f64(1)
    while z < 12:
        shifted *= z
        z += 1
    r = 1 / (z * z)
    series = (
        1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r * (1 / 1188 - r * 691 / 360360))))
    ) / z
    result = (z - 0.5) * (kg.log(z) - 1) + (math.log(math.tau) - 1) / 2 + series - kg.log(shifted)
    if x <= 0:
        result = kg.log(math.pi / abs(kg.sin(math.pi * (f64(x) - kg.round(x))))) - result
    return type(x)(math.inf if kg.isinf(x) else result)


@builtin
def gamma(x: Real) -> Any:
    size, whole = kg.exp(lgamma(f64(x))), x == kg.floor(x)
    if whole and x > 0:
        size += kg.detach(kg.round(size) - size) if x < 15 else 0  # a factorial comes out exact
    return type(x)(math.nan if whole and x < 0 else -size if kg.signbit(x) and x % 2 >= 1 else size)


@builtin
def isclose(a: Real, b: Real, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    gap = abs(a - b)
    return a == b or (kg.isfinite(gap) and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


@builtin
def gcd(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)


@builtin
def lcm(a: Any, b: Any) -> Any:
    return abs(a // max(gcd(a, b), 1) * b)


@builtin
def isqrt(n: Any) -> Any:
    assert n >= 0, "the argument is negative"
    # Newton's method from above. The first step is written so that it cannot overflow.
    root, better = n, n - n // 2
    while better < root:
        root = better
        better = (root + n // root) // 2
    return root


@builtin
def _times(count: Any, factor: Any) -> Any:
    """A count times a positive factor. It must not wrap, since Python's product would not."""
    product = count * factor
    assert product >= 0 and product // factor == count, "the result overflows; cast the argument with kg.i64"
    return product


@builtin
def factorial(n: Any) -> Any:
    return perm(n)


@builtin
def perm(n: Any, k: Any = None) -> Any:
    assert n >= 0 and (k is None or k >= 0), "an argument is negative"
    count = type(n)(k is None or k <= n)
    for step in range(n if k is None else min(k, n)):
        count = _times(count, n - step)
    return count


@builtin
def comb(n: Any, k: Any) -> Any:
    assert n >= 0 and k >= 0, "an argument is negative"
    count = type(n + k)(k <= n)
    for step in range(min(k, n - k)):
        common = gcd(count, step + 1)  # dividing first keeps the product within the result
        count = _times(count // common, (n - step) // ((step + 1) // common))
    return count


@builtin
def prod(x: Any, *, start: Any = 1) -> Any:
    for item in kg.static(kg.components(x)):
        start *= item
    return start


@builtin
def fsum(x: Any) -> Any:
    return sum(x) * 1.0
