"""Shows that a tape's costs follow the work, at a usual size and at ten times it.

    python benchmarks/tape_costs.py

Times are the least of a few runs of recording and `backward` together. Peaks are those of NumPy's
allocations, which hold all arrays and all that a tape saves, above what was allocated at the start.
"""

import time
import tracemalloc

import numpy as np

import kerngrad as kg
from kerngrad.runtime.cpu import allocator


@kg.kernel
def advance(x: kg.Array[float], t: int):
    i = kg.tid()
    x[t + 1, i] = x[t, i] + 0.01 * kg.sin(x[t, i])


@kg.kernel
def poke(x: kg.Array[float], at: kg.Array[int], loss: kg.Array[float]):
    j = at[kg.tid()]
    loss[()] += x[j] * x[j]
    x[j] = kg.sin(x[j])


@kg.kernel
def relax(x: kg.Array[float], trips: int):
    i = kg.tid()
    y = x[i]
    for _ in range(trips):
        y += kg.sin(y) / trips
    x[i] = y


@kg.kernel
def swirl(x: kg.Array[float]):
    i = kg.tid()
    x[i] += 0.001 * kg.sin(x[i])


def measure(label, shape, program, **options):
    x = kg.full(shape, 0.5, requires_grad=True)

    def gradient():
        start = time.perf_counter()
        with kg.Tape(**options) as tape:
            result = program(x)
        recorded = time.perf_counter()
        saved, resumed = tape.nbytes, time.perf_counter()
        tape.backward(grads={result: 1.0})
        return recorded - start + time.perf_counter() - resumed, recorded - start, saved

    gradient()
    seconds, recording, saved = min(gradient() for _ in range(5))
    allocator.release()  # or it would go uncounted when it is used again
    tracemalloc.start()
    gradient()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    times = f"{1e3 * recording:,.1f} | {1e3 * seconds:,.1f}"
    print(f"| {label} | {times} | {saved / 1e3:,.1f} | {peak / 1e3:,.0f} |")
    return seconds, peak


def repeat(count, launch, result=lambda x: x):
    def program(x):
        for step in range(count):
            launch(x, step)
        return result(x)

    return program


def main():
    print("| Program | Recording, ms | With backward, ms | Saved, kB | Peak, kB |\n|---|--:|--:|--:|--:|")
    for steps in (200, 2000):
        program = repeat(steps, advance[5000], lambda x: x[-1])
        measure(f"`x[t + 1, i] = f(x[t, i])`, {steps:,} steps of 5,000", (steps + 1, 5000), program)
    for size in (10**6, 10**7):
        at, loss = kg.array(np.arange(8, dtype=np.int32) * (size // 8)), kg.zeros(())
        program = repeat(100, lambda x, _, at=at, loss=loss: poke[8](x, at, loss), lambda _, loss=loss: loss)
        measure(f"100 launches that each overwrite 8 of {size:,}", size, program)
    for trips in (10**5, 10**6):
        measure(
            f"a loop of {trips:,} trips in 64 threads", 64, repeat(1, lambda x, _, n=trips: relax[64](x, n))
        )
    for steps in (1000, 10000):
        program = repeat(steps, lambda x, _: swirl[len(x)](x))
        plain = measure(f"{steps:,} steps in place on 100,000", 10**5, program)
        saving = measure("the same with `checkpoint=True`", 10**5, program, checkpoint=True)
        print(f"| their ratio | | {saving[0] / plain[0]:.2f} | | {saving[1] / plain[1]:.3f} |")


if __name__ == "__main__":
    main()
