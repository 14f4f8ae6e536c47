"""Finds the shapes of what a function returns without running its kernels, which made-up data could hang."""

import contextlib
from collections.abc import Callable

import numpy as np

from kerngrad.jit.launch import Launch
from kerngrad.runtime import recorders
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.monitor import Monitor

MOST_LAUNCHES = 1_000_000
"""A loop on the host may be waiting for a result that never comes."""


class _Skipping:
    """A recorder that launches nothing."""

    skips_launches = True
    """Made-up data must not stand in for a kernel's first launch, which is checked for races."""

    def __init__(self, born: Callable[[View], None]) -> None:
        self.monitor = Monitor()
        self._born = born
        self._launches = 0

    def launch(self, launch: Launch) -> None:
        self._launches += 1
        if self._launches > MOST_LAUNCHES:
            raise RuntimeError(f"it has not returned after {MOST_LAUNCHES:,} launches")

    def born(self, view: View) -> None:
        self._born(view)
        view.buffer.device.write(view, np.zeros((), view.buffer.scalar.numpy))

    def carries(self, buffer: Buffer) -> bool:
        return False

    is_live = carries

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    cut = write = copy = _ignore


def rehearsing(born: Callable[[View], None] = lambda _: None) -> contextlib.AbstractContextManager[None]:
    """Skip the block's launches. `born` is told of each array that it makes, which holds zeros."""
    return recorders.recorded_by(_Skipping(born), no_grad=False)
