"""Shrinks a script by edits to its syntax tree. It knows nothing of how the script was made.

Most edits give nonsense, or a race. The oracle turns those away before anything is compiled.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from functools import partial

from programs.oracle import Invalid
from programs.runner import Fault
from programs.script import Script, device_functions, names_read

Edits = Callable[[ast.Module], Iterator[Callable[[], object]]]
"""Gives the ways to change a tree in place, the boldest first."""


def shrink(script: Script, fault: Fault, judge: Callable[[Script], Fault | None]) -> tuple[Script, Fault]:
    """A script with a fault of the same kind, which every further edit would lose."""
    tree, tried = ast.parse(script.body), set()

    def adopt(body: str) -> bool:
        nonlocal script, fault
        if body in tried:
            return False
        tried.add(body)
        try:
            found = judge(script._replace(body=body))
        except Invalid:
            return False
        if found is None or found.kind != fault.kind:
            return False
        script, fault = script._replace(body=body), found
        return True

    def exhaust(edits: Edits) -> bool:
        nonlocal tree
        position, start = 0, tree
        while True:
            candidate = copy.deepcopy(tree)
            remaining = list(edits(candidate))[position:]
            if not remaining:
                return tree is not start
            remaining[0]()
            if adopt(ast.unparse(ast.fix_missing_locations(_without_unused(candidate)))):
                tree = candidate
            else:
                position += 1

    while any(
        [exhaust(edits) for edits in (_statements, _arguments, _expressions, _parameters, _results, _numbers)]
    ):
        pass
    return script, fault


def _without_unused(tree: ast.Module) -> ast.Module:
    for definition in reversed([each for each in tree.body if isinstance(each, ast.FunctionDef)]):
        if definition.name not in names_read(tree):
            tree.body.remove(definition)
    return tree


def _drop(lists: list[list], position: int) -> None:
    for items in lists:
        del items[position]


def _replacing(items: list, start: int, stop: int, new: list) -> Callable[[], None]:
    return lambda: items.__setitem__(slice(start, stop), new)


def _statements(tree: ast.Module) -> Iterator[Callable[[], object]]:
    """Drop a run of statements, or put a statement's body in its place. Host code goes first."""
    nodes = [node for statement in reversed(tree.body) for node in ast.walk(statement)]
    for node in [tree, *nodes]:
        for field in ("body", "orelse"):
            block = getattr(node, field, None)
            if not isinstance(block, list):
                continue
            for size in [size for size in (4, 2, 1) if size < len(block) + (field == "orelse")]:
                for stop in range(len(block), size - 1, -size):
                    yield _replacing(block, stop - size, stop, [])
            for position, statement in enumerate(block):
                if isinstance(statement, ast.If | ast.For | ast.While):
                    first = []
                    if isinstance(statement, ast.For):
                        first.append(ast.Assign([statement.target], ast.Constant(0)))
                    for inner in filter(None, [first + statement.body, statement.orelse]):
                        yield _replacing(block, position, position + 1, inner)


def _arguments(tree: ast.Module) -> Iterator[Callable[[], object]]:
    """Keep one seed, or drop a keyword such as `checkpoint`, or a parameter with its tangent."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict) and len(node.keys) > 1:
            for n in range(len(node.keys)):
                yield partial(vars(node).update, keys=[node.keys[n]], values=[node.values[n]])
        elif isinstance(node, ast.Call):
            yield from (_replacing(node.keywords, n, n + 1, []) for n in range(len(node.keywords)))
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            lists = [each.elts for each in given if isinstance(each, ast.List) and len(each.elts) > 1]
            yield from (partial(_drop, lists, n) for items in lists[:1] for n in range(len(items)))


def _expressions(tree: ast.Module) -> Iterator[Callable[[], object]]:
    """In kernels, replace an expression by a constant or by one of its operands."""
    bodies = [statement for definition in device_functions(tree) for statement in definition.body]
    for parent in (node for statement in bodies for node in ast.walk(statement)):
        for field, content in ast.iter_fields(parent):
            for position, child in enumerate(content if isinstance(content, list) else [content]):
                for simpler in _simpler(child) if field != "func" else []:
                    if isinstance(content, list):
                        yield _replacing(content, position, position + 1, [simpler])
                    else:
                        yield partial(setattr, parent, field, simpler)


def _simpler(node: object) -> list[ast.expr]:
    constants = [ast.Constant(1), ast.Constant(0.5)]
    match node:
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.BoolOp(_, operands):
            return operands
        case ast.IfExp(_, first, second):
            return [first, second]
        case ast.Call(function, operands) if ast.unparse(function) not in ("range", "kg.tid"):
            return [*constants, *reversed(operands[-2:])]
        case ast.Subscript(whole, ctx=ast.Load()) | ast.Attribute(whole, ctx=ast.Load()):
            return [*constants, whole]
    return []


def _parameters(tree: ast.Module) -> Iterator[Callable[[], object]]:
    """Drop a parameter that is not read, from a definition and from its calls."""
    for definition in device_functions(tree):
        parameters = definition.args.args
        calls = [
            node.args
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and ast.unparse(node.func).partition("[")[0] == definition.name
        ]
        for position, parameter in enumerate(parameters):
            if parameter.arg not in names_read(definition):
                yield partial(_drop, [parameters, *calls], position)


def _results(tree: ast.Module) -> Iterator[Callable[[], object]]:
    """Drop one of a function's results, or one of the places that a statement assigns at once."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    groups = [[node.targets[0], node.value] for node in assignments]
    for definition in device_functions(tree):
        returned = [node.value for node in ast.walk(definition) if isinstance(node, ast.Return)]
        calls = [node for node in assignments if ast.unparse(node.value).startswith(f"{definition.name}(")]
        groups.append(returned + [node.targets[0] for node in calls])
    for group in groups:
        lengths = {len(node.elts) if isinstance(node, ast.Tuple) else 0 for node in group}
        if len(lengths) == 1 and (length := lengths.pop()) > 1:
            yield from (partial(_drop, [node.elts for node in group], n) for n in range(length))


def _numbers(tree: ast.Module) -> Iterator[Callable[[], object]]:
    """Launch fewer threads, and repeat host code less often."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Subscript(slice=counts)) | ast.For(iter=counts):
                for count in ast.walk(counts):
                    if isinstance(count, ast.Constant) and type(count.value) is int:
                        for smaller in sorted({1, 2, count.value // 2}):
                            if 0 < smaller < count.value:
                                yield partial(setattr, count, "value", smaller)
