"""The CPU needs nothing of CUDA, and asking for what is missing says how to get it."""

import pytest
from test_cuda import REFUSAL, python

pytestmark = pytest.mark.cpu_only


def test_using_the_cpu_never_touches_cuda(tmp_path):
    code = """
    import sys

    @kg.kernel
    def sines(x, loss):
        loss[()] += kg.sin(x[kg.tid()])

    x, loss = kg.array([1.0], requires_grad=True), kg.zeros(())
    with kg.Tape(loss=loss):
        sines[1](x, loss)
    kg.synchronize()
    print([name for name in sys.modules if name.startswith(("cuda", "kerngrad.runtime.cuda"))])
    """
    assert python(code, tmp_path).stdout == "[]\n"


def test_without_the_extra(tmp_path):
    hide = "import sys; sys.modules['cuda.bindings'] = None; print(kg.devices())"
    out = python(hide + REFUSAL, tmp_path).stdout
    assert "['cpu']" in out and "kerngrad[cuda]" in out


def test_without_a_driver(tmp_path):
    hide = """
from cuda.bindings import driver
def missing():
    raise RuntimeError("libcuda.so.1 not found")
driver.cuDriverGetVersion = missing
print(kg.devices())
"""
    out = python(hide + REFUSAL, tmp_path).stdout
    assert "['cpu']" in out and "no NVIDIA driver" in out
