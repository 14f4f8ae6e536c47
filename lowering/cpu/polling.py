"""Polling, which lets a running kernel be stopped by Ctrl-C or by another worker's exception."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.interfaces import (
    MAPPED,
    ON_CPU,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import i32, i64, local_type
from kerngrad.lowering.cpu.workers import call_host, exit_with_failure

_FUEL = 1 << 18
"""The ops between two polls. Were each a cache miss in every lane, they would take under a second."""


@dataclass(frozen=True)
class PollHost(KernelPass):
    """Make a worker's loops ask the host, now and then, whether to stop.

    It takes what `map-to-workers` gives. Each trip of a loop burns a unit of fuel for each of its ops, and
    when none is left the worker calls the host, which runs Python's signal handlers. A short loop of
    constant length is paid for by the one around it.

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
        b = Builder(func.block, func.location)
        b.anchor = func.block.first_op
        (fuel,) = b.make(k.LocalOp, (), [local_type(i64, 1)])
        b.set(fuel, b.constant(0, i32), b.constant(_FUEL, i64))
        _instrument(b, fuel, func.block, {})


def _instrument(b: Builder, fuel: Value, block: Block, calls: dict[Op, int]) -> int:
    """Make the block's loops burn fuel, and give how many ops of one run of it they do not account for.

    `calls` has that number for each function, which its callers pay.
    """
    unpaid = 0
    for op in ops(block):
        inner = sum(_instrument(b, fuel, region.block, calls) for region in op.regions)
        if type(op) is k.FunctionOp:
            if inner >= _FUEL:
                _burn(b, fuel, op, inner)
            calls[op], inner = inner * (inner < _FUEL), 0
        elif type(op) is k.CallOp:
            inner = calls[op.callee]
        elif type(op) is k.LoopOp:
            count = k.constant_value(op.count)
            if count is not None and 0 <= count * inner < _FUEL:
                inner *= int(count)
            else:
                _burn(b, fuel, op, inner)
                inner = 0
        unpaid += 1 + inner
    return unpaid


def _burn(b: Builder, fuel: Value, owner: k.LoopOp | k.FunctionOp, cost: int) -> None:
    """Start each run of a body by spending `cost` units of fuel, and poll the host when none is left."""
    slot = b.constant(0, i32)

    def refuel() -> None:
        b.set(fuel, slot, b.constant(_FUEL, i64))
        b.if_(call_host(b, -1, b.constant(0, i64)), lambda: exit_with_failure(b))

    with b.inside(owner.block):
        b.anchor, b.location = owner.block.first_op, owner.location
        left = Expr(b, b.get(fuel, slot)) - min(cost, 2 * _FUEL)
        b.set(fuel, slot, left.value)
        b.if_((left < 0).value, refuel)
