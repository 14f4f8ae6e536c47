"""Accesses of whole tensors as loops of scalar accesses, for the passes that treat each scalar by itself."""

from collections.abc import Container, Sequence

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, integer_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.rewriting import rewrite
from kerngrad.dialects.types import element_of, shape_of


def split_accesses(func: k.FuncOp, chosen: Container[Op]) -> None:
    """Replace those of the `chosen` accesses that move tensors by loops that move one scalar at a time."""

    def split(b: Builder, op: k.AccessOp) -> Sequence[Value] | None:
        if op not in chosen or not op.is_whole:
            return None
        whole = (op.outputs + op.values)[0].type
        attributes = op.attributes | {"index_count": integer_attr(len(k.layout(op.array).shape))}

        def move(indices: Sequence[Value], loaded: Sequence[Value]) -> Sequence[Value]:
            operands = [op.array, *op.indices, *indices, *(t.extract(b, x, indices) for x in op.values)]
            results = b.make(type(op), operands, [element_of(whole)] * len(loaded), attributes)
            return [t.insert(b, old, new, indices) for old, new in zip(loaded, results, strict=True)]

        return t.loop_nest(b, shape_of(whole), [b.constant(0, whole)] * len(op.outputs), move)

    if any(op in chosen and isinstance(op, k.AccessOp) and op.is_whole for op in walk(func.block)):
        rewrite(func, dict.fromkeys([k.LoadOp, k.StoreOp, k.AccumulateOp], split))
