"""Silences a kernel that runs in addition to the launch that the user asked for."""

from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.rewriting import ThreadPass, rewrite


@dataclass(frozen=True)
class DropPrints(ThreadPass):
    """Erase every print, so that a launch that is repeated prints only once.

    Before and after:

        kernel.print %v {message = "{}"}
        kernel.store %y[%i], %v            ->    kernel.store %y[%i], %v
    """

    name = "drop-prints"

    def run(self, func: k.FuncOp) -> None:
        rewrite(func, {k.PrintOp: lambda b, op: ()})
