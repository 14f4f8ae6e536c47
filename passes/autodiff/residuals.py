"""Residuals: values that an adjoint needs and cannot recompute, saved by the forward launch.

They are the results of atomics, and loads that may see their own thread's writes. They are kept in
ordinary arrays, so no later pass knows about them. If the launch alone decides how often a thread computes a
value, that has a `slot` array, with an element for each trip of its loops and each thread. Other values in
loops go to a chain of `pages` for each thread, which starts at the page of its own number. The last word of a
page names the next one, taken from `page_count`.
A cursor into that chain is carried through the control flow like any other integer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import cast

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.expr import Expr, thread_number
from kerngrad.dialects.rewriting import Carrier, ThreadPass, dce, fresh_body, set_body
from kerngrad.dialects.types import SCALARS, array_type, i1, i32, i64, info, like, u32, u64
from kerngrad.passes.analysis.accesses import Accesses, loop_depth
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.ordering import enclosing
from kerngrad.passes.autodiff.reverse import differentiate
from kerngrad.passes.tensors.split import split_accesses
from kerngrad.protocol.code import Role

_COUNT_OPS = k.AddOp, k.SubOp, k.MulOp, k.NegOp, k.MinOp, k.MaxOp
"""The ops that the host evaluates exactly, and `_MOST_COUNT_OPS` bounds the search through them."""
_MOST_COUNT_OPS = 64


@dataclass(frozen=True)
class PlanResiduals(ThreadPass):
    """Mark the values that the forward launch must save for its adjoint.

    It differentiates a copy of the kernel, and sees which of the values that cannot be recomputed are used.

        %slot = kernel.atomic %n[], %one {kind = "add"}    ->    ... {kind = "add", residual}
    """

    name = "plan-residuals"

    def run(self, func: k.FuncOp) -> None:
        has_atomics = any(type(op) is k.AtomicOp and op.output.first_use for op in walk(func.block))
        if has_atomics or Accesses(func).clobbered():
            clone = func.clone()
            originals = dict(zip(walk(clone.block), walk(func.block), strict=True))
            needed = {originals[op] for op in differentiate(clone, Activity(clone))}
            for op in needed:
                op.attributes["residual"] = UnitAttr()
            split_accesses(func, needed)


@dataclass(frozen=True)
class SaveResiduals(ThreadPass):
    """Make the forward launch save the values that `plan-residuals` marked.

    %v = kernel.load %x[%j] {residual}    ->    %v = kernel.load %x[%j]
                                              kernel.store %slot_0[%i], %v
    """

    name = "save-residuals"

    def run(self, func: k.FuncOp) -> None:
        _ResidualRewriter.apply(func, writing=True)


@dataclass(frozen=True)
class LoadResiduals(ThreadPass):
    """Take the values that `plan-residuals` marked from where they were saved, ready for `autodiff-reverse`.

    %v = kernel.load %x[%j] {residual}    ->    %0 = kernel.load %x[%j]
                                              %1 = kernel.load %slot_0[%i]
                                              %v = kernel.recorded %0, %1
    """

    name = "load-residuals"

    def run(self, func: k.FuncOp) -> None:
        _ResidualRewriter.apply(func, writing=False)


def loops_around(op: Op) -> list[k.LoopOp]:
    """The loops around an op, from the outermost."""
    return [each for each in enclosing(op) if type(each) is k.LoopOp][::-1]


def _is_counted(op: Op) -> bool:
    """Whether an op runs in each trip of its loops, whose counts the host can work out from the launch."""
    around = list(enclosing(op))
    if k.function_around(op) or any(type(each) is not k.LoopOp for each in around):
        return False
    if any(k.constant_value(k.yielded(loop.regions[0].block)[0]) != 1 for loop in around):
        return False
    pending = [loop.inputs[0] for loop in around]
    for _ in range(_MOST_COUNT_OPS):
        if not pending:
            return True
        value = pending.pop()
        if value.type is not i32:
            return False
        if (source := producer(value)) is None:
            if type(value.owner.parent_op()) is not k.FuncOp:
                return False
        elif type(source) in _COUNT_OPS:
            pending += source.inputs
        elif type(source) not in (k.ConstantOp, k.DimOp, k.LaunchDimOp):
            return False
    return False


def _word_count(op: Op) -> int:
    """The number of 32-bit words that an op's results take in a page."""
    return len(op.outputs) * (2 if info(op.outputs[0].type).bits == 64 else 1)


class _ResidualRewriter(Carrier):
    """Copies a kernel with the loads or stores of its residuals. One class does both, so that they agree."""

    @classmethod
    def apply(cls, func: k.FuncOp, writing: bool) -> None:
        residuals = [op for op in walk(func.block) if op.attributes.pop("residual", None) and op.results]
        marks = writing and any(type(op) is k.MarkWinnerOp for op in walk(func.block))
        if residuals or marks:
            rewriter = cls(func, residuals, writing)
            rewriter.block(func.block, rewriter.b.entry.args)
            set_body(func, rewriter.b)
            dce(func)

    def __init__(self, func: k.FuncOp, residuals: list[Op], writing: bool) -> None:
        self.writing = writing
        self.rank = func.integer("rank")
        self.paged = {op for op in residuals if loop_depth(op) and not _is_counted(op)}
        self.slots: dict[Op, Value] = {}
        for number, op in enumerate(op for op in residuals if op not in self.paged):
            # The block keeps its shape, since as one vector the scalars of a small matrix may be a large one.
            element, block = op.outputs[0].type, cast(k.AccessOp, op).shape or (1,)
            strides = [prod(block[n:]) * info(element).size for n in range(len(block) + 1)]
            outer = (None,) * (loop_depth(op) + self.rank)
            slot = array_type(element, (*outer, *block), (*outer[1:], *strides))
            self.slots[op] = func.add_array(slot, k.Extra(Role.SLOT, number))
        if self.paged:
            self.page_size = max(32, 4 * max(map(_word_count, self.paged)) + 1)
            pages = array_type(u32, (None, self.page_size), (4 * self.page_size, 4))
            self.pages = func.add_array(pages, k.Extra(Role.PAGES, 0))
            self.page_count = func.add_array(array_type(i64, (), ()), k.Extra(Role.PAGE_COUNT, 0))
        b = fresh_body(func)
        cursor = [thread_number(b, func, i32).value, b.constant(0, i32)] if self.paged else []
        super().__init__(b, self.paged, cursor)  # the page, and the word within it

    def op(self, op: Op) -> Sequence[Value]:
        if self.writing and type(op) is k.MarkWinnerOp:
            return ()
        results = super().op(op)
        if op not in self.slots and op not in self.paged:
            return results
        saved = self._paged(op, results) if op in self.paged else self._slot(op, results)
        return (
            results
            if self.writing
            else [self.b.op(k.RecordedOp, *pair) for pair in zip(results, saved, strict=True)]
        )

    def _slot(self, op: Op, results: Sequence[Value]) -> Sequence[Value]:
        """Save or load the results of an op, in the element of its `slot` array for this trip and thread."""
        counters = self.new([loop.block.args[0] for loop in loops_around(op)])
        slot, thread = self.values[self.slots[op]], [*counters, *map(self.b.thread_id, range(self.rank))]
        if not self.writing:
            return self.b.load(slot, thread)
        self.b.store(slot, thread, results)
        return results

    def _paged(self, op: Op, results: Sequence[Value]) -> Sequence[Value]:
        """Save or load the results of an op in a loop, at the cursor, and advance the cursor."""
        b, pages, count = self.b, self.values[self.pages], _word_count(op)
        full = Expr(b, self.carried[1]) > self.page_size - 1 - count
        page, start = b.if_(full.value, self._turn_page, lambda: self.carried)
        *cells, end = ((Expr(b, start) + offset).value for offset in range(count + 1))
        self.carried = page, end
        if self.writing:
            words = [word for value in results for word in _split(Expr(b, value))]
            for cell, word in zip(cells, words, strict=True):
                b.store(pages, [page, cell], [word.value])
            return results
        words, size = [Expr(b, b.load(pages, [page, cell])[0]) for cell in cells], count // len(results)
        return [_join(words[size * n : size * (n + 1)], value).value for n, value in enumerate(results)]

    def _turn_page(self) -> list[Value]:
        """The cursor at the start of the next page, which a writer allocates and a reader looks up."""
        b, pages = self.b, self.values[self.pages]
        link = [self.carried[0], b.constant(self.page_size - 1, i32)]
        if self.writing:
            page = b.atomic("add", self.values[self.page_count], (), b.constant(1, i64))
            b.check(
                b.op(k.LtOp, page, b.convert(b.dim(pages, 0), i64)),
                "residuals",
                "the pages of residuals are full",
            )
            b.store(pages, link, [b.convert(page, u32)])
        else:
            (page,) = b.load(pages, link)
        return [b.convert(page, i32), b.constant(0, i32)]


def _split(value: Expr) -> list[Expr]:
    """The bits of a scalar as 32-bit words, the low one first."""
    bits = value if value.type is i1 else value.bit_cast(like(value.type, "u"))
    return [bits.convert(u32), (bits >> 32).convert(u32)] if bits.type is u64 else [bits.convert(u32)]


def _join(words: Sequence[Expr], like_this: Value) -> Expr:
    """The scalar of the type of `like_this` that `_split` turned into `words`."""
    if like_this.type is i1:
        return words[0].ne(0)
    bits = words[0].convert(SCALARS[f"u{info(like_this.type).bits}"])
    return (bits | words[1].convert(u64) << 32 if len(words) == 2 else bits).bit_cast(like_this.type)
