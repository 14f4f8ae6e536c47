"""Batching of a kernel, for `vmap`: one launch does the work of the launches of all slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, walk
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, dce, set_body
from kerngrad.dialects.types import ArrayType, array_type, i32, u64
from kerngrad.passes.configure.positions import arrays_at
from kerngrad.protocol.requests import BatchAxis


@dataclass(frozen=True)
class AddBatchAxis(ThreadPass):
    """Give a launch an axis that runs over the slices of a batch, and some arrays a leading axis to match.

    It takes what `prepare` gives, so bounds checks and draws are those of one slice already. With
    `{arrays=1}`, for a shared `w`:

        %i = kernel.thread_id {axis = 0}          %slice = kernel.thread_id {axis = 0}
                                                  %i = kernel.thread_id {axis = 1}
        %n = kernel.dim %y {axis = 0}       ->    %n = kernel.dim %y {axis = 1}
        %v = kernel.load %w[%i]                   %v = kernel.load %w[%i]
        kernel.store %y[%i], %v                   kernel.store %y[%slice, %i], %v

    Attributes:
        arrays: those that get the axis, which must include all that the kernel writes.
        packed: the 0-d ones among them whose slices lie side by side, so that their stride is static.
        axis: where the launch has the axis. See `BatchAxis`.
        seed_step: how far the seeds of neighbouring slices lie apart. With 0 all draw the same numbers.
    """

    name = "add-batch-axis"

    arrays: tuple[int, ...] = ()
    packed: tuple[int, ...] = ()
    axis: str = "first"
    seed_step: int = 0

    def run(self, func: k.FuncOp) -> None:
        self._check(func)
        rank, place = func.integer("rank"), BatchAxis(self.axis)
        packed = arrays_at(self, func, self.packed)
        types = {array: _batch_type(array, array in packed) for array in arrays_at(self, func, self.arrays)}
        for each in (func, *self._reachable_rules(func, types)):
            batcher = _Batcher(each, types, place, rank)
            if each is func and self.seed_step:
                batcher.seed = _seed_position(func), self.seed_step
            set_body(each, batcher.b, batcher.block(each.block, batcher.b.entry.args))
            each.attributes["rank"] = integer_attr(rank + (place is not BatchAxis.ONLY))
            dce(each)
        earlier = [axis.value.data + (place is BatchAxis.FIRST) for axis in func.batch_axes or ()]
        axes = sorted({*earlier, rank if place is BatchAxis.LAST else 0})
        func.attributes["batch_axes"] = ArrayAttr(map(integer_attr, axes))

    def _check(self, func: k.FuncOp) -> None:
        """Refuse options that do not suit the kernel."""
        if self.axis not in list(BatchAxis):
            raise self.refuse(func, f"the axis must be one of {', '.join(BatchAxis)}")
        if self.axis == BatchAxis.ONLY and func.integer("rank") != 1:
            raise self.refuse(func, "the batch can replace only the one axis of a launch")
        if func.extras or func.integer("rank") >= k.MOST_AXES:
            raise self.refuse(func, "the kernel has extra arrays, or too many axes")
        if self.seed_step and _seed_position(func) < 0:
            raise self.refuse(func, "the kernel has no seed, as expand-random gives it")
        chosen = set(arrays_at(self, func, self.arrays))
        for op in walk(func.block):
            if type(op) is k.RandomOp:
                raise self.refuse(op, "it takes a kernel whose draws have been expanded")
            if isinstance(op, k.AccessOp) and op.EFFECTS.writes:
                for array in (each for each in op.inputs if isinstance(each.type, ArrayType)):
                    if array not in chosen:
                        raise self.refuse(op, f"all slices would write `{func.name_of(array)}`")

    def _reachable_rules(self, func: k.FuncOp, types: dict[Value, Attribute]) -> list[k.FuncOp]:
        """Drop the custom rules that no call uses, and give the rest. `types` gains the arrays they take."""
        reached = [func]
        for caller in reached:
            for call in (op for op in walk(caller.block) if type(op) is k.CustomOp):
                for rule in filter(None, map(call.rule, k.RULE_KINDS)):
                    pairs = list(zip(rule.block.args, call.inputs, strict=False))
                    if rule not in reached:
                        reached.append(rule)
                        types.update((inner, types[outer]) for inner, outer in pairs if outer in types)
                    if any(types.get(inner) is not types.get(outer) for inner, outer in pairs):
                        raise self.refuse(call, "the calls of a rule must agree on which arrays are batched")
        for rule in func.rules:
            if rule not in reached:
                func.regions[1].block.detach_op(rule)
        return reached[1:]


def _seed_position(func: k.FuncOp) -> int:
    """The position among the arguments of the seed, which is the last scalar but one. -1 if there is none."""
    scalars = [n for n, argument in enumerate(func.block.args) if not isinstance(argument.type, ArrayType)]
    return scalars[-2] if len(scalars) > 1 and func.block.args[scalars[-2]].type is u64 else -1


def _batch_type(array: Value, is_packed: bool) -> Attribute:
    """The type of an array with one more leading axis."""
    old = k.layout(array)
    stride = old.block_bytes(0) if is_packed and not old.rank else None
    return array_type(old.element, (None, *old.shape), (stride, *old.strides), old.overlapping, old.padded)


class _Batcher(Rebuilder):
    """Copies a function into a body whose arguments have new `types`, and indexes those by the slice."""

    def __init__(self, func: k.FuncOp, types: Mapping[Value, Attribute], place: BatchAxis, rank: int) -> None:
        block = Block(arg_types=[types.get(argument, argument.type) for argument in func.block.args])
        for old, new in zip(func.block.args, block.args, strict=True):
            new.name_hint = old.name_hint
        super().__init__(Builder(block, func.location), {})
        self._types, self._place = types, place
        self._arguments, self._axis = func.block.args, rank if place is BatchAxis.LAST else 0
        self.seed: tuple[int, int] | None = None
        """The position of the seed among the arguments, and its step from slice to slice."""
        self.slice.name_hint = "slice"

    @property
    def slice(self) -> Value:
        return self.b.thread_id(self._axis)

    def op(self, op: Op) -> Sequence[Value]:
        b = self.b
        if self.seed and self._arguments[position := self.seed[0]] in op.inputs:  # in a function too
            offset = Expr(b, self.slice).convert(u64) * self.seed[1]
            self.values[self._arguments[position]] = (Expr(b, b.entry.args[position]) + offset).value
        if isinstance(op, k.LaunchAxisOp):
            if self._place is BatchAxis.ONLY:
                return [b.constant(int(type(op) is k.LaunchDimOp), i32)]
            axis = op.integer("axis") + (self._place is BatchAxis.FIRST)
            return b.make(type(op), (), [i32], {"axis": integer_attr(axis)})
        if type(op) is k.DimOp and op.array in self._types:
            return [b.dim(self.values[op.array], op.integer("axis") + 1)]
        if isinstance(op, k.IndexedOp) and op.array in self._types:
            array, *rest = self.new(op.inputs)
            attributes = op.attributes | {"index_count": integer_attr(len(op.indices) + 1)}
            return b.make(type(op), [array, self.slice, *rest], op.results.types, attributes)
        return super().op(op)
