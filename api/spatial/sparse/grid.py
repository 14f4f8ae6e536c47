"""`kg.SparseGrid`: an array that has memory only for the blocks that have been written."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from typing import Any, NamedTuple, NoReturn

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.creation import empty
from kerngrad.arrays.indexing import as_shape
from kerngrad.language.types import ArrayOf, DType, SparseBase
from kerngrad.protocol.layout import Layout
from kerngrad.protocol.sparse_layout import MAX_KEY_BITS, Blocking
from kerngrad.runtime import recorders
from kerngrad.runtime.device import get_device
from kerngrad.spatial.sparse.topology import Keys, Topology, rounded
from kerngrad.verification import sandbox

_MAX_RANK = 4
_MAX_CELLS = 1 << 24

_grids: weakref.WeakSet[SparseGrid] = weakref.WeakSet()
_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Leaf(NamedTuple):
    """Stands among a launch's views for one leaf of a grid's element type, as if the grid were dense."""

    grid: SparseGrid
    number: int
    layout: Layout


class _DispatchKey(NamedTuple):
    text: str


class SparseGrid(SparseBase):
    """An array for kernels, whose memory follows the blocks that they have written. The rest reads as zero.

    `kernel[grid](...)` runs one thread for each cell of the active blocks.

    Args:
        shape: the extents of 1 to 4 axes.
        dtype: the element type.
        block: the cells of a block along each axis, as one number or one for each.
    """

    def __init__(self, shape: Any, dtype: Any = float, block: Any = 8, device: str | None = None) -> None:
        # Each extent is checked alone, since their product may exceed that of any array.
        extents = shape if isinstance(shape, tuple | list) else [shape]
        self._shape = shape = tuple(n for extent in extents for n in as_shape(extent))
        if not 1 <= len(shape) <= _MAX_RANK:
            raise ValueError(f"a sparse grid has from 1 to {_MAX_RANK} axes, not {len(shape)}")
        form = Blocking.of(shape, _as_block(block, len(shape)))
        if sum(form.bits) > MAX_KEY_BITS:
            raise ValueError(f"shape {shape} has more than 2**{MAX_KEY_BITS} blocks of {form.block}")
        with recorders.paused():
            self._like = empty((1,) * len(shape), dtype, device)
            """What the frontend takes the grid for. `gradcheck` widens it as it does any array."""
        self.form = str(form)
        self.topology = self._nothing = Topology(form, get_device(device))
        with recorders.paused():
            self.pool = self._zeros = self.new_pool(1)
        """The cells of each slot. Slot 0 is all zeros, as are those that no block has yet."""
        with _lock:
            _grids.add(self)

    def __class_getitem__(cls, dtype: Any) -> ArrayOf:
        return ArrayOf(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._like.dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of a block."""
        return self.topology.form.block

    @property
    def device(self) -> str:
        return self.topology.device.name

    @property
    def active_blocks(self) -> int:
        """How many blocks have been written since the grid was last cleared."""
        return self.topology.count

    @property
    def nbytes(self) -> int:
        """The memory that the grid holds, for its cells and for finding them."""
        return int(sum(view.nbytes for view in self.pool.views)) + self.topology.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"SparseGrid({self._shape}, dtype={self.dtype}, block={self.block}, device={self.device!r}, "
            f"active_blocks={self.active_blocks})"
        )

    def deactivate_all(self) -> None:
        """Make every block inactive, and so every cell zero. Tapes keep what they still need."""
        self.become(self._nothing, self._zeros)

    def to_dense(self) -> Array:
        """A new array with the same shape and contents. Differentiable."""
        from kerngrad.spatial.sparse.kernels import copy_cells

        dense = allocate(as_shape(self._shape), self.dtype, self.topology.device, zero=True)
        copy_cells[self](self, dense)
        return dense

    def _call_builtin(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("only kernels can read and write a sparse grid; to_dense() gives an array")

    __array__ = __getitem__ = __setitem__ = _call_builtin

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sparse grid cannot be copied or pickled; copy its cells with a kernel")

    # For launches

    @property
    def views(self) -> tuple[Leaf, ...]:
        return tuple([Leaf(self, n, view.layout) for n, view in enumerate(self._like.views)])

    @property
    def dispatch_key(self) -> _DispatchKey:
        return _DispatchKey(f"Sparse{self._like.dispatch_key.text} {self.form}")

    def become(self, topology: Topology, pool: Array) -> None:
        sandbox.before_rebinding(self, "topology", "pool")
        self.topology, self.pool = topology, pool

    def new_pool(self, slots: int) -> Array:
        return allocate((slots, self.topology.form.cells), self.dtype, self.topology.device, zero=True)

    def enlarged(self, slots: int) -> Array:
        """A copy of the pool with so many slots."""
        used = self.topology.count + 1
        with keeping_derivatives():
            pool = self.new_pool(slots)
            if used > 1:
                pool[:used].assign(self.pool[:used])
        return pool

    def activate(self, keys: Keys) -> None:
        """Give the next slots to these inactive blocks."""
        if len(keys):
            before, topology, pool = self.topology.count, self.topology.extended(keys), self.pool
            if topology.count >= len(pool):
                pool = self.enlarged(1 + rounded(max(topology.count, before + before // 2)))
            self.become(topology, pool)


def keeping_derivatives() -> contextlib.AbstractContextManager[None]:
    """For moving cells about, which must not cut their derivatives even under `kg.no_grad`."""
    return recorders.recorded_by(recorders.thread.recorder, no_grad=False)


def deactivate_all() -> None:
    """Clear every sparse grid."""
    with _lock:
        for grid in list(_grids):
            grid.deactivate_all()


def _as_block(block: Any, rank: int) -> tuple[int, ...]:
    try:
        sides = as_shape(block) if isinstance(block, tuple | list) else as_shape(block) * rank
    except TypeError:
        raise TypeError(f"block must be an int or a tuple of ints, not {block!r}") from None
    except ValueError:
        sides = ()
    if len(sides) != rank or min(sides) < 1:
        raise ValueError(f"block must be a positive int, or {rank} of them, not {block!r}")
    if math.prod(sides) > _MAX_CELLS:
        raise ValueError(f"a block has at most {_MAX_CELLS} cells, not {sides}")
    return sides
