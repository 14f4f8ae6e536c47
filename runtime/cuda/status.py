"""The host's side of the status block (`protocol/cuda_abi.py`), in which GPU threads fail and print."""

import os
import sys
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from kerngrad.language.errors import KernelError
from kerngrad.protocol import cuda_abi
from kerngrad.protocol.reports import Site, WorkspaceFull
from kerngrad.runtime import callsites
from kerngrad.runtime.callsites import CallSite
from kerngrad.runtime.cuda.driver import cu
from kerngrad.runtime.cuda.queue import Queue
from kerngrad.runtime.executable import ErrorSink


class Status:
    """Remembers the launches that may still report. Hold `lock` from `token` until the launch has started."""

    def __init__(self, queue: Queue) -> None:
        self.lock = threading.RLock()
        os.register_at_fork(after_in_child=self.lock._at_fork_reinit)  # type: ignore[attr-defined]
        self._queue = queue
        self._block = queue.allocate(8 * cuda_abi.STATUS_WORDS)
        self.address = self._block.address
        self._tokens: dict[tuple[object, ...], int] = {}
        self._launches: list[tuple[Sequence[Site], weakref.ref[ErrorSink] | None, CallSite | None]] = []
        self._clear()

    def token(self, sites: Sequence[Site], sink: ErrorSink | None) -> int:
        """The number that identifies a launch in reports. Launches of one code on one tape share it."""
        caller = callsites.thread.site
        token = self._tokens.get(key := (id(sites), id(sink), caller and caller.key))
        if token is not None and self._sink_of(token) is sink:
            return token
        if len(self._launches) == cuda_abi.TOKENS:
            self.collect()
        token = self._tokens[key] = len(self._launches)
        self._launches.append((sites, None if sink is None else weakref.ref(sink), caller))
        return token

    def _sink_of(self, token: int) -> ErrorSink | None:
        reference = self._launches[token][1]
        return None if reference is None else reference()

    def collect(self) -> None:
        """Wait for all launches, print what they printed, and raise the first failure."""
        with self.lock:
            if not self._launches:
                self._queue.wait()
                return
            counters = self._read(0, cuda_abi.FAILURE)
            failure = self._failure() if counters[cuda_abi.FAILED] else None
            text = self._printed(counters) if counters[cuda_abi.PRINT_CLAIMED] else ""
            self._tokens.clear()
            self._launches.clear()
            if any(counters):
                self._clear()
        if text and not isinstance(failure, WorkspaceFull):  # That launch will run again.
            sys.stdout.write(text)
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # or its traceback would keep the caller's arrays in a cycle

    def _failure(self) -> Exception:
        """The first failure. Each tape on which a launch failed is told, since any may be differentiated."""
        first, number, *values = self._read(cuda_abi.FAILURE, cuda_abi.MAX_RECORD_WORDS)
        sites, _, caller = self._launches[first]
        site = sites[number]

        def exception() -> Exception:
            error = site.exception(values)
            if caller is not None:
                caller.relocate(error)
            return error

        for token in np.flatnonzero(self._read(cuda_abi.FAILED_TOKENS, len(self._launches))).tolist():
            if site.error != "residuals" and (sink := self._sink_of(token)) is not None:
                unreported = KernelError("a thread failed on the GPU, while an earlier failure was pending")
                sink.failure = sink.failure or (exception() if token == first else unreported)
        return exception()

    def _printed(self, counters: list[int]) -> str:
        """The text of the print records in the status block."""
        words, position, parts = self._read(cuda_abi.PRINTS, counters[cuda_abi.PRINT_WRITTEN]), 0, []
        while position < len(words):
            site = self._launches[words[position]][0][words[position + 1]]
            start, position = position + 2, position + 2 + len(site.types)
            parts.append(site.text(words[start:position]))
        if dropped := counters[cuda_abi.PRINT_DROPPED]:
            parts.append(
                f"[{dropped:,} more prints of this launch were dropped: the GPU's buffer was full]\n"
            )
        return "".join(parts)

    def _read(self, start: int, count: int) -> list[int]:
        words = np.empty(count, np.int64)
        self._queue.submit(cu.cuMemcpyDtoHAsync, words, self.address + 8 * start, words.nbytes)
        self._queue.wait()
        return list(words.tolist())

    def _clear(self) -> None:
        self._queue.submit(cu.cuMemsetD8Async, self.address, 0, 8 * cuda_abi.PRINTS)
