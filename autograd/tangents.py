"""Forward mode's recorder. It turns each launch and host write into ones that also update tangents.

Those are ordinary launches and writes, so a tape beneath the recorder can differentiate them again.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.autograd.recorder import TapeRecorder, refuse_numpy_outputs
from kerngrad.autograd.residuals import owner_table
from kerngrad.jit.launch import Launch
from kerngrad.language import types
from kerngrad.protocol.summaries import Tangent
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import MAX_EXTENT, Buffer, View
from kerngrad.runtime.monitor import Monitor

_ZERO = np.zeros((), np.float32)


class Tangents:
    """The tangents of one block of forward mode.

    Args:
        inner: the tape that records what this does, if any.
        inherits: whether the duals that earlier blocks left count.
    """

    def __init__(self, inner: TapeRecorder | None = None, inherits: bool = False) -> None:
        self.inner = inner
        self.monitor = Monitor()
        self.duals: weakref.WeakKeyDictionary[Buffer, Buffer | None] = weakref.WeakKeyDictionary()
        """None for a buffer of integers that may hold the bits of floats with tangents."""
        self._inherits = inherits
        self._unused: dict[Buffer, list[tuple[View, View]]] = {}
        """The parameters that nothing has read yet, each with its seed."""
        self._cleared: set[int] = set()
        """The ids of the buffers that have been filled with constants since their tangent was last used."""

    def carries(self, buffer: Buffer) -> bool:
        return self._has_dual(buffer) or buffer in self.monitor.lost

    def is_live(self, buffer: Buffer) -> bool:
        return buffer in self.monitor.lost or (self._has_dual(buffer) and id(buffer) not in self._cleared)

    def _has_dual(self, buffer: Buffer) -> bool:
        if self._inherits and buffer.dual is not None and buffer not in self.duals:
            self.duals[buffer] = buffer.dual
        return buffer in self.duals

    def dual(self, buffer: Buffer) -> Buffer | None:
        self._cleared.discard(id(buffer))
        return self.duals[buffer] if self._has_dual(buffer) else None

    def of(self, view: View) -> View:
        """The tangent of a view of floats, which is allocated if it has none."""
        if not self._has_dual(view.buffer):
            self.duals[view.buffer] = view.buffer.zeros()
        self._cleared.discard(id(view.buffer))
        dual = self.duals[view.buffer]
        assert dual is not None
        return view.on(dual)

    def seed(self, view: View, seed: View) -> None:
        """Gives a parameter its tangent. Nothing may write to `seed` afterwards."""
        self.monitor.expect(view.buffer)
        self._unused.setdefault(view.buffer, []).append((view, seed))
        with recorders.recorded_by(self.inner):
            recorders.copy(self.of(view), seed)

    def cut(self, buffer: Buffer) -> None:
        self.monitor.lost.pop(buffer, None)
        if self._has_dual(buffer):
            del self.duals[buffer]
            buffer.dual = None if self._inherits else buffer.dual

    def born(self, view: View) -> None:
        """Nothing to do: a tangent is allocated when something is written to it."""

    def write(self, view: View, data: NDArray[Any]) -> None:
        if self.inner:
            self.inner.write(view, data)
        self._constants(view)

    def _constants(self, view: View) -> None:
        if view.buffer.scalar.kind != "f":
            if view.is_whole():
                self.cut(view.buffer)
        elif self._has_dual(view.buffer):
            with recorders.recorded_by(self.inner):
                recorders.write(self.of(view), _ZERO)
                if view.is_whole():
                    self._cleared.add(id(view.buffer))
                for parameter, seed in self._unused.get(view.buffer, ()):
                    if _covers(view, parameter):  # This sets the parameter's value.
                        recorders.copy(self.of(parameter), seed)

    def copy(self, dst: View, src: View) -> None:
        if self.inner:
            self.inner.copy(dst, src)
        self._unused.pop(src.buffer, None)
        if not (self._has_dual(src.buffer) and recorders.carries_over(dst, src)):
            self._constants(dst)
        elif dst.buffer.scalar.kind != "f":
            self.duals[dst.buffer] = None
        else:
            self._unused.pop(dst.buffer, None)
            with recorders.recorded_by(self.inner):
                recorders.copy(self.of(dst), self.of(src))

    def launch(self, launch: Launch) -> None:
        views = launch.views
        active = tuple([n for n, view in enumerate(views) if self._has_dual(view.buffer)])
        for view in views if self._unused else ():
            self._unused.pop(view.buffer, None)
        if not active:
            return self.inner.launch(launch) if self.inner else launch.run()
        order = 2 if self.inner else 1
        program = launch.program.derived("tangent", launch.plan.aliasing, active, launch.distinct(), order)
        summary: Tangent = program.about
        refuse_numpy_outputs(launch, summary.receivers)
        for n in summary.receivers:
            if views[n].buffer.scalar.kind != "f":
                self.duals[views[n].buffer] = None
        with recorders.recorded_by(self.inner):
            if any(extra.role == "count" for extra in summary.extras):
                self._launch_with_lists(launch, program, summary)
            else:
                program.launch(launch.dim, [*views, *self._extras(launch, summary, 0)], launch.scalars, False)

    def _extras(self, launch: Launch, summary: Tangent, room: int) -> list[View]:
        views, owners = [], dict[Buffer, Buffer]()
        for extra in summary.extras:
            view, role, layout = launch.views[extra.source], extra.role, extra.layout
            if role == "tangent":
                views.append(self.of(view))
            elif role == "owner":
                if view.buffer not in owners:
                    owners[view.buffer] = owner_table(launch, extra)
                views.append(view.on(owners[view.buffer]))
            else:
                shape = tuple(extent or room for extent in layout.shape)
                scalar = types.SCALARS[layout.scalar]
                views.append(launch.device.dense(scalar, shape, min(len(shape), 1), zero=role == "count"))
        return views

    def _launch_with_lists(self, launch: Launch, program: Any, summary: Tangent) -> None:
        """For a kernel with float atomics that overwrite. If a list overflows, it is run again."""
        from kerngrad.autograd.sparse_undo import store_survivors

        device, traffic = launch.device, launch.plan.survey.traffic
        written = [launch.region(launch.plan.writes, n) for n in launch.plan.writes.arrays]
        tangents = [launch.views[extra.source].buffer for extra in summary.extras if extra.role == "tangent"]
        written += [self.of(view) for view in written if view.buffer in tangents]
        before = [device.dense(view.buffer.scalar, view.shape, view.rank) for view in written]
        _copy_all(before, written)
        starts = [n for n, extra in enumerate(summary.extras) if extra.role == "count"]
        room = math.prod(launch.dim) * max(traffic[summary.extras[n].source] for n in starts)
        while True:
            extras = self._extras(launch, summary, min(room, MAX_EXTENT))
            program.launch(launch.dim, [*launch.views, *extras], launch.scalars, False)
            counts = [int(device.read(extras[n])) for n in starts]
            if max(counts) <= min(room, MAX_EXTENT):
                break
            _copy_all(written, before)
            if room >= MAX_EXTENT:
                raise MemoryError(f"{launch.name} makes too many atomic writes to list")
            room = 2 * max(counts)
        for n, count in zip(starts, counts, strict=True):
            target = launch.views[summary.extras[n].source]
            store_survivors(count, target, self.of(target), *extras[n + 1 : n + 4])


def _covers(view: View, part: View) -> bool:
    around = view.nbytes == view.stop - view.start and view.start <= part.start and part.stop <= view.stop
    return around or view.is_whole() or view.same_elements(part)


def _copy_all(targets: Sequence[View], sources: Sequence[View]) -> None:
    for target, source in zip(targets, sources, strict=True):
        recorders.copy(target, source)
