"""The DAG of an array expression, and the launch of its kernel.

A `Node` applies an `Operation` to *terms*: other nodes, arrays, which stand for their elements, and values
that all elements share. A `Listing` numbers these in topological order, and that is the key of a `_Plan`,
which has all that launches of the same structure and the same geometries share.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerngrad.arrays.array import Array
from kerngrad.arrays.indexing import Shape
from kerngrad.jit import launcher
from kerngrad.jit.dispatch import DispatchTree, Specialization, submit
from kerngrad.jit.expressions import dispatch_tree
from kerngrad.jit.kernel import MAX_RANK
from kerngrad.language.captures import argument_key
from kerngrad.language.errors import CompileError, Error
from kerngrad.language.function import LibraryFunction
from kerngrad.language.intrinsics import Intrinsic
from kerngrad.ops.broadcasting import Axes, OperandLayout, Strides, arrange, grid
from kerngrad.ops.stencils import Hull
from kerngrad.protocol.expressions import GENERATED, Accumulate, Argument, Element, Expression, Step, Write
from kerngrad.runtime.callsites import CallSite, Position
from kerngrad.runtime.cpu.device import CPU
from kerngrad.runtime.memory import Buffer, View
from kerngrad.runtime.recorders import thread

_MOST_PLANS = 4096
BUILT_IN = (Intrinsic, LibraryFunction)
"""The classes of built-in functions. These never change, so each is its own key."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """A step without its inputs. It hashes by identity, which is quick, so make it with `operation`.

    Attributes:
        name: what profiles call it, and `names` has what errors call each of its operands.
    """

    name: str
    step: Step
    names: tuple[str, ...]


operation = functools.cache(Operation)
STORE = operation("store", Write(), ("result", "value"))


class Node:
    """An operation on some terms.

    Attributes:
        result: the array of its values, if it has been evaluated. That then stands for it.
        site: where the user wrote it, unless that is the line that launches it.
    """

    __slots__ = ("operation", "result", "site", "terms")

    def __init__(self, operation: Operation, *terms: Any) -> None:
        self.operation = operation
        self.terms: Sequence[Any] = terms
        self.result: Array | None = None
        self.site: Position | None = None


class Along:
    """A term for an array whose axes run along the given ones of the expression, and not along its last."""

    __slots__ = ("array", "axes")

    def __init__(self, array: Array, axes: Iterable[int]) -> None:
        self.array = array
        self.axes = tuple(axes)


class Whole:
    """A term for an array itself, and not for its elements."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


class Space(NamedTuple):
    """The indices over which an expression runs.

    Attributes:
        fixed: how many of the last axes are not merged, since a step names them.
        threads: the extents of the launch, if it has fewer threads than the expression has elements.
        checked: whether indices are checked.
    """

    shape: Shape
    fixed: int = 0
    threads: Shape | None = None
    checked: bool = True

    @staticmethod
    def of(space: "Space | Shape") -> "Space":
        """A space, given that or only its shape."""
        return space if isinstance(space, Space) else Space(space)


class Listing:
    """The terms of one launch, numbered from 1 in topological order.

    Attributes:
        entries: for each node its operation and the numbers of its terms, and for any other term its type. An
            array has its axes, its type, its geometry, and perhaps its `_distance` from an earlier one.
        values: the node, the array or the shared value that has each number.
        numbers: the number of each node and built-in, and of each array by its views.
        pending: the nodes that are of a subclass of `Node`, in their order.
    """

    __slots__ = ("_buffers", "entries", "numbers", "pending", "values")

    def __init__(self) -> None:
        self.entries: list[Any] = [None]
        self.values: list[Any] = [None]
        self.numbers: dict[object, int] = {}
        self.pending: list[Any] = []
        self._buffers: dict[Buffer, int] = {}
        """The number of the first array on each buffer."""

    def add(self, node: Node) -> int:
        """Number a node after its terms, and give that number."""
        numbers = self.numbers
        entry: list[Any] = [node.operation]
        for term in node.terms:
            if isinstance(term, Node):
                if term.result is None:
                    entry.append(numbers.get(term) or self.add(term))
                    continue
                term = term.result
            entry.append((type(term) is Array and numbers.get(term.views)) or self._add_leaf(term))
        number = numbers[node] = len(self.values)
        self.entries.append(tuple(entry))
        self.values.append(node)
        if type(node) is not Node:
            self.pending.append(node)
        return number

    def _add_leaf(self, term: Any) -> int:
        """Number a term that is no node, and give that number. All uses of a built-in share one."""
        number = len(self.values)
        if type(term) is float:
            entry: Any = float
        elif isinstance(term, Array):
            views = term.views
            if type(term) is Array:  # A struct of one field has the very views of that field.
                self.numbers[views] = number
            if len(views) > 1:
                entry = None, term.dispatch_key.text, tuple([view.geometry for view in views])
            else:
                entry = None, term.dispatch_key.text, views[0].geometry
                if (first := self._buffers.setdefault(views[0].buffer, number)) < number:
                    entry += _distance(self.values[first].views[0], views[0], first)
        elif isinstance(term, BUILT_IN):
            if (first := self.numbers.setdefault(entry := term, number)) < number:
                return first
        elif type(term) is Along:
            axes, term = term.axes, term.array
            entry = axes, term.dispatch_key.text, tuple([view.geometry for view in term.views])
        else:
            term = term.array if type(term) is Whole else term
            entry = argument_key(term)
        self.entries.append(entry)
        self.values.append(term)
        return number

    def add_store(self, result: Array, node: Node) -> None:
        """Add the store of a node, which has been added, in a new array of numbers, vectors or matrices."""
        described = None, result.dispatch_key.text, result.views[0].geometry
        self.entries += described, (STORE, len(self.values), self.numbers[node])
        self.values += result, None

    def launch(self, name: str, space: Space | Shape) -> None:
        """Run the kernel of what has been added. This uses the listing up."""
        entries, values = self.entries, self.values
        entries[0] = name, space
        try:
            plan = _plans.get(tuple(entries)) or self._plan(name, space, with_hulls=True)
            if not plan.prepare(values):
                entries[0] += (False,)
                plan = _plans.get(tuple(entries)) or self._plan(name, space, with_hulls=False)
                plan.prepare(values)
            found = plan.specialization or plan.find(values)
            views, scalars = found.arguments(values)
            is_on_cpu = not found.has_domains and views[0].buffer.device is CPU
            if is_on_cpu and thread.block is None and thread.base is None:
                launcher.launch(found.program, plan.dim, views, scalars, None)
            else:  # An error may come later: from the adjoint, a replay or a GPU.
                with self._site():
                    submit(found.program, found.has_domains, None, plan.dim, views, scalars)
        except CompileError as error:
            raise explained(error) from None
        except Error as error:
            self._site().relocate(error)
            raise

    def _plan(self, name: str, space: Space | Shape, with_hulls: bool) -> "_Plan":
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _Plan(name, Space.of(space), self, with_hulls)
        return _plans.setdefault(tuple(self.entries), plan)

    def _site(self) -> CallSite:
        return CallSite([value.site if isinstance(value, Node) else None for value in self.values])


class _Plan:
    """The kernel and the arrangement of the launches whose listings have the same entries.

    Attributes:
        specialization: its code, once it is known that this depends on nothing but the entries.
    """

    __slots__ = (
        "_checked",
        "_expression",
        "_extents",
        "_hulls",
        "_tree",
        "_windows",
        "dim",
        "specialization",
    )

    def __init__(self, name: str, space: Space, listing: Listing, with_hulls: bool) -> None:
        entries, values = listing.entries, listing.values
        layouts = tuple(map(_layout, entries[1:], values[1:]))
        extents, axes, windows = arrange(layouts, space.shape, space.fixed)
        extents = space.threads or extents
        divided = any(extent != 1 for extent in extents[:-MAX_RANK])
        self._extents = tuple(map(np.int32, extents)) if divided else None
        self._windows = {number: window for number, window in enumerate(windows, 1) if window}
        self._hulls = _hulls(entries, values, axes, self._windows) if with_hulls else []
        slots = {n: len(entries) + divided + k for k, hull in enumerate(self._hulls) for n in hull.shifts}
        for number in slots:
            self._windows.pop(number, None)
        names: dict[int, str] = {}
        for entry in filter(_is_node, reversed(entries)):
            names.update(zip(entry[1:], entry[0].names, strict=True))
        steps: list[Step] = []
        for number, (entry, own) in enumerate(zip(entries[1:], axes, strict=True), 1):
            if _is_node(entry):
                steps.append(dataclasses.replace(entry[0].step, inputs=entry[1:]))
            elif own is None:
                steps.append(Argument(names[number]))
            else:
                steps.append(Element(names[number], own, slots.get(number)))
        self._expression = Expression(name, tuple(steps), len(extents), divided)
        self._checked = space.checked
        self._tree: DispatchTree | None = None
        self.dim = grid(extents, MAX_RANK) or (1,)
        self.specialization: Specialization | None = None

    def prepare(self, values: list[Any]) -> bool:
        """Turn a listing's values into the list `v` of its launch, unless a hull would leave its buffer."""
        arrays = [hull.around(values[hull.first]) for hull in self._hulls] if self._hulls else ()
        if arrays and any(array is None for array in arrays):
            return False
        values[0] = self._expression
        if self._windows:
            for number, (shape, strides) in self._windows.items():
                values[number] = _through(values[number], shape, strides)
        if self._extents:
            values.append(self._extents)
        if arrays:
            values += arrays
            for hull in self._hulls:
                for number, shifts in hull.shifts.items():
                    values[number] = shifts
        return True

    def find(self, values: list[Any]) -> Specialization:
        """The code for a launch. What its captures give is appended to `values`."""
        if self._tree is None:  # A node's class is of no concern to the code.
            arguments = [None if isinstance(value, Node) else value for value in values]
            self._tree = dispatch_tree(arguments, len(self.dim), self._checked)
        count = len(values)
        found = self._tree.find(values)
        if len(values) == count:
            self.specialization = found
        return found


_plans: dict[tuple[Any, ...], _Plan] = {}


def _is_node(entry: Any) -> bool:
    return type(entry) is tuple and type(entry[0]) is Operation


def _distance(first: View, other: View, number: int) -> tuple[int, ...]:
    """For a view that may be a shifted copy of the one with a number: that number, and the bytes between."""
    is_near = first.geometry is other.geometry and first.start < other.stop and other.start < first.stop
    return (number, other.offset - first.offset) if is_near else ()


def _hulls(
    entries: list[Any],
    values: list[Any],
    axes: Sequence[Axes | None],
    windows: dict[int, tuple[Shape, Strides]],
) -> list[Hull]:
    """The hulls of the arrays that a listing only reads, and that are shifted copies of one another."""
    targets = {x[1] for x in filter(_is_node, entries) if isinstance(x[0].step, Write | Accumulate)}
    distances: dict[int, dict[int, int]] = {}
    for number, entry in enumerate(entries):
        if number and _layout(entry, values[number]) and len(entry) > 3:
            first, distance = entry[3:]
            if entries[first][1] == entry[1] and axes[number - 1] and targets.isdisjoint((first, number)):
                distances.setdefault(first, {first: 0})[number] = distance
    found = []
    for first, members in distances.items():
        array = _through(values[first], *windows[first]) if first in windows else values[first]
        found.append(Hull.of(array.views[0], members))
    return [hull for hull in found if hull is not None]


def _layout(entry: Any, value: Any) -> OperandLayout | None:
    if type(entry) is not tuple or _is_node(entry):
        return None
    return value.shape, tuple([view.strides for view in value.views]), entry[0]


def _through(array: Array, shape: Shape, strides: Strides) -> Array:
    """A view of an array with another shape and other strides."""
    views = [
        View(view.buffer, view.offset, shape + view.shape[view.rank :], leaf, len(shape))
        for view, leaf in zip(array.views, strides, strict=True)
    ]
    return Array(array.dtype, tuple(views), array)


def explained(error: CompileError) -> Exception:
    """The user's error for an expression that did not compile.

    That happens in a function of the user's, or else because the types of the operands do not suit it.
    """
    if frames := [frame for frame in error.frames if frame.filename != GENERATED]:
        return CompileError(error.message, frames, error.hint)
    return TypeError(f"{error.message}. {error.hint}" if error.hint else error.message)
