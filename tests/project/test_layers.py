"""Each layer imports only the layers below it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "language": set(),
    "dialects": {"language", "xdsl"},
    "frontend": {"language", "dialects", "xdsl"},
    "passes": {"language", "dialects", "xdsl"},
    "lowering": {"language", "dialects", "passes", "xdsl", "llvmlite", "cuda"},
    "runtime": {"language", "llvmlite", "cuda"},
    "api": {"language", "dialects", "frontend", "passes", "lowering", "runtime"}
    | {"xdsl", "llvmlite", "matplotlib", "torch", "jax", "typing_extensions"},
}


def imports(path):
    """The line and the target of each import in a file: one of our layers, or an outside package."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{'(relative)' if node.level else node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, layer, *_ = f"{name}.".split(".")
            if package == "kerngrad":
                package = layer if layer in MAY_IMPORT else "api"
            yield node.lineno, package


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_it_may(layer):
    allowed = MAY_IMPORT[layer] | {layer, "numpy"} | sys.stdlib_module_names
    files = sorted((ROOT / layer).rglob("*.py"))
    assert files
    assert [
        f"{path.relative_to(ROOT)}:{line} imports {target}"
        for path in files
        for line, target in imports(path)
        if target not in allowed
    ] == []


def test_importing_the_package_does_not_import_the_compiler_or_any_framework():
    code = "import sys, kerngrad; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    compiler = (
        "xdsl",
        "llvmlite",
        *("torch", "jax", "dask", "cloudpickle", "IPython", "matplotlib"),
        *(f"kerngrad.{n}" for n in ("dialects", "frontend", "passes", "lowering")),
    )
    assert [name for name in modules.split() if name.startswith(compiler)] == []
