"""Pure ops on tensors. Components are counted in row-major order."""

from math import prod
from typing import ClassVar, cast

from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import Data
from xdsl.irdl import (
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from kerngrad.dialects.base import Op, Value, require, require_kind, require_types
from kerngrad.dialects.interfaces import PURE, Effects
from kerngrad.dialects.types import Shape, element_of, i32, shape_of, tensor_type

Steps = tuple[tuple[int, ...], ...]
"""For each axis of a part of a tensor, how far one step along it moves along each axis of the tensor."""


@irdl_attr_definition
class IntegersAttr(Data[Steps]):
    """Rows of integers, such as `#tensor.integers<[0, 1], [1, 0]>`."""

    name = "tensor.integers"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Steps:
        def row() -> tuple[int, ...]:
            return tuple(
                parser.parse_comma_separated_list(
                    parser.Delimiter.SQUARE, lambda: parser.parse_integer(allow_boolean=False)
                )
            )

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, row))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(str(list(row)) for row in self.data)}>")


def _require_tensor(value: Value, what: str, kinds: str = "fiub") -> Shape:
    require(shape_of(value.type), f"{what} must be a tensor, not {value.type}")
    require_kind(value, kinds, what)
    return shape_of(value.type)


class TensorOp(Op):
    """A pure op that takes or gives a tensor."""

    EFFECTS: ClassVar[Effects] = PURE


@irdl_op_definition
class EmptyOp(TensorOp):
    """A tensor whose components are unspecified, and which therefore costs nothing."""

    name = "tensor.empty"
    result = result_def()

    def verify_(self) -> None:
        _require_tensor(self.output, "the result")


@irdl_op_definition
class SplatOp(TensorOp):
    """A tensor with one scalar in every component."""

    name = "tensor.splat"
    scalar = operand_def()
    result = result_def()

    def verify_(self) -> None:
        _require_tensor(self.output, "the result")
        require_types(self.inputs, [element_of(self.output.type)], "the operand")


@irdl_op_definition
class PackOp(TensorOp):
    """The tensor with these components."""

    name = "tensor.pack"
    components = var_operand_def()
    result = result_def()

    def verify_(self) -> None:
        size = prod(_require_tensor(self.output, "the result"))
        require(len(self.inputs) == size, f"it takes {size} components, not {len(self.inputs)}")
        require_types(self.inputs, [element_of(self.output.type)] * size, "the components")


@irdl_op_definition
class UnpackOp(TensorOp):
    """All the components of a tensor."""

    name = "tensor.unpack"
    whole = operand_def()
    components = var_result_def()

    def verify_(self) -> None:
        size = prod(_require_tensor(self.inputs[0], "the operand"))
        require(len(self.results) == size, f"it gives {size} components, not {len(self.results)}")
        require_types(self.outputs, [element_of(self.inputs[0].type)] * size, "the components")


class PartOp(TensorOp):
    """An op on a part of a tensor: a component, a row, a slice, the diagonal, or all of it transposed.

    The part starts at `starts`, which has an index for each axis of the tensor, and its axes run along
    `steps`. Without steps it is one scalar. A start that would put it out of bounds is moved into them.
    """

    steps_attr = opt_attr_def(IntegersAttr, attr_name="steps")
    result = result_def()

    @property
    def whole(self) -> Value:
        return self.inputs[0]

    @property
    def starts(self) -> tuple[Value, ...]:
        return self.inputs[-len(shape_of(self.whole.type)) :]

    @property
    def steps(self) -> Steps:
        return cast(IntegersAttr, self.attributes["steps"]).data if "steps" in self.attributes else ()

    def verify_part(self, part: Value, others: int) -> None:
        """Check the part against the tensor. `others` counts the operands before the starts."""
        require(len(self.inputs) >= others, "it lacks an operand")
        shape = _require_tensor(self.whole, "the first operand")
        require_types(self.inputs[others:], [i32] * len(shape), "the starts")
        require(element_of(part.type) is element_of(self.whole.type), "the part must have the same scalars")
        fits = len(self.steps) == len(shape_of(part.type)) and all(len(s) == len(shape) for s in self.steps)
        require(fits, "it needs a row of steps for each axis of the part, with one for each of the tensor")
        for low, high in start_ranges(shape, shape_of(part.type), self.steps):
            require(low <= high, "the part does not fit in the tensor")


def start_ranges(whole: Shape, part: Shape, steps: Steps) -> list[tuple[int, int]]:
    """For each axis of a tensor, the least and the greatest index at which a part of it may start."""
    found = []
    for axis, extent in enumerate(whole):
        reaches = [row[axis] * (length - 1) for row, length in zip(steps, part, strict=True)]
        found.append((-sum(min(n, 0) for n in reaches), extent - 1 - sum(max(n, 0) for n in reaches)))
    return found


@irdl_op_definition
class ExtractOp(PartOp):
    """A part of a tensor. Row `%r` is `tensor.extract %m, %r, %zero {steps = #tensor.integers<[0, 1]>}`."""

    name = "tensor.extract"
    everything = var_operand_def()

    def verify_(self) -> None:
        self.verify_part(self.output, 1)


@irdl_op_definition
class InsertOp(PartOp):
    """A tensor with a part replaced, as in `tensor.insert %v, %x, %k`."""

    name = "tensor.insert"
    everything = var_operand_def()
    add = opt_attr_def(UnitAttr)
    """Set if the part is added to what is there."""

    @property
    def part(self) -> Value:
        return self.inputs[1]

    def verify_(self) -> None:
        require(len(self.inputs) > 1, "it takes a tensor, a part and the starts")
        self.verify_part(self.part, 2)
        require_types(self.outputs, [self.whole.type], "the result")
        require_kind(self.part, "fiu" if self.add else "fiub", "the part")


@irdl_op_definition
class MatmulOp(TensorOp):
    """The matrix product, as Python's `@` on vectors and matrices. Terms are added in order."""

    name = "tensor.matmul"
    lhs = operand_def()
    rhs = operand_def()
    strong_zero = opt_attr_def(UnitAttr)
    """Set in a derivative: a term with a zero factor is then zero, as a `kernel.pair` is."""
    slope = opt_attr_def(IntegerAttr)
    """The position of an operand that passes no derivative to the result, as that of a `kernel.linear`."""
    result = result_def()

    def verify_(self) -> None:
        left, right = (_require_tensor(operand, "an operand", "fiu") for operand in self.inputs)
        require(len(left) <= 2 >= len(right) and left[-1] == right[0], "the shapes do not match")
        element = element_of(self.lhs.type)
        require(element_of(self.rhs.type) is element, "the operands must have the same scalars")
        require_types(self.outputs, [tensor_type(element, left[:-1] + right[1:])], "the result")
        require_kind(self.output, "f" if self.strong_zero else "fiu", "the result")
        require(self.slope is None or self.integer("slope") in (0, 1), "the slope must be operand 0 or 1")


@irdl_op_definition
class SumOp(TensorOp):
    """The sum of a tensor's components."""

    name = "tensor.sum"
    whole = operand_def()
    result = result_def()

    def verify_(self) -> None:
        _require_tensor(self.whole, "the operand", "fiu")
        require_types(self.outputs, [element_of(self.whole.type)], "the result")


@irdl_op_definition
class LocateOp(TensorOp):
    """The indices of the component that a running `kernel.min` or `kernel.max` would keep."""

    name = "tensor.locate"
    whole = operand_def()
    kind = attr_def(StringAttr)
    """Which extreme to find: "min" or "max"."""
    indices = var_result_def()

    def verify_(self) -> None:
        require(self.kind.data in ("min", "max"), "the kind must be min or max")
        require_types(self.outputs, [i32] * len(_require_tensor(self.whole, "the operand")), "the results")
