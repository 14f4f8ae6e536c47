"""The memory of a sparse grid: a pool of blocks, which grows as blocks become active."""

import contextlib

from kerngrad.arrays.array import Array, allocate
from kerngrad.jit.domains import LaunchDomain
from kerngrad.language.types import DType
from kerngrad.protocol.sparse_layout import Blocking
from kerngrad.runtime import graph, recorders
from kerngrad.runtime.commands import Rebind
from kerngrad.spatial.sparse.topology import Keys, Topology, rounded


class BlockPool(LaunchDomain):
    """The part of a `SparseGrid` that launches use: its topology, and its pool of blocks.

    Attributes:
        form: its `Blocking`, as text.
        topology: which block each slot holds.
        pool: the cells of each slot. Slot 0 is all zeros, as are those that no block has yet.
    """

    def __init__(self, shape: tuple[int, ...], like: Array, form: Blocking) -> None:
        self._shape = shape
        self._like = like
        """What the frontend takes the grid for. `gradcheck` widens it as it does any array."""
        self.form = str(form)
        self.topology = Topology(form, like.views[0].buffer.device)
        self.pool = self.new_pool(1)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._like.dtype

    def become(self, topology: Topology, pool: Array) -> None:
        """Take other active blocks and another pool. The old ones stay as they are, for tapes."""
        refuse_graph()
        recorders.submit_untracked(Rebind(self, "topology", topology))
        recorders.submit_untracked(Rebind(self, "pool", pool))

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


def refuse_graph() -> None:
    """Raise if the thread is recording a graph."""
    graph.refuse("the use of a sparse grid, whose active blocks the host keeps", "Use a dense array here.")


def keeping_derivatives() -> contextlib.AbstractContextManager[None]:
    """A context for moving cells about, which must not cut their derivatives even under `kg.no_grad`."""
    return recorders.recorded_by(recorders.thread.block, no_grad=False)
