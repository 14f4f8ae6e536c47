"""Finds the `+=` that could have a loop nest of their own, as the gradients of a sum of products can.

An adjoint keeps the loop order of its forward kernel, so each of its trips adds to memory. In a nest of its
own, the variables that select the element go outside, and the others are summed over in registers:

    thread i, j:                                 thread i, j:       t[i, j] = d
      d = ...                                    thread k, j:
      for k:                              ->       for i:  sum += t[i, j] * x[i, k]
        w'[k, j] += d * x[i, k]                    w'[k, j] += sum

The *variables* of an addition are the launch's axes and the counters of the loops around it. What it needs
is rematerialized in the new nest, or else *expanded*: stored in a temporary array, as `d` is. An index such
as `i + u` is *skewed*: the new nest runs over its values, and works out `i` from those.

This is legal if the kernel touches the array in no other way, since then the additions commute with all else.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, producer, walk, with_nested
from kerngrad.dialects.types import f32, i32, is_float, scalar_name, shape_of
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.accesses import Accesses, Atom, Linear
from kerngrad.passes.analysis.footprints import Footprints
from kerngrad.passes.analysis.ordering import enclosing
from kerngrad.passes.analysis.strides import stepped_axis
from kerngrad.passes.analysis.uniformity import Dependences
from kerngrad.protocol import nests

Variable = Atom
"""An axis of the launch, or the counter of a loop."""

_MOST_OPS = 2000
_MOST_ACCUMULATORS = 32
_MOST_DILATION = 8
"""The greatest weight of another variable in a skewed index. With more, the new nest would mostly idle."""
_CHEAP = 2
"""The cost up to which a value from outside the loop is rematerialized, and not expanded."""
_REPEATED_PER_SCALAR = 6
"""The work that the new nest may do a second time, for each scalar that no longer goes to memory."""
_FEWEST_SHARERS = 4
"""A value that varies as much as the additions do is worth expanding only if so many of them use it."""


class Skew(NamedTuple):
    """An index that becomes a variable of the new nest, in place of the `solved` one."""

    position: int
    solved: Variable


class Reduction(NamedTuple):
    """Additions to one array, in the same loops, whose indices differ only by constants."""

    additions: Sequence[k.AccumulateOp]
    variables: Sequence[Variable]
    kept: Sequence[Variable | Skew]
    summed: Sequence[Variable]
    expanded: Sequence[Value]
    loads: Sequence[k.LoadOp]
    """The loads that the new nest repeats."""


def loop_of(counter: Variable) -> k.LoopOp:
    return cast(k.LoopOp, cast(Value, counter).owner.parent_op())


class Reductions:
    """The candidates for loop distribution in one kernel, in program order."""

    def __init__(self, func: k.FuncOp) -> None:
        self.func, self.accesses = func, Accesses(func)
        body = list(walk(func.block))
        groups: dict[object, list[k.AccumulateOp]] = defaultdict(list)
        if not (func.sequential or func.library or self.accesses.fenced or len(body) > _MOST_OPS):
            for op in body:
                if type(op) is k.AccumulateOp and self._may_move(op):
                    terms = (frozenset(self.accesses.linear(index).terms.items()) for index in op.indices)
                    groups[op.array, tuple(self.variables_of(op)), *terms].append(op)
        self.candidates = [found for each in groups.values() if (found := self._reduction(each))]

    @cached_property
    def _dependences(self) -> Dependences:
        return Dependences(self.func)

    def varying_with(self, variable: Variable) -> Dependences.Set:
        """The values that may change with a variable."""
        if isinstance(variable, int):
            return self._dependences.on_axis(variable)
        return self._dependences.on_loop(loop_of(variable))

    def variables_of(self, node: Op | Value) -> list[Variable]:
        """The launch's axes, and then the counters of the loops around an op or a value's definition."""
        op = node if isinstance(node, Op) else producer(node) or ops(cast(Block, node.owner))[0]
        loops = [each for each in enclosing(op) if type(each) is k.LoopOp]
        return [*range(self.func.integer("rank")), *(loop.block.args[0] for loop in reversed(loops))]

    def axes_of(self, value: Value) -> list[Variable]:
        """The variables that index an expanded value's temporary. The lanes' is last, for vector stores."""
        lanes = self.func.lane_axis
        return [*(v for v in self.variables_of(value) if v != lanes), lanes]

    def _may_move(self, op: k.AccumulateOp) -> bool:
        accesses = self.accesses
        return (
            is_float(op.values[0].type)
            and not (op.is_whole or op.relaxed or k.function_around(op))
            and not accesses.invariant.issuperset(op.indices)
            and not accesses.other_than(accesses.group[op.array], k.AccumulateOp)
            and all(self._may_interchange(each) for each in enclosing(op) if type(each) is k.LoopOp)
        )

    def _may_interchange(self, loop: k.LoopOp) -> bool:
        if k.constant_value(k.yielded(loop.block)[0]) != 1:
            return False
        # A triangular nest would become square. If all threads share it, `unroll-and-jam` does better.
        axes = range(self.func.integer("rank"))
        is_triangle = loop.count not in self.accesses.invariant and len(axes) > 1
        return not is_triangle or any(loop.count in self.varying_with(axis) for axis in axes)

    def _reduction(self, additions: Sequence[k.AccumulateOp]) -> Reduction | None:
        variables, indices = self.variables_of(additions[0]), additions[0].indices
        selecting = [[v for v in variables if index in self.varying_with(v)] for index in indices]
        kept: dict[Variable | Skew, None] = {}
        for position, own in enumerate(selecting):
            elsewhere = {v for n, others in enumerate(selecting) if n != position for v in others}
            solved = self._solved(additions, position, own)
            is_skewed = solved is not None and solved not in elsewhere
            kept |= {Skew(position, cast(Variable, solved)): None} if is_skewed else dict.fromkeys(own)
        gone = {each.solved if isinstance(each, Skew) else each for each in kept}
        summed = [v for v in variables if v not in gone]
        rank = self.func.integer("rank")
        # `plan-accumulation` sums over a thread's innermost loops by itself.
        is_innermost = summed == variables[max(len(variables) - len(summed), rank) :]
        if not kept or (is_innermost and not (summed and any(isinstance(each, Skew) for each in kept))):
            return None
        found = Reduction(additions, variables, list(kept), summed, (), ())
        if len(self.accumulators(found)) * len(additions[0].values) > _MOST_ACCUMULATORS:
            return None
        return self._sliced(found)

    def _solved(
        self, additions: Sequence[k.AccumulateOp], position: int, own: Sequence[Variable]
    ) -> int | None:
        """The axis of the launch that an index is worth solving for, if several threads give it one value."""
        forms = [self.accesses.linear(op.indices[position]) for op in additions]
        terms = {atom: w for atom, w in forms[0].terms.items() if atom not in self.accesses.invariant}
        if set(terms) != set(own) or any(abs(weight) > _MOST_DILATION for weight in terms.values()):
            return None
        if len(terms) == 1 == len({form.offset for form in forms}):
            return None
        is_plain = all(op.indices[position].type is i32 for op in additions) and all(
            isinstance(atom, int) or atom.type is i32 for atom in forms[0].terms
        )
        is_outer = position < k.layout(additions[0].array).rank
        axes = [atom for atom, weight in terms.items() if isinstance(atom, int) and abs(weight) == 1]
        return axes[0] if axes and is_plain and is_outer else None

    def accumulators(self, reduction: Reduction) -> list[list[k.AccumulateOp]]:
        """The additions, grouped by the element that one thread of the new nest adds them to."""
        skewed = {each.position for each in reduction.kept if isinstance(each, Skew)}
        groups: dict[object, list[k.AccumulateOp]] = defaultdict(list)
        for op in reduction.additions:
            forms = (self.accesses.linear(x) for n, x in enumerate(op.indices) if n not in skewed)
            groups[tuple(form.offset for form in forms)].append(op)
        return list(groups.values())

    def form(self, op: k.AccessOp, position: int) -> Linear:
        return self.accesses.linear(op.indices[position])

    def controls(self, op: Op) -> list[Value]:
        """The conditions and the counts that decide whether an op runs."""
        return [outer.inputs[0] for outer in enclosing(op)]

    def _sliced(self, reduction: Reduction) -> Reduction | None:
        """A reduction with the backward slice of its additions, or None if that would not pay."""
        additions, depth = reduction.additions, len(reduction.variables)
        is_flat = depth == self.func.integer("rank") and len(additions) >= _FEWEST_SHARERS
        # The indices are needed after the sum too, where a temporary has no one element for them.
        of_indices = self._slice([index for op in additions for index in op.indices], reduction.variables)
        needed = [value for op in additions for value in (*op.values, *self.controls(op))]
        if of_indices is None or of_indices[1]:
            return None
        found = self._slice(needed, reduction.variables, depth)
        if found is None and is_flat:
            found = self._slice(needed, reduction.variables, depth + 1, additions)
        if found is None:
            return None
        repeated, expanded = found
        inner = [op for op in repeated if len(self.variables_of(op)) == depth]
        scalars = sum(len(op.values) for op in additions)
        if _cost(self._needed_elsewhere(inner, additions)) > _REPEATED_PER_SCALAR * scalars:
            return None
        loads = [op for op in (*repeated, *of_indices[0]) if type(op) is k.LoadOp]
        return reduction._replace(expanded=expanded, loads=loads)

    def _slice(
        self,
        needed: Iterable[Value],
        variables: Sequence[Variable],
        depth: int = 0,
        sharers: Sequence[Op] = (),
    ) -> tuple[list[Op], list[Value]] | None:
        """The ops to rematerialize for some values and the values to expand, or None if some are neither.

        Only a value with fewer variables than `depth` may be expanded. Given `sharers`, it must also stand
        where all of those can use it.
        """
        repeated, expanded, pending = dict[Op, None](), dict[Value, None](), list(needed)
        while pending:
            value = pending.pop()
            op = producer(value)
            if value in variables or op in repeated or (op is None and value in self.accesses.invariant):
                continue
            is_outside = len(self.variables_of(value)) < depth and not shape_of(value.type)
            if sharers:
                is_outside &= len(list(value.uses)) >= _FEWEST_SHARERS
            if is_outside and not self._is_cheap(value, variables):
                expanded[value] = None
            elif op is not None and self._is_repeatable(op):
                repeated[op] = None
                pending += free_operands(op)
            else:
                return None
        return list(repeated), list(expanded)

    def _is_repeatable(self, op: Op) -> bool:
        """Whether an op gives the same results after the kernel has ended, with no loop."""
        for inner in with_nested(op):
            if any(shape_of(value.type) for value in inner.outputs):
                return False
            if type(inner) is k.LoadOp:
                if self.accesses.writes(self.accesses.group[inner.array]):
                    return False
            elif not (inner.EFFECTS.pure or type(inner) in (k.IfOp, k.YieldOp, k.CheckOp)):
                return False
        return True

    def _is_cheap(self, value: Value, variables: Sequence[Variable]) -> bool:
        found = self._slice([value], variables)
        return found is not None and _cost(op for op in found[0] if not self._is_invariant(op)) <= _CHEAP

    def _is_invariant(self, op: Op) -> bool:
        return self.accesses.invariant.issuperset(op.outputs)

    def _needed_elsewhere(self, repeated: Sequence[Op], additions: Sequence[Op]) -> list[Op]:
        """Those of the `repeated` ops that the kernel still needs when the additions are gone."""
        own = {inner for op in repeated for inner in with_nested(op)}.union(additions)
        pending = [
            op for op in repeated if any(use.operation not in own for x in op.outputs for use in x.uses)
        ]
        found = set[Op]()
        while pending:
            if (op := pending.pop()) not in found and op in own:
                found.add(op)
                pending += filter(None, map(producer, free_operands(op)))
        return [op for op in found if not self._is_invariant(op)]

    def described(self) -> nests.Reductions | None:
        """The candidates as plain data, for the host."""
        if not self.candidates:
            return None
        footprints, extents = Footprints(self.func), dict[object, int]()

        @cache
        def trips(count: Value) -> int:
            # The new nest tests a count that varies. Any other is the extent itself, so no bound will do.
            return footprints.exactly(count) if count in self.accesses.invariant else footprints.node(count)

        def number(each: Variable | Skew, array: Value | None = None) -> int:
            if isinstance(each, Skew):
                node = footprints.extent(cast(Value, array), each.position)
            else:
                node = footprints.threads(each) if isinstance(each, int) else trips(loop_of(each).count)
            return extents.setdefault((each, node), len(extents))

        temporaries = self.temporaries(self.candidates)
        candidates = []
        for each in self.candidates:
            array = each.additions[0].array
            good = [v for v in (*each.kept, *each.summed) if self._steps(each, v) is not None]
            across = self.across(each)
            candidates.append(
                nests.Reduction(
                    tuple(map(number, each.variables)),
                    tuple(number(v, array) for v in each.kept),
                    tuple(map(number, each.summed)),
                    tuple(number(v, array) for v in good),
                    None if across is None else number(across),
                    max(map(len, self.accumulators(each))),
                    tuple(map(temporaries.index, each.expanded)),
                    k.layout(array).element is f32,
                )
            )
        shapes = [(scalar_name(x.type), tuple(map(number, self.axes_of(x)))) for x in temporaries]
        nodes = [cast(tuple[object, int], key)[1] for key in extents]
        return nests.Reductions(footprints.bounds(nodes), candidates, shapes)

    def temporaries(self, chosen: Iterable[Reduction]) -> list[Value]:
        """The values that some of the candidates expand, in the order in which all of them do."""
        wanted = {value for each in chosen for value in each.expanded}
        return list(dict.fromkeys(x for each in self.candidates for x in each.expanded if x in wanted))

    def _steps(self, reduction: Reduction, along: Variable | Skew) -> list[bool] | None:
        """For each operand that changes along a variable, whether it moves along its last axis.

        It is None if one moves in a way that not even packing makes contiguous.
        """
        variable = along.solved if isinstance(along, Skew) else along
        varies, found = self.varying_with(variable), []
        for op in reduction.loads:
            if not varies.isdisjoint(op.indices):
                if (axis := stepped_axis(self.accesses, op, variable, varies)) is None:
                    return None
                found.append(axis == k.layout(op.array).rank - 1)
        each = map(self.axes_of, reduction.expanded)
        return found + [variables[-1] == variable for variables in each if variable in variables]

    def across(self, reduction: Reduction) -> Variable | None:
        """A summed variable for the lanes, if the operands are contiguous along it and no kept one."""

        def is_contiguous(variable: Variable | Skew) -> bool:
            return bool(steps := self._steps(reduction, variable)) and all(steps or ())

        if len(reduction.summed) < 2 or any(map(is_contiguous, reduction.kept)):
            return None
        return next(filter(is_contiguous, reduction.summed), None)


def free_operands(op: Op) -> list[Value]:
    """The values from outside an op that it and its regions use, apart from those of checks."""
    inside = with_nested(op)
    own = {value for inner in inside for value in inner.outputs}
    return [x for inner in inside if type(inner) is not k.CheckOp for x in inner.inputs if x not in own]


def _cost(repeated: Iterable[Op]) -> int:
    """The cost of the arithmetic on floats among some ops. That on indices mostly leaves the loops."""
    each = (inner for op in repeated for inner in with_nested(op) if isinstance(inner, k.ElementwiseOp))
    return sum(op.COST for op in each if is_float(op.output.type))
