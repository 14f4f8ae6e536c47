"""`vmap` of a flat function."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

from kerngrad.arrays.array import Array, allocate, converted
from kerngrad.arrays.layouts import AOS
from kerngrad.autograd.batching.batch import Batch
from kerngrad.autograd.batching.draws import SliceDraws
from kerngrad.autograd.batching.recorder import BatchRecorder
from kerngrad.interop.calls import FlatFunction
from kerngrad.jit.shape_inference import infer_shapes
from kerngrad.runtime import recorders
from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import View


def batched(flat: FlatFunction, size: int, mapped: Collection[int], same_draws: bool = False) -> FlatFunction:
    """A flat function that applies `flat` to each of `size` slices, and stacks the results.

    It runs `flat` once, with launches that cover the batch. If `flat` does something that cannot be done for
    all slices at once, that run becomes the first slice's, and the other slices follow one by one. The open
    block differentiates either.

    Args:
        mapped: the inputs that have a leading axis of `size`. All slices share the others.
        same_draws: whether all slices draw the same random numbers.
    """

    def run(arrays: Sequence[Array]) -> list[Array]:
        if not size:
            return _empty_results(flat, arrays, mapped)
        with SliceDraws(same_draws) as draws:
            results: list[Array] = []
            done = 0
            if size > 1:
                arrays = _prepared(arrays, mapped)
                results, done = _run_batched(flat, arrays, size, mapped, draws)
            for number in range(done, size):
                # The function may overwrite its inputs.
                slices = [(array[number] if n in mapped else array).copy() for n, array in enumerate(arrays)]
                with draws.of_slice(number):
                    outputs = flat(slices)
                results = _stack(results, outputs, number, size)
            return results

    return run


def _run_batched(
    flat: FlatFunction, arrays: list[Array], size: int, mapped: Collection[int], draws: SliceDraws
) -> tuple[list[Array], int]:
    """The stacked results of one run, and how many slices it has done: all, the first, or none.

    If the first slice may have overwritten a shared input, a copy from before takes its place in `arrays`.
    """
    with contextlib.closing(batch := Batch(size, draws)):
        slices = [batch.slice_of(x) if n in mapped else batch.share(x) for n, x in enumerate(arrays)]
        with BatchRecorder(batch).recording():
            outputs = flat(slices)
            batch.note_results(outputs)
        if batch.is_batched and not batch.is_abandoned:
            results = batch.batches_of(outputs)
            del slices, outputs
            batch.finish()
            return results, size
        for n, array in enumerate(arrays):
            if n not in mapped:
                originals = [batch.originals.get(view.buffer, view.buffer) for view in array.views]
                # As its base, the old array keeps a checkpointed tape from freeing a buffer that stays.
                arrays[n] = Array(array.dtype, tuple(map(View.on, array.views, originals)), array)
        return ([], 0) if batch.is_abandoned else (_stack([], outputs, 0, size), 1)


def _prepared(arrays: Sequence[Array], mapped: Collection[int]) -> list[Array]:
    """The inputs, with a copy in place of each that a `BatchRecorder` cannot take as it is."""
    prepared, buffers = [], [view.buffer for array in arrays for view in array.views]
    for n, array in enumerate(arrays):
        for view in array.views:
            buffer = view.buffer
            if n in mapped:
                suits = view.strides[1:] == dense_strides(view.shape[1:], buffer.scalar.numpy.itemsize)
            else:
                suits = view.nbytes == buffer.nbytes and buffer.writable and buffers.count(buffer) == 1
            if (
                not suits
                or view.layout.overlapping
                or buffer.suspended
                or buffer.requires_grad
                or buffer.grad
            ):
                array = converted(array, array.dtype, buffer.device, AOS)
                break
        prepared.append(array)
    return prepared


def _stack(results: list[Array], outputs: Sequence[Array], number: int, size: int) -> list[Array]:
    """Store one slice's outputs in the results, which the first slice allocates."""
    if not number:
        results = [_like(each, (size, *each.shape)) for each in outputs]
    elif [(each.shape, each.dtype) for each in outputs] != [(each.shape[1:], each.dtype) for each in results]:
        raise ValueError("the slices of a vmap gave results of different shapes or types")
    for result, output in zip(results, outputs, strict=True):
        with contextlib.ExitStack() as stack:  # A result has its derivative even if it is suspended.
            for view in output.views:
                stack.enter_context(recorders.suspension(view.buffer, False))
            result[number].assign(output)
    return results


def _empty_results(flat: FlatFunction, arrays: Sequence[Array], mapped: Collection[int]) -> list[Array]:
    """The results for a batch of no slices. Their shapes are from a run on zeros that skips its launches."""
    with infer_shapes():
        outputs = flat([_like(x, x.shape[1:]) if n in mapped else x.copy() for n, x in enumerate(arrays)])
    return [_like(each, (0, *each.shape)) for each in outputs]


def _like(array: Array, shape: tuple[int, ...]) -> Array:
    return allocate(shape, array.dtype, array.views[0].buffer.device, False)
