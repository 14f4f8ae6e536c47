"""Loops. One over a tuple, a vector or a `kg.static(...)` is unrolled; any other is a `kernel.loop`.

A variable that a `kernel.loop` carries has the join of its types before the loop and after a trip. The body
is evaluated again until that stays the same.
"""

import ast
from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.frontend import sequences, ties
from kerngrad.frontend.branches import branch, is_left_out, unless_exited
from kerngrad.frontend.expressions import condition
from kerngrad.frontend.intrinsics import RULES
from kerngrad.frontend.operators import all_of, negation, select
from kerngrad.frontend.promotion import cast, emit
from kerngrad.frontend.scope import (
    BROKEN,
    CONTINUED,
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
from kerngrad.frontend.templates import UNSET, common, fill, holes, settled_holes, spill, template_key
from kerngrad.frontend.terms import (
    ArrayRef,
    Batched,
    Counted,
    Scalar,
    Struct,
    Term,
    Unusable,
    Weak,
    describe,
    is_integer_literal,
    is_narrow,
    known,
    term_key,
    type_of,
)
from kerngrad.language import neighbours, types
from kerngrad.language.errors import CompileError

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

        def trip(counter: Scalar) -> tuple[Term, Defined]:
            before = s.defined
            _run_body(s, node, items.item(counter))
            return True, s.defined if (known(items.count) or 0) > 0 else before

        _emit_loop(s, node, items.count, trip)
    else:
        _unroll(s, node, items)
    _leave(s, node, outer)


@handles(ast.While)
def _while(s: Scope, node: ast.While) -> None:
    def trip(counter: Scalar) -> tuple[Term, Defined]:
        test = condition(s, node.test)
        tested = s.defined
        branch(s, test, lambda: _run_body(s, node), lambda: None, end(node.body[-1]))
        return test, None if test is True else tested

    outer, s.exits = s.exits, Exits()
    _emit_loop(s, node, cast(s.b, k.UNBOUNDED, types.i64), trip)
    _leave(s, node, outer)


def _run_body(s: Scope, node: Loop, item: Term = None) -> None:
    """One trip, at whose end the paths that took a `continue` meet the others."""
    s.exits.continued = None
    if isinstance(node, ast.For):
        assign(s, node.target, item)
        s.items.update(assigned_names([node.target]))
    s.execute(node.body)
    s.defined = meet(s.defined, s.exits.continued)
    if aside := s.take_aside(CONTINUED):
        branch(s, s.variables[SKIPPING], lambda: s.variables.update(aside), lambda: None, end(node.body[-1]))


RULES[neighbours.batched] = lambda s, *parts: Batched(*parts)


def _in_batches(s: Scope, node: ast.For, items: Batched) -> None:
    """Two loops, one inside the other, which `break` leaves together."""
    cursor, found = f"<cursor {start(node)}>", f"<found {start(node)}>"

    def call(function: Term, *arguments: Term) -> Term:
        return s.at(node.iter, lambda *_: s.call(function, [items.table, *arguments]))

    def item(counter: Scalar) -> tuple[Term, Defined]:
        before = s.defined
        term, s.variables[found] = call(items.take, s.variables[found])
        _run_body(s, node, term)
        return True, before

    def batch(counter: Scalar) -> tuple[Term, Defined]:
        before = s.defined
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
    assigned = assigned_names(node.body)
    states, previous = [dict(s.variables)], s.b.block.last_op
    for item in items:
        if s.defined is None:
            break

        def trip(item: Term = item) -> None:
            literals = [name for name in assigned if is_integer_literal(s.variables.get(name))]
            _run_body(s, node, item)
            s.variables[SKIPPING] = s.variables[STOPPING]
            for name in literals:  # as at the end of a trip of any other loop
                if is_narrow(type_of(s.variables.get(name))):
                    s.variables[name] = cast(s.b, s.variables[name], types.i32)

        unless_exited(s, trip, start(node))
        states.append(dict(s.variables))
    ties.settle_unrolled(s.b, states, previous)
    s.unrolling = outer


Templates = dict[str, Term]
"""That of each variable which the trips of a loop hand on. It is `Unusable` if its types have no join."""


def _emit_loop(s: Scope, node: Loop, count: Scalar, trip: Trip, own: str = "", inner: bool = False) -> None:
    """`own` is a hidden variable that lasts as long as the loop. An `inner` loop hands on its `break`."""
    b, before, defined = s.b, s.variables, s.defined
    assert defined is not None
    code = [node.target if isinstance(node, ast.For) else node.test, *node.body]
    # Writing to the elements of an array changes no variable.
    assigned = [
        n for n, rebound in assigned_names(code).items() if rebound or not isinstance(before.get(n), ArrayRef)
    ]
    live = {n: before[n] for n in before if n == own or (n in defined and s.is_needed(n, start(node)))}
    mentioned = {name.id for part in code for name in ast.walk(part) if isinstance(name, ast.Name)}
    key = node, own, *((name, term_key(term)) for name, term in live.items() if name in mentioned)
    templates = s.findings.loops.get(key) or {n: holes(live[n]) for n in (*assigned, own) if n in live}
    restore = s.mark()
    while True:
        block, failure = Block(arg_types=[count.value.type]), None
        kept = {n: x for n, x in before.items() if n not in templates and n not in assigned and n != RESULT}
        carried = {n: t for n, t in templates.items() if not isinstance(t, Unusable)}
        lost = {n: t for n, t in templates.items() if n not in carried}
        s.variables = kept | lost | {n: fill(t, _add_arguments(s, block, t)) for n, t in carried.items()}
        first, outer = dict(s.variables), s.carried
        s.defined, s.carried = defined.difference(lost), outer.union(carried)
        try:
            with b.inside(block):
                again, ended = trip(Scalar(count.dtype, block.args[0]))
                wider = templates | _after_trip(s, first, carried, live)
            unsettled = list(wider)
        except CompileError as error:
            # It may be the fault of a literal that has no type yet, above all of one that has met a byte.
            weak = [name for name in carried if isinstance(type_of(first[name]), Weak)]
            unsettled = [name for name in weak if is_narrow(type_of(s.variables.get(name)))] or list(carried)
            wider, failure = dict(templates), error
        wider |= {name: settled_holes(b, wider[name]) for name in unsettled}
        if [*map(template_key, wider.values())] == [*map(template_key, templates.values())]:
            break
        restore()
        templates = wider
    if failure:
        raise failure
    s.findings.loops[key] = templates
    s.carried, s.defined = outer, ended

    initial = [value for name, template in carried.items() for value in spill(b, template, before[name])]
    with b.inside(block):
        go = all_of(b, [again, negation(b, s.variables[STOPPING])])
        for name, template in _set_within(s, node, [n for n in assigned if n not in carried], inner).items():
            carried[name] = template
            initial += spill(b, template, UNSET)
            _add_arguments(s, block, template)
        last = (value for n, t in carried.items() for value in spill(b, t, s.variables.get(n, UNSET)))
        b.yield_([emit(b, go, types.bool_), *last])
    ties.settle_loop(b, block)
    results = iter(b.loop_op(count.value, initial, block))
    s.variables = kept | lost | {n: fill(t, results, chosen=True) for n, t in carried.items()}
    s.variables.pop(own, None)


def _add_arguments(s: Scope, block: Block, template: Term) -> Iterator[Value]:
    return iter([block.insert_arg(zero.type, len(block.args)) for zero in spill(s.b, template, UNSET)])


def _after_trip(s: Scope, first: Templates, carried: Templates, live: dict[str, Term]) -> Templates:
    """The templates that fit both what a trip started with and what it has left."""
    found = {}
    for name, term in live.items():
        last = s.variables.get(name, UNSET)
        if name in carried and last is not UNSET:
            if s.variables[STOPPING] is True and is_left_out(s, name, last, first[name], s.variables):
                del s.variables[name]  # No path goes on to another trip.
            elif isinstance(joined := common(s.b, first[name], last, variable=True), Unusable):
                found[name] = Unusable(
                    f"it is {describe(term)} before the loop and {describe(last)} after a trip"
                )
            else:
                found[name] = holes(joined)
        elif name not in carried and isinstance(first.get(name), Struct) and last is not first[name]:
            found[name] = holes(term)  # A method has changed it, which the syntax does not show.
    return found


def _set_within(s: Scope, node: Loop, assigned: Sequence[str], inner: bool) -> Templates:
    """The templates of the variables that no later trip reads, but that are needed after the loop."""
    visible, after = meet(s.defined, s.exits.broken) or frozenset(), end(node.body[-1])
    names = [n for n in assigned if (n in visible or node.orelse) and s.is_needed(n, after)]
    aside = [name for name in s.variables if name.startswith(BROKEN)]
    names += [*aside, RESULT, RETURNED, *[STOPPING] * bool(node.orelse or inner or aside)]
    terms = {name: s.variables[name] for name in names if name in s.variables}
    return {
        name: holes(term, keep_constants=isinstance(type_of(term), Weak))
        for name, term in terms.items()
        if not (name in RUNNING and term is False)
    }


def _leave(s: Scope, node: Loop, outer: Exits) -> None:
    """Clear the loop's flags, and run its `else` clause."""
    broken, s.exits = s.exits.broken, outer
    aside = s.take_aside(BROKEN)

    def stopped() -> None:
        s.defined = broken
        s.variables |= aside
        s.variables[SKIPPING] = s.variables[STOPPING] = s.variables[RETURNED]

    def ended() -> None:
        s.variables |= RUNNING
        s.execute(node.orelse)

    if node.orelse or (aside and s.defined is not None):
        branch(s, s.variables[STOPPING], stopped, ended, end(node))
    else:
        broken = meet(broken, s.defined)
        stopped()
