"""The exceptions that kerngrad raises, and how they show the user's source."""

import sys
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from kerngrad.language import sources

_LIBRARIES = {"kerngrad", "numpy", "scipy", "torch", "jax", "contextlib", "functools", "None"}
"""The packages whose frames are not the user's. Code that kerngrad generates has the name "None"."""


class Frame(NamedTuple):
    """A position in the user's source. Lines and columns count from 1, columns in characters."""

    filename: str
    lineno: int
    column: int = 1
    function: str = ""

    def render(self) -> str:
        """The position as a traceback shows it, with the source line and a caret if the file can be read."""
        text = f"  {sources.label(self.filename)}, line {self.lineno}"
        if self.function:
            text += f", in {self.function}"
        line = sources.line(self.filename, self.lineno).rstrip()
        if code := line.lstrip():
            before = code[: max(self.column - 1 - (len(line) - len(code)), 0)]
            padding = "".join(c if c == "\t" else " " * _width(c) for c in before)
            text += f"\n    {code}\n    {padding}^"
        return text


def calling_frame() -> Frame:
    """The innermost line that is running outside kerngrad and the frameworks that call it."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    line = frame.f_lineno or frame.f_code.co_firstlineno
    text = sources.line(frame.f_code.co_filename, line)
    return Frame(frame.f_code.co_filename, line, len(text) - len(text.lstrip()) + 1, frame.f_code.co_name)


def _width(character: str) -> int:
    """The number of columns that a character takes in a terminal."""
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")


class Error(Exception):
    """The base of kerngrad's errors.

    One that concerns kernel code has `frames`, the chain of calls from the kernel down to the
    offending expression. `filename` and `lineno` are those of the last frame, or None.
    """

    __module__ = "kerngrad"

    def __init__(self, message: str, frames: Sequence[Frame] = (), hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.frames = tuple(frames)
        self.hint = hint
        self.filename = self.frames[-1].filename if self.frames else None
        self.lineno = self.frames[-1].lineno if self.frames else None
        # Rendered now, since the file may have changed by the time the error is shown.
        self._source = [frame.render() for frame in self.frames]

    def __str__(self) -> str:
        return "\n".join([self.message, *self._source, *([self.hint] if self.hint else [])])


class CompileError(Error):
    """The code is not a valid kernel."""

    __module__ = "kerngrad"


class RankError(CompileError):
    """The code needs an array, or the launch if `array` is None, to have more axes than it has."""

    array: str | None
    rank: int


class GradientError(Error):
    """The derivative that was asked for cannot be given."""

    __module__ = "kerngrad"


class GraphError(Error):
    """A `kg.Graph` could not replay this rightly."""

    __module__ = "kerngrad"


class KernelError(Error):
    """A thread failed while the kernel ran."""

    __module__ = "kerngrad"


class BoundsError(KernelError, IndexError):
    """A thread used an index outside an array, a vector or a matrix."""

    __module__ = "kerngrad"


class DeviceError(Error):
    """A device, its driver or the packages that it needs cannot be used."""

    __module__ = "kerngrad"


class DeviceMemoryError(DeviceError, MemoryError):
    """A device has no room for an allocation."""
