"""Terms for the host's objects: a launch's arguments, and the globals and attributes that a kernel reads.

Arrays and numbers that may change between launches become arguments of the IR function. Every read goes
through the `Trace`, so that a later launch can tell whether the code still applies.
"""

import ast
import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import numpy as np
from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.types import SCALARS, array_type
from kerngrad.frontend.arrays import load
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.operators import compare
from kerngrad.frontend.promotion import cast_tensor, convert, emit, viewed_as
from kerngrad.frontend.terms import (
    WEAK_FLOAT,
    WEAK_INT,
    ArrayRef,
    Member,
    Method,
    Scalar,
    Struct,
    Tensor,
    Term,
    Weak,
    escaped,
    is_tuple,
    known,
)
from kerngrad.language import types
from kerngrad.language.captures import MAX_ITEMS, Host, Mode, Trace, structs_in
from kerngrad.language.errors import Error
from kerngrad.language.function import Function, LibraryFunction
from kerngrad.language.intrinsics import Intrinsic
from kerngrad.language.types import ArrayBase, ArrayOf, DType, EnumType, ScalarType, StructType, TensorType
from kerngrad.language.values import StructValue, TensorValue
from kerngrad.protocol.summaries import Bindings

_MOST_ARGUMENTS = 128
"""The most components of a vector or a matrix that are passed one by one. More go in a 0-d array."""


def part(host: Host, suffix: str, value: Any) -> Host:
    """A part of `host` that the key of `host` covers already, so that it needs no capture of its own."""
    return Host(value, host.path and host.path + suffix, host.fixed)


class Captures:
    """Turns Python objects into terms, and adds an argument to the IR function for each that may vary."""

    def __init__(self, b: Emitter, trace: Trace) -> None:
        self.b = b
        self.trace = trace
        self.names: list[str] = []
        """The names of the IR function's arguments."""
        self.arrays: dict[str, ArrayRef] = {}
        self.grids: set[Value] = set()
        """The arguments that stand for sparse grids."""
        self._scalars: dict[str, tuple[Scalar, str]] = {}
        self._first_seen: dict[int, Host] = {}
        self._has_static_floats, self._largest_static_integer = False, 0

    def bindings(self) -> Bindings:
        texts = []
        for path, (scalar, name) in self._scalars.items():
            dtypes = [
                t for t in (scalar.dtype, *self.b.int_conversions.get(scalar.value, ())) if t.kind in "iu"
            ]
            for dtype in dict.fromkeys(_held(t).name for t in dtypes):
                low, high = types.scalar_named(dtype).limits
                complaint = f"`{escaped(name)}` is {{}}, which does not fit in {dtype}"
                # Each launch evaluates this, so the call is made only to raise.
                path = f"(n if {low} <= (n := {path}) <= {high} else fitted(n, {low}, {high}, {complaint!r}))"
            texts.append(path)
        held = [_held(x.dtype).name for x, _ in self._scalars.values()]
        static = self._has_static_floats, self._largest_static_integer
        return Bindings([*self.arrays], texts, held, bool(self.grids), *static)

    # Reads

    def read(self, text: str, what: str, mode: Mode = "capture") -> Host:
        """Evaluate and record the capture `text`. An error calls it `what`, as the user wrote it."""
        try:
            return self.trace.read(text, mode)
        except Exception as error:
            if isinstance(error, Error) and error.frames:
                raise
            raise self.b.error(f"evaluating `{what}` raised {type(error).__name__}: {error}") from error

    def follow(self, host: Host, suffix: str, get: Callable[[Any], Any], name: str) -> Term:
        """The term for an attribute or an item of `host`, which `suffix` spells and `get` fetches."""
        if not host.fixed:
            return self.term(self.read(f"{host.path}{suffix}", name), name)
        try:
            return self.term(part(host, suffix, get(host.value)), name)
        except (AttributeError, LookupError, TypeError) as error:
            raise self.b.error(str(error)) from None

    def attribute(self, host: Host, attribute: str, name: str) -> Term:
        return self.follow(host, f".{attribute}", lambda value: getattr(value, attribute), name)

    def items(self, host: Host, name: str) -> tuple[Term, ...]:
        """The terms for all the items of a Python tuple or list."""
        if len(host.value) > MAX_ITEMS:
            raise self.b.error(f"`{name}` has more than {MAX_ITEMS} items", "Put the data in a kg.array.")
        return tuple(self.item(host, n, name) for n in range(len(host.value)))

    def mapping(self, host: Host, name: str) -> dict[str, Term]:
        """The terms for all the values of a Python dict whose keys are strings."""
        keys = self.read(f"tuple({host.path})", name, "static").value
        return {key: self.item(host, key, name) for key in keys}

    def item(self, host: Host, key: Term, name: str) -> Term:
        if (text := literal(key)) is None:
            raise self.b.error(
                f"the key of `{name}` must be known at compile time", "Put the data in a kg.array."
            )
        plain = key.value if isinstance(key, Host) else key if known(key) is None else known(key)
        return self.follow(host, f"[{text}]", lambda value: value[plain], f"{name}[{text}]")

    def struct_class(self, dtype: StructType | EnumType) -> Host:
        """The class of a struct or an enumeration, with a path through a value that the trace holds."""
        for slot, value in enumerate(self.trace.values):
            for position, found in enumerate(structs_in(value)):
                if found.cls is dtype.cls:
                    return self.trace.read(f"struct_class(v[{slot}], {position})")
        raise self.b.error(f"cannot tell where the class {dtype} comes from", "Name it in an annotation.")

    def writes_to(self, array: ArrayRef, since: int) -> bool:
        """Whether an op from this position of `Emitter.effects` on may write to the memory of an array."""
        written = {op.array for op in self.b.effects[since:] if isinstance(op, k.AccessOp)}
        own = {leaf for choice in array.choices for leaf in choice}
        if not written or not written.isdisjoint(own):
            return bool(written)
        paths = {
            leaf: path for path, ref in self.arrays.items() for leaf in ref.arrays if leaf not in self.grids
        }
        pairs = {
            (paths[x], paths[y])
            for x, y in itertools.product(own & paths.keys(), written & paths.keys())
            if paths[x] != paths[y] and k.layout(x).element is k.layout(y).element
        }
        return any(self.read(f"may_overlap({x}, {y})", array.name).value for x, y in sorted(pairs))

    # Terms

    def term(self, host: Host, name: str, mode: Mode = "capture") -> Term:
        """The term for an object whose type nothing declares."""
        value = host.value
        if isinstance(value, enum.Enum) and (members := types.enum_type(type(value))):
            return self._member(host, members, name, mode == "argument")
        if isinstance(value, int | float | np.number | np.bool_):
            return self._number(host, name, "static" if host.fixed else mode)
        if value is None or isinstance(value, range):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if type(value) in (tuple, list) and (host.fixed or mode != "capture"):
            items = enumerate(value)
            return tuple(self.term(part(host, f"[{n}]", x), f"{name}[{n}]", mode) for n, x in items)
        if isinstance(value, TensorValue):
            return self._tensor(host, value.dtype.pin(self.b.float), name)
        if isinstance(value, StructValue):
            return self._struct(host, value._dtype.pin(self.b.float), name)
        if isinstance(value, MethodType) and isinstance(value.__func__, Function):
            owner = self.term(self.read(f"{host.path}.__self__", name), name.rpartition(".")[0] or name)
            return Method(part(host, ".__func__", value.__func__), owner)
        if _is_of_the_language(value):
            return host._replace(fixed=True)
        if not (host.fixed or callable(value) or isinstance(value, ModuleType | tuple | list)):
            host = self.first(host) if mode != "argument" or not _is_array(value) else host
        return self._array(host, None, name) if _is_array(value) else host

    def first(self, host: Host) -> Host:
        """The first path by which an object was reached, so that an array with two names is passed once."""
        first = self._first_seen.setdefault(id(host.value), host)
        if first.path != host.path:
            self.trace.read(f"{host.path} is {first.path}")
        return first

    def declared(self, host: Host, annotation: Host, name: str) -> Term:
        """The term for an annotated parameter or field. A value of another type raises TypeError."""
        value, declared = host.value, annotation.value
        if isinstance(declared, ArrayOf):
            if value is None and declared.optional:
                return None
            if not _is_array(value):
                raise TypeError(f"`{name}` must be a kg.{declared}, not {_kind(value)}")
            return self._array(host, part(annotation, ".dtype", declared.dtype), name)
        if isinstance(declared, tuple) and type(value) in (tuple, list) and len(value) == len(declared):
            return tuple(
                self.declared(part(host, f"[{n}]", x), part(annotation, f"[{n}]", t), f"{name}[{n}]")
                for n, (x, t) in enumerate(zip(value, declared, strict=True))
            )
        if isinstance(declared, tuple):
            raise TypeError(f"`{name}` must be a tuple of {len(declared)}, not {_kind(value)}")
        if not isinstance(declared, DType):
            return self.term(host, name, "argument")
        dtype = declared.pin(self.b.float)
        if isinstance(value, ArrayBase):
            array = self._array(host, None, name)
            if array.rank or not _suits(declared, array.stored):
                raise TypeError(f"`{name}` must be a {declared} or a 0-d array of one, not {_kind(value)}")
            return self._fitted(load(self.b, array), dtype, name)
        if isinstance(dtype, EnumType):
            if type(value) is not dtype.cls:
                host = self._convert(f"coerce({host.path}, {annotation.path})", name)
            return self._member(host, dtype, name, True)
        if isinstance(dtype, StructType):
            if not isinstance(value, StructValue) or value._dtype.generic.key != dtype.generic.key:
                raise TypeError(f"`{name}` must be a {declared}, not {_kind(value)}")
            return self._struct(host, dtype, name)
        if not _is_plainly(value, dtype):
            host = self._convert(f"coerce({host.path}, {annotation.path})", name)
        if isinstance(dtype, TensorType):
            return self._tensor(host, dtype, name)
        return self._scalar(host, types.as_scalar(dtype), name)

    def _fitted(self, term: Term, dtype: DType, name: str) -> Term:
        """A loaded argument in its declared type, with a run-time check that each integer fits."""
        target = dtype.leaves[0].scalar
        for number in term.items if isinstance(term, Tensor) else [term]:
            if not isinstance(number, Scalar) or number.dtype.kind not in "iu" or target.kind not in "iu":
                continue
            (least, most), (low, high) = number.dtype.limits, target.limits
            complaint = f"`{escaped(name)}` is {{}}, which does not fit in {target}"
            for is_possible, kind, limit in (least < low, ast.GtE, low), (most > high, ast.LtE, high):
                if is_possible:
                    fits = compare(self.b, kind, number, limit)
                    self.b.check(emit(self.b, fits, types.bool_), "kernel", complaint, [number.value])
        return convert(self.b, term, dtype)

    def _convert(self, text: str, name: str) -> Host:
        try:
            return self.trace.read(text, "argument")
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"`{name}`: {error}") from None

    def _number(self, host: Host, name: str, mode: Mode) -> Term:
        value = host.value
        dtype: ScalarType = types.bool_ if isinstance(value, bool) else WEAK_INT
        if isinstance(value, np.generic):
            try:
                dtype = types.as_scalar(value.dtype)
            except TypeError as error:
                raise TypeError(f"`{name}`: {error}") from None
        elif isinstance(value, float):
            dtype = WEAK_FLOAT
        if mode == "argument" or (mode == "capture" and dtype.kind == "f"):
            return self._scalar(host, dtype, name)
        self._has_static_floats |= dtype.kind == "f" and not host.fixed
        number = float(value) if dtype.kind == "f" else bool(value) if dtype.kind == "b" else int(value)
        if isinstance(number, int) and not host.fixed:
            self._largest_static_integer = max(self._largest_static_integer, abs(number))
        if isinstance(dtype, Weak) or dtype.kind == "b":
            return number
        return Scalar(dtype, self.b.constant(number, ir_type(dtype)))

    def _member(self, host: Host, dtype: EnumType, name: str, is_argument: bool) -> Member:
        if is_argument and dtype.is_integer:
            return Member.of(dtype, self._scalar(host, types.i32, name))
        return Member.of(dtype, Scalar(types.i32, emit(self.b, dtype.code(host.value), types.i32), host.path))

    def _argument(self, type: Attribute, name: str) -> Value:
        self.names.append(name)
        return self.b.entry.insert_arg(type, len(self.b.entry.args))

    def _scalar(self, host: Host, dtype: ScalarType, name: str) -> Scalar:
        assert host.path is not None
        if host.path not in self._scalars:
            scalar = Scalar(dtype, self._argument(ir_type(dtype), name), host.path)
            self._scalars[host.path] = scalar, name
            if dtype is WEAK_INT:
                self.b.int_conversions[scalar.value] = []
        return self._scalars[host.path][0]

    def _tensor(self, host: Host, dtype: TensorType, name: str) -> Tensor:
        if dtype.size > _MOST_ARGUMENTS:
            copy = self._convert(f"as_element({host.path}, {dtype.scalar.name!r})", name)
            return cast_tensor(self.b, load(self.b, self._array(copy, None, name)), dtype)
        items = (part(host, f".data.item({n})", None) for n in range(dtype.size))
        return Tensor(
            dtype, tuple(self._scalar(x, dtype.scalar, f"{name}[{n}]") for n, x in enumerate(items))
        )

    def _struct(self, host: Host, dtype: StructType, name: str) -> Struct:
        fields = {}
        for field, declared in dtype.fields.items():
            value = part(host, f".{field}", getattr(host.value, field))
            annotation = part(host, f"._dtype.fields[{field!r}]", declared)
            fields[field] = self.declared(value, annotation, f"{name}.{field}")
        return Struct(dtype, fields)

    def _array(self, host: Host, element: Host | None, name: str) -> ArrayRef:
        if isinstance(host.value, np.ndarray):
            host = self._convert(f"borrow({host.path}, {element and element.path})", name)
        array, declared = host.value, element and element.value
        if declared is not None and not types.matches(declared, array.dtype):
            raise TypeError(
                f"`{name}` must be an array of {declared}, not of {array.dtype}; "
                "convert it with astype, or change the annotation"
            )
        assert host.path is not None
        if host.path not in self.arrays:
            arguments = []
            for view, leaf in zip(array.views, array.dtype.leaves, strict=True):
                scalar, *layout = view.layout
                arguments.append(
                    self._argument(array_type(SCALARS[scalar], *layout), ".".join((name, *leaf.path)))
                )
            if isinstance(array, types.SparseBase):
                self.grids.update(arguments)
            self.arrays[host.path] = ArrayRef(name, tuple(arguments), array.dtype, array.dtype, host.path)
        return self.arrays[host.path]

    def parameter(self, host: Host, annotation: Host, name: str) -> Term:
        """The term for one of the kernel's own parameters, through which loads convert to `float`."""
        term = self.declared(host, annotation, name)
        if isinstance(term, ArrayRef):
            return viewed_as(self.b, term, element_type(annotation.value, term.stored))
        return term


def element_type(annotation: object, stored: DType) -> DType:
    """The element type that a kernel's parameter declares. Without one, stored floats count as `float`."""
    declared = annotation.dtype if isinstance(annotation, ArrayOf) else annotation
    if isinstance(declared, DType):
        return declared
    if isinstance(stored, StructType):
        return stored.generic
    if stored.leaves[0].scalar.kind != "f":
        return stored
    return stored.of(types.unpinned) if isinstance(stored, TensorType) else types.unpinned


def literal(term: Term) -> str | None:
    """The text by which a capture can refer to a term, or None if the host does not know its value."""
    if is_tuple(term):
        parts = [literal(item) for item in term]
        return None if None in parts else f"({''.join(f'{text}, ' for text in parts)})"
    if isinstance(term, Member) and (term.code.path or not term.dtype.is_integer):
        return term.code.path
    if isinstance(term, Host | Scalar | ArrayRef) and term.path is not None:
        return term.path
    if (number := known(term)) is not None:
        return f"({number!r})" if number < 0 else repr(number)
    return repr(term) if term is None or isinstance(term, str | range) else None


def _held(dtype: ScalarType) -> ScalarType:
    return dtype.held if isinstance(dtype, Weak) else dtype


def _is_array(value: object) -> bool:
    return isinstance(value, ArrayBase | np.ndarray)


def _is_of_the_language(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value in (math, np, functools, itertools, operator) or value.__name__ == "kerngrad"
    return isinstance(value, LibraryFunction | Intrinsic | ScalarType | TensorType)


def _is_plainly(value: object, dtype: DType) -> bool:
    """Whether a value can be passed as a `dtype` without the cost of `coerce`."""
    if isinstance(dtype, TensorType):
        return isinstance(value, TensorValue) and _suits(dtype, value.dtype)
    kinds = {"f": (float, int, np.floating, np.integer), "b": (bool, np.bool_)}
    return isinstance(value, kinds.get(dtype.leaves[0].scalar.kind, (int, np.integer)))


def _suits(declared: DType, actual: DType) -> bool:
    """Whether a store would convert an `actual` to a `declared`."""
    if isinstance(declared, StructType) or isinstance(actual, StructType):
        return types.matches(declared, actual)
    (wanted,), (found,) = declared.leaves, actual.leaves
    order = {"b": 0, "i": 1, "u": 1, "f": 2}
    return wanted.shape == found.shape and order[found.scalar.kind] <= order[wanted.scalar.kind]


def _kind(value: Any) -> str:
    if isinstance(value, ArrayBase):
        return f"a {len(value.shape)}-d array of {value.dtype}"  # type: ignore[attr-defined]
    return "None" if value is None else f"a {type(value).__name__}"
