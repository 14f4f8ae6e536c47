"""Which blocks of a grid are active. The host works that out, between launches."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import allocate
from kerngrad.language import types
from kerngrad.language.lazy import cached_property
from kerngrad.language.types import DType
from kerngrad.protocol.sparse_layout import Blocking
from kerngrad.runtime import recorders, untracked
from kerngrad.runtime.memory import MAX_EXTENT, Device, View

Keys = NDArray[np.int64]


def rounded(count: int) -> int:
    """Round a count up by at most an eighth.

    A launch's analyses are cached by size, so sizes should recur.
    """
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


class Topology:
    """The keys of the blocks in slots 1, 2 and so on. It never changes, so a tape has nothing to undo."""

    def __init__(self, form: Blocking, device: Device, keys: Keys | None = None) -> None:
        self.form, self.device = form, device
        self.keys = np.zeros(0, np.int64) if keys is None else keys
        self.count = len(self.keys)
        self._order = np.argsort(self.keys, kind="stable")
        self._sorted = self.keys[self._order]

    @property
    def nbytes(self) -> int:
        views = [vars(self)[name] for name in ("tree", "origins") if name in vars(self)]
        return 3 * self.keys.nbytes + int(sum(view.nbytes for view in views))

    def missing(self, keys: Keys) -> Keys:
        """Of some distinct keys, those whose blocks are not active, sorted."""
        keys = np.sort(keys)
        if not self.count:
            return keys
        nearest = self._sorted[np.minimum(np.searchsorted(self._sorted, keys), self.count - 1)]
        return np.compress(nearest != keys, keys)

    def extended(self, keys: Keys) -> Topology:
        """A new topology in which the next slots hold the blocks with these keys."""
        return Topology(self.form, self.device, np.concatenate([self.keys, keys]))

    @cached_property
    def tree(self) -> View:
        """The tree by which a kernel finds a block's slot. `protocol/sparse_layout.py` has its format."""
        keys, levels = self._sorted, self.form.levels
        nodes: Any = self.form.root
        size, entries = nodes + (1 << levels[0].width), []
        for level, following in zip(levels, [*levels[1:], None], strict=True) if self.count else ():
            prefixes = keys >> level.below
            places = nodes + (prefixes & ((1 << level.width) - 1))
            if following is None:
                nodes = self._order + 1
            else:
                ordinals = np.zeros(self.count, np.int64)
                np.cumsum(prefixes[1:] != prefixes[:-1], out=ordinals[1:])
                nodes = size + (ordinals << following.width)
                size = int(nodes[-1]) + (1 << following.width)
            entries.append((places, nodes))
        if rounded(size) > MAX_EXTENT:
            raise MemoryError(f"{self.count} blocks are too many for one sparse grid; use larger blocks")
        tree = np.zeros(rounded(size), np.int32)
        for places, nodes in entries:
            tree[places] = nodes
        return self.upload(tree, types.i32)

    @cached_property
    def origins(self) -> View:
        """The coordinates of each active block, padded with rows of -1 to a `rounded` length."""
        rank = len(self.form.block)
        origins = np.zeros((rounded(self.count), rank), np.int32)
        origins[self.count :] = -1
        for level in self.form.levels:
            for axis, shift, width, position in level.fields:
                bits = (self.keys >> (level.below + position)) & ((1 << width) - 1)
                origins[: self.count, axis] |= bits << shift
        return self.upload(origins, types.vector(rank, types.i32))

    def upload(self, data: NDArray[Any], dtype: DType) -> View:
        """A new array of one axis, which a tape takes for a constant that was there all along."""
        with recorders.paused():
            (view,) = allocate(data.shape[:1], dtype, self.device, zero=False).views
        untracked.fill(view, data)
        return view
