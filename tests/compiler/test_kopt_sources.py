"""`kopt` reads a Python file in any form that Python itself does."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.cpu_only

SOURCE = """\
import kerngrad as kg
# café
@kg.kernel
def double(x: kg.Array[float]):
    x[kg.tid()] *= 2
"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("upper.PY", SOURCE.encode()),
        ("returns.py", SOURCE.replace("\n", "\r").encode()),
        ("declared.py", f"# coding: latin-1\n{SOURCE}".encode("latin-1")),
    ],
    ids=["suffix", "newlines", "encoding"],
)
def test_a_kernel_is_found(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    command = [sys.executable, "-m", "kerngrad.compiler.kopt", str(tmp_path / name), "--kernel", "double"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "@double" in done.stdout, done.stderr
