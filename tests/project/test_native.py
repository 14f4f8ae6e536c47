"""The committed LLVM IR was generated from the C sources as they are, and suits every supported system.

These tests need no C compiler. `make check-native` also compiles the sources again and compares.
"""

import re
import runpy
import shutil
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from kerngrad.runtime.cpu import jit, pool

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
TOOL = runpy.run_path(str(ROOT / "tools" / "build_native.py"))
MODULES = {Path(module.output).stem: module for module in TOOL["MODULES"]}
PORTABLE = [name for name, module in MODULES.items() if module.target == TOOL["PORTABLE"]]


def ir(name):
    return (ROOT / MODULES[name].output).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", MODULES)
def test_the_ir_is_current(name):
    assert TOOL["is_current"](MODULES[name]), "run `make native`"


@pytest.mark.parametrize("edited", ["native/callbacks.c", "native/system.h", "pool.ll"])
def test_an_edit_is_noticed(edited, tmp_path):
    folder = shutil.copytree(ROOT / "runtime" / "cpu", tmp_path / "runtime" / "cpu")
    assert TOOL["is_current"](MODULES["pool"], tmp_path)
    with open(folder / edited, "a", encoding="utf-8") as file:
        file.write("\n")
    assert not TOOL["is_current"](MODULES["pool"], tmp_path)


def test_all_ir_is_generated_and_all_c_is_compiled():
    known = {ROOT / module.output for module in MODULES.values()}
    known.update(*map(TOOL["inputs"], MODULES.values()))
    files = [path for layer in ROOT.glob("*/__init__.py") for path in layer.parent.rglob("*")]
    assert {path for path in files if path.suffix in (".ll", ".c", ".h")} == known


@pytest.mark.parametrize("name", PORTABLE)
def test_portable_ir_has_nothing_of_a_target(name):
    """Systems differ in how they pass structs and `va_list`, and libc is too far away for `dso_local`."""
    assert re.findall(r"^target |wasm|\basm\b|byval|sret|va_start|va_arg|dso_local", ir(name), re.M) == []


@pytest.mark.parametrize(
    "triple",
    ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "x86_64-apple-darwin", "arm64-apple-darwin"],
)
@pytest.mark.parametrize(
    ("name", "symbol"),
    [("pool", b"pool_launcher"), ("merge_f32", b"merge_copies"), ("merge_f64", b"merge_copies")],
)
def test_portable_ir_compiles_for_each_system(name, symbol, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = jit.link(pool.modules(triple) if name == "pool" else [ir(name)], triple)
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    assert symbol in machine.emit_object(module)


def test_the_atomics_of_a_gpu_cover_only_the_device():
    atomics = re.findall(r".*(?:atomic|cmpxchg|fence).*", ir("additions"))
    assert atomics
    assert [line for line in atomics if 'syncscope("device") monotonic' not in line] == []
