"""Switching derivatives on and off, and reading and setting them.

Each function takes arrays, and structs, dataclasses, lists, tuples and dicts of them. Anything else in
those is passed over.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

from kerngrad.arrays.array import Array
from kerngrad.arrays.creation import zeros_like
from kerngrad.arrays.pytree import arrays_in, describe, float_views, mapped, parts
from kerngrad.language import intrinsics
from kerngrad.runtime import deferred, recorders, tracked, untracked
from kerngrad.runtime.memory import Buffer, View


def _buffers(values: Any) -> list[Buffer]:
    return [view.buffer for array in arrays_in(values) for view in float_views(array)]


def enable_grad(*values: Any) -> None:
    """Set `requires_grad` on each array that holds floats."""
    for array in arrays_in(values):
        if float_views(array):
            array.requires_grad = True


def disable_grad(*values: Any) -> None:
    """Clear `requires_grad`, and make what the arrays hold now a constant for later launches."""
    for array in arrays_in(values):
        array.requires_grad = False
    for buffer in _buffers(values):
        recorders.cut(buffer)


def suspend_grad(*values: Any) -> None:
    """Make what later launches read from the arrays a constant, until `resume_grad`."""
    for array in arrays_in(values):
        for view in array.base_views:
            deferred.before_change(view.buffer)
            view.buffer.suspended = True


def resume_grad(*values: Any) -> None:
    """Undo `suspend_grad`."""
    for array in arrays_in(values):
        for view in array.base_views:
            deferred.before_change(view.buffer)
            view.buffer.suspended = False


def grad_enabled(value: Any) -> bool:
    """Whether any array that is not suspended has `requires_grad`, or a derivative in an open block."""
    return any(
        not buffer.suspended and (buffer.requires_grad or recorders.carries(buffer))
        for buffer in _buffers(value)
    )


def grad_suspended(value: Any) -> bool:
    """Whether any of the arrays is suspended."""
    return any(view.buffer.suspended for array in arrays_in(value) for view in array.views)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """What this thread stores or adds inside the block is a constant."""
    before, recorders.thread.no_grad = recorders.thread.no_grad, True
    try:
        yield
    finally:
        recorders.thread.no_grad = before


def detached(value: Any) -> Any:
    """The same structure with a constant copy of each array. It is `kg.detach` on the host."""
    with no_grad():
        return mapped(Array.copy, value)


cast(intrinsics.Intrinsic, intrinsics.detach).host = detached  # The language has no arrays to copy.


def get_grad(value: Any) -> Any:
    """The same structure with a copy of each array's gradient, which is zeros if it has none."""

    def gradient(array: Array) -> Array:
        grad = array.grad
        with _unless_differentiated(grad):
            return zeros_like(array) if grad is None else grad.copy()

    return mapped(gradient, value)


def get_dual(value: Any) -> Any:
    """The same structure with a copy of each array's `dual`."""

    def dual(array: Array) -> Array:
        live = array.dual
        with _unless_differentiated(live):
            return live.copy()

    return mapped(dual, value)


def _unless_differentiated(derivative: Array | None) -> contextlib.AbstractContextManager[None]:
    """`paused`, unless an open block differentiates a gradient or a dual that an inner block has left."""
    is_varied = any(recorders.carries(buffer) for buffer in _buffers(derivative))
    return contextlib.nullcontext() if is_varied else recorders.paused()


def set_grad(value: Any, data: Any) -> None:
    """Replace gradients. `data` has the structure of `value`, or is one number for all of a part."""
    _update(value, data, replace=True)


def accum_grad(value: Any, data: Any) -> None:
    """Add to gradients, with `data` as in `set_grad`."""
    _update(value, data, replace=False)


def zero_grad(*values: Any) -> None:
    """Clear gradients."""
    for array in arrays_in(values):
        array.grad = None


def _update(value: Any, data: Any, replace: bool) -> None:
    """Replace or add to the gradients of the arrays in a structure."""
    with recorders.paused():
        pairs: list[tuple[View, View]] = []  # Everything is checked before anything changes.
        for array, part in _paired(value, data):
            if float_views(array) and part is not None:
                staged = zeros_like(array)
                staged.assign(part)
                pairs += zip(float_views(array), float_views(staged), strict=True)
    for view, terms in pairs:
        gradient = view.on(tracked.gradient(view.buffer))
        if replace and recorders.carries(gradient.buffer):  # An outer block must see its derivative end.
            tracked.zero_gradient(view)
        with recorders.paused():
            (untracked.copy if replace else untracked.add)(gradient, terms)


def _paired(value: Any, data: Any) -> Iterator[tuple[Array, Any]]:
    """Each array in a structure, with the part of `data` that corresponds to it."""
    if isinstance(value, Array):
        yield value, data
    elif (ours := parts(value)) and arrays_in(value):
        theirs = parts(data) if parts(data) is not None else dict.fromkeys(ours, data)
        if theirs is None or theirs.keys() != ours.keys():
            raise ValueError(f"the gradients do not have the structure of {describe(value)}: {list(ours)}")
        for key, part in ours.items():
            yield from _paired(part, theirs[key])
