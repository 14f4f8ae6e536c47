"""Puts the functions that a finished kernel calls at its top, and merges those that are alike.

Bodies are alike if they differ only in constants and in the kernel's scalars, which then become arguments:

    def f(x): return 2 * sin(x)      ->      def f(x, a): return a * sin(x)
    def f(x): return 3 * sin(x)

So the calls of a function share its code even if each passes other literals. Inlining folds those in again.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.types import FUNCTION, info

Calls = dict[k.FunctionOp, list[k.CallOp]]


def place_functions(entry: Block) -> None:
    """Insert the functions that a kernel's body calls, which are in no block yet, after its constants."""
    calls: Calls = defaultdict(list)
    heights: dict[k.FunctionOp, int] = {}

    def height(block: Block) -> int:
        """The length of the longest chain of calls from a block."""
        found = 0
        for op in walk(block):
            if type(op) is k.CallOp:
                calls[op.callee].append(op)
                if op.callee not in heights:
                    heights[op.callee] = height(op.callee.block)
                found = max(found, heights[op.callee] + 1)
        return found

    levels: list[dict[str, list[k.FunctionOp]]] = [defaultdict(list) for _ in range(height(entry))]
    for function, level in heights.items():
        levels[level][function.label.data].append(function)
    leading = [op for op in ops(entry) if type(op) in (k.ConstantOp, t.AllocOp)]
    anchor = cast(Op, leading[-1].next_op if leading else entry.first_op)
    # From the callees up, since merging them makes their callers alike.
    for namesakes in (each for level in levels for each in level.values()):
        groups = defaultdict(list)
        for function in namesakes:
            groups[_shape(function) if len(namesakes) > 1 else None].append(function)
        for group in groups.values():
            entry.insert_op_before(_merged(group, calls), anchor)


def _free_scalars(function: k.FunctionOp) -> list[tuple[Op, int]]:
    """The operands in a function that are numbers from outside it, each as an op and a position."""
    own = function.defined()
    operands = ((op, n, value) for op in walk(function.block) for n, value in enumerate(op.inputs))
    return [(op, n) for op, n, value in operands if value not in own and info(value.type).bits]


def _shape(function: k.FunctionOp) -> Hashable:
    """A key that is equal for two functions that are alike."""
    numbers: dict[Value, int] = {}
    key: list[Hashable] = []
    for op in (function, *walk(function.block)):
        key += type(op), *op.attributes.items(), op is function or id(op.location)
        for value in op.inputs:
            key.append(numbers.get(value, value.type if info(value.type).bits else value))
        for value in (*op.outputs, *(argument for region in op.regions for argument in region.block.args)):
            numbers[value] = len(numbers)
            key.append((id(value.type),))
    return tuple(key)


def _merged(group: Sequence[k.FunctionOp], calls: Calls) -> k.FunctionOp:
    """One function for some that are alike, which all their calls then call."""
    first, parameters = group[0], dict[tuple[Value, ...], Value]()
    for places in zip(*map(_free_scalars, group), strict=True) if len(group) > 1 else ():
        values = tuple(op.inputs[n] for op, n in places)
        if len(set(values)) > 1:
            if values not in parameters:
                parameters[values] = first.block.insert_arg(values[0].type, len(first.block.args))
            op, n = places[0]
            op.operands[n] = parameters[values]
    # A new op, since calls that were rolled back may still be among the uses of the old one.
    merged = k.FunctionOp.create(
        result_types=[FUNCTION],
        attributes=first.attributes,
        regions=[first.detach_region(0)],
        location=first.location,
    )
    for n, function in enumerate(group):
        for call in calls[function]:
            call.operands = [merged.output, *call.arguments, *(values[n] for values in parameters)]
        function.drop_all_references()
    return merged
