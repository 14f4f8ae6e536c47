"""The Python state that compiled code uses after a call of a `kg.torch_op`, whose function may change it.

Dynamo assumes that no node of a graph changes Python state. It reads all that it needs on entry, and replays
the code's own writes at the end. So a `StateLog` follows the instructions that Dynamo traces after a call,
and notes what they use. Those *places* that the function may change are compared before and after each run.

Guards would not do for the log. Dynamo makes one only for the first use of a value, which may be before the
call, and makes it late if the value was held in a local variable meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import ChainedSource, GlobalSource, LocalSource, NumpyTensorSource
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables.dicts import DictViewVariable
from torch._dynamo.variables.functions import BaseUserFunctionVariable

from kerngrad.autograd.checksums import checksum
from kerngrad.autograd.opaque.reachable import MODULE_TABLES, PLAIN
from kerngrad.interop.captures import CapturedValues
from kerngrad.language.errors import Error, Frame

_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray, torch.Tensor)
"""The mutable types whose contents Dynamo reads with no instruction for each part."""
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MOVES = (
    "STORE_FAST",
    "STORE_DEREF",
    "STORE_ATTR",
    "POP_TOP",
    "RETURN_VALUE",
    "IS_OP",
    "BUILD_TUPLE",
    "SWAP",
)
"""The instructions that take a value off the stack without looking into it."""
_INLINED = (BaseUserFunctionVariable, variables.UnspecializedNNModuleVariable)
_ABSENT = object()


# At run time


class _Place(NamedTuple):
    """Something that the compiled code uses.

    Attributes:
        holder: gives the object that has it, from the frame of the compiled code.
        read: gives what it holds now, from that object.
    """

    name: str
    holder: Callable[[FrameType], Any]
    read: Callable[[Any], Any]


class UsedState:
    """The places that compiled code uses after one call, and that the call's function may change."""

    def __init__(self, code: CodeType, frame: Frame) -> None:
        self.places: list[_Place] = []
        self.written: list[_Place] = []
        """The objects that the code changes before the call, and that the function must not reach."""
        self.reached: set[int] = set()
        """The ids of those that the function reached when it was traced."""
        self._code, self.frame = code, frame

    @contextlib.contextmanager
    def unchanged(self, fn: Any, arguments: Any) -> Iterator[None]:
        """A context for a run of the function, which raises at its end if any of the places has changed."""
        frame = self._compiled_frame() if self.places or self.written else None
        if frame is None:
            yield
            return
        for place in self.written:
            identity = id(place.holder(frame))
            if identity in self.reached and identity in CapturedValues(fn, arguments).holders():
                raise Error(
                    f"the compiled code changes `{place.name}`, which the function of a kg.torch_op reads",
                    [self.frame],
                    "Pass that as an argument, or change it outside the compiled code.",
                )
        found = [(place, place.holder(frame)) for place in self.places]
        before = [place.read(holder) for place, holder in found]
        yield
        for (place, holder), old in zip(found, before, strict=True):
            if place.read(holder) != old:
                raise Error(
                    f"the function of a kg.torch_op changes `{place.name}`, which the compiled code uses "
                    "after the call",
                    [self.frame],
                    "Return the new value as a result, or use it outside the compiled code.",
                )

    def _compiled_frame(self) -> FrameType | None:
        """The frame that runs the graph, which may have other objects than it was traced with."""
        frame: FrameType | None = sys._getframe()
        while frame and not (
            frame.f_code.co_name == self._code.co_name and orig_code_map.get(frame.f_code) is self._code
        ):
            frame = frame.f_back
        return frame  # The backward pass has none.


class _Identity:
    """Compares as the identity of an object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _key(value: Any) -> object:
    """Something that is equal for two values if they are the same object, or equal numbers or strings."""
    return (type(value), value) if isinstance(value, PLAIN) else _Identity(value)


def contents(value: Any, depth: int = 8) -> object:
    """Something that changes with what a container holds, and so on for containers in it to some depth."""
    if isinstance(value, torch.Tensor):
        return _Identity(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray):
        return _Identity(value), value.dtype.hasobject or checksum(value)
    if depth and isinstance(value, list | tuple | dict | set | deque | bytearray):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return [contents(item, depth - 1) for item in items]
    return _key(value)


def _attribute(name: str, holder: Any) -> object:
    """What an attribute holds. It runs no code of the user's, since Dynamo has traced a property's."""
    own = getattr(holder, "__dict__", {})
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    for table in (own, *[own.get(each, ()) for each in MODULE_TABLES], *map(vars, classes)):
        if name in table:
            is_slot = isinstance(table[name], MemberDescriptorType)
            return _key(getattr(holder, name, _ABSENT) if is_slot else table[name])
    return _ABSENT


def _item(key: Any, holder: Any) -> object:
    try:
        return _key(holder.get(key, _ABSENT) if isinstance(holder, dict) else holder[key])
    except (LookupError, TypeError):
        return _ABSENT


# At compile time


class _Use(NamedTuple):
    """An operand of an instruction, with the attribute's name or the constants that came with it."""

    variable: Any
    opname: str
    keys: tuple[Any, ...]


class _Global(NamedTuple):
    scope: dict[str, Any]
    name: str


class _Cell(NamedTuple):
    source: Any
    name: str


class StateLog:
    """What one graph's code uses of the state that it had on entry, from its first call of an op on."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._entries: list[_Use | _Global | _Cell] = []
        self._functions: list[CapturedValues] = []
        self._loaded_at_end: list[Any] = []
        for tx in output._current_tx:
            self._follow(tx)
        output.push_tx = functools.partial(self._push_tx, output.push_tx)
        output.codegen_suffix = functools.partial(self._codegen_suffix, output.codegen_suffix)

    @staticmethod
    def of(tx: Any) -> StateLog:
        if "kerngrad_log" not in vars(tx.output):
            tx.output.kerngrad_log = StateLog(tx.output)
        log: StateLog = tx.output.kerngrad_log
        return log

    def __len__(self) -> int:
        return len(self._entries)

    def used_from(self, start: int, captured: CapturedValues, frame: Frame) -> UsedState:
        """The state for a call that came at some length of the log. The finished graph fills it in."""
        state = UsedState(self._output.root_tx.f_code, frame)
        self._functions.append(captured)
        for each in (each for tx in self._output._current_tx for each in tx.stack):
            if _is(each, variables.ListIteratorVariable):  # A loop around the call goes on to read its list.
                sources = {getattr(item.source, "base", None) for item in each.items}
                lists = self._output.side_effects.id_to_variable.values()
                self._entries += [_Use(x, "", ()) for x in lists if x.source and x.source in sources]
        self._output.add_graph_finalizer(lambda _: state.places.extend(self._places(start, captured)))
        return state

    def keep_apart(self, state: UsedState, written: Sequence[Any], captured: CapturedValues) -> None:
        """Have each run check that some changed objects are still not the function's, as no guard does."""
        texts = [_expression(each.source) for each in written if self._is_from_entry(each.source)]
        state.written = [_Place(_name(text), _getter(text), _key) for text in texts]
        state.reached = {*captured.holders()} if texts else set()

    def note_cell(self, cell: Any, name: str) -> None:
        """Note a read of a cell, unless the compiled code has made or written that."""
        source = getattr(cell.pre_existing_contents, "source", None)
        if self._is_from_entry(source) and not self._output.side_effects.has_pending_mutation(cell):
            self._entries.append(_Cell(source, name))

    # Following Dynamo

    def _push_tx(self, push_tx: Callable[[Any], None], tx: Any) -> None:
        self._follow(tx)
        push_tx(tx)

    def _follow(self, tx: Any) -> None:
        if "step" not in vars(tx):  # A generator is entered many times.
            tx.step = functools.partial(self._step, tx, tx.step)

    def _step(self, tx: Any, step: Callable[[], bool]) -> bool:
        """Trace an instruction. Its operands are the values that it takes off the stack."""
        before = list(tx.stack)
        try:
            return step()
        finally:
            pairs = enumerate(zip(before, tx.stack, strict=False))
            kept = next((n for n, (old, new) in pairs if old is not new), len(tx.stack))
            self._note(tx, tx.current_instruction, before[kept:])

    def _note(self, tx: Any, instruction: Any, operands: Sequence[Any]) -> None:
        opname, name, effects = instruction.opname, instruction.argval, self._output.side_effects
        if opname == "LOAD_GLOBAL" and name not in tx.symbolic_globals:
            self._entries.append(_Global(tx.f_globals, name))
        elif opname == "LOAD_DEREF" and name in tx.symbolic_locals:
            self.note_cell(tx.symbolic_locals[name], name)
        elif opname in _ATTRIBUTE_LOADS:
            for each in operands[-1:]:
                if not effects.has_pending_mutation_of_attr(each.unwrap(), name):
                    self._entries.append(_Use(each, opname, (name,)))
        elif operands and opname not in _MOVES:
            operands = [each.unwrap() for each in operands]
            is_inlined = opname.startswith("CALL") and any(_is(each, _INLINED) for each in operands[:2])
            if is_inlined and opname != "CALL_FUNCTION_EX":
                return  # Its own instructions have been followed.
            keys = tuple(key for each in operands for key in _constant_key(each))
            for each in operands:
                if _is(each, variables.GetAttrVariable) and each.name == "get":
                    self._entries.append(_Use(each.obj, "BINARY_SUBSCR", keys[:1]))
                    continue
                self._entries.append(_Use(each, opname, keys))
                if not is_inlined and opname != "BINARY_SUBSCR":
                    self._entries += [_Use(part, "", ()) for part in _held_by(each)]

    def _codegen_suffix(
        self, generate: Callable[..., None], tx: Any, values: Any, cg: Any, *rest: Any
    ) -> None:
        """Generate the code that follows the graph, which Dynamo does twice.

        To return or store a value that was read before the call, that code would load it again. So what the
        first pass loads is kept in variables before the graph runs, and the second pass takes those.
        """
        for source in self._loaded_at_end:
            cg.tempvars[source] = self._output.new_var()
            (before := PyCodegen(self._output.root_tx))(source)
            before.store(cg.tempvars[source])
            self._output.add_output_instructions(before.get_instructions())
        generate(tx, values, cg, *rest)
        self._loaded_at_end = [source for source in cg.uses if self._may_be_rebound(source)]

    def _is_from_entry(self, source: Any) -> bool:
        """Whether a source starts at an argument, a cell or a global, and not at what the code has made."""
        root = source.get_base() if isinstance(source, ChainedSource) else source
        is_given = isinstance(root, LocalSource) and root.local_name in self._output.local_scope
        return is_given or isinstance(root, GlobalSource)

    def _may_be_rebound(self, source: Any) -> bool:
        return self._is_from_entry(source) and any(
            each.may_read(word) or each.may_assign(word)
            for word in re.findall(r"\w+", _expression(source))
            for each in self._functions
        )

    # The places

    def _places(self, start: int, captured: CapturedValues) -> list[_Place]:
        reached = {*captured.holders()}
        reached |= {id(getattr(each, "__dict__", each)) for each in captured.values() if id(each) in reached}
        found: dict[tuple[object, str], _Place] = {}
        for entry in self._entries[start:]:
            if isinstance(entry, _Global):
                if captured.may_read(entry.name):
                    place = _Place(entry.name, _always(entry.scope), functools.partial(_item, entry.name))
                    found[id(entry.scope), entry.name] = place
            elif isinstance(entry, _Cell):
                if captured.may_assign(entry.name):
                    load = functools.partial(_variable, _getter(_expression(entry.source)))
                    found[entry.source, ""] = _Place(entry.name, lambda frame: frame, load)
            elif not self._is_from_entry(source := entry.variable.source):
                if _is(entry.variable, variables.UserDefinedObjectVariable):  # A new object has an old class.
                    cls = entry.variable.python_type()
                    for suffix, read in _parts_used(entry, "", cls, False, captured):
                        found[id(cls), suffix] = _Place(cls.__name__ + suffix, _always(cls), read)
            else:
                text = _expression(source.base if isinstance(source, NumpyTensorSource) else source)
                holder = _evaluate(text, self._output.local_scope, self._output.global_scope)
                for suffix, read in _parts_used(entry, text, holder, id(holder) in reached, captured):
                    found[text, suffix] = _Place(_name(text) + suffix, _getter(text), read)
        return list(found.values())


def _parts_used(
    use: _Use, text: str, holder: Any, is_reached: bool, captured: CapturedValues
) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    """The parts of an operand that an instruction uses and the function may change, and how to read each.

    Names count as well as identities, since a later run may have the function's own object in that place.
    """
    if not isinstance(holder, _CONTAINERS):
        for key in use.keys if use.opname in (*_ATTRIBUTE_LOADS, "CALL") else ():  # as of `getattr`
            if isinstance(key, str) and (is_reached or captured.may_assign(key)):
                yield f".{key}", functools.partial(_attribute, key)
    elif is_reached or captured.may_read(re.findall(r"\w+", text)[-1]):
        is_dict = isinstance(holder, dict)
        is_lookup = use.opname == "BINARY_SUBSCR" or (is_dict and use.opname == "CONTAINS_OP")
        if is_lookup and len(use.keys) == 1 and isinstance(holder, list | dict):
            yield f"[{use.keys[0]!r}]", functools.partial(_item, use.keys[0])
        elif use.variable.is_realized() and not (is_dict and use.keys == ("get",)):
            yield "", contents


def _is(variable: Any, kinds: Any) -> bool:
    """`isinstance`, which would realize a lazy variable, and so add a guard."""
    return issubclass(type(variable), kinds)


def _held_by(variable: Any) -> list[Any]:
    """The variables inside a tuple, a bound method, a view, or a container that the code has made."""
    found, pending = {}, [variable]
    while pending:
        if id(each := pending.pop().unwrap()) in found:
            continue
        found[id(each)] = each
        if _is(each, variables.GetAttrVariable):
            pending.append(each.obj)
        elif _is(each, DictViewVariable):
            pending.append(each.dv_dict)
        elif _is(each, variables.TupleVariable) or (_is(each, variables.ListVariable) and not each.source):
            pending += each.items
        elif _is(each, variables.ConstDictVariable) and not each.source:
            pending += each.items.values()
    return list(found.values())[1:]


def _constant_key(variable: Any) -> list[str | int]:
    """The string or the integer that a variable stands for, if any. Asking must not add a guard."""
    if variable.is_realized():
        value = variable.value if isinstance(variable, variables.ConstantVariable) else None
    else:
        value = variable.peek_value()
    return [value] if isinstance(value, str | int) else []


def _expression(source: Any) -> str:
    """One of Dynamo's sources, as Python on the frame's locals `L` and globals `G`."""
    return str(source.name() if callable(source.name) else source.name)


def _name(text: str) -> str:
    """An expression for a source, as the user would write it."""
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", text)


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> Callable[[Any, Any], Any]:
    function: Callable[[Any, Any], Any] = eval(f"lambda L, G: {text}", dict(_get_closure_vars()))
    return function


def _evaluate(text: str, local_scope: Any, global_scope: Any) -> Any:
    try:
        return _compiled(text)(local_scope, global_scope)
    except (AttributeError, LookupError, NameError, SyntaxError, TypeError, ValueError):
        return _ABSENT


def _getter(text: str) -> Callable[[FrameType], Any]:
    return lambda frame: _evaluate(text, frame.f_locals, frame.f_globals)


def _always(value: Any) -> Callable[[FrameType], Any]:
    return lambda _: value


def _variable(getter: Callable[[FrameType], Any], frame: FrameType) -> object:
    return _key(getter(frame))
