"""Times a 32-64-64-3 network on 32,768 points: in one kernel, and as JAX's batched matrix products.

    python benchmarks/network.py [--points 32768] [--rounds 7]

The loss is a sum of squared errors, and the gradient is that of all weights and biases. The two take turns,
and each time is the median of the rounds' fastest runs.
"""

import argparse
import statistics
import timeit

import jax
import jax.numpy as jnp
import numpy as np

import kerngrad as kg

LAYERS = [(64, 32), (64, 64), (3, 64)]


@kg.kernel
def squared_error(w0, b0, w1, b1, w2, b2, x, target, loss: kg.Array[float]):
    i = kg.tid()
    h = kg.max(w0[()] @ x[i] + b0[()], 0.0)
    h = kg.max(w1[()] @ h + b1[()], 0.0)
    loss[()] += kg.length_sq(w2[()] @ h + b2[()] - target[i])


def with_kerngrad(weights, x, target):
    """Functions that give the loss and the gradient."""
    types = [kg.matrix(w.shape) if w.ndim == 2 else kg.vector(len(w)) for w in weights]
    parameters = [kg.array(w, dtype, requires_grad=True) for w, dtype in zip(weights, types, strict=True)]
    data = kg.array(x, kg.vector(x.shape[1])), kg.array(target, kg.vec3)

    def value():
        squared_error[len(x)](*parameters, *data, loss := kg.zeros(()))
        return loss

    def gradient():
        with kg.Tape() as tape:
            loss = value()
        return tape.gradient(loss, parameters)

    return value, gradient


def with_jax(weights, x, target):
    def loss(weights, x, target):
        w0, b0, w1, b1, w2, b2 = weights
        h = jax.nn.relu(jax.nn.relu(x @ w0.T + b0) @ w1.T + b1)
        return jnp.sum((h @ w2.T + b2 - target) ** 2)

    arguments = jax.device_put((weights, x, target))
    value, gradient = jax.jit(loss), jax.jit(jax.grad(loss))
    return [lambda f=f: jax.block_until_ready(f(*arguments)) for f in (value, gradient)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--points", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    shapes = [shape for layer in LAYERS for shape in (layer, layer[:1])]
    random = np.random.default_rng(0)
    weights = [random.standard_normal(shape, np.float32) / 8 for shape in shapes]
    x, target = (random.standard_normal((options.points, n), np.float32) for n in (32, 3))
    ours, theirs = with_kerngrad(weights, x, target), with_jax(weights, x, target)
    for found, expected in zip(ours[1](), theirs[1](), strict=True):
        assert np.abs(found.numpy() - expected).max() < 1e-3 * np.abs(expected).max()

    print("| | kerngrad (ms) | JAX (ms) | Speed-up |\n|---|--:|--:|--:|")
    for name, pair in zip(["Loss", "Gradient"], zip(ours, theirs, strict=True), strict=True):
        rounds = [[min(timeit.repeat(f, number=1, repeat=10)) for f in pair] for _ in range(options.rounds)]
        own, other = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {name} | {own:.2f} | {other:.2f} | {other / own:.1f} |")


if __name__ == "__main__":
    main()
