"""Rewrites `match` as a chain of `if`s, before anything else looks at a function's syntax tree.

    match n:                        subject = n
        case 0 | 1: ...             if subject == 0 or subject == 1: ...
        case k if k > 9: ...   ->   elif (k := subject, k > 9)[-1]: k = subject; ...
                                    else: Unmatched

The nodes that Python has no syntax for are evaluated in `matching.py`.
"""

import ast
from collections.abc import Sequence
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)


class Expression(ast.expr):
    """The base of the expressions that the frontend adds to Python's."""

    def __init__(self, *fields: Any) -> None:
        super().__init__(*fields)


class Statement(ast.stmt):
    """The base of the statements that the frontend adds to Python's."""

    def __init__(self, *fields: Any) -> None:
        super().__init__(*fields)


class HasLength(Expression):
    """Whether `value` is a sequence of `length` items, or of more if the pattern is `starred`."""

    _fields = ("value", "length", "starred")
    value: ast.expr
    length: int
    starred: bool


class IsInstance(Expression):
    """Whether `value` is of the class `cls`."""

    _fields = ("value", "cls")
    value: ast.expr
    cls: ast.expr


class Positional(Expression):
    """What the pattern at `position` in a class pattern is matched against."""

    _fields = ("value", "position")
    value: ast.expr
    position: int


class Unsupported(Expression):
    """A pattern that a kernel cannot match, which is an error only if it is reached."""

    _fields = ("what",)
    what: str


class Unmatched(Statement):
    """Where no case has matched. It is unreachable if the values in `covered` are all that `value` has."""

    _fields = ("value", "covered")
    value: ast.expr
    covered: list[ast.expr]


def located(node: Node, like: ast.AST) -> Node:
    """`node`, with the position of `like` for each of its parts that has none."""
    return ast.fix_missing_locations(ast.copy_location(node, like))


class MatchToIf(ast.NodeTransformer):
    """Replaces each `match` in a tree by an assignment and an `if`."""

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        name = f"the subject of line {node.lineno}"
        covered = [value for case in node.cases if not case.guard for value in _values(case.pattern)]
        subject = located(ast.Name(name, ast.Load()), node.cases[-1].pattern)
        chain: list[ast.stmt] = [located(Unmatched(subject, covered), node)]
        for case in reversed(node.cases):
            captures: list[tuple[str, ast.expr]] = []
            test = _test(case.pattern, located(ast.Name(name, ast.Load()), case.pattern), captures)
            if case.guard:
                bound = [ast.NamedExpr(ast.Name(n, ast.Store()), value) for n, value in captures]
                guard = ast.Subscript(
                    ast.Tuple([*bound, case.guard], ast.Load()), ast.Constant(len(bound)), ast.Load()
                )
                test = ast.BoolOp(ast.And(), [test, located(guard, case.guard) if bound else case.guard])
            bindings = [_assignment(n, value, case.pattern) for n, value in captures]
            branch = located(ast.If(test, [*bindings, *case.body], chain), case.pattern)
            branch.end_lineno, branch.end_col_offset = node.end_lineno, node.end_col_offset
            chain = [branch]
        return [_assignment(name, node.subject, node.subject), *chain]


def _assignment(name: str, value: ast.expr, like: ast.AST) -> ast.stmt:
    return located(ast.Assign([ast.Name(name, ast.Store())], value), like)


def _values(pattern: ast.pattern | None) -> list[ast.expr]:
    """The constants that a pattern matches."""
    if isinstance(pattern, ast.MatchOr):
        return [value for each in pattern.patterns for value in _values(each)]
    if isinstance(pattern, ast.MatchSingleton):
        return [located(ast.Constant(pattern.value), pattern)]
    if isinstance(pattern, ast.MatchAs):
        return _values(pattern.pattern)
    return [pattern.value] if isinstance(pattern, ast.MatchValue) else []


def _test(pattern: ast.pattern, subject: ast.expr, captures: list[tuple[str, ast.expr]]) -> ast.expr:
    """The condition under which a pattern matches. The names that it binds are appended to `captures`."""

    def with_parts(first: ast.expr, patterns: Sequence[ast.pattern], parts: Sequence[ast.expr]) -> ast.expr:
        pairs = zip(patterns, parts, strict=True)
        return ast.BoolOp(ast.And(), [first, *(_test(p, located(part, p), captures) for p, part in pairs)])

    test: ast.expr
    if isinstance(pattern, ast.MatchValue):
        test = ast.Compare(subject, [ast.Eq()], [pattern.value])
    elif isinstance(pattern, ast.MatchSingleton):
        test = ast.Compare(subject, [ast.Is()], [ast.Constant(pattern.value)])
    elif isinstance(pattern, ast.MatchAs | ast.MatchStar):
        inner = pattern.pattern if isinstance(pattern, ast.MatchAs) else None
        test = _test(inner, subject, captures) if inner else ast.Constant(True)
        captures += [(pattern.name, subject)] if pattern.name else []
    elif isinstance(pattern, ast.MatchOr):
        before = len(captures)
        test = ast.BoolOp(ast.Or(), [_test(each, subject, captures) for each in pattern.patterns])
        if len(captures) > before:
            test = Unsupported("an alternative that binds a name")
    elif isinstance(pattern, ast.MatchSequence):
        count = len(pattern.patterns)
        star = next((n for n, each in enumerate(pattern.patterns) if isinstance(each, ast.MatchStar)), count)
        indices: list[ast.expr] = [ast.Constant(n) for n in range(star)]
        if star < count:
            indices.append(ast.Slice(ast.Constant(star), ast.Constant(star + 1 - count or None)))
            indices += [ast.UnaryOp(ast.USub(), ast.Constant(count - n)) for n in range(star + 1, count)]
        items = [ast.Subscript(subject, index, ast.Load()) for index in indices]
        test = with_parts(HasLength(subject, count - (star < count), star < count), pattern.patterns, items)
    elif isinstance(pattern, ast.MatchClass):
        parts: list[ast.expr] = [Positional(subject, n) for n in range(len(pattern.patterns))]
        parts += [ast.Attribute(subject, name, ast.Load()) for name in pattern.kwd_attrs]
        test = with_parts(IsInstance(subject, pattern.cls), pattern.patterns + pattern.kwd_patterns, parts)
    else:
        test = Unsupported("a mapping pattern")
    return located(test, pattern)
