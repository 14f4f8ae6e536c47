"""From LLVM text to machine code for a CPU."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from kerngrad.lowering.cpu.math import symbols
from kerngrad.lowering.llvm import loading

_LIBM = (
    "sin cos tan asin acos atan atan2 sinh cosh tanh exp expm1 exp2 log log1p log2 log10 pow cbrt erf fmod"
)
_VECTOR = "masked.load masked.store" + "".join(
    f" vector.reduce.{name}" for name in ("or", "and", "add", "smax", "umax")
)
_CALLEES = loading.INTRINSICS.union(
    (name + suffix for name in _LIBM.split() for suffix in ("", "f")),
    (f"llvm.{name}" for name in _VECTOR.split()),
    ["sched_yield"],
)
_PASSES = "sroa", "simplify_cfg", "instruction_combine", "simplify_cfg"
"""What kerngrad's own passes leave for LLVM's. Its `O2` takes far longer, and gives no faster code."""


def libraries(llvm_text: str, fma: bool = True) -> list[str]:
    """The LLVM text of each function of the math library that a module calls, and must be linked with."""
    if not (needed := _library_symbols(llvm_text)):
        return []
    from kerngrad.lowering.cpu import library

    return [library.source(symbol, fma) for symbol in needed]


def _library_symbols(llvm_text: str) -> list[symbols.Symbol]:
    return list(filter(None, map(symbols.parse, re.findall(r"\ndeclare [^@]*@([\w.]+)", "\n" + llvm_text))))


def optimize(llvm_text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The module, checked and optimized for `machine`."""
    module = loading.load(llvm_text, machine, _CALLEES.union(map(str, _library_symbols(llvm_text))), "a CPU")
    loading.optimize(module, machine, _PASSES)
    return module


@contextmanager
def _constants_in_place() -> Iterator[None]:
    """Keep the code generator from hoisting a polynomial's constants out of loops.

    They do not all fit in registers, and it would shuffle them around in every trip. The option is the
    whole process's, so it is put back for other users of llvmlite.
    """
    llvm.set_option("kerngrad", "-disable-machine-licm=true")
    try:
        yield
    finally:
        llvm.set_option("kerngrad", "-disable-machine-licm=false")


def emit_object(llvm_text: str, machine: llvm.TargetMachine) -> bytes:
    """Optimize LLVM text, and compile it to an object file."""
    with optimize(llvm_text, machine) as module, _constants_in_place():
        return bytes(machine.emit_object(module))


def emit_assembly(llvm_text: str, machine: llvm.TargetMachine) -> str:
    """Optimize LLVM text, and compile it to assembly."""
    with optimize(llvm_text, machine) as module, _constants_in_place():
        return str(machine.emit_assembly(module))
