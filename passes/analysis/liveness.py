"""Liveness for dead code elimination (DCE): which ops and values a kernel's effects depend on."""

from collections.abc import Iterable
from typing import cast

from xdsl.ir import BlockArgument, OpResult

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.passes.analysis.graph import controls, merges


def live(
    func: k.FuncOp, values_only: bool = False, roots: Iterable[Op | Value] | None = None
) -> set[Op | Value]:
    """The ops and values of a kernel that DCE must keep.

    It marks from the effects backward, so a value that only feeds itself around a loop is dead,
    and so is a local that is written and never read. With `values_only`, so is what serves only a derivative.
    Given `roots`, it marks from those and not from the effects.
    """
    pending: list[Op | Value] = [*k.yielded(func.block)]
    merged: dict[Value, tuple[Value, ...]] = {}
    for op in walk(func.block):
        if op.regions:
            for sources, targets in merges(op):
                merged.update(dict.fromkeys(targets, sources + targets))
        elif op.EFFECTS.writes and type(op) is not k.YieldOp and op.side_effects():
            pending.append(op)
    if roots is not None:
        pending = [*roots]
    found: set[Op | Value] = {func}
    while pending:
        node = pending.pop()
        if node in found:
            continue
        found.add(node)
        if type(node) is OpResult or type(node) is BlockArgument:
            pending.append(producer(node) or cast(Op, node.owner.parent_op()))
            pending += merged.get(node, ())
            continue
        op = cast(Op, node)
        pending.append(cast(Op, op.parent_op()))
        skipped = values_only and type(op) is k.RecordedOp
        pending += controls(op) if op.regions else op.inputs[skipped:]
        if type(op) is k.LocalOp:
            users = (cast(Op, use.operation) for use in op.output.uses)
            pending += [user for user in users if user.written(op.outputs)]
    return found
