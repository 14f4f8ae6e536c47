"""Random programs against a plain-Python oracle, and tests of that machinery. See `programs/__init__.py`."""

import ast
import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import TEST_DEVICE
from programs import oracle
from programs.generator import Outline, draft, generate
from programs.generator.dice import Dice
from programs.generator.program import MODES
from programs.large import generator as large_generator
from programs.large import oracle as large_oracle
from programs.large import program as large
from programs.large import runner as large_runner
from programs.runner import judge, standalone
from programs.script import Script
from programs.shrinker import shrink

from kerngrad.dialects import kernel as k
from kerngrad.passes.autodiff import rules
from kerngrad.runtime.cpu import pool

PACKAGE = Path(__file__).parents[1] / "programs"


def first(count, size):
    return list(itertools.islice((n for n in itertools.count() if Outline.of(n).size == size), count))


TINY = first(12, "tiny")
if TEST_DEVICE == "cpu":
    SEEDS = {"reverse": TINY + first(2, "chain") + first(1, "long"), "forward": TINY[:4], "hvp": TINY[:1]}
else:
    SEEDS = {"reverse": TINY[:5] + first(1, "chain"), "forward": TINY[:1], "hvp": TINY[:1]}
SEEDS["nested"] = SEEDS["hvp"]  # whose kernels with tangents it shares
SEEDS["graph"] = [seed for seed in TINY[:4] if seed != 7]  # whose second run has no derivative
CASES = [(seed, mode) for mode, seeds in SEEDS.items() for seed in seeds]


@pytest.mark.parametrize("seed, mode", CASES)
def test_a_random_program(seed, mode, device):
    fault = judge(MODES[mode](generate(seed, numpy_arguments=device == "cpu")))
    assert not fault, f"to shrink it: python tests/programs --seed {seed} --count 1 --device {device}"


@pytest.mark.parametrize("seed", SEEDS["reverse"][:3] if TEST_DEVICE == "cpu" else TINY[:1])
def test_a_random_program_in_deterministic_mode(seed, device):
    assert not judge(generate(seed, numpy_arguments=device == "cpu").deterministic())


@pytest.mark.parametrize("inline", ["always", "never"])
def test_a_random_program_with_inlining_forced(inline, device, monkeypatch):
    monkeypatch.setenv("KERNGRAD_INLINE", inline)
    scripts = (generate(seed, numpy_arguments=device == "cpu").reverse() for seed in TINY)
    script = next(each for each in scripts if each.body.count("_f") > 2)
    assert not judge(script)
    assert f"os.environ['KERNGRAD_INLINE'] = '{inline}'" in standalone(script, None, device)


CONSTRUCTS = {
    "a func": r"@kg.func\ndef kernel",
    "a plain function": r"\n\ndef kernel",
    "a lambda": r"= lambda",
    "a function that calls another": r"def kernel\d_f.*(\n .*)*_f\d+\(",
    "a function that is called twice": r"(?s) (kernel\d_f\d+)\(.* \1\(.* \1\(",
    "a function that writes an array": r"def kernel\d_f.*(\n .*)*\n +p\d\[.*\] \+?= ",
    "an early return": r"\n {8,}return \S",
    "several results": r", \w+ = kernel\d_f",
    "a literal argument": r"= kernel\d_f.*, \d\)",
    "a small local array": r"= kg.(zeros|full)\([235], ",
    "a large local array": r"= kg.(zeros|full)\((17|23), ",
    "a local array that a loop makes": r"\n    (for|while) .*(\n {8}.*)*\n {8,}b\d+ = kg",
    "a local array as an argument": r"_f\d+\(.*, b\d+[,)]",
    "a slice of a local array": r"b\d+ = b\d+\[.*:",
    "swapped local arrays": r"(b\d+), (b\d+) = \2, \1",
    "swapped vectors or matrices": r"(g\d+), (g\d+) = \2, \1",
    "a matrix on the left": r"p\d\[[^][]*\] @ ",
    "a matrix on the right": r" @ p\d\[",
    "an outer product": r"kg.outer",
    "a transpose": r"\.T\b",
    "a column that is written": r"g\d+\[:, .*\] \+?= ",
}


@pytest.mark.cpu_only
def test_the_programs_make_calls_local_arrays_and_large_matrices():
    wanted = dict(CONSTRUCTS)
    for seed in range(400):  # Drafts, because the oracle would take a minute to accept as many.
        text = "\n".join(draft(Dice(seed), Outline.of(seed), True).kernels)
        wanted = {name: pattern for name, pattern in wanted.items() if not re.search(pattern, text)}
    assert not wanted


@pytest.mark.cpu_only
def test_deterministic_mode_splits_even_small_launches(monkeypatch):
    workers, launcher = [], pool.launcher
    monkeypatch.setattr(pool, "launcher", lambda *given: workers.append(given[1]) or launcher(*given))
    monkeypatch.setenv("KERNGRAD_LANES", "1")
    assert not judge(launching("y[0] += x[i] * x[i]")._replace(deterministic=True))
    assert set(workers) == {5}


@pytest.mark.parametrize("seed", SEEDS["reverse"][:3])
def test_a_random_program_without_the_optional_passes(seed, device, monkeypatch):
    monkeypatch.setenv("KERNGRAD_OPTIMIZE", "0")
    assert not judge(generate(seed, numpy_arguments=device == "cpu").reverse())


def launching(*body, after=""):
    """A script whose kernel has five threads and this body. `x` holds 0.25, 0.5, ... 1.25."""
    lines = "".join(f"    {line}\n" for line in body)
    takes_witness = "seen" in lines
    return Script(
        f"""
@kg.kernel
def f(x: kg.Array[float], y: kg.Array[float], n: kg.Array[int]{", seen: kg.Array[int]" * takes_witness}):
    i = kg.tid()
{lines}
x = kg.array(np.arange(1, 6) / 4, real, requires_grad=True)
y = kg.zeros(6, real)
n = kg.zeros(1, int)
with kg.Tape() as tape:
    f[5](x, y, n{", witness(5)" * takes_witness})
    {after}
tape.backward(grads={{y: np.arange(1.0, 7.0)}})
""",
        64,
    )


@pytest.mark.cpu_only
class TestOracle:
    def test_it_imports_nothing_of_kerngrad(self):
        code = "import sys, programs.generator; programs.generator.generate(0); print(*sys.modules)"
        modules = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).split()
        assert "programs.oracle" in modules and "kerngrad" not in modules

    def test_a_closed_form(self):
        script = launching("v = x[i]", "for k in range(i):", "    v = v * x[i]", "y[i] = v")
        expected, x, power = oracle.expect(script), np.arange(1, 6) / 4, np.arange(1, 6)
        np.testing.assert_allclose(expected["y"].values[:5], x**power, rtol=1e-14)
        np.testing.assert_allclose(expected["x.grad"].values, power * power * x ** (power - 1), rtol=1e-14)
        assert expected["x.grad"].tolerances.max() < 1e-11

    @pytest.mark.parametrize(
        "body, reason",
        [
            (["y[i + 1] = y[i] + x[i]"], "race between load and store"),
            (["y[i] = x[i]", "y[0] += x[i]"], "race between add and store"),
            (["y[i] = kg.atomic_add(y, 5, x[i])"], "race between add and load"),
            (["y[0] = x[i]"], "depends on the order of threads"),
            (["y[kg.atomic_add(n, 0, 1)] = x[i]"], "not noted"),
            (["y[i - 1] = x[i]"], "cannot index by -1"),
            (["y[i] = x[i] if x[i] / 3.0 * 3.0 < 0.5 else 0.0"], "within rounding"),
        ],
    )
    def test_it_refuses_what_has_no_single_answer(self, body, reason):
        with pytest.raises(oracle.Invalid, match=reason):
            oracle.expect(launching(*body))

    @pytest.mark.parametrize(
        "body, slope",
        [
            (["y[i] = max(x[i], like(x[i], 3.0 * x[i]))"], 2),
            (["y[i] = kg.clamp(x[i], like(x[i], 3.0 * x[i]), 9.0)"], 1),
            (["v = x[i]", "for k in (2, 3):", "    v = min(like(x[i], k * x[i]), v)", "y[i] = v"], 3),
            (["p = Particle(kg.vec3(0.0, 0.0, 0.0), x[i])", "p.absorb(4.0 * x[i])", "y[i] = p.mass"], 5),
        ],
    )
    def test_its_ties_and_methods(self, body, slope):
        assert oracle.expect(launching(*body))["x.grad"].values.tolist() == [slope * n for n in range(1, 6)]

    @pytest.mark.parametrize(
        "body, slope",
        [
            (["a = kg.full(3, x[i])", "b = a[1:]", "b[0] += 2.0 * a[2]", "y[i] = a[1]"], 3),
            (["a = kg.vector(17)(x[i])", "b = a", "a[2] = 0.0", "y[i] = kg.sum(a) + b[2]"], 17),
            (["m = kg.matrix((17, 2))(0.5)", "m[:, 1] = 2.0", "y[i] = (kg.vector(17)(x[i]) @ m)[1]"], 34),
            (["def f(u):", "    u.x = 0.0", "u = kg.vec3(x[i])", "f(u)", "y[i] = u.x"], 1),
        ],
    )
    def test_it_shares_local_arrays_and_copies_vectors(self, body, slope):
        assert oracle.expect(launching(*body))["x.grad"].values.tolist() == [slope * n for n in range(1, 6)]

    def test_it_follows_the_winner_of_colliding_stores(self):
        script = launching("y[2] = x[i]", after="follow(y)")
        expected = oracle.expect(script, [np.array([0, 0, 1.0, 0, 0, 0])])
        assert expected["x.grad"].values.tolist() == [0, 0, 0, 3, 0]
        with pytest.raises(oracle.Impossible, match="no thread wrote"):
            oracle.expect(script, [np.array([0, 0, 0.9, 0, 0, 0])])

    def test_the_last_store_wins_in_deterministic_mode(self):
        script = launching("y[2] = x[i]", after="follow(y)")._replace(deterministic=True)
        assert oracle.expect(script)["x.grad"].values.tolist() == [0, 0, 0, 0, 3]

    def test_it_follows_slots(self):
        script = launching("y[noted(seen, i, kg.atomic_add(n, 0, 1))] = x[i]")
        expected = oracle.expect(script, [np.array([[1, 4], [1, 0], [1, 3], [1, 1], [1, 2]])])
        assert expected["x.grad"].values.tolist() == [5, 1, 4, 2, 3]
        with pytest.raises(oracle.Impossible, match="atomics returned"):
            oracle.expect(script, [np.array([[1, 0], [1, 0], [1, 1], [1, 2], [1, 3]])])


@pytest.mark.cpu_only
def test_a_planted_fault_is_found_and_shrunk(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "faulty"))
    with monkeypatch.context() as patch:
        patch.setitem(rules.RULES, k.SqrtOp, (lambda d, r, x: d * (0.501 / r),))
        # The shortest go first, since each step of shrinking compiles.
        scripts = sorted((generate(seed).reverse() for seed in TINY[:10]), key=lambda each: len(each.body))
        script, fault = next((script, fault) for script in scripts if (fault := judge(script)))
        small, fault = shrink(script, fault, judge)
        assert fault.kind == "a wrong gradient"
        (kernel,) = [node for node in ast.parse(small.body).body if isinstance(node, ast.FunctionDef)]
        assert len(kernel.body) <= 3 and "bend(" in small.body and len(small.body.splitlines()) <= 12

        path = tmp_path / "reduced.py"
        path.write_text(standalone(small, fault, "cpu"), encoding="utf-8")
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            runpy.run_path(str(path))
    monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "sound"))
    runpy.run_path(str(path))


@pytest.mark.cpu_only
def test_the_command_line():
    command = [sys.executable, PACKAGE, "--count", "1", "--seed", str(TINY[0]), "--modes", "reverse"]
    assert subprocess.check_output(command, text=True) == "after 1 programs: reverse 1 right\n"


@pytest.mark.cpu_only
class TestLargePrograms:
    @pytest.mark.parametrize("seed, optimize", [(n, "1") for n in range(12)] + [(n, "0") for n in range(4)])
    def test_a_random_program(self, seed, optimize, monkeypatch):
        monkeypatch.setenv("KERNGRAD_OPTIMIZE", optimize)
        program, mode = large_generator.generate(seed), large.MODES[seed % len(large.MODES)]
        fault = large_runner.judge(program, mode)
        assert not fault, f"large program {seed}: {fault}\n\n{large_runner.standalone(program, mode, fault)}"

    @staticmethod
    def product(term="a[i, k] * b[k, j]", edits=()):
        """A matrix product, or another sum of `term` over k."""
        body = ["i, j = kg.tid()", "s = 0.0", "for k in range(67):", f"    s += {term}", "y[i, j] = s"]
        launch = large.Launch((130, 33), {name: name for name in "aby"}, body)
        inputs = {"a": large.Array((130, 67)), "b": large.Array((67, 33), layout="F")}
        return large.Program(0, 64, [launch], inputs, {"y": large.Array((130, 33))}, edits=list(edits))

    def test_the_oracle_imports_nothing_of_kerngrad(self):
        code = "import sys, programs.large.generator; print(*sys.modules)"
        modules = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).split()
        assert "programs.large.oracle" in modules and "kerngrad" not in modules

    def test_the_oracle_against_a_closed_form(self):
        program = self.product()
        data = program.data()
        (a, b), (da, db), c = data["values"].values(), data["tangents"].values(), data["cotangents"]["y"]
        expected = large_oracle.expect(program, "reverse") | large_oracle.expect(program, "forward")
        closed = {"y": a @ b, "y.dual": da @ b + a @ db, "a.grad": c @ b.T, "b.grad": a.T @ c}
        for name, values in closed.items():
            np.testing.assert_allclose(expected[name].values, values, rtol=0, atol=1e-13)
            assert expected[name].tolerances.max() < 1e-11

    @pytest.mark.parametrize("mode", ["reverse", "graph", "deterministic"])
    def test_an_infinite_operand_in_a_row_without_cotangents(self, mode):
        program = self.product(edits=["values['a'][5, 9] = np.inf", "cotangents['y'][5] = 0.0"])
        expected = large_oracle.expect(program, mode)
        assert np.isinf(expected["y"].values[5]).all() and np.isfinite(expected["b.grad"]).all()
        assert not large_runner.judge(program, mode)

    def test_a_planted_fault_is_found(self, monkeypatch, tmp_path):
        program = self.product("kg.sqrt(a[i, k]) * b[k, j]", ["values['a'] += 2"])
        monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "faulty"))
        with monkeypatch.context() as patch:
            patch.setitem(rules.RULES, k.SqrtOp, (lambda d, r, x: d * (0.500000001 / r),))
            fault = large_runner.judge(program, "reverse")
            assert fault.kind == "a wrong gradient"
            path = tmp_path / "large.py"
            path.write_text(large_runner.standalone(program, "reverse", fault), encoding="utf-8")
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                runpy.run_path(str(path))
        monkeypatch.setenv("KERNGRAD_CACHE_DIR", str(tmp_path / "sound"))
        runpy.run_path(str(path))

    def test_the_command_line(self):
        command = [sys.executable, PACKAGE, "--large", "--count", "1", "--seed", "13", "--no-optimize"]
        assert subprocess.check_output(command, text=True) == "after 1 programs: forward 1 right\n"
