"""Kernels in a real Jupyter kernel, and at the prompt."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.cpu_only

FILL = "@kg.kernel\ndef fill(x):\n    x[kg.tid()] = {}\n    print('thread', kg.tid())\n"


def shown(cell):
    """All the text under a cell."""
    return "".join(
        out.get("text") or out.get("evalue") or out.get("data", {}).get("text/plain", "")
        for out in cell.outputs
    )


def test_the_example_runs_and_kernels_can_be_redefined(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "first_gradient.ipynb", as_version=4)
    sources = [
        FILL.format(1),
        "x = kg.zeros(1); fill[1](x); x",
        FILL.format(2),
        "fill[1](x); x",
        "%%time\n\n" + FILL.format(3) + "fill[1](x)\nprint(x.item())",
        "fill[2](x)",
        "# a comment\n" + FILL.format("missing") + "fill[1](x)",
    ]
    notebook.cells += map(nbformat.v4.new_code_cell, sources)
    NotebookClient(
        notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": tmp_path}}
    ).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    array, summary, descent, _, first, _, second, timed, bounds, unknown = map(shown, cells)

    assert array == "Array([2., 4.], dtype=vec2f, requires_grad=True)"
    assert "its adjoint recomputes" in summary.splitlines()[1]
    assert "misses by 0.00" in descent and "backward, ms" in descent
    assert any("image/png" in out.get("data", {}) for out in cells[2].outputs)
    assert (first, second) == ("thread 0\nArray([1.], dtype=f32)", "thread 0\nArray([2.], dtype=f32)")
    assert "3.0" in timed and "x[kg.tid()] = 3" in bounds
    assert "Cell In[10], line 4, in fill\n    x[kg.tid()] = missing\n                  ^" in unknown
    assert len(cells[-1].outputs[0].traceback) < 9  # The compiler's own frames would bury the message.


def test_at_the_plain_prompt():
    """Python keeps what was typed there only since 3.13."""
    typed = "import kerngrad as kg\n" + FILL.format(1) + "\nfill[1](kg.zeros(1))\n"
    done = subprocess.run([sys.executable, "-i"], input=typed, capture_output=True, text=True, timeout=300)
    if sys.version_info >= (3, 13):
        assert "thread 0" in done.stdout, done.stderr
    else:
        assert "cannot find the source" in done.stderr and "notebook cell" in done.stderr
