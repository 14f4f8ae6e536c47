"""The scalars of an array in which a `CustomOp`, a `torch_op` or a `jax_op` has left a derivative.

A later call cannot differentiate through them. An array that is only scratch space has them too, but each
call overwrites them before it reads them. To tell the two apart, they are followed scalar by scalar. That
goes on between a framework's calls, where launches and copies pass the marks on to what they compute.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.autograd import undo
from kerngrad.autograd.tangents import Tangents
from kerngrad.autograd.undo import RestoredMemory
from kerngrad.jit.launch import Launch
from kerngrad.language.errors import GradientError
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer, View

Window = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The offset, the shape and the strides of a view. Unlike that, it does not keep its buffer alive."""


def window(view: View) -> Window:
    return view.offset, view.shape, view.strides


def checksum(data: View | NDArray[Any]) -> int:
    values = data.buffer.device.peek(data) if isinstance(data, View) else data
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


class Marks:
    """Some of the scalars of a buffer.

    Attributes:
        stores: the footprints, as `footprint` gives them, of the launches whose stores they are.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.stores: set[Hashable] = set()
        self._itemsize = buffer.scalar.numpy.itemsize
        self._length = -(-buffer.nbytes // self._itemsize)
        self._added: set[Window] = set()
        """What the mask lacks. Most marks are never asked about, and so never need one."""
        self._mask: NDArray[np.bool_] | None = None

    @staticmethod
    def on_all_of(buffer: Buffer) -> Marks:
        (marks := Marks(buffer)).add(window(buffer.whole()))
        return marks

    def add(self, part: Window) -> None:
        self._added.add(part)

    def copy(self) -> Marks:
        result = copy.copy(self)
        result._mask, result._added = self.mask().copy(), set()
        return result

    def mask(self) -> NDArray[np.bool_]:
        """One flag for each scalar of the buffer, which the caller may change."""
        if self._mask is None:
            self._mask = np.zeros(self._length, bool)
        while self._added:
            self._through(self._mask, self._added.pop())[...] = True
        return self._mask

    def meets(self, part: Window) -> bool:
        if self._mask is None and not self._added:
            return False
        return bool(self._through(self.mask(), part).any())

    def clear(self, part: Window) -> None:
        if self._mask is None:
            self._added.discard(part)
        if self._mask is not None or self._added:
            self._through(self.mask(), part)[...] = False

    def _through(self, mask: NDArray[np.bool_], part: Window) -> NDArray[np.bool_]:
        offset, shape, strides = part
        if 0 in shape:
            return mask[:0]
        if any(n % self._itemsize for n in (offset, *strides)):  # a field of a packed record
            return mask
        return np.ndarray(shape, bool, mask, offset // self._itemsize, [n // self._itemsize for n in strides])


class Leftover(Marks):
    """Marks that outlast a call. It listens to writes as a tape does, and unmarks what they overwrite.

    Attributes:
        name: that of the function that left them.
        block: for a `CustomOp`, the recorder in which they have a derivative.
    """

    def __init__(self, buffer: Buffer, name: str, block: Any) -> None:
        super().__init__(buffer)
        self.name, self.block = name, block and weakref.ref(block)
        self.contents: int | None = None
        """The checksum of memory that others can write."""
        buffer.leftover = self
        with undo.lock:
            undo.subscribe(buffer, self)

    def save(self, view: View, finer: object) -> None:
        if recorders.thread.enclosure is not None:  # That follows the write more closely.
            return
        if view.is_whole() or self.block:  # The block knows what it has written.
            view.buffer.leftover = None
        else:
            self.clear(window(view))

    def save_all(self, buffer: Buffer) -> None:
        """Another library is about to get the memory."""
        if buffer.user is not None and not buffer.is_dropped():
            self.contents = checksum(buffer.whole())

    def is_read_through(self, view: View) -> bool:
        """Whether reading a view now, between a framework's calls, gives something with a derivative."""
        if recorders.thread.enclosure is not None or recorders.is_constant(view.buffer):
            return False
        return leftover_in(view.buffer, None) is self and self.meets(window(view))

    def spread_to(self, view: View) -> None:
        """Mark a view that has just been computed from marked scalars."""
        if view.buffer.scalar.kind == "f":
            _renewed(view.buffer, self.name).add(window(view))


def leftover_in(buffer: Buffer, block: Any) -> Leftover | None:
    """What is left in a buffer that has a derivative in this recorder, or with None in a framework."""
    found: Leftover | None = buffer.leftover
    if found is None or found.block != (block and weakref.ref(block)):
        return None
    if found.contents is not None and found.contents != checksum(buffer.whole()):
        buffer.leftover = None
        return None
    return found


def _renewed(buffer: Buffer, name: str) -> Leftover:
    """A framework's leftover in a buffer that has just been written. It is made if there is none."""
    found: Leftover | None = buffer.leftover
    if found is None or found.block:
        found = Leftover(buffer, name, None)
    found.contents = checksum(buffer.whole()) if buffer.foreign else None
    return found


@contextlib.contextmanager
def passed_on(launch: Launch) -> Iterator[None]:
    """Around a launch between a framework's calls. It marks what that keeps or computes of marked scalars."""
    views, plan = launch.views, launch.plan
    found = {view.buffer: left for view in views if (left := leftover_in(view.buffer, None))}
    sources = tuple(
        n
        for n in plan.reads.arrays
        if views[n].buffer in found and found[views[n].buffer].is_read_through(launch.region(plan.reads, n))
    )
    receivers = launch.receivers(sources)
    kept = {
        views[n].buffer: found[views[n].buffer].copy() for n in plan.writes.arrays if views[n].buffer in found
    }
    # It may overwrite only some of the marked scalars, or overwrite them before it reads them.
    if kept and not follow(launch, {**found, **kept}):
        receivers = ()
    elif not sources:  # No trial could be made. It reads no marked scalar, so what it stores is constant.
        kept = {}
    yield
    for buffer, marks in kept.items():
        if marks.mask().any():
            _renewed(buffer, found[buffer].name).mask()[...] = marks.mask()
        else:
            buffer.leftover = None
    for n in receivers:
        found[views[sources[0]].buffer].spread_to(launch.region(plan.writes, n))


def footprint(launch: Launch, position: int) -> Hashable | None:
    """A key that launches share only if they overwrite the same part of an array. None if data decide."""
    stores = launch.plan.survey.certain_stores
    if all(access.array != position for access in stores.accesses):
        return None
    numbers = [node.literal[0] for node in stores.nodes if node.op == "argument"]
    words = [launch.scalars[8 * n : 8 * n + 8] for n in numbers]
    return launch.setting, position, launch.views[position].offset, *words


def follow(launch: Launch, marked: Mapping[Buffer, Marks]) -> bool:
    """Unmark what a launch will overwrite, and say whether what it writes may depend on a marked scalar.

    A trial in forward mode shows both. It runs on copies, and only the marked scalars have tangents.
    """
    if launch.plan.survey.prints:  # The trial would print too.
        return True
    past, tangents, seeds = RestoredMemory(), Tangents(), dict[Buffer, Any]()
    copies = {
        buffer: past.clone(buffer) for buffer in (launch.views[n].buffer for n in launch.program.writes)
    }
    with recorders.paused():
        for buffer, marks in marked.items():
            # Tangents that all differ show a value that moves, and do not cancel.
            ramp = np.random.default_rng(len(seeds)).uniform(1, 2, len(marks.mask()))
            seeds[buffer] = (marks.mask() * ramp).astype(buffer.scalar.numpy)
            recorders.write(tangents.of(_flat(copies.get(buffer, buffer))), seeds[buffer])
        try:
            tangents.launch(launch.on([v.on(copies.get(v.buffer, v.buffer)) for v in launch.views]))
        except GradientError:
            return True
    depends = False
    for buffer, clone in copies.items():
        if clone.scalar.kind == "f" and tangents.carries(clone):
            found = clone.device.peek(tangents.of(_flat(clone)))
            depends = depends or bool(((found != 0) & (found != seeds.get(buffer, 0))).any())
            if buffer in marked:
                marked[buffer].mask()[: len(found)] &= found != 0
    return depends


def _flat(buffer: Buffer) -> View:
    return buffer.flat(0, buffer.nbytes)
