"""Evaluates annotations that were left as text, in the scope where they were written."""

import re
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any


def local_names(annotations: Iterable[object], module: Mapping[str, Any]) -> dict[str, Any]:
    """The local variables that textual annotations mention, from the running frames of their module.

    Under `from __future__ import annotations` a local type is in no closure, so a decorator has to
    pick it up while the scope that defines it is still running.
    """
    wanted = {name for text in annotations if isinstance(text, str) for name in re.findall(r"\w+", text)}
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1) if wanted else None
    while frame is not None and frame.f_globals is not module:
        frame = frame.f_back
    while frame is not None and frame.f_globals is module and (scope := frame.f_locals) is not module:
        found = {name: scope[name] for name in wanted if name in scope} | found
        # Carry on only into a scope that encloses this one, not into a mere caller.
        inner, frame = frame.f_code, frame.f_back
        if frame is not None and not any(constant is inner for constant in frame.f_code.co_consts):
            break
    return found


def evaluate(annotation: object, module: dict[str, Any], names: Mapping[str, Any]) -> object:
    """The object that an annotation stands for. `__future__` quotes even one that is quoted already."""
    for _ in range(2):
        if isinstance(annotation, str):
            annotation = eval(annotation, module, names)
    return annotation
