"""When the tensors of a block are last used, and which of them can be computed where they are consumed."""

from collections.abc import Iterator
from typing import cast

from xdsl.ir import Block, BlockArgument, OpResult

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, producer, walk
from kerngrad.dialects.types import shape_of


def is_outer_product(op: Op | None) -> bool:
    return type(op) is t.MatmulOp and shape_of(op.lhs.type)[1:] == (1,) and len(shape_of(op.rhs.type)) == 2


def is_fusible(op: Op) -> bool:
    """Whether an op gives a tensor each of whose components can be computed by itself, with no loop."""
    if not op.results or not shape_of(op.outputs[0].type):
        return False
    return isinstance(op, k.ElementwiseOp | k.SingularOp | k.LoadOp | t.ExtractOp) or is_outer_product(op)


def used_inside(op: Op) -> Iterator[Value]:
    """The tensors that the ops in the regions of `op` take."""
    nested = (inner for region in op.regions for inner in walk(region.block))
    return (value for inner in nested for value in inner.inputs if shape_of(value.type))


class Lifetimes:
    """The uses of tensors in one block, in terms of its own ops. A use in a region counts for its op."""

    def __init__(self, block: Block) -> None:
        self.position = {op: n for n, op in enumerate(ops(block))}
        self.last_use: dict[Value, int] = {}
        self.fused: set[Value] = set()
        """The tensors that only one op's loops consume, directly or through other such tensors."""
        consumers: dict[Value, set[Op | None]] = {}
        for op, position in reversed(self.position.items()):
            own: set[Op | None] = {op}
            if is_fusible(op) and len(found := consumers.get(op.output, own)) == 1 and None not in found:
                self.fused.add(op.output)
                own = own if is_outer_product(op) else found
            uses = [(value, own) for value in op.inputs if shape_of(value.type)]
            for value, users in uses + [(value, {None}) for value in used_inside(op)]:
                self.last_use.setdefault(value, position)
                consumers.setdefault(value, set()).update(users)


def origins(value: Value, block: Block) -> Iterator[Value]:
    """The tensors from outside `block` that become `value` by updates which could all be made in place."""
    pending, seen = [value], {value}
    while pending:
        value, sources = pending.pop(), list[Value]()
        if isinstance(value, BlockArgument) or not block.is_ancestor(value.owner):
            yield value
        elif type(op := value.owner) is t.InsertOp:
            sources = [op.whole]
        elif isinstance(value, OpResult) and type(op) is k.LoopOp:
            sources = [op.inputs[1 + value.index]]
        elif isinstance(value, OpResult) and type(op) is k.IfOp:
            sources = [k.yielded(side)[value.index] for side in op.blocks]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)


def sink_terms(func: k.FuncOp) -> set[Op]:
    """Move to its accumulation each op whose result can go straight to the array, and give those ops.

    They are products of matrices, and parts that are inserted into zeros: the adjoints of `@` and of a
    subscript.
    """
    found = set[Op]()
    for user in [op for op in walk(func.block) if type(op) is k.AccumulateOp]:
        anchor, value = cast(Op, user), user.values[0]
        while (op := producer(value)) and op.parent and op.parent is user.parent and value.has_one_use():
            is_product = type(op) is t.MatmulOp and len(shape_of(value.type)) == 2
            if not (is_product or (type(op) is t.InsertOp and k.constant_value(op.whole) == 0)):
                break
            block = op.parent
            block.insert_op_before(block.detach_op(op), anchor)
            found.add(op)
            anchor, value = op, op.inputs[1]
            if is_product:
                break
    return found
