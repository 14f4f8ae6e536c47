"""Settings of the Python interpreter that make the compiler, and above all its import, quicker."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from kerngrad.language.lazy import cached_property

_MOST_UNEXAMINED = 1_000_000
"""How many objects compiles may leave before a full collection. That is about 100 MB."""

_unexamined = 0
_program_freezes = False
"""Whether the program has called `gc.freeze`, whose effect a promotion would undo."""
_pausers: set[object] = set()
"""The blocks that have turned the collector off. A forked child turns it on, as it may never end them."""
os.register_at_fork(after_in_child=lambda: gc.enable() if _pausers else None)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, and then move what the block leaves straight to the oldest generation.

    Most of that is modules and IR that will stay, which the collector would walk once for each generation.
    """
    global _unexamined, _program_freezes
    if not gc.isenabled():
        yield
        return
    _program_freezes = _program_freezes or bool(gc.get_freeze_count())  # which walks all that is frozen
    if promotes := not _program_freezes:
        gc.collect(1)
    token = object()
    try:
        _pausers.add(token)
        gc.disable()
        yield
    finally:
        if promotes:
            _unexamined += gc.get_count()[0]
            gc.freeze()
            gc.unfreeze()
        gc.enable()
        _pausers.discard(token)
    if _unexamined > _MOST_UNEXAMINED:  # The collector does not count what is promoted in that way.
        _unexamined = 0
        gc.collect()


@contextlib.contextmanager
def lazy_dataclass_methods() -> Iterator[None]:
    """Have the dataclasses of xDSL and of the compiler generate each of their methods at its first use.

    Generating them all is a third of the compiler's import, and few are ever called. Python 3.13 has no such
    hook, and generates a class's methods at once, which costs less.
    """
    names = vars(dataclasses)
    if (generate := names.get("_create_fn")) is None:
        yield
        return

    def postpone(name: str, *arguments: Any, **options: Any) -> Any:
        make = functools.partial(generate, name, *arguments, **options)
        is_ours = (options.get("globals") or {}).get("__name__", "").startswith(("xdsl.", "kerngrad."))
        return _LazyMethod(name, make) if is_ours else make()

    try:
        names["_create_fn"] = postpone
        yield
    finally:
        names["_create_fn"] = generate


class _LazyMethod:
    """Stands for a method in a class, until it is first looked up."""

    def __init__(self, name: str, make: Callable[[], FunctionType]) -> None:
        self.__name__, self._make = name, make

    @cached_property
    def _function(self) -> FunctionType:
        return self._make()

    def __get__(self, instance: object, owner: type) -> Any:
        for cls in owner.__mro__:
            if vars(cls).get(self.__name__) is self:
                self._function.__qualname__ = f"{cls.__qualname__}.{self.__name__}"
                setattr(cls, self.__name__, self._function)
        return self._function if instance is None else MethodType(self._function, instance)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)
