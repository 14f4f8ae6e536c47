"""What one gradient of each workload costs on the simulated GPU, beside Warp's. These are counts, not times.

    python tests/gpusim benchmarks/gpu_proxies.py [WORKLOAD ...]

Both sides' PTX runs in the same interpreter, at the workloads' small size, and their gradients must
agree. Registers and spills are the largest that ptxas reports for sm_90 among the kernels that ran.
"""

import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gpusim
import numpy as np
import warp as wp
import with_kerngrad
import with_warp
import workloads
from cuda.pathfinder import find_nvidia_binary_utility
from gpusim import ptx
from warp._src import context
from warp._src.types import array_t
from worker import snapshot

import kerngrad as kg
from kerngrad.runtime.cuda.executable import CudaExecutable

BLOCK = 256


@functools.cache
def resources(text, entry):
    """The registers and the bytes spilled."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(text)
        command = [find_nvidia_binary_utility("ptxas"), "-v", "-arch=sm_90", f"--entry={entry}", "k.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) registers", report)[1]), sum(
        map(int, re.findall(r"(\d+) bytes spill", report))
    )


def summary(counts, kernels):
    registers, spills = map(max, zip(*(resources(*kernel) for kernel in kernels), strict=True))
    return registers, spills, sum(c.instructions for c in counts), sum(c.atomics for c in counts)


def count_kerngrad(name, inputs):
    kg.set_device("cuda")
    with mock.patch.object(with_kerngrad, "replayed", lambda passes: passes):
        _, gradient = getattr(with_kerngrad, name)(inputs)
    gradient()
    gpusim.driver().launches.clear()
    with mock.patch.object(CudaExecutable, "run", autospec=True, side_effect=CudaExecutable.run) as run:
        result = gradient()
    kernels = {(call.args[0].code.image.decode(), "kernel") for call in run.call_args_list}
    return summary([gpusim.driver().counts], kernels), snapshot(result)


class WarpOnInterpreter:
    """Stands in for Warp's CPU launch: it runs the kernel's PTX on copies of the arrays, and copies back."""

    def __init__(self):
        self.memory, self.modules, self.counts, self.kernels = ptx.Memory(), {}, [], set()

    def __call__(self, kernel, hooks, params, adjoint):
        name = f"{kernel.get_mangled_name()}_cuda_kernel_{'backward' if adjoint else 'forward'}"
        if name not in self.modules:
            with tempfile.TemporaryDirectory() as folder:
                (path,) = wp.compile_aot_module(kernel.module, arch=90, module_dir=folder, use_ptx=True)
                text = Path(path).read_text().rstrip("\0")
            module = ptx.Module(text, self.memory)
            self.modules.update({entry: (module, text) for entry in module.entries})
        module, text = self.modules[name]
        copies = {}
        arguments = [bytes(self.on_device(p, copies) if isinstance(p, array_t) else p) for p in params]
        grid = (-(-params[0].size // BLOCK), 1, 1)
        self.counts.append(module.entries[name].launch(grid, (BLOCK, 1, 1), arguments))
        self.kernels.add((text, name))
        for (host, nbytes), address in copies.items():
            ctypes.memmove(host, self.memory.view(address, nbytes).ctypes.data, nbytes)
            self.memory.free(address)

    def on_device(self, array, copies):
        moved, nbytes = array_t.from_buffer_copy(array), array.shape[0] * array.strides[0]
        for field in ("data", "grad"):
            if host := getattr(array, field):
                if (host, nbytes) not in copies:
                    copies[host, nbytes] = address = self.memory.allocate(nbytes)
                    ctypes.memmove(self.memory.view(address, nbytes).ctypes.data, host, nbytes)
                setattr(moved, field, copies[host, nbytes])
        return moved


def count_warp(name, inputs):
    interpreter = WarpOnInterpreter()
    with (
        mock.patch.object(context, "invoke", interpreter),
        mock.patch.object(with_warp, "captured", lambda f: f),
    ):
        result = getattr(with_warp, name)(inputs)[1]()
    return summary(interpreter.counts, interpreter.kernels), snapshot(result)


def main(names):
    print("| Workload | Registers | Bytes spilled | Instructions | Atomics |\n|---|---|---|---|---|")
    for name in names or [n for n in vars(with_kerngrad) if hasattr(getattr(workloads, n, None), "wrt")]:
        inputs = getattr(workloads, name).inputs("small")
        (ours, result), (theirs, expected) = count_kerngrad(name, inputs), count_warp(name, inputs)
        for key, value in expected.items():
            np.testing.assert_allclose(result[key], value, atol=2e-3 * np.abs(value).max(), err_msg=key)
        print(f"| `{name}` |", *(f"{a:,} / {b:,} |" for a, b in zip(ours, theirs, strict=True)), flush=True)
    print("\nEach cell is kerngrad / Warp.")


if __name__ == "__main__":
    if not gpusim.active():
        sys.exit("Run it on the simulator: python tests/gpusim benchmarks/gpu_proxies.py")
    main(sys.argv[1:])
