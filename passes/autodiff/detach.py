"""What `kg.no_grad` and `kg.suspend_grad` do to a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.rewriting import ThreadPass, copy_op, rewrite
from kerngrad.dialects.types import i1
from kerngrad.passes.analysis.accesses import is_access
from kerngrad.passes.configure.positions import arrays_at


@dataclass(frozen=True)
class DetachLoads(ThreadPass):
    """Make what is read from some arrays a constant.

    What the kernel overwrites still loses its derivative, and what it adds to still keeps it.

        %v = kernel.load %x[%i]    ->    %0 = kernel.load %x[%i]
                                         %v = kernel.detach %0
    """

    name = "detach-loads"

    arrays: tuple[int, ...] = ()

    def run(self, func: k.FuncOp) -> None:
        chosen = set(arrays_at(self, func, self.arrays))

        def detach(b: Builder, op: k.AccessOp) -> Sequence[Value] | None:
            if op.array not in chosen or k.layout(op.array).element is i1:
                return None
            return [b.op(k.DetachOp, value) for value in copy_op(b, op, op.inputs)]

        readers = (type(op) for op in walk(func.block) if is_access(op) and op.results)
        rewrite(func, dict.fromkeys(readers, detach))
