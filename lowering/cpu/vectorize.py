"""SPMD vectorization: threads as SIMD lanes, with predication where they diverge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Value, integer_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.interfaces import (
    SCALAR_CPU,
    Stage,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, dce, fresh_body, rewrite, set_body
from kerngrad.dialects.types import i32
from kerngrad.lowering.cpu import features
from kerngrad.lowering.cpu.compaction import line_length, obstacle
from kerngrad.lowering.cpu.lane_rules import RULES
from kerngrad.lowering.cpu.regrouping import Regrouping
from kerngrad.lowering.cpu.trips import live_ins
from kerngrad.lowering.cpu.vectorizer import TripVectorizer, Vectorizer
from kerngrad.lowering.cpu.width import MOST_STACK, choose_width, stack_bytes
from kerngrad.lowering.outer_products import expand_outer_products
from kerngrad.passes.analysis.uniformity import varying

_SHARED = (k.ConstantOp, k.DimOp, k.LaunchDimOp, k.ScratchOp, k.FenceOp, k.PauseOp, machine.WorkerOp)
"""The ops that run once for a whole group of lanes."""
_WITHOUT_RULES = (*_SHARED, k.ElementwiseOp, k.IfOp, k.LoopOp, k.YieldOp, k.FunctionOp, k.CallOp)


@dataclass(frozen=True)
class Vectorize(KernelPass):
    """Make the body run several threads at once, neighbours along the launch's last axis.

    It takes what `lower-accesses` gives. Values that all lanes share stay scalar, as do the branches
    and loops that depend only on those. Where lanes diverge, a mask says which are running. A loop
    that `plan-compaction` has marked closes its gaps instead, as `regrouping.py` tells. Threads
    that walk along rows of their own reach those through a cache: see `rows.py`. Functions get masked
    versions, by `callees.py`. A kernel whose threads wait for one another stays as it is, and so does a
    sequential one that does not allow lockstep. A loop that `plan-loop-lanes` has marked runs for one thread
    at a time, with its trips as the lanes.

        %i = kernel.thread_id                 %i = kernel.thread_id         // of the first lane
        %a = kernel.address %x[%i]      ->    %a = kernel.address %x[%i]
        %v = machine.load %a : f32            %v = simd.load %a, %mask : vector<8xf32>
    """

    name = "vectorize"
    STAGES: ClassVar[Stages] = SCALAR_CPU

    lanes: int = 0
    """The width: a power of two, or 0 for what suits the kernel (see `width.py`). With 1, nothing changes."""
    register: int = 0
    """The f32 values in a register, or 0 for this machine's."""
    broad: bool = False
    """Whether launches are expected to have enough threads for the greatest width."""
    long_rows: bool = False
    """Whether a launch's rows are expected to fill a group. If not, what idle lanes load is zeroed."""
    gathers: bool = False
    """Whether the CPU has quick gathers, which take a mask."""

    def run(self, func: k.FuncOp) -> None:
        width = self.lanes or choose_width(
            func, self.register or features.lanes(features.of_host()), self.broad, self.long_rows
        )
        if not 1 <= width <= 64 or width.bit_count() != 1:
            raise self.refuse(func, "the number of lanes must be a power of two, up to 64")
        kinds = {type(op): op for op in reversed(list(walk(func.block)))}
        for op in kinds.values():
            if not (type(op) in RULES or isinstance(op, _WITHOUT_RULES)):
                raise self.refuse(op, f"it cannot take this {op.name}")
        for op in walk(func.block) if k.LoopOp in kinds else ():
            if type(op) is k.LoopOp and op.lanes and op.integer("lanes") not in (2, 4, 8, 16, 32):
                raise self.refuse(op, "a loop's lanes must be a power of two, from 2 to 32")
        if (stack := stack_bytes(func) if k.LocalOp in kinds else 0) > MOST_STACK:
            raise self.refuse(
                func,
                f"a thread may keep {MOST_STACK} bytes for its loops, and this needs {stack}",
                "Carry smaller matrices or local arrays through loops, or keep them in an array from the "
                "host, with a row for each thread.",
            )
        while width * stack > MOST_STACK:
            width //= 2
        # Lanes run in lockstep, so one that waits would hold up the one that it waits for.
        if width == 1 or k.PauseOp in kinds or (func.sequential and not func.lockstep):
            if k.PrefetchOp in kinds:  # One thread after another goes through memory in order.
                rewrite(func, {k.PrefetchOp: lambda b, op: ()})
            expand_outer_products(func)
            return self._only_loops(func) if k.LoopOp in kinds else None
        expand_outer_products(func, keep_shared=True)
        b = fresh_body(func)
        v = Vectorizer(b, width, varying(func), func.lane_axis, self.long_rows)
        v.has_gathers = self.gathers
        loops = [op for op in walk(func.block) if type(op) is k.LoopOp] if k.LoopOp in kinds else []
        marked = [loop for loop in loops if loop.regroup is not None]
        for loop in marked:
            if not 0 < loop.integer("regroup") < 128 or loop is not marked[0]:
                raise self.refuse(loop, "one loop may be regrouped, after every 1 to 127 trips")
            if loop.integer("regroup") % line_length(func, loop, v.varying):
                raise self.refuse(loop, "a round must use up the lines that it has loaded")
            if reason := obstacle(func, loop, v.varying):
                raise self.refuse(loop, f"this loop cannot be regrouped: {reason}")
        v.values.update(zip(func.block.args, b.entry.args, strict=True))
        if marked:
            Regrouping(v, func, marked[0]).build()
        else:
            v.start_group(v.first_thread)
            v.whole_body(func)
        set_body(func, b)
        func.attributes["lanes"] = integer_attr(width)
        dce(func)
        self.advance(func, Stage.SIMD)

    def _only_loops(self, func: k.FuncOp) -> None:
        """Vectorize the marked loops of a kernel whose threads run one after another."""

        def strips(b: Builder, op: k.LoopOp) -> Sequence[Value] | None:
            if not op.lanes:
                return None
            v = TripVectorizer(b, op, func.lane_axis, self.gathers)
            return v.build({value: value for value in live_ins(op)}, b.constant(0, i32))

        if any(type(op) is k.LoopOp and op.lanes for op in walk(func.block)):
            rewrite(func, {k.LoopOp: strips})
            dce(func)
            self.advance(func, Stage.SIMD)
