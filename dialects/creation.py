"""Quick equivalents of xDSL's `Operation.create`, `Operation.clone`, and the ways to put an op in a block.

They set xDSL's private fields, so a test compares their results with xDSL's own, field by field.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import TypeVar, cast

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation

from kerngrad.dialects import arena
from kerngrad.dialects.locations import UNKNOWN

OpT = TypeVar("OpT", bound=Operation)

_NONE: Mapping[str, Attribute] = MappingProxyType({})
_new = object.__new__

# xDSL compares these by identity too, but in Python, which takes a twentieth of a pass's time.
for _node in SSAValue, Operation, Block, Region:
    _node.__hash__, _node.__eq__ = object.__hash__, object.__eq__  # type: ignore[method-assign]


def create(
    cls: type[OpT],
    *,
    operands: Sequence[SSAValue] = (),
    result_types: Sequence[Attribute] = (),
    properties: Mapping[str, Attribute] = _NONE,
    attributes: Mapping[str, Attribute] = _NONE,
    location: LocationAttr | None = None,
    successors: Sequence[Block] = (),
    regions: Sequence[Region] = (),
) -> OpT:
    """A new op that is in no block."""
    op = _new(cls)
    op._operands = values = SSAValues(operands)
    uses: list[Use] = []
    for operand in values:
        use = _new(Use)  # Its constructor would take as long as all the rest.
        use._operation, use._index, use._prev_use = op, len(uses), None
        following = use._next_use = operand.first_use
        operand.first_use = use
        if following is not None:
            following._prev_use = use
        uses.append(use)
    op._operand_uses = tuple(uses)
    results: list[OpResult] = []
    for type in result_types:
        result = _new(OpResult)
        result.first_use, result._type, result.op, result.index = None, type, op, len(results)
        results.append(result)
    op.results = SSAValues(results)
    op.outputs = tuple(results)  # type: ignore[attr-defined]  # See `Op.outputs`.
    op.properties = {**properties} if properties else {}
    op.attributes = {**attributes} if attributes else {}
    op.location = UNKNOWN if location is None else location
    if successors:
        op.successors = successors
    for region in regions:
        op.add_region(region)
    if _has_defaults(cls):
        op.__post_init__()  # type: ignore[no-untyped-call]
    if (listed := arena.thread.ops) is not None:
        listed.append(op)
    return op


@cache
def _has_defaults(cls: type[Operation]) -> bool:
    """Whether `__post_init__` may have anything to fill in."""
    if not issubclass(cls, IRDLOperation) or cls.__post_init__ is not IRDLOperation.__post_init__:
        return True
    definition = cls.get_irdl_definition()
    fields = [*definition.properties.values(), *definition.attributes.values()]
    return any(field.default_value is not None for field in fields)


def append(block: Block, op: Operation) -> None:
    """Add an op that is in no block to the end of one."""
    assert op.parent is None
    op.parent = block
    last = op._prev_op = block._last_op
    if last is None:
        block._first_op = op
    else:
        last._next_op = op
    block._last_op = op


def insert_before(anchor: Operation, op: Operation) -> None:
    """Add an op that is in no block just before another."""
    block, previous = anchor.parent, anchor._prev_op
    assert op.parent is None and block is not None
    op.parent, op._prev_op, op._next_op, anchor._prev_op = block, previous, anchor, op
    if previous is None:
        block._first_op = op
    else:
        previous._next_op = op


def clone(op: OpT) -> OpT:
    """A deep copy of an op. Each value inside it must be defined before it is used, as in structured IR."""
    values: dict[SSAValue, SSAValue] = {}

    def copy(op: OpT) -> OpT:
        new = create(
            type(op),
            operands=[values.get(operand, operand) for operand in op._operands],
            result_types=[result._type for result in op.results],
            properties=op.properties,
            attributes=op.attributes,
            location=op.location,
            regions=[Region([*map(copy_block, region.blocks)]) for region in op.regions]
            if op.regions
            else (),
        )
        rename(op.results, new.results)
        return new

    def copy_block(block: Block) -> Block:
        new, op = Block(arg_types=block.arg_types), block._first_op
        rename(block.args, new.args)
        while op is not None:
            assert not op._successors
            append(new, copy(cast(OpT, op)))
            op = op._next_op
        return new

    def rename(old: Sequence[SSAValue], new: Sequence[SSAValue]) -> None:
        for theirs, ours in zip(old, new, strict=True):
            values[theirs] = ours
            if theirs._name is not None:
                ours._name = theirs._name

    result = copy(op)
    values.clear()  # The functions above refer to one another, and so would keep it until a collection.
    return result
