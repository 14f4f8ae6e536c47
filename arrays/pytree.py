"""Arrays inside structs, dataclasses, lists, tuples and dicts."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from kerngrad.arrays.array import Array
from kerngrad.language.values import StructValue
from kerngrad.runtime.memory import View


def float_views(array: Array) -> list[View]:
    """The views of an array's leaves that hold floats."""
    return [view for view in array.views if view.buffer.scalar.kind == "f"]


def describe(value: object) -> str:
    """A phrase for a value in an error message, such as "a list" or "an array of f32 with shape (2,)"."""
    if isinstance(value, Array):
        return f"an array of {value.dtype} with shape {value.shape}"
    return f"a {type(value).__name__}"


def parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or field. None for anything else."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, StructValue):
        return {name: getattr(value, name) for name in value._dtype.fields}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def arrays_in(value: Any) -> list[Array]:
    """Each array in a structure once, in order."""
    found, pending, seen = [], [value], {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if isinstance(value, Array):
                found.append(value)
            pending += reversed((parts(value) or {}).values())
    return found


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = Array) -> Any:
    """A copy of a structure with `function` of each array, or other `kind` of leaf. The rest is shared."""
    if isinstance(value, kind):
        return function(value)
    old = parts(value) or {}
    new = {key: mapped(function, part, kind) for key, part in old.items()}
    if all(new[key] is part for key, part in old.items()):
        return value
    if isinstance(value, list | tuple):
        return value._make(new.values()) if hasattr(value, "_make") else type(value)(new.values())
    if isinstance(value, StructValue):
        return value._dtype(**new)
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return new
    result = copy.copy(value)
    for key, part in new.items():
        if isinstance(result, dict):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # It may be frozen.
    return result
