"""Keeps track of the calls in progress, and ends a recursion that no constant ends.

A recursive call is evaluated like any other, with what is known of its arguments. So a recursion on a
constant unrolls, and one on a run-time value comes back to the same arguments, or only ever gets deeper.
"""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

from kerngrad.frontend.scope import Compilation
from kerngrad.frontend.source import Source
from kerngrad.language.errors import Frame

MAX_DEPTH = 256
_USUAL_DEPTH = 12
"""How many calls Python's own limit on recursion leaves room for."""
_FRAMES_FOR_A_CALL = 60
_MAX_BRANCHES = 80
"""How many run-time branches may surround a recursive call. It is a little less than the IR allows."""

_lock, _deep_compilations = threading.Lock(), list[int]()


@contextmanager
def entering(shared: Compilation, source: Source, arguments: Hashable) -> Iterator[tuple[Frame, ...]]:
    """Enter a call, given the `term_key` of its arguments. It gives the frames of the callers."""
    b, stack = shared.b, shared.stack
    earlier = [each for each in stack if each and each[0] is source]
    if earlier and (any(each[1] == arguments for each in earlier) or b._depth > _MAX_BRANCHES):
        raise b.error(
            f"this call of `{source.name}` is recursive, and no constant ends the recursion",
            "Use a loop, or recurse on a value that is known at compile time, as from kg.static(n).",
        )
    if len(stack) > MAX_DEPTH:
        raise b.error(
            f"this call of `{source.name}` is more than {MAX_DEPTH} calls deep",
            "Use a loop in place of recursion.",
        )
    # The levels of a recursion are left out of the chain of callers, which each op carries.
    callers = (*earlier[0][2], b.frames[-1]) if earlier else b.frames if stack else ()
    stack.append((source, arguments, callers))
    try:
        with _more_frames() if len(stack) == _USUAL_DEPTH else nullcontext():
            yield callers
    finally:
        stack.pop()


@contextmanager
def _more_frames() -> Iterator[None]:
    """Raise Python's limit on recursion, which all threads share, until none of them needs that."""
    with _lock:
        _deep_compilations.append(_deep_compilations[0] if _deep_compilations else sys.getrecursionlimit())
        sys.setrecursionlimit(_deep_compilations[0] + MAX_DEPTH * _FRAMES_FOR_A_CALL)
    try:
        yield
    finally:
        with _lock:
            usual = _deep_compilations.pop()
            if not _deep_compilations:
                sys.setrecursionlimit(usual)
