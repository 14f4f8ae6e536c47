"""Where to put a charge, so that it deflects a particle into the origin.

Gradient descent differentiates a flight, each step of which differentiates a potential.
"""

from descent import argmin_on_host

import kerngrad as kg

STEP = 0.1
Control = kg.vector(1, float)


@kg.func
def potential(position: kg.vec2, w: float) -> float:
    return 1 / kg.length(position - kg.vec2(10, 10 - w)) + 1 / kg.length(position - kg.vec2(10, 0))


@kg.func
def miss(control: Control, gradient) -> float:
    """The squared distance from the origin at which the particle meets the x axis, by Euler's method."""
    position, velocity = kg.vec2(0, 8), kg.vec2(0.75, 0)
    while (ahead := position + STEP * velocity).y > 0:
        position, velocity = ahead, velocity - STEP * gradient(position, control[0])
    return (position.x - position.y / velocity.y * velocity.x) ** 2


def solve(outer, inner, given):
    gradient = inner(potential)
    return lambda: float(argmin_on_host(miss, outer, [given["w"]], gradient)[0])
