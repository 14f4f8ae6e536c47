"""The package's architecture: each layer imports only layers below it, and no import cycle exists."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from kerngrad.runtime import cache

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
HOST = {"language", "protocol", "runtime"}
MAY_IMPORT = {
    "language": set(),
    "protocol": {"language"},
    "dialects": {"language", "protocol", "xdsl"},
    "frontend": {"language", "protocol", "dialects", "xdsl"},
    "passes": {"language", "protocol", "dialects", "xdsl"},
    "lowering": {"language", "protocol", "dialects", "passes", "xdsl", "llvmlite", "cuda"},
    "runtime": {"language", "protocol", "llvmlite", "cuda"},
    "compiler": HOST | {"dialects", "passes", "lowering", "xdsl"},
    "arrays": HOST | {"typing_extensions"},
    "jit": HOST | {"frontend", "compiler", "arrays"},
    "autograd": HOST | {"arrays", "jit"},
    "api": HOST | {"arrays", "jit", "autograd", "matplotlib", "torch", "jax"},
}
"""Lowest first."""


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["kerngrad", *(part for part in parts if part not in ("api", "__init__"))])


FILES = {name_of(path): path for layer in MAY_IMPORT for path in sorted((ROOT / layer).rglob("*.py"))}


def imports(source):
    """The line and the module of each import, in functions and under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "(relative)" if node.level else node.module
            for alias in node.names:
                yield node.lineno, f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base


def layer_of(module):
    """One of our layers, or an outside package."""
    return FILES[module].relative_to(ROOT).parts[0] if module in FILES else module.partition(".")[0]


def sources(layer=None):
    return {name: path.read_text("utf-8") for name, path in FILES.items() if layer in (None, layer_of(name))}


def cycle_in(modules):
    graph = {
        name: {target for _, target in imports(text) if target in FILES} for name, text in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_the_layers_are_ordered():
    order = list(MAY_IMPORT)
    for n, layer in enumerate(order):
        assert MAY_IMPORT[layer].isdisjoint(order[n:])


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_it_may(layer):
    allowed = MAY_IMPORT[layer] | {layer, "numpy"} | sys.stdlib_module_names
    assert sources(layer)
    assert [
        f"{name}:{line} imports {target}"
        for name, text in sources(layer).items()
        for line, target in imports(text)
        if layer_of(target) not in allowed
    ] == []


def test_there_is_no_import_cycle():
    modules = sources()
    assert cycle_in(modules) is None
    modules["kerngrad.runtime.memory"] += "\ndef late():\n    from kerngrad.runtime import commands\n"
    assert "kerngrad.runtime.memory" in cycle_in(modules)


@pytest.mark.parametrize("package", [name for name, path in FILES.items() if path.name == "__init__.py"])
def test_a_package_says_what_it_may_import(package):
    text = " ".join(ast.get_docstring(ast.parse(FILES[package].read_text("utf-8"))).split())
    said = set(re.findall(r"\w+", re.search(r"It may import[^.]*", text)[0]))
    members = [
        source for name, source in sources(layer_of(package)).items() if f"{name}.".startswith(f"{package}.")
    ]
    used = {layer_of(target) for source in members for _, target in imports(source) if target in FILES}
    assert used - {layer_of(package)} <= said


def test_the_root_of_the_package_is_small():
    assert len([path for path in (ROOT / "api").iterdir() if path.is_file()]) <= 12


def test_every_list_of_the_layers_agrees():
    """A layer that the cache did not hash would let stale code run."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]
    lists = [
        [path.parent.name for path in ROOT.glob("*/__init__.py")],
        settings["setuptools"]["package-dir"].values(),
        re.match(r"\{(.*?)\}", settings["uv"]["cache-keys"][-1]["file"])[1].split(","),
        re.search(r"(?m)^PACKAGES := (.*)", (ROOT / "Makefile").read_text("utf-8"))[1].split(),
        ["api", *cache._LAYERS],
    ]
    assert [sorted(each) for each in lists] == [sorted(MAY_IMPORT)] * len(lists)


def test_only_the_runtime_touches_a_devices_memory_directly():
    """Above it, memory changes by commands, and a read is announced by one."""
    operations = "write|copy|add|clear|copy_bytes|allocate|reserve|dense|dense_copy|read|peek|holds_bytes"
    found = [
        f"{name}: {call}"
        for layer in ("arrays", "jit", "autograd", "api")
        for name, text in sources(layer).items()
        for call in re.findall(rf"\b(?:device|CPU)\.(?:{operations})\b", text)
    ]
    assert found == [
        "kerngrad.arrays.array: device.dense",  # A new array's `Alloc` is submitted once it has its layout.
        "kerngrad.jit.race_check: device.read",  # A check is no part of the program.
        "kerngrad.autograd.batching.batch: device.dense",  # Its `Alloc` goes to the block beneath.
    ]


def test_importing_the_package_does_not_import_the_compiler_or_any_framework():
    code = "import sys, kerngrad; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    compiler = (
        "xdsl",
        "llvmlite",
        *("torch", "jax", "dask", "cloudpickle", "IPython", "matplotlib"),
        *(f"kerngrad.{n}" for n in ("dialects", "frontend", "passes", "lowering", "compiler")),
    )
    assert [name for name in modules.split() if name.startswith(compiler)] == []
