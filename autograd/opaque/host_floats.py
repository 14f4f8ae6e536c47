"""Finds out whether `CustomOp.eval` has left its rules any floats that it computed on the host.

Those have lost their derivative, and a rule's launches cannot tell them from its constants. So the values
that the methods can reach are noted just before `eval` first reads an array on the host. Whatever the rules
can reach afterwards, on `self` or anywhere else, must be among those and unchanged, or hold no floats.
"""

from __future__ import annotations

import dis
import functools
import gc
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.arrays.pytree import float_views, parts
from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.opaque.reachable import PLAIN, Reachable
from kerngrad.jit.kernel import Kernel
from kerngrad.language.bytecode import nested
from kerngrad.language.function import Function
from kerngrad.language.types import ArrayOf, DType
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer

_CODE = (FunctionType, MethodType, BuiltinMethodType, functools.partial, Kernel, Function, type, ModuleType)
_WITHOUT_FLOATS = (Array, int, str, range, slice, type(None), DType, ArrayOf, np.dtype, *_CODE)
"""The types that hold no host floats, other than in the parts that the search goes on to."""
_IN_PLACE = ("copyto", "fill", "put", "putmask", "place", "at")
"""The names by which NumPy writes to an array."""


class HostFloats:
    """What the methods of an op can reach now, by its attributes, their own captures, or its `inputs`."""

    def __init__(self, op: Any, inputs: Any) -> None:
        self._op, self._inputs = op, inputs
        found = _holders(_Search(op.eval, (op.vjp, op.jvp, vars(op), inputs)))
        self._before = {id(value): (value, _contents(value)) for value in found}
        """It keeps the values, so that no new one has the id of any."""

    def changes(self) -> list[Any]:
        """The objects and shared buffers within the rules' reach that may have new floats from the host."""
        search = _Search(self._op.vjp, (self._op.jvp, vars(self._op)))
        changed: list[Any] = [] if search.is_complete else [self._op]
        writable = []
        for value in _holders(search):
            if id(value) not in self._before or self._before[id(value)][1] != _contents(value):
                changed.append(value)
            elif _is_writable(value):
                writable.append(value)
        # An earlier call with the same inputs may have left the very numbers that this one has written.
        return changed + writable if writable and self._eval_writes_in_place() else changed

    def _eval_writes_in_place(self) -> bool:
        found = _Search(self._op.eval, self._inputs)
        compiled = {each.python for each in found.values() if isinstance(each, Function)}
        functions = {each for each in found.values() if isinstance(each, FunctionType)} - compiled
        codes = [each.__code__ for each in functions if not found.is_library(each)]
        return any(map(_writes_in_place, codes))


class _Search(Reachable):
    """It also takes all items of a container, and all that an object of a library holds."""

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        yield from super()._parts(value)
        if isinstance(value, (np.ndarray, *_WITHOUT_FLOATS)):
            return
        if (items := parts(value)) is not None:
            held = [*items.values(), *(items if isinstance(value, Mapping) else ())]
        elif self.is_library(type(value)) and not type(value).__module__.startswith("kerngrad."):
            held = gc.get_referents(value)
        else:
            return
        yield from ((f"[part {n}]", part) for n, part in enumerate(held))


def _holders(search: Reachable) -> Iterator[Any]:
    """The values found that may hold floats of the host. Memory that an array shares comes as its buffer."""
    for value in search.values():
        if isinstance(value, Array):
            yield from (view.buffer for view in float_views(value) if view.buffer.foreign)
        elif _may_hold_floats(value):
            yield value


def _is_writable(value: Any) -> bool:
    if isinstance(value, Buffer):
        return value.writable
    return isinstance(value, np.ndarray) and value.flags.writeable


def _may_hold_floats(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "biuSU"
    return not isinstance(value, _WITHOUT_FLOATS) and parts(value) is None


def _contents(value: Any) -> object:
    """Something that changes with the numbers that an object holds in its own memory."""
    if isinstance(value, Buffer):
        with recorders.unstacked_to(None):  # This read is not the op's.
            return checksum(value.whole()) if value.writable else None
    if isinstance(value, np.ndarray):
        return object() if value.dtype.hasobject else checksum(value)
    if isinstance(value, (*PLAIN, *_WITHOUT_FLOATS)):
        return None
    if hasattr(type(value), "__dlpack__"):  # PyTorch counts the writes to a tensor, and JAX allows none.
        return getattr(value, "_version", 0)
    try:
        return memoryview(value).tobytes()
    except (TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _writes_in_place(code: CodeType) -> bool:
    """Whether some code assigns to a subscript, has an augmented assignment, or has NumPy write for it."""
    for each in (instruction for part in nested(code) for instruction in dis.get_instructions(part)):
        is_named = each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and each.argval in _IN_PLACE
        is_augmented = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        if is_named or is_augmented or each.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            return True
    return any(type(each) is tuple and "out" in each for part in nested(code) for each in part.co_consts)
