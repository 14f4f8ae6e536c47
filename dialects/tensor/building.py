"""Functions that add ops of the tensor dialect to a builder, unless they fold."""

from collections.abc import Callable, Sequence
from math import prod

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, producer, string_attr
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.tensor.ops import (
    ExtractOp,
    InsertOp,
    IntegersAttr,
    LocateOp,
    MatmulOp,
    PackOp,
    SplatOp,
    Steps,
    SumOp,
    UnpackOp,
)
from kerngrad.dialects.types import Shape, element_of, i32, shape_of, tensor_type

Starts = Sequence[Value | int]

DIAGONAL: Steps = ((1, 1),)
TRANSPOSED: Steps = ((0, 1), (1, 0))


def splat(b: Builder, scalar: Value, shape: Shape) -> Value:
    """A tensor of this shape with `scalar` in every component. With no axes it is the scalar."""
    type = tensor_type(scalar.type, shape)
    if (number := k.constant_value(scalar)) is not None:
        return b.constant(number, type)
    return b.make(SplatOp, [scalar], [type])[0] if shape else scalar


def pack(b: Builder, components: Sequence[Value], shape: Shape) -> Value:
    source = producer(components[0])
    if (
        type(source) is UnpackOp
        and source.outputs == tuple(components)
        and shape_of(source.whole.type) == shape
    ):
        return source.whole
    if all(component is components[0] for component in components):
        return splat(b, components[0], shape)
    return b.make(PackOp, components, [tensor_type(components[0].type, shape)])[0]


def unpack(b: Builder, whole: Value) -> Sequence[Value]:
    source, size = producer(whole), prod(shape_of(whole.type))
    if type(source) is PackOp:
        return source.inputs
    if (scalar := _repeated(b, whole)) is not None:
        return [scalar] * size
    return b.make(UnpackOp, [whole], [element_of(whole.type)] * size)


def _repeated(b: Builder, whole: Value) -> Value | None:
    """The scalar that a splat or a constant has in every component."""
    if (number := k.constant_value(whole)) is not None:
        return b.constant(number, element_of(whole.type))
    return source.scalar if type(source := producer(whole)) is SplatOp else None


def trailing_steps(rank: int, indices: int) -> Steps:
    """The steps of the block that some leading indices leave of a tensor."""
    return tuple(tuple(int(axis == own) for axis in range(rank)) for own in range(indices, rank))


def _starts(b: Builder, whole: Value, starts: Starts) -> list[Value]:
    """A start for each axis. Those that are left out are 0."""
    padded = [*starts, *[0] * (len(shape_of(whole.type)) - len(starts))]
    return [b.constant(n, i32) if isinstance(n, int) else b.convert(n, i32) for n in padded]


def _is_all(whole: Value, shape: Shape, steps: Steps) -> bool:
    return shape == shape_of(whole.type) and steps == trailing_steps(len(shape), 0)


def _steps(steps: Steps) -> dict[str, Attribute]:
    return {"steps": IntegersAttr(steps)} if steps else {}


def extract(b: Builder, whole: Value, starts: Starts, steps: Steps = (), shape: Shape = ()) -> Value:
    """The part of a tensor that has this `shape`. See `PartOp`."""
    if _is_all(whole, shape, steps):
        return whole
    if (scalar := _repeated(b, whole)) is not None:
        return splat(b, scalar, shape)
    type = tensor_type(element_of(whole.type), shape)
    return b.make(ExtractOp, [whole, *_starts(b, whole, starts)], [type], _steps(steps))[0]


def insert(
    b: Builder, whole: Value, part: Value, starts: Starts, steps: Steps = (), add: bool = False
) -> Value:
    """A tensor with a part replaced by `part`, or with `part` added to it. See `PartOp`."""
    if _is_all(whole, shape_of(part.type), steps):
        return b.op(k.AddOp, whole, part) if add else part
    attributes = _steps(steps) | ({"add": UnitAttr()} if add else {})
    return b.make(InsertOp, [whole, part, *_starts(b, whole, starts)], [whole.type], attributes)[0]


def transpose(b: Builder, matrix: Value) -> Value:
    return extract(b, matrix, (), TRANSPOSED, shape_of(matrix.type)[::-1])


def reshape(b: Builder, whole: Value, shape: Shape) -> Value:
    """A tensor with the same components in another shape."""
    old = shape_of(whole.type)
    if old == shape:
        return whole
    if len(old) > 1:
        flat = b.constant(0, tensor_type(element_of(whole.type), (prod(old),)))
        whole = insert(b, flat, whole, (), row_major(old))
    return extract(b, whole, (), row_major(shape), shape)


def row_major(shape: Shape) -> Steps:
    """The steps of a part of a vector that holds a tensor of this shape, row by row."""
    return tuple((prod(shape[axis + 1 :]),) for axis in range(len(shape)))


def matmul(b: Builder, lhs: Value, rhs: Value, strong_zero: bool = False) -> Value:
    type = tensor_type(element_of(lhs.type), shape_of(lhs.type)[:-1] + shape_of(rhs.type)[1:])
    return b.make(MatmulOp, [lhs, rhs], [type], {"strong_zero": UnitAttr()} if strong_zero else {})[0]


def total(b: Builder, whole: Value) -> Value:
    """The sum of a tensor's components. That of a scalar is itself."""
    return b.make(SumOp, [whole], [element_of(whole.type)])[0] if shape_of(whole.type) else whole


def locate(b: Builder, whole: Value, kind: str) -> Sequence[Value]:
    return b.make(LocateOp, [whole], [i32] * len(shape_of(whole.type)), {"kind": string_attr(kind)})


NestBody = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""The body of a loop nest: it takes the indices and the carried values, and gives the next of those."""


def loop_nest(b: Builder, shape: Shape, initial: Sequence[Value], body: NestBody) -> Sequence[Value]:
    """Add loops over all indices of a shape, in row-major order, and give the values that they carry."""
    if not shape:
        return body((), initial)

    def trip(counter: Value, carried: Sequence[Value]) -> Sequence[Value]:
        return loop_nest(b, shape[1:], carried, lambda inner, values: body([counter, *inner], values))

    if shape[0] == 1:
        return trip(b.constant(0, i32), initial)
    return b.for_(b.constant(shape[0], i32), initial, trip)
