"""From LLVM text to a target's code. LLVM cannot be interrupted, so a large module gets its own process."""

import threading
from functools import partial

from kerngrad.protocol.code import Target
from kerngrad.runtime import servers
from kerngrad.runtime.cpu import jit

LARGE = 400_000
"""The length of a module, in characters, that takes LLVM about a second to compile."""


def cpu_of(target: Target) -> jit.HostCpu:
    """The processor that a CPU target names."""
    return jit.HostCpu(*target.architecture.split(" "))


def generate(text: str, target: Target) -> bytes:
    """Compile LLVM text to an object file, or to PTX."""
    if len(text) > LARGE and threading.current_thread() is threading.main_thread():
        # If anything goes wrong there, it is done here after all, which raises the real error.
        return servers.call_interruptibly(_generate, text, target) or _generate(text, target)
    return _generate(text, target)


def _generate(text: str, target: Target) -> bytes:
    if target.kind == "cpu":
        from kerngrad.lowering.cpu.codegen import emit_object

        with jit.lock, jit.generating:
            return emit_object(text, partial(jit.machine, cpu_of(target)))
    from kerngrad.lowering.cuda.codegen import emit_ptx

    return emit_ptx(text, target.architecture).encode()
