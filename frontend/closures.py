"""Functions that are defined in a kernel: `def`, `lambda` and `functools.partial`.

See `cells.py` for how they find the variables around them.
"""

import ast
import functools
from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

from kerngrad.frontend import calls, outlining
from kerngrad.frontend.cells import closed
from kerngrad.frontend.intrinsics import rule
from kerngrad.frontend.names import parameters
from kerngrad.frontend.scope import Scope, Write, handles
from kerngrad.frontend.source import Source
from kerngrad.frontend.statements import annotated_type, assign
from kerngrad.frontend.terms import Closure, Partial, Term, aliased
from kerngrad.language.function import func

_CLOSURE = "<closure>"
"""The name under which a call passes a closure itself, with the values of its cells."""


def make(s: Scope, source: Source, defaults: tuple[Term, ...] = ()) -> Closure:
    """A closure for a function or a comprehension within the scope's function."""
    return Closure((s.function, defaults, ()), source, dict(s.cells))


@handles(ast.Lambda)
def _lambda(s: Scope, node: ast.Lambda | ast.FunctionDef) -> Term:
    defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    closure = make(s, s.source.nested(node), tuple(aliased(s.evaluate(each)) for each in defaults))
    written = {each.arg: each.annotation for each in parameters(node)} | {
        "return": getattr(node, "returns", None)
    }
    closure.annotations = {name: annotated_type(s, each) for name, each in written.items() if each}
    return closure


@handles(ast.FunctionDef)
def _definition(s: Scope, node: ast.FunctionDef) -> None:
    decorators = [s.evaluate(each) for each in node.decorator_list]
    function = _lambda(s, node)
    for decorator in reversed(decorators):
        function = s.call(decorator, [function])
    assign(s, ast.copy_location(ast.Name(node.name, ast.Store()), node), function)


rule(func)(lambda s, function: function)


@functools.lru_cache(maxsize=256)
def _signature(args: ast.arguments) -> Signature:
    """The signature of a nested function. Each default but None is a position in `Closure.defaults`."""
    positional = [(each, Parameter.POSITIONAL_ONLY) for each in args.posonlyargs]
    kinds: list[tuple[ast.arg, Any]] = [
        *positional,
        *((each, Parameter.POSITIONAL_OR_KEYWORD) for each in args.args),
    ]
    defaulted = [each for each, _ in kinds[len(kinds) - len(args.defaults) :]]
    defaulted += [each for each, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default]
    kinds += [(args.vararg, Parameter.VAR_POSITIONAL)] if args.vararg else []
    kinds += [(each, Parameter.KEYWORD_ONLY) for each in args.kwonlyargs]
    kinds += [(args.kwarg, Parameter.VAR_KEYWORD)] if args.kwarg else []
    written = enumerate(zip(defaulted, [*args.defaults, *filter(None, args.kw_defaults)], strict=True))
    defaults = {each: None if ast.unparse(node) == "None" else n for n, (each, node) in written}
    return Signature([Parameter(x.arg, kind, default=defaults.get(x, Parameter.empty)) for x, kind in kinds])


def signature_of(closure: Closure) -> Signature:
    assert isinstance(closure.source.node, ast.Lambda | ast.FunctionDef)
    return _signature(closure.source.node.args)


@calls.calls_to(Closure)
def _call(s: Scope, closure: Closure, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    def default(_: int, parameter: Parameter) -> Term:
        return None if parameter.default is None else closure.defaults[parameter.default]

    name, signature = closure.source.name, signature_of(closure)
    arguments = calls.match_arguments(s, name, signature, closure.annotations, default, args, kwargs)

    def body(given: dict[str, Term]) -> Term:
        own = given.pop(_CLOSURE)
        callee = calls.expand(s.shared, own.function, given, closure=own)
        if callee.assigned:
            raise outlining.Opaque
        return callee.result

    passed = arguments | {_CLOSURE: closed(s, closure)}
    result = outlining.call(s, closure, passed, lambda _: run(s, closure, arguments).result, body)
    return calls.returned(result)


def run(s: Scope, closure: Closure, arguments: dict[str, Term]) -> Scope:
    """Emit a closure's body and give its scope. What it assigns to outer variables reaches the caller's."""
    callee = calls.expand(s.shared, closure.function, arguments, closure=closed(s, closure))
    for cell in closure.cells:
        if (name := callee.cells[cell]) in callee.assigned and name in callee.variables:
            if cell not in s.cells:
                raise s.b.error(
                    f"`{closure.source.name}` changes `{cell[1]}`, a variable of the function around it, "
                    "so only that function can call it",
                    "Return the new value instead, or keep it in an array.",
                )
            if name in callee.inherited or name in (callee.defined or ()):
                _copy_back(s, s.cells[cell], callee.variables[name], name in callee.rebound)
    calls.returned(callee.result)
    return callee


def _copy_back(s: Scope, name: str, term: Term, rebound: bool) -> None:
    if rebound:
        s.rebound.add(name)
    elif name == s.receiver:  # The method has changed its object.
        uses = (node for statement in s.source.body for node in ast.walk(statement))
        node = next(node for node in uses if isinstance(node, ast.Name) and node.id == name)
        s.writes.append(Write(node, s.variables[name], s.b.frames, alone=False, seen=True))
    s.changes += 1
    s.bind(name, term)


@rule(functools.partial)
def _partial(s: Scope, function: Term, /, *args: Term, **kwargs: Term) -> Term:
    return Partial((function, aliased(args), aliased(tuple(kwargs.values()))), tuple(kwargs))


@calls.calls_to(Partial)
def _call_partial(s: Scope, partial: Partial, args: Sequence[Term], kwargs: dict[str, Term]) -> Term:
    function, first, values = partial.children
    return s.call(function, [*first, *args], dict(zip(partial.keywords, values, strict=True)) | kwargs)
