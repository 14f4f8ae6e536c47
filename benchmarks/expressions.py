"""Measures array expressions: an operation on 0-d arrays, a fused loss beside JAX, and `@` beside NumPy.

    python benchmarks/expressions.py [scalars] [loss] [matmul] [--baseline PYTHON]

Each time is the least of several runs, but for the loss the median, as in `make bench`. `--baseline` names
the interpreter of another installation, whose 0-d operations are measured in the same run. Those count CPU
time, and the other parts need an idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import worker

import kerngrad as kg

OPERATIONS = 1000


def times(function, clock=time.perf_counter, runs=15):
    found = []
    for _ in range(3 + runs):
        start = clock()
        function()
        found.append(clock() - start)
    return found[3:]


def scalar_costs():
    """The microseconds for one operation on 0-d arrays, by how its result is used."""
    a, b, out, gain = kg.array(0.5), kg.array(0.25), kg.zeros(()), kg.array(0.5, requires_grad=True)

    def chain(factor=a):
        x = b
        for _ in range(OPERATIONS // 2):
            x = x * factor + b
        x.item()

    def with_functions():
        x = b
        for _ in range(OPERATIONS // 2):
            x = kg.sin(x) + b
        x.item()

    def on_a_tape():
        with kg.Tape():
            chain(gain)

    def repeated(step):
        return lambda: [step() for _ in range(OPERATIONS)]

    cases = {
        "in a chain": chain,
        "in a chain with kg.sin": with_functions,
        "in a chain on a tape": on_a_tape,
        "(a * b).item()": repeated(lambda: (a * b).item()),
        "out.assign(a * b)": repeated(lambda: out.assign(a * b)),
        "out += a": repeated(lambda: out.__iadd__(a)),
        "kg.sin(a).item()": repeated(lambda: kg.sin(a).item()),
    }
    return {name: min(times(run, time.thread_time)) / OPERATIONS * 1e6 for name, run in cases.items()}


def scalars(baseline):
    """The two interpreters take turns, so that a change in the machine's load affects both."""
    pythons = [sys.executable, *[baseline] * bool(baseline)]
    turns = [
        [json.loads(subprocess.check_output([x, __file__, "--json"])) for x in pythons] for _ in range(4)
    ]
    ours, *others = (
        {name: min(turn[name] for turn in runs) for name in runs[0]} for runs in zip(*turns, strict=True)
    )
    theirs = others[0] if others else {}
    print(f"{'a 0-d operation':26}{'µs':>8}" + f"{'baseline':>10}{'ratio':>8}" * bool(theirs))
    for name, cost in ours.items():
        print(f"{name:26}{cost:8.2f}" + (f"{theirs[name]:10.2f}{cost / theirs[name]:8.2f}" if theirs else ""))


def loss():
    folder = Path(__file__).parent / "wide"
    inputs = worker.load(folder / "workloads.py").expressions.inputs("full")
    found = {}
    for tool in ("kerngrad", "jax"):
        closures = worker.load(folder / f"with_{tool}.py").expressions(inputs)
        found[tool] = [1e3 * statistics.median(times(run, runs=100)) for run in closures]
    print(f"{'`expressions`, in ms':26}{'kerngrad':>10}{'JAX':>8}{'speed':>8}")
    for name, ours, theirs in zip(("forward", "gradient"), *found.values(), strict=True):
        print(f"{name:26}{ours:10.2f}{theirs:8.2f}{theirs / ours:8.2f}")


def matmul():
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in ((8192, 64), (64, 64)))
    x, y = kg.array(a), kg.array(b)
    theirs, ours = (1e3 * min(times(run, runs=100)) for run in (lambda: a @ b, lambda: x @ y))
    kg.set_deterministic(True)
    tiled = 1e3 * min(times(lambda: x @ y, runs=100))
    kg.set_deterministic(False)
    print(f"{'8192 x 64 x 64, in ms':26}{'kerngrad':>10}{'NumPy':>8}{'ratio':>8}")
    for name, cost in (("`@`", ours), ("`@`, by the tiled kernel", tiled)):
        print(f"{name:26}{cost:10.2f}{theirs:8.2f}{cost / theirs:8.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["scalars", "loss", "matmul"])
    parser.add_argument("--baseline")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.json:
        json.dump(scalar_costs(), sys.stdout)
    else:
        parts = {"scalars": lambda: scalars(options.baseline), "loss": loss, "matmul": matmul}
        for part in options.parts:
            parts[part]()
            print()
