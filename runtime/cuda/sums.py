"""The host's side of deterministic sums: the bins of a launch, and additions of views in a fixed order."""

import numpy as np

from kerngrad.language import types
from kerngrad.protocol.cuda_abi import BINS_BYTES
from kerngrad.runtime.cuda.strided import Strided
from kerngrad.runtime.memory import View

_ENTRY_BYTES = BINS_BYTES + 8


class Bins:
    """Zeroed bins for what a launch adds to a view. See `protocol/cuda_abi.py`.

    Attributes:
        words: the two scratch arguments of the kernel.
    """

    def __init__(self, view: View, most_terms: int | None) -> None:
        """Bins for each scalar in the view's span, or a hash table if one for `most_terms` is smaller."""
        buffer, size = view.buffer, view.buffer.scalar.numpy.itemsize
        self._scalars = buffer.flat(view.start, view.stop)
        (count,), log2_entries = self._scalars.shape, (most_terms or 0).bit_length() + 1
        self._is_dense = most_terms is None or count * BINS_BYTES <= _ENTRY_BYTES << log2_entries
        count, stride = (count, BINS_BYTES) if self._is_dense else (1 << log2_entries, _ENTRY_BYTES)
        memory = buffer.device.allocate(types.f64, count * stride, True)
        self._bins = View(memory, 0, (count,), (stride,), 1)
        origin = (memory.address - BINS_BYTES // size * (buffer.address + view.start)) % 2**64
        self.words = (origin, 1) if self._is_dense else (memory.address + log2_entries, 0)

    def merge(self, strided: Strided) -> None:
        """Add each sum to its scalar."""
        if self._is_dense:
            strided.apply("merge", self._scalars, self._bins)
        else:
            strided.apply("merge_table", View(self._scalars.buffer, 0, (), (), 0), self._bins)


def scatter_in_order(strided: Strided, dst: View, src: View) -> None:
    """Add `src` to a view of f64 that overlaps itself or is broadcast, without atomics."""
    shape = np.broadcast_shapes(dst.shape, src.shape)
    if 0 in shape:
        return
    terms = dst.buffer.device.dense(types.f64, shape)
    strided.apply("copy", terms, src)
    strides = (0,) * (len(shape) - len(dst.shape))
    strides += tuple(
        stride if extent > 1 else 0 for extent, stride in zip(dst.shape, dst.strides, strict=True)
    )
    for axis, extent in enumerate(shape):
        while not strides[axis] and extent > 1:  # Pairwise summation, of the upper half into the lower.
            half = extent // 2
            strided.apply("add", _slice(terms, axis, 0, half), _slice(terms, axis, extent - half, half))
            terms = _slice(terms, axis, 0, extent := extent - half)
    _add_by_slices(strided, View(dst.buffer, dst.offset, terms.shape, strides, 0), terms)


def _add_by_slices(strided: Strided, dst: View, src: View) -> None:
    """Add views of one shape. Where the target overlaps itself, go along its shortest axis in turn."""
    if not dst.layout.overlapping:
        strided.apply("add", dst, src)
        return
    extent, axis = min((extent, axis) for axis, extent in enumerate(dst.shape) if extent > 1)
    for index in range(extent):
        _add_by_slices(strided, _slice(dst, axis, index, 1), _slice(src, axis, index, 1))


def _slice(view: View, axis: int, start: int, extent: int) -> View:
    shape = (*view.shape[:axis], extent, *view.shape[axis + 1 :])
    return View(view.buffer, view.offset + start * view.strides[axis], shape, view.strides, view.rank)
