"""The inspector of an inspector-executor pair: a launch that finds where the real one is about to write."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.rewriting import ThreadPass, fresh_body, set_body
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.autodiff.sweep import Replay
from kerngrad.passes.configure.positions import arrays_at
from kerngrad.passes.instrument.lists import ScalarList
from kerngrad.passes.tensors.split import split_accesses

_OUTPUTS = ("list", "stores")
_CHECKS = ("all", "asserts", "none")


@dataclass(frozen=True)
class InspectWrites(ThreadPass):
    """Replace a kernel by one that only reports where it would write in some `arrays`.

    A kernel is refused if those places depend on what the launch itself writes.

    With `output=list`, each scalar's indices and what it holds now are appended to a `ScalarList`. A tape
    runs this to save a few elements of a large array. Nothing has been written yet, so entries for the same
    scalar agree.

                                       %old = kernel.load %x[%j]
                                       %n = kernel.atomic %count[], %one {kind = "add"}
        kernel.store %x[%j], %v   ->   kernel.if %n_fits {
                                         kernel.store %places[%n], %j
                                         kernel.store %values[%n], %old
                                       }

    With `output=stores`, each write becomes a store of zeros, which `lower-grids{mode=inspect}` turns into
    a request for a block.

        %v = kernel.sin %a
        kernel.accumulate %grid[%j], %v     ->    kernel.store %grid[%j], %zero
        kernel.store %y[%i], %v

    Attributes:
        checks: which checks stay: "all", only the user's "asserts", or "none".
    """

    name = "inspect-writes"

    arrays: tuple[int, ...] = ()
    output: str = "list"
    checks: str = "all"

    def run(self, func: k.FuncOp) -> None:
        for option, value, allowed in (("output", self.output, _OUTPUTS), ("checks", self.checks, _CHECKS)):
            if value not in allowed:
                raise self.refuse(func, f"{option} must be one of {', '.join(allowed)}")
        targets = arrays_at(self, func, self.arrays)
        if self.output == "list":
            writes = (op for op in walk(func.block) if isinstance(op, k.AccessOp) and op.EFFECTS.writes)
            split_accesses(func, {op for op in writes if op.array in targets})
        clobbered = Accesses(func).clobbered()
        lists = {
            array: ScalarList(func, position) if self.output == "list" else None
            for array, position in dict(zip(targets, self.arrays, strict=True)).items()
        }
        inspector = _Inspector(func, clobbered, lists, self.checks)
        inspector.block(func.block, inspector.b.entry.args)
        set_body(func, inspector.b)
        needed = live(func)
        for placeholder, op in inspector.placeholders.items():
            if placeholder in needed:
                raise self.refuse(op, "where the kernel writes depends on this, which depends on its writes")


class _Inspector(Replay):
    """Replays a kernel, with a report in place of each write to the arrays that are inspected."""

    def __init__(
        self, func: k.FuncOp, clobbered: set[Op], targets: dict[Value, ScalarList | None], checks: str
    ) -> None:
        super().__init__(fresh_body(func), {}, clobbered)
        self._targets = targets
        """The arrays to inspect, each with its list if the output is one."""
        self._checks = checks

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.CheckOp:
            if self._checks == "all" or (self._checks == "asserts" and op.error.data == "kernel"):
                self.b.make(k.CheckOp, self.new(op.inputs), (), op.attributes)
        elif isinstance(op, k.AccessOp) and op.EFFECTS.writes and op.array in self._targets:
            self._report(op)
        elif isinstance(op, k.CustomOp):  # An inspector is never differentiated.
            return self.new(op.values)
        return super().op(op)

    def _report(self, write: k.AccessOp) -> None:
        b, array, indices = self.b, self.values[write.array], self.new(write.indices)
        if entries := self._targets[write.array]:
            entries.append(b, self.values, b.components(array, indices), b.load(array, indices))
        else:
            b.store(array, indices, [b.constant(0, value.type) for value in write.outputs or write.values])
