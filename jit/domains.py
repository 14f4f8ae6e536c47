"""How `jit/` launches on sparse grids without knowing them: `api/spatial/` implements this interface."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kerngrad.jit.program import Program
from kerngrad.protocol.layout import Layout
from kerngrad.runtime.memory import View


class Expansion(NamedTuple):
    """An ordinary launch, of a kernel on plain arrays."""

    program: Program[Any]
    dim: tuple[int, ...]
    views: Sequence[View]
    scalars: bytes


class LaunchDomain:
    """An index space that a kernel can take as an array or as its `dim`, and that is not a plain array.

    A launch with one is expanded into ordinary launches, so that tapes and devices need know nothing of it.
    The methods are private since users see the subclasses. Any one domain of a launch expands all of it.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _launch(
        self, program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes, check_races: bool | None
    ) -> None:
        """Make a launch whose `dim` is a domain, or that has a `DomainView` among its views."""
        raise NotImplementedError

    def _expand(self, program: Program[Any], dim: Any, views: Sequence[Any], scalars: bytes) -> Expansion:
        """The ordinary launch that would do the work of such a launch. Nothing runs."""
        raise NotImplementedError


class DomainView(NamedTuple):
    """Stands among a launch's views for one leaf of a domain's element type, as if it were dense."""

    domain: LaunchDomain
    number: int
    layout: Layout


def domain_of(dim: object, views: Sequence[object]) -> LaunchDomain | None:
    """One of the domains of a launch, if it has any."""
    if isinstance(dim, LaunchDomain):
        return dim
    return next((view.domain for view in views if isinstance(view, DomainView)), None)
