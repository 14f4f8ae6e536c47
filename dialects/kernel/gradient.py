"""Calls of `kg.grad(f)`. The body of `f` is inlined like any other, between two ops of one block:

    %v = kernel.grad_begin %x : f32
    %y = kernel.sin %v : f32
    %g = kernel.gradient %y, %v : f32

So the passes before `expand-gradients` treat that body as they treat the rest of the kernel.
"""

from typing import ClassVar, cast

from xdsl.dialects.builtin import UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_attr_def, var_operand_def, var_result_def

from kerngrad.dialects.base import Op, producer, require, require_kind, require_types
from kerngrad.dialects.interfaces import PINNED, Effects
from kerngrad.dialects.kernel.calls import CallOp, FunctionOp, reached


@irdl_op_definition
class GradBeginOp(Op):
    """The operands, as new independent variables. It is exempt from CSE, so each gradient has its own."""

    name = "kernel.grad_begin"
    EFFECTS: ClassVar[Effects] = PINNED
    point = var_operand_def()
    variables = var_result_def()

    def verify_(self) -> None:
        for operand in self.inputs:
            require_kind(operand, "f", "an operand")
        require_types(self.outputs, [operand.type for operand in self.inputs], "the results")


@irdl_op_definition
class GradientOp(Op):
    """The derivatives of `value` by the `variables`, which are all the results of one `kernel.grad_begin`."""

    name = "kernel.gradient"
    EFFECTS: ClassVar[Effects] = PINNED
    value = operand_def()
    variables = var_operand_def()
    slopes = var_result_def()
    forward = opt_attr_def(UnitAttr)
    """The program asked for forward mode, which is used unless it is impossible or much slower."""

    def body(self) -> list[Op]:
        """The ops of the block that stand between the `kernel.grad_begin` and this op."""
        found, op, start = [], self.prev_op, producer(self.inputs[1])
        while op is not None and op is not start:
            found.append(cast(Op, op))
            op = op.prev_op
        return found[::-1]

    def contents(self) -> list[Op]:
        """The ops of `body`, together with all the ops nested in them or called by them."""
        return list(reached(op for op in self.body() if type(op) is not FunctionOp))

    def impurities(self) -> list[Op]:
        """The writes and random draws in `contents`. None is allowed, since the body is run again."""
        return [op for op in self.contents() if type(op) is not CallOp and not op.is_repeatable()]

    def verify_(self) -> None:
        start = producer(self.inputs[1]) if len(self.inputs) > 1 else None
        paired = (
            type(start) is GradBeginOp and start.parent is self.parent and start.outputs == self.inputs[1:]
        )
        require(paired, "it needs a value, and then the results of a kernel.grad_begin in its own block")
        require_kind(self.inputs[0], "f", "the value", scalar=True)
        require_types(self.outputs, [variable.type for variable in self.inputs[1:]], "the results")
        require(not self.impurities(), "nothing may be written or drawn between it and its kernel.grad_begin")
