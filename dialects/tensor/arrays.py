"""Ops between tensors and arrays."""

from typing import ClassVar, cast

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, result_def

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, require, require_types
from kerngrad.dialects.interfaces import PINNED, Effects
from kerngrad.dialects.tensor.ops import IntegersAttr
from kerngrad.dialects.types import ArrayType, Shape, local_type


@irdl_op_definition
class AllocOp(Op):
    """A local array, which is the thread's own. The kernel dialect's accesses read and write it.

    It stands in the top-level block of a kernel, until `promote-arrays` makes its contents a tensor.
    """

    name = "tensor.alloc"
    EFFECTS: ClassVar[Effects] = PINNED
    label = attr_def(StringAttr, attr_name="name")
    number = attr_def(IntegerAttr)
    """What tells the array from the kernel's others, where a branch chooses among them."""
    extents = attr_def(IntegersAttr)
    """One row, with the extents that the array's type leaves open."""
    result = result_def(ArrayType)

    @property
    def shape(self) -> Shape:
        """The extents of all axes, with those of a vector or matrix element."""
        layout = k.layout(self.output)
        return self.extents.data[0] + layout.block(layout.rank)

    def verify_(self) -> None:
        require(type(self.parent_op()) is k.FuncOp, "it must stand in the top-level block of a kernel")
        layout, rows = k.layout(self.output), self.extents.data
        require(layout.local, "the array must be local")
        require([*map(len, rows)] == [layout.rank], "it needs one row, with an extent for each open axis")
        require(all(extent > 0 for extent in rows[0]), "the extents must be positive")


def allocation(array: Value) -> AllocOp | None:
    """The op that makes a local array, or None for an argument of the kernel."""
    return cast(AllocOp | None, producer(array))


@irdl_op_definition
class FillOp(Op):
    """Give every scalar of a local array one value."""

    name = "tensor.fill"
    EFFECTS: ClassVar[Effects] = Effects(writes=[0])
    array = operand_def(ArrayType)
    value = operand_def()

    def verify_(self) -> None:
        require(type(producer(self.array)) is AllocOp, "the array must be local")
        require_types([self.value], [k.layout(self.array).element], "the value")


@irdl_op_definition
class AccumulateOuterOp(k.AccessOp):
    """Add the outer product of two locals to the matrix at some indices, which neighbouring threads share.

        tensor.accumulate_outer %w_shadow[%zero], %rows, %columns {plan = #kernel.plan<privatized>}

    Summed over those threads, it is a matrix product. `lower-tensors` makes it, for a plan that privatizes.
    """

    name = "tensor.accumulate_outer"
    EFFECTS: ClassVar[Effects] = Effects(updates=[0])
    plan_attr = attr_def(k.PlanAttr, attr_name="plan")

    @property
    def plan(self) -> k.AccumulationPlan:
        return self.plan_attr.data

    def verify_(self) -> None:
        self.verify_indices()
        layout, count = k.layout(self.array), len(self.indices)
        require(len(layout.block(count)) == 2 and layout.is_packed(count), "it adds to a packed matrix")
        require_types(
            self.values, [local_type(layout.element, n) for n in layout.block(count)], "the factors"
        )
