"""A test of whether a function is linear, which a rule must be if it is to be transposed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.autograd import buffers
from kerngrad.jit.kernel import kernel
from kerngrad.language import intrinsics as kg
from kerngrad.language.errors import KernelError
from kerngrad.runtime import untracked
from kerngrad.runtime.memory import Buffer

_SCALE = 2.0**20
"""A power of two, by which a linear function's results scale exactly unless threads add in another order."""
_TOLERANCE = 2.0**-10


def probes(like: Sequence[Buffer], scale: float = 1.0) -> list[Buffer]:
    """Buffers like some others, with fixed values that have no pattern."""
    found = [untracked.zeros_like(buffer) for buffer in like]
    for n, whole in enumerate(buffer.whole() for buffer in found):
        untracked.fill(whole, scale * np.random.default_rng(n).uniform(0.5, 1.0, whole.shape))
    return found


@kernel
def _measure(values: Any, largest: Any) -> None:
    value = abs(values[kg.tid()])
    if value < np.inf:
        kg.atomic_max(largest, (), value)


@kernel
def _compare(large: Any, small: Any, largest: Any) -> None:
    i = kg.tid()
    gap = abs(large[i] + _SCALE * _SCALE * small[i])
    assert not _TOLERANCE * largest[()] < gap < np.inf, "the rule of a CustomOp is not linear"


def is_linear(function: buffers.Function, like: Sequence[Buffer]) -> bool:
    """Whether a function's results scale with its arguments. No block may be open."""
    results = function(probes(like, _SCALE)), function(probes(like, -1 / _SCALE))
    try:
        for large, small in zip(*results, strict=True):
            largest = Array(large.scalar, (untracked.dense(large.device, large.scalar, (), zero=True),))
            for pair in zip(buffers.flat_arrays(large), buffers.flat_arrays(small), strict=True):
                _measure[len(pair[0])](pair[0], largest)
                _compare[len(pair[0])](*pair, largest)
            large.device.synchronize()
    except KernelError:
        return False
    return True
