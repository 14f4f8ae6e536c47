"""`kopt`, with a `test` dialect of ops that no pass has been written for. They declare more or less."""

import sys
from typing import ClassVar

from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def, result_def

from kerngrad.compiler import kopt
from kerngrad.dialects.base import Op, defined_ops
from kerngrad.dialects.interfaces import PURE, Effects, Resource
from kerngrad.dialects.kernel import AccessOp, NegOp, StoreOp
from kerngrad.dialects.text import context
from kerngrad.passes.autodiff import memory
from kerngrad.passes.autodiff.registry import REGISTRY


@irdl_op_definition
class BarrierOp(Op):
    """Declares nothing, and so may do anything."""

    name = "test.barrier"


@irdl_op_definition
class FenceOp(Op):
    """A barrier that declares its effects, but not its derivatives."""

    name = "test.fence"
    EFFECTS: ClassVar[Effects] = Effects(writes=[Resource.MEMORY_ORDER])


@irdl_op_definition
class GroupSumOp(Op):
    """Pure, with no verdict on its derivatives."""

    name = "test.group_sum"
    EFFECTS: ClassVar[Effects] = PURE
    operand = operand_def()
    result = result_def()


@irdl_op_definition
class ClearOp(Op):
    """Writes its array, but does not say where."""

    name = "test.clear"
    EFFECTS: ClassVar[Effects] = Effects(writes=[0])
    array = operand_def()


@irdl_op_definition
class StreamOp(AccessOp):
    """A new kind of store, with no verdict on its derivatives."""

    name = "test.stream"
    EFFECTS: ClassVar[Effects] = StoreOp.EFFECTS


@irdl_op_definition
class FlipOp(Op):
    """A negation that declares everything."""

    name = "test.flip"
    EFFECTS: ClassVar[Effects] = PURE
    operand = operand_def()
    result = result_def()


@irdl_op_definition
class ScatterOp(AccessOp):
    """A new kind of store that has derivatives, but no way to resolve a conflict."""

    name = "test.scatter"
    EFFECTS: ClassVar[Effects] = StoreOp.EFFECTS


def flip_tangent(forward, op):
    forward.tangents[op.output] = forward.b.op(NegOp, *forward.dense(op.inputs))


def flip_adjoint(sweep, op):
    sweep.repeat(op)
    return lambda cotangents: cotangents.add(op.operand, sweep.b.op(NegOp, *cotangents.dense(op.outputs)))


REGISTRY.define(
    FlipOp,
    activity=lambda graph, op: graph.link(op.inputs, op.outputs),
    tangent=flip_tangent,
    adjoint=flip_adjoint,
)
REGISTRY.define(
    ScatterOp, activity=memory.activity, tangent=memory.store_tangent, adjoint=memory.write_adjoint
)
context().load_dialect(Dialect("test", defined_ops("test")))
sys.exit(kopt.main())
