"""Compile servers: child processes that call the compiler's functions for this one, one call at a time.

A server is a new interpreter and no fork, so it inherits no lock, thread or GPU context, and imports none of
the user's code. It writes no file: its entries for the code cache go back with each result. It ends when its
pipe closes, and so never outlives its client. If it fails in any way, the client does the work itself.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from kerngrad.runtime import cache
from kerngrad.runtime.isolation import isolated

T = TypeVar("T")

_MAIN = f"""\
import importlib.util, sys
sys.path[:] = sys.argv[3:]
sys.modules["kerngrad"] = importlib.util.module_from_spec(importlib.util.find_spec("kerngrad"))
from {__name__} import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""
"""A server's program. It leaves out the package's `__init__`, which would import the whole API.

So a request must not hold an object that pickles by way of `kerngrad.storage`, such as a type or a `Frame`.
"""
_MOST_GARBAGE = 1 << 20
"""The number of new objects after which a server runs the garbage collector."""

lock = threading.RLock()
"""Guards the set of servers. A fork waits for it, so that the child knows which pipes to close."""

_running: set[Server] = set()
_is_server = False


def can_start() -> bool:
    """Whether there is an interpreter to start. In a program that embeds Python, there may be none."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")
    return is_python and not hasattr(sys, "frozen") and not _is_server


class Server:
    """A client's end of a compile server. Its methods raise `OSError` if the process is not there."""

    def __init__(self) -> None:
        with lock, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            import subprocess

            requests, self._requests = os.pipe()
            theirs.callback(os.close, requests)
            ours.callback(os.close, self._requests)
            self._replies, replies = os.pipe()
            theirs.callback(os.close, replies)
            ours.callback(os.close, self._replies)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _MAIN, str(requests), str(replies), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=(requests, replies),
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the client to act on.
            )
            self._pipes = ours.pop_all()
            _running.add(self)

    def call(self, request: bytes) -> bytes:
        """Send what `encode` made, and wait for what `decode` takes."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:  # The program may have chosen to die of a broken pipe.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            _send(self._requests, request)
        finally:
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait([signal.SIGPIPE])
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _receive(self._replies)

    def interrupt(self) -> None:
        """Have the present call fail, as soon as it is outside LLVM."""
        self.process.send_signal(signal.SIGINT)

    def close(self) -> None:
        """End the process. No thread may be in `call`."""
        self.process.kill()
        self.process.wait()
        with lock:
            _running.discard(self)
            self._pipes.close()


def encode(function: Callable[..., object], *arguments: object) -> bytes:
    """The request for a call, under the settings that the client has now."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("KERNGRAD_")}
    return pickle.dumps((settings, cache.key(), function, arguments))


def decode(reply: bytes) -> Any:
    """The result of a call, or None if it failed. What it made for the code cache is stored now."""
    result, entries, failure = pickle.loads(reply)
    if failure:
        logging.getLogger("kerngrad").debug("a compile server gave up: %s", failure)
    for key, data in entries.items():
        cache.store(key, data)
    return result


def call_interruptibly(function: Callable[..., T], *arguments: object) -> T | None:
    """Make a call in a server of its own, which Ctrl-C ends. The result is None if the call failed there."""
    if not can_start():
        return None
    try:
        with contextlib.closing(Server()) as server:
            reply = server.call(encode(function, *arguments))
    except OSError:
        return None
    result: T | None = decode(reply)
    return result


def kill_all() -> None:
    """End all processes at once. Each `call` then raises."""
    with lock:
        for server in _running:
            server.process.kill()
            server.process.wait()


def _send(pipe: int, message: bytes) -> None:
    rest = memoryview(len(message).to_bytes(8) + message)
    while rest:
        rest = rest[os.write(pipe, rest) :]


def _receive(pipe: int) -> bytes:
    def read(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (part := os.read(pipe, count - len(data))):
                raise BrokenPipeError
            data += part
        return bytes(data)

    return read(int.from_bytes(read(8)))


def _disown() -> None:
    """In a forked child, let go of the parent's servers."""
    for server in _running:
        server._pipes.close()
        server.process.returncode = 0
    _running.clear()
    lock.release()


os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_disown)


# The server's side


def serve(requests: int, replies: int) -> None:
    """Answer requests until their pipe closes."""
    global _is_server
    _is_server, is_busy, received = True, False, queue.SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                received.put(_receive(requests))
        finally:
            os._exit(0)

    def interrupt(*_: object) -> None:
        if is_busy:
            raise KeyboardInterrupt

    gc.disable()
    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=listen, daemon=True).start()
    while True:
        request = received.get()
        try:
            try:
                is_busy = True
                reply = _answer(request)
            finally:
                is_busy = False
        except (Exception, KeyboardInterrupt) as error:
            reply = pickle.dumps((None, {}, repr(error)))
        _send(replies, reply)
        if gc.get_count()[0] > _MOST_GARBAGE:
            gc.collect()


@isolated
def _answer(request: bytes) -> bytes:
    settings, compiler, function, arguments = pickle.loads(request)
    for name in [name for name in os.environ if name.startswith("KERNGRAD_")]:
        del os.environ[name]
    os.environ.update(settings)
    if cache.key() != compiler:
        raise RuntimeError("kerngrad has changed on disk since the client imported it")
    entries = cache.withheld = cache.withheld or {}
    earlier, result = len(entries), function(*arguments)
    return pickle.dumps((result, dict(list(entries.items())[earlier:]), None))
