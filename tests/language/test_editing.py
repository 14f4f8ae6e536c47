"""Source files that change while a program runs."""

import ast
import importlib
import linecache
import os
import sys

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

import kerngrad as kg
from kerngrad.language.bytecode import CompiledFile, nested

pytestmark = pytest.mark.cpu_only

TEXT = """\
import kerngrad as kg
def first(x):
    return kg.map(lambda v: 2.0 * v, x)
def later(x, k=0):
    @kg.kernel
    def double(a, k: int):
        a[k] *= 2.0
    double[1](x, k)
    return x
"""

EDITS = {
    "constant": lambda path: path.write_text(TEXT.replace("2.0", "3.0")),
    "operator": lambda path: path.write_text(TEXT.replace("*", "/")),
    "moved": lambda path: path.write_text("# note\n" + TEXT),
    "broken": lambda path: path.write_text("def ("),
    "binary": lambda path: path.write_bytes(b"\xff\x00"),
    "deleted": lambda path: path.unlink(),
}
every_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "edited.py").write_text(TEXT)
    return path


@pytest.fixture
def module(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("edited")
    del sys.modules["edited"]


@every_edit
def test_after_the_first_definition_the_program_goes_on_as_it_was_loaded(edit, module, path):
    module.first(kg.ones(1))
    edit(path)
    linecache.clearcache()
    assert module.later(kg.ones(1)).item() == 2
    with pytest.raises(kg.BoundsError, match=r"a\[k\] \*= 2.0"):
        module.later(kg.ones(1), 5)


@every_edit
def test_before_it_a_text_that_differs_is_refused(edit, module, path):
    edit(path)
    for run in (module.first, module.later):
        with pytest.raises(kg.CompileError, match="source of") as raised:
            run(kg.ones(1))
        assert raised.value.filename == str(path)


def test_an_edit_that_leaves_the_function_alone_is_no_obstacle(module, path):
    path.write_text(TEXT + "# note\n")
    assert module.first(kg.ones(1)).item() == 2


def test_a_reload_takes_the_new_text_and_old_functions_keep_theirs(module, path):
    module.first(kg.ones(1))
    old, times = module.later, path.stat()
    EDITS["constant"](path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # Its size is the same too.
    importlib.reload(module)
    assert [run(kg.ones(1)).item() for run in (module.later, old, module.first)] == [3, 2, 3]


def test_a_reload_takes_a_change_that_leaves_no_trace_in_the_code(module, path):
    text = "import kerngrad as kg\ndef f(x):\n    y: kg.f32 = x\n    return y\nthrough = kg.func(f)\n"
    for name, expected in (("f32", 1.0), ("f64", 1 + 1e-12)):
        path.write_text(text.replace("f32", name))
        assert kg.map(importlib.reload(module).through, kg.full(1, 1 + 1e-12, kg.f64)).item() == expected


def test_code_that_an_import_hook_has_rewritten_is_still_compared():
    text = "def f(x):\n    assert x > 0, 'no'\n    for k in range(2):\n        x += 2.0\n    return x\n"
    rewrite_asserts(tree := ast.parse(text), text.encode())
    _, code = nested(compile(tree, "hooked.py", "exec"))
    same, other = (CompiledFile(each.splitlines(True)) for each in (text, text.replace("2.0", "3.0")))
    assert (same.has(code), same.resembles(code), other.resembles(code)) == (False, True, False)


def test_a_constant_that_python_folds_to_nan_is_no_edit():
    text = "def f():\n    return 1e999 - 1e999\n"
    assert CompiledFile(text.splitlines(True)).has([*nested(compile(text, "nan.py", "exec"))][1])
