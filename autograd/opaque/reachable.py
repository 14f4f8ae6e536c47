"""The Python values that a function can reach, found from the names in its code."""

from __future__ import annotations

import contextlib
import dis
import functools
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.jit.kernel import Kernel
from kerngrad.language.bytecode import nested
from kerngrad.language.function import Function
from kerngrad.language.types import ArrayOf, DType

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, DType, ArrayOf)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module of PyTorch keeps attributes."""
_MOST_VALUES = 50_000
"""How many values `Reachable` takes, breadth first."""


class Entry(NamedTuple):
    """One value that a call can reach."""

    name: str
    """The expression for the value, as the user would write it."""
    value: Any
    state: object = None
    """What is compared. If it is None, that is the value's identity."""


class Alias(str):
    """Stands for a value that has been found before, and has the hash of that first path."""

    __slots__ = ()


class Reachable:
    """The values that a call can reach: its closure, globals, defaults and arguments, and what those hold.

    It follows only the attributes that the code names, and it does not enter libraries.
    """

    def __init__(self, fn: Any, arguments: Any) -> None:
        self._home = str(getattr(fn, "__module__", "")).partition(".")[0]
        self._names, known = {"__call__", "__getitem__", "__wrapped__"}, 0
        while known < len(self._names):  # Each function that is found may name more attributes.
            known, self._entries = len(self._names), self._walk(fn, arguments)

    @property
    def is_complete(self) -> bool:
        """False if there were too many values to take them all."""
        return len(self._entries) < _MOST_VALUES

    def values(self) -> list[Any]:
        return [entry.value for entry in self._entries.values()]

    def named_values(self) -> list[tuple[str, Any]]:
        return [(entry.name, entry.value) for entry in self._entries.values()]

    def may_read(self, name: str) -> bool:
        """Whether the code names a global or an attribute."""
        return name in self._names

    def _walk(self, fn: Any, arguments: Any) -> dict[object, Entry]:
        """Search breadth first from a function and its arguments. An entry's key is a hash of its path."""
        entries: dict[object, Entry] = {}
        paths: dict[int, object] = {}
        pending: deque[tuple[object, str, Any]] = deque([(0, "self", fn), (1, "arguments", arguments)])
        while pending and len(entries) < _MOST_VALUES:
            path, name, value = pending.popleft()
            entries[path] = Entry(name, value)
            if type(value) is str:
                self._names.add(value)
            elif not isinstance(value, PLAIN):
                if (first := paths.setdefault(id(value), path)) is not path:
                    entries[path] = Entry(name, value if isinstance(value, Array) else Alias(first))
                    continue
                for key, part in self._parts(value):
                    inner = name + key if key[:1] in ".[" else key
                    pending.append((hash((path, key)), inner, part))
        return entries

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        """The values to which a value refers, each with a name, an attribute or a subscript."""
        if isinstance(value, (Array, np.ndarray, *GENERATORS)):
            return
        if isinstance(value, FunctionType):
            yield from self._captures(value)
        elif isinstance(value, Kernel):
            yield from (("function", value._function), ("self", (*value._owner, None)[0]))
        elif isinstance(value, Function):
            yield from (("function", value.python), *value.rules.items())
        elif isinstance(value, MethodType | BuiltinMethodType):
            yield from (
                ("function", getattr(value, "__func__", value.__name__)),
                (_owner(value), value.__self__),
            )
        elif isinstance(value, functools.partial):
            yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
        elif isinstance(value, property | staticmethod | classmethod):
            yield "function", value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, list | tuple | deque):
            yield from ((f"[{n}]", item) for n, item in enumerate(list(value)))
        elif isinstance(value, Mapping):
            items = list(value.items())
            named = [(key, item) for key, item in items if key in self._names]
            yield from ((f"[{key!r}]", item) for key, item in named or items)
        elif not (isinstance(value, ModuleType | type) and self.is_library(value)):
            yield from self._attributes(value)

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        """The attributes of an object and of its classes that the code may read."""
        classes = (value if isinstance(value, type) else type(value)).__mro__
        found = {k: v for cls in classes[::-1] if not self.is_library(cls) for k, v in vars(cls).items()}
        for name in (name for cls in classes for name in vars(cls).get("__slots__", ())):
            with contextlib.suppress(AttributeError):
                found[name] = object.__getattribute__(value, name)
        with contextlib.suppress(AttributeError):
            found |= object.__getattribute__(value, "__dict__")
        # kerngrad's own code reads the insides of a vector, a struct or a grid, and PyTorch's a module's.
        is_ours = any(cls.__module__.partition(".")[0] == "kerngrad" for cls in classes)
        if is_ours and type(value).__module__.startswith("kerngrad.runtime"):
            return
        for table in MODULE_TABLES:
            found |= found[table] if isinstance(found.get(table), dict) else {}
        for name, part in found.items():
            if name.startswith("__"):  # an operator, or Python's own
                is_read = isinstance(part, Function)
            else:
                is_read = is_ours and isinstance(part, (Array, np.ndarray, *PLAIN))
            if is_read or name in self._names:
                yield f".{name}", part

    def _captures(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """A function's closure and, unless it is a library's, its defaults and the globals that it reads."""
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value.
                yield name, cell.cell_contents
        if self.is_library(function):
            return
        yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
        names, chains = mentions(code)
        self._names.update(names)
        for first, *attributes in chains:
            if first in function.__globals__:
                name, value = first, function.__globals__[first]
                while attributes and isinstance(value, ModuleType) and attributes[0] in vars(value):
                    name, value = f"{name}.{attributes[0]}", vars(value)[attributes.pop(0)]
                yield name, value

    def is_library(self, value: Any) -> bool:
        """Whether a value is from kerngrad, the standard library, or an installed package not the user's."""
        name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
        if (package := name.partition(".")[0]) == "kerngrad" or package in sys.stdlib_module_names:
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package != self._home and ("site-packages" in file or "dist-packages" in file)


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> tuple[set[str], list[tuple[str, ...]]]:
    """The names and strings in some code, and each global that it reads with the attributes that follow."""
    names, chains = set[str](), list[list[str]]()
    for each in nested(code):
        names.update(each.co_names, [constant for constant in each.co_consts if type(constant) is str])
        follows = False
        for instruction in dis.get_instructions(each):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                chains.append([instruction.argval])
                follows = True
            elif follows and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chains[-1].append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                follows = False
    return names, list(dict.fromkeys(map(tuple, chains)))


def _owner(method: Any) -> str:
    """What to call the object of a bound method. `np.random.rand` is one."""
    return "its random generator" if isinstance(method.__self__, GENERATORS) else "self"
