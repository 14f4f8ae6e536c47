"""Where the user's Python wrote the steps of an array expression.

Expressions share their kernels, so compiled code cannot know that. The lines are noted with the launch, and
an error from the kernel or from its adjoint shows that of its step.
"""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import threading
from collections.abc import Sequence
from types import CodeType

from kerngrad.language.errors import CompileError, Error, Frame
from kerngrad.protocol.expressions import GENERATED

Position = tuple[CodeType, int]
"""Python code, and the offset of an instruction in it."""
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


class _Thread(threading.local):
    site: CallSite | None = None
    """The call site of the expression that is being launched, for a tape or a GPU to keep."""


thread = _Thread()


def _is_ours(frame: Frame) -> bool:
    return frame.filename == GENERATED or frame.filename.startswith(_PACKAGE)


def calling_position(ours: int = 1) -> Position:
    """The innermost call from outside kerngrad. At least `ours` of this function's callers are inside."""
    frame = sys._getframe(ours + 1)
    while frame.f_globals.get("__name__", "").startswith("kerngrad.") and (outer := frame.f_back):
        frame = outer
    return frame.f_code, frame.f_lasti


class CallSite:
    """Where the steps of one launch were written. Errors of launches in its `with` block are shown there."""

    __slots__ = ("_outer", "_steps")

    def __init__(self, steps: Sequence[Position | None] = (None,)) -> None:
        """`steps` has the position of each by its number, or None for one that the present call makes."""
        present = calling_position()
        self._steps = [step or present for step in steps]

    @property
    def key(self) -> tuple[tuple[int, int], ...]:
        """A key that is equal for all `CallSite`s of the same source locations, while any of them lives."""
        return tuple([(id(code), instruction) for code, instruction in self._steps])

    def __enter__(self) -> None:
        self._outer, thread.site = thread.site, self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        thread.site = self._outer
        if error is not None and not isinstance(error, CompileError):  # which the launcher rewords
            self.relocate(error)

    def relocate(self, error: BaseException) -> None:
        """Put this location in an error's frames, if they begin in a kernel of kerngrad's own."""
        if isinstance(error, Error) and error.frames and _is_ours(error.frames[0]):
            number = error.frames[0].lineno if error.frames[0].filename == GENERATED else 0
            first = _frame(*self._steps[number if number < len(self._steps) else 0])
            frames = [first, *(frame for frame in error.frames if not _is_ours(frame))]
            Error.__init__(error, error.message, frames, error.hint)


def _frame(code: CodeType, instruction: int) -> Frame:
    line, _, offset, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    line = line or code.co_firstlineno
    before = linecache.getline(code.co_filename, line).encode()[: offset or 0]  # Python counts bytes.
    return Frame(code.co_filename, line, len(before.decode(errors="ignore")) + 1, code.co_name)
