"""The rule of `kg.is_active`. Elsewhere the frontend treats a sparse grid as an array: see `lower-grids`."""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.types import i1, i64
from kerngrad.frontend import arrays
from kerngrad.frontend.intrinsics import rule
from kerngrad.frontend.places import spread
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import ArrayRef, Scalar, Term, describe
from kerngrad.language import intrinsics as kg
from kerngrad.language import types


@rule(kg.is_active)
def _is_active(s: Scope, grid: Term, *index: Term) -> Term:
    b, hint = s.b, "Write it as kg.is_active(grid, i, j), with one index for each axis."
    if not isinstance(grid, ArrayRef):
        raise b.error(f"is_active() takes a sparse grid, not {describe(grid)}", hint)
    if len(indices := spread(index)) != grid.rank:
        raise b.error(f"is_active() needs {grid.rank} indices for `{grid.name}`, not {len(indices)}", hint)
    cell = [position.value for position in arrays.index(b, grid, indices).indices]

    def ask(leaves: tuple[Value, ...]) -> tuple[Value, ...]:
        if leaves[0] in s.captures.grids:
            return b.indexed(k.IsActiveOp, leaves[0], cell, types=[i1])
        inside = b.constant(1, i1)  # All of a dense array is active.
        for axis, position in enumerate(cell):
            bounds = (b.convert(value, i64) for value in (position, b.dim(leaves[0], axis)))
            inside = b.op(k.AndOp, inside, b.op(k.InRangeOp, *bounds))
        return (inside,)

    return Scalar(types.bool_, arrays.for_selected_array(b, grid, ask)[0])
