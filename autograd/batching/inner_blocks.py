"""Blocks that a function opens under `vmap`, such as a `Tape` of its own.

`vmap(vjp(f))` is `vjp(vmap(f))` once the differentiated arrays are broadcast. So such a block goes beneath
the batches, and records ordinary commands on all slices. Its methods work there too, on lowered views.

    the function's commands  ->  batch  ->  the inner block  ->  the blocks around the vmap
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kerngrad.arrays.array import Array
from kerngrad.autograd.batching.batch import Batch, Stack
from kerngrad.autograd.batching.recorder import BatchRecorder
from kerngrad.runtime import deferred, recorders
from kerngrad.runtime.memory import View
from kerngrad.runtime.recorders import thread

_NOTHING = contextlib.nullcontext()


def _context_if_batched(
    method: Callable[[OpenBatches], Iterator[None]],
) -> Callable[[OpenBatches], AbstractContextManager[None]]:
    """`contextlib.contextmanager` for a method of `OpenBatches`, which is skipped if there are no batches."""
    context = contextlib.contextmanager(method)
    return functools.wraps(method)(lambda self: context(self) if self.batches else _NOTHING)


class OpenBatches:
    """The batches that a thread is running, innermost first. With none, a block is entered as usual."""

    def __init__(self, open_recorders: list[BatchRecorder]) -> None:
        self._recorders = open_recorders
        self.batches: list[Batch] = [each.batch for each in open_recorders]
        self._resumed: list[BatchRecorder] = []
        self._outside: Stack | None = None
        """The thread's recorders around the block that it is `entering`."""

    def __bool__(self) -> bool:
        return bool(self.batches)

    def innermost(self) -> OpenBatches:
        return OpenBatches(self._recorders[:1])

    def lower(self, view: View) -> View:
        """A view with a leading axis for each batch. What is written through either shows in the other."""
        for batch in self.batches:
            view = batch.lower(view)
        return view

    def lower_array(self, array: Array) -> Array:
        return Array(array.dtype, tuple(map(self.lower, array.views)), array) if self else array

    @_context_if_batched
    def beneath(self) -> Iterator[None]:
        """Run the body of a `with` statement under the recorders that lie beneath the batches.

        An error there abandons the run. It may concern only some slices, and the function may handle it.
        """
        deferred.flush()
        before = Stack()
        try:
            for each in self._recorders:
                each.step_down()
            yield
            deferred.flush()
        except Exception:
            self.batches[0].abandon()
        finally:
            before.install()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """From `beneath` the batches, run the body of a `with` statement on their slices again."""
        resumed = self._resume()
        try:
            yield
            deferred.flush()
        finally:
            for each in resumed:
                each.suspend()

    def _resume(self) -> list[BatchRecorder]:
        for batch in self.batches:
            batch.can_unbatch = False
        return [each.resume() for each in reversed(self._recorders)][::-1]

    @_context_if_batched
    def entering(self) -> Iterator[None]:
        """A context in which to enter a block beneath the batches. They then go on above that block."""
        self._outside = Stack()
        with self.beneath():
            yield
            self._resumed, inside = self._resume(), Stack()
        inside.install()

    @_context_if_batched
    def leaving(self) -> Iterator[None]:
        """A context in which to leave the block that was entered by `entering`."""
        assert self._outside is not None
        is_in_order, before = thread.batch is self._resumed[0], Stack()
        try:
            try:
                deferred.flush()
            finally:
                for each in self._resumed:
                    each.suspend()
                yield
        finally:
            (self._outside if is_in_order else before).install()
        if not is_in_order and self.batches[0].is_running():  # It was opened in a generator.
            self.batches[0].abandon()


NO_BATCHES = OpenBatches([])


def open_batches() -> OpenBatches:
    """The thread's batches. If one of them cannot take a block, all unbatch, and there are none."""
    if thread.batch is None:
        return NO_BATCHES
    found, before = list[BatchRecorder](), Stack()
    try:
        while isinstance(recorder := thread.batch, BatchRecorder) and recorder.is_on_top():
            found.append(recorder)
            recorder.step_down()
        are_all_batched = thread.batch is None
    finally:
        before.install()
    if are_all_batched:
        return OpenBatches(found)
    recorders.unbatch()
    return NO_BATCHES
