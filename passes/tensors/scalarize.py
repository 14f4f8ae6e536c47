"""Scalar replacement of small tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product
from math import prod

from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.rewriting import ThreadPass, copy_op, fresh_body, set_body
from kerngrad.dialects.types import element_of, i1, i32, is_large, shape_of

Components = Sequence[Value]


@dataclass(frozen=True)
class Scalarize(ThreadPass):
    """Replace each small tensor by its components, which then fold, die and get registers one by one.

    A run-time index becomes a chain of selects. Large tensors stay whole, until `lower-tensors`.

        %v = kernel.load %x[%i] : tensor<2xf32>          %a, %b = kernel.load %x[%i] : f32, f32
        %d = tensor.matmul %v, %v : f32            ->    %p = kernel.mul %a, %a
                                                         %q = kernel.mul %b, %b
                                                         %d = kernel.add %p, %q
    """

    name = "scalarize"

    def run(self, func: k.FuncOp) -> None:
        for each in (func, *func.rules):
            if any(_is_small(value.type) for op in walk(each.block) for value in op.outputs):
                scalarizer, end = _Scalarizer(each), each.block.last_op
                set_body(each, scalarizer.b, scalarizer.block(each.block, scalarizer.b.entry.args))
                assert end and each.block.last_op
                each.block.last_op.location = end.location


def _is_small(type: Attribute) -> bool:
    return bool(shape := shape_of(type)) and not is_large(shape)


def _parts(type: Attribute) -> list[Attribute]:
    """The types of the values that replace one of this type."""
    return [element_of(type)] * prod(shape_of(type)) if _is_small(type) else [type]


class _Scalarizer:
    """Copies a function. Each old value has its components if it is a small tensor, and else one copy."""

    def __init__(self, func: k.FuncOp) -> None:
        self.b = fresh_body(func)
        self._of: dict[Value, Components] = {}

    def _flat(self, old: Iterable[Value]) -> list[Value]:
        return [new for value in old for new in self._of[value]]

    def _bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        remaining = iter(new)
        for value in old:
            self._of[value] = list(islice(remaining, len(_parts(value.type))))

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Copy the ops of `block` to where the builder stands, and give what it yields."""
        self._bind(block.args, arguments)
        *body, end = ops(block)
        for op in body:
            self.b.location = op.location
            self._bind(op.outputs, self._op(op))
        return self._flat(end.inputs)

    def _op(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self._flat(op.inputs)
        if type(op) is k.IfOp:
            return b.if_(operands[0], *(partial(self.block, block) for block in op.blocks))
        if type(op) is k.LoopOp:
            return b.loop(operands[0], operands[1:], lambda i, rest: self.block(op.block, [i, *rest]))
        if type(op) is k.FunctionOp:
            types = [part for argument in op.block.args for part in _parts(argument.type)]
            return [b.function(types, op.attributes, partial(self.block, op.block))]
        shapes = [shape for value in op.inputs + op.outputs if (shape := shape_of(value.type))]
        if not shapes:
            return copy_op(b, op, operands)
        if isinstance(op, k.AccessOp | k.CallOp):
            types = [part for result in op.outputs for part in _parts(result.type)]
            return b.make(type(op), operands, types, op.attributes)
        if any(map(is_large, shapes)):
            return self._whole(op)
        return self._by_component(op, operands)

    def _whole(self, op: Op) -> list[Value]:
        """Copy an op on a large tensor. Its small operands are packed, and its small results unpacked."""
        b = self.b
        operands = [
            t.pack(b, self._of[x], shape_of(x.type)) if _is_small(x.type) else self._of[x][0]
            for x in op.inputs
        ]
        results = copy_op(b, op, operands)
        return [new for x in results for new in (t.unpack(b, x) if _is_small(x.type) else [x])]

    def _by_component(self, op: Op, operands: list[Value]) -> Components:
        b, size = self.b, prod(shape_of(op.outputs[0].type))
        if type(op) in (k.ConstantOp, t.EmptyOp):
            return [
                b.constant(op.number.data if type(op) is k.ConstantOp else 0, element_of(op.output.type))
            ] * size
        if isinstance(op, k.ElementwiseOp):
            columns = [self._of[x] if shape_of(x.type) else [*self._of[x]] * size for x in op.inputs]
            return [
                b.op(type(op), *row, type=element_of(op.output.type)) for row in zip(*columns, strict=True)
            ]
        if type(op) is t.SplatOp:
            return operands * size
        if type(op) is t.SumOp:
            return [reduce(partial(b.op, k.AddOp), operands)]
        if type(op) is t.MatmulOp:
            return self._product(op)
        if type(op) is t.LocateOp:
            return self._locate(op)
        if type(op) is t.ExtractOp:
            return self._extract(op)
        if type(op) is t.InsertOp:
            return self._insert(op)
        return operands if type(op) in (t.PackOp, t.UnpackOp) else self._whole(op)

    def _product(self, op: t.MatmulOp) -> Components:
        b, x, y, depth = self.b, self._of[op.lhs], self._of[op.rhs], shape_of(op.rhs.type)[0]
        width, times = len(y) // depth, partial(b.op, k.PairOp if op.strong_zero else k.MulOp)
        return [
            reduce(partial(b.op, k.AddOp), map(times, x[row : row + depth], y[column::width]))
            for row in range(0, len(x), depth)
            for column in range(width)
        ]

    def _locate(self, op: t.LocateOp) -> Components:
        b, indices = self.b, product(*map(range, shape_of(op.whole.type)))
        best, *others = (
            [value, *(b.constant(n, i32) for n in index)]
            for value, index in zip(self._of[op.whole], indices, strict=True)
        )
        for other in others:
            wins = b.op(k.LtOp, *(other[0], best[0])[:: 1 if op.kind.data == "min" else -1])
            best = [b.select(wins, new, old) for new, old in zip(other, best, strict=True)]
        return best[1:]

    def _cases(self, op: t.PartOp, part: Value) -> Iterator[tuple[Value, list[int]]]:
        """For each start that the part may have, the condition for it, and the components of the part."""
        b, shape, extents = self.b, shape_of(op.whole.type), shape_of(part.type)
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        moves = [sum(map(int.__mul__, row, strides)) for row in op.steps]
        offsets = [sum(map(int.__mul__, index, moves)) for index in product(*map(range, extents))]
        axes = []
        for start, (low, high) in zip(
            self._flat(op.starts), t.start_ranges(shape, extents, op.steps), strict=True
        ):
            start = b.op(k.MinOp, b.op(k.MaxOp, start, b.constant(low, i32)), b.constant(high, i32))
            tests = ((b.op(k.EqOp, start, b.constant(n, i32)), n) for n in range(low, high + 1))
            axes.append([(test, n) for test, n in tests if k.constant_value(test) != 0])
        for case in product(*axes):
            first = sum(n * stride for (_, n), stride in zip(case, strides, strict=True))
            holds = reduce(partial(b.op, k.AndOp), (test for test, _ in case), b.constant(1, i1))
            yield holds, [first + offset for offset in offsets]

    def _extract(self, op: t.ExtractOp) -> Components:
        whole, ((_, first), *others) = self._of[op.whole], self._cases(op, op.output)
        part = [whole[n] for n in first]
        for holds, places in others:
            part = [self.b.select(holds, whole[n], old) for n, old in zip(places, part, strict=True)]
        return part

    def _insert(self, op: t.InsertOp) -> Components:
        b, whole = self.b, list(self._of[op.whole])
        for holds, places in self._cases(op, op.part):
            for n, value in zip(places, self._of[op.part], strict=True):
                whole[n] = b.select(holds, b.op(k.AddOp, whole[n], value) if op.add else value, whole[n])
        return whole
