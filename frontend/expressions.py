"""Literals, operators, comparisons and conditions."""

import ast
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from kerngrad.frontend import enums, operators
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.branches import conditional
from kerngrad.frontend.callables import has_method
from kerngrad.frontend.captures import literal
from kerngrad.frontend.operators import all_of, any_of, negation
from kerngrad.frontend.places import class_member, items_of
from kerngrad.frontend.scope import Scope, handles
from kerngrad.frontend.terms import (
    ArrayRef,
    Composite,
    Generator,
    Keywords,
    Member,
    Method,
    Record,
    Scalar,
    Struct,
    Tensor,
    Term,
    decayed,
    describe,
    is_number,
    is_sequence,
    is_tuple,
    known,
)
from kerngrad.language import types
from kerngrad.language.captures import MAX_ITEMS, MAX_NESTED_ITEMS, Host
from kerngrad.language.library.quaternions import quat_multiply
from kerngrad.language.types import DType


@handles(ast.Constant)
def _constant(s: Scope, node: ast.Constant) -> Term:
    if node.value is None or isinstance(node.value, int | float | str):
        return node.value
    raise s.b.error(
        f"`{ast.unparse(node)}` has no meaning in a kernel", "Use real numbers, vectors and structs."
    )


@handles(ast.Tuple, ast.List)
def _tuple(s: Scope, node: ast.Tuple | ast.List) -> Term:
    items = evaluate_all(s, node.elts)
    if Generator in map(type, items):
        raise s.b.error(*Generator.KEPT)
    return items


def evaluate_all(s: Scope, nodes: Sequence[ast.expr]) -> tuple[Term, ...]:
    """The values of several expressions, of which some may be starred."""
    terms: list[Term] = []
    for node in nodes:
        terms += items_of(s, s.evaluate(node.value)) if isinstance(node, ast.Starred) else [s.evaluate(node)]
    nested = terms.copy()
    for term in nested:
        nested += term if is_tuple(term) else ()
        if len(nested) > MAX_NESTED_ITEMS:
            raise s.b.error(
                f"this has more than {MAX_NESTED_ITEMS} items in all", "Put the data in a kg.array."
            )
    s.b.copying(len(nested))
    return tuple(terms)


# Operators


@handles(ast.BinOp)
def _binary(s: Scope, node: ast.BinOp) -> Term:
    # A long sum leans to the left, and would overflow Python's stack if it were evaluated by recursion.
    chain = [node]
    while isinstance(left := chain[-1].left, ast.BinOp):
        chain.append(left)
    term = s.evaluate(left)
    for link in reversed(chain):
        term = s.at(link, lambda _, n, x: apply_operator(s, type(n.op), x, s.evaluate(n.right)), term)
    return term


def apply_operator(s: Scope, kind: type[ast.operator], x: Term, y: Term) -> Term:
    b = s.b
    if kind in (ast.BitAnd, ast.BitOr, ast.BitXor) and enums.are_flags(x, y):
        return enums.combined(s, kind, x, y)
    x, y = loaded(b, x), loaded(b, y)
    if isinstance(x, Struct | Composite) or isinstance(y, Struct | Composite):
        name = "matmul" if kind is ast.MatMult else operators.BINARY[kind].method
        for owner, method, other in ((x, f"__{name}__", y), (y, f"__r{name}__", x)):
            if has_method(owner, method):
                return s.call(class_member(s, owner, method), [other])
        x, y = (items_of(s, term) if is_sequence(term) else term for term in (x, y))
    if kind is ast.Mult and (is_tuple(x) or is_tuple(y)):
        items, count = (x, known(y)) if is_tuple(x) else (y, known(x))
        if type(count) is int and max(len(items), 1) * abs(count) <= MAX_ITEMS:
            return tuple(items) * count
    if kind is ast.Add and is_tuple(x) and is_tuple(y) and len(x) + len(y) <= MAX_ITEMS:
        return (*x, *y)
    if kind is ast.Mult and isinstance(x, Tensor) and isinstance(y, Tensor):
        if "matrix" in (x.dtype.kind, y.dtype.kind):
            raise b.error(
                f"`*` is ambiguous between {describe(x)} and {describe(y)}",
                "Use @ for the matrix product, or kg.cw_mul(a, b) to multiply component by component.",
            )
        if x.dtype.kind == y.dtype.kind == "quat":
            return s.call(Host(quat_multiply, fixed=True), [x, y])
    return operators.binary(b, kind, x, y)


@handles(ast.UnaryOp)
def _unary(s: Scope, node: ast.UnaryOp) -> Term:
    if isinstance(node.op, ast.Not):
        return negation(s.b, condition(s, node.operand))
    return apply_unary(s, type(node.op), s.evaluate(node.operand))


def apply_unary(s: Scope, kind: type[ast.unaryop], term: Term) -> Term:
    if isinstance(term, Struct | Composite):
        name = "__neg__" if kind is ast.USub else "__pos__" if kind is ast.UAdd else "__invert__"
        if has_method(term, name):
            return s.call(class_member(s, term, name), [])
        if kind is ast.Invert and isinstance(term, Member) and term.dtype.is_flag:
            every = reduce(or_, term.dtype.members)
            return Member.of(term.dtype, operators.binary(s.b, ast.BitXor, term.code, every))
    return operators.unary(s.b, kind, term)


# Conditions


def truth(s: Scope, term: Term) -> Term:
    """Python's `bool(term)`."""
    if isinstance(term, Struct | Composite):
        for name in ("__bool__", "__len__"):
            if has_method(term, name):
                return truth(s, s.call(class_member(s, term, name), []))
    term = loaded(s.b, term)
    if is_number(term):
        return operators.truth(s.b, term)
    if isinstance(term, Member):
        false = [0] if term.dtype.is_flag else [code for code, each in term.dtype.members.items() if not each]
        return all_of(s.b, [operators.compare(s.b, ast.NotEq, term.code, code) for code in false])
    if isinstance(term, Composite):
        return (
            bool(term.names)
            if isinstance(term, Keywords) or (type(term) is Record and term.is_tuple)
            else True
        )
    if isinstance(term, Host) and not term.fixed:
        return s.captures.read(f"bool({term.path})", "the condition").value
    if term is None or is_tuple(term) or isinstance(term, str | range | Host | Method):
        return bool(term)
    hint = "Use kg.any(...) or kg.all(...)." if isinstance(term, Tensor) else "Compare one of its numbers."
    raise s.b.error(f"{describe(term)} is neither true nor false", hint)


def condition(s: Scope, node: ast.expr) -> Term:
    """The truth of an expression: a Python bool if it is known, and otherwise a `Scalar`."""
    return s.at(node, _condition)


def _condition(s: Scope, node: ast.expr) -> Term:
    if isinstance(node, ast.BoolOp):
        return truth(s, _short_circuit(s, node, node.values, as_condition=True))
    term = s.evaluate(node)
    # Vectors compare by component. As a condition, `==` means all of them, and `!=` any.
    if (
        isinstance(term, Tensor)
        and isinstance(node, ast.Compare)
        and isinstance(node.ops[-1], ast.Eq | ast.NotEq)
    ):
        return operators.reduced_flags(s.b, term, every=isinstance(node.ops[-1], ast.Eq))
    return truth(s, term)


@handles(ast.BoolOp)
def _boolean(s: Scope, node: ast.BoolOp) -> Term:
    return _short_circuit(s, node, node.values, as_condition=False)


def _short_circuit(s: Scope, node: ast.BoolOp, operands: Sequence[ast.expr], as_condition: bool) -> Term:
    first = condition(s, operands[0]) if as_condition else s.evaluate(operands[0])
    if len(operands) == 1:
        return first
    is_and = isinstance(node.op, ast.And)
    decided = not is_and if isinstance(first, Scalar) and first.dtype is types.bool_ else first
    sides = [lambda: _short_circuit(s, node, operands[1:], as_condition), lambda: decided]
    return conditional(s, truth(s, first), *(sides if is_and else sides[::-1]))


@handles(ast.IfExp)
def _conditional(s: Scope, node: ast.IfExp) -> Term:
    test = condition(s, node.test)
    return conditional(s, test, lambda: s.evaluate(node.body), lambda: s.evaluate(node.orelse))


# Comparisons


@handles(ast.Compare)
def _comparison(s: Scope, node: ast.Compare) -> Term:
    def chain(left: Term, position: int) -> Term:
        right = s.evaluate(node.comparators[position])
        result = apply_comparison(s, type(node.ops[position]), left, right)
        if position + 1 == len(node.ops):
            return result
        if isinstance(result, Tensor):
            return operators.binary(s.b, ast.BitAnd, result, chain(right, position + 1))
        return conditional(s, result, lambda: chain(right, position + 1), lambda: False)

    return chain(s.evaluate(node.left), 0)


_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {ast.IsNot: ast.Is, ast.NotIn: ast.In, ast.NotEq: ast.Eq}


def apply_comparison(s: Scope, kind: type[ast.cmpop], x: Term, y: Term) -> Term:
    b = s.b
    if isinstance(x, Struct | Composite) or isinstance(y, Struct | Composite):
        if (result := _compare_objects(s, kind, x, y)) is not None:
            return result
        if kind not in (ast.Is, ast.In):
            x, y = (items_of(s, term) if is_sequence(term) else decayed(term) for term in (x, y))
    if kind in _ORDERINGS and is_tuple(x) and is_tuple(y):
        return _ordered(s, kind, x, y)
    if kind in operators.COMPARISONS and all(
        is_number(t) or isinstance(t, Tensor | ArrayRef) for t in (x, y)
    ):
        return operators.compare(b, kind, x, y)
    if kind in operators.COMPARISONS and isinstance(x, str) and isinstance(y, str):
        return operators.COMPARISONS[kind][1](x, y)
    if kind in _OPPOSITES:
        return negation(b, apply_comparison(s, _OPPOSITES[kind], x, y))
    if kind is ast.In and not (isinstance(y, Host) and not is_sequence(y)):
        if is_number(x) and isinstance(y, Tensor) and y.is_large and len(y.dtype.shape) == 1:
            return operators.reduced_flags(b, operators.compare(b, ast.Eq, x, y), every=False)
        if not isinstance(y, str):
            return any_of(b, [_equal(s, x, item) for item in items_of(s, y)])
    elif kind in (ast.Is, ast.Eq):
        if x is None or y is None:
            return x is y
        if (first := named_type(s, x)) is not None and (second := named_type(s, y)) is not None:
            return first is second
        if kind is ast.Eq and is_tuple(x) and is_tuple(y):
            return len(x) == len(y) and all_of(b, [_equal(s, p, q) for p, q in zip(x, y, strict=True)])
        if kind is ast.Eq and isinstance(x, Struct) and isinstance(y, Struct) and x.dtype.cls is y.dtype.cls:
            return _equal(s, tuple(x.fields.values()), tuple(y.fields.values()))
        if type(y) is bool and isinstance(x, Scalar) and x.dtype is types.bool_:
            return operators.compare(b, ast.Eq, x, y)
    return _compare_on_host(s, kind, x, y)


_METHODS = dict(zip(operators.COMPARISONS, ("eq", "ne", "lt", "le", "gt", "ge"), strict=True))
_ORDERINGS: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Lt: ast.Gt,
    ast.LtE: ast.GtE,
    ast.Gt: ast.Lt,
    ast.GtE: ast.LtE,
}
"""Each ordering, and the one that holds once its operands are swapped."""


def _compare_objects(s: Scope, kind: type[ast.cmpop], x: Term, y: Term) -> Term:
    """A comparison that the class of an operand decides, or None if it does not."""
    for owner, how, other in ((x, kind, y), (y, _ORDERINGS.get(kind, kind), x)):
        if how in _METHODS and isinstance(owner, Struct) and not s.is_library:  # It may gain an `__eq__`.
            s.captures.read(f"layout_of({s.captures.struct_class(owner.dtype).path})", "the comparison")
        if how in _METHODS and has_method(owner, name := f"__{_METHODS[how]}__"):
            return s.call(class_member(s, owner, name), [other])
    if kind in _OPPOSITES:
        return negation(s.b, truth(s, apply_comparison(s, _OPPOSITES[kind], x, y)))
    if kind is ast.In:
        if enums.are_flags(x, y):
            return enums.equal(s, enums.combined(s, ast.BitAnd, x, y), x, False)
        return x in y.names if isinstance(y, Keywords) and isinstance(x, str) else None
    if kind in (ast.Eq, ast.Is) and (isinstance(x, Member) or isinstance(y, Member)):
        return enums.equal(s, x, y, kind is ast.Is)
    if isinstance(x, Record) and isinstance(y, Record) and x.cls.value is y.cls.value and not x.is_tuple:
        options, declared = x.cls.value.__dataclass_params__, x.cls.value.__dataclass_fields__
        if options.eq if kind is ast.Eq else options.order and kind in _ORDERINGS:
            parts = (tuple(t for n, t in each.fields.items() if declared[n].compare) for each in (x, y))
            return apply_comparison(s, kind, *parts)
    return None


def _ordered(s: Scope, kind: type[ast.cmpop], x: Sequence[Term], y: Sequence[Term]) -> Term:
    """An ordering of two tuples, which the first items that differ decide."""
    result = operators.COMPARISONS[kind][1](len(x), len(y))
    for p, q in reversed([*zip(x, y, strict=False)]):
        here = truth(s, apply_comparison(s, kind, p, q))
        result = operators.select(s.b, truth(s, _equal(s, p, q)), result, here)
    return result


def _equal(s: Scope, x: Term, y: Term) -> Term:
    result = apply_comparison(s, ast.Eq, x, y)
    return operators.reduced_flags(s.b, result, every=True) if isinstance(result, Tensor) else result


def _compare_on_host(s: Scope, kind: type[ast.cmpop], x: Term, y: Term) -> Term:
    symbol = "is" if kind is ast.Is else "in" if kind is ast.In else operators.COMPARISONS[kind][0]
    texts = [None if isinstance(t, Scalar) and known(t) is None else literal(t) for t in (x, y)]
    if None in texts:
        raise s.b.error(
            f"`{symbol}` cannot compare {describe(x)} with {describe(y)}", "Compare numbers with ==."
        )
    if kind is ast.Is and not (isinstance(x, Host | ArrayRef) and isinstance(y, Host | ArrayRef)):
        return type(x) is type(y) and texts[0] == texts[1]
    result: Any = s.captures.read(f"bool({texts[0]} {symbol} {texts[1]})", "the comparison").value
    return result


def named_type(s: Scope, term: Term) -> DType | None:
    """The type that a term such as `float`, `kg.vec3` or a struct's class names in this launch."""
    try:
        found = types.as_type(term.value) if isinstance(term, Host) else None
    except TypeError:
        return None
    return found.pin(s.b.float) if isinstance(found, DType) else None
