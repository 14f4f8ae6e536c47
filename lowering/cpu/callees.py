"""The vector versions of a kernel's functions, which the vectorizer builds as calls ask for them.

A version takes the mask of the running lanes, then a vector for each varying argument and a scalar for each
other. An index that is affine in the lane number is passed as its first lane, so that the callee's accesses
are still those of whole vectors.
"""

from collections.abc import Callable, Sequence
from typing import cast

from xdsl.ir import Block, Region

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value, ops, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.types import FUNCTION, i32, local_type
from kerngrad.lowering.cpu.lanes import Lanes, Strided

_MOST_STRIDED = 2
"""The most versions of a function for particular strides. Other calls share one that assumes none."""

Steps = tuple[int | None, ...]
"""For each argument of a version, its step from lane to lane, or None if that is not known."""
Copy = Callable[[Block, Sequence[Value], Value], Sequence[Value]]
"""It vectorizes a block, given its arguments and its mask, and gives what that yields."""


class Callee:
    """The vector versions of one function. They stand where the builder stood when this was made."""

    def __init__(self, v: Lanes, function: k.FunctionOp, copy: Copy) -> None:
        self.v, self.function, self.copy = v, function, copy
        self.place = v.b.insert(k.LocalOp.create(result_types=[local_type(i32, 1)]))
        """A placeholder, before which the versions go. It is dead code."""
        self.versions: dict[Steps, Value] = {}
        self.indexes = any(type(op) is k.AddressOp for op in k.reached(ops(function.block)))

    def call(self, op: k.CallOp) -> Sequence[Value]:
        """Build a call for the running lanes, and give its results."""
        v, parameters = self.v, self.function.block.args
        strides = [self._stride(*pair) for pair in zip(op.arguments, parameters, strict=True)]
        steps = tuple(stride and stride.step for stride in strides)
        if steps not in self.versions and len(self.versions) >= _MOST_STRIDED:
            strides, steps = [None] * len(steps), (None,) * len(steps)
        passed = [
            stride.first if stride else v.widen(new) if parameter in v.varying else new
            for stride, new, parameter in zip(strides, v.new(op.arguments), parameters, strict=True)
        ]
        if steps not in self.versions:
            self.versions[steps] = self._build(steps, [v.mask, *passed])
        results = v.b.call(self.versions[steps], [v.mask, *passed])
        return [
            v.widen(new) if old in v.varying else v.first_running(new)
            for new, old in zip(results, op.outputs, strict=True)
        ]

    def _stride(self, argument: Value, parameter: Value) -> Strided | None:
        if not self.indexes or parameter not in self.v.varying or parameter.type is not i32:
            return None
        stride = self.v.stride_of(argument)
        return stride if stride and stride.only_if is None and stride.step else None

    def _build(self, steps: Steps, passed: Sequence[Value]) -> Value:
        v, old, outer = self.v, self.function.block, self.v.b
        v.forget([*old.args, *(value for op in walk(old) for value in op.outputs)])
        # A builder of its own has no ops of the caller's to reuse, which might not dominate the function.
        v.b = b = Builder(Block(arg_types=[value.type for value in passed]), self.function.location)
        mask, *arguments = cast(Sequence[Value], b.entry.args)
        for n, (parameter, step) in enumerate(zip(old.args, steps, strict=True)):
            if step is not None:
                v.strided[parameter] = Strided(arguments[n], step)
                v.computed.add(parameter)
                arguments[n] = (v.iota() * step + Expr(b, v.widen(arguments[n]))).value
        b.yield_(self.copy(old, arguments, mask))
        v.b = outer
        version = k.FunctionOp.create(
            result_types=[FUNCTION],
            attributes=self.function.attributes,
            regions=[Region(b.entry)],
            location=self.function.location,
        )
        cast(Block, self.place.parent).insert_op_before(version, self.place)
        return version.output
