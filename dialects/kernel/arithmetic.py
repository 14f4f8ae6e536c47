"""Constants and element-wise ops. They act on scalars, on each component of tensors and each lane of vectors.

All are total, so that a pass may run one speculatively: integers wrap, and floats follow IEEE 754.
"""

import math
from typing import ClassVar, Self, cast

from xdsl.ir import Data
from xdsl.irdl import attr_def, irdl_attr_definition, irdl_op_definition, operand_def, result_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from kerngrad.dialects.base import Op, Value, producer, require, require_kind, require_types
from kerngrad.dialects.interfaces import (
    ANY_STAGE,
    PURE,
    Effects,
    Stages,
)
from kerngrad.dialects.types import info, like, shape_of

Number = int | float
"""The value of a constant. Booleans are 0 and 1."""


@irdl_attr_definition
class NumberAttr(Data[Number]):
    """A number, kept exactly as a Python value."""

    name = "kernel.number"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Number:
        with parser.in_angle_brackets():
            return _parse_number(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{_number_text(self.data)}>")


def _parse_number(parser: AttrParser) -> Number:
    negative = parser.parse_optional_punctuation("-")
    special = parser.parse_optional_keyword_in(("inf", "nan"))
    number = float(special) if special else parser.parse_number(allow_boolean=True) + 0
    return -number if negative else number


def _number_text(number: Number) -> str:
    if isinstance(number, int):
        return str(number)
    if math.isnan(number):
        return "-nan" if math.copysign(1.0, number) < 0 else "nan"
    text = repr(number)
    return text.replace("e", ".0e") if "." not in text else text


@irdl_op_definition
class ConstantOp(Op):
    """A constant, as in `%x = kernel.constant 1.5 : f32`. A tensor or a vector has it throughout."""

    name = "kernel.constant"
    EFFECTS: ClassVar[Effects] = PURE
    STAGES: ClassVar[Stages] = ANY_STAGE
    number = attr_def(NumberAttr)
    result = result_def()

    def verify_(self) -> None:
        require_kind(self.output, "fiub", "the result")
        number, facts = self.number.data, info(self.output.type)
        if facts.kind == "f":
            require(isinstance(number, float), "a float constant needs a decimal point")
        else:
            low, high = facts.bounds
            require(isinstance(number, int) and low <= number <= high, f"{number} does not fit its type")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {_number_text(self.number.data)}")
        self.print_tail(printer, hidden=["number"])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_tail(parser, [], number=NumberAttr(_parse_number(parser)))


def constant_value(value: Value) -> Number | None:
    """The number that `value` is known to be, if it is a constant."""
    op = producer(value)
    return cast(NumberAttr, op.attributes["number"]).data if type(op) is ConstantOp else None


class ElementwiseOp(Op):
    """An op whose operands share one type, of one of the `KINDS`."""

    EFFECTS: ClassVar[Effects] = PURE
    STAGES: ClassVar[Stages] = ANY_STAGE
    KINDS: ClassVar[str] = "f"
    """The kinds of number that the op takes, as letters of `NumberInfo.kind`."""
    COMMUTES: ClassVar[bool] = False
    PREDICATE: ClassVar[bool] = False
    """Whether the result is a boolean. Otherwise it has the type of the operands."""
    COST: ClassVar[int] = 1
    """Roughly the number of machine instructions that the op takes."""

    result = result_def()

    def verify_(self) -> None:
        first = self.inputs[0]
        require_kind(first, self.KINDS, "the operand")
        require_types(self.inputs, [first.type] * len(self.inputs), "the operands")
        require_types(self.outputs, [like(first.type, "b") if self.PREDICATE else first.type], "the result")


class UnaryOp(ElementwiseOp):
    """An element-wise op of one operand."""

    operand = operand_def()


class BinaryOp(ElementwiseOp):
    """An element-wise op of two operands."""

    lhs = operand_def()
    rhs = operand_def()


@irdl_op_definition
class AddOp(BinaryOp):
    """`lhs + rhs`."""

    name = "kernel.add"
    KINDS: ClassVar[str] = "fiu"
    COMMUTES: ClassVar[bool] = True


@irdl_op_definition
class SubOp(BinaryOp):
    """`lhs - rhs`."""

    name = "kernel.sub"
    KINDS: ClassVar[str] = "fiu"


@irdl_op_definition
class MulOp(BinaryOp):
    """`lhs * rhs`."""

    name = "kernel.mul"
    KINDS: ClassVar[str] = "fiu"
    COMMUTES: ClassVar[bool] = True


@irdl_op_definition
class DivOp(BinaryOp):
    """`lhs / rhs`, for floats."""

    name = "kernel.div"
    COST: ClassVar[int] = 5


@irdl_op_definition
class FloorDivOp(BinaryOp):
    """Python's `//`. An integer divided by zero gives an unspecified value; check for that first."""

    name = "kernel.floordiv"
    KINDS: ClassVar[str] = "fiu"
    COST: ClassVar[int] = 30


@irdl_op_definition
class ModOp(BinaryOp):
    """Python's `%`. An integer modulo zero gives an unspecified value; check for that first."""

    name = "kernel.mod"
    KINDS: ClassVar[str] = "fiu"
    COST: ClassVar[int] = 30


@irdl_op_definition
class FmaOp(ElementwiseOp):
    """A fused multiply-add: `lhs * rhs + addend`, rounded once where the target can."""

    name = "kernel.fma"
    lhs = operand_def()
    rhs = operand_def()
    addend = operand_def()


@irdl_op_definition
class ScaleOp(BinaryOp):
    """A derivative (`lhs`) times a slope. A zero derivative gives zero, even with a NaN or infinite slope."""

    name = "kernel.scale"


@irdl_op_definition
class PairOp(BinaryOp):
    """A product, as of two derivatives, that is zero if either factor is, whatever the other may be."""

    name = "kernel.pair"


@irdl_op_definition
class GuardOp(BinaryOp):
    """`rhs`, or zero where `lhs` is.

    Either `rhs` has `lhs` as a factor, or the result is only multiplied by it. So the guard changes nothing
    unless that product would be NaN without it. See `speculate-guards`.
    """

    name = "kernel.guard"


@irdl_op_definition
class NegOp(UnaryOp):
    """`-operand`."""

    name = "kernel.neg"
    KINDS: ClassVar[str] = "fiu"


@irdl_op_definition
class AbsOp(UnaryOp):
    """The absolute value."""

    name = "kernel.abs"
    KINDS: ClassVar[str] = "fiu"


@irdl_op_definition
class CopysignOp(BinaryOp):
    """The magnitude of `lhs` with the sign of `rhs`."""

    name = "kernel.copysign"


@irdl_op_definition
class MinOp(BinaryOp):
    """`rhs if rhs < lhs else lhs`, as in Python. It does not commute: a tie or a NaN gives `lhs`."""

    name = "kernel.min"
    KINDS: ClassVar[str] = "fiu"


@irdl_op_definition
class MaxOp(BinaryOp):
    """`rhs if rhs > lhs else lhs`, as in Python. It does not commute: a tie or a NaN gives `lhs`."""

    name = "kernel.max"
    KINDS: ClassVar[str] = "fiu"


class SplitOp(ElementwiseOp):
    """A minimum or a maximum whose derivative is split at a tie: `lhs` gets `share`, and `rhs` the rest."""

    lhs = operand_def()
    rhs = operand_def()
    share = operand_def()


@irdl_op_definition
class SplitMinOp(SplitOp):
    """`kernel.min` with its derivative split at a tie. With a share of 1 the two are the same."""

    name = "kernel.split_min"


@irdl_op_definition
class SplitMaxOp(SplitOp):
    """`kernel.max` with its derivative split at a tie. With a share of 1 the two are the same."""

    name = "kernel.split_max"


@irdl_op_definition
class DetachOp(UnaryOp):
    """A stop-gradient: the operand, without its derivative."""

    name = "kernel.detach"
    KINDS: ClassVar[str] = "fiu"
    COST: ClassVar[int] = 0


@irdl_op_definition
class ArithmeticFenceOp(UnaryOp):
    """The operand, as if it had been stored and loaded: no op after this is combined with one before it."""

    name = "kernel.arithmetic_fence"
    KINDS: ClassVar[str] = "fiu"
    COST: ClassVar[int] = 0


@irdl_op_definition
class RecordedOp(BinaryOp):
    """The value of `rhs`, which is a residual or comes from quicker code, with the derivative of `lhs`."""

    name = "kernel.recorded"
    KINDS: ClassVar[str] = "fiub"
    COST: ClassVar[int] = 0


class BitwiseOp(BinaryOp):
    """A bitwise op on two integers, which is a logical one on booleans."""

    KINDS: ClassVar[str] = "iub"
    COMMUTES: ClassVar[bool] = True


@irdl_op_definition
class AndOp(BitwiseOp):
    """`lhs & rhs`."""

    name = "kernel.and"


@irdl_op_definition
class OrOp(BitwiseOp):
    """`lhs | rhs`."""

    name = "kernel.or"


@irdl_op_definition
class XorOp(BitwiseOp):
    """`lhs ^ rhs`."""

    name = "kernel.xor"


@irdl_op_definition
class NotOp(UnaryOp):
    """The bitwise complement of an integer, or the negation of a boolean."""

    name = "kernel.not"
    KINDS: ClassVar[str] = "iub"


@irdl_op_definition
class UnlikelyOp(UnaryOp):
    """A hint that a condition seldom holds. An `if` on it is not if-converted, and its code is cold."""

    name = "kernel.unlikely"
    KINDS: ClassVar[str] = "b"
    COST: ClassVar[int] = 0


@irdl_op_definition
class ShlOp(BinaryOp):
    """A left shift. An amount that is negative, or at least the width, gives 0."""

    name = "kernel.shl"
    KINDS: ClassVar[str] = "iu"


@irdl_op_definition
class ShrOp(BinaryOp):
    """A right shift that keeps the sign of a signed type. Too wide an amount leaves only that sign."""

    name = "kernel.shr"
    KINDS: ClassVar[str] = "iu"


class ComparisonOp(BinaryOp):
    """A comparison. As in Python, only `ne` holds for a NaN. Swap the operands for `>` and `>=`."""

    KINDS: ClassVar[str] = "fiub"
    PREDICATE: ClassVar[bool] = True


@irdl_op_definition
class EqOp(ComparisonOp):
    """`lhs == rhs`."""

    name = "kernel.eq"
    COMMUTES: ClassVar[bool] = True


@irdl_op_definition
class NeOp(ComparisonOp):
    """`lhs != rhs`."""

    name = "kernel.ne"
    COMMUTES: ClassVar[bool] = True


@irdl_op_definition
class LtOp(ComparisonOp):
    """`lhs < rhs`."""

    name = "kernel.lt"


@irdl_op_definition
class LeOp(ComparisonOp):
    """`lhs <= rhs`."""

    name = "kernel.le"


@irdl_op_definition
class InRangeOp(ComparisonOp):
    """`0 <= lhs < rhs`, for an `rhs` that is not negative: the condition of a bounds check."""

    name = "kernel.in_range"
    KINDS: ClassVar[str] = "iu"


class ClassifyOp(UnaryOp):
    """A test of a float's class or sign."""

    PREDICATE: ClassVar[bool] = True


@irdl_op_definition
class IsNanOp(ClassifyOp):
    """Whether the operand is a NaN."""

    name = "kernel.isnan"


@irdl_op_definition
class IsInfOp(ClassifyOp):
    """Whether the operand is an infinity of either sign."""

    name = "kernel.isinf"


@irdl_op_definition
class IsFiniteOp(ClassifyOp):
    """Whether the operand is neither an infinity nor a NaN."""

    name = "kernel.isfinite"


@irdl_op_definition
class SignbitOp(ClassifyOp):
    """Whether the operand's sign bit is set, as it is for -0.0."""

    name = "kernel.signbit"


@irdl_op_definition
class SelectOp(ElementwiseOp):
    """`on_true if condition else on_false`. A scalar condition may choose between tensors or vectors."""

    name = "kernel.select"
    condition = operand_def()
    on_true = operand_def()
    on_false = operand_def()

    def verify_(self) -> None:
        condition, *choices = self.inputs
        require_kind(condition, "b", "the condition")
        require_kind(self.output, "fiub", "the result")
        require_types(choices, [self.output.type] * 2, "the choices")
        require(info(condition.type).lanes in (0, info(self.output.type).lanes), "the lanes must match")
        require(shape_of(condition.type) in ((), shape_of(self.output.type)), "the shapes must match")


class CastOp(UnaryOp):
    """An op whose result may have another type than its operand, with as many lanes."""

    KINDS: ClassVar[str] = "fiub"

    def verify_(self) -> None:
        require_kind(self.inputs[0], self.KINDS, "the operand")
        require_kind(self.output, "fiub", "the result")
        require(info(self.inputs[0].type).lanes == info(self.output.type).lanes, "the lanes must match")
        require(shape_of(self.inputs[0].type) == shape_of(self.output.type), "the shapes must match")


@irdl_op_definition
class ConvertOp(CastOp):
    """The operand's value, converted to the type of the result.

    Integers wrap. A float becomes an integer by truncating and saturating, and NaN gives 0.
    Whatever is not zero becomes true.
    """

    name = "kernel.convert"


@irdl_op_definition
class BitCastOp(CastOp):
    """The operand's bits, reinterpreted as another type of the same width."""

    name = "kernel.bit_cast"

    def verify_(self) -> None:
        CastOp.verify_(self)
        require(info(self.inputs[0].type).bits == info(self.output.type).bits, "the widths must be equal")
