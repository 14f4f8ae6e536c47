"""Checks that a function does the same each time that a framework runs it.

JAX runs a `jax_op` later than it is called, and again for each derivative. What the function captures must
not change meanwhile. Two things are compared. A `TraceDigest` is what a run did. If that is as before, all is
well, whatever else has changed. It may also differ because the function reads its arguments on the host, so
then the values that the function can reach decide (`CapturedValues`).

PyTorch runs most calls only once, and cannot tell beforehand which. So those values are not collected for it.
If a later digest differs, the first run is made again, and must give the digest that it gave before.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.opaque.trace import TraceDigest
from kerngrad.jit.kernel import Kernel
from kerngrad.language.bytecode import nested
from kerngrad.language.errors import Error, Frame
from kerngrad.language.function import Function
from kerngrad.language.types import ArrayOf, DType

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, DType, ArrayOf)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module of PyTorch keeps attributes."""
_MOST_VALUES = 50_000
"""How many values `CapturedValues` takes, breadth first."""


class _Entry(NamedTuple):
    """One value that a call can reach."""

    name: str
    """The expression for the value, as the user would write it."""
    value: Any
    state: object = None
    """What is compared. If it is None, that is the value's identity."""


class CapturedValues:
    """The values that a call can reach: its closure, globals, defaults and arguments, and what those hold.

    It follows only the attributes that the code names, and it does not enter libraries.
    """

    def __init__(self, fn: Any, arguments: Any) -> None:
        self._home = str(getattr(fn, "__module__", "")).partition(".")[0]
        self._names, known = {"__call__", "__getitem__", "__wrapped__"}, 0
        while known < len(self._names):  # Each function that is found may name more attributes.
            known, entries = len(self._names), self._walk(fn, arguments)
        self._entries = {path: entry._replace(state=_state(entry.value)) for path, entry in entries.items()}

    def changes(self, later: CapturedValues) -> list[_Entry]:
        """The entries of `later` that differ from these."""
        found = []
        for path, entry in later._entries.items():
            old = self._entries.get(path)
            if old and (old.state != entry.state or (entry.state is None and old.value is not entry.value)):
                found.append(entry)
        return found

    def may_read(self, name: str) -> bool:
        """Whether the code names a global or an attribute."""
        return name in self._names

    def holders(self) -> dict[int, str]:
        """By its id, a name for each object in which an assignment could change these values."""
        found: dict[int, str] = {}
        for name, value, _ in self._entries.values():
            if isinstance(value, FunctionType):
                cells = zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
                found |= {id(cell): variable for cell, variable in cells}
                found[id(sys.modules.get(value.__module__))] = value.__module__
            elif not isinstance(value, _PLAIN):
                found[id(value)] = name
                if isinstance(attributes := getattr(value, "__dict__", None), dict):
                    found |= {id(attributes[table]): name for table in _MODULE_TABLES if table in attributes}
        return found

    def _walk(self, fn: Any, arguments: Any) -> dict[object, _Entry]:
        """Search breadth first from a function and its arguments. An entry's key is a hash of its path."""
        entries: dict[object, _Entry] = {}
        paths: dict[int, object] = {}
        pending: deque[tuple[object, str, Any]] = deque([(0, "self", fn), (1, "arguments", arguments)])
        while pending and len(entries) < _MOST_VALUES:
            path, name, value = pending.popleft()
            entries[path] = _Entry(name, value)
            if type(value) is str:
                self._names.add(value)
            elif not isinstance(value, _PLAIN):
                if (first := paths.setdefault(id(value), path)) is not path:
                    entries[path] = _Entry(name, value if isinstance(value, Array) else f"as {first}")
                    continue
                for key, part in self._parts(value):
                    inner = name + key if key[:1] in ".[" else key
                    pending.append((hash((path, key)), inner, part))
        return entries

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        """The values to which a value refers, each with a name, an attribute or a subscript."""
        if isinstance(value, (Array, np.ndarray, *_GENERATORS)):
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
        elif not (isinstance(value, ModuleType | type) and self._is_library(value)):
            yield from self._attributes(value)

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        """The attributes of an object and of its classes that the code may read."""
        classes = (value if isinstance(value, type) else type(value)).__mro__
        found = {k: v for cls in classes[::-1] if not self._is_library(cls) for k, v in vars(cls).items()}
        for name in (name for cls in classes for name in vars(cls).get("__slots__", ())):
            with contextlib.suppress(AttributeError):
                found[name] = object.__getattribute__(value, name)
        with contextlib.suppress(AttributeError):
            found |= object.__getattribute__(value, "__dict__")
        # kerngrad's own code reads the insides of a vector, a struct or a grid, and PyTorch's a module's.
        is_ours = any(cls.__module__.partition(".")[0] == "kerngrad" for cls in classes)
        if is_ours and type(value).__module__.startswith("kerngrad.runtime"):
            return
        for table in _MODULE_TABLES:
            found |= found[table] if isinstance(found.get(table), dict) else {}
        for name, part in found.items():
            if name.startswith("__"):  # an operator, or Python's own
                is_read = isinstance(part, Function)
            else:
                is_read = is_ours and isinstance(part, (Array, np.ndarray, *_PLAIN))
            if is_read or name in self._names:
                yield f".{name}", part

    def _captures(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """A function's closure and, unless it is a library's, its defaults and the globals that it reads."""
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value.
                yield name, cell.cell_contents
        if self._is_library(function):
            return
        yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
        names, chains = _mentions(code)
        self._names.update(names)
        for first, *attributes in chains:
            if first in function.__globals__:
                name, value = first, function.__globals__[first]
                while attributes and isinstance(value, ModuleType) and attributes[0] in vars(value):
                    name, value = f"{name}.{attributes[0]}", vars(value)[attributes.pop(0)]
                yield name, value

    def _is_library(self, value: Any) -> bool:
        """Whether a value is from kerngrad, the standard library, or an installed package not the user's."""
        name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
        if (package := name.partition(".")[0]) == "kerngrad" or package in sys.stdlib_module_names:
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package != self._home and ("site-packages" in file or "dist-packages" in file)


@functools.lru_cache(maxsize=1024)
def _mentions(code: CodeType) -> tuple[set[str], list[tuple[str, ...]]]:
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


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType, opname: str) -> set[str]:
    """The names to which some code, or code nested in it, stores with one opcode."""
    return {
        each.argval for part in nested(code) for each in dis.get_instructions(part) if each.opname == opname
    }


def _variables(fn: Any) -> dict[tuple[bool, str], Any]:
    """The outer variables that a function or a method only reads, by whether each is a cell, and its name."""
    if not isinstance(plain := getattr(fn, "__func__", fn), FunctionType):
        return {}
    code, scope = plain.__code__, plain.__globals__
    found = {(False, name): scope[name] for name, *_ in _mentions(code)[1] if name in scope}
    for name, cell in zip(code.co_freevars, plain.__closure__ or (), strict=True):
        if name not in _assigned(code, "STORE_DEREF"):
            with contextlib.suppress(ValueError):  # The variable has no value.
                found[True, name] = cell.cell_contents
    return found


def _owner(method: Any) -> str:
    """What to call the object of a bound method. `np.random.rand` is one."""
    return "its random generator" if isinstance(method.__self__, _GENERATORS) else "self"


def _state(value: Any) -> object:
    """What of a value is compared, apart from its parts."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, Array):
        return value.shape, [checksum(view) for view in value.views]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, checksum(value)
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    if isinstance(value, list | tuple | deque | set | frozenset):
        return len(value)
    if isinstance(value, FunctionType):
        return value.__code__
    if hasattr(type(value), "__dlpack__"):  # PyTorch counts the writes to a tensor, and JAX allows none.
        return id(value), getattr(value, "_version", 0)
    is_made_of_parts = hasattr(value, "__dict__") or isinstance(
        value, Mapping | MethodType | BuiltinMethodType
    )
    return type(value) if is_made_of_parts and not isinstance(value, ModuleType | type) else None


class CaptureChecker:
    """Checks each run of a call against what the call captured when it was made.

    Args:
        repeat: makes the call's first run again, which must be an eager one.
    """

    def __init__(
        self, name: str, fn: Any, arguments: Any, frame: Frame, repeat: Callable[[], object] | None
    ) -> None:
        self._name, self._call, self._frame = name, (fn, arguments), frame
        self._captured = None if repeat else CapturedValues(fn, arguments)
        self._repeat, self._is_repeating = repeat, False
        self._first: TraceDigest | None = None
        """The first run's trace, if there are no captured values."""
        self._digests: set[int] = set()
        self._variables = _variables(fn)

    def function(self) -> Any:
        """The function, with any of its own variables that has been rebound, as by a loop, put back.

        The run's `TraceDigest` then shows whether that was enough.
        """
        fn, old = self._call[0], self._variables
        has_run = self._digests or self._first
        if not has_run or all(old.get(name, value) is value for name, value in _variables(fn).items()):
            return fn
        plain = getattr(fn, "__func__", fn)
        pairs = zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True)
        cells = tuple([CellType(old[True, name]) if (True, name) in old else cell for name, cell in pairs])
        scope = plain.__globals__ | {name: value for (is_cell, name), value in old.items() if not is_cell}
        if _assigned(plain.__code__, "STORE_GLOBAL"):
            scope = plain.__globals__
        copy = FunctionType(plain.__code__, scope, plain.__name__, plain.__defaults__, cells)
        copy.__kwdefaults__ = plain.__kwdefaults__
        return copy if plain is fn else MethodType(copy, fn.__self__)

    @contextlib.contextmanager
    def checking(self, trace: TraceDigest, is_eager: bool, error: type[Error] = Error) -> Iterator[None]:
        """A context for a run, which raises at its end if the run depended on a capture that has changed.

        An eager run, one that is made during the user's call, is the reference for the others.
        """
        if self._captured is None:
            yield
            return self._compare_with_first(trace, error)
        # The first run is compared beforehand, so that what it changes itself does not count.
        changes = [] if is_eager else None if self._digests else self._changes()
        yield
        if is_eager:
            self._variables = _variables(self._call[0])
        if trace.digest in self._digests:
            return
        for name, value, _ in self._changes() if changes is None else changes:
            if not (isinstance(value, Array) and all(v.buffer in trace.scratch for v in value.views)):
                raise self._refusal(error, f"`{name}`")
        if changes is not None:
            self._digests.add(trace.digest)

    def _compare_with_first(self, trace: TraceDigest, error: type[Error]) -> None:
        """Raise unless a run is like the first, or the first can be repeated."""
        if self._first is None:
            self._variables = _variables(self._call[0])
            if trace.hashes_results:  # A repeat might differ by rounding alone.
                self._captured, self._digests = CapturedValues(*self._call), {trace.digest}
            else:
                self._first = trace
        elif (digest := trace.digest) != self._first.digest:
            if self._is_repeating:
                raise self._refusal(error, "something that it reads besides its arguments")
            if digest not in self._digests:
                assert self._repeat is not None
                self._is_repeating = True
                try:
                    self._repeat()
                finally:
                    self._is_repeating = False
                self._digests.add(digest)

    def _refusal(self, error: type[Error], what: str) -> Error:
        return error(
            f"{self._name} runs later than it was called, and {what} has changed meanwhile",
            [self._frame],
            "Pass what changes as an array argument, or bind it to the call, as in `lambda x, k=k:`.",
        )

    def _changes(self) -> list[_Entry]:
        assert self._captured is not None
        return self._captured.changes(CapturedValues(*self._call))
