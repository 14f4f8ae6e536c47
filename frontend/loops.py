"""Loops. One over a tuple, a small vector or a `kg.static(...)` is unrolled; any other is a `kernel.loop`.

A loop-carried variable has the join of its types before the loop and after a trip. That is found by
fixed-point iteration: the body is evaluated again until no type changes.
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
from kerngrad.frontend.names import assigned_names
from kerngrad.frontend.operators import all_of, negation, select
from kerngrad.frontend.places import items_of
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
    Unreachable,
    handles,
    meet,
)
from kerngrad.frontend.source import end, start
from kerngrad.frontend.statements import assign
from kerngrad.frontend.terms import (
    ArrayRef,
    ChunkedIterator,
    CountedIterator,
    Record,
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
from kerngrad.frontend.treedefs import (
    UNSET,
    children_of,
    concretize_treedef,
    flatten,
    join_terms,
    local_arrays_in,
    treedef_key,
    treedef_of,
    unflatten,
)
from kerngrad.language import neighbours, types
from kerngrad.language.errors import CompileError

Loop = ast.For | ast.While
Trip = Callable[[Scalar], tuple[Term, Defined]]
"""Emits a loop's body. Gives whether the loop goes on, barring an exit, and what is defined if it ends."""


@handles(ast.For)
def _for(s: Scope, node: ast.For) -> None:
    items = s.evaluate(node.iter)
    if not isinstance(items, ChunkedIterator):
        items = s.at(node.iter, lambda *_: sequences.iterable(s, items))
    outer, s.exits = s.exits, Exits()
    if isinstance(items, ChunkedIterator):
        _emit_chunked_loop(s, node, items)
    elif isinstance(items, CountedIterator) and items.may_unroll:
        restore = s.mark()
        try:
            _emit_counted_loops(s, node, items)
        except CompileError:  # The body may need a constant index, as it has with a small vector.
            restore()
            _unroll(s, node, items_of(s, items))
    elif isinstance(items, CountedIterator):
        _emit_counted_loops(s, node, items)
    else:
        _unroll(s, node, items)
    _leave(s, node, outer)


def _emit_counted_loops(
    s: Scope, node: ast.For, items: CountedIterator, outer: tuple[Term, ...] = ()
) -> None:
    """Emit a `for` as one loop, or for a product as a nest. `outer` are the items of the loops around it."""
    own = items.factors[len(outer)] if items.factors else items

    def trip(counter: Scalar) -> tuple[Term, Defined]:
        before, found = s.defined, (*outer, own.item(counter))
        if len(found) < len(items.factors):
            _emit_counted_loops(s, node, items, found)
        else:
            _run_body(s, node, found if items.factors else found[0])
        return True, s.defined if (known(own.count) or 0) > 0 else before

    _emit_loop(s, node, own.count, trip, own=f"<level {len(outer)}>" if outer else "", inner=bool(outer))


@handles(ast.While)
def _while(s: Scope, node: ast.While) -> None:
    def trip(counter: Scalar) -> tuple[Term, Defined]:
        try:
            test = condition(s, node.test)
        except Unreachable:
            return False, None
        tested = s.defined
        branch(s, test, lambda: _run_body(s, node), lambda: None, end(node.body[-1]))
        return test, None if test is True else tested

    outer, s.exits = s.exits, Exits()
    _emit_loop(s, node, cast(s.b, k.UNBOUNDED, types.i64), trip)
    _leave(s, node, outer)


def _run_body(s: Scope, node: Loop, item: Term = None) -> None:
    """Emit one trip of a loop. At its end, the paths that took a `continue` merge with the others."""
    s.exits.continued = None
    if isinstance(node, ast.For):
        assign(s, node.target, item)
        s.items.update(assigned_names([node.target]))
    s.execute(node.body)
    s.defined = meet(s.defined, s.exits.continued)
    if stashed := s.pop_stashed(CONTINUED):
        branch(
            s, s.variables[SKIPPING], lambda: s.variables.update(stashed), lambda: None, end(node.body[-1])
        )


RULES[neighbours.chunked_iterator] = lambda s, *parts: ChunkedIterator(*parts)


def _emit_chunked_loop(s: Scope, node: ast.For, items: ChunkedIterator) -> None:
    """Emit a `for` over a `ChunkedIterator` as two nested loops, which `break` leaves together."""
    cursor, found = f"<cursor {start(node)}>", f"<found {start(node)}>"

    def call(function: Term, *arguments: Term) -> Term:
        return s.at(node.iter, lambda *_: s.call(function, [items.table, *arguments]))

    def item(counter: Scalar) -> tuple[Term, Defined]:
        before = s.defined
        term, s.variables[found] = call(items.next_item, s.variables[found])
        _run_body(s, node, term)
        return True, before

    def next_chunk(counter: Scalar) -> tuple[Term, Defined]:
        before = s.defined
        count, s.variables[found], s.variables[cursor], more = call(
            items.next_chunk, items.search, s.variables[cursor]
        )
        _emit_loop(s, node, count, item, own=found, inner=True)
        return more, before

    s.variables[cursor] = items.cursor
    trips = select(s.b, items.more, cast(s.b, k.UNBOUNDED, types.i64), 0)
    _emit_loop(s, node, trips, next_chunk, own=cursor)


def _unroll(s: Scope, node: ast.For, items: Sequence[Term]) -> None:
    """Emit a copy of the loop's body for each item."""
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
    ties.break_ties_in_unrolled_loop(s.b, states, previous)
    s.unrolling = outer


Treedefs = dict[str, Term]
"""The treedef of each loop-carried variable. It is `Unusable` if the variable's types have no join."""


def _emit_loop(s: Scope, node: Loop, count: Scalar, trip: Trip, own: str = "", inner: bool = False) -> None:
    """Emit a `kernel.loop` of at most `count` trips, with the variables that it carries.

    `own` names a hidden variable that lasts as long as the loop. A `break` in an `inner` loop also leaves the
    loop around it.
    """
    b, before, defined = s.b, s.variables, s.defined
    assert defined is not None
    code = [node.target if isinstance(node, ast.For) else node.test, *node.body]
    # Writing to the elements of an array changes no variable.
    assigned = [
        n for n, rebound in assigned_names(code).items() if rebound or not isinstance(before.get(n), ArrayRef)
    ]
    live = {n: before[n] for n in before if n == own or (n in defined and s.is_needed(n, start(node)))}
    mentioned = {name.id for part in code for name in ast.walk(part) if isinstance(name, ast.Name)}
    mentioned |= {*s.cells.values()}
    key = node, own, *((name, term_key(term)) for name, term in live.items() if name in mentioned)
    treedefs = s.inferred.loops.get(key) or {n: treedef_of(live[n]) for n in (*assigned, own) if n in live}
    restore, local_arrays = s.mark(), b.local_arrays
    while True:
        block, failure = Block(arg_types=[count.value.type]), None
        kept = {n: x for n, x in before.items() if n not in treedefs and n not in assigned and n != RESULT}
        carried = {n: t for n, t in treedefs.items() if not isinstance(t, Unusable)}
        lost = {n: t for n, t in treedefs.items() if n not in carried}
        s.variables = kept | lost | {n: unflatten(t, _add_arguments(s, block, t)) for n, t in carried.items()}
        first, outer = dict(s.variables), s.carried
        s.defined, s.carried = defined.difference(lost), outer.union(carried)
        try:
            with b.inside(block):
                again, ended = trip(Scalar(count.dtype, block.args[0]))
                wider = treedefs | _after_trip(s, first, carried, live, local_arrays)
            to_concretize = list(wider)
        except CompileError as error:
            # A weak variable may have caused the error, above all one that met a byte. Retry it concretized.
            weak = [name for name in carried if isinstance(type_of(first[name]), Weak)]
            to_concretize = [name for name in weak if is_narrow(type_of(s.variables.get(name)))] or list(
                carried
            )
            wider, failure = dict(treedefs), error
        wider |= {name: concretize_treedef(b, wider[name]) for name in to_concretize}
        if [*map(treedef_key, wider.values())] == [*map(treedef_key, treedefs.values())]:
            break
        restore()
        treedefs = wider
    if failure:
        raise failure
    s.inferred.loops[key] = treedefs
    s.carried, s.defined = outer, ended

    initial = [value for name, treedef in carried.items() for value in flatten(b, treedef, before[name])]
    with b.inside(block):
        go = all_of(b, [again, negation(b, s.variables[STOPPING])])
        for name, treedef in _set_within(s, node, [n for n in assigned if n not in carried], inner).items():
            carried[name] = treedef
            initial += flatten(b, treedef, UNSET)
            _add_arguments(s, block, treedef)
        last = (value for n, t in carried.items() for value in flatten(b, t, s.variables.get(n, UNSET)))
        b.yield_([emit(b, go, types.bool_), *last])
    ties.break_ties_in_loop(b, block)
    results = iter(b.loop_op(count.value, initial, block))
    s.variables = kept | lost | {n: unflatten(t, results, chosen=True) for n, t in carried.items()}
    s.variables.pop(own, None)


def _add_arguments(s: Scope, block: Block, treedef: Term) -> Iterator[Value]:
    """Give a loop's block an argument for each scalar of `treedef`."""
    return iter([block.insert_arg(zero.type, len(block.args)) for zero in flatten(s.b, treedef, UNSET)])


def _unusable_part(term: Term) -> Unusable | None:
    parts = map(_unusable_part, children_of(term) or ())
    return term if isinstance(term, Unusable) else next(filter(None, parts), None)


def _after_trip(
    s: Scope, first: Treedefs, carried: Treedefs, live: dict[str, Term], local_arrays: int
) -> Treedefs:
    """The treedefs that fit the variables both at the start of a trip and at its end.

    So many `local_arrays` were made before the loop. Any other is made anew, in the same place, by each trip.
    """
    found = {}
    for name, term in live.items():
        last = s.variables.get(name, UNSET)
        if name in carried and last is not UNSET:
            if s.variables[STOPPING] is True and is_left_out(s, name, last, first[name], s.variables):
                del s.variables[name]  # No path goes on to another trip.
            elif any(local_arrays_in(last, local_arrays)):
                raise s.b.error(
                    f"`{name}` keeps an array for the next trip of this loop, which makes that array anew",
                    "Make both arrays before the loop, and swap them in it, as in `old, new = new, old`.",
                )
            elif isinstance(joined := join_terms(s.b, first[name], last, variable=True), Unusable):
                found[name] = _unusable_part(last) or Unusable(
                    f"it is {describe(term)} before the loop and {describe(last)} after a trip"
                )
            else:
                found[name] = treedef_of(joined)
        elif (
            name not in carried
            and _may_change_unseen(s, name, first.get(name, UNSET))
            and last is not first[name]
        ):
            found[name] = last if isinstance(last, Unusable) else treedef_of(term)
    return found


def _may_change_unseen(s: Scope, name: str, term: Term) -> bool:
    """Whether a method or a nested function may change a variable, which a loop's syntax does not show."""
    is_shared = name in s.cells.values() and term is not UNSET and not isinstance(term, Unusable)
    return is_shared or isinstance(term, Struct | Record) or type(term) is tuple


def _set_within(s: Scope, node: Loop, assigned: Sequence[str], inner: bool) -> Treedefs:
    """The treedefs of the variables that no later trip reads, but that are live after the loop."""
    visible, after = meet(s.defined, s.exits.broken) or frozenset(), end(node.body[-1])
    names = [n for n in assigned if (n in visible or node.orelse) and s.is_needed(n, after)]
    stashed = [name for name in s.variables if name.startswith(BROKEN)]
    names += [*stashed, RESULT, RETURNED, *[STOPPING] * bool(node.orelse or inner or stashed)]
    terms = {name: s.variables[name] for name in names if name in s.variables}
    return {
        name: treedef_of(term, keep_constants=isinstance(type_of(term), Weak))
        for name, term in terms.items()
        if not (name in RUNNING and term is False)
    }


def _leave(s: Scope, node: Loop, outer: Exits) -> None:
    """Clear the loop's flags, and run its `else` clause."""
    broken, s.exits = s.exits.broken, outer
    stashed = s.pop_stashed(BROKEN)

    def stopped() -> None:
        s.defined = broken
        s.variables |= stashed
        s.variables[SKIPPING] = s.variables[STOPPING] = s.variables[RETURNED]

    def ended() -> None:
        s.variables |= RUNNING
        s.execute(node.orelse)

    if node.orelse or (stashed and s.defined is not None):
        branch(s, s.variables[STOPPING], stopped, ended, end(node))
    else:
        broken = meet(broken, s.defined)
        stopped()
