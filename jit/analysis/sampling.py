"""Chooses the threads of a launch that its instrumented run executes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.jit.analysis.memo import Dim

_IN_ORDER = 1 << 12
"""A launch of up to this many threads is run whole, and in order."""
_WHOLE = 1 << 17
"""Up to this many threads, the sample has all of them."""
_TILE = 64
_SCATTERED_PER_TILE = 192
_LEAST_TILES, _MOST_TILES = 256, 1024


def every_thread(dim: Dim) -> NDArray[Any]:
    """The indices of all the threads of a launch, in order, with one thread in each row."""
    return np.indices(dim).reshape(len(dim), -1).T


def sample_threads(dim: Dim) -> NDArray[Any]:
    """Sample a launch's threads, one in each row and none twice. Any long prefix is a fair sample too.

    Tiles of neighbouring threads, which include the first and the last, find races between neighbours.
    Scattered threads find races between distant ones, by the birthday bound: if each of n threads races with
    one other, about m * m / (2 * n) such pairs are among m of them.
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
