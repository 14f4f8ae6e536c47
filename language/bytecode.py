"""Tells whether a function's code came from a given text, by compiling that text as Python did."""

import __future__

import ast
import dis
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

_FUTURE = __future__.annotations.compiler_flag
_NAMED = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare, dis.opmap["BINARY_OP"]}
"""The instructions whose argument is written in the text: a constant, a name or an operator."""


class CompiledFile:
    """The text of a file, and the code of each function in it. The text is compiled on first use."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._codes: dict[int, dict[tuple[str, int], list[CodeType]]] = {}

    def has(self, code: CodeType) -> bool:
        """Whether the text compiles to this very code: its instructions, constants, names and positions."""
        return any(ours == code or _contents(ours) == _contents(code) for ours in self._namesakes(code))

    def resembles(self, code: CodeType) -> bool:
        """Whether code that an import hook has rewritten still has each constant, name and operator.

        Assertions are not compared, since hooks such as pytest's replace them.
        """
        if not (namesakes := self._namesakes(code)):
            return False
        checks = [n for n in ast.walk(self._compile(ast.PyCF_ONLY_AST)) if isinstance(n, ast.Assert)]
        skipped = {line for n in checks for line in range(n.lineno, (n.end_lineno or n.lineno) + 1)}
        theirs = set(_operands(code))
        return any(
            all(each in theirs or each[0].lineno in skipped for each in _operands(ours)) for ours in namesakes
        )

    def _namesakes(self, code: CodeType) -> list[CodeType]:
        """The file's code objects that have the name and the first line of `code`."""
        flags = code.co_flags & _FUTURE
        if flags not in self._codes:
            found: dict[tuple[str, int], list[CodeType]] = {}
            try:
                for each in nested(self._compile(flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
                    found.setdefault((each.co_name, each.co_firstlineno), []).append(each)
            except (SyntaxError, ValueError, RecursionError):  # Python cannot have loaded this text.
                pass
            self._codes[flags] = found
        return self._codes[flags].get((code.co_name, code.co_firstlineno), [])

    def _compile(self, flags: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return compile("".join(self.lines), "<text>", "exec", flags, dont_inherit=True)


def nested(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _contents(code: CodeType) -> list[object]:
    """The parts of `code` that `==` compares. Constants are text, since a NaN would equal nothing."""
    return [
        (each.replace(co_consts=()), [_text(constant) for constant in each.co_consts])
        for each in nested(code)
    ]


def _text(constant: object) -> str:
    if isinstance(constant, frozenset):
        return str(sorted(map(repr, constant)))
    return constant.co_name if isinstance(constant, CodeType) else repr(constant)


def _operands(code: CodeType) -> Iterator[tuple[Any, str]]:
    """Each constant, name and operator, with its position. Python adds some of its own, such as None."""
    for each in nested(code):
        for instruction in dis.get_instructions(each):
            is_written = instruction.positions and instruction.positions.end_col_offset
            if instruction.opcode in _NAMED and is_written and instruction.argval is not None:
                yield instruction.positions, _text(instruction.argval)
