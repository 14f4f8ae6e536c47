"""The kernel dialect's enumerated attributes: `#kernel.stage<simd>`, `#kernel.extra<shadow 0>` and so on."""

from enum import StrEnum
from typing import NamedTuple, TypeVar

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from kerngrad.dialects.interfaces import Stage
from kerngrad.protocol.code import Role

_Member = TypeVar("_Member", bound=StrEnum)


def _parse_member(parser: AttrParser, enum: type[_Member], what: str) -> _Member:
    names = [member.value for member in enum]
    if (name := parser.parse_optional_keyword_in(names)) is None:
        parser.raise_error(f"the {what} must be one of {', '.join(names)}")
    return enum(name)


@irdl_attr_definition
class StageAttr(Data[Stage]):
    """How far a `kernel.func` has been lowered."""

    name = "kernel.stage"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Stage:
        with parser.in_angle_brackets():
            return _parse_member(parser, Stage, "stage")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


class AccumulationPlan(StrEnum):
    """How a `+=` on an array stays safe when threads collide."""

    OWNED = "owned"
    """No two threads add to one element, so the `+=` is a load, an add and a store."""
    COLORED = "colored"
    """Only threads of nearby rows collide, and two-colouring keeps those from running at once."""
    REDUCTION = "reduction"
    """All threads add to the same element, so each worker or block sums in registers first."""
    MAYBE_PRIVATIZED = "maybe_privatized"
    """Each worker adds to an f64 copy of the array if the launch gives it one, and otherwise atomically."""
    PRIVATIZED = "privatized"
    """Each worker adds to its own f64 copy of the array, which the launch is sure to give it."""
    ATOMIC = "atomic"
    """Each addition is atomic, which is always safe."""


@irdl_attr_definition
class PlanAttr(Data[AccumulationPlan]):
    """The plan of a `kernel.accumulate`."""

    name = "kernel.plan"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> AccumulationPlan:
        with parser.in_angle_brackets():
            return _parse_member(parser, AccumulationPlan, "plan")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


class Extra(NamedTuple):
    """What an array that a pass added is for, so that the runtime can supply it."""

    role: Role
    source: int
    """The position of the array that the extra one serves, or its number among the arrays of its role."""


@irdl_attr_definition
class ExtraAttr(Data[Extra]):
    """One entry of the `extras` of a `kernel.func`."""

    name = "kernel.extra"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Extra:
        with parser.in_angle_brackets():
            role = _parse_member(parser, Role, "role")
            return Extra(role, parser.parse_integer(allow_boolean=False, allow_negative=False))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.role} {self.data.source}>")
