"""Mathematical functions of floats. Outside its domain, each gives NaN or an infinity as in C."""

from typing import ClassVar

from xdsl.irdl import irdl_op_definition

from kerngrad.dialects.kernel.arithmetic import BinaryOp, UnaryOp


@irdl_op_definition
class SqrtOp(UnaryOp):
    name = "kernel.sqrt"
    COST: ClassVar[int] = 6


@irdl_op_definition
class FloorOp(UnaryOp):
    name = "kernel.floor"


@irdl_op_definition
class CeilOp(UnaryOp):
    name = "kernel.ceil"


@irdl_op_definition
class TruncOp(UnaryOp):
    name = "kernel.trunc"


@irdl_op_definition
class RoundOp(UnaryOp):
    """To the nearest whole number, with ties to even."""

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
    """The same with two operands."""

    COST: ClassVar[int] = 50


@irdl_op_definition
class SinOp(UnaryFunctionOp):
    name = "kernel.sin"


@irdl_op_definition
class CosOp(UnaryFunctionOp):
    name = "kernel.cos"


@irdl_op_definition
class TanOp(UnaryFunctionOp):
    name = "kernel.tan"


@irdl_op_definition
class AsinOp(UnaryFunctionOp):
    name = "kernel.asin"


@irdl_op_definition
class AcosOp(UnaryFunctionOp):
    name = "kernel.acos"


@irdl_op_definition
class AtanOp(UnaryFunctionOp):
    name = "kernel.atan"


@irdl_op_definition
class SinhOp(UnaryFunctionOp):
    name = "kernel.sinh"


@irdl_op_definition
class CoshOp(UnaryFunctionOp):
    name = "kernel.cosh"


@irdl_op_definition
class TanhOp(UnaryFunctionOp):
    name = "kernel.tanh"


@irdl_op_definition
class ExpOp(UnaryFunctionOp):
    name = "kernel.exp"


@irdl_op_definition
class Expm1Op(UnaryFunctionOp):
    name = "kernel.expm1"


@irdl_op_definition
class Exp2Op(UnaryFunctionOp):
    name = "kernel.exp2"


@irdl_op_definition
class LogOp(UnaryFunctionOp):
    name = "kernel.log"


@irdl_op_definition
class Log1pOp(UnaryFunctionOp):
    name = "kernel.log1p"


@irdl_op_definition
class Log2Op(UnaryFunctionOp):
    name = "kernel.log2"


@irdl_op_definition
class Log10Op(UnaryFunctionOp):
    name = "kernel.log10"


@irdl_op_definition
class CbrtOp(UnaryFunctionOp):
    name = "kernel.cbrt"


@irdl_op_definition
class ErfOp(UnaryFunctionOp):
    name = "kernel.erf"


@irdl_op_definition
class Atan2Op(BinaryFunctionOp):
    name = "kernel.atan2"


@irdl_op_definition
class PowOp(BinaryFunctionOp):
    name = "kernel.pow"


@irdl_op_definition
class FmodOp(BinaryFunctionOp):
    """The remainder with the sign of `lhs`, as in C."""

    name = "kernel.fmod"
