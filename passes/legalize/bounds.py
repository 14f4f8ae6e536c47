"""Bounds checks, as ordinary ops that later passes may share or remove."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.rewriting import ThreadPass, rewrite
from kerngrad.dialects.types import i32, i64, info
from kerngrad.passes.analysis.accesses import is_access
from kerngrad.protocol.code import Role


@dataclass(frozen=True)
class InsertBoundsChecks(ThreadPass):
    """Check each index of each access against its axis, unless the kernel is `unchecked`.

    An adjoint is checked afresh. Its replay is faithful only if the kernel has no race, and a race
    must not be able to touch memory outside the arrays.

                                        %n = kernel.dim %x {axis = 0}
        %v = kernel.load %x[%i]   ->    %ok = kernel.in_range %i, %n
                                        kernel.check %ok, %i, %n {error = "bounds", message = "..."}
                                        %v = kernel.load %x[%i]
    """

    name = "insert-bounds-checks"

    def run(self, func: k.FuncOp) -> None:
        if not func.attributes.pop("checked", None):
            check_accesses(func)


def check_accesses(func: k.FuncOp, among: Container[object] | None = None) -> None:
    """Check all accesses of a kernel, or those `among` some ops."""
    if func.unchecked:
        return
    arrays = func.arrays
    # An array that mirrors another is measured by that one, so that their checks are shared.
    mirrored = {a: arrays[source] for a, (role, source) in func.extra_arrays().items() if role.mirrors}
    slots = {array for array, (role, _) in func.extra_arrays().items() if role is Role.SLOT}  # They fit.
    names = {array: func.name_of(array).replace("{", "{{").replace("}", "}}") for array in arrays}

    def check(b: Builder, op: k.AccessOp) -> None:
        if (among is None or op in among) and op.array not in slots:
            array = mirrored.get(op.array, op.array)
            _check(b, array, op.indices, names[array])

    # A mark and its tangent repeat the indices of the atomic before them.
    kinds: set[type[Op]] = {type(op) for op in walk(func.block) if is_access(op)}
    rewrite(func, dict.fromkeys(kinds - {k.MarkWinnerOp, k.CompareAndStoreOp}, check))


def _check(b: Builder, array: Value, indices: tuple[Value, ...], name: str) -> None:
    """Emit a bounds check for each of `indices`, whose message calls the array `name`."""
    extents = [b.dim(array, axis) for axis in range(len(k.layout(array).shape))]
    check_indices(b, indices, extents, k.layout(array).rank, name)


def check_indices(
    b: Builder, indices: Sequence[Value], extents: Sequence[Value], rank: int, name: str
) -> None:
    """Emit the bounds checks for an array of `rank` axes. Any more `extents` are those of its elements."""
    for axis, index in enumerate(indices):
        part, subject = (slice(rank), name) if axis < rank else (slice(rank, None), f"an element of {name}")
        shown, shape = indices[part], extents[part]
        where = "{}" if len(shown) == 1 else _tuple_of_fields(len(shown))
        message = (
            f"index {where} is out of bounds for {subject}, which has shape {_tuple_of_fields(len(shape))}"
        )
        common = i64 if info(index.type).bits == 64 else i32
        inside = b.op(k.InRangeOp, b.convert(index, common), b.convert(extents[axis], common))
        b.check(inside, "bounds", message, [*shown, *shape])


def _tuple_of_fields(count: int) -> str:
    return "({},)" if count == 1 else "(" + ", ".join(["{}"] * count) + ")"
