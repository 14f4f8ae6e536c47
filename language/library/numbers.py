"""Element-wise functions and reductions."""

from typing import Any

from kerngrad.language.intrinsics import components, cw_mul, max, min, static, trunc
from kerngrad.language.library.declare import Numbers, Reals, builtin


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
    t = clamp((x - low) / (high - low), 0, 1)
    return cw_mul(cw_mul(t, t), 3 - 2 * t)


@builtin
def sum(x: Any) -> Any:
    """The sum of the components of a vector, a matrix or a tuple.

    On the host, `kg.sum(array, axis=None, keepdims=False)` adds up the elements of an array. `mean`, `min`,
    `max`, `any` and `all` take an array in the same way.
    """
    items = components(x)
    total = +items[0]  # a boolean counts as an integer
    for item in static(items[1:]):
        total += item
    return total


@builtin
def mean(x: Any) -> Any:
    """The mean of the components of a vector, a matrix or a tuple, or on the host of an array's elements."""
    return sum(x) / len(components(x))


@builtin
def any(x: Any) -> Any:
    """Whether some component is true."""
    found = False
    for item in static(components(x)):
        found |= bool(item)
    return found


@builtin
def all(x: Any) -> Any:
    """Whether every component is true."""
    holds = True
    for item in static(components(x)):
        holds &= bool(item)
    return holds
