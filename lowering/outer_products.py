"""`machine.add_outer` as plain loops, for threads that cannot sum their outer products together."""

from collections.abc import Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import rewrite
from kerngrad.dialects.tensor import loop_nest
from kerngrad.dialects.types import f64, i64
from kerngrad.passes.analysis.uniformity import varying


def expand_outer_products(func: k.FuncOp, keep_shared: bool = False) -> None:
    """Replace each `machine.add_outer`. With `keep_shared`, those stay whose address is uniform."""
    if machine.AddOuterOp not in map(type, walk(func.block)):
        return
    varies = varying(func)

    def expand(b: Builder, op: machine.AddOuterOp) -> Sequence[Value] | None:
        is_shared = op.address not in varies and varies.issuperset([op.rows, op.columns])
        return None if keep_shared and is_shared else add_entries(b, *op.inputs)

    rewrite(func, {machine.AddOuterOp: expand})


def add_entries(b: Builder, address: Value, rows: Value, columns: Value) -> Sequence[Value]:
    """Add an outer product one entry at a time."""
    width = k.slots(columns).size

    def add(indices: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
        row, column = (Expr(b, index).convert(i64) for index in indices)
        term = b.convert(b.op(k.MulOp, *map(b.get, (rows, columns), indices)), f64)
        b.make(machine.AddToOp, [(Expr(b, address) + (row * width + column) * 8).value, term])
        return nothing

    return loop_nest(b, (k.slots(rows).size, width), (), add)
