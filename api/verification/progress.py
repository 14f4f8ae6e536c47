"""A line on the terminal for work that turns out to take long."""

from __future__ import annotations

import time

from kerngrad.runtime.terminal import StatusLine

DELAY = 1.0
"""The seconds before anything is shown."""
_INTERVAL = 0.1
_WIDTH = 24


class Progress:
    """Counts steps inside the block, and then wipes its line. It needs a terminal or a notebook."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._start = time.monotonic()
        self._line = StatusLine.on_stderr()
        self._due = self._start + DELAY

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            self._line.show("")

    def step(self) -> None:
        self._done += 1
        if self._line and (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            bar = "#" * (_WIDTH * self._done // self._total)
            left = (now - self._start) * (self._total - self._done) / self._done
            self._line.show(f"{self._label} [{bar:<{_WIDTH}}] {self._done}/{self._total}, {left:.0f} s left")
