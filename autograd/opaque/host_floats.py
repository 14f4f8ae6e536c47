"""Finds out whether `CustomOp.eval` may have left its rules any floats that it computed on the host.

Those have lost their derivative, and a rule's launches cannot tell them from its constants. Nor can they be
known by their type, since text, bytes or a wide integer may hold one. So it is the constants that need proof.
The values that the methods can reach are noted just before `eval` first reads an array on the host. Each
value that the rules can reach afterwards must be one of these:

- among those and unchanged, unless an earlier call may have left it there, as in a cache;
- code, a type, or a string that is written in the code;
- a flag, an index or a count. These are piecewise constant, so their derivative is zero;
- a `kg.Array`, whose derivative is traced.

The rules must also have no way to look beyond what they can reach, as into a file.

Running `eval` again on perturbed inputs would need no search. But it would repeat the side effects of `eval`.
"""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import itertools
import logging
import pickle
import random
import re
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.arrays.pytree import parts
from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.opaque.reachable import GENERATORS, PLAIN, Alias, Reachable, mentions
from kerngrad.jit.kernel import Kernel
from kerngrad.language.bytecode import nested
from kerngrad.language.function import Function
from kerngrad.language.types import ArrayOf, DType
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer

_CODE = (FunctionType, MethodType, BuiltinMethodType, functools.partial, Kernel, Function, type, ModuleType)
_WITHOUT_DATA = (Array, bool, type(None), DType, ArrayOf, np.dtype, np.ufunc, logging.Logger, *_CODE)
"""The types that hold nothing of the host's, other than in the parts that the search goes on to."""
_LARGEST_COUNT = 2**16
"""An integer up to this is taken for a count, however small the op's arrays are."""
_REINTERPRETATIONS = ("view", "frombuffer", "tobytes")
"""The names by which small integers could become the bytes of a float."""
_IN_PLACE = ("copyto", "fill", "put", "putmask", "place", "at", "setdefault")
"""The names by which NumPy writes to an array, or a dict to itself."""
_SELF_CONTAINED = {
    *("builtins", "math", "cmath", "numbers", "operator", "_operator", "functools", "_functools"),
    *("itertools", "collections", "_collections", "copy", "dataclasses", "enum", "types", "typing", "abc"),
    *("fractions", "contextlib", "logging", "warnings", "time"),
}
"""The modules of the standard library that keep no data for their callers. Any other may."""
_READER = re.compile(
    r"load|read|open|(eval|exec|input|globals|__import__|File|memmap)$|.*from(file|txt|regex)"
)
"""The names of the built-ins, and of other packages' functions, that bring in data from elsewhere."""


def are_counts(integers: Any, size: int) -> bool:
    """Whether some integers are small enough to be counts, or indices into an array of some size."""
    largest, values = max(size, _LARGEST_COUNT), np.asarray(integers)
    return not values.size or -largest <= int(values.min()) <= int(values.max()) <= largest


class HostFloats:
    """What the methods of an op can reach now, by its attributes, their own captures, or its `inputs`."""

    def __init__(self, op: Any, inputs: Any) -> None:
        self._op, self._applied = op, _applied_by_rules(op)
        search = _Search(op.eval, (self._applied, op.vjp, op.jvp, vars(op), inputs))
        self._before = {id(value): (value, _contents(value)) for value in _holders(search.values())}
        """It keeps the values, so that no new one has the id of any."""
        self._literals = {name for code in search.codes() for name in mentions(code)[0]}
        self._literals |= {value.device for value in search.values() if isinstance(value, Array)}
        self._eval = _Search(op.eval, inputs)
        self._own = {id(value) for value in _Search(None, (dict(vars(op)), inputs)).values()}

    def changes(self, size: int) -> list[Any]:
        """The objects and buffers within the rules' reach that may have floats from the host.

        Args:
            size: how many scalars the op's largest array has.
        """
        search = _Search(self._op.vjp, (self._op.jvp, self._applied))
        changed: list[Any] = [] if search.is_complete and search.is_closed else [self._op]
        trusts_counts = not any(map(search.may_read, _REINTERPRETATIONS))
        writes_in_place = any(map(_writes_in_place, self._eval.codes()))
        left = self._left_earlier(search, writes_in_place)
        for value in _holders(search.values()):
            if isinstance(value, Buffer) and not (value.foreign or id(value) in left):
                continue
            if isinstance(value, str) and (value in self._literals or type(value) is Alias):
                continue
            if trusts_counts and (integers := _integers(value)) is not None and are_counts(integers, size):
                continue
            is_new = id(value) not in self._before or self._before[id(value)][1] != _contents(value)
            # An earlier call with the same inputs may have left the very numbers that this one has written.
            if is_new or id(value) in left or (writes_in_place and _is_writable(value)):
                changed.append(value)
        return changed

    def _left_earlier(self, rules: _Search, writes_in_place: bool) -> set[int]:
        """The ids of the values that are as they were, but that an earlier call of `eval` may have stored.

        Those lie in a variable or an attribute that it assigns, or it has taken them from a container.
        """
        methods = {
            getattr(each, "__code__", None) for c in type(self._op).__mro__ for each in vars(c).values()
        }
        assigned = {name for code in self._eval.codes() for name in _outer_stores(code, code in methods)}
        has_cache = writes_in_place or any(hasattr(type(each), "cache_info") for each in self._eval.values())
        attributes = [value for name, value in vars(self._op).items() if rules.may_read(name)]
        kept = {id(value) for value in _Search(None, attributes).values()} if has_cache else set()
        found = [
            value
            for name, value in self._eval.named_values()
            if not assigned.isdisjoint(re.findall(r"\w+", name)) or ("[" in name and id(value) in kept)
        ]
        return {id(each) for each in _holders([value for value in found if id(value) not in self._own])}


class _Search(Reachable):
    """It also takes all items of a container, operators, and all that an object of a library holds."""

    is_closed = True
    """False if the code has a way to other data than was found, such as a file."""

    def codes(self) -> list[CodeType]:
        """The user's code that runs on the host."""
        compiled = {each.python for each in self.values() if isinstance(each, Function)}
        functions = {each for each in self.values() if isinstance(each, FunctionType)} - compiled
        return [each.__code__ for each in functions if not self.is_library(each)]

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        is_users = not self.is_library(value if isinstance(value, FunctionType) else type(value))
        if isinstance(value, FunctionType) and is_users:
            self.is_closed &= not any(map(self._is_way_out, _builtins_and_imports(value)))
        for key, part in super()._parts(value):
            is_unnamed = key[0] == "." and not self.may_read(key[1:])
            if is_users and is_unnamed and not isinstance(part, Function):
                continue  # An op has a base class of kerngrad's, but that reads none of its attributes.
            if is_users or isinstance(value, list | tuple | Mapping | type):
                self.is_closed &= not self._is_way_out(part)
            yield key, part
        if isinstance(value, (np.ndarray, *PLAIN, *GENERATORS, *_WITHOUT_DATA)):
            return
        if (items := parts(value)) is not None:
            held = [*items.values(), *(items if isinstance(value, Mapping) else ())]
        elif is_users:
            classes = [each for each in type(value).__mro__ if not self.is_library(each)]
            held = [part for each in classes for name, part in vars(each).items() if _is_operator(name, part)]
            if any(map(self.may_read, ("getattr", "vars", "__dict__"))):
                held += getattr(value, "__dict__", {}).values()
        elif not type(value).__module__.startswith("kerngrad."):
            held = gc.get_referents(value)
        else:
            return
        yield from ((f"[part {n}]", part) for n, part in enumerate(held))

    def _is_way_out(self, value: Any) -> bool:
        """Whether a value is a library's means of getting at data that the search does not find."""
        owner: Any
        if isinstance(value, ModuleType):
            names = [name for name in vars(value) if self.may_read(name)]
            module, owner = value.__name__, value
        elif callable(value) and isinstance(getattr(value, "__name__", None), str):
            names, module, owner = [value.__name__], str(getattr(value, "__module__", None)), value
        else:
            names, module, owner = [], type(value).__module__, type(value)
        if not hasattr(owner, "__module__") and not isinstance(owner, ModuleType):
            return False
        package = module.partition(".")[0]
        if package == "kerngrad" or not self.is_library(owner):
            return False
        is_standard = package in sys.stdlib_module_names
        return (is_standard and package not in _SELF_CONTAINED) or any(map(_READER.match, names))


def _applied_by_rules(op: Any) -> list[Any]:
    """The `eval` of each other op that an op's rules can reach.

    Its own is left out, since what that keeps for its next call is a first guess or a log.
    """
    classes = [each for each in _Search(op.vjp, op.jvp).values() if isinstance(each, type)]
    others = [each for each in classes if hasattr(each, "apply") and not isinstance(op, each)]
    return [each.eval for each in others if hasattr(each, "eval")]


def _is_operator(name: str, value: Any) -> bool:
    """Whether a class's attribute is a method that Python calls with no mention of its name."""
    return name.startswith("__") and name != "__init__" and isinstance(value, FunctionType)


def _builtins_and_imports(function: FunctionType) -> Iterator[Any]:
    """The built-ins that a function names, and the modules that it imports."""
    for name, *_ in mentions(function.__code__)[1]:
        if name not in function.__globals__:
            yield getattr(builtins, name, None)
    for name in _imports(function.__code__):
        yield sys.modules.get(name, sys)  # Nothing is known of one that has not been loaded.


def _holders(values: list[Any]) -> Iterator[Any]:
    """Those of some values that have data of their own. An array comes as its buffers."""
    for value in values:
        if isinstance(value, Array):
            yield from (view.buffer for view in value.views)
        elif not isinstance(value, _WITHOUT_DATA) and parts(value) is None:
            yield value


def _integers(value: Any) -> Any:
    """The integers of a value that holds nothing else, and otherwise None."""
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    if isinstance(value, slice):
        return []  # The search takes its parts.
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return value if isinstance(value, int) or (is_numpy and value.dtype.kind in "biu") else None


def _is_writable(value: Any) -> bool:
    if isinstance(value, Buffer):
        return value.writable and value.foreign
    return isinstance(value, np.ndarray) and value.flags.writeable


def _contents(value: Any) -> object:
    """Something that changes with the numbers that an object holds in its own memory."""
    if isinstance(value, Buffer):
        with recorders.unstacked_to(None):  # This read is not the op's.
            return checksum(value.whole()) if value.writable and value.foreign else None
    if isinstance(value, np.ndarray):
        return object() if value.dtype.hasobject else checksum(value)
    if isinstance(value, PLAIN):
        return None
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    if hasattr(type(value), "__dlpack__"):  # PyTorch counts the writes to a tensor, and JAX allows none.
        return getattr(value, "_version", 0)
    try:
        return memoryview(value).tobytes()
    except (TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> list[str]:
    instructions = (each for part in nested(code) for each in dis.get_instructions(part))
    return [each.argval for each in instructions if each.opname == "IMPORT_NAME"]


@functools.lru_cache(maxsize=1024)
def _outer_stores(code: CodeType, is_method_of_op: bool) -> set[str]:
    """The variables and attributes that some code assigns, and that outlast a call of the op."""
    instance, found = code.co_varnames[:1] if is_method_of_op else (), set()
    for part in nested(code):
        for before, each in itertools.pairwise(dis.get_instructions(part)):
            # Python 3.13 has instructions that load two variables.
            owner = before.argval[-1] if type(before.argval) is tuple and before.argval else before.argval
            if (
                each.opname == "STORE_GLOBAL"
                or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
                or (each.opname == "STORE_ATTR" and owner not in instance)
            ):
                found.add(each.argval)
    return found


@functools.lru_cache(maxsize=1024)
def _writes_in_place(code: CodeType) -> bool:
    """Whether some code assigns to a subscript, has an augmented assignment, or has NumPy write for it."""
    for each in (instruction for part in nested(code) for instruction in dis.get_instructions(part)):
        is_named = each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and each.argval in _IN_PLACE
        is_augmented = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        if is_named or is_augmented or each.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            return True
    return any(type(each) is tuple and "out" in each for part in nested(code) for each in part.co_consts)
