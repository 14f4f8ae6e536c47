"""Settings of the Python interpreter that make the compiler, and above all its import, quicker."""

import contextlib
import dataclasses
import functools
import gc
import sys
from collections.abc import Iterator
from typing import Any

_MANY_MODULES = 10


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would walk the IR over and over."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    try:
        gc.disable()
        yield
    finally:
        # What imports make is there for good. This moves it to the oldest generation, unexamined.
        if len(sys.modules) > modules + _MANY_MODULES and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def dataclass_methods_shared() -> Iterator[None]:
    """Compile each text that `dataclasses` generates for a method only once.

    That compiling is a third of the import of xDSL and of our passes, and half of the texts are repeats.
    """
    names, compiled = vars(dataclasses), functools.cache(lambda text: compile(text, "<string>", "exec"))

    def execute(text: str, *namespaces: Any) -> None:
        exec(compiled(text), *namespaces)

    try:
        names.setdefault("exec", execute)
        yield
    finally:
        if names.get("exec") is execute:
            del names["exec"]
