"""A line on the terminal for work that turns out to take long."""

from __future__ import annotations

import sys
import time

DELAY = 1.0
"""The seconds before anything is shown."""
_INTERVAL = 0.1
_WIDTH = 24


class Progress:
    """Counts steps inside the block, and then wipes its line. It is silent unless stderr is a terminal."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._start = time.monotonic()
        self._stream = sys.stderr
        terminal = hasattr(self._stream, "isatty") and self._stream.isatty()
        self._due = self._start + DELAY if terminal else float("inf")
        self._shown = 0
        """The length of the line that is on the terminal."""

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._show("", end="\r")

    def step(self) -> None:
        self._done += 1
        if (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL
            bar = "#" * (_WIDTH * self._done // self._total)
            left = (now - self._start) * (self._total - self._done) / self._done
            self._show(f"{self._label} [{bar:<{_WIDTH}}] {self._done}/{self._total}, {left:.0f} s left")

    def _show(self, line: str, end: str = "") -> None:
        print(f"\r{line:<{self._shown}}", end=end, file=self._stream, flush=True)
        self._shown = len(line)
