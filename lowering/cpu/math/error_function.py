"""The error function."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.expr import Expr, where
from kerngrad.lowering.cpu.math.coefficients import ERF, ERF_TAIL
from kerngrad.lowering.cpu.math.exponential import moderate_exp
from kerngrad.lowering.cpu.math.floats import copysign, fma, format_of, polynomial

_FLAT = {32: 4.0, 64: 6.0}
"""The argument from which erf rounds to 1, for each width of float."""


def erf(x: Expr) -> Expr:
    """`erf(x)`: an odd polynomial up to |x| = 1, and beyond that 1 less the exp of a polynomial."""
    beyond_one = abs(x).apply(k.MinOp, _FLAT[format_of(x).bits]) - 1.0
    tail = copysign(1.0 - moderate_exp(polynomial(beyond_one, ERF_TAIL)), x)
    return where(abs(x) > 1.0, tail, fma(x, polynomial(x * x, ERF), x))
