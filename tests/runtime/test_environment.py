"""The calling thread does not matter: neither its floating-point environment, nor the size of its stack."""

import os
import subprocess
import sys
import textwrap

import llvmlite.binding as llvm
import pytest

from kerngrad.runtime.cpu import jit, pool

pytestmark = pytest.mark.cpu_only


def run(folder, script, limit):
    """In a process of its own, with a `limit` on its stack in kB, and with an empty code cache."""
    (folder / "script.py").write_text(textwrap.dedent(script))
    command = ["sh", "-c", f'ulimit -s {limit}; exec "$0" script.py', sys.executable]
    environment = {**os.environ, "KERNGRAD_CACHE_DIR": str(folder / "cache")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr[-3000:]


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the fields of glibc's fenv_t")
def test_kernels_constants_scalars_and_gradients_ignore_the_callers_environment(tmp_path):
    script = """
        import contextlib, ctypes, platform
        import numpy as np
        import kerngrad as kg

        libm, x86 = ctypes.CDLL("libm.so.6"), platform.machine() == "x86_64"
        WORD, FLAGS = (7, 0x3F) if x86 else (0, 0)  # where fenv_t has MXCSR or FPCR
        UPWARD, FLUSH = (0x4000, 0x8040) if x86 else (1 << 22, 1 << 24)

        def controls():
            libm.fegetenv(environment := (ctypes.c_uint32 * 8)())
            return environment[WORD] & ~FLAGS

        @contextlib.contextmanager
        def changed(bits, traps=0):
            libm.fegetenv(before := (ctypes.c_uint32 * 8)())
            libm.fegetenv(environment := (ctypes.c_uint32 * 8)())
            environment[WORD] |= bits
            libm.fesetenv(environment)
            libm.feenableexcept(traps)
            ours = controls()
            yield
            assert controls() == ours
            libm.fesetenv(before)

        @kg.kernel
        def compute(a, b, at, small: float, out, sums):
            i = kg.tid()
            out[i] = kg.vec4(a[i] / b[i], small, kg.f32(5.0) / kg.f32(6.0), kg.f32(1e-30) * kg.f32(1e-10))
            sums[at[i]] += small

        @kg.kernel
        def scale(x, factor: float, loss):
            loss[()] += factor * x[kg.tid()]

        f32, n = np.float32, 1 << 17
        a, b = np.random.RandomState(0).uniform(1, 2, (2, n)).astype(f32)
        b[0], small = 0, 7 * 2.0**-149 + 2.0**-160
        with np.errstate(all="ignore"):
            rows = np.broadcast_arrays(a / b, f32(small), f32(5) / f32(6), f32(1e-30) * f32(1e-10))
        a, b, at = kg.array(a), kg.array(b), kg.array(np.arange(n) % 64, int)
        kg.set_num_threads(3)
        # Compiling and the pool's start come first, and the pool's threads must not keep what they found.
        for bits, traps in (UPWARD | FLUSH, 0), (0, 0), (UPWARD, 0), (FLUSH, 0), (0, 0x0D if x86 else 0):
            out, sums = kg.zeros(n, kg.vec4), kg.zeros(64)
            x, loss = kg.ones(4, requires_grad=True), kg.zeros(())
            with changed(bits, traps):
                compute[n](a, b, at, small, out, sums)
                filled = kg.full(1, small)
                for _ in range(2):
                    with kg.Tape(loss=loss, clear_gradients=False):
                        scale[4](x, small, loss)
            np.testing.assert_array_equal(out.numpy(), np.stack(rows, 1))
            np.testing.assert_array_equal(sums.numpy(), f32(7 * 2.0**-149 * n / 64))
            np.testing.assert_array_equal(filled.numpy(), f32(small))
            np.testing.assert_array_equal(x.grad.numpy(), f32(14 * 2.0**-149))
        print("done")
    """
    run(tmp_path, script, 8192)


def test_small_stacks_compile_and_launch(tmp_path):
    nest = "".join(f"{'    ' * depth}if v > {-depth}.0:\n" for depth in range(1, 60))
    (tmp_path / "nested.py").write_text(f"def deep(v):\n{nest}{'    ' * 60}return 2.0 * v\n    return v\n")
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import kerngrad as kg
        import nested

        deep, own = kg.func(nested.deep), threading.local()

        @kg.kernel
        def double(x):
            x[kg.tid()] = own.factor * deep(x[kg.tid()])

        @kg.kernel
        def iterate(x, trips: int, loss):
            u = v = x[kg.tid()]
            for _ in range(trips):
                u = u * u
            for _ in range(trips):
                v = v * v
            loss[()] += u + v

        def work():
            own.factor = 3.0  # which only this thread can read
            double[4](y := kg.ones(4))
            assert (y.numpy() == 6).all()
            x, loss = kg.ones(1 << 14, requires_grad=True), kg.zeros(())
            with kg.Tape(loss=loss):
                iterate[len(x)](x, 20, loss)  # Its adjoint keeps hundreds of kB of checkpoints.
            assert (x.grad.numpy() == 2**21).all()
            assert kg.gradcheck(kg.exp, inputs=[kg.ones(2, requires_grad=True)])  # on copies in f64
            try:
                double[5](y)
            except kg.BoundsError:
                return True

        kg.set_num_threads(2)
        threading.stack_size(64 << 10)
        assert ThreadPoolExecutor().submit(work).result() and work()
        assert threading.stack_size() == 64 << 10
        print("done")
    """
    run(tmp_path, script, 192)


@pytest.mark.parametrize(
    ("triple", "sets"),
    [
        ("x86_64-unknown-linux-gnu", "ldmxcsr"),
        ("aarch64-unknown-linux-gnu", "msr\tfpcr"),
        ("arm64-apple-darwin", "msr\tfpcr"),
    ],
)
def test_the_pool_compiles_for_each_processor(triple, sets):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = jit.link(pool.modules(triple), triple)
    assert sets in llvm.Target.from_triple(triple).create_target_machine().emit_assembly(module).lower()
