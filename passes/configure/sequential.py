"""Records that the threads of a launch must run in order."""

from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.rewriting import ThreadPass


@dataclass(frozen=True)
class MakeSequential(ThreadPass):
    """Declare that a kernel's threads run one after another, in row-major order.

    Of colliding stores the last then wins, in the kernel and in all that is derived from it.

        kernel.func @f(...) {    ->    kernel.func @f(...) attributes {sequential} {
    """

    name = "make-sequential"

    lockstep: bool = False
    """Whether the threads may still be the lanes of a vector. See `allows_lockstep`."""

    def run(self, func: k.FuncOp) -> None:
        func.attributes["sequential"] = UnitAttr()
        if self.lockstep:
            func.attributes["lockstep"] = UnitAttr()
