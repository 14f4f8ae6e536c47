"""The stack memory that a lowered kernel declares."""

from typing import cast

from xdsl.dialects import llvm
from xdsl.dialects.builtin import IntegerAttr, ModuleOp

from kerngrad.dialects.types import info


def frame_bytes(module: ModuleOp) -> int:
    """The bytes of the allocas in a module of the llvm dialect. What LLVM will spill is not counted."""
    total = 0
    entries = [func.body.first_block for func in module.ops if type(func) is llvm.FuncOp]
    for op in (op for entry in entries if entry for op in entry.ops):  # `convert-to-llvm` puts them there.
        if type(op) is llvm.AllocaOp:
            count = cast(IntegerAttr, cast(llvm.ConstantOp, op.size.owner).value).value.data
            total += count * info(op.elem_type).size * max(info(op.elem_type).lanes, 1)
    return total
