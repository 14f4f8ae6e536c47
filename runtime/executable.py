"""Compiled code that is loaded on a device, and the calls that launch it."""

import abc
from collections.abc import Callable, Mapping, Sequence

from kerngrad.protocol.code import Code
from kerngrad.runtime.memory import Region, View


class ErrorSink:
    """Keeps the first failure among some launches, such as a tape's. A GPU reports one only later."""

    __slots__ = ("__weakref__", "failure")

    def __init__(self) -> None:
        self.failure: BaseException | None = None


Call = Callable[[Sequence[View], bytes, ErrorSink | None], object]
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

        If the code is colored, threads may meet when they are up to `reach` apart along the first axis.
        """
