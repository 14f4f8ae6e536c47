"""The cost model of privatization: whether workers sum into copies of their own, or add with atomics."""

from kerngrad.runtime.memory import View

_MERGES_PER_ATOMIC = 16
"""About how many elements of a scratch copy can be merged in the time of one atomic addition."""
_ALWAYS_COPIED = 1 << 14


def is_worth_copies(view: View, nbytes: int, terms: int, workers: int) -> bool:
    """Whether workers can sum into their own copies of so much of a view, and whether that beats atomics."""
    size = view.buffer.scalar.numpy.itemsize
    if any(stride % size for stride in view.strides):
        return False
    return nbytes * workers <= size * max(_MERGES_PER_ATOMIC * terms, _ALWAYS_COPIED)
