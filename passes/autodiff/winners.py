"""The derivatives of `kernel.mark_winner`, which stands for the write of an atomic that overwrites.

In both modes the mark is differentiated as a store, provided that the element keeps the marked value. They
differ in when they can tell:

    forward    y'[j] = v'               if y[j] is still v, tested and stored under a lock
    reverse    v' += y'[j];  y'[j] = 0  if `final`, the copy of y as the launch left it, has v at j

The last thread to write an element always passes the test, and after it only threads that wrote the same
value can. Of those exactly one carries the derivative: in forward mode the last to store its tangent, and in
reverse the first to take the cotangent. With only `min` or only `max`, there is just one such thread.

A value that is overwritten still matters if its thread loaded it first. Forward mode has stored its tangent
by then. For reverse mode the load makes its thread the owner of the element, which without a race no other
thread writes, and all marks of an element that has a `final_owner` count.
"""

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import i1
from kerngrad.language.errors import CompileError
from kerngrad.passes.autodiff.sweep import Cotangents, OpPullback, Sweep
from kerngrad.passes.autodiff.tangents import TangentBuilder
from kerngrad.passes.legalize.compare_and_store import are_equal
from kerngrad.protocol.code import Role


def tangent(forward: TangentBuilder, op: k.MarkWinnerOp) -> None:
    """Store the tangent of the marked value, if the element still has that value."""
    if op.array not in forward.tangent_arrays:
        return
    locks = _required_table(forward.activity.accesses.func, Role.OWNER, op.array, op, "forward")
    tangent_array, *indices = forward.new([forward.tangent_arrays[op.array], *op.indices])
    rest = [*forward.dense(op.values), *forward.new([op.array, *op.values, locks])]
    forward.b.indexed(k.CompareAndStoreOp, tangent_array, indices, rest, compare=op.compare.data)


def adjoint(sweep: Sweep, op: k.MarkWinnerOp | k.CompareAndStoreOp) -> OpPullback | None:
    """The adjoint of a mark, or of its tangent. The latter has won if both of its arrays keep its values."""
    if op.array not in sweep.shadows:
        return None
    func, (value,) = sweep.activity.accesses.func, op.values
    tests = [(op.array, value, op.compare.data)]
    if isinstance(op, k.CompareAndStoreOp):
        tests = [(op.array, value, "bits"), (op.compared, op.expected, op.compare.data)]
    finals = [_required_table(func, Role.FINAL, array, op, "reverse") for array, _, _ in tests]
    owners = func.extra_array(Role.FINAL_OWNER, op.array)

    def pullback(cotangents: Cotangents) -> None:
        b, new, indices = sweep.b, sweep.replay.values, sweep.replay.new(op.indices)
        won = Expr(b, b.constant(1, i1))
        for final, (_, expected, compare) in zip(finals, tests, strict=True):
            won &= are_equal(Expr(b, *b.load(new[final], indices)), Expr(b, new[expected]), compare)
        if owners is not None:
            won |= Expr(b, *b.load(new[owners], indices)).ne(0)
        shadow, zero = sweep.shadows[op.array], b.constant(0.0, value.type)
        cotangents.add(
            value, *b.if_(won.value, lambda: [b.atomic("exch", shadow, indices, zero)], lambda: [zero])
        )

    return pullback


def _required_table(func: k.FuncOp, role: Role, array: Value, op: k.AccessOp, mode: str) -> Value:
    """The extra array that has `role` for `array`. It is an error if the kernel has none."""
    if (table := func.extra_array(role, array)) is None:
        message = f"{op.name} has no {role} array: run resolve-write-conflicts{{mode={mode}}} first"
        raise CompileError(message, frames(op.location))
    return table
