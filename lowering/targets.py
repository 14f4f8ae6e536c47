"""From IR at any level to a target's text, by running whatever lowering remains."""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.interfaces import (
    MAPPED,
    Stage,
)
from kerngrad.dialects.locations import frames
from kerngrad.language.errors import CompileError
from kerngrad.lowering import pipelines
from kerngrad.lowering.llvm.emit import emit

Runner = Callable[[Sequence[ModulePass], ModuleOp], None]

DEFAULT_ARCHITECTURE = "sm_90"

_NEXT_PASS = {
    Stage.THREAD: "promote-arrays",
    **dict.fromkeys([Stage.ADDRESSED, Stage.CPU_THREAD, Stage.CUDA_THREAD], "legalize-arithmetic"),
    Stage.SIMD: "lower-arrays",
    **dict.fromkeys(MAPPED, "lift-functions"),
}
"""Where lowering resumes from each stage. A pass that has run already and comes again changes nothing."""


def to_llvm(module: ModuleOp, run: Runner = pipelines.run) -> str:
    """LLVM IR for the CPU, or for CUDA if the module is already on its way there."""
    _lower(module, "cuda" if "cuda" in _targets(module) else "cpu", run)
    return emit(module)


def to_ptx(module: ModuleOp, run: Runner = pipelines.run) -> str:
    """PTX for `DEFAULT_ARCHITECTURE`, from a module that is not committed to the CPU."""
    from kerngrad.lowering.cuda.codegen import emit_ptx

    if "cpu" in _targets(module):
        where = frames(next(iter(module.ops)).location)
        raise CompileError("this IR has been lowered for the CPU, so it cannot become PTX", where)
    _lower(module, "cuda", run)
    return emit_ptx(emit(module), DEFAULT_ARCHITECTURE)


def _targets(module: ModuleOp) -> set[str]:
    """The targets that the module's functions are already committed to."""
    found = set[str]()
    for op in module.ops:
        if isinstance(op, k.FuncOp):
            found.update(filter(None, [op.stage.target]))
        elif "kernel.name" in op.attributes:
            found.add("cuda" if "nvvm.kernel" in op.attributes else "cpu")
    return found


def _lower(module: ModuleOp, target: str, run: Runner) -> None:
    """Run the passes that remain on the way to the llvm dialect for `target`."""
    passes = pipelines.parse_pipeline(f"flatten,inline,expand-random,expand-gradients,finish,{target}")
    names = [each.name for each in passes]
    if starts := [names.index(_NEXT_PASS[op.stage]) for op in module.ops if isinstance(op, k.FuncOp)]:
        run(passes[max(starts) :], module)
