"""Spares a `min` or a `max` its atomic where it would change nothing, as it mostly would."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import ThreadPass, copy_op, rewrite
from kerngrad.dialects.types import is_float


@dataclass(frozen=True)
class TestBeforeAtomics(ThreadPass):
    """Load the element of an atomic `min` or `max` first, and skip the atomic if that is better already.

    The load then stands for it. Lanes load together, and leave the cache line with the cores that share it.
    Nothing changes in a kernel that relies on the order of its atomics.

                                                             %seen = kernel.load %x[%i]
        %old = kernel.atomic %x[%i], %v {kind = "min"}  ->   %old = kernel.if %seen < %v { %seen }
                                                             else { kernel.atomic %x[%i], %v {kind = "min"} }
    """

    name = "test-before-atomics"

    def run(self, func: k.FuncOp) -> None:
        body = list(walk(func.block))
        is_ordered = func.sequential or any(op.EFFECTS.orders or type(op) is k.PauseOp for op in body)
        if not is_ordered and any(type(op) is k.AtomicOp for op in body):
            rewrite(func, {k.AtomicOp: _tested})


def _tested(b: Builder, op: k.AtomicOp) -> Sequence[Value] | None:
    if op.kind.data not in ("min", "max"):
        return None
    seen, value = Expr(b, *b.load(op.array, op.indices)), Expr(b, op.values[0])
    low, high = (seen, value) if op.kind.data == "min" else (value, seen)
    # One zero may replace the other.
    stays = (low < high) | (low.eq(high) & value.ne(0.0)) if is_float(value.type) else low <= high
    return b.if_((~stays).value, lambda: copy_op(b, op, op.inputs), lambda: [seen.value])
