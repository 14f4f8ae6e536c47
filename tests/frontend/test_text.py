"""Names, messages and file names come out as they went in, and a file's form does not change its meaning."""

import json
import runpy
import sys

import pytest

import kerngrad as kg
from kerngrad.compiler.kopt import main
from kerngrad.dialects.locations import frames
from kerngrad.dialects.text import parse_module, print_module
from kerngrad.language.errors import Frame
from kerngrad.verification.plots import Jacobians

AWKWARD = "\"a\" 'b' %s 100% {} {0} }{ \\n \\22 $_$ // -----\n\t\r\0 é 雪 🙂 \u2028"
FILE_NAME = "\"a\" 'b' %s {0} \\22 $_$\né 雪 🙂 \udcff.py"  # The last is a byte that is not UTF-8.

SOURCE = f"""\
import kerngrad as kg

@kg.struct
class Größe:
    höhe: float
    幅: int

@kg.kernel
def 二乗(α: kg.Array[Größe], β: kg.Array[float], ñ: int):
    ι = kg.tid()
    assert ñ != 1, {AWKWARD!r}
    assert ñ != 2, f"{{TEXT}}{{ñ}}"
    if ñ == 3:
        print(TEXT, α[ι], end=f"{{TEXT!a}}")
    β[ι + ñ // 4] = α[ι].höhe * α[ι].höhe

TEXT = {AWKWARD!r}
"""  # noqa: RUF001


def load(path, data):
    path.write_bytes(data)
    scope = runpy.run_path(str(path))
    sizes = kg.zeros(1, scope["Größe"])
    sizes.höhe.fill(3.0)
    return scope["二乗"], sizes, kg.zeros(1)


@pytest.fixture
def path(tmp_path_factory):
    """The same in each test, so that the kernel is compiled once."""
    return tmp_path_factory.getbasetemp() / FILE_NAME


def kopt(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def test_print(path, capsys):
    kernel, *arrays = load(path, SOURCE.encode())
    kernel[1](*arrays, 3)
    assert arrays[1].item() == 9
    assert capsys.readouterr().out == f"{AWKWARD} Größe(höhe=3.0, 幅=0){AWKWARD!a}"


@pytest.mark.parametrize(
    ("number", "line", "words"),
    [(1, 11, AWKWARD), (2, 12, f"{AWKWARD}2"), (4, 15, "β")],
    ids=["literal", "formatted", "bounds"],
)
def test_errors(path, number, line, words):
    kernel, *arrays = load(path, SOURCE.encode())
    with pytest.raises(kg.KernelError) as caught:
        kernel[1](*arrays, number)
        kg.synchronize()
    error = caught.value
    assert words in error.message and (error.filename, error.lineno) == (str(path), line)
    assert "in 二乗" in str(error) and SOURCE.split("\n")[line - 1].strip() in str(error)


@pytest.mark.cpu_only
def test_through_kopt(path, tmp_path, capsys):
    kernel, *arguments = load(path, SOURCE.encode())
    lowered, ir = kernel.lower(*arguments, 0), tmp_path / "雪 {0} %s.mlir"
    ir.write_text(lowered.mlir, encoding="utf-8")
    assert kopt(capsys, ir, "--print-debuginfo", "--split-input-file") == lowered.mlir
    assert "define" in kopt(capsys, ir, "-p", "reverse", "-t", "llvm")
    assert kopt(capsys, ir, "-t", "ptx").isascii()  # The driver takes nothing else.


@pytest.mark.cpu_only
def test_a_message_and_its_place_survive_as_ir(path):
    kernel, *arguments = load(path, (SOURCE + "TEXT += '\\ud800\\udcc3\\udca9'").encode())
    module = parse_module(kernel.lower(*arguments, 0).mlir)
    (op,) = [op for op in module.walk() if op.name == "kernel.print"]
    assert op.message.data.format(0, 0).startswith(AWKWARD + "\ud800\udcc3\udca9")
    assert frames(op.location) == ((str(path), 14, 9, "二乗"),)


def test_the_caret_allows_for_wide_characters(tmp_path):
    (path := tmp_path / "wide.py").write_text("雪é\u0301 = x", encoding="utf-8")
    assert Frame(str(path), 1, 7).render().endswith("x\n    " + " " * 6 + "^")


def test_a_trace(path, tmp_path):
    kernel, *arrays = load(path, SOURCE.encode())
    with kg.profile() as timings:
        kernel[1](*arrays, 0)
    timings.save_trace(trace := tmp_path / FILE_NAME)
    assert {event["name"] for event in json.loads(trace.read_bytes())["traceEvents"]} == {"二乗"}


@pytest.mark.cpu_only
def test_a_plot_does_not_read_dollars_as_mathematics():
    jacobians, text = Jacobians({(0, 0): [[1.0]]}), "größe $_$ {100%} \\frac"
    jacobians.input_names[0] = jacobians.output_names[0] = text
    figure = kg.jacobian_plot(jacobians, title=text)
    figure.draw_without_rendering()
    assert figure.get_suptitle() == figure.axes[0].get_xlabel() == figure.axes[0].get_ylabel() == text


FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("    ", "\t"),
    "no final newline": lambda text: text.rstrip("\n"),
    "form feed": lambda text: text.replace("\n\n", "\n\f\n"),
}
PLAIN = """\
@__import__("kerngrad").kernel
def run(x, n: int):
    if n:  # \u2028 ends no line

        x[()] = \\
            n * 2
    print('''one
two''')
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_makes_no_difference(form, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.argv", ["kopt"])
    (clean := tmp_path / "clean.py").write_bytes(PLAIN.encode())
    expected = kopt(capsys, clean, "--kernel", "run")
    (python := tmp_path / "other.py").write_bytes(FORMS[form](PLAIN).encode())
    (ir := tmp_path / "other.mlir").write_bytes(FORMS[form](f"// IR\n\n{expected}").encode())
    assert print_module(runpy.run_path(str(python))["run"].module_from_annotations()) == expected
    assert kopt(capsys, python, "--kernel", "run") == kopt(capsys, ir) == expected
