"""Write hooks: objects that are told before a buffer changes, whichever thread or recorder changes it.

A tape's undo log is one. It saves bytes that its adjoints will read, just before a command destroys them.
A buffer refers to its hooks weakly, so a hook ends with its owner.
"""

import os
import threading
import weakref
from collections.abc import Iterable

from kerngrad.runtime.memory import Buffer, Region, View, within

lock = threading.RLock()
"""Held while hooks run, and while a buffer's hooks change."""
# A fork must not wait for it: an expression compiles under it, and so needs locks that the fork may hold.
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class WriteHook:
    """An object that is told before the buffers that it is attached to change."""

    needs_contents = True
    """Whether its owner may yet read those buffers, so that a checkpointed tape must not free them."""

    def is_affected(self, buffer: Buffer, start: int, stop: int) -> bool:
        """False if a write between two bytes does not matter to the hook. That spares a launch some work."""
        return True

    def before_write(self, view: View, command: object, position: int) -> None:
        """`command` is about to write within `view`. For a launch, `position` says which array that is."""
        raise NotImplementedError

    def before_export(self, buffer: Buffer) -> None:
        """Another library is about to get the memory, and will tell nobody of its writes."""


def attach(buffer: Buffer, hook: WriteHook) -> None:
    """Give a buffer a hook, which it then has exactly once. Hold `lock` if other threads may use it."""
    detach(buffer, hook)
    buffer.hooks = [*(buffer.hooks or ()), weakref.ref(hook)]


def detach(buffer: Buffer, hook: WriteHook) -> None:
    """Take a hook off a buffer, with any that have ended."""
    if buffer.hooks:
        buffer.hooks = [each for each in buffer.hooks if each() not in (hook, None)] or None


class BulkHook(WriteHook):
    """A hook on many buffers. Those that shared their `hooks` go on sharing them, which is much quicker."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._attached: list[tuple[Buffer, object, object]] = []
        reference = weakref.ref(self)
        before = None
        after: tuple[object, ...] = (reference,)
        with lock:
            for buffer in buffers:
                if buffer.hooks is not before:
                    before, after = buffer.hooks, (*(buffer.hooks or ()), reference)
                buffer.hooks = after
                self._attached.append((buffer, before, after))

    def close(self) -> None:
        """Detach the hook from all of its buffers."""
        with lock:
            for buffer, before, after in self._attached:
                if buffer.hooks is after:
                    buffer.hooks = before
                else:
                    detach(buffer, self)
            self._attached.clear()


def _hooks(buffer: Buffer) -> list[WriteHook]:
    alive = []
    for reference in buffer.hooks or ():
        if (hook := reference()) is not None:
            alive.append(hook)
    if not alive:
        buffer.hooks = None
    return alive


def count_readers(buffer: Buffer) -> int:
    """How many of a buffer's hooks need its contents."""
    return sum(hook.needs_contents for hook in _hooks(buffer))


def before_region_write(view: View, part: Region, command: object, position: int) -> None:
    """`before_write` for a region of a view, unless that affects no hook."""
    buffer, offset = view.buffer, view.offset
    for reference in buffer.hooks or ():
        # A hook that has ended counts, so that `before_write` removes it.
        if (hook := reference()) is None or hook.is_affected(buffer, offset + part[0], offset + part[1]):
            return before_write(within(view, part), command, position)


def before_write(view: View, command: object, position: int = 0) -> None:
    """Tell a buffer's hooks of a write. Every command calls this first, if what it writes has `hooks`."""
    with lock:
        for hook in _hooks(view.buffer):
            hook.before_write(view, command, position)


def before_export(buffer: Buffer) -> None:
    """Tell a buffer's hooks that another library is about to get its memory."""
    with lock:
        for hook in _hooks(buffer):
            hook.before_export(buffer)
