"""Bufferization: tensors become loops over a thread's locals."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from xdsl.ir import Attribute, Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, integer_attr, ops, producer, walk
from kerngrad.dialects.kernel import AccumulationPlan
from kerngrad.dialects.rewriting import Rebuilder, Rule, ThreadPass, dce, fresh_body, rewrite, set_body
from kerngrad.dialects.tensor import loop_nest
from kerngrad.dialects.types import LocalType, Shape, element_of, f32, f64, i32, i64, info, is_float, shape_of
from kerngrad.passes.analysis.accesses import Accesses, counted_loop
from kerngrad.passes.analysis.uniformity import varying
from kerngrad.passes.summation import BLOCK
from kerngrad.passes.tensors import products
from kerngrad.passes.tensors.lifetimes import (
    Lifetimes,
    is_fusible,
    is_outer_product,
    origins,
    sink_terms,
    used_inside,
)
from kerngrad.passes.tensors.views import Buffer, Index, Indices, Placement, Reader, View, for_each

_DEEPEST = 32
"""The longest chain of ops that is fused into one loop. A view is read by recursion."""
_MOST_COPIED = 1024
"""The most components of a thread's own load that are copied to a local, if they are read more than once."""
_PRIVATIZING = AccumulationPlan.PRIVATIZED, AccumulationPlan.MAYBE_PRIVATIZED
_MARKS: dict[type[Op], Rule] = {
    k.CustomBeginOp: lambda b, op: op.inputs,
    k.CustomOp: lambda b, op: op.values,
    k.SingularOp: lambda b, op: [op.value] if op.integer("order") else None,
}
"""What remains of the ops that only guide autodiff, which has finished by now."""


@dataclass(frozen=True)
class LowerTensors(ThreadPass):
    """Replace tensors by locals, and their ops by loops, so that the code does not grow with their size.

    Element-wise ops are fused into the loop that consumes them. A part of a tensor, and a load from an array
    that the kernel does not write, are read where they lie. An insertion, a branch or a loop updates a
    tensor in place if that is its last use. `products.py` tells of matrix products.

        %v = kernel.load %x[%i] : tensor<64xf32>        kernel.loop %c < %sixty_four {
        %s = kernel.sin %v : tensor<64xf32>       ->      %v = kernel.load %x[%i, %c] : f32
        kernel.store %y[%i], %s                           %s = kernel.sin %v : f32
                                                          kernel.store %y[%i, %c], %s
                                                        }
    """

    name = "lower-tensors"

    register: int = 0
    """The f32 values in one of a CPU's registers, or 0 for a GPU. It decides how products are blocked."""
    outer: bool = True
    """Whether to make `tensor.accumulate_outer`s, in which threads sum their products together."""

    def run(self, func: k.FuncOp) -> None:
        if not any(shape_of(value.type) for op in walk(func.block) for value in op.outputs):
            return
        for op in ops(func.block):
            signature = (*op.block.args, *k.yielded(op.block)) if type(op) is k.FunctionOp else ()
            if any(shape_of(value.type) for value in signature):
                raise self.refuse(op, "a function that takes or gives a tensor must be inlined first")
        rewrite(func, _MARKS)
        # A value takes two registers (see `choose_width`), of 32 with AVX-512 and otherwise perhaps 16.
        lowering = _Lowering(func, block=6 if 0 < self.register < 16 else 8, outer=self.outer)
        set_body(func, lowering.b, lowering.block(func.block, lowering.b.entry.args))
        if lowering.product_bits:
            func.attributes["product_bits"] = integer_attr(lowering.product_bits)
        dce(func)


class _Scope:
    """The state of one block while it is lowered."""

    def __init__(self, block: Block, owned: Mapping[Value, Buffer]) -> None:
        self.lifetimes = Lifetimes(block)
        self.owned = dict(owned)
        """The tensors whose buffers this block may overwrite, once they are dead."""
        self.deferred: list[Value] = []
        """The tensors that are views of others' buffers."""
        self.position = 0

    def last_use(self, value: Value) -> int:
        return self.lifetimes.last_use.get(value, -1)


class _Lowering(Rebuilder):
    """Copies a kernel. Scalars have their `values`, and tensors their `views`."""

    scope: _Scope

    def __init__(self, func: k.FuncOp, block: int, outer: bool) -> None:
        super().__init__(fresh_body(func), {})
        self.views: dict[Value, View] = {}
        self.product_bits = 0
        """The width of the widest scalars in a blocked product, or 0 if there is none."""
        self._rows, self._outer = block, outer
        self._terms = sink_terms(func)
        self._accesses = Accesses(func)
        self._varying: set[Hashable] = varying(func)
        self._stacks: dict[Value, Buffer] = {}
        """The buffer of each local whose slots hold tensors."""
        self._scopes: list[_Scope] = []

    # Blocks and ownership

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        return self._region(block, arguments, {}, {})

    def _region(
        self,
        block: Block,
        scalars: Sequence[Value],
        owned: Mapping[Value, Buffer],
        results: Mapping[int, Buffer],
    ) -> list[Value]:
        """Copy a block, and give the scalars that it yields. Its tensors go to `results`, by position."""
        self.values.update(zip((x for x in block.args if not shape_of(x.type)), scalars, strict=True))
        self._scopes.append(scope := _Scope(block, owned))
        self.scope = scope
        *body, end = ops(block)
        for scope.position, op in enumerate(body):
            self.b.location = op.location
            self.values.update(
                zip((x for x in op.outputs if not shape_of(x.type)), self.op(op), strict=False)
            )
        given = [(end.inputs[n], buffer) for n, buffer in results.items()]
        self._move([(self.views[x], buffer) for x, buffer in given if type(producer(x)) is not t.EmptyOp])
        self._scopes.pop()
        self.scope = self._scopes[-1] if self._scopes else scope
        return self.new([value for value in end.inputs if not shape_of(value.type)])

    def _move(self, pairs: Sequence[tuple[View, Buffer]]) -> None:
        """Write each view to its buffer, as if all were read before any is written."""
        moves = [(view, buffer) for view, buffer in pairs if view is not buffer.view]
        overwritten = {buffer.local for _, buffer in moves}
        saved = [Buffer.copy_of(self.b, view).view if view.reads & overwritten else view for view, _ in moves]
        for view, (_, buffer) in zip(saved, moves, strict=True):
            for_each(self.b, view, buffer.write)

    def _own(self, value: Value, buffer: Buffer) -> None:
        self.views[value], self.scope.owned[value] = buffer.view, buffer

    def _define(self, value: Value, view: View, is_deferred: bool) -> None:
        if is_deferred:
            self.views[value] = view
            self.scope.deferred += [value] * bool(view.reads)
        else:
            self._own(value, Buffer.copy_of(self.b, view))

    def _steal(self, value: Value) -> Buffer | None:
        """The buffer of a tensor that the present op uses last. The live views of it get copies."""
        scope = self.scope
        if value not in scope.owned or scope.last_use(value) > scope.position:
            return None
        buffer, live = (
            scope.owned.pop(value),
            [x for x in scope.deferred if scope.last_use(x) >= scope.position],
        )
        scope.deferred = []
        for other in live:
            self._define(other, self.views[other], buffer.local not in self.views[other].reads)
        return buffer

    def _writable(self, value: Value, is_read_later: bool) -> Buffer:
        """A buffer with a tensor's components, which the present op may overwrite."""
        return (not is_read_later and self._steal(value)) or Buffer.copy_of(self.b, self.views[value])

    def _buffer(self, type: Attribute) -> Buffer:
        return Buffer(self.b, shape_of(type), element_of(type))

    def _cheap(self, view: View) -> View:
        """A view that may be read many times."""
        return Buffer.copy_of(self.b, view).view if view.cost else view

    # Ops

    def op(self, op: Op) -> Sequence[Value]:
        """Lower an op, and give those of its results that are not tensors."""
        if type(op) is k.IfOp:
            return self._if(op)
        if type(op) is k.LoopOp:
            return self._loop(op)
        if not any(_holds_tensors(value.type) for value in op.inputs + op.outputs):
            return super().op(op)
        if op in self._terms:
            return ()
        if is_fusible(op):
            self._fuse(op)
            return ()
        if (rule := _RULES.get(type(op))) is None:
            raise LowerTensors().refuse(op, f"it cannot take a tensor in {op.name}")
        return rule(self, op) or ()

    def _if(self, op: k.IfOp) -> Sequence[Value]:
        results, owned = dict[int, Buffer](), dict[Value, Buffer]()
        for n, result in enumerate(op.outputs):
            if shape_of(result.type):
                for origin in (x for side in op.blocks for x in origins(k.yielded(side)[n], side)):
                    if n not in results and (buffer := self._steal(origin)):
                        results[n] = owned[origin] = buffer
                results[n] = results.get(n) or self._buffer(result.type)
        then, otherwise = op.blocks
        scalars = self.b.if_(
            self.values[op.condition],
            lambda: self._region(then, (), owned, results),
            lambda: self._region(otherwise, (), owned, results),
        )
        for n, buffer in results.items():
            self._own(op.outputs[n], buffer)
        return scalars

    def _loop(self, op: k.LoopOp) -> Sequence[Value]:
        buffers, inside = dict[int, Buffer](), set(used_inside(op))
        for n, value in enumerate(op.inputs):
            if shape_of(value.type):
                buffers[n] = self._writable(value, value in inside or value in op.inputs[n + 1 :])
        owned: dict[Value, Buffer] = {op.block.args[n]: buffer for n, buffer in buffers.items()}
        self.views.update((argument, buffer.view) for argument, buffer in owned.items())
        count, *initial = self.new([value for value in op.inputs if not shape_of(value.type)])
        scalars = self.b.loop(
            count, initial, lambda i, rest: self._region(op.block, [i, *rest], owned, buffers)
        )
        for n, buffer in buffers.items():
            self._own(op.outputs[n - 1], buffer)
        return scalars

    def _fuse(self, op: Op) -> None:
        """Give a view to the result of a fusible op, and a copy if reading that view would repeat work."""
        is_fused = op.output in self.scope.lifetimes.fused
        if type(op) is k.LoadOp:
            view = self._loaded(op)
            is_constant = not self._accesses.writes(self._accesses.group[op.array])
            stays = is_fused or not view.cost or prod(view.shape) > _MOST_COPIED
            return self._define(op.output, view, is_constant and stays)
        if type(op) is t.ExtractOp:
            view = self.views[op.whole].part(shape_of(op.output.type), self._placement(op, op.output))
        elif type(op) is t.MatmulOp:
            x, y = (self._cheap(self.views[operand]) for operand in op.inputs)
            view, is_fused = products.outer_product(x, y, bool(op.strong_zero)), True
        else:
            view = self._elementwise(op)
        self._define(op.output, view, not view.cost or (is_fused and view.cost < _DEEPEST))

    def _elementwise(self, op: Op) -> View:
        element, operands = (
            element_of(op.output.type),
            [self.views.get(x) or self.values[x] for x in op.inputs],
        )
        views = [operand for operand in operands if isinstance(operand, View)]

        def component(read: Reader, indices: Indices) -> Value:
            b, scalars = read.b, [read(x, indices) if isinstance(x, View) else x for x in operands]
            outer, b.location = b.location, op.location
            if isinstance(op, k.ElementwiseOp):
                result = b.op(type(op), *scalars, type=element)
            else:
                (result,) = b.make(type(op), scalars, [element], op.attributes)
            b.location = outer
            return result

        is_free = type(op) is k.ConvertOp and type(producer(op.inputs[0])) is k.LoadOp
        cost = max(view.cost for view in views) + (not is_free)
        return View(
            shape_of(op.output.type), element, component, cost, frozenset().union(*(v.reads for v in views))
        )

    def _repeated(self, op: k.ConstantOp | t.SplatOp) -> None:
        element = element_of(op.output.type)
        scalar = (
            self.values[op.scalar] if isinstance(op, t.SplatOp) else self.b.constant(op.number.data, element)
        )
        self.views[op.output] = View(shape_of(op.output.type), element, lambda *_: scalar)

    def _pack(self, op: t.PackOp) -> None:
        buffer = self._buffer(op.output.type)
        for indices, value in zip(_all_indices(buffer.view.shape), self.new(op.inputs), strict=True):
            buffer.write(indices, value)
        self._own(op.output, buffer)

    def _unpack(self, op: t.UnpackOp) -> Sequence[Value]:
        view, read = self.views[op.whole], Reader(self.b)
        view = view if type(producer(op.whole)) is k.LoadOp else self._cheap(view)
        pairs = zip(_all_indices(view.shape), op.outputs, strict=True)
        return [read(view, at) if x.first_use else self.b.constant(0, x.type) for at, x in pairs]

    def _placement(self, op: t.PartOp, part: Value) -> Placement:
        b, starts = self.b, []
        ranges = t.start_ranges(shape_of(op.whole.type), shape_of(part.type), op.steps)
        for start, (low, high) in zip(op.starts, ranges, strict=True):
            loop, new = counted_loop(start), self.values[start]
            if low or not loop or not 0 < (k.constant_value(loop.count) or 0) <= high + 1:
                new = b.op(k.MinOp, b.op(k.MaxOp, new, b.constant(low, i32)), b.constant(high, i32))
            starts.append(Index.of(new))
        return Placement(tuple(starts), op.steps)

    def _extract(self, op: t.ExtractOp) -> Sequence[Value]:
        return [Reader(self.b)(self.views[op.whole], self._placement(op, op.output)(()))]

    def _insert(self, op: t.InsertOp) -> None:
        b, buffer, place = self.b, self._writable(op.whole, op.part is op.whole), self._placement(op, op.part)

        def write(indices: Indices, value: Value) -> None:
            at = place(indices)
            buffer.write(at, b.op(k.AddOp, Reader(b)(buffer.view, at), value) if op.add else value)

        for_each(b, self._view(op.part), write)
        self._own(op.output, buffer)

    def _view(self, value: Value) -> View:
        """The view of a tensor, or of a scalar as a tensor with no axes."""
        return self.views.get(value) or View((), value.type, lambda *_: self.values[value])

    def _matrices(self, op: t.MatmulOp) -> tuple[View, View]:
        """The operands of a product. Each is copied if that is quicker than to read it again and again."""
        x, y = products.as_matrices(*(self.views[operand] for operand in op.inputs))
        return self._cheap(x) if y.shape[1] > 1 else x, self._cheap(y) if x.shape[0] > 1 else y

    def _matmul(self, op: t.MatmulOp) -> Sequence[Value]:
        x, y = self._matrices(op)
        result = Buffer(self.b, shape_of(op.output.type), x.element)
        axes = slice(len(shape_of(op.lhs.type)) == 1, len(shape_of(op.rhs.type)))
        # A block has a copy of the code for each of its rows.
        rows = self._rows if max(x.cost, y.cost) < 3 else 1
        products.multiply(self.b, x, y, lambda at, v: result.write(at[axes], v), rows, bool(op.strong_zero))
        if not result.view.shape:
            return [Reader(self.b)(result.view, ())]
        self.product_bits = max(self.product_bits, info(x.element).bits)
        self._own(op.output, result)
        return ()

    def _sum(self, op: t.SumOp) -> Sequence[Value]:
        b, view = self.b, self.views[op.whole]
        wide = f64 if view.element is f32 and prod(view.shape) > 4 * BLOCK else view.element

        def add(counters: Sequence[Value], total: Sequence[Value]) -> list[Value]:
            return [b.op(k.AddOp, total[0], b.convert(Reader(b)(view, tuple(map(Index.of, counters))), wide))]

        return [b.convert(loop_nest(b, view.shape, [b.constant(-0.0, wide)], add)[0], view.element)]

    def _locate(self, op: t.LocateOp) -> Sequence[Value]:
        b, view = self.b, self._cheap(self.views[op.whole])

        def compare(counters: Sequence[Value], best: Sequence[Value]) -> list[Value]:
            other = [Reader(b)(view, tuple(map(Index.of, counters))), *counters]
            wins = b.op(k.LtOp, *(other[0], best[0])[:: 1 if op.kind.data == "min" else -1])
            return [b.select(wins, new, old) for new, old in zip(other, best, strict=True)]

        rank = len(view.shape)
        first = [Reader(b)(view, (Index(),) * rank), *[b.constant(0, i32)] * rank]
        return loop_nest(b, view.shape, first, compare)[1:]

    # Locals of tensors, which hold checkpoints

    def _local(self, op: k.LocalOp) -> None:
        type, size = k.slots(op.output)
        self._stacks[op.output] = Buffer(self.b, (size, *shape_of(type)), element_of(type))

    def _get(self, op: k.GetOp) -> None:
        stack, slot = self._stacks[op.local].view, Index.of(self.values[op.slot])
        self._define(op.output, stack.part(stack.shape[1:], lambda indices: (slot, *indices)), False)

    def _set(self, op: k.SetOp) -> None:
        stack, slot = self._stacks[op.local], Index.of(self.values[op.slot])
        for_each(self.b, self.views[op.value], lambda indices, value: stack.write((slot, *indices), value))

    # Arrays

    def _access(self, op: k.AccessOp, indices: Indices, values: Sequence[Value]) -> Sequence[Value]:
        """Make an access to one scalar of its block."""
        b, layout = self.b, k.layout(op.array)
        # A shared address is computed in 64 bits, so that LLVM can tell that neighbours lie a constant apart.
        trailing = [index.emit(b, i32 if self._varies(op) else i64) for index in indices]
        attributes = op.attributes | {"index_count": integer_attr(len(layout.shape))}
        operands = [*self.new([op.array, *op.indices]), *trailing, *values]
        return b.make(type(op), operands, [layout.element] * len(op.outputs), attributes)

    def _varies(self, op: k.AccessOp) -> bool:
        return not self._varying.isdisjoint(op.indices)

    def _loaded(self, op: k.LoadOp) -> View:
        type = op.output.type
        return View(
            shape_of(type), element_of(type), lambda _, at: self._access(op, at, ())[0], self._varies(op)
        )

    def _write(self, op: k.StoreOp | k.AccumulateOp) -> None:
        (value,), rank = op.values, len(shape_of(op.values[0].type))
        places = [Placement((Index(),) * rank, t.trailing_steps(rank, 0))]
        # The adjoint of a part of a load adds to that part alone.
        while type(source := producer(value)) is t.InsertOp and source in self._terms:
            value, places = source.part, [self._placement(source, source.part), *places]

        def write(indices: Indices, scalar: Value) -> None:
            for place in places:
                indices = place(indices)
            self._access(op, indices, [scalar])

        if type(source) is not t.MatmulOp or source not in self._terms:
            return for_each(self.b, self._view(value), write)
        assert type(op) is k.AccumulateOp
        self._add_product(op, source, write, places[:-1])

    def _add_product(
        self,
        op: k.AccumulateOp,
        term: t.MatmulOp,
        add: Callable[[Indices, Value], None],
        places: Sequence[Placement],
    ) -> None:
        """Add a product of two matrices to an array, together with the threads that share it."""
        b, layout, strong_zero = self.b, k.layout(op.array), bool(term.strong_zero)
        x, y = (self.views[operand] for operand in term.inputs)
        is_transposed = [place.steps for place in places] == [t.TRANSPOSED]
        is_all = shape_of(term.output.type)[:: -1 if is_transposed else 1] == layout.block(len(op.indices))
        is_shared = self._outer and op.plan in _PRIVATIZING and is_float(x.element) and not self._varies(op)
        if is_shared and is_all and (is_transposed or not places) and layout.is_packed(len(op.indices)):

            def add_outer(*factors: Value) -> None:
                operands = [*self.new([op.array, *op.indices]), *factors[:: -1 if is_transposed else 1]]
                attributes = {name: op.attributes[name] for name in ("index_count", "plan")}
                b.make(t.AccumulateOuterOp, operands, (), attributes)

            self.product_bits = max(self.product_bits, info(x.element).bits)
            return products.add_product(b, x, y, strong_zero, add_outer, add)
        x, y = self._cheap(x), self._cheap(y)
        if is_outer_product(term):
            return for_each(b, products.outer_product(x, y, strong_zero), add)
        result = self._buffer(term.output.type)
        products.multiply(b, x, y, result.write, self._rows, strong_zero)
        for_each(b, result.view, add)


def _holds_tensors(type: Attribute) -> bool:
    return bool(shape_of(type.data.element if isinstance(type, LocalType) else type))


def _all_indices(shape: Shape) -> list[Indices]:
    return list(product(*([Index((), n) for n in range(extent)] for extent in shape)))


_RULES: dict[type[Op], Callable[..., Sequence[Value] | None]] = {
    k.ConstantOp: _Lowering._repeated,
    k.LocalOp: _Lowering._local,
    k.GetOp: _Lowering._get,
    k.SetOp: _Lowering._set,
    k.StoreOp: _Lowering._write,
    k.AccumulateOp: _Lowering._write,
    t.EmptyOp: lambda lowering, op: lowering._own(op.output, lowering._buffer(op.output.type)),
    t.SplatOp: _Lowering._repeated,
    t.PackOp: _Lowering._pack,
    t.UnpackOp: _Lowering._unpack,
    t.ExtractOp: _Lowering._extract,
    t.InsertOp: _Lowering._insert,
    t.MatmulOp: _Lowering._matmul,
    t.SumOp: _Lowering._sum,
    t.LocateOp: _Lowering._locate,
}
