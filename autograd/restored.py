"""Saved values, and the private memory in which a backward pass restores them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from kerngrad.runtime import untracked
from kerngrad.runtime.commands import CopyBytes
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.recorders import submit_untracked


class RestoredMemory:
    """Memory as it was at some point of a tape. Where nothing has been undone, it is the present memory."""

    def __init__(self) -> None:
        self.saved: dict[Buffer, SavedBuffer] = {}
        """The buffers that are read straight from what was saved of them."""
        self.clones: dict[Buffer, Buffer] = {}
        """The buffers that have been copied, to be written."""

    def view(self, view: View) -> View:
        """A view for compiled code to read. It is valid only in the bytes that were needed."""
        if (clone := self.clones.get(view.buffer)) is not None:
            return view.on(clone)
        if (saved := self.saved.get(view.buffer)) is not None:
            if not saved.start and view.buffer.padded:  # It keeps its geometry, which is quicker.
                return view.on(saved.copy)
            return View(saved.copy, view.offset - saved.start, view.shape, view.strides, view.rank)
        return view

    def clone(self, buffer: Buffer) -> Buffer:
        """A writable copy of a buffer. What was saved must not be written, as the tape may be run again."""
        if buffer not in self.clones:
            _, start, source = self.saved.pop(buffer, (buffer, 0, buffer))
            clone = self.clones[buffer] = untracked.allocate(buffer.device, buffer.scalar, buffer.nbytes)
            submit_untracked(CopyBytes(clone, start, source, 0, source.nbytes))
        return self.clones[buffer]


class SavedBuffer(NamedTuple):
    """All that earlier launches need of a buffer: its bytes from `start` on, as far as `copy` reaches."""

    buffer: Buffer
    start: int
    copy: Buffer

    def restore(self, memory: RestoredMemory) -> None:
        memory.saved[self.buffer] = self
        memory.clones.pop(self.buffer, None)


class SavedPart(Protocol):
    """The saved values of some or all of the scalars of a view."""

    @property
    def view(self) -> View: ...

    @property
    def nbytes(self) -> int: ...

    def restore(self, memory: RestoredMemory) -> None:
        """Put the scalars back."""


class SavedView(NamedTuple):
    """The saved values of all of a view, as a dense copy."""

    view: View
    copy: View

    @classmethod
    def of(cls, view: View) -> SavedView:
        return cls(view, untracked.dense_copy(view))

    @property
    def nbytes(self) -> int:
        return self.copy.buffer.nbytes

    def restore(self, memory: RestoredMemory) -> None:
        untracked.copy(self.view.on(memory.clone(self.view.buffer)), self.copy)


Saved = SavedBuffer | SavedPart
"""An entry of an undo log."""
