"""The static profile of a kernel, from which a launch chooses how to schedule its threads."""

from collections import Counter
from math import prod

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk, with_nested
from kerngrad.dialects.types import f64, is_float, shape_of
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.cost import period
from kerngrad.passes.analysis.footprints import Footprints
from kerngrad.passes.analysis.strides import stepped_axis
from kerngrad.passes.analysis.uniformity import Dependences
from kerngrad.passes.nests.jam import jammable
from kerngrad.protocol.nests import Axes, Operand, Place, Profile, Reference

_MOST_OPS = 2000
"""A larger kernel is seldom bound by its accesses, and is not worth the time to describe."""


def profile_of(func: k.FuncOp, register: int, registers: int) -> Profile | None:
    """The profile of a kernel, or None if it has no choice of schedules."""
    body = list(walk(func.block))
    if func.integer("rank") < 2 or func.sequential or len(body) > _MOST_OPS:
        return None
    if func.library and not any(type(op) is k.LoopOp for op in body):
        return None
    if any(type(op) in (k.FunctionOp, k.PauseOp) or any(shape_of(x.type) for x in op.outputs) for op in body):
        return None
    found, floats = _Profiler(func), [x.type for op in body for x in op.outputs if is_float(x.type)]
    footprints = Footprints(func)
    return Profile(
        footprints.bounds([footprints.node(loop.count) for loop in found.loops]),
        list(found.arithmetic.items()),
        found.references,
        found.operands,
        found.accumulators,
        [found.copied[axis] for axis in range(func.integer("rank"))],
        64 if 2 * floats.count(f64) > len(floats) else 32,
        register,
        registers,
    )


class _Profiler:
    """Sorts the ops of a kernel by their `Place`."""

    def __init__(self, func: k.FuncOp) -> None:
        self._accesses, self._dependences = Accesses(func), Dependences(func)
        self._varies = [self._dependences.on_axis(axis) for axis in range(func.integer("rank"))]
        self._positions = {array: n for n, array in enumerate(func.arrays)}
        self.jammed = {inner for op in jammable(func) for inner in with_nested(op)}
        self._checking = set[object]()
        """The ops that serve only checks, which a launch mostly proves."""
        for op in reversed(list(walk(func.block))):
            users = [use.operation for value in op.outputs for use in value.uses]
            if type(op) is k.CheckOp or (op.EFFECTS.pure and self._checking.issuperset(users)):
                self._checking.add(op)
        self.copied: Counter[int] = Counter()
        self.loops: list[k.LoopOp] = []
        self.arithmetic: Counter[Place] = Counter()
        self.references: list[Reference] = []
        self.operands: dict[int, Operand] = {}
        self.accumulators: list[Place] = []
        self._visit(func.block, (), frozenset(range(len(self._varies))))

    def _axes(self, *nodes: Op | Value) -> Axes:
        return frozenset(axis for axis, varies in enumerate(self._varies) if not varies.isdisjoint(nodes))

    def _visit(self, block: Block, loops: tuple[int, ...], fused: Axes) -> None:
        """Visit a block that `unroll-and-jam` would not have to copy, along the `fused` axes."""
        for op in ops(block):
            axes = self._axes(op) if op.regions else self._axes(*op.inputs, *op.outputs)
            place = Place(loops, axes, fused - axes if op in self.jammed else frozenset())
            self.copied.update(set(range(len(self._varies))) - place.shared if op in self.jammed else ())
            if type(op) is k.LoopOp:
                self.loops.append(op)
                inner = (*loops, len(self.loops) - 1)
                self._visit(op.block, inner, place.shared)
                if len(self.loops) - 1 == inner[-1]:
                    each = (self._axes(value) for value in op.outputs)
                    self.accumulators += [Place(inner, own, place.shared - own) for own in each]
            elif type(op) is k.IfOp:
                self.arithmetic[place] += 2
                for side in op.blocks[op.is_unlikely or period(op) > 1 :]:
                    self._visit(side, loops, place.shared)
            elif isinstance(op, k.AccessOp):
                axes = self._axes(*op.indices)
                if type(op) is k.AccumulateOp and op in self.jammed:  # Its terms are summed first.
                    self.arithmetic[place] += len(op.values)
                    place = place._replace(shared=fused - axes)
                self._reference(op, place._replace(axes=axes))
            elif isinstance(op, k.ElementwiseOp) and not self._is_free(op, loops):
                self.arithmetic[place] += op.COST

    def _is_free(self, op: Op, loops: tuple[int, ...]) -> bool:
        """Whether an op serves only checks, or works on integers and can leave its innermost loop."""
        is_index = bool(loops) and not is_float(op.output.type)
        is_hoisted = is_index and op.output not in self._dependences.on_loop(self.loops[loops[-1]])
        return is_hoisted or op in self._checking

    def _reference(self, op: k.AccessOp, place: Place) -> None:
        accesses, layout, position = self._accesses, k.layout(op.array), self._positions[op.array]
        steps = tuple(stepped_axis(accesses, op, axis, varies) for axis, varies in enumerate(self._varies))
        walks = False
        if place.loops and layout.rank == len(layout.shape):
            loop = self.loops[place.loops[-1]]
            walked = stepped_axis(accesses, op, loop.block.args[0], self._dependences.on_loop(loop))
            walks = walked == layout.rank - 1
        self.references.append(Reference(place, position, prod(op.shape), op.EFFECTS.writes, steps, walks))
        is_contiguous = layout.rank > 0 and layout.strides[layout.rank - 1] is not None
        is_written = bool(accesses.writes(accesses.group[op.array]))
        self.operands[position] = Operand(layout.rank, is_contiguous, is_written)
