"""Measures what is paid around a kernel: for a launch, and for a second thread.

    python benchmarks/overheads.py [launches] [threads]

Each time is the least of several runs. Launches stand beside Warp's if that is installed. They count CPU
time, and the other part needs an idle machine.
"""

import importlib.util
import sys
import time

import numpy as np
import with_kerngrad
import workloads

import kerngrad as kg

STEPS, WIDTH = 500, 64


def least(function, clock=time.thread_time, runs=15):
    times = []
    for _ in range(runs):
        start = clock()
        function()
        times.append(clock() - start)
    return min(times)


def stages(tape, launch, last):
    """Runs of steps off a tape, on one, and with their adjoints. `launch(t)` makes step `t`."""

    def run():
        for t in range(STEPS):
            launch(t)

    def record():
        with tape() as recording:
            run()
        return recording

    def differentiate():
        record().backward(grads=last)

    differentiate()
    return run, record, differentiate


def ours():
    @kg.kernel
    def step(x: kg.Array[float], new: kg.Array[float]):
        i = kg.tid()
        new[i] = kg.sin(x[i])

    @kg.kernel
    def advance(x: kg.Array[float], t: int):
        i = kg.tid()
        x[t + 1, i] = kg.sin(x[t, i])

    xs = [kg.zeros(WIDTH, requires_grad=t == 0) for t in range(STEPS + 1)]
    rows = kg.zeros((STEPS + 1, WIDTH), requires_grad=True)
    return (
        stages(kg.Tape, lambda t: step[WIDTH](xs[t], xs[t + 1]), {xs[-1]: kg.ones(WIDTH)}),
        stages(kg.Tape, lambda t: advance[WIDTH](rows, t), {rows: kg.ones(rows.shape)}),
    )


def warps():
    import warp as wp

    wp.config.log_level = wp.LOG_WARNING

    @wp.kernel
    def step(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = wp.sin(x[i])

    @wp.kernel
    def advance(x: wp.array2d[float], t: int):
        i = wp.tid()
        x[t + 1, i] = wp.sin(x[t, i])

    wp.set_device("cpu")
    xs = [wp.zeros(WIDTH, requires_grad=True) for _ in range(STEPS + 1)]
    rows = wp.zeros((STEPS + 1, WIDTH), requires_grad=True)
    return (
        stages(wp.Tape, lambda t: wp.launch(step, WIDTH, xs[t : t + 2]), {xs[-1]: wp.ones(WIDTH)}),
        stages(wp.Tape, lambda t: wp.launch(advance, WIDTH, (rows, t)), {rows: wp.ones(rows.shape)}),
    )


def launches():
    print("| Step of 64 threads, µs | Tool | Off a tape | On a tape | With backward |\n|---|---|--:|--:|--:|")
    tools = {"kerngrad": ours()} | ({"Warp": warps()} if importlib.util.find_spec("warp") else {})
    for n, name in enumerate(["`new[i] = f(x[i])`", "`x[t + 1, i] = f(x[t, i])`"]):
        # The tools take turns, so that a change in the machine's load affects both.
        rounds = [[[least(run, runs=2) for run in runs[n]] for runs in tools.values()] for _ in range(8)]
        for tool, times in zip(tools, np.min(rounds, axis=0), strict=True):
            print(f"| {name} | {tool} |", " | ".join(f"{1e6 * t / STEPS:.1f}" for t in times), "|")


def on_threads(count, function):
    kg.set_num_threads(count)
    return 1e3 * least(function, time.perf_counter)


def threads():
    print("| nbody | One thread, ms | Two, ms | Ratio |\n|---|--:|--:|--:|")
    functions = with_kerngrad.nbody(workloads.nbody.inputs("full"))
    for name, function in zip(["forward", "gradient"], functions, strict=True):
        # Rounds over some seconds, since a shared host may withhold a core for a while.
        times = np.min([[on_threads(count, function) for count in (1, 2)] for _ in range(20)], axis=0)
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} | {times[0] / times[1]:.2f} |")
    kg.set_num_threads(None)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (launches, threads)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()
