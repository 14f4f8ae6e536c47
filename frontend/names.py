"""Which variables a piece of syntax binds and which it leaves free, by Python's rules of scope."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast, get_args

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Nested = Definition | Comprehension
"""The nodes that have a scope of their own."""
_NESTED = frozenset(get_args(Nested))
_RELEVANT = _NESTED | {ast.Name, ast.AugAssign, ast.NamedExpr, ast.Global, ast.Nonlocal}


def _split(node: Nested) -> tuple[list[ast.AST], list[ast.AST]]:
    """The children of a node that are evaluated in the scope around it, and those evaluated in its own."""
    if isinstance(node, Comprehension):
        first, *others = node.generators
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        return [first.iter], [first.target, *first.ifs, *others, *results]
    header = [node.args, *getattr(node, "decorator_list", ()), getattr(node, "returns", None)]
    return [part for part in header if part], [node.body] if isinstance(node, ast.Lambda) else [*node.body]


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """As `ast.walk`, but without what is inside nested scopes."""
    pending = list(nodes)
    for node in pending:
        yield node
        if (kind := type(node)) in _NESTED:
            pending += _split(cast(Nested, node))[0]
        elif kind is not ast.Name and kind is not ast.Constant:
            pending += ast.iter_child_nodes(node)


def parameters(node: Definition) -> list[ast.arg]:
    """The parameters of a function, in the order of its signature."""
    args = node.args
    return [
        each for each in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if each
    ]


class Names(NamedTuple):
    """The variables of one scope."""

    own: set[str]
    updated: set[str]
    """Those of `own` that only augmented assignments bind, and which so can never have a value."""
    globals: set[str]
    """The names that are declared `global`."""
    free: set[str]
    """The names that the scope, or one inside it, takes from the scopes around it."""
    captured: set[str]
    """The names that the scopes inside it take from it, or from those around it."""
    lasting: set[str]
    """Those of `captured` that a nested function takes, which may run at any later time."""


def names_in(scope: Nested, nodes: Sequence[ast.AST] = ()) -> Names:
    """The variables of a function or a comprehension. Its `nodes`, from `ast.walk`, may save another walk."""
    is_function = isinstance(scope, Definition)
    bound = {each.arg for each in parameters(scope)} if isinstance(scope, Definition) else set()
    found = Names(set(), set(), set(), set(), set(), set())
    outer, targets = set[str](), dict[ast.AST, set[str]]()
    is_flat = is_function and nodes and _NESTED.isdisjoint(map(type, nodes[1:]))
    for node in nodes[1:] if is_flat else walk_scope(_split(scope)[1]):
        if type(node) not in _RELEVANT:
            continue
        if isinstance(node, ast.Name):
            (targets.get(node, bound) if isinstance(node.ctx, ast.Store) else found.free).add(node.id)
        elif isinstance(node, ast.AugAssign):
            targets[node.target] = found.updated
        elif isinstance(node, ast.NamedExpr) and not is_function:
            targets[node.target] = outer
        elif isinstance(node, ast.Global | ast.Nonlocal):
            (found.globals if isinstance(node, ast.Global) else outer).update(node.names)
        elif isinstance(node, Nested):
            inner = names_in(node)
            found.captured.update(inner.free)
            found.lasting.update(inner.free if isinstance(node, Definition) else inner.lasting - inner.own)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                bound.add(node.name)
            elif isinstance(node, Comprehension) and is_function:  # `:=` there binds a variable of ours.
                walruses = (each for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
                bound.update(each.target.id for each in walruses if each.target.id in inner.free)
    own = (bound | found.updated) - outer - found.globals
    free = (found.free | found.captured | outer) - own - found.globals
    return found._replace(own=own, updated=own - bound, free=free)


def assigned_names(nodes: Iterable[ast.AST]) -> dict[str, bool]:
    """The variables that the nodes may change, each with whether it may be rebound, not just updated.

    What a nested scope changes is left out.
    """
    found: dict[str, bool] = {}
    updated: set[ast.AST] = set()
    for node in (inner for outer in nodes for inner in walk_scope([outer])):
        if isinstance(node, ast.AugAssign):
            updated.add(node.target)
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = True
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            base = node
            while isinstance(base, ast.Attribute | ast.Subscript):
                base = base.value
            if isinstance(base, ast.Name):
                found[base.id] = found.get(base.id, False) or (base is node and node not in updated)
    return found
