"""What an editor and a type checker see."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from test_docs import script

import kerngrad as kg

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]

MORE = """
# mypy: allow-untyped-defs, allow-incomplete-defs, no-warn-return-any

@kg.struct
class Body:
    position: kg.vec3d
    mass: kg.f64 = 1.0

@kg.kernel
def turn(bodies: kg.Array[Body], q: kg.quat, m: kg.mat33, n: kg.u8) -> None:
    i = kg.tid()
    bodies[i].position = m @ kg.quat_rotate(q, 2.0 * kg.vec3(q.x, n, kg.f32(i))) - bodies[i].position

turn[1](kg.full(1, Body(kg.vec3d()), Body), kg.quat(), kg.mat33(), 1)
reveal_type(kg.atan2)
reveal_type(kg.quat_rotate)
kg.sin(1.0, 2.0)
"""


def test_the_readme_passes_a_type_checker_which_knows_the_built_ins(tmp_path):
    (tmp_path / "readme.py").write_text(script((ROOT / "README.md").read_text(encoding="utf-8")) + MORE)
    # It finds the installed package, which only py.typed lets it read.
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml"]
    command += ["--cache-dir", ROOT / ".mypy_cache"]
    done = subprocess.run([*command, "readme.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert re.findall(r": (?:error|note): (.*?)(?:  \[.*)?$", done.stdout, re.MULTILINE) == [
        'Revealed type is "def (y: Any, x: Any) -> Any"',
        'Revealed type is "def (q: Any, v: Any) -> Any"',
        'Too many arguments for "sin"',
    ], done.stdout + done.stderr


@pytest.mark.parametrize("name", [*kg.__all__, "map"])
def test_each_public_name_has_a_docstring_and_a_signature(name):
    value = getattr(kg, name)
    assert inspect.getdoc(value)
    if callable(value):
        inspect.signature(value)
