"""What the passes of lowering ask about a kernel's functions and their calls."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk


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
            pending += outer.calls if type(outer) is k.FunctionOp else ()
    return {each for each in found if type(each) is not k.FunctionOp}
