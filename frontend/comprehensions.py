"""List comprehensions, and generators in `sum`, `min`, `max`, `any`, `all` and `math.prod`.

As in Python, each is a nested function. Its body is made of ordinary statements, so it runs over whatever a
`for` does, and folds each item into a total:

                                             for k in <first>:
    sum(f(k) for k in range(n) if p(k))  ->      if p(k):
                                                     <total> = step(<total>, f(k))
"""

import ast
import builtins
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from kerngrad.frontend import closures, sequences
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.branches import conditional
from kerngrad.frontend.cells import closed
from kerngrad.frontend.expressions import apply_comparison, apply_operator, condition, truth
from kerngrad.frontend.intrinsics import REDUCTIONS, RULES, Rule
from kerngrad.frontend.operators import all_of, any_of, negation, select
from kerngrad.frontend.patterns import Expression, Statement, located
from kerngrad.frontend.places import items_of
from kerngrad.frontend.promotion import emit
from kerngrad.frontend.scope import Scope, handles
from kerngrad.frontend.terms import (
    ArrayRef,
    ChunkedIterator,
    CountedIterator,
    Generator,
    Tensor,
    Term,
    Unusable,
    aliased,
    describe,
    is_number,
    known,
)
from kerngrad.frontend.treedefs import UNSET, choose, flatten, treedef_of, unflatten
from kerngrad.language import intrinsics, types
from kerngrad.language.captures import MAX_ITEMS
from kerngrad.language.errors import CompileError
from kerngrad.language.library import numbers

_FIRST, _TOTAL, _KEY = "<first>", "<total>", "<key>"
Step = Callable[[Scope, Term, ast.expr], Term]
"""Gives the next total, from the present one and the expression of an item."""


@dataclass(frozen=True)
class _Fold:
    """How a comprehension's items are combined."""

    step: Step
    stops_at: bool | None = None
    """The total at which no more items are evaluated."""
    unrolled: bool = False
    """Whether a loop of constant length is unrolled, even one over a range."""
    is_list: bool = False
    """Whether the number of items must be a constant."""


class _FoldItem(Statement):
    """Folds one `value` into the total, which is the `target`."""

    _fields = ("target", "value", "step")
    target: ast.expr
    value: ast.expr
    step: Step


class _Unrolled(Expression):
    """The items of `value` as a tuple, if their number is a constant. That may be `required`."""

    _fields = ("value", "required")
    value: ast.expr
    required: bool


class _Constant(Expression):
    """The truth of `value`, which must be known."""

    _fields = ("value",)
    value: ast.expr


_LENGTH_HINT = (
    "Pass a generator to sum, min, max, any or all, or fill an array from kg.zeros(n, dtype) in a loop."
)


@handles(_FoldItem)
def _fold_item(s: Scope, node: _FoldItem) -> None:
    s.bind(_TOTAL, node.step(s, s.variables[_TOTAL], node.value))


@handles(_Unrolled)
def _unrolled(s: Scope, node: _Unrolled) -> Term:
    term = s.evaluate(node.value)
    if isinstance(term, ArrayRef | Generator):
        term = sequences.iterable(s, term)
    if isinstance(term, ChunkedIterator) or (isinstance(term, CountedIterator) and known(term.count) is None):
        if node.required:
            raise s.b.error(
                "the length of a list must be known at compile time",
                f"{_LENGTH_HINT} kg.static(range(n)) makes an argument `n` a constant.",
            )
        return term
    return items_of(s, term)


@handles(_Constant)
def _constant(s: Scope, node: _Constant) -> Term:
    if type(test := condition(s, node.value)) is not bool:
        raise s.b.error("the length of a list cannot depend on a run-time condition", _LENGTH_HINT)
    return test


def _body(node: ast.ListComp | ast.GeneratorExp, fold: _Fold) -> list[ast.stmt]:
    def total() -> ast.expr:
        return ast.Name(_TOTAL, ast.Load())

    body: list[ast.stmt] = [located(_FoldItem(ast.Name(_TOTAL, ast.Store()), node.elt, fold.step), node.elt)]
    if fold.stops_at is not None:
        test = total() if fold.stops_at else ast.UnaryOp(ast.Not(), total())
        body.append(located(ast.If(test, [ast.Return(ast.Constant(fold.stops_at))], []), node))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = [located(ast.If(located(_Constant(test), test) if fold.is_list else test, body, []), node)]
        items = clause.iter
        if clause is node.generators[0]:
            items = located(ast.Name(_FIRST, ast.Load()), items)
        items = located(_Unrolled(items, fold.is_list), items) if fold.unrolled else items
        body = [located(ast.For(clause.target, items, body, []), node)]
    return body if fold.stops_at is None else [*body, located(ast.Return(total()), node)]


def _run(s: Scope, generator: Generator, fold: _Fold, total: Term, key: Term = None) -> Term:
    """Fold a generator's items into a total."""
    source = s.source.nested(generator.node, fold)
    if not source.body:
        source.body, source.locals = _body(generator.node, fold), source.locals | {_FIRST, _TOTAL}
    inner = closures.run(s, closures.make(s, source), {_FIRST: generator.first, _TOTAL: total, _KEY: key})
    total = inner.variables[_TOTAL] if fold.stops_at is None else inner.result
    return closed(inner, tuple(total.terms) if fold.is_list else total)


# Lists


class _Items:
    """The items of a list so far. Its loops are unrolled, so each item is evaluated just once."""

    def __init__(self) -> None:
        self.terms: list[Term] = []


def _append(s: Scope, items: _Items, node: ast.expr) -> Term:
    if isinstance(term := s.evaluate(node), Generator):
        raise s.b.error(*Generator.KEPT)
    if len(items.terms) == MAX_ITEMS:
        raise s.b.error(f"the list has more than {MAX_ITEMS} items", _LENGTH_HINT)
    items.terms.append(aliased(term))
    return items


def _listed(s: Scope, generator: Generator) -> tuple[Term, ...]:
    return tuple(_run(s, generator, _Fold(_append, unrolled=True, is_list=True), _Items()))


@handles(ast.GeneratorExp)
def _generator(s: Scope, node: ast.GeneratorExp | ast.ListComp) -> Generator:
    first = s.evaluate(node.generators[0].iter)
    generator = Generator(
        node, items_of(s, first) if isinstance(first, Generator) else first, lambda: _listed(s, generator)
    )
    return generator


@handles(ast.ListComp)
def _list(s: Scope, node: ast.ListComp) -> Term:
    return _listed(s, _generator(s, node))


# Reductions


class _Restart(Exception):
    """A loop cannot carry a total that starts as a number if its items are not. This has a better start."""

    def __init__(self, start: Callable[[Term], Term]) -> None:
        self.start = start


def _zeros(s: Scope, like: Term) -> Term:
    treedef = treedef_of(like)
    return unflatten(treedef, iter(flatten(s.b, treedef, UNSET)))


def _reduce(s: Scope, generator: Generator, fold: _Fold, total: Term, key: Term = None) -> Term:
    """Fold a generator in loops. If that fails, constant ranges are unrolled, so `k` may index any tuple."""
    restore, errors = s.mark(), list[CompileError]()
    while True:
        try:
            return _run(s, generator, replace(fold, unrolled=bool(errors)), total, key)
        except _Restart as restart:
            restore()
            total = restart.start(total)
        except CompileError as error:
            if errors:
                raise errors[0] from None
            errors.append(error)
            restore()


def _add(s: Scope, total: Term, node: ast.expr) -> Term:
    item = loaded(s.b, s.evaluate(node))
    if isinstance(item, Tensor) and is_number(total):
        raise _Restart(lambda start: RULES[sum](s, (_zeros(s, item),), start))
    return RULES[sum](s, (item,), total)


def _multiply(s: Scope, total: Term, node: ast.expr) -> Term:
    item = loaded(s.b, s.evaluate(node))
    if isinstance(item, Tensor) and is_number(total):
        raise _Restart(lambda start: apply_operator(s, ast.Add, _zeros(s, item), start))
    return apply_operator(s, ast.Mult, total, item)


def _extreme(python: Callable[..., Term], s: Scope, total: Term, node: ast.expr) -> Term:
    """The total is whether there has been an item, the best item, and its key. The first of a tie wins."""
    b, (seen, best, best_key), item = s.b, total, s.evaluate(node)
    key = loaded(b, item if s.variables[_KEY] is None else s.call(s.variables[_KEY], [item]))
    if isinstance(key, Tensor):
        raise b.error(
            f"{python.__name__}() cannot order {describe(key)}",
            f"Give it a `key`, or update a variable in a loop with kg.{python.__name__}(a, b).",
        )
    if seen is False:
        return True, item, key
    if s.variables[_KEY] is None and is_number(item):
        return True, select(b, seen, RULES[python](s, (best, item)), item), best_key
    if is_number(best) > is_number(item) or is_number(best_key) > is_number(key):
        raise _Restart(lambda _: (False, *_zeros(s, (item, key))))
    better = truth(s, apply_comparison(s, ast.Lt if python is min else ast.Gt, key, best_key))
    wins = emit(b, any_of(b, [negation(b, seen), better]), types.bool_)
    if isinstance(chosen := choose(b, wins, (item, key), (best, best_key)), Unusable):
        raise b.error(
            f"{python.__name__}() cannot choose an item: {chosen.reason}", "Give all items one type."
        )
    return True, *chosen


_EXTREMES = {python: _Fold(partial(_extreme, python)) for python in (min, max)}
_TESTS = {
    any: lambda s, total, node: any_of(s.b, [total, condition(s, node)]),
    all: lambda s, total, node: all_of(s.b, [total, condition(s, node)]),
}


def _each(s: Scope, items: Term) -> Generator:
    """`items` as a generator: itself, or else `(item for item in items)`."""
    return items if isinstance(items, Generator) else Generator(_identity(s.b.node), items, tuple)


@lru_cache(maxsize=256)
def _identity(call: ast.AST) -> ast.GeneratorExp:
    clause = ast.comprehension(ast.Name("an item", ast.Store()), ast.Constant(None), [], 0)
    return located(ast.GeneratorExp(ast.Name("an item", ast.Load()), [clause]), call)


def _sum(s: Scope, items: Term, /, start: Term = 0) -> Term:
    return _reduce(s, _each(s, items), _Fold(_add), start)


def _prod(s: Scope, items: Term, /, *, start: Term = 1) -> Term:
    return _reduce(s, _each(s, items), _Fold(_multiply), start)


def _min_or_max(
    python: Callable[..., Term], s: Scope, *items: Term, key: Term = None, default: Term = UNSET
) -> Term:
    generator = _each(s, items[0] if len(items) == 1 else items)
    seen, best, _ = _reduce(s, generator, _EXTREMES[python], (False, 0, 0), closed(s, key))
    if default is not UNSET:
        return conditional(s, seen, lambda: best, lambda: default)
    s.b.check(
        emit(s.b, seen, types.bool_), "kernel", f"{python.__name__}() has no items; give it a `default`"
    )
    return best


def _any_or_all(python: Callable[..., Term], s: Scope, items: Term, /) -> Term:
    generator = _each(s, items)
    stops_at = python is any if isinstance(generator.node, ast.GeneratorExp) else None
    return _reduce(s, generator, _Fold(_TESTS[python], stops_at), python is all)


def _register() -> None:
    rules: dict[object, Rule] = {sum: _sum, math.fsum: _sum, math.prod: _prod}
    rules |= {python: partial(_min_or_max, python) for python in (min, max)}
    rules |= {python: partial(_any_or_all, python) for python in (any, all)}
    for own in (intrinsics.min, intrinsics.max, numbers.sum, numbers.any, numbers.all):
        rules[own] = rules[getattr(builtins, own.__name__)]
    REDUCTIONS.update(rules)


_register()
