"""The pass that states the derivatives of a decomposition's factors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Use

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.locations import frames
from kerngrad.dialects.rewriting import ThreadPass, replace
from kerngrad.language.errors import GradientError
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff.factors.frame import SmallFrame, data_uses
from kerngrad.passes.autodiff.factors.invariants import complete_exits, dependents
from kerngrad.passes.autodiff.factors.large.frame import LargeFrame
from kerngrad.passes.autodiff.factors.large.products import complete_large_products
from kerngrad.passes.autodiff.factors.products import complete_products, mark_products
from kerngrad.passes.optimize.simplify import Simplify


@dataclass(frozen=True)
class DifferentiateFactors(ThreadPass):
    """Give derivatives to what is computed from each active `kernel.factors`, ready for either mode.

    A `kernel.recorded` keeps each value as it is, and takes its derivative from ops that are linear in the
    matrix. An entry of `U @ diag(g) @ transpose(V)` gets divided differences of g, and never divides by a
    gap that has closed. Any other use of the vectors is refused at run time where the values repeat.

        %s, %q = kernel.factors %m, %0, %1        %s, %q = kernel.factors %m, %0, %1 {differentiated}
        %y = kernel.exp %s                  ->    %left = kernel.linear %m, %q
                                                  %change = kernel.linear %left, %q
                                                  %value = kernel.recorded %change, %s
                                                  %y = kernel.exp %value
    """

    name = "differentiate-factors"

    def run(self, func: k.FuncOp) -> None:
        differentiate_factors(func, Activity)


def differentiate_factors(func: k.FuncOp, analyze: Callable[[k.FuncOp], Activity]) -> None:
    """Run `differentiate-factors` on a function. `analyze` says which derivatives are about to be taken."""
    changed = _merge_duplicates(func)
    # From the last to the first, since a slice of one may pass through those that follow it.
    for op in reversed([op for op in walk(func.block) if type(op) is k.FactorsOp]):
        if any(map((activity := analyze(func)).is_active, op.outputs)):
            uses = {result: data_uses(result) for result in op.outputs}
            frame, changed = (LargeFrame if op.is_whole else SmallFrame)(func, op, activity), True
            _higher_order(frame, uses, analyze) if op.differentiated else _first_order(frame, uses)
    if changed:
        Simplify().run(func)


def _merge_duplicates(func: k.FuncOp) -> bool:
    """CSE of decompositions, whose loops hide them from the builder's CSE. Says whether it merged any.

    The values of one call may then go with the vectors of another call on the same matrix.
    """
    known, merged = defaultdict[object, list[k.FactorsOp]](list), False
    for op in list(walk(func.block)):
        if type(op) is k.FactorsOp and not op.differentiated:
            equal = known[op.matrix, len(op.outputs)]
            if earlier := [other for other in equal if cast(Block, other.parent).is_ancestor(op)]:
                replace(op, earlier[0].outputs)
                merged = True
            else:
                equal.append(op)
    return merged


def _first_order(frame: SmallFrame | LargeFrame, uses: Mapping[Value, Iterable[Use]]) -> None:
    """Give derivatives to the values and the vectors of a decomposition that has none yet."""
    frame.op.attributes["differentiated"] = UnitAttr()
    vectors: Mapping[Any, Value] = frame.turning()
    _redirect(uses, dict(zip(frame.op.outputs, [*frame.values, *vectors.values()], strict=True)))
    if isinstance(frame, LargeFrame):
        complete_large_products(frame, vectors)
    elif frame.turns:
        mark_products(frame, vectors)
        complete_products(frame, vectors)


def _higher_order(
    frame: SmallFrame | LargeFrame,
    uses: Mapping[Value, Iterable[Use]],
    analyze: Callable[[k.FuncOp], Activity],
) -> None:
    """Give derivatives to the code that an earlier differentiation has built from the vectors."""
    if frame.size == 1:
        return
    vectors: Mapping[Any, Value] = frame.turning()
    if isinstance(frame, SmallFrame):
        complete_products(frame, frame.vectors, dependents(frame).values)
    found, activity = dependents(frame), analyze(frame.func)
    if complete_exits(frame, [(user, n) for user, n in found.exits if activity.is_active(user.inputs[n])]):
        vectors = frame.turning_far() if isinstance(frame, LargeFrame) else {}
    elif found.completed:
        raise GradientError(
            "a third derivative of this decomposition would pass through an array or a loop that writes",
            frames(frame.op.location),
            "Compute what depends on its results in variables, and store that afterwards.",
        )
    _redirect(uses, {frame.vectors[entry]: value for entry, value in vectors.items()})


def _redirect(uses: Mapping[Value, Iterable[Use]], replacements: Mapping[Value, Value]) -> None:
    """Make the recorded `uses` of each value take its replacement, but for those of ops since erased."""
    for old, new in replacements.items():
        for use in uses[old]:
            if use.operation.parent is not None:
                use.operation.operands[use.index] = new
