"""The derivatives of locals, which hold an adjoint's checkpoints. Only forward mode goes through them."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.tangents import TangentBuilder


def get_activity(graph: ActivityGraph, op: k.GetOp) -> None:
    graph.link([op.local], op.outputs)


def set_activity(graph: ActivityGraph, op: k.SetOp) -> None:
    graph.link([op.value], [op.local])


def local_tangent(forward: TangentBuilder, op: k.LocalOp) -> None:
    if _has_tangents(forward, op.output):
        (forward.tangents[op.output],) = forward.b.make(k.LocalOp, (), [op.output.type])


def get_tangent(forward: TangentBuilder, op: k.GetOp) -> None:
    if _has_tangents(forward, op.local):
        forward.tangents[op.output] = forward.b.get(forward.tangents[op.local], forward.values[op.slot])


def set_tangent(forward: TangentBuilder, op: k.SetOp) -> None:
    if _has_tangents(forward, op.local):
        forward.b.set(forward.tangents[op.local], forward.values[op.slot], *forward.dense([op.value]))


def _has_tangents(forward: TangentBuilder, local: Value) -> bool:
    return forward.activity.on_path(local) and is_float(k.slots(local).element)
