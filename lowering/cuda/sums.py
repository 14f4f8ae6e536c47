"""Reductions over a whole launch: in each thread's registers, then across its warp, then across its block."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import f64, i32, i64, is_float, local_type
from kerngrad.lowering.cuda import additions, bins
from kerngrad.lowering.cuda.intrinsics import WARP_THREADS, barrier, exchange
from kerngrad.protocol.cuda_abi import BLOCK_THREADS

_WARPS = BLOCK_THREADS // WARP_THREADS
_ROW = _WARPS + 1
"""The words of shared memory for one sum: a part from each warp, then the address."""


class Destination(NamedTuple):
    """The scalar that a sum is added to. If it is `binned`, the address is that of its bins."""

    address: Value
    type: Attribute
    binned: bool


def _wide(type: Attribute) -> Attribute:
    """The type of a running total. Floats take f64, since in f32 a long sum comes to ignore its terms."""
    return f64 if is_float(type) else i64


class Sums:
    """The running totals of a GPU thread. Each is a local of one slot, which LLVM keeps in a register."""

    def __init__(self, b: Builder, targets: Sequence[Destination], compensation: Expr) -> None:
        self.b = b
        self.compensation = compensation
        self.slot = b.constant(0, i32)
        self.totals: dict[Destination, Value] = {}
        for target in dict.fromkeys(targets):
            (self.totals[target],) = b.make(k.LocalOp, (), [local_type(_wide(target.type), 1)])
            b.set(self.totals[target], self.slot, b.constant(0, _wide(target.type)))

    def add(self, target: Destination, term: Value) -> None:
        """Add a term to this thread's total for `target`."""
        total = self._total(target)
        self.b.set(self.totals[target], self.slot, (total + Expr(self.b, term).convert(total.type)).value)

    def finish(self, thread: Expr) -> None:
        """Add each of the block's totals to memory with one atomic. All of its threads must come here."""
        by_type: dict[tuple[Attribute, bool], list[Destination]] = {}
        for target in self.totals:
            by_type.setdefault((target.type, target.binned), []).append(target)
        batches = [
            targets[start : start + BLOCK_THREADS]
            for targets in by_type.values()
            for start in range(0, len(targets), BLOCK_THREADS)
        ]
        if not batches:
            return
        (shared,) = self.b.make(machine.SharedOp, (), [local_type(i64, _ROW * max(map(len, batches)))])
        for batch in batches:
            if batch is not batches[0]:
                barrier(self.b)  # The rows of the last batch may still be in use.
            self._share(batch, shared, thread)
            barrier(self.b)
            self._commit(batch, shared, thread)

    def finish_alone(self) -> None:
        """Add this thread's totals to memory one after another, as no other thread has any."""
        for target in self.totals:
            self._add_to_memory(target, Expr(self.b, target.address), self._total(target))

    def _add_to_memory(self, target: Destination, address: Expr, total: Expr) -> None:
        def run() -> None:
            if target.binned:
                bins.add(address, total)
            else:
                additions.add(address, total.convert(target.type), self.compensation)

        self.b.if_(total.ne(0).value, run)

    def _total(self, target: Destination) -> Expr:
        return Expr(self.b, self.b.get(self.totals[target], self.slot))

    def _share(self, batch: list[Destination], shared: Value, thread: Expr) -> None:
        """Reduce each sum across the warp by butterfly shuffles, and fill its row of shared memory."""
        b, steps = self.b, WARP_THREADS.bit_length() - 1
        parts = [self._total(target) for target in batch]
        for step in range(steps):
            parts = [part + exchange(part, 1 << step) for part in parts]

        def write(column: Expr, words: Sequence[Value]) -> None:
            for row, word in enumerate(words):
                b.set(shared, (column + row * _ROW).value, b.bit_cast(word, i64))

        b.if_(
            (thread & WARP_THREADS - 1).eq(0).value, lambda: write(thread >> steps, [p.value for p in parts])
        )
        b.if_(thread.eq(0).value, lambda: write(thread.lift(_WARPS), [target.address for target in batch]))

    def _commit(self, batch: list[Destination], shared: Value, thread: Expr) -> None:
        """Have thread n add up row n of shared memory, and add the total to its destination."""
        b, type = self.b, batch[0].type

        def add_row() -> None:
            *parts, address = (Expr(b, b.get(shared, (thread * _ROW + n).value)) for n in range(_ROW))
            total = reduce(add, [part.bit_cast(_wide(type)) for part in parts])
            self._add_to_memory(batch[0], address, total)

        b.if_((thread < len(batch)).value, add_row)
