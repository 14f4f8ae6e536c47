"""What the tests of `batched` share."""

import numpy as np

import kerngrad as kg
from kerngrad.interop.batching import batched


class Mapped:
    """A function over a batch, which counts how often Python runs it."""

    def __init__(self, function, size, mapped=(0,), same_draws=False):
        def flat(arrays):
            self.runs += 1
            result = function(*arrays)
            return list(result) if isinstance(result, tuple) else [result]

        self.runs = 0
        self._flat = batched(flat, size, mapped, same_draws)

    def __call__(self, *inputs):
        results = self._flat([x if isinstance(x, kg.Array) else kg.array(x) for x in inputs])
        return results[0] if len(results) == 1 else tuple(results)


def close(found, expected, tolerance=1e-12):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.numpy(), expected, rtol=tolerance, atol=tolerance)


def gradients(function, *data, checkpoint=False):
    """The value of a function, and the gradients of the sum of its squares."""
    inputs = [kg.array(each, requires_grad=True) for each in data]
    with kg.Tape(checkpoint=checkpoint) as tape:
        value = function(*inputs)
    tape.backward(grads={value: 2 * value.numpy()})
    return value, *[each.grad for each in inputs]
