"""Breaks ties in a running minimum or maximum, so that one candidate gets all of the derivative.

At a tie, `min(a, b)` and `max(a, b)` give each operand half, so that a smooth function that is spelt with
them has its true slope. For a value that a loop updates in no other way, halves would favour the later
candidates, so there the first operand gets all, as in a reduction. An unrolled loop leaves no trace in the
IR, which is why the frontend decides this, whenever it has finished a loop. It follows values into calls.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple, TypeVar, cast

from xdsl.ir import Block, BlockArgument, Operation, OpResult

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, producer, walk
from kerngrad.dialects.folding import fit
from kerngrad.dialects.types import is_float, is_large, shape_of
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.terms import Scalar, Tensor, Term, components_of, is_literal
from kerngrad.frontend.treedefs import children_of

T = TypeVar("T")
_EXTREMES = k.MinOp | k.MaxOp | k.SplitOp
Update = tuple[Value | float, Value | float]
"""A value before a trip and after it. A float stands for a constant of any type."""
_Cell = tuple[Value, ...]
"""An array or a large tensor, and indices into it."""


def break_ties_in_loop(b: Emitter, body: Block) -> None:
    """Break the ties of each running minimum or maximum in a loop's body, which has no parent yet."""
    updates = list(zip(body.args[1:], k.yielded(body)[1:], strict=True))
    for update in updates:
        _break_ties(b, [update])
    for indices, history in _element_updates(ops(body), _versions(updates)):
        # An element that a counter picks is updated once, as by `a[k] = max(a[k], 0.0)`.
        if not any(_is_counter(value, body) for value in _closure(indices, _operands)):
            _break_ties(b, history)


def break_ties_in_unrolled_loop(
    b: Emitter, states: Sequence[Mapping[str, Term]], previous: Operation | None
) -> None:
    """Break the ties of each running minimum or maximum in a loop unrolled after the op `previous`.

    `states` are the variables before the first trip, and after each trip.
    """
    emitted, op = [], b.block.last_op
    while op is not None and op is not previous:
        emitted.append(cast(Op, op))
        op = op.prev_op
    updates: dict[Hashable, list[Update]] = defaultdict(list)
    for before, after in pairwise(states):
        for name, term in after.items():
            for place, update in _changes((name,), before.get(name), term):
                updates[place].append(update)
    versions = _versions((history[0][0], history[-1][1]) for history in updates.values())
    for _, history in _element_updates(emitted[::-1], versions, is_unrolled=True):
        if len(history) > 1:
            _break_ties(b, history)
    for history in updates.values():
        _break_ties(b, history)


def must_see(function: k.FunctionOp) -> bool:
    """Whether a function must be inlined, as it may load or store an element that is a running extreme."""
    writes = [op for op in walk(function.block) if type(op) in (k.StoreOp, k.AtomicOp, t.InsertOp)]
    if any(isinstance(op, k.AccessOp) and not t.allocation(op.array) for op in writes):
        return True
    if writes and any(isinstance(op, k.SplitOp) for op in k.reached([function])):
        return True
    floats = [value for value in k.yielded(function.block) if is_float(value.type)]
    ends = [producer((_unpacked(value) or (value,))[0]) for value in _closure(floats, _candidates)]
    return any(type(op) is k.LoadOp and not t.allocation(op.array) for op in ends)


def _versions(updates: Iterable[Update]) -> dict[Value, Value]:
    """The values of each large tensor that a loop changes only by insertions, mapped to its last one."""
    found: dict[Value, Value] = {}
    for old, new in updates:
        if isinstance(new, int | float) or not is_large(shape_of(new.type)):
            continue
        values = _closure([new], partial(_inserted_into, old))
        starts = [x for x in values if not _inserted_into(old, x)]
        if all(x is old or k.constant_value(x) == old for x in starts):
            found |= dict.fromkeys(values, new)
    return found


def _inserted_into(first: Value | float, value: Value) -> Sequence[Value]:
    """The tensors that become `value` by one insertion or merge. The search ends at `first`."""
    if value is first:
        return ()
    return [op.whole] if type(op := producer(value)) is t.InsertOp else _merged(value)


def _element_updates(
    body: Sequence[Op], versions: Mapping[Value, Value], is_unrolled: bool = False
) -> Iterator[tuple[Sequence[Value], list[Update]]]:
    """The indices and the updates of each scalar that is loaded and then stored, or replaced in `versions`.

    Arrays that are also accumulated into, or updated atomically, are left out. So is a scalar that may be
    overwritten between one trip's update and the next, as scratch memory is.
    """
    loaded: dict[_Cell, Op] = {}
    updates: dict[tuple[_Cell, int], list[Update]] = defaultdict(list)
    overwrites: dict[Value, list[tuple[Op, _Cell]]] = defaultdict(list)
    checked: dict[_Cell, int] = {}  # how many of its array's overwrites came before a cell's last update
    excluded = set[Value | _Cell]()

    def update(op: Op, cell: _Cell, scalars: Iterable[Update]) -> None:
        earlier = overwrites[cell[0]]
        since = checked.get(cell, len(earlier) if is_unrolled else 0)
        if any(_may_meet(cell, other) and _precedes(write, op) for write, other in earlier[since:]):
            excluded.add(cell)
        checked[cell] = len(earlier)
        for position, each in enumerate(scalars):
            updates[cell, position].append(each)

    for op in k.reached(body):
        if type(op) is t.InsertOp and op.output in versions:
            cell = (versions[op.output], *op.starts)
            if read := _read_of(op):
                update(op, cell, [(read, op.part)])
            else:
                overwrites[cell[0]].append((op, cell[:1] if op.steps else cell))
        elif type(op) is t.FillOp:
            overwrites[op.array].append((op, (op.array,)))
        elif isinstance(op, k.AccessOp):
            cell = (op.array, *op.indices)
            if type(op) is k.LoadOp:
                loaded[cell] = op
            elif type(op) is not k.StoreOp:
                excluded.add(op.array)
            elif cell in loaded:
                update(op, cell, _scalar_updates(loaded[cell].outputs[0], op.values))
            else:
                overwrites[op.array].append((op, cell))
    return ((cell[1:], x) for (cell, _), x in updates.items() if excluded.isdisjoint((cell[0], cell)))


def _may_meet(x: _Cell, y: _Cell) -> bool:
    """Whether two cells of an array may overlap: they differ in no index that is a constant in both."""
    pairs = zip(map(k.constant_value, x[1:]), map(k.constant_value, y[1:]), strict=False)
    return all(p is None or q is None or p == q for p, q in pairs)


def _precedes(earlier: Op, later: Op) -> bool:
    """Whether each branch around an op is also around a later one."""
    outer = earlier.parent
    while outer is not None and not outer.is_ancestor(later):
        if type(outer.parent_op()) is k.IfOp:
            return False
        outer = outer.parent_block()
    return True


def _scalar_updates(loaded: Value, stored: Sequence[Value]) -> Iterable[Update]:
    """What each scalar of a block was loaded as, and is stored as. A whole tensor counts as one."""
    if loaded.type is stored[0].type:
        return [(loaded, stored[0])]
    parts = [use.operation for use in loaded.uses if type(use.operation) is t.UnpackOp]
    return zip(parts[0].results, stored, strict=True) if parts else []


def _read_of(op: t.InsertOp) -> Value | None:
    """The value that the part which an op replaces had, if that was extracted."""
    for user in (use.operation for use in op.whole.uses):
        if type(user) is t.ExtractOp and (user.starts, user.steps) == (op.starts, op.steps):
            return user.output if user.output.type is op.part.type else None
    return None


def _operands(value: Value) -> Sequence[Value]:
    op = producer(value)
    return op.inputs if isinstance(op, k.ElementwiseOp) else ()


def _is_counter(value: Value, body: Block) -> bool:
    """Whether `value` is the counter or a carried value of the loop with this body, or of an inner one."""
    return isinstance(value, BlockArgument) and body.is_ancestor(value.block)


def _changes(place: tuple[Hashable, ...], old: Term, new: Term) -> Iterator[tuple[Hashable, Update]]:
    """The numbers that differ between two values of one variable."""
    if old is new:
        return
    if all(is_literal(x) or type(x) is Scalar for x in (old, new)):
        yield place, (_key(old), _key(new))
        return
    if type(old) is type(new) is Tensor and new.is_large:
        if old.value and new.value:
            yield place, (_key(Scalar(old.dtype.scalar, old.value)), new.value)
        return
    before, after = (x.items if type(x) is Tensor else children_of(x) or () for x in (old, new))
    for position, pair in enumerate(zip(before, after, strict=False)):
        yield from _changes((*place, position), *pair)


def _key(number: Term) -> Value | float:
    if type(number) is not Scalar:
        return cast(float, number)
    constant = k.constant_value(number.value)
    return number.value if constant is None else constant


def _break_ties(b: Emitter, history: Sequence[Update]) -> None:
    """Give ties to the first operand, if all of a loop's updates of a value are minima, or all maxima."""
    chains = [_Chain(b, old, new) for old, new in history]
    extremes = [each for chain in chains for each in chain.extremes]
    # A constant has no identity: in `y[k] = max(x[k], 0.0)`, that zero is not the one that y[k] held.
    if not any(chain.extremes and not isinstance(chain.old, int | float) for chain in chains):
        return
    kinds = {type(producer(each.value)) in (k.MinOp, k.SplitMinOp) for each in extremes}
    if len(kinds) == 1 and all(chain.is_pure() for chain in chains):
        _give_to_first(b, [each for each in extremes if isinstance(producer(each.value), k.SplitOp)])


class _Site(NamedTuple):
    """A value, and the calls by which its function was entered, from the outermost."""

    value: Value
    calls: tuple[k.CallOp, ...] = ()


def _crosses(site: _Site) -> bool:
    """Whether a value is the result of a call, or an argument of the function that was entered."""
    owner = site.value.owner
    return type(owner) is k.CallOp or any(owner is call.callee.block for call in site.calls[-1:])


def _give_to_first(b: Emitter, extremes: Iterable[_Site]) -> None:
    """Give the ties of some minima or maxima to their first operands. A call gets a function of its own."""
    by_call: dict[k.CallOp, list[_Site]] = defaultdict(list)
    for value, calls in extremes:
        if calls:
            by_call[calls[0]].append(_Site(value, calls[1:]))
        else:
            cast(Op, producer(value)).operands[2] = b.constant(1.0, value.type)
    for call, inner in by_call.items():
        copy = call.callee.clone()
        copies = dict(zip(walk(call.callee.block), walk(copy.block), strict=True))
        b.spend(len(copies))
        call.operands[0] = copy.output
        _give_to_first(
            b,
            [
                _Site(value, (cast(k.CallOp, copies[calls[0]]), *calls[1:]))
                if calls
                else _Site(copies[cast(Op, value.owner)].output)
                for value, calls in inner
            ],
        )


class _Chain:
    """The ops through which a value may survive one trip: minima, maxima, conversions and merges."""

    def __init__(self, b: Emitter, old: Value | float, new: Value | float) -> None:
        self._b, self.old, self._new = b, old, new
        self._users: dict[_Site, list[_Site]] = defaultdict(list)
        """The edges of the search backward from `new`, reversed."""
        reached = _closure([] if isinstance(new, int | float) else [_Site(new)], self._candidates)
        self._kept = _closure([x for x in reached if self._is_old(x.value)], self._users.__getitem__)
        self._steps = [x for x in self._kept if not self._is_old(x.value)]
        self.extremes = [x for x in self._steps if isinstance(producer(x.value), _EXTREMES)]

    def _is_old(self, value: Value) -> bool:
        if isinstance(self.old, int | float):
            return k.constant_value(value) in (self.old, fit(self.old, value.type))
        return value is self.old

    def _candidates(self, site: _Site) -> Sequence[_Site]:
        """For a min, a max, a conversion or a merge, the operands that a value may equal."""
        if not is_float(site.value.type) or self._is_old(site.value):
            return ()
        found = self._flowing_into(site, _candidates)
        if isinstance(producer(site.value), _EXTREMES):
            found = [x for x in found if self._is_old(self._outermost(x))] or found
        for candidate in found:
            self._users[candidate].append(site)
        return found

    def _flowing_into(self, site: _Site, within: Callable[[Value], Sequence[Value]]) -> list[_Site]:
        """What a call passes or returns for a value, or else the values that `within` gives in its body."""
        (value, calls), op = site, producer(site.value)
        self._b.spend(bool(calls))
        if type(op) is k.CallOp:
            return [_Site(k.yielded(op.callee.block)[cast(OpResult, value).index], (*calls, op))]
        if calls and value.owner is calls[-1].callee.block:
            return [_Site(calls[-1].arguments[cast(BlockArgument, value).index], calls[:-1])]
        if (part := _unpacked(value)) and _crosses(_Site(part[0], calls)):
            (whole,) = self._flowing_into(_Site(part[0], calls), within)
            return [whole._replace(value=components_of(whole.value)[part[1]])]
        return [_Site(each, calls) for each in within(value)]

    def _outermost(self, site: _Site) -> Value:
        """A value, or the caller's if it is an argument of a function."""
        while site.calls and (_unpacked(site.value) or site)[0].owner is site.calls[-1].callee.block:
            (site,) = self._flowing_into(site, _merged)
        return site.value

    def is_pure(self) -> bool:
        """Whether each path either keeps the old value, or replaces it by one not computed from it."""
        if isinstance(self.old, int | float) or isinstance(self._new, int | float):
            return True
        ends = [_Site(self._new), *(x for site in self._steps for x in self._flowing_into(site, _merged))]
        sources = _closure([(x, -1) for x in ends if x not in self._kept], self._computed_from)
        old = _unpacked(self.old) or (self.old, -1)
        return not any((site.value, n) == old for site, n in sources)

    def _computed_from(self, node: tuple[_Site, int]) -> list[tuple[_Site, int]]:
        """The floats that one is computed from. The number is that of a small tensor's component, or -1."""
        (site, n), op = node, producer(node[0].value)
        if part := _unpacked(site.value):
            return [(site._replace(value=part[0]), part[1])]
        if type(op) is t.PackOp and n >= 0:
            return [(site._replace(value=op.inputs[n]), -1)]
        found = []
        for source in self._flowing_into(site, _sources):
            if not (shape := shape_of(source.value.type)) or is_large(shape):
                found.append((source, -1))
            else:
                found += [(source, m) for m in (range(prod(shape)) if isinstance(op, t.TensorOp) else [n])]
        return found


def _unpacked(value: Value) -> tuple[Value, int] | None:
    """The small tensor of which a value is a component, and its position there."""
    op = producer(value)
    is_part = type(op) is t.UnpackOp and not is_large(shape_of(op.whole.type))
    return (op.inputs[0], cast(OpResult, value).index) if op and is_part else None


def _merged(value: Value) -> Sequence[Value]:
    """If `value` is where paths merge (a phi), the values that flow into it."""
    if isinstance(value, BlockArgument):
        op, slot = value.block.parent_op(), value.index - 1
    else:
        op, slot = producer(value), cast(OpResult, value).index
    if type(op) is k.LoopOp and slot >= 0:
        return op.inputs[1 + slot], k.yielded(op.block)[1 + slot]
    if type(op) is k.IfOp:
        return [k.yielded(block)[slot] for block in op.blocks]
    return op.inputs[1:] if type(op) is k.SelectOp else ()


def _candidates(value: Value) -> Sequence[Value]:
    op = producer(value)
    found = op.inputs[:2] if isinstance(op, _EXTREMES | k.ConvertOp) else _merged(value)
    return [operand for operand in found if is_float(operand.type)]


def _sources(value: Value) -> list[Value]:
    op = producer(value)
    operands = op.inputs if isinstance(op, k.ElementwiseOp | k.CustomOp | t.TensorOp) else _merged(value)
    return [operand for operand in operands if is_float(operand.type)]


def _closure(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The values that can be reached from `starts` by way of `neighbours`."""
    reached = set(starts)
    pending = list(reached)
    while pending:
        fresh = set(neighbours(pending.pop())) - reached
        reached |= fresh
        pending += fresh
    return reached
