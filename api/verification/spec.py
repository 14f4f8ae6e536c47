"""What `jacobian`, `jacobian_fd` and `gradcheck` are asked: a call, and the blocks that are wanted of it."""

from __future__ import annotations

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerngrad.arrays.array import Array
from kerngrad.arrays.pytree import arrays_in, describe, float_views, parts
from kerngrad.jit.kernel import Kernel
from kerngrad.runtime import untracked
from kerngrad.runtime.memory import Buffer, View

Pair = tuple[int, int]
"""The positions of an input and of an output."""


class FlatArgument:
    """An input or an output, flattened into the floats that are the columns or the rows of a block.

    They come array by array and element by element, with the fields of a struct in order within each. If it
    is `flagged`, only the arrays with `requires_grad` count.
    """

    def __init__(self, name: str, value: Any, flagged: bool = False) -> None:
        self.name = name
        self.value = value
        self.arrays = [a for a in arrays_in(value) if (a.requires_grad if flagged else float_views(a))]
        self._grouped = [float_views(array) for array in self.arrays]
        self.views = [view for views in self._grouped for view in views]
        self.size = sum([math.prod(view.shape) for view in self.views])

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*[view.buffer.scalar.numpy for view in self.views])

    def _places(self) -> Iterator[tuple[Array, View, tuple[int, ...], tuple[int, ...]]]:
        """Each float as its array, its field's view, its element's index and its component's index."""
        for array, views in zip(self.arrays, self._grouped, strict=True):
            components = [(view, part) for view in views for part in np.ndindex(view.shape[view.rank :])]
            for element in np.ndindex(array.shape):
                yield from ((array, view, element, part) for view, part in components)

    def scalars(self) -> Iterator[View]:
        """A 0-d view of each float."""
        for _, view, element, part in self._places():
            offset = view.offset + sum(map(operator.mul, element + part, view.strides))
            yield View(view.buffer, offset, (), (), 0)

    def read(self, source: Callable[[View], View] = lambda view: view) -> NDArray[Any]:
        """The floats in host memory, or those that `source` has in their places."""
        tables = []
        for views in self._grouped:
            columns = [
                untracked.read(source(view)).reshape(-1, math.prod(view.shape[view.rank :])) for view in views
            ]
            tables.append((np.hstack(columns) if len(columns) > 1 else columns[0]).ravel())
        return np.concatenate(tables) if len(tables) > 1 else tables[0]

    def label(self, position: int) -> str:
        """A float as the user would write it, such as `bodies[3].pos[0]`."""
        array, view, element, part = next(itertools.islice(self._places(), position, None))
        fields = array.dtype.leaves[array.views.index(view)].path
        return (
            f"{self.name}{_path(self.value, array)}{_subscript(element)}{_dotted(fields)}{_subscript(part)}"
        )


def _subscript(index: tuple[int, ...]) -> str:
    return str(list(index)) if index else ""


def _dotted(names: Sequence[str]) -> str:
    return "".join(f".{name}" for name in names)


def _path(value: Any, array: Array) -> str:
    """The subscripts and attributes that lead from a structure to an array in it."""
    for key, part in (parts(value) or {}).items():
        if any(found is array for found in arrays_in(part)):
            return (f"[{key!r}]" if hasattr(value, "__getitem__") else f".{key}") + _path(part, array)
    return ""


class JacobianSpec:
    """The checked arguments of `jacobian`, `jacobian_fd` or `gradcheck`."""

    def __init__(self, fn: Any, dim: Any, inputs: Any, outputs: Any, mask: Any, mode: str) -> None:
        if mode not in ("auto", "forward", "reverse"):
            raise ValueError(f'mode must be "auto", "forward" or "reverse", not {mode!r}')
        self.inputs, self.outputs = _arguments(inputs, "inputs"), _arguments(outputs, "outputs")
        self.name: str = getattr(fn, "__name__", "the function")
        self._mask = None if mask is None else _entries(mask)
        if isinstance(fn, Kernel):
            if dim is None:
                raise TypeError(f"`dim` must give the number of threads that run the kernel {self.name}")
            if not self.outputs:
                raise ValueError(f"`outputs` must list the arrays that hold the results of {self.name}")
            self._call, parameters = fn[dim], _parameters(fn._function.python)[len(fn._owner) :]
        elif not callable(fn):
            raise TypeError(f"`fn` must be a kernel or a Python function, not {describe(fn)}")
        elif dim is not None:
            raise TypeError(f"`dim` is for a kernel, but {self.name} is a Python function")
        else:
            self._call, parameters = fn, _parameters(fn)
        self._names = _names(parameters, len(self.inputs), len(self.outputs))

    def private(self) -> set[Buffer]:
        """The buffers of floats among the arguments, for which finite differences need private copies."""
        return {view.buffer for a in arrays_in([self.inputs, self.outputs]) for view in float_views(a)}

    def columns(self) -> list[FlatArgument]:
        """The inputs, whose floats are the columns of the blocks."""
        return [
            FlatArgument(name, value, True) for name, value in zip(self._names, self.inputs, strict=False)
        ]

    def call(self) -> Any:
        return self._call(*self.inputs, *self.outputs)

    def rows(self, result: Any) -> list[FlatArgument]:
        """The outputs of a call that returned `result`, whose floats are the rows of the blocks."""
        if self.outputs:
            return list(map(FlatArgument, self._names[len(self.inputs) :], self.outputs))
        if isinstance(result, Array):
            return [FlatArgument("output", result)]
        if not arrays_in(result):
            raise TypeError(f"{self.name} must return kg.Arrays, not {describe(result)}")
        items = parts(result) or {}
        keys = getattr(result, "_fields", items)
        names = [key if isinstance(key, str) else f"output {n}" for n, key in enumerate(keys)]
        return list(map(FlatArgument, names, items.values()))

    def pairs(self, inputs: Sequence[FlatArgument], outputs: Sequence[FlatArgument]) -> list[Pair]:
        """The input's and the output's position for each block that is wanted."""
        if self._mask is not None:
            pairs = [(_find(i, inputs, "input"), _find(o, outputs, "output")) for i, o in self._mask]
            return list(dict.fromkeys(pairs))
        columns, rows = (
            [n for n, argument in enumerate(arguments) if argument.arrays] for arguments in (inputs, outputs)
        )
        if not columns:
            raise ValueError(f"no input of {self.name} is a kg.Array with requires_grad")
        if not rows:
            raise ValueError(f"no output of {self.name} is a kg.Array that holds floats")
        return list(itertools.product(columns, rows))


def _arguments(given: Any, name: str) -> list[Any]:
    if given is None or isinstance(given, Array):
        return [] if given is None else [given]
    if not isinstance(given, list | tuple):
        raise TypeError(f"`{name}` must be a list of arguments, not {describe(given)}")
    return list(given)


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Not all that can be called has a signature.
        return []


def _names(parameters: Sequence[inspect.Parameter], inputs: int, outputs: int) -> list[str]:
    """A name for each input and output: that of its parameter, or else a numbered one."""
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [
        f"{p.name}[{n}]" for p in parameters if p.kind is p.VAR_POSITIONAL for n in range(inputs + outputs)
    ]
    numbered = [f"input {n}" for n in range(inputs)] + [f"output {n}" for n in range(outputs)]
    return (names + numbered[len(names) :])[: len(numbered)]


def _entries(mask: Any) -> list[Any]:
    """The checked pairs of an `input_output_mask`."""
    entries = list(mask) if hasattr(mask, "__iter__") and not isinstance(mask, str) else [mask]
    if not entries:
        raise ValueError("`input_output_mask` is empty; pass None for all pairs")
    for entry in entries:
        if not isinstance(entry, list | tuple | np.ndarray) or np.shape(np.array(entry, object)) != (2,):
            raise ValueError(
                f"`input_output_mask` must be a list of (input, output) pairs, but has {entry!r}"
            )
    return entries


def _find(key: Any, arguments: Sequence[FlatArgument], role: str) -> int:
    """The position of the input or output that a mask names, by name or by position."""
    names = [argument.name for argument in arguments]
    if isinstance(key, str) and key in names:
        position = names.index(key)
    elif isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < len(arguments):
        position = int(key)
    else:
        known = ", ".join(f"{n} or {name!r}" for n, name in enumerate(names)) or "none"
        raise ValueError(f"`input_output_mask` names no {role} with {key!r}; the {role}s are {known}")
    if not (argument := arguments[position]).arrays:
        has_floats = any(map(float_views, arrays_in(argument.value)))
        flaw = (
            "has no requires_grad"
            if has_floats
            else f"is {describe(argument.value)}, not a kg.Array of floats"
        )
        raise ValueError(f"`input_output_mask` names the {role} `{argument.name}`, which {flaw}")
    return position
