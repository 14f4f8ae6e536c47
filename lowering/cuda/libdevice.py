"""Mathematical functions on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Op, Value, string_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.interfaces import (
    SCALAR_CUDA,
    Stage,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass, formula, rewrite
from kerngrad.dialects.types import f32

_FUNCTIONS: list[type[Op]] = [*k.UnaryFunctionOp.__subclasses__(), *k.BinaryFunctionOp.__subclasses__()]


def _callee(op: type[Op], single: bool) -> str:
    """libdevice's name for the function of an op. Ours have the names of C's, to which it adds a prefix."""
    return f"__nv_{op.name.removeprefix('kernel.')}{'f' * single}"


CALLEES = frozenset(_callee(op, single) for op in _FUNCTIONS for single in (False, True))
"""The part of libdevice that kernels use. Some of the rest needs instructions that not every GPU has."""


def _sech_squared(x: Expr) -> Expr:
    """The slope of tanh by way of cosh, since libdevice has no such function."""
    sech = 1.0 / x.apply(k.CoshOp)
    return sech * sech


@dataclass(frozen=True)
class MathToLibdevice(KernelPass):
    """Replace sin, exp, pow and the like by calls of NVIDIA's libdevice.

    It takes scalar code. What one exact instruction computes, such as a square root, stays as it is.

        %y = kernel.sin %x : f32    ->    %y = machine.function %x {callee = "__nv_sinf"} : f32
    """

    name = "math-to-libdevice"
    STAGES: ClassVar[Stages] = SCALAR_CUDA

    def run(self, func: k.FuncOp) -> None:
        rewrite(func, {k.SechSquaredOp: formula(_sech_squared)})
        rewrite(func, dict.fromkeys(_FUNCTIONS, self._call))
        self.advance(func, Stage.CUDA_THREAD)

    def _call(self, b: Builder, op: Op) -> Sequence[Value]:
        callee = string_attr(_callee(type(op), single=op.output.type is f32))
        return b.make(machine.FunctionOp, op.inputs, [op.output.type], {"callee": callee})
