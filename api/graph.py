"""`kg.Graph`: a block that is replayed with none of its Python. `runtime/graph.py` has its recorder."""

from __future__ import annotations

import contextlib
import operator
from typing import NoReturn, SupportsIndex

from kerngrad.jit import rng
from kerngrad.language.errors import GraphError, calling_frame
from kerngrad.protocol.reports import WorkspaceFull
from kerngrad.runtime import determinism, profiling, recorders
from kerngrad.runtime.graph import GraphRecorder

_MOST_TIMES = 2**63 - 1


class Graph:
    """Runs its block once, and keeps what that did to arrays, so that `replay` can do it again natively.

        with kg.Graph() as graph:
            train_one_step()
        graph.replay(times=1000)

    A replay uses the same arrays with their present contents, and the same Python numbers. Random draws, and
    an optimizer's step count and settings, move on. What could not be replayed raises `kg.GraphError`.
    """

    def __init__(self) -> None:
        self._recorder: GraphRecorder | None = None
        """Set once the block has ended cleanly."""
        self._block: contextlib.ExitStack | None = None

    def __enter__(self) -> Graph:
        if self._block is not None:
            raise GraphError(
                "this graph has been entered before", [calling_frame()], "Make a new kg.Graph()."
            )
        _refuse_inside("be recorded")
        self._block = contextlib.ExitStack()
        self._block.enter_context(recorders.stacked(recorder := GraphRecorder()))
        recorder.feeds[rng.Draws] = rng.Draws()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        recorder = recorders.thread.base
        assert self._block is not None and isinstance(recorder, GraphRecorder)
        self._block.close()
        if kind is None:
            recorder.finish()
            self._recorder = recorder

    def replay(self, times: SupportsIndex = 1) -> None:
        """Do again, so many times, what the block did. Arrays made in the block hold the last results."""
        if type(times) is not int:
            try:
                times = operator.index(times)
            except TypeError:
                raise TypeError(f"times must be an int, not {times!r}") from None
        if not 0 <= times <= _MOST_TIMES:
            raise ValueError(f"times must be from 0 to 2**63 - 1, not {times}")
        recorder, thread = self._recorder, recorders.thread
        if thread.block or thread.base:
            _refuse_inside("be replayed")
        if recorder is None or recorder.outdated or determinism.enabled > recorder.is_deterministic:
            self._refuse_replay()
        if not times:
            return
        try:
            with recorder.lock:
                if not profiling.running:
                    return recorder.replay(times)
                with profiling.span("graph", "forward", f"{times} replays", recorder.device):
                    recorder.replay(times)
        except WorkspaceFull as error:
            raise GraphError(
                "this loop ran far longer in a replay than in the block, and its residuals do not fit",
                error.frames or [calling_frame()],
                "Record the graph again, with data for which the loop runs about as long as it will.",
            ) from None

    def _refuse_replay(self) -> NoReturn:
        if self._recorder is None:
            why, hint = "its block has not run to its end", "Record it first, in `with kg.Graph() as graph:`."
        else:
            why = self._recorder.outdated or "it was recorded before deterministic mode was turned on"
            hint = "Record it again."
        raise GraphError(f"this graph cannot be replayed, since {why}", [calling_frame()], hint)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a graph cannot be copied or pickled, since it refers to memory; record another")


def _refuse_inside(action: str) -> None:
    """Raise if another recorder would have to understand the graph's commands."""
    recorders.unbatch()
    if recorders.thread.block is not None:
        where, hint = "a block that takes derivatives", "Put the Tape or FwdMode inside the graph's block."
    elif recorders.is_repeated():
        where, hint = "another graph's block", "Call the function that the inner graph records."
    elif recorders.thread.base is not None:
        where, hint = "a function that is being differentiated", "Call the function that the graph records."
    else:
        return
    raise GraphError(f"a graph cannot {action} inside {where}", [calling_frame()], hint)
