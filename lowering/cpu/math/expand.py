"""The pass that replaces each mathematical function by code for the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import ClassVar

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, walk
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.interfaces import (
    SCALAR_CPU,
    Stage,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, formula, rewrite
from kerngrad.dialects.types import info
from kerngrad.lowering.cpu.math import (
    error_function,
    exponential,
    hyperbolic,
    inverse_trigonometric,
    logarithmic,
    power,
    remainder,
    trigonometric,
)
from kerngrad.lowering.cpu.math.floats import libm

_FUNCTIONS: dict[type[Op], Callable[..., Expr]] = {
    k.SinOp: trigonometric.sin,
    k.CosOp: trigonometric.cos,
    k.TanOp: trigonometric.tan,
    k.AsinOp: inverse_trigonometric.asin,
    k.AcosOp: inverse_trigonometric.acos,
    k.AtanOp: inverse_trigonometric.atan,
    k.Atan2Op: inverse_trigonometric.atan2,
    k.SinhOp: hyperbolic.sinh,
    k.CoshOp: hyperbolic.cosh,
    k.TanhOp: hyperbolic.tanh,
    k.SechSquaredOp: hyperbolic.sech_squared,
    k.ExpOp: exponential.exp,
    k.Expm1Op: exponential.expm1,
    k.Exp2Op: exponential.exp2,
    k.LogOp: logarithmic.log,
    k.Log1pOp: logarithmic.log1p,
    k.Log2Op: logarithmic.log2,
    k.Log10Op: logarithmic.log10,
    k.PowOp: power.pow,
    k.CbrtOp: power.cbrt,
    k.ErfOp: error_function.erf,
    k.FmodOp: remainder.fmod,
}

_NEED_FMA = {*product((k.SinOp, k.CosOp, k.TanOp, k.FmodOp), (32, 64)), (k.PowOp, 64)}
"""The functions and widths that rely on an unrounded product. For others, fusing only trims the error."""


@dataclass(frozen=True)
class ExpandMath(KernelPass):
    """Replace sin, exp, pow and the like by polynomials.

    It takes scalar ops and gives plain arithmetic, selects and bit work, which `vectorize` widens like any
    other code. The only branches lead to the far tail of `sech_squared`, and to libm, for huge arguments of
    sin, cos and tan and huge quotients in fmod. With `fma=false` no `kernel.fma` is left, and the
    functions that need one call libm instead.

        %y = kernel.exp %x : f32    ->    %n = kernel.fma %clamped, %log2_e, %shift : f32
                                          ...
                                          %y = kernel.mul %polynomial, %power_of_two : f32
    """

    name = "expand-math"
    STAGES: ClassVar[Stages] = SCALAR_CPU

    fma: bool = True

    def run(self, func: k.FuncOp) -> None:
        if any(type(op) in _FUNCTIONS for op in walk(func.block)):
            rewrite(func, {op: formula(partial(self._expand, op)) for op in _FUNCTIONS})
        if not self.fma:
            rewrite(func, {k.FmaOp: formula(lambda x, y, addend: x * y + addend)})
        self.advance(func, Stage.CPU_THREAD)

    def _expand(self, op: type[Op], x: Expr, *others: Expr) -> Expr:
        if not self.fma and (op, info(x.type).bits) in _NEED_FMA:
            return libm(op.name.removeprefix("kernel."), x, *others)
        return _FUNCTIONS[op](x, *others)
