"""The scalars of an array in which a `CustomOp`, a `torch_op` or a `jax_op` has left a derivative.

A later call cannot differentiate through them. An array that is only scratch space has them too, but each
call overwrites them before it reads them. To tell the two apart, they are followed scalar by scalar.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.language.errors import GradientError
from kerngrad.launch import Launch
from kerngrad.runtime import history, recording
from kerngrad.runtime.history import Past
from kerngrad.runtime.memory import Buffer, View
from kerngrad.tangents import Tangents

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
    """Marks that outlast a call. It listens to writes as a tape does, since what others store is constant.

    Attributes:
        name: that of the function that left them.
        block: for a `CustomOp`, the recorder in which they have a derivative.
    """

    def __init__(self, buffer: Buffer, name: str, block: Any) -> None:
        super().__init__(buffer)
        self.name, self.block = name, block and weakref.ref(block)
        self.contents: int | None = None
        """The checksum of memory that others can write."""
        _leftovers[buffer] = self
        with history.lock:
            history.subscribe(buffer, self)

    def save(self, view: View, finer: object) -> None:
        if recording.thread.enclosure is not None:  # That follows the write more closely.
            return
        if view.is_whole() or self.block:  # The block knows what it has written.
            _leftovers.pop(view.buffer, None)
        else:
            self.clear(window(view))

    def save_all(self, buffer: Buffer) -> None:
        """Another library is about to get the memory."""
        if buffer.user is not None and not buffer.is_dropped():
            self.contents = checksum(buffer.whole())


_leftovers: weakref.WeakKeyDictionary[Buffer, Leftover] = weakref.WeakKeyDictionary()


def leftover_in(buffer: Buffer, block: Any) -> Leftover | None:
    """What is left in a buffer that has a derivative in this recorder, or with None in a framework."""
    found = _leftovers.get(buffer)
    if found is None or found.block != (block and weakref.ref(block)):
        return None
    if found.contents is not None and found.contents != checksum(buffer.whole()):
        del _leftovers[buffer]
        return None
    return found


def footprint(launch: Launch, position: int) -> Hashable | None:
    """A key that launches share only if they overwrite the same part of an array. None if data decide."""
    stores = launch.plan.survey.certain_stores
    if all(touch.array != position for touch in stores.touches):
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
    past, tangents, seeds = Past(), Tangents(), dict[Buffer, Any]()
    copies = {
        buffer: past.clone(buffer) for buffer in (launch.views[n].buffer for n in launch.program.writes)
    }
    with recording.paused():
        for buffer, marks in marked.items():
            # Tangents that all differ show a value that moves, and do not cancel.
            ramp = np.random.default_rng(len(seeds)).uniform(1, 2, len(marks.mask()))
            seeds[buffer] = (marks.mask() * ramp).astype(buffer.scalar.numpy)
            recording.write(tangents.of(_flat(copies.get(buffer, buffer))), seeds[buffer])
        try:
            tangents.launch(launch.on([v.on(copies.get(v.buffer, v.buffer)) for v in launch.views]))
        except GradientError:
            return True
    depends = False
    for buffer, copy in copies.items():
        if copy.scalar.kind == "f" and tangents.carries(copy):
            found = copy.device.peek(tangents.of(_flat(copy)))
            depends = depends or bool(((found != 0) & (found != seeds.get(buffer, 0))).any())
            if buffer in marked:
                marked[buffer].mask()[: len(found)] &= found != 0
    return depends


def _flat(buffer: Buffer) -> View:
    return buffer.flat(0, buffer.nbytes)
