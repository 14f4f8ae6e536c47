"""`kg.profile`: where the time goes, by kernel."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from kerngrad.runtime import deferred, isolation
from kerngrad.runtime.memory import Device
from kerngrad.runtime.tables import table

Phase = Literal["compile", "forward", "backward"]

running: list[Profile] = []
"""The open profiles. A launch looks here before it calls `span`, which is too slow to call for nothing."""


class Times(NamedTuple):
    """The seconds that one kernel took, and how often it was launched."""

    launches: int = 0
    compile: float = 0.0
    forward: float = 0.0
    backward: float = 0.0

    @property
    def total(self) -> float:
        return self.compile + self.forward + self.backward


class _Span(NamedTuple):
    """One timed stretch of work for a kernel."""

    kernel: str
    phase: Phase
    detail: str
    thread: int
    start: float
    seconds: float
    own_seconds: float
    """The seconds without those of the spans inside it, such as the compile in a first launch."""
    is_launch: bool


class Profile:
    """The times of all that any thread compiles and launches inside the block. Print it for a table."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._start = time.perf_counter()

    def __enter__(self) -> Profile:
        deferred.flush()
        running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            deferred.flush()
        finally:
            running.remove(self)

    @property
    def times(self) -> dict[str, Times]:
        """By the name of each kernel, slowest first."""
        found: dict[str, Times] = {}
        for span in self._spans:
            old = found.get(span.kernel, Times())
            seconds = {span.phase: getattr(old, span.phase) + span.own_seconds}
            found[span.kernel] = old._replace(launches=old.launches + span.is_launch, **seconds)
        return dict(sorted(found.items(), key=lambda item: -item[1].total))

    def table(self) -> str:
        """A row for each kernel, and one for their sum."""
        rows = list(self.times.items())
        rows.append(("all", Times(*map(sum, zip(*[times for _, times in rows], strict=True)))))
        cells = [[name, str(t.launches), *(f"{1e3 * s:.2f}" for s in (*t[1:], t.total))] for name, t in rows]
        header = ["kernel", "launches", "compile, ms", "forward, ms", "backward, ms", "total, ms"]
        return table(header, cells, "<>>>>>")

    __repr__ = table

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline in Chrome's trace format, which Perfetto opens too."""
        events = [
            {
                "name": span.kernel,
                "cat": span.phase,
                "ph": "X",
                "ts": 1e6 * (span.start - self._start),
                "dur": 1e6 * span.seconds,
                "pid": os.getpid(),
                "tid": span.thread,
                "args": {"phase": span.phase, "detail": span.detail},
            }
            for span in sorted(self._spans, key=lambda span: span.start)
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


def profile() -> Profile:
    """Times compiling, the forward pass and the backward pass of each kernel. On a GPU, it waits for each.

    with kg.profile() as timings:
        train()
    print(timings)
    timings.save_trace("trace.json")
    """
    return Profile()


class _Open(threading.local):
    """The spans that a thread has open, outermost first."""

    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self.inner_seconds = [0.0]
        """What the finished spans inside each open one took."""


_open = _Open()
isolation.inherited.append(_open)


@contextlib.contextmanager
def span(kernel: str, phase: Phase, detail: str = "", device: Device | None = None) -> Iterator[None]:
    """Count the block's time for a kernel, with that of the work which it gives a device."""
    if not running:
        yield
        return
    if device:
        device.synchronize()
    # Forward mode launches another version of the kernel from within the user's launch.
    is_launch = phase == "forward" and not _open.phases
    _open.phases.append(phase)
    _open.inner_seconds.append(0.0)
    start = time.perf_counter()
    try:
        yield
        if device:
            device.synchronize()
    finally:
        seconds = time.perf_counter() - start
        _open.phases.pop()
        own = seconds - _open.inner_seconds.pop()
        _open.inner_seconds[-1] += seconds
        for each in set(running):
            each._spans.append(
                _Span(kernel, phase, detail, threading.get_native_id(), start, seconds, own, is_launch)
            )
