"""Allocates the extra arrays that a variant takes after the kernel's own, by their roles.

Some have a size that only running the kernel shows. `run_until_it_fits` tries a guess, and grows it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from kerngrad.jit.analysis.intervals import Bounds
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language import types
from kerngrad.protocol.code import ExtraArray, Role
from kerngrad.protocol.index_expr import AccessSet
from kerngrad.protocol.reports import WorkspaceFull
from kerngrad.runtime import graph, untracked
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import MAX_EXTENT, Buffer, View
from kerngrad.runtime.snapshots import Snapshots

T = TypeVar("T")

_BYTES_PER_FAULT = 1 << 15
"""About how many bytes can be zeroed in the time that a page fault takes."""


def allocate(
    launch: KernelLaunch,
    extras: Sequence[ExtraArray],
    capacity: int | None = None,
    derivative: Callable[[View], View] | None = None,
) -> list[View]:
    """The extra arrays for one run of a variant of a launch.

    Args:
        capacity: the number of pages, or of a list's entries. None takes address space for pages, on a device
            where the unused part costs nothing.
        derivative: gives the tangent or the shadow of a view.
    """
    views, owner_tables = [], dict[Buffer, Buffer]()
    for extra in extras:
        match extra.role:
            case Role.SHADOW | Role.TANGENT:
                assert derivative is not None
                view = derivative(launch.views[extra.source])
            case Role.FINAL:  # Only the adjoint reads it.
                view = launch.views[extra.source]
            case Role.OWNER | Role.FINAL_OWNER:
                source = launch.views[extra.source]
                if source.buffer not in owner_tables:
                    owner_tables[source.buffer] = _owner_table(launch, extra)
                view = source.on(owner_tables[source.buffer])
            case Role.SLOT:
                trips = _bounds(extra.trips)(launch.dim, launch.views, launch.scalars) if extra.trips else ()
                view = _dense(launch, extra, (*(max(count, 0) for count in trips), *launch.dim))
            case Role.PAGES:
                view = _pages(launch, extra, capacity)
            case Role.PAGE_COUNT:  # Each thread starts on a page of its own.
                untracked.fill(view := _dense(launch, extra, ()), np.array(math.prod(launch.dim)))
            case Role.COUNT:
                view = _dense(launch, extra, (), zero=True)
            case Role.PLACES | Role.VALUES:
                assert capacity is not None
                view = _dense(launch, extra, (capacity,))
            case Role.MARKS:
                raise ValueError("the tables of an instrumented run are host data: see `race_check.py`")
        views.append(view)
    return views


def placeholders(views: Sequence[View], extras: Sequence[ExtraArray]) -> list[View]:
    """Stand-ins for extra arrays, whose geometries are enough for a launch analysis."""
    found = []
    for role, source, layout, _ in extras:
        shape = tuple(extent or 0 for extent in layout.shape)
        found.append(views[source] if role.mirrors else placeholder(layout.scalar, shape, (0,) * len(shape)))
    return found


def placeholder(scalar: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
    """A view that has no memory."""
    return View(Buffer(CPU, types.SCALARS[scalar], 0, 0, None), 0, shape, strides, len(shape))


def run_until_it_fits(attempt: Callable[[], T], grow: Callable[[], None], written: Iterable[View] = ()) -> T:
    """The result of the first attempt that does not raise `WorkspaceFull`.

    After each that does, the `written` views are put back, and `grow` makes more room or raises.
    """
    with graph.unrecorded():  # A graph keeps only the attempt that succeeds.
        before = Snapshots(written)

    def restore() -> None:
        with graph.unrecorded():
            before.restore(untracked.copy)

    while True:
        try:
            return attempt()
        except WorkspaceFull:
            restore()
        except MemoryError:
            restore()
            raise
        grow()


@functools.lru_cache(maxsize=256)
def _bounds(counts: AccessSet) -> Bounds:
    return Bounds(counts)


def _dense(launch: KernelLaunch, extra: ExtraArray, outer: tuple[int, ...], zero: bool = False) -> View:
    shape = outer + tuple(extent for extent in extra.layout.shape if extent)
    return untracked.dense(launch.device, types.SCALARS[extra.layout.scalar], shape, len(outer), zero)


def _pages(launch: KernelLaunch, extra: ExtraArray, count: int | None) -> View:
    """The array for `count` pages of residuals, or for as many as can be reserved if that is None."""
    page = extra.layout.strides[0] or 0
    if count is None:
        memory = untracked.reserve(launch.device, types.u32, MAX_EXTENT * page, zero=False)
    else:
        memory = untracked.allocate(launch.device, types.u32, count * page)
    if memory is None or memory.nbytes < math.prod(launch.dim) * page:
        raise WorkspaceFull
    return View(memory, 0, (memory.nbytes // page, page // 4), (page, 4), 1)


def _owner_table(launch: KernelLaunch, extra: ExtraArray) -> Buffer:
    """The zeroed `OWNER` array of a buffer. For few claims it is only reserved, so unused pages are free."""
    buffer, scalar = launch.views[extra.source].buffer, types.SCALARS[extra.layout.scalar]
    claims = math.prod(launch.dim) * launch.analyses.memory.traffic.get(extra.source, 1)
    if claims * _BYTES_PER_FAULT < buffer.nbytes:
        table = untracked.reserve(launch.device, scalar, buffer.nbytes, zero=True)
        if table is not None and table.nbytes == buffer.nbytes:
            return table
    return untracked.zeros_like(buffer, scalar)
