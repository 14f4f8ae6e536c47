"""Calls of functions that have derivative rules of their own.

The body of such a function is inlined like any other, between two ops that compute nothing:

    %inner = kernel.custom_begin %x : f32
    %value = kernel.floor %inner : f32
    %y = kernel.custom %x, %value {arity = 1, jvp = @snap_jvp} : f32

A rule is a `kernel.func` among the `rules` of the kernel. It takes the operands of the `kernel.custom`,
and then a tangent for each argument (`jvp`) or a cotangent for each result (`vjp`). It yields the
tangents of the results, or the cotangents of the arguments.
"""

from typing import ClassVar, cast

from xdsl.dialects.builtin import IntegerAttr, StringAttr, SymbolRefAttr
from xdsl.irdl import attr_def, irdl_op_definition, opt_attr_def, var_operand_def, var_result_def

from kerngrad.dialects.base import Op, Value, require, require_kind, require_types, walk
from kerngrad.dialects.interfaces import PURE, Effects
from kerngrad.dialects.kernel.control import FuncOp, yielded
from kerngrad.dialects.kernel.memory import LoadOp

RULE_KINDS = ("jvp", "vjp")


@irdl_op_definition
class CustomBeginOp(Op):
    """The start of a call with custom rules: its arguments, detached, since a rule accounts for them."""

    name = "kernel.custom_begin"
    EFFECTS: ClassVar[Effects] = PURE
    arguments = var_operand_def()
    detached = var_result_def()

    def verify_(self) -> None:
        for argument in self.inputs:
            require_kind(argument, "f", "an operand")
        require_types(self.outputs, [argument.type for argument in self.inputs], "the results")


@irdl_op_definition
class CustomOp(Op):
    """The end of a call with custom rules: the `values` of its body, with the rules' derivatives.

    The operands are the `arity` floats among the function's arguments, a value for each result, and
    whatever else the rules use. Without a rule, `refusal` tells the user why there is none.
    """

    name = "kernel.custom"
    EFFECTS: ClassVar[Effects] = PURE
    everything = var_operand_def()
    arity = attr_def(IntegerAttr)
    jvp = opt_attr_def(SymbolRefAttr)
    vjp = opt_attr_def(SymbolRefAttr)
    refusal = opt_attr_def(StringAttr)
    covered = var_result_def()

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The float arguments of the call."""
        return self.inputs[: self.integer("arity")]

    @property
    def values(self) -> tuple[Value, ...]:
        """The results of the call, as its inlined body computed them."""
        return self.inputs[self.integer("arity") :][: len(self.results)]

    def rule(self, kind: str) -> FuncOp | None:
        """The op's "jvp" or "vjp" rule, if it has one."""
        if (symbol := cast(SymbolRefAttr | None, self.attributes.get(kind))) is None:
            return None
        kernel, parent = None, self.parent_op()
        while parent is not None:
            kernel, parent = parent if isinstance(parent, FuncOp) else kernel, parent.parent_op()
        rules = kernel.rules if kernel else []
        return next((rule for rule in rules if rule.sym_name == symbol.root_reference), None)

    def loads(self, rule: FuncOp) -> dict[LoadOp, Value]:
        """The loads in one of the op's rules, each with the kernel's array that it reads."""
        operands: dict[Value, Value] = dict(zip(rule.block.args, self.inputs, strict=False))
        return {op: operands[op.array] for op in walk(rule.block) if type(op) is LoadOp}

    def verify_(self) -> None:
        fits = 0 <= self.integer("arity") <= len(self.inputs) - len(self.results)
        require(fits, "it needs `arity` arguments, and then a value for each result")
        require_types(self.outputs, [value.type for value in self.values], "the results")
        for value in self.arguments + self.values:
            require_kind(value, "f", "an argument or a value")
        kinds = [kind for kind in RULE_KINDS if kind in self.attributes]
        require(kinds or self.refusal, "it needs a rule or a refusal")
        for kind in kinds:
            rule = self.rule(kind)
            require(rule, f"the kernel has no rule {self.attributes[kind]}")
            assert rule is not None
            taken, given = (self.arguments, self.values)[:: 1 if kind == "jvp" else -1]
            require_types(rule.block.args, [v.type for v in self.inputs + taken], f"what the {kind} takes")
            require_types(yielded(rule.block), [v.type for v in given], f"what the {kind} yields")
