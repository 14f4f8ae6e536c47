"""Products of stacks of matrices: by a tiled kernel, or by NumPy's BLAS where that is allowed and better.

This stands in for compiled code, so it acts on memory at once and submits no command.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.jit.kernel import kernel, resolve
from kerngrad.language import types
from kerngrad.language.function import LibraryFunction
from kerngrad.language.intrinsics import min as least
from kerngrad.language.intrinsics import static, tid
from kerngrad.language.library.markers import unlikely
from kerngrad.protocol.requests import Primal
from kerngrad.protocol.sums import MOST_ROUNDINGS
from kerngrad.runtime import determinism, recorders
from kerngrad.runtime.cpu import command_list
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.executable import Call, ErrorSink
from kerngrad.runtime.fenv import in_default_environment
from kerngrad.runtime.memory import MAX_EXTENT, View

_CPU_TILE, _GPU_TILE = (1, 1), (4, 4)
"""The rows and the columns of one thread. On the CPU, the launch's schedule makes the tiles."""
_NARROW = 8
"""A result with fewer columns would leave lanes idle, so it is computed as its transpose."""
_LONGEST_SUM, _SHORTEST_SUM = 4096, 128
"""How many terms one thread adds, where a sum is split: at most for accuracy, and at least for speed."""
_GPU_THREADS = 1 << 16
"""A sum is split until a GPU has about so many threads."""
_LONGEST_BLAS_SUM = 1 << 15
"""BLAS sums f32 in f32. Longer sums are split, and their parts are added in f64."""
_FEWEST_TERMS = 1 << 21
_PANEL = 256
_MOST_CALLS = 1024
_COMMON_AXES = (0, 2, 1), (2, 0, 2), (1, 1, 0)
"""If the target, the left or the right matrix is shared, the axis in each other one that those two share."""


class Product(NamedTuple):
    """`target = left @ right`, for three of a launch's arrays by their positions.

    Attributes:
        adds: makes it `+=`.
        strong_zeros: whether zero times an infinity or a NaN is zero, as it is in a derivative.
        transposed: whether each operand is.
    """

    target: int
    left: int
    right: int
    adds: bool
    strong_zeros: bool
    transposed: tuple[bool, bool] = (False, False)


def multiply(products: Sequence[Product], views: Sequence[View], _: bytes, sink: ErrorSink | None) -> None:
    """Compute some products in turn. With its first argument bound, this is a `Call`."""
    # BLAS rounds by its number of threads, and a graph can only repeat kernels.
    is_plain = not (determinism.enabled or command_list.thread.capture or recorders.is_repeated())
    for product in products:
        target, left, right = views[product.target], views[product.left], views[product.right]
        left = _transposed(left) if product.transposed[0] else left
        right = _transposed(right) if product.transposed[1] else right
        if 0 in target.shape:
            continue
        target, left, right = _as_one(target, left, right) or (target, left, right)
        has_blas = is_plain and target.buffer.device is CPU and target.buffer.scalar.kind == "f"
        if not (has_blas and not _suits_tiles(target, left) and _by_blas(product, target, left, right)):
            for n, (columns, rows) in enumerate(_panels(target, left, right)):
                _by_tiles(product._replace(adds=True) if n else product, target, columns, rows, sink)


def _suits_tiles(target: View, left: View) -> bool:
    """Whether a product is large enough to pay for a compile, and is not nearly one with a vector.

    The tiled kernel then does no worse than BLAS, whose threads would compete with the pool's.
    """
    extents = *target.shape, left.shape[2]
    return min(extents[1:]) >= _NARROW and math.prod(extents) >= _FEWEST_TERMS


def _as_one(target: View, left: View, right: View) -> tuple[View, View, View] | None:
    """A stack of products that share a matrix, as one larger product, if the strides of the others allow."""
    views = target, left, right
    shared = [n for n, view in enumerate(views) if not view.strides[0]]
    if target.shape[0] == 1 or len(shared) != 1:
        return None
    stacks = []
    for view, axis in zip(views, _COMMON_AXES[shared[0]], strict=True):
        one = (
            merged(view, axis)
            if axis
            else View(view.buffer, view.offset, view.shape[1:], view.strides[1:], 2)
        )
        if one is None:
            return None
        stacks.append(View(one.buffer, one.offset, (1, *one.shape), (0, *one.strides), 3))
    return stacks[0], stacks[1], stacks[2]


def merged(view: View, axis: int) -> View | None:
    """A view without its first axis, which has become the outer part of another. None if no stride does."""
    (count, *shape), (step, *strides) = view.shape, view.strides
    extent, stride = shape[axis - 1], strides[axis - 1]
    if (count > 1 and extent > 1 and step != extent * stride) or count * extent > MAX_EXTENT:
        return None
    shape[axis - 1], strides[axis - 1] = count * extent, stride if extent > 1 else step
    return View(view.buffer, view.offset, tuple(shape), tuple(strides), view.rank - 1)


def _transposed(stack: View) -> View:
    (count, rows, columns), (outer, down, across) = stack.shape, stack.strides
    return View(stack.buffer, stack.offset, (count, columns, rows), (outer, across, down), 3)


# BLAS


@in_default_environment
def _by_blas(product: Product, target: View, left: View, right: View) -> bool:
    """Compute a product by NumPy, and say whether that gave what it must. If not, nothing has been added."""
    is_shared = target.shape[0] > 1 and not target.strides[0]
    if is_shared:  # The shadow of an operand that is broadcast over the stack
        target = View(target.buffer, target.offset, (1, *target.shape[1:]), target.strides, 3)
    if target.layout.overlapping:
        return False
    out = CPU.export(target)
    with np.errstate(all="ignore"):
        terms = _matmul(CPU.export(left), CPU.export(right), None if product.adds else out)
        if product.strong_zeros and np.isnan(terms.min()):
            return False
        if product.adds:
            out += terms.sum(0, np.float64) if is_shared else terms
    return True


def _matmul(left: NDArray[Any], right: NDArray[Any], out: NDArray[Any] | None) -> NDArray[Any]:
    depth, step = left.shape[2], _LONGEST_BLAS_SUM
    if depth <= step or left.dtype != np.float32:
        result: NDArray[Any] = np.matmul(left, right, out=out)
        return result
    total = np.zeros((*left.shape[:2], right.shape[2]))
    for start in range(0, depth, step):
        total += left[:, :, start : start + step] @ right[:, start : start + step]
    if out is not None:
        out[...] = total
    return total


# The tiled kernel


@kernel(bounds_check=False)
@LibraryFunction
def tiled_matmul(target: Any, left: Any, right: Any, span: int, across: int, tile: Any, mode: Any) -> None:
    """Each thread sums `span` terms for a tile of the result, in registers.

    Its columns lie `across` apart, so that neighbouring threads load neighbouring elements. A tile that
    reaches past an edge loads the edge again.
    """
    if static("split" in mode):
        batch, part, down, j = tid()
    else:  # Each element is then seen to belong to one thread.
        (batch, down, j), part = tid(), 0
    i, start = static(tile.shape[0]) * down, part * span
    stop = start + least(span, left.shape[2] - start)
    height, width = target.shape[1], target.shape[2]
    total = tile()
    for k in range(start, stop):
        for c in static(range(tile.shape[1])):
            y = right[batch, k, least(j + c * across, width - 1) if c else j]
            for r in static(range(tile.shape[0])):
                total[r, c] += left[batch, least(i + r, height - 1) if r else i, k] * y
    for c in static(range(tile.shape[1])):
        for r in static(range(tile.shape[0])):
            if (r == 0 or i + r < height) and (c == 0 or j + c * across < width):
                value = total[r, c]
                if static("strong_zeros" in mode) and unlikely(value != value):
                    value = target.dtype(0)
                    for k in range(start, stop):
                        x, y = left[batch, i + r, k], right[batch, k, j + c * across]
                        if x != 0 and y != 0:
                            value += x * y
                if static("adds" in mode):
                    target[batch, i + r, j + c * across] += value
                else:
                    target[batch, i + r, j + c * across] = value


_calls: dict[tuple[object, ...], list[tuple[Call, bytes]]] = {}
"""The launches of the tiled kernel, with their scalars, for a kind of product on some geometries."""


def _panels(target: View, left: View, right: View) -> Iterator[tuple[View, View]]:
    """Cache blocking on the CPU: the operands of a long sum, in parts whose products add up to theirs."""
    (count, rows, columns), depth = target.shape, left.shape[2]
    is_worth = target.buffer.device is CPU and rows * columns * _PANEL >= 4 * _FEWEST_TERMS
    if not is_worth or not 2 * _PANEL < depth <= MOST_ROUNDINGS * _PANEL:
        yield left, right
        return
    for start in range(0, depth, _PANEL):
        length = min(depth - start, _PANEL)
        yield (
            View(left.buffer, left.offset + start * left.strides[2], (count, rows, length), left.strides, 3),
            View(
                right.buffer,
                right.offset + start * right.strides[1],
                (count, length, columns),
                right.strides,
                3,
            ),
        )


def _by_tiles(product: Product, target: View, left: View, right: View, sink: ErrorSink | None) -> None:
    if target.shape[2] < min(_NARROW, target.shape[1]):
        target, left, right = _transposed(target), _transposed(right), _transposed(left)
    views, mode = (target, left, right), (product.adds, product.strong_zeros)
    key = target.buffer.device, determinism.enabled, mode, target.geometry, left.geometry, right.geometry
    if (calls := _calls.get(key)) is None:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        calls = _calls[key] = _bind(views, *mode)
    for call, scalars in calls:
        call(views, scalars, sink)


def _bind(views: tuple[View, View, View], adds: bool, strong_zeros: bool) -> list[tuple[Call, bytes]]:
    """The launches for one product. If its sums are split, they add to zeros that a first launch stores."""
    device, scalar = views[0].buffer.device, views[0].buffer.scalar
    (count, height, width), depth = views[0].shape, views[1].shape[2]
    rows, columns = _CPU_TILE if device is CPU else _GPU_TILE
    down, across = -(-height // rows), -(-width // columns)
    span = _LONGEST_SUM
    if device is not CPU:
        span = min(max(depth * count * down * across // _GPU_THREADS, _SHORTEST_SUM), _LONGEST_SUM)
    parts = max(-(-depth // span), 1)

    def bound(span: int, parts: int, adds: bool) -> tuple[Call, bytes]:
        mode = " ".join(["split"] * (parts > 1) + ["adds"] * adds + ["strong_zeros"] * strong_zeros)
        arrays, tile = [Array(scalar, (view,)) for view in views], types.matrix((rows, columns), scalar)
        dim = (count, parts, down, across) if parts > 1 else (count, down, across)
        program, scalars = resolve(tiled_matmul, len(dim), *arrays, span, across, tile, mode)
        variant = program.executable(device, Primal(None))
        return variant.bind(dim, views, scalars), scalars

    if adds or parts == 1:
        return [bound(span, parts, adds)]
    return [bound(0, 1, False), bound(span, parts, True)]
