"""A companion to xDSL's llvm dialect: the instructions that it lacks, or refuses on vectors.

Each op means what the LLVM instruction of its name does. As there, integers have no sign.
"""

from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.dialects.llvm import LLVMPointerType
from xdsl.ir import Dialect
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, result_def

from kerngrad.dialects.base import Op, defined_ops, require, require_kind, require_types
from kerngrad.dialects.interfaces import Stages
from kerngrad.dialects.types import i32, info, like, with_lanes

FLOAT_PREDICATES = ("oeq", "une", "olt", "ole")
ATOMIC_OPERATIONS = ("xchg", "add", "and", "or", "xor", "min", "max", "umin", "umax", "fadd", "fmin", "fmax")


class Instruction(Op):
    """An op that stands in an `llvm.func`, and so is legal at no stage of a `kernel.func`."""

    STAGES: ClassVar[Stages] = frozenset()


@irdl_op_definition
class FCmpOp(Instruction):
    """`llvm.fcmp` on vectors."""

    name = "llvmx.fcmp"
    lhs = operand_def()
    rhs = operand_def()
    predicate = attr_def(StringAttr)
    result = result_def()

    def verify_(self) -> None:
        require(self.predicate.data in FLOAT_PREDICATES, f"the predicate must be one of {FLOAT_PREDICATES}")
        require_kind(self.lhs, "f", "the operand")
        require_types(self.inputs, [self.lhs.type] * 2, "the operands")
        require_types(self.outputs, [like(self.lhs.type, "b")], "the result")


@irdl_op_definition
class SelectOp(Instruction):
    """`llvm.select` with a condition for each lane."""

    name = "llvmx.select"
    condition = operand_def()
    on_true = operand_def()
    on_false = operand_def()
    result = result_def()

    def verify_(self) -> None:
        require_kind(self.output, "fib", "the result")
        type = self.output.type
        require_types(self.inputs, [like(type, "b"), type, type], "the operands")


@irdl_op_definition
class SplatOp(Instruction):
    """A scalar in every lane. It also makes vector constants, which xDSL misprints if they are infinite."""

    name = "llvmx.splat"
    scalar = operand_def()
    result = result_def()

    def verify_(self) -> None:
        require(info(self.output.type).lanes, "the result must be a vector")
        require_types(self.inputs, [with_lanes(self.output.type, 0)], "the operand")


@irdl_op_definition
class ExtractElementOp(Instruction):
    """One lane of a vector."""

    name = "llvmx.extractelement"
    vector = operand_def()
    lane = operand_def(i32)
    result = result_def()

    def verify_(self) -> None:
        require(info(self.vector.type).lanes, "the operand must be a vector")
        require_types(self.outputs, [with_lanes(self.vector.type, 0)], "the result")


@irdl_op_definition
class FreezeOp(Instruction):
    """The operand, or some fixed value if the operand is poison or undefined."""

    name = "llvmx.freeze"
    operand = operand_def()
    result = result_def()

    def verify_(self) -> None:
        require_types(self.outputs, [self.operand.type], "the result")


class CastOp(Instruction):
    """A conversion between integers and floats, lane by lane."""

    operand = operand_def()
    result = result_def()

    def verify_kinds(self, source: str, target: str) -> None:
        require_kind(self.operand, source, "the operand")
        require_kind(self.output, target, "the result")
        require(info(self.operand.type).lanes == info(self.output.type).lanes, "the lanes must match")


@irdl_op_definition
class FPToSIOp(CastOp):
    """A float truncated to a signed integer, or poison if that does not fit."""

    name = "llvmx.fptosi"

    def verify_(self) -> None:
        self.verify_kinds("f", "i")


@irdl_op_definition
class FPToUIOp(CastOp):
    """A float truncated to an unsigned integer, or poison if that does not fit."""

    name = "llvmx.fptoui"

    def verify_(self) -> None:
        self.verify_kinds("f", "i")


@irdl_op_definition
class UIToFPOp(CastOp):
    """An unsigned integer converted to a float."""

    name = "llvmx.uitofp"

    def verify_(self) -> None:
        self.verify_kinds("ib", "f")


class AtomicOp(Instruction):
    """An atomic update with `monotonic` ordering, which gives the old value."""

    syncscope = opt_attr_def(StringAttr)
    result = result_def()

    def verify_values(self, kinds: str) -> None:
        require(self.syncscope is None or self.syncscope.data == "device", 'the only scope is "device"')
        require_kind(self.output, kinds, "the result", scalar=True)
        require_types(self.inputs[1:], [self.output.type] * len(self.inputs[1:]), "the values")


@irdl_op_definition
class AtomicRMWOp(AtomicOp):
    """An atomic read-modify-write by one of the `ATOMIC_OPERATIONS`."""

    name = "llvmx.atomicrmw"
    pointer = operand_def(LLVMPointerType)
    value = operand_def()
    operation = attr_def(StringAttr)

    def verify_(self) -> None:
        operation = self.operation.data
        require(operation in ATOMIC_OPERATIONS, f"the operation must be one of {ATOMIC_OPERATIONS}")
        self.verify_values("fi" if operation == "xchg" else "f" if operation.startswith("f") else "i")


@irdl_op_definition
class CmpXchgOp(AtomicOp):
    """An atomic compare-and-swap. Unlike the instruction, it does not also say whether it succeeded."""

    name = "llvmx.cmpxchg"
    pointer = operand_def(LLVMPointerType)
    expected = operand_def()
    value = operand_def()

    def verify_(self) -> None:
        self.verify_values("i")


@irdl_op_definition
class FenceOp(Instruction):
    """A memory fence with `acq_rel` ordering."""

    name = "llvmx.fence"
    syncscope = opt_attr_def(StringAttr)

    def verify_(self) -> None:
        require(self.syncscope is None or self.syncscope.data == "device", 'the only scope is "device"')


LLVMX = Dialect("llvmx", defined_ops("llvmx"))
