"""`vmap` of a flat function."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kerngrad.arrays.array import Array, allocate
from kerngrad.interop.calls import FlatFunction
from kerngrad.jit import rng


def batched(flat: FlatFunction, size: int, mapped: Collection[int], same_draws: bool = False) -> FlatFunction:
    """A flat function that applies `flat` to each of `size` slices, and stacks the results.

    Args:
        mapped: the inputs that have a leading axis of `size`. All slices share the others.
        same_draws: whether all slices draw the same random numbers.
    """

    def run(arrays: Sequence[Array]) -> list[Array]:
        if not size:
            raise ValueError("a function that launches kernels cannot be mapped over an empty batch")
        results: list[Array] = []
        before = rng.save()
        for k in range(size):
            if same_draws:
                rng.restore(before)
            # The function may overwrite its inputs.
            outputs = flat([(array[k] if n in mapped else array).copy() for n, array in enumerate(arrays)])
            results = results or [
                allocate((size, *each.shape), each.dtype, each.views[0].buffer.device, False)
                for each in outputs
            ]
            if [(each.shape, each.dtype) for each in outputs] != [(r.shape[1:], r.dtype) for r in results]:
                raise ValueError("the slices of a vmap gave results of different shapes or types")
            for result, output in zip(results, outputs, strict=True):
                result[k].assign(output)
        return results

    return run
