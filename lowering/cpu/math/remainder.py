"""The remainder of floats, as C's `fmod`."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.expr import Expr, where
from kerngrad.lowering.cpu.math.floats import copysign, fma, format_of, libm_if


def fmod(x: Expr, y: Expr) -> Expr:
    """The exact remainder. It needs a true FMA.

    While the quotient is small enough to have a fraction, rounding can only make its whole part one
    too large. The remainder is a float either way, so the FMA does not round.
    """
    dividend, divisor = abs(x), abs(y)
    quotient = dividend / divisor
    rest = fma(-quotient.apply(k.TruncOp), divisor, dividend)
    rest = where(rest < 0.0, rest + divisor, rest)
    usual = where(dividend < divisor, x, copysign(rest, x))  # which also covers an infinite divisor
    return libm_if(quotient >= 2.0 ** format_of(x).fraction, usual, "fmod", x, y)
