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
    Given `roots`, it marks from those and not from the effects. All calls of a function share its body, so an
    argument that one of them needs is live in all that are.
    """
    pending: list[Op | Value] = [*k.yielded(func.block)]
    merged: dict[Value, tuple[Value, ...]] = {}
    calls: dict[object, list[k.CallOp]] = {}
    for op in walk(func.block):
        if type(op) is k.CallOp:
            calls.setdefault(op.callee, []).append(op)
        elif op.regions:
            for sources, targets in merges(op):
                merged.update(dict.fromkeys(targets, sources + targets))
        elif op.EFFECTS.writes and type(op) is not k.YieldOp and op.side_effects():
            pending.append(op)
    if roots is not None:
        pending = [*roots]
    uncalled = dict(calls)
    for root in pending if calls else ():  # What is needed in a function, every call of it may compute.
        inner = root if isinstance(root, Op) else producer(root) or cast(Op, root.owner.parent_op())
        pending += uncalled.pop(inner if inner in calls else k.function_around(inner), ())
    found: set[Op | Value] = {func}
    while pending:
        node = pending.pop()
        if node in found:
            continue
        found.add(node)
        if type(node) is OpResult or type(node) is BlockArgument:
            pending.append(owner := producer(node) or cast(Op, node.owner.parent_op()))
            if type(owner) is k.CallOp:
                pending.append(k.yielded(owner.callee.block)[node.index])
            elif type(node) is BlockArgument and owner in calls:
                pending += [call.arguments[node.index] for call in calls[owner] if call in found]
            pending += merged.get(node, ())
            continue
        op = cast(Op, node)
        pending.append(cast(Op, op.parent_op()))
        if type(op) is k.CallOp:
            pairs = zip(op.arguments, op.callee.block.args, strict=True)
            pending += [op.inputs[0], *(argument for argument, parameter in pairs if parameter in found)]
            continue
        skipped = values_only and type(op) is k.RecordedOp
        pending += controls(op) if op.regions else op.inputs[skipped:]
        if type(op) is k.LocalOp:
            users = (cast(Op, use.operation) for use in op.output.uses)
            pending += [user for user in users if user.written(op.outputs)]
    return found
