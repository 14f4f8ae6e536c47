"""Runs the threads of a sequential adjoint from last to first."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body


@dataclass(frozen=True)
class ReverseThreads(ThreadPass):
    """Mirror the thread's index in a kernel that is `descending`, so that a device need only count up.

    %i = kernel.thread_id            %n = kernel.launch_dim
                               ->    %t = kernel.thread_id
                                     %i = %n - 1 - %t
    """

    name = "reverse-threads"

    def run(self, func: k.FuncOp) -> None:
        if func.attributes.pop("descending", None) is None:
            return
        b = fresh_body(func)
        _Mirror(b, {}).block(func.block, b.entry.args)
        set_body(func, b)


class _Mirror(Rebuilder):
    """Copies a body with each thread index counted from the end."""

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is not k.ThreadIdOp:
            return super().op(op)
        b, axis = self.b, op.integer("axis")
        return [(Expr(b, b.launch_dim(axis)) - 1 - Expr(b, b.thread_id(axis))).value]
