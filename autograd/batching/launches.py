"""Turns the launch of one slice into the launch of a batch, which is that of an ordinary kernel."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

from kerngrad.jit.analysis.assumptions import NARROW, WORTH_A_VERSION, is_narrow
from kerngrad.jit.binding import AccessAnalyses, BoundLaunch
from kerngrad.jit.launch import KernelLaunch
from kerngrad.jit.program import Program
from kerngrad.jit.variants import collapsed
from kerngrad.language.errors import CompileError
from kerngrad.protocol.requests import BatchAxis, Batched, MemorySummaryOf
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import MAX_EXTENT, View

_MOST_THREADS = 2**62
_LANES = 16
"""A usual width of the CPU's groups of threads."""
_WORTH_STRIDES = 1.3
"""How many times as many lanes must be busy to pay for gathers and scatters."""

_with_keys: weakref.WeakSet[Program[Any]] = weakref.WeakSet()
"""The batched programs whose scalars end with a random key, which an enclosing batch must vary too."""


class StackedProgram(Program[Any]):
    """A program that works on a stack of problems already, and so may need no further axis for a batch."""

    def restacked(self, views: Sequence[View], size: int) -> KernelLaunch | None:
        """The launch on the stacks of all slices as one, if there is one. See `over_batch` for `views`."""
        raise NotImplementedError


def over_batch(launch: KernelLaunch, views: Sequence[View], size: int, seed_step: int) -> KernelLaunch | None:
    """The launch that does for `size` slices what `launch` does for one, or None if there is no such launch.

    `views` are the launch's own where all slices share them, and otherwise have one more axis.
    """
    if isinstance(launch.program, StackedProgram) and (restacked := launch.program.restacked(views, size)):
        return restacked
    cache, key = launch.bound.autograd_cache, (Batched, size, seed_step, *[view.geometry for view in views])
    if (found := cache.get(key)) is None:
        found = cache[key] = _bind(launch, views, size, seed_step) or ()
    return KernelLaunch(found[0], found[1], views, launch.scalars) if found else None


def _bind(
    launch: KernelLaunch, views: Sequence[View], size: int, seed_step: int
) -> tuple[Program[None], BoundLaunch] | None:
    axis, dim = _batch_axis(launch, size)
    if collapsed(dim)[0] > MAX_EXTENT or math.prod(dim) >= _MOST_THREADS:
        return None
    has_key = launch.program.interface.draws or launch.program in _with_keys
    if seed_step and not has_key:  # The kernel derives from one that draws, as for a sparse grid.
        return None
    arrays = tuple(n for n, view in enumerate(views) if view.rank > launch.views[n].rank)
    packed = tuple(n for n in arrays if views[n].rank == 1 and views[n].strides[0] == launch.views[n].nbytes)
    # Batches of views that lie apart interleave, but they share no more memory than their slices do.
    aliasing = launch.analyses.aliasing
    try:
        program = launch.program.derive(Batched(aliasing, arrays, packed, axis, seed_step))
    except CompileError:
        return None
    if has_key:
        _with_keys.add(program)
    if (analyses := program.analyses.get(aliasing)) is None:
        analyses = program.analyses[aliasing] = AccessAnalyses(
            program.get(MemorySummaryOf(aliasing)), aliasing
        )
    return program, BoundLaunch(analyses, launch.device, dim, views, None)


def _batch_axis(launch: KernelLaunch, size: int) -> tuple[BatchAxis, tuple[int, ...]]:
    """Where the batch goes among a launch's axes, and the new `dim`.

    The CPU's lanes lie along the last axis, so the batch goes there if it keeps more of them busy. Its
    accesses are then strided, which a large launch can afford only if nothing else would fill its lanes.
    """
    dim = launch.dim
    if dim == (1,):
        return BatchAxis.ONLY, (size,)
    if launch.device is CPU and _occupancy(size) >= _WORTH_STRIDES * _occupancy(dim[-1]):
        is_small = size * math.prod(dim) < WORTH_A_VERSION
        if is_small or (dim[-1] <= NARROW and not is_narrow((size, *dim))):
            return BatchAxis.LAST, (*dim, size)
    return BatchAxis.FIRST, (size, *dim)


def _occupancy(row: int) -> float:
    """The share of lanes that a row of so many threads keeps busy."""
    return row / (-(-row // _LANES) * _LANES)
