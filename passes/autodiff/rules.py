"""The derivative of every element-wise op on floats, stated once.

A row has one term for each operand: a function from that operand's tangent `d`, the op's result `r`
and its operands to the operand's share of the result's tangent. None says that there is no share.
Every term multiplies `d` by a scalar, and such a map is its own transpose. So reverse mode calls
the very same term on the result's cotangent.
"""

import math
import operator
from collections.abc import Callable

from kerngrad.dialects import kernel as k
from kerngrad.dialects.expr import Expr, Operand, where


class Derivative:
    """A tangent or a cotangent. It allows only what is linear and keeps a zero at zero."""

    def __init__(self, value: Expr) -> None:
        self.value = value

    def __mul__(self, slope: Operand) -> "Derivative":
        return Derivative(self.value.apply(k.ScaleOp, slope))

    def __truediv__(self, divisor: Expr) -> "Derivative":
        return self * (1.0 / divisor)

    def __neg__(self) -> "Derivative":
        return Derivative(-self.value)

    def paired(self, other: Expr) -> "Derivative":
        """Times a factor whose zero wins too. A test for that zero would lose the factor's own derivative."""
        return Derivative(self.value.apply(k.PairOp, other))

    def when(self, condition: Expr) -> "Derivative":
        return Derivative(where(condition, self.value, 0.0))


Term = Callable[..., Derivative] | None


def _sign(x: Expr) -> Expr:
    """1 or -1 by the sign bit, so also for zeros."""
    return x.lift(1.0).apply(k.CopysignOp, x)


def _sqrt_of_one_minus_square(x: Expr) -> Expr:
    return (-x).apply(k.FmaOp, x, 1.0).apply(k.SqrtOp)


def _product(x: Expr, y: Expr) -> Expr:
    """For a slope whose limit is zero where one factor is zero and the other infinite."""
    return x.apply(k.PairOp, y)


def _pow_by_base(d: Derivative, r: Expr, x: Expr, y: Expr) -> Derivative:
    return d * _product(y, x.apply(k.PowOp, y - 1.0))


def _pow_by_exponent(d: Derivative, r: Expr, x: Expr, y: Expr) -> Derivative:
    return d.when(x.ne(0.0)) * _product(r, x.apply(k.LogOp))


def _quotient(r: Expr, x: Expr, y: Expr) -> Expr:
    """The whole number of times that `y` was taken from `x` to leave the remainder `r`."""
    return ((x - r) / y).apply(k.RoundOp)


def _split(beats: Callable[[Expr, Expr], Expr]) -> tuple[Term, ...]:
    """The row of a minimum or a maximum that splits its derivative at a tie."""
    return (
        lambda d, r, x, y, share: d.when(~beats(y, x)) * where(x.eq(y), share, 1.0),
        lambda d, r, x, y, share: d.when(beats(y, x) | x.eq(y)) * where(x.eq(y), 1.0 - share, 1.0),
        None,
    )


_LN2, _LN10 = math.log(2.0), math.log(10.0)

RULES: dict[type[k.ElementwiseOp], tuple[Term, ...]] = {
    k.AddOp: (lambda d, r, x, y: d, lambda d, r, x, y: d),
    k.SubOp: (lambda d, r, x, y: d, lambda d, r, x, y: -d),
    k.MulOp: (lambda d, r, x, y: d * y, lambda d, r, x, y: d * x),
    k.DivOp: (lambda d, r, x, y: d / y, lambda d, r, x, y: -(d / y * r)),
    k.FmaOp: (lambda d, r, x, y, z: d * y, lambda d, r, x, y, z: d * x, lambda d, r, x, y, z: d),
    k.ScaleOp: (lambda d, r, x, y: d * y, lambda d, r, x, y: d.paired(x)),
    k.PairOp: (lambda d, r, x, y: d.paired(y), lambda d, r, x, y: d.paired(x)),
    k.ModOp: (lambda d, r, x, y: d, lambda d, r, x, y: -(d * _quotient(r, x, y))),
    k.FmodOp: (lambda d, r, x, y: d, lambda d, r, x, y: -(d * _quotient(r, x, y))),
    k.NegOp: (lambda d, r, x: -d,),
    k.AbsOp: (lambda d, r, x: d.when(x.ne(0.0)) * _sign(x),),
    k.CopysignOp: (lambda d, r, x, y: d * (_sign(x) * _sign(y)), None),
    k.MinOp: (lambda d, r, x, y: d.when(~(y < x)), lambda d, r, x, y: d.when(y < x)),
    k.MaxOp: (lambda d, r, x, y: d.when(~(y > x)), lambda d, r, x, y: d.when(y > x)),
    k.SplitMinOp: _split(operator.lt),
    k.SplitMaxOp: _split(operator.gt),
    k.SelectOp: (None, lambda d, r, c, x, y: d.when(c), lambda d, r, c, x, y: d.when(~c)),
    k.ConvertOp: (lambda d, r, x: d,),
    k.RecordedOp: (lambda d, r, x, y: d, None),
    k.SqrtOp: (lambda d, r, x: d * (0.5 * (1.0 / r)),),  # The reciprocal is often there already.
    k.CbrtOp: (lambda d, r, x: d / (3.0 * r * r),),
    k.PowOp: (_pow_by_base, _pow_by_exponent),
    k.ExpOp: (lambda d, r, x: d * r,),
    k.Exp2Op: (lambda d, r, x: d * (r * _LN2),),
    k.Expm1Op: (lambda d, r, x: d * x.apply(k.ExpOp),),
    k.LogOp: (lambda d, r, x: d / x,),
    k.Log2Op: (lambda d, r, x: d / (x * _LN2),),
    k.Log10Op: (lambda d, r, x: d / (x * _LN10),),
    k.Log1pOp: (lambda d, r, x: d / (1.0 + x),),
    k.SinOp: (lambda d, r, x: d * x.apply(k.CosOp),),
    k.CosOp: (lambda d, r, x: -(d * x.apply(k.SinOp)),),
    k.TanOp: (lambda d, r, x: d * (1.0 + r * r),),
    k.AsinOp: (lambda d, r, x: d / _sqrt_of_one_minus_square(x),),
    k.AcosOp: (lambda d, r, x: -(d / _sqrt_of_one_minus_square(x)),),
    k.AtanOp: (lambda d, r, x: d / (1.0 + x * x),),
    k.Atan2Op: (
        lambda d, r, y, x: d * _product(x, 1.0 / (x * x + y * y)),
        lambda d, r, y, x: -(d * _product(y, 1.0 / (x * x + y * y))),
    ),
    k.SinhOp: (lambda d, r, x: d * x.apply(k.CoshOp),),
    k.CoshOp: (lambda d, r, x: d * x.apply(k.SinhOp),),
    k.TanhOp: (lambda d, r, x: d * ((1.0 - r) * (1.0 + r)),),
    k.ErfOp: (lambda d, r, x: d * ((-(x * x)).apply(k.ExpOp) * (2.0 / math.sqrt(math.pi))),),
    # Piecewise constant, or cut on purpose.
    k.FloorDivOp: (None, None),
    **dict.fromkeys([k.FloorOp, k.CeilOp, k.TruncOp, k.RoundOp, k.DetachOp], (None,)),
    # From a float to its own type. A cast from bits is replaced by `legalize-cast-bits`, or refused.
    k.BitCastOp: (lambda d, r, x: d,),
}


def terms(op: k.ElementwiseOp) -> tuple[Term, ...]:
    """The row of an op whose result is a float."""
    return RULES[type(op)]
