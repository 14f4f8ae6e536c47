"""The threads on which a launch is rehearsed."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.jit.analysis.memo import Dim

_IN_ORDER = 1 << 12
"""A launch of up to so many threads is taken as it stands."""
_WHOLE = 1 << 17
"""Up to so many, all are in the sample."""
_TILE = 64
_SCATTERED_PER_TILE = 192
_LEAST_TILES, _MOST_TILES = 256, 1024


def every_thread(dim: Dim) -> NDArray[Any]:
    """One thread in each row, in order."""
    return np.indices(dim).reshape(len(dim), -1).T


def sample_threads(dim: Dim) -> NDArray[Any]:
    """Different threads, one in each row. Any long stretch from the start is a fair sample too.

    Tiles of neighbours, the first and the last among them, find the races between those. Scattered threads
    find collisions between distant ones: if each of n threads has a rival, about m * m / (2 * n) such
    pairs are among m of them.
    """
    count, extents = math.prod(dim), np.array(dim)
    if count <= _IN_ORDER:
        return every_thread(dim)
    side = max(round(_TILE ** (1 / np.count_nonzero(extents > 1))), 3)
    tile = every_thread(tuple(min(extent, side) for extent in dim))
    tiles = min(max(8 * math.isqrt(count) // _SCATTERED_PER_TILE, _LEAST_TILES), _MOST_TILES, count // _TILE)
    # The sample is the same in each run, and takes nothing from the user's streams.
    generator = np.random.default_rng(0)
    corners = generator.integers(extents - tile[-1], size=(tiles, 1, len(dim)))
    corners[0], corners[1] = 0, extents - tile[-1] - 1
    scattered = generator.integers(extents, size=(tiles, _SCATTERED_PER_TILE, len(dim)))
    threads = np.concatenate([corners + tile, scattered], axis=1).reshape(-1, len(dim))
    if count <= _WHOLE:
        threads = np.concatenate([threads, every_thread(dim)])
    _, firsts = np.unique(np.ravel_multi_index(tuple(threads.T), dim), return_index=True)
    return threads[np.sort(firsts)]
