"""The kernels that run in place of one with sparse grids. Imported only on a cache miss."""

from typing import cast

from xdsl.dialects.builtin import ModuleOp

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import walk
from kerngrad.language.errors import CompileError
from kerngrad.lowering import pipelines
from kerngrad.passes.configure.aliasing import SetAliasing
from kerngrad.passes.instrument.inspector import InspectWrites
from kerngrad.passes.sparse.lower import LowerGrids
from kerngrad.spatial.sparse.launching import Arrangement


def lowered(source: ModuleOp, arrangement: Arrangement, mode: str) -> tuple[ModuleOp, bool]:
    """The kernel for a mode of `lower-grids`, or for "rehearse", which is "grow" without printing.

    With it comes whether it can do its job: no kernel can "inspect" writes that depend on other writes.
    """
    forms, grids, over, groups = arrangement
    module = source.clone()
    pipelines.run([SetAliasing(groups or ())], module)
    # Each of these must see the threads and the indices that a dense array would have.
    pipelines.run("expand-random,insert-bounds-checks,widen-products,raise-updates,order-atomics", module)
    pipelines.run("simplify,demote-atomics", module)
    foreseeable = True
    if mode == "inspect":
        module, foreseeable = _isolated(module, tuple(n for n, grid in enumerate(grids) if grid >= 0))
    elif mode == "rehearse":
        pipelines.run("drop-prints", module)
    pipelines.run([LowerGrids(forms, grids, over, "grow" if mode == "rehearse" else mode)], module)
    if mode == "inspect" and not foreseeable:
        # It does not matter, if the kernel writes only the cells that its threads stand on.
        foreseeable = not any(type(op) is k.AtomicOp for op in walk(_func(module).block))
    return module, foreseeable


def _isolated(module: ModuleOp, arrays: tuple[int, ...]) -> tuple[ModuleOp, bool]:
    for checks in ("asserts", "none"):
        attempt = module.clone()
        try:
            pipelines.run([InspectWrites(arrays, "stores", checks)], attempt)
        except CompileError:
            continue
        pipelines.run("simplify,insert-bounds-checks", attempt)
        return attempt, True
    pipelines.run("simplify", attempt)
    return attempt, False


def _func(module: ModuleOp) -> k.FuncOp:
    return cast(k.FuncOp, module.ops.first)
