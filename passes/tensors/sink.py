"""Rematerialization of large loads at their uses."""

from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.rewriting import ThreadPass, dce
from kerngrad.dialects.types import shape_of
from kerngrad.passes.analysis.accesses import Accesses


@dataclass(frozen=True)
class SinkLoads(ThreadPass):
    """Give each use of a tensor from a read-only array a load of its own, right before it.

    Such a load costs nothing, since `lower-tensors` reads the array in place. In the adjoint, each use then
    adds straight to the array's shadow. Otherwise every thread would sum a whole matrix of cotangents first.

        %w = kernel.load %weights[%zero]          kernel.loop %k < %n (%h = %x) {
        kernel.loop %k < %n (%h = %x) {     ->      %w = kernel.load %weights[%zero]
          %y = tensor.matmul %w, %h                 %y = tensor.matmul %w, %h
    """

    name = "sink-loads"

    def run(self, func: k.FuncOp) -> None:
        loads = [op for op in walk(func.block) if type(op) is k.LoadOp and shape_of(op.outputs[0].type)]
        if not loads:
            return
        accesses = Accesses(func)
        views = {op.output for op in loads if not accesses.writes(accesses.group[op.array])}
        users = []
        for op in walk(func.block):
            if type(op) in (t.ExtractOp, k.ConvertOp) and op.inputs[0] in views and shape_of(op.output.type):
                views.add(op.output)
            elif not views.isdisjoint(op.inputs):
                users.append(op)
        for user in users:
            user.operands = [_copy(x, user) if x in views else x for x in user.inputs]
        dce(func)


def _copy(view: Value, anchor: Op) -> Value:
    """Copy a load, and the parts and conversions that lead from it to `view`, to before `anchor`."""
    source = producer(view)
    assert source is not None and anchor.parent is not None
    first = source.inputs[0]
    copy = source.clone({first: first if type(source) is k.LoadOp else _copy(first, anchor)})
    anchor.parent.insert_op_before(copy, anchor)
    return copy.output
