"""From a program and its arguments to a submitted `KernelLaunch`. `guards.shortcut` does the usual case."""

from collections.abc import Sequence
from typing import Any, cast

from kerngrad.jit import race_check, rng
from kerngrad.jit.aliasing import aliasing_of, placement_of
from kerngrad.jit.binding import AccessAnalyses, BoundLaunch
from kerngrad.jit.launch import KernelLaunch
from kerngrad.jit.monitoring import is_tainted, submit_monitored
from kerngrad.jit.program import Program
from kerngrad.protocol.requests import Detached, InOrder, KeyInMemory, MemorySummaryOf
from kerngrad.runtime import deferred, determinism, profiling, recorders, untracked
from kerngrad.runtime.devices import get_device
from kerngrad.runtime.graph import recording, refuse, unrecorded
from kerngrad.runtime.memory import Device, View
from kerngrad.runtime.monitor import blocks

_MOST_BOUND_LAUNCHES = 1024


def launch(
    program: Program[Any],
    dim: tuple[int, ...],
    views: Sequence[View],
    scalars: bytes,
    check_races: bool | None,
    is_detached: bool = False,
) -> None:
    """Check a launch, and submit it. Each scalar is an 8-byte word: see `SCALAR_WORDS`."""
    key, plain = program.classify(dim, views) if views else ((dim, get_device()), True)
    thread, placement = recorders.thread, None
    if not plain:  # Our own buffers are writable, and the elements of their views do not overlap.
        if uploaded := _with_values_uploaded(views):
            return launch(program, dim, uploaded, scalars, check_races, is_detached)
        _device_of(program, views)
        _check_writable(program, views)
        if placement := placement_of(views) or None:
            key += (placement,)
    if 0 in dim:
        _device_of(program, views)
        return
    for position in program.writes:
        if views[position].buffer.has_readers:
            deferred.before_change(views[position].buffer)
    if thread.base is not None and (check_races or program.interface.draws) and (graph := recording()):
        if check_races:
            refuse("the check of every launch that check_races=True asks for", "Leave that option out here.")
        if (draws := cast(rng.Draws, graph.feeds[rng.Draws])).moves_on():
            first_key, number = draws.next_key(_device_of(program, views))
            program, views, scalars = program.derive(KeyInMemory()), (*views, first_key), scalars + number
            return launch(program, dim, views, scalars, check_races, is_detached)
    if thread.block is not None and (not plain or thread.no_grad) and not is_detached:
        constant = tuple([n for n, view in enumerate(views) if recorders.is_constant(view.buffer)])
        if constant:
            if constant not in program.detached:
                program.detached[constant] = program.derive(Detached(constant))
            return launch(program.detached[constant], dim, views, scalars, check_races, True)
    bound = program.bound_launches.get(key) or _bind(program, key, dim, views, placement, check_races)
    if program.interface.draws:
        scalars += rng.next_key()
    if bound.may_need_order and determinism.wants_order() and bound.needs_order(views, scalars):
        racy = check_races is False and bound.may_conflict(views, scalars)
        program = program.derive(InOrder(bound.analyses.aliasing, racy))
        bound = program.bound_launches.get(key) or _bind(program, key, dim, views, placement, check_races)
    command = KernelLaunch(program, bound, views, scalars)
    if check_races or (bound.may_race and bound.may_race.of(views, scalars)):
        race_check.check(command, placement, thorough=bool(check_races))
    if profiling.running:
        with profiling.span(command.name, "forward", f"dim {dim}", bound.device):
            submit_monitored(command)
    elif (blocks.open and blocks.are_concerned(not plain)) or (not plain and is_tainted(views)):
        submit_monitored(command)
    elif (recorder := thread.block or thread.base) is None:  # `recorders.submit`, without the cost of a call
        command.execute()
    else:
        recorder.handle(command)


def with_program(launch: KernelLaunch, program: Program[Any]) -> KernelLaunch:
    """The launch, with the same arguments and random key, of a program that was derived from its own."""
    return unchecked(program, launch.dim, launch.views, launch.scalars)


def unchecked(
    program: Program[Any], dim: tuple[int, ...], views: Sequence[View], scalars: bytes
) -> KernelLaunch:
    """The command for a launch that takes the place of one which has been checked."""
    key, plain = program.classify(dim, views)
    if placement := None if plain else placement_of(views) or None:
        key += (placement,)
    bound = program.bound_launches.get(key) or _bind(program, key, dim, views, placement, False)
    return KernelLaunch(program, bound, views, scalars)


def _bind(
    program: Program[Any],
    key: tuple[object, ...],
    dim: tuple[int, ...],
    views: Sequence[View],
    placement: object,
    check_races: bool | None,
) -> BoundLaunch:
    device, aliasing = _device_of(program, views), aliasing_of(views) if placement else None
    if (analyses := program.analyses.get(aliasing)) is None:
        memory = program.get(MemorySummaryOf(aliasing))
        analyses = program.analyses[aliasing] = AccessAnalyses(memory, aliasing, check_races is None)
    if len(program.bound_launches) >= _MOST_BOUND_LAUNCHES:
        program.bound_launches.clear()
    bound = program.bound_launches[key] = BoundLaunch(analyses, device, dim, views, placement)
    return bound


def _with_values_uploaded(views: Sequence[View]) -> tuple[View, ...] | None:
    """The views, with the matrices passed by value moved to the launch's device. None if they are there."""
    if not (values := [view for view in views if view.buffer.by_value]):
        return None
    device = next((view.buffer.device for view in views if not view.buffer.by_value), None) or get_device()
    if values[0].buffer.device is device:
        return None
    with unrecorded():  # A graph keeps them as constants, as it does scalars.
        copies = {view: untracked.dense(device, view.buffer.scalar, view.shape, view.rank) for view in values}
        for view, copy in copies.items():
            untracked.copy(copy, view)
    return tuple([copies.get(view, view) for view in views])


def _device_of(program: Program[Any], views: Sequence[View]) -> Device:
    device = views[0].buffer.device if views else get_device()
    for view in views:
        if view.buffer.device is not device:
            first, second = (program.interface.names[views.index(each)] for each in (views[0], view))
            raise ValueError(
                f"`{second}` is on {view.buffer.device.name}, but `{first}` is on {device.name}. The"
                " arrays of a launch must be on one device: move one with to(), or make it with"
                " kg.array()."
            )
    return device


def _check_writable(program: Program[Any], views: Sequence[View]) -> None:
    for position in program.writes:
        view, name = views[position], program.interface.names[position]
        if view.layout.overlapping:
            raise ValueError(f"the kernel writes `{name}`, whose own elements overlap; pass a copy")
        if not view.buffer.writable:
            raise ValueError(f"the kernel writes `{name}`, which is read-only; pass a copy")
