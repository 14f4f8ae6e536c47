"""The oracle's arrays, vectors, matrices and structs. All are NumPy arrays of cells, with components last."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from programs.elements import is_tensor, of_shape, shape_of
from programs.oracle.races import Cell, Launch
from programs.oracle.reals import Invalid, Real, detach, real, variable

FIELDS: dict[str, dict[str, tuple[int | slice, str]]] = {
    "vec3": {"x": (0, "float"), "y": (1, "float"), "z": (2, "float")},
    "Particle": {"pos": (slice(0, 3), "vec3"), "mass": (3, "float")},
}
METHODS: dict[str, dict[str, Callable[..., Any]]] = {}
"""Those of each struct, as the script has defined it."""


class Storage:
    """What the views of one array share."""

    def __init__(self, cells: list[Cell], element: str, requires_grad: bool) -> None:
        self.cells = cells
        self.element = element
        self.requires_grad = requires_grad
        self.variables: dict[Cell, Real] = {}
        """What is being differentiated by."""
        self.gradient: dict[Cell, Real] | None = {} if requires_grad else None
        self.dual: dict[Cell, Real] | None = None
        self.is_unused_parameter = False
        """In a block, until a launch takes it. Till then, data for all of it sets its value."""
        self.copied = False

    def is_filled_by(self, cells: list[Cell]) -> bool:
        """Whether these are all of its cells, or all those of one field."""
        everything, masses = set(self.cells), set(self.cells[3::4] if self.element == "Particle" else ())
        return set(cells) in (everything, masses, everything - masses)

    def watch(self, cells: list[Cell]) -> None:
        for cell in cells:
            cell.value = self.variables[cell] = variable(cell.read())

    def begin(self, parameters: list[Cell]) -> None:
        """Start a block, in which all that it holds is constant but for some cells."""
        self.variables, self.copied, self.is_unused_parameter = {}, False, bool(parameters)
        for cell in self.cells:
            if type(cell.value) is Real:
                cell.value = detach(cell.value)
        self.watch(parameters)


class Array:
    """A view. With no shape it also stands for its element, and with no storage it is a local value."""

    cells: NDArray[Any]
    element: str
    storage: Storage
    shape: tuple[int, ...]

    def __init__(self, cells: NDArray[Any], element: str, storage: Storage | None) -> None:
        shape = cells.shape[: cells.ndim - len(shape_of(element))]
        vars(self).update(cells=cells, element=element, storage=storage, shape=shape)

    @property
    def flat(self) -> list[Cell]:
        return list(self.cells.flat)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, str):
            where, element = FIELDS[self.element][index]
            return Array(self.cells[..., where], element, self.storage)
        index = index if isinstance(index, tuple) else (index,)
        for each in index if Launch.running else ():
            if type(each) is not slice and (type(each) is not int or each < 0):
                raise Invalid(f"a kernel cannot index by {each}")
        if len(index) <= len(self.shape):
            return Array(self.cells[(*index, ...)], self.element, self.storage)
        if self.shape or not is_tensor(self.element):
            raise Invalid("too many indices")
        cells = self.cells[(*index, ...)]
        return Array(cells, of_shape(*cells.shape), self.storage)

    def __iter__(self) -> Iterator[Any]:
        return (self[n].load() for n in range(len(self.cells)))

    def __getattr__(self, name: str) -> Any:
        if name in METHODS.get(self.element, ()):
            return partial(METHODS[self.element][name], self)
        if name not in FIELDS.get(self.element, ()):
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, index: Any, data: Any) -> None:
        if Launch.running:
            self[index].write(Cell.store, data)
        else:
            self[index].assign(data)

    __setattr__ = __setitem__

    # In a kernel

    def load(self) -> Any:
        """The value of an element. A larger view is a reference, and stays as it is."""
        if self.shape:
            return self
        values = [cell.load() for cell in self.cells.flat]
        return local(self.element, values) if shape_of(self.element) else values[0]

    def write(self, how: Callable[[Cell, Any], None], value: Any) -> None:
        if self.shape or (isinstance(value, Array) and value.element != self.element):
            raise Invalid("a kernel writes one element, of the array's type")
        for cell, part in zip(self.cells.flat, components(value, self.cells.size), strict=True):
            how(cell, part)

    @property
    def T(self) -> Array:
        rows, columns = shape_of(self.element)
        return Array(self.cells.T, of_shape(columns, rows), self.storage)

    def __add__(self, other: Any) -> Array:
        return mapped(operator.add, self, other)

    def __sub__(self, other: Any) -> Array:
        return mapped(operator.sub, self, other)

    def __mul__(self, other: Any) -> Array:
        return mapped(operator.mul, self, other)

    def __truediv__(self, other: Any) -> Array:
        return mapped(operator.truediv, self, other)

    def __matmul__(self, other: Array) -> Any:
        return tensor(scalars(self) @ scalars(other))

    __radd__, __rmul__ = __add__, __mul__

    # On the host

    def reshape(self, *shape: int) -> Array:
        cells = self.cells.reshape(shape + shape_of(self.element), copy=False)
        return Array(cells, self.element, self.storage)

    def assign(self, data: Any) -> None:
        storage = self.storage
        if isinstance(data, Array):
            if data.element != self.element:
                raise Invalid("a copy between types")
            values = [cell.read() for cell in np.broadcast_to(data.cells, self.cells.shape).flat]
            data.storage.copied = storage.copied = True
        else:
            values = np.broadcast_to(data, self.cells.shape).ravel().tolist()
        for cell, value in zip(self.cells.flat, values, strict=True):
            cell.store(value)
        if storage.is_unused_parameter and storage.is_filled_by(self.flat):
            if storage.copied:
                raise Invalid("the manual leaves open whether this sets the value of a parameter")
            storage.watch([cell for cell in self.flat if cell in storage.variables])

    fill = assign

    def copy(self) -> Array:
        result = allocate(self.shape, self.element)
        result.assign(self)
        return result

    def holding(self, numbers: Mapping[Cell, Real]) -> Array:
        """A new array like this, with the number for each of its cells, or zero."""
        result = allocate(self.shape, self.element)
        for cell, own in zip(result.flat, self.flat, strict=True):
            cell.value = numbers.get(own) or cell.value
        return result

    @property
    def grad(self) -> Array | None:
        return None if self.storage.gradient is None else self.holding(self.storage.gradient)

    @property
    def dual(self) -> Array | None:
        return None if self.storage.dual is None else self.holding(self.storage.dual)


def allocate(shape: int | tuple[int, ...], element: str, requires_grad: bool = False) -> Array:
    cells = np.empty((shape if isinstance(shape, tuple) else (shape,)) + shape_of(element), object)
    if not cells.size:
        raise Invalid("an empty array")
    zero = 0 if element == "int" else Real(0.0, 0.0)
    cells.flat = flat = [Cell(zero) for _ in range(cells.size)]
    return Array(cells, element, Storage(flat, element, requires_grad))


def from_numpy(data: NDArray[Any], element: str, requires_grad: bool = False) -> Array:
    result = allocate(data.shape[: data.ndim - len(shape_of(element))], element, requires_grad)
    result.assign(data)
    return result


def local(element: str, values: list[Any]) -> Array:
    cells = np.empty(shape_of(element), object)
    if len(values) != cells.size:
        raise Invalid(f"a {element} does not have {len(values)} components")
    cells.flat = [Cell(real(value), shared=False) for value in values]
    return Array(cells, element, None)


def components(value: Any, count: int) -> list[Any]:
    """Those of a vector or a struct. A number stands for all."""
    if not isinstance(value, Array):
        return [value] * count
    if value.shape or value.cells.size != count:
        raise Invalid(f"this is not a value with {count} components")
    return [cell.load() for cell in value.cells.flat]


def local_array(shape: int | tuple[int, ...], value: Any, element: str) -> Array:
    """An array of a thread's own, with `value` in each element."""
    result = allocate(shape, element)
    parts = components(value, math.prod(shape_of(element)))
    for cell, part in zip(result.cells.flat, itertools.cycle(parts)):
        cell.shared = False
        cell.store(part)
    return result


def scalars(value: Any) -> NDArray[Any]:
    """The `Real`s of a vector or a matrix."""
    if not isinstance(value, Array) or value.shape or not is_tensor(value.element):
        raise Invalid("this is no vector or matrix")
    return np.reshape([cell.load() for cell in value.cells.flat], value.cells.shape)


def tensor(numbers: Real | NDArray[Any]) -> Any:
    """The inverse of `scalars`."""
    return numbers if isinstance(numbers, Real) else local(of_shape(*numbers.shape), list(numbers.flat))


def mapped(function: Callable[..., Real], *operands: Any) -> Any:
    """A function of numbers, applied to each component if some operands are vectors or matrices."""
    if not (tensors := [each for each in operands if isinstance(each, Array)]):
        return function(*operands)
    element, count = tensors[0].element, tensors[0].cells.size
    if not is_tensor(element) or any(each.element != element for each in tensors):
        raise Invalid("operands of different types")
    return local(element, list(map(function, *(components(each, count) for each in operands))))
