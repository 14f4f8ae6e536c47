"""Buffers, which own memory, and views, which give it a shape."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.language.types import SCALARS, ScalarType
from kerngrad.protocol.layout import Layout

if TYPE_CHECKING:
    from kerngrad.runtime.device import Device

MAX_EXTENT = 2**31 - 1
"""The longest axis: kernels see extents and thread indices as i32."""

_OVERLAP_EFFORT: Any = 10_000  # NumPy's stubs allow only 0 and -1
_pack_address = struct.Struct("<Q").pack


class Buffer:
    """One allocation of one scalar type on a device. It hashes by identity.

    Attributes:
        owner: the device's handle, which keeps the memory alive.
        foreign: others can write the memory without our knowledge (NumPy, DLPack).
        padded: `PADDING` bytes before and after it may be read.
        borrowed: it stands for a bare NumPy argument of one launch.
        form: for foreign memory, the offset, shape and strides of the array that it came as.
        grad: a buffer of the same size, so that any view of this one maps onto it.
        dual: likewise the tangent that forward mode left, if any.
        leftover: None, or the `Leftover` that marks the derivatives which an operation has left in it.
        suspended: what is read from it counts as a constant.
        tapes: None, or the live tapes that need the present contents.
        views: None, or all the views that have been made on it, which it needs if it is to `move`.
        user: None, or a weak reference to the array that it was allocated for, which its views keep alive.
    """

    __slots__ = (
        "__weakref__",
        "address",
        "borrowed",
        "device",
        "dual",
        "foreign",
        "form",
        "grad",
        "leftover",
        "nbytes",
        "owner",
        "padded",
        "requires_grad",
        "scalar",
        "suspended",
        "tapes",
        "user",
        "views",
        "writable",
    )

    def __init__(
        self,
        device: Device,
        scalar: ScalarType,
        address: int,
        nbytes: int,
        owner: object,
        padded: bool = False,
    ) -> None:
        self.device = device
        self.scalar = scalar
        self.address = address
        self.nbytes = nbytes
        self.owner: Any = owner
        self.padded = padded
        self.foreign = False
        self.borrowed = False
        self.writable = True
        self.requires_grad = False
        self.form: tuple[int, tuple[int, ...], tuple[int, ...]] | None = None
        self.grad: Buffer | None = None
        self.dual: Buffer | None = None
        self.leftover: Any = None
        self.suspended = False
        self.tapes: Any = None
        self.user: Callable[[], object] | None = None
        self.views: list[View] | None = None

    def move(self) -> None:
        """Take its contents and its `views` to new memory."""
        copy = self.device.allocate(self.scalar, self.nbytes, False)
        self.device.copy_bytes(copy, 0, self, 0, self.nbytes)
        views, self.views, self.address, self.owner = self.views, None, copy.address, copy.owner
        for view in views or ():
            view.descriptor = _pack_address(self.address + view.offset) + view.geometry.words

    def whole(self) -> View:
        """A view that has each scalar of the buffer once."""
        if self.form and not (view := View(self, *self.form, len(self.form[1]))).layout.overlapping:
            return view
        return self.flat(0, self.nbytes)

    def flat(self, start: int, stop: int) -> View:
        """A view of the scalars between two bytes."""
        size = self.scalar.numpy.itemsize
        return View(self, start, ((stop - start) // size,), (size,), 1)

    def as_integers(self) -> Buffer:
        """The same memory as unsigned integers, unknown to any tape."""
        scalar = SCALARS[f"u{8 * self.scalar.numpy.itemsize}"]
        return Buffer(self.device, scalar, self.address, self.nbytes, self.owner, self.padded)

    def is_dropped(self) -> bool:
        """Whether the user had an array on this buffer, and has none any more."""
        return self.user is not None and self.user() is None

    def zeros(self, scalar: ScalarType | None = None) -> Buffer:
        """A zeroed buffer onto which any view of this one maps, perhaps of another type of the same size."""
        buffer = self.device.allocate(scalar or self.scalar, self.nbytes, True)
        buffer.form = self.form
        return buffer

    def __repr__(self) -> str:
        return f"<Buffer of {self.nbytes} bytes of {self.scalar.name} on {self.device.name}>"


class View:
    """A strided window on a buffer. Only `Buffer.move` modifies it.

    Attributes:
        offset: the position of element 0 in the buffer. Like `strides`, it counts bytes.
        shape: the `rank` outer axes, then the axes of a vector or matrix element.
        start, stop: the bytes of the buffer that the view spans; equal if it is empty.
        layout: what compiled code may assume about the view.
        geometry: stands for everything but where the view lies. It is quick to hash and to compare.
        descriptor: what compiled code is passed, as little-endian 64-bit words: the address of
            element 0, every extent, every stride.
    """

    __slots__ = (
        "buffer",
        "descriptor",
        "geometry",
        "layout",
        "offset",
        "rank",
        "shape",
        "start",
        "stop",
        "strides",
    )

    def __init__(
        self, buffer: Buffer, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], rank: int
    ) -> None:
        self.geometry = geometry = _geometry(buffer.scalar.name, shape, strides, rank, buffer.padded)
        self.layout = geometry.layout
        self.buffer = buffer
        self.offset = offset
        self.shape = shape
        self.strides = strides
        self.rank = rank
        self.start = offset + geometry.low
        self.stop = offset + geometry.high
        self.descriptor = _pack_address(buffer.address + offset) + geometry.words
        if buffer.views is not None:
            buffer.views.append(self)

    def on(self, buffer: Buffer) -> View:
        """The same window on another buffer of the same scalar type, such as the gradient."""
        view = View.__new__(View)
        view.buffer = buffer
        view.offset = self.offset
        view.shape = self.shape
        view.strides = self.strides
        view.rank = self.rank
        view.start = self.start
        view.stop = self.stop
        view.layout = self.layout
        view.geometry = self.geometry
        view.descriptor = _pack_address(buffer.address + self.offset) + self.geometry.words
        if buffer.views is not None:
            buffer.views.append(view)
        return view

    @property
    def nbytes(self) -> int:
        """Those of its elements, without the gaps between them."""
        return self.geometry.nbytes

    def is_whole(self) -> bool:
        """Whether this view, whose elements must be distinct, has all those of its buffer."""
        buffer = self.buffer
        return self.geometry.nbytes == (buffer.whole() if buffer.form else buffer).nbytes

    def same_elements(self, other: View) -> bool:
        """Whether each index names the same memory in both views."""
        return self.descriptor == other.descriptor and self.buffer.device is other.buffer.device

    def __repr__(self) -> str:
        return f"<View of shape {self.shape}, strides {self.strides}, at {self.offset} in {self.buffer}>"


def overlap(a: View, b: View) -> bool:
    """Whether two views may share a byte. Those that only interleave, as `v.x` and `v.y`, do not."""
    first, second = a.buffer.address, b.buffer.address
    if a.buffer.device is not b.buffer.device:
        return False
    if max(first + a.start, second + b.start) >= min(first + a.stop, second + b.stop):
        return False
    return a.same_elements(b) or np.may_share_memory(_outline(a), _outline(b), max_work=_OVERLAP_EFFORT)


def _outline(view: View) -> NDArray[Any]:
    """A NumPy array with the view's addresses, which must not be read: they may be a GPU's."""
    interface = {
        "version": 3,
        "typestr": view.buffer.scalar.numpy.str,
        "shape": view.shape,
        "strides": view.strides,
        "data": (view.buffer.address + view.offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def foreign_view(
    device: Device,
    scalar: ScalarType,
    data: Any,
    address: int,
    rank: int,
    owner: Callable[[Any, int, int], object],
) -> View:
    """A view, on a new buffer, of others' memory at `address` that the NumPy array `data` describes.

    `owner` makes the buffer's owner from `data` and the address and size of the bytes that it spans.
    """
    shape, strides = data.shape, data.strides
    low, high = span(shape, strides, data.itemsize)
    buffer = Buffer(device, scalar, address + low, high - low, owner(data, address + low, high - low))
    buffer.foreign = True
    buffer.form = -low, shape, strides
    buffer.writable = data.flags.writeable
    return View(buffer, -low, shape, strides, rank)


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The byte strides of a C-contiguous array."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The first byte of a strided array and the byte after its last, counted from element 0."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


_layouts: dict[Layout, Layout] = {}


class Geometry:
    """All that a view derives from its shape and strides. It hashes by identity."""

    __slots__ = ("high", "layout", "low", "nbytes", "words")

    def __init__(
        self, scalar: str, shape: tuple[int, ...], strides: tuple[int, ...], rank: int, padded: bool
    ) -> None:
        # Only the innermost strides are worth a specialization: they turn gathers into plain vector loads.
        outer, itemsize = max(rank - 1, 0), SCALARS[scalar].numpy.itemsize
        dense = dense_strides(shape[outer:], itemsize)
        packed = 0 in shape or all(
            extent == 1 or stride == wanted
            for extent, stride, wanted in zip(shape[outer:], strides[outer:], dense, strict=True)
        )
        static: tuple[int | None, ...] = dense if packed else (None,) * len(dense)
        if not packed and rank and strides[outer] == itemsize:
            static = (itemsize, *static[1:])  # "soa": how far apart the components lie depends on the length
        layout = Layout(
            scalar,
            (None,) * rank + shape[rank:],
            (None,) * outer + static,
            _may_overlap(shape, strides, itemsize),
            padded,
        )
        self.layout = _layouts.setdefault(layout, layout)
        self.low, self.high = span(shape, strides, itemsize)
        self.nbytes = math.prod(shape) * itemsize
        self.words = struct.pack(f"<{2 * len(shape)}q", *shape, *strides)


_geometry = functools.lru_cache(maxsize=4096)(Geometry)
"""Programs make the same few over and over. One that is made twice only costs its users a second look-up."""


def _may_overlap(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """False if each axis steps over all that the finer axes span, as in any slice of a dense array."""
    if 0 in shape:
        return False
    covered = itemsize
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < covered:
            return True
        covered += stride * (extent - 1)
    return False
