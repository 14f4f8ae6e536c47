"""Waterfall loops, which make a value uniform that neighbouring threads mostly share."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, hoist, set_body
from kerngrad.dialects.types import i1, like
from kerngrad.passes.analysis.quotients import shared_quotients


@dataclass(frozen=True)
class FormWaterfall(ThreadPass):
    """Run the body once for each value that the lanes have of a quotient such as `j // 16`.

    In the body that value is uniform, so what it selects is loaded once and not gathered, and what is added
    there is summed over the lanes first. Usually all lanes agree, and the loop makes one trip.

        %t = kernel.floordiv %j, %size         kernel.loop {
        %c = kernel.load %colours[%t]    ->      %u = kernel.common_bound %t
                                                 kernel.if %t == %u { %c = kernel.load %colours[%u] ... }
                                                 kernel.yield %t != %u
    """

    name = "form-waterfall"

    span: int = 0
    """How many neighbours are expected to agree, which bounds the SIMD width. With 0, nothing changes."""

    def run(self, func: k.FuncOp) -> None:
        if not self.span:
            return
        if self.span < 0 or self.span.bit_count() != 1:
            raise self.refuse(func, "the span must be a power of two")
        if func.sequential:
            raise self.refuse(func, "it would change the order of a sequential kernel's threads")
        if not (quotients := shared_quotients(func)):
            return
        b = fresh_body(func)
        known: dict[Value, Value] = dict(zip(func.block.args, b.entry.args, strict=True))
        keys = {op: Expr(b, hoist(b, op.output, known)) for op in quotients}

        def trip(counter: Value, nothing: Sequence[Value]) -> list[Value]:
            body, is_turn = _Body(b, {}), Expr(b, b.constant(1, i1))
            body.uniform = {}
            for op, key in keys.items():
                own = key.convert(like(key.type, "u"))
                (chosen,) = b.make(k.CommonBoundOp, [where(is_turn, own, 0).value], [own.type])
                is_turn &= own.eq(Expr(b, chosen))
                body.uniform[op] = b.convert(chosen, key.type)
            b.if_(is_turn.value, lambda: body.block(func.block, b.entry.args))
            return [(~is_turn).value]

        b.loop(None, (), trip)
        set_body(func, b)
        func.attributes["most_lanes"] = integer_attr(self.span)


class _Body(Rebuilder):
    """Copies a kernel's body with the `uniform` value of each quotient."""

    uniform: dict[Op, Value]

    def op(self, op: Op) -> Sequence[Value]:
        return [self.uniform[op]] if op in self.uniform else super().op(op)
