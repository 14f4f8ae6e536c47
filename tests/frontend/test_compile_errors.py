"""What kernels cannot run gets a CompileError that shows the line and says what to do."""

import runpy
import textwrap

import pytest

import kerngrad as kg

pytestmark = pytest.mark.cpu_only

PRELUDE = """\
import random, statistics
import numpy as np
import kerngrad as kg

@kg.struct
class Point:
    at: kg.vec2

def plain(v):
    return v

@kg.func
def again(v):
    return again(v - 1) if v > 0 else v  # again

@kg.func
def partly(v):  # partly
    if v > 0:
        return v

@kg.func
def whole(v: int):
    return v

class Box:
    size = 1.0

box, table = Box(), {1: 2}

@kg.kernel
def run(x: kg.Array[float], n: kg.Array[int], u: kg.Array[kg.u32]):
    i = kg.tid()
"""

# A body, in which `#` marks the line at fault, and words that the error must have.
CASES = [
    ("try:  #\n  pass\nfinally:\n  pass", "`try` cannot be used", "`if`"),
    ("raise 1", "`raise` takes an exception", "ValueError("),
    ("raise ValueError('%d' % i)", "not a string", "f-string"),
    ("with box:  #\n  pass", "`with`"),
    ("import math", "`import`"),
    ("v = [k for k in range(i)]", "length of a list must be known", "generator"),
    ("v = [k for k in range(3) if k > i]", "run-time condition", "generator"),
    ("v = (k for k in range(3))", "generator cannot be kept", "sum, min"),
    ("v = plain(k for k in range(3))", "generator cannot be kept"),
    ("v = {k for k in range(3)}", "a set", "tuple"),
    ("v = []\nv.append(1)  #", "no attribute `append`", "comprehension"),
    ("v = map(plain, (1, 2))", "`map` cannot be called", "comprehension"),
    ("v = Box()", "`Box` cannot be called", "dataclass"),
    ("class Inner:  #\n  pass", "class definition"),
    ("f = (lambda: 1) if i else (lambda: 2)", "no one type", "`if` around"),
    ("match table:\n  case {1: 2}:  #\n    pass", "mapping pattern", "`if`"),
    ("total += 1", "`total` may be unset", "0-d array"),
    ("v = kg.vec2().xz", "no attribute `xz`"),
    ("v = kg.vec2()\nv.xx = kg.vec2()  #", "names a component twice"),
    ("v = {1: 2}", "dict"),
    ("yield 1", "generator"),
    ("x[0] = 1j", "1j"),
    ("x[0] = tabel", "`tabel` is not defined", "Did you mean `table`?"),
    ("x[0] = kg.sine(1.0)", "sine"),
    ("x[0] = box.width", "width"),
    ("x[0] = Point().z", "no field `z`", "Its fields are at"),
    ("x[0] = kg.vec2().z", "no attribute `z`"),
    ("if i:\n  v = 1\nx[0] = v  #", "`v` may be unset"),
    ("for k in range(i):\n  pass\nx[0] = k  #", "`k` may be unset"),
    ("while i:\n  if i > 2:\n    break\n  v = 1\nx[0] = v  #", "`v` may be unset"),
    ("for k in range(3):\n  if k:\n    x[0] = v  #\n  v = 1", "`v` may be unset"),
    ("v = 1.0\nif i:\n    v = kg.vec3()\nprint(v)  #", "`v` cannot be used", "a vec3"),
    ("v = None\nif i:\n  v = 1\nx[0] = v  #", "`v` cannot be used here"),
    ("x[0] = kg.vec2() if i else 1.0", "no one type"),
    ("x[0] = kg.vec2()", "must be an f32, not a vec2"),
    ("v = kg.vec2() + kg.vec3()", "equal shapes"),
    ("v = kg.mat22() @ kg.vec3()", "shapes do not match"),
    ("v = kg.vec3(1, 2)", "3 components, but 2"),
    ("v = kg.dot(kg.vec2(), kg.vec3())", "dot()", "same size"),
    ("v = kg.length(1.0)", "must be a vector"),
    ("v = kg.sin()", "wrong arguments for sin()"),
    ("v = whole(1, 2)", "wrong arguments for whole()"),
    ("v = whole(0.5)", "argument `v` of whole()", "int(...)"),
    ("n[0] += 0.5", "int(...)"),
    ("n[0] = n[0] + u[0]", "signed and unsigned", "Cast"),
    ("n[0] = 2**31", "2147483648 does not fit in i32"),
    ("u[0] = u[0] + -1", "-1 does not fit in u32"),
    ("n[0] = 10**10**10", "too large"),
    ("n[0] = x[0] & 1", "takes integers", "bit_cast"),
    ("v = kg.bit_cast(x[0], kg.i64)", "equal widths"),
    ("kg.atomic_or(x, 0, 1)", "atomic_or() does not work"),
    ("kg.atomic_add(x[0], 1)", "takes an array"),
    ("x[i / 2] = 1", "index must be an integer", "//"),
    ("x[i, i] = 1", "has 1 axis, but the code uses 2"),
    ("x[:2] = 1", "a slice of x as a whole", "one element at a time"),
    ("v = x[0.5:]", "a slice takes integers"),
    ("x += 1", "one index for each axis"),
    ("v = x * 2", "index the array"),
    ("v = kg.vec2()[2]", "out of bounds"),
    ("a, b = kg.tid()", "the launch has 1", "kernel[rows, columns]"),
    ("a, b = kg.vec3()", "cannot unpack"),
    ("t = 1, 2\nt[0] = 3  #", "cannot assign", "vector"),
    ("box.size = 2.0", "belongs to the host"),
    ("global table\ntable = 1  #", "outer variable"),
    ("x[0] = table[i]", "known at compile time"),
    ("if kg.vec2():  #\n  pass", "neither true nor false", "kg.any"),
    ("for k in range(0.5):  #\n  pass", "takes integers"),
    ("for k in i:  #\n  pass", "not an i32"),
    ("return 1", "cannot return a value"),
    ("x[0] = statistics.mean((1.0, 2.0))", "`mean` cannot be called", "kg.static"),
    ("x[0] = random.uniform(0, 1)", "`uniform` cannot be called", "kg.random()"),
    ("run[1](x, n, u)", "cannot launch another"),
    ("v = np.array([1, 2])", "`array` cannot be called", "kg.vec3"),
    ("x[0] = np.sin(1, out=x)", "wrong arguments for sin()"),
    ("x[0] = kg.static(i)", "known at compile time"),
    ("x[0] = kg.static(1 / 0)", "ZeroDivisionError"),
    ("for k in kg.static(range(10**9)):  #\n  pass", "too many to unroll"),
    ("print(f'{x[0]:d}')", "cannot format"),
]


def failure(tmp_path, body):
    path = tmp_path / "kernels.py"
    path.write_text(PRELUDE + textwrap.indent(body, "    ") + "\n", encoding="utf-8")
    run = runpy.run_path(str(path))["run"]
    with pytest.raises(kg.CompileError) as caught:
        run[1](kg.zeros(4), kg.zeros(4, int), kg.zeros(4, kg.u32))
    assert caught.value.filename == str(path)
    return caught.value, path.read_text(encoding="utf-8").splitlines()[caught.value.lineno - 1]


@pytest.mark.parametrize("case", CASES, ids=[case[1] for case in CASES])
def test_the_error_names_the_line_and_the_cause(case, tmp_path):
    body, *words = case
    error, line = failure(tmp_path, body)
    assert line.endswith("#") or line.strip() == body
    assert line.strip() in str(error) and "^" in str(error)
    assert [word for word in words if word not in error.message + error.hint] == []


@pytest.mark.parametrize(
    "body",
    [
        "x[0] = (kg.vec2(1) + kg.vec3(1)).x",
        "x[0] = (kg.mat22(1) @ kg.vec3(1)).x",
        "x[0] = kg.vec2(1)",
        "x[0] = Point() + 1",
        "x[0] = kg.length(x[1])",
        "x[0] = whole()",
        "a, b = kg.vec3(1)",
        "x[None] = 1",
    ],
)
def test_a_mismatch_says_what_to_do(body, tmp_path):
    error, line = failure(tmp_path, body)
    assert line.strip() == body and error.hint.endswith(".")


@pytest.mark.parametrize(("name", "words"), [("again", "recursive"), ("partly", "without returning a value")])
def test_an_error_in_a_function_shows_the_chain_of_calls(name, words, tmp_path):
    error, line = failure(tmp_path, f"x[0] = {name}(i)")
    assert line.endswith(f"# {name}") and words in error.message
    assert [frame.function for frame in error.frames] == ["run", name]
    assert f"x[0] = {name}(i)" in str(error)


def test_the_caret_counts_characters(tmp_path):
    error, _ = failure(tmp_path, "x[0] = len('ééé') + missing")
    source, caret = str(error).splitlines()[2:4]
    assert source.index("missing") == caret.index("^")


def test_unrolling_has_a_limit(tmp_path):
    loops = "for a in kg.static(range(4000)):\n  for b in kg.static((0,) * 4000):\n    pass"
    assert "too large" in failure(tmp_path, loops)[0].message


def test_long_expressions_and_chains_compile_or_are_refused(tmp_path):
    error, line = failure(tmp_path, "x[0] = " + " + ".join(["x[1]"] * 900) + "\nx[0] = missing  #")
    assert line.endswith("#")
    error, _ = failure(tmp_path, "".join(f"if i == {k}:\n  return\n" for k in range(900)) + "x[0] = missing")
    assert "nested too deeply" in error.message or "missing" in error.message


def test_an_update_of_a_copied_argument_is_refused_only_if_it_is_lost():
    @kg.kernel
    def lost(total: float):
        total += 1.0

    @kg.kernel
    def used(scale: float, out):
        scale += 1.0
        out[0] = scale

    with pytest.raises(kg.CompileError, match=r"(?s)would be lost.*total \+= 1.0.*kg.Array\[float\]"):
        lost[1](kg.zeros(()))
    used[1](scale := kg.ones(()), out := kg.zeros(1))
    assert (scale.item(), out.item()) == (1.0, 2.0)


def test_a_function_without_source():
    scope = {"kg": kg}
    exec("@kg.kernel\ndef hidden(x):\n    x[0] = 1.0", scope)
    with pytest.raises(kg.CompileError, match=r"(?s)cannot find the source of `hidden`.*in a file"):
        scope["hidden"][1](kg.zeros(1))
