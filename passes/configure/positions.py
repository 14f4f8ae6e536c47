"""Pass options that name arrays by their positions."""

from collections.abc import Iterable

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.rewriting import KernelPass


def arrays_at(user: KernelPass, func: k.FuncOp, positions: Iterable[int]) -> list[Value]:
    """The kernel's arrays at `positions`. A position that it lacks is an error of the pass `user`."""
    arrays, found = func.arrays, []
    for position in positions:
        if not 0 <= position < len(arrays):
            raise user.refuse(func, f"there is no array {position}")
        found.append(arrays[position])
    return found
