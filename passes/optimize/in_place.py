"""Additions to elements that a thread has to itself, as loads and stores. It is part of `plan-accumulation`.

A loop that keeps adding to one f32 element would come to ignore its terms. If nothing in the loop looks at
the element, the terms are summed in registers and added after the loop (scalar promotion). Otherwise each
addition is compensated.
"""

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block, Operation

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.kernel import AccumulationPlan
from kerngrad.dialects.rewriting import dce, hoist, replace, rewrite
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.repeats import Nest, Repeats, most_trips
from kerngrad.passes.summation import BLOCK, Variable, ends_block, two_sum, valid_compensation
from kerngrad.protocol.sums import MOST_ROUNDINGS


def add_in_place(repeats: Repeats) -> None:
    """Replace each accumulation of the analysed kernel whose plan is "owned"."""
    func = repeats.accesses.func
    nests = {op: nest for op, nest in repeats.nests.items() if op.plan is AccumulationPlan.OWNED}
    promoted = {op: loops for op, nest in nests.items() if (loops := _unobserved(repeats.accesses, op, nest))}
    for op, loops in promoted.items():
        _promote(func, op, loops)
    if promoted:
        dce(func)
        repeats = Repeats(Accesses(func))
    compensations = _compensation_terms(repeats)

    def add(b: Builder, op: k.AccumulateOp) -> Sequence[Value] | None:
        if op.plan is not AccumulationPlan.OWNED or op.is_whole:
            return None
        pairs = zip(b.load(op.array, op.indices), op.values, strict=True)
        operands = [(Expr(b, old), Expr(b, term)) for old, term in pairs]
        if op in compensations:
            sums = [_compensated(*pair, each) for pair, each in zip(operands, compensations[op], strict=True)]
        else:
            sums = [old + term for old, term in operands]
        b.store(op.array, op.indices, [each.value for each in sums])
        return ()

    rewrite(func, {k.AccumulateOp: add})


def _unobserved(accesses: Accesses, op: k.AccessOp, nest: Nest) -> Sequence[k.LoopOp]:
    """The innermost loops around an addition that keep to its element, and touch that in no other way."""
    others = accesses.other_than(accesses.group[op.array], k.AccumulateOp)
    loops = () if op.relaxed else nest.loops[nest.depth :]
    while loops and others:
        inside = set(walk(loops[0].block))
        # Past a fence, another thread may read the element.
        if not any(each.EFFECTS.orders for each in inside) and all(
            accesses.never_meet(op, other, False) for other in others if other in inside
        ):
            break
        loops = loops[1:]
    return loops


def _promote(func: k.FuncOp, op: k.AccessOp, loops: Sequence[k.LoopOp]) -> None:
    """Sum an addition's terms by blocks while the loops run, and add them to the element afterwards."""
    b = _before(func, loops[0], op)
    partials, totals = ([Variable(b) for _ in op.values] for _ in range(2))

    def absorb(b: Builder) -> None:
        for partial, total in zip(partials, totals, strict=True):
            partial.set(total.absorb(partial.get(b)))

    b = _before(func, op, op)
    for partial, term in zip(partials, op.values, strict=True):
        partial.set(partial.get(b) + Expr(b, term))
    if most_trips(loops[-1]) > BLOCK:
        b = _before(func, loops[-1].block.last_op, op)
        b.if_(ends_block(b, loops[-1].block.args[0]), lambda: absorb(b))
    if len(loops) > 1:
        absorb(_before(func, loops[-1].next_op, op))

    b = _before(func, loops[0].next_op, op)
    sums = [total.get(b) + partial.get(b) for partial, total in zip(partials, totals, strict=True)]
    some = sums[0].ne(0.0)
    for each in sums[1:]:
        some |= each.ne(0.0)

    def commit() -> None:
        known = _from_outside(loops[0], op.indices)
        indices = [hoist(b, index, known) for index in op.indices]
        b.make(k.AccumulateOp, [op.array, *indices, *(each.value for each in sums)], (), op.attributes)

    b.if_(some.value, commit)  # If the addition never ran, its indices may be out of bounds.
    replace(op, ())


def _from_outside(loop: k.LoopOp, values: Sequence[Value]) -> dict[Value, Value]:
    """The values from before a loop from which `values` are computed, each mapped to itself."""
    found: dict[Value, Value] = {}
    pending, seen = list(values), set(values)
    while pending:
        if (op := producer(value := pending.pop())) is None or not loop.is_ancestor(op):
            found[value] = value
        else:
            pending += [operand for operand in op.inputs if operand not in seen]
            seen.update(op.inputs)
    return found


def _compensation_terms(repeats: Repeats) -> dict[Op, list[Variable]]:
    """For each addition that is to be compensated, a variable for the compensation term of each scalar.

    They last as long as its indices stay the same, and additions at the same indices share them.
    """
    func, found = repeats.accesses.func, {}
    shared: dict[object, list[Variable]] = {}
    for op, (loops, depth, revisiting) in repeats.nests.items():
        place = op.array, op.indices
        repeated = depth < len(loops) or repeats.sites[place] > (1 if revisiting else MOST_ROUNDINGS)
        if repeated and op.plan is AccumulationPlan.OWNED and not op.is_whole:
            if place not in shared:
                b = _before(func, (loops[depth - 1] if depth else func).block.first_op, op)
                shared[place] = [Variable(b) for _ in op.values]
            found[cast(Op, op)] = shared[place]
    return found


def _compensated(old: Expr, term: Expr, compensation: Variable) -> Expr:
    """`old + term` by one step of compensated summation, which updates `compensation`."""
    new, remaining = two_sum(old, term + valid_compensation(compensation.get(old.builder), old))
    compensation.set(remaining)
    return new


def _before(func: k.FuncOp, anchor: Operation | None, source: Op) -> Builder:
    """A builder that inserts before an op, with the location of another."""
    assert anchor is not None
    b = Builder(func.block, source.location)
    b.block, b.anchor = cast(Block, anchor.parent), anchor
    return b
