"""Element-wise functions and reductions."""

from typing import Any

from kerngrad.language.intrinsics import (
    components,
    cw_div,
    cw_mul,
    exp,
    is_large,
    isnan,
    log1p,
    max,
    min,
    signbit,
    sqrt,
    static,
    trunc,
    where,
    widened,
    wrapping_sum,
)
from kerngrad.language.library.declare import Numbers, Reals, Vector, builtin, search
from kerngrad.language.library.markers import locate


@builtin
def rsqrt(x: Reals) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@builtin
def frac(x: Reals) -> Any:
    """`x - trunc(x)`, which has the sign of x."""
    return x - trunc(x)


@builtin
def clamp(x: Numbers, low: Numbers, high: Numbers) -> Any:
    """x, kept between two bounds. At a bound the derivative goes to x."""
    return min(max(x, low, low), high, high)  # With three arguments, a tie goes to the first.


@builtin
def lerp(a: Reals, b: Reals, t: Reals) -> Any:
    """The straight line from a, at t = 0, to b, at t = 1."""
    return cw_mul(a, 1 - t) + cw_mul(b, t)


@builtin
def smoothstep(low: Reals, high: Reals, x: Reals) -> Any:
    """A cubic that rises from 0, at `low`, to 1, at `high`, and is flat outside them."""
    # The cubic is symmetric. Evaluated from the nearer end, its slope suffers no cancellation.
    upper = signbit(abs(high - x) - abs(x - low))
    t = clamp(cw_div(where(upper, high - x, x - low), high - low), 0, 1)
    rise = cw_mul(cw_mul(t, t), 3 - 2 * t)
    return where(upper, 1 - rise, rise)


@builtin
def sigmoid(x: Reals) -> Any:
    """The logistic function `1 / (1 + exp(-x))`, accurate in both tails."""
    negative = signbit(x)
    tail = exp(where(negative, x, -x))
    return cw_div(where(negative, tail, 1), 1 + tail)


@builtin
def softplus(x: Reals) -> Any:
    """`log(1 + exp(x))`, accurate in both tails."""
    negative = signbit(x)
    return where(negative, 0, x) + log1p(exp(where(negative, x, -x)))


@builtin
def logaddexp(a: Reals, b: Reals) -> Any:
    """`log(exp(a) + exp(b))`, without overflow or underflow on the way."""
    gap = a - b
    gap = where(isnan(gap), where(isnan(a + b), a + b, 0), gap)  # Equal infinities have no gap.
    negative = signbit(gap)
    return where(negative, b, a) + log1p(exp(where(negative, gap, -gap)))


@builtin
def sum(x: Any) -> Any:
    """The sum of the components of a vector, a matrix or a tuple. That of integers has at least 32 bits.

    On the host, `kg.sum(array, axis=None, keepdims=False)` adds up the elements of an array. `mean`, `min`,
    `max`, `any` and `all` take an array in the same way.
    """
    return wrapping_sum(widened(x))


@builtin
def mean(x: Any) -> Any:
    """The mean of the components of a vector, a matrix or a tuple, or on the host of an array's elements."""
    return sum(x) / (x.size if is_large(x) else len(components(x)))


@search
def argmin(v: Vector) -> Any:
    """The index of the component that `min(v)` gives, which in a tie is the first."""
    return locate(v, "min")


@search
def argmax(v: Vector) -> Any:
    """The index of the component that `max(v)` gives, which in a tie is the first."""
    return locate(v, "max")


@builtin
def any(x: Any) -> Any:
    """Whether some component is true."""
    if is_large(x):
        return max(x != 0)
    found = False
    for item in static(components(x)):
        found |= bool(item)
    return found


@builtin
def all(x: Any) -> Any:
    """Whether every component is true."""
    if is_large(x):
        return min(x != 0)
    holds = True
    for item in static(components(x)):
        holds &= bool(item)
    return holds
