"""Copies of views, by which later writes to them are rolled back."""

from collections.abc import Callable, Iterable

from kerngrad.runtime import untracked
from kerngrad.runtime.memory import Buffer, View


class Snapshots:
    """What some views held when each was first saved."""

    def __init__(self, views: Iterable[View] = ()) -> None:
        self._copies: dict[tuple[Buffer, bytes], tuple[View, View]] = {}
        for view in views:
            self.save(view)

    @property
    def views(self) -> list[View]:
        """The views that have been saved."""
        return [view for view, _ in self._copies.values()]

    def save(self, view: View, source: View | None = None) -> None:
        """Keep what a view holds, or what `source` holds in its place, unless it has been saved already."""
        if (key := (view.buffer, view.descriptor)) not in self._copies:
            self._copies[key] = view, untracked.dense_copy(source or view)

    def restore(self, copy: Callable[[View, View], None]) -> None:
        """Put the contents back, by `tracked.copy` or `untracked.copy`. In an overlap the oldest wins."""
        for view, contents in reversed(list(self._copies.values())):
            copy(view, contents)
