"""Copies and sums of strided arrays as jobs of the thread pool. `native/strided.c` runs them."""

import math
import struct
from typing import NamedTuple

import numpy as np

from kerngrad.runtime.cpu import pool
from kerngrad.runtime.memory import View

_SCALARS_PER_WORKER = 1 << 15
_SHORT_ROW = 16
"""Along an axis with fewer scalars, starting each row costs more than going through memory out of order."""
_LINE = 64

_pack_addresses = struct.Struct("=2q").pack


class _Axis(NamedTuple):
    extent: int
    target: int
    source: int


class Transfer:
    """The jobs that copy or add one view to another, with both broadcast to one shape."""

    def __init__(self, target: View, source: View, adds: bool) -> None:
        shape = np.broadcast_shapes(target.shape, source.shape)
        head = []
        for scalar in (target.buffer.scalar, source.buffer.scalar):
            # Floats have the quickest loops, which keep every bit if they neither convert nor add.
            is_plain = target.buffer.scalar is source.buffer.scalar and scalar.numpy.itemsize >= 4
            head += [ord("f" if is_plain else scalar.kind), scalar.numpy.itemsize]
        collides = target.layout.overlapping or math.prod(shape) > math.prod(target.shape)
        axes = _merged(list(map(_Axis, shape, *(_broadcast_strides(x, shape) for x in (target, source)))))
        self._jobs = []
        for skipped, own in [(0, axes)] if collides else _tiled(axes):
            if count := math.prod(axis.extent for axis in own):
                words = [*head, adds, count, len(own), *(word for axis in own for word in axis)]
                workers = 1 if collides else max(count // _SCALARS_PER_WORKER, 1)
                offsets = skipped * axes[0].target, skipped * axes[0].source
                self._jobs.append((*offsets, struct.pack(f"={len(words)}q", *words), workers))

    def __call__(self, target: View, source: View) -> None:
        """Submit them, for views of the geometries that they were made for."""
        to, start = target.buffer.address + target.offset, source.buffer.address + source.offset
        for to_offset, start_offset, words, workers in self._jobs:
            arguments = _pack_addresses(to + to_offset, start + start_offset) + words
            pool.run(pool.job_function("strided", "transfer"), arguments, min(workers, pool.num_threads()))


def transfer(target: View, source: View, adds: bool) -> None:
    """Submit the jobs of a `Transfer` once."""
    Transfer(target, source, adds)(target, source)


def _broadcast_strides(view: View, shape: tuple[int, ...]) -> list[int]:
    strides = [stride if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True)]
    return [0] * (len(shape) - len(strides)) + strides


def _merged(found: list[_Axis]) -> list[_Axis]:
    """The fewest axes that cover the same scalars, from the innermost loop's."""
    axes: list[_Axis] = []
    for axis in sorted((axis for axis in found if axis.extent != 1), key=lambda axis: abs(axis.target)):
        if axes and axis[1:] == (axes[-1].extent * axes[-1].target, axes[-1].extent * axes[-1].source):
            axes[-1] = axes[-1]._replace(extent=axis.extent * axes[-1].extent)
        else:
            axes.append(axis)
    axes = axes or [_Axis(1, 0, 0)]
    if axes[0].extent < _SHORT_ROW:
        axes.insert(0, axes.pop(axes.index(max(axes))))
    return axes


def _tiled(axes: list[_Axis]) -> list[tuple[int, list[_Axis]]]:
    """The axes of some jobs, each with where it starts along the first.

    A transpose goes in strips, so that it uses up each line of the source while that is in the cache.
    """
    first, *others = axes
    inner = min(others, key=lambda axis: abs(axis.source), default=first)
    strips, left = divmod(first.extent, length := 2 * _SHORT_ROW)
    if strips < 2 or abs(first.source) < _LINE or abs(inner.source) >= _LINE:
        return [(0, axes)]
    others.remove(inner)
    across = _Axis(strips, length * first.target, length * first.source)
    return [
        (0, [first._replace(extent=length), inner, across, *others]),
        (strips * length, [first._replace(extent=left), inner, *others]),
    ]
