"""Tabulates kerngrad's times beside the fastest peer's, and beside the best that this machine could do.

    python benchmarks/run.py --json results.json
    python benchmarks/limits.py results.json

It measures three rates on all cores: multiply-adds, divisions, and bytes streamed. For `tiny` there is a
fourth: calls of NumPy from Python. A workload's limit is the longest of the times that its work takes at
those rates. The work is counted from the formulas in `workloads.py` and `wide/workloads.py`:

* A multiply-add is one operation, `exp` is 14, `sin` 18, `log` 20, and `tanh` 20 and a division. A square
  root counts as a division. Indexing and bounds checks are free.
* Each time step passes over its state once. Other intermediate arrays are fused away.
* A gradient is the forward pass and then a reverse pass, which recomputes what it needs. The adjoint of a
  product is one operation for each factor that has a gradient.

The counts of the longer formulas are estimates, so a time can fall a little under its limit.
"""

import argparse
import json
import statistics
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np
import run
from workloads import lattice

import kerngrad as kg

PEERS = {"drjit": "Dr.Jit", "jax": "JAX", "taichi": "Taichi", "warp": "Warp"}

CHAINS, TRIPS, THREADS = 10, 2000, 4096
"""So many independent chains hide an operation's latency, and still fit in registers."""


def arithmetic(dividing):
    @kg.kernel
    def chains(x: kg.Array[float], a: float):
        i = kg.tid()
        v = kg.vector(CHAINS, kg.f32)()
        for c in kg.static(range(CHAINS)):
            v[c] = x[i] + c
        for _ in range(TRIPS):
            v = a / v if dividing else a * v + a
        x[i] = kg.length(v)

    x = kg.ones(THREADS)
    return per_second(CHAINS * TRIPS * THREADS, lambda: chains[THREADS](x, 0.5))


@kg.kernel
def triad(a: kg.Array[float], b: kg.Array[float], c: kg.Array[float], out: kg.Array[float]):
    i = kg.tid()
    out[i] = a[i] + b[i] * c[i]


def per_second(work, launch):
    return work / min(timeit.repeat(launch, number=1, repeat=30))


def bandwidth(nbytes):
    """With so many bytes in use, which decides what the caches can hold."""
    nbytes = max(nbytes, 2**20)  # With fewer, it would measure the launch.
    arrays = [kg.ones(nbytes // 16) for _ in range(4)]
    return per_second(nbytes, lambda: triad[nbytes // 16](*arrays))


def numpy_calls():
    x = np.zeros(64, np.float32)
    return per_second(1000, lambda: [np.add(x, x, x) for _ in range(1000)])


class Work(NamedTuple):
    """One pass of a workload: a number of items, what each item takes, and the bytes in use meanwhile."""

    items: int
    operations: float
    divisions: float = 0
    nbytes: float = 0
    calls: float = 0
    in_use: int = 0


def marched(rays, centres, radii, k, eps, far, max_steps):
    """How many steps the rays of `raymarch` take in all."""
    t, going, steps = np.zeros(len(rays)), np.ones(len(rays), bool), 0
    for _ in range(max_steps):
        distances = np.linalg.norm((t[:, None] * rays)[:, None] - centres, axis=2) - radii
        d = going * -np.log(np.exp(-k * distances).sum(1)) / k
        steps, t = steps + going.sum(), t + d
        going &= (d >= eps) & (t <= far)
    return steps


def composited(centre, log_scale, angle, logit, starts, ids, target, tile, **_):
    """How many pairs of a pixel and a Gaussian `splat` visits, and how many of those it blends."""
    across, visited, blended = len(target) // tile, 0, 0
    for t, corner in enumerate(lattice(across, across) * tile):
        g, pixels = ids[starts[t] : starts[t + 1]], corner + lattice(tile, tile)
        dx, dy = np.moveaxis(pixels[:, None] + 0.5 - centre[g], 2, 0)
        cos, sin = np.cos(angle[g]), np.sin(angle[g])
        local = np.stack([cos * dx + sin * dy, cos * dy - sin * dx], axis=2) / np.exp(log_scale[g])
        alpha = np.minimum(0.99, np.exp(-0.5 * np.sum(local**2, axis=2)) / (1 + np.exp(-logit[g])))
        alpha[alpha < 1 / 255] = 0
        reached = np.cumprod(1 - alpha, axis=1) / (1 - alpha) >= 1e-4
        visited, blended = visited + reached.sum(), blended + (reached & (alpha > 0)).sum()
    return visited, blended


# Each function below takes its workload's inputs, and gives the work of the forward pass and the gradient.


def elementwise(x, **_):
    # An element: tanh, exp and sin are 52, and 6 join them. In reverse: those again, a cos, and 10 for the
    # adjoint. Each pass reads x, and the second writes its gradient.
    n = len(x)
    return Work(n, 58, 1, 4, in_use=4 * n), Work(n, 58 + 58 + 18 + 10, 2, 12, in_use=8 * n)


def nbody(pos, **_):
    # A pair: 3 for d, 3 for its square, a root and a reciprocal, 3 for the mass times its cube, 3 to add. In
    # reverse: all but the last 3 again, and 23 for the adjoint. The bodies stay in the cache.
    return Work(len(pos) ** 2, 12, 2), Work(len(pos) ** 2, 12 + 9 + 23, 4)


def wave(c, steps, **_):
    # A cell in a step: 4 for the Laplacian and 3 for the update. It reads two states and c, and writes one.
    # In reverse: the Laplacian of u and that of the adjoint, and 6 more. It reads u, c and the newest
    # adjoint, and updates the adjoints of two states and of c. The gradient keeps every state.
    n = c.size
    return Work(n * steps, 7, 0, 16, in_use=16 * n), Work(n * steps, 21, 0, 16 + 36, in_use=4 * n * steps)


def springs(edges, steps, **_):
    # An edge in a step: 3 for d, 3 for its square, a root and a quotient, 5 for s, 6 to scatter, and 3 for
    # its share of the nodes, of which there is one to four edges. It reads 16 bytes of its own, gathers 24,
    # updates two forces (48), and has 18 of a node's 72. In reverse: twice the arithmetic, and the adjoints'
    # traffic too.
    n = len(edges)
    return Work(n * steps, 20, 2, 106, in_use=28 * n), Work(n * steps, 60, 5, 290, in_use=130 * n)


def raymarch(**inputs):
    # A step that a ray takes: 22 and a root for each of 8 spheres, and then a log, a quotient and 4 more. In
    # reverse: that again, and for each sphere a quotient and 35 for the adjoint and its sums over the rays.
    n = marched(**inputs)
    return Work(n, 200, 9), Work(n, 200 + 200 + 280, 27)


def mpm(x0, steps, **_):
    # A particle in a step: about 70 for F and the stress, and 14 for each of 9 nodes in each of the two
    # transfers, weights included. It reads and writes 48 bytes of state, updates 9 nodes (216) and gathers
    # from them (72). In reverse: most of that again, and an adjoint of nearly twice the size.
    n = len(x0)
    forward = Work(n * steps, 320, 1, 400, in_use=100 * n)
    return forward, Work(n * steps, 1150, 3, 1100, in_use=48 * n * steps)


def tiny(x0, steps, **_):
    # A step: one call from Python, and for each element a sin and 2 more, over three arrays. In reverse: a
    # cos and 5 more, over two arrays and three adjoints, and no call, since a tape can be reversed natively.
    n = len(x0)
    return Work(steps, 20 * n, 0, 12 * n, calls=1), Work(steps, 43 * n, 0, 40 * n, calls=1)


def mlp(x, target, w1, w2, w3, **_):
    # A sample: a multiply-add for each weight, and a maximum for each hidden unit. In reverse: one for each
    # weight's gradient, one more beyond the first layer for the gradient of its input, and a mask and a
    # bias's sum for each unit. The hidden units are stored for that, and read back.
    weights, hidden, nbytes = w1.size + w2.size + w3.size, len(w2) + len(w3), x[0].nbytes + target[0].nbytes
    forward = Work(len(x), weights + hidden, 0, nbytes, in_use=len(x) * nbytes)
    kept = nbytes + 4 * hidden
    return forward, Work(len(x), 3 * weights - w1.size + 3 * hidden, 0, 2 * kept, in_use=len(x) * kept)


def splat(**inputs):
    # A pair that is visited: 2 for d, 5 for the quadratic form, and 1 to test that, which needs no exp. One
    # that is blended: an exp, 2 for alpha, 4 for C, and 2 for T and its test. In reverse: all but the last 6
    # again, a quotient to recover T, and 25 for the adjoint. A tile's Gaussians stay in the cache.
    visited, blended = composited(**inputs)
    share = blended / visited
    return Work(visited, 8 + 22 * share), Work(visited, 16 + (22 + 16 + 25) * share, share)


def csr(values, rhs, sweeps, **_):
    # A row in a sweep: a multiply-add, a value and a column for each entry, a quotient, and its start, its
    # rhs, and the old and new x. In reverse: two multiply-adds for each entry, which is read again and whose
    # adjoint is updated; a quotient; and its start, two x, the new x's adjoint, and updates of the old one's
    # and of rhs's.
    n, entries = len(rhs), len(values) / len(rhs)
    nbytes = 8 * entries + 16
    forward = Work(n * sweeps, entries, 1, nbytes, in_use=int(n * nbytes))
    in_use = 12 * len(values) + 4 * n * (sweeps + 5)
    return forward, Work(n * sweeps, 3 * entries, 2, nbytes + 16 * entries + 32, in_use=in_use)


def conv(images, weights, **_):
    # An element of y, by direct convolution: a multiply-add for each of 144 taps, and 2 for its share of the
    # maxima and the loss. It reads an element of the images and a quarter of one of the target. In reverse,
    # only the one element in four that the pooling chose has an adjoint, which takes two multiply-adds for
    # each tap.
    n, taps = images.size, weights[0].size
    return Work(n, taps + 2, 0, 5, in_use=5 * n), Work(n, taps + 2 + 2 * taps / 4, 0, 5 + 8, in_use=9 * n)


def chain(q0, steps, **_):
    # A link in a step: 16 and 15 for the quaternion products, 18 for each of two rotations, 2 for t, 9 for
    # the terms of m, 18 for two matrices, 6 for a cross product, and 8, a root and a reciprocal to normalize.
    # It reads and writes 28 bytes of state, and reads a torque. In reverse: that again, and an adjoint in
    # which the 32 operations with a constant factor count once and the other 78 twice. It reads the state and
    # the torque, and updates their adjoints.
    n = q0.size // 4
    forward = Work(n * steps, 110, 2, 68, in_use=68 * n)
    return forward, Work(n * steps, 110 + 110 + 188, 4, 68 + 120, in_use=28 * n * steps)


def expressions(x, **_):
    # An element: a tanh, a log, a root and 7 more, over three arrays. In reverse: the tanh, the root and 5 of
    # those again, two quotients and 10 for the adjoint, over the same arrays and the gradient of x.
    n = len(x)
    return Work(n, 47, 2, 12, in_use=12 * n), Work(n, 47 + 25 + 10, 6, 12 + 16, in_use=16 * n)


COUNTED = elementwise, nbody, wave, springs, raymarch, mpm, tiny, mlp, splat, csr, conv, chain, expressions
COUNTS = {count.__name__: count for count in COUNTED}


def limit(work, fma, division, call):
    """The least milliseconds that the work takes at these rates, and what sets them."""
    seconds = {
        "arithmetic": work.operations / fma,
        "division": work.divisions / division,
        "memory": work.nbytes / bandwidth(work.in_use),
        "Python": work.calls / call,
    }
    cause = max(seconds, key=seconds.get)
    return 1e3 * work.items * seconds[cause], cause


def table(report, rates):
    """The lines of the table, for the workloads on which kerngrad and a peer were both timed."""
    workloads, _ = run.discover(run.SUITES.values())
    contests = {key: run.contests(report["rows"], key) for key in run.PASSES}
    ratios = {key: run.ratios(report["rows"], key) for key in run.PASSES}
    names = [name for name in COUNTS if name in contests["gradient_ms"]]
    if not names:
        raise SystemExit("There is no workload on which both kerngrad and a peer were timed.")
    columns = "ms | Speed against the fastest peer | Times the limit"
    yield f"| Workload | Forward, {columns} | Gradient, {columns} |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for name in names:
        cells, passes = [], COUNTS[name](**workloads[name].inputs(report["size"]))
        for key, work in zip(run.PASSES, passes, strict=True):
            (ours, peer), (least, cause) = contests[key][name], limit(work, *rates)
            ms, tool = ours[key]["median"], PEERS.get(peer["implementation"], peer["implementation"])
            cells += [f"{ms:.2f}", f"{ratios[key][name]:.2f} ({tool})", f"{ms / least:.1f} ({cause})"]
        yield f"| `{name}` | {' | '.join(cells)} |"
    forward, gradient = (statistics.geometric_mean(ratios[key][name] for name in names) for key in run.PASSES)
    yield f"| geometric mean | | **{forward:.2f}** | | | **{gradient:.2f}** | |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="the file that `run.py --json` wrote on this machine")
    report = json.loads(parser.parse_args().results.read_text())
    fma, division, call = rates = arithmetic(dividing=False), arithmetic(dividing=True), numpy_calls()
    print(f"Each second: {fma / 1e9:.1f} G multiply-adds, {division / 1e9:.1f} G divisions", end=" ")
    print(f"and {call / 1e6:.1f} M calls of NumPy.\n")
    print(*table(report, rates), sep="\n")


if __name__ == "__main__":
    main()
