"""Forward mode: beside each active value, compute its tangent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.autodiff import winners
from kerngrad.passes.autodiff.conflicts import RESOLVED, conflicting
from kerngrad.passes.autodiff.custom import rule_operands
from kerngrad.passes.autodiff.rules import Derivative, primals, terms
from kerngrad.passes.autodiff.singular import singular
from kerngrad.passes.verify.differentiable import verify_differentiable


@dataclass(frozen=True)
class AutodiffForward(ThreadPass):
    """Make a kernel compute tangents as well, in a `tangent` array beside each array that has one.

    The result is an ordinary kernel, which reverse mode can differentiate.

        %v = kernel.load %x[%i]           %v = kernel.load %x[%i]
        %s = kernel.sin %v          ->    %dv = kernel.load %x_tangent[%i]
        kernel.store %y[%i], %s           %s = kernel.sin %v
                                          %c = kernel.cos %v
                                          %ds = kernel.scale %dv, %c
                                          kernel.store %y[%i], %s
                                          kernel.store %y_tangent[%i], %ds
    """

    name = "autodiff-forward"

    order: int = 1
    """2 if the tangents are to be differentiated again. Points with no second derivative are then refused."""

    def run(self, func: k.FuncOp) -> None:
        activity, arrays = Activity(func), func.arrays
        verify_differentiable(func, activity, rules=("jvp",))
        for write in conflicting(activity):
            raise self.refuse(write, "threads may collide here: run resolve-write-conflicts first")
        for op in walk(func.block):
            if type(op) is k.CompareAndStoreOp:
                raise self.refuse(op, "the tangent of an atomic has no tangent of its own")
            if type(op) is k.VaryOp:
                raise self.refuse(op, "a gradient has no tangent yet: run expand-gradients first")
            if type(op) is k.FactorsOp and not op.differentiated and any(map(activity.is_active, op.outputs)):
                raise self.refuse(op, "these factors have no tangents yet: run differentiate-factors first")
        mirrors = {
            array: func.add_array(array.type, k.Extra("tangent", position))
            for position, array in enumerate(arrays)
            if activity.needs_shadow(array)
        }
        for op in walk(func.block):
            if type(op) is k.AtomicOp:  # Its mark goes, so reverse mode must resolve it afresh.
                op.attributes.pop(RESOLVED, None)
        forward = _WithMemory(fresh_body(func), activity, mirrors)
        forward.order = self.order
        forward.block(func.block, forward.b.entry.args)
        set_body(func, forward.b)


class Forward(Rebuilder):
    """Copies ops, and gives those that are active tangents. It knows all but arrays."""

    order = 1
    """The highest order of derivative that the tangents must be good for."""

    def __init__(self, b: Builder, activity: Activity) -> None:
        super().__init__(b, {})
        self.activity = activity
        self.tangents: dict[Value, Value] = {}
        """By the old value. One that is absent is zero."""

    def dense(self, values: Sequence[Value]) -> list[Value]:
        return [self.tangents.get(value) or self.b.constant(0.0, value.type) for value in values]

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.IfOp:
            return self._branch(op)
        if type(op) is k.LoopOp:
            return self._loop(op)
        results = super().op(op)
        self.values.update(zip(op.outputs, results, strict=True))
        if type(op) in (k.LocalOp, k.GetOp, k.SetOp):
            self._local(op)
        elif any(map(self.activity.is_active, op.outputs)):
            self.derive(op)
        return results

    def derive(self, op: Op) -> None:
        """Give the results of an active op their tangents. It has no regions, and has been copied."""
        if isinstance(op, k.ElementwiseOp) and (shares := self.shares(op)):
            self.tangents[op.output] = reduce(Expr.__add__, shares).value
        elif type(op) is k.CustomOp:
            rule = op.rule("jvp")
            assert rule is not None
            arguments = [*self.new(rule_operands(op)), *self.dense(op.arguments)]
            self.tangents.update(
                zip(op.outputs, Rebuilder(self.b, {}).block(rule.block, arguments), strict=True)
            )
        elif type(op) is k.SingularOp:
            self.tangents[op.output] = self._singular(op).value

    def shares(self, op: k.ElementwiseOp) -> list[Expr]:
        """What each operand that has a tangent adds to that of the result."""
        values = primals(self.b, op, self.new([op.output, *op.inputs]), self.activity.exponentials)
        return [
            term(Derivative(Expr(self.b, self.tangents[operand])), *values).value.convert(op.output.type)
            for operand, term in zip(op.inputs, terms(op), strict=True)
            if term and operand in self.tangents
        ]

    def _singular(self, op: k.SingularOp) -> Expr:
        b, order, message = self.b, op.integer("order"), op.string("message")
        tangent, condition = Expr(b, *self.dense([op.value])), Expr(b, self.values[op.condition])
        if not 0 < order <= self.order:
            return tangent
        if order == 1:
            tangent = singular(tangent, condition, message, self.new(op.sources))
        if op.sources:
            condition &= reduce(Expr.__or__, (Expr(b, each).ne(0.0) for each in self.dense(op.sources)))
        return singular(tangent, condition, message, order=0)

    def _local(self, op: Op) -> None:
        """The checkpoints of an adjoint, when that is differentiated again."""
        local = op.output if type(op) is k.LocalOp else op.inputs[0]
        if not (self.activity.on_path(local) and is_float(k.slots(local).element)):
            return
        if type(op) is k.LocalOp:
            (self.tangents[local],) = self.b.make(k.LocalOp, (), [local.type])
        elif type(op) is k.GetOp:
            self.tangents[op.output] = self.b.get(self.tangents[local], self.values[op.inputs[1]])
        else:
            self.b.set(self.tangents[local], self.values[op.inputs[1]], *self.dense(op.inputs[2:]))

    def _branch(self, op: k.IfOp) -> Sequence[Value]:
        active = [n for n, result in enumerate(op.outputs) if self.activity.is_active(result)]

        def side(block: Block) -> list[Value]:
            return [*self.block(block), *self.dense([k.yielded(block)[n] for n in active])]

        then, otherwise = op.blocks
        results = self.b.if_(self.values[op.condition], lambda: side(then), lambda: side(otherwise))
        return self._split(op.outputs, active, results)

    def _loop(self, op: k.LoopOp) -> Sequence[Value]:
        arguments, is_active = op.block.args[1:], self.activity.is_active
        active = [n for n, result in enumerate(op.outputs) if is_active(result) or is_active(arguments[n])]

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            following = self.block(op.block, [counter, *self._split(arguments, active, carried)])
            return following + self.dense([ops(op.block)[-1].inputs[1 + n] for n in active])

        count, *initial = self.new(op.inputs)
        results = self.b.loop(count, initial + self.dense([op.inputs[1 + n] for n in active]), trip)
        return self._split(op.outputs, active, results)

    def _split(self, old: Sequence[Value], active: Sequence[int], new: Sequence[Value]) -> Sequence[Value]:
        """Take the tangents off the end of `new`."""
        self.tangents.update(zip([old[n] for n in active], new[len(old) :], strict=True))
        return new[: len(old)]


class _WithMemory(Forward):
    """Forward mode for a whole kernel. `mirrors` has the tangent array of each array that needs one."""

    def __init__(self, b: Builder, activity: Activity, mirrors: dict[Value, Value]) -> None:
        super().__init__(b, activity)
        self._mirrors = mirrors

    def op(self, op: Op) -> Sequence[Value]:
        results = () if type(op) is k.MarkWinnerOp else super().op(op)
        if not isinstance(op, k.AccessOp) or op.array not in self._mirrors:
            return results
        b, mirror, indices = self.b, self.values[self._mirrors[op.array]], self.new(op.indices)
        if type(op) is k.LoadOp:
            if any(map(self.activity.is_active, op.outputs)):
                self.tangents.update(zip(op.outputs, b.load(mirror, indices), strict=True))
        elif type(op) is k.StoreOp:
            b.make(k.StoreOp, [mirror, *indices, *self.dense(op.values)], (), op.attributes)
        elif type(op) is k.MarkWinnerOp:
            winners.tangent(self, self.activity.accesses.func, op, mirror, *self.dense(op.values))
        elif _is_addition(op) and any(value in self.tangents for value in op.values):
            b.accumulate(mirror, indices, self.dense(op.values))
        return results


def _is_addition(op: k.AccessOp) -> bool:
    return type(op) is k.AccumulateOp or (type(op) is k.AtomicOp and op.kind.data == "add")
