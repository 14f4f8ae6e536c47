"""`kg.SparseGrid`: an array that has memory only for the blocks that have been written."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from kerngrad.arrays.array import Array, allocate
from kerngrad.arrays.creation import empty
from kerngrad.arrays.indexing import as_shape
from kerngrad.jit.domains import DomainView, Expansion
from kerngrad.jit.program import Program
from kerngrad.language.types import ArrayOf, SparseBase
from kerngrad.protocol.sparse_layout import MAX_KEY_BITS, Blocking
from kerngrad.runtime import recorders
from kerngrad.spatial.sparse import launching
from kerngrad.spatial.sparse.kernels import copy_cells
from kerngrad.spatial.sparse.pool import BlockPool

_MAX_RANK = 4
_MAX_CELLS = 1 << 24

_grids: weakref.WeakSet[SparseGrid] = weakref.WeakSet()
_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _DispatchKey(NamedTuple):
    """What a kernel is specialised on for a grid argument, in the form of an array's dispatch key."""

    text: str


class SparseGrid(SparseBase, BlockPool):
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
        shape = tuple(n for extent in extents for n in as_shape(extent))
        if not 1 <= len(shape) <= _MAX_RANK:
            raise ValueError(f"a sparse grid has from 1 to {_MAX_RANK} axes, not {len(shape)}")
        form = Blocking.of(shape, _as_block(block, len(shape)))
        if sum(form.bits) > MAX_KEY_BITS:
            raise ValueError(f"shape {shape} has more than 2**{MAX_KEY_BITS} blocks of {form.block}")
        with recorders.paused():
            super().__init__(shape, empty((1,) * len(shape), dtype, device), form)
        self._nothing, self._zeros = self.topology, self.pool
        with _lock:
            _grids.add(self)

    def __class_getitem__(cls, dtype: Any) -> ArrayOf:
        return ArrayOf(dtype)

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
    def views(self) -> tuple[DomainView, ...]:
        return tuple([DomainView(self, n, view.layout) for n, view in enumerate(self._like.views)])

    @property
    def dispatch_key(self) -> _DispatchKey:
        return _DispatchKey(f"Sparse{self._like.dispatch_key.text} {self.form}")

    def _launch(
        self, program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes, check_races: bool | None
    ) -> None:
        launching.launch(program, dim, views, scalars, check_races)

    def _expand(self, program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes) -> Expansion:
        return launching.expand(program, dim, views, scalars)


def deactivate_all() -> None:
    """Clear every sparse grid."""
    with _lock:
        for grid in list(_grids):
            grid.deactivate_all()


def _as_block(block: Any, rank: int) -> tuple[int, ...]:
    """Check the `block` argument of a grid, and return its extent along each axis."""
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
