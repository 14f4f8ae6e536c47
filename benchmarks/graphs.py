"""Measures what a step of 64 threads costs with its adjoint: on a tape, in a graph, and as bare native calls.

    python benchmarks/graphs.py [--baseline OTHER/bin/python]

Each program makes 1,000 steps and sums the result. The bare calls are its launches and their adjoints, packed
in advance and made from a flat Python list. With `--baseline`, another interpreter's kerngrad runs the tapes
too, and the two take turns. Times are the least of many runs.
"""

import argparse
import json
import subprocess
import sys
import time

import numpy as np

import kerngrad as kg

STEPS, WIDTH, TURNS = 1000, 64, 5


@kg.kernel
def step(x: kg.Array[float], w: kg.Array[float], new: kg.Array[float]):
    i = kg.tid()
    new[i] = x[i] + 0.01 * kg.sin(w[i] * x[i])


@kg.kernel
def step_row(x: kg.Array[float], w: kg.Array[float], t: int):
    i = kg.tid()
    x[t + 1, i] = x[t, i] + 0.01 * kg.sin(w[i] * x[t, i])


@kg.kernel
def step_in_place(x: kg.Array[float], w: kg.Array[float]):
    i = kg.tid()
    x[i] = x[i] + 0.01 * kg.sin(w[i] * x[i])


@kg.kernel
def total(x: kg.Array[float], loss: kg.Array[float]):
    loss[()] += x[kg.tid()]


def programs():
    """Functions that each record a tape and run its `backward`, by the step that they make."""
    w, loss = kg.full(WIDTH, 0.1, requires_grad=True), kg.zeros(())
    states, rows = [kg.ones(WIDTH) for _ in range(STEPS + 1)], kg.ones((STEPS + 1, WIDTH))

    def between_arrays():
        for t in range(STEPS):
            step[WIDTH](states[t], w, states[t + 1])
        return states[-1]

    def between_rows():
        for t in range(STEPS):
            step_row[WIDTH](rows, w, t)
        return rows[-1]

    def in_place():
        x = states[0].copy()
        for _ in range(STEPS):
            step_in_place[WIDTH](x, w)
        return x

    def into_new_arrays():
        x = states[0]
        for _ in range(STEPS):
            step[WIDTH](x, w, x := kg.empty(WIDTH))
        return x

    def differentiated(simulate):
        def run():
            loss.fill(0)
            with kg.Tape() as tape:
                total[WIDTH](simulate(), loss)
            tape.backward(loss)

        return run

    simulations = between_arrays, between_rows, in_place, into_new_arrays
    return {each.__name__.replace("_", " "): differentiated(each) for each in simulations}


def microseconds(run, runs=20):
    times = []
    for _ in range(runs + 2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / STEPS


def bare_calls(run):
    """A function that makes the native calls of a program's launches, and nothing else."""
    from kerngrad.jit.launch import KernelLaunch
    from kerngrad.jit.variants import CallsByScalars
    from kerngrad.runtime import recorders
    from kerngrad.runtime.commands import Launch

    calls = []

    class Lister(recorders.BaseRecorder):
        def handle(self, command):
            self.pass_on(command)
            if isinstance(command, KernelLaunch | Launch):
                call = command.call if isinstance(command, Launch) else command.bound.call
                call = call.known[command.scalars] if isinstance(call, CallsByScalars) else call
                calls.append((call, command.views, command.scalars))

    with recorders.stacked(Lister()):
        run()

    def make_calls():
        for call, views, scalars in calls:
            call(views, scalars, None)

    return make_calls


def tapes_in(python):
    return json.loads(subprocess.check_output([python, __file__, "--only-tapes"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter that has another kerngrad")
    parser.add_argument("--only-tapes", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_tapes:
        return print(json.dumps([microseconds(run) for run in programs().values()]))
    pythons = [sys.executable, *[options.baseline] * bool(options.baseline)]
    tapes = np.min([[tapes_in(python) for python in pythons] for _ in range(TURNS)], axis=0).T
    columns = ["Step, µs", "Bare calls", "Replay", "Replay ÷ bare", "Tape"]
    columns += ["Baseline's tape", "Tape ÷ baseline's"] * bool(options.baseline)
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for (name, run), (tape, *baseline) in zip(programs().items(), tapes, strict=True):
        with kg.Graph() as graph:
            run()
        runs = bare_calls(run), graph.replay
        bare, replay = np.min([[microseconds(each) for each in runs] for _ in range(TURNS)], axis=0)
        cells = [bare, replay, replay / bare, tape, *baseline, *[tape / each for each in baseline]]
        print(f"| {name} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
