"""Calls of a struct's methods, which change the object that they are called on.

An object in a variable is copied in, and copied back if the method has written to it. An element of an array
is passed by reference instead, so that `self.mass += m` is the same op as `a[i].mass += m`, and the other
fields are not stored. A method that only reads gets a copy even then, which is loaded once.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace

from kerngrad.frontend import callables, liveness, outlining
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.places import read, resolve, resolve_once, write
from kerngrad.frontend.promotion import convert
from kerngrad.frontend.scope import Scope, Write
from kerngrad.frontend.source import root
from kerngrad.frontend.terms import ArrayRef, Method, Place, Record, Struct, Term, class_of
from kerngrad.language.captures import Host
from kerngrad.language.errors import CompileError
from kerngrad.language.function import Function, LibraryFunction
from kerngrad.language.types import StructType, is_method_of


def callee(s: Scope, node: ast.Call) -> tuple[Term, Sequence[ast.expr]]:
    """The function that a call calls, and the arguments that are left to evaluate.

    `Class.method(p)` gives the bound method, as `p.method()` does.
    """
    called = s.at(node.func, lambda *_: read(s, resolve(s, node.func)))
    called = callables.as_function(s, called)
    function = called.value if isinstance(called, Host) else None
    if not isinstance(function, Function) or isinstance(function, LibraryFunction):
        return called, node.args
    if not node.args or isinstance(node.args[0], ast.Starred):
        return called, node.args
    place = s.at(node.args[0], resolve_once)
    first = s.at(node.args[0], lambda *_: read(s, place))
    if _is_method(function, first):
        return Method(called, first, place), node.args[1:]
    return Method(called, first), node.args[1:]


def receiver(function: Function, arguments: dict[str, Term]) -> str | None:
    """The name of the parameter that takes the object, if this is a call of a struct's method."""
    name, first = next(iter(arguments.items()), (None, None))
    return name if _is_method(function, first) else None


def _is_method(function: Function, owner: Term) -> bool:
    if isinstance(owner, ArrayRef):
        return owner.element and isinstance(owner.dtype, StructType) and owner.dtype.has_method(function)
    cls = class_of(owner) if isinstance(owner, Struct | Record) else None
    return cls is not None and is_method_of(cls, function)


def changes_of(method: Scope) -> list[Write]:
    """The writes that a finished call of a method made to its `self`."""
    changes = [change for change in method.writes if root(change.node).id == method.receiver]
    if changes and method.receiver in method.rebound:
        raise CompileError(
            f"this method both changes `{method.receiver}` and assigns another object to that name",
            changes[0].frames,
            "Give the other object a name of its own.",
        )
    return changes


def lost_change(b: Emitter, function: Host) -> CompileError:
    """The error for a method that changes an object of which it has only a copy."""
    return b.error(
        f"`{function.value.name}` changes its object, but here it gets a copy, so the change would be lost",
        "Call it directly on a variable, a field or an array's element. A captured struct cannot change, nor "
        "can an operand of an operator, or the object of a method that has a derivative rule.",
    )


def call_on(
    s: Scope,
    place: Place | ArrayRef,
    function: Host,
    arguments: dict[str, Term],
    expand: Callable[[Host, dict[str, Term]], Scope],
) -> Term:
    """Call a method of the struct at a place. `expand` emits a function's body."""

    def unchanging(given: dict[str, Term]) -> Term:
        effects = len(s.b.effects)
        method = expand(function, {name: given[name] for name in arguments})
        if changes_of(method) or (isinstance(place, ArrayRef) and len(s.b.effects) > effects):
            raise outlining.Opaque
        return method.result

    passed = arguments | ({"<element>": True} if isinstance(place, ArrayRef) else {})
    return outlining.call(
        s, function, passed, lambda _: _inline(s, place, function, arguments, expand), unchanging
    )


def _inline(
    s: Scope,
    place: Place | ArrayRef,
    function: Host,
    arguments: dict[str, Term],
    expand: Callable[[Host, dict[str, Term]], Scope],
) -> Term:
    """Inline a method that may change its object."""
    b, effects, undo = s.b, len(s.b.effects), s.b.mark()
    method = expand(function, arguments)
    name, changes, result = method.receiver, changes_of(method), method.result
    if name is None or name in method.rebound:
        return result
    if isinstance(place, ArrayRef):
        if changes or s.captures.writes_to(place, effects):
            undo()
            return expand(function, arguments | {name: place}).result
    elif changes:
        statement, old = s.statement[0], place.read()
        if place.read_only:
            raise lost_change(b, function)
        # The result is unused if the call is a whole statement, as `p.step()` and `p += q` are.
        unused = result is None or b.node is (
            statement.value if isinstance(statement, ast.Expr) else statement
        )
        seen = (not unused or len(b.effects) > effects) and not all(
            map(liveness.Reads(method).misses, changes)
        )
        new = method.variables[name]
        if isinstance(old, Struct):
            new = replace(convert(b, new, old.dtype), fresh=old.fresh)
        write(s, place, new, unused, seen)
    return result
