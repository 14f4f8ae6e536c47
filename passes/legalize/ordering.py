"""Fences and pauses, for threads that synchronize through atomics."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, string_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rule, ThreadPass, rewrite
from kerngrad.dialects.types import info
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.ordering import Ordering, is_read, synchronizing

_TRIPS_PER_PAUSE = 16


@dataclass(frozen=True)
class OrderAtomics(ThreadPass):
    """Make the atomics that may guard other data order it, and the loops that wait let other threads run.

    A release gets a fence before it, and an acquire one after it (see `analysis/ordering.py`). Plain loads
    and stores of an integer that a loop waits on become atomics, as in `lock[0] = 0`. In a kernel that
    neither waits nor passes data between threads, as with a retry loop or a counter, atomics stay
    unordered.

        kernel.loop %n < %unbounded {             kernel.loop %n < %unbounded {
                                                    kernel.fence
          %old = kernel.atomic %lock[] ...          %old = kernel.atomic %lock[] ... {ordered}
                                            ->      kernel.fence
                                                    kernel.if %taken_for_16_trips { kernel.pause }
          kernel.yield %taken                       kernel.yield %taken
        }                                         }
    """

    name = "order-atomics"

    def run(self, func: k.FuncOp) -> None:
        if func.ordered or k.AtomicOp not in map(type, walk(func.block)):
            return
        accesses = Accesses(func)
        if not (found := synchronizing(accesses)):
            return
        loaded = {accesses.group[op.array] for op in found if type(op) is k.LoadOp}
        for op in found:
            if accesses.group[op.array] in loaded and type(op) is not k.AccumulateOp:
                op.attributes["relaxed"] = UnitAttr()
        ordering = Ordering(accesses, found)
        if not ordering.orders_anything():
            return
        plain: set[k.AccessOp] = {op for op in ordering.waits if type(op) is k.LoadOp}
        for op in ordering.waits:
            stores = accesses.of_kind(accesses.group[op.array], k.StoreOp)
            plain.update(each for each in stores if not accesses.never_meet(op, each, True))
        # An atomic on floats would be refused a derivative. The fences alone keep a load in its loop.
        plain = {op for op in plain if info(k.layout(op.array).element).kind in "iu" and not op.is_whole}
        for op in (*ordering.acquires, *ordering.releases, *plain):
            op.attributes["ordered"] = UnitAttr()
        loops = {loop.block.last_op for loop in ordering.waits.values()}

        def fence(b: Builder, op: k.AccessOp) -> Sequence[Value] | None:
            if not op.ordered:
                return None
            if op.EFFECTS.writes:
                b.make(k.FenceOp)
            results = _atomically(b, op) if op in plain else None
            if is_read(op):
                b.anchor = op.next_op
                b.make(k.FenceOp)
            return results

        def pause(b: Builder, end: Op) -> None:
            if end in loops:
                assert end.parent is not None
                due = (Expr(b, end.parent.args[0]) & _TRIPS_PER_PAUSE - 1).eq(_TRIPS_PER_PAUSE - 1)
                b.if_((due & Expr(b, end.inputs[0])).value, lambda: b.make(k.PauseOp))

        rules: dict[type[Op], Rule] = dict.fromkeys([k.LoadOp, k.StoreOp, k.AccumulateOp, k.AtomicOp], fence)
        rewrite(func, {**rules, k.YieldOp: pause})


def _atomically(b: Builder, op: k.AccessOp) -> list[Value]:
    """A store as an exchange, or a load as an `or` with zero."""
    element, results = k.layout(op.array).element, list[Value]()
    values = op.values or [b.constant(0, element)] * len(op.outputs)
    for indices, value in zip(b.components(op.array, op.indices), values, strict=True):
        own = {"kind": string_attr("exch" if op.values else "or"), "index_count": integer_attr(len(indices))}
        results += b.make(k.AtomicOp, [op.array, *indices, value], [element], op.attributes | own)
    return results[: len(op.outputs)]
