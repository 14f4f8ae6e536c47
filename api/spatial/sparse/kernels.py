"""The kernels with which a sparse grid moves its own cells."""

from typing import Any

from kerngrad.jit.kernel import kernel
from kerngrad.language import intrinsics as kg


@kernel
def copy_cells(grid: Any, dense: Any) -> None:
    """Copy the cells of a grid's active blocks to a dense array."""
    dense[kg.tid()] = grid[kg.tid()]


@kernel
def gather_blocks(source: Any, slots: Any, target: Any) -> None:
    """Copy the blocks in some slots of one pool to the consecutive slots of another."""
    slot, cell = kg.tid()
    target[slot, cell] = source[slots[slot], cell]
