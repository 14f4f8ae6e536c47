"""Checksums of arrays, which show a write that no command has announced."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.runtime import untracked
from kerngrad.runtime.memory import View


def checksum(data: View | NDArray[Any]) -> int:
    """The CRC-32 of the elements of a view or of a NumPy array."""
    values = untracked.peek(data) if isinstance(data, View) else data
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
