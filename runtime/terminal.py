"""A status line on stderr, and what it shows during a long compile."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

DELAY = 3.0
"""The seconds of compiling before anything is shown."""
_PAUSE = 1.0
"""Compiles that are less than so many seconds apart count as one, unless they are in different cells."""
_INTERVAL = 0.25


class StatusLine:
    """One line that is rewritten in place. It ignores a stream that cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown = ""
        self.cell = getattr(stream, "parent_header", None)
        """In a notebook, the message that has the present cell run."""

    @staticmethod
    def on_stderr() -> StatusLine | None:
        """A line on stderr, if that is a terminal or a notebook's cell."""
        stream = sys.stderr
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if type(stream).__module__.startswith("ipykernel.") or stream.isatty():
                return StatusLine(stream)
        return None

    def show(self, text: str) -> None:
        """Replace the line. The empty text erases it."""
        with contextlib.suppress(AttributeError, OSError, ValueError):  # A line that wraps cannot be erased.
            text = text[: (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1]
        if text != self._shown:
            before, self._shown = self._shown, text
            with contextlib.suppress(OSError, ValueError):
                self._stream.write(f"\r{text:<{len(before)}}" + ("" if text else "\r"))
                self._stream.flush()


class _Compiles:
    """The compiles under way. A thread keeps their line current, as the compiler does not stop to report."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.labels: dict[object, str] = {}
        self.line: StatusLine | None = None
        self.start = self.end = 0.0
        self.is_ticking = False

    def draw(self) -> None:
        with self.lock:
            seconds, labels = time.monotonic() - self.start, list(self.labels.values())
            if self.line:
                is_due = labels and seconds >= DELAY
                self.line.show(f"kerngrad: compiling {labels[-1]}, {seconds:.0f} s" if is_due else "")

    def tick(self) -> None:
        while self.is_ticking:
            time.sleep(_INTERVAL)
            with self.lock:
                self.draw()
                if not self.labels and time.monotonic() - self.end >= _PAUSE:
                    self.is_ticking = False
                    return


_compiles = _Compiles()
os.register_at_fork(after_in_child=_compiles.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def showing_compile(label: str) -> Iterator[None]:
    """Name what the block compiles, once compiling has gone on for long. The line is gone when it ends."""
    if (line := StatusLine.on_stderr()) is None:
        yield
        return
    compiles, token = _compiles, object()
    try:
        with compiles.lock:
            if not compiles.labels:
                now, last, compiles.line = time.monotonic(), compiles.line, line
                if now - compiles.end >= _PAUSE or last is None or last.cell != line.cell:
                    compiles.start = now
            compiles.labels[token] = label
            compiles.draw()
            if not compiles.is_ticking:
                compiles.is_ticking = True
                with contextlib.suppress(RuntimeError):  # The interpreter may be exiting.
                    threading.Thread(target=compiles.tick, name="kerngrad progress", daemon=True).start()
        yield
    finally:
        with compiles.lock:
            compiles.labels.pop(token, None)
            compiles.end = time.monotonic()
            compiles.draw()
