"""The type of an operation's result, which the frontend finds from the types of its operands alone."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from kerngrad.arrays.array import Array
from kerngrad.jit.dispatch import reader
from kerngrad.jit.expressions import InferenceTree, inference_tree
from kerngrad.language import types
from kerngrad.language.captures import Reader, argument_key, structs_in
from kerngrad.language.errors import CompileError
from kerngrad.language.types import DType, StructType, host
from kerngrad.ops.launching import BUILT_IN, Operation, Whole, explained, operation
from kerngrad.protocol.expressions import Argument, Element, Expression, Inference, Step, TreeDef

_MOST_REMEMBERED = 4096
_MOST_FUSED_OPS = 256
"""An operation of more ops takes long beside its loads and stores, so fusing would only slow compiling."""
_OPS_PER_STEP = 16


class Typing(NamedTuple):
    """An operation on operands of known types.

    Attributes:
        structure, dtypes: the tuples of its result, and the type of each leaf.
        may_defer: whether it may be computed later, or twice, if its operands stay the same.
        writes: whether it may write to an array.
        size: how many simple steps its code is worth, and `cost` how many additions its time.
        check: given None and then the operands, raises if a Python int does not fit.
    """

    operation: Operation
    structure: TreeDef
    dtypes: tuple[DType, ...]
    may_defer: bool
    writes: bool
    size: int
    cost: int
    check: Reader | None


typings: dict[tuple[object, ...], Typing] = {}
"""The typings that follow from their keys alone. The others depend on captures, which `_trees` test.

`fusion.defer` makes the same keys as `typing_of`.
"""
_trees: dict[tuple[object, ...], InferenceTree] = {}


def typing_of(untyped: Operation, operands: Sequence[Any]) -> Typing:
    """The typing of an operation on the elements of some operands. It raises if their types do not suit."""
    parts: list[object] = [untyped, host.float_type is types.f64]
    for operand in operands:
        if isinstance(operand, Array):
            parts.append(operand.dtype.key)
        elif type(operand) is float:
            parts.append(float)
        elif isinstance(operand, BUILT_IN):
            parts.append(operand)
        else:
            parts.append((argument_key(operand.array if type(operand) is Whole else operand),))
    return typings.get(key := tuple(parts)) or _infer(key, untyped, operands)


def _infer(key: tuple[object, ...], untyped: Operation, operands: Sequence[Any]) -> Typing:
    values = [x.dtype if isinstance(x, Array) else x.array if type(x) is Whole else x for x in operands]
    steps: list[Step] = [
        Element(name, ()) if isinstance(operand, Array) else Argument(name)
        for name, operand in zip(untyped.names, operands, strict=True)
    ]
    inputs, wide = tuple(range(1, len(steps) + 1)), host.float_type is types.f64
    steps.append(dataclasses.replace(untyped.step, inputs=inputs, wide=wide))
    values = [Expression(untyped.name, tuple(steps)), *values, None]
    if (tree := _trees.get(key)) is None:
        if len(_trees) >= _MOST_REMEMBERED:
            _trees.clear()
            typings.clear()
        tree = _trees[key] = inference_tree(values)
    try:
        found = tree.find(values)
    except CompileError as error:
        raise explained(error) from None
    dtypes = tuple([_struct(each, values) if isinstance(each, str) else each for each in found.dtypes])
    # A struct's class may be defined again under the same key.
    is_fixed = len(values) == len(steps) + 1 and not any(isinstance(each, StructType) for each in dtypes)
    may_defer = is_fixed and _is_fusible(found)
    typing = Typing(
        operation(untyped.name, dataclasses.replace(untyped.step, wide=found.wide), untyped.names),
        found.structure,
        dtypes,
        may_defer,
        found.writes,
        1 + found.ops // _OPS_PER_STEP,
        found.cost,
        reader(", ".join(found.scalars)) if may_defer and any(isinstance(x, int) for x in operands) else None,
    )
    if is_fixed:
        typings[key] = typing
    return typing


def _is_fusible(inference: Inference) -> bool:
    return inference.is_pure and inference.structure is None and inference.ops <= _MOST_FUSED_OPS


def _struct(key: str, values: Sequence[Any]) -> StructType:
    """The struct type with this key, among those that the operands and the captures have in any precision."""
    for known, scalar in itertools.product(structs_in(values), (types.f32, types.f64)):
        if isinstance(known, StructType) and (found := known.astype(scalar)).key == key:
            return found
    raise TypeError(f"the result is a {key.partition('(')[0]}; say so in the function's annotation")
