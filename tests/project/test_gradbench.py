"""The GradBench tool, driven through its protocol and checked against NumPy and closed forms."""

import importlib.util
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.cpu_only

TOOL = Path(__file__).parents[2] / "benchmarks" / "gradbench"
spec = importlib.util.spec_from_file_location("gradbench_reference", TOOL / "reference.py")
reference = importlib.util.module_from_spec(spec)
spec.loader.exec_module(reference)


@pytest.fixture(scope="module")
def send():
    """Sends a message and waits for its answer, as an eval does."""
    ids, pipe = itertools.count(), subprocess.PIPE
    with subprocess.Popen([sys.executable, TOOL], stdin=pipe, stdout=pipe, text=True) as tool:

        def send(kind, **fields):
            number = next(ids)
            print(json.dumps({"id": number, "kind": kind} | fields), file=tool.stdin, flush=True)
            response = json.loads(tool.stdout.readline())
            assert response.pop("id") == number
            return response

        assert send("start", eval="tests") == {"tool": "kerngrad"}
        yield send
        assert send("end") == {}
        assert tool.wait(60) == 0 and tool.stdout.read() == ""


@pytest.fixture
def evaluate(send):
    def evaluate(module, function, given, min_runs=2):  # nothing may add up from run to run
        assert send("define", module=module) == {"success": True}
        if isinstance(given, dict):
            given = given | {"min_runs": min_runs, "min_seconds": 0}
        response = send("evaluate", module=module, function=function, input=given)
        assert response["success"], response["error"]
        assert send("analysis", of=0, valid=True) == {}
        return response["output"]

    return evaluate


def test_hello(evaluate):
    assert evaluate("hello", "square", 0.1) == 0.1 * 0.1
    assert evaluate("hello", "double", 3) == 6


@pytest.mark.parametrize("n", [16, 99])  # an odd n has a point whose sign is 0
def test_llsq(evaluate, rng, n):
    given = reference.llsq_input(rng, n, m=7)
    assert_allclose(evaluate("llsq", "primal", given), reference.llsq(given), 1e-12)
    expected = reference.derivative(reference.llsq, given, "x")
    assert_allclose(evaluate("llsq", "gradient", given), expected, 1e-11)


def test_ode(evaluate, rng):
    given = reference.ode_input(rng, n=9, s=5)
    assert_allclose(evaluate("ode", "primal", given), reference.ode(given), 1e-12)
    expected = reference.derivative(reference.ode, given, "x")[:, -1]
    assert_allclose(evaluate("ode", "gradient", given), expected, 1e-12)


def test_ode_approaches_the_exact_solution(evaluate, rng):
    given = reference.ode_input(rng, n=6, s=2000)
    exact = np.cumprod(2 * np.array(given["x"]) / np.arange(1, 7))
    assert_allclose(evaluate("ode", "primal", given), exact, 1e-10)
    assert_allclose(evaluate("ode", "gradient", given), exact[-1] / given["x"], 1e-10)


def test_gmm(evaluate, rng):
    # From d = 4 on, the order of l by columns differs from that by rows.
    given = reference.gmm_input(rng, d=4, k=3, n=21, m=2, gamma=0.7)
    given["x"][0] = [90.0] * 4  # its densities underflow
    assert_allclose(evaluate("gmm", "objective", given), reference.gmm(given), 1e-12)
    gradient = evaluate("gmm", "jacobian", given)
    assert set(gradient) == {"alpha", "mu", "q", "l"}
    for name, found in gradient.items():
        assert_allclose(found, reference.derivative(reference.gmm, given, name), 1e-9, 1e-9)


def test_gmm_of_one_standard_normal(evaluate):
    given = {"d": 1, "k": 1, "n": 1, "m": 0, "gamma": 1.0}
    given |= {"x": [[2.0]], "alpha": [0.3], "mu": [[0.0]], "q": [[0.0]], "l": [[]]}
    normal, chi_squared = math.exp(-2) / math.sqrt(2 * math.pi), math.exp(-0.5) / 2
    assert_allclose(evaluate("gmm", "objective", given), math.log(normal * chi_squared), 1e-14)


@pytest.mark.parametrize("turned", [True, False])
def test_ba(evaluate, rng, turned):
    n, m, p = 3, 5, 19
    given = reference.ba_input(rng, n, m, p)
    if not turned:
        given["cam"][:3] = 0.0, 0.0, 0.0
    *image, weight = reference.ba(given)
    assert evaluate("ba", "objective", given) == {
        "reproj_error": {"elements": pytest.approx(image, rel=1e-11), "repeated": p},
        "w_err": {"element": pytest.approx(weight, rel=1e-14), "repeated": p},
    }
    matrix, vals = evaluate("ba", "jacobian", given), reference.ba_nonzeros(given)
    first = [*range(11), 11 * n, 11 * n + 1, 11 * n + 2, 11 * n + 3 * m]
    assert matrix["rows"] == [*range(0, 450, 15), 31 * p]
    assert matrix["cols"] == [*first, *first, 11 * n + 3 * m + p - 1]
    assert_allclose(matrix["vals"], [*vals[:30], vals[-1]], 1e-10, 1e-12)


@pytest.mark.parametrize("offset", [0, 1000, -1000])  # the exponentials alone overflow and underflow
def test_lse(evaluate, rng, offset):
    given = {"x": (offset + rng.normal(size=37)).tolist()}
    given["x"][0] = max(given["x"])  # a tie
    assert_allclose(evaluate("lse", "primal", given), reference.lse(given), 1e-13)
    assert_allclose(
        evaluate("lse", "gradient", given), reference.derivative(reference.lse, given, "x"), 1e-12
    )


@pytest.mark.parametrize("ell", [2, 5, 8])  # from 6 on, several threads share the work
def test_det(evaluate, rng, ell):
    given = reference.det_input(rng, ell)
    assert_allclose(evaluate("det", "primal", given), reference.det(given), 0, 1e-12)
    cofactors = reference.det(given) * np.linalg.inv(np.reshape(given["A"], (ell, ell))).T
    assert_allclose(evaluate("det", "gradient", given), cofactors.ravel(), 0, 1e-12)


def test_kmeans(evaluate, rng):
    given = reference.kmeans_input(rng, k=5, n=43, d=3)
    assert_allclose(evaluate("kmeans", "cost", given), reference.kmeans(given), 1e-13)
    assert_allclose(evaluate("kmeans", "dir", given), reference.kmeans_direction(given), 1e-12, 1e-15)


def test_lstm(evaluate, rng):
    given = reference.lstm_input(rng, layers=2, length=9, bits=3)
    assert_allclose(evaluate("lstm", "objective", given), reference.lstm(given), 1e-13)
    parts = [reference.derivative(reference.lstm, given, name) for name in ("main_params", "extra_params")]
    assert_allclose(evaluate("lstm", "jacobian", given), np.concatenate(parts, axis=None), 1e-10, 1e-15)


@pytest.mark.parametrize(
    ("with_us", "mirrored", "turned"), [(True, False, True), (False, True, True), (True, False, False)]
)
def test_ht(evaluate, rng, with_us, mirrored, turned):
    given = reference.ht_input(rng, vertices=11, points=7, with_us=with_us, mirrored=mirrored)
    if not turned:
        given["theta"][:3] = 0.0, 5e-5, 0.0
    assert_allclose(evaluate("ht", "objective", given), reference.ht(given), 0, 1e-12)
    assert_allclose(evaluate("ht", "jacobian", given), reference.ht_jacobian(given), 0, 1e-12)


@pytest.mark.parametrize(
    ("module", "given", "expected", "other"),
    [  # the input that each eval sends, and the answer that it expects
        ("particle", {"w": 0.0}, 0.2071918746486116, {"w": 0.2}),
        ("saddle", {"start": [1.0, 1.0]}, [8.246324826140356e-06] * 4, {"start": [-0.7, 2.0]}),
    ],
    ids=["particle", "saddle"],
)
def test_every_variant_of_a_nested_descent(evaluate, module, given, expected, other):
    for variant in ("ff", "fr", "rf", "rr"):
        assert_allclose(evaluate(module, variant, given, min_runs=1), expected, 1e-9, err_msg=variant)
    expected = getattr(reference, module)(other)
    for variant in ("ff", "rr"):
        assert_allclose(evaluate(module, variant, other, min_runs=1), expected, 1e-9, err_msg=variant)


@pytest.mark.parametrize(("min_runs", "min_seconds"), [(0, 0), (5, 0), (1, 0.01)])
def test_runs_stop_once_both_minimums_are_met(send, min_runs, min_seconds):
    given = {"x": [1.0, 2.0], "n": 4, "min_runs": min_runs, "min_seconds": min_seconds}
    timings = send("evaluate", module="llsq", function="primal", input=given)["timings"]
    runs = [timing["nanoseconds"] for timing in timings if timing["name"] == "evaluate"]
    assert all(isinstance(run, int) for run in runs)
    assert len(runs) >= max(min_runs, 1) and sum(runs) >= min_seconds * 1e9
    assert len(runs) == max(min_runs, 1) or sum(runs[:-1]) < min_seconds * 1e9


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("define", {"module": "gpt"}, "no module 'gpt'"),
        ("evaluate", {"module": "gpt", "function": "objective", "input": {}}, "no module 'gpt'"),
        ("evaluate", {"module": "ode", "function": "solve", "input": {}}, "no function 'solve'"),
        ("evaluate", {"module": "llsq", "function": "primal", "input": {"x": [1.0]}}, "'n'"),
        ("evaluate", {"module": "hello", "function": "square", "input": 1e200}, "JSON"),
    ],
)
def test_a_failure_is_answered_and_the_tool_goes_on(send, evaluate, kind, fields, reason):
    response = send(kind, **fields)
    assert response["success"] is False and reason in response["error"]
    assert evaluate("hello", "square", 3.0) == 9
