"""Statements other than loops."""

import ast
from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import producer
from kerngrad.frontend import arrays, records, text
from kerngrad.frontend.branches import Fork, branch, unless_exited
from kerngrad.frontend.calls import conform
from kerngrad.frontend.cells import closed
from kerngrad.frontend.expressions import condition, evaluate_all
from kerngrad.frontend.places import items_of, rebind, resolve, write
from kerngrad.frontend.promotion import NoJoin, emit, join
from kerngrad.frontend.scope import (
    BROKEN,
    CONTINUED,
    RESULT,
    RETURNED,
    SKIPPING,
    STOPPING,
    Scope,
    Unreachable,
    handles,
    meet,
)
from kerngrad.frontend.source import end
from kerngrad.frontend.terms import ArrayRef, ArrayShape, Scalar, Term, Text, describe, describe_type, type_of
from kerngrad.frontend.updates import assigned_value
from kerngrad.language import types
from kerngrad.language.captures import Host
from kerngrad.language.types import DType


def execute(s: Scope, statements: Sequence[ast.stmt]) -> None:
    """Emit a block of statements. Those after a possible exit are predicated on `SKIPPING`."""
    for position, statement in enumerate(statements):
        if s.defined is None:
            return
        if s.variables[SKIPPING] is not False:
            rest = statements[position:]
            return unless_exited(s, lambda: s.execute(rest), end(rest[-1]))  # noqa: B023
        s.statement = statement, s.effects
        try:
            if not isinstance(statement, ast.If):
                with records.forgetting_aliases(s):
                    s.evaluate(statement)
            elif s.at(statement, _if, statements[position + 1 :]):
                return
        except Unreachable:
            s.defined = None


def _if(s: Scope, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
    """Emit an `if`. If just one branch always exits, emit `rest` in the other, and return True."""
    with records.forgetting_aliases(s):
        test = condition(s, node.test)
    if type(test) is bool:
        s.execute(node.body if test else node.orelse)
        return False
    fork = Fork(s, test)
    fork.run(0, lambda: s.execute(node.body))
    fork.run(1, lambda: s.execute(node.orelse))
    running = [side for side, path in enumerate(fork.paths) if path.defined is not None]
    # A path that has raised needs no such care, since its thread has stopped.
    nested = len(running) == 1 and bool(rest) and fork.paths[1 - running[0]].variables[SKIPPING] is not False
    if nested:
        fork.run(running[0], lambda: s.execute(rest))
    fork.close(end(rest[-1] if nested else node))
    return nested


@handles(ast.Pass, ast.Global, ast.Nonlocal)
def _nothing(s: Scope, node: ast.stmt) -> None:
    pass


@handles(ast.Expr)
def _expression(s: Scope, node: ast.Expr) -> None:
    if not isinstance(node.value, ast.Constant):
        s.evaluate(node.value)


# Exits


def _stash(s: Scope, node: ast.stmt, prefix: str) -> None:
    """At a `break` or a `continue`, copy each live variable that is `retyped` to a hidden name."""
    for name in sorted(s.inferred.retyped.intersection(s.defined or (), s.variables)):
        if s.is_needed(name, end(node)):
            s.variables[prefix + name] = s.variables[name]


@handles(ast.Continue)
def _continue(s: Scope, node: ast.Continue) -> None:
    _stash(s, node, CONTINUED)
    s.exits.continued, s.defined = meet(s.exits.continued, s.defined), None
    s.variables[SKIPPING] = True


@handles(ast.Break)
def _break(s: Scope, node: ast.Break) -> None:
    _stash(s, node, BROKEN)
    s.exits.broken, s.defined = meet(s.exits.broken, s.defined), None
    s.variables |= {SKIPPING: True, STOPPING: True}


@handles(ast.Return)
def _return(s: Scope, node: ast.Return) -> None:
    result = closed(s, s.evaluate(node.value)) if node.value else None
    if result is not None and len(s.shared.stack) == 1:
        raise s.b.error("a kernel cannot return a value", "Store the result in an array that is passed in.")
    result = conform(s, result, s.result_annotation, "the result")
    result = s.returning(s, result) if s.returning else result
    try:
        s.result_type = join(s.b, s.result_type, type_of(result))
    except NoJoin:
        raise s.b.error(
            f"the result is {describe(result)} here, but {describe_type(s.result_type)} elsewhere",
            "Return the same type on every path.",
        ) from None
    s.bind(RESULT, result)
    s.variables |= {SKIPPING: True, STOPPING: True, RETURNED: True}
    s.defined = None


@handles(ast.Raise)
def _raise(s: Scope, node: ast.Raise) -> None:
    call = node.exc if isinstance(node.exc, ast.Call) else None
    raised = s.evaluate(call.func if call else node.exc) if node.exc else None
    host = raised if isinstance(raised, Host) else Host(None)
    if isinstance(host.value, BaseException) and not call:
        name, parts = type(host.value).__name__, [s.captures.read(f"str({host.path})", "the exception").value]
    elif isinstance(host.value, type) and issubclass(host.value, BaseException):
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)] if call else []
        name, parts = host.value.__name__, [*evaluate_all(s, arguments)]
    else:
        raise s.b.error(
            f"`raise` takes an exception, not {describe(raised)}", 'Write it as raise ValueError("message").'
        )
    shown = text.show(s, parts[0] if len(parts) == 1 else tuple(parts))
    fail(s, Text(f"{name}: {shown.template}", shown.values) if parts else Text(name))


def fail(s: Scope, message: Text) -> None:
    """End the present path with a `KernelError`. It sets no flag, since the thread stops."""
    s.b.check(emit(s.b, False, types.bool_), "kernel", message.template, message.values)
    s.defined = None


@handles(ast.Assert)
def _assert(s: Scope, node: ast.Assert) -> None:
    b, test = s.b, condition(s, node.test)

    def message() -> Text:
        return text.show(s, s.evaluate(node.msg) if node.msg else ast.unparse(node.test))

    def failed() -> None:
        shown = message()
        b.check(emit(b, False, types.bool_), "kernel", f"assertion failed: {shown.template}", shown.values)

    if test is False and s.is_library:
        raise b.error(message().template)
    if node.msg is not None and not isinstance(node.msg, ast.Constant):
        branch(s, test, lambda: None, failed, end(node))  # as in Python, only a failure evaluates the message
    else:
        b.check(emit(b, test, types.bool_), "kernel", f"assertion failed: {message().template}")


# Assignments


@handles(ast.Assign)
def _assign(s: Scope, node: ast.Assign) -> None:
    term = assigned_value(s, node.targets, node.value)
    for target in node.targets:
        assign(s, target, term)


@handles(ast.AnnAssign)
def _annotated_assign(s: Scope, node: ast.AnnAssign) -> None:
    if isinstance(node.target, ast.Name) and (dtype := annotated_type(s, node.annotation)) is not None:
        s.annotated[node.target.id] = dtype.pin(s.b.float)
    if node.value is not None:
        assign(s, node.target, s.evaluate(node.value))


def annotated_type(s: Scope, node: ast.expr) -> DType | None:
    """The type that a variable's annotation names, or None if it is only meant for a type checker."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
        return None
    term = s.evaluate(node)
    try:
        return types.as_dtype(term.value) if isinstance(term, Host) else None
    except TypeError:
        return None


@handles(ast.NamedExpr)
def _named_expression(s: Scope, node: ast.NamedExpr) -> Term:
    assign(s, node.target, assigned_value(s, [node.target], node.value))
    return s.variables[node.target.id]


def assign(s: Scope, target: ast.expr, term: Term) -> None:
    s.at(target, _unpack if isinstance(target, ast.Tuple | ast.List) else _store, term)


def _store(s: Scope, target: ast.expr, term: Term) -> None:
    b = s.b
    if isinstance(target, ast.Name):
        name, old = target.id, s.variables.get(target.id)
        if name not in s.source.locals:
            raise b.error(
                f"a kernel cannot assign to the outer variable `{name}`", "Store in an array instead."
            )
        if isinstance(old, ArrayRef) and old.name == name and not old.rank and type_of(term) is not None:
            raise b.error(
                f"`{name}` is an array, and this would not write to it", f"Write {name}[()] = ... ."
            )
        rebind(s, name, term)
        s.items.discard(name)
    else:
        write(s, resolve(s, target), term)


def _unpack(s: Scope, target: ast.Tuple | ast.List, term: Term) -> None:
    b, count = s.b, len(target.elts)
    stars = [n for n, element in enumerate(target.elts) if isinstance(element, ast.Starred)]
    if isinstance(term, Scalar) and type(producer(term.value)) is k.ThreadIdOp and b.rank == 1:
        if count > 1:
            raise _launch_rank_error(s, count)
        term = (term,)
    items = items_of(s, term)
    if len(items) < count - len(stars) or (len(items) > count and not stars):
        if isinstance(term, ArrayShape) and count > len(items):
            raise arrays.too_few_axes(b, term.array, count)
        if items and all(type(x) is Scalar and type(producer(x.value)) is k.ThreadIdOp for x in items):
            raise _launch_rank_error(s, count)
        raise b.error(
            f"cannot unpack {describe(term)} into {count} targets",
            "Write one target for each item, or gather the rest with *name.",
        )
    for star in stars:
        stop = len(items) - (count - star - 1)
        items = (*items[:star], items[star:stop], *items[stop:])
    for element, item in zip(target.elts, items, strict=True):
        assign(s, element.value if isinstance(element, ast.Starred) else element, item)


def _launch_rank_error(s: Scope, count: int) -> Exception:
    return s.b.rank_error(
        None,
        count,
        f"kg.tid() is unpacked into {count} indices, but the launch has {s.b.rank}",
        "Launch the kernel with one extent for each index, as in kernel[rows, columns](...).",
    )


_UNSUPPORTED: dict[tuple[type[ast.AST], ...], tuple[str, str]] = {
    (ast.Try, ast.TryStar): ("`try`", "Test for the bad case with `if`."),
    (ast.With, ast.AsyncWith): ("`with`", "Put the `with` around the launch instead."),
    (ast.Import, ast.ImportFrom): ("`import`", "Import at the top of the module."),
    (ast.Delete,): ("`del`", "Leave it out."),
    (ast.ClassDef,): ("a class definition", "Define it outside the kernel, as a @kg.struct or a dataclass."),
    (ast.Dict, ast.Set, ast.SetComp, ast.DictComp): (
        "a dict or a set",
        "Use a tuple, a named tuple, a dataclass or a vector, or make it on the host.",
    ),
    (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncFunctionDef): (
        "a generator function or a coroutine",
        "Write a generator expression in sum, min, max, any or all, or a `for` loop.",
    ),
}


@handles(ast.AST)
def _unsupported(s: Scope, node: ast.AST) -> None:
    found = (words for kinds, words in _UNSUPPORTED.items() if isinstance(node, kinds))
    what, hint = next(found, ("this kind of Python", "Compute it on the host, and pass the result in."))
    raise s.b.error(f"{what} cannot be used in a kernel", hint)
