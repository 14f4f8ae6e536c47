"""The singular value and symmetric eigenvalue decompositions, as differentiation sees them.

The iteration that finds the factors is inlined like any other code, on a detached matrix. `kernel.factors`
then says what its results are. `differentiate-factors` states their derivatives with the other ops here.
"""

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, UnitAttr
from xdsl.irdl import attr_def, irdl_op_definition, opt_attr_def, var_operand_def, var_result_def

from kerngrad.dialects.base import Op, Value, require, require_kind, require_types
from kerngrad.dialects.interfaces import PURE, Effects
from kerngrad.dialects.kernel.arithmetic import BinaryOp
from kerngrad.dialects.types import element_of, shape_of, tensor_type


@irdl_op_definition
class FactorsOp(Op):
    """The factors of a square matrix of this `size`, which are passed through unchanged.

    The operands are the matrix, its values, and then U and V, or Q alone. Those of a large matrix are whole
    tensors, and the others are scalars, row by row.
    """

    name = "kernel.factors"
    EFFECTS: ClassVar[Effects] = PURE
    everything = var_operand_def()
    size = attr_def(IntegerAttr)
    differentiated = opt_attr_def(UnitAttr)
    """Set once the factors' first derivatives are stated. Any remaining use is part of those formulas."""
    factors = var_result_def()

    @property
    def is_whole(self) -> bool:
        return any(shape_of(operand.type) for operand in self.inputs[:1])

    @property
    def name_of_marks(self) -> Value:
        """The result by which a `GaugeOp` refers to this op: the first that `scalarize` leaves as it is."""
        return self.outputs[self.is_whole]

    @property
    def matrix(self) -> tuple[Value, ...]:
        """The decomposed matrix, or its entries."""
        return self.inputs[: 1 if self.is_whole else self.integer("size") ** 2]

    def verify_(self) -> None:
        n = self.integer("size")
        matrix, values = (1, 1) if self.is_whole else (n * n, n)
        fits = n > 0 and len(self.inputs) in (2 * matrix + values, 3 * matrix + values)
        require(fits, "it needs a matrix, its values, and one or two matrices of vectors")
        require_kind(self.inputs[0], "f", "an operand", scalar=not self.is_whole)
        types = [element := element_of(self.inputs[0].type)] * len(self.inputs)
        if self.is_whole:
            types = [tensor_type(element, (n,) if place == 1 else (n, n)) for place in range(len(types))]
        require_types(self.inputs, types, "the operands")
        require_types(self.outputs, types[matrix:], "the results")


@irdl_op_definition
class LinearOp(BinaryOp):
    """`lhs * rhs` as a linear function of `lhs`, with `rhs` as its slope.

    Only `lhs` passes a derivative to the result. Unlike a detached one, the slope keeps its own derivative,
    which the next order of differentiation finds in the tangent or the adjoint.
    """

    name = "kernel.linear"


class GaugeOp(BinaryOp):
    """The identity on `rhs`, a value in which a decomposition's freedom to choose its vectors cancels.

    `lhs` names the decomposition: it is the `name_of_marks` of its `kernel.factors`.
    """

    COST: ClassVar[int] = 0

    def verify_(self) -> None:
        for operand in self.inputs:
            require_kind(operand, "f", "an operand")
        require_types(self.outputs, [self.rhs.type], "the result")


@irdl_op_definition
class InvariantOp(GaugeOp):
    """A value whose derivative still lacks the rotation of the decomposition's vectors."""

    name = "kernel.invariant"


@irdl_op_definition
class CompleteOp(GaugeOp):
    """A value whose derivative includes the rotation of the vectors. That derivative is `invariant`."""

    name = "kernel.complete"
