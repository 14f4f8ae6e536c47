"""Finds formulas for the extents of a function's results, from shape inference at a few concrete sizes.

`torch.compile` wants those in terms of symbolic sizes, which a function of `kg.Array`s cannot take. A formula
that fits every probe may still be wrong elsewhere, so each real run is checked against it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

Formula = Callable[[Sequence[Any]], Any]
"""Gives an extent from the sizes of a call: the extents of its inputs, and its integers."""
Symbol = TypeVar("Symbol", bound=Hashable)
_MOVES: tuple[Callable[[int], int], ...] = (
    lambda n: n + 1,
    lambda n: 2 * n,
    lambda n: 2 * n + 3,
    lambda n: min(n, 2),
)


def probes(hints: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
    """Other values for symbols. They move alone and together, as a function may need some to be equal."""
    groups = [{symbol} for symbol in hints]
    groups += [{symbol for symbol in hints if hints[symbol] == hint} for hint in hints.values()]
    groups.append(set(hints))
    for group in dict.fromkeys(map(frozenset, groups)):
        for move in _MOVES:
            yield {symbol: move(hint) if symbol in group else hint for symbol, hint in hints.items()}


def fit(sizes: Sequence[Sequence[int]], extents: Sequence[int], symbolic: Sequence[int]) -> Formula | None:
    """The simplest formula that gives each probe's extent from its sizes, of which some are `symbolic`."""
    if len(set(extents)) == 1:
        return lambda _: extents[0]
    for term in _terms(symbolic):
        values = [term(each) for each in sizes]
        (low, first), (high, last) = min(pairs := [*zip(values, extents, strict=True)]), max(pairs)
        if low == high or first == last:
            continue
        # The slope is a whole number, as in `3 * n - 1`, or one over that, as in `(n + 1) // 2`.
        slope = (last - first) / (high - low)
        scale, divisor = (round(slope), 1) if abs(slope) >= 1 else (1, max(round(1 / slope), 1))
        for shift in range(min(divisor, 64)):
            offsets = {extent - (scale * value + shift) // divisor for value, extent in pairs}
            if len(offsets) == 1:
                return _affine(term, scale, shift, divisor, *offsets)
    return None


def _affine(term: Formula, scale: int, shift: int, divisor: int, offset: int) -> Formula:
    return lambda sizes: (scale * term(sizes) + shift) // divisor + offset


def _terms(symbolic: Sequence[int]) -> Iterator[Formula]:
    """Each symbolic size, and then the products and sums of two and of three."""
    for count in (1, 2, 3):
        for chosen in itertools.combinations_with_replacement(symbolic, count):
            for combine in (math.prod, sum):
                yield _combined(combine, chosen)


def _combined(combine: Callable[[list[Any]], Any], chosen: Sequence[int]) -> Formula:
    return lambda sizes: combine([sizes[n] for n in chosen])
