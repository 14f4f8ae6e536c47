"""The tables that the benchmark's scripts make of its results, on made-up times."""

import importlib
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    """Imports a script, and afterwards forgets the benchmark's modules, whose names are common ones."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    yield importlib.import_module
    for name in ("run", "limits", "worker", "workloads"):
        sys.modules.pop(name, None)


def row(workload, implementation, forward, gradient, rss=100):
    times = {"forward_ms": {"median": forward}, "gradient_ms": {"median": gradient}}
    return dict(workload=workload, implementation=implementation, peak_rss_mb=rss, **times)


ROWS = [
    row("wave", "kerngrad", 1, 2, rss=150),
    row("wave", "warp", 2, 40, rss=120),
    row("wave", "jax", 3, 16, rss=200),
    dict(workload="wave", implementation="drjit", status="wrong"),
    row("mpm", "kerngrad", 1, 2),
    row("mpm", "drjit", 8, 4, rss=90),
    row("conv", "kerngrad", 2, 2),
    row("conv", "jax", 1, 1),
    row("csr", "kerngrad", 1, 1),
]


def test_the_summary_compares_with_the_fastest_correct_peer(script):
    lines = list(script("run").summary(ROWS))
    assert "| `wave` | 2.00 (warp) | 8.00 (jax) | 150.0 | 200.0 | no |" in lines
    assert "| `mpm` | 8.00 (drjit) | 2.00 (drjit) | 100.0 | 90.0 | yes |" in lines
    assert lines[-3:] == [
        "| first seven | 2 | 4.00 | 2.00 (`wave`) to 8.00 (`mpm`) | 4.00 | 2.00 (`mpm`) to 8.00 (`wave`) |",
        "| wide | 1 | 0.50 | 0.50 (`conv`) to 0.50 (`conv`) | 0.50 | 0.50 (`conv`) to 0.50 (`conv`) |",
        "| all | 3 | 2.00 | 0.50 (`conv`) to 8.00 (`mpm`) | 2.00 | 0.50 (`conv`) to 8.00 (`wave`) |",
    ]


def test_every_workload_has_its_work_counted(script):
    run, limits = script("run"), script("limits")
    workloads, _ = run.discover(run.SUITES.values())
    assert list(limits.COUNTS) == list(workloads)
    for name, workload in workloads.items():
        forward, gradient = limits.COUNTS[name](**workload.inputs("small"))
        assert 0 < forward.items * forward.operations < gradient.items * gradient.operations


def test_the_limit_is_the_longest_of_the_times(script, monkeypatch):
    limits = script("limits")
    monkeypatch.setattr(limits, "bandwidth", lambda nbytes: 1e6)
    work = limits.Work(items=10, operations=300, divisions=2, nbytes=100)
    assert limits.limit(work, fma=1e6, division=1e6, call=1) == (pytest.approx(3), "arithmetic")
    assert limits.limit(work, fma=1e9, division=1e6, call=1) == (pytest.approx(1), "memory")
