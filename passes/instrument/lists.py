"""A list that a launch appends scalars of one array to. Entries beyond its room are only counted."""

from collections.abc import Mapping, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.types import array_type, i32, i64, info
from kerngrad.protocol.code import Role


class ScalarList:
    """Adds its arrays to a kernel: a count, each entry's indices, and one or more columns of numbers."""

    def __init__(self, func: k.FuncOp, position: int, columns: int = 1) -> None:
        layout = k.layout(func.arrays[position])
        axes, column = (
            max(len(layout.shape), 1),
            array_type(layout.element, (None,), (info(layout.element).size,)),
        )
        self._arrays = [
            func.add_array(array_type(i64, (), ()), k.Extra(Role.COUNT, position)),
            func.add_array(array_type(i32, (None, axes), (4 * axes, 4)), k.Extra(Role.PLACES, position)),
            *(func.add_array(column, k.Extra(Role.VALUES, position)) for _ in range(columns)),
        ]

    def append(
        self,
        b: Builder,
        copies: Mapping[Value, Value],
        cells: Sequence[Sequence[Value]],
        *columns: Sequence[Value],
    ) -> None:
        """An entry for each of `cells`, in a body whose arguments `copies` gives."""
        count, places, *targets = (copies[array] for array in self._arrays)
        first = b.atomic("add", count, (), b.constant(len(cells), i64))
        *rows, end = (b.op(k.AddOp, first, b.constant(n, i64)) for n in range(len(cells) + 1))

        def write() -> None:
            for row, cell, *numbers in zip(rows, cells, *columns, strict=True):
                b.store(places, [row], [b.convert(index, i32) for index in cell] or [b.constant(0, i32)])
                for target, number in zip(targets, numbers, strict=True):
                    b.store(target, [row], [number])

        b.if_(b.op(k.LeOp, end, b.convert(b.dim(places, 0), i64)), write)
