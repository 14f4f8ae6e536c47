"""Expands `kernel.compare_and_store` into a critical section."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, integer_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import ThreadPass, rewrite
from kerngrad.dialects.types import i1, like


@dataclass(frozen=True)
class ExpandCompareAndStore(ThreadPass):
    """Make each `kernel.compare_and_store` a loop that tries the element's lock.

    The lock is taken and released within one trip, so that threads that run in lockstep cannot deadlock, and
    the kernel keeps its SIMD lanes. A thread gives up once the comparison fails, so that of many threads that
    meet at one element few wait. The loop is made this late so that no adjoint has to retrace its trips.

        kernel.compare_and_store %d[%j], %t, %y, %v, %locks

        ->  kernel.loop {
              %retry = kernel.if (the thread takes %locks[%j]) {
                kernel.if (%y[%j] is %v) { kernel.store %d[%j], %t }
                (release %locks[%j])
                kernel.yield %false
              } else {
                kernel.yield (%y[%j] is %v)
              }
              kernel.yield %retry
            }
    """

    name = "expand-compare-and-store"

    def run(self, func: k.FuncOp) -> None:
        rewrite(func, {k.CompareAndStoreOp: _expand})


def are_equal(x: Expr, y: Expr, compare: str) -> Expr:
    """Whether two floats have the same "bits", or are equal as "values"."""
    bits = like(x.type, "u")
    return x.bit_cast(bits).eq(y.bit_cast(bits)) if compare == "bits" else x.eq(y)


def _expand(b: Builder, op: k.CompareAndStoreOp) -> Sequence[Value]:
    free, taken = (b.constant(n, k.layout(op.locks).element) for n in (0, 1))

    def matches() -> Value:
        attributes = {"index_count": integer_attr(len(op.indices)), "relaxed": UnitAttr()}
        (current,) = b.make(k.LoadOp, [op.compared, *op.indices], [op.expected.type], attributes)
        return are_equal(Expr(b, current), Expr(b, op.expected), op.compare.data).value

    def critical_section() -> list[Value]:
        b.make(k.FenceOp)
        b.if_(matches(), lambda: b.store(op.array, op.indices, op.values))
        b.make(k.FenceOp)
        b.atomic("exch", op.locks, op.indices, free)
        return [b.constant(0, i1)]

    def attempt(counter: Value, carried: Sequence[Value]) -> Sequence[Value]:
        acquired = b.op(k.EqOp, b.atomic("exch", op.locks, op.indices, taken), free)
        return b.if_(acquired, critical_section, lambda: [matches()])

    b.loop(None, (), attempt)
    return ()
