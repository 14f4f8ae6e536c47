"""Polling, which lets a running kernel be stopped by Ctrl-C or by another worker's exception."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, ops
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.interfaces import (
    MAPPED,
    ON_CPU,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import i32, i64, local_type
from kerngrad.lowering.cpu.workers import Host, exit_with_failure

_FUEL = 1 << 18
"""The ops between two polls. Were each a cache miss in every lane, they would take under a second."""


@dataclass(frozen=True)
class PollHost(KernelPass):
    """Make a worker's loops ask the host, now and then, whether to stop.

    It takes what `map-to-workers` gives. Each trip of a loop burns a unit of fuel for each of its ops, and
    when none is left the worker calls the host, which runs Python's signal handlers. A short loop of
    constant length is paid for by the one around it, and a loop that `delegates` leaves it to those inside.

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
        if "delegates" not in op.attributes:
            self.burn(op, inner)
        return 0

    def burn(self, owner: k.LoopOp | k.FunctionOp, cost: int) -> None:
        """Start each run of a body by spending `cost` units of fuel, and poll the host when none is left."""
        b, fuel, slot = self.b, self.fuel, self.b.constant(0, i32)

        def refuel() -> None:
            b.set(fuel, slot, b.constant(_FUEL, i64))
            b.if_(self.host.call(b, -1, b.constant(0, i64)), lambda: exit_with_failure(b))

        with b.inside(owner.block):
            b.anchor, b.location = owner.block.first_op, owner.location
            left = Expr(b, b.get(fuel, slot)) - min(cost, 2 * _FUEL)
            b.set(fuel, slot, left.value)
            b.if_((left < 0).value, refuel)
