"""Integers that note what is asked of them, so that one run of a function stands for many.

A function of some integers is run on `SymInt` numbers. Each comparison that it makes limits the integers
for which it would have gone the same way, and whatever is not linear pins them to their present values.

    trial = Trial([5])
    (t,) = trial.unknowns
    text = repr(min(t + 1, 100))                 # "(1 + 1 * n0)"
    trial.function(text, otherwise=None)         # lambda n0: 1 + n0 if n0 <= 99 else None
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Slopes = tuple[int, ...]


class PathConstraints:
    """One run. The integers at the positions in `fixed` stay plain, and it stands only for those values."""

    def __init__(self, numbers: Sequence[int], fixed: Sequence[int] = ()) -> None:
        self.numbers = numbers
        self._limits: dict[Slopes, tuple[float, float]] = {}
        """How far each weighted sum of the integers may move from where it is."""
        self.unknowns: list[Any] = []
        for position, number in enumerate(numbers):
            unknown = SymInt(self, number, tuple([int(n == position) for n in range(len(numbers))]))
            self.unknowns.append(int(unknown) if position in fixed else unknown)

    def limit(self, slopes: Slopes, low: float, high: float) -> None:
        least, most = self._limits.get(slopes, (low, high))
        self._limits[slopes] = max(least, low), min(most, high)

    def function(self, result: str, **names: Any) -> Callable[..., Any]:
        """A function that evaluates `result` for the integers that the run stands for, else `otherwise`."""
        tests = []
        for slopes, (low, high) in self._limits.items():
            here = sum(map(operator.mul, slopes, self.numbers))
            tests.append(f"{here + low} <= {_terms(slopes)} <= {here + high}")
        parameters = ", ".join(f"n{n}" for n in range(len(self.numbers)))
        text = f"lambda {parameters}: ({result}) if {' and '.join(tests) or True} else otherwise"
        function: Callable[..., Any] = eval(text, {"inf": math.inf, **names})
        return function


def _terms(slopes: Slopes) -> str:
    return " + ".join(f"{slope} * n{n}" for n, slope in enumerate(slopes) if slope)


def _pinning(function: Callable[[int, int], int]) -> tuple[Callable[[Any, Any], int], ...]:
    return lambda x, y: function(int(x), int(y)), lambda y, x: function(int(x), int(y))


class SymInt:
    """A number that moves by `slopes` with the integers of a trial. Its repr is an expression in those."""

    __slots__ = ("slopes", "trial", "value")

    def __init__(self, trial: PathConstraints, value: int, slopes: Slopes) -> None:
        self.trial = trial
        self.value = value
        self.slopes = slopes

    def __repr__(self) -> str:
        constant = self.value - sum(map(operator.mul, self.slopes, self.trial.numbers))
        return f"({constant} + {_terms(self.slopes)})"

    def __index__(self) -> int:
        self.trial.limit(self.slopes, 0, 0)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __add__(self, other: Any) -> Any:
        if type(other) is not SymInt:
            return SymInt(self.trial, self.value + other, self.slopes)
        value, slopes = self.value + other.value, tuple(map(operator.add, self.slopes, other.slopes))
        return SymInt(self.trial, value, slopes) if any(slopes) else value

    def __mul__(self, other: Any) -> Any:
        factor = int(other)
        return factor and SymInt(self.trial, self.value * factor, tuple([s * factor for s in self.slopes]))

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __rfloordiv__ = _pinning(operator.floordiv)
    __mod__, __rmod__ = _pinning(operator.mod)
    __and__, __rand__ = _pinning(operator.and_)
    __lshift__, __rlshift__ = _pinning(operator.lshift)
    __rshift__, __rrshift__ = _pinning(operator.rshift)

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
    if not isinstance(x, SymInt):
        return x < 0
    if x.value < 0:
        x.trial.limit(x.slopes, -math.inf, -x.value - 1)
    else:
        x.trial.limit(x.slopes, -x.value, math.inf)
    return x.value < 0
