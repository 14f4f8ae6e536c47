"""How a sparse grid is cut into blocks, and the shape of the tree that finds them.

The tree is one array of integers. It starts with an empty node, which every missing branch points to, and
then comes the root. An entry holds the offset of a node or, on the last level, a block's slot in the pool.
Slot 0 is a block of zeros that nothing writes. So a look-up is one load a level, with no branch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from kerngrad.language.lazy import cached_property

MAX_KEY_BITS = 62
_ROOT_BITS = 12
_NODE_BITS = 8


class Field(NamedTuple):
    """Some bits of a block's coordinate along `axis`, and where they stand in the index into a node."""

    axis: int
    shift: int
    width: int
    position: int


class Level(NamedTuple):
    """One level of the tree: the fields that make up the index into its nodes, and that index's bits."""

    fields: tuple[Field, ...]
    width: int
    below: int
    """The bits of all later levels. A block's *key* is its indices on all levels, side by side."""


@dataclass(frozen=True)
class Blocking:
    """All that compiled code assumes about a grid. As text it reads `8x8:13x13`."""

    block: tuple[int, ...]
    bits: tuple[int, ...]
    """The number of bits in a block's coordinate along each axis."""

    @classmethod
    def of(cls, shape: tuple[int, ...], block: tuple[int, ...]) -> Blocking:
        """The blocking of a grid of some shape, in blocks of some shape."""
        bits = [(max(n - 1, 0) // side).bit_length() for n, side in zip(shape, block, strict=True)]
        # Small grids all get a full root, so that they share their code.
        while sum(bits) < _ROOT_BITS:
            bits[bits.index(min(bits))] += 1
        return cls(block, tuple(bits))

    @classmethod
    def parse(cls, text: str) -> Blocking:
        """The inverse of `str`. It raises ValueError for text that is no valid blocking."""
        block, bits = (tuple(map(int, part.split("x"))) for part in text.split(":"))
        if len(block) != len(bits) or min(block) < 1 or min(bits) < 0 or not 0 < sum(bits) <= MAX_KEY_BITS:
            raise ValueError(text)
        return cls(block, bits)

    def __str__(self) -> str:
        return ":".join("x".join(map(str, part)) for part in (self.block, self.bits))

    @cached_property
    def cells(self) -> int:
        return math.prod(self.block)

    @property
    def wide(self) -> bool:
        """Whether keys need 64 bits."""
        return sum(self.bits) > 30

    @property
    def root(self) -> int:
        """The offset of the root."""
        return max((1 << level.width for level in self.levels[1:]), default=0)

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """The tree's levels, from the root down. Each node covers as nearly a cube as it can."""
        rest = max(sum(self.bits) - _ROOT_BITS, 0)
        count = -(-rest // _NODE_BITS)
        widths = [(rest + n) // count for n in range(count)] + [sum(self.bits) - rest]
        taken, levels = [0] * len(self.bits), []
        for width in widths:
            before = list(taken)
            for _ in range(width):
                axes = [axis for axis, bits in enumerate(self.bits) if taken[axis] < bits]
                taken[min(reversed(axes), key=taken.__getitem__)] += 1
            sizes = [new - old for new, old in zip(taken, before, strict=True)]
            fields = [
                Field(axis, before[axis], n, sum(sizes[axis + 1 :])) for axis, n in enumerate(sizes) if n
            ]
            levels.append(Level(tuple(fields), width, sum(before)))
        return tuple(reversed(levels))
