"""Differentiable operations on private buffers, of which nested derivatives are made.

The thread's block recorders record them. Unlike those of `runtime/tracked.py`, they tell no monitor.
"""

from collections.abc import Callable, Sequence
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.jit.kernel import kernel
from kerngrad.language import intrinsics as kg
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.commands import Copy
from kerngrad.runtime.memory import MAX_EXTENT, Buffer, View

Function = Callable[[Sequence[Buffer]], list[Buffer]]
"""A function of buffers that works by submitting commands. It does not write to its arguments."""


def copy(target: View, source: View) -> None:
    """Store one view in another, with its derivatives even if it is suspended."""
    with recorders.suspension(source.buffer, False):
        recorders.submit(Copy(target, source))


def keep(array: Array) -> Array:
    """Keep a checkpointed tape from freeing an array whose views will outlive it, and return the array."""
    for view in array.views:
        view.buffer.user = None
    return array


def clone(buffer: Buffer) -> Buffer:
    """A copy of a buffer, onto which its views map."""
    result = tracked.allocate_like(buffer, zero=False)
    copy(result.whole(), buffer.whole())
    return result


def dense_copy(view: View) -> View:
    """A C-contiguous copy of a view."""
    copy(result := tracked.dense_like(view, zero=False), view)
    return result


@kernel
def _accumulate(total: Any, terms: Any) -> None:
    i = kg.tid()
    total[i] += terms[i]


def add(target: View, source: View) -> None:
    """Add one view to another of its shape. They go through dense copies, so one kernel serves all ranks."""
    total, terms = dense_copy(target), dense_copy(source)
    for parts in zip(flat_arrays(total.buffer), flat_arrays(terms.buffer), strict=True):
        _accumulate[len(parts[0])](*parts)
    copy(target, total)


def flat_arrays(buffer: Buffer) -> list[Array]:
    """The scalars of a buffer as 1-d arrays, each of which one launch can cover."""
    most = MAX_EXTENT * buffer.scalar.numpy.itemsize
    starts = range(0, buffer.nbytes, most)
    return [Array(buffer.scalar, (buffer.flat(start, min(start + most, buffer.nbytes)),)) for start in starts]
