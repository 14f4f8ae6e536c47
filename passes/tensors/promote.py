"""SSA construction for local arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, walk
from kerngrad.dialects.expr import Expr
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, fresh_body, set_body
from kerngrad.dialects.types import i32, shape_of, tensor_type
from kerngrad.passes.legalize.atomics import updated
from kerngrad.passes.legalize.bounds import check_indices


@dataclass(frozen=True)
class PromoteArrays(ThreadPass):
    """Make the contents of each local array a tensor, which branches and loops carry as any other value.

    So no later pass needs to know of local arrays, and every mode differentiates them. Their bounds checks
    are inserted here. A function that shares a local array with its caller is inlined.

        %a = tensor.alloc {name = "a", ...}
        tensor.fill %a, %zero                ->    %zeros = kernel.constant 0.0 : tensor<8xf32>
        kernel.store %a[%j], %v                    %a = tensor.insert %zeros, %v, %j
        %w = kernel.load %a[%k]                    %w = tensor.extract %a, %k
    """

    name = "promote-arrays"

    def run(self, func: k.FuncOp) -> None:
        for each in (func, *func.rules):
            if any(type(op) is t.AllocOp for op in ops(each.block)):
                promoter, end = _Promoter(each, checked=not func.unchecked), each.block.last_op
                set_body(each, promoter.b, promoter.block(each.block, promoter.b.entry.args))
                assert end and each.block.last_op
                each.block.last_op.location = end.location


class _Promoter(Rebuilder):
    """Copies a function, and tracks the tensor that each local array holds."""

    def __init__(self, func: k.FuncOp, checked: bool) -> None:
        super().__init__(fresh_body(func), {})
        self._checked = checked
        self._contents: dict[Value, Value] = {}
        self._shapes = {op.output: op.shape for op in ops(func.block) if type(op) is t.AllocOp}
        self._inlined: set[Op] = set()
        self._written: dict[Op, dict[Value, None]] = defaultdict(dict)
        """The local arrays that each op may write, with those of the ops inside it."""
        self._survey(func)

    def _survey(self, func: k.FuncOp) -> None:
        """Find what each op writes, and the functions that use an array which some other code uses too."""
        users: dict[Value, set[Op]] = defaultdict(set)
        for op in walk(func.block):
            if op.inputs and op.inputs[0] in self._shapes and type(op) is not k.DimOp:
                top = k.outermost(op)
                users[op.inputs[0]].add(top if type(top) is k.FunctionOp else func)
        self._inlined = {user for found in users.values() if len(found) > 1 for user in found}

        def visit(op: Op) -> dict[Value, None]:
            found = self._written[op]
            for inner in (inner for region in op.regions for inner in ops(region.block)):
                found |= visit(inner)
            if type(op) is k.CallOp and op.callee in self._inlined:
                self._inlined.add(k.outermost(op) if type(k.outermost(op)) is k.FunctionOp else func)
                found |= self._written[op.callee]
            elif op.EFFECTS.writes and op.inputs and op.inputs[0] in self._shapes:
                found[op.inputs[0]] = None
            return found

        for op in ops(func.block):
            visit(op)

    def _held(self, array: Value) -> Value:
        # A 0-d array is held as a vector of one.
        type = tensor_type(k.layout(array).element, self._shapes[array] or (1,))
        return self._contents.get(array) or self.b.constant(0, type)

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is t.AllocOp or op in self._inlined:
            return op.outputs
        if type(op) is k.CallOp and op.callee in self._inlined:
            return self.block(op.callee.block, self.new(op.arguments))
        if type(op) is k.FunctionOp:
            outer, self._contents = self._contents, {}
            results, self._contents = super().op(op), outer
            return results
        if op.regions and self._written[op]:
            return self._carry(op, list(self._written[op]))
        if not op.inputs or op.inputs[0] not in self._shapes:
            return super().op(op)
        if type(op) is k.DimOp:
            return [self.b.constant(self._shapes[op.array][op.integer("axis")], i32)]
        if type(op) is t.FillOp:
            self._contents[op.array] = t.splat(self.b, self.values[op.value], self._shapes[op.array] or (1,))
            return ()
        assert isinstance(op, k.AccessOp)
        return self._access(op)

    def _carry(self, op: Op, arrays: Sequence[Value]) -> Sequence[Value]:
        """Copy a branch or a loop, with one more result for each of the `arrays` that it writes."""
        b, own, (control, *initial) = self.b, len(op.outputs), self.new(op.inputs)
        before, held = self._contents, [self._held(array) for array in arrays]

        def region(block: Block, arguments: Sequence[Value], contents: Sequence[Value]) -> list[Value]:
            self._contents = before | dict(zip(arrays, contents, strict=True))
            return [*self.block(block, arguments), *map(self._held, arrays)]

        if type(op) is k.IfOp:
            then, otherwise = op.blocks
            results = b.if_(control, lambda: region(then, (), held), lambda: region(otherwise, (), held))
        else:
            body = op.regions[0].block
            results = b.loop(
                control, initial + held, lambda i, rest: region(body, [i, *rest[:own]], rest[own:])
            )
        self._contents = before | dict(zip(arrays, results[own:], strict=True))
        return results[:own]

    def _access(self, op: k.AccessOp) -> Sequence[Value]:
        b, shape, whole = self.b, self._shapes[op.array], self._held(op.array)
        indices, values = self.new(op.indices), self.new(op.values)
        if self._checked and (made := t.allocation(op.array)):
            extents = [b.constant(extent, i32) for extent in shape]
            check_indices(b, indices, extents, k.layout(op.array).rank, made.label.data)
        steps, block = t.trailing_steps(len(shape), len(indices)), shape[len(indices) :]
        old = t.extract(b, whole, indices, steps, block) if op.outputs else None
        if values:
            part = values[0] if shape_of(values[0].type) == block else t.pack(b, values, block)
            if type(op) is k.AtomicOp and old is not None:
                part = updated(op.kind.data, Expr(b, old), values).value
            self._contents[op.array] = t.insert(b, whole, part, indices, steps, type(op) is k.AccumulateOp)
        if old is None:
            return ()
        return [old] if old.type is op.outputs[0].type else t.unpack(b, old)
