"""Shows a launch to the monitors of the open blocks (`runtime/monitor.py`), and to `leftovers.py`."""

from __future__ import annotations

from collections.abc import Sequence

from kerngrad.jit.analysis.intervals import Regions
from kerngrad.jit.launch import Launch
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import MemoryUse, Monitor, blocks


def run_monitored(launch: Launch) -> None:
    """Make a launch, on the thread's recorder if it has one."""
    if recorders.thread.enclosure is not None or recorders.thread.no_grad or has_no_leftover(launch.views):
        return _run(launch)
    from kerngrad.autograd.taint import passed_on

    with passed_on(launch):
        _run(launch)


def has_no_leftover(views: Sequence[View]) -> bool:
    for view in views:  # noqa: SIM110  A generator would slow each launch on NumPy data.
        if view.buffer.leftover is not None:
            return False
    return True


def _run(launch: Launch) -> None:
    plan, recorder = launch.plan, recorders.thread.recorder
    if (enclosure := recorders.thread.enclosure) is not None and enclosure.handles_alone(launch):
        launch.run() if recorder is None else recorder.launch(launch)
        return
    if recorder is not None and not blocks.alert and _only_reads_constants(launch):
        recorder.launch(launch)
        return

    def receivers(sources: set[Buffer]) -> list[Buffer]:
        active = tuple([n for n, view in enumerate(launch.views) if view.buffer in sources])
        return [launch.views[n].buffer for n in launch.receivers(active)]

    if recorder is not None and recorder.monitor.lost:
        _recover(launch, recorder.monitor)
    reads = [view for view in _touched(launch, plan.reads) if not recorders.is_constant(view.buffer)]
    with recorders.monitored(MemoryUse(reads, _touched(launch, plan.writes), receivers, launch=launch)):
        launch.run() if recorder is None else recorder.launch(launch)


def _recover(launch: Launch, monitor: Monitor) -> None:
    """A lost buffer is found again if the launch overwrites all of it, as it does scratch space."""
    from kerngrad.autograd.taint import Marks, follow, window

    for position in launch.setting.written:
        buffer = launch.views[position].buffer
        if buffer in monitor.lost and buffer.scalar.kind == "f":
            marks = Marks.on_all_of(buffer)
            if not follow(launch, {buffer: marks}) and not marks.meets(window(buffer.whole())):
                del monitor.lost[buffer]


def _only_reads_constants(launch: Launch) -> bool:
    """Whether the launch uses shared memory in no other way, as most that take NumPy data do."""
    if blocks.may_share_a_derivative():
        return False
    for position, view in enumerate(launch.views):
        if view.buffer.foreign and (position in launch.setting.written or blocks.exposed_under(view)):
            return False
    return True


def _touched(launch: Launch, accesses: Regions) -> list[View]:
    """Shared memory is compared and copied, so of that it gives only the part that the launch can reach."""
    views = launch.views
    return [launch.region(accesses, n) if views[n].buffer.foreign else views[n] for n in accesses.arrays]
