"""Arrays, structs and kernels pickle, and what an earlier release stored still loads."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kerngrad as kg
from kerngrad import storage


@kg.struct
class Body:
    position: kg.vec2
    mass: float
    number: kg.i16


@kg.func
def energy(v: float) -> float:
    return v**3


@kg.kernel(precision=kg.f64)
def weigh(bodies: kg.Array[Body]):
    bodies[kg.tid()].mass *= 2


class Counter:
    def __init__(self):
        self.count = kg.zeros(1)

    @kg.kernel
    def step(self):
        self.count[0] += 1


def again(value):
    return pickle.loads(pickle.dumps(value))


def sample():
    """What `samples/format_1.pickle` holds."""
    weights = kg.array([[1.5, -0.0], [np.inf, 4.0]], kg.vec2d, requires_grad=True, layout="soa")
    weights.grad = [[1, 2], [3, 4]]
    bodies = kg.full(2, Body((1, 2), 0.1, -3), Body.astype(kg.f64))
    arrays = [weights, bodies, kg.array(True), kg.zeros((0, 2), kg.mat33), kg.arange(6)[::-2]]
    x = kg.ones(1, requires_grad=True)
    x.grad = 1.0
    (optimizer := kg.optim.SGD([x], 0.25, momentum=0.5)).step()
    return arrays, [Body((5, 6), 7, 8), kg.quat(1, 2, 3, 4), kg.vector(5, kg.u8), Body], x, optimizer


def check(arrays, values, x, optimizer):
    optimizer.step()
    assert x.item() == 1 - 0.25 - 0.25 * 1.5
    weights, bodies, flag, nothing, backward = arrays
    assert weights.dtype is kg.vec2d and weights.requires_grad and weights.x.views[0].strides == (8,)
    assert weights.numpy().tobytes() == np.array([[1.5, -0.0], [np.inf, 4.0]]).tobytes()
    assert weights.grad.numpy().tolist() == [[1, 2], [3, 4]]
    assert bodies.dtype is Body.astype(kg.f64) and bodies.grad is None
    assert [bodies[name].numpy().tolist() for name in ("position", "mass", "number")] == [
        [[1, 2]] * 2,
        [0.1] * 2,
        [-3] * 2,
    ]
    assert (flag.item(), nothing.shape, nothing.dtype) == (True, (0, 2), kg.mat33)
    assert backward.numpy().tolist() == [5, 3, 1]
    assert values == [Body((5, 6), 7, 8), kg.quat(1, 2, 3, 4), kg.vector(5, kg.u8), Body]


def test_arrays_and_values_come_back_whole(device):
    check(*(loaded := again(sample())))
    assert {array.device for array in loaded[0]} == {device}


def test_the_saved_sample_of_format_1_loads():
    check(*pickle.loads((Path(__file__).parents[1] / "samples" / "format_1.pickle").read_bytes()))


def test_what_cannot_be_loaded_as_it_was():
    with pytest.raises(TypeError, match="an optimizer of a view"):
        again(kg.optim.SGD(kg.ones(3)[:2], 0.1))
    stored = storage.describe_array(kg.full(2, Body(mass=1), Body))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        storage.load_array(2, stored)
    with pytest.warns(RuntimeWarning, match="cuda:99 is loaded on the CPU"):
        assert storage.load_array(1, stored | {"device": "cuda:99"}).mass.numpy().tolist() == [1, 1]
    del stored["values"][("number",)]
    with pytest.raises(ValueError, match=r"struct Body has changed .* mass: float32"):
        storage.load_array(1, stored)


@pytest.mark.parametrize("value", [weigh, energy, Counter.step, kg.sin, kg.normalize, kg.svd], ids=repr)
def test_what_can_be_imported_comes_back_as_itself(value):
    assert again(value) is value


def test_bound_kernels_and_gradients():
    counter, step = again((counter := Counter(), counter.step))
    step[3]()
    assert counter.count.item() == 3
    assert [again(kg.grad(f))(0.0) for f in (energy, kg.sin)] == [0, 1]


SCRIPT = """
from __future__ import annotations

import multiprocessing, os, pickle, subprocess, sys
import cloudpickle
import kerngrad as kg

Real = kg.f64

@kg.struct
class Spring:
    k: Real

    @kg.func
    def stiffer(self) -> Spring:
        return Spring(2 * self.k)

@kg.func
def rounded(v: Real):
    return kg.round(v)

@rounded.defjvp
def _(v, dv):
    return dv * rounded(v)

offset = kg.array([10.0])

@kg.kernel
def stretch(springs: kg.Array[Spring], y: kg.Array[Real]):
    i = kg.tid()
    y[i] = rounded(springs[i].stiffer().k) + offset[0]

def work(kernel, springs):
    with kg.Tape(loss=(y := kg.zeros(1, kg.f64))):
        kernel[1](springs, y)
    try:
        kernel[2](springs, y)
    except kg.BoundsError as error:
        return y, springs, "y[i] = rounded(" in str(error)

def show(y, springs, has_source):
    print(y.item(), springs.grad.k.item(), springs.dtype == Spring, has_source)

if __name__ == "__main__":
    job = stretch, kg.array([Spring(1.6)], Spring, requires_grad=True)
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            show(*pool.apply(work, job))
    os.remove(__file__)  # as on another machine
    worker = "import sys, cloudpickle as c; f, a = c.load(sys.stdin.buffer); c.dump(f(*a), sys.stdout.buffer)"
    done = subprocess.run([sys.executable, "-c", worker], input=cloudpickle.dumps((work, job)), stdout=-1)
    show(*pickle.loads(done.stdout))
"""


@pytest.mark.cpu_only
def test_what_a_script_defines_runs_in_other_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.splitlines() == ["13.0 6.0 True True"] * 3, done.stderr
