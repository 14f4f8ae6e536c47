"""Calls of the host's functions, as a `kernel.call` of a `kernel.function` for each signature.

A *signature* is all that evaluation can know of the arguments: their types and structure, and those of them
that are constants, arguments of the kernel or the thread's indices. So a body means what it would if it were
inlined, and `merging.py` later joins the bodies that differ only in such numbers. A call is inlined here if
its body fails to compile by itself, or if the rest of the frontend has to look into it.
"""

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import NamedTuple, cast

from xdsl.ir import Block, Operation, Region, SSAValue

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, producer, string_attr, walk
from kerngrad.dialects.types import FUNCTION
from kerngrad.frontend import ties
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.source import source_of
from kerngrad.frontend.terms import WEAK_INT, ArrayRef, ArrayShape, Method, Scalar, Struct, Tensor, Term
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.function import Function, LibraryFunction
from kerngrad.language.types import DType

_LARGE_BUILTIN = 150
"""A built-in with fewer syntax nodes than this is inlined."""

Inline = Callable[[dict[str, Term]], Term]


class _Outlined(NamedTuple):
    """A function's body for one signature."""

    function: k.FunctionOp
    result: Term
    """The result, in terms of the body's own values."""
    effects: Sequence[Operation]
    narrowings: int
    depth: int
    """How many branches, loops and calls the deepest op is in."""


class _Opaque(Exception):
    """A term cannot pass through a call."""


def call(s: Scope, function: Host, arguments: dict[str, Term], inline: Inline) -> Term:
    """Emit a call, and give its result. `inline` emits the function's body for some arguments."""
    b, passed = s.b, list[Value]()
    is_small_builtin = isinstance(function.value, LibraryFunction) and _is_small(function.value)
    if not b.outlines or is_small_builtin or function.value in b.functions:
        return inline(arguments)
    try:
        signature = b.float.key, _key(s, (function, *arguments.values()), passed)
    except _Opaque:
        return inline(arguments)
    if signature not in b.functions:
        b.functions[signature] = None  # for a recursive call
        b.functions[signature] = _outline(b, function.value, arguments, passed, inline)
    outlined = cast(_Outlined | None, b.functions[signature])
    if outlined is None or not b.admits(outlined.function, outlined.depth):
        return inline(arguments)
    b.effects += outlined.effects
    b.narrowings += outlined.narrowings
    block = outlined.function.block
    values = dict[Value, Value](zip(block.args, passed, strict=True))
    if outlined.effects or block.first_op is not block.last_op:
        values.update(zip(k.yielded(block), b.call(outlined.function.output, passed), strict=True))
    return _mapped(b, outlined.result, values.__getitem__)


@cache
def _is_small(function: LibraryFunction) -> bool:
    return sum(1 for _ in ast.walk(source_of(function).node)) < _LARGE_BUILTIN


def _outline(
    b: Emitter, function: Function, arguments: dict[str, Term], passed: Sequence[Value], inline: Inline
) -> _Outlined | None:
    """Evaluate a body for the signature of `arguments`, or give None if its calls are to be inlined."""
    block, undo = Block(arg_types=[value.type for value in passed]), b.mark()
    parameters, results = iter(block.args), dict[Value, None]()
    effects, narrowings = len(b.effects), b.narrowings
    try:
        with b.function_body(block) as depth:
            result = inline(
                {name: _mapped(b, x, lambda _: next(parameters)) for name, x in arguments.items()}
            )
            _mapped(b, result, lambda value: results.setdefault(value) or value)
            b.yield_([value for value in results if value.owner is not block])
    except (
        CompileError,
        RecursionError,
        _Opaque,
    ):  # Inlined, it may compile, or fail with its callers named.
        undo()
        b.narrowings = narrowings
        return None
    own = list(dict.fromkeys(b.effects[effects:]))
    attributes = {"name": string_attr(function.name)}
    made = k.FunctionOp.create(
        result_types=[FUNCTION], attributes=attributes, regions=[Region(block)], location=b.location
    )
    outlined = _Outlined(made, result, own, b.narrowings - narrowings, depth())
    b.narrowings = narrowings
    del b.effects[effects:]
    if _is_closed(b, made) and not ties.must_see(made):
        return outlined
    undo()
    made.drop_all_references()
    b.functions[function] = None  # Its other signatures would fare no better.
    return None


def _is_closed(b: Emitter, function: k.FunctionOp) -> bool:
    """Whether a body uses no value of its caller's, as one with a nested function among its terms might."""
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
        raise _Opaque  # Its type depends on the literals that it may be.
    return True


def _is_whole(term: Term) -> bool:
    """Whether a term is a vector or a matrix that is passed as one value."""
    return type(term) is Tensor and term.value is not None and term.is_large


def _parts(term: Term) -> Iterator[tuple[str, Term]]:
    """The fields of a vector, a struct, an array reference or a method. Other terms are opaque."""
    if type(term) is Tensor:
        return iter([("dtype", term.dtype), ("items", term.items)])
    if type(term) in (Struct, ArrayRef) or (type(term) is Method and term.place is None):
        return ((field.name, getattr(term, field.name)) for field in fields(term))
    raise _Opaque


def _is_static(b: Emitter, term: Term) -> bool:
    """Whether a term holds nothing that a thread computes."""
    if isinstance(term, SSAValue):
        return _is_global(b, term)
    return term is None or type(term) in (bool, int, float, str, range) or isinstance(term, DType | Host)


def _key(s: Scope, term: Term, passed: list[Value]) -> Hashable:
    """A term's part of a signature. The values that a call passes for it are appended to `passed`."""
    if type(term) is Scalar:
        op, known = producer(term.value), None
        if _is_passed(s.b, term):
            passed.append(term.value)
        else:
            known = op.integer("axis") if type(op) is k.ThreadIdOp else term.value
        return id(term.dtype), known, term.path, term.chosen, term.inverted
    if _is_whole(term):
        passed += [] if (is_known := _is_global(s.b, term.value)) else [term.value]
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
    if type(term) in (tuple, dict):
        return tuple([_key(s, item, passed) for item in (term.values() if type(term) is dict else term)])
    return type(term), *[_key(s, part, passed) for _, part in _parts(term)]


def _mapped(b: Emitter, term: Term, change: Callable[[Value], Value]) -> Term:
    """A term as it is on the other side of a call. `change` gives that of each passed value, in order."""
    if type(term) is Scalar:
        if type(op := producer(term.value)) is k.ThreadIdOp:
            return replace(term, value=b.thread_id(op.integer("axis")))
        return replace(term, value=change(term.value)) if _is_passed(b, term) else term
    if _is_whole(term):
        return term if _is_global(b, term.value) else Tensor(term.dtype, value=change(term.value))
    if _is_static(b, term):
        return term
    if type(term) is ArrayShape:
        shape = ArrayShape(_mapped(b, item, change) for item in term)
        shape.array = _mapped(b, term.array, change)
        return shape
    if type(term) is tuple:
        return tuple([_mapped(b, item, change) for item in term])
    if type(term) is dict:
        return {name: _mapped(b, item, change) for name, item in term.items()}
    return type(term)(**{name: _mapped(b, part, change) for name, part in _parts(term)})
