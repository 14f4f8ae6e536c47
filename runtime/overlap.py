"""Tests of whether views share memory. They compare addresses, since two buffers may wrap the same bytes."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.runtime.memory import View

_OVERLAP_EFFORT: Any = 10_000  # NumPy's stubs allow only 0 and -1


def spans_overlap(a: View, b: View) -> bool:
    """Whether the byte ranges of two views on one device meet, gaps between their elements included."""
    first, second = a.buffer.address, b.buffer.address
    return max(first + a.start, second + b.start) < min(first + a.stop, second + b.stop)


def overlap(a: View, b: View) -> bool:
    """Whether two views may share a byte. Those that only interleave, as `v.x` and `v.y`, do not."""
    if a.buffer.device is not b.buffer.device or not spans_overlap(a, b):
        return False
    return a.same_elements(b) or np.may_share_memory(_addresses(a), _addresses(b), max_work=_OVERLAP_EFFORT)


def _addresses(view: View) -> NDArray[Any]:
    """A NumPy array with the view's addresses, which must not be read: they may be a GPU's."""
    interface = {
        "version": 3,
        "typestr": view.buffer.scalar.numpy.str,
        "shape": view.shape,
        "strides": view.strides,
        "data": (view.buffer.address + view.offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
