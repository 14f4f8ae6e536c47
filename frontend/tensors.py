"""Vectors and matrices as whole values, in the tensor dialect.

A large one is always whole. A small one is taken apart where a component is a constant, so that the frontend
can go on computing with that, and where a component may be a running minimum or maximum, for `ties.py`.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.rewriting import Rebuilder, copy_op
from kerngrad.dialects.types import Shape, shape_of, tensor_type
from kerngrad.frontend.emitter import Emitter, ir_type
from kerngrad.frontend.promotion import concretize, whole
from kerngrad.frontend.terms import Scalar, Tensor, Term
from kerngrad.language import types
from kerngrad.language.types import ScalarType

_CHOOSING = k.MinOp, k.MaxOp, k.SplitOp, k.SelectOp, k.ConvertOp
"""The ops through which `ties.py` follows a component."""


def stay_whole(*tensors: Tensor) -> bool:
    """Whether an operation on these vectors and matrices is made on them as wholes."""
    return any(x.is_large for x in tensors) or not any(x.has_constants for x in tensors)


def term_of(value: Value, scalar: ScalarType) -> Term:
    """The number, vector or matrix that an IR value is."""
    if not (shape := shape_of(value.type)):
        return Scalar(scalar, value)
    return Tensor(types.tensor_type("vector" if len(shape) == 1 else "matrix", shape, scalar), value=value)


def mapped(b: Emitter, function: Callable[..., Term], operands: Sequence[Term]) -> Tensor | None:
    """A function of numbers, applied to whole vectors or matrices. None if they should be taken apart.

    The function is traced once, on scalars. Its ops are then emitted on tensors, or if they cannot be, in a
    loop.
    """
    tensors = [x for x in operands if type(x) is Tensor]
    if not stay_whole(*tensors):
        return None
    with b.inside(Block(arg_types=[ir_type(x.dtype.scalar) for x in tensors])) as trace:
        parameters = iter(trace.args)
        numbers = [Scalar(x.dtype.scalar, next(parameters)) if type(x) is Tensor else x for x in operands]
        result = concretize(b, function(*numbers))
        b.yield_([result.value])
    varying, shape, is_plain = set[Value](trace.args), tensors[0].dtype.shape, True
    for op in ops(trace)[:-1]:
        if not isinstance(op, k.ElementwiseOp):
            is_plain = False
        elif not varying.isdisjoint(op.inputs):
            varying.add(op.output)
            is_plain &= tensors[0].is_large or not isinstance(op, _CHOOSING)
    value = None
    if is_plain or tensors[0].is_large:
        value = (_lifted if is_plain else _looped)(b, trace, [whole(b, x) for x in tensors], shape)
    trace.drop_all_references()
    return Tensor(tensors[-1].dtype.of(result.dtype), value=value) if value else None


class _Copier(Rebuilder):
    """Copies a trace, whose free values stay what they are."""

    def new(self, old: Sequence[Value]) -> list[Value]:
        return [self.values.get(value, value) for value in old]


class _Lifter(_Copier):
    """Copies a trace of element-wise ops, with tensors for some of its scalars."""

    def op(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.new(op.inputs)
        if not (shape := max(shape_of(x.type) for x in operands)):
            return copy_op(b, op, operands)
        kept = type(op) is k.SelectOp  # Its condition may be a scalar.
        operands[kept:] = [x if shape_of(x.type) else t.splat(b, x, shape) for x in operands[kept:]]
        result_type = tensor_type(op.output.type, shape)
        if isinstance(op, k.SplitOp):  # It is exempt from CSE: see `_split`.
            return b.insert(
                op.create(operands=operands, result_types=[result_type], location=b.location)
            ).outputs
        assert isinstance(op, k.ElementwiseOp)
        return [b.op(type(op), *operands, type=result_type)]


def _lifted(b: Emitter, trace: Block, operands: Sequence[Value], shape: Shape) -> Value:
    (result,) = _Lifter(b, {}).block(trace, operands)
    return result if shape_of(result.type) else t.splat(b, result, shape)


def _looped(b: Emitter, trace: Block, operands: Sequence[Value], shape: Shape) -> Value:
    def body(indices: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
        (result,) = _Copier(b, {}).block(trace, [t.extract(b, x, indices) for x in operands])
        return [t.insert(b, carried[0], result, indices)]

    return t.loop_nest(b, shape, [b.constant(0, tensor_type(k.yielded(trace)[0].type, shape))], body)[0]


def extreme(b: Emitter, x: Tensor, kind: str) -> Scalar:
    """The "min" or the "max" of the components, which is the first that no later one beats."""
    return Scalar(x.dtype.scalar, t.extract(b, value := whole(b, x), t.locate(b, value, kind)))
