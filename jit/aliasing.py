"""Alias analysis of a launch's arrays, from their addresses."""

from collections.abc import Sequence

from kerngrad.protocol.summaries import Aliasing
from kerngrad.runtime.memory import View


def placement_of(views: Sequence[View]) -> tuple[tuple[int, ...], ...]:
    """How the views overlap, wherever they lie. Foreign buffers may overlap too, so this goes by address.

    It has an entry for each view that starts before an earlier one ends: its position, that of the view
    before it in memory, the bytes between their starts, and which buffer each of the two has.
    """
    spans = []
    for position, view in enumerate(views):
        if view.start < view.stop:
            address = view.buffer.address
            spans.append((address + view.start, address + view.stop, position))
    spans.sort()
    found, furthest_stop, last_start, last = [], 0, 0, 0
    for start, stop, position in spans:
        if start < furthest_stop:
            buffers = [view.buffer for view in views]
            found.append(
                (position, last, start - last_start, *[buffers.index(buffers[n]) for n in (position, last)])
            )
        if stop > furthest_stop:
            furthest_stop = stop
        last_start, last = start, position
    return tuple(found)


def aliasing_of(views: Sequence[View]) -> Aliasing | None:
    """How the views of a launch share memory, in the compiler's terms. None if no two overlap."""
    if not (placement := placement_of(views)):
        return None
    runs: dict[int, list[int]] = {}
    for position, before, *_ in placement:
        runs[position] = runs.setdefault(before, [before])
        runs[position].append(position)
    groups = [min(runs.get(position, [position])) for position in range(len(views))]
    first: dict[object, int] = {}
    must_alias = [
        first.setdefault((groups[position], view.buffer, view.descriptor, view.layout), position)
        for position, view in enumerate(views)
    ]
    return Aliasing(tuple(groups), tuple(must_alias))
