"""The oracle's built-ins on vectors and matrices, by NumPy's arithmetic on arrays of `Real`s."""

from collections.abc import Callable
from typing import Any

import numpy as np

from programs.oracle import reals
from programs.oracle.arrays import Array, mapped, scalars, tensor
from programs.oracle.reals import Real


def elementwise(function: Callable[..., Real]) -> Callable[..., Any]:
    return lambda *operands: mapped(function, *operands)


def extreme(choose: Callable[[Real, Real], Real], tie: str, *operands: Any) -> Any:
    """`min` or `max` of the components of one operand, where the first wins a tie, or else element-wise."""
    if len(operands) == 1:
        return reals.extreme(choose, "first", *scalars(operands[0]).flat)
    return mapped(lambda *numbers: reals.extreme(choose, tie, *numbers), *operands)


def total(x: Array) -> Real:
    return scalars(x).sum()


def cw_mul(x: Array, y: Array) -> Array:
    return mapped(lambda a, b: a * b, x, y)


def dot(x: Array, y: Array) -> Real:
    return total(cw_mul(x, y))


BUILTINS = {
    **{name: elementwise(getattr(reals, name)) for name in ("sin", "tanh", "sqrt", "clamp", "detach")},
    "sum": total,
    "cw_mul": cw_mul,
    "dot": dot,
    "ddot": dot,
    "trace": lambda m: np.trace(scalars(m)),
    "transpose": lambda m: m.T.load(),
    "outer": lambda x, y: tensor(np.multiply.outer(scalars(x), scalars(y))),
}
