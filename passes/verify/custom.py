"""What differentiation asks of a call that has a custom rule, and of the rule."""

from collections.abc import Hashable, Iterable, Sequence
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import is_float
from kerngrad.language.errors import Frame, GradientError
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.analysis.graph import merges
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.autodiff.linear import dependents, derivatives


def verify_call(op: k.CustomOp, activity: ActivityGraph, kinds: Sequence[str]) -> None:
    """Refuse a call with an active result unless it has a valid rule that the mode can use.

    `kinds` are the kinds of rule that the mode can use, the best first.
    """
    kind = next((kind for kind in kinds if kind in op.attributes), None)
    if kind is None or (rule := op.rule(kind)) is None:
        if op.refusal:
            message, _, hint = op.refusal.data.partition("\n")
            raise GradientError(message, activity.frames(op), hint)
        raise GradientError(
            "a derivative passes through this call, but the function has no rule for this mode",
            activity.frames(op),
            "Give it one with defjvp, which serves both modes.",
        )
    _verify_covered(op, activity)
    _verify_reads(op, rule, activity)
    if kind == "jvp":
        _verify_linear(rule, derivatives(op, rule))


def nonlinear_vjp(func: k.FuncOp) -> Sequence[Frame]:
    """Where a vjp rule is not linear in its cotangents, though its function has a jvp rule, or nothing."""
    for op in walk(func.block):
        if type(op) is k.CustomOp and op.rule("jvp") and (rule := op.rule("vjp")):
            try:
                _verify_linear(rule, derivatives(op, rule))
            except GradientError as error:
                return error.frames
    return ()


def _verify_covered(op: k.CustomOp, activity: ActivityGraph) -> None:
    """Refuse a call whose body gets a derivative from anything but its arguments.

    The arguments are detached, so a derivative that reaches the body's values has come by another way.
    """
    if not any(map(activity.is_active, op.values)):
        return
    call, sources = activity.frames(op), activity.sources_of(op.values)
    loads = (
        context.frames(access)
        for access, context in activity.walk(ops(cast(Block, op.parent)))
        if isinstance(access, k.AccessOp)
        and any(context.on_path(v) and (v in sources or context is not activity) for v in access.outputs)
    )
    raise GradientError(
        "a function with a derivative rule uses a value that has a derivative and is not one of its float "
        "arguments, so the rule does not cover it",
        next((place for place in loads if place[: len(call)] == call), call),
        "Read the value in the caller and pass it as an argument. To treat it as a constant, wrap it in "
        "kg.detach(...).",
    )


def _verify_reads(op: k.CustomOp, rule: k.FuncOp, activity: ActivityGraph) -> None:
    """Refuse a rule that reads what the launch may have written before the call.

    In an adjoint, a rule sees the memory that the launch started with.
    """
    accesses, loads = activity.accesses, op.loads(rule)
    written = {accesses.group[array] for array in _written_before(op, accesses.func)} if loads else set()
    for load, array in loads.items():
        if accesses.group[array] in written and load in live(rule):
            raise GradientError(
                f"this derivative rule reads `{accesses.func.name_of(array)}`, which the launch may have "
                "written by the time of the call",
                frames(load.location),
                "Read the value in the caller, and pass it to the function as an argument.",
            )


def _written_before(op: Op, func: k.FuncOp) -> Iterable[Value]:
    """The arrays that a thread may have written when it gets to `op`, on this trip of a loop or before."""
    last, parent, arrays = op, op.parent_op(), func.arrays
    while parent is not None:
        last = cast(Op, parent.block.last_op) if type(parent) is k.LoopOp else last
        parent = parent.parent_op()
    for other in walk(func.block):
        if other is last:
            return
        yield from other.written(arrays)


_TERMS: dict[type[Op], tuple[tuple[int, ...], ...]] = {
    **dict.fromkeys([k.AddOp, k.SubOp, t.InsertOp], ((0,), (1,))),
    **dict.fromkeys([k.NegOp, k.ConvertOp, k.DivOp, t.SplatOp, t.UnpackOp, t.ExtractOp, t.SumOp], ((0,),)),
    **dict.fromkeys([k.MulOp, k.ScaleOp, k.PairOp, t.MatmulOp], ((0, 1),)),
    k.FmaOp: ((0, 1), (2,)),
    k.SelectOp: ((1,), (2,)),
}
"""The ops that can be linear, as sums of products. Each product lists the operands that are its factors."""


def _terms(op: Op) -> Sequence[Sequence[int]]:
    return [(n,) for n in range(len(op.inputs))] if type(op) is t.PackOp else _TERMS.get(type(op), ())


def _verify_linear(rule: k.FuncOp, tangents: Sequence[Value]) -> None:
    """Refuse a jvp rule that is not linear in its tangents.

    No op may use a tangent but as one factor of a product, and zero tangents must give zero.
    """
    carriers, needed = dependents(rule, tangents), live(rule)
    *body, end = walk(rule.block)
    body = [op for op in body if op in needed and not op.regions]
    for op in body:
        if not _is_linear(op, carriers):
            what = "may be used only in sums, and in products with values that are not tangents"
            raise _not_linear(op, f"a tangent {what}")
    vanishing = _vanishing(rule, tangents)
    if not vanishing.issuperset(end.inputs):
        mixed = (op for op in body if any(v in carriers and v not in vanishing for v in op.outputs))
        raise _not_linear(next(mixed, end), "this has a term with no tangent in it")


def _is_linear(op: Op, carriers: set[Hashable]) -> bool:
    """Whether each operand of `op` that is among `carriers` is the only such factor of one of its terms."""
    carried = {position for position, operand in enumerate(op.inputs) if operand in carriers}
    terms = _terms(op) if all(is_float(result.type) for result in op.outputs) else ()
    return len(carried) == sum(not carried.isdisjoint(factors) for factors in terms)


def _vanishing(rule: k.FuncOp, tangents: Sequence[Value]) -> set[Value]:
    """The values that are zero when the tangents are. Loops make it the largest set that is consistent."""
    found = set(tangents)
    sums: dict[Value, list[list[Value]]] = {}
    for op in walk(rule.block):
        if type(op) is k.ConstantOp and op.number.data == 0:
            found.add(op.output)
        elif products := _terms(op):
            sums |= {x: [[op.inputs[n] for n in factors] for factors in products] for x in op.outputs}
        for sources, targets in merges(op):
            sums |= {target: [[source] for source in sources] for target in targets}
    found.update(sums)
    size = None
    while size != len(found):
        size = len(found)
        for value, terms in sums.items():
            if any(map(found.isdisjoint, terms)):
                found.discard(value)
    return found


def _not_linear(op: Op, reason: str) -> GradientError:
    return GradientError(
        f"a defjvp rule must be linear in its tangents, but {reason}",
        frames(op.location),
        "Write the result as a sum of tangents times slopes; a zero tangent needs no guard. A rule that is "
        "meant to be nonlinear, as one that clips gradients is, goes in defvjp.",
    )
