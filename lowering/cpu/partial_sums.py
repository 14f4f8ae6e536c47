"""Deterministic reductions: each chunk leaves its totals in a table, and the last to end sums them in order.

The launch supplies the table, zeroed, and gets it back so. It has a count of the chunks that have ended, and
from `PARTIAL_SUMS_OFFSET` on a row of f64 for each chunk.
"""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects.builtin import IntegerAttr, ModuleOp

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Value, integer_attr, string_attr
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import f64, i32, i64
from kerngrad.protocol.code import PARTIAL_SUMS_OFFSET

_COUNT = "kernel.partial_sums"


def combine(func: k.FuncOp, table: Expr, number: Expr, chunks: Expr, own: Sequence[Value]) -> Sequence[Value]:
    """Store one chunk's totals. It gives the sums over all chunks if no other remains, and else zeros."""
    b, zeros = table.builder, [table.builder.constant(0, f64)] * len(own)
    cast(ModuleOp, func.parent_op()).attributes[_COUNT] = integer_attr(len(own))

    def row(chunk: Expr) -> Value:
        return (table + PARTIAL_SUMS_OFFSET + chunk * (8 * len(own))).value

    def add_row(chunk: Value, sums: Sequence[Value]) -> list[Value]:
        address = row(Expr(b, chunk).convert(i64))
        terms = b.make(machine.LoadOp, [address], [f64] * len(own))
        b.make(machine.StoreOp, [address, *zeros])
        return [b.op(k.AddOp, *pair) for pair in zip(sums, terms, strict=True)]

    def add_rows() -> Sequence[Value]:
        b.make(k.FenceOp)
        b.make(machine.StoreOp, [table.value, b.constant(0, i64)])
        return b.for_(chunks.convert(i32).value, zeros, add_row)

    b.make(machine.StoreOp, [row(number), *own])
    b.make(k.FenceOp)
    (ended,) = b.make(
        machine.AtomicOp, [table.value, b.constant(1, i64)], [i64], {"kind": string_attr("add")}
    )
    return b.if_(Expr(b, ended).eq(chunks - 1).value, add_rows, lambda: zeros)


def count(module: ModuleOp) -> int:
    """How many totals each chunk of a lowered kernel leaves in the table."""
    return cast(IntegerAttr, module.attributes[_COUNT]).value.data if _COUNT in module.attributes else 0
