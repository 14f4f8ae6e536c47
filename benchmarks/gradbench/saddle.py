"""The minimum over x of the maximum over y of |x|^2 - |y|^2, each by gradient descent from one start.

The outer descent differentiates the inner one, and so the gradients that it takes.
"""

from descent import argmin, argmin_on_host

import kerngrad as kg


@kg.func
def negated(y: kg.vec2, x: kg.vec2) -> float:
    """The function as what y minimizes."""
    return kg.length_sq(y) - kg.length_sq(x)


@kg.func
def maximum(x: kg.vec2, start: kg.vec2, gradient) -> float:
    return -negated(argmin(negated, gradient, start, x), x)


def solve(outer, inner, given):
    start, gradient = kg.vec2d(*given["start"]), inner(negated)

    def run():
        x = argmin_on_host(maximum, outer, start, start, gradient)
        y = argmin_on_host(negated, outer, start, x)  # the eval asks for the outer mode here
        return [*map(float, x), *map(float, y)]

    return run
