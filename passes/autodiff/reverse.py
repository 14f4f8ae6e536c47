"""Reverse mode as a pass."""

from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.rewriting import ThreadPass, fresh_body, set_body
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.autodiff.conflicts import conflicting
from kerngrad.passes.autodiff.registry import REGISTRY, unsupported
from kerngrad.passes.autodiff.sweep import Replay, Sweep
from kerngrad.passes.verify.differentiable import verify_differentiable
from kerngrad.protocol.code import Role

_FEW_LOOPS = 4
"""Up to this many loops each get `stack_bytes` for checkpoints. More loops share that total."""


@dataclass(frozen=True)
class AutodiffReverse(ThreadPass):
    """Replace a kernel by its adjoint.

    The adjoint takes the kernel's arguments, with the memory that the launch started with, and
    then a shadow for each array between an `active` one and a `seeded` one. It turns the cotangents
    that the shadows hold from those after the launch into those before it, and writes nothing else.

        %v = kernel.load %x[%i]           %v = kernel.load %x[%i]
        %s = kernel.sin %v          ->    %d = kernel.load %y_shadow[%i]
        kernel.accumulate %y[%i], %s      %c = kernel.cos %v
                                          %e = kernel.scale %d, %c
                                          kernel.accumulate %x_shadow[%i], %e
    """

    name = "autodiff-reverse"

    stack_bytes: int = 8192
    """The memory that a thread may spend on the checkpoints of one loop. Many loops get less."""

    def run(self, func: k.FuncOp) -> None:
        activity = Activity(func)
        verify_differentiable(func, activity)
        for write in conflicting(activity):
            raise self.refuse(write, "threads may collide here: run resolve-write-conflicts first")
        for op, reason in unsupported(func, activity, REGISTRY.no_adjoint):
            raise self.refuse(op, reason)
        if func.sequential and any(map(_has_a_winner, walk(func.block))):
            func.attributes["descending"] = UnitAttr()
        carriers = sum(type(op) is k.LoopOp and bool(op.outputs) for op in walk(func.block))
        for op in differentiate(func, activity, self.stack_bytes * _FEW_LOOPS // max(carriers, _FEW_LOOPS)):
            raise self.refuse(
                op, "this value cannot be recomputed: run plan-residuals and load-residuals first"
            )


def _has_a_winner(op: Op) -> bool:
    """Whether an op's adjoint gives an element's cotangent to the first thread that asks for it."""
    return isinstance(op, k.MarkWinnerOp | k.CompareAndStoreOp) or "contested" in op.attributes


def differentiate(func: k.FuncOp, activity: Activity, stack_bytes: int = 0) -> list[Op]:
    """Replace the body of `func` by its adjoint, and give the ops that it needs but cannot replay."""
    shadows = {
        array: func.add_array(array.type, k.Extra(Role.SHADOW, position))
        for position, array in enumerate(func.arrays)
        if activity.needs_shadow(array)
    }
    b = fresh_body(func)
    arguments: dict[Value, Value] = dict(zip(func.block.args, b.entry.args, strict=True))
    replay = Replay(b, {}, activity.clobbered)
    new_shadows = {array: arguments[shadow] for array, shadow in shadows.items()}
    sweep = Sweep(replay, activity, new_shadows, REGISTRY.adjoint, stack_bytes)
    sweep.block(func.block, b.entry.args, (), sweep.cotangents())
    set_body(func, b)
    needed = live(func) if replay.placeholders else set()
    return list(dict.fromkeys(op for placeholder, op in replay.placeholders.items() if placeholder in needed))
