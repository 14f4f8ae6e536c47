"""Compiled code, as the compiler hands it to a device and as the cache keeps it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from kerngrad.jit.analysis.intervals import Region
from kerngrad.protocol.layout import Layout
from kerngrad.protocol.reports import Site
from kerngrad.runtime.memory import View

SCALAR_WORDS = {"f32": "d", "f64": "d", "u64": "Q", "bool": "?7x"}
"""How `struct` packs a scalar argument into its 8-byte word, where that is not as "q".

An f32 goes as an f64, and the kernel rounds it, since `struct` would do that in the caller's rounding mode.
"""


class Target(NamedTuple):
    """What to compile for. Its repr is part of cache keys."""

    kind: str
    """"cpu" or "cuda"."""
    architecture: str
    lanes: int = 0
    """On the CPU, the SIMD width if it is not the machine's own."""
    broad: bool = False
    """Whether the launch that asks for the code could fill the widest groups of lanes."""
    long_rows: bool = False
    """Whether it is large, and each of its rows fills a group. See the pass `vectorize`."""


class ExtraArray(NamedTuple):
    """An argument that a pass added after the kernel's own arrays. `kernel.func` defines the roles."""

    role: str
    source: int
    layout: Layout


class Code(NamedTuple):
    image: bytes
    """An object file, or PTX."""
    sites: Sequence[Site]
    scratch: Sequence[tuple[int, int | None]]
    """Each array that takes scratch copies, and how many scalars a thread may add to it. None if it must."""
    cost: int
    """An estimate of the instructions in one thread."""
    sums: bool
    """Whether all threads add to one element."""
    banded: bool
    """Whether threads of nearby rows must not run at the same time. See the pass `assume`."""
    stack: int = 0
    """The bytes of its locals."""
    collides: bool = False
    """Whether it adds to f32 elements with atomics, even if it has all of its scratch copies."""


class Witness(Protocol):
    """Is told when a launch on a GPU has failed, which is known only later. One on the CPU just raises."""

    failure: BaseException | None


Call = Callable[[Sequence[View], bytes, Witness | None], object]
"""Launches code on one `dim`, given views that are always of the same geometries, and the scalars."""

Parts = Callable[[Sequence[View], bytes], Mapping[int, Region]]
"""For the same views and scalars, the part that a launch adds to, of each array for which that is known."""


class Executable(abc.ABC):
    """Code that is loaded on a device."""

    def __init__(self, code: Code) -> None:
        self.code = code

    @abc.abstractmethod
    def bind(self, dim: tuple[int, ...], views: Sequence[View], reach: int, parts: Parts | None) -> Call:
        """Its launch on a `dim` that is not empty, with a view like these for each array and extra array.

        If the code is banded, threads may meet when they are up to `reach` apart along the first axis.
        """
