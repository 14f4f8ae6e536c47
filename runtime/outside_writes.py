"""Finds writes that another library makes to shared memory in a graph's block, as no replay would."""

from collections.abc import Iterable

from kerngrad.language.errors import GraphError, calling_frame
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import holds
from kerngrad.runtime.overlap import spans_overlap


class OutsideWrites:
    """Keeps a copy of each piece of foreign memory that the block has used, as its commands have left it."""

    def __init__(self) -> None:
        self._copies: dict[object, tuple[View, Buffer]] = {}

    def before(self, views: Iterable[View]) -> None:
        """Raise if the memory that a command is about to use is not as earlier commands left it."""
        for view in views:
            whole = view.buffer.whole()  # Each launch on NumPy data has a buffer of its own.
            if (key := (whole.buffer.device, whole.descriptor)) not in self._copies:
                self._check([each for each in self._copies.values() if spans_overlap(each[0], whole)])
                self._copies[key] = whole, _copy(whole.buffer)
            elif not holds(view, self._copies[key][1]):
                raise _refusal()

    def after(self, written: Iterable[View]) -> None:
        """Accept what a command has written."""
        for view in written:
            for whole, copy in self._copies.values():
                if whole.buffer.device is view.buffer.device and spans_overlap(whole, view):
                    shift = view.buffer.address - whole.buffer.address
                    start, stop = max(view.start + shift, 0), min(view.stop + shift, copy.nbytes)
                    copy.device.copy_bytes(copy, start, whole.buffer, start, stop - start)

    def finish(self) -> None:
        """Raise if any of the memory has changed since its last use, and free the copies."""
        copies, self._copies = self._copies, {}
        self._check(copies.values())

    def _check(self, copies: Iterable[tuple[View, Buffer]]) -> None:
        if not all(holds(whole, copy) for whole, copy in copies):
            raise _refusal()


def _copy(buffer: Buffer) -> Buffer:
    copy = buffer.device.allocate(buffer.scalar, buffer.nbytes, False)
    buffer.device.copy_bytes(copy, 0, buffer, 0, buffer.nbytes)
    return copy


def _refusal() -> GraphError:
    return GraphError(
        "memory that this block uses has been written through NumPy or DLPack, which a graph cannot replay",
        [calling_frame()],
        "Write it between replays, or through a kg.Array, as in `kg.asarray(data).assign(...)`.",
    )
