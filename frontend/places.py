"""Names, subscripts and attributes: the expressions that can also be assigned to.

A chain such as `a[i].pos[k]` resolves to an `ArrayRef` if it leads into an array, so that only the part
that it names is loaded or stored. Otherwise it resolves to a `Place`, and writing that rebuilds the variable.
"""

import ast
import difflib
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
from kerngrad.frontend import arrays, slices
from kerngrad.frontend.arrays import FromEnd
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
from kerngrad.frontend.scope import Scope, Write, handles
from kerngrad.frontend.source import root
from kerngrad.frontend.tensors import term_of
from kerngrad.frontend.terms import (
    ArrayRef,
    ArrayShape,
    Method,
    Place,
    Scalar,
    Struct,
    Tensor,
    Term,
    Unusable,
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
from kerngrad.language.types import StructType, TensorType
from kerngrad.language.values import AXES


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
    base = s.at(node.value, lambda *_: outer.read()) if isinstance(outer, Place) else outer
    if isinstance(node, ast.Subscript):
        return _subscript(s, node, outer, base)
    return _attribute(s, node, outer, base)


def resolve_once(s: Scope, node: ast.expr) -> Place | ArrayRef:
    """As `resolve`, for a place that will be read several times: a property's getter is called once."""
    if isinstance(place := resolve(s, node), Place) and place.computed:
        return _constant(s, place.read(), "a part of a property's value", "Assign to the field behind it.")
    return place


def read(s: Scope, place: Place | ArrayRef) -> Term:
    return place.read() if isinstance(place, Place) else arrays.finish(s.b, place)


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
        raise s.b.error(
            f"`{name}` cannot be used here: {term.reason}",
            "Give it the same type on every path that leads here, or use another name.",
        )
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
    if (host := outer_host(s, name)) is not None:
        return s.captures.term(host, name)
    close = difflib.get_close_matches(name, [*s.source.locals, *s.function.value.python.__globals__], 1)
    hint = (
        f"Did you mean `{close[0]}`?" if close else "Define it before the launch, or pass it as an argument."
    )
    raise s.b.error(f"name `{name}` is not defined", hint)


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
    if is_sequence(term):
        return s.captures.items(term, "item")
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
    nested = (x.items if isinstance(x, Tensor) else x if is_tuple(x) else [x] for x in terms)
    return [item for items in nested for item in items]


def _subscript(s: Scope, node: ast.Subscript, outer: Place | ArrayRef, base: Term) -> Place | ArrayRef:
    b, name = s.b, ast.unparse(node.value) if isinstance(base, Host) else ""
    if isinstance(base, Host) and not is_sequence(base):
        return _captured(s, s.captures.item(base, s.evaluate(node.slice), name), node)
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
        element, base = base, arrays.load(b, base)
        outer = Place(lambda: base, lambda term: arrays.store(b, element, term))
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
    hint = "Tuples and lists cannot be changed. Use a vector, such as kg.vector(n)(...), or an array."
    return _constant(s, _item(s, base, indices[0], name), "an item of a tuple or a list", hint)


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


def _item(s: Scope, sequence: Term, index: Term, name: str) -> Term:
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
        elif not base.rank and _axis(base.stored, name) is not None:
            return arrays.index(b, arrays.index(b, base, []), [AXES[name]])
        if not base.rank and isinstance(base.stored, StructType) and (base.element or name not in _OF_ARRAYS):
            element = arrays.index(b, base, [])
            return _member(s, element, arrays.load(b, element), name)
        base = arrays.finish(b, base) if isinstance(outer, ArrayRef) else base
        if isinstance(base, ArrayRef) and name not in _OF_ARRAYS:
            base = arrays.loaded(b, base)
    elif isinstance(outer, Place):
        if isinstance(base, Struct):
            return _field(s, outer, base, node) if name in base.fields else _member(s, outer, base, name)
        if isinstance(base, Tensor) and _axis(base.dtype, name) is not None:
            return _components(s, outer, base, [AXES[name]], node)
    return _constant(s, _property(s, base, name), f"`{name}` of {describe(base)}")


def _axis(dtype: object, name: str) -> int | None:
    is_vector = (
        isinstance(dtype, TensorType) and len(dtype.shape) == 1 and AXES.get(name, dtype.size) < dtype.size
    )
    return AXES[name] if is_vector else None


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
    raise b.error(f"{describe(term)} has no attribute `{name}`", hint)


def _member(s: Scope, owner: Place | ArrayRef, struct: Struct, name: str) -> Place:
    """A method, a property or a constant of the class of the struct at a place."""
    member, what = class_member(s, struct, name, owner), f"`{name}` of {describe(struct)}"
    if not (isinstance(member, Host) and isinstance(member.value, property)):
        return _constant(s, member, what)

    def call(accessor: str, *arguments: Term) -> Term:
        if (
            function := s.captures.attribute(member, accessor, f"{struct.dtype.cls.__name__}.{name}")
        ) is None:
            kind = "getter" if accessor == "fget" else "setter"
            raise s.b.error(f"{what} is a property that has no {kind}", "Use the fields behind it.")
        return s.call(Method(function, struct, owner), arguments)

    return Place(partial(call, "fget"), partial(call, "fset"), computed=True)


def class_member(s: Scope, struct: Struct, name: str, place: Place | ArrayRef | None = None) -> Term:
    """An attribute of a struct's class. A method is bound to the struct at `place`, or else to a copy."""
    dtype = struct.dtype
    if not hasattr(dtype.cls, name):
        raise s.b.error(f"{dtype} has no field `{name}`", f"Its fields are {', '.join(dtype.fields)}.")
    cls = s.captures.struct_class(dtype)
    member = s.captures.attribute(cls, name, f"{dtype.cls.__name__}.{name}")
    if isinstance(member, Host) and isinstance(member.value, Function):
        test = f"isinstance(getattr_static({cls.path}, {name!r}), staticmethod)"
        return member if s.captures.read(test, name).value else Method(member, struct, place)
    return member
