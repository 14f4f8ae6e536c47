"""The registry of derivatives: for each op of the kernel dialect, its activity, tangent and adjoint.

Each of the three is a rule, or None if no derivative passes through the op. A tangent or an adjoint may also
be `Unsupported`. An op that is not registered at all is refused if a derivative may reach it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, walk
from kerngrad.passes.analysis.activity_graph import ActivityGraph, ActivityRule
from kerngrad.passes.autodiff import (
    branches,
    calls,
    custom,
    elementwise,
    local_slots,
    loops,
    memory,
    singular,
    tensors,
    winners,
)
from kerngrad.passes.autodiff.rules import RULES
from kerngrad.passes.autodiff.sweep import AdjointRule, Sweep
from kerngrad.passes.autodiff.tangents import TangentRule


class Unsupported(NamedTuple):
    """Says that a mode refuses an op, always or only `when` a condition holds. Otherwise it is a constant."""

    reason: str
    when: Callable[[ActivityGraph, Any], bool] = lambda activity, op: True


class Registry:
    """The rules and the refusals of all ops, in one table for each engine that looks them up."""

    def __init__(self) -> None:
        self.activity: dict[type[Op], ActivityRule] = {}
        """The activity rule of each op. Unlike the other tables, this has every registered op."""
        self.tangent: dict[type[Op], TangentRule] = {}
        self.adjoint: dict[type[Op], AdjointRule] = {}
        self.no_tangent: dict[type[Op], Unsupported] = {}
        self.no_adjoint: dict[type[Op], Unsupported] = {}

    def define(
        self,
        *ops: type[Op],
        activity: ActivityRule | None,
        tangent: TangentRule | Unsupported | None,
        adjoint: AdjointRule | Unsupported | None,
    ) -> None:
        """Register some ops. If derivatives flow through them, each mode needs a rule or a refusal."""
        if activity and not (tangent and adjoint):
            raise ValueError(f"a mode would drop the derivative of {ops[0].name}")
        for op in ops:
            if op in self.activity:
                raise ValueError(f"{op.name} is registered twice")
            self.activity[op] = activity or _no_flow
            if isinstance(tangent, Unsupported):
                self.no_tangent[op] = tangent
            elif tangent:
                self.tangent[op] = tangent
            if isinstance(adjoint, Unsupported):
                self.no_adjoint[op] = adjoint
            elif adjoint:
                self.adjoint[op] = adjoint

    def define_constant(self, *ops: type[Op]) -> None:
        """Register ops through which no derivative passes."""
        self.define(*ops, activity=None, tangent=None, adjoint=None)


def unsupported(
    func: k.FuncOp, activity: ActivityGraph, refusals: Mapping[type[Op], Unsupported]
) -> Iterator[tuple[Op, str]]:
    """The ops of a kernel that one mode's `refusals` apply to, each with the reason."""
    for op in walk(func.block):
        if (refusal := refusals.get(type(op))) and refusal.when(activity, op):
            yield op, refusal.reason


def _no_flow(graph: ActivityGraph, op: Op) -> None:
    pass


def _through_regions(graph: ActivityGraph, op: Op) -> None:
    graph.link_merges(op)


def _from_matrix(graph: ActivityGraph, op: k.FactorsOp) -> None:
    graph.link(op.matrix, op.outputs)


def _is_active(activity: ActivityGraph, op: Op) -> bool:
    return any(map(activity.is_active, op.outputs))


def _is_undifferentiated(activity: ActivityGraph, op: k.FactorsOp) -> bool:
    return not op.differentiated and _is_active(activity, op)


REGISTRY = Registry()
_define, _constant = REGISTRY.define, REGISTRY.define_constant

# Arithmetic. An integer has no derivative, but activity follows the bits of a float through it.
_define(
    *RULES,
    *(k.AndOp, k.OrOp, k.XorOp, k.NotOp, k.ShlOp, k.ShrOp),
    activity=elementwise.activity,
    tangent=elementwise.tangent,
    adjoint=elementwise.adjoint,
)
_constant(k.ConstantOp, k.EqOp, k.NeOp, k.LtOp, k.LeOp, k.InRangeOp, k.UnlikelyOp)
_constant(k.IsNanOp, k.IsInfOp, k.IsFiniteOp, k.SignbitOp)

# Tensors
_define(*tensors.OPS, activity=tensors.activity, tangent=tensors.tangent, adjoint=tensors.adjoint)
_constant(t.EmptyOp, t.LocateOp)

# Control flow. What a block yields is linked by the op around it.
_define(k.IfOp, activity=_through_regions, tangent=branches.tangent, adjoint=branches.adjoint)
_define(k.LoopOp, activity=_through_regions, tangent=loops.tangent, adjoint=loops.adjoint)
_define(k.CallOp, activity=ActivityGraph.link_call, tangent=calls.tangent, adjoint=calls.adjoint)
_define(k.FunctionOp, activity=None, tangent=calls.function_tangent, adjoint=None)
_constant(k.FuncOp, k.YieldOp)

# The launch and the host. An adjoint needs no fence, since `verify-differentiable` refuses what one guards.
_constant(k.ThreadIdOp, k.LaunchDimOp, k.CommonBoundOp, k.CheckOp, k.PrintOp, k.FenceOp, k.PauseOp)
_constant(k.PrefetchOp)
_define(
    k.RandomOp,
    activity=None,
    tangent=None,
    adjoint=Unsupported("a random number cannot be replayed: run expand-random first"),
)

# Arrays
_constant(k.DimOp, k.IsActiveOp, k.AddressOp, k.ScratchOp)
_define(k.LoadOp, activity=memory.activity, tangent=memory.load_tangent, adjoint=memory.load_adjoint)
_define(k.StoreOp, activity=memory.activity, tangent=memory.store_tangent, adjoint=memory.write_adjoint)
_define(
    k.AccumulateOp,
    k.AtomicOp,
    activity=memory.activity,
    tangent=memory.update_tangent,
    adjoint=memory.write_adjoint,
)
_define(k.MarkWinnerOp, activity=memory.activity, tangent=winners.tangent, adjoint=winners.adjoint)
_define(
    k.CompareAndStoreOp,
    activity=memory.activity,
    tangent=Unsupported("the tangent of an atomic has no tangent of its own"),
    adjoint=winners.adjoint,
)

# Locals. A derivative that is set in one matters only if it is read again, so reverse mode refuses that.
_define(k.LocalOp, activity=None, tangent=local_slots.local_tangent, adjoint=None)
_define(k.SetOp, activity=local_slots.set_activity, tangent=local_slots.set_tangent, adjoint=Sweep.repeat)
_define(
    k.GetOp,
    activity=local_slots.get_activity,
    tangent=local_slots.get_tangent,
    adjoint=Unsupported("the locals of an adjoint cannot be reversed again", _is_active),
)

# Ops that guide differentiation
_constant(k.CustomBeginOp)
_define(k.CustomOp, activity=custom.activity, tangent=custom.tangent, adjoint=custom.adjoint)
_define(k.SingularOp, activity=singular.activity, tangent=singular.tangent, adjoint=singular.adjoint)
_define(
    k.FactorsOp,
    activity=_from_matrix,
    tangent=Unsupported(
        "these factors have no tangents yet: run differentiate-factors first", _is_undifferentiated
    ),
    adjoint=Unsupported(
        "these factors have no adjoint yet: run differentiate-factors first", _is_undifferentiated
    ),
)
_define(
    k.GradBeginOp,
    k.GradientOp,
    activity=None,
    tangent=Unsupported("a gradient has no tangent yet: run expand-gradients first"),
    adjoint=Unsupported("a gradient has no adjoint yet: run expand-gradients first"),
)
