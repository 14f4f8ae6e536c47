"""What each way of asking for a derivative costs.

    python benchmarks/modes.py

Times are the least of a few runs. Compiles are counted through the `kerngrad` logger, with an empty cache.
"""

import logging
import os
import tempfile
import time
from unittest import mock

import numpy as np
import with_kerngrad
import workloads

import kerngrad as kg


class Compiles(logging.Handler):
    """Counts what the compiler makes: machine code, and the analyses that go with it."""

    count = 0

    def emit(self, record):
        self.count += "compiled" in record.msg


def milliseconds(*functions):
    """They take turns, so that a change in the machine's load meets all of them."""
    times = []
    for _ in range(8):
        for function in functions:
            start = time.perf_counter()
            function()
            kg.synchronize()
            times.append(time.perf_counter() - start)
    return 1e3 * np.reshape(times, (-1, len(functions))).min(axis=0)


def jacobians(compiles):
    @kg.kernel
    def layer(x: kg.Array[float], w: kg.Array[float], y: kg.Array[float]):
        i = kg.tid()
        total = 0.0
        for j in range(len(x)):
            total += w[i, j] * x[j]
        y[i] = kg.tanh(total)

    print("| Rows by columns | Forward, ms | Reverse, ms | Auto, ms | Compiles |\n|---|--:|--:|--:|--:|")
    rng = np.random.default_rng(0)
    for rows, columns in (4, 4), (4, 2000), (2000, 4):
        x0, w0 = rng.normal(size=columns), rng.normal(size=(rows, columns)) / columns
        arguments = layer, rows, [kg.array(x0, requires_grad=True), kg.array(w0)], [kg.zeros(rows, kg.f64)]
        calls = [lambda m=m, a=arguments: kg.jacobian(*a, mode=m) for m in ("forward", "reverse", "auto")]
        before = compiles.count
        for call in calls:
            np.testing.assert_allclose(call()[0, 0], w0 / np.cosh(w0 @ x0)[:, None] ** 2, atol=1e-12)
        cells = " | ".join(f"{ms:,.2f}" for ms in milliseconds(*calls))
        print(f"| {rows:,} by {columns:,} | {cells} | {compiles.count - before} |")


def workload(name):
    """The `simulate(loss)` of one of the benchmark's workloads, and the arrays to differentiate by."""
    with mock.patch.multiple(with_kerngrad, closures=lambda *parts: parts, replayed=lambda parts: parts):
        simulate, wrt = getattr(with_kerngrad, name)(getattr(workloads, name).inputs("full"))
    return lambda loss: simulate(loss, True), list(wrt.values())


def pendulums(count=100_000, steps=50):
    """A chain of coupled pendulums, whose state is overwritten by two launches in each step."""

    @kg.kernel
    def kick(angle: kg.Array[float], speed: kg.Array[float]):
        i = kg.tid() + 1
        speed[i] += 0.01 * (angle[i - 1] - 2 * angle[i] + angle[i + 1] - kg.sin(angle[i]))

    @kg.kernel
    def drift(angle: kg.Array[float], speed: kg.Array[float]):
        i = kg.tid()
        angle[i] += 0.01 * speed[i]

    @kg.kernel
    def height(angle: kg.Array[float], loss: kg.Array[float]):
        loss[()] += (1 - kg.cos(angle[kg.tid()])) / len(angle)

    start = kg.array(np.random.default_rng(0).uniform(-1, 1, count), float, requires_grad=True)

    def simulate(loss):
        angle, speed = start.copy(), kg.zeros(count)
        for _ in range(steps):
            kick[count - 2](angle, speed)
            drift[count](angle, speed)
        height[count](angle, loss)

    return simulate, [start]


def program(label, simulate, parameters):
    vectors = [kg.array(np.cos(3 * x.numpy()), x.dtype) for x in parameters]

    def primal(*_):
        simulate(loss := kg.zeros(()))
        return loss

    def forward():
        with kg.FwdMode(param=parameters, seed=vectors):
            return primal()

    def gradient():
        with kg.Tape(loss=(loss := kg.zeros(()))):
            simulate(loss)

    gradient()
    terms = np.concatenate(
        [(x.grad.numpy() * v.numpy()).ravel() for x, v in zip(parameters, vectors, strict=True)]
    )
    assert abs(forward().dual.item() - terms.sum()) < 1e-3 * abs(terms).sum(), "the two modes disagree"
    times = milliseconds(primal, forward, gradient, lambda: kg.hvp(primal, parameters, vectors))
    cells = [f"{base:.2f} | {ms:.2f} | {ms / base:.2f}" for base, ms in times.reshape(2, 2)]
    print(f"| {label} | {' | '.join(cells)} |")


def main():
    logger = logging.getLogger("kerngrad")
    logger.setLevel(logging.INFO)
    logger.addHandler(compiles := Compiles())
    jacobians(compiles)
    print("\n| Program | Primal, ms | Forward, ms | Ratio | Gradient, ms | `hvp`, ms | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in "elementwise", "nbody":
        program(f"`{name}`", *workload(name))
    program("100 launches in place on 100,000", *pendulums())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KERNGRAD_CACHE_DIR"]:
        main()
