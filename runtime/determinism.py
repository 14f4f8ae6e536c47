"""The switch of deterministic mode, in which results have the same bits in every run.

A launch does not test the switch. Its `Call` is bound for one mode, and a switch drops the cached calls.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from kerngrad.runtime.executable import Call

enabled = False
"""Read it as `determinism.enabled`. While it is set, no result may depend on the number of threads."""
epoch = 0
"""How often the mode has changed. What was bound in another epoch may be of the other mode."""


class CallCache(Protocol):
    """An object that keeps a bound call for later launches."""

    call: Call | None


_caches: weakref.WeakSet[CallCache] = weakref.WeakSet()


def switch(on: bool) -> None:
    """Set the mode for all threads. Launches that are submitted from now on run in it."""
    global enabled, epoch
    if on == enabled:
        return
    enabled = on
    epoch += 1
    with contextlib.suppress(KeyError):  # Unlike iteration, this lets other threads add meanwhile.
        while True:
            _caches.pop().call = None


def cache_call(cache: CallCache, bind: Callable[[], Call]) -> Call:
    """Bind a call, and keep it as `cache.call` until the mode changes."""
    start = epoch
    call = cache.call = bind()
    _caches.add(cache)
    if epoch != start:  # Another thread switched during the compile.
        cache.call = None
    return call


class _Thread(threading.local):
    takes_any_order = False


_thread = _Thread()


def wants_order() -> bool:
    """Whether a launch whose results may depend on the order of its threads must run them in order."""
    return enabled and not _thread.takes_any_order


@contextlib.contextmanager
def any_order() -> Iterator[None]:
    """A block of our own launches, whose results are sorted afterwards or serve as a set.

    Their threads stay parallel in deterministic mode.
    """
    before, _thread.takes_any_order = _thread.takes_any_order, True
    try:
        yield
    finally:
        _thread.takes_any_order = before
