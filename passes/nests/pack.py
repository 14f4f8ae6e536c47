"""Packing: the compiler's half, which gives an operand the layout that suits the lanes."""

from dataclasses import dataclass
from math import prod

from kerngrad.dialects import kernel as k
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.dialects.types import array_type, info
from kerngrad.passes.configure.positions import arrays_at


@dataclass(frozen=True)
class PackOperands(ThreadPass):
    """Take each of some `arrays` to be contiguous along one of its `axes`, which spares the lanes gathers.

    The launch passes a copy with that layout, unless the array has it already (`runtime/cpu/packing.py`).

        %w: !kernel.array<f32[?, ?], [?, 4]>    ->    %w: !kernel.array<f32[?, ?], [4, ?]>
    """

    name = "pack-operands"

    arrays: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()

    def run(self, func: k.FuncOp) -> None:
        if len(self.arrays) != len(self.axes):
            raise self.refuse(func, "it takes one axis for each array")
        for array, axis in zip(arrays_at(self, func, self.arrays), self.axes, strict=True):
            old = k.layout(array)
            if not 0 <= axis < old.rank:
                raise self.refuse(func, f"{func.name_of(array)} has no axis {axis} to pack along")
            block = old.block(old.rank)
            element, *components = (info(old.element).size * prod(block[n:]) for n in range(len(block) + 1))
            strides = (*(element if n == axis else None for n in range(old.rank)), *components)
            packed = array_type(old.element, old.shape, strides, old.overlapping, old.padded)
            position = func.block.args.index(array)
            new = func.block.insert_arg(packed, position)
            new.name_hint = array.name_hint
            array.replace_all_uses_with(new)
            func.block.erase_arg(func.block.args[position + 1])
