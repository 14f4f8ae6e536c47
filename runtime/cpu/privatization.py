"""The cost model of privatization: whether workers sum into copies of their own, or add with atomics."""

from kerngrad.runtime.memory import View

_MERGES_PER_ATOMIC = 16
"""About how many elements of a scratch copy can be merged in the time of one atomic addition."""
_ALWAYS_COPIED = 1 << 14
"""Private copies of up to this many scalars, over all workers, pay however few the terms are."""


def is_worth_copies(view: View, nbytes: int, terms: int, workers: int) -> bool:
    """Whether `nbytes` of a view can be privatized, and that beats atomics for so many `terms`."""
    size = view.buffer.scalar.numpy.itemsize
    if any(stride % size for stride in view.strides):
        return False
    return nbytes * workers <= size * max(_MERGES_PER_ATOMIC * terms, _ALWAYS_COPIED)
