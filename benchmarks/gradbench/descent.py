"""The gradient descent that `particle` and `saddle` share, within a thread or from the host."""

import numpy as np

import kerngrad as kg

TOLERANCE = 1e-5


@kg.func
def argmin(f, gradient, x, *fixed):
    """Descends f(x, *fixed) from x. The rate doubles after ten gains in a row, and halves after a loss."""
    value, slope = f(x, *fixed), gradient(x, *fixed)
    rate, gains = 1e-5, 0
    while kg.length(slope) > TOLERANCE:
        if gains == 10:
            rate, gains = 2 * rate, 0
        trial = x - rate * slope
        if kg.length(trial - x) <= TOLERANCE:
            break
        trial_value = f(trial, *fixed)
        if trial_value < value:
            x, value, slope, gains = trial, trial_value, gradient(trial, *fixed), gains + 1
        else:
            rate, gains = rate / 2, 0
    return x


@kg.kernel
def apply(f, x, fixed, value: kg.Array[float]):
    value[()] = f(x[()], *fixed)


def launch(f, x, *fixed):
    value = kg.empty((), kg.f64)
    apply[1](f, x, fixed, value)
    return value


def forward(f, x, *fixed):
    """The gradient of f by the vector in the 0-d array x, from a launch for each component."""
    slopes = []
    for seed in np.eye(x.numpy().size):
        with kg.FwdMode(param=x, seed=seed):
            value = launch(f, x, *fixed)
        slopes.append(value.dual.item())
    return slopes


def reverse(f, x, *fixed):
    """The gradient of f by the vector in the 0-d array x, from a tape."""
    kg.enable_grad(x)
    with kg.Tape() as tape:
        value = launch(f, x, *fixed)
    return tape.gradient(value, [x])[0].numpy()


def argmin_on_host(f, mode, start, *fixed):
    """Runs `argmin` as Python, so that `mode` chooses how f is differentiated, and not the compiler."""
    Vector = kg.vector(len(start), kg.f64)

    def value(x):
        return launch(f, kg.array(x, Vector), *fixed).item()

    def gradient(x):
        return Vector(*mode(f, kg.array(x, Vector), *fixed))

    return argmin(value, gradient, Vector(*start))
