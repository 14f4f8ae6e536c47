"""Views: how `lower-tensors` gets a tensor's components, from a local, from an array or by computing them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.tensor import loop_nest
from kerngrad.dialects.types import Shape, i32, local_type


class Index(NamedTuple):
    """An index in affine form. It is emitted with its constant last, which an address can then absorb."""

    terms: tuple[tuple[Value, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, value: Value) -> "Index":
        return cls(((value, 1),)) if (number := k.constant_value(value)) is None else cls((), int(number))

    def plus(self, other: "Index", factor: int = 1) -> "Index":
        scaled = tuple((value, weight * factor) for value, weight in other.terms if factor)
        return Index(self.terms + scaled, self.constant + factor * other.constant)

    def emit(self, b: Builder, type: Attribute) -> Value:
        total = b.constant(0, type)
        for value, weight in self.terms:
            total = b.op(k.AddOp, b.op(k.MulOp, b.convert(value, type), b.constant(weight, type)), total)
        return b.op(k.AddOp, total, b.constant(self.constant, type))


Indices = tuple[Index, ...]


@dataclass(frozen=True)
class Placement:
    """Where a part lies in a tensor. See `PartOp`."""

    starts: Indices
    steps: t.Steps

    def __call__(self, indices: Indices) -> Indices:
        """The indices in the tensor of the part's component at `indices`."""
        found = self.starts
        for index, row in zip(indices, self.steps, strict=True):
            found = tuple(each.plus(index, step) for each, step in zip(found, row, strict=True))
        return found


class Reader:
    """Emits the components of views, each once. Nothing may be written while it is in use."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._known: dict[tuple[View, Indices], Value] = {}

    def __call__(self, view: "View", indices: Indices) -> Value:
        if (view, indices) not in self._known:
            self._known[view, indices] = view.component(self, indices)
        return self._known[view, indices]


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as a function from indices to components."""

    shape: Shape
    element: Attribute
    component: Callable[[Reader, Indices], Value]
    cost: int = 0
    """The longest chain of gathers and arithmetic behind a component. With 0, a copy would be no quicker."""
    reads: frozenset[Value] = frozenset()
    """The locals that the components come from."""

    def part(self, shape: Shape, place: Callable[[Indices], Indices]) -> "View":
        """The view whose component at some indices is this one's at `place(indices)`."""
        return View(
            shape, self.element, lambda read, indices: read(self, place(indices)), self.cost, self.reads
        )

    def transposed(self) -> "View":
        return self.part(self.shape[::-1], lambda indices: indices[::-1])


Writer = Callable[[Indices, Value], None]


def for_each(b: Builder, view: View, write: Writer) -> None:
    """Add loops that hand each component of a view to `write`."""

    def move(counters: Sequence[Value], nothing: Sequence[Value]) -> Sequence[Value]:
        indices = tuple(map(Index.of, counters))
        write(indices, Reader(b)(view, indices))
        return nothing

    loop_nest(b, view.shape, (), move)


class Buffer:
    """A tensor in a new local, in row-major order."""

    def __init__(self, b: Builder, shape: Shape, element: Attribute) -> None:
        self._b = b
        (self.local,) = b.make(k.LocalOp, (), [local_type(element, prod(shape))])
        self.view = View(
            shape, element, lambda _, at: b.get(self.local, self._slot(at)), 0, frozenset([self.local])
        )

    @classmethod
    def copy_of(cls, b: Builder, view: View) -> "Buffer":
        buffer = cls(b, view.shape, view.element)
        for_each(b, view, buffer.write)
        return buffer

    def _slot(self, indices: Indices) -> Value:
        slot = Index()
        for index, extent in zip(indices, self.view.shape, strict=True):
            slot = index.plus(slot, extent)
        return slot.emit(self._b, i32)

    def write(self, indices: Indices, value: Value) -> None:
        self._b.set(self.local, self._slot(indices), value)
