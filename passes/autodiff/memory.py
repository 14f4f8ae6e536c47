"""The adjoints of memory accesses. An array's shadow holds the cotangents of its present contents.

    v = x[i]       ->   x'[i] += v'
    x[i] += v      ->   v' += x'[i]
    x[i] = v       ->   v' += x'[i];  x'[i] = 0     since what x[i] held before has no effect

In a race-free kernel no other thread reads an element that this one stores to, and `resolve-write-conflicts`
has left one writer for each, so that last pair needs no atomic.
"""

from kerngrad.dialects import kernel as k
from kerngrad.passes.autodiff.sweep import Cotangents, Pullback, Sweep


def load(sweep: Sweep, op: k.LoadOp) -> Pullback | None:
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


def write(sweep: Sweep, op: k.AccessOp) -> Pullback | None:
    """For a store or an addition. Any other atomic leaves its derivative to a `kernel.mark_winner`."""
    sweep.repeat(op)
    if op.array not in sweep.shadows or (type(op) is k.AtomicOp and op.kind.data != "add"):
        return None

    def pullback(cotangents: Cotangents) -> None:
        b, shadow, indices = sweep.b, sweep.shadows[op.array], sweep.replay.new(op.indices)
        zero = b.constant(0.0, k.layout(shadow).element)
        parts = b.load(shadow, indices)
        if type(op) is k.StoreOp:
            b.store(shadow, indices, [zero] * len(parts))
        for value, part in zip(op.values, parts, strict=True):
            cotangents.add(value, part)

    return pullback
