"""The host's side of `kg.random`: a seed, and the number of launches that have drawn since it was set."""

import contextlib
import operator
import os
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, SupportsIndex

import numpy as np

from kerngrad.language import types
from kerngrad.language.errors import Error, calling_frame
from kerngrad.runtime import untracked
from kerngrad.runtime.graph import Feed, unrecorded
from kerngrad.runtime.memory import Device, View


class State(NamedTuple):
    """The key of the next launch that draws. `passes/legalize/random.py` has the generator."""

    seed: int
    launches: int
    restarts: int = 0
    """How often `seed` has been called. It is no part of the key."""


UNSEEDED = State(0, -1)
"""The state in a function that a framework may run again and again, which must seed before it draws."""

_WORDS = struct.Struct("<QQ")
KEY_BYTES = _WORDS.size
"""The length of the key that follows the scalars of a launch that draws."""
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, among the flags of a process."""


def _is_child() -> bool:
    """Whether `multiprocessing` or a bare fork started this process, before it imported kerngrad."""
    # While a spawned child imports the main module, it is only marked as `_inheriting`.
    if (process := sys.modules.get("multiprocessing.process")) and (
        process.parent_process() or getattr(process.current_process(), "_inheriting", False)
    ):
        return True
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _from_entropy() -> State:
    """The start of a child's stream. Workers that drew their parent's numbers would all draw the same."""
    return State(int.from_bytes(os.urandom(8)), 0)


class _Thread(threading.local):
    states = [_from_entropy() if _is_child() else State(0, 0)]  # noqa: RUF012
    """A list of the one present state, which threads share except inside `private_state`."""


_thread = _Thread()
_lock = threading.Lock()


def _after_fork() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _Thread.states[0] = _thread.states[0] = _from_entropy()


os.register_at_fork(after_in_child=_after_fork)


def seed(n: SupportsIndex) -> None:
    """Restarts `kg.random` and `kg.randn`, for all threads and devices, from an int below 2**64."""
    try:
        number = operator.index(n)
    except TypeError:
        raise TypeError(f"the seed must be an int, not {n!r}") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {number}")
    restore(State(number, 0, save().restarts + 1))


def save() -> State:
    """The present state of the calling thread's stream, for `restore`."""
    return _thread.states[0]


def has_drawn_since(state: State) -> bool:
    """Whether launches have gone on drawing from that state, with no new seed."""
    return save().restarts == state.restarts and save().launches > state.launches


def restore(state: State) -> None:
    """Makes the launches that follow draw what those after `save` did."""
    with _lock:
        _thread.states[0] = state


@contextlib.contextmanager
def private_state(state: State) -> Iterator[None]:
    """Give this thread a stream of its own, from `state`, which neither sees nor changes what others draw."""
    outer, _thread.states = _thread.states, [state]
    try:
        yield
    finally:
        _thread.states = outer


def next_key() -> bytes:
    """Count a launch that draws, and give its key: the two words that follow its scalars."""
    with _lock:
        key = save()
        if key is not UNSEEDED:
            _thread.states[0] = State(key.seed, key.launches + 1, key.restarts)
            return _WORDS.pack(key.seed, key.launches)
    raise repeated_draws("each call of a jitted function, each step of a loop and each slice of a vmap")


class Draws(Feed):
    """A graph's draws. Its launches load the key at which a replay starts, and add their number to that.

    After a `seed` in the block, keys are constants, as they would be if the block ran again.
    """

    def __init__(self) -> None:
        self._stream, self._start = _thread.states, save()
        self._end = self._start
        self._keys: dict[Device, View] = {}

    def moves_on(self) -> bool:
        """Whether the next launch's key will differ from one replay to the next."""
        return _thread.states is self._stream and save().restarts == self._start.restarts

    def next_key(self, device: Device) -> tuple[View, bytes]:
        """Count a launch that draws. Give the array with the first key, and the word with its number."""
        _, launches = _WORDS.unpack(next_key())
        if device not in self._keys:
            with unrecorded():
                self._keys[device] = untracked.dense(device, types.u64, (2,))
                untracked.fill(self._keys[device], np.array(self._start[:2], np.uint64))
        return self._keys[device], (launches - self._start.launches).to_bytes(8, "little", signed=True)

    def finish(self) -> bool:
        self._end = save()
        return bool(self._keys) or self._end != self._start

    def advance(self) -> None:
        start, end = self._start, self._end
        with _lock:
            if (now := save()) is UNSEEDED and self._keys:
                raise repeated_draws("each run of the function that replays this graph")
            if end.restarts == start.restarts:
                _thread.states[0] = State(
                    now.seed, now.launches + end.launches - start.launches, now.restarts
                )
            else:
                _thread.states[0] = State(end.seed, end.launches, now.restarts + 1)
        for key in self._keys.values():
            untracked.fill(key, np.array(now[:2], np.uint64))


def repeated_draws(where: str) -> Error:
    """The error for drawing without a seed in a function that a framework runs again and again."""
    return Error(
        f"this would draw the same random numbers in {where}",
        [calling_frame()],
        "Pass the function an integer array that differs each time, and call kg.seed with it before drawing.",
    )
