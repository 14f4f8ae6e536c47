"""The arithmetic of shapes and strides: which bytes a view spans, and what compiled code may assume of it."""

import functools
import math
import struct

from kerngrad.language.types import SCALARS
from kerngrad.protocol.layout import Layout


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
    """All that a view derives from its shape and strides. It hashes by identity.

    Attributes:
        layout: what compiled code may assume.
        low, high: the `span` of the view, in bytes from element 0.
        nbytes: the bytes of its elements, without the gaps between them.
        words: its extents and strides, packed as in a descriptor.
    """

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


geometry_of = functools.lru_cache(maxsize=4096)(Geometry)
"""Interns geometries, as programs make the same few over and over. A duplicate only costs a look-up."""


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
