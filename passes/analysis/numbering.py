"""Value numbering: which values are equal because they are computed alike, from the same memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, ops, walk


class Numbering:
    """The value numbers of a kernel. Two values with the same number are equal wherever both are in scope.

    Unlike the builder's CSE, this sees through loads, branches, loops and calls, as in `h[bin(x[i])]`.
    """

    def __init__(self, func: k.FuncOp) -> None:
        self._group = func.alias_groups()
        self._numbers: dict[Hashable, int] = {}
        self._of: dict[Value, int] = {}
        self._versions: dict[int, int] = defaultdict(int)
        """For each alias group, a number that changes whenever its memory may."""
        self._visit(func.block, 0)

    def of(self, values: Iterable[Value]) -> tuple[int, ...]:
        """The number of each of `values`."""
        return tuple(self._of[value] for value in values)

    def _define(self, values: Iterable[Value], key: Hashable) -> None:
        for position, value in enumerate(values):
            self._of[value] = self._numbers.setdefault((key, position, id(value.type)), len(self._numbers))

    def _visit(self, block: Block, depth: int) -> None:
        self._define(block.args, depth)
        for op in ops(block):
            # A load early in a loop may see what a later op wrote in the trip before.
            for inner in walk(op.block) if type(op) is k.LoopOp else [op]:
                for array in inner.written(self._group):
                    self._versions[self._group[array]] += 1
            key: Hashable = op
            if type(op) is k.FunctionOp:
                self._visit(op.block, depth + 1)
            elif type(op) is k.CallOp:
                key = self.of(op.inputs)  # After `inline`, no function reads what the kernel writes.
            elif op.regions:
                for region in op.regions:
                    self._visit(region.block, depth + 1)
                key = type(op), self.of(op.inputs), *(self.of(k.yielded(r.block)) for r in op.regions)
            elif type(op) is k.LoadOp:
                key = self.of(op.inputs), self._versions[self._group[op.array]]
            elif op.EFFECTS.pure:
                key = type(op), self.of(op.inputs), *op.attributes.values()
            self._define(
                op.outputs, op if type(op) is k.ConstantOp and type(op.number.data) is float else key
            )
