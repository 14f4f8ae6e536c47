"""What compiled code assumes about the memory of an array."""

from typing import NamedTuple

PADDING = 256


class Layout(NamedTuple):
    """An array of scalars, outer axes first and component axes last. None is known only at run time.

    Kernels are specialised on it, so its repr is part of cache keys and is the same in every process.
    """

    scalar: str
    """The name of a ScalarType."""
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    """In bytes."""
    overlapping: bool
    """Whether two of its elements may share memory."""
    padded: bool = False
    """Whether `PADDING` bytes on either side of any element may be read, though they mean nothing."""
