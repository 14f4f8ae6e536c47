"""IR as text. What `print_module` writes, `parse_module` reads back to the same IR."""

import re
from bisect import bisect_right
from functools import cache
from io import StringIO
from math import prod
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    Builtin,
    CallSiteLoc,
    FileLineColLoc,
    IntegerType,
    ModuleOp,
    NameLoc,
    ShapedType,
    UnknownLoc,
)
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError

from kerngrad.dialects.base import MAX_NESTING
from kerngrad.dialects.kernel import Kernel
from kerngrad.dialects.locations import location
from kerngrad.dialects.machine import Machine
from kerngrad.dialects.simd import Simd
from kerngrad.dialects.tensor import Tensor
from kerngrad.dialects.types import intern
from kerngrad.language.errors import CompileError, Frame
from kerngrad.language.types import MAX_COMPONENTS

_MAX_DEPTH = MAX_NESTING + 20
"""The deepest nesting that the parser takes, with room for the regions that passes put around a kernel's."""
_MAX_ALIAS_LENGTH = 1 << 16


def _llvm() -> Dialect:
    from xdsl.dialects.llvm import LLVM

    return LLVM


def _llvm_extras() -> Dialect:
    from kerngrad.dialects.llvmx import LLVMX

    return LLVMX


@cache
def context() -> Context:
    """The xDSL context of all our dialects. The llvm and llvmx dialects are loaded on first use."""
    ctx = Context()
    for dialect in (Builtin, Tensor, Kernel, Simd, Machine):
        ctx.load_dialect(dialect)
    ctx.register_dialect("llvm", _llvm)
    ctx.register_dialect("llvmx", _llvm_extras)
    return ctx


class _Reader(Parser):
    """xDSL's parser, which also gives each op its position and takes strings that are not ASCII.

    It refuses short texts that stand for huge things, which xDSL would try to make.
    """

    def __init__(self, text: str, filename: str, line_offset: int) -> None:
        self._origin = filename, line_offset
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", text))]
        self._depth = 0
        self._alias_lengths: dict[str, int] = {}
        super().__init__(context(), text, filename)

    def parse_operation(self) -> Operation:
        start = self._op_start = self.pos
        if self._depth > _MAX_DEPTH:
            self.raise_error(f"the IR is nested too deeply: more than {_MAX_DEPTH} regions surround this")
        self._depth += 1
        op = super().parse_operation()
        self._depth -= 1
        if isinstance(op.location, UnknownLoc) and not isinstance(op, ModuleOp):
            op.location = location((_frame(self._line_starts, start, *self._origin),))
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        try:
            return super()._get_op_by_name(name)
        except ParseError as error:  # xDSL points at the next token, which may be on a later line
            self.raise_error(error.msg, self._op_start, self._op_start)

    def _parse_optional_builtin_type(self) -> Any:
        start, found = self.pos, super()._parse_optional_builtin_type()
        if isinstance(found, IntegerType) and found.width.data > 128:
            self.raise_error("an integer has at most 128 bits", start, start)
        if isinstance(found, ShapedType) and prod(found.get_shape()) > MAX_COMPONENTS:
            self.raise_error(f"a value has at most {MAX_COMPONENTS} components", start, start)
        return found

    def _parse_alias_def(self) -> None:
        start, name = self.pos, self._current_token.text
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        words = re.findall(r"[!#][\w.$-]+|//.*|\S", self.lexer.input.content[start : self.pos])
        self._alias_lengths[name] = sum(self._alias_lengths.get(word, 1) for word in words)
        if self._alias_lengths[name] > _MAX_ALIAS_LENGTH:
            self.raise_error(f"{name} stands for more than {_MAX_ALIAS_LENGTH} characters", start, start)

    def parse_optional_str_literal(self) -> str | None:
        data = super().parse_optional_bytes_literal()
        return super().parse_optional_str_literal() if data is None else data.decode(errors="surrogatepass")

    def parse_optional_bytes_literal(self) -> None:
        return None


def _frame(line_starts: list[int], position: int, filename: str, line_offset: int) -> Frame:
    """The line and column of the character at `position`."""
    line = bisect_right(line_starts, position)
    return Frame(filename, line + line_offset, position - line_starts[line - 1] + 1)


def parse_module(text: str, filename: str = "<ir>", line_offset: int = 0) -> ModuleOp:
    """Parse `text`, which starts after `line_offset` lines of its file. The result is not verified."""
    reader = _Reader.__new__(_Reader)
    try:
        reader.__init__(text, filename, line_offset)  # type: ignore[misc]  # it reads the first token
        module = reader.parse_module() if reader.pos < len(text) else ModuleOp([])
    except Exception as error:  # xDSL reports some malformed text by failing in other ways
        located = isinstance(error, ParseError)
        position = error.span.start if isinstance(error, ParseError) else reader.pos
        message = getattr(error, "msg", "") if located else f"malformed IR: {error}"
        message = "the IR is nested too deeply" if isinstance(error, RecursionError) else message
        raise CompileError(message, [_frame(reader._line_starts, position, filename, line_offset)]) from None
    for op in module.walk():
        values: list[SSAValue] = [*op.results, *(a for r in op.regions for b in r.blocks for a in b.args)]
        for value in values:
            value._type = intern(value.type)
    return module


class _Printer(Printer):
    """xDSL's printer, which also takes strings that are not valid UTF-8."""

    def print_string_literal(self, string: str) -> None:
        # Python puts lone surrogates in the name of a file that is not UTF-8.
        self.print_bytes_literal(string.encode(errors="surrogatepass"))


class _Writer(_Printer):
    """xDSL's printer, which formats each location only once. Those of inlined code are long, and shared."""

    def __init__(self, stream: StringIO, locations: bool) -> None:
        super().__init__(stream, print_debuginfo=locations)
        self._locations: dict[int, tuple[Attribute, str]] = {}

    def print_attribute(self, attribute: Attribute) -> None:
        if type(attribute) not in (CallSiteLoc, NameLoc, FileLineColLoc) or self.printing_location:
            return super().print_attribute(attribute)
        if id(attribute) not in self._locations:
            _Printer(stream := StringIO()).print_attribute(attribute)
            self._locations[id(attribute)] = attribute, stream.getvalue()  # It must outlive its id's use.
        self.print_string(self._locations[id(attribute)][1])


def print_module(module: ModuleOp, locations: bool = False) -> str:
    """The text of a module, with the source location of each op if `locations` is set."""
    stream = StringIO()
    _Writer(stream, locations).print_op(module)
    return stream.getvalue() + "\n"
