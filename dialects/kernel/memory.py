"""Ops on arrays, and on a thread's local slots.

An access gives the leading indices, and moves the whole block of static extent that remains, in
row-major order: `kernel.load %x[%i]` on an array of 3-vectors has three results, or one tensor. A large block
always moves as a tensor.
"""

from math import prod
from typing import ClassVar, Self, cast

from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from kerngrad.dialects.base import (
    Op,
    Value,
    integer_attr,
    parse_operand,
    require,
    require_kind,
    require_types,
)
from kerngrad.dialects.interfaces import (
    ANY_STAGE,
    LOWERED,
    PINNED,
    PURE,
    SCALAR_CPU,
    SOURCE,
    UNMAPPED,
    EffectKind,
    Effects,
    Resource,
    Stages,
)
from kerngrad.dialects.kernel.attributes import AccumulationPlan, PlanAttr
from kerngrad.dialects.types import (
    ArrayLayout,
    ArrayType,
    LocalType,
    Slots,
    i1,
    i32,
    i64,
    info,
    is_large,
    like,
    shape_of,
    tensor_type,
)


def layout(array: Value) -> ArrayLayout:
    """The element type, shape and strides in the type of an array."""
    return cast(ArrayType, array.type).data


def slots(local: Value) -> Slots:
    """The element type and the number of slots in the type of a local."""
    return cast(LocalType, local.type).data


class IndexedOp(Op):
    """An op on an array at some indices, written `op %array[%i, %j], %values...`."""

    rest = var_operand_def()
    index_count = attr_def(IntegerAttr)

    @property
    def array(self) -> Value:
        return self.inputs[0]

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.inputs[1 : 1 + self.integer("index_count")]

    @property
    def values(self) -> tuple[Value, ...]:
        """The operands that follow the indices."""
        return self.inputs[1 + self.integer("index_count") :]

    def verify_indices(self, scalar: bool = True) -> None:
        require(self.inputs and isinstance(self.array.type, ArrayType), "the first operand must be an array")
        count, array = self.integer("index_count"), layout(self.array)
        require(
            array.rank <= count <= len(array.shape) and count < len(self.inputs),
            f"{count} indices do not suit {self.array.type}",
        )
        for index in self.indices:
            require_kind(index, "iu", "an index", scalar)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.array)
        with printer.in_square_brackets():
            printer.print_list(self.indices, printer.print_operand)
        for value in self.inputs[1 + len(self.indices) :]:
            printer.print_string(", ")
            printer.print_operand(value)
        self.print_tail(printer, hidden=["index_count"])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = [parse_operand(parser)]
        indices = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: parse_operand(parser))
        operands += indices
        while parser.parse_optional_punctuation(","):
            operands.append(parse_operand(parser))
        return cls.parse_tail(parser, operands, index_count=integer_attr(len(indices)))


class AccessOp(IndexedOp):
    """An op that touches an array's memory. It does not check its indices: `kernel.check` does.

    Its one effect is on the block at its indices, and analyses rely on that.
    """

    # `order-atomics` sets these two, and they stay if the access is replaced by a cheaper kind.
    relaxed = opt_attr_def(UnitAttr)
    """Set on an atomic whose element other threads may load, and on those loads."""
    ordered = opt_attr_def(UnitAttr)
    """Set on the accesses by which threads synchronize, each of which has a `kernel.fence` beside it."""

    @property
    def effect(self) -> EffectKind:
        """Whether the access reads, writes or updates its array."""
        ((kind, _),) = self.EFFECTS.declared
        return kind

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of what the access moves."""
        return layout(self.array).block(self.integer("index_count"))

    @property
    def is_whole(self) -> bool:
        """Whether the access moves its block as a tensor."""
        return bool(shape_of((self.outputs or self.values)[0].type))

    def verify_block(self, moved: tuple[Value, ...], what: str) -> None:
        """Check that `moved` is the block at the indices, as one tensor or as all of its scalars."""
        array, size = layout(self.array), prod(self.shape)
        if is_large(self.shape) or (moved and shape_of(moved[0].type)):
            return require_types(moved, [tensor_type(array.element, self.shape)], what)
        require(len(moved) == size, f"it moves {size} numbers, not {len(moved)}")
        require_types(moved, [array.element] * size, what)


@irdl_op_definition
class LoadOp(AccessOp):
    """Read the block at the indices."""

    name = "kernel.load"
    EFFECTS: ClassVar[Effects] = Effects(reads=[0])
    loaded = var_result_def()
    residual = opt_attr_def(UnitAttr)
    """Set if the adjoint needs the results and cannot load them again, so the forward launch saves them."""

    def verify_(self) -> None:
        self.verify_indices()
        require_types(self.values, [], "the values")
        self.verify_block(self.outputs, "the results")


@irdl_op_definition
class StoreOp(AccessOp):
    """Write the block at the indices."""

    name = "kernel.store"
    EFFECTS: ClassVar[Effects] = Effects(writes=[0])
    resolved = opt_attr_def(UnitAttr)
    """Set if no other thread's store can conflict: a launch has proved so, or a winner is elected."""
    contested = opt_attr_def(UnitAttr)
    """Set if threads of a sequential kernel may store to the same element, so that the last one wins."""

    def verify_(self) -> None:
        self.verify_indices()
        self.verify_block(self.values, "the values")


def _verify_comparison(op: AccessOp) -> None:
    op.verify_indices()
    op.verify_block(op.values, "the value")
    require(len(op.values) == 1, "it takes one scalar")
    require_kind(op.values[0], "f", "the value")
    require(op.string("compare") in ("bits", "values"), 'it must compare "bits" or "values"')


@irdl_op_definition
class MarkWinnerOp(AccessOp):
    """A marker that an atomic has just written this value to the element. It does nothing when it runs.

    It is differentiated as a store if the element keeps the value. See `passes/autodiff/winners.py`.
    """

    name = "kernel.mark_winner"
    EFFECTS: ClassVar[Effects] = Effects(updates=[0])
    compare = attr_def(StringAttr)
    """How to tell that the element has the value: by its "bits", or as "values", so that the zeros tie."""

    def verify_(self) -> None:
        _verify_comparison(self)


@irdl_op_definition
class CompareAndStoreOp(AccessOp):
    """Store a float if another array has an expected value at the same indices, as one indivisible step.

        kernel.compare_and_store %array[%j], %value, %compared, %expected, %locks {compare = "bits"}

    It is the tangent of a `kernel.mark_winner`. Analyses see only the store: an atomic of the same thread has
    just touched the compared element, and `locks` is all zeros before and after.
    """

    name = "kernel.compare_and_store"
    EFFECTS: ClassVar[Effects] = Effects(updates=[0])
    compare = attr_def(StringAttr)
    """How to compare with the expected value: by "bits", or as "values", so that the zeros tie."""
    resolved = opt_attr_def(UnitAttr)
    """Set once the kernel has the tables that its adjoint needs."""

    @property
    def values(self) -> tuple[Value, ...]:
        return super().values[:-3]

    @property
    def compared(self) -> Value:
        return self.inputs[-3]

    @property
    def expected(self) -> Value:
        return self.inputs[-2]

    @property
    def locks(self) -> Value:
        return self.inputs[-1]

    def verify_(self) -> None:
        _verify_comparison(self)
        own = layout(self.array)
        require_types([self.expected], [own.element], "the expected value")
        for array, element in ((self.compared, own.element), (self.locks, like(own.element, "u"))):
            alike = isinstance(array.type, ArrayType) and layout(array).shape == own.shape
            require(
                alike and layout(array).element == element, f"it needs an array of {element} of its shape"
            )


@irdl_op_definition
class AccumulateOp(AccessOp):
    """`array[indices] += values`, safe when threads collide. `plan-accumulation` chooses how."""

    name = "kernel.accumulate"
    EFFECTS: ClassVar[Effects] = Effects(updates=[0])
    plan_attr = opt_attr_def(PlanAttr, attr_name="plan")
    no_overlap = opt_attr_def(UnitAttr)
    """Set if the launch touches no element of the array both by a sum and in another way."""

    @property
    def plan(self) -> AccumulationPlan | None:
        return cast(PlanAttr, self.attributes["plan"]).data if "plan" in self.attributes else None

    def verify_(self) -> None:
        self.verify_indices()
        self.verify_block(self.values, "the values")
        require_kind(self.values[0], "fiu", "the value")


ATOMIC_KINDS = {
    **dict.fromkeys(["add", "min", "max", "exch", "cas"], "fiu"),
    **dict.fromkeys(["and", "or", "xor"], "iub"),
}
"""Each atomic operation, and the kinds of number that it takes."""


def verify_atomic(kind: str, values: tuple[Value, ...], result: Value) -> None:
    """Check the kind and the types of a `kernel.atomic` or a `machine.atomic`."""
    require(kind in ATOMIC_KINDS, f"the kind must be one of {', '.join(ATOMIC_KINDS)}")
    require_kind(result, ATOMIC_KINDS[kind], "the result", scalar=True)
    require_types(values, [result.type] * (2 if kind == "cas" else 1), "the values")


@irdl_op_definition
class AtomicOp(AccessOp):
    """Update one scalar atomically and give its old value.

    `cas` takes the expected value, compared bit for bit, and then the new one. `min` and `max`
    never replace a number by a NaN.
    """

    name = "kernel.atomic"
    EFFECTS: ClassVar[Effects] = Effects(updates=[0])
    kind = attr_def(StringAttr)
    result = result_def()
    residual = opt_attr_def(UnitAttr)
    """Set if the adjoint needs the result, so the forward launch saves it."""
    resolved = opt_attr_def(UnitAttr)
    """Set once the op that marks its winner follows it."""

    def verify_(self) -> None:
        self.verify_indices()
        self.verify_block(self.outputs, "the result")
        verify_atomic(self.kind.data, self.values, self.output)


@irdl_op_definition
class FenceOp(Op):
    """A memory fence. To a thread that synchronizes with this one by atomics, no access moves across it."""

    name = "kernel.fence"
    EFFECTS: ClassVar[Effects] = Effects(writes=[Resource.MEMORY_ORDER])
    STAGES: ClassVar[Stages] = ANY_STAGE


@irdl_op_definition
class PauseOp(Op):
    """A spin-wait hint: the thread is waiting for another, which must get the chance to run."""

    name = "kernel.pause"
    EFFECTS: ClassVar[Effects] = Effects(writes=[Resource.SCHEDULE])
    STAGES: ClassVar[Stages] = UNMAPPED


@irdl_op_definition
class DimOp(Op):
    """The extent of an array along one axis."""

    name = "kernel.dim"
    EFFECTS: ClassVar[Effects] = PURE
    STAGES: ClassVar[Stages] = UNMAPPED
    array = operand_def(ArrayType)
    axis = attr_def(IntegerAttr)
    result = result_def(i32)

    def verify_(self) -> None:
        require(0 <= self.integer("axis") < len(layout(self.array).shape), "the array has no such axis")


@irdl_op_definition
class IsActiveOp(IndexedOp):
    """Whether an element of an array that stands for a sparse grid is active. See `lower-grids`."""

    name = "kernel.is_active"
    EFFECTS: ClassVar[Effects] = PURE
    result = result_def(i1)

    def verify_(self) -> None:
        self.verify_indices()
        require(len(self.inputs) == 1 + layout(self.array).rank, "it takes one index for each axis")


@irdl_op_definition
class PrefetchOp(IndexedOp):
    """A hint that the body uses `rows` rows at some leading indices, and its next run those after them.

    It is ignored if the rows lie more than `most` bytes apart. With an index for each outer axis, the last
    is the number of a share of those rows, of which there are as many as a row has elements.
    """

    name = "kernel.prefetch"
    EFFECTS: ClassVar[Effects] = Effects(updates=[Resource.SCHEDULE])
    STAGES: ClassVar[Stages] = SOURCE | SCALAR_CPU
    rows = attr_def(IntegerAttr)
    most = attr_def(IntegerAttr)

    def verify_(self) -> None:
        require(self.inputs and isinstance(self.array.type, ArrayType), "the first operand must be an array")
        count = self.integer("index_count")
        rank = layout(self.array).rank
        require(0 < count == len(self.inputs) - 1 <= rank and rank > 1, "it takes the indices of a row")
        for index in self.indices:
            require_kind(index, "iu", "an index", scalar=True)


@irdl_op_definition
class AddressOp(IndexedOp):
    """The byte address of the block at some indices. An address is meaningful only if they are in bounds."""

    name = "kernel.address"
    EFFECTS: ClassVar[Effects] = PURE
    STAGES: ClassVar[Stages] = LOWERED & UNMAPPED
    result = result_def()

    def verify_(self) -> None:
        self.verify_indices(scalar=False)
        require_types(self.values, [], "the values")
        require(like(self.output.type, "i", 64) is self.output.type, "the result must be i64")
        lanes = info(self.output.type).lanes
        require(all(info(index.type).lanes in (0, lanes) for index in self.indices), "the lanes must match")


@irdl_op_definition
class ScratchOp(Op):
    """Privatization: whether the launch gave this worker an f64 copy of an array to sum into, and where.

    The copy of the element at `address` lies at `origin + address * (8 / element size)`. The runtime
    adds the copies to the array after the launch. A worker without a copy of its own may have the origin of
    one that all share, or else 0. Deterministic code for a GPU gets bins instead of a copy.
    """

    name = "kernel.scratch"
    EFFECTS: ClassVar[Effects] = PURE
    STAGES: ClassVar[Stages] = LOWERED & UNMAPPED
    array = operand_def(ArrayType)
    present = result_def(i1)
    origin = result_def(i64)


@irdl_op_definition
class LocalOp(Op):
    """Slots that belong to the thread, until the end of the block. They start out unspecified."""

    name = "kernel.local"
    EFFECTS: ClassVar[Effects] = PINNED
    STAGES: ClassVar[Stages] = ANY_STAGE
    result = result_def(LocalType)
    line = opt_attr_def(UnitAttr)
    """Set by `stream-rows`: a loop fills its n slots in each trip whose counter is a multiple of n."""


@irdl_op_definition
class GetOp(Op):
    """Read a slot of a local."""

    name = "kernel.get"
    EFFECTS: ClassVar[Effects] = Effects(reads=[0])
    STAGES: ClassVar[Stages] = ANY_STAGE
    local = operand_def(LocalType)
    slot = operand_def(i32)
    result = result_def()

    def verify_(self) -> None:
        require_types(self.outputs, [slots(self.local).element], "the result")


@irdl_op_definition
class SetOp(Op):
    """Write a slot of a local."""

    name = "kernel.set"
    EFFECTS: ClassVar[Effects] = Effects(writes=[0])
    STAGES: ClassVar[Stages] = ANY_STAGE
    local = operand_def(LocalType)
    slot = operand_def(i32)
    value = operand_def()

    def verify_(self) -> None:
        require_types([self.value], [slots(self.local).element], "the value")
