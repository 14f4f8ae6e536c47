"""What a compilation reads from Python, recorded so that later launches can check it without compiling.

A launch starts a list `v` with the kernel's function and its arguments. Each further read is a *capture*: a
Python expression on that list, such as `v[1].gain`, whose value is appended to it. A value's *key* is the
part of it that compiled code depends on, such as an array's element type and layout. The code is valid for
any launch on which its captures give the same keys, which is what a guard tests.

Captures and keys are text, so they keep no object alive and mean the same in every process.
"""

import builtins
import enum
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from kerngrad.language import values
from kerngrad.language.function import Function, plain_function
from kerngrad.language.gradient import derivative, derivative_of
from kerngrad.language.intrinsics import Intrinsic
from kerngrad.language.types import (
    ArrayBase,
    ArrayOf,
    DType,
    EnumType,
    StructType,
    enum_type,
    special_methods,
)
from kerngrad.language.values import StructValue, TensorValue

MAX_ITEMS = 4096
"""The longest sequence that the compiler takes apart, and so the most trips of one unrolled loop."""
MAX_NESTED_ITEMS = 16 * MAX_ITEMS
"""The most items in a tuple, with those of the tuples inside it."""

Mode = Literal["argument", "capture", "static"]
"""Which numbers in a value are compiled in, and so are part of its key.

In an "argument" none are, in a "capture" the integers and booleans, and under `kg.static` all.
"""


class Host(NamedTuple):
    """A Python object, and the expression on `v` that gives it."""

    value: Any
    path: str | None = None
    fixed: bool = False
    """Whether the object is part of the language, so that reads from it need not be recorded."""


class Capture(NamedTuple):
    """One read of a compilation: an expression on `v`, and the key that its value had."""

    text: str
    mode: Mode
    key: str


# Keys


def _struct_key(value: StructValue) -> str:
    return " ".join([value._dtype.key, *[argument_key(getattr(value, n)) for n in value._dtype.fields]])


def _class_key(value: type) -> str:
    if isinstance(declared := value.__dict__.get("_dtype"), StructType):
        return f"struct {declared.key}"
    members = enum_type(value) if issubclass(value, enum.Enum) else None
    return f"class {value.__module__}.{value.__qualname__}" + (f" {members.key}" if members else "")


_KeyFunction = Callable[[Any], str]
_KEY_FUNCTIONS: list[tuple[Any, _KeyFunction]] = [
    (ArrayBase, lambda array: array.dispatch_key.text),
    (Function, lambda function: function.dispatch_key),
    (MethodType, lambda method: f"method {argument_key(method.__func__)}"),
    (Intrinsic, repr),
    (TensorValue, lambda value: value.dtype.key),
    (StructValue, _struct_key),
    (DType | ArrayOf, lambda dtype: f"type {dtype.key}"),
    (type, _class_key),
    (ModuleType, lambda module: f"module {module.__name__}"),
    (BuiltinFunctionType | FunctionType, lambda f: f"def {f.__module__}.{f.__qualname__}"),
    (np.ufunc | type(np.clip), lambda f: f"def {getattr(f, '__module__', '')}.{f.__name__}"),
    (str, str.__repr__),
    (range, repr),
]


def _key_function_for(cls: type, mode: Mode) -> _KeyFunction:
    """The function that gives the key of an instance of `cls`."""
    name = f"{cls.__module__}.{cls.__qualname__}"
    if issubclass(cls, enum.Enum) and (members := enum_type(cls)):
        is_passed = members.is_integer and mode == "argument"
        return lambda member: members.key if is_passed else f"{members.key} {members.code(member)}"
    if issubclass(cls, int | np.integer | np.bool_) and mode != "argument":
        return lambda number: f"{name} {int(number):x}"
    if issubclass(cls, float | np.floating) and mode == "static":
        return lambda number: f"{name} {float(number).hex()} {np.signbit(number)}"
    if cls in (tuple, list) and mode != "capture":
        return lambda items: f"({', '.join([KEY_OF[mode](item) for item in items])})"
    if issubclass(cls, tuple | list):
        return lambda items: f"{name} of {len(items)}"
    return next((key for family, key in _KEY_FUNCTIONS if issubclass(cls, family)), lambda _: name)


def _key_function(mode: Mode) -> _KeyFunction:
    """The function that gives the key of any value in one mode. It dispatches on a cached class."""
    by_class: dict[type, _KeyFunction] = {}

    def key(value: Any) -> str:
        try:
            key_of = by_class[type(value)]
        except KeyError:
            if len(by_class) > 512:  # classes that are defined over and over must not pile up
                by_class.clear()
            key_of = by_class[type(value)] = _key_function_for(type(value), mode)
        return key_of(value)

    return key


_MODES: tuple[Mode, ...] = ("argument", "capture", "static")
KEY_OF = {mode: _key_function(mode) for mode in _MODES}
"""For each mode, the function that gives a value's key."""
argument_key: _KeyFunction = KEY_OF["argument"]


# What the text of a capture may call


def lookup(function: Function, name: str) -> Any:
    """The global or built-in of this name, as the function's code would find it."""
    scope = function.python.__globals__
    return scope[name] if name in scope else vars(builtins)[name]


@functools.lru_cache(maxsize=1024)
def _expression(text: str) -> CodeType:
    return compile(text, "<kg.static>", "eval")


def static(text: str, names: dict[str, Any]) -> Any:
    """Evaluate the expression of a `kg.static`. Iterables become tuples, so that they have a key."""
    return _frozen(eval(_expression(text), names), [MAX_NESTED_ITEMS])


def _frozen(value: Any, room: list[int]) -> Any:
    """`value` with its iterables as nested tuples. `room` holds how many more items are allowed."""
    if isinstance(value, np.ndarray) and value.size <= MAX_NESTED_ITEMS:
        return _frozen(value.tolist(), room)
    opaque = (str, ArrayBase, TensorValue, Mapping)
    if not isinstance(value, Iterable) or isinstance(value, opaque) or hasattr(value, "_fields"):
        return value
    items = list(itertools.islice(value, MAX_ITEMS + 1))
    room[0] -= len(items)
    if len(items) > MAX_ITEMS or room[0] < 0:
        most = MAX_ITEMS if len(items) > MAX_ITEMS else MAX_NESTED_ITEMS
        raise ValueError(f"it has more than {most} items, which is too many to unroll")
    return tuple(items if type(value) is range else [_frozen(item, room) for item in items])


_layouts: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def layout_of(cls: Any) -> str:
    """All that compiled code takes from a struct's class, a dataclass or a named tuple with no capture."""
    if cls not in _layouts:
        fields = [
            (f.name, f.init, f.kw_only, f.compare, f.default is MISSING, f.default_factory is MISSING)
            for f in getattr(cls, "__dataclass_fields__", {}).values()
        ]
        options = [getattr(cls, name, None) for name in ("_fields", "__dataclass_params__")]
        _layouts[cls] = repr((fields, options, [*getattr(cls, "_field_defaults", ())], special_methods(cls)))
    return _layouts[cls]


def structs_in(value: Any) -> Iterator[StructType | EnumType]:
    """The types of structs and enumerations that a value, a type or a function's annotations mention."""
    if isinstance(value, StructType | EnumType):
        yield value
        parts: Iterable[Any] = value.fields.values() if isinstance(value, StructType) else ()
    elif isinstance(value, enum.Enum | enum.EnumMeta):
        parts = [enum_type(value if isinstance(value, type) else type(value))]
    elif isinstance(value, ArrayBase | ArrayOf):
        parts = [value.dtype]  # type: ignore[union-attr]
    elif isinstance(value, StructValue):
        parts = [value._dtype, *vars(value).values()]
    elif isinstance(value, type):
        parts = [value._dtype] if issubclass(value, StructValue) else []
    elif isinstance(value, Function):
        parts = value.annotations.values()
    elif isinstance(value, MethodType):
        parts = [value.__func__]
    else:
        parts = value[:MAX_ITEMS] if isinstance(value, tuple | list) else []
    for part in parts:
        yield from structs_in(part)


def struct_class(value: Any, position: int) -> type:
    """The class of the struct type at `position` in `structs_in(value)`."""
    return next(itertools.islice(structs_in(value), position, None)).cls


def fitted(number: Any, low: int, high: int, complaint: str) -> Any:
    """`number`, after a check that it fits the integer type in which compiled code takes it."""
    if low <= number <= high:
        return number
    raise ValueError(complaint.format(number))


def may_overlap(first: Any, second: Any) -> bool:
    """Whether the memory that two arrays span has a byte in common."""
    spans = [
        [(view.buffer.address + view.start, view.buffer.address + view.stop) for view in array.views]
        for array in (first, second)
    ]
    return any(max(x[0], y[0]) < min(x[1], y[1]) for x, y in itertools.product(*spans))


HELPERS: dict[str, Any] = {
    "may_overlap": may_overlap,
    "lookup": lookup,
    "static": static,
    "struct_class": struct_class,
    "fitted": fitted,
    "derivative": derivative,
    "derivative_of": derivative_of,
    "plain_function": plain_function,
    "layout_of": layout_of,
    "enum_type": enum_type,
    "getattr_static": inspect.getattr_static,
    "coerce": values.coerce,
    "inf": float("inf"),
    "nan": float("nan"),
}
"""The names that the text of a capture may use. `jit/` adds `borrow` and `as_element`, which make arrays."""

Reader = Callable[[list[Any]], Any]


class Trace:
    """The captures of one compilation. `reader` turns the text of a capture into a function of `v`."""

    def __init__(self, values: list[Any], reader: Callable[[str], Reader]) -> None:
        self.values = values
        self.captures: list[Capture] = []
        self._reader = reader
        self._known: dict[tuple[str, Mode], Host] = {}

    def read(self, text: str, mode: Mode = "capture") -> Host:
        """Evaluate and record a capture, once. The caller explains what it raises."""
        if (text, mode) not in self._known:
            value = self._reader(text)(self.values)
            self.captures.append(Capture(text, mode, KEY_OF[mode](value)))
            self._known[text, mode] = Host(value, f"v[{len(self.values)}]")
            self.values.append(value)
        return self._known[text, mode]
