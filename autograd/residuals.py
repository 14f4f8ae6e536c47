"""Running a launch whose adjoint needs more than memory: a log, and the winners of collisions."""

import math

import numpy as np

from kerngrad.autograd.undo import span_copy
from kerngrad.jit.analysis.assumptions import Variant
from kerngrad.jit.launch import Launch
from kerngrad.language import types
from kerngrad.protocol.code import ExtraArray, Role
from kerngrad.protocol.reports import ResidualsFull
from kerngrad.runtime.executable import ErrorSink
from kerngrad.runtime.memory import MAX_EXTENT, Buffer, View

_GROWTH = 4
_BYTES_PER_FAULT = 1 << 15
"""About how many can be zeroed in the time that a new page takes."""


def run_logged(launch: Launch, code: Variant, sink: ErrorSink) -> list[View]:
    """Run the recording variant, and give the extra arrays that its adjoint takes."""
    extras, device = code.extras, launch.device
    launch.announce_writes(sink)
    pages = next((extra for extra in extras if extra.role == "pages"), None)
    room = pages and device.reserve(types.u32, MAX_EXTENT * _page_bytes(pages))
    try:
        if pages and room is None:
            views = _run_until_it_fits(launch, code, sink, _page_bytes(pages))
        else:
            views = _run(launch, code, sink, room)
    except ResidualsFull:
        raise MemoryError(f"there is no room for the log of {launch.name}") from None
    by_role = {extra.role: view for extra, view in zip(extras, views, strict=True)}
    kept = []
    for extra, view in zip(extras, views, strict=True):
        if extra.role == "pages":
            used = int(device.read(by_role[Role.PAGE_COUNT]))
            view = _dense(launch, extra, (used,))
            device.copy_bytes(view.buffer, 0, by_role[Role.PAGES].buffer, 0, view.buffer.nbytes)
        elif extra.role == "final":
            view = span_copy(launch.views[extra.source])
        elif extra.role == "owner":  # The log has what the adjoint needs of it.
            view = launch.views[extra.source]
        kept.append(view)
    return kept


def _run(launch: Launch, code: Variant, sink: ErrorSink, room: Buffer | None) -> list[View]:
    owners: dict[Buffer, Buffer] = {}
    views = [_allocate(launch, extra, owners, room) for extra in code.extras]
    code.run(launch.dim, [*launch.views, *views], launch.scalars, sink)
    return views


def _run_until_it_fits(launch: Launch, code: Variant, sink: ErrorSink, page: int) -> list[View]:
    """Where unused room costs memory, guess. If the guess is short, undo the launch and try more."""
    written = [launch.region(launch.plan.writes, position) for position in launch.plan.writes.arrays]
    before = [launch.device.dense_copy(view) for view in written]
    while True:
        count = min(math.prod(launch.dim) * code.pages_per_thread, MAX_EXTENT)
        try:
            room = launch.device.allocate(types.u32, count * page, False)
            return _run(launch, code, sink, room)
        except (ResidualsFull, MemoryError) as error:
            for view, copy in zip(written, before, strict=True):
                launch.device.copy(view, copy)
            if isinstance(error, MemoryError) or count == MAX_EXTENT:
                code.pages_per_thread = Variant.pages_per_thread
                raise
        code.pages_per_thread *= _GROWTH


def _page_bytes(pages: ExtraArray) -> int:
    return pages.layout.strides[0] or 0


def _allocate(launch: Launch, extra: ExtraArray, owners: dict[Buffer, Buffer], room: Buffer | None) -> View:
    device, threads = launch.device, math.prod(launch.dim)
    if extra.role == "slot":
        return _dense(launch, extra, launch.dim)
    if extra.role == "page_count":
        count = _dense(launch, extra, ())
        device.write(count, np.array(threads))  # Each thread starts on a page of its own.
        return count
    if extra.role == "pages":
        page = _page_bytes(extra)
        if room is None or room.nbytes < threads * page:
            raise ResidualsFull
        return View(room, 0, (room.nbytes // page, page // 4), (page, 4), 1)
    source = launch.views[extra.source]
    if extra.role == "final":  # Only the adjoint reads it.
        return source
    if source.buffer not in owners:
        owners[source.buffer] = owner_table(launch, extra)
    return source.on(owners[source.buffer])


def owner_table(launch: Launch, extra: ExtraArray) -> Buffer:
    """Zeros in which threads claim elements. For a few claims, only the pages that they touch are made."""
    buffer, scalar = launch.views[extra.source].buffer, types.SCALARS[extra.layout.scalar]
    claims = math.prod(launch.dim) * launch.plan.survey.traffic.get(extra.source, 1)
    table = (
        launch.device.reserve(scalar, buffer.nbytes) if claims * _BYTES_PER_FAULT < buffer.nbytes else None
    )
    return table if table and table.nbytes == buffer.nbytes else buffer.zeros(scalar)


def _dense(launch: Launch, extra: ExtraArray, outer: tuple[int, ...]) -> View:
    shape = outer + tuple(n for n in extra.layout.shape if n)
    return launch.device.dense(types.SCALARS[extra.layout.scalar], shape, len(outer))
