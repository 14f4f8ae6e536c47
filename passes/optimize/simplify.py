"""The general clean-up that runs between other passes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, dce, fresh_body, set_body
from kerngrad.dialects.types import shape_of
from kerngrad.passes.analysis.liveness import live

_SPECULATION_BUDGET = 16
"""The cost up to which both sides of a branch are run, and the result selected."""

Cell = tuple[Value | k.Number, ...]
"""An array and the full indices of one of its scalars."""


@dataclass(frozen=True)
class Simplify(ThreadPass):
    """Apply constant folding, CSE, store-to-load forwarding, if-conversion and dead code elimination.

    Every value that remains is the same bit for bit. No load is reused across an op that may write its array.

        kernel.store %y[%i], %v
        %w = kernel.load %y[%i]       ->    kernel.store %y[%i], %v
        %z = kernel.mul %w, %one            kernel.store %out[%i], %v
        kernel.store %out[%i], %z
    """

    name = "simplify"

    race_free: bool = False
    """Whether no race is to be looked for any more. A `+=` on an element just zeroed is then a store."""

    def run(self, func: k.FuncOp) -> None:
        simplifier = _Simplifier(func, self.race_free and not func.sequential)
        set_body(func, simplifier.b, simplifier.block(func.block, simplifier.b.entry.args))
        dce(func)


class _Simplifier(Rebuilder):
    """Copies the live ops of a kernel, and tracks what memory holds and which checks have passed.

    The builder does the folding and the CSE.
    """

    def __init__(self, func: k.FuncOp, race_free: bool) -> None:
        super().__init__(fresh_body(func), {})
        self.race_free = race_free
        self.live = live(func)
        self.group = func.alias_groups()
        self.written = {self.group[array] for op in walk(func.block) for array in op.written(self.group)}
        self.memory: dict[int, dict[Cell, Value]] = {}
        """For each alias group, the scalars whose contents are known here."""
        self.checked: set[Value] = set()
        self.costs: dict[Op, float] = {}
        self.returned: dict[k.FunctionOp, list[int]] = {}
        """For each function, the positions of the results that some call needs."""
        self.effects: dict[k.FunctionOp, list[Op]] = {}
        """For each function, the ops in it and in its callees that change what is known of memory."""

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.values.update(zip(block.args, arguments, strict=True))
        return self.contents(block, k.yielded(block))

    def contents(self, block: Block, wanted: Sequence[Value] = ()) -> list[Value]:
        """Copy the live ops of `block`, and give the new values of `wanted`."""
        for op in ops(block):
            if op in self.live:
                self.b.location = op.location
                if type(op) is k.IfOp:
                    self.branch(op)
                elif type(op) is k.LoopOp:
                    self.loop(op)
                elif type(op) is k.FunctionOp:
                    self.callee(op)
                elif type(op) is k.CallOp:
                    self.call(op)
                else:
                    self.values.update(zip(op.outputs, self.op(op), strict=False))
        return self.new(wanted)

    def scoped(self, block: Block, wanted: Sequence[Value]) -> list[Value]:
        """Copy the live ops of a block that may not run, and then forget what was learned in it."""
        outer = self.memory, self.checked
        self.memory, self.checked = {g: dict(cells) for g, cells in self.memory.items()}, set(self.checked)
        results = self.contents(block, wanted)
        self.memory, self.checked = outer
        return results

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.CheckOp:
            condition = self.values[op.inputs[0]]
            if condition in self.checked or k.constant_value(condition) == 1:
                return ()
            self.checked.add(condition)
        elif isinstance(op, k.AccessOp) and not op.EFFECTS.orders:
            return self.access(op)
        elif op.EFFECTS.writes:
            self.forget_writes([op])
        return super().op(op)

    def access(self, op: k.AccessOp) -> Sequence[Value]:
        """Copy an access, but reuse known contents for a load, and make an unused atomic add a `+=`."""
        array, indices, values = self.values[op.array], self.new(op.indices), self.new(op.values)
        cells = [(array, *map(_key, full)) for full in self.b.components(array, indices)]
        known = self.memory.setdefault(self.group[op.array], {})
        if type(op) is k.LoadOp:
            if not all(cell in known for cell in cells):
                for cell, value in zip(cells, super().op(op), strict=True):
                    known.setdefault(cell, value)
            return [known[cell] for cell in cells]
        is_sum = type(op) is k.AccumulateOp and not (op.relaxed or op.ordered or op.is_whole)
        stored = [known[cell] for cell in cells if cell in known] if is_sum and self.race_free else []
        zeros = [value for value in stored if k.constant_value(value) == 0]
        for cell in [cell for cell in known if not all(_differ(cell, other) for other in cells)]:
            del known[cell]
        if len(zeros) == len(cells):  # In an adjoint, this follows the store of an update in place.
            sums = [self.b.op(k.AddOp, x, zero) for x, zero in zip(values, zeros, strict=True)]
            return self.b.indexed(k.StoreOp, array, indices, sums)
        if type(op) is k.StoreOp and len(known) < _MOST_CELLS:
            known.update(zip(cells, values, strict=True))
        if type(op) is k.AtomicOp and op.kind.data == "add" and op.output not in self.live:
            marks = {name: each for name, each in op.attributes.items() if name != "kind"}
            return self.b.make(k.AccumulateOp, [array, *indices, *values], (), marks)
        return super().op(op)

    def forget_writes(self, inside: Iterable[Op]) -> None:
        """Forget what some ops may write. After a fence, that includes what other threads may have."""
        for op in inside:
            if type(op) is k.CallOp:
                self.forget_writes(self.effects.get(op.callee, ()))
            if op.EFFECTS.orders:
                self.memory = {
                    group: cells for group, cells in self.memory.items() if group not in self.written
                }
            for array in op.written(self.group):
                self.memory.pop(self.group[array], None)

    def cost(self, op: Op) -> float:
        """What it costs to run `op` where it would not have run: infinity if that is not allowed."""
        if any(shape_of(value.type) for value in op.inputs + op.outputs):
            return float("inf")
        if type(op) is not k.IfOp:
            return getattr(op, "COST", 0) if op.EFFECTS.pure else float("inf")
        if op.is_unlikely:
            return float("inf")
        if op not in self.costs:
            self.costs[op] = sum(
                self.cost(inner) for block in op.blocks for inner in ops(block) if inner in self.live
            )
        return self.costs[op]

    def branch(self, op: k.IfOp) -> None:
        """Copy an `if`: only one side if its condition is a constant, and as selects if it is cheap."""
        b, condition, (then, otherwise) = self.b, self.values[op.inputs[0]], op.blocks
        results, chosen, other = [], [], []
        for result, x, y in zip(op.outputs, k.yielded(then), k.yielded(otherwise), strict=True):
            if result in self.live and x is y:
                self.values[result] = self.values[x]
            elif result in self.live:
                results.append(result)
                chosen.append(x)
                other.append(y)
        new: Sequence[Value]
        if (known := k.constant_value(condition)) is not None:
            new = self.contents(then, chosen) if known else self.contents(otherwise, other)
        elif self.cost(op) <= _SPECULATION_BUDGET:
            pairs = zip(self.contents(then, chosen), self.contents(otherwise, other), strict=True)
            b.location = op.location
            new = [b.select(condition, x, y) for x, y in pairs]
        else:
            new = b.if_(condition, lambda: self.scoped(then, chosen), lambda: self.scoped(otherwise, other))
            self.forget_writes([*walk(then), *walk(otherwise)])
        self.values.update(zip(results, new, strict=True))

    def callee(self, op: k.FunctionOp) -> None:
        """Copy a function without its dead arguments and results."""
        results, calls = k.yielded(op.block), op.calls
        taken = [argument for argument in op.block.args if argument in self.live]
        returned = [n for n in range(len(results)) if any(call.outputs[n] in self.live for call in calls)]

        def body(arguments: Sequence[Value]) -> list[Value]:
            self.values.update(zip(taken, arguments, strict=True))
            return self.contents(op.block, [results[n] for n in returned])

        outer, self.memory, self.checked = (self.memory, self.checked), {}, set()
        self.values[op.output], self.returned[op] = self.function(op, taken, body), returned
        self.memory, self.checked = outer
        effects = [each for each in walk(op.block) if each.EFFECTS.orders or each.written(self.group)]
        callees = {each.callee for each in walk(op.block) if type(each) is k.CallOp}
        self.effects[op] = list(set(effects).union(*(self.effects.get(each, ()) for each in callees)))

    def call(self, op: k.CallOp) -> None:
        pairs = zip(op.arguments, op.callee.block.args, strict=True)
        passed = self.new([argument for argument, parameter in pairs if parameter in self.live])
        results = self.b.call(self.values[op.inputs[0]], passed)
        self.values.update(zip([op.outputs[n] for n in self.returned[op.callee]], results, strict=True))
        self.forget_writes([op])

    def loop(self, op: k.LoopOp) -> None:
        """Copy a loop without its dead and its unchanging carried values, or drop it if it has no trips."""
        count, (counter, *arguments), (go, *following) = (
            self.values[op.inputs[0]],
            op.block.args,
            k.yielded(op.block),
        )
        trips = k.constant_value(count)
        runs, kept = trips is None or trips > 0, []
        for slot, (result, initial) in enumerate(zip(op.outputs, op.inputs[1:], strict=True)):
            if result in self.live and runs and following[slot] is not arguments[slot]:
                kept.append(slot)
            elif result in self.live:
                self.values[result] = self.values[arguments[slot]] = self.values[initial]

        def body(new_counter: Value, carried: Sequence[Value]) -> list[Value]:
            self.values[counter] = new_counter
            self.values.update(zip([arguments[slot] for slot in kept], carried, strict=True))
            return self.scoped(op.block, [go, *(following[slot] for slot in kept)])

        if runs:
            self.forget_writes(walk(op.block))
            results = self.b.loop(count, self.new([op.inputs[1 + slot] for slot in kept]), body)
            self.values.update(zip([op.outputs[slot] for slot in kept], results, strict=True))


_MOST_CELLS = 64
"""With so many scalars of an alias group known, stores add no more: each write is compared with them all."""


def _key(index: Value) -> Value | k.Number:
    number = k.constant_value(index)
    return index if number is None else number


def _differ(first: Cell, second: Cell) -> bool:
    """Whether two cells of one array have different constants for some index."""
    pairs = zip(first[1:], second[1:], strict=False)
    apart = first[0] is second[0] and any(type(x) is type(y) is int and x != y for x, y in pairs)
    return apart and not k.layout(cast(Value, first[0])).overlapping
