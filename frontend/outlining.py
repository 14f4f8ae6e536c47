"""Calls of functions, as a `kernel.call` of a `kernel.function` for each signature.

A *signature* is all that evaluation can know of the arguments: their types and structure, and those of them
that are constants, arguments of the kernel or the thread's indices. So a body means what it would if it were
inlined, and `merging.py` later joins the bodies that differ only in such numbers. A call is inlined here if
its body fails to compile by itself, or if the rest of the frontend has to look into it.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import NamedTuple, cast

from xdsl.ir import Block, Operation, Region, SSAValue

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, producer, string_attr, walk
from kerngrad.dialects.builder import name_hint
from kerngrad.dialects.types import FUNCTION
from kerngrad.frontend import ties
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.source import Source, source_of
from kerngrad.frontend.terms import (
    WEAK_INT,
    ArrayRef,
    ArrayShape,
    Closure,
    Composite,
    Method,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    Unusable,
)
from kerngrad.frontend.treedefs import children_of
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.function import Function, LibraryFunction
from kerngrad.language.types import DType

_MOST_CALLS = 40
"""Calls that are nested more deeply are inlined, since passes recurse into callees."""
_LONG_BUILTIN, _LARGE_EXPANSION = 150, 24
"""A built-in with fewer syntax nodes than the first is inlined, until a call of it has given so many ops."""

Inline = Callable[[dict[str, Term]], Term]
Rename = Callable[[frozenset[object]], Iterable[object]]


class _Outlined(NamedTuple):
    """A function's body for one signature."""

    function: k.FunctionOp
    result: Term
    """The result, in terms of the body's own values."""
    objects: Sequence[object]
    """The tokens by which the body knows the dataclasses among its arguments. See `records.py`."""
    effects: Sequence[Operation]
    narrowings: int
    depth: int
    """How many branches, loops and calls the deepest op is in."""


class _Passed(NamedTuple):
    """What the arguments of one call have beyond its signature."""

    values: list[Value]
    objects: list[frozenset[object]]


class Opaque(Exception):
    """A call must be inlined: a term cannot pass through it, or it changes its caller's variables."""


def call(
    s: Scope, function: Host | Closure, arguments: dict[str, Term], inline: Inline, body: Inline | None = None
) -> Term:
    """Emit a call, and give its result.

    `inline` emits the function's body for some arguments. So does `body`, if that must be done in another way
    within a `kernel.function`. It may raise `Opaque`.
    """
    b, passed, code = s.b, _Passed([], []), function.value if isinstance(function, Host) else function.source
    if not b.outlines or code in b.functions or len(s.shared.stack) > _MOST_CALLS:
        return inline(arguments)
    if isinstance(code, LibraryFunction) and _is_short(code) and code not in b.large_builtins:
        size, result = b.size, inline(arguments)
        if b.size - size >= _LARGE_EXPANSION:
            b.large_builtins.add(code)
        return result
    try:
        signature = b.float.key, _key(s, function, _Passed([], [])), _key(s, arguments, passed)
    except Opaque:
        return inline(arguments)
    if signature not in b.functions:
        b.functions[signature] = None  # for a recursive call
        b.functions[signature] = _outline(s, code, arguments, passed, body or inline)
    outlined = cast(_Outlined | None, b.functions[signature])
    if outlined is None or not b.admits(outlined.function, outlined.depth):
        return inline(arguments)
    b.effects += outlined.effects
    b.narrowings += outlined.narrowings
    block = outlined.function.block
    values = dict[Value, Value](zip(block.args, passed.values, strict=True))
    if outlined.effects or block.first_op is not block.last_op:
        values.update(zip(k.yielded(block), b.call(outlined.function.output, passed.values), strict=True))
    objects = defaultdict(lambda: frozenset([object()]), zip(outlined.objects, passed.objects, strict=True))
    return _mapped(b, outlined.result, values.__getitem__, lambda own: [y for x in own for y in objects[x]])


@cache
def _is_short(function: LibraryFunction) -> bool:
    return sum(1 for _ in ast.walk(source_of(function).node)) < _LONG_BUILTIN


def _outline(
    s: Scope, code: Function | Source, arguments: dict[str, Term], passed: _Passed, body: Inline
) -> _Outlined | None:
    """Evaluate a body for the signature of `arguments`, or give None if its calls are to be inlined."""
    b, block = s.b, Block(arg_types=[value.type for value in passed.values])
    results, objects = dict[Value, None](), [object() for _ in passed.objects]
    parameters, tokens, undo = iter(block.args), iter(objects), b.mark()
    effects, narrowings, changed = len(b.effects), b.narrowings, len(s.shared.changed)
    try:
        with b.function_body(block) as depth:
            given = _mapped(b, arguments, lambda _: next(parameters), lambda _: [next(tokens)])
            _name_parameters(block, given)
            result = body(given)
            _mapped(b, result, lambda value: results.setdefault(value) or value, list)
            b.yield_([value for value in results if value.owner is not block])
        made = k.FunctionOp.create(
            result_types=[FUNCTION],
            attributes={"name": string_attr(code.name)},
            regions=[Region(block)],
            location=b.location,
        )
        if len(s.shared.changed) > changed or _has_closure(result) or not _is_closed(b, made):
            raise Opaque
        if ties.must_see(made):
            raise Opaque
        own = list(dict.fromkeys(b.effects[effects:]))
        return _Outlined(made, result, objects, own, b.narrowings - narrowings, depth())
    except (CompileError, RecursionError, Opaque) as reason:
        # Inlined, a body that has failed may compile, or else it fails with its callers named.
        undo()
        if isinstance(reason, Opaque):
            b.functions[code] = None  # Its other signatures would fare no better.
        return None
    finally:
        b.narrowings = narrowings
        del b.effects[effects:], s.shared.changed[changed:]


def _name_parameters(block: Block, arguments: dict[str, Term]) -> None:
    for name, term in arguments.items():
        if isinstance(term, Scalar | Tensor) and term.value is not None and term.value.owner is block:
            term.value.name_hint = name_hint(name)


def _has_closure(term: Term) -> bool:
    """Whether a term holds a nested function. Each call that returns one must give it cells of its own."""
    return isinstance(term, Closure) or any(map(_has_closure, children_of(term) or ()))


def _is_closed(b: Emitter, function: k.FunctionOp) -> bool:
    """Whether a body uses no value of its caller's."""
    own = function.defined()
    used = (value for op in walk(function.block) for value in op.inputs)
    # No local array is passed, so any that it uses is its own.
    return all(x in own or x.type is FUNCTION or _is_global(b, x) or t.allocation(x) for x in used)


def _is_global(b: Emitter, value: Value) -> bool:
    """Whether a value is a constant or an argument of the kernel, which any function may use."""
    return value.owner is b.entry or type(producer(value)) is k.ConstantOp


def _is_passed(b: Emitter, number: Scalar) -> bool:
    """Whether a number goes through a call as an argument or a result, and is not known on both sides."""
    op = producer(number.value)
    if _is_global(b, number.value) or type(op) is k.ThreadIdOp:
        return False
    if number.dtype is WEAK_INT and type(op) in (k.SelectOp, k.IfOp):
        raise Opaque  # Its type depends on the literals that it may be.
    return True


def _is_whole(term: Term) -> bool:
    """Whether a term is a vector or a matrix that is passed as one value. A pack may hide constants."""
    if type(term) is not Tensor or term.value is None:
        return False
    return term.is_large or type(producer(term.value)) is not t.PackOp


def _parts(term: Term) -> Iterator[tuple[str, Term]]:
    """The fields of a vector, a struct, an array reference or a method. Other terms are opaque."""
    if type(term) is Tensor:
        return iter([("dtype", term.dtype), ("items", term.items)])
    if type(term) in (Struct, ArrayRef) or (type(term) is Method and term.place is None):
        return ((field.name, getattr(term, field.name)) for field in fields(term))
    raise Opaque


def _is_static(b: Emitter, term: Term) -> bool:
    """Whether a term holds nothing that a thread computes."""
    if isinstance(term, SSAValue):
        return _is_global(b, term)
    return (
        term is None
        or type(term) in (bool, int, float, str, range, Unusable)
        or isinstance(term, DType | Host)
    )


def _key(s: Scope, term: Term, passed: _Passed) -> Hashable:
    """A term's part of a signature. The rest of it is appended to `passed`."""
    if type(term) is Scalar:
        op, known = producer(term.value), None
        if _is_passed(s.b, term):
            passed.values.append(term.value)
        else:
            known = op.integer("axis") if type(op) is k.ThreadIdOp else term.value
        return id(term.dtype), known, term.path, term.chosen, term.inverted
    if _is_whole(term):
        passed.values.extend([] if (is_known := _is_global(s.b, term.value)) else [term.value])
        return id(term.dtype), is_known and term.value
    if isinstance(term, Host):
        # One function may be reached by very many paths, where its callers share callees.
        host = s.captures.first(term) if isinstance(term.value, Function) and not term.fixed else term
        s.b.functions[id(host.value),] = host  # which keeps its id from being used again
        return id(host.value) if host.fixed or host.path is None else host.path
    if _is_static(s.b, term):
        return id(term) if isinstance(term, DType | SSAValue) else repr(term)
    if type(term) is ArrayShape:
        return ArrayShape, _key(s, (*term, term.array), passed)
    if type(term) is dict:
        return *term, _key(s, (*term.values(),), passed)
    if type(term) is tuple:
        return tuple([_key(s, item, passed) for item in term])
    if isinstance(term, Composite):
        passed.objects.extend([term.identities] if isinstance(term, Record) else ())
        return id(type(term)), term.kind, _key(s, term.children, passed)
    return type(term), *[_key(s, part, passed) for _, part in _parts(term)]


def _mapped(b: Emitter, term: Term, change: Callable[[Value], Value], rename: Rename) -> Term:
    """A term as it is on the other side of a call.

    `change` gives that of each passed value, and `rename` the tokens of each dataclass, in order.
    """
    if type(term) is Scalar:
        if type(op := producer(term.value)) is k.ThreadIdOp:
            return replace(term, value=b.thread_id(op.integer("axis")))
        return replace(term, value=change(term.value)) if _is_passed(b, term) else term
    if _is_whole(term):
        return term if _is_global(b, term.value) else Tensor(term.dtype, value=change(term.value))
    if _is_static(b, term):
        return term
    if type(term) is ArrayShape:
        shape = ArrayShape(_mapped(b, item, change, rename) for item in term)
        shape.array = _mapped(b, term.array, change, rename)
        return shape
    if type(term) is tuple:
        return tuple([_mapped(b, item, change, rename) for item in term])
    if isinstance(term, Record):
        term = replace(term, identities=frozenset(rename(term.identities)))
    if isinstance(term, Composite):
        return replace(term, children=_mapped(b, term.children, change, rename))
    if type(term) is dict:
        return {name: _mapped(b, item, change, rename) for name, item in term.items()}
    return type(term)(**{name: _mapped(b, part, change, rename) for name, part in _parts(term)})
