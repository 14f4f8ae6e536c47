"""Static branch prediction, from which LLVM lays out blocks and places spills."""

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import ops
from kerngrad.passes.analysis.cost import period


def expected_condition(op: k.IfOp) -> bool | None:
    """What the condition of an `if` almost always is, or None if that is not known.

    A side is cold if it calls the host or ends in a failure. The first side is also cold if the condition is
    a `kernel.unlikely`, or holds in only one of many trips of a loop.
    """
    then, otherwise = op.blocks
    cold_then, cold_else = op.is_unlikely or period(op) > 1 or _is_cold(then), _is_cold(otherwise)
    return None if cold_then == cold_else else cold_else


def _is_cold(block: Block) -> bool:
    """Whether a block calls the host or ends in a failure."""
    body = ops(block)
    if any(type(op) is machine.CallbackOp for op in body):
        return True
    last = body[-2:][0]  # before the yield
    if type(last) is machine.ExitOp:
        return bool(last.inputs and k.constant_value(last.inputs[0]))
    return type(last) is machine.AbandonOp
