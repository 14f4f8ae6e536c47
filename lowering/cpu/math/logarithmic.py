"""log, log2, log10 and log1p.

With `x = (1 + f) 2^e` and `s = f / (2 + f)`, the logarithm of `1 + f` is `2 atanh(s)`. That is
computed as the exact `f` less a small correction, so the rounding of the division hardly shows.
"""

import math

from kerngrad.dialects.expr import Expr, where
from kerngrad.lowering.cpu.math.coefficients import LOG, LOG2_E, LOG10_2, LOG10_E
from kerngrad.lowering.cpu.math.floats import decompose, fma, numbers, polynomial


def _reduce(x: Expr, subnormal: bool = True) -> tuple[Expr, Expr, Expr, Expr]:
    """Range reduction: `e`, `f`, `s` and `t` with `log(x) = e log(2) + f + s t`."""
    mantissa, e = decompose(x, subnormal)
    f = mantissa - 1.0
    s = f / (mantissa + 1.0)
    square = s * s
    return e, f, s, fma(square, polynomial(square, LOG), -f)


def _with_special_values(y: Expr, x: Expr) -> Expr:
    """`y` for a positive, finite `x`, and otherwise what every logarithm of `x` is."""
    # Nested selects are quicker than joining their masks, where a vector spans several registers.
    return where(x <= 0.0, where(x.eq(0.0), -math.inf, x.lift(math.nan)), where(x < math.inf, y, x))


def log(x: Expr) -> Expr:
    e, f, s, t = _reduce(x)
    return _with_special_values(fma(e, math.log(2), fma(s, t, f)), x)


def log2(x: Expr) -> Expr:
    e, f, s, t = _reduce(x)
    high, low = numbers(LOG2_E, x)
    return _with_special_values(e + fma(f, high, fma(s * t, high, f * low)), x)


def log10(x: Expr) -> Expr:
    """`log10(x)`. Both of its constants are in two parts, so that powers of ten give whole numbers."""
    e, f, s, t = _reduce(x)
    (high, low), (two_high, two_low) = numbers(LOG10_E, x), numbers(LOG10_2, x)
    small = fma(s * t, high, fma(f, low, e * two_low))
    return _with_special_values(fma(e, two_high, fma(f, high, small)), x)


def log1p(x: Expr) -> Expr:
    """`log(1 + x)`, with a correction for the rounding error of the sum."""
    total = x + 1.0
    e, f, s, t = _reduce(total, subnormal=False)
    lost = (x - (total - 1.0)) / total  # what rounding the sum took from its logarithm
    y = fma(e, math.log(2), f + fma(s, t, lost))
    return where(x.eq(0.0), x, _with_special_values(y, total))
