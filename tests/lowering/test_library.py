"""A kernel with many uses of mathematical functions calls one copy of each, which gives the same bits."""

from functools import partial

import numpy as np
import pytest

import kerngrad as kg
from kerngrad.lowering.cpu.codegen import emit_assembly
from kerngrad.runtime.cpu import jit


@kg.func
def power(x):
    return kg.pow(x, x)


@kg.func
def remainder(x):
    return x % 1.5


FUNCTIONS = (kg.sin, kg.tan, kg.exp, kg.tanh, power, remainder)


@pytest.mark.parametrize(("dtype", "threads"), [(np.float32, 70), (np.float64, 70), (np.float64, 7)])
def test_calls_give_the_bits_of_code_in_place(dtype, threads, rng):
    @kg.kernel
    def many(x, out):
        i = kg.tid()
        if i % 5 != 3:
            for n in kg.static(range(len(FUNCTIONS))):
                for j in kg.static(range(3)):
                    out[n, i, j] = FUNCTIONS[n](x[i, j])

    def alone(function):
        @kg.kernel
        def one(x, out):
            out[kg.tid()] = function(x[kg.tid()])

        out = kg.zeros_like(x)
        one[x.shape](x, out)
        return out.numpy()

    values = rng.randn(threads, 3) * 10.0 ** rng.randint(-3, 20, (threads, 3))
    values[:2] = [0.0, -0.0, np.inf], [np.nan, 1e-40, -np.inf]
    values[[2, 4, 5]] = (
        [-103.5, -95.0, -87.5],
        [-744.0, -720.0, 709.7],
        [88.7, 88.8, -104.0],
    )  # the ends of exp
    x, out = kg.array(values.astype(dtype)), kg.array(np.zeros((len(FUNCTIONS), threads, 3), dtype))
    many[threads](x, out)
    runs = np.arange(threads) % 5 != 3
    np.testing.assert_array_equal(out.numpy()[:, runs], [alone(each)[runs] for each in FUNCTIONS])
    assert not out.numpy()[:, ~runs].any()
    text = many.lower(x, out).llvm
    assert sum("call" in line and ("tanh.v" in line or "@tanh" in line) for line in text.splitlines()) == 3


def test_vector_code_is_the_same_after_long_scalar_code():
    vector = (
        "define <16 x float> @f(<16 x float> %x, <16 x float> %y) {\n  %less = fcmp olt <16 x float> %x, %y\n"
        "  br label %next\nnext:\n"
        "  %z = select <16 x i1> %less, <16 x float> %y, <16 x float> zeroinitializer\n"
        "  ret <16 x float> %z\n}\n"
    )
    scalar = "define float @g(float %x) {\n  ret float %x\n}\n" + "; padding\n" * 5000
    before = emit_assembly(vector, machines := partial(jit.machine, jit.host()))
    emit_assembly(scalar, machines)
    assert emit_assembly(vector, machines) == before and machines(True) is not machines(False)
