"""An adjoint that says where a NaN or an infinity comes from."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr, where
from kerngrad.dialects.locations import frames
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.dialects.types import i32, is_float, local_type
from kerngrad.passes.autodiff.singular import refuse_derivative
from kerngrad.passes.optimize.inline import inline
from kerngrad.passes.tensors.lower import LowerTensors
from kerngrad.protocol.code import Role

_MESSAGE = (
    "a derivative became NaN or infinite here\n"
    "A value or a slope on this line is not finite. Keep its operands in range, as kg.sqrt(x + 1e-12) does."
)


@dataclass(frozen=True)
class CheckNan(ThreadPass):
    """Make an adjoint fail at the line that gave rise to a NaN or an infinity which reaches a shadow.

    Beside each float goes its origin: 0 if it is finite, and else the number of the line that first made a
    value on its way non-finite. So one that a select or a zero derivative discards is never reported.

        %d = kernel.div %a, %b                    %d = kernel.div %a, %b
        kernel.accumulate %x_shadow[%i], %d  ->   %finite = kernel.isfinite %d
                                                  %origin = kernel.select %finite, %zero, %line
                                                  kernel.accumulate %x_shadow[%i], %d
                                                  ...
                                                  kernel.check %no_origin, %i {error = "gradient"}
    """

    name = "check-nan"

    def run(self, func: k.FuncOp) -> None:
        if all(extra.role is not Role.SHADOW for extra in func.extra_arrays().values()):
            raise self.refuse(func, "it takes an adjoint, with shadows: run autodiff-reverse first")
        inline(func, k.functions_in(func.block))  # so that each line is known with its chain of calls
        LowerTensors().run(func)
        shadows = {array for array, extra in func.extra_arrays().items() if extra.role is Role.SHADOW}
        b = fresh_body(func)
        tracker = _OriginTracker(b, shadows)
        tracker.block(func.block, b.entry.args)
        reported_origin = tracker.reported_origin()
        for number, b.location in tracker.lines.values():
            refuse_derivative(func, reported_origin.eq(number), _MESSAGE)
        set_body(func, b)


class _OriginTracker(Rebuilder):
    """Copies an adjoint, and computes beside each float its origin, as taint tracking does."""

    def __init__(self, b: Builder, shadows: set[Value]) -> None:
        super().__init__(b, {})
        self.lines: dict[object, tuple[int, LocationAttr]] = {}
        self._shadows = shadows
        self._zero = b.constant(0, i32)
        self._origins: dict[Value, Value] = {}
        """The origin of each new float, and for each new local of floats a local of origins."""
        (self._reported,) = b.make(k.LocalOp, (), [local_type(i32, 1)])
        b.set(self._reported, self._zero, self._zero)

    def reported_origin(self) -> Expr:
        """The origin of the first non-finite value that the thread has written to a shadow."""
        return Expr(self.b, self.b.get(self._reported, self._zero))

    def op(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.new(op.inputs)
        if type(op) is k.IfOp:
            then, otherwise = op.blocks
            found = b.if_(operands[0], lambda: self._region(then), lambda: self._region(otherwise))
            return self._unpacked(found, len(op.outputs))
        if type(op) is k.LoopOp:
            count, body = len(op.outputs), op.block
            found = b.loop(
                operands[0],
                self._packed(operands[1:]),
                lambda i, carried: self._region(body, [i, *self._unpacked(carried, count)]),
            )
            return self._unpacked(found, count)
        results = super().op(op)
        if type(op) is k.LocalOp and is_float(k.slots(op.output).element):
            (self._origins[results[0]],) = b.make(k.LocalOp, (), [local_type(i32, k.slots(op.output)[1])])
        elif type(op) is k.SetOp and is_float(op.value.type):
            b.set(self._origins[operands[0]], operands[1], self._origin(operands[2]))
        elif isinstance(op, k.AccessOp) and op.array in self._shadows and op.EFFECTS.writes:
            origins = [self._origin_of_result(value, [self._origin(value)]) for value in self.new(op.values)]
            b.set(self._reported, self._zero, self._first([self.reported_origin().value, *origins]))
        for result in results:
            if type(op) not in (k.ConstantOp, k.LocalOp) and is_float(result.type) and result not in operands:
                self._origins[result] = self._origin_of_result(result, self._inherited(op, operands))
        return results

    def _inherited(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        """The origins that an op's results take over from its operands."""
        if type(op) is k.GetOp:
            return [self.b.get(self._origins[operands[0]], operands[1])]
        if type(op) is k.SelectOp:
            return [self.b.select(operands[0], *map(self._origin, operands[1:]))]
        return [self._origin(operand) for operand in operands]

    def _origin_of_result(self, value: Value, inherited: Sequence[Value]) -> Value:
        """The origin of `value`: 0 if it is finite, or else the first one `inherited`, or else this line."""
        b = self.b
        line = tuple((frame.filename, frame.lineno) for frame in frames(b.location))
        number, _ = self.lines.setdefault(line, (len(self.lines) + 1, b.location))
        origin = self._first([*inherited, b.constant(number, i32)])
        return b.select(b.op(k.IsFiniteOp, value), self._zero, origin)

    def _first(self, origins: Sequence[Value]) -> Value:
        """The first of `origins` that is not 0, or 0 if all are."""
        found = Expr(self.b, origins[-1])
        for origin in (Expr(self.b, each) for each in reversed(origins[:-1])):
            found = where(origin.eq(0), found, origin)
        return found.value

    def _origin(self, value: Value) -> Value:
        return self._origins.get(value, self._zero)

    # Ifs and loops carry the origins of their floats after their own values.

    def _region(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        outer = dict(self._origins)  # The builder may give an outer value again, whose origin must dominate.
        yielded = self._packed(self.block(block, arguments))
        self._origins = outer
        return yielded

    def _packed(self, values: Sequence[Value]) -> list[Value]:
        return [*values, *(self._origin(value) for value in values if is_float(value.type))]

    def _unpacked(self, packed: Sequence[Value], count: int) -> Sequence[Value]:
        floats = [value for value in packed[:count] if is_float(value.type)]
        self._origins.update(zip(floats, packed[count:], strict=True))
        return packed[:count]
