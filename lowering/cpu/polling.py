"""Polling, which lets a running kernel be stopped by Ctrl-C or by another worker's exception."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.interfaces import (
    MAPPED,
    ON_CPU,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, replace
from kerngrad.dialects.types import i32, i64, info, local_type
from kerngrad.lowering.cpu.workers import Host, exit_with_failure

_FUEL = 1 << 18
"""The ops between two polls. Were each a cache miss in every lane, they would take under a second."""
_CROWDED = 256
"""The bytes of vectors that a loop must carry for its polls to be moved out of it."""


@dataclass(frozen=True)
class PollHost(KernelPass):
    """Make a worker's loops ask the host, now and then, whether to stop.

    It takes what `map-to-workers` gives. Each trip of a loop burns a unit of fuel for each of its ops, and
    when none is left the worker calls the host, which runs Python's signal handlers. A short loop of
    constant length is paid for by the one around it, and a loop that `delegates` leaves it to those inside.
    A loop that keeps many sums in registers is strip-mined, so that the call stands outside it.

        kernel.loop %i < %n {         kernel.loop %i < %n {
          ...                    ->     %left = kernel.sub %fuel, %cost
        }                               kernel.if %empty { machine.callback ... }
                                        ...
    """

    name = "poll-host"
    STAGES: ClassVar[Stages] = ON_CPU & MAPPED

    def run(self, func: k.FuncOp) -> None:
        types = [argument.type for argument in func.block.args]
        if len(func.body.blocks) > 1 or types != [i64] * 4:
            raise self.refuse(func, "it takes a worker with loops and ifs, as map-to-workers gives")
        _Poller(func).instrument(func.block)


class _Poller:
    """Adds the fuel to a worker, and the code that burns it."""

    def __init__(self, func: k.FuncOp) -> None:
        self.b = b = Builder(func.block, func.location)
        b.anchor = func.block.first_op
        (self.fuel,) = b.make(k.LocalOp, (), [local_type(i64, 1)])
        b.set(self.fuel, b.constant(0, i32), b.constant(_FUEL, i64))
        self.host = Host(b)
        self.calls: dict[Op, int] = {}
        """For each function, the ops that its callers pay for."""

    def instrument(self, block: Block) -> int:
        """Make a block's loops burn fuel, and give how many ops of one run of it they do not account for."""
        unpaid = 0
        for op in ops(block):
            unpaid += 1
            if op.regions:
                unpaid += self.pay_for(op, sum(self.instrument(region.block) for region in op.regions))
            elif type(op) is k.CallOp:
                unpaid += self.calls[op.callee]
        return unpaid

    def pay_for(self, op: Op, inner: int) -> int:
        """Have an op burn fuel for the `inner` ops of its regions, or else give what its parent owes."""
        if type(op) is k.FunctionOp:
            if inner >= _FUEL:
                self.burn(op, inner)
            self.calls[op] = inner * (inner < _FUEL)
            return 0
        if type(op) is not k.LoopOp:
            return inner
        count = k.constant_value(op.count)
        if count is not None and 0 <= count * inner < _FUEL:
            return inner * int(count)
        if _is_worth_strips(op):
            length = 1 << max(_FUEL // inner, 1).bit_length() - 1
            self.strip_mine(op, length, inner)
        elif "delegates" not in op.attributes:
            self.burn(op, inner)
        return 0

    def strip_mine(self, loop: k.LoopOp, length: int, cost: int) -> None:
        """Put a loop inside another, which runs `length` of its trips at a time and pays for those."""
        b, counter, (count, *initial) = Builder(self.b.entry, loop.location), loop.block.args[0], loop.inputs
        b.block, b.anchor = cast(Block, loop.parent), loop
        uses = list(counter.uses)

        def strip(number: Value, carried: Sequence[Value]) -> list[Value]:
            start = Expr(b, number) * length
            trips = (Expr(b, count) - start).apply(k.MinOp, length)
            self._spend(b, trips.apply(k.MaxOp, 0).convert(i64) * min(cost, 2 * _FUEL))
            body = loop.body.detach_block(loop.block)
            inner = Builder(b.entry, loop.location)
            inner.block, inner.anchor = body, body.first_op
            whole = inner.op(k.AddOp, counter, start.value)
            for use in uses:
                use.operation.operands[use.index] = whole
            return [(Expr(b, count) - start > length).value, *b.loop_op(trips.value, carried, body)]

        replace(loop, b.loop(b.constant(info(count.type).bounds[1], count.type), initial, strip))

    def burn(self, owner: k.LoopOp | k.FunctionOp, cost: int) -> None:
        """Start each run of a body by spending `cost` units of fuel, and poll the host when none is left."""
        with self.b.inside(owner.block):
            self.b.anchor, self.b.location = owner.block.first_op, owner.location
            self._spend(self.b, min(cost, 2 * _FUEL))

    def _spend(self, b: Builder, cost: Expr | int) -> None:
        fuel, slot = self.fuel, b.constant(0, i32)

        def refuel() -> None:
            b.set(fuel, slot, b.constant(_FUEL, i64))
            b.if_(self.host.call(b, -1, b.constant(0, i64)), lambda: exit_with_failure(b))

        left = Expr(b, b.get(fuel, slot)) - cost
        b.set(fuel, slot, left.value)
        b.if_((left < 0).value, refuel)


def _is_worth_strips(loop: k.LoopOp) -> bool:
    """Whether an innermost loop fills the registers, some of which a call in it would keep on the stack."""
    carried = sum(info(value.type).lanes * info(value.type).size for value in loop.outputs)
    runs_to_its_end = k.constant_value(k.yielded(loop.block)[0]) == 1
    return (
        carried >= _CROWDED and runs_to_its_end and not any(type(op) is k.LoopOp for op in walk(loop.block))
    )
