"""The gradient descent that `particle` and `saddle` share. It runs within a thread, and is differentiable."""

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
