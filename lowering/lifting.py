"""Lambda lifting: from the closures in a kernel to functions of the module."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import machine, simd
from kerngrad.dialects.base import Op, Value, producer, string_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.interfaces import MAPPED, Stages
from kerngrad.dialects.rewriting import KernelPass, copy_op, replace
from kerngrad.dialects.types import i1
from kerngrad.lowering.call_graph import captures


@dataclass(frozen=True)
class LiftFunctions(KernelPass):
    """Move each `kernel.function` to the module, with what it captures as more arguments.

    It takes a CPU worker or a CUDA entry point. Constants and the words of a worker's arguments are
    rematerialized instead of passed, and unused arguments are dropped. A function that may stop its thread
    gets a first result that says so, and then its caller stops too.

        %f = kernel.function (%t: f32) {            %y = machine.call %x, %a {callee = "f.1"}
          %s = kernel.mul %t, %a                    ...
          kernel.yield %s                     ->    kernel.func @f.1(%t: f32, %a: f32) {internal} {
        }                                             %s = kernel.mul %t, %a
        %y = kernel.call %f, %x                       kernel.yield %s
    """

    name = "lift-functions"
    STAGES: ClassVar[Stages] = MAPPED

    def run(self, func: k.FuncOp) -> None:
        functions = [op for op in walk(func.block) if type(op) is k.FunctionOp]
        for function in reversed(functions):
            if function.output.first_use is None:
                _erase(function)
        # A callee stands before its callers, so what it captures is in their bodies by their turn.
        for function in functions:
            if function.parent is not None:
                self._lift(func, function)

    def _lift(self, func: k.FuncOp, function: k.FunctionOp) -> None:
        module, block = cast(ModuleOp, func.parent_op()), function.block
        exits = [op for op in walk(block) if type(op) in (machine.ExitOp, machine.AbandonOp)]
        for op in exits:
            if _form(op) != _form(exits[0]) or None in _form(op)[-1]:
                raise self.refuse(op, "a function must stop its thread in one way, with a constant status")
        status = [(k.constant_value(x) or 0, x.type) for op in exits[:1] for x in op.inputs]
        if exits:
            _return_flag(block, exits)
        used = [argument.first_use is not None for argument in block.args]
        for argument in [argument for argument in block.args if argument.first_use is None]:
            block.erase_arg(argument)
        captured = _close(function)
        name = string_attr(f"{re.sub(r'[^A-Za-z_]', '_', function.label.data) or 'f'}.{len(module.ops)}")
        types = [value.type for value in k.yielded(block)]
        for call in function.calls:
            b = Builder(func.block, call.location)
            b.block, b.anchor = cast(Block, call.parent), call
            passed = [value for value, is_used in zip(call.arguments, used, strict=True) if is_used]
            results = b.make(machine.CallOp, [*passed, *captured], types, {"callee": name})
            if exits:
                _stop_if(b, results[0], exits[0], [b.constant(*each) for each in status])
            replace(call, results[bool(exits) :])
        attributes = {"sym_name": name, "internal": UnitAttr()}
        attributes |= {key: func.attributes[key] for key in ("rank", "stage")}
        body = function.detach_region(0)
        _erase(function)
        module.body.block.add_op(
            k.FuncOp.create(attributes=attributes, regions=[body], location=function.location)
        )


def _erase(function: k.FunctionOp) -> None:
    cast(Block, function.parent).detach_op(function)
    function.drop_all_references()


def _form(op: Op) -> tuple[type[Op], object, list[k.Number | None]]:
    return type(op), op.attributes, list(map(k.constant_value, op.inputs))


def _stop_if(b: Builder, condition: Value, stop: Op, operands: Sequence[Value]) -> None:
    b.if_(condition, lambda: b.make(type(stop), operands, (), stop.attributes))


def _return_flag(block: Block, exits: Sequence[Op]) -> None:
    """Make a function return at each of its `exits`, and give as its first result whether it did."""
    b, end = Builder(block), cast(Op, block.last_op)
    for op in exits:
        b.block, b.anchor, b.location = cast(Block, op.parent), op, op.location
        b.make(machine.ExitOp, [b.constant(1, i1), *(b.constant(0, value.type) for value in end.inputs)])
        replace(op, ())
    end.operands = [b.constant(0, i1), *end.inputs]


def _close(function: k.FunctionOp) -> list[Value]:
    """Make a function's body use nothing from outside, and give the values that it now takes instead."""
    block, free = function.block, captures(function)
    body, b = list(walk(block)), Builder(block, function.location)
    b.anchor = block.first_op
    inner: dict[Value, Value] = {}
    captured: list[Value] = []

    def bring_in(value: Value) -> Value:
        if value not in inner:
            if (op := producer(value)) and _is_rematerialized(op):
                inner.update(zip(op.outputs, copy_op(b, op, list(map(bring_in, op.inputs))), strict=True))
            else:
                inner[value] = block.insert_arg(value.type, len(block.args))
                inner[value].name_hint = value.name_hint
                captured.append(value)
        return inner[value]

    for value in free:
        bring_in(value)
    for op in body:
        for position, value in enumerate(op.inputs):
            if value in inner:
                op.operands[position] = inner[value]
    return captured


def _is_rematerialized(op: Op) -> bool:
    """Whether a callee repeats an op, as that costs less than an argument at every call."""
    if type(op) is machine.LoadOp:
        return op.invariant is not None
    if type(op) is k.AddOp:  # the address of such a load
        return producer(op.lhs) is None and k.constant_value(op.rhs) is not None
    return type(op) in (k.ConstantOp, simd.SplatOp, simd.IotaOp)
