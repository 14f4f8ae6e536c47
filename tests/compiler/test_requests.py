"""Requests are the one way into the compiler: each has a handler, and a type that mypy checks."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from kerngrad.compiler import driver
from kerngrad.protocol import requests

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
TABLES = {
    requests.Variant: driver._build,
    requests.Query: driver._handle,
    requests.Derivation: driver._handle,
}
KINDS = [(kind, table) for base, table in TABLES.items() for kind in base.__subclasses__()]


@pytest.mark.parametrize("kind, table", KINDS, ids=[kind.__name__ for kind, _ in KINDS])
def test_a_request_has_a_handler_and_its_repr_has_every_field(kind, table):
    assert kind in table.registry
    assert kind.__dataclass_params__.frozen and all(field.repr for field in dataclasses.fields(kind))
    assert not [field.name for field in dataclasses.fields(kind) if field.type is str]


MISUSES = """
from typing import Any
from kerngrad.jit.program import Program
from kerngrad.protocol import requests as r
from kerngrad.runtime.cpu.device import CPU

def ask(program: Program[Any]) -> None:
    program.get(r.MemorySummaryOf(None)).colliding
    program.derive(r.WithTangents(None, (0,), (), 1)).info.receivers
    program.executable(CPU, r.Adjoint(None, (0,), (), (1,)))
    program.get(r.MemorySummaryOf(None)).receivers  # wrong
    program.derive(r.Detached((0,))).info.receivers  # wrong
    program.executable(CPU, r.Adjoint(None, (0,)))  # wrong
    program.executable(CPU, r.MemorySummaryOf(None))  # wrong
    program.get("memory summary")  # wrong
"""


def test_mypy_checks_requests_and_their_results(tmp_path):
    (tmp_path / "misuses.py").write_text(MISUSES)
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml"]
    command += ["--cache-dir", ROOT / ".mypy_cache", "misuses.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in output.splitlines() if line.startswith("misuses.py")}
    assert found == {n for n, line in enumerate(MISUSES.splitlines(), 1) if line.endswith("# wrong")}, output
