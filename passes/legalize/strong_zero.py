"""Expands autodiff's own ops into plain arithmetic, with strong zeros: 0 times infinity or NaN is 0."""

import math
from dataclasses import dataclass

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rule, ThreadPass, dce, formula, rewrite
from kerngrad.dialects.types import is_float


@dataclass(frozen=True)
class ExpandStrongZero(ThreadPass):
    """Expand each product of a derivative and a slope so that a zero derivative stays zero.

    The guard is left out where the slope is known to be finite. It goes on the slope, so that the
    product can still fuse with the sum that it feeds. A difference of two products is not fused, so that
    equal ones cancel. `detach`, arithmetic fences, custom rules and the shares of ties have done their work,
    and go too.

        %p = kernel.scale %d, %s    ->    %t = kernel.guard %d, %s
                                          %p = kernel.mul %d, %t
    """

    name = "expand-strong-zero"

    def run(self, func: k.FuncOp) -> None:
        products: dict[Value, tuple[Expr, Expr]] = {}
        pairs: set[Value] = set()

        def remember(d: Expr, slope: Expr) -> Expr:
            product = d * slope
            if product.value is not d.value:
                products[product.value] = d, slope
            return product

        def scale(d: Expr, slope: Expr) -> Expr:
            return remember(d, slope if _is_finite(slope.value) else d.apply(k.GuardOp, slope))

        def pair(x: Expr, y: Expr) -> Expr:
            product = y.apply(k.GuardOp, x.apply(k.GuardOp, x * y))
            pairs.add(product.value)
            return product

        def are_products(x: Expr, y: Expr) -> bool:
            return all(term.value in products or term.value in pairs for term in (x, y))

        def may_be_negated(x: Expr) -> bool:
            return x.value in pairs or type(producer(products[x.value][0].value)) is k.NegOp

        def add(x: Expr, y: Expr) -> Expr | None:
            if x.value is y.value and (square := products.get(x.value)):  # from a vector's length, say
                return remember(square[0] + square[0], square[1])
            if are_products(x, y) and (may_be_negated(x) or may_be_negated(y)):
                return None
            for product, addend in ((y, x), (x, y)):
                if factors := products.get(product.value):
                    return factors[0].apply(k.FmaOp, factors[1], addend)
            return None

        def subtract(x: Expr, y: Expr) -> Expr | None:
            factors = None if are_products(x, y) else products.get(y.value)
            return factors and (-factors[0]).apply(k.FmaOp, factors[1], x)

        rules: dict[type[Op], Rule] = {
            k.ScaleOp: formula(scale),
            k.PairOp: formula(pair),
            k.AddOp: formula(add),
            k.SubOp: formula(subtract),
            k.SplitMinOp: formula(lambda x, y, share: x.apply(k.MinOp, y)),
            k.SplitMaxOp: formula(lambda x, y, share: x.apply(k.MaxOp, y)),
            k.DetachOp: formula(lambda x: x),
            k.ArithmeticFenceOp: formula(lambda x: x),
            k.RecordedOp: formula(lambda x, recorded: recorded),
            k.CustomBeginOp: lambda b, op: op.inputs,
            k.CustomOp: lambda b, op: op.values,
        }
        rewrite(func, rules)
        if func.rule_table:
            func.detach_region(func.rule_table)
        dce(func)


def _is_finite(value: Value, depth: int = 4) -> bool:
    """Whether `value` is provably neither NaN nor infinite."""
    op = producer(value)
    if type(op) is k.ConstantOp:
        return math.isfinite(op.number.data)
    if type(op) is k.ConvertOp:
        return not is_float(op.operand.type)
    if depth and type(op) is k.SelectOp:
        return all(_is_finite(choice, depth - 1) for choice in op.inputs[1:])
    return (
        bool(depth)
        and type(op) in (k.NegOp, k.CopysignOp)
        and op is not None
        and _is_finite(op.inputs[0], depth - 1)
    )
