"""The derivatives of a call. Each is a call too, of a function that all calls of the same activity share.

    %y = kernel.call %f, %x    ->    %y, %dy = kernel.call %f_tangent, %x, %dx        in forward mode
                                     %dx = kernel.call %f_adjoint, %x, %dy            in reverse mode

An adjoint function replays its own body, as the adjoint of a branch does, so a call saves nothing.
"""

from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder

Positions = tuple[int, ...]


def function_tangent(forward: TangentBuilder, op: k.FunctionOp) -> Sequence[Value]:
    """Skip a function. Its calls ask for the versions that they need."""
    return op.outputs


def tangent(forward: TangentBuilder, op: k.CallOp) -> Sequence[Value]:
    """Call a version of the function that takes the tangents at hand, and gives those that follow."""
    inside, pairs = forward.activity.inside(op), zip(op.arguments, op.callee.block.args, strict=True)
    taken = tuple(n for n, (x, own) in enumerate(pairs) if x in forward.tangents and inside.is_active(own))
    key = type(forward), inside, taken
    if key not in forward.versions:
        forward.versions[key] = _tangent_function(forward, op.callee, inside, taken)
    function, given = forward.versions[key]
    arguments = [*forward.new(op.arguments), *(forward.tangents[op.arguments[n]] for n in taken)]
    return forward.split(op.outputs, given, forward.b.call(function, arguments))


def _tangent_function(
    forward: TangentBuilder, callee: k.FunctionOp, inside: ActivityGraph, taken: Positions
) -> tuple[Value, Positions]:
    """A function that also takes tangents for some arguments, and the results whose tangents it appends."""
    block, given = callee.block, list[int]()
    moving, results = [block.args[n] for n in taken], k.yielded(block)

    def body(arguments: Sequence[Value]) -> list[Value]:
        outer, count = (forward.activity, forward.tangents), len(block.args)
        forward.activity, forward.tangents = inside, dict(zip(moving, arguments[count:], strict=True))
        values = forward.block(block, arguments[:count])
        given.extend(n for n, result in enumerate(results) if result in forward.tangents)
        values += forward.dense([results[n] for n in given])
        forward.activity, forward.tangents = outer
        return values

    return forward.function(callee, [*block.args, *moving], body, "_tangent"), tuple(given)


def adjoint(sweep: Sweep, op: k.CallOp) -> OpPullback | None:
    """Replay a call. Its pullback calls the function's adjoint on the cotangents at hand."""
    sweep.repeat(op)
    if sweep.is_inactive(op):
        return None

    def pullback(outer: Cotangents) -> None:
        seeds = {n: outer.known.pop(result) for n, result in enumerate(op.outputs) if result in outer.known}
        replay, inside = sweep.replay, sweep.activity.inside(op)
        key = type(replay), sweep.rules[k.LoopOp], inside, *seeds
        if key not in replay.versions:
            replay.versions[key] = _adjoint_function(sweep, op.callee, inside, tuple(seeds))
        function, given = replay.versions[key]
        shares = sweep.b.call(function, [*replay.new(op.arguments), *seeds.values()])
        for n, share in zip(given, shares, strict=True):
            outer.add(op.arguments[n], share)

    return pullback


def _adjoint_function(
    sweep: Sweep, callee: k.FunctionOp, inside: ActivityGraph, seeded: Positions
) -> tuple[Value, Positions]:
    """A function that also takes cotangents for some results, and the arguments whose cotangents it gives."""
    block, given = callee.block, list[int]()
    results, count = k.yielded(block), len(block.args)

    def body(arguments: Sequence[Value]) -> list[Value]:
        inner, seeds = sweep.within(inside), dict(zip(seeded, arguments[count:], strict=True))
        cotangents = inner.cotangents()
        inner.block(block, arguments[:count], list(map(seeds.get, range(len(results)))), cotangents)
        given.extend(n for n, argument in enumerate(block.args) if argument in cotangents.known)
        return cotangents.dense([block.args[n] for n in given])

    like = [*block.args, *(results[n] for n in seeded)]
    return sweep.replay.function(callee, like, body, "_adjoint"), tuple(given)
