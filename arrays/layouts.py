"""Where the components of vectors and matrices lie. Each field of a struct has its own buffer anyway.

"aos" keeps the components of an element together. "soa" keeps each component of all elements together:
it is a dense array with the component axes first, seen with them last. So only strides tell them apart.
"""

from collections.abc import Iterable

from kerngrad.runtime.geometry import dense_strides
from kerngrad.runtime.memory import View

AOS, SOA = "aos", "soa"


def chosen(layout: object, model: Iterable[View] = ()) -> str:
    """The layout that a user asked for. None stands for that of the model, if there is one."""
    if layout is None:
        return SOA if model and any(map(is_soa, model)) else AOS
    if not isinstance(layout, str) or layout not in (AOS, SOA):
        raise ValueError(f'layout must be "{AOS}" or "{SOA}", not {layout!r}')
    return layout


def is_soa(view: View) -> bool:
    """Whether some elements lie closer together than the components of one."""
    if view.rank == len(view.shape):
        return False
    steps = [
        abs(stride) if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True)
    ]
    outer, inner = ([step for step in part if step] for part in (steps[: view.rank], steps[view.rank :]))
    return bool(outer and inner) and min(outer) < min(inner)


def suits(view: View, layout: str) -> bool:
    """Whether memory that exists already has a layout. With one element or one component, it has both."""
    axes = view.shape[: view.rank], view.shape[view.rank :]
    return is_soa(view) == (layout == SOA) or any(max(part, default=1) <= 1 or 0 in part for part in axes)


def as_soa(dense: View) -> View:
    """The "soa" view of the same shape on a new buffer."""
    outer, inner = dense.shape[: dense.rank], dense.shape[dense.rank :]
    strides = dense_strides(inner + outer, dense.buffer.scalar.numpy.itemsize)
    return View(dense.buffer, 0, dense.shape, strides[len(inner) :] + strides[: len(inner)], dense.rank)


def as_scalars(view: View) -> View:
    """A view of the same memory as scalars. The component axes come first if they do so in memory."""
    cut = view.rank if is_soa(view) else 0
    shape, strides = (axes[cut:] + axes[:cut] for axes in (view.shape, view.strides))
    return View(view.buffer, view.offset, shape, strides, len(shape))
