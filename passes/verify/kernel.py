"""The verifier: each op's own rules, the structure around it, the function's stage, and SSA dominance."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, walk
from kerngrad.dialects.interfaces import (
    VECTORIZED,
    Stage,
)
from kerngrad.dialects.locations import frames
from kerngrad.dialects.types import ArrayType, info, shape_of
from kerngrad.language.errors import CompileError

_VALID: dict[object, object] = {}
"""The element-wise ops that have passed, which depends only on their types. It keeps those alive."""


@dataclass(frozen=True)
class VerifyKernel(ModulePass):
    """Check types, structure, SSA dominance and that each op is legal, at any level of the IR.

    It changes nothing, and raises at the location of the first op that is wrong:

        %y = kernel.add %x, %n : f32    // the operands must be (f32, f32), not (f32, i32)
    """

    name = "verify-kernel"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        verify(op)


def verify(module: ModuleOp) -> None:
    """Raise a `CompileError` at the first op of a module that is invalid."""
    if len(module.regions) != 1 or len(module.body.blocks) != 1:
        raise _error(module, "it must have one block")
    for op in module.ops:
        if not isinstance(op, k.FuncOp) and op.name not in ("llvm.func", "llvm.mlir.global"):
            raise _error(op, "only functions may stand at the top of a module")
        _verify_op(op, set())
        for func in (op, *op.rules) if isinstance(op, k.FuncOp) else ():
            _verify_stage(func)


def _verify_stage(func: k.FuncOp) -> None:
    """Check that each op of a function, and each vector, is legal at the function's stage."""
    stage = func.stage
    for op in (op for block in func.body.blocks for op in walk(block)):
        if not isinstance(op, Op) or stage not in op.STAGES:
            raise _error(op, f"it is not legal at stage {stage}")
        if stage not in VECTORIZED and any(info(value.type).lanes for value in op.outputs):
            raise _error(op, f"vectors are not legal at stage {stage}")
        if stage is not Stage.THREAD and any(shape_of(value.type) for value in op.outputs):
            raise _error(op, f"tensors are not legal at stage {stage}")


def _verify_rules(table: Region) -> None:
    """Check a kernel's custom rules. They may refer to one another, so all forms come before any contents."""
    for rule in table.ops:
        if not isinstance(rule, k.FuncOp) or rule.stage is not Stage.THREAD or len(rule.regions) != 1:
            raise _error(rule, "only plain functions may stand among a kernel's rules")
        _verify_form(rule)
        for op in walk(rule.block):
            if not op.is_repeatable():
                raise _error(op, "a rule cannot write to an array or draw a random number")
    for rule in table.ops:
        _verify_region(rule, rule.regions[0], set())


def _error(op: Operation, message: str) -> CompileError:
    return CompileError(f"invalid {op.name}: {message}", frames(op.location))


def _verify_op(op: Operation, visible: set[SSAValue]) -> None:
    """Check an op and its regions, given the `visible` values, whose definitions dominate it."""
    for position, operand in enumerate(op.operands):
        if operand not in visible:
            raise _error(op, f"operand {position} is not defined on every path to its use")
    _verify_form(op)
    if type(op) is not t.AllocOp and any(isinstance(result.type, ArrayType) for result in op.results):
        raise _error(op, "only an argument of the kernel or a tensor.alloc can be an array")
    regions = list(op.regions)
    if isinstance(op, k.FuncOp) and op.rule_table:
        _verify_rules(regions.pop())
    for region in regions:
        _verify_region(op, region, visible)


def _verify_form(op: Operation) -> None:
    """Run an op's own verifier, and report its failure at the op's location."""
    form = None
    if isinstance(op, k.ElementwiseOp) and not (
        op.attributes or op.properties or op.regions or op._successors
    ):
        types = [value.type for value in op.inputs + op.outputs]
        if (form := (type(op), len(op.results), *map(id, types))) in _VALID:
            return
    try:
        op.verify_()
    except VerifyException as error:
        raise _error(op, str(error).strip().splitlines()[-1]) from None
    if form:
        _VALID[form] = types


def _verify_region(owner: Operation, region: Region, visible: set[SSAValue]) -> None:
    """Check a region's terminators and branches, and then its blocks, down the dominator tree."""
    blocks = list(region.blocks)
    for block in blocks:
        last = block.last_op
        if last is None or not last.has_trait(IsTerminator):
            raise _error(last or owner, "its block does not end with a terminator")
        if any(successor.parent is not region or successor is blocks[0] for successor in last.successors):
            raise _error(last, "it can branch only within its region, and not to the entry")
    if not blocks:
        return
    children = _dominator_tree(blocks)
    # A block sees what its dominators define. Entries that are lists undo a block's definitions.
    pending: list[Block | list[SSAValue]] = [blocks[0]]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            visible.difference_update(item)
        else:
            pending += [_verify_block(item, visible), *children.pop(item)]
    for block in children:
        raise _error(block.first_op or owner, "its block cannot be reached")


def _verify_block(block: Block, visible: set[SSAValue]) -> list[SSAValue]:
    """Check a block's ops. Adds the values that it defines to `visible`, and gives them."""
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    for op in block.ops:
        if op.next_op is not None and (type(op) is k.YieldOp or op.successors or op.name == "llvm.return"):
            raise _error(op, "it must be the last op of its block")
        if op.regions and type(op) not in (k.IfOp, k.LoopOp, k.FunctionOp):
            raise _error(op, "it cannot stand inside a function")
        _verify_op(op, visible)
        defined += op.results
        visible.update(op.results)
    return defined


def _dominator_tree(blocks: list[Block]) -> dict[Block, list[Block]]:
    """The blocks that each block immediately dominates, by iterating over a reverse postorder."""
    children: dict[Block, list[Block]] = {block: [] for block in blocks}
    if len(blocks) == 1:
        return children
    successors = {block: list(block.last_op.successors) for block in blocks if block.last_op}
    postorder: list[Block] = []
    predecessors: dict[Block, list[Block]] = {blocks[0]: []}
    path = [blocks[0]]
    while path:
        if not successors[path[-1]]:
            postorder.append(path.pop())
        elif (successor := successors[path[-1]].pop()) in predecessors:
            predecessors[successor].append(path[-1])
        else:
            predecessors[successor] = [path[-1]]
            path.append(successor)
    number = {block: position for position, block in enumerate(postorder)}
    parent, changed = {blocks[0]: blocks[0]}, True
    while changed:
        changed = False
        for block in postorder[-2::-1]:
            common, *others = (source for source in predecessors[block] if source in parent)
            for other in others:
                while common is not other:
                    common, other = sorted((common, other), key=number.__getitem__)
                    common = parent[common]
            changed |= parent.get(block) is not common
            parent[block] = common
    for block in postorder[:-1]:
        children[parent[block]].append(block)
    return children
