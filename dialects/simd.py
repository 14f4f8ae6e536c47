"""The simd dialect: ops across the lanes of a vector, and memory accesses for all lanes at once.

Element-wise work on vectors uses the kernel dialect's own ops. A mask is a vector of booleans. A lane
that is masked off touches no memory, and what it holds or loads is unspecified.
"""

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import Dialect
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    var_operand_def,
    var_result_def,
)

from kerngrad.dialects.base import Op, Value, defined_ops, require, require_kind, require_types
from kerngrad.dialects.interfaces import (
    PURE,
    VECTORIZED,
    Effects,
    Resource,
    Stages,
)
from kerngrad.dialects.types import i32, i64, info, u64, with_lanes


def _lanes(vector: Value, kinds: str = "fiub") -> int:
    """Check that a value is a vector of one of the `kinds`, and give its number of lanes."""
    require_kind(vector, kinds, "each lane")
    require(info(vector.type).lanes, f"{vector.type} is not a vector")
    return info(vector.type).lanes


class LaneOp(Op):
    """A pure op that makes a vector, or works across the lanes of one."""

    EFFECTS: ClassVar[Effects] = PURE
    STAGES: ClassVar[Stages] = VECTORIZED
    result = result_def()


@irdl_op_definition
class SplatOp(LaneOp):
    """A scalar in every lane."""

    name = "simd.splat"
    scalar = operand_def()

    def verify_(self) -> None:
        _lanes(self.output)
        require_types(self.inputs, [with_lanes(self.output.type, 0)], "the operand")


@irdl_op_definition
class IotaOp(LaneOp):
    """The lane numbers: 0, 1, 2 and so on."""

    name = "simd.iota"

    def verify_(self) -> None:
        _lanes(self.output, "iu")


@irdl_op_definition
class RampOp(LaneOp):
    """Evenly spaced addresses: `first + step * lane`. An access through them works out each as a scalar."""

    name = "simd.ramp"
    first = operand_def(i64)
    step = operand_def(i64)

    def verify_(self) -> None:
        require_types(self.outputs, [with_lanes(i64, _lanes(self.output))], "the result")


@irdl_op_definition
class ExtractOp(LaneOp):
    """One lane of a vector."""

    name = "simd.extract"
    vector = operand_def()
    lane = operand_def(i32)

    def verify_(self) -> None:
        _lanes(self.vector)
        require_types(self.outputs, [with_lanes(self.vector.type, 0)], "the result")


@irdl_op_definition
class InsertOp(LaneOp):
    """A vector with one lane replaced."""

    name = "simd.insert"
    vector = operand_def()
    lane = operand_def(i32)
    scalar = operand_def()

    def verify_(self) -> None:
        _lanes(self.vector)
        require_types([self.scalar], [with_lanes(self.vector.type, 0)], "the scalar")
        require_types(self.outputs, [self.vector.type], "the result")


@irdl_op_definition
class FillOp(LaneOp):
    """A vector in which each lane that is masked off repeats the first that is not."""

    name = "simd.fill"
    vector = operand_def()
    mask = operand_def()

    def verify_(self) -> None:
        require(_lanes(self.vector) == _lanes(self.mask, "b"), "the mask must be as long as the vector")
        require_types(self.outputs, [self.vector.type], "the result")


@irdl_op_definition
class BitsOp(LaneOp):
    """A mask as an integer, with lane 0 in its lowest bit."""

    name = "simd.bits"
    mask = operand_def()

    def verify_(self) -> None:
        require(_lanes(self.mask, "b") <= 64, "the mask may have 64 lanes")
        require_types(self.outputs, [u64], "the result")


@irdl_op_definition
class LowestOp(LaneOp):
    """The first lane that is on in what `simd.bits` gives, or 64 if none is."""

    name = "simd.lowest"
    bits = operand_def(u64)

    def verify_(self) -> None:
        require_types(self.outputs, [i32], "the result")


@irdl_op_definition
class ShiftOp(LaneOp):
    """A vector moved toward its higher lanes, or its lower ones if `by` is negative. Zeros fill it up."""

    name = "simd.shift"
    vector = operand_def()
    by = attr_def(IntegerAttr)

    def verify_(self) -> None:
        _lanes(self.vector)
        require_types(self.outputs, [self.vector.type], "the result")


@irdl_op_definition
class FoldOp(LaneOp):
    """A vector of floats, cut into parts of the result's length, which are summed in its type."""

    name = "simd.fold"
    vector = operand_def()

    def verify_(self) -> None:
        lanes = _lanes(self.vector, "f")
        require(len(self.outputs) == 1, "it has one result")
        part = _lanes(self.outputs[0], "f")
        is_wide = info(self.outputs[0].type).bits >= info(self.vector.type).bits
        require(is_wide, "the result's floats must be no narrower")
        require(not lanes % part, "the result's length must divide the other's")


REDUCTIONS = {"any": "b", "all": "b", "add": "fiu", "max": "iu"}
"""Each reduction, and the kinds of number that it takes. `add` may sum in any order."""


@irdl_op_definition
class ReduceOp(LaneOp):
    """All lanes combined into one scalar."""

    name = "simd.reduce"
    vector = operand_def()
    kind = attr_def(StringAttr)

    def verify_(self) -> None:
        require(self.kind.data in REDUCTIONS, f"the kind must be one of {', '.join(REDUCTIONS)}")
        _lanes(self.vector, REDUCTIONS[self.kind.data])
        require_types(self.outputs, [with_lanes(self.vector.type, 0)], "the result")


class MemoryOp(Op):
    """A masked access in which each lane moves a record of consecutive scalars of one type.

    Vector k holds scalar k of every record. With one address, the records of the lanes follow one another
    from there. With a vector of addresses, each lane has its own: a gather or a scatter.
    """

    STAGES: ClassVar[Stages] = VECTORIZED

    def verify_records(self, moved: tuple[Value, ...]) -> None:
        address, mask = self.inputs[:2]
        lanes = _lanes(mask, "b")
        require(address.type in (i64, with_lanes(i64, lanes)), "the address must be i64, or one per lane")
        require(moved and _lanes(moved[0], "fiu") == lanes, "it must move vectors as long as the mask")
        require_types(moved, [moved[0].type] * len(moved), "the vectors")


@irdl_op_definition
class LoadOp(MemoryOp):
    """A masked vector load, or a gather. At least one lane must be on."""

    name = "simd.load"
    EFFECTS: ClassVar[Effects] = Effects(reads=[Resource.MEMORY])
    address = operand_def()
    mask = operand_def()
    loaded = var_result_def()

    def verify_(self) -> None:
        self.verify_records(self.outputs)


@irdl_op_definition
class StoreOp(MemoryOp):
    """A masked vector store, or a scatter."""

    name = "simd.store"
    EFFECTS: ClassVar[Effects] = Effects(writes=[Resource.MEMORY])
    address = operand_def()
    mask = operand_def()
    values = var_operand_def()

    def verify_(self) -> None:
        self.verify_records(self.inputs[2:])


@irdl_op_definition
class AddToOp(MemoryOp):
    """A masked vector addition, or a scatter-add, to memory that no other worker uses. Lanes may collide."""

    name = "simd.add_to"
    EFFECTS: ClassVar[Effects] = Effects(updates=[Resource.MEMORY])
    address = operand_def()
    mask = operand_def()
    values = var_operand_def()

    def verify_(self) -> None:
        self.verify_records(self.inputs[2:])


@irdl_op_definition
class AddTotalsOp(Op):
    """Add the sum of each vector's lanes to a record, in memory that no other worker uses.

    Vectors that were converted from f32 may be summed as such.
    """

    name = "simd.add_totals"
    EFFECTS: ClassVar[Effects] = Effects(updates=[Resource.MEMORY])
    STAGES: ClassVar[Stages] = VECTORIZED
    address = operand_def(i64)
    values = var_operand_def()
    cached = opt_attr_def(UnitAttr)
    """Set by `cache-lane-sums` if the sums may reach memory as late as the end of the launch."""

    def verify_(self) -> None:
        values = self.inputs[1:]
        lanes = _lanes(values[0], "f") if values else 0
        require(lanes >= 4 and lanes.bit_count() == 1, "it takes vectors of 4, 8, 16 or more lanes")
        require_types(values, [values[0].type] * len(values), "the vectors")


@irdl_op_definition
class PackOp(MemoryOp):
    """A compress-store of the lanes that are on. What follows them, up to a whole vector, is unspecified."""

    name = "simd.pack"
    EFFECTS: ClassVar[Effects] = Effects(writes=[Resource.MEMORY])
    address = operand_def(i64)
    mask = operand_def()
    value = operand_def()

    def verify_(self) -> None:
        self.verify_records(self.inputs[2:])


Simd = Dialect("simd", defined_ops("simd"))
