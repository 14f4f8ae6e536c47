"""Forward mode's recorder. It rewrites each command into commands that also update tangents.

Those are ordinary launches, fills and copies, so the blocks around this one can differentiate them again.
"""

from __future__ import annotations

import weakref

import numpy as np

from kerngrad.autograd.duals import InnerDuals
from kerngrad.autograd.nodes import HostCall
from kerngrad.autograd.taint import recover_lost
from kerngrad.autograd.tangents import launch_with_tangents
from kerngrad.jit.launch import KernelLaunch
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.commands import Alloc, Command, Copy, Fill
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.recorders import BlockRecorder

_ZERO = np.zeros((), np.float32)


class TangentRecorder(BlockRecorder):
    """The recorder of one block of forward mode, which holds the tangent of each buffer.

    Args:
        outer: the block that records what this does, if any.
        inherits: whether the duals that earlier blocks left count.
        is_private: whether no array will refer to a tangent, which may then be freed with its value.

    Attributes:
        inner_duals: what the last block of forward mode inside this one left, which `dual` shows first.
        replaces_vjp: whether its tangents stand for a gradient that is to be differentiated. A jvp rule is
            then refused unless it is the transpose of its vjp rule.
    """

    differentiates = True
    replaces_vjp = False

    def __init__(
        self, outer: BlockRecorder | None = None, inherits: bool = False, is_private: bool = False
    ) -> None:
        super().__init__(outer)
        self.duals: weakref.WeakKeyDictionary[Buffer, Buffer | None] = weakref.WeakKeyDictionary()
        """Each buffer's tangent. It is None for integers that may hold the bits of floats with tangents."""
        self._inherits, self._is_private = inherits, is_private
        self.tangent_order = 2 if outer and any(each.differentiates for each in outer.chain()) else 1
        self.inner_duals: InnerDuals | None = None
        self.written: weakref.WeakSet[Buffer] | None = None
        """The buffers that the block has written, if an outer block of forward mode has to know."""
        self._unused: dict[Buffer, list[tuple[View, View]]] = {}
        """The parameters that nothing has read yet, each with its seed."""
        self._cleared: set[int] = set()
        """The ids of the buffers that have been filled with constants since their tangent was last used."""

    # Which buffers have tangents

    def carries(self, buffer: Buffer) -> bool:
        return self._has_dual(buffer) or buffer in self.monitor.lost

    def is_live(self, buffer: Buffer) -> bool:
        return buffer in self.monitor.lost or (self._has_dual(buffer) and id(buffer) not in self._cleared)

    def _has_dual(self, buffer: Buffer) -> bool:
        if self._inherits and buffer.dual is not None and buffer not in self.duals:
            self.duals[buffer] = buffer.dual
        return buffer in self.duals

    def dual(self, view: View) -> Buffer | None:
        if self.inner_duals is not None and self.inner_duals.has(view.buffer):
            return self.inner_duals.dual(view.buffer)
        self.monitor.check(view)
        self._cleared.discard(id(view.buffer))
        return self.duals[view.buffer] if self._has_dual(view.buffer) else None

    def tangent(self, view: View) -> View:
        """The tangent of a view of floats, which is allocated if it has none."""
        if not self._has_dual(view.buffer):
            with recorders.recorded_by(self.outer):
                zeros = self.duals[view.buffer] = tracked.allocate_like(view.buffer, zero=True)
            zeros.user = view.buffer.user if self._is_private else None
        self._cleared.discard(id(view.buffer))
        dual = self.duals[view.buffer]
        assert dual is not None
        return view.on(dual)

    def seed(self, view: View, seed: View) -> None:
        """Give a parameter its tangent. Nothing may write to `seed` afterwards."""
        self.monitor.expect(view.buffer)
        self._unused.setdefault(view.buffer, []).append((view, seed))
        with recorders.recorded_by(self.outer):
            tracked.copy(self.tangent(view), seed)

    def cut(self, buffer: Buffer) -> None:
        self.monitor.lost.pop(buffer, None)
        if self._has_dual(buffer):
            del self.duals[buffer]
            buffer.dual = None if self._inherits else buffer.dual

    def recover(self, launch: Command) -> None:
        recover_lost(launch, self.monitor)

    # Commands

    def handle(self, command: Command) -> None:
        if self.written is not None:
            self.written.update([view.buffer for view in command.writes])
        if isinstance(command, KernelLaunch):
            self._launch(command)
        elif isinstance(command, Fill):
            self.pass_on(command)
            self._zero_tangents(command.target)
        elif isinstance(command, Copy):
            self.pass_on(command)
            self._copy_tangents(command.target, command.source)
        elif isinstance(command, HostCall):
            with recorders.recorded_by(self.outer):
                command.push_tangents(self.tangent)
        elif isinstance(command, Alloc):
            self.pass_on(command)  # A tangent is allocated when something is written to it.
        else:
            raise NotImplementedError(f"forward mode has no rule for the command {type(command).__name__}")

    def _launch(self, launch: KernelLaunch) -> None:
        views = launch.views
        active = tuple([n for n, view in enumerate(views) if self._has_dual(view.buffer)])
        for view in views if self._unused else ():
            self._unused.pop(view.buffer, None)
        if not active:
            return self.pass_on(launch)
        with recorders.recorded_by(self.outer):
            receivers = launch_with_tangents(
                launch, active, self.tangent, self.tangent_order, self.replaces_vjp
            )
        for n in receivers:
            if views[n].buffer.scalar.kind != "f":
                self.duals[views[n].buffer] = None

    def _zero_tangents(self, view: View) -> None:
        """Update the tangent of a view that has been filled with constants."""
        if view.buffer.scalar.kind != "f":
            if view.is_whole():
                self.cut(view.buffer)
        elif self._has_dual(view.buffer):
            with recorders.recorded_by(self.outer):
                tracked.fill(self.tangent(view), _ZERO)
                if view.is_whole():
                    self._cleared.add(id(view.buffer))
                for parameter, seed in self._unused.get(view.buffer, ()):
                    if _covers(view, parameter):  # This sets the parameter's value.
                        tracked.copy(self.tangent(parameter), seed)

    def _copy_tangents(self, target: View, source: View) -> None:
        """Update the tangent of a view that has been copied to."""
        self._unused.pop(source.buffer, None)
        if not (self._has_dual(source.buffer) and tracked.carries_over(target, source)):
            self._zero_tangents(target)
        elif target.buffer.scalar.kind != "f":
            self.duals[target.buffer] = None
        else:
            self._unused.pop(target.buffer, None)
            with recorders.recorded_by(self.outer):
                tracked.copy(self.tangent(target), self.tangent(source))


def _covers(view: View, part: View) -> bool:
    """True only if a view has every scalar of `part`, which is a view of the same buffer."""
    around = view.nbytes == view.stop - view.start and view.start <= part.start and part.stop <= view.stop
    return around or view.is_whole() or view.same_elements(part)
