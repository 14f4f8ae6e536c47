"""What a running kernel tells the host: a line to print, or why a thread failed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerngrad.language.errors import BoundsError, Frame, GradientError, KernelError


class WorkspaceFull(Exception):
    """A launch ran out of room in an extra array, such as that of its residuals, and needs more."""

    def __init__(self, frames: Sequence[Frame] = ()) -> None:
        self.frames = frames


class Site(NamedTuple):
    """A `print` or a check in compiled code, which reports its number and one 64-bit word for each value."""

    message: str
    """A format with one field for each value."""
    error: str
    """The `error` attribute of the `kernel.check`, or empty for a `print`."""
    types: Sequence[str]
    frames: Sequence[Frame]

    def text(self, words: Sequence[int]) -> str:
        """The message, with the values that a thread reported."""
        return self.message.format(*map(_decode, self.types, words))

    def exception(self, words: Sequence[int]) -> Exception:
        """The exception for a thread that failed this check and reported these values."""
        if self.error == "residuals":
            return WorkspaceFull([Frame(*frame) for frame in self.frames])
        kind = {"bounds": BoundsError, "gradient": GradientError}.get(self.error, KernelError)
        text = self.text(words)
        message, _, hint = text.partition("\n") if kind is GradientError else (text, "", "")
        return kind(message, [Frame(*frame) for frame in self.frames], hint)


def _decode(type: str, word: int) -> int | float:
    """The value in the low bits of a word."""
    if type == "bool":
        return bool(word & 1)
    number = np.frombuffer((word % 2**64).to_bytes(8, "little"), f"<{type[0]}{int(type[1:]) // 8}")[0]
    # By way of its shortest text, so that an f32 prints as 0.1 and not as 0.10000000149011612.
    return float(str(number)) if type[0] == "f" else int(number)
