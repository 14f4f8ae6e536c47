"""Mathematical functions of floats. Outside its domain, each gives NaN or an infinity as in C."""

from typing import ClassVar

from xdsl.irdl import irdl_op_definition

from kerngrad.dialects.kernel.arithmetic import BinaryOp, UnaryOp


@irdl_op_definition
class SqrtOp(UnaryOp):
    """The square root."""

    name = "kernel.sqrt"
    COST: ClassVar[int] = 6


@irdl_op_definition
class FloorOp(UnaryOp):
    """The operand rounded down to a whole number."""

    name = "kernel.floor"


@irdl_op_definition
class CeilOp(UnaryOp):
    """The operand rounded up to a whole number."""

    name = "kernel.ceil"


@irdl_op_definition
class TruncOp(UnaryOp):
    """The operand rounded toward zero to a whole number."""

    name = "kernel.trunc"


@irdl_op_definition
class RoundOp(UnaryOp):
    """The operand rounded to the nearest whole number, with ties to even."""

    name = "kernel.round"


@irdl_op_definition
class SechSquaredOp(UnaryOp):
    """The slope of `tanh`. As `1 - tanh(x) ** 2` it would cancel in the tails."""

    name = "kernel.sech_squared"
    COST: ClassVar[int] = 10


class UnaryFunctionOp(UnaryOp):
    """A function that no instruction computes, and that each target therefore expands in its own way."""

    COST: ClassVar[int] = 25


class BinaryFunctionOp(BinaryOp):
    """A function of two operands that no instruction computes, and that each target expands."""

    COST: ClassVar[int] = 50


@irdl_op_definition
class SinOp(UnaryFunctionOp):
    """The sine."""

    name = "kernel.sin"


@irdl_op_definition
class CosOp(UnaryFunctionOp):
    """The cosine."""

    name = "kernel.cos"


@irdl_op_definition
class TanOp(UnaryFunctionOp):
    """The tangent."""

    name = "kernel.tan"


@irdl_op_definition
class AsinOp(UnaryFunctionOp):
    """The inverse sine."""

    name = "kernel.asin"


@irdl_op_definition
class AcosOp(UnaryFunctionOp):
    """The inverse cosine."""

    name = "kernel.acos"


@irdl_op_definition
class AtanOp(UnaryFunctionOp):
    """The inverse tangent."""

    name = "kernel.atan"


@irdl_op_definition
class SinhOp(UnaryFunctionOp):
    """The hyperbolic sine."""

    name = "kernel.sinh"


@irdl_op_definition
class CoshOp(UnaryFunctionOp):
    """The hyperbolic cosine."""

    name = "kernel.cosh"


@irdl_op_definition
class TanhOp(UnaryFunctionOp):
    """The hyperbolic tangent."""

    name = "kernel.tanh"


@irdl_op_definition
class ExpOp(UnaryFunctionOp):
    """`e ** x`."""

    name = "kernel.exp"


@irdl_op_definition
class Expm1Op(UnaryFunctionOp):
    """`e ** x - 1`, accurate near 0."""

    name = "kernel.expm1"


@irdl_op_definition
class Exp2Op(UnaryFunctionOp):
    """`2 ** x`."""

    name = "kernel.exp2"


@irdl_op_definition
class LogOp(UnaryFunctionOp):
    """The natural logarithm."""

    name = "kernel.log"


@irdl_op_definition
class Log1pOp(UnaryFunctionOp):
    """`log(1 + x)`, accurate near 0."""

    name = "kernel.log1p"


@irdl_op_definition
class Log2Op(UnaryFunctionOp):
    """The logarithm to base 2."""

    name = "kernel.log2"


@irdl_op_definition
class Log10Op(UnaryFunctionOp):
    """The logarithm to base 10."""

    name = "kernel.log10"


@irdl_op_definition
class CbrtOp(UnaryFunctionOp):
    """The cube root."""

    name = "kernel.cbrt"


@irdl_op_definition
class ErfOp(UnaryFunctionOp):
    """The error function."""

    name = "kernel.erf"


@irdl_op_definition
class Atan2Op(BinaryFunctionOp):
    """The angle of the point with y = `lhs` and x = `rhs`."""

    name = "kernel.atan2"


@irdl_op_definition
class PowOp(BinaryFunctionOp):
    """`lhs ** rhs`, with the special cases of C."""

    name = "kernel.pow"


@irdl_op_definition
class FmodOp(BinaryFunctionOp):
    """The remainder with the sign of `lhs`, as in C."""

    name = "kernel.fmod"
