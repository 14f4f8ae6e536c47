"""The quick constructor of ops leaves the IR just as xDSL's own does."""

import dataclasses
from pathlib import Path

import pytest
from xdsl.dialects import llvm
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, Region, Use

from kerngrad.dialects import creation, machine
from kerngrad.dialects import kernel as k
from kerngrad.dialects.text import parse_module, print_module
from kerngrad.dialects.types import f32

pytestmark = pytest.mark.cpu_only


def built(kind, create, append):
    """A block with three ops of a kind, each of which has some of everything."""
    block, target = Block(arg_types=[f32]), Block()
    x = y = block.args[0]
    for count in range(3):
        op = create(
            kind,
            operands=[x, y, x][: count + 1],
            result_types=[f32, f32],
            attributes={"mark": UnitAttr()} if count else {},
            successors=[target] * count,
            regions=[Region() for _ in range(count)],
        )
        append(block, op)
        y = op.results[1]
    return block


def fields(item, seen):
    """All that can be reached from a part of the IR, with a number for each object that comes again."""
    if isinstance(item, tuple):
        return type(item), [fields(each, seen) for each in item]
    if not isinstance(item, Operation | Block | Region | Use) and not hasattr(item, "first_use"):
        return item
    if id(item) in seen:
        return seen[id(item)]
    seen[id(item)] = len(seen)
    names = sorted({*vars(item), *(field.name for field in dataclasses.fields(item))} - {"outputs"})
    return type(item), {name: fields(getattr(item, name), seen) for name in names}


@pytest.mark.parametrize("kind", [k.AddOp, k.LoopOp, machine.JumpOp, llvm.FAddOp, llvm.LoadOp, llvm.CallOp])
def test_every_field_is_as_xdsl_sets_it(kind):
    expected = built(kind, Operation.create.__func__, Block.add_op)
    assert fields(built(kind, creation.create, creation.append), {}) == fields(expected, {})


def test_an_op_is_inserted_as_xdsl_does_it():
    def inserting(insert):
        def append(block, op):
            insert(block.last_op, op) if block.last_op else block.add_op(op)

        return fields(built(k.AddOp, creation.create, append), {})

    assert inserting(creation.insert_before) == inserting(lambda at, op: at.parent.insert_op_before(op, at))


def test_a_clone_is_as_xdsl_makes_it():
    module = parse_module((Path(__file__).parents[2] / "lit/dialects/kernel.mlir").read_text())
    assert print_module(creation.clone(module), locations=True) == print_module(
        module.clone(), locations=True
    )
    assert creation.clone(module).is_structurally_equivalent(module)
