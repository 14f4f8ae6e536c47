"""Launches with sparse grids. Each becomes ordinary launches on pools and trees, which tapes record.

An inspector, which no tape sees, lists the blocks that the kernel will write. The host activates those,
and then the kernel runs. If where it writes depends on what it has written, it instead takes slots as it
goes, in a pool that a dry run on copies has shown to be large enough.
"""

from __future__ import annotations

import contextlib
import struct
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.autograd.restored import RestoredMemory
from kerngrad.jit import launcher
from kerngrad.jit.aliasing import aliasing_of
from kerngrad.jit.domains import DomainView, Expansion
from kerngrad.jit.program import Program
from kerngrad.jit.rng import next_key
from kerngrad.jit.workspace import run_until_it_fits
from kerngrad.language import types
from kerngrad.language.errors import KernelError
from kerngrad.protocol.reports import WorkspaceFull
from kerngrad.protocol.requests import GridArguments, GridMode, OnGrids
from kerngrad.runtime import determinism, recorders, untracked
from kerngrad.runtime.commands import Readback
from kerngrad.runtime.memory import View
from kerngrad.spatial.sparse.kernels import gather_blocks
from kerngrad.spatial.sparse.pool import BlockPool, keeping_derivatives, refuse_graph

_LEAST_CAPACITY = 64
_GROWTH = 8


_capacities: weakref.WeakKeyDictionary[Program[Any], dict[int, int]] = weakref.WeakKeyDictionary()
"""For each program and each of its grids, a capacity for the set of blocks that suited the last launch."""


def launch(
    program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes, check_races: bool | None
) -> None:
    """Make a launch whose views include `DomainView`s, or whose `dim` is a grid."""
    sparse = _SparseLaunch(program, dim, views, scalars)
    refuse_graph()
    for grid in sparse.grids:  # Which blocks are active is known to the host, and decides the commands.
        recorders.submit_untracked(Readback(grid.pool.views[0]))
    if 0 in sparse.dim:
        return
    if program.interface.draws:
        sparse.scalars += next_key()
    if sparse.written:
        inspector = sparse.lowered(GridMode.INSPECT)
        if not inspector.info:
            return sparse.run_growing(check_races)
        if inspector.writes:
            sparse.activate(inspector)
    launcher.launch(sparse.lowered(GridMode.PLAIN), sparse.dim, *sparse.arguments(), check_races)


def expand(program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes) -> Expansion:
    """The ordinary launch that does the work of a launch with grids, once its blocks are active."""
    sparse = _SparseLaunch(program, dim, views, scalars)
    return Expansion(sparse.lowered(GridMode.PLAIN), sparse.dim, *sparse.arguments())


class _SparseLaunch:
    """One launch's grids, and the arguments that the lowered kernels take for them."""

    def __init__(self, program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes) -> None:
        self.program, self.views, self.scalars = program, views, scalars
        self.capacities = _capacities.setdefault(program, {})
        self._full: list[int] = []
        number: dict[BlockPool, int] = {}
        numbers = [
            number.setdefault(cast(BlockPool, v.domain), len(number)) if type(v) is DomainView else -1
            for v in views
        ]
        self.dim: tuple[int, ...] = dim
        self.origins: list[View] = []
        over = -1
        if isinstance(dim, BlockPool):
            over, self.origins = number.setdefault(dim, len(number)), [dim.topology.origins]
            self.dim = self.origins[0].shape[0], dim.topology.form.cells
        self.grids = list(number)
        self.pools = [grid.pool for grid in self.grids]
        self.written = {numbers[n] for n in program.writes} - {-1}
        self.number = number
        self.sizes = b"".join(
            [struct.pack(f"<{len(g.shape) + 1}q", *g.shape, g.topology.count) for g in self.grids]
        )
        aliasing = aliasing_of(self._own_views())
        forms = tuple([grid.topology.form for grid in self.grids])
        self.grid_arguments = GridArguments(forms, tuple(numbers), over, aliasing.groups if aliasing else ())

    def lowered(self, mode: GridMode) -> Program[bool]:
        """The kernel with its grids lowered to pools and trees. Its `info` is whether `mode` is possible."""
        return self.program.derive(OnGrids(self.grid_arguments, mode))

    def _own_views(self) -> list[View]:
        """The user's arguments, with its pool in place of each grid."""
        pools, number = self.pools, self.number
        return [
            pools[number[cast(BlockPool, v.domain)]].views[v.number] if type(v) is DomainView else v
            for v in self.views
        ]

    def arguments(self, sets: Sequence[View] = ()) -> tuple[list[View], bytes]:
        """The views and scalars of a lowered kernel.

        Each grid adds its tree, its set if any, and its sizes.
        """
        views = self._own_views()
        for n, grid in enumerate(self.grids):
            views += [grid.topology.tree, *sets[n : n + 1]]
        return views + self.origins, self.scalars + self.sizes

    # The sets in which threads ask for blocks

    def _new_sets(self) -> list[View]:
        """An empty set for each grid. Its last entry is the flag that says it is full."""
        sets = []
        for n, grid in enumerate(self.grids):
            capacity = self.capacities.setdefault(n, _LEAST_CAPACITY) if n in self.written else 1
            key = types.i64 if grid.topology.form.wide else types.i32
            sets.append(untracked.dense(grid.topology.device, key, (capacity + 1,), 1, zero=True))
        return sets

    def _read(self, sets: Sequence[View]) -> dict[int, NDArray[Any]]:
        """The entries of each set. It raises if one is full. Either way the next sets will suit better."""
        found, self._full = {}, []
        for n in self.written:
            entries = untracked.read(sets[n])
            if entries[-1]:
                self._full.append(n)
            else:
                found[n] = entries[:-1]
                self.capacities[n] = max(
                    1 << (3 * int(np.count_nonzero(entries))).bit_length(), _LEAST_CAPACITY
                )
        if self._full:
            raise WorkspaceFull
        return found

    def _grow(self) -> None:
        for n in self._full:
            self.capacities[n] *= _GROWTH

    def activate(self, inspector: Program[bool]) -> None:
        """Run the inspector, and activate the blocks that it lists."""

        def attempt() -> dict[int, NDArray[Any]]:
            sets = self._new_sets()
            with recorders.paused(), determinism.any_order():
                launcher.launch(inspector, self.dim, *self.arguments(sets), False)
            return self._read(sets)

        for n, entries in run_until_it_fits(attempt, self._grow).items():
            grid = self.grids[n]
            grid.activate(grid.topology.missing(entries[entries != 0].astype(np.int64) - 1))
            self.pools[n] = grid.pool

    # Writes that are not inspectable

    def run_growing(self, check_races: bool | None) -> None:
        """Size the sets by dry runs, launch the kernel so that it takes slots as it goes, and compact."""
        with recorders.paused():
            run_until_it_fits(self._dry_run, self._grow)
        sets = self._make_room()
        launcher.launch(self.lowered(GridMode.GROW), self.dim, *self.arguments(sets), check_races)
        with contextlib.suppress(WorkspaceFull):  # The launch itself has failed, and reports that.
            for n, entries in self._read(sets).items():
                self._compact(self.grids[n], self.pools[n], entries)

    def _make_room(self) -> list[View]:
        """Enlarge each written pool by a slot for each entry of a new set, and return the sets."""
        sets = self._new_sets()
        for n in self.written:
            self.pools[n] = self.grids[n].enlarged(self.grids[n].topology.count + sets[n].shape[0])
        return sets

    def _dry_run(self) -> None:
        """Run on copies of what the kernel writes, and raise `WorkspaceFull` if a set is too small."""
        program, copies = self.lowered(GridMode.DRY_RUN), RestoredMemory()
        sets = self._make_room()
        views, scalars = self.arguments(sets)
        for n in self.program.writes:
            if type(self.views[n]) is not DomainView:
                copies.clone(views[n].buffer)
        try:
            launcher.launch(program, self.dim, [copies.view(view) for view in views], scalars, False)
            views[0].buffer.device.synchronize()
        except KernelError:
            self._read(sets)  # A full set makes threads fail.
            raise
        self._read(sets)

    def _compact(self, grid: BlockPool, pool: Array, entries: NDArray[Any]) -> None:
        """Give a grid the blocks of a pool in which the new ones lie scattered."""
        used, places = grid.topology.count + 1, np.flatnonzero(entries)
        places = places[np.argsort(entries[places])]
        slots = grid.topology.upload(np.r_[:used, used + places].astype(np.int32), types.i32)
        with keeping_derivatives():
            compact = grid.new_pool(used + len(places))
            gather_blocks[compact.shape](pool, Array(types.i32, (slots,)), compact)
        grid.become(grid.topology.extended(entries[places].astype(np.int64) - 1), compact)
