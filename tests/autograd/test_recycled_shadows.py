"""A parameter's shadow, whose private copies are merged late, among shadows that are recycled."""

import numpy as np
import pytest

import kerngrad as kg


@kg.kernel
def mix(x: kg.Array[float], neighbours: kg.Array[int], new: kg.Array[float]):
    i = kg.tid()
    new[i] = x[i] + 0.5 * x[neighbours[i]]


@pytest.mark.parametrize("steps", [3, 4, 5, 40])
def test_the_first_state_gets_no_terms_of_a_later_one(steps):
    rng, n = np.random.default_rng(0), 3000
    neighbours, seed = rng.integers(0, n, n).astype(np.int32), rng.uniform(1, 2, n).astype(np.float32)
    states = [kg.ones(n, requires_grad=True), *(kg.zeros(n) for _ in range(steps))]
    with kg.Tape() as tape:
        for t in range(steps):
            mix[n](states[t], kg.array(neighbours), states[t + 1])
    tape.backward(grads={states[-1]: kg.array(seed)})

    expected = seed.astype(float)
    for _ in range(steps):
        expected = expected + 0.5 * np.bincount(neighbours, expected, n)
    np.testing.assert_allclose(states[0].grad.numpy(), expected, rtol=1e-5)
