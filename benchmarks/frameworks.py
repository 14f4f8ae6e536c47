"""Measures what a call of a `torch_op` or a `jax_op` costs, on arrays so small that nothing else counts.

    python benchmarks/frameworks.py [--baseline OTHER/bin/python]

The function makes 1 or 100 launches. Times are the least of several runs. With `--baseline`, another
interpreter's kerngrad runs the same calls.
"""

import argparse
import json
import subprocess
import timeit

import jax
import torch

import kerngrad as kg

LAUNCHES = (1, 100)


@kg.kernel
def swirl(x: kg.Array[float]):
    i = kg.tid()
    x[i] += 0.01 * kg.sin(x[i])


def simulate(x: kg.Array[float], steps):
    for _ in range(steps):
        swirl[len(x)](x)
    return x


def calls(steps):
    tensor, array = torch.ones(64, requires_grad=True), jax.numpy.ones(64)
    in_torch, in_jax = kg.torch_op(simulate), kg.jax_op(simulate)
    value = jax.jit(lambda x: in_jax(x, steps))
    gradient = jax.jit(jax.grad(lambda x: in_jax(x, steps).sum()))
    return {
        "PyTorch, `no_grad`": torch.no_grad()(lambda: in_torch(tensor, steps)),
        "PyTorch, `backward`": lambda: in_torch(tensor, steps).sum().backward(),
        "JAX, `jit`": lambda: value(array).block_until_ready(),
        "JAX, `jit(grad)`": lambda: gradient(array).block_until_ready(),
    }


def microseconds():
    """By the name of a call, its time for each number of launches."""
    times = {}
    for steps in LAUNCHES:
        for name, call in calls(steps).items():
            times.setdefault(name, []).append(1e6 * min(timeit.repeat(call, number=20, repeat=15)) / 20)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter that has another kerngrad")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    times = microseconds()
    if options.json:
        return print(json.dumps(times))
    columns = [f"{steps} launches (µs)" for steps in LAUNCHES]
    if options.baseline:
        columns += [f"Baseline, {column}" for column in columns]
        for name, more in json.loads(subprocess.check_output([options.baseline, __file__, "--json"])).items():
            times[name] += more
    print(f"| Call | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, row in times.items():
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in row)} |")


if __name__ == "__main__":
    main()
