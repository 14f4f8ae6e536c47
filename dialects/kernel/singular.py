"""Points at which a built-in has no derivative, and at which differentiation therefore fails at run time."""

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, result_def, var_operand_def

from kerngrad.dialects.base import Op, require, require_kind, require_types
from kerngrad.dialects.interfaces import PURE, Effects
from kerngrad.dialects.types import shape_of


@irdl_op_definition
class SingularOp(Op):
    """The identity on `value`, whose derivative of this `order` does not exist where `condition` holds.

    Order 0 says that the value itself does not, which is what forward mode makes of order 1. A thread that
    uses such a derivative fails with `message`, whose second line is the way out. If there are `sources`,
    the value does not move unless one of them does, so forward mode lets it pass when their tangents are 0.
    A tensor may have one condition for each component.
    """

    name = "kernel.singular"
    EFFECTS: ClassVar[Effects] = PURE
    value = operand_def()
    condition = operand_def()
    sources = var_operand_def()
    order = attr_def(IntegerAttr)
    message = attr_def(StringAttr)
    result = result_def()

    def verify_(self) -> None:
        require(0 <= self.integer("order") <= 2, "the order must be 0, 1 or 2")
        require_kind(self.condition, "b", "the condition")
        require(shape_of(self.condition.type) in ((), shape_of(self.value.type)), "the shapes must match")
        for operand in (self.value, *self.sources):
            require_kind(operand, "f", "the value or a source")
        require_types(self.outputs, [self.value.type], "the result")
