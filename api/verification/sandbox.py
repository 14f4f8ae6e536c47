"""Runs a user's function again and again from the same state, and leaves no trace of it.

The function may reach arrays in any way: arguments, closures, globals, attributes. Whatever it does to them
is a command, so a recorder can take a snapshot of each view before its first write.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

from kerngrad.autograd.duals import HiddenDuals
from kerngrad.jit import rng
from kerngrad.runtime import recorders, tracked
from kerngrad.runtime.commands import Alloc, Command, Rebind
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.snapshots import Snapshots


class Sandbox(recorders.BaseRecorder):
    """Undoes what its thread writes and draws inside `open()`, and hides it from the open block."""

    rolls_back = True

    def __init__(self) -> None:
        self._new: weakref.WeakSet[Buffer] = weakref.WeakSet()
        """The buffers that were allocated in the sandbox, which need no undoing."""
        self._snapshots = Snapshots()
        self._rebound: dict[tuple[object, str], Rebind] = {}
        """The commands that give attributes their old values back."""
        self._duals = HiddenDuals()
        self._results = Snapshots()
        self._first_draws = self._last_draws = rng.save()

    def handle(self, command: Command) -> None:
        if isinstance(command, Alloc):
            self._new.add(command.view.buffer)
        elif isinstance(command, Rebind):
            if command.owner not in self._new:
                self._rebound.setdefault((command.owner, command.name), command.inverse())
        else:
            for view in command.writes:
                if view.buffer not in self._new:
                    self._duals.hide_other_threads(view.buffer)
                    self._snapshots.save(view)
        self.pass_on(command)

    def protect(self, buffer: Buffer) -> None:
        """Treat a buffer that was allocated in the sandbox as a part of the state that it returns to.

        The sandboxes that are open inside this one must do so too.
        """
        for recorder in recorders.base_recorders():
            if isinstance(recorder, Sandbox):
                recorder._new.discard(buffer)
            if recorder is self:
                break

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Run the `with` statement in the sandbox. At its end all is undone but what `keep` was given."""
        with recorders.hidden(), self._duals.hiding_all():
            with recorders.stacked(self):
                try:
                    yield
                finally:
                    self.rewind()
            self._results.restore(tracked.copy)
            rng.restore(self._last_draws)

    def rewind(self) -> None:
        """Return to the state at the start."""
        self._snapshots.restore(tracked.copy)
        self._snapshots = Snapshots()
        while self._rebound:
            self.pass_on(self._rebound.popitem()[1])
        rng.restore(self._first_draws)

    def keep(self, views: Iterable[View], original: Callable[[View], View]) -> None:
        """Have these views, and the random numbers, end as they are now, if the sandbox closes cleanly.

        Where a view is on a substitute, `original` gives the view that it stands for.
        """
        written = {view.buffer for view in self._snapshots.views}
        for view in views:
            if view.buffer in written and not view.layout.overlapping:
                self._duals.hide_other_threads(original(view).buffer)
                self._results.save(original(view), source=view)
        self._last_draws = rng.save()

    def kept(self) -> list[View]:
        """The views that `keep` found to have changed."""
        return self._results.views
