"""Finds the shapes of what a function returns without running its kernels, which made-up data could hang."""

import contextlib
from collections.abc import Callable

from kerngrad.jit.launch import KernelLaunch
from kerngrad.runtime import recorders
from kerngrad.runtime.commands import Alloc, Clear, Command
from kerngrad.runtime.memory import View

MOST_LAUNCHES = 1_000_000
"""A loop on the host may be waiting for a result that never comes."""


class _ShapeRecorder(recorders.BlockRecorder):
    """Drops launches, and zeroes new arrays."""

    skips_launches = True

    def __init__(self, on_alloc: Callable[[View], None]) -> None:
        super().__init__()
        self._on_alloc = on_alloc
        self._launches = 0

    def handle(self, command: Command) -> None:
        if isinstance(command, KernelLaunch):
            self._launches += 1
            if self._launches > MOST_LAUNCHES:
                raise RuntimeError(f"it has not returned after {MOST_LAUNCHES:,} launches")
            return
        self.pass_on(command)
        if isinstance(command, Alloc):
            self._on_alloc(command.view)
            self.pass_on(Clear(command.view.buffer))


def infer_shapes(
    on_alloc: Callable[[View], None] = lambda _: None,
) -> contextlib.AbstractContextManager[None]:
    """Skip the launches of a `with` statement. `on_alloc` is told of each new array, which holds zeros."""
    return recorders.recorded_by(_ShapeRecorder(on_alloc), no_grad=False)
