"""The engine of activity analysis: a graph of where derivatives flow, to which each op's rule adds edges."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import is_float
from kerngrad.language.errors import CompileError
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.exponentials import exponentials
from kerngrad.passes.analysis.graph import Graph

ActivityRule = Callable[["ActivityGraph", Any], None]
"""Adds the edges along which derivatives pass through one op."""


class ActivityGraph:
    """The flow of derivatives through one kernel, given its `active` and `seeded` arrays.

    Each group of arrays that may overlap is two nodes of the graph: what it held at the start, and
    what the launch writes to it. In a custom rule, the flow is from `sources` to `sinks` instead.
    Nothing flows through the ops in `stops`.

    An op that is not among the `rules` is refused if it has a varied operand or any effect. Both modes start
    from this analysis, so they may treat such an op as a constant.
    """

    def __init__(
        self,
        func: k.FuncOp,
        rules: Mapping[type[Op], ActivityRule],
        sources: Iterable[Hashable] | None = None,
        sinks: Iterable[Hashable] = (),
        stops: Container[Op] = (),
    ) -> None:
        self._func = func
        self.rules = rules
        self.accesses = Accesses(func)
        self.clobbered = self.accesses.clobbered()
        self._graph = Graph()
        self.link, self.link_merges = self._graph.link, self._graph.link_merges
        unregistered = []
        for op in walk(func.block):
            if (rule := rules.get(type(op))) is None:
                unregistered.append(op)
            elif op not in stops:
                rule(self, op)
        if sources is None:
            sources, seeded = map(self.start, func.chosen("active")), func.chosen("seeded")
            sinks = [*map(self.start, seeded), *map(self.written, seeded)]
        self.varied = self._graph.downstream(sources)
        """The nodes that depend on an active array."""
        self._active = self.varied & self._graph.upstream(sinks)
        for op in unregistered:
            if op.EFFECTS.declared or not self.varied.isdisjoint(op.inputs):
                raise CompileError(f"the derivative of {op.name} is not known", frames(op.location))

    @cached_property
    def exponentials(self) -> set[Hashable]:
        """The values whose derivatives need guards, since an `exp` may take them out of range."""
        return exponentials(self._func)

    def start(self, array: Value) -> Hashable:
        """The node for what an array holds when the launch starts."""
        return "start", self.accesses.group[array]

    def written(self, array: Value) -> Hashable:
        """The node for what the launch writes to an array."""
        return "written", self.accesses.group[array]

    def on_path(self, value: Value) -> bool:
        """Whether `value` lies between an active array and a seeded one, as a float or as its bits."""
        return value in self._active

    def is_active(self, value: Value) -> bool:
        """Whether `value` is a float that lies between an active array and a seeded one."""
        return value in self._active and is_float(value.type)

    def is_varied(self, array: Value) -> bool:
        """Whether `array` may depend on an active array when the launch ends."""
        return not self.varied.isdisjoint([self.start(array), self.written(array)])

    def receives_derivative(self, array: Value) -> bool:
        """Whether the launch writes to `array` something that depends on an active array."""
        return self.written(array) in self.varied

    def needs_shadow(self, array: Value) -> bool:
        """Whether the adjoint has to read or write the derivative of `array`."""
        touched = self.accesses.by_group[self.accesses.group[array]]
        on_path = not self._active.isdisjoint([self.start(array), self.written(array)])
        return on_path and is_float(k.layout(array).element) and any(op.array is array for op in touched)

    def sources_of(self, values: Iterable[Value]) -> set[Hashable]:
        """The nodes whose derivatives flow into one of `values`, including those values."""
        return self._graph.upstream(values)

    def reached_from(self, source: Value, arrays: Iterable[Value]) -> list[Value]:
        """The members of `arrays` into which the launch writes something that depends on `source`."""
        reached = self._graph.downstream([self.start(source)])
        return [array for array in arrays if self.written(array) in reached]
