"""Forward and reverse mode over whole NumPy arrays in f64, with a running bound on rounding errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Bounded:
    """Numbers that a program computes to within `error + roundings * size` units of roundoff.

    `size` is the sum of the absolute terms, so the bound holds for any order of summation.
    """

    value: Any
    size: Any
    error: Any = 0.0
    roundings: int = 0

    @staticmethod
    def exact(value: Any) -> "Bounded":
        return Bounded(value, abs(value))

    def bound(self) -> Any:
        return self.error + self.roundings * self.size

    def settled(self) -> "Bounded":
        """The same numbers as they lie in memory, where later sums cannot be reordered with their terms."""
        return Bounded(self.value, abs(self.value), self.bound())

    def mapped(self, linear: Callable, roundings: int = 0) -> "Bounded":
        """The image under a linear map whose coefficients are 0 or 1."""
        error = linear(np.broadcast_to(self.error, self.value.shape)) if np.ndim(self.error) else 0.0
        return Bounded(linear(self.value), linear(self.size), error, self.roundings + roundings)

    def __add__(self, other: "Bounded") -> "Bounded":
        roundings = self.roundings + other.roundings + 1
        return Bounded(self.value + other.value, self.size + other.size, self.error + other.error, roundings)

    def __neg__(self) -> "Bounded":
        return Bounded(-self.value, self.size, self.error, self.roundings)

    def __mul__(self, other: "Bounded") -> "Bounded":
        error = sum((a.size * b.error for a, b in ((self, other), (other, self)) if np.ndim(b.error)), 0.0)
        return Bounded(
            self.value * other.value, self.size * other.size, error, self.roundings + other.roundings + 1
        )

    def times_slope(self, slope: "Bounded") -> "Bounded":
        """The product in which a derivative's zero beats an infinite or NaN slope."""
        product = self * slope
        if np.isfinite(np.sum(slope.size) + np.sum(slope.error)):
            return product
        return product.mapped(lambda x: np.where((self.size == 0) & (self.error == 0), 0.0, x))

    def fitted(self, shape: tuple[int, ...]) -> "Bounded":
        """Summed along the axes where `shape` has 1, and repeated along those where the numbers have."""
        axes = tuple(n for n, extent in enumerate(self.value.shape) if shape[n] == 1 < extent)
        terms = int(np.prod([self.value.shape[n] for n in axes]))
        summed = self.mapped(lambda x: x.sum(axes, keepdims=True), terms) if axes else self
        return summed.mapped(lambda x: np.broadcast_to(x, shape))


@dataclass(eq=False)
class Node:
    primal: Bounded
    active: bool = False
    derivative: Bounded | None = None
    """The tangent in forward mode, and the cotangent in reverse mode."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.primal.value.shape

    def receive(self, term: Bounded) -> None:
        self.derivative = term if self.derivative is None else self.derivative + term


class Trace:
    """Computes nodes, and records the linear maps between their derivatives with their transposes."""

    def __init__(self, roundoff: float) -> None:
        self._roundoff = roundoff
        self._edges: list[tuple[Node, Node, Callable, Callable]] = []

    def forward(self) -> None:
        for operand, result, push, _ in self._edges:
            if operand.derivative is not None:
                result.receive(push(operand.derivative))

    def reverse(self) -> None:
        while self._edges:
            operand, result, _, pull = self._edges.pop()
            if result.derivative is not None:
                operand.receive(pull(result.derivative))

    def _linear(self, x: Node, push: Callable, pull: Callable) -> Node:
        result = Node(push(x.primal), x.active)
        if x.active:
            self._edges.append((x, result, push, pull))
        return result

    def _pointwise(self, primal: Bounded, *slopes: tuple[Node, Bounded | None]) -> Node:
        """A node with this slope by each operand, where None stands for 1."""
        result = Node(primal, any(x.active for x, _ in slopes))

        def chain(slope: Bounded | None, target: Node) -> Callable:
            return lambda d: (d if slope is None else d.times_slope(slope)).fitted(target.shape)

        self._edges += [(x, result, chain(s, result), chain(s, x)) for x, s in slopes if x.active]
        return result

    def add(self, a: Node, b: Node) -> Node:
        return self._pointwise(a.primal + b.primal, (a, None), (b, None))

    def multiply(self, a: Node, b: Node) -> Node:
        return self._pointwise(a.primal * b.primal, (a, b.primal), (b, a.primal))

    def negate(self, x: Node) -> Node:
        return self._linear(x, Bounded.__neg__, Bounded.__neg__)

    def settle(self, x: Node) -> Node:
        return self._linear(x, Bounded.settled, Bounded.settled)

    def fit(self, x: Node, shape: tuple[int, ...]) -> Node:
        return self._linear(x, lambda d: d.fitted(shape), lambda d: d.fitted(x.shape))

    def mask(self, x: Node, kept: Any) -> Node:
        def masked(d: Bounded) -> Bounded:
            return d.mapped(lambda each: np.where(kept, each, 0.0))

        return x if np.all(kept) else self._linear(x, masked, masked)

    def gather(self, array: Node, rows: Any) -> Node:
        return self._linear(array, *_indexing(rows, array.shape))

    def scatter(self, x: Node, rows: Any, shape: tuple[int, ...]) -> Node:
        return self._linear(x, *reversed(_indexing(rows, shape)))

    def function(self, name: str, x: Node) -> Node:
        """exp, tanh, sqrt or relu. Each is allowed a few roundings of its own."""
        v, error = x.primal.value, x.primal.bound()
        if name == "exp":
            y = np.exp(v)
            result = slope = Bounded(y, y, y * np.expm1(error * self._roundoff) / self._roundoff, 8)
        elif name == "tanh":
            y = np.tanh(v)
            result, slope = Bounded(y, abs(y), error, 8), Bounded(1 - y * y, 1 - y * y, error + 16, 2)
        elif name == "sqrt":
            assert not x.primal.roundings, "the operand of sqrt must be an input"
            y = np.sqrt(v)
            result, slope = Bounded(y, y, 0.0, 2), Bounded(0.5 / y, 0.5 / y, 0.0, 4)
        else:  # Within rounding of the kink, any slope from 0 to 1 is right.
            y, near = np.maximum(v, 0.0), abs(v) <= 2 * self._roundoff * error
            step = np.where(near, 0.5, np.heaviside(v, 0.5))
            result, slope = Bounded(y, y, error), Bounded(step, step + near / 2, near / 2 / self._roundoff)
        return self._pointwise(result, (x, slope))


def _indexing(rows: Any, shape: tuple[int, ...]) -> tuple[Callable, Callable]:
    """The gather of `rows` from an array of this shape (elements, components), and its transpose."""

    def scatter(d: Bounded) -> Bounded:
        flat = rows.ravel()

        def summed(x: Any) -> Any:
            return np.stack([np.bincount(flat, x[..., c].ravel(), shape[0]) for c in range(shape[1])], 1)

        return d.mapped(summed, int(np.bincount(flat).max()))

    return lambda d: d.mapped(lambda x: x[rows]), scatter
