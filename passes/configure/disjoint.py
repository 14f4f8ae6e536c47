"""Records that the threads of a launch store to different elements."""

from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.passes.autodiff.conflicts import mark_disjoint
from kerngrad.passes.configure.positions import arrays_at


@dataclass(frozen=True)
class MarkDisjoint(ThreadPass):
    """Declare that no two threads store to the same element of some `arrays`.

    A launch can often prove that from its own numbers. Those stores then need no owner table.

        kernel.store %y[%j], %v    ->    kernel.store %y[%j], %v {resolved}
    """

    name = "mark-disjoint"

    arrays: tuple[int, ...] = ()

    def run(self, func: k.FuncOp) -> None:
        arrays_at(self, func, self.arrays)
        mark_disjoint(func, self.arrays)
