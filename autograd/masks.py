"""Sets of single scalars of a buffer, in which the taint analysis (`taint.py`) keeps its facts."""

from __future__ import annotations

import copy
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from kerngrad.jit.launch import KernelLaunch
from kerngrad.runtime.memory import Buffer, View

Window = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The offset, the shape and the strides of a view. Unlike the view, it does not keep a buffer alive."""


def window(view: View) -> Window:
    return view.offset, view.shape, view.strides


class ScalarMask:
    """A set of the scalars of a buffer.

    Attributes:
        store_keys: the `store_key` of each launch whose stores have added to the set.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.store_keys: set[Hashable] = set()
        self._itemsize = buffer.scalar.numpy.itemsize
        self._length = -(-buffer.nbytes // self._itemsize)
        self._pending: set[Window] = set()
        """The windows that `_flags` still lacks. Most masks are never queried, and so never need flags."""
        self._flags: NDArray[np.bool_] | None = None

    @staticmethod
    def full(buffer: Buffer) -> ScalarMask:
        """The mask that has all of a buffer's scalars."""
        (mask := ScalarMask(buffer)).add(window(buffer.whole()))
        return mask

    def add(self, part: Window) -> None:
        self._pending.add(part)

    def copy(self) -> ScalarMask:
        result = copy.copy(self)
        result._flags, result._pending = self.flags().copy(), set()
        return result

    def flags(self) -> NDArray[np.bool_]:
        """One flag for each scalar of the buffer, which the caller may change."""
        if self._flags is None:
            self._flags = np.zeros(self._length, bool)
        while self._pending:
            self._select(self._flags, self._pending.pop())[...] = True
        return self._flags

    def intersects(self, part: Window) -> bool:
        if self._flags is None and not self._pending:
            return False
        return bool(self._select(self.flags(), part).any())

    def clear(self, part: Window) -> None:
        if self._flags is None:
            self._pending.discard(part)
        if self._flags is not None or self._pending:
            self._select(self.flags(), part)[...] = False

    def _select(self, flags: NDArray[np.bool_], part: Window) -> NDArray[np.bool_]:
        """A NumPy view of the flags of a window's scalars, or of all flags if it is misaligned."""
        offset, shape, strides = part
        if 0 in shape:
            return flags[:0]
        if any(n % self._itemsize for n in (offset, *strides)):  # a field of a packed record
            return flags
        return np.ndarray(
            shape, bool, flags, offset // self._itemsize, [n // self._itemsize for n in strides]
        )


def store_key(launch: KernelLaunch, position: int) -> Hashable | None:
    """A key that launches share only if they overwrite the same part of an array. None if data decide."""
    stores = launch.analyses.memory.certain_stores
    if all(access.array != position for access in stores.accesses):
        return None
    numbers = [node.literal[0] for node in stores.nodes if node.op == "argument"]
    words = [launch.scalars[8 * n : 8 * n + 8] for n in numbers]
    return launch.bound, position, launch.views[position].offset, *words
