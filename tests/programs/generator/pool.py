"""The arrays of a program, and views of them. It hands out the same few again and again."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from programs.elements import shape_of, spelled
from programs.generator.dice import Dice

_DTYPES = {"float": "real", "int": "int", "order": "int", "vec3": "vec3", "Particle": "particle"}


def _dtype(element: str) -> str:
    return _DTYPES.get(element) or spelled(element, "real")


class View(NamedTuple):
    base: str
    suffix: str
    element: str
    """A kernel's type, or "order" for integers that are a permutation."""
    scalars: NDArray[np.int64]
    """A number for each, which no other scalar of the program has. Components come last."""

    def __str__(self) -> str:
        return self.base + self.suffix

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scalars.shape[: self.scalars.ndim - len(shape_of(self.element))]

    def subscript(self, text: str) -> "View":
        scalars = eval(f"scalars{text[:-1]}, ...]", {"scalars": self.scalars}) if text else self.scalars
        return self._replace(suffix=self.suffix + text, scalars=scalars)

    def reshape(self, shape: tuple[int, ...]) -> "View":
        if shape == self.shape:
            return self
        suffix = f"{self.suffix}.reshape({', '.join(map(str, shape))})"
        return self._replace(suffix=suffix, scalars=self.scalars.reshape(shape + shape_of(self.element)))

    def parts(self) -> Iterator["View"]:
        """Itself, its fields and its components."""
        yield self
        parts = {
            "Particle": [(".pos", "vec3", slice(3)), (".mass", "float", 3)],
            "vec3": [(".x", "float", 0), (".z", "float", 2)],
        }
        for field, element, index in parts.get(self.element, []):
            yield from View(self.base, self.suffix + field, element, self.scalars[..., index]).parts()

    def leaves(self) -> list["View"]:
        """The fields of a struct, which take data one by one."""
        fields = [part for part in self.parts() if part.suffix.endswith((".pos", ".mass"))]
        return fields if self.element == "Particle" else [self]

    def overlaps(self, other: "View") -> bool:
        return self.base == other.base and bool(np.isin(self.scalars, other.scalars).any())


class Pool:
    def __init__(self, dice: Dice, numpy_arguments: bool) -> None:
        self.dice = dice
        self.arrays: dict[str, View] = {}
        self.setup: dict[str, list[str]] = {}
        """The lines that make each of those that exist before the block."""
        self.parameters: set[str] = set()
        self.constants: set[str] = set()
        """Those that no kernel writes. On the CPU they are NumPy arrays."""
        self._numpy_arguments = numpy_arguments
        self._numbers = itertools.count()
        self._scalars = 0

    def data(self, view: View) -> str:
        """New host data for a view that holds no structs."""
        function = {"int": "integers", "order": "permutation"}.get(view.element, "data")
        return f"{function}({', '.join(map(str, [self.dice.randrange(100), *view.scalars.shape]))})"

    def declare(self, element: str, shape: tuple[int, ...], prefix: str = "a") -> View:
        full, start = shape + shape_of(element), self._scalars
        self._scalars += math.prod(full)
        name = f"{prefix}{next(self._numbers)}"
        self.arrays[name] = View(name, "", element, np.arange(start, self._scalars).reshape(full))
        return self.arrays[name]

    def zeros(self, array: View, flag: str = "") -> str:
        return f"{array} = kg.zeros({array.shape}, {_dtype(array.element)}{flag})"

    def create(self, element: str, shape: tuple[int, ...], written: bool) -> View:
        dice, is_float = self.dice, element not in ("int", "order")
        if (
            not written
            and element in ("float", "int", "order")
            and shape
            and self.parameters
            and dice.chance(0.3)
        ):
            array = self.declare(element, shape, "h")
            self.constants.add(array.base)
            data = self.data(array)
            data = data if self._numpy_arguments else f"kg.array({data}, {_dtype(element)})"
            self.setup[array.base] = [f"{array} = {data}"]
            return array
        array, flag = self.declare(element, shape), ""
        if is_float and (not self.parameters or dice.chance(0.4 if written else 0.8)):
            self.parameters.add(array.base)
            flag = ", requires_grad=True"
        if element == "Particle":
            lines = [self.zeros(array, flag), *(f"{x}.assign({self.data(x)})" for x in array.leaves())]
        else:
            lines = [f"{array} = kg.array({self.data(array)}, {_dtype(element)}{flag})"]
        self.setup[array.base] = lines
        return array

    def views(self, element: str, shape: tuple[int, ...], written: bool) -> list[View]:
        """Some views of this type and shape, the likelier choices first."""
        ranked = []
        for array in self.arrays.values():
            if written and array.base in self.constants:
                continue
            for part in array.parts():
                if part.element == element and (view := self.carve(part, shape)) is not None:
                    ranked.append((self.dice.random() - 0.3 * (part.shape == shape), view))
        return [view for _, view in sorted(ranked, key=lambda pair: pair[0])]

    def carve(self, source: View, shape: tuple[int, ...]) -> View | None:
        """A random part of a whole array, or of a field of one."""
        dice, count, have = self.dice, math.prod(shape), math.prod(source.shape)
        if source.shape == shape:
            return source.subscript("[::-1]") if shape and dice.chance(0.08) else source
        if have < count or source.element == "order" or not source.shape:
            return None
        if not shape:
            return source.subscript(str([dice.randrange(extent) for extent in source.shape]))
        if source.shape[1:] == shape and dice.chance(0.7):
            return source.subscript(f"[{dice.randrange(source.shape[0])}]")
        if source.shape[:-1] == shape and dice.chance(0.7):
            return source.subscript(f"[{':, ' * len(shape)}{dice.randrange(source.shape[-1])}]")
        flat = source.reshape((have,))
        if have > count:
            step = dice.choice([step for step in (1, 1, 2, 3, have // count) if step * (count - 1) < have])
            start = dice.randrange(have - step * (count - 1))
            flat = flat.subscript(f"[{start}:{start + step * (count - 1) + 1}{f':{step}' * (step > 1)}]")
        return flat.reshape(shape)
