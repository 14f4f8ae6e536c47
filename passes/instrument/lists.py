"""A list of an array's scalars, which a launch appends to. Entries beyond its capacity are only counted."""

from collections.abc import Mapping, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.types import array_type, i32, i64, info
from kerngrad.protocol.code import Role


class ScalarList:
    """A list of some scalars of one array. Constructing it adds three arrays to the kernel.

    They hold the list's length, each entry's indices, and each entry's value.
    """

    def __init__(self, func: k.FuncOp, position: int) -> None:
        layout = k.layout(func.arrays[position])
        axes = max(len(layout.shape), 1)
        types = {
            Role.COUNT: array_type(i64, (), ()),
            Role.PLACES: array_type(i32, (None, axes), (4 * axes, 4)),
            Role.VALUES: array_type(layout.element, (None,), (info(layout.element).size,)),
        }
        self._arrays = [func.add_array(type, k.Extra(role, position)) for role, type in types.items()]

    def append(
        self,
        b: Builder,
        copies: Mapping[Value, Value],
        cells: Sequence[Sequence[Value]],
        numbers: Sequence[Value],
    ) -> None:
        """Append an entry for each of `cells`. `copies` maps the kernel's arguments to the new body's."""
        count, places, values = (copies[array] for array in self._arrays)
        first = b.atomic("add", count, (), b.constant(len(cells), i64))
        *rows, end = (b.op(k.AddOp, first, b.constant(n, i64)) for n in range(len(cells) + 1))

        def write() -> None:
            for row, cell, number in zip(rows, cells, numbers, strict=True):
                b.store(places, [row], [b.convert(index, i32) for index in cell] or [b.constant(0, i32)])
                b.store(values, [row], [number])

        b.if_(b.op(k.LeOp, end, b.convert(b.dim(places, 0), i64)), write)
