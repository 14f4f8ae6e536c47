"""The inliner."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body


@dataclass(frozen=True)
class Inline(ThreadPass):
    """Replace calls by the bodies of their functions.

    %y = kernel.call %square, %x    ->    %y = kernel.mul %x, %x
    """

    name = "inline"

    def run(self, func: k.FuncOp) -> None:
        if any(type(op) is k.FunctionOp for op in ops(func.block)):
            inliner = _Inliner(fresh_body(func), {})
            set_body(func, inliner.b, inliner.block(func.block, inliner.b.entry.args))


class _Inliner(Rebuilder):
    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.FunctionOp:
            return op.outputs
        if type(op) is k.CallOp:
            return self.block(op.callee.block, self.new(op.arguments))
        return super().op(op)
