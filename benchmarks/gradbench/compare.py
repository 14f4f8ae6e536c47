"""Checks kerngrad and JAX against NumPy on GradBench's evals, and prints their times.

The evals are the seven that have the gradient of a scalar, and `ba`, whose derivative is a sparse Jacobian.
"""

import argparse
import statistics
import time

import ba
import det
import gmm
import kmeans
import llsq
import lse
import lstm
import numpy as np
import ode
import reference
import with_jax

import kerngrad as kg


def kmeans_gradient(given):
    """The gradient of `cost` alone. The eval's own derivative, `dir`, also takes the Hessian's diagonal."""
    points = kg.array(given["points"], kg.f64)
    centroids = kg.array(given["centroids"], kg.f64, requires_grad=True)

    def run():
        with kg.Tape() as tape:
            total = kmeans.spread(points, centroids)
        return tape.gradient(total, [centroids])[0]

    return run


CASES = [
    ("gmm", {"d": 10, "k": 25, "n": 1000}),
    ("gmm", {"d": 64, "k": 50, "n": 1000}),
    ("llsq", {"n": 16392, "m": 128}),
    ("ode", {"n": 64, "s": 4096}),
    ("lstm", {"layers": 4, "length": 4096, "bits": 14}),
    ("lse", {"n": 1_280_000}),
    ("det", {"ell": 10}),
    ("kmeans", {"k": 100, "n": 10_000, "d": 8}),
    ("ba", {"n": 21, "m": 11315, "p": 36455}),
]
KERNGRAD = {
    "gmm": (gmm.objective, gmm.jacobian),
    "llsq": (llsq.primal, llsq.gradient),
    "ode": (ode.primal, ode.gradient),
    "lstm": (lstm.objective, lstm.jacobian),
    "lse": (lse.primal, lse.gradient),
    "det": (det.primal, det.gradient),
    "kmeans": (kmeans.cost, kmeans_gradient),
    # JAX does not list the Jacobian's rows and columns either.
    "ba": (ba.objective, lambda given: ba.jacobian(given, with_pattern=False)),
}
PARAMETERS = {
    "gmm": ("alpha", "mu", "q", "l"),
    "llsq": ("x",),
    "ode": ("x",),
    "lstm": ("main_params", "extra_params"),
    "lse": ("x",),
    "det": ("A",),
    "kmeans": ("centroids",),
}


def close(found, expected, label):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-9, err_msg=label)


def checker(name, given, rng):
    """A function that checks one tool's primal and derivative."""
    function = getattr(reference, name)
    value = function(given)
    if name == "ba":
        nonzeros = reference.ba_nonzeros(given)

        def check_ba(tool, errors, vals):
            close(np.column_stack([*map(np.asarray, errors)]), np.tile(value, (given["p"], 1)), tool)
            close(vals, nonzeros, tool)

        return check_ba

    # A whole gradient by differences would take too long, so each input gets one random direction.
    keys = PARAMETERS[name]
    tangents = {key: rng.normal(size=np.shape(given[key])) for key in keys}
    slopes = {key: np.ravel(reference.slope(function, given, {key: tangents[key]}))[-1] for key in keys}

    def check(tool, primal, gradient):
        close(primal, value, tool)
        if not isinstance(gradient, dict):
            gradient = dict(zip(keys, gradient if len(keys) > 1 else [gradient], strict=True))
        for key in keys:
            close(np.vdot(np.asarray(gradient[key]), tangents[key]), slopes[key], f"{tool}, by {key}")

    return check


def median_times(runs, seconds):
    """The functions take turns, so that a change in the machine's load meets them all."""
    samples = [[] for _ in runs]
    for turn in (1, 2, 3):
        for run, times in zip(runs, samples, strict=True):
            while len(times) < turn or sum(times) < seconds * turn / 3:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evals", nargs="*", help=f"any of {', '.join(KERNGRAD)}; by default all")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time spent on each figure")
    args = parser.parse_args()
    if unknown := set(args.evals) - set(KERNGRAD):
        parser.error(f"there is no eval {min(unknown)!r}")

    print("| Eval | Size | Primal, ms | JAX / kerngrad | Derivative, ms | JAX / kerngrad", end=" ")
    print("| Derivative / primal | The same in JAX |\n|---|---|--:|--:|--:|--:|--:|--:|")
    for name, size in CASES:
        if args.evals and name not in args.evals:
            continue
        rng = np.random.default_rng(0)
        given = getattr(reference, f"{name}_input")(rng, **size)
        tools = {"kerngrad": [make(given) for make in KERNGRAD[name]], "JAX": getattr(with_jax, name)(given)}
        check = checker(name, given, rng)
        for tool, (primal, derivative) in tools.items():
            check(f"{name} in {tool}", primal(), derivative())  # which also compiles
        sizes = ", ".join(f"{key}={value}" for key, value in size.items())
        runs = [run for pair in tools.values() for run in pair]
        primal, derivative, jax_primal, jax_derivative = median_times(runs, args.seconds)
        figures = 1e3 * primal, jax_primal / primal, 1e3 * derivative, jax_derivative / derivative
        figures += derivative / primal, jax_derivative / jax_primal
        print(f"| `{name}` | {sizes} |", *(f"{figure:.2f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
