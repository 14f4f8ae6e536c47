"""Where the user's Python wrote an array expression.

Expressions share their kernels, so compiled code cannot know that. The line is noted at the launch, and an
error from the kernel or from its adjoint shows it in place of the generated code.
"""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import threading
from types import FrameType

from kerngrad.language.errors import CompileError, Error, Frame

GENERATED = "<array expression>"
"""The file name of an expression's kernel."""
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


class _Thread(threading.local):
    site: CallSite | None = None
    """The call site of the expression that is being launched, for a tape or a GPU to keep."""


thread = _Thread()


def _is_ours(frame: Frame) -> bool:
    return frame.filename == GENERATED or frame.filename.startswith(_PACKAGE)


class CallSite:
    """The innermost call from outside kerngrad. Errors of launches in its `with` block are reported there."""

    __slots__ = ("_code", "_instruction", "_outer")

    def __init__(self) -> None:
        frame: FrameType = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("kerngrad."):
            frame = frame.f_back
        self._code, self._instruction = frame.f_code, frame.f_lasti

    @property
    def key(self) -> tuple[int, int]:
        """A key that is equal for all `CallSite`s of one source location, while any of them lives."""
        return id(self._code), self._instruction

    def __enter__(self) -> None:
        self._outer, thread.site = thread.site, self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        thread.site = self._outer
        if error is not None and not isinstance(error, CompileError):  # which the launcher rewords
            self.relocate(error)

    def relocate(self, error: BaseException) -> None:
        """Put this location in an error's frames, if they begin in a kernel of kerngrad's own."""
        if isinstance(error, Error) and error.frames and _is_ours(error.frames[0]):
            frames = [self._frame(), *(frame for frame in error.frames if not _is_ours(frame))]
            Error.__init__(error, error.message, frames, error.hint)

    def _frame(self) -> Frame:
        code = self._code
        line, _, offset, _ = next(itertools.islice(code.co_positions(), self._instruction // 2, None))
        line = line or code.co_firstlineno
        before = linecache.getline(code.co_filename, line).encode()[: offset or 0]  # Python counts bytes.
        return Frame(code.co_filename, line, len(before.decode(errors="ignore")) + 1, code.co_name)
