"""Runs a launch's augmented primal, which saves the residuals that its adjoint cannot recompute from memory.

Those are values that the kernel itself overwrites, the results of atomics, and who won a write conflict.
"""

import math
from collections.abc import Sequence

from kerngrad.autograd.adjoints import LaunchActivity
from kerngrad.jit import workspace
from kerngrad.jit.launch import KernelLaunch, VariantLaunch
from kerngrad.jit.variants import CompiledVariant
from kerngrad.language import types
from kerngrad.protocol.code import ExtraArray, Role
from kerngrad.protocol.reports import WorkspaceFull
from kerngrad.protocol.requests import Augmented
from kerngrad.runtime import graph, untracked
from kerngrad.runtime.commands import CopyBytes
from kerngrad.runtime.graph import GraphRecorder
from kerngrad.runtime.memory import MAX_EXTENT, View
from kerngrad.runtime.recorders import submit_untracked

_GROWTH = 4
_RESERVED_ROOM, _ALLOCATED_ROOM = (1024, 256 << 20), (4, 1 << 20)
"""A graph's room for a launch's residuals: a multiple of what its block needed, and so many bytes more.

The first is for a device on which unused pages cost only address space.
"""


def run_augmented(launch: KernelLaunch, activity: LaunchActivity, quiet: bool = False) -> list[View]:
    """Submit the augmented primal in place of a launch, and give the extra arrays that its adjoint takes."""
    if (code := activity.augmented.get(quiet)) is None:
        request = Augmented(
            launch.analyses.aliasing, activity.summary.active, activity.summary.disjoint, quiet
        )
        code = activity.augmented[quiet] = launch.program.executable(launch.device, request)
    try:
        if launch.device.can_reserve or all(extra.role is not Role.PAGES for extra in code.extras):
            extras = _run(launch, code, None)
        else:
            extras = _run_with_guessed_room(launch, code)
    except WorkspaceFull:
        raise MemoryError(f"there is no room for the residuals of {launch.name}") from None
    if (recorder := graph.recording()) and any(extra.role is Role.PAGES for extra in code.extras):
        extras = _with_room_for_replays(launch, code.extras, extras, recorder)
        recorder.replace_last(VariantLaunch(launch, code, extras))
    return _compacted(launch, code.extras, extras, trims=recorder is None)


def _run(launch: KernelLaunch, code: CompiledVariant, pages: int | None) -> list[View]:
    """Submit the augmented primal with new extra arrays, and return those."""
    extras = workspace.allocate(launch, code.extras, pages)
    submit_untracked(VariantLaunch(launch, code, extras))
    return extras


def _run_with_guessed_room(launch: KernelLaunch, code: CompiledVariant) -> list[View]:
    """Guess how many pages the residuals need, and retry with more until they fit.

    This is for a device on which unused pages cost memory. The guess that sufficed is kept for the next
    launch.
    """

    def pages() -> int:
        return min(math.prod(launch.dim) * code.pages_per_thread, MAX_EXTENT)

    def grow() -> None:
        if pages() == MAX_EXTENT:
            raise WorkspaceFull
        code.pages_per_thread *= _GROWTH

    try:
        return workspace.run_until_it_fits(lambda: _run(launch, code, pages()), grow, launch.writes)
    except (WorkspaceFull, MemoryError):
        code.pages_per_thread = CompiledVariant.pages_per_thread
        raise


def _with_room_for_replays(
    launch: KernelLaunch, extras: Sequence[ExtraArray], views: Sequence[View], recorder: GraphRecorder
) -> list[View]:
    """The extra arrays, with the pages moved to an array of the size that a graph will have for good."""
    roles, device = [extra.role for extra in extras], launch.device
    position = roles.index(Role.PAGES)
    pages, page = views[position], views[position].strides[0]
    factor, spare = _RESERVED_ROOM if device.can_reserve else _ALLOCATED_ROOM
    with graph.unrecorded():
        count = int(untracked.read(views[roles.index(Role.PAGE_COUNT)]))
        nbytes = min(factor * count + spare // page, MAX_EXTENT) * page
        memory = untracked.reserve(device, types.u32, nbytes, zero=False)
        if memory is None or memory.nbytes < count * page:
            memory = untracked.allocate(device, types.u32, nbytes)
        submit_untracked(CopyBytes(memory, 0, pages.buffer, 0, count * page))
    recorder.placement.add(memory)
    roomy = View(memory, 0, (memory.nbytes // page, *pages.shape[1:]), pages.strides, pages.rank)
    return [*views[:position], roomy, *views[position + 1 :]]


def _compacted(
    launch: KernelLaunch, extras: Sequence[ExtraArray], views: Sequence[View], trims: bool
) -> list[View]:
    """What the adjoint needs of each extra array, now that the launch has run."""
    roles, kept = [extra.role for extra in extras], []
    for extra, view in zip(extras, views, strict=True):
        if extra.role is Role.PAGES and trims:
            used = int(untracked.read(views[roles.index(Role.PAGE_COUNT)]))
            pages = untracked.copy_range(view.buffer, 0, used * view.strides[0])
            view = View(pages, 0, (used, *view.shape[1:]), view.strides, view.rank)
        elif extra.role is Role.FINAL:
            view = untracked.strided_copy(launch.views[extra.source])
        elif extra.role is Role.OWNER:  # The other residuals have what the adjoint needs of it.
            view = launch.views[extra.source]
        kept.append(view)
    return kept
