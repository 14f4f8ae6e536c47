"""A pass for tests that moves arbitrary stretches of a kernel into functions, just before it is lowered."""

import random

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import ops, string_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.rewriting import Rebuilder, hoist, hoistable, replace
from kerngrad.dialects.types import info


def outline(func, seed=0):
    """Outline runs of ops at every depth. A top-level number is passed or captured by chance."""
    rng = random.Random(seed)

    def visit(block):
        for op in ops(block):
            for region in op.regions if type(op) is not k.FunctionOp else ():
                visit(region.block)
        run = []
        for op in ops(block):
            stays = type(op) in (k.YieldOp, k.FunctionOp) or not fixed.isdisjoint(op.outputs)
            stays = stays or not all(info(value.type).bits for value in op.outputs)
            # A loop that threads may leave early stays in the kernel, where it can be regrouped.
            stays = stays or (type(op) is k.LoopOp and block is func.block and _may_break(op))
            if run and (stays or rng.random() < 0.1):
                _outline(func, run, fixed, rng)
                run = []
            run += [] if stays else [op]

    fixed = hoistable(func, lambda op: op.EFFECTS.pure and type(op) is not k.ThreadIdOp)
    visit(func.block)


def _may_break(loop):
    return k.constant_value(k.yielded(loop.block)[0]) is None


def _outline(func, run, fixed, rng):
    inner = [each for op in run for each in (op, *(x for r in op.regions for x in walk(r.block)))]
    own = {value for op in inner for value in (*op.outputs, *(x for r in op.regions for x in r.block.args))}
    free = list(dict.fromkeys(value for op in inner for value in op.inputs if value not in own))
    outer = {value for value in free if func.block in (value.owner, value.owner.parent)}
    numbers = [value for value in free if info(value.type).bits and value not in fixed]
    passed = [value for value in numbers if value not in outer or rng.random() < 0.7]
    if any(value not in outer and value not in fixed and value not in passed for value in free):
        return  # It uses a local of an inner block.
    results = [x for op in run for x in op.outputs if any(use.operation not in inner for use in x.uses)]
    b = Builder(func.block, run[0].location)
    b.anchor = k.outermost(run[0])

    def body(arguments):
        known = {value: value for value in (*func.block.args, *outer)}
        copier = Rebuilder(b, {x: hoist(b, x, known) for x in free if x not in passed})
        copier.values.update(zip(passed, arguments, strict=True))
        for op in run:
            b.location = op.location
            copier.values.update(zip(op.outputs, copier.op(op), strict=True))
        return copier.new(results)

    function = b.function([value.type for value in passed], {"name": string_attr("part")}, body)
    b.block, b.anchor = run[0].parent, run[0]
    for old, new in zip(results, b.call(function, passed), strict=True):
        old.replace_all_uses_with(new)
    for op in reversed(run):
        replace(op, op.outputs)
