"""From LLVM text to a target's code. LLVM cannot be interrupted, so a large module gets its own process."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import NamedTemporaryFile

from kerngrad.protocol.code import Target
from kerngrad.runtime.cpu import jit

LARGE = 400_000
"""The length of a module, in characters, that takes LLVM about a second to compile."""


def cpu_of(target: Target) -> jit.HostCpu:
    """The processor that a CPU target names."""
    return jit.HostCpu(*target.architecture.split(" "))


def generate(text: str, target: Target) -> bytes:
    """Compile LLVM text to an object file, or to PTX."""
    interruptible = threading.current_thread() is threading.main_thread()
    if len(text) > LARGE and interruptible and sys.executable and not hasattr(sys, "frozen"):
        # If anything goes wrong there, it is done here after all, which raises the real error.
        with contextlib.suppress(OSError, subprocess.CalledProcessError), NamedTemporaryFile() as result:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, result.name],
                input=pickle.dumps((text, target)),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                capture_output=True,
                check=True,
            )
            return result.read()
    return _generate(text, target)


def _generate(text: str, target: Target) -> bytes:
    if target.kind == "cpu":
        from kerngrad.lowering.cpu.codegen import emit_object

        return emit_object(text, jit.machine(cpu_of(target)))
    from kerngrad.lowering.cuda.codegen import emit_ptx

    return emit_ptx(text, target.architecture).encode()


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(_generate(*pickle.load(sys.stdin.buffer)))
