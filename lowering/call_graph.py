"""What the passes of lowering ask about a kernel's functions and their calls."""

from collections.abc import Iterator
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk


def calls_of(function: k.FunctionOp) -> list[k.CallOp]:
    return [cast(k.CallOp, use.operation) for use in function.output.uses]


def reached(block: Block) -> Iterator[Op]:
    """The ops of a block, of its regions and of the functions that any of those call, each once."""
    pending, seen = [block], {block}
    while pending:
        for op in walk(pending.pop()):
            yield op
            if type(op) is k.CallOp and op.callee.block not in seen:
                seen.add(op.callee.block)
                pending.append(op.callee.block)


def captures(function: k.FunctionOp) -> list[Value]:
    """The free variables of a function: the values that its body uses but does not define."""
    defined, used = set[Value](function.block.args), dict[Value, None]()
    for op in walk(function.block):
        used.update((value, None) for value in op.inputs if value not in defined)
        defined.update(op.results)
        for region in op.regions:
            defined.update(region.block.args)
    return list(used)


def runners(op: Op) -> set[Op]:
    """The ops of the kernel's top-level block during which `op` may run, directly or by way of calls."""
    found, pending = set[Op](), [op]
    while pending:
        if (outer := k.outermost(pending.pop())) not in found:
            found.add(outer)
            pending += calls_of(outer) if type(outer) is k.FunctionOp else ()
    return {each for each in found if type(each) is not k.FunctionOp}
