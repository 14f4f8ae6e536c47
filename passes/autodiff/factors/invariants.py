"""Derivatives for the code that differentiation has made from a decomposition's vectors.

A tangent or a cotangent uses them in any way at all, but its final results do not depend on how they were
chosen. So for each turn, forward mode gives the change of such a result, which is the numerator over the gap.
Forward mode again, along the values, gives the quotient's limit, by l'Hopital's rule.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import i1, i32, is_float
from kerngrad.passes.analysis.graph import merges
from kerngrad.passes.autodiff import tensors
from kerngrad.passes.autodiff.elementwise import carriers
from kerngrad.passes.autodiff.factors.frame import Estimate, Frame, builder_at, contents, data_uses
from kerngrad.passes.autodiff.factors.slices import Slice


class Dependents(NamedTuple):
    """What is computed from the vectors that have no derivative of their own."""

    values: set[Value]
    exits: list[tuple[Op, int]]
    """The operands that must not depend on the choice of vectors: at marks, and where the block is left."""
    completed: bool
    """Whether an earlier order has already given derivatives to some of these values."""


def dependents(frame: Frame) -> Dependents:
    """Follow the uses of a decomposition's vectors forward, as far as the exits."""
    pending = frame.slopes()
    found, exits, completed = set(pending), [], False
    while pending:
        value = pending.pop()
        for use in data_uses(value):
            user, results = cast(Op, use.operation), list[Value]()
            leaves = type(user) is k.YieldOp and user.parent is frame.op.parent
            if frame.owns(user) and type(user) is k.CompleteOp:
                completed = True
            elif frame.owns(user) or leaves or type(user) is k.GradientOp or user.written(user.inputs):
                exits.append((user, use.index))
            elif type(user) is k.YieldOp or user.regions:
                owner = user if user.regions else cast(Op, user.parent_op())
                results += merges(owner)[use.index - (type(owner) is k.LoopOp)][1]
            elif value in _carriers(user):
                results += user.outputs
            pending += [result for result in results if is_float(result.type) and result not in found]
            found.update(results)
    return Dependents(found, exits, completed)


def _carriers(op: Op) -> Sequence[Value]:
    if isinstance(op, k.ElementwiseOp):
        return carriers(op)
    if type(op) in tensors.OPS:
        return tensors.carriers(op)
    return op.arguments if type(op) is k.CustomOp else op.inputs[: type(op) is k.SingularOp]


def complete_exits(frame: Frame, exits: Sequence[tuple[Op, int]]) -> bool:
    """Give derivatives to the operands in `exits`. If a slice cannot be repeated, give none and say False."""
    marks = set[Op]()
    for user, index in exits:
        if not frame.owns(user):
            marked = builder_at(frame.func, user).op(k.InvariantOp, frame.name, user.inputs[index])
            user.operands[index], user = marked, cast(Op, marked.owner)
        marks.add(user)
    blocks = dict.fromkeys(cast(Block, user.parent) for user, _ in exits)
    groups = [group for block in blocks for group in _gather(block, marks)]
    for group in groups:
        vectors, b = frame.slopes(), builder_at(frame.func, group[0])
        if Slice(frame, group[0], vectors, [op.rhs for op in group], b, turning=True).gaps():
            return False
    for group in groups:
        _complete(frame, group)
    return True


def _gather(block: Block, marks: set[Op]) -> list[list[k.InvariantOp]]:
    """Sink marks, with all that must follow them, into groups whose operands come before their first mark.

    One slice then serves a whole group.
    """
    groups, sunk, results, ordered = [], list[Op](), set[Value](), False
    for op in ops(block):
        inner = list(contents(op))
        has_effects = any(not each.EFFECTS.pure and not each.regions for each in inner)
        follows = (ordered and has_effects) or any(not results.isdisjoint(each.inputs) for each in inner)
        if sunk and (op is block.last_op or (op in marks and follows)):
            for each in sunk:
                block.insert_op_before(block.detach_op(each), op)
            groups.append([cast(k.InvariantOp, each) for each in sunk if each in marks])
            sunk, results, ordered, follows = [], set(), False, False
        if op in marks or follows:
            sunk.append(op)
            results.update(op.outputs)
            ordered |= has_effects
    return groups


def _complete(frame: Frame, marks: Sequence[k.InvariantOp]) -> None:
    """Add the share of each turn to some values, in a loop over the turns that keeps the code small."""
    b, values = builder_at(frame.func, marks[0]), [op.rhs for op in marks]
    with b.inside(Block(arg_types=[i32, *(value.type for value in values)])) as body:
        b.yield_([b.constant(1, i1), *body.args[1:]])
    zeros = [b.constant(0.0, value.type) for value in values]
    sums, end = b.loop_op(frame.count(b), zeros, body), cast(Op, body.last_op)
    with b.inside(body):
        b.anchor, counter = end, Expr(b, body.args[0])
        turn, seeds, widening = frame.choose(counter)
        numerators = Slice(frame, end, list(seeds), values, b, turning=True).tangents(seeds)
        wanted = [*numerators, *Slice(frame, end, list(widening), numerators, b).probes()]
        rounded = [*widening, *seeds, *seeds.values()]
        between = Slice(frame, end, rounded, wanted, b)
        estimates = [
            Estimate(Expr(b, value), Expr(b, limit), abs(Expr(b, limit)), Expr(b, error))
            for value, limit, error in zip(
                wanted, between.tangents(widening), between.errors(rounded), strict=True
            )
        ]
        following = [
            Expr(b, carried) + frame.turned(turn, numerator, probe)
            for carried, numerator, probe in zip(
                body.args[1:], estimates, estimates[len(values) :], strict=False
            )
        ]
        end.operands = [end.inputs[0], *(each.value for each in following)]
    for op, share in zip(marks, sums, strict=True):
        b.anchor = op
        frame.complete(op, Expr(b, op.rhs) + Expr(b, share))
