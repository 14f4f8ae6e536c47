"""Casts of host data, which give what the same cast gives in a kernel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.runtime.fenv import in_default_environment


def convert(data: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Host data cast as a kernel would cast it. Returns `data` itself if it has that type already."""
    return data if data.dtype == dtype else _cast(data, dtype)


@in_default_environment
def _cast(data: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if data.dtype.kind != "f" or dtype.kind not in "iu":
            return data.astype(dtype)
        # Both limits are zero or a power of two, so f64 holds them exactly.
        limits, wide = np.iinfo(dtype), data.astype(np.float64)
        below, above = wide <= float(limits.min), wide >= float(limits.max + 1)
        result = np.where(below | above | np.isnan(wide), 0.0, wide).astype(dtype)
    result[below] = limits.min
    result[above] = limits.max
    return result
