"""Forward mode over a program slice: the ops through which a decomposition's results reach some values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Effect, Op, Value, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder
from kerngrad.dialects.types import info
from kerngrad.passes.analysis.activity import Activity
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.autodiff.custom import rule_operands
from kerngrad.passes.autodiff.factors.frame import Frame, builder_at, epsilon, total
from kerngrad.passes.autodiff.forward import Forward

_ULPS = 2
"""What one op is taken to lose by rounding."""


def contents(op: Op) -> Iterator[Op]:
    """An op, and all that are in its regions."""
    yield op
    for region in op.regions:
        yield from walk(region.block)


class Slice:
    """The ops after a `kernel.factors` and before `end` that lie between `sources` and `wanted`.

    The tangent of a branch or a loop comes from a copy of it that writes nothing. With a builder, all
    tangents are computed where that stands. Without one, each is computed beside its own op.
    """

    def __init__(self, frame: Frame, end: Op, sources: Sequence[Value], wanted: Sequence[Value]) -> None:
        self.frame, self._wanted = frame, wanted
        self.activity = Activity(frame.func, sources, wanted)
        self.needed = live(frame.func, roots=wanted)
        self._before: list[Op] = []
        self._around: list[Op] = []
        while True:
            siblings = ops(cast(Block, end.parent))
            first = siblings.index(frame.op) + 1 if end.parent is frame.op.parent else 0
            self._before[:0] = siblings[first : siblings.index(end)]
            if end.parent is frame.op.parent:
                break
            self._around.append(end := cast(Op, end.parent_op()))
        self._ops = [op for op in self._before if any(map(self.activity.is_active, op.outputs))]

    def is_repeatable(self, in_place: bool) -> bool:
        """Whether its tangents can be had: they pass through no array, and its copies load what it loaded."""
        loops = [op for op in self._around if type(op) is k.LoopOp]
        if any(self.activity.is_active(argument) for op in loops for argument in op.block.args):
            return False
        earlier_trips = [write for op in loops for write in _writes(op)]
        group, varied = self.activity.accesses.group, set[int]()
        for op in [*earlier_trips, *(inner for outer in self._before for inner in contents(outer))]:
            if any(map(self.activity.is_active, op.outputs)) and type(op) in (k.AtomicOp, k.GetOp):
                return False
            if type(op) is k.LoadOp and group[op.array] in varied and self.activity.is_active(op.outputs[0]):
                return False
            for write in _writes(op) if type(op) is not k.IfOp else ():
                if not self.activity.varied.isdisjoint(write.values):
                    varied.add(group[write.array])
        for op in self._ops:
            later = [] if in_place else self._before[self._before.index(op) :]
            if op.regions and not self._can_copy(
                op, [*earlier_trips, *(w for o in later for w in _writes(o))]
            ):
                return False
        return True

    def _can_copy(self, region_op: Op, writes: Sequence[k.AccessOp]) -> bool:
        group = self.activity.accesses.group
        written = {group[write.array] for write in writes}
        for op in contents(region_op):
            written.update(group[write.array] for write in (_writes(op) if type(op) is not k.IfOp else ()))
            repeats = op.EFFECT is Effect.PURE or (type(op) is k.LoadOp and group[op.array] not in written)
            if op in self.needed and not op.regions and not repeats:
                return False
        return True

    def tangents(self, seeds: Mapping[Value, Value], b: Builder | None = None) -> list[Value]:
        """The derivatives of the wanted values, given those of some sources."""
        return self._push(_Tangents, seeds, b)

    def turned(self, seeds: Mapping[Value, Value], b: Builder) -> list[Value]:
        """The same for a turn of the vectors, which leaves the decomposition's invariants as they are."""
        return self._push(_Turning, seeds, b)

    def errors(self, sources: Sequence[Value], b: Builder | None = None) -> list[Value]:
        """Bounds on the rounding errors of the wanted values, if the `sources` have been rounded once."""
        seeds = {}
        for value in sources:
            at = b or builder_at(self.frame.func, cast(Op, cast(Op, value.owner).next_op))
            seeds[value] = _rounding(Expr(at, value)).value
        return self._push(_Errors, seeds, b)

    def _push(self, kind: type["_Tangents"], seeds: Mapping[Value, Value], b: Builder | None) -> list[Value]:
        forward = kind(b or Builder(self.frame.func.block), self)
        forward.tangents.update(seeds)
        for op in self._ops:
            if not any(value in forward.tangents for inner in contents(op) for value in inner.inputs):
                continue
            if b is None:
                forward.b.block, forward.b.anchor = cast(Block, op.parent), op if op.regions else op.next_op
            forward.b.location = op.location
            forward.op(op) if op.regions else forward.derive(op)
        return forward.dense(self._wanted)


def _writes(op: Op) -> list[k.AccessOp]:
    return [each for each in contents(op) if isinstance(each, k.AccessOp) and type(each) is not k.LoadOp]


class _Unchanged(dict[Value, Value]):
    """A map of values in which one that has not been copied stands for itself."""

    def __missing__(self, value: Value) -> Value:
        return value


class _Tangents(Forward):
    def __init__(self, b: Builder, owner: Slice) -> None:
        super().__init__(b, owner.activity)
        self.values, self.owner = _Unchanged(), owner

    def op(self, op: Op) -> Sequence[Value]:
        if op in self.owner.needed:
            return super().op(op)
        return [self.b.constant(0, each.type) if info(each.type).bits else each for each in op.outputs]

    def derive(self, op: Op) -> None:
        if isinstance(op, k.GaugeOp | k.SingularOp):  # Marks say nothing of a change that breaks a tie.
            if (value := op.value if isinstance(op, k.SingularOp) else op.rhs) in self.tangents:
                self.tangents[op.output] = self.tangents[value]
        elif type(op) is k.CustomOp and not op.jvp:
            self._transpose_vjp(op)
        else:
            super().derive(op)

    def _transpose_vjp(self, op: k.CustomOp) -> None:
        """Each result's row of the Jacobian is the pullback of a unit cotangent."""
        if (rule := op.rule("vjp")) is None:
            return  # It is refused, since a derivative passes through it.
        b, tangents = self.b, self.dense(op.arguments)
        for result in op.outputs:
            unit = [b.constant(float(other is result), other.type) for other in op.outputs]
            row = Rebuilder(b, {}).block(rule.block, [*self.new(rule_operands(op)), *unit])
            terms = (Expr(b, b.op(k.ScaleOp, *pair)) for pair in zip(tangents, row, strict=True))
            self.tangents[result] = total(term.convert(result.type) for term in terms).value


class _Turning(_Tangents):
    def derive(self, op: Op) -> None:
        if not self.owner.frame.owns(op):
            super().derive(op)


class _Errors(_Tangents):
    """Running error analysis. In place of a tangent, each value has a first-order bound on its error."""

    def shares(self, op: k.ElementwiseOp) -> list[Expr]:
        shares = [abs(share) for share in super().shares(op)]
        exact = not op.COST or type(op) in (k.SelectOp, k.NegOp, k.AbsOp)
        return shares if exact or not shares else [*shares, _rounding(Expr(self.b, self.values[op.output]))]

    def derive(self, op: Op) -> None:
        super().derive(op)
        for result in op.outputs if type(op) is k.CustomOp else ():
            error, value = Expr(self.b, *self.dense([result])), Expr(self.b, self.values[result])
            self.tangents[result] = (abs(error) + _rounding(value)).value


def _rounding(value: Expr) -> Expr:
    return abs(value) * (_ULPS * epsilon(value.type))
