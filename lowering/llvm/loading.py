"""Parsing and optimizing LLVM text. What a target lacks is refused here, as LLVM would end the process."""

import re
from collections.abc import Collection, Sequence

import llvmlite.binding as llvm

from kerngrad.language.errors import CompileError

INTRINSICS = frozenset(
    f"llvm.{name}"
    for names in (
        "fabs copysign sqrt floor ceil trunc rint fma fptosi.sat fptoui.sat",
        "abs smin smax umin umax ctlz cttz ctpop fshl fshr",
    )
    for name in names.split()
)
"""The intrinsics that every target has."""

_TYPE_SUFFIXES = re.compile(r"(\.(v\d+)?[fip]\d+)+$")


def load(text: str, machine: llvm.TargetMachine, callees: Collection[str], target: str) -> llvm.ModuleRef:
    """Parse and verify a module for `machine`. It may call only its own functions and `callees`."""
    try:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM does not accept the code: {str(error).strip()}") from None
    for name in declared(module):
        if name not in callees and _TYPE_SUFFIXES.sub("", name) not in callees:
            raise CompileError(f"the code calls {name}, which is not available on {target}")
    return module


def declared(module: llvm.ModuleRef) -> list[str]:
    """The functions that a module uses but does not define."""
    return [function.name for function in module.functions if function.is_declaration]


def optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, passes: Sequence[str] = ()) -> None:
    """Optimize a module in place by `passes`, as llvmlite names them, or else by `O3`.

    LLVM's vectorizers and unrolling are off. A pass builder and its pass manager serve only one run.
    """
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    manager = llvm.create_new_module_pass_manager() if passes else builder.getModulePassManager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)
    # llvmlite's own close() finds the wrong base class's method, and would leak 100 kB.
    llvm.NewPassManager._dispose(manager)
    manager.detach()
