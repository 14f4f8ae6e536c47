"""Lets a decorated function pickle as a plain one does: by its name, or with cloudpickle by value."""

import sys
from typing import Any

_PATH = ".__wrapped__"


def wrapper_of(function: Any) -> Any:
    """The object that a decorator bound to the function's name in its module, or None."""
    found: Any = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").removesuffix(_PATH).split("."):
        found = getattr(found, name, None)
    return found if getattr(found, "__wrapped__", None) is function else None


def findable(function: Any) -> Any:
    """`function`, renamed so that pickle finds it as the `__wrapped__` of the object that took its name."""
    if wrapper_of(function) is not None and not function.__qualname__.endswith(_PATH):
        function.__qualname__ += _PATH
    return function
