"""The names of the functions in the CPU's math library, which `lowering/cpu/library.py` builds on demand.

kerngrad.exp.f32            (x)          kerngrad's own function of a scalar
kerngrad.exp.v16f32         (mask, x)    its masked vector version
kerngrad.libm.sin.v16f32    (mask, x)    a call of the C library for each running lane
"""

import re
from typing import NamedTuple

from kerngrad.dialects import kernel as k

FUNCTIONS: dict[str, type[k.ElementwiseOp]] = {
    op.name.removeprefix("kernel."): op
    for family in (k.UnaryFunctionOp, k.BinaryFunctionOp)
    for op in family.__subclasses__()
} | {"sech_squared": k.SechSquaredOp}
"""The op of each function, by its name."""

_SYMBOL = re.compile(r"kerngrad\.(libm\.)?(\w+)\.(?:v(2|4|8|16|32|64))?f(32|64)")


class Symbol(NamedTuple):
    """One function of the library. A scalar one has 0 `lanes`."""

    function: str
    bits: int
    lanes: int = 0
    libm: bool = False

    def __str__(self) -> str:
        vector = f"v{self.lanes}" if self.lanes else ""
        return f"kerngrad.{'libm.' * self.libm}{self.function}.{vector}f{self.bits}"


def parse(name: str) -> Symbol | None:
    """The function of the library that has this name, if any."""
    if (parts := _SYMBOL.fullmatch(name)) and parts[2] in FUNCTIONS:
        return Symbol(parts[2], int(parts[4]), int(parts[3] or 0), bool(parts[1]))
    return None


def vector_version(name: str, lanes: int) -> Symbol | None:
    """The masked version of a scalar function of the library or of libm, if it has one."""
    for function, bits in [(name, 64), (name.removesuffix("f"), 32)]:
        if function in FUNCTIONS:
            return Symbol(function, bits, lanes, libm=True)
    return (own := parse(name)) and own._replace(lanes=lanes)
