"""Functions within a kernel, and their calls.

    %square = kernel.function {name = "square"} (%t: f32) {
      %s = kernel.mul %t, %t : f32
      kernel.yield %s
    }
    %y = kernel.call %square, %x : f32

A function is a closure that stands in the kernel's top-level block. Its body may use the values before it,
such as the kernel's arrays and earlier functions, so none is recursive. Where it stands, it runs nothing. The
location of an op in it starts in the function, and is unknown in a built-in. `inline` adds that of the call.
"""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Self, cast

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Block
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    region_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from kerngrad.dialects.base import Op, Value, ops, producer, require, require_kind, require_types, walk
from kerngrad.dialects.interfaces import ANY_STAGE, CONTROL_FLOW, Effects, Stage, Stages
from kerngrad.dialects.kernel.control import FuncOp, YieldOp, outermost, yielded
from kerngrad.dialects.types import FUNCTION, FunctionType


@irdl_op_definition
class FunctionOp(Op):
    """A function of numbers that gives numbers. Only a `kernel.call` may use its result."""

    name = "kernel.function"
    EFFECTS: ClassVar[Effects] = CONTROL_FLOW
    STAGES: ClassVar[Stages] = ANY_STAGE
    label = attr_def(StringAttr, attr_name="name")
    """What the user calls the function. Several may have the same name."""
    noinline = opt_attr_def(UnitAttr)
    """Set once `inline` has chosen to keep the function, so that a derived kernel keeps it too."""
    result = result_def(FunctionType)
    body = region_def("single_block")

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def calls(self) -> list["CallOp"]:
        return [cast(CallOp, use.operation) for use in self.output.uses]

    def defined(self) -> set[Value]:
        """The arguments of the function, and all the values that its body defines."""
        found = set[Value](self.block.args)
        for op in walk(self.block):
            found.update(op.results, *(region.block.args for region in op.regions))
        return found

    def verify_(self) -> None:
        func = cast(FuncOp, outermost(self).parent_op())
        is_placed = self.parent_op() is func or func.stage is not Stage.THREAD  # Lowering adds loops around.
        require(is_placed, "it must stand in the top-level block of a kernel")
        require(type(self.block.last_op) is YieldOp, "the body must end with kernel.yield")
        for value in (*self.block.args, *yielded(self.block)):
            require_kind(value, "fiub", "each argument and result")

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes)
        printer.print_string(" ")
        with printer.in_parens():
            for position, argument in enumerate(self.block.args):
                printer.print_string(", " * bool(position))
                printer.print_operand(argument)
                printer.print_string(": ")
                printer.print_attribute(argument.type)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = parser.parse_optional_attr_dict()
        arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_argument)
        body = parser.parse_region(arguments)
        return cls.create(result_types=[FUNCTION], attributes=attributes, regions=[body])


@irdl_op_definition
class CallOp(Op):
    """Run a `kernel.function` on some arguments, and give what it yields."""

    name = "kernel.call"
    EFFECTS: ClassVar[Effects] = CONTROL_FLOW
    STAGES: ClassVar[Stages] = ANY_STAGE
    function = operand_def(FunctionType)
    passed = var_operand_def()
    returned = var_result_def()

    @property
    def callee(self) -> FunctionOp:
        return cast(FunctionOp, producer(self.inputs[0]))

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.inputs[1:]

    def is_repeatable(self) -> bool:
        return all(type(op) is CallOp or op.is_repeatable() for op in reached([self]))

    def verify_(self) -> None:
        require(type(self.callee) is FunctionOp, "the first operand must come from a kernel.function")
        block = self.callee.block
        require_types(self.arguments, [argument.type for argument in block.args], "the arguments")
        require_types(self.outputs, [value.type for value in yielded(block)], "the results")


def functions_in(block: Block) -> list[FunctionOp]:
    """The functions of a kernel's top-level block, each after those that it calls."""
    return [op for op in block.ops if type(op) is FunctionOp]


def function_around(op: Op) -> FunctionOp | None:
    """The function whose body has `op`, or None if the kernel runs it directly."""
    parent = op.parent_op()
    while parent is not None and type(parent) is not FunctionOp:
        parent = parent.parent_op()
    return parent


def reached(starts: Iterable[Op]) -> Iterator[Op]:
    """Some ops, those in their regions, and those of the functions that any of them call, each once."""
    pending, seen = [*starts][::-1], set[Op]()
    while pending:
        if (op := pending.pop()) in seen:
            continue
        yield op
        if type(op) is CallOp:
            pending.append(op.callee)
        elif op.regions:
            seen.add(op)
            pending += [inner for region in op.regions for inner in ops(region.block)][::-1]
