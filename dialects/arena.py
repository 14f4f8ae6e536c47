"""Frees the IR that a compile has finished with.

IR is full of reference cycles, and Python's collector takes as long to free an op as a pass to build it.
Unlinking it by hand takes a sixth of that. So an arena lists the ops that `creation.create` makes, and takes
apart those that end up outside any module. IR that is to outlive an arena's block must be in a module.
"""

from __future__ import annotations

import threading
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation


class _Thread(threading.local):
    ops: list[Operation] | None = None
    """The list of the arena that this thread has entered."""


thread = _Thread()


class Arena:
    """A `with` block that frees the dead ops of this and earlier blocks when it ends."""

    def __init__(self) -> None:
        self._ops: list[Operation] = []

    def __enter__(self) -> None:
        self._outer, thread.ops = thread.ops, self._ops

    def __exit__(self, *_: object) -> None:
        thread.ops = self._outer
        ops, self._ops = self._ops, []
        is_live: dict[Block | None, bool] = {None: False}
        for block in {op.parent for op in ops}:
            if block is not None:
                is_live[block] = isinstance(block.get_toplevel_object(), ModuleOp)
        self._ops = [op for op in ops if is_live[op.parent]]
        dead: list[Any] = [op for op in ops if not is_live[op.parent]]
        for op in dead:
            for value, use in zip(op._operands, op._operand_uses, strict=False):
                before, after = use._prev_use, use._next_use
                if before is None:
                    value.first_use = after
                else:
                    before._next_use = after
                if after is not None:
                    after._prev_use = before
            op._operands = op._operand_uses = op.results = op.outputs = ()
            op.parent = op._prev_op = op._next_op = None


def discard(module: ModuleOp) -> None:
    """Empty a module, so that its ops are dead."""
    module.body.detach_block(0)
