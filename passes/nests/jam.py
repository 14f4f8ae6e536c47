"""Unroll-and-jam of threads, which blocks a sum of products for registers, and a transpose for the cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, ops, producer, walk, with_nested
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, dce, fresh_body, set_body
from kerngrad.dialects.types import LocalType, i32, is_float, local_type, shape_of
from kerngrad.passes.analysis.uniformity import varying

_MOST_COPIES = 16


@dataclass(frozen=True)
class UnrollAndJam(ThreadPass):
    """Make the body run `factor` threads, neighbours along an `axis`, with their loops fused into one.

    What those threads have in common is then loaded and computed once, and their sums overlap. Each thread
    still adds its terms in the same order, and terms for one element are summed before they go to memory. The
    code after the last loop is not copied, but runs in a loop over the threads. So does all of the body for
    the threads that are left over at the end of the axis.

        %s = kernel.loop %k < %n {           %s0, %s1 = kernel.loop %k < %n {
          ... %x[%i, %k] * %w[%k, %j]   ->     ... %x[%i, %k] * %w[%k, %j], %x[%i + 1, %k] * %w[%k, %j]
        }                                    }
        kernel.store %y[%i, %j], %s          kernel.loop %u < %two { kernel.store %y[%i + %u, %j], ... }
    """

    name = "unroll-and-jam"

    axis: int = 0
    factor: int = 1
    divides: bool = False
    """Whether the launch's extent along the axis is known to be a multiple of the factor."""

    def run(self, func: k.FuncOp) -> None:
        if self.factor == 1:
            return
        if not 0 <= self.axis < func.integer("rank") or self.axis == func.lane_axis or func.jam:
            raise self.refuse(func, "it takes one axis of the launch, along which the lanes do not lie")
        if not 1 < self.factor <= _MOST_COPIES:
            raise self.refuse(func, f"the factor must be from 1 to {_MOST_COPIES}")
        if not (body := ops(func.block)[:-1]):  # It had only checks, which the launch has proved.
            return
        if not (copied := jammable(func)):
            raise self.refuse(func, "it takes a kernel of scalars, with no calls and unordered threads")
        b = fresh_body(func)
        first = Expr(b, b.thread_id(self.axis))
        left = Expr(b, b.launch_dim(self.axis)) - first
        arguments: dict[Value, Value] = dict(zip(func.block.args, b.entry.args, strict=True))

        def jammed() -> None:
            threads = [_Thread(b, arguments, self.axis, (first + n).value) for n in range(self.factor)]
            jammer = _Jammer(b, threads, varying(func, self.axis))
            jammer.run(copied)
            jammer.finish(body[len(copied) :])

        def one_thread(number: Value, nothing: Sequence[Value]) -> Sequence[Value]:
            thread = _Thread(b, arguments, self.axis, (first + Expr(b, number)).value)
            return thread.block(func.block, b.entry.args)

        if self.divides:
            jammed()
        else:
            b.if_((left >= self.factor).value, jammed, lambda: b.for_(left.value, (), one_thread))
        set_body(func, b)
        func.attributes["jam"] = ArrayAttr([integer_attr(self.axis), integer_attr(self.factor)])
        dce(func)


def jammable(func: k.FuncOp) -> list[Op]:
    """The top-level ops that `unroll-and-jam` would copy: none if it cannot take the kernel."""
    for op in walk(func.block):
        is_whole = any(shape_of(value.type) for value in op.outputs)
        if func.sequential or is_whole or op.EFFECTS.orders or type(op) in (k.FunctionOp, k.PauseOp):
            return []
    body, end = ops(func.block)[:-1], 0
    for n, op in enumerate(body):
        if _has_hot_loop(op) or (end and _uses_local(op, body[:end])):
            end = n + 1
    return body[: end or None]


def _has_hot_loop(op: Op) -> bool:
    sides = op.blocks[op.is_unlikely :] if type(op) is k.IfOp else ()
    return type(op) is k.LoopOp or any(_has_hot_loop(inner) for side in sides for inner in ops(side))


def _uses_local(op: Op, among: Sequence[Op]) -> bool:
    used = (value for inner in with_nested(op) for value in inner.inputs if type(value.type) is LocalType)
    return any(producer(value) in among for value in used)


class _Thread(Rebuilder):
    """Copies ops for one thread, whose index along `axis` is `index`."""

    def __init__(self, b: Builder, values: dict[Value, Value], axis: int, index: Value) -> None:
        super().__init__(b, values)
        self.axis, self.index = axis, index

    def op(self, op: Op) -> Sequence[Value]:
        is_own = type(op) is k.ThreadIdOp and op.integer("axis") == self.axis
        return [self.index] if is_own else super().op(op)

    def copy(self, op: Op) -> None:
        self.b.location = op.location
        self.values.update(zip(op.outputs, self.op(op), strict=True))


class _Jammer:
    """Copies ops for several threads. Those that do not vary between them are shared, with their regions."""

    def __init__(self, b: Builder, threads: Sequence[_Thread], varies: set[Hashable]) -> None:
        self.b, self.threads, self.varies = b, threads, varies

    def run(self, body: Sequence[Op]) -> None:
        for op in body:
            self.b.location = op.location
            if op.regions and op not in self.varies:
                self._bind(op.outputs, self._fused(op))
            elif type(op) is k.AccumulateOp and self.varies.isdisjoint(op.indices):
                self._summed(op)
            elif op.regions or op.EFFECTS.updates or not self.varies.isdisjoint(op.inputs + op.outputs):
                for thread in self.threads:
                    thread.copy(op)
            else:
                self._bind(op.outputs, self.threads[0].op(op))

    def _summed(self, op: k.AccumulateOp) -> None:
        """Make one addition for all threads, which add to the same element."""
        b, (first, *others), totals = self.b, self.threads, []
        for value in op.values:
            if is_negated := type(negation := producer(value)) is k.NegOp:
                value = cast(Op, negation).inputs[0]
            total, source = first.values[value], producer(value)
            for thread in others:
                if type(source) is k.MulOp and is_float(value.type):
                    total = b.op(k.FmaOp, *thread.new(source.inputs), total)
                else:
                    total = b.op(k.AddOp, total, thread.values[value])
            totals.append(b.op(k.NegOp, total) if is_negated else total)
        b.make(k.AccumulateOp, [*first.new([op.array, *op.indices]), *totals], (), op.attributes)

    def _fused(self, op: Op) -> Sequence[Value]:
        """One `if` or loop for all threads. It has a result for each of them where theirs differ."""
        control = self.threads[0].values[op.inputs[0]]

        def side(block: Block) -> list[Value]:
            self.run(ops(block)[:-1])
            return self._flat(k.yielded(block), op.outputs)

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            block = op.regions[0].block
            self._bind(block.args, [counter, *carried])
            self.run(ops(block)[:-1])
            go, *following = k.yielded(block)
            return [self.threads[0].values[go], *self._flat(following, op.outputs)]

        if type(op) is k.IfOp:
            then, otherwise = op.blocks
            return self.b.if_(control, lambda: side(then), lambda: side(otherwise))
        return self.b.loop(control, self._flat(op.inputs[1:], op.outputs), trip)

    def _flat(self, old: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """The new values of the `old` ones: one for each thread if the counterpart in `like` varies."""
        return [
            thread.values[value]
            for value, model in zip(old, like, strict=True)
            for thread in (self.threads if model in self.varies else self.threads[:1])
        ]

    def _bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        """The inverse of `_flat`."""
        remaining = iter(new)
        for value in old:
            shared = None if value in self.varies else next(remaining)
            for thread in self.threads:
                thread.values[value] = shared or next(remaining)

    def finish(self, rest: Sequence[Op]) -> None:
        """Run the `rest` of the body for each thread in turn. Locals take their values there."""
        b, first = self.b, self.threads[0]
        used = [value for op in rest for inner in with_nested(op) for value in inner.inputs]
        repeated, kept = self._live_ins(used)
        slots = {
            value: b.make(k.LocalOp, (), [local_type(value.type, len(self.threads))])[0] for value in kept
        }
        for value, local in slots.items():
            for n, thread in enumerate(self.threads):
                b.set(local, b.constant(n, i32), thread.values[value])

        def one_thread(number: Value, nothing: Sequence[Value]) -> Sequence[Value]:
            thread = _Thread(b, first.values, first.axis, b.op(k.AddOp, first.index, number))
            thread.values.update({value: b.get(local, number) for value, local in slots.items()})
            for op in (*repeated, *rest):
                thread.copy(op)
            return nothing

        b.for_(b.constant(len(self.threads), i32), (), one_thread)

    def _live_ins(self, used: Sequence[Value]) -> tuple[list[Op], list[Value]]:
        """For the `used` values that differ between threads: the ops to repeat, and the values to keep.

        Index arithmetic is rematerialized, since `vectorize` must see how it follows from the thread's index.
        """
        known, repeated, kept = self.threads[0].values, set[Op](), dict[Value, None]()
        pending = list(used)
        while pending:
            value = pending.pop()
            if value not in known or value not in self.varies or (op := producer(value)) in repeated:
                continue
            if op is not None and op.EFFECTS.pure and not is_float(value.type):
                repeated.add(op)
                pending += op.inputs
            else:
                kept[value] = None
        in_order = (producer(value) for value in known)
        return [op for op in in_order if op is not None and op in repeated], list(kept)
