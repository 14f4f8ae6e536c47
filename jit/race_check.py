"""Refuses a launch whose threads race: by a proof if there is one, and otherwise by an instrumented run.

That run is a kernel of its own (see the pass `mark-accesses`). It runs on the CPU, one thread after another,
and writes only tables of host data. It is a check and no part of the program, so no recorder sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.jit.analysis.races import HINT, Race, race_access
from kerngrad.jit.analysis.sampling import every_thread, sample_threads
from kerngrad.jit.launch import KernelLaunch
from kerngrad.language import types
from kerngrad.language.errors import CompileError, GradientError, KernelError
from kerngrad.protocol.index_expr import CONFLICTS, OBSERVATION, SITE_BITS, State
from kerngrad.protocol.requests import ActivitySummaryOf, RaceInstrumented
from kerngrad.protocol.summaries import RaceCheckSummary
from kerngrad.runtime import recorders
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import Buffer, View

_MOST_STOPS = 256
"""An instrumented run ends once so many threads have stopped early, since each takes a return to Python."""
_MOST_ATTEMPTS = 4
"""The most instrumented runs to make while they are inconclusive: their threads fail, or access nothing."""
_OPT_OUT_HINT = f"{HINT} If any order will do, say so with @kg.kernel(check_races=False)."


class _Limits(NamedTuple):
    """The limits on the time and the memory of an instrumented run."""

    budget: int
    """The ops that all threads together may run."""
    allowance: int
    """The ops that one thread may run, at the least."""
    rows: int
    """The greatest size of the table of marks."""


_SAMPLED, _THOROUGH = _Limits(1 << 28, 1 << 23, 1 << 20), _Limits(1 << 62, 1 << 34, 1 << 30)


def check(launch: KernelLaunch, placement: object, thorough: bool) -> None:
    """Raise if a launch races. Unless `thorough`, only a program's first launch gets an instrumented run."""
    analyses, views, names = launch.analyses, launch.views, launch.program.interface.names
    if analyses.prover and (
        proof := analyses.prover.at(launch.dim, views, placement).of(views, launch.scalars)
    ):
        raise CompileError(*proof.describe(names))
    if any(recorder.skips_launches for recorder in recorders.block_recorders()):
        return  # Made-up data must not stand in for the first launch.
    if thorough or (analyses.filter and (analyses.raced or analyses.instrumented_runs < _MOST_ATTEMPTS)):
        summary = analyses.memory.race_check
        if summary.sites and (batch := recorders.thread.batch) is not None:
            if thorough:
                batch.unbatch_all()
            launch = launch.on([batch.first_slice(view) for view in views])
        races, inconclusive = _run_instrumented(launch, summary, thorough) if summary.sites else ([], False)
        for race, site in races:
            if thorough or (race.writer.kind, race.other.kind) != OBSERVATION:
                analyses.raced = True
                raise KernelError(*race.describe(names, HINT if thorough else _OPT_OUT_HINT))
            if site in summary.active_loads:
                analyses.observation = race
        analyses.instrumented_runs = analyses.instrumented_runs + 1 if inconclusive else _MOST_ATTEMPTS
    if analyses.observation:
        _refuse_derivative(launch.on(views), analyses.observation)
    elif not analyses.raced and analyses.instrumented_runs >= _MOST_ATTEMPTS:
        analyses.filter = None
        launch.bound.choose_race_test(views, placement)


def _refuse_derivative(launch: KernelLaunch, observation: Race) -> None:
    """Raise if a derivative would pass through a load of what another thread's atomic left.

    Such a load is allowed, but has no derivative that we could give.
    """
    blocks, views, writer = list(recorders.block_recorders()), launch.views, observation.writer.array
    if recorders.thread.no_grad:
        return
    active = tuple(n for n, view in enumerate(views) if any(each.is_live(view.buffer) for each in blocks))
    if active and (
        writer in active
        or writer in launch.program.get(ActivitySummaryOf(launch.analyses.aliasing, active, ())).receivers
    ):
        message, frames, hint = observation.describe(
            launch.program.interface.names,
            "Read the result in a later launch, or treat what is read as a constant with kg.detach(...).",
        )
        raise GradientError(
            f"a derivative would depend on the order of threads, since {message}", frames, hint
        )


def _run_instrumented(
    launch: KernelLaunch, summary: RaceCheckSummary, thorough: bool
) -> tuple[list[tuple[Race, int]], bool]:
    """Make the instrumented run of a launch, with a larger table of marks each time that it fills up.

    Returns the races, each with the site number of its second access, and whether the run was inconclusive.
    """
    code, dim = launch.program.executable(CPU, RaceInstrumented(launch.analyses.aliasing)), launch.dim
    threads, limits = (every_thread(dim), _THOROUGH) if thorough else (sample_threads(dim), _SAMPLED)
    views = [_on_host(view, n in summary.needed) for n, view in enumerate(launch.views)]
    rows = min(1 << (8 * len(threads)).bit_length(), _SAMPLED.rows)
    while True:
        counts = State.DIM + len(dim), len(threads), len(views), rows, len(summary.sites)
        shapes = [
            (count, extra.layout.shape[1] or 0) for count, extra in zip(counts, code.extras, strict=True)
        ]
        state, sample, addresses, _, conflicts = tables = [np.zeros(shape, np.int64) for shape in shapes]
        arguments = [*views, *(CPU.wrap(table, types.i64, 1) for table in tables)]
        call = code.bind((1,), arguments, launch.scalars)
        state, sample[:, :-1] = state[:, 0], threads
        state[State.DIM :], state[State.ROOM], state[State.BUDGET] = dim, rows // 2, limits.budget
        state[State.ALLOWANCE] = max(limits.allowance, limits.budget // len(threads) * (not thorough))
        for row, view in zip(addresses, launch.views, strict=True):
            row[: 1 + len(view.strides)] = view.buffer.address + view.offset, *view.strides
        failed = False
        for _ in range(_MOST_STOPS):
            try:
                call(arguments, launch.scalars, None)
                break
            except KernelError:
                if state[State.ROOM] < 0:
                    break
                failed = failed or min(state[State.FUEL], state[State.PATIENCE]) >= 0
        if state[State.ROOM] >= 0 or rows >= limits.rows:
            return _races(summary, threads, conflicts), failed or state[State.ROOM] == rows // 2
        rows = min(8 * rows, limits.rows)


def _on_host(view: View, needed: bool) -> View:
    """The view, or what stands for it on the CPU. One that is not `needed` has only its shape there."""
    buffer = view.buffer
    if buffer.device is CPU:
        return view
    if not needed or view.start == view.stop:
        return view.on(Buffer(CPU, buffer.scalar, buffer.address, 0, None, buffer.padded))
    copy = CPU.wrap(buffer.device.read(buffer.flat(view.start, view.stop)), buffer.scalar, 1).buffer
    return View(copy, view.offset - view.start, view.shape, view.strides, view.rank)


def _races(
    summary: RaceCheckSummary, threads: NDArray[Any], conflicts: NDArray[Any]
) -> list[tuple[Race, int]]:
    """Decode the pairs of marks in `conflicts` to races and their second sites, the gravest kind first."""
    found, marks = [], conflicts.reshape(-1, 2)
    pairs: Sequence[list[int]] = marks[marks[:, 0] != 0].tolist()
    for kinds in (*CONFLICTS, OBSERVATION):
        for pair in (ordered for each in pairs for ordered in (each, each[::-1])):
            sites = [mark % 2**SITE_BITS for mark in pair]
            if tuple(summary.sites[site].kind for site in sites) == kinds:
                sides = zip(sites, ((mark >> SITE_BITS) - 1 for mark in pair), strict=True)
                found.append((Race(*(race_access(summary.sites[s], threads[n]) for s, n in sides)), sites[1]))
    return found
