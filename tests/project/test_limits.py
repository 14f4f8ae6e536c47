"""Past a limit in docs/limits.md, the refusal is clear, and comes within a cap on memory and on time."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from fuzz.frontend import translate

import kerngrad as kg
from kerngrad.dialects.base import MAX_NESTING
from kerngrad.dialects.text import parse_module, print_module
from kerngrad.lowering import pipelines
from kerngrad.lowering.targets import to_llvm

pytestmark = pytest.mark.cpu_only

PRELUDE = """\
import itertools
import numpy as np
import kerngrad as kg

def compose(f, g):
    return kg.func(lambda v: f(g(v)))

deep = wide = kg.sin
for _ in range(40):
    deep, wide = compose(compose(deep, kg.cos), kg.cos), compose(wide, wide)

@kg.kernel
def run(x: kg.Array[float]):
    v = x[kg.tid()]
"""


def program(body):
    return PRELUDE + textwrap.indent(f"{body}\nx[kg.tid()] = v\n", "    ")


def chain(length):
    return "if v < 0: pass\n" + "".join(f"elif v < {n}: v *= v\n" for n in range(1, length))


TWICE = "for a in kg.static(range(4000)):\n  for b in kg.static(range(4000)):\n    "
DOUBLING = "for a in kg.static(range(99)):\n  "
KERNELS = {
    "a long loop": ("for a in kg.static(range(10**9)): pass", "more than 4096 items"),
    "an endless loop": ("for a in kg.static(itertools.count()): pass", "more than 4096 items"),
    "a broadcast table": ("t = kg.static(np.broadcast_to(0, 10**9))", "more than 4096 items"),
    "a nested table": ("t = kg.static([[[0] * 4000] * 4000] * 4000)", "more than 65536 items"),
    "nested loops": (TWICE + "v = v * v", "too large once"),
    "arithmetic that folds": ("m = kg.matrix((6, 6), int)(0)\n" + TWICE + "m @= m", "too large once"),
    "many vectors": (TWICE + "w = kg.vector(4096)(v)", "too large once"),
    "deep calls": ("v = deep(v)", "more than 48 calls deep"),
    "deep branches": (chain(MAX_NESTING + 1), "more than 100 branches"),
    "a long condition": ("v = " + " and ".join(f"v > {n}" for n in range(999)), "more than 100 branches"),
    "a deep expression": ("v = " + "-" * 900 + "v", "nested too deeply"),
    "a vector": ("w = kg.vector(10**9)()", "1 to 16384 components"),
    "a tuple that doubles": ("_ = (v,)\n" + DOUBLING + "_ = _, _", "more than 65536 items"),
    "a string that doubles": ("s = 'a'\n" + DOUBLING + "s = f'{s}{s}'", "more than 65536 characters"),
    "a format": ("print(f'{v:9999999999}')", "at most 65536"),
    "a literal": ("v = 1 << 10**12", "too large for any type"),
}
ALIASES = "#a0 = 0\n" + "".join(f"#a{n + 1} = [#a{n}, #a{n}]\n" for n in range(99))
IR = {
    "regions": ("kernel.func @f(%c: i1) {\n" + "kernel.if %c {\n" * 9999, "more than 120 regions"),
    "brackets": ("#a = " + "[" * 99999, "nested too deeply"),
    "a splat": ("#a = dense<0> : vector<9999999999xi64>", "at most 16384 components"),
    "an integer": ("#a = 1 : i99999999999", "at most 128 bits"),
    "aliases that double": (
        ALIASES + "builtin.module attributes {a = #a99} {}",
        "more than 65536 characters",
    ),
}

CHILD = """
import contextlib, io, json, resource, sys
from kerngrad.compiler import kopt
from kerngrad.frontend import emitter

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
# To reach these takes seconds, which test_compile_errors.py spends once.
emitter.MAX_OPS //= 20
emitter.MAX_EFFORT //= 20
for path in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = kopt.main([path, *["--kernel", "run"] * path.endswith(".py")])
    print(json.dumps([path, [status, errors.getvalue()]]), file=sys.stderr)
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """The status and the errors of `kopt` for each case, from one process."""
    folder = tmp_path_factory.mktemp("limits")
    texts = {f"{name}.py": program(body) for name, (body, _) in KERNELS.items()}
    texts |= {name: text for name, (text, _) in IR.items()}
    for name, text in texts.items():
        Path(folder, name).write_text(text, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-c", CHILD, *texts, "/dev/zero"],
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each of its threads reserves address space.
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stderr.splitlines()))


EXPECTED = {f"{name}.py": words for name, (_, words) in KERNELS.items()}
EXPECTED |= {name: words for name, (_, words) in IR.items()} | {"/dev/zero": "larger than 64 MiB"}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_refusal_names_the_place_and_the_limit(refusals, name):
    status, errors = refusals[name]
    assert status == 1 and errors.startswith(f"{name}:") and EXPECTED[name] in errors.partition("\n")[0]


def test_calls_that_double_at_each_level_compile_to_little():
    pipelines.run("reverse", module := translate(program("v = wide(v)")))
    assert len(to_llvm(module).splitlines()) < 20_000


def test_the_deepest_kernel_passes_every_stage():
    module = parse_module(print_module(translate(program(chain(MAX_NESTING))), locations=True)).clone()
    pipelines.run("reverse", module)
    assert "define" in to_llvm(module)


def test_the_checkpoints_of_many_loops_fit_on_the_stack(monkeypatch):
    monkeypatch.setenv("KERNGRAD_LANES", "64")

    @kg.kernel
    def square(x, y, n: int):
        v = x[kg.tid()]
        for _ in kg.static(range(10)):
            for _ in range(n):
                v *= v
        y[kg.tid()] = v

    x, y = kg.ones(64, kg.f64, requires_grad=True), kg.zeros(64, kg.f64)
    with kg.Tape() as tape:
        square[64](x, y, 2)
    tape.backward(grads={y: kg.ones(64, kg.f64)})
    assert x.grad.numpy().tolist() == [2.0**20] * 64
