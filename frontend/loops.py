"""Loops. One over a tuple, a vector or a `kg.static(...)` is unrolled; any other is a `kernel.loop`."""

import ast
from collections.abc import Callable, Sequence

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.frontend import sequences, ties
from kerngrad.frontend.branches import branch, unless_exited
from kerngrad.frontend.expressions import condition
from kerngrad.frontend.intrinsics import RULES
from kerngrad.frontend.operators import all_of, negation, select
from kerngrad.frontend.promotion import cast, emit
from kerngrad.frontend.scope import (
    RESULT,
    RETURNED,
    RUNNING,
    SKIPPING,
    STOPPING,
    Defined,
    Exits,
    Scope,
    handles,
    meet,
)
from kerngrad.frontend.source import assigned_names, end, start
from kerngrad.frontend.statements import assign
from kerngrad.frontend.templates import UNSET, Mismatch, are_alike, either, fill, holes, spill
from kerngrad.frontend.terms import ArrayRef, Batched, Counted, Scalar, Term, array_number, known
from kerngrad.language import neighbours, types

Loop = ast.For | ast.While
Trip = Callable[[Scalar], tuple[Term, Defined]]
"""Emits a loop's body. Gives whether to go on if there was no exit, and what is defined if it then ends."""


@handles(ast.For)
def _for(s: Scope, node: ast.For) -> None:
    items = s.evaluate(node.iter)
    if not isinstance(items, Batched):
        items = s.at(node.iter, lambda *_: sequences.iterable(s, items))
    outer, s.exits = s.exits, Exits()
    if isinstance(items, Batched):
        _in_batches(s, node, items)
    elif isinstance(items, Counted):
        before, runs = s.defined, (known(items.count) or 0) > 0

        def trip(counter: Scalar) -> tuple[Term, Defined]:
            assign(s, node.target, items.item(counter))
            s.execute(node.body)
            return True, meet(s.defined, s.exits.continued) if runs else before

        _emit_loop(s, node, items.count, trip)
    else:
        _unroll(s, node, items)
    _leave(s, node, outer)


@handles(ast.While)
def _while(s: Scope, node: ast.While) -> None:
    def trip(counter: Scalar) -> tuple[Term, Defined]:
        test = condition(s, node.test)
        tested = s.defined
        branch(s, test, lambda: s.execute(node.body), lambda: None, end(node.body[-1]))
        return test, None if test is True else tested

    outer, s.exits = s.exits, Exits()
    _emit_loop(s, node, cast(s.b, k.UNBOUNDED, types.i64), trip)
    _leave(s, node, outer)


RULES[neighbours.batched] = lambda s, *parts: Batched(*parts)


def _in_batches(s: Scope, node: ast.For, items: Batched) -> None:
    """Two loops, one inside the other, which `break` leaves together."""
    before, cursor, found = s.defined, f"<cursor {start(node)}>", f"<found {start(node)}>"

    def call(function: Term, *arguments: Term) -> Term:
        return s.at(node.iter, lambda *_: s.call(function, [items.table, *arguments]))

    def item(counter: Scalar) -> tuple[Term, Defined]:
        term, s.variables[found] = call(items.take, s.variables[found])
        assign(s, node.target, term)
        s.execute(node.body)
        return True, before

    def batch(counter: Scalar) -> tuple[Term, Defined]:
        count, s.variables[found], s.variables[cursor], more = call(
            items.batch, items.sought, s.variables[cursor]
        )
        _emit_loop(s, node, count, item, own=found, inner=True)
        return more, before

    s.variables[cursor] = items.cursor
    trips = select(s.b, items.more, cast(s.b, k.UNBOUNDED, types.i64), 0)
    _emit_loop(s, node, trips, batch, own=cursor)


def _unroll(s: Scope, node: ast.For, items: Sequence[Term]) -> None:
    outer, s.unrolling = s.unrolling, s.unrolling or start(node)
    states, previous = [dict(s.variables)], s.b.block.last_op
    for item in items:
        if s.defined is None:
            break

        def trip(item: Term = item) -> None:
            s.exits.continued = None
            assign(s, node.target, item)
            s.execute(node.body)
            s.defined = meet(s.defined, s.exits.continued)
            s.variables[SKIPPING] = s.variables[STOPPING]

        unless_exited(s, trip, start(node))
        states.append(dict(s.variables))
    ties.settle_unrolled(s.b, states, previous)
    s.unrolling = outer


def _emit_loop(s: Scope, node: Loop, count: Scalar, trip: Trip, own: str = "", inner: bool = False) -> None:
    """`own` is a hidden variable that lasts as long as the loop. An `inner` loop hands on its `break`."""
    b, before = s.b, s.variables
    assert s.defined is not None
    assigned = assigned_names([node.target if isinstance(node, ast.For) else node.test, *node.body])
    # Writing to the elements of an array changes no variable.
    changing = [n for n, rebound in assigned.items() if rebound or not isinstance(before.get(n), ArrayRef)]
    carried = {n: _template(s, n, before[n]) for n in changing if n in s.defined and n in before and n != "_"}
    if own:
        changing.append(own)
        carried[own] = holes(before[own])
    initial = [value for name, template in carried.items() for value in spill(b, template, before[name])]
    kept = {name: term for name, term in before.items() if name not in changing and name != RESULT}

    block = Block(arg_types=[value.type for value in (count.value, *initial)])
    arguments = iter(block.args[1:])
    s.variables = kept | {name: fill(template, arguments) for name, template in carried.items()}
    outer, s.carried = s.carried, s.carried.union(carried)
    with b.inside(block):
        again, ended = trip(Scalar(count.dtype, block.args[0]))
        go = all_of(b, [again, negation(b, s.variables[STOPPING])])
        s.carried, s.defined = outer, ended
        # What is first set inside the loop is never read by a later trip, but may be needed afterwards.
        visible, after = meet(ended, s.exits.broken) or frozenset(), end(node.body[-1])
        late = [
            n
            for n in changing
            if n not in carried and (n in visible or node.orelse) and s.is_needed(n, after)
        ]
        late += [RESULT, RETURNED, *[STOPPING] * bool(node.orelse or inner)]
        fresh = {n: holes(s.variables[n]) for n in late if n in s.variables and not _is_clear(s, n)}
        for value in [value for template in fresh.values() for value in spill(b, template, UNSET)]:
            initial.append(value)
            block.insert_arg(value.type, len(block.args))
        carried |= fresh
        b.yield_([emit(b, go, types.bool_), *(v for n, t in carried.items() for v in _spill(s, n, t))])

    ties.settle_loop(b, block)
    results = iter(b.loop_op(count.value, initial, block))
    s.variables = kept | {name: fill(template, results) for name, template in carried.items()}
    s.variables.pop(own, None)
    s.merged.update(carried)


def _is_clear(s: Scope, name: str) -> bool:
    return name in RUNNING and s.variables[name] is False


def _seen(s: Scope, name: str, array: ArrayRef) -> set[tuple[Value, ...]]:
    return s.arrays.setdefault((name, array.stored.key, array.rank, len(array.indices)), set())


def _template(s: Scope, name: str, term: Term) -> Term:
    if isinstance(term, ArrayRef):
        term = either(term, sorted(_seen(s, name, term), key=array_number))
    return holes(term)


def _spill(s: Scope, name: str, template: Term) -> list[Value]:
    term = s.variables[name]
    if isinstance(term, ArrayRef) and isinstance(template, ArrayRef):
        seen = _seen(s, name, term)
        if are_alike(term, template) and not seen.union(template.choices).issuperset(term.choices):
            seen.update(term.choices)
            s.widened = True
    try:
        return spill(s.b, template, term)
    except Mismatch:
        raise s.b.error(
            f"`{name}` refers to one thing before the loop and to another within it",
            "A variable keeps its type from trip to trip. Use another name in the loop.",
        ) from None


def _leave(s: Scope, node: Loop, outer: Exits) -> None:
    """Clear the loop's flags, and run its `else` clause."""
    broken, s.exits = s.exits.broken, outer

    def stopped() -> None:
        s.defined = broken
        s.variables[SKIPPING] = s.variables[STOPPING] = s.variables[RETURNED]

    def ended() -> None:
        s.variables |= RUNNING
        s.execute(node.orelse)

    if node.orelse:
        branch(s, s.variables[STOPPING], stopped, ended, end(node))
    else:
        broken = meet(broken, s.defined)
        stopped()
