"""Write conflicts: of the threads that may overwrite one element, exactly one carries its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, thread_number
from kerngrad.dialects.rewriting import ThreadPass, rewrite
from kerngrad.dialects.types import array_type, i1, i32, is_float, like
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.ordering import protected_accesses
from kerngrad.passes.legalize.compare_and_store import are_equal
from kerngrad.passes.tensors.split import split_accesses
from kerngrad.protocol.code import Role

_COVERED = k.StoreOp, k.AtomicOp, k.AccumulateOp, k.MarkWinnerOp
"""The writes that `conflicting` can clear. Any other is taken to overwrite."""


def conflicting(activity: Activity) -> list[k.AccessOp]:
    """The unresolved writes that may overwrite another thread's value, where a derivative is at stake."""
    accesses, found, ordered = activity.accesses, [], protected_accesses(activity.accesses)
    for group, members in accesses.by_group.items():
        if not members or not is_float(k.layout(members[0].array).element):
            continue
        stores = accesses.of_kind(group, k.StoreOp)
        varied = any(value in activity.varied for op in stores for value in op.values)
        # Of stores that atomics order, the last must win.
        if varied and not accesses.are_owned(stores) and ordered.isdisjoint(stores):
            found += stores
        if activity.is_varied(members[0].array):
            found += [op for op in accesses.of_kind(group, k.AtomicOp) if op.string("kind") != "add"]
            found += [op for op in accesses.writes(group) if not isinstance(op, _COVERED)]
    return [op for op in found if "resolved" not in op.attributes]


def are_resolved(writes: Sequence[k.AccessOp]) -> bool:
    """Whether `resolve-write-conflicts` or `mark-disjoint` has dealt with all of `writes`."""
    return all("resolved" in op.attributes for op in writes)


def mark_disjoint(func: k.FuncOp, positions: Sequence[int]) -> None:
    """Declare that no two threads store to the same element of the arrays at `positions`."""
    arrays = {func.arrays[position] for position in positions}
    for op in walk(func.block):
        if type(op) is k.StoreOp and op.array in arrays:
            op.attributes["resolved"] = UnitAttr()


@dataclass(frozen=True)
class ResolveWriteConflicts(ThreadPass):
    """Decide which of the threads that may overwrite one element carries its derivative.

    Of colliding stores any one may win. So the first thread to put its number in a zeroed `owner` table
    does, and the others skip their stores:

        kernel.store %y[%j], %v     ->    %first = kernel.atomic %y_owner[%j], %nobody, %me {kind = "cas"}
                                          kernel.if %first_is_nobody_or_me { kernel.store %y[%j], %v }

    In a sequential kernel the last store wins, and needs no table. It is only marked as `contested`.

    A `min`, `max`, `exch` or `cas` cannot be skipped, and is left as it is. The winner is a thread that
    wrote the value that the element keeps, so each write is marked. `winners.py` differentiates the marks.

        %old = kernel.atomic %y[%j], %v {kind = "max"}    ->    %old = kernel.atomic ...
                                                                kernel.if %v_is_above_old {
                                                                  kernel.mark_winner %y[%j], %v
                                                                }

    Attributes:
        mode: "forward" or "reverse". It chooses the tables that are added for the marks' derivatives.
    """

    name = "resolve-write-conflicts"

    mode: str = "reverse"

    def run(self, func: k.FuncOp) -> None:
        if self.mode not in ("forward", "reverse"):
            raise self.refuse(func, "the mode must be forward or reverse")
        activity = Activity(func)
        writes = conflicting(activity)
        if by_scalar := _resolved_by_scalar(activity, writes):
            split_accesses(func, by_scalar)
            writes = conflicting(activity := Activity(func))
        for op in writes:
            if not isinstance(op, k.StoreOp | k.AtomicOp | k.CompareAndStoreOp):
                raise self.refuse(op, f"it cannot choose among the threads that run {op.name}")
        if func.sequential:
            for op in writes:
                if type(op) is k.StoreOp:
                    op.attributes |= {"resolved": UnitAttr(), "contested": UnitAttr()}
            writes = [op for op in writes if type(op) is not k.StoreOp]
        readers = _loads_after(activity, writes) if self.mode == "reverse" else []
        self._add_tables(func, activity, writes, readers)
        pending: set[Op] = {*writes, *readers}
        stores = [op for op in writes if type(op) is k.StoreOp]
        group, blocks = activity.accesses.group, dict[int, set[tuple[Value, int]]]()
        for number in {group[op.array] for op in stores}:
            blocks[number] = {
                (op.array, len(op.indices)) for op in activity.accesses.of_kind(number, k.StoreOp)
            }
        for op in writes:
            op.attributes["resolved"] = UnitAttr()

        def store(b: Builder, op: k.StoreOp) -> Sequence[Value] | None:
            if op not in pending:
                return None
            # Where all stores move equal blocks of one array, a block's first scalar stands for it.
            _store_if_owner(b, func, op, whole=len(blocks[group[op.array]]) == 1)
            return ()

        def atomic(b: Builder, op: k.AtomicOp) -> None:
            if op in pending:
                b.anchor = op.next_op
                _mark_if_written(b, op)

        def load(b: Builder, op: k.LoadOp) -> None:
            if op in pending:
                owners, me = _owner_table(b, func, op.array)
                for cell, value in zip(b.components(op.array, op.indices), op.outputs, strict=True):
                    if value.first_use:
                        b.store(owners, cell, [me.value])

        rewrite(func, {k.StoreOp: store, k.AtomicOp: atomic, k.LoadOp: load})

    def _add_tables(
        self, func: k.FuncOp, activity: Activity, writes: Sequence[k.AccessOp], readers: Sequence[k.AccessOp]
    ) -> None:
        """Add the extra arrays that `writes` need. `readers` record in an `owner` table what they load."""
        group = activity.accesses.group
        read_back = {group[op.array] for op in readers}
        for op in writes:
            if type(op) is k.StoreOp or self.mode == "forward":
                _add_table(func, Role.OWNER, op.array)
                continue
            _add_table(func, Role.FINAL, op.array)
            if type(op) is k.CompareAndStoreOp:
                _add_table(func, Role.FINAL, op.compared)
            if group[op.array] in read_back:
                _add_table(func, Role.FINAL_OWNER, op.array)
        for op in readers:
            _add_table(func, Role.OWNER, op.array)


def _resolved_by_scalar(activity: Activity, writes: Sequence[k.AccessOp]) -> set[Op]:
    """The accesses of whole tensors to arrays for which an owner of the whole block will not do."""
    accesses, found = activity.accesses, set[Op]()
    for group in {accesses.group[op.array] for op in writes}:
        blocks = {(op.array, len(op.indices)) for op in accesses.of_kind(group, k.StoreOp)}
        if accesses.func.sequential or len(blocks) > 1 or accesses.of_kind(group, k.AtomicOp):
            found.update(op for op in accesses.by_group[group] if op.is_whole)
    return found


def _add_table(func: k.FuncOp, role: Role, array: Value) -> None:
    """Give a kernel the extra array that has `role` for `array`, unless it has one already."""
    if func.extra_array(role, array) is None:
        layout = k.layout(array)
        element = layout.element if role is Role.FINAL else like(layout.element, "u")
        alike = array_type(element, layout.shape, layout.strides, layout.overlapping)
        func.add_array(alike, k.Extra(role, func.arrays.index(array)))


def _loads_after(activity: Activity, writes: Sequence[k.AccessOp]) -> list[k.AccessOp]:
    """The loads that may pass on the derivative of what one of `writes`, other than a store, has left."""
    accesses, atomics = activity.accesses, [op for op in writes if type(op) is not k.StoreOp]
    loads = [op for group in accesses.by_group for op in accesses.of_kind(group, k.LoadOp)]
    return [
        op
        for op in loads
        if op in activity.clobbered
        and any(map(activity.is_active, op.outputs))
        and not all(accesses.never_meet(op, other, False) for other in atomics)
    ]


def _owner_table(b: Builder, func: k.FuncOp, array: Value) -> tuple[Value, Expr]:
    """The `owner` table of an array, and the number that stands for this thread in it. Zero is no thread."""
    owners = func.extra_array(Role.OWNER, array)
    assert owners is not None
    return owners, thread_number(b, func, k.layout(owners).element) + 1


def _store_if_owner(b: Builder, func: k.FuncOp, op: k.StoreOp, whole: bool) -> None:
    """Try to become the owner of a store's elements, as a `whole` or one by one, and store those obtained."""
    owners, me = _owner_table(b, func, op.array)
    scalars = b.components(op.array, op.indices)
    corner = [*op.indices, *[b.constant(0, i32)] * len(op.shape)]
    parts = [(corner, op.indices, op.values)] if whole else zip(scalars, scalars, zip(op.values), strict=True)
    for cell, indices, values in parts:
        first = Expr(b, b.atomic("cas", owners, cell, me.lift(0).value, me.value))

        def resolved_store(indices: Sequence[Value] = indices, values: Sequence[Value] = values) -> None:
            b.store(op.array, indices, values)
            assert b.block.last_op is not None
            b.block.last_op.attributes["resolved"] = UnitAttr()

        b.if_((first.eq(0) | first.eq(me)).value, resolved_store)


def _mark_if_written(b: Builder, op: k.AtomicOp) -> None:
    """Emit a `kernel.mark_winner` that runs if the atomic `op` has replaced the element's value."""
    kind, old, value = op.kind.data, Expr(b, op.output), Expr(b, op.values[-1])
    if kind == "exch":
        wrote = b.constant(1, i1)
    elif kind == "cas":
        wrote = are_equal(old, Expr(b, op.values[0]), "bits").value
    else:  # A tie goes to what the element held, even between two NaNs or two zeros.
        replaces_nan = old.apply(k.IsNanOp) & ~value.apply(k.IsNanOp)
        wrote = ((value < old if kind == "min" else value > old) | replaces_nan).value
    compare = "bits" if kind in ("exch", "cas") else "values"
    b.if_(wrote, lambda: b.indexed(k.MarkWinnerOp, op.array, op.indices, [value.value], compare=compare))
