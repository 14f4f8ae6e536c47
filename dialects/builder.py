"""The one way that ops are made. The builder does constant folding and CSE, and sets locations."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import copysign, prod
from types import MappingProxyType
from typing import TypeVar, cast

from xdsl.dialects.builtin import ArrayAttr, LocationAttr, ModuleOp, UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, integer_attr, string_attr
from kerngrad.dialects.creation import append, create, insert_before
from kerngrad.dialects.folding import fit, fold
from kerngrad.dialects.kernel import Number, constant_value
from kerngrad.dialects.locations import UNKNOWN
from kerngrad.dialects.types import FUNCTION, i1, i32, i64, is_large, like, tensor_type

OpT = TypeVar("OpT", bound=Operation)
Attributes = Mapping[str, Attribute]
Branch = Callable[[], Sequence[Value] | None]
LoopBody = Callable[[Value, tuple[Value, ...]], Sequence[Value]]


class Builder:
    """Appends ops to a block of a function, or inserts them before `anchor`.

    Constants go to the top of the function. An op with regions is built from the inside out: fill
    new blocks under `inside`, then hand them to `if_op` or `loop_op`. `if_` and `loop` do both.
    """

    def __init__(self, entry: Block, location: LocationAttr = UNKNOWN) -> None:
        self.entry = entry
        self.block = entry
        self.anchor: Operation | None = None
        self.location = location
        self._constants: dict[tuple[int, Number | str], Value] = {}
        self._last_constant: Operation | None = None
        self._shared: dict[tuple[object, ...], tuple[Value, ...]] = {}
        self._scopes: dict[Block, dict[tuple[object, ...], tuple[Value, ...]]] = {}
        self._scope = self._scopes[entry] = {}

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to `block`, which will be nested in the present one. It may be entered again later."""
        outer = self.block, self.anchor, self.location, self._scope
        self.block, self.anchor, self._scope = block, None, self._scopes.setdefault(block, {})
        self._shared.update(self._scope)
        try:
            yield block
        finally:
            for key in self._scope:
                self._shared.pop(key, None)
            self.block, self.anchor, self.location, self._scope = outer

    def insert(self, op: OpT) -> OpT:
        """Place an existing op at the insertion point, without folding or CSE."""
        if self.anchor is None:
            append(self.block, op)
        else:
            insert_before(self.anchor, op)
        return op

    def make(
        self,
        op: type[Op],
        operands: Sequence[Value] = (),
        types: Sequence[Attribute] = (),
        attributes: Attributes = MappingProxyType({}),
        regions: Sequence[Region] = (),
    ) -> tuple[Value, ...]:
        """Add any op, and give its results. CSE reuses an equal pure op that is already in scope."""
        key = None
        if op.EFFECTS.pure:
            key = (op, *map(id, operands), *map(id, types), *attributes.values())
            if (known := self._shared.get(key)) is not None:
                return known
        made = create(
            op,
            operands=operands,
            result_types=types,
            attributes=attributes,
            regions=regions,
            location=self.location,
        )
        results = self.insert(made).outputs
        if key:
            self._shared[key] = self._scope[key] = results
        return results

    # Numbers

    def constant(self, number: Number, type: Attribute) -> Value:
        """The constant `number`, rounded or wrapped to fit `type`."""
        number = fit(number, type)
        # As keys, zeros would lose their sign, and a NaN would not equal itself.
        key = id(type), number if number and number == number else f"{copysign(1, number)} {number}"
        if (known := self._constants.get(key)) is None:
            attributes = {"number": k.NumberAttr(number)}
            op = k.ConstantOp.create(result_types=[type], attributes=attributes, location=self.location)
            following = self._last_constant._next_op if self._last_constant else self.entry._first_op
            append(self.entry, op) if following is None else insert_before(following, op)
            self._last_constant = op
            known = self._constants[key] = op.output
        return known

    def op(self, op: type[k.ElementwiseOp], *operands: Value, type: Attribute | None = None) -> Value:
        """Add an element-wise op, unless it folds. Only a cast needs to be told its `type`."""
        if type is None:
            type = like(operands[0].type, "b") if op.PREDICATE else operands[-1].type
        if op.COMMUTES:
            x, y = operands
            swapped = (op, id(y), id(x), id(type)) in self._shared
            if swapped or (constant_value(x) is not None and constant_value(y) is None):
                operands = y, x
        return fold(self, op, operands, type) or self.make(op, operands, (type,))[0]

    def select(self, condition: Value, *choices: Value) -> Value:
        return self.op(k.SelectOp, condition, *choices)

    def convert(self, value: Value, type: Attribute) -> Value:
        return self.op(k.ConvertOp, value, type=type)

    def bit_cast(self, value: Value, type: Attribute) -> Value:
        return self.op(k.BitCastOp, value, type=type)

    # The launch and the host

    def thread_id(self, axis: int) -> Value:
        return self.make(k.ThreadIdOp, (), (i32,), {"axis": integer_attr(axis)})[0]

    def launch_dim(self, axis: int) -> Value:
        return self.make(k.LaunchDimOp, (), (i32,), {"axis": integer_attr(axis)})[0]

    def check(self, condition: Value, error: str, message: str, values: Sequence[Value] = ()) -> None:
        """Add a `kernel.check`, unless its condition is the constant true."""
        if constant_value(condition) != 1:
            attributes = {"error": string_attr(error), "message": string_attr(message)}
            self.make(k.CheckOp, (condition, *values), (), attributes)

    def print(self, message: str, values: Sequence[Value] = ()) -> None:
        self.make(k.PrintOp, values, (), {"message": string_attr(message)})

    # Memory

    def dim(self, array: Value, axis: int) -> Value:
        """The extent of an array along an axis, as a constant if it is static."""
        if (extent := k.layout(array).shape[axis]) is not None:
            return self.constant(extent, i32)
        return self.make(k.DimOp, (array,), (i32,), {"axis": integer_attr(axis)})[0]

    def indexed(
        self,
        op: type[k.IndexedOp],
        array: Value,
        indices: Sequence[Value],
        values: Sequence[Value] = (),
        types: Sequence[Attribute] = (),
        **strings: str,
    ) -> tuple[Value, ...]:
        """Add an op of the form `op %array[indices], values`, with `strings` as its attributes."""
        attributes = {name: string_attr(text) for name, text in strings.items()}
        attributes["index_count"] = integer_attr(len(indices))
        return self.make(op, (array, *indices, *values), types, attributes)

    def load(self, array: Value, indices: Sequence[Value], whole: bool = False) -> tuple[Value, ...]:
        """Load a block: as one tensor if it is large or `whole` is set, and otherwise as its scalars."""
        element, block = (layout := k.layout(array)).element, layout.block(len(indices))
        types = [tensor_type(element, block)] if whole or is_large(block) else [element] * prod(block)
        return self.indexed(k.LoadOp, array, indices, (), types)

    def store(self, array: Value, indices: Sequence[Value], values: Sequence[Value]) -> None:
        self.indexed(k.StoreOp, array, indices, values)

    def accumulate(self, array: Value, indices: Sequence[Value], values: Sequence[Value]) -> None:
        self.indexed(k.AccumulateOp, array, indices, values)

    def atomic(self, kind: str, array: Value, indices: Sequence[Value], *values: Value) -> Value:
        return self.indexed(k.AtomicOp, array, indices, values, [values[0].type], kind=kind)[0]

    def components(self, array: Value, indices: Sequence[Value]) -> list[tuple[Value, ...]]:
        """The full indices of each scalar in the block at `indices`. A large block stays one component."""
        full, block = [tuple(indices)], k.layout(array).block(len(indices))
        for extent in () if is_large(block) else block:
            full = [(*head, self.constant(last, i32)) for head in full for last in range(extent)]
        return full

    def get(self, local: Value, slot: Value) -> Value:
        return self.make(k.GetOp, (local, slot), (k.slots(local).element,))[0]

    def set(self, local: Value, slot: Value, value: Value) -> None:
        self.make(k.SetOp, (local, slot, value))

    # Control flow

    def yield_(self, values: Sequence[Value] = ()) -> None:
        self.make(k.YieldOp, values)

    def if_op(self, condition: Value, then: Block, otherwise: Block) -> tuple[Value, ...]:
        """Add an `if` with two finished blocks."""
        types = [value.type for value in k.yielded(then)]
        return self.make(k.IfOp, (condition,), types, regions=(Region(then), Region(otherwise)))

    def loop_op(self, count: Value, initial: Sequence[Value], body: Block) -> tuple[Value, ...]:
        """Add a loop with a finished body."""
        return self.make(k.LoopOp, (count, *initial), [v.type for v in initial], regions=(Region(body),))

    def if_(self, condition: Value, then: Branch, otherwise: Branch = lambda: ()) -> tuple[Value, ...]:
        """Add an `if` whose branches are built by two functions, each returning what it yields."""
        if (known := constant_value(condition)) is not None:
            return tuple((then if known else otherwise)() or ())
        blocks = Block(), Block()
        for block, branch in zip(blocks, (then, otherwise), strict=True):
            with self.inside(block):
                self.yield_(branch() or ())
        return self.if_op(condition, *blocks)

    def loop(self, count: Value | None, initial: Sequence[Value], body: LoopBody) -> tuple[Value, ...]:
        """Add a loop, unbounded if `count` is None. `body(counter, carried)` returns what it yields."""
        count = count or self.constant(k.UNBOUNDED, i64)
        with self.inside(Block(arg_types=[value.type for value in (count, *initial)])) as block:
            self.yield_(body(block.args[0], block.args[1:]))
        return self.loop_op(count, initial, block)

    def for_(self, count: Value, initial: Sequence[Value], body: LoopBody) -> tuple[Value, ...]:
        """Add a loop that runs all of its trips. `body` returns only the next carried values."""
        return self.loop(count, initial, lambda i, carried: [self.constant(1, i1), *body(i, carried)])

    def function(
        self,
        types: Sequence[Attribute],
        attributes: Attributes,
        body: Callable[[tuple[Value, ...]], Sequence[Value]],
    ) -> Value:
        """Add a `kernel.function` with arguments of these types. `body` returns what it yields."""
        with self.inside(Block(arg_types=types)) as block:
            self.yield_(body(block.args))
        return self.make(k.FunctionOp, (), [FUNCTION], attributes, [Region(block)])[0]

    def call(self, function: Value, arguments: Sequence[Value]) -> tuple[Value, ...]:
        results = k.yielded(cast(k.FunctionOp, function.owner).block)
        return self.make(k.CallOp, (function, *arguments), [value.type for value in results])


def name_hint(text: str) -> str:
    """A name of the user's, in a form that the IR can give to a value."""
    return re.sub(r"^(?=\d)|[^A-Za-z0-9]+", "_", text) + "_" * text[-1:].isdigit()


def kernel_module(
    name: str,
    rank: int,
    body: Block,
    names: Sequence[str],
    location: LocationAttr,
    checked: bool = True,
    rules: Sequence[k.FuncOp] = (),
    library: bool = False,
) -> ModuleOp:
    """A module of one kernel. `body` ends with a yield, and `names` are those of its arguments."""
    for argument, text in zip(body.args, names, strict=True):
        argument.name_hint = name_hint(text)
    attributes = {
        "sym_name": string_attr(name),
        "rank": integer_attr(rank),
        "names": ArrayAttr([string_attr(text) for text in names]),
        **({} if checked else {"unchecked": UnitAttr()}),
        **({"library": UnitAttr()} if library else {}),
    }
    regions = [Region(body), Region(Block(rules))] if rules else [Region(body)]
    return ModuleOp([k.FuncOp.create(attributes=attributes, regions=regions, location=location)])
