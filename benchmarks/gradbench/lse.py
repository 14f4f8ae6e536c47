"""The logarithm of a sum of exponentials, with the largest term factored out so that none overflows."""

import kerngrad as kg


def logsumexp(x):
    with kg.no_grad():
        top = kg.max(x)  # it cancels
    return top + kg.log(kg.sum(kg.exp(x - top)))


def primal(given):
    x = kg.array(given["x"], kg.f64)
    return lambda: logsumexp(x)


def gradient(given):
    x = kg.array(given["x"], kg.f64, requires_grad=True)

    def run():
        with kg.Tape() as tape:
            total = logsumexp(x)
        return tape.gradient(total, [x])[0]

    return run
