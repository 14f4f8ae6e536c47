"""Tests of whether a rule is linear, as it must be to be transposed, and whether another is its transpose."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.autograd import buffers
from kerngrad.jit.kernel import kernel
from kerngrad.language import intrinsics as kg
from kerngrad.language.errors import KernelError
from kerngrad.language.types import f64
from kerngrad.runtime import untracked
from kerngrad.runtime.memory import Buffer

_SCALE = 2.0**20
"""A power of two, by which a linear function's results scale exactly unless threads add in another order."""
_TOLERANCE = 2.0**-10


_AGREEMENT = 2.0**-7
"""By how much two rules may differ, since either may be an iteration that stops early."""
_ROUNDING = 64
"""How many ulps of 1 a slope may be off, however small cancellation has made it."""


def probes(like: Sequence[Buffer], scale: float = 1.0, is_signed: bool = False) -> list[Buffer]:
    """Buffers like some others, with fixed values that have no pattern. The two kinds are independent."""
    found = [untracked.zeros_like(buffer) for buffer in like]
    for n, whole in enumerate(buffer.whole() for buffer in found):
        values = np.random.default_rng([n, is_signed]).uniform(-1.0 if is_signed else 0.5, 1.0, whole.shape)
        untracked.fill(whole, scale * values)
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


@kernel
def _add_products(probe: Any, pushed: Any, sums: Any) -> None:
    i = kg.tid()
    term = f64(probe[i]) * f64(pushed[i])
    sums[0] += term
    sums[1] += term * term


@kernel
def _subtract_products(pulled: Any, tangent: Any, rounding: float, sums: Any) -> None:
    i = kg.tid()
    term = f64(pulled[i]) * f64(tangent[i])
    sums[0] -= term
    sums[1] += term * term + (rounding * f64(tangent[i])) ** 2


@kernel
def _compare_products(sums: Any) -> None:
    assert not sums[0] ** 2 > _AGREEMENT**2 * sums[1], "the rules of a CustomOp disagree"


def is_transpose(vjp: buffers.Function, tangents: Sequence[Buffer], pushed: Sequence[Buffer]) -> bool:
    """The dot-product test: whether `<u, pushed> = <vjp(u), tangents>` for a probe `u`. No block may be open.

    The probe has both signs, so that any mismatch and the 2-norm of the terms grow alike with their number.
    """
    seeds = probes(pushed, is_signed=True)
    pulled, device = vjp(seeds), tangents[0].device
    rounding = _ROUNDING * max(float(np.finfo(each.scalar.numpy).eps) for each in (*tangents, *pushed))
    sums = Array(f64, (untracked.dense(device, f64, (2,), 1, zero=True),))

    def pairs(first: Sequence[Buffer], second: Sequence[Buffer]) -> Iterator[tuple[Array, ...]]:
        for one, other in zip(first, second, strict=True):
            for pair in zip(buffers.flat_arrays(one), buffers.flat_arrays(other), strict=True):
                yield tuple([each if one.device is device else each.to(device.name) for each in pair])

    for pair in pairs(seeds, pushed):
        _add_products[len(pair[0])](*pair, sums)
    for pair in pairs(pulled, tangents):
        _subtract_products[len(pair[0])](*pair, rounding / _AGREEMENT, sums)
    try:
        _compare_products[1](sums)
        device.synchronize()
    except KernelError:
        return False
    return True
