"""Loop distribution: a kernel without some of its reductions, and each of those as a kernel of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, ops, producer
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, replace, set_body
from kerngrad.dialects.types import array_type, f64, i1, i32, info
from kerngrad.passes.analysis.accesses import Linear
from kerngrad.passes.analysis.ordering import enclosing
from kerngrad.passes.nests.reductions import Reduction, Reductions, Skew, Variable, free_operands
from kerngrad.passes.optimize.simplify import Simplify
from kerngrad.protocol.code import Role


@dataclass(frozen=True)
class RemoveReductions(ThreadPass):
    """Take the reductions with some `numbers` out of a kernel, and store the values that they need from it.

    `reductions.py` finds and numbers them, and `extract-reduction` gives the kernel that takes the place of
    each. The checks stay here, so this kernel runs first.

        %d = ...                                        %d = ...
        kernel.loop %k < %n {                     ->    kernel.store %temporary[%i, %j], %d
          kernel.accumulate %w[%k, %j], %d * %x
        }
    """

    name = "remove-reductions"

    numbers: tuple[int, ...] = ()

    def run(self, func: k.FuncOp) -> None:
        found = Reductions(func)
        chosen = [_candidate(self, found, number) for number in dict.fromkeys(self.numbers)]
        for value, array in _add_temporaries(found, found.temporaries(chosen)).items():
            op = producer(value)
            b = Builder(func.block, (op or cast(Op, value.owner.parent_op())).location)
            b.block = cast(Block, op.parent if op else value.owner)
            b.anchor = op.next_op if op else b.block.first_op
            variables = found.axes_of(value)
            b.store(array, [b.thread_id(v) if isinstance(v, int) else v for v in variables], [value])
        for reduction in chosen:
            for addition in reduction.additions:
                replace(addition, ())
        Simplify().run(func)


@dataclass(frozen=True)
class ExtractReduction(ThreadPass):
    """Replace a kernel by the loop nest of one of its reductions, which sums in registers.

    It takes the kernel's arguments, the temporaries that it reads, and then the extent of each old variable
    and the length of a block. Its launch has an axis for each variable that selects the element.

        thread i, j:                                thread k, j:
          kernel.loop %k < %n {               ->      %s = kernel.loop %i < %m { ... %t[%i, %j] * %x }
            kernel.accumulate %w[%k, %j], %d * %x     kernel.accumulate %w[%k, %j], %s
    """

    name = "extract-reduction"

    number: int = 0
    across: bool = False
    """Whether to make a summed variable the launch's last axis, if that has the contiguous operands."""
    cut: int = -1
    """Which of the other summed variables is strip-mined into blocks, if any. Blocks are added up in f64."""
    parallel: bool = False
    """Whether the blocks, and the summed variables outside them, are the launch's first axes."""

    def run(self, func: k.FuncOp) -> None:
        found = Reductions(func)
        reduction = _candidate(self, found, self.number)
        across = found.across(reduction) if self.across else None
        summed = [v for v in reduction.summed if v != across]
        if self.across and across is None:
            raise self.refuse(reduction.additions[0], "no summed variable suits the lanes")
        if not -1 <= self.cut < len(summed) or (self.parallel and self.cut < 0):
            raise self.refuse(reduction.additions[0], f"it cannot cut summed variable {self.cut} into blocks")
        temporaries = _add_temporaries(found, reduction.expanded)
        extents = [func.add_argument(i32, f"extent{n}_") for n in range(len(reduction.variables))]
        length = func.add_argument(i32, "block")
        b = fresh_body(func)
        b.location = reduction.additions[0].location
        arguments: dict[Value, Value] = dict(zip(func.block.args, b.entry.args, strict=True))
        nest = _Nest(b, found, reduction, arguments, temporaries)
        nest.extents = {v: arguments[x] for v, x in zip(reduction.variables, extents, strict=True)}
        axes = nest.build(summed, across, self.cut, arguments[length], self.parallel)
        set_body(func, b)
        func.attributes["rank"] = integer_attr(axes)
        func.attributes.pop("batch_axes", None)


def _candidate(user: ThreadPass, found: Reductions, number: int) -> Reduction:
    if not 0 <= number < len(found.candidates):
        raise user.refuse(found.func, f"there is no reduction {number}")
    return found.candidates[number]


def _add_temporaries(found: Reductions, values: Sequence[Value]) -> dict[Value, Value]:
    """Give a kernel a dense array for each of some values, with an axis for each of its variables."""
    arrays = {}
    for number, value in enumerate(values):
        shape = (None,) * len(found.variables_of(value))
        type = array_type(value.type, shape, (*shape[1:], info(value.type).size), padded=True)
        arrays[value] = found.func.add_array(type, k.Extra(Role.TEMPORARY, number))
    return arrays


_Body = Callable[[Sequence[Value]], Sequence[Value]]
"""Builds the code that adds some terms to the given sums, and gives the new sums."""


class _Nest:
    """Builds the new nest of a reduction."""

    extents: dict[Variable, Value]

    def __init__(
        self,
        b: Builder,
        found: Reductions,
        reduction: Reduction,
        arguments: dict[Value, Value],
        temporaries: dict[Value, Value],
    ) -> None:
        self.b, self.found, self.reduction = b, found, reduction
        self.arguments, self.temporaries = arguments, temporaries
        self.at: dict[Variable | Skew, Value] = {}
        """The value of each variable of the new nest, where the builder stands."""
        self.groups = found.accumulators(reduction)
        self.is_guarded = False
        """Whether an addition has a condition. If it never runs, its indices may be out of bounds."""

    def build(
        self, summed: Sequence[Variable], across: Variable | None, cut: int, length: Value, parallel: bool
    ) -> int:
        """Build the body, and give the rank of its launch. See the options of `extract-reduction`."""
        b, first = self.b, self.reduction.additions[0]
        outer, inner = summed[: cut + 1], summed[cut + 1 :]
        axes = [*(outer if parallel else ()), *self.reduction.kept, *([] if across is None else [across])]
        self.at = {each: b.thread_id(axis) for axis, each in enumerate(axes)}
        zeros = [b.constant(0.0, value.type) for _ in self.groups for value in first.values]

        def block(sums: Sequence[Value]) -> Sequence[Value]:
            start = Expr(b, self.at[outer[-1]]) * Expr(b, length)
            count = (Expr(b, self.extents[outer[-1]]) - start).apply(k.MinOp, Expr(b, length))
            return self._loop(outer[-1], count.value, self._loops(inner, self._terms), sums, start)

        def wide_block(totals: Sequence[Value]) -> list[Value]:
            return [b.op(k.AddOp, x, b.convert(y, f64)) for x, y in zip(totals, block(zeros), strict=True)]

        def blocks(totals: Sequence[Value]) -> Sequence[Value]:
            count = (Expr(b, self.extents[outer[-1]]) - 1) // Expr(b, length) + 1
            return self._loop(outer[-1], count.value, wide_block, totals)

        if not outer:
            sums = self._loops(inner, self._terms)(zeros)
        elif parallel:
            sums = block(zeros)
        else:
            totals = self._loops(outer[:-1], blocks)([b.constant(0.0, f64)] * len(zeros))
            sums = [b.convert(total, zeros[0].type) for total in totals]
        size = len(first.values)
        for n, group in enumerate(self.groups):
            self._commit(group[0], sums[n * size : (n + 1) * size])
        return len(axes)

    def _loop(
        self, variable: Variable, count: Value, body: _Body, sums: Sequence[Value], start: Expr | None = None
    ) -> Sequence[Value]:
        def trip(counter: Value, carried: Sequence[Value]) -> Sequence[Value]:
            self.at[variable] = counter if start is None else (start + Expr(self.b, counter)).value
            return body(carried)

        return self.b.for_(count, sums, trip)

    def _loops(self, variables: Sequence[Variable], body: _Body) -> _Body:
        """`body` within a loop over each of some variables."""
        if not variables:
            return body
        inner = self._loops(variables[1:], body)
        return lambda sums: self._loop(variables[0], self.extents[variables[0]], inner, sums)

    def _terms(self, sums: Sequence[Value]) -> list[Value]:
        """Add the terms of all additions, for one value of each variable."""
        following, size = list[Value](), len(sums) // len(self.groups)
        for n, group in enumerate(self.groups):
            own = sums[n * size : (n + 1) * size]
            for addition in group:
                own = self._term(addition, own)
            following += own
        return following

    def _term(self, addition: k.AccumulateOp, sums: Sequence[Value]) -> Sequence[Value]:
        """Add the values of one addition to `sums`, if the old kernel would have reached it."""
        b, point = self.b, _Point(self, addition)
        b.location = addition.location
        nested = zip(enclosing(addition), [addition, *enclosing(addition)], strict=False)
        invariant = self.found.accesses.invariant
        tests = [(x, y) for x, y in nested if type(x) is k.IfOp or x.inputs[0] not in invariant][::-1]
        self.is_guarded |= bool(tests or point.in_range)

        def guarded(condition: Value, tests: Sequence[tuple[Op, Op]]) -> Sequence[Value]:
            def then() -> Sequence[Value]:
                if tests:
                    return guarded(point.reaches(*tests[0]), tests[1:])
                return [point.plus(total, x) for total, x in zip(sums, addition.values, strict=True)]

            return b.if_(condition, then, lambda: sums)

        # Conditions without loads are joined, so that they leave the loops together.
        condition = b.constant(1, i1)
        for each in point.in_range:
            condition = b.op(k.AndOp, condition, each)
        while tests and point.is_pure(tests[0][0].inputs[0]):
            condition = b.op(k.AndOp, condition, point.reaches(*tests.pop(0)))
        return guarded(condition, tests)

    def _commit(self, addition: k.AccumulateOp, sums: Sequence[Value]) -> None:
        """Add the finished sums to the array."""
        b, skews = self.b, {each.position: each for each in self.reduction.kept if isinstance(each, Skew)}
        b.location = addition.location

        def add() -> None:
            point = _Point(self, None)
            indices = [
                self.at[skews[n]] if n in skews else point.of(x) for n, x in enumerate(addition.indices)
            ]
            b.accumulate(self.arguments[addition.array], indices, sums)

        some = b.constant(not self.is_guarded, i1)
        for total in sums:
            some = b.op(k.OrOp, some, Expr(b, total).ne(0.0).value)
        b.if_(some, add)


class _Point(Rebuilder):
    """Rematerializes values of the old kernel on demand, for one value of each of its variables."""

    def __init__(self, nest: _Nest, addition: k.AccumulateOp | None) -> None:
        """The variables are those at which `addition` adds to the element of the new nest's thread."""
        super().__init__(nest.b, nest.arguments)
        self._nest, self._found = nest, nest.found
        self._at: dict[Variable | Skew, Value] = dict(nest.at)
        self._skews: list[tuple[Linear, Value]] = []
        self.in_range: list[Value] = []
        """The conditions that the solved variables lie within the old launch."""
        for each in nest.reduction.kept:
            if isinstance(each, Skew) and addition is not None:
                form = nest.found.form(addition, each.position)
                self._skews.append((form, nest.at[each]))
                rest = self._linear(form.plus(Linear({each.solved: 1}, 0), -form.terms[each.solved]))
                solved = (Expr(self.b, nest.at[each]) - rest) * form.terms[each.solved]
                self._at[each.solved] = solved.value
                self.in_range.append(self.b.op(k.InRangeOp, solved.value, nest.extents[each.solved]))

    def _linear(self, form: Linear) -> Expr:
        total = Expr(self.b, self.b.constant(form.offset, i32))
        for atom, weight in form.terms.items():
            total += Expr(self.b, self._at[atom] if isinstance(atom, int) else self.of(atom)) * weight
        return total

    def of(self, old: Value) -> Value:
        """The new value of an old one."""
        if old not in self.values:
            self.values[old] = self._rematerialize(old)
        return self.values[old]

    def _rematerialize(self, old: Value) -> Value:
        b, nest, form = self.b, self._nest, self._found.accesses.linear(old)
        if old in self._at:
            return b.convert(self._at[old], old.type)
        if old in nest.temporaries:
            indices = [self._at[v] for v in self._found.axes_of(old)]
            return b.load(self.values[nest.temporaries[old]], indices)[0]
        for skewed, value in self._skews:
            if old.type is i32 and form.terms == skewed.terms:
                return (Expr(b, value) + (form.offset - skewed.offset)).value
        op = cast(Op, producer(old))
        if isinstance(op, k.LaunchAxisOp):
            return (self._at if type(op) is k.ThreadIdOp else nest.extents)[op.integer("axis")]
        for operand in free_operands(op):
            self.of(operand)
        self.values.update(zip(op.outputs, self.op(op), strict=True))
        return self.values[old]

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        for op in ops(block)[:-1]:
            if isinstance(op, k.LaunchAxisOp):
                self.of(op.output)
            elif type(op) is not k.CheckOp:
                self.values.update(zip(op.outputs, self.op(op), strict=True))
        return self.new(k.yielded(block))

    def is_pure(self, old: Value) -> bool:
        """Whether a value follows from the variables and the arguments with no load."""
        pending, seen = [old], set[Value]()
        while pending:
            if (value := pending.pop()) in self._nest.temporaries:
                return False
            if value not in seen and (op := producer(value)):
                if not op.EFFECTS.pure:
                    return False
                seen.add(value)
                pending += op.inputs
        return True

    def reaches(self, outer: Op, inner: Op) -> Value:
        """Whether a thread that has reached an `if` or a loop goes on to an op in it."""
        control = self.of(outer.inputs[0])
        if type(outer) is k.LoopOp:
            return self.b.op(k.LtOp, self.of(outer.block.args[0]), control)
        return control if inner.parent_region() is outer.regions[0] else self.b.op(k.NotOp, control)

    def plus(self, total: Value, term: Value) -> Value:
        """`total` plus an old value, fused if that is a product."""
        op = producer(term)
        if type(op) is k.MulOp and term not in self._nest.temporaries:
            return self.b.op(k.FmaOp, self.of(op.lhs), self.of(op.rhs), total)
        return self.b.op(k.AddOp, total, self.of(term))
