"""The loops through which one thread may add to the same element many times."""

from collections import Counter
from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple, TypeGuard, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.types import f32
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.protocol.sums import MOST_ROUNDINGS


class Nest(NamedTuple):
    """The loops around a `+=`, from the outermost."""

    loops: Sequence[k.LoopOp]
    depth: int
    """How many of the loops, from the outermost, its indices depend on. The rest keep to one element."""
    revisiting: Sequence[k.LoopOp]
    """Among the first `depth` loops, those whose trips are not known to reach different elements."""


class Repeats:
    """The `Nest` of each `+=` on f32 in a kernel. Other types need no care: f64 has digits to spare.

    In `for j in range(n): for k in range(m): a[i, j % 8] += v` the depth is 1, and the outer loop revisits.
    """

    def __init__(self, accesses: Accesses) -> None:
        self.accesses = accesses
        self.nests: dict[k.AccumulateOp, Nest] = {}
        self.called: set[Op] = set()
        """The additions that stand in functions. They have no nest, and may return to any element."""
        self._depths: dict[object, int] = {}
        """For each value, how many of the loops around it may change it."""
        if any(_adds_f32(op) for members in accesses.by_group.values() for op in members):
            self._scan(accesses.func.block, [])
        self.sites = Counter((op.array, op.indices) for op in self.nests)
        """For each array and indices, the number of ops that add there."""

    def _scan(self, block: Block, loops: list[k.LoopOp]) -> None:
        depths = self._depths
        depths.update(dict.fromkeys(block.args, len(loops)))
        for op in ops(block):
            if type(op) is k.FunctionOp:
                self.called.update(filter(_adds_f32, walk(op.block)))
                continue
            for region in op.regions:
                self._scan(region.block, [*loops, op] if type(op) is k.LoopOp else loops)
            depth = self._depth(op.inputs) if op.EFFECTS.pure else len(loops)
            depths.update(dict.fromkeys(op.outputs, depth))
            if _adds_f32(op):
                # A tensor is not summed in registers, so every loop around it counts.
                depth = len(loops) if op.is_whole else self._depth(op.indices)
                revisiting = [loop for n, loop in enumerate(loops[:depth]) if not self._advances(op, loop, n)]
                self.nests[op] = Nest(loops, depth, revisiting)

    def _depth(self, values: Sequence[object]) -> int:
        return max((self._depths.get(value, 0) for value in values), default=0)

    def _advances(self, op: k.AccessOp, loop: k.LoopOp, outer_loops: int) -> bool:
        """Whether an index is a multiple of the loop's counter, plus what the loop does not change."""
        counter = loop.block.args[0]
        for terms, _ in map(self.accesses.linear, op.indices):
            if counter in terms and self._depth([t for t in terms if t is not counter]) <= outer_loops:
                return True
        return False

    def are_few(self, sums: Sequence[Op]) -> bool:
        """Whether the code alone shows that `sums` return to an element too seldom to lose accuracy."""
        nests = [self.nests[cast(k.AccumulateOp, op)] for op in sums if op in self.nests]
        few = all(prod(map(most_trips, nest.revisiting)) <= MOST_ROUNDINGS for nest in nests)
        return few and self.called.isdisjoint(sums)

    def are_private(self, updates: Sequence[k.AccessOp]) -> bool:
        """Whether `updates` may be made in place in any launch, with no race and no loss of accuracy."""
        return self.accesses.are_owned(updates) and self.are_few(updates)


def _adds_f32(op: Op) -> TypeGuard[k.AccumulateOp]:
    return type(op) is k.AccumulateOp and k.layout(op.array).element is f32


def most_trips(loop: k.LoopOp) -> float:
    """An upper bound on a loop's trip count, which is infinite if the count is not a constant."""
    count: Value = loop.inputs[0]
    return inf if (trips := k.constant_value(count)) is None else max(trips, 0)
