"""Submits a launch that the open blocks' monitors must be told of, or that takes a tainted array."""

from collections.abc import Sequence

from kerngrad.jit.analysis.intervals import Regions
from kerngrad.jit.launch import KernelLaunch
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import MemoryUse, blocks


def submit_monitored(launch: KernelLaunch) -> None:
    """Submit a launch, and do all that monitors and taint need before and after it."""
    thread = recorders.thread
    if thread.opaque_call is not None or thread.no_grad or not is_tainted(launch.views):
        return _submit(launch)
    taint = next(view.buffer.taint for view in launch.views if view.buffer.taint is not None)
    with taint.propagating(launch):
        _submit(launch)


def is_tainted(views: Sequence[View]) -> bool:
    """Whether an opaque function has left a derivative in any of the views' buffers."""
    for view in views:  # noqa: SIM110  A generator would slow each launch on NumPy data.
        if view.buffer.taint is not None:
            return True
    return False


def _submit(launch: KernelLaunch) -> None:
    analyses, block, call = launch.analyses, recorders.thread.block, recorders.thread.opaque_call
    if call is not None and call.handles_alone(launch):
        return recorders.submit(launch)
    if block is not None and not blocks.alert and _only_reads_constants(launch):
        return block.handle(launch)

    def receivers(sources: set[Buffer]) -> list[Buffer]:
        active = tuple([n for n, view in enumerate(launch.views) if view.buffer in sources])
        return [launch.views[n].buffer for n in launch.receivers(active)]

    for recorder in recorders.block_recorders():
        if recorder.monitor.lost:
            recorder.recover(launch)
    reads = [view for view in _accessed(launch, analyses.reads) if not recorders.is_constant(view.buffer)]
    with tracked.monitored(MemoryUse(reads, _accessed(launch, analyses.writes), receivers, command=launch)):
        recorders.submit(launch)


def _only_reads_constants(launch: KernelLaunch) -> bool:
    """Whether the launch only reads constants from shared memory, as most that take NumPy data do."""
    if blocks.may_share_a_derivative():
        return False
    for position, view in enumerate(launch.views):
        if view.buffer.foreign and (position in launch.bound.written or blocks.exposed_under(view)):
            return False
    return True


def _accessed(launch: KernelLaunch, accesses: Regions) -> list[View]:
    """The views that some accesses reach. Shared memory is compared and copied, so it is cut to a region."""
    views = launch.views
    return [launch.region(accesses, n) if views[n].buffer.foreign else views[n] for n in accesses.arrays]
