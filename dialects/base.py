"""What the ops of kerngrad's dialects share: quick accessors, effects and one syntax.

    %r = dialect.op %a, %b {attribute = 1} : result types

Operand types are not repeated, since every value is defined before it is used.
"""

import sys
from abc import ABCMeta
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from kerngrad.dialects import creation
from kerngrad.dialects.interfaces import (
    SOURCE,
    UNKNOWN_EFFECTS,
    EffectKind,
    Effects,
    MemoryEffect,
    Resource,
    Stages,
)
from kerngrad.dialects.types import info, is_private, shape_of

Value = SSAValue[Attribute]

MAX_NESTING = 100
"""The deepest nesting of branches and loops. Passes and xDSL's parser recurse, within 1000 frames."""

_HARMLESS = frozenset([Resource.CONTROL, Resource.HOST, Resource.MEMORY_ORDER, Resource.SCHEDULE])
"""The resources that no value of a thread is read from, so that writing one twice changes no result."""


class _OpClass(ABCMeta):
    """Ops have no virtual subclasses, so `isinstance` need not take the slow way of abstract classes."""

    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__


class Op(IRDLOperation, metaclass=_OpClass):
    """An op of one of kerngrad's dialects."""

    EFFECTS: ClassVar[Effects] = UNKNOWN_EFFECTS
    """The effects of every op of this class. By default, an op may do anything."""
    STAGES: ClassVar[Stages] = SOURCE
    """The stages of lowering at which the op is legal."""

    if TYPE_CHECKING:  # IRDL would take it for a field of the op.
        outputs: tuple[Value, ...]
        """The results as a tuple, which is quicker to use than `results`. `create` sets it."""
    else:  # The signature is the inherited one.
        create = classmethod(creation.create)

    def memory_effects(self) -> list[MemoryEffect]:
        """What the op may read, write and update, apart from what the ops in its regions do."""
        return [
            MemoryEffect(kind, self._operands[resource] if isinstance(resource, int) else resource)
            for kind, resource in self.EFFECTS.declared
        ]

    def written(self, among: Collection[Value]) -> Collection[Value]:
        """The arrays or locals, `among` the given ones, that the op may write or update."""
        if not self.EFFECTS.writes:
            return ()
        targets = [resource for kind, resource in self.memory_effects() if kind is not EffectKind.READ]
        if Resource.ANYTHING in targets or Resource.MEMORY in targets:
            return among
        return [target for target in targets if not isinstance(target, Resource) and target in among]

    def side_effects(self) -> list[Value | Resource]:
        """What the op may write or update, apart from the thread's locals, which nothing else can see."""
        return [
            resource
            for kind, resource in self.memory_effects()
            if kind is not EffectKind.READ
            and (isinstance(resource, Resource) or not is_private(resource.type))
        ]

    def is_repeatable(self) -> bool:
        """Whether a derivative may run the op again: it changes no array, and draws no random number."""
        return not self.EFFECTS.writes or _HARMLESS.issuperset(self.side_effects())

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands as a tuple, which is several times quicker to use than `operands`."""
        return tuple(self._operands)

    @property
    def output(self) -> Value:
        """The result of an op that has exactly one."""
        (result,) = self.outputs
        return result

    def integer(self, name: str) -> int:
        """The value of the integer attribute `name`."""
        return cast(IntegerAttr, self.attributes[name]).value.data

    def string(self, name: str) -> str:
        """The value of the string attribute `name`."""
        attribute = self.attributes[name]
        assert type(attribute) is StringAttr
        return attribute.data

    def print(self, printer: Printer) -> None:
        if self.inputs:
            printer.print_string(" ")
            printer.print_list(self.inputs, printer.print_operand)
        self.print_tail(printer)

    def print_tail(self, printer: Printer, hidden: Sequence[str] = ()) -> None:
        """Print the attributes and the result types."""
        printer.print_op_attributes(self.attributes, reserved_attr_names=hidden)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.results.types, printer.print_attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_tail(parser, parse_operands(parser) if cls.get_irdl_definition().operands else [])

    @classmethod
    def parse_tail(cls, parser: Parser, operands: Sequence[Value], **attributes: Attribute) -> Self:
        """Parse the attributes and the result types that follow the `operands`, and create the op."""
        attributes |= parser.parse_optional_attr_dict()
        return cls.create(operands=operands, attributes=attributes, result_types=parse_result_types(parser))


def defined_ops(dialect: str, family: type[Op] = Op) -> list[type[Operation]]:
    """Every op that has been defined with this dialect's prefix, so that no list need repeat them."""
    found: list[type[Operation]] = []
    for member in family.__subclasses__():
        # An import that Ctrl-C ended leaves its classes behind, beside those of the next attempt.
        is_current = getattr(sys.modules.get(member.__module__), member.__name__, None) is member
        if is_current and vars(member).get("name", "").startswith(f"{dialect}."):
            found.append(member)
        found += defined_ops(dialect, member)
    return found


def parse_operand(parser: Parser) -> Value:
    """Parse one operand. Its type is not written, so it must already be defined."""
    operand = parser.parse_unresolved_operand()
    defined = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(defined):
        parser.raise_error(f"{operand.span.text} is used where it is not defined", operand.span)
    return defined[operand.index]


def parse_operands(parser: Parser) -> list[Value]:
    """Parse the operands, if any, that follow on the op's own line."""
    text, end = parser.lexer.input.content, parser.pos
    if not text.startswith("%", end) or not text[text.rfind("\n", 0, end) + 1 : end].strip():
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_operand(parser))


def parse_result_types(parser: Parser) -> list[Attribute]:
    if not parser.parse_optional_punctuation(":"):
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


@lru_cache(maxsize=1 << 12)
def integer_attr(value: int) -> Attribute:
    return IntegerAttr(value, 64)


@lru_cache(maxsize=1 << 12)
def string_attr(value: str) -> Attribute:
    return StringAttr(value)


def require(condition: object, message: str) -> None:
    """Fail verification unless `condition` holds. The verify pass adds the op's name and location."""
    if not condition:
        raise VerifyException(message)


def require_types(values: Sequence[Value], expected: Sequence[Attribute], what: str) -> None:
    """Fail verification unless `values` have the `expected` types. The message calls them `what`."""
    types = [value.type for value in values]
    if len(types) != len(expected) or any(a is not b for a, b in zip(types, expected, strict=False)):
        raise VerifyException(f"{what} must be ({_listed(expected)}), not ({_listed(types)})")


def require_kind(value: Value, kinds: str, what: str, scalar: bool = False) -> None:
    """Fail verification unless `value` is a number of one of the `kinds` of `NumberInfo.kind`."""
    kind, _, lanes = info(value.type)
    if kind not in kinds or (scalar and (lanes or shape_of(value.type))):
        names = {"f": "a float", "i": "a signed integer", "u": "an unsigned integer", "b": "a boolean"}
        raise VerifyException(f"{what} must be {' or '.join(names[k] for k in kinds)}, not {value.type}")


def _listed(types: Sequence[Attribute]) -> str:
    return ", ".join(map(str, types))


def ops(block: Block) -> list[Op]:
    """The ops of a block, as a list that stays valid while the block changes."""
    found: list[Any] = []
    op = block._first_op
    while op is not None:
        found.append(op)
        op = op._next_op
    return found


def walk(block: Block) -> Iterator[Op]:
    """The ops of a block and of the regions inside it, in program order, each before its contents."""
    pending = ops(block)[::-1]
    while pending:
        op = pending.pop()
        yield op
        if op.regions:
            for region in reversed(op.regions):
                for inner in reversed(region.blocks):
                    pending += ops(inner)[::-1]


def with_nested(op: Op) -> list[Op]:
    """An op, and all those in its regions."""
    return [op, *(inner for region in op.regions for inner in walk(region.block))]


def producer(value: Value) -> Op | None:
    """The op that gives `value`, or None for the argument of a block."""
    return getattr(value, "op", None)
