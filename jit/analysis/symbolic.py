"""Concolic execution: integers that record path constraints, so that one run of a function stands for many.

The function is run on `SymInt` numbers, each of which is a concrete value and a linear expression in the
inputs. Each comparison adds a constraint on the inputs for which it would have gone the same way. An
operation that is not linear concretizes its operands: it constrains them to their present values.

    constraints = PathConstraints([5])
    (t,) = constraints.symbols
    text = repr(min(t + 1, 100))                 # "(1 + 1 * n0)"
    constraints.function(text, otherwise=None)   # lambda n0: 1 + n0 if n0 <= 99 else None
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Slopes = tuple[int, ...]
"""The coefficient of each input in a linear expression."""


class PathConstraints:
    """The constraints under which other inputs would take the same path as `numbers` take in one run.

    `symbols` has the values to run the function on. Those at the positions in `fixed` are plain integers, so
    the run stands only for their present values.
    """

    def __init__(self, numbers: Sequence[int], fixed: Sequence[int] = ()) -> None:
        self.numbers = numbers
        self._limits: dict[Slopes, tuple[float, float]] = {}
        """How far each linear expression in the inputs may move from its present value."""
        self.symbols: list[Any] = []
        for position, number in enumerate(numbers):
            symbol = SymInt(self, number, tuple([int(n == position) for n in range(len(numbers))]))
            self.symbols.append(int(symbol) if position in fixed else symbol)

    def limit(self, slopes: Slopes, low: float, high: float) -> None:
        """Constrain a linear expression to move from its present value by `low` to `high`."""
        least, most = self._limits.get(slopes, (low, high))
        self._limits[slopes] = max(least, low), min(most, high)

    def function(self, expression: str, **names: Any) -> Callable[..., Any]:
        """A function of the inputs that evaluates `expression` if they meet the constraints.

        If they do not, it gives `otherwise`, which must be among the `names` that the expression can use.
        """
        tests = []
        for slopes, (low, high) in self._limits.items():
            current = sum(map(operator.mul, slopes, self.numbers))
            tests.append(f"{current + low} <= {_terms(slopes)} <= {current + high}")
        parameters = ", ".join(f"n{n}" for n in range(len(self.numbers)))
        text = f"lambda {parameters}: ({expression}) if {' and '.join(tests) or True} else otherwise"
        function: Callable[..., Any] = eval(text, {"inf": math.inf, **names})
        return function


def _terms(slopes: Slopes) -> str:
    return " + ".join(f"{slope} * n{n}" for n, slope in enumerate(slopes) if slope)


def _concretizing(function: Callable[[int, int], int]) -> tuple[Callable[[Any, Any], int], ...]:
    """The plain and the reflected method for an operator that is not linear."""
    return lambda x, y: function(int(x), int(y)), lambda y, x: function(int(x), int(y))


class SymInt:
    """An integer that is linear in the inputs of a run. Its repr is that expression, in `n0`, `n1` etc."""

    __slots__ = ("constraints", "slopes", "value")

    def __init__(self, constraints: PathConstraints, value: int, slopes: Slopes) -> None:
        self.constraints = constraints
        self.value = value
        self.slopes = slopes

    def __repr__(self) -> str:
        constant = self.value - sum(map(operator.mul, self.slopes, self.constraints.numbers))
        return f"({constant} + {_terms(self.slopes)})"

    def __index__(self) -> int:
        self.constraints.limit(self.slopes, 0, 0)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __add__(self, other: Any) -> Any:
        if type(other) is not SymInt:
            return SymInt(self.constraints, self.value + other, self.slopes)
        value, slopes = self.value + other.value, tuple(map(operator.add, self.slopes, other.slopes))
        return SymInt(self.constraints, value, slopes) if any(slopes) else value

    def __mul__(self, other: Any) -> Any:
        factor = int(other)
        return factor and SymInt(
            self.constraints, self.value * factor, tuple([s * factor for s in self.slopes])
        )

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __rfloordiv__ = _concretizing(operator.floordiv)
    __mod__, __rmod__ = _concretizing(operator.mod)
    __and__, __rand__ = _concretizing(operator.and_)
    __lshift__, __rlshift__ = _concretizing(operator.lshift)
    __rshift__, __rrshift__ = _concretizing(operator.rshift)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lt__(self, other: Any) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: Any) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | SymInt) and not (self < other or self > other)

    def __bool__(self) -> bool:
        return self != 0


def _is_negative(x: SymInt | int) -> bool:
    """Whether `x < 0`. The outcome becomes a path constraint."""
    if not isinstance(x, SymInt):
        return x < 0
    if x.value < 0:
        x.constraints.limit(x.slopes, -math.inf, -x.value - 1)
    else:
        x.constraints.limit(x.slopes, -x.value, math.inf)
    return x.value < 0
