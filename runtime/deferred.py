"""Deferred array expressions, as the layers below `api/ops/` see them: when they must be evaluated.

A *pending* array is the result of an expression that has not been launched, so that it can be fused into what
uses it. It must get the value and the derivative that a launch at its line would have given. So it is
evaluated before anything changes a buffer that it reads, and before its thread enters or leaves a block.
"""

import weakref
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kerngrad.runtime.commands import Command
from kerngrad.runtime.memory import Buffer

pending: set[weakref.ref[Any]] = set()
"""The pending arrays of all threads."""


class Evaluator(Protocol):
    """What evaluates pending arrays. That takes launches, so it is a layer above."""

    def evaluate_readers(self, buffer: Buffer) -> None:
        """Evaluate the pending arrays that read a buffer, and clear its `has_readers`."""

    def evaluate_thread(self, and_others: bool) -> None:
        """Evaluate the pending arrays that this thread has made. See `flush`."""

    def eagerly(self) -> AbstractContextManager[None]:
        """A context in which this thread defers nothing."""


_evaluator: Evaluator


def install(evaluator: Evaluator) -> None:
    """Say what evaluates pending arrays. `import kerngrad` does this."""
    global _evaluator
    _evaluator = evaluator


def before_change(buffer: Buffer) -> None:
    """Call this before a buffer's contents change, or the way in which they are differentiated.

    A command that writes the buffer must not have reached any recorder or monitor yet, since the launches
    that this makes come before it in the program.
    """
    if buffer.has_readers:
        _evaluator.evaluate_readers(buffer)


def before_command(command: Command) -> None:
    """`before_change`, for all that a command writes."""
    for view in command.writes:
        before_change(view.buffer)


def eagerly() -> AbstractContextManager[None]:
    """A context in which each of this thread's expressions is a launch of its own, made at its line."""
    return _evaluator.eagerly()


def flush(and_others: bool = False) -> None:
    """Evaluate this thread's pending arrays, each under the recorders that it was made under.

    `and_others` adds those that other threads have made under no recorder.
    """
    _evaluator.evaluate_thread(and_others)
