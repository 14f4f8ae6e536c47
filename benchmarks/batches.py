"""Compares `jit(vmap(grad(scan)))` of a `kg.jax_op` with the same program flattened by hand.

    python benchmarks/batches.py [--baseline OTHER/bin/python]

Each of 64 simulations is a ring of springs with a stiffness of its own, stepped 100 times. The flattened
program has one ring after another in each array, and no `vmap`. Times are the least of several runs, which
alternate between the two. With `--baseline`, another interpreter's kerngrad runs the mapped program too.
"""

import argparse
import json
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np

import kerngrad as kg

BATCH, STEPS, DT = 64, 100, 0.01
MASSES = 1, 4, 32, 1024


@kg.func
def pull(stretch: float, stiffness: float):
    return stiffness * kg.sin(stretch)


@kg.kernel
def accelerate(x: kg.Array[float], v: kg.Array[float], stiffness: kg.Array[float]):
    i, n = kg.tid(), len(x)
    k = stiffness[()]
    v[i] += DT * (pull(x[(i + 1) % n] - x[i], k) + pull(x[(i + n - 1) % n] - x[i], k) - x[i])


@kg.kernel
def accelerate_flat(x: kg.Array[float], v: kg.Array[float], stiffness: kg.Array[float], n: int):
    t = kg.tid()
    ring, i = t // n, t % n
    k, start = stiffness[ring], ring * n
    v[t] += DT * (pull(x[start + (i + 1) % n] - x[t], k) + pull(x[start + (i + n - 1) % n] - x[t], k) - x[t])


@kg.kernel
def move(x: kg.Array[float], v: kg.Array[float]):
    i = kg.tid()
    x[i] += DT * v[i]


@kg.jax_op
def step(x, v, stiffness):
    accelerate[len(x)](x, v, stiffness)
    move[len(x)](x, v)
    return x, v


@kg.jax_op
def step_flat(x, v, stiffness):
    accelerate_flat[len(x)](x, v, stiffness, len(x) // len(stiffness))
    move[len(x)](x, v)
    return x, v


def gradient_of(step):
    """The gradients of a simulation's final energy, by its first positions and by its stiffness."""

    def loss(x, stiffness):
        start = x, jnp.zeros_like(x)
        (x, v), _ = jax.lax.scan(lambda state, _: (step(*state, stiffness), None), start, length=STEPS)
        return jnp.sum(x * x + v * v)

    return jax.grad(loss, (0, 1))


def programs(masses):
    """The mapped program and the flattened one, as functions of no arguments."""
    random = np.random.default_rng(0)
    x = jnp.asarray(random.normal(size=(BATCH, masses)), np.float32)
    flat, stiffness = x.ravel(), jnp.linspace(1, 2, BATCH)
    mapped, flattened = jax.jit(jax.vmap(gradient_of(step))), jax.jit(gradient_of(step_flat))
    return lambda: mapped(x, stiffness), lambda: flattened(flat, stiffness)


def seconds(program):
    start = time.perf_counter()
    jax.block_until_ready(program())
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter that has another kerngrad")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only-mapped", type=int, metavar="MASSES", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_mapped:
        mapped, _ = programs(options.only_mapped)
        return print(json.dumps(min(seconds(mapped) for _ in range(2))))
    columns = ["Masses in a ring", "vmap (ms)", "Flattened (ms)", "Ratio"]
    columns += ["Baseline's vmap (ms)"] * bool(options.baseline)
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for masses in MASSES:
        mapped, flattened = programs(masses)
        for found, expected in zip(mapped(), flattened(), strict=True):
            np.testing.assert_allclose(found.ravel(), expected, rtol=1e-3, atol=1e-3)
        times = np.min([(seconds(mapped), seconds(flattened)) for _ in range(options.runs)], axis=0)
        cells = [masses, *(f"{1e3 * each:,.1f}" for each in times), f"{times[0] / times[1]:.2f}"]
        if options.baseline:
            command = [options.baseline, __file__, "--only-mapped", str(masses)]
            cells.append(f"{1e3 * json.loads(subprocess.check_output(command)):,.1f}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
