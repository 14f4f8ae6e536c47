"""Refuses reads of the arrays that a `jax_op` seemed to write while JAX staged it, and likewise under
`torch.compile`.

Staging runs the function for shape inference, which skips its launches. So a constant that the function
caches then is never computed, and a captured array that it writes changes only if JAX later runs the call.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.masks import ScalarMask, Window, window
from kerngrad.language.errors import Error, GradientError, calling_frame
from kerngrad.runtime.memory import Buffer, View


class PendingWrite(NamedTuple):
    """What a function will write to a captured buffer, if JAX ever runs the call that it has staged."""

    name: str
    """The function's name."""
    scalars: ScalarMask
    contents: int
    """The checksum of the buffer until then."""


uncomputed: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
"""The constants that a function has cached while its launches were skipped, with their checksums."""
pending: weakref.WeakKeyDictionary[Buffer, PendingWrite] = weakref.WeakKeyDictionary()


def note_uncomputed(buffer: Buffer) -> None:
    uncomputed[buffer] = checksum(buffer.whole())


def note_pending(name: str, buffer: Buffer, parts: Iterable[Window]) -> None:
    pending[buffer] = write = PendingWrite(name, ScalarMask(buffer), checksum(buffer.whole()))
    for part in parts:
        write.scalars.add(part)


def check_computed(name: str, reads: Iterable[View], has_written: Callable[[Buffer], bool]) -> None:
    """Raise if a function reads an uncomputed array that neither its run nor anything else has written."""
    for buffer in [view.buffer for view in reads if view.buffer in uncomputed]:
        if has_written(buffer) or uncomputed[buffer] != checksum(buffer.whole()):
            uncomputed.pop(buffer, None)
        else:
            raise Error(
                f"{name} reads an array that was never computed: it was cached while a framework traced "
                "the function, which skips its launches",
                [calling_frame()],
                "Discard the array, and compute it before the function is traced.",
            )


def check_pending(name: str, reads: Iterable[View], has_written: Callable[[Buffer], bool]) -> None:
    """Raise if a function that is being staged reads what an earlier staged call has yet to write.

    JAX may drop or reorder two calls that no argument connects, and then no run could tell.
    """
    for view in reads:
        write = pending.get(view.buffer)
        if write is None or has_written(view.buffer) or not write.scalars.intersects(window(view)):
            continue
        if write.contents == checksum(view.buffer.whole()):
            raise GradientError(
                f"{name} reads a captured array that an earlier call of {write.name} writes, but "
                "a compiled program follows values and derivatives only through arguments and results",
                [calling_frame()],
                "Pass the state in as an argument and return it as a result.",
            )
        del pending[view.buffer]
