"""Launches with sparse grids. Each becomes ordinary launches on pools and trees, which tapes record.

A first launch, which no tape sees, lists the blocks that the kernel will write. The host activates those,
and then the kernel runs. If where it writes depends on what it has written, it instead takes slots as it
goes, in a pool that a rehearsal on copies has shown to be large enough.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.autograd.undo import RestoredMemory
from kerngrad.jit.program import Program, aliasing_of
from kerngrad.jit.rng import next_key
from kerngrad.language import types
from kerngrad.language.errors import KernelError
from kerngrad.protocol.summaries import Lowered
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import View
from kerngrad.spatial.sparse.grid import Leaf, SparseGrid, keeping_derivatives

_LEAST_ROOM = 64


class Arrangement(NamedTuple):
    """The options of `lower-grids`, and the alias group of each array if any overlap."""

    forms: tuple[str, ...]
    grids: tuple[int, ...]
    over: int
    groups: tuple[int, ...]


class SparseProgram:
    """Takes the place of a `Program` whose views include `Leaf`s, or whose `dim` is a grid."""

    def __init__(self, program: Program) -> None:
        self.dense = program
        self.rooms: dict[int, int] = {}
        """For each grid, a size of set that suited the last launch."""

    def launch(self, dim: Any, views: Sequence[Any], scalars: bytes, check_races: bool | None) -> None:
        launch = _Launch(self, dim, views, scalars)
        if 0 in launch.dim:
            return
        if self.dense.interface.draws:
            launch.scalars += next_key()
        if launch.written:
            noting = launch.program("inspect")
            if not noting.about:
                return launch.run_growing(check_races)
            if noting.writes:
                launch.activate(noting)
        launch.program("plain").launch(launch.dim, *launch.arguments(), check_races)

    def lower(self, dim: Any, views: Sequence[Any], mode: str, target: str) -> Lowered:
        launch = _Launch(self, dim, views, b"")
        return launch.program("plain").lower(launch.arguments()[0], mode, target)

    def explain(self, dim: Any, views: Sequence[Any], scalars: bytes, mode: str, target: str) -> str:
        launch = _Launch(self, dim, views, scalars + bytes(16 * self.dense.interface.draws))
        extents = tuple(max(extent, 1) for extent in launch.dim)
        return launch.program("plain").explain(extents, *launch.arguments(), mode, target)


class _Launch:
    def __init__(self, owner: SparseProgram, dim: Any, views: Sequence[Any], scalars: bytes) -> None:
        self.owner, self.views, self.scalars = owner, views, scalars
        number: dict[SparseGrid, int] = {}
        numbers = [number.setdefault(v.grid, len(number)) if type(v) is Leaf else -1 for v in views]
        self.dim: tuple[int, ...] = dim
        self.origins: list[View] = []
        over = -1
        if isinstance(dim, SparseGrid):
            over, self.origins = number.setdefault(dim, len(number)), [dim.topology.origins]
            self.dim = self.origins[0].shape[0], dim.topology.form.cells
        self.grids = list(number)
        self.pools = [grid.pool for grid in self.grids]
        self.written = {numbers[n] for n in owner.dense.writes} - {-1}
        self.number = number
        self.sizes = b"".join(
            [struct.pack(f"<{g.ndim + 1}q", *g.shape, g.topology.count) for g in self.grids]
        )
        aliasing = aliasing_of(self._own_views())
        forms = tuple([grid.form for grid in self.grids])
        self.arrangement = Arrangement(forms, tuple(numbers), over, aliasing.groups if aliasing else ())

    def program(self, mode: str) -> Program:
        return self.owner.dense.derived("sparse", self.arrangement, mode)

    def _own_views(self) -> list[View]:
        pools, number = self.pools, self.number
        return [pools[number[v.grid]].views[v.number] if type(v) is Leaf else v for v in self.views]

    def arguments(self, sets: Sequence[View] = ()) -> tuple[list[View], bytes]:
        views = self._own_views()
        for n, grid in enumerate(self.grids):
            views += [grid.topology.tree, *sets[n : n + 1]]
        return views + self.origins, self.scalars + self.sizes

    # The sets in which threads ask for blocks

    def _new_sets(self) -> list[View]:
        sets = []
        for n, grid in enumerate(self.grids):
            room = self.owner.rooms.setdefault(n, _LEAST_ROOM) if n in self.written else 1
            key = types.i64 if grid.topology.form.wide else types.i32
            sets.append(grid.topology.device.dense(key, (room + 1,), 1, True))
        return sets

    def _read(self, sets: Sequence[View]) -> dict[int, NDArray[Any]] | None:
        """The entries of each set, or None if one was full. Either way the next sets will suit better."""
        found, rooms = {}, self.owner.rooms
        for n in self.written:
            entries = sets[n].buffer.device.read(sets[n])
            if entries[-1]:
                rooms[n] = 8 * (len(entries) - 1)
            else:
                found[n] = entries[:-1]
                rooms[n] = max(1 << (3 * int(np.count_nonzero(entries))).bit_length(), _LEAST_ROOM)
        return found if len(found) == len(self.written) else None

    def activate(self, noting: Program) -> None:
        found = None
        while found is None:
            sets = self._new_sets()
            with recorders.paused():
                noting.launch(self.dim, *self.arguments(sets), False)
            found = self._read(sets)
        for n, entries in found.items():
            grid = self.grids[n]
            grid.activate(grid.topology.missing(entries[entries != 0].astype(np.int64) - 1))
            self.pools[n] = grid.pool

    # Writes that cannot be foreseen

    def run_growing(self, check_races: bool | None) -> None:
        with recorders.paused():
            while not self._rehearse():
                pass
        sets = self._make_room()
        self.program("grow").launch(self.dim, *self.arguments(sets), check_races)
        for n, entries in (self._read(sets) or {}).items():
            self._compact(self.grids[n], self.pools[n], entries)

    def _make_room(self) -> list[View]:
        sets = self._new_sets()
        for n in self.written:
            self.pools[n] = self.grids[n].enlarged(self.grids[n].topology.count + sets[n].shape[0])
        return sets

    def _rehearse(self) -> bool:
        """Run on copies of what the kernel writes, and say whether the sets were large enough."""
        program, copies = self.program("rehearse"), RestoredMemory()
        sets = self._make_room()
        views, scalars = self.arguments(sets)
        for n in self.owner.dense.writes:
            if type(self.views[n]) is not Leaf:
                copies.clone(views[n].buffer)
        try:
            program.launch(self.dim, [copies.view(view) for view in views], scalars, False)
            views[0].buffer.device.synchronize()
        except KernelError:
            if self._read(sets) is not None:
                raise
            return False
        return self._read(sets) is not None

    def _compact(self, grid: SparseGrid, pool: Array, entries: NDArray[Any]) -> None:
        """Give a grid the blocks of a pool in which the new ones lie scattered."""
        from kerngrad.spatial.sparse.kernels import gather_blocks

        used, places = grid.topology.count + 1, np.flatnonzero(entries)
        places = places[np.argsort(entries[places])]
        slots = grid.topology.upload(np.r_[:used, used + places].astype(np.int32), types.i32)
        with keeping_derivatives():
            compact = grid.new_pool(used + len(places))
            gather_blocks[compact.shape](pool, Array(types.i32, (slots,)), compact)
        grid.become(grid.topology.extended(entries[places].astype(np.int64) - 1), compact)
