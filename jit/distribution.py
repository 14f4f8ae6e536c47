"""Loop distribution at the launch: which reductions get a nest of their own, and the launches that follow.

`passes/nests/reductions.py` tells what those are. Each part is a variant, with its own proofs and schedule.
A kernel whose outer loop is promoted to an axis is one such part, which may be distributed in its turn.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kerngrad.jit.analysis.intervals import Bounds
from kerngrad.jit.analysis.memo import Dim
from kerngrad.language.types import SCALARS
from kerngrad.protocol.code import Signature
from kerngrad.protocol.nests import Reduction, ReductionPlan, Reductions
from kerngrad.protocol.requests import Extracted, Promoted, Remainder, Variant
from kerngrad.protocol.sums import MOST_ROUNDINGS
from kerngrad.runtime.cpu import packing
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.executable import Call, ErrorSink
from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import Buffer, View

_WORTH_A_NEST = 1 << 18
"""The additions that pay for a launch, and a compile, of their own."""
_UNKNOWN = 1 << 30
"""From here on, the bound of an extent only says that the launch cannot tell it."""
_MOST_WASTE = 2
"""How much larger than the old nest the new one may be, where skewing has added trips that do nothing."""
_FEWEST_LANES = 8
_FEWEST_THREADS = 64
"""With fewer, some workers or lanes would idle."""
_BLOCK = 128
"""The terms that are summed in the array's own type, if there are too many to sum all of them so."""
_SMALL_RESULT = 1 << 16
"""With up to so many elements, each worker caches a copy of the result, and takes whole blocks."""
_SPARE_BYTES = 32 << 20
"""Temporaries may take this much memory, or as much as the launch's largest array if that is more."""
_MOST_KNOWN = 256


class Part(NamedTuple):
    """One of the launches that stand for a distributed one. It takes that one's arguments, and then these."""

    variant: Variant
    dim: Dim
    temporaries: Sequence[int]
    scalars: bytes


@dataclass(frozen=True, eq=False)
class Distribution:
    """The launches for a kernel and its reductions."""

    parts: Sequence[Part]
    temporaries: dict[int, View]
    """The geometry of each temporary, as a view without memory."""

    def launches(self, views: Sequence[View], scalars: bytes) -> list[tuple[Variant, Dim, list[View], bytes]]:
        """Each part's variant, `dim`, views and scalars, given those of the whole launch."""
        return [
            (variant, dim, [*views, *(self.temporaries[n] for n in own)], scalars + more)
            for variant, dim, own, more in self.parts
        ]

    def call(self, calls: Sequence[Call]) -> Call:
        """The call for the whole launch, given that of each part."""
        if len(calls) == 1:
            return calls[0]

        def run(views: Sequence[View], scalars: bytes, sink: ErrorSink | None) -> None:
            with packing.Temporaries() as temporaries:
                made = {n: temporaries.like(x) for n, x in self.temporaries.items()}
                for part, call in zip(self.parts, calls, strict=True):
                    call([*views, *[made[n] for n in part.temporaries]], scalars + part.scalars, sink)

        return run


class Distributor:
    """Decides for the launches of one variant whether its outer loop or its reductions get other launches."""

    def __init__(self, whole: Variant, signature: Signature) -> None:
        self._whole, self._reductions, loop = whole, signature.reductions, signature.outer_loop
        self._extents = self._reductions and Bounds(self._reductions.extents)
        self._counts = loop and Bounds(loop.counts)
        self.arguments = any(each and each.arguments for each in (self._extents, self._counts))
        self._known: dict[object, Distribution | None] = {}

    @staticmethod
    def of(whole: Variant, signature: Signature) -> Distributor | None:
        """The distributor for a variant, unless that gives it no choice."""
        return Distributor(whole, signature) if signature.reductions or signature.outer_loop else None

    def __call__(self, dim: Dim, views: Sequence[View], scalars: bytes) -> Distribution | None:
        """The launches that take the place of one, if any do."""
        counts, extents = (
            each(dim, views, scalars) if each else () for each in (self._counts, self._extents)
        )
        key = counts, extents, dim, max(_SPARE_BYTES, *(view.nbytes for view in views))
        if key in self._known:
            return self._known.get(key)
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        if counts and _is_worth_an_axis(dim, counts[0], counts[1:]):
            found: Distribution | None = Distribution(
                [Part(Promoted(self._whole), (*dim, counts[0]), (), b"")], {}
            )
        else:
            found = self._reductions and _distribute(self._whole, self._reductions, *key[1:])
        return self._known.setdefault(key, found)


def _is_worth_an_axis(dim: Dim, count: int, inner: Sequence[int]) -> bool:
    """Whether a loop is large, and either holds long loops to be jammed, or has few threads to run it."""
    threads, trips = math.prod(dim), max((n for n in inner if n < _UNKNOWN), default=1)
    is_large = _FEWEST_LANES <= count < _UNKNOWN and threads * count * trips >= _WORTH_A_NEST
    return is_large and (trips >= _FEWEST_LANES or threads < _FEWEST_THREADS)


def _distribute(
    whole: Variant, found: Reductions, extents: Sequence[int], dim: Dim, room: int
) -> Distribution | None:
    numbers, parts, temporaries = [], [], dict[int, View]()
    for number, reduction in enumerate(found.candidates):
        if not _pays(reduction, extents):
            continue
        needed = temporaries | {n: _temporary(*found.temporaries[n], extents) for n in reduction.temporaries}
        if sum(view.nbytes for view in needed.values()) <= room:
            numbers.append(number)
            parts.append(_nest(whole, number, reduction, extents))
            temporaries = needed
    if not numbers:
        return None
    return Distribution(
        [Part(Remainder(whole, tuple(numbers)), dim, sorted(temporaries), b""), *parts], temporaries
    )


def _size(variables: Sequence[int], extents: Sequence[int]) -> int:
    return math.prod(extents[v] for v in variables)


def _pays(reduction: Reduction, extents: Sequence[int]) -> bool:
    if not all(0 < extents[v] < _UNKNOWN for v in reduction.variables + reduction.kept):
        return False
    old, summed = _size(reduction.variables, extents), _size(reduction.summed, extents)
    lanes = [v for v in reduction.vectorizable if v in reduction.kept or v == reduction.across]
    return (
        old * reduction.terms >= _WORTH_A_NEST
        and summed > 1
        and _size(reduction.kept, extents) * summed <= _MOST_WASTE * old
        and any(extents[v] >= _FEWEST_LANES for v in lanes)
    )


def _temporary(name: str, variables: Sequence[int], extents: Sequence[int]) -> View:
    scalar, shape = SCALARS[name], tuple(extents[v] for v in variables)
    buffer = Buffer(CPU, scalar, 0, math.prod(shape) * scalar.numpy.itemsize, None, padded=True)
    return View(buffer, 0, shape, dense_strides(shape, scalar.numpy.itemsize), len(shape))


def _nest(whole: Variant, number: int, reduction: Reduction, extents: Sequence[int]) -> Part:
    """The launch of one reduction. A long sum is cut into blocks, for accuracy or for parallelism."""
    across = [v for v in reduction.summed if v == reduction.across and extents[v] >= _FEWEST_LANES]
    summed = [extents[v] for v in reduction.summed if v not in across]
    dim = [extents[v] for v in (*reduction.kept, *across)]
    is_small = _size(reduction.kept, extents) <= _SMALL_RESULT
    cut, length, parallel = -1, 0, False
    if math.prod(summed) * reduction.terms > MOST_ROUNDINGS and (reduction.is_single or is_small):
        cut, terms = len(summed) - 1, reduction.terms
        while terms * summed[cut] <= _BLOCK:
            cut, terms = cut - 1, terms * summed[cut]
        length = max(_BLOCK // terms, 1)
        if parallel := is_small:
            dim[:0] = *summed[:cut], -(-summed[cut] // length)
    words = [*(extents[v] for v in reduction.variables), length]
    plan = ReductionPlan(number, bool(across), cut, parallel)
    return Part(
        Extracted(whole, plan), tuple(dim), reduction.temporaries, struct.pack(f"<{len(words)}q", *words)
    )
