"""Activity analysis: the values that depend on a differentiated input and reach a differentiated output."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, string_attr, walk
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.passes.analysis.activity_graph import ActivityGraph
from kerngrad.passes.autodiff.registry import REGISTRY


class Activity(ActivityGraph):
    """The `ActivityGraph` of a kernel, under the rules of the registry."""

    def __init__(
        self,
        func: k.FuncOp,
        sources: Iterable[Hashable] | None = None,
        sinks: Iterable[Hashable] = (),
        stops: Container[Op] = (),
    ) -> None:
        super().__init__(func, REGISTRY.activity, sources, sinks, stops)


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
