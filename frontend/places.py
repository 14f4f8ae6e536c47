"""Names, subscripts and attributes: the expressions that can also be assigned to.

A chain such as `a[i].pos[k]` resolves to an `ArrayRef` if it leads into an array, so that only the part
that it names is loaded or stored. Otherwise it resolves to a `Place`, and writing that rebuilds the variable.
"""

import ast
import dataclasses
import difflib
import enum
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import NoReturn

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, producer
from kerngrad.dialects.builder import name_hint
from kerngrad.frontend import arrays, enums, slices
from kerngrad.frontend.arrays import FromEnd
from kerngrad.frontend.callables import as_function, has_method
from kerngrad.frontend.operators import all_of, binary, select, shaped
from kerngrad.frontend.promotion import (
    cast,
    concrete_scalar_type,
    convert,
    convert_field,
    emit,
    operate,
    whole,
)
from kerngrad.frontend.records import forgetting_aliases
from kerngrad.frontend.scope import Scope, Write, handles
from kerngrad.frontend.source import is_enclosing_variable, root
from kerngrad.frontend.tensors import term_of
from kerngrad.frontend.terms import (
    ArrayRef,
    ArrayShape,
    Composite,
    CountedIterator,
    Generator,
    Keywords,
    Member,
    Method,
    Partial,
    Place,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    Unusable,
    aliased,
    class_of,
    describe,
    is_sequence,
    is_tuple,
    known,
    type_of,
)
from kerngrad.frontend.treedefs import choose
from kerngrad.language import captures, types
from kerngrad.language.captures import MAX_ITEMS, Host
from kerngrad.language.function import Function
from kerngrad.language.types import StructType
from kerngrad.language.values import swizzle


def _constant(s: Scope, term: Term, what: str, hint: str = "") -> Place:
    def refuse(_: Term) -> NoReturn:
        raise s.b.error(f"a kernel cannot assign to {what}", hint or "Use a variable or an array's element.")

    return Place(lambda: term, refuse, read_only=True)


def temporary(term: Term) -> Place:
    """A place for a value that nothing else refers to."""
    versions = [term]
    return Place(lambda: versions[-1], versions.append)


def resolve(s: Scope, node: ast.expr) -> Place | ArrayRef:
    """The place that an expression refers to. Its indices are evaluated, but nothing is loaded yet."""
    if isinstance(node, ast.Name) and node.id in s.source.locals:
        if isinstance(element := s.variables.get(node.id), ArrayRef) and element.element:
            return element  # the object of a method: see `methods.py`
        return Place(lambda: _local(s, node.id), lambda term: s.bind(node.id, term), node)
    if isinstance(node, ast.Name):
        return _constant(s, outer_variable(s, node.id), f"the outer variable `{node.id}`")
    if not isinstance(node, ast.Subscript | ast.Attribute):
        term = s.evaluate(node)
        if isinstance(term, Struct) and term.fresh and isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp):
            return temporary(term)
        return _constant(s, term, "a part of a temporary value")
    outer = s.at(node.value, resolve_once)
    base = s.at(node.value, lambda *_: read(s, outer)) if isinstance(outer, Place) else outer
    if isinstance(node, ast.Subscript):
        return _subscript(s, node, outer, base)
    return _attribute(s, node, outer, base)


def resolve_once(s: Scope, node: ast.expr) -> Place | ArrayRef:
    """As `resolve`, for a place that will be read several times: a property's getter is called once."""
    if isinstance(place := resolve(s, node), Place) and place.computed:
        return _constant(s, place.read(), "a part of a property's value", "Assign to the field behind it.")
    return place


def read(s: Scope, place: Place | ArrayRef) -> Term:
    term = place.read() if isinstance(place, Place) else arrays.finish(s.b, place)
    if isinstance(term, Unusable):  # a part of a variable: see `forgetting_aliases`
        raise s.b.error(f"this value cannot be used here: {term.reason}", term.hint)
    return term


def write(s: Scope, place: Place | ArrayRef, term: Term, alone: bool = True, seen: bool = False) -> None:
    """Write to an array's element, or to an object in a variable. For `alone` and `seen`, see `Write`."""
    if isinstance(place, ArrayRef):
        arrays.require_element(s.b, place)
        return arrays.store(s.b, place, term)
    if place.node is not None:
        name, alone = root(place.node).id, alone and s.effects == s.statement[1]
        if name in s.items or name == s.receiver or name not in s.rebound:
            seen &= name not in s.items  # What a method did to an item was meant for the sequence.
            s.writes.append(Write(place.node, s.variables[name], s.b.frames, alone, seen))
        s.changes += 1
    with forgetting_aliases(s):
        place.write(term)


def rebind(s: Scope, name: str, term: Term) -> None:
    """Make a variable refer to another object."""
    s.bind(name, term)
    _name_value(s, name, term)
    s.rebound.add(name)


def _name_value(s: Scope, name: str, term: Term) -> None:
    """Let the IR call a value by the first of the user's variables that holds it."""
    value = term.value if isinstance(term, Scalar | Tensor) else None
    if value and not value.name_hint and not s.is_library and k.constant_value(value) is None:
        value.name_hint = name_hint(name)


@handles(ast.Name, ast.Subscript, ast.Attribute)
def _read(s: Scope, node: ast.expr) -> Term:
    term = read(s, resolve(s, node))
    return Method(term.function, term.owner) if type(term) is Method and term.place is not None else term


# Names


def _local(s: Scope, name: str) -> Term:
    if isinstance(term := s.variables.get(name), Unusable):
        raise s.b.error(f"`{name}` cannot be used here: {term.reason}", term.hint)
    if name not in (s.defined or ()) or name not in s.variables:
        raise s.b.error(
            f"`{name}` may be unset here",
            "Assign it on every path that leads here, or give it a value before the branch or the loop.",
        )
    return term


def outer_host(s: Scope, name: str) -> Host | None:
    """A closure variable, a global or a built-in, if there is one of this name."""
    host, function = s.function, s.function.value
    if name in function.code.co_freevars:
        cell = function.code.co_freevars.index(name)
        return s.captures.read(f"{host.path}.python.__closure__[{cell}].cell_contents", name)
    try:
        value = captures.lookup(function, name)
    except KeyError:
        return None
    return (
        Host(value, fixed=True) if s.is_library else s.captures.read(f"lookup({host.path}, {name!r})", name)
    )


def outer_variable(s: Scope, name: str) -> Term:
    if name in s.source.updated:
        return _updated_global(s, name)
    if (host := outer_host(s, name)) is not None:
        return s.captures.term(host, name)
    close = difflib.get_close_matches(name, [*s.source.locals, *s.function.value.python.__globals__], 1)
    hint = (
        f"Did you mean `{close[0]}`?" if close else "Define it before the launch, or pass it as an argument."
    )
    raise s.b.error(f"name `{name}` is not defined", hint)


def _updated_global(s: Scope, name: str) -> ArrayRef:
    """The global array that `name += ...` means, where nothing else gives the name a value."""
    if is_enclosing_variable(s.function.value, name):
        raise s.b.error(
            f"`{name}` is unset here, since Python takes what is updated for a new variable",
            f"Write `nonlocal {name}` first, or update the array as {name}[()].",
        )
    host = outer_host(s, name)
    if not isinstance(term := host and s.captures.term(host, name), ArrayRef):
        raise s.b.error(
            f"`{name}` may be unset here",
            "Give it a value first. The only global that can be updated is a 0-d array.",
        )
    return term


def items_of(s: Scope, term: Term) -> tuple[Term, ...]:
    """The items of a sequence whose length is known at compile time."""
    term = arrays.loaded(s.b, term)
    if is_tuple(term):
        return tuple(term)
    if isinstance(term, Tensor):
        rows, *rest = term.dtype.shape
        if term.is_large and rest:
            value, steps = whole(s.b, term), t.trailing_steps(2, 1)
            return tuple(
                term_of(t.extract(s.b, value, [n], steps, (*rest,)), term.dtype.scalar) for n in range(rows)
            )
        width = prod(rest)
        return tuple(shaped(term.items[n * width : (n + 1) * width], tuple(rest)) for n in range(rows))
    if isinstance(term, range) and not term[MAX_ITEMS:]:
        return tuple(term)
    if isinstance(term, Generator):
        return term.items()
    if isinstance(term, CountedIterator) and (count := known(term.count)) is not None and count <= MAX_ITEMS:
        return tuple(term.item(cast(s.b, n, term.count.dtype)) for n in range(int(count)))
    if is_sequence(term):
        return term.children[1:] if isinstance(term, Record) else s.captures.items(term, "item")
    if isinstance(term, Host) and isinstance(term.value, enum.EnumMeta):
        return s.captures.items(s.captures.read(f"tuple({term.path})", "the members"), "item")
    if isinstance(term, range):
        raise s.b.error(
            f"the range has more than {MAX_ITEMS} items to unroll", "Loop over it without kg.static."
        )
    raise s.b.error(
        f"expected a tuple or a vector, not {describe(term)}",
        "A `for` also runs over range(n) or an array, and over kg.static(...) of any Python iterable.",
    )


# Subscripts


def _index_term(s: Scope, node: ast.expr) -> Term:
    if isinstance(node, ast.Slice):
        return slice(*(s.evaluate(part) if part else None for part in (node.lower, node.upper, node.step)))
    term = s.evaluate(node)
    written = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)
    return FromEnd(term) if written and type(term) is int and term < 0 else term


def spread(terms: Sequence[Term]) -> list[Term]:
    """A list of indices, with each vector or tuple among them replaced by its components."""
    terms = [x.children[1:] if type(x) is Record and x.is_tuple else x for x in terms]
    nested = (x.items if isinstance(x, Tensor) else x if is_tuple(x) else [x] for x in terms)
    return [item for items in nested for item in items]


def _subscript(s: Scope, node: ast.Subscript, outer: Place | ArrayRef, base: Term) -> Place | ArrayRef:
    b, name = s.b, ast.unparse(node.value) if isinstance(base, Host) else ""
    if isinstance(base, Host) and not is_sequence(base):
        if isinstance(key := s.evaluate(node.slice), Member) and not key.code.path:
            return _captured(
                s, enums.for_each(s, key, f"`{name}`", lambda x: s.captures.item(base, x, name)), node
            )
        return _captured(s, s.captures.item(base, key, name), node)
    if isinstance(base, Keywords) and (key := s.evaluate(node.slice)) in base.names:
        return _constant(s, base.children[base.names.index(key)], "a keyword argument")
    if isinstance(base, Struct | Record) and has_method(base, "__getitem__"):
        found = s.call(class_member(s, base, "__getitem__"), [s.evaluate(node.slice)])
        return _constant(s, found, f"an item of {describe(base)}", "Assign to the field behind it.")
    if type(base) is Record and base.is_tuple:
        base = items_of(s, base)
    nodes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    indices: list[Term] = []
    for part in nodes:
        term = items_of(s, s.evaluate(part.value)) if isinstance(part, ast.Starred) else _index_term(s, part)
        indices += spread([term])
    if isinstance(base, ArrayRef):
        if not any(isinstance(x, slice) for x in indices):
            return arrays.index(b, base, indices)
        if not base.element:
            return slices.sliced(b, base, indices)
        return arrays.index(b, base, [_static_slice(s, x) if isinstance(x, slice) else x for x in indices])
    assert isinstance(outer, Place)
    if isinstance(base, Tensor):
        return _components(s, outer, base, indices, node)
    if not indices and isinstance(base, Scalar | Struct):
        return _constant(
            s, base, f"{describe(base)} as if it were an array", "Annotate it with kg.Array[...]."
        )
    if isinstance(base, Scalar) and type(producer(base.value)) is k.ThreadIdOp and b.rank == 1:
        raise b.rank_error(None, 2, "kg.tid() is one integer, since the launch has one axis")
    if len(indices) != 1 or not (is_tuple(base) or isinstance(base, Host | range)):
        raise b.error(
            f"{describe(base)} cannot be indexed{' like this' if is_tuple(base) else ''}",
            "Index an array, a vector, a matrix or a tuple, with one integer for each axis.",
        )
    hint = "Tuples and lists cannot be changed. Use a vector, or an array from kg.zeros(n, dtype)."
    return _constant(s, item_at(s, base, indices[0], name), "an item of a tuple or a list", hint)


def _static_slice(s: Scope, index: slice) -> slice:
    parts = [index.start, index.stop, index.step]
    bounds = [known(part) for part in parts]
    if (
        any(p is not None and not isinstance(n, int) for p, n in zip(parts, bounds, strict=True))
        or bounds[2] == 0
    ):
        raise s.b.error(
            "the bounds of a slice must be integers that are known at compile time",
            "Use a literal, or a value from kg.static(...).",
        )
    return slice(*bounds)


def item_at(s: Scope, sequence: Term, index: Term, name: str = "") -> Term:
    """An item or a slice of a tuple, a range or a list of the host's."""
    b = s.b
    if isinstance(index, slice):
        return items_of(s, sequence)[_static_slice(s, index)]
    items = sequence.value if isinstance(sequence, Host) else items_of(s, sequence)
    count = len(items)
    position = arrays.as_index(b, index, count)
    if (number := known(position)) is not None:
        if isinstance(sequence, ArrayShape) and not 0 <= number < count:
            raise arrays.too_few_axes(b, sequence.array, int(number + 1 if number > 0 else count - number))
        if 0 <= number < count:
            return (
                s.captures.item(sequence, number, name) if isinstance(sequence, Host) else items[int(number)]
            )
    if number is not None or not count:
        raise b.error(
            f"the index is out of range for a sequence of {count} items",
            "Count from 0 to one less than the length.",
        )
    arrays.check_index(b, position, count, name or "a tuple", [count])
    result, *others = s.captures.items(sequence, name) if isinstance(sequence, Host) else items
    for n, item in enumerate(others, 1):
        result = choose(b, operate(b, k.EqOp, position.dtype, position, n).value, item, result)
    if isinstance(result, Unusable):
        raise b.error(
            f"these items cannot be chosen at run time: {result.reason}",
            "Make the index a constant, as in `for k in kg.static(range(n))`.",
        )
    return result


def _components(s: Scope, outer: Place, tensor: Tensor, indices: Sequence[Term], node: ast.expr) -> Place:
    """The place of a part of a vector or a matrix. In a small one, a run-time index is a chain of selects."""
    b, shape = s.b, tensor.dtype.shape
    if len(indices) > len(shape):
        raise b.error(
            f"too many indices for {describe(tensor)}", "A vector takes one index, and a matrix one or two."
        )
    # For each axis, the alternatives: a condition, and the positions that are meant if it holds.
    axes: list[list[tuple[Term, Sequence[int]]]] = []
    kept: list[int] = []
    starts: list[Value | int] = []
    steps: list[tuple[int, ...]] = []
    for index, extent in itertools.zip_longest(indices, shape, fillvalue=slice(None)):
        assert isinstance(extent, int)
        if isinstance(index, slice):
            axes.append([(True, positions := range(extent)[_static_slice(s, index)])])
            kept.append(len(positions))
            steps.append(tuple(positions.step * (axis == len(starts)) for axis in range(len(shape))))
            starts.append(positions.start)
            continue
        position = arrays.as_index(b, index, extent)
        starts.append(position.value)
        if (number := known(position)) is None or not 0 <= number < extent:
            assert isinstance(node, ast.Subscript)
            if isinstance(node.slice, ast.Constant) or isinstance(index, FromEnd):
                raise b.error(
                    f"index {index} is out of bounds for {describe(tensor)}",
                    "Count from 0 to one less than the extent.",
                )
            if not s.is_library:  # Its indices come from its own loops.
                arrays.check_index(b, position, extent, ast.unparse(node.value), shape)
            choices = () if tensor.is_large else range(extent)
            axes.append([(operate(b, k.EqOp, position.dtype, position, n), [n]) for n in choices])
        else:
            axes.append([(True, [int(number)])])
    if 0 in kept:
        raise b.error("the slice is empty", "Choose bounds that keep at least one component.")
    if tensor.is_large and (tensor.value or not all(axes)):
        return _large_part(s, outer, tensor, (starts, tuple(steps), tuple(kept)), node)
    cases = []
    for case in itertools.product(*axes):
        conditions, ranges = zip(*case, strict=True)
        offsets = [at[0] * shape[-1] + at[1] if at[1:] else at[0] for at in itertools.product(*ranges)]
        cases.append((all_of(b, conditions), offsets))

    def read_part() -> Term:
        items = [tensor.items[offset] for offset in cases[0][1]]
        for holds, offsets in cases[1:]:
            items = [select(b, holds, tensor.items[n], old) for n, old in zip(offsets, items, strict=True)]
        return shaped(items, tuple(kept))

    def write_part(term: Term) -> None:
        dtype = shaped(tensor.items[: prod(kept)], tuple(kept)).dtype
        term = convert(b, arrays.loaded(b, term), dtype, f"this part of {describe(tensor)}")
        items, scalar = list(_present(s, outer, tensor).items), tensor.dtype.scalar
        for holds, offsets in cases:
            for n, item in zip(offsets, term.items if kept else [cast(b, term, scalar)], strict=True):
                items[n] = select(b, holds, item, items[n])
        outer.write(Tensor(tensor.dtype, tuple(items)))

    return Place(read_part, write_part, outer.node and node)


def _large_part(
    s: Scope, outer: Place, tensor: Tensor, part: tuple[t.Starts, t.Steps, tuple[int, ...]], node: ast.expr
) -> Place:
    """The place of a part of a large vector or matrix, which has these starts, steps and shape."""
    b, scalar, (starts, steps, shape) = s.b, tensor.dtype.scalar, part

    def write_part(term: Term) -> None:
        dtype = (
            types.tensor_type("vector" if len(shape) == 1 else "matrix", shape, scalar) if shape else scalar
        )
        term = convert(b, arrays.loaded(b, term), dtype, f"this part of {describe(tensor)}")
        value, old = whole(b, term) if shape else emit(b, term, scalar), whole(b, _present(s, outer, tensor))
        outer.write(Tensor(tensor.dtype, value=t.insert(b, old, value, starts, steps)))

    return Place(
        lambda: term_of(t.extract(b, whole(b, tensor), *part), scalar), write_part, outer.node and node
    )


def _present(s: Scope, place: Place, earlier: Tensor | Struct) -> Term:
    """What a place holds now. A method may have changed it since it was resolved: `p.a += p.step()`."""
    if type_of(term := place.read()) is not earlier.dtype:
        raise s.b.error(
            f"{describe(earlier)} is replaced by {describe(term)} while a part of it is in use",
            "Assign the variable in a statement of its own.",
        )
    return term


# Attributes

_OF_ARRAYS = ("shape", "dtype", "ndim", "size")


def _captured(s: Scope, term: Term, node: ast.expr) -> Place:
    return _constant(s, term, f"`{ast.unparse(node)}`, which belongs to the host", "Keep it in an array.")


def _attribute(s: Scope, node: ast.Attribute, outer: Place | ArrayRef, base: Term) -> Place | ArrayRef:
    b, name = s.b, node.attr
    if isinstance(base, Host):
        return _captured(s, s.captures.attribute(base, name, ast.unparse(node)), node)
    if isinstance(base, ArrayRef):
        if isinstance(base.stored, StructType) and name in base.stored.fields:
            if base.element or name not in ("shape", "dtype"):
                return arrays.field(b, base if base.rank else arrays.index(b, base, []), name)
        elif not base.rank and (axes := swizzle(base.stored, name)):
            parts = [arrays.index(b, arrays.index(b, base, []), [axis]) for axis in axes]
            return _swizzled(s, parts, node) if parts[1:] else parts[0]
        if not base.rank and isinstance(base.stored, StructType) and (base.element or name not in _OF_ARRAYS):
            element = arrays.index(b, base, [])
            return _member(s, element, arrays.load(b, element), name)
        base = arrays.finish(b, base) if isinstance(outer, ArrayRef) else base
        if isinstance(base, ArrayRef) and not base.rank and name not in _OF_ARRAYS:
            base = arrays.load(b, base)
    elif isinstance(outer, Place):
        if isinstance(base, Struct):
            return _field(s, outer, base, node) if name in base.fields else _member(s, outer, base, name)
        if isinstance(base, Record):
            return _record_field(s, outer, base, node)
        if isinstance(base, Tensor) and (axes := swizzle(base.dtype, name)):
            places = [_components(s, outer, base, [axis], node) for axis in axes]
            return _swizzled(s, places, node) if places[1:] else places[0]
    if isinstance(base, Keywords) and name == "get":
        return _constant(s, Partial((Host(dict.get, fixed=True), (base,), ()), ()), "a method")
    if isinstance(base, Member):
        return _of_member(s, base, name)
    return _constant(s, _property(s, base, name), f"`{name}` of {describe(base)}")


def _swizzled(s: Scope, parts: Sequence[Place | ArrayRef], node: ast.Attribute) -> Place:
    """The place of a vector that is made of some components of another, as `v.zx` is."""
    first = parts[0]

    def read_parts() -> Term:
        return shaped([read(s, part) for part in parts], (len(parts),))

    def write_parts(term: Term) -> None:
        if len(set(node.attr)) < len(parts):
            raise s.b.error(
                f"`{node.attr}` names a component twice, so it cannot be assigned", "Name each once."
            )
        scalar = first.stored if isinstance(first, ArrayRef) else first.read().dtype
        vector = convert(s.b, arrays.loaded(s.b, term), types.vector(len(parts), scalar), f"`{node.attr}`")
        for part, item in zip(parts, vector.items, strict=True):
            part.write(item) if isinstance(part, Place) else arrays.store(s.b, part, item)

    return Place(read_parts, write_parts, first.node if isinstance(first, Place) else None)


def _field(s: Scope, outer: Place, struct: Struct, node: ast.Attribute) -> Place:
    name = node.attr

    def write_field(term: Term) -> None:
        declared = struct.dtype.fields[name]
        term = arrays.loaded(s.b, term) if isinstance(declared, types.DType) else term
        term = convert_field(s.b, term, declared, f"field `{name}`")
        present = _present(s, outer, struct)
        outer.write(replace(present, fields=present.fields | {name: term}))

    return Place(
        lambda: _present(s, outer, struct).fields[name],
        write_field,
        outer.node and node,
        read_only=outer.read_only,
    )


def _record_field(s: Scope, outer: Place, record: Record, node: ast.Attribute) -> Place:
    """The place of a record's field, or of a member of its class."""
    name, cls = node.attr, record.cls.value
    if name == "_replace" and record.is_tuple:
        return _constant(s, Partial((Host(dataclasses.replace, fixed=True), (record,), ()), ()), "a method")
    if name not in (cls._fields if record.is_tuple else [each.name for each in dataclasses.fields(cls)]):
        return _member(s, outer, record, name)
    if record.is_tuple or cls.__dataclass_params__.frozen:
        copy = "_replace(...)" if record.is_tuple else "dataclasses.replace(...)"
        return _constant(
            s, record.fields.get(name), f"a field of {describe(record)}", f"Make a new one with {copy}."
        )

    def read_field() -> Term:
        if name not in (fields := present().fields):
            raise s.b.error(f"field `{name}` of {describe(record)} has no value yet", "Give it a default.")
        return fields[name]

    def present() -> Record:
        if not isinstance(term := outer.read(), Record) or term.cls.value is not cls:
            raise s.b.error(
                f"{describe(record)} is replaced while a part of it is in use",
                "Assign the variable in a statement of its own.",
            )
        return term

    def write_field(term: Term) -> None:
        if isinstance(term, Generator):
            raise s.b.error(*Generator.KEPT)
        s.shared.changed.append(present())
        outer.write(present().with_fields({name: aliased(term)}))

    return Place(read_field, write_field, outer.node and node, read_only=outer.read_only)


def _of_member(s: Scope, member: Member, name: str) -> Place:
    """An attribute of a member of an enumeration."""
    what, found = f"`{name}` of {describe(member)}", inspect.getattr_static(member.dtype.cls, name, None)
    if name in ("value", "_value_") and member.dtype.by_value:
        return _constant(s, member.code if (code := known(member.code)) is None else code, what)
    if has_method(member, name) or (type(found) is property and known(member.code) is None):
        return _member(s, _constant(s, member, what), member, name)
    return _constant(s, enums.for_each(s, member, what, lambda x: s.captures.attribute(x, name, name)), what)


def _property(s: Scope, term: Term, name: str) -> Term:
    b = s.b
    if name == "dtype" and isinstance(term, ArrayRef | Tensor | Scalar):
        return Host(
            term.dtype if not isinstance(term, Scalar) else concrete_scalar_type(b, term.dtype), fixed=True
        )
    if isinstance(term, ArrayRef | Tensor):
        shape = arrays.shape_of(b, term) if isinstance(term, ArrayRef) else term.dtype.shape
        if name == "size":
            return reduce(lambda x, y: binary(b, ast.Mult, x, y), shape, 1)
        if name in ("shape", "ndim"):
            return shape if name == "shape" else len(shape)
    if name == "T" and isinstance(term, Tensor) and len(term.dtype.shape) == 2:
        if term.value is not None:
            return term_of(t.transpose(b, term.value), term.dtype.scalar)
        rows, columns = term.dtype.shape
        return shaped([x for c in range(columns) for x in term.items[c::columns]], (columns, rows))
    hint = "A kernel can index an array, and take its shape and len()." if isinstance(term, ArrayRef) else ""
    if is_tuple(term) and name in ("append", "extend", "insert", "pop", "sort"):
        hint = "A list cannot change. Write a comprehension, or fill an array from kg.zeros(n, dtype)."
    elif isinstance(term, str):
        hint = "Build a message with an f-string."
    elif isinstance(term, Composite):
        hint = "Define the function outside the kernel to give it rules or attributes."
    raise b.error(f"{describe(term)} has no attribute `{name}`", hint)


def _member(s: Scope, owner: Place | ArrayRef, struct: Term, name: str) -> Place:
    """A method, a property or a constant of the class of the struct, record or member at a place."""
    member, what = class_member(s, struct, name, owner), f"`{name}` of {describe(struct)}"
    if not (isinstance(member, Host) and isinstance(member.value, property)):
        return _constant(s, member, what)

    def call(accessor: str, *arguments: Term) -> Term:
        if (function := as_function(s, s.captures.attribute(member, accessor, name))) is None:
            kind = "getter" if accessor == "fget" else "setter"
            raise s.b.error(f"{what} is a property that has no {kind}", "Use the fields behind it.")
        return s.call(Method(function, struct, owner), arguments)

    return Place(partial(call, "fget"), partial(call, "fset"), computed=True)


def class_member(s: Scope, owner: Term, name: str, place: Place | ArrayRef | None = None) -> Term:
    """An attribute of the class of a struct, a record or a member.

    A method is bound to the object at `place`, or else to a copy.
    """
    python = class_of(owner)
    assert python is not None
    if not hasattr(python, name):
        raise s.b.error(
            f"{python.__name__} has no field `{name}`", f"Its fields are {', '.join(owner.fields)}."
        )
    cls = owner.cls if isinstance(owner, Record) else s.captures.struct_class(owner.dtype)
    member = as_function(s, s.captures.attribute(cls, name, f"{python.__name__}.{name}"))
    if isinstance(member, Host) and isinstance(member.value, Function):
        test = f"isinstance(getattr_static({cls.path}, {name!r}), staticmethod)"
        return member if s.captures.read(test, name).value else Method(member, owner, place)
    return member
