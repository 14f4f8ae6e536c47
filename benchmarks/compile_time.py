"""Measures the time to a first gradient, each time in a new process with an empty cache.

    python benchmarks/compile_time.py [NAME ...] [--runs 3] [--before PYTHON] [--warp PYTHON]

A time runs from the end of the import to the gradient, and is the median of some runs. CPU time includes that
of child processes. A name selects the rows that start with it, such as `large`, `calls` or `bench`.
"""

import argparse
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
WORKLOADS = ["elementwise", "nbody", "wave", "springs", "raymarch", "mpm", "tiny"]

TIMER = """\
import atexit, os, runpy, sys, time

def report():  # It runs last, when the child processes have ended and so are counted.
    print(wall, own + sum(os.times()[2:4]), file=open(sys.argv[1], "w"), flush=True)

atexit.register(report)
import {package}
sys.path.append({folder!r})
{setup}
wall, own = time.perf_counter(), time.process_time()
runpy.run_path(sys.argv[2], globals(), "__main__")
wall, own = time.perf_counter() - wall, time.process_time() - own
"""

GRADIENT = """
import numpy as np
import kerngrad as kg

def parameter(dtype, *shape):
    return kg.array(np.random.default_rng(0).normal(size=shape) / 5, dtype, requires_grad=True)

{kernel}

arguments, y = [{arguments}], kg.zeros(1024)
with kg.Tape() as tape:
    run[1024](*arguments, y)
tape.backward(grads={{y: np.ones(1024)}})
assert np.isfinite(arguments[0].grad.numpy()).all()
"""

NETWORK = """
@kg.kernel
def run(w0, b0, w1, b1, w2, b2, x, y):
    i = kg.tid()
    h = kg.max(w0[0] @ x[i] + b0[0], 0.0)
    h = kg.max(w1[0] @ h + b1[0], 0.0)
    y[i] = kg.length_sq(w2[0] @ h + b2[0])
"""

EIGH = """
@kg.kernel
def run(m, y):
    values, vectors = kg.eigh(m[kg.tid()])
    y[kg.tid()] = values[0] + vectors[0, 0] ** 2
"""

SCALARS = """
@kg.func
def step(v, w):
    u = kg.sin(v) * w + v
    return u / (2.0 + u * u)

@kg.kernel
def run(x, y):
    v = w = x[kg.tid()]
{}
    y[kg.tid()] = v
"""


class Job(NamedTuple):
    """A script to time. `setup` runs before the clock starts."""

    script: str
    setup: str = ""
    package: str = "kerngrad"


def network():
    layers = [
        f"parameter(kg.matrix(({m}, {n})), 1, {m}, {n}), parameter(kg.vector({m}), 1, {m})"
        for m, n in [(64, 32), (64, 64), (3, 64)]
    ]
    arguments = ", ".join([*layers, "parameter(kg.vector(32), 1024, 32)"])
    return Job(GRADIENT.format(kernel=NETWORK, arguments=arguments))


def on_scalars(lines):
    kernel = SCALARS.format(textwrap.indent("\n".join(lines), "    "))
    return Job(GRADIENT.format(kernel=kernel, arguments="parameter(kg.f32, 1024)"))


def straight_line(ops):
    """A kernel of so many arithmetic ops, five on each line."""
    return on_scalars(f"v = (v * w + {n}.5) / (2.0 + v * v)" for n in range(ops // 5))


def workload(name):
    setup = f"import workloads; inputs = workloads.{name}.inputs('full')"
    return Job(f"import with_kerngrad\nwith_kerngrad.{name}(inputs)[1]()", setup)


def large(name, package="kerngrad"):
    return Job((HERE / "large" / f"{name}.py").read_text(), package=package)


JOBS = {
    "readme": Job(re.search(r"(?s)```python\n(.*?)```", (HERE.parent / "README.md").read_text())[1]),
    **{f"large/{name}": large(name) for name in ("generated", "rigid_bodies", "path_tracer")},
    "network": network(),
    "eigh": Job(GRADIENT.format(kernel=EIGH, arguments="parameter(kg.matrix((12, 12)), 1024, 12, 12)")),
    **{f"calls/{n}": on_scalars(["v = step(v, w)"] * n) for n in (1, 100)},
    **{f"bench/{name}": workload(name) for name in WORKLOADS},
    **{f"ops/{n}": straight_line(n) for n in (1000, 3000, 10000)},
}
IN_WARP = large("generated_in_warp", "warp")
BASELINES = {"network": "readme", "eigh": "readme", "calls/100": "calls/1"}


def run_once(job, python):
    """The wall time and the CPU time of a job."""
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(folder, "script.py"), Path(folder, "result")
        script.write_text(job.script)
        env = os.environ | dict.fromkeys(["KERNGRAD_CACHE_DIR", "WARP_CACHE_PATH"], f"{folder}/cache")
        env["PYTHONDONTWRITEBYTECODE"] = ""
        if python != sys.executable:
            env.pop("PYTHONPATH", None)  # It must find its own installation.
        timer = TIMER.format(package=job.package, folder=str(HERE), setup=job.setup)
        command = [python, "-c", timer, result, script]
        subprocess.run(command, env=env, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        return [float(each) for each in result.read_text().split()]


def measure(contenders, runs):
    """The median wall time and CPU time of each job and interpreter. They take turns, to share any noise."""
    rounds = [[run_once(*each) for each in contenders] for _ in range(runs)]
    return [[statistics.median(x) for x in zip(*each, strict=True)] for each in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--runs", type=int, default=3, help="runs for each median (default: 3)")
    parser.add_argument("--before", metavar="PYTHON", help="has another kerngrad, to compare `bench` with")
    parser.add_argument(
        "--warp",
        metavar="PYTHON",
        default=importlib.util.find_spec("warp") and sys.executable,
        help="has Warp, to compare `large/generated` with (default: this one, if it does)",
    )
    args = parser.parse_args()
    names = [name for name in JOBS if name.startswith(tuple(args.names) or "")]
    if not names:
        parser.error(f"no row starts with {' or '.join(args.names)}")
    for python in filter(None, [sys.executable, args.before]):
        run_once(JOBS["readme"], python)  # Python's own bytecode is not what is measured.

    print("| Program | Seconds | CPU seconds | Compared |\n|---|--:|--:|---|")
    walls, ratios = {}, []
    for name in names:
        other, whose = [], ""
        if name == "large/generated" and args.warp:
            other, whose = [(IN_WARP, args.warp)], "in Warp"
        elif name.startswith("bench/") and args.before:
            other, whose = [(JOBS[name], args.before)], "before"
        (wall, cpu), *theirs = measure([(JOBS[name], sys.executable), *other], args.runs)
        walls[name], compared = wall, ""
        if theirs:
            compared = (
                f"{wall / theirs[0][0]:.2f} of {theirs[0][0]:.2f} s ({theirs[0][1]:.2f} of CPU) {whose}"
            )
            ratios += [wall / theirs[0][0]] if whose == "before" else []
        elif BASELINES.get(name) in walls:
            compared = f"{wall / walls[BASELINES[name]]:.2f} times `{BASELINES[name]}`"
        elif name.startswith("ops/"):
            compared = f"{1e3 * wall / int(name.removeprefix('ops/')):.2f} ms for each op"
        print(f"| `{name}` | {wall:.2f} | {cpu:.2f} | {compared} |", flush=True)
    if ratios:
        print(f"| `bench`, geometric mean | | | {statistics.geometric_mean(ratios):.2f} of the time before |")


if __name__ == "__main__":
    main()
