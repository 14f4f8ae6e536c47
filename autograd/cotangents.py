"""The state of one backward pass: a shadow for each buffer that has cotangents, and the gradients so far."""

from collections import defaultdict

from kerngrad.autograd.restored import RestoredMemory
from kerngrad.runtime import recorders, untracked
from kerngrad.runtime.executable import ErrorSink
from kerngrad.runtime.memory import Buffer, View


class Cotangents:
    """What the nodes of a tape read and update as they are reversed. None of it is the user's memory.

    Attributes:
        check_nan: whether adjoints raise where a derivative stops being finite.
        is_unrecorded: whether the stack of recorders is empty for this pass.
        memory: the forward pass's arrays, as they were at this point.
        shadows: for each buffer, the cotangents of what it holds at this point. Those absent are zero.
        totals: in f64, the part of a shadow's cotangents that has been moved out of it.
        gradients: what has been found for each watched buffer. Those absent are zero.
    """

    def __init__(self, check_nan: bool = False) -> None:
        self.check_nan = check_nan
        self.is_unrecorded = recorders.thread.base is None
        self.memory = RestoredMemory()
        self.shadows: dict[Buffer, View] = {}
        self.totals: dict[Buffer, View] = {}
        self.gradients: dict[Buffer, Buffer] = {}
        self.sink = ErrorSink()
        self._spares: dict[tuple[object, int], list[View]] = defaultdict(list)
        """A free list of the shadows that have ended, by device and size."""
        self._spare_bytes = 0

    def gradient(self, buffer: Buffer) -> Buffer:
        """What has been found for a watched buffer, allocated as zeros on first use."""
        if buffer not in self.gradients:
            self.gradients[buffer] = untracked.zeros_like(buffer)
        return self.gradients[buffer]

    def shadow(self, view: View) -> View:
        """All the cotangents of a view."""
        self.merge_total(view.buffer)
        return self.accumulator(view)

    def merge_total(self, buffer: Buffer) -> None:
        """Add a buffer's f64 total, if it has one, back to its shadow."""
        if (total := self.totals.pop(buffer, None)) is not None:
            untracked.add(self.shadows[buffer].buffer.whole(), total)

    def accumulator(self, view: View) -> View:
        """The shadow of a view, to be added to. It lacks what has been moved to `totals`."""
        buffer = view.buffer
        if (shadow := self.shadows.get(buffer)) is None:
            if spares := self._spares[buffer.device, buffer.nbytes]:
                shadow = spares.pop()
                self._spare_bytes -= buffer.nbytes
            if shadow is not None and shadow.buffer.scalar is buffer.scalar:
                shadow.buffer.source_geometry = buffer.source_geometry
                untracked.clear(shadow.buffer)
            else:
                shadow = view.on(untracked.zeros_like(buffer))
            self.shadows[buffer] = shadow
        if shadow.geometry is not view.geometry or shadow.offset != view.offset:
            shadow = self.shadows[buffer] = view.on(shadow.buffer)
        return shadow
