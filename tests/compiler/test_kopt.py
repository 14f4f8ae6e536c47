"""The kopt command: its flags, inputs and errors. What each pass does is tested in lit/."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from kerngrad.compiler.kopt import main
from kerngrad.lowering import pipelines

pytestmark = pytest.mark.cpu_only

KERNELS = """\
import kerngrad as kg

print("loading")

@kg.kernel
def wave(x: kg.Array[kg.f32], y: kg.Array[kg.f32]):
    i, j = kg.tid()
    y[i, j] = x[i] * kg.sin(x[j])

@kg.kernel
def broken(x: kg.Array[kg.f32]):
    x[kg.tid()] = nowhere

class Scene:
    @kg.kernel
    def clear(self, image: kg.Array[kg.vec3]):
        image[kg.tid()] = kg.vec3()

scene = Scene()

if __name__ == "__main__":
    raise SystemExit("not a script here")
"""
EMPTY = "builtin.module {\n}\n"
UNKNOWN_OP = "kernel.frobnicate"


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def kopt(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, on a file in a temporary folder that is the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["kopt"])

    def run(text, *arguments, name="in.mlir"):
        if text is not None:
            Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            status = main([name, *arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def ir(kopt):
    result = kopt(KERNELS, "--kernel", "wave", name="kernels.py")
    assert (result.status, result.err) == (0, "loading\n")
    return result.out


def test_it_reads_what_it_prints(kopt, ir):
    assert kopt(ir) == (0, ir, "")
    assert kopt(b"\xef\xbb\xbf" + ir.replace("\n", "\r\n").encode()) == (0, ir, "")
    assert kopt("") == (0, EMPTY, "")


def test_as_a_process_on_standard_input(ir):
    def run(text):
        command = [sys.executable, "-m", "kerngrad.compiler.kopt"]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
        return Result(done.returncode, done.stdout, done.stderr)

    assert run(ir) == (0, ir, "")
    failed = run(f"\n  {UNKNOWN_OP}\n")
    assert failed.status == 1 and failed.err.startswith("<stdin>:2:")
    assert f"\n    {UNKNOWN_OP}\n" in failed.err and "^" in failed.err


def test_locations_are_printed_on_request(kopt):
    located = kopt(KERNELS, "--kernel", "wave", "--print-debuginfo", name="kernels.py").out
    assert 'kernels.py":8:' in located
    assert kopt(located, "--print-debuginfo").out == located


@pytest.mark.parametrize("target, marker", [("llvm", "define"), ("ptx", ".entry")])
def test_targets_run_whatever_lowering_remains(kopt, ir, target, marker):
    result = kopt(ir, "-t", target, "--print-between-passes")
    assert result.status == 0 and marker in result.out
    stages = result.err.split("// IR after ")[1:]
    assert len(stages) > 3
    for stage in stages:
        name, _, text = stage.partition("\n")
        assert name in pipelines.PASSES
        resumed = kopt(text, "-t", target)
        assert resumed.status == 0 and marker in resumed.out, f"after {name}: {resumed.err}"


def test_timings_go_to_standard_error(kopt, ir):
    result = kopt(ir, "-p", "verify-kernel", "--time-passes")
    assert (result.status, result.out) == (0, ir)
    assert "verify-kernel" in result.err and "total" in result.err


def test_listings(kopt):
    passes = dict(line.split(None, 1) for line in kopt(None, "--list-passes").out.splitlines())
    assert passes.keys() == pipelines.PASSES.keys()
    assert all(summary.endswith(".") for summary in passes.values())
    named = dict(line.split(None, 1) for line in kopt(None, "--list-pipelines").out.splitlines())
    assert named.keys() == pipelines.PIPELINES.keys()


def test_the_output_file_is_written_only_on_success(kopt, ir):
    assert kopt(ir, "-o", "out.mlir") == (0, "", "")
    assert kopt(UNKNOWN_OP, "-o", "out.mlir").status == 1
    assert kopt(f"{EMPTY}// -----\n{UNKNOWN_OP}", "--split-input-file", "-o", "out.mlir").status == 1
    assert Path("out.mlir").read_text() == ir


def test_split_pieces_stand_alone_and_keep_their_line_numbers(kopt):
    result = kopt(f"{EMPTY}// -----\n{UNKNOWN_OP}\n// -----\n{EMPTY}", "--split-input-file")
    assert (result.status, result.out) == (1, f"{EMPTY}// -----\n// -----\n{EMPTY}")
    assert result.err.startswith("in.mlir:4:")


@pytest.mark.parametrize(
    "text, complaints",
    [
        (EMPTY, []),
        ("OP // expected-error {{frobnicate}}", []),
        ("// expected-error @+2 {{frobnicate}}\n\nOP", []),
        ("// expected-error@below {{frobnicate}}\nOP", []),
        ("OP\n// expected-error @above {{frobnicate}}", []),
        ("OP\n// expected-error-re @-1 {{kernel.fro{{[a-c]}}nicate}}", []),
        ("OP", ["1: unexpected error"]),
        ("// expected-error {{frobnicate}}\n" + EMPTY, ["1: expected error"]),
        ("// expected-error {{frobnicate}}\nOP", ["2: unexpected error", "1: expected error"]),
        ("OP // expected-error {{frob.*}}", ["1: unexpected error", "1: expected error"]),
        ("OP // expected-warning {{frobnicate}}", ["1: unexpected error", "1: expected warning"]),
        ("// expected-error @below {{frob}}\n// expected-error @below {{frob}}\nOP", ["2: expected error"]),
        ("// expected-error frobnicate", ["1: malformed"]),
        ("// expected-error-re {{a{{(}}}}", ["1: invalid regular"]),
        ("OP // expected-error {{frob}}\n// -----\n// expected-error @+1 {{frob}}\nOP", []),
    ],
)
def test_verify_diagnostics(kopt, text, complaints):
    result = kopt(text.replace("OP", UNKNOWN_OP), "--verify-diagnostics", "--split-input-file")
    errors = [line.split(":", 4) for line in result.err.splitlines() if line.startswith("in.mlir:")]
    assert (result.status, len(errors)) == (int(bool(complaints)), len(complaints)), result.err
    for (_, lineno, _, _, message), complaint in zip(errors, complaints, strict=True):
        assert f"{lineno}:{message}".startswith(complaint)


@pytest.mark.parametrize(
    "text, arguments, start",
    [
        (None, [], "kopt: error: cannot read in.mlir"),
        (b"\n\n\x00\xff\xfe", [], "in.mlir:3:1: error: the input is not UTF-8"),
        (b"\n\x00\x01", [], "in.mlir:2:1: error:"),
        ("builtin.module {\n", [], "in.mlir:2:1: error:"),
        ("builtin.module {" * 5000, [], "in.mlir:1:"),
        (EMPTY, ["-o", "missing/out.mlir"], "kopt: error: cannot write missing/out.mlir"),
        (EMPTY, ["-p", "verify-kernel,no-such-pass"], "<pipeline>:1:15: error:"),
        (EMPTY, ["-p", "verify-kernel{no-such-option=1}"], "<pipeline>:1:"),
        (EMPTY, ["-p", "verify-kernel{"], "<pipeline>:1:"),
        (EMPTY, ["-t", "wasm"], "usage:"),
        (EMPTY, ["--kernel", "wave"], "usage:"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_gets_a_located_message(kopt, text, arguments, start):
    result = kopt(text, *arguments)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith(start)


def test_a_method_can_be_the_kernel(kopt):
    assert "define" in kopt(KERNELS, "--kernel", "scene.clear", "-t", "llvm", name="kernels.py").out


@pytest.mark.parametrize(
    "source, arguments, words",
    [
        (KERNELS, [], "Its kernels are: wave, broken"),
        (KERNELS, ["--kernel", "kg"], "no kernel named 'kg'"),
        (KERNELS, ["--kernel", "broken"], "k.py:12:19: error:"),
        ("\ndef f(:\n", ["--kernel", "f"], "k.py:2:7: error: SyntaxError"),
        ("\n\n1 / 0\n", ["--kernel", "f"], "k.py:3:1: error: running the file raised ZeroDivisionError"),
        ("raise SystemExit(0)", ["--kernel", "f"], "k.py:1:1: error: running the file raised SystemExit"),
    ],
    ids=["no name", "not a kernel", "bad kernel", "syntax", "raises", "exits"],
)
def test_bad_python_gets_a_located_message(kopt, source, arguments, words):
    result = kopt(source, *arguments, name="k.py")
    assert (result.status, result.out) == (1, "")
    assert words in result.err


def test_a_crash_in_a_pass_is_reported_without_a_traceback_unless_asked(kopt, monkeypatch):
    monkeypatch.setattr(pipelines.PASSES["verify-kernel"], "apply", lambda *_: {}["key"])
    result = kopt(EMPTY, "-p", "verify-kernel")
    assert result.status == 1 and "Traceback" not in result.err
    assert result.err.startswith("in.mlir:1: error: internal error in pass verify-kernel: KeyError")
    assert "Traceback" in kopt(EMPTY, "-p", "verify-kernel", "--traceback").err
