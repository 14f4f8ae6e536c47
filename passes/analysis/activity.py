"""Activity: the values that depend on a differentiated input and reach a differentiated output."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, string_attr, walk
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.dialects.types import info, is_float
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.exponentials import exponentials
from kerngrad.passes.analysis.graph import Graph
from kerngrad.passes.autodiff.rules import terms


def carriers(op: k.ElementwiseOp) -> list[Value]:
    """The operands whose derivatives pass into the result.

    An integer has no derivative, but may hold the bits of a float that has one. Those are followed
    too, so that a cast back to float cannot lose a derivative unnoticed.
    """
    source, target = info(op.inputs[-1].type).kind, info(op.output.type).kind
    if type(op) is k.BitCastOp:
        return list(op.inputs)
    if "b" in (source, target) or (source == "f") != (target == "f") or type(op) is k.DetachOp:
        return []
    if target == "f":
        return [operand for operand, term in zip(op.inputs, terms(op), strict=True) if term]
    return [operand for operand in op.inputs if info(operand.type).kind != "b"]


class Activity:
    """The flow of derivatives through one kernel, given its `active` and `seeded` arrays.

    Each group of arrays that may overlap is two nodes of the graph: what it held at the start, and
    what the launch writes to it. In a custom rule, the flow is from `sources` to `sinks` instead.
    Nothing flows through the ops in `stops`.
    """

    def __init__(
        self,
        func: k.FuncOp,
        sources: Iterable[Hashable] | None = None,
        sinks: Iterable[Hashable] = (),
        stops: Container[Op] = (),
    ) -> None:
        self._func = func
        self.accesses = Accesses(func)
        self.clobbered = self.accesses.clobbered()
        self._graph = Graph()
        for op in walk(func.block):
            if op not in stops:
                self._link(op)
        if sources is None:
            sources, seeded = map(self._start, func.chosen("active")), func.chosen("seeded")
            sinks = [*map(self._start, seeded), *map(self._written, seeded)]
        self.varied = self._graph.downstream(sources)
        """The nodes that depend on an active array."""
        self._active = self.varied & self._graph.upstream(sinks)

    @cached_property
    def exponentials(self) -> set[Hashable]:
        """The values whose derivatives need guards, since an `exp` may take them out of range."""
        return exponentials(self._func)

    def _start(self, array: Value) -> Hashable:
        return "start", self.accesses.group[array]

    def _written(self, array: Value) -> Hashable:
        return "written", self.accesses.group[array]

    def _link(self, op: Op) -> None:
        link = self._graph.link
        if isinstance(op, k.ElementwiseOp):
            link(carriers(op), op.outputs)
        elif isinstance(op, k.AccessOp):
            link(op.values[-1:] if type(op) is k.AtomicOp else op.values, [self._written(op.array)])
            link([self._start(op.array)], op.outputs)
            if op in self.clobbered or type(op) is k.AtomicOp:
                link([self._written(op.array)], op.outputs)
        elif type(op) is k.CustomOp:
            link(op.arguments, op.outputs)
            for value, result in zip(op.values, op.outputs, strict=True):
                link([value], [result])  # for a derivative that no rule covers, which is refused
        elif type(op) is k.SingularOp:
            link([op.value, *op.sources], op.outputs)
        elif type(op) is k.FactorsOp:
            link(op.matrix, op.outputs)
        elif type(op) is k.SetOp:
            link([op.value], [op.local])
        elif type(op) is k.GetOp:
            link([op.local], op.outputs)
        else:
            self._graph.link_merges(op)

    def on_path(self, value: Value) -> bool:
        """Whether `value` lies between an active array and a seeded one, as a float or as its bits."""
        return value in self._active

    def is_active(self, value: Value) -> bool:
        return value in self._active and is_float(value.type)

    def is_varied(self, array: Value) -> bool:
        """Whether `array` may depend on an active array when the launch ends."""
        return not self.varied.isdisjoint([self._start(array), self._written(array)])

    def receives_derivative(self, array: Value) -> bool:
        return self._written(array) in self.varied

    def needs_shadow(self, array: Value) -> bool:
        """Whether the adjoint has to read or write the derivative of `array`."""
        touched = self.accesses.by_group[self.accesses.group[array]]
        on_path = not self._active.isdisjoint([self._start(array), self._written(array)])
        return on_path and is_float(k.layout(array).element) and any(op.array is array for op in touched)

    def sources_of(self, values: Iterable[Value]) -> set[Hashable]:
        """All that passes its derivative on to one of `values`."""
        return self._graph.upstream(values)

    def reached_from(self, source: Value, arrays: Iterable[Value]) -> list[Value]:
        """Those of `arrays` into which the launch writes something that depends on `source`."""
        reached = self._graph.downstream([self._start(source)])
        return [array for array in arrays if self._written(array) in reached]


@dataclass(frozen=True)
class PrintActivity(ThreadPass):
    """Mark each result as active, varied or constant, for tests and for the curious.

    A varied value depends on an active array. An active one also reaches a seeded array.

        %y = kernel.sin %x : f32    ->    %y = kernel.sin %x {activity = ["active"]} : f32
    """

    name = "print-activity"

    def run(self, func: k.FuncOp) -> None:
        activity = Activity(func)

        def verdict(value: Value) -> str:
            return (
                "active" if activity.on_path(value) else "varied" if value in activity.varied else "constant"
            )

        for op in walk(func.block):
            if op.results and not op.regions:
                op.attributes["activity"] = ArrayAttr([string_attr(verdict(value)) for value in op.outputs])
