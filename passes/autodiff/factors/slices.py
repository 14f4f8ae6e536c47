"""Forward mode over a program slice: the ops through which a decomposition's results reach some values."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import cast

from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder
from kerngrad.dialects.types import element_of, i32, info, shape_of
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.autodiff.custom import rule_operands
from kerngrad.passes.autodiff.factors.frame import Frame, builder_at, contents, epsilon, total
from kerngrad.passes.autodiff.forward import Forward

_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""A source of arbitrary seeds: the fractional parts of its multiples are well spread."""
_ULPS = 2
"""The rounding error that is assumed for one op, in ulps."""


class Slice:
    """The ops before `end` that lie between `sources` and `wanted`, and their tangents.

    The tangent of a branch or a loop comes from a copy of it that writes nothing. With a builder, all
    tangents are computed where that stands. Without one, each is computed beside its own op.

    Args:
        turning: whether the flow ends at the decomposition's own marks, as a turn of its vectors does.
        holding: whether it ends at the marks after the sources. A divided difference of g holds fixed the
            earlier products that g depends on, as it does any other parameter, and `probes` moves them.
    """

    def __init__(
        self,
        frame: Frame,
        end: Op,
        sources: Sequence[Value],
        wanted: Sequence[Value],
        b: Builder | None = None,
        turning: bool = False,
        holding: bool = False,
    ) -> None:
        self.frame, self._end, self._wanted, self._b = frame, end, wanted, b
        marks = {cast(Op, use.operation) for use in frame.name.uses} if turning else set()
        self._held = _marks_after(frame, sources) if holding else []
        self.stops = {*filter(frame.owns, marks), *self._held}
        self.activity = Activity(frame.func, sources, wanted, self.stops)
        self.needed = live(frame.func, roots=wanted)
        before, loops = list[Op](), list[k.LoopOp]()
        while end is not frame.func:
            siblings = ops(cast(Block, end.parent))
            before[:0] = siblings[: siblings.index(end)]
            end = cast(Op, end.parent_op())
            loops += [end] if type(end) is k.LoopOp else []
        self._ops = [op for op in before if any(map(self.activity.is_active, op.outputs))]
        self._later = set(before[before.index(frame.op) :])
        inner = [loop for loop in loops if not loop.is_ancestor(frame.op)]
        self._carried = [
            value for loop in inner for value in loop.block.args if self.activity.is_active(value)
        ]
        self._unrepeatable = [
            op
            for op in self._ops
            if op.regions and not self._can_copy(op, before[before.index(op) :] if b else [])
        ]

    def _can_copy(self, original: Op, between: Sequence[Op]) -> bool:
        """Whether a copy would load what the original did, after the ops that stand `between` them."""
        loop = self._end
        while loop.parent is not original.parent:
            loop = cast(Op, loop.parent_op())
        group = self.activity.accesses.group
        repeats = [loop] if between and loop is not self._end else []
        written = {group[array] for op in [*between, *repeats] for array in _written(op, group)}
        for op in contents(original):
            written.update(group[array] for array in (_written(op, group) if type(op) is not k.IfOp else ()))
            same = op.EFFECTS.pure or (type(op) is k.LoadOp and group[op.array] not in written)
            if op in self.needed and not op.regions and not same:
                return False
        return True

    def gaps(self) -> list[Value]:
        """The results of branches and loops, and the values that loops carry, which get no tangents."""
        results = (value for op in self._unrepeatable if op in self._later for value in op.outputs)
        return [*self._carried, *filter(self.activity.is_active, results)]

    def tangents(self, seeds: Mapping[Value, Value]) -> list[Value]:
        """The derivatives of the wanted values, given those of some sources. None passes through memory."""
        return self._push(_Tangents, seeds)

    def errors(self, sources: Sequence[Value]) -> list[Value]:
        """Bounds on the rounding errors of the wanted values, if the `sources` have been rounded once."""
        seeds = {}
        for value in sources:
            b = self._b or builder_at(self.frame.func, cast(Op, cast(Op, value.owner).next_op))
            seeds[value] = _rounding(Expr(b, value)).value
        return self._push(_Errors, seeds)

    def probes(self) -> list[Value]:
        """The derivatives of the wanted values along an arbitrary change of what `tangents` cannot follow.

        That is whatever else moves when the values part: what comes from them by way of memory or of the
        `gaps`, and what the matrix is made from.
        """
        frame, group = self.frame, self.activity.accesses.group
        reads = (op for outer in self._later for op in contents(outer) if not op.EFFECTS.pure)
        fetched = [value for op in reads if not op.regions for value in op.outputs]
        moving = [*frame.origins, *self.gaps(), *filter(self.activity.is_active, fetched)]
        moving += [op.output for op in self._held]
        arrays = {group[op.array] for op in map(producer, moving) if type(op) is k.LoadOp}
        loads = [op for op in walk(frame.func.block) if type(op) is k.LoadOp and group[op.array] in arrays]
        sources = [*moving, *(value for op in loads for value in op.outputs)]
        other = Slice(frame, self._end, sources, self._wanted, self._b, turning=True)
        leaves = [*moving, *(value for op in other._unrepeatable for value in op.outputs)]
        b = self._b or builder_at(frame.func, ops(frame.func.block)[0])
        seeds = {
            value: _hashed(b, number, (), value.type)
            if shape_of(value.type)
            else b.constant(1 + number * _GOLDEN_RATIO % 1, value.type)
            for number, value in enumerate(leaves)
            if other.activity.is_active(value) and type(producer(value)) is not k.LoadOp
        }
        return other._push(_Probes, seeds, always=set(loads))

    def _push(
        self, kind: type["_Tangents"], seeds: Mapping[Value, Value], always: Container[Op] = ()
    ) -> list[Value]:
        """Push `seeds` through the slice with the forward mode `kind`, and give the wanted tangents."""
        forward = kind(self._b or Builder(self.frame.func.block), self)
        forward.tangents.update(seeds)
        for op in self._ops:
            moves = (o in always or not forward.tangents.keys().isdisjoint(o.inputs) for o in contents(op))
            if op in self._unrepeatable or not any(moves):
                continue
            if self._b is None:
                forward.b.block, forward.b.anchor = cast(Block, op.parent), op if op.regions else op.next_op
            forward.b.location = op.location
            forward.op(op) if op.regions else forward.derive(op)
        return forward.dense(self._wanted)


def _marks_after(frame: Frame, values: Sequence[Value]) -> list[Op]:
    """The decomposition's marks that follow the definitions of all these values."""
    body, definitions = list(walk(frame.func.block)), set(map(producer, values))
    last = max((n for n, op in enumerate(body) if op in definitions), default=0)
    return [op for op in body[last:] if frame.owns(op)]


def _written(op: Op, arrays: Collection[Value]) -> list[Value]:
    """The arrays that an op, or one inside it, may write."""
    return [array for each in contents(op) for array in each.written(arrays)]


class _Unchanged(dict[Value, Value]):
    """A map of values in which one that has not been copied stands for itself."""

    def __missing__(self, value: Value) -> Value:
        return value


class _Tangents(Forward):
    """Forward mode over a `Slice`. Of a branch or a loop it copies only what the wanted values need."""

    def __init__(self, b: Builder, owner: Slice) -> None:
        super().__init__(b, owner.activity)
        self.values, self.owner = _Unchanged(), owner

    def op(self, op: Op) -> Sequence[Value]:
        if op in self.owner.needed:
            return super().op(op)
        return [self.b.constant(0, each.type) if info(each.type).bits else each for each in op.outputs]

    def derive(self, op: Op) -> None:
        if op in self.owner.stops:
            return
        if isinstance(op, k.GaugeOp | k.SingularOp):  # Marks say nothing of a change that breaks a tie.
            if (value := op.value if isinstance(op, k.SingularOp) else op.rhs) in self.tangents:
                self.tangents[op.output] = self.tangents[value]
        elif type(op) is k.CustomOp and not op.jvp:
            self._transpose_vjp(op)
        else:
            super().derive(op)

    def _transpose_vjp(self, op: k.CustomOp) -> None:
        """Give tangents to a call with only a vjp rule. Each unit cotangent yields a row of the Jacobian."""
        if (rule := op.rule("vjp")) is None:
            return  # It is refused, since a derivative passes through it.
        b, tangents = self.b, self.dense(op.arguments)
        for result in op.outputs:
            unit = [b.constant(float(other is result), other.type) for other in op.outputs]
            row = Rebuilder(b, {}).block(rule.block, [*self.new(rule_operands(op)), *unit])
            terms = (Expr(b, b.op(k.ScaleOp, *pair)) for pair in zip(tangents, row, strict=True))
            self.tangents[result] = total(term.convert(result.type) for term in terms).value


class _Probes(_Tangents):
    """Forward mode in which a load's tangent is a hash of its indices, so two loads of one element agree."""

    def derive(self, op: Op) -> None:
        if type(op) is not k.LoadOp or not any(map(self.activity.is_active, op.outputs)):
            return super().derive(op)
        b, group = self.b, self.owner.activity.accesses.group[op.array]
        for indices, result in zip(b.components(op.array, self.new(op.indices)), op.outputs, strict=True):
            self.tangents[result] = _hashed(b, group, indices, result.type)


def _hashed(b: Builder, key: int, indices: Sequence[Value], type: Attribute) -> Value:
    """An arbitrary float from 1 to 2 for a key and some indices. Each component of a tensor adds its own."""

    def component(inner: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
        place = Expr(b, b.constant(key, i32))
        for index in (*indices, *inner):
            place = (place + Expr(b, index).convert(i32)) * 389
        number = ((place & 1023).convert(element_of(type)) / 1024.0 + 1.0).value
        return [t.insert(b, carried[0], number, inner) if shape_of(type) else number]

    return t.loop_nest(b, shape_of(type), [b.constant(0.0, type)], component)[0]


class _Errors(_Tangents):
    """Running error analysis. In place of a tangent, each value has a first-order bound on its error."""

    def shares(self, op: k.ElementwiseOp) -> list[Expr]:
        shares = [abs(share) for share in super().shares(op)]
        exact = not op.COST or type(op) in (k.SelectOp, k.NegOp, k.AbsOp)
        return shares if exact or not shares else [*shares, _rounding(Expr(self.b, self.values[op.output]))]

    def derive(self, op: Op) -> None:
        if type(op) is t.MatmulOp and op.slope is None:
            return self._of_product(op)
        super().derive(op)
        for result in op.outputs if type(op) in (k.CustomOp, t.MatmulOp, t.SumOp) else ():
            error, value = Expr(self.b, *self.dense([result])), Expr(self.b, self.values[result])
            self.tangents[result] = (abs(error) + _rounding(value)).value

    def _of_product(self, op: t.MatmulOp) -> None:
        """The errors of a product's terms do not cancel, although the terms may."""
        b, terms = self.b, []
        x, y = (abs(Expr(b, operand)) for operand in self.new(op.inputs))
        if (error := self.tangents.get(op.lhs)) is not None:
            terms.append(t.matmul(b, (Expr(b, error) + _rounding(x)).value, y.value))
        if (error := self.tangents.get(op.rhs)) is not None:
            terms.append(t.matmul(b, x.value, (Expr(b, error) + _rounding(y)).value))
        if terms:
            self.tangents[op.output] = total(Expr(b, term) for term in terms).value


def _rounding(value: Expr) -> Expr:
    return abs(value) * (_ULPS * epsilon(value.type))
