"""The oracle's `kg.Tape`, `kg.FwdMode` and `kg.hvp`. `names` are the globals of the script."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from programs.oracle import derivatives
from programs.oracle.arrays import Array, Storage
from programs.oracle.races import Cell
from programs.oracle.reals import Invalid, Real, computation


def weighted(pairs: Iterable[tuple[Array, Any]]) -> Iterator[tuple[Cell, float]]:
    """Each cell of some arrays, with its number in the data that goes with the array."""
    for array, data in pairs:
        if array.element == "int":
            raise Invalid("integers have no derivative")
        yield from zip(array.flat, np.broadcast_to(data, array.cells.shape).ravel().tolist(), strict=True)


def _storages(things: Iterable[Any]) -> list[Storage]:
    return list(dict.fromkeys(each.storage for each in things if isinstance(each, Array)))


def _begin(storages: list[Storage], is_parameter: Callable[[Storage, Cell], bool]) -> None:
    computation.nodes.clear()
    for storage in storages:
        storage.begin([cell for cell in storage.cells if is_parameter(storage, cell)])


def _end(storages: list[Storage]) -> dict[Cell, Real]:
    """The variable of each cell that has one."""
    for storage in storages:
        storage.is_unused_parameter = False
    return {cell: variable for storage in storages for cell, variable in storage.variables.items()}


class Tape:
    def __init__(self, names: Mapping[str, Any], checkpoint: bool = False) -> None:
        self._names = names
        self._at_exit: dict[Cell, Any] | None = None

    def __enter__(self) -> Tape:
        _begin(_storages(self._names.values()), lambda storage, cell: storage.requires_grad)
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure:
            return
        self._storages = _storages(self._names.values())
        self._at_exit = {cell: cell.read() for storage in self._storages for cell in storage.cells}
        _end(self._storages)

    def watch(self, array: Array) -> None:
        storage = array.storage
        if storage.variables or array.element == "int":
            raise Invalid("this cannot be watched, or is watched already")
        storage.gradient = storage.gradient or {}
        storage.watch(array.flat)

    def backward(
        self, loss: Array | None = None, grads: Mapping[Array, Any] = {}, retain_graph: bool = False
    ) -> None:
        if self._at_exit is None:
            raise Invalid("the tape holds no recording")
        if loss is not None and loss.cells.size != 1:
            raise Invalid("the loss is not one number")
        seeds = weighted([*grads.items(), *([] if loss is None else [(loss, 1.0)])])
        if not (found := derivatives.cotangents((self._at_exit[cell], seed) for cell, seed in seeds)):
            raise Invalid("the seeded arrays depend on no parameter")
        for storage in self._storages:
            for cell, variable in storage.variables.items():
                if variable in found:
                    before = storage.gradient.get(cell)
                    storage.gradient[cell] = found[variable] + before if before else found[variable]
        if not retain_graph:
            self._at_exit = None


class FwdMode:
    def __init__(self, names: Mapping[str, Any], param: list[Array], seed: list[Any]) -> None:
        self._names = names
        self._speeds = dict(weighted(zip(param, seed, strict=True)))

    def __enter__(self) -> None:
        _begin(_storages(self._names.values()), lambda storage, cell: cell in self._speeds)

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure:
            return
        storages = _storages(self._names.values())
        found = derivatives.tangents({x: self._speeds[cell] for cell, x in _end(storages).items()})
        for storage in storages:
            if type(storage.cells[0].read()) is Real:
                storage.dual = {cell: found[cell.value] for cell in storage.cells if cell.read() in found}


def hvp(function: Callable[..., Array], inputs: list[Array], vectors: list[Any]) -> list[Array]:
    speeds, storages = dict(weighted(zip(inputs, vectors, strict=True))), _storages(inputs)
    before = {cell: cell.value for cell in speeds}
    _begin(storages, lambda storage, cell: cell in speeds)
    variables = _end(storages)  # It is by what the inputs hold now, so data from the host overwrites them.
    (loss,) = function(*inputs).flat
    found = derivatives.hessian_times(loss.read(), {x: speeds[cell] for cell, x in variables.items()})
    for storage in storages:
        for cell in storage.cells:
            cell.value = before.get(cell) or cell.value
            if cell.read().origin:
                raise Invalid("the function changes an array that is only in part an input")
    return [array.holding({cell: found[x] for cell, x in variables.items()}) for array in inputs]


def nested_hvp(
    function: Callable[..., Array], inputs: list[Array], vectors: list[Any], *_: Any
) -> list[Array]:
    """`hvp` by nested blocks, which refuse a constant loss as `Tape.backward` does."""

    def checked(*arrays: Array) -> Array:
        loss = function(*arrays)
        if not any(cell.read().origin for cell in loss.flat):
            raise Invalid("the loss depends on no parameter")
        return loss

    return hvp(checked, inputs, vectors)
