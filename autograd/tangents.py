"""Forward mode for one launch: it submits the kernel with tangents in place of the user's.

That is an ordinary launch, so a tape beneath forward mode can differentiate it again.
"""

import math
from collections.abc import Callable, Sequence

from kerngrad.autograd.sparse_undo import store_survivors
from kerngrad.jit import launcher, workspace
from kerngrad.jit.launch import KernelLaunch
from kerngrad.jit.program import Program
from kerngrad.language.errors import GradientError
from kerngrad.protocol.code import Role
from kerngrad.protocol.requests import WithTangents
from kerngrad.protocol.summaries import Positions, TangentSummary
from kerngrad.runtime import tracked, untracked
from kerngrad.runtime.memory import MAX_EXTENT, View


def launch_with_tangents(
    launch: KernelLaunch, active: Positions, tangent_of: Callable[[View], View], order: int
) -> Positions:
    """Do a launch's work, and update the tangents of what it writes. Gives the arrays that receive any.

    Its commands go to the thread's innermost block recorder, which must be the one beneath forward mode.

    Args:
        active: the arrays that have tangents.
        tangent_of: gives the tangent of a view of floats, which it allocates if there is none.
        order: 2 if a tape will differentiate these commands, and otherwise 1.
    """
    cache, key = launch.bound.autograd_cache, (active, launch.disjoint(), order)
    if key not in cache:
        cache[key] = launch.program.derive(WithTangents(launch.analyses.aliasing, *key))
    program: Program[TangentSummary] = cache[key]
    receivers, extras = program.info
    refuse_numpy_outputs(launch, receivers)
    if any(extra.role is Role.COUNT for extra in extras):
        _launch_with_lists(launch, program, tangent_of)
    else:
        views = [*launch.views, *workspace.allocate(launch, extras, derivative=tangent_of)]
        launcher.launch(program, launch.dim, views, launch.scalars, False)
    return receivers


def _launch_with_lists(
    launch: KernelLaunch, program: Program[TangentSummary], tangent_of: Callable[[View], View]
) -> None:
    """For a kernel with float atomics that overwrite. If a list overflows, it is run again."""
    summary, traffic, written = program.info, launch.analyses.memory.traffic, [*launch.writes]
    tangents = [launch.views[extra.source].buffer for extra in summary.extras if extra.role is Role.TANGENT]
    written += [tangent_of(view) for view in written if view.buffer in tangents]
    before = [untracked.dense(launch.device, view.buffer.scalar, view.shape, view.rank) for view in written]
    _copy_all(before, written)
    starts = [n for n, extra in enumerate(summary.extras) if extra.role is Role.COUNT]
    room = math.prod(launch.dim) * max(traffic[summary.extras[n].source] for n in starts)
    while True:
        extras = workspace.allocate(launch, summary.extras, min(room, MAX_EXTENT), tangent_of)
        launcher.launch(program, launch.dim, [*launch.views, *extras], launch.scalars, False)
        counts = [int(untracked.read(extras[n])) for n in starts]
        if max(counts) <= min(room, MAX_EXTENT):
            break
        _copy_all(written, before)
        if room >= MAX_EXTENT:
            raise MemoryError(f"{launch.name} makes too many atomic writes to list")
        room = 2 * max(counts)
    for n, count in zip(starts, counts, strict=True):
        target = launch.views[summary.extras[n].source]
        store_survivors(count, target, tangent_of(target), *extras[n + 1 : n + 4])


def _copy_all(targets: Sequence[View], sources: Sequence[View]) -> None:
    for target, source in zip(targets, sources, strict=True):
        tracked.copy(target, source)


def refuse_numpy_outputs(launch: KernelLaunch, receivers: Sequence[int]) -> None:
    """Raise if a launch writes a derivative into a bare NumPy argument, in either mode."""
    for position in receivers:
        buffer, interface = launch.views[position].buffer, launch.program.interface
        if buffer.borrowed and buffer.scalar.kind == "f":
            raise GradientError(
                f"this writes a value that carries a derivative into `{interface.names[position]}`, "
                "a NumPy array, where the derivative would be lost",
                interface.writes[position],
                "Pass a kg.Array (kg.asarray shares NumPy's memory), or write kg.detach(value).",
            )
