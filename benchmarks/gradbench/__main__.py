"""A GradBench tool: answers each line of JSON on stdin with one on stdout. See docs/gradbench.md.

A function of an eval takes the message's input, puts it into arrays, and returns the work to be timed.
"""

import json
import sys
import time
from functools import partial

import ba
import descent
import det
import gmm
import hello
import ht
import kmeans
import llsq
import lse
import lstm
import ode
import particle
import saddle

import kerngrad as kg


def plain(result):
    """Arrays as lists and numbers."""
    if isinstance(result, dict):
        return {name: plain(value) for name, value in result.items()}
    return result.numpy().tolist() if isinstance(result, kg.Array) else result


def variants(solve):
    """A function for each mode of the outer derivative and of the inner one, forward or reverse."""
    outer, inner = {"f": descent.forward, "r": descent.reverse}, {"f": kg.jacfwd, "r": kg.grad}
    return {a + b: (partial(solve, outer[a], inner[b]), plain) for a in outer for b in inner}


# Each function, with what turns its result into the response's output.
MODULES = {
    "ba": {"objective": (ba.objective, ba.abridge_errors), "jacobian": (ba.jacobian, ba.abridge_matrix)},
    "det": {"primal": (det.primal, plain), "gradient": (det.gradient, plain)},
    "gmm": {"objective": (gmm.objective, plain), "jacobian": (gmm.jacobian, plain)},
    "hello": {"square": (hello.square, plain), "double": (hello.double, plain)},
    "ht": {"objective": (ht.objective, ht.flatten), "jacobian": (ht.jacobian, ht.by_rows)},
    "kmeans": {"cost": (kmeans.cost, plain), "dir": (kmeans.direction, plain)},
    "llsq": {"primal": (llsq.primal, plain), "gradient": (llsq.gradient, plain)},
    "lse": {"primal": (lse.primal, plain), "gradient": (lse.gradient, plain)},
    "lstm": {"objective": (lstm.objective, plain), "jacobian": (lstm.jacobian, lstm.concatenate)},
    "ode": {"primal": (ode.primal, plain), "gradient": (ode.gradient, plain)},
    "particle": variants(particle.solve),
    "saddle": variants(saddle.solve),
}


def find(kind, name, known):
    if name not in known:
        raise LookupError(f"there is no {kind} {name!r}, only {', '.join(known)}")
    return known[name]


def timed(name, run):
    start = time.perf_counter_ns()
    result = run()
    kg.synchronize()
    return result, {"name": name, "nanoseconds": time.perf_counter_ns() - start}


def evaluate(prepare, encode, given):
    runs = given if isinstance(given, dict) else {}  # hello's input is a bare number
    min_runs, remaining = max(runs.get("min_runs", 1), 1), runs.get("min_seconds", 0) * 1e9
    run = prepare(given)
    _, warm_up = timed("warm-up", run)  # a first launch compiles
    timings = []
    while len(timings) < min_runs or remaining > 0:
        result, timing = timed("evaluate", run)
        timings.append(timing)
        remaining -= timing["nanoseconds"]
    return {"output": encode(result), "timings": [warm_up, *timings]}


def answer(message):
    if message["kind"] == "start":
        return {"tool": "kerngrad"}
    if message["kind"] not in ("define", "evaluate"):
        return {}
    functions = find("module", message["module"], MODULES)
    if message["kind"] == "define":
        return {"success": True}
    return {"success": True} | evaluate(*find("function", message["function"], functions), message["input"])


for message in map(json.loads, filter(str.strip, sys.stdin)):
    head = {"id": message["id"]}
    try:
        line = json.dumps(head | answer(message), allow_nan=False)  # JSON has no NaN or infinity
    except Exception as error:  # the eval waits for an answer, whatever went wrong
        line = json.dumps(head | {"success": False, "error": f"{type(error).__name__}: {error}"})
    print(line, flush=True)
    if message.get("kind") == "end":
        break
