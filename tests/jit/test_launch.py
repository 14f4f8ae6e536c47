"""Launching: arguments, captured values, when a kernel is compiled again, and the disk cache."""

import enum
import gc
import os
import subprocess
import sys
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.jit import dispatch


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one item each time that the frontend runs."""
    seen, translate = [], dispatch.translate
    monkeypatch.setattr(dispatch, "translate", lambda *args: seen.append(1) or translate(*args))
    return seen


@kg.struct
class Settings:
    gain: float
    shift: kg.vec2
    count: int


@kg.struct
class Bundle:
    data: kg.Array[kg.vec2]
    settings: Settings


@kg.kernel
def typed(out: kg.Array[float], k: float = 1.0, n: kg.u8 = 0, v: kg.vec2 = (0, 0), *, on: bool = True):
    out[0] = k + n + v.y if on else -1


def test_arguments_convert_to_their_annotations():
    out = kg.zeros(1)
    for args, kwargs, expected in [
        ((), {}, 1),
        ((2, 255), {}, 257),
        ((np.float64(0.5), np.int64(3), [1, 2]), {}, 5.5),
        ((kg.full((), 4.0), kg.full((), 2, int), kg.full((), 1.0, kg.vec2)), {}, 7),
        ((), {"v": kg.vec2i(3, 4), "k": 0.25}, 4.25),
        ((), {"v": np.array([5.0, 6.0])}, 7),
        ((), {"on": False}, -1),
        ((1e300,), {}, np.inf),
    ]:
        typed[1](out, *args, **kwargs)
        assert out.item() == expected


@pytest.mark.parametrize(
    ("kwargs", "error", "words"),
    [
        ({"out": 1.0}, TypeError, "`out` must be a kg.Array"),
        ({"out": [1.0]}, TypeError, "`out` must be a kg.Array"),
        ({"out": np.zeros(1, np.int32)}, TypeError, "`out` must be an array of float, not of i32"),
        ({"out": np.zeros(1, np.float16)}, TypeError, "`out`.*float16"),
        ({"k": "1"}, TypeError, "`k`"),
        ({"k": None}, TypeError, "`k`"),
        ({"k": np.zeros(2)}, TypeError, "`k`"),
        ({"n": 0.5}, TypeError, "`n`"),
        ({"n": 256}, ValueError, "`n` is 256, which does not fit in u8"),
        ({"n": -1}, ValueError, "`n` is -1"),
        ({"v": 1.0}, TypeError, "`v`"),
        ({"v": (1, 2, 3)}, TypeError, "`v`"),
        ({"v": kg.vec3()}, TypeError, "`v`"),
        ({"other": 1}, TypeError, "other"),
    ],
)
def test_a_wrong_argument_is_named(kwargs, error, words):
    with pytest.raises(error, match=words):
        typed[1](**{"out": kg.zeros(1)} | kwargs)


@pytest.mark.parametrize(
    ("dim", "error"),
    [(-1, ValueError), (2**31, ValueError), ((1,) * 5, ValueError), (1.0, TypeError), (slice(2), TypeError)],
)
def test_a_wrong_dim(dim, error):
    with pytest.raises(error, match="dim"):
        typed[dim]


def test_a_zero_dimensional_array_stands_for_its_element():
    @kg.kernel
    def run(k, out):
        i = kg.tid()
        out[i] = (k if i else 1.0) + kg.sqrt(k) * k[()]

    out = kg.zeros(2)
    run[2](kg.full((), 4.0), out)
    assert out.numpy().tolist() == [9, 12]


def test_a_kernel_needs_a_dim():
    with pytest.raises(TypeError, match=r"typed\[dim\]"):
        typed(kg.zeros(1))


def test_an_integer_without_annotation_must_fit_what_it_meets():
    @kg.kernel
    def add(x, n):
        x[0] += n

    wide, narrow = kg.zeros(1, kg.i64), kg.zeros(1, int)
    add[1](wide, 2**40)
    add[1](narrow, -5)
    assert (wide.item(), narrow.item()) == (2**40, -5)
    with pytest.raises(ValueError, match=r"`n` .* does not fit in i32"):
        add[1](narrow, 2**40)


def test_structs_bundles_and_tuples(compilations):
    @kg.kernel
    def run(bundle: Bundle, extra, *more):
        i = kg.tid()
        s = bundle.settings
        bundle.data[i] += s.gain * s.shift + s.count + extra[0] * extra[1].gain + sum(more)

    data = kg.zeros(2, kg.vec2)
    run[2](Bundle(data, Settings(2.0, kg.vec2(1, 2), 3)), (10, Settings(gain=0.5)), 100, 200)
    run[1](Bundle(data, Settings(1.0, kg.vec2(1, 0), 4)), (0, Settings()), 0, 0)
    assert data.numpy().tolist() == [[315, 316], [310, 312]]
    assert len(compilations) == 1


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


class Limits(NamedTuple):
    low: float
    high: float


class Model:
    def __init__(self):
        self.data, self.out = kg.array([1.0, 2.0]), kg.zeros(2)
        self.gain, self.repeats, self.mode, self.bias = 2.0, 1, Mode.ADD, None
        self.weights, self.options, self.limits = [1.0, 10.0], {"name": "plain"}, Limits(-99.0, 99.0)
        self.__offset = kg.vec2(0, 0)

    @kg.func
    def term(self, i):
        return self.gain * self.data[i] * self.weights[i] + self.__offset.y

    @kg.kernel
    def step(self):
        i = kg.tid()
        total = 0.0
        for _ in range(self.repeats):
            total += self.term(i) if self.mode == Mode.ADD else -self.term(i)
        if self.bias is not None and self.options["name"] != "plain":
            total += self.bias[i]
        self.out[i] = kg.clamp(total, self.limits.low, self.limits.high) + 0 * self.data[i]

    def run(self):
        self.step[2]()
        return self.out.numpy().tolist()


def test_floats_and_arrays_are_hidden_arguments_and_the_rest_specializes(compilations):
    model = Model()
    assert model.run() == [2, 40]
    model.gain, model.data, model.weights[1], model.limits = 3.0, kg.array([2.0, 1.0]), 5.0, Limits(0.0, 12.0)
    assert model.run() == [6, 12]
    model = Model()
    assert (model.run(), len(compilations)) == ([2, 40], 1)
    model.repeats = 2
    assert (model.run(), len(compilations)) == ([4, 80], 2)
    model.mode, model.bias = Mode.SUBTRACT, kg.ones(2)
    assert model.run() == [-4, -80]
    model.options["name"] = "biased"
    assert (model.run(), len(compilations)) == ([-3, -79], 4)
    assert (Model().run(), len(compilations)) == ([2, 40], 4)
    del model.gain
    with pytest.raises(kg.CompileError, match="gain"):
        model.run()


def test_a_method_may_extend_its_base():
    class Doubled(Model):
        @kg.func
        def term(self, i):
            return 2 * super().term(i)

    assert (Doubled().run(), Model().run()) == ([4, 80], [2, 40])


def test_one_array_under_two_names_may_become_two_arrays():
    first = second = kg.zeros(1)

    @kg.kernel
    def run():
        first[0] += 1
        second[0] += 10

    run[1]()
    second = kg.zeros(1)
    run[1]()
    assert (first.item(), second.item()) == (12, 10)


def test_functions_and_methods_are_looked_up_at_each_launch():
    @kg.struct
    class Cell:
        value: float

        @kg.func
        def get(self):
            return self.value

    @kg.kernel
    def run(cells, out):
        out[0] = helper(cells[0].get())

    cells, out = kg.full(1, Cell(3.0), Cell), kg.zeros(1)
    helper, other = kg.func(lambda x: x + 1), kg.func(lambda x: x * 10)
    run[1](cells, out)
    assert out.item() == 4
    helper = other
    run[1](cells, out)
    assert out.item() == 30
    Cell.get = kg.func(lambda self: -self.value)
    run[1](cells, out)
    assert out.item() == -30


def test_a_captured_array_decides_float_only_when_no_parameter_does():
    table = kg.zeros(1, kg.f64)

    @kg.kernel
    def run():
        table[0] = float(1) / float(3)

    run[1]()
    assert table.item() == 1 / 3
    table = kg.zeros(1)
    run[1]()
    assert table.item() == np.float32(1 / 3)


@pytest.mark.cpu_only
def test_numpy_data_may_be_captured_or_bundled():
    table, data = np.array([1.0, 2.0]), np.zeros((2, 2))

    @kg.kernel
    def run(bundle):
        bundle.data[kg.tid()].y = table[kg.tid()]

    run[2](Bundle(data))
    table[0] = 5
    run[1](Bundle(data))
    assert data.tolist() == [[0, 5], [0, 2]]


def test_a_kernel_keeps_nothing_alive():
    model = Model()
    model.repeats = 3
    model.run()
    references = weakref.ref(model), weakref.ref(model.data)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_lower_finds_the_rank_of_the_launch():
    @kg.kernel(bounds_check=False)
    def run(x):
        i, j = kg.tid()
        x[i, j] = kg.vec2(1, 2)[j]

    text = run.lower(kg.zeros((2, 2))).mlir
    assert "rank = 2" in text and "kernel.check" not in text
    with pytest.raises(kg.CompileError, match="the launch has 3"):
        run.lower(kg.zeros((2, 2)), dim=(1, 1, 1))


SCRIPT = """\
import sys
import kerngrad as kg

COUNT, GAIN = int(sys.argv[1]), float(sys.argv[2])

@kg.func
def helper(x):
    return x + {}

@kg.kernel
def run(out):
    out[0] = helper(GAIN * COUNT)

out = kg.zeros(1)
run[1](out)
print(out.item(), "xdsl" in sys.modules)
"""


@pytest.mark.cpu_only
def test_a_new_process_uses_the_cache_and_never_runs_stale_code(tmp_path):
    def launch(addend, *args):
        (script := tmp_path / "script.py").write_text(SCRIPT.format(addend))
        environment = os.environ | {"KERNGRAD_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, script, *args], capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    assert launch(1, "2", "3") == "7.0 True"
    assert launch(1, "3", "3") == "10.0 True"
    assert launch(1, "2", "5") == "11.0 False"
    assert launch(4, "2", "5") == "14.0 True"
