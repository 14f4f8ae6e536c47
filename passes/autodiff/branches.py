"""The derivatives of an `if`. Its adjoint takes the same branch again, and reverses only that one."""

from collections.abc import Sequence

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder


def tangent(forward: TangentBuilder, op: k.IfOp) -> Sequence[Value]:
    """Copy an `if`, with one more result for the tangent of each active result."""
    active = [n for n, result in enumerate(op.outputs) if forward.activity.is_active(result)]

    def side(block: Block) -> list[Value]:
        return [*forward.block(block), *forward.dense([k.yielded(block)[n] for n in active])]

    then, otherwise = op.blocks
    results = forward.b.if_(forward.values[op.condition], lambda: side(then), lambda: side(otherwise))
    return forward.split(op.outputs, active, results)


def adjoint(sweep: Sweep, op: k.IfOp) -> OpPullback | None:
    """Replay an `if`. Its pullback is an `if` that yields the updated cotangents of the free values."""
    if _is_only_yielded(op):  # Otherwise each `elif` would replay all that follow it.
        sweep.replay.values.update({result: sweep.b.constant(0, result.type) for result in op.outputs})
    else:
        sweep.repeat(op)
    if sweep.is_inactive(op):
        return None

    def pullback(outer: Cotangents) -> None:
        seeds = [outer.known.pop(result, None) for result in op.outputs]
        free = sweep.free_values(op)

        def reverse(block: Block) -> list[Value]:
            inner = sweep.cotangents({value: outer.known[value] for value in free if value in outer.known})
            sweep.block(block, (), seeds, inner)
            return inner.dense(free)

        then, otherwise = op.blocks
        condition = sweep.replay.values[op.condition]
        updated = sweep.b.if_(condition, lambda: reverse(then), lambda: reverse(otherwise))
        outer.known.update(zip(free, updated, strict=True))

    return pullback


def _is_only_yielded(op: k.IfOp) -> bool:
    """Whether an `if` ends a branch of another `if`, whose adjoint has no use for what the branch yields."""
    return type(op.next_op) is k.YieldOp and type(op.parent_op()) is k.IfOp
