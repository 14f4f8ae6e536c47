"""Demotes the atomics on elements that no other thread can touch to plain loads and stores."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.interfaces import EffectKind
from kerngrad.dialects.rewriting import ThreadPass, rewrite
from kerngrad.dialects.types import f32, is_float, like
from kerngrad.passes.analysis.accesses import Accesses, loop_depth

_COMBINE: dict[str, type[k.ElementwiseOp]] = {
    "add": k.AddOp,
    "min": k.MinOp,
    "max": k.MaxOp,
    "and": k.AndOp,
    "or": k.OrOp,
    "xor": k.XorOp,
}


@dataclass(frozen=True)
class DemoteAtomics(ThreadPass):
    """Turn an atomic on a thread's own element into a load and a store.

    Its old value then no longer depends on other threads, so it has a derivative. In a loop, an addition of
    f32 becomes a load and an accumulation, which stays accurate however often it runs.

                                                          %old = kernel.load %x[%i]
        %old = kernel.atomic %x[%i], %v {kind = "max"} -> %new = kernel.max %old, %v
                                                          kernel.store %x[%i], %new
    """

    name = "demote-atomics"

    def run(self, func: k.FuncOp) -> None:
        accesses = Accesses(func)
        owned: set[Op] = set()
        for group in list(accesses.by_group):
            atomics = accesses.of_kind(group, k.AtomicOp)
            if atomics and accesses.are_owned(accesses.with_effect(group, EffectKind.UPDATE)):
                owned.update(atomics)
        rewrite(func, {k.AtomicOp: lambda b, op: demote(b, op) if op in owned else None})


def demote(b: Builder, op: k.AtomicOp) -> Sequence[Value]:
    """Emit an atomic as a load and then a store or an accumulation, and give the old value."""
    old = Expr(b, b.load(op.array, op.indices)[0])
    marks = {name: each for name, each in op.attributes.items() if name != "kind"}
    if op.kind.data == "add" and old.type is f32 and loop_depth(op):
        b.make(k.AccumulateOp, op.inputs, (), marks)
    else:
        b.make(k.StoreOp, [op.array, *op.indices, updated(op.kind.data, old, op.values).value], (), marks)
    return [old.value]


def updated(kind: str, old: Expr, values: Sequence[Value]) -> Expr:
    """What an atomic with these operands leaves in an element that holds `old`."""
    b = old.builder
    new = Expr(b, values[-1])
    if kind == "cas":
        bits = like(old.type, "u")
        new = where(old.bit_cast(bits).eq(Expr(b, values[0]).bit_cast(bits)), new, old)
    elif kind in ("min", "max") and is_float(old.type):
        new = where(old.apply(k.IsNanOp), new, old.apply(_COMBINE[kind], new))  # as the instruction does
    elif kind != "exch":
        new = old.apply(_COMBINE[kind], new)
    return new
