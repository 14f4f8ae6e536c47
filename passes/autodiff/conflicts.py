"""Gives each element that several threads may write one writer, who carries its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import ThreadPass, rewrite
from kerngrad.dialects.types import array_type, is_float, like
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.ordering import handed_over

_RESOLVED = "resolved"
"""The attribute of a write that this pass has dealt with."""


def conflicting(activity: Activity) -> list[k.AccessOp]:
    """The stores and the overwriting atomics for which it matters, and is not known, who wins."""
    accesses, found, ordered = activity.accesses, [], handed_over(activity.accesses)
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
    return [op for op in found if _RESOLVED not in op.attributes]


def are_resolved(stores: Sequence[k.AccessOp]) -> bool:
    return all(_RESOLVED in op.attributes for op in stores)


def mark_disjoint(func: k.FuncOp, positions: Sequence[int]) -> None:
    """Declare that the stores to some arrays do not collide, as a launch may know."""
    arrays = {func.arrays[position] for position in positions}
    for op in walk(func.block):
        if type(op) is k.StoreOp and op.array in arrays:
            op.attributes[_RESOLVED] = UnitAttr()


@dataclass(frozen=True)
class ResolveWriteConflicts(ThreadPass):
    """Decide which of the threads that may overwrite one element carries its derivative.

    Of colliding stores any one may win, so the first thread to put its name in a zeroed `owner`
    array does, and the others skip theirs:

        kernel.store %y[%j], %v     ->    %first = kernel.atomic %y_owner[%j], %nobody, %me {kind = "cas"}
                                          kernel.if %first_is_nobody_or_me { kernel.store %y[%j], %v }

    An atomic cannot be skipped. It is credited with the element if it wrote the value that the array's
    `final` copy has. Only the adjoint reads that copy. A value that did not stay matters too if its thread
    loaded it. Without a race that thread has the element to itself, so such a load claims it, and each
    atomic that wrote to an element with a `final_owner` is credited, as a store would be.
    """

    name = "resolve-write-conflicts"

    credits: bool = True
    """False leaves atomics alone, for forward mode."""

    def run(self, func: k.FuncOp) -> None:
        activity = Activity(func)
        chosen = [op for op in conflicting(activity) if self.credits or type(op) is k.StoreOp]
        mirrors: dict[tuple[str, Value], Value] = {}
        readers = loads_after(activity, chosen)
        read_back = {activity.accesses.group[op.array] for op in readers}

        def mirror(role: str, array: Value) -> None:
            if (role, array) not in mirrors:
                layout = k.layout(array)
                element = layout.element if role == "final" else like(layout.element, "u")
                alike = array_type(element, layout.shape, layout.strides, layout.overlapping)
                mirrors[role, array] = func.add_array(alike, k.Extra(role, func.arrays.index(array)))

        for op in chosen:
            mirror("owner" if type(op) is k.StoreOp else "final", op.array)
            if type(op) is k.AtomicOp and activity.accesses.group[op.array] in read_back:
                mirror("final_owner", op.array)
            op.attributes[_RESOLVED] = UnitAttr()
        for op in readers:
            mirror("owner", op.array)
        pending: set[Op] = set(chosen)

        def store(b: Builder, op: k.StoreOp) -> Sequence[Value] | None:
            if op not in pending:
                return None
            # Where all stores move equal blocks of one array, a block's first scalar speaks for it.
            rivals = activity.accesses.of_kind(activity.accesses.group[op.array], k.StoreOp)
            shapes.setdefault(op.array, {(rival.array, len(rival.indices)) for rival in rivals})
            _claim(b, func, op, mirrors["owner", op.array], whole=len(shapes[op.array]) == 1)
            return ()

        def atomic(b: Builder, op: k.AtomicOp) -> None:
            if op in pending:
                b.anchor = op.next_op
                _credit(b, op, mirrors["final", op.array], mirrors.get(("final_owner", op.array)))

        def load(b: Builder, op: k.LoadOp) -> None:
            if op in readers:
                owners = mirrors["owner", op.array]
                me = thread_number(b, func, k.layout(owners).element) + 1
                for cell, value in zip(b.components(op.array, op.indices), op.outputs, strict=True):
                    if value.first_use:
                        b.store(owners, cell, [me.value])

        shapes: dict[Value, set[tuple[Value, int]]] = {}
        rewrite(func, {k.StoreOp: store, k.AtomicOp: atomic, k.LoadOp: load})


def loads_after(activity: Activity, writes: Sequence[k.AccessOp]) -> list[k.AccessOp]:
    """The loads that may pass on the derivative of what an atomic among `writes` has left."""
    accesses, atomics = activity.accesses, [op for op in writes if type(op) is k.AtomicOp]
    loads = [op for group in accesses.by_group for op in accesses.of_kind(group, k.LoadOp)]
    return [
        op
        for op in loads
        if op in activity.clobbered
        and any(map(activity.is_active, op.outputs))
        and not all(accesses.never_meet(op, other, False) for other in atomics)
    ]


def thread_number(b: Builder, func: k.FuncOp, type: Attribute) -> Expr:
    """The thread's position in the launch, in row-major order."""
    number = Expr(b, b.constant(0, type))
    for axis in range(func.integer("rank")):
        number = number * Expr(b, b.launch_dim(axis)).convert(type) + Expr(b, b.thread_id(axis)).convert(type)
    return number


def _claim(b: Builder, func: k.FuncOp, op: k.StoreOp, owners: Value, whole: bool) -> None:
    me = thread_number(b, func, k.layout(owners).element) + 1
    scalars = b.components(op.array, op.indices)
    parts = (
        [(scalars[0], op.indices, op.values)] if whole else zip(scalars, scalars, zip(op.values), strict=True)
    )
    for cell, indices, values in parts:
        first = Expr(b, b.atomic("cas", owners, cell, me.lift(0).value, me.value))

        def resolved_store(indices: Sequence[Value] = indices, values: Sequence[Value] = values) -> None:
            b.store(op.array, indices, values)
            assert b.block.last_op is not None
            b.block.last_op.attributes[_RESOLVED] = UnitAttr()

        b.if_((first.eq(0) | first.eq(me)).value, resolved_store)


def _credit(b: Builder, op: k.AtomicOp, finals: Value, owners: Value | None) -> None:
    old, value, bits = Expr(b, op.output), Expr(b, op.values[-1]), like(op.output.type, "u")
    won = Expr(b, b.load(finals, op.indices)[0]).bit_cast(bits).eq(value.bit_cast(bits))
    if owners is not None:
        claimed = Expr(b, b.load(owners, op.indices)[0]).ne(0)
        if op.kind.data in ("min", "max"):
            claimed &= (value < old if op.kind.data == "min" else value > old) | old.apply(k.IsNanOp)
        won |= claimed
    if op.kind.data == "cas":
        won &= old.bit_cast(bits).eq(Expr(b, op.values[0]).bit_cast(bits))
    elif op.kind.data != "exch":  # a tie goes to what the element held
        won &= old.bit_cast(bits).ne(value.bit_cast(bits))
    b.if_(won.value, lambda: b.indexed(k.MarkWinnerOp, op.array, op.indices, [value.value]))
