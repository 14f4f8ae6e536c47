"""Measures how the compiler's time and memory grow, along each axis that has a limit.

    python benchmarks/growth.py [NAME ...]

Each job runs at a usual size and at ten times that, in a new process with an empty cache. It is the first
gradient of a kernel, or for `kopt` a run of `prepare`. The figures are CPU time and added peak memory.
"""

import contextlib
import io
import multiprocessing
import os
import resource
import runpy
import sys
import tempfile
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kerngrad as kg
from kerngrad.compiler import kopt

KERNEL = """\
import kerngrad as kg

@kg.func
def step(v, w):
    return v * w / (2.0 + v * v)

@kg.kernel
def run(x: kg.Array[float], y: kg.Array[float]):
    v = w = x[kg.tid()]
{}
    y[kg.tid()] = v
"""


def unrolling(n):
    return f"for k in kg.static(range({n})):\n  v = v * w + k"


def calls(n):
    return "v = step(v, w)\n" * n


def branches(n):
    return "if w < 0: pass\n" + "".join(f"elif w < {k}: v = step(v, w + {k})\n" for k in range(1, n))


def loops(n):
    return "".join(f"{' ' * k}for _ in range(len(x)):\n" for k in range(n)) + " " * n + "v += step(w, w)"


def components(n):
    return f"v = kg.length(kg.vector({n})(*kg.static(range({n}))) * v + w)"


JOBS = {
    "unrolling": (unrolling, 100),
    "calls": (calls, 100),
    "branches": (branches, 10),
    "loops": (loops, 2),
    "components": (components, 100),
    "kopt": (calls, 500),
}


def prepare(name, size, folder):
    """The job as a function."""
    path = Path(folder, f"{name}{size}.py")
    path.write_text(KERNEL.format(textwrap.indent(JOBS[name][0](size), "    ")))
    kernel = runpy.run_path(str(path))["run"]
    x, y = kg.ones(1, requires_grad=True), kg.zeros(1)

    def differentiate():
        with kg.Tape() as tape:
            kernel[1](x, y)
        tape.backward(y)

    def read():
        with contextlib.redirect_stdout(io.StringIO()):
            assert kopt.main([str(path.with_suffix(".mlir")), "-p", "prepare"]) == 0

    if name == "kopt":
        command = [sys.executable, "-m", "kerngrad.compiler.kopt", path, "--kernel", "run"]
        os.spawnv(os.P_WAIT, command[0], [*command, "-o", path.with_suffix(".mlir")])
    return read if name == "kopt" else differentiate


def usage():
    """Seconds and megabytes so far. LLVM has a process of its own for a large module."""
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(own[:2]) + sum(children[:2]), own.ru_maxrss / 1024


def measure(name, size):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KERNGRAD_CACHE_DIR"] = os.path.join(folder, "cache")
        os.environ["KERNGRAD_COMPILE_SERVERS"] = "0"  # Their time would not be counted.
        prepare(name, 1, folder)()  # for the imports
        job, before = prepare(name, size, folder), usage()
        job()
        return [now - then for now, then in zip(usage(), before, strict=True)]


if __name__ == "__main__":
    print("| Job | Sizes | Seconds | Megabytes |\n|---|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in sys.argv[1:] or JOBS:
            sizes = JOBS[name][1], 10 * JOBS[name][1]
            (t, m), (long, large) = pool.map(measure, [name] * 2, sizes)
            print(f"| {name} | {sizes[0]}, {sizes[1]} | {t:.2f}, {long:.2f} | {m:.0f}, {large:.0f} |")
