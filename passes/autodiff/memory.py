"""The derivatives of accesses to arrays.

Forward mode repeats each access on the array's tangents. In reverse mode, an array's shadow holds the
cotangents of its present contents:

    v = x[i]       ->   x'[i] += v'
    x[i] += v      ->   v' += x'[i]
    x[i] = v       ->   v' += x'[i];  x'[i] = 0     since what x[i] held before has no effect

In a race-free kernel no other thread reads an element that this one stores to, and `resolve-write-conflicts`
has left one writer for each, so that last pair needs no atomic. In a sequential kernel a store may be
`contested` instead. The adjoint's threads then run in reverse, and the first to come takes the cotangent.
"""

from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder


def activity(graph: ActivityGraph, op: k.AccessOp) -> None:
    """Link the values that an access writes to its array, and the array to the values that it reads."""
    # The value that a compare-and-swap expects is only compared.
    graph.link(op.values[-1:] if type(op) is k.AtomicOp else op.values, [graph.written(op.array)])
    graph.link([graph.start(op.array)], op.outputs)
    if op in graph.clobbered or op.EFFECTS.updates:
        graph.link([graph.written(op.array)], op.outputs)


def load_tangent(forward: TangentBuilder, op: k.LoadOp) -> None:
    if op.array in forward.tangent_arrays and any(map(forward.activity.is_active, op.outputs)):
        tangents = forward.b.load(forward.values[forward.tangent_arrays[op.array]], forward.new(op.indices))
        forward.tangents.update(zip(op.outputs, tangents, strict=True))


def store_tangent(forward: TangentBuilder, op: k.StoreOp) -> None:
    if op.array in forward.tangent_arrays:
        place = forward.new([forward.tangent_arrays[op.array], *op.indices])
        forward.b.make(k.StoreOp, [*place, *forward.dense(op.values)], (), op.attributes)


def update_tangent(forward: TangentBuilder, op: k.AccumulateOp | k.AtomicOp) -> None:
    """The tangent of a `+=` or an atomic add. Other atomics leave theirs to a `kernel.mark_winner`."""
    if op.array not in forward.tangent_arrays or (type(op) is k.AtomicOp and op.kind.data != "add"):
        return
    if any(value in forward.tangents for value in op.values):
        tangent_array, *indices = forward.new([forward.tangent_arrays[op.array], *op.indices])
        forward.b.accumulate(tangent_array, indices, forward.dense(op.values))


def load_adjoint(sweep: Sweep, op: k.LoadOp) -> OpPullback | None:
    sweep.repeat(op)
    if op.array not in sweep.shadows:
        return None

    def pullback(cotangents: Cotangents) -> None:
        b, shadow, indices = sweep.b, sweep.shadows[op.array], sweep.replay.new(op.indices)
        parts = [cotangents.known.get(result) for result in op.outputs]
        if None not in parts:
            b.accumulate(shadow, indices, cotangents.dense(op.outputs))
            return
        for full, part in zip(b.components(shadow, indices), parts, strict=True):
            if part is not None:
                b.accumulate(shadow, full, [part])

    return pullback


def write_adjoint(sweep: Sweep, op: k.AccessOp) -> OpPullback | None:
    """The adjoint of a store or an addition. Other atomics leave theirs to a `kernel.mark_winner`."""
    sweep.repeat(op)
    if op.array not in sweep.shadows or (type(op) is k.AtomicOp and op.kind.data != "add"):
        return None

    def pullback(cotangents: Cotangents) -> None:
        b, shadow, indices = sweep.b, sweep.shadows[op.array], sweep.replay.new(op.indices)
        zero = b.constant(0.0, op.values[0].type)
        if type(op) is k.StoreOp and op.contested:  # One op, since threads may be in lockstep.
            parts: Sequence[Value] = [
                b.atomic("exch", shadow, cell, zero) for cell in b.components(shadow, indices)
            ]
        else:
            parts = b.load(shadow, indices)
            if type(op) is k.StoreOp:
                b.store(shadow, indices, [zero] * len(parts))
        for value, part in zip(op.values, parts, strict=True):
            cotangents.add(value, part)

    return pullback
