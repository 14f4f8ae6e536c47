"""The engine of activity analysis: a graph of where derivatives flow, to which each op's rule adds edges."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from copy import copy
from typing import Any

from xdsl.ir import SSAValue

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import is_float
from kerngrad.language.errors import CompileError, Frame
from kerngrad.language.lazy import cached_property
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.exponentials import exponentials
from kerngrad.passes.analysis.graph import Graph

ActivityRule = Callable[["ActivityGraph", Any], None]
"""Adds the edges along which derivatives pass through one op."""
_SOURCE, _SINK = ("source",), ("sink",)
"""The nodes that stand before all the sources in functions, and after all the sinks in them."""


class ActivityGraph:
    """The flow of derivatives through one kernel, given its `active` and `seeded` arrays.

    Each group of arrays that may overlap is two nodes of the graph: what it held at the start, and
    what the launch writes to it. In a custom rule, the flow is from `sources` to `sinks` instead.
    Nothing flows through the ops in `stops`.

    An op that is not among the `rules` is refused if it has a varied operand or any effect. Both modes start
    from this analysis, so they may treat such an op as a constant.

    The analysis is context-sensitive. No edge enters a function or leaves it: a call gets *summary edges*
    instead, and `inside` gives the activity of the body for that call. Asked directly, this graph takes a
    value in a function for active if it is so in any call.
    """

    callers: tuple[Frame, ...] = ()
    """For the activity inside a function, the source positions of one chain of calls that leads there."""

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
        if sources is None:
            sources, seeded = map(self.start, func.chosen("active")), func.chosen("seeded")
            sinks = [*map(self.start, seeded), *map(self.written, seeded)]
        sources, sinks = {*sources, _SOURCE}, {*sinks, _SINK}
        self._defined = {function: function.defined() for function in k.functions_in(func.block)}
        for own in self._defined.values():
            self.link([_SOURCE], own & sources)
            self.link(own & sinks, [_SINK])
        self._summaries: dict[k.FunctionOp, list[tuple[Hashable, Hashable]]] = {}
        self._contexts: dict[Hashable, ActivityGraph] = {}
        self._root = self
        unregistered = []
        for op in walk(func.block):
            if (rule := rules.get(type(op))) is None:
                unregistered.append(op)
            elif op not in stops:
                rule(self, op)
        self.varied = self._graph.downstream(sources)
        """The nodes that depend on an active array."""
        useful = self._graph.upstream(sinks)
        self._active = self.varied & useful
        if self._defined:
            self._seeds = {f: (own & self.varied, own & useful) for f, own in self._defined.items()}
            """For each function, the values that are varied in all its calls, and those that are useful."""
            self._arrays = {node for node in self._active if type(node) is tuple}
            for context in {context for _, context in self.walk()} - {self}:
                self.varied |= context.varied
                self._active |= context._active
        for op in unregistered:
            if op.EFFECTS.declared or not self.varied.isdisjoint(op.inputs):
                raise CompileError(f"the derivative of {op.name} is not known", frames(op.location))

    @cached_property
    def exponentials(self) -> set[Hashable]:
        """The values whose derivatives need guards, since an `exp` may take them out of range."""
        return exponentials(self._func) if self is self._root else self._root.exponentials

    def link_call(self, op: k.CallOp) -> None:
        """Add the summary edges of a call: one for each path through its function."""
        if (edges := self._summaries.get(op.callee)) is None:
            edges = self._summaries[op.callee] = list(self._summarize(op.callee))
        for source, target in edges:
            self.link(
                [op.arguments[source] if type(source) is int else source],
                [op.outputs[target] if type(target) is int else target],
            )

    def _summarize(self, function: k.FunctionOp) -> Iterator[tuple[Hashable, Hashable]]:
        """The ends of the paths through a function. An argument or a result is known by its position."""
        own, positions = self._defined[function], {value: n for n, value in enumerate(function.block.args)}
        for n, result in enumerate(k.yielded(function.block)):
            for node in self._graph.upstream([result], own):
                if node in positions or node not in own:
                    yield positions.get(node, node), n  # type: ignore[call-overload]
        for end in (_SINK, *{self.written(array) for array in self.accesses.group}):
            reaching = self._graph.upstream([end], own)
            yield from ((n, end) for value, n in positions.items() if value in reaching)

    def inside(self, op: k.CallOp) -> "ActivityGraph":
        """The activity in the body of a call's function. Calls that are alike in it get the same object."""
        function, active = op.callee, self._active
        pattern = function, *(value in active for value in op.arguments + op.outputs)
        if pattern not in self._contexts:
            own, (varied, useful), block = self._defined[function], self._seeds[function], function.block
            given = [inner for inner, outer in zip(block.args, op.arguments, strict=True) if outer in active]
            wanted = [x for x, outer in zip(k.yielded(block), op.outputs, strict=True) if outer in active]
            context = copy(self._root)
            context.callers = self.frames(op)
            context.varied = self._graph.downstream([*varied, *given], own) & own
            reaching = self._graph.upstream([*useful, *wanted], own)
            if any(isinstance(node, SSAValue) and node in self._root.varied for node in reaching - own):
                message = "this function captures a value that has a derivative: run inline first"
                raise CompileError(message, context.callers)
            context._active = context.varied & reaching | self._arrays
            self._contexts[pattern] = self._contexts.setdefault(
                (function, frozenset(context._active)), context
            )
        return self._contexts[pattern]

    def frames(self, op: Op) -> tuple[Frame, ...]:
        """The source position of an op that has this activity, with the calls that lead to it."""
        return self.callers + frames(op.location)

    def walk(self, starts: Iterable[Op] | None = None) -> Iterator[tuple[Op, "ActivityGraph"]]:
        """Some ops or the kernel's, and all that they hold or call, each with every activity that it has."""
        pending = [(op, self) for op in (ops(self._func.block) if starts is None else starts)][::-1]
        seen = set[ActivityGraph]()
        while pending:
            op, activity = item = pending.pop()
            yield item
            if type(op) is k.CallOp and (inner := activity.inside(op)) not in seen:
                seen.add(inner)
                pending += [(each, inner) for each in reversed(ops(op.callee.block))]
            elif op.regions and type(op) is not k.FunctionOp:
                pending += [(each, activity) for region in op.regions for each in ops(region.block)][::-1]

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
