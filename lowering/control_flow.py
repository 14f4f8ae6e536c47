"""From structured loops and ifs to a control-flow graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine
from kerngrad.dialects.base import Op, Value, integer_attr, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.interfaces import (
    MAPPED,
    Stages,
)
from kerngrad.dialects.rewriting import KernelPass
from kerngrad.dialects.types import i1, i32
from kerngrad.lowering.branch_prediction import expected_condition


@dataclass(frozen=True)
class LowerControlFlow(KernelPass):
    """Turn loops, ifs and exits into blocks and branches.

    It takes a CPU worker or a CUDA entry point. In what it gives, every block can be reached and comes
    after those that dominate it. A branch gets the hint that `branch_prediction.py` has for it.

        %y = kernel.if %c : f32 {             machine.branch_if %c [^then, ^else]
          kernel.yield %a                   ^then:
        } else {                      ->      machine.jump %a [^join]
          kernel.yield %b                   ^else:
        }                                     machine.jump %b [^join]
                                            ^join(%y: f32):
    """

    name = "lower-control-flow"
    STAGES: ClassVar[Stages] = MAPPED

    def run(self, func: k.FuncOp) -> None:
        end = func.block.last_op
        if len(func.body.blocks) == 1 and isinstance(end, k.YieldOp):
            if [value.type for value in end.inputs] not in ([], [i32]) and "internal" not in func.attributes:
                raise self.refuse(end, "a function yields one i32 status or nothing")
            for op in walk(func.block):
                if isinstance(op, machine.BranchOp):
                    raise self.refuse(op, "a branch cannot stand among loops and ifs")
            _Flattener(func).run()
        elif nested := [op for block in func.body.blocks for op in ops(block) if _is_structured(op)]:
            raise self.refuse(nested[0], f"{nested[0].name} cannot stand among branches")


def _is_structured(op: Op) -> bool:
    return isinstance(op, k.IfOp | k.LoopOp | k.YieldOp | machine.ExitOp)


class _Flattener:
    """Builds the control-flow graph, by moving each op once to the end of the newest block."""

    def __init__(self, func: k.FuncOp) -> None:
        self.func = func
        self.b = Builder(func.block, func.location)
        self.afters: list[Block] = []
        """The block that follows each of the ops around the present one, outermost first."""

    def run(self) -> None:
        if (status := self.inline(self.func.block)) is not None:
            self.b.make(machine.ReturnOp, status)

    def inline(self, block: Block) -> tuple[Value, ...] | None:
        """Move the ops of `block`, and give what it yields, or None if its end is never reached."""
        b, body = self.b, ops(block)
        for op in body:
            block.detach_op(op)
        yielded, reached = None, True
        for op in body:
            b.location = op.location
            if not reached:
                pass
            elif type(op) is k.IfOp or type(op) is k.LoopOp:
                reached = self.nested(op)
            elif type(op) is k.YieldOp:
                yielded = op.inputs
            elif type(op) is machine.ExitOp:
                b.make(machine.ReturnOp, op.inputs)
                reached = False
            elif type(op) is machine.AbandonOp:
                self.jump(self.afters[op.integer("depth")])
                reached = False
            else:
                b.block.add_op(op)
                continue
            op.drop_all_references()
        return yielded

    def nested(self, op: k.IfOp | k.LoopOp) -> bool:
        """Flatten `op` and go on in a block after it, unless nothing leads there."""
        after = Block(arg_types=op.results.types)
        self.afters.append(after)
        if isinstance(op, k.IfOp):
            self.if_(op, after)
        else:
            self.loop(op, after)
        self.afters.pop()
        if after.first_use is None:
            return False
        self.start(after)
        _substitute(op.outputs, after.args)
        return True

    def if_(self, op: k.IfOp, after: Block) -> None:
        sources = op.blocks
        targets = [Block() if op.results or s.first_op is not s.last_op else after for s in sources]
        self.branch(op.inputs[0], targets, expected_condition(op))
        for source, target in zip(sources, targets, strict=True):
            if target is not after:
                self.start(target)
                if (values := self.inline(source)) is not None:
                    self.jump(after, values)

    def loop(self, op: k.LoopOp, after: Block) -> None:
        """Flatten a loop in rotated form: one test before the first trip, and one at the end of each."""
        b, (count, *initial) = self.b, op.inputs
        bounded = k.constant_value(count) != k.UNBOUNDED
        body, zero = Block(arg_types=op.operand_types), b.constant(0, count.type)
        self.choose(self.less(zero, count), body, [zero, *initial], after, initial)
        if body.first_use is None:
            return
        self.start(body)
        _substitute(op.block.args, body.args)
        if (yielded := self.inline(op.block)) is None:
            return
        b.location = op.location
        go, *carried = yielded
        counter = self.without_cse(k.AddOp, body.args[0], b.constant(1, count.type))
        if bounded and k.constant_value(go) != 0:
            more = self.less(counter, count)
            go = more if k.constant_value(go) else self.without_cse(k.AndOp, go, more)
        self.choose(go, body, [counter, *carried], after, carried)

    def less(self, x: Value, y: Value) -> Value:
        known = k.constant_value(x) is not None and k.constant_value(y) is not None
        return self.b.op(k.LtOp, x, y) if known else self.without_cse(k.LtOp, x, y)

    def without_cse(self, op: type[k.ElementwiseOp], x: Value, y: Value) -> Value:
        """Add an op without CSE, which might reuse one from a block that does not dominate this one."""
        type = i1 if op.PREDICATE else x.type
        return self.b.insert(op.create(operands=[x, y], result_types=[type], location=self.b.location)).output

    def start(self, block: Block) -> None:
        """Append a block to the function, and go on building in it."""
        self.func.body.add_block(block)
        self.b.block = block

    def jump(self, target: Block, values: Sequence[Value] = ()) -> None:
        self.b.insert(machine.JumpOp.create(operands=values, successors=[target], location=self.b.location))

    def branch(self, condition: Value, targets: Sequence[Block], expect: bool | None = None) -> None:
        attributes = {} if expect is None else {"expect": integer_attr(int(expect))}
        self.b.insert(
            machine.BranchIfOp.create(
                operands=[condition], attributes=attributes, successors=targets, location=self.b.location
            )
        )

    def choose(
        self, condition: Value, yes: Block, for_yes: Sequence[Value], no: Block, for_no: Sequence[Value]
    ) -> None:
        """Branch to one of two blocks. An edge that passes arguments is split by a block with a jump."""
        edges = [(yes, for_yes), (no, for_no)]
        if (known := k.constant_value(condition)) is not None:
            self.jump(*edges[not known])
            return
        steps = [Block() if values else target for target, values in edges]
        self.branch(condition, steps)
        for step, (target, values) in zip(steps, edges, strict=True):
            if step is not target:
                self.start(step)
                self.jump(target, values)


def _substitute(old: Sequence[Value], new: Sequence[Value]) -> None:
    for before, after in zip(old, new, strict=True):
        before.replace_all_uses_with(after)
