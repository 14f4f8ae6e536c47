"""The engine of reverse mode: replay a block, then walk it backward.

Values are rematerialized scope by scope and never saved: the adjoint of a region starts by replaying
the region. The replay copies everything, and `simplify` later drops what no derivative needed.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, producer, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.interfaces import Resource
from kerngrad.dialects.locations import frames
from kerngrad.dialects.rewriting import Rebuilder
from kerngrad.dialects.types import f32
from kerngrad.language.errors import CompileError
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.summation import BLOCK


class Replay(Rebuilder):
    """Recomputes a thread's values, with none of its effects."""

    def __init__(self, b: Builder, values: Mapping[Value, Value], clobbered: set[Op]) -> None:
        super().__init__(b, values)
        self._clobbered = clobbered
        self.placeholders: dict[Op | None, Op] = {}
        """For each replayed load that may not give what the launch saw, the op that it stands in for."""
        self.shortcuts: dict[Op, Callable[[], Sequence[Value]]] = {}
        """Other ways to get the results of some loops, which `Checkpoints` offers while it can."""

    def op(self, op: Op) -> Sequence[Value]:
        return self.shortcuts[op]() if op in self.shortcuts else self.recompute(op)

    def recompute(self, op: Op) -> Sequence[Value]:
        """Copy an op, or leave it out if it only has a side effect. One that allows neither is refused."""
        if isinstance(op, k.AccessOp) and (type(op) is k.AtomicOp or op in self._clobbered):
            placeholder = self.b.load(self.values[op.array], self.new(op.indices))
            self.placeholders[producer(placeholder[0])] = op
            return placeholder
        if type(op) is k.FunctionOp or type(op) is k.CallOp:
            return self.call_copy(op) if type(op) is k.CallOp else op.outputs
        if type(op) is k.RecordedOp:
            return self.new(op.inputs[-1:])
        if op.EFFECTS.writes and not op.regions and (effects := op.side_effects()):
            if op.results or Resource.ANYTHING in effects or Resource.MEMORY in effects:
                raise CompileError(f"{op.name} can be neither replayed nor left out", frames(op.location))
            return ()
        return super().op(op)


class Cotangents:
    """The cotangents gathered so far in one scope, by primal value. One that is absent is zero."""

    def __init__(self, b: Builder, activity: ActivityGraph, known: Mapping[Value, Value] = {}) -> None:
        self._b = b
        self._activity = activity
        self.known = dict(known)
        self._runs: dict[Value, tuple[Value | None, Value, int]] = {}
        """For each sum that `add` has made: its whole blocks, the rest, and how many terms the rest has."""

    def add(self, primal: Value, cotangent: Value | None) -> None:
        """Add a term to the cotangent of `primal`, if that is active. None is zero."""
        if cotangent is not None and self._activity.is_active(primal):
            before = self.known.get(primal)
            self.known[primal] = cotangent if before is None else self._extend(before, cotangent)

    def _extend(self, before: Value, term: Value) -> Value:
        """`before + term`. An unrolled loop may give thousands of terms, which stay accurate if blocked."""
        blocks, rest, count = self._runs.get(before, (None, before, 1))
        if count == BLOCK and term.type is f32:
            blocks, rest, count = before, term, 1
        else:
            rest, count = _sum(self._b, rest, term), count + 1
        total = rest if blocks is None else _sum(self._b, blocks, rest)
        self._runs[total] = blocks, rest, count
        return total

    def dense(self, values: Sequence[Value]) -> list[Value]:
        """The cotangents of `values`, with zeros for those that have none."""
        return [self.known.get(value) or self._b.constant(0.0, value.type) for value in values]


def _sum(b: Builder, total: Value, term: Value) -> Value:
    """`total + term`, as a subtraction if the term is a negation."""
    negation = producer(term)
    if type(negation) is k.NegOp:
        return b.op(k.SubOp, total, negation.inputs[0])
    return b.op(k.AddOp, total, term)


OpPullback = Callable[[Cotangents], None]
"""Emits the adjoint of one op, given the cotangents of the scope that it stands in."""
AdjointRule = Callable[["Sweep", Any], OpPullback | None]
"""Replays one op, and gives its pullback if it needs one."""


class Sweep:
    """Builds the adjoint of one kernel. Each op brings its own rule, and one without any is only replayed.

    `stack_bytes` is the memory that a thread may spend on the checkpoints of one loop.
    """

    def __init__(
        self,
        replay: Replay,
        activity: ActivityGraph,
        shadows: Mapping[Value, Value],
        rules: Mapping[type[Op], AdjointRule],
        stack_bytes: int,
    ) -> None:
        self.b = replay.b
        self.replay = replay
        self.activity = activity
        self.shadows = shadows
        self.rules = rules
        self.stack_bytes = stack_bytes
        self._accesses: dict[Op, list[k.AccessOp]] = {}

    def within(self, activity: ActivityGraph) -> "Sweep":
        """A sweep for the body of the function that the replay is building, which has this `activity`."""
        inner = copy(self)
        inner.b, inner.activity = self.replay.b, activity
        return inner

    def repeat(self, op: Op) -> None:
        """Replay `op` as it stands."""
        self.replay.values.update(zip(op.outputs, self.replay.op(op), strict=True))

    def cotangents(self, known: Mapping[Value, Value] = {}) -> Cotangents:
        """The cotangents of a new scope, which start as `known`."""
        return Cotangents(self.b, self.activity, known)

    def block(
        self, block: Block, arguments: Sequence[Value], seeds: Sequence[Value | None], cotangents: Cotangents
    ) -> list[Value]:
        """Add to `cotangents` the pullback of `seeds`, one for each value that `block` yields.

        Gives the replayed values that it yields.
        """
        self.replay.values.update(zip(block.args, arguments, strict=True))
        *body, end = ops(block)
        return self.span(body, end.inputs, seeds, cotangents)

    def span(
        self,
        body: Sequence[Op],
        results: Sequence[Value],
        seeds: Sequence[Value | None],
        cotangents: Cotangents,
    ) -> list[Value]:
        """Replay the consecutive ops of `body`, and add to `cotangents` the pullback of `seeds`.

        There is one seed for each of `results`, whose replayed values it gives.
        """
        pullbacks = []
        for op in body:
            self.b.location = op.location
            pullbacks.append(self.rules.get(type(op), Sweep.repeat)(self, op))
        yielded = self.replay.new(results)
        for value, seed in zip(results, seeds, strict=True):
            cotangents.add(value, seed)
        for op, pullback in zip(reversed(body), reversed(pullbacks), strict=True):
            if pullback:
                self.b.location = op.location
                pullback(cotangents)
        return yielded

    def free_values(self, op: Op) -> list[Value]:
        """The active values from outside that the regions of `op` use."""
        inside: set[Value] = set()
        used: dict[Value, None] = {}
        for region in op.regions:
            inside.update(region.block.args)
            for inner in walk(region.block):
                inside.update(inner.outputs, *(nested.block.args for nested in inner.regions))
                used.update(dict.fromkeys(inner.inputs))
        return [value for value in used if value not in inside and self.activity.is_active(value)]

    def shadowed_accesses(self, op: Op) -> list[k.AccessOp]:
        """The accesses to arrays that have shadows, inside `op` or in the functions that it calls."""
        if (op := op.callee if type(op) is k.CallOp else op) not in self._accesses:
            found: dict[k.AccessOp, None] = {}
            for inner in (each for region in op.regions for each in ops(region.block)):
                if inner.regions or type(inner) is k.CallOp:
                    found |= dict.fromkeys(self.shadowed_accesses(inner))
                elif isinstance(inner, k.AccessOp) and inner.array in self.shadows:
                    found[inner] = None
            self._accesses[op] = list(found)
        return self._accesses[op]

    def is_inactive(self, op: Op) -> bool:
        """Whether a branch, a loop or a call has no adjoint."""
        writes = any(access.EFFECTS.writes for access in self.shadowed_accesses(op))
        return not writes and not any(map(self.activity.is_active, op.outputs))
