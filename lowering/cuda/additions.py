"""Atomic additions of floats that keep subnormals, and that stay accurate however many there are.

The hardware's addition of f32 flushes subnormals to zero, so a term that is small enough for that to matter
takes a loop of compare-and-swap. And an element ignores more of each term the larger it grows. So if a term
is small beside its element, its rounding error goes to the launch's compensation table, and from there back
to the element. Both ways are functions in `additions.c`, from which `make native` generates `additions.ll`.
"""

from pathlib import Path

from kerngrad.dialects import machine
from kerngrad.dialects.base import Value, string_attr
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import f32
from kerngrad.lowering.cuda import intrinsics

_ADD_TINY, _COMPENSATE = "kerngrad_add_tiny", "kerngrad_compensate"
CALLEES = frozenset([_ADD_TINY, _COMPENSATE])

_TINY = 2.0**-100
"""The size from which a term may use the hardware's addition.

Beside such a term a subnormal is lost in any case, and a sum with it is zero or normal.
"""
_SMALL = 128.0
"""The ratio of element to term above which the error is compensated. Up to it, a term loses under 1e-5."""


def source() -> str:
    """The LLVM IR that defines `CALLEES`."""
    return Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")


def add(address: Expr, term: Expr, table: Expr | None) -> Expr:
    """Add atomically, and give the old value. Without a `table`, or if it is 0, no rounding error is kept."""
    b = address.builder
    if term.type is not f32:
        return intrinsics.atomic("add", address, term)

    def tiny() -> tuple[Value, ...]:
        return b.make(machine.CallOp, [address.value, term.value], [f32], {"callee": string_attr(_ADD_TINY)})

    def usual() -> list[Value]:
        return [intrinsics.atomic("add", address, term).value]

    old = Expr(b, *b.if_((abs(term) < _TINY).value, tiny, usual))
    if table is not None:
        operands = [table.value, address.value, old.value, term.value]
        b.if_(
            (table.ne(0) & (abs(term) * _SMALL < abs(old))).value,
            lambda: b.make(machine.CallOp, operands, (), {"callee": string_attr(_COMPENSATE)}),
        )
    return old


def add_without_result(address: Expr, term: Expr, table: Expr | None) -> None:
    """Add atomically where the old value is unused. Zeros of f32, which adjoints abound in, are skipped."""

    def run() -> None:
        add(address, term, table)

    if term.type is f32:
        address.builder.if_(term.ne(0.0).value, run)
    else:
        run()
