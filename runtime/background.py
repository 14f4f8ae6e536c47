"""A queue of compiles that are done ahead of need, on other cores.

Each of a few threads feeds one compile server (`servers.py`), which starts once the queue holds enough work
to pay for that. A task is only ever a short cut: the thread that needs its result does the work itself if the
task has not begun, or has failed. So errors are raised where they would have been.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

from kerngrad.runtime import servers
from kerngrad.runtime.servers import Server, lock

T = TypeVar("T")

WORTH_A_SERVER = 0.09
"""The seconds of queued work for which a server is started, or imports the compiler."""
_IDLE_SECONDS = 10.0
"""How long a server waits for more work before it ends."""
_MOST_SERVERS = 3

_queued: list[Task[Any]] = []
_begun: dict[Task[Any], Server] = {}
_feeders: dict[threading.Thread, bool] = {}
"""The threads that feed servers, and whether each is busy with a task."""
_submitted = threading.Condition(lock)
_limit = 0
_is_closed = False
"""Whether the interpreter is exiting, or a server has died, as the next one probably would too."""


def capacity(threads: int) -> int:
    """How many servers may run, if the process may keep so many threads busy."""
    setting = os.environ.get("KERNGRAD_COMPILE_SERVERS", "").strip()
    if setting and not setting.isdecimal():
        raise ValueError(f"KERNGRAD_COMPILE_SERVERS must be a whole number, not {setting!r}")
    if _is_closed or not servers.can_start():
        return 0
    return int(setting) if setting else min(threads - 1, _MOST_SERVERS)


class Task(Generic[T]):
    """A call of a function that can be pickled, as can its arguments and its result.

    Attributes:
        seconds: an estimate of its time. The longest task goes first.
        prepare: what a server calls once, before it begins any task of this kind.
        is_cancelled: whether `cancel` has come before its end.
    """

    def __init__(
        self, seconds: float, prepare: Callable[[], object], function: Callable[..., T], *arguments: object
    ) -> None:
        self.seconds, self.prepare = seconds, prepare
        self._preparation, self._request = servers.encode(prepare), servers.encode(function, *arguments)
        self.is_cancelled = False
        self._reply = b""
        self._unfinished = threading.Lock()

    def submit(self, limit: int) -> None:
        """Queue the task, for one of up to `limit` servers."""
        global _limit
        with lock:
            _limit = limit
            _queued.append(self)
            _submitted.notify_all()
            _start_feeder()

    def withdraw(self) -> bool:
        """Take the task out of the queue, and say whether it was still there."""
        with lock:
            if was_queued := self in _queued:
                _queued.remove(self)
            return was_queued

    def result(self) -> T | None:
        """The result, for which it waits if the task has begun. None if that has not, or has failed."""
        self.withdraw()
        try:
            # With no timeout, the thread of an `isolated` function could not be interrupted.
            while self in _begun and not self._unfinished.acquire(timeout=0.1):
                pass
        except BaseException:
            cancel([self])
            raise
        result: T | None = servers.decode(self._reply) if self._reply else None
        return result


def pending() -> list[Task[Any]]:
    """The tasks that are queued or have begun."""
    with lock:
        return [*_queued, *_begun]


def cancel(tasks: Collection[Task[Any]]) -> None:
    """Withdraw or interrupt some tasks."""
    with lock:
        for task in tasks:
            if task.withdraw() or task in _begun:
                task.is_cancelled = True
            if task in _begun:
                _begun[task].interrupt()


def _is_worthwhile() -> bool:
    return sum(task.seconds for task in _queued) >= WORTH_A_SERVER


def _start_feeder() -> None:
    """Start a thread and its server, if there is enough to do and all others are busy. Hold `lock`."""
    if len(_feeders) < _limit and all(_feeders.values()) and _is_worthwhile() and not _is_closed:
        # The process starts here, since the new thread would have to wait for the GIL at each step.
        with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as undo:
            undo.callback((server := Server()).close)
            thread = threading.Thread(
                target=_feed, args=[server], name="kerngrad compile server", daemon=True
            )
            thread.start()
            _feeders[thread] = False
            undo.pop_all()


def _feed(server: Server) -> None:
    """Give tasks to a server, until there has been none for some time."""
    global _is_closed
    prepared, thread = set[object](), threading.current_thread()

    def choose() -> Task[Any] | None:
        possible = _queued if _is_worthwhile() else [task for task in _queued if task.prepare in prepared]
        return max(possible, key=lambda task: task.seconds, default=None)

    try:
        while True:
            with lock:
                if thread not in _feeders or not (task := _submitted.wait_for(choose, _IDLE_SECONDS)):
                    _feeders.pop(thread, None)
                    return
                if task.prepare in prepared:
                    task._unfinished.acquire()
                    _begun[task], _feeders[thread] = server, True
                    _queued.remove(task)
                    _start_feeder()
            if task.prepare not in prepared:  # Meanwhile the task stays in the queue, and can be taken back.
                server.call(task._preparation)
                prepared.add(task.prepare)
                continue
            try:
                task._reply = server.call(task._request)
            finally:
                with lock:
                    del _begun[task]
                    _feeders[thread] = False
                    task._unfinished.release()
    except OSError:
        with lock:
            _is_closed = True
            _feeders.pop(thread, None)
            _queued.clear()
    finally:
        server.close()


@atexit.register
def _close() -> None:
    global _is_closed
    _is_closed = True
    servers.kill_all()


def _forget() -> None:
    """In a forked child, drop the tasks and the threads of the parent."""
    global _submitted
    _submitted = threading.Condition(lock)
    for each in _queued, _begun, _feeders:
        each.clear()


os.register_at_fork(after_in_child=_forget)
