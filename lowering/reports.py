"""The table of a module's checks and prints. Compiled code names an entry, and the host formats it."""

import json
from typing import cast

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import i64, is_float, like, scalar_name
from kerngrad.protocol.reports import Site

_SITES = "kernel.sites"


def reported(op: Op) -> tuple[Value, ...]:
    """The values that a check or a print sends."""
    return op.inputs[type(op) is k.CheckOp :]


def number_sites(func: k.FuncOp) -> dict[Op, int]:
    """Add the checks and prints of a kernel to its module's table, and give their positions there."""
    module = cast(ModuleOp, func.parent_op())
    numbers: dict[Op, int] = {}
    table = _table(module)
    for op in walk(func.block):
        if isinstance(op, k.ReportOp):
            error = op.string("error") if type(op) is k.CheckOp else ""
            types = [scalar_name(value.type) for value in reported(op)]
            numbers[op] = len(table)
            table.append(StringAttr(json.dumps(Site(op.message.data, error, types, frames(op.location)))))
    if table:
        module.attributes[_SITES] = ArrayAttr(table)
    return numbers


def sites(module: ModuleOp) -> list[Site]:
    """The entries of a lowered module's table of checks and prints."""
    return [Site(*json.loads(entry.data)) for entry in _table(module)]


def _table(module: ModuleOp) -> list[StringAttr]:
    return list(cast(ArrayAttr[StringAttr], module.attributes.get(_SITES, ())))


def to_word(b: Builder, value: Value) -> Value:
    """An i64 whose low bits are those of `value`."""
    return b.convert(b.bit_cast(value, like(value.type, "i")) if is_float(value.type) else value, i64)
