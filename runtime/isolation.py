"""Keeps the compiler independent of the thread that calls it.

The frontend and LLVM recurse deeply, and they fold constants with the processor's own arithmetic. So if
the caller has a small stack, or has changed its floating-point environment, they run in a new thread while
the caller waits. The user's code that they evaluate goes back to the caller, whose locks and thread-local
values it may rely on.
"""

import contextvars
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kerngrad.runtime import fenv, stacks

P = ParamSpec("P")
T = TypeVar("T")

_ENOUGH_STACK = 4 << 20

inherited: list[threading.local] = []
"""The thread-local objects whose attributes the new thread takes from its caller."""

_starting = threading.Lock()
os.register_at_fork(after_in_child=_starting._at_fork_reinit)  # type: ignore[attr-defined]


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """Give a function a large stack and the default environment. Its caller must not hold `jit.lock`."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if stacks.bounds()[1] >= _ENOUGH_STACK and fenv.is_default():
            return function(*args, **kwargs)
        result: T = _Delegate(functools.partial(function, *args, **kwargs)).wait()
        return result

    return wrapper


def in_calling_thread(function: Callable[P, T]) -> Callable[P, T]:
    """For use within an `isolated` function: `function`, made to run in the thread that called that."""
    thread = threading.current_thread()
    if not isinstance(thread, _Delegate):
        return function
    return lambda *args, **kwargs: thread.call_in_caller(functools.partial(function, *args, **kwargs))


class _Task:
    """A call that one thread makes for another."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self._outcome.put((self._function(), None))
        except BaseException as error:
            self._outcome.put((None, error))

    def result(self) -> Any:
        while True:
            try:  # With no timeout, an interruption by `_Delegate.wait` would never be seen.
                value, error = self._outcome.get(timeout=0.1)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            return value


class _Delegate(threading.Thread):
    """The thread that runs an `isolated` function."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="kerngrad compiler", daemon=True)
        self._task = _Task(functools.partial(contextvars.copy_context().run, function))
        self._inherited = [(local, dict(vars(local))) for local in inherited]
        self._requests: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()

    def run(self) -> None:
        fenv.reset()
        for local, attributes in self._inherited:
            vars(local).update(attributes)
        self._task.run()
        self._requests.put(None)

    def call_in_caller(self, function: Callable[[], Any]) -> Any:
        """Have the waiting caller run a function, and give its result."""
        self._requests.put(task := _Task(function))
        return task.result()

    def wait(self) -> Any:
        """Start the thread, and serve its requests until it has the result."""
        try:
            with _starting:
                before = threading.stack_size(stacks.OWN_BYTES)
                try:
                    self.start()
                finally:
                    threading.stack_size(before)
            while request := self._requests.get():
                request.run()
        except BaseException:
            if self.ident and self.is_alive():  # Ctrl-C is meant for the compiler too.
                interrupt = ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), interrupt)
            raise
        return self._task.result()
