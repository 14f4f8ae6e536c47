"""Keeps track of the calls in progress, and ends a recursion that no constant ends.

A recursive call is evaluated like any other, with what is known of its arguments. So a recursion on a
constant unrolls, and one on a run-time value comes back to the same arguments, or only ever gets deeper.
"""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

from kerngrad.frontend.scope import Call, Compilation
from kerngrad.language.errors import CompileError, Frame

MAX_FUNCTIONS = 48
"""How deep calls may nest, if a recursion counts once."""
MAX_DEPTH = 256
_USUAL_DEPTH = 12
"""How many calls Python's own limit on recursion leaves room for."""
_FRAMES_FOR_A_CALL = 60
_MAX_BRANCHES = 80
"""How many run-time branches may surround a recursive call. It is a little less than the IR allows."""
_HINT = "Use a loop, or recurse on a value that is known at compile time, as from kg.static(n)."

_lock, _deep_compilations = threading.Lock(), list[int]()


class _Endless(Exception):
    """Carries an error out to a recursion's first call, past all that would try each level in another way."""


@contextmanager
def entering(
    shared: Compilation, callee: Hashable, name: str, arguments: Hashable
) -> Iterator[tuple[Frame, ...]]:
    """Enter a call, given the `term_key` of its arguments. It gives the frames of the callers."""
    b, stack, frames = shared.b, shared.stack, shared.b.frames
    earlier = [call for call in stack if call and call.callee == callee]
    if earlier:
        branches = b._depth - sum(call.is_outlined for call in stack if call)
        if branches > _MAX_BRANCHES or any(call.arguments == arguments for call in earlier):
            problem = f"this call of `{name}` is recursive, and no constant ends the recursion"
            raise _Endless(problem, frames[-1])
        # The levels of a recursion are left out of the chain of callers, which each op carries.
        kept = min(max(len(earlier[0].callers), b._outer_frames), len(frames) - 1)
        frames = (*frames[:kept], frames[-1])
    if len(stack) > MAX_DEPTH:
        problem = f"this call of `{name}` is more than {MAX_DEPTH} calls deep"
        raise _Endless(problem, frames[-1]) if earlier else b.error(problem, _HINT)
    if len(stack) > MAX_FUNCTIONS and len({call and call.callee for call in stack}) > MAX_FUNCTIONS:
        raise b.error(f"this call of `{name}` is more than {MAX_FUNCTIONS} calls deep", "Use a loop instead.")
    callers = frames if stack else ()
    stack.append(Call(callee, arguments, callers, b._outer_frames == len(frames)))
    try:
        with _more_frames() if len(stack) == _USUAL_DEPTH else nullcontext():
            yield callers
    except _Endless as endless:
        if earlier:
            raise
        raise CompileError(endless.args[0], (*callers, endless.args[1]), _HINT) from None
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
