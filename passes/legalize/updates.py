"""Updates of an element that are written out as a load and a store, as in `a[k] = a[k] + v`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import product, zip_longest
from typing import NamedTuple, cast

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.rewriting import Rebuilder, ThreadPass, dce, fresh_body, set_body
from kerngrad.dialects.types import i1, i64, info, is_float
from kerngrad.passes.analysis.accesses import Accesses
from kerngrad.passes.analysis.graph import Graph, merges
from kerngrad.passes.analysis.liveness import live
from kerngrad.passes.analysis.numbering import Numbering

_KINDS: dict[type[Op], str] = {k.AddOp: "add", k.SubOp: "add", k.AndOp: "and", k.OrOp: "or", k.XorOp: "xor"}
_NEUTRAL = {"add": -0.0, "and": -1, "or": 0, "xor": 0}


@dataclass(frozen=True)
class RaiseUpdates(ThreadPass):
    """Turn a store of an element's own load plus other terms into a sum, which is safe when threads collide.

    The same goes for `&`, `|` and `^`, which become atomics. The terms may be added in branches and loops. If
    the element's value has any other use, or no two threads can store to it, the load and the store stay.

        %old = kernel.load %h[%k]
        %new = kernel.add %old, %v    ->    kernel.accumulate %h[%k], %v
        kernel.store %h[%k], %new
    """

    name = "raise-updates"

    def run(self, func: k.FuncOp) -> None:
        if (shared := shared_accesses(func)) and (updates := _Finder(Accesses(func), shared).updates()):
            raiser = _Raiser(func, updates)
            set_body(func, raiser.b, raiser.block(func.block, raiser.b.entry.args))
            dce(func)


def shared_accesses(func: k.FuncOp) -> list[k.AccessOp]:
    """The accesses to each array that is both loaded and stored, perhaps by two threads at one element."""
    kinds: dict[Value, set[type[Op]]] = defaultdict(set)
    for op in walk(func.block):
        if isinstance(op, k.AccessOp):
            kinds[op.array].add(type(op))
    if not (arrays := [array for array, found in kinds.items() if found >= {k.LoadOp, k.StoreOp}]):
        return []
    accesses, shared = Accesses(func), []
    for array in arrays:
        own = [op for op in accesses.by_group[accesses.group[array]] if op.array is array]
        writes = [op for op in own if op.EFFECTS.writes]
        if not (accesses.are_owned(writes) or _indices_identify_thread(accesses, writes)):
            shared += own
    return shared


def _indices_identify_thread(accesses: Accesses, writes: Sequence[k.AccessOp]) -> bool:
    """Whether all writes are at the digits of the thread's index, as with `i, j = divmod(kg.tid(), m)`."""
    (indices, *others), func = {op.indices for op in writes}, accesses.func
    if others or k.layout(writes[0].array).overlapping:
        return False
    known = set(indices)
    for _ in indices:
        made = [op for op in map(producer, known) if op is not None and op.inputs[-1:]]
        divisions = [op for op in made if op.inputs[-1] in accesses.invariant]
        quotients, remainders = (
            {op.inputs for op in divisions if type(op) is t} for t in (k.FloorDivOp, k.ModOp)
        )
        known.update(dividend for dividend, _ in quotients & remainders)
    axes = {op.integer("axis") for op in map(producer, known) if type(op) is k.ThreadIdOp}
    return len(axes) == func.integer("rank")


class _Scalar(NamedTuple):
    """One of the scalars that an access moves."""

    op: k.AccessOp
    position: int

    @property
    def value(self) -> Value:
        return (self.op.outputs if type(self.op) is k.LoadOp else self.op.values)[self.position]


@dataclass(eq=False)
class _Update:
    """The loads of one scalar of an array, and the stores that put them back with some terms."""

    kind: str
    loads: list[_Scalar]
    stores: list[_Scalar]
    partial: set[Hashable]
    """The values on the way from a load to a store."""
    overwritten: dict[_Scalar, list[k.AccessOp]] = field(default_factory=dict)
    """For each store, the sums since its load. It undoes those that turn out to be on its own element."""


def carriers(op: Op) -> Sequence[Value]:
    """The operands of an op through which an element's value may pass on its way to an update's store."""
    if type(op) is k.ConvertOp:
        source, target = info(op.inputs[0].type), info(op.output.type)
        return op.inputs if {source.kind, target.kind} in ({"f"}, {"i"}, {"u"}, {"i", "u"}) else ()
    if type(op) is k.SelectOp:
        return op.inputs[1:]
    return op.inputs[:1] if type(op) is k.SubOp else op.inputs if type(op) in _KINDS else ()


def _components(op: k.AccessOp) -> list[tuple[int, ...]]:
    """The trailing indices of each scalar that an access moves. A tensor counts as one scalar."""
    return [()] if op.is_whole else list(product(*map(range, op.shape)))


def _enclosing(op: Op) -> dict[Op, Block]:
    """Each branch and loop around an op, and its block that holds the op."""
    found = {}
    while type(parent := op.parent_op()) is not k.FuncOp:
        found[cast(Op, parent)], op = cast(Block, op.parent), cast(Op, parent)
    return found


def _are_exclusive(first: Op, second: Op) -> bool:
    """Whether two ops are on different sides of a branch."""
    blocks = _enclosing(second)
    return any(blocks.get(parent, block) is not block for parent, block in _enclosing(first).items())


class _Finder:
    """Finds the updates among some accesses."""

    def __init__(self, accesses: Accesses, among: Sequence[k.AccessOp]) -> None:
        self._accesses, self._among = accesses, among
        self._order = {op: n for n, op in enumerate(walk(accesses.func.block))}
        self._live = live(accesses.func)
        self._graph = Graph()
        self._merged: dict[Hashable, tuple[Value, ...]] = {}
        """For each result of a select, a branch or a loop, the values that it may equal."""
        for op in self._order:
            for sources, targets in merges(op):
                self._graph.link(sources, targets)
                self._merged.update(dict.fromkeys(targets, sources))
            self._graph.link(carriers(op), op.outputs)
            if type(op) is k.SelectOp:
                self._merged[op.output] = op.inputs[1:]

    def updates(self) -> list[_Update]:
        """The updates that can be raised together. Dropping one may rule out others, so this iterates."""
        found = [update for cell in self._cells() if (update := self._update(cell))]
        # A store that changes nothing belongs to an update only as another field of the same struct.
        statements = {s.op.location for u in found if len(u.partial) > len(u.loads) for s in u.stores}
        found = [u for u in found if all(store.op.location in statements for store in u.stores)]
        while True:
            kinds = {store: update.kind for update in found for store in update.stores}
            kept = [update for update in found if self._can_raise(update, kinds)]
            if len(kept) == len(found):
                return found
            found = kept

    def _cells(self) -> Iterator[list[_Scalar]]:
        """The scalars that are loaded and stored, in groups that have equal indices by value numbering."""
        numbering, cells = Numbering(self._accesses.func), defaultdict(list)
        for op in self._among:
            if type(op) in (k.LoadOp, k.StoreOp):
                constants = map(k.constant_value, op.indices)
                pairs = zip(constants, numbering.of(op.indices), strict=True)
                head = [(number,) if constant is None else constant for constant, number in pairs]
                for position, tail in enumerate(_components(op)):
                    cells[op.array, *head, *tail].append(_Scalar(op, position))
        return iter(cells.values())

    def _update(self, cell: Sequence[_Scalar]) -> _Update | None:
        """The update that the loads and stores of one scalar make up, or None if they are not one."""
        loads = [each for each in cell if type(each.op) is k.LoadOp and each.value in self._live]
        reached = self._graph.downstream(load.value for load in loads)
        if not (stores := [each for each in cell if type(each.op) is k.StoreOp and each.value in reached]):
            return None
        partial = reached & self._graph.upstream(store.value for store in stores)
        others = [load for load in loads if load.value not in partial]
        if not all(_are_exclusive(load.op, store.op) for load in others for store in stores):
            return None
        ops = [producer(cast(Value, value)) for value in partial]
        kinds = {_KINDS[type(op)] for op in ops if op is not None and type(op) in _KINDS}
        update = _Update(min(kinds, default=""), [x for x in loads if x not in others], stores, partial)
        if stores[0].op.is_whole and update.kind not in ("", "add"):  # An atomic takes one scalar.
            return None
        is_sound = len(kinds) < 2 and all(
            self._is_partial_result(cast(Value, value), update) for value in partial
        )
        return update if is_sound and all(self._find_overwritten(update, store) for store in stores) else None

    def _is_partial_result(self, value: Value, update: _Update) -> bool:
        """Whether a value holds the element exactly once, and serves nothing but the update."""
        op, partial = producer(value), update.partial
        if not partial.issuperset(self._merged.get(value, ())):
            return False
        if op is not None and type(op) in _KINDS and partial.issuperset(op.inputs):
            return False
        if not is_float(value.type) and info(value.type).bits < info(update.loads[0].value.type).bits:
            return False
        for use in value.uses:
            user = cast(Op, use.operation)
            if isinstance(user, k.AccessOp):
                if _Scalar(user, use.index - 1 - len(user.indices)) not in update.stores:
                    return False
            elif type(user) is k.YieldOp or user.regions:
                owner = cast(Op, user.parent_op()) if type(user) is k.YieldOp else user
                slot = use.index - (type(owner) is k.LoopOp or owner is user)
                if slot < 0 or type(owner) is k.FuncOp:
                    return False
                if any(x in self._live and x not in partial for x in merges(owner)[slot][1]):
                    return False
            elif user in self._live and not (
                partial.issuperset(user.outputs) and self._passes(use.index, user)
            ):
                return False
        return True

    @staticmethod
    def _passes(operand: int, user: Op) -> bool:
        """Whether an element's value can pass through `user` as the operand at this position."""
        return bool(carriers(user)) and not (type(user) is k.SelectOp and operand == 0)

    def _find_overwritten(self, update: _Update, store: _Scalar) -> bool:
        """Note the writes between a store and its loads. Tells whether each is made once, if the store is."""
        sources = self._graph.upstream([store.value])
        found = {tuple(self._between(load.op, store.op)) for load in update.loads if load.value in sources}
        update.overwritten[store] = writes = list(found.pop())
        first = min(self._order[load.op] for load in update.loads if load.value in sources)
        around = _enclosing(store.op).values()
        return not found and all(
            first < self._order[write] < self._order[store.op]
            and write.array is store.op.array
            and write.is_whole == store.op.is_whole
            and not k.layout(write.array).overlapping
            and (write.parent in around or not _enclosing(write))
            for write in writes
        )

    def _between(self, load: k.AccessOp, store: k.AccessOp) -> Iterator[k.AccessOp]:
        """The writes that may change an element after it is loaded and before it is stored."""
        accesses, order = self._accesses, self._order
        loops = {op for op in _enclosing(load).keys() ^ _enclosing(store).keys() if type(op) is k.LoopOp}
        for op in accesses.writes(accesses.group[load.array]):
            if accesses.never_meet(op, store, False):
                continue
            if (loops and not loops.isdisjoint(_enclosing(op))) or (
                order[load] < order[op] < order[store]
                and not (_are_exclusive(op, load) or _are_exclusive(op, store))
            ):
                yield op

    @staticmethod
    def _can_raise(update: _Update, kinds: dict[_Scalar, str]) -> bool:
        """Whether an update's stores, and the writes that they undo, can all be raised to matching kinds.

        `kinds` has the kind of each store that is raised. One that changes nothing has the empty kind.
        """

        def is_raised_to(store: k.AccessOp, kind: str) -> bool:
            found = {kinds.get(_Scalar(store, n)) for n in range(len(store.values))}
            return None not in found and len({*found, kind} - {""}) < 2

        for store, writes in update.overwritten.items():
            if not is_raised_to(store.op, "add" if writes else update.kind):
                return False
            if not all(type(op) is k.AccumulateOp or is_raised_to(op, "add") for op in writes):
                return False
        return True


class _Raiser(Rebuilder):
    """Copies a kernel with zero for the loads of updates, so that their stores get the terms alone."""

    def __init__(self, func: k.FuncOp, updates: Sequence[_Update]) -> None:
        super().__init__(fresh_body(func), {})
        self._updates = {each: update for update in updates for each in (*update.loads, *update.stores)}
        self._added: dict[Op, list[Sequence[Value]]] = {}
        """The terms of each sum so far."""

    def op(self, op: Op) -> Sequence[Value]:
        if type(op) is k.StoreOp and _Scalar(op, 0) in self._updates:
            self._raise(op)
            return ()
        if type(op) is k.AccumulateOp:
            self._added[op] = [self.new(op.values)]
        results = list(super().op(op))
        for position, result in enumerate(results) if type(op) is k.LoadOp else ():
            if update := self._updates.get(_Scalar(cast(k.LoadOp, op), position)):
                results[position] = self.b.constant(_NEUTRAL[update.kind or "add"], result.type)
        return results

    def _raise(self, op: k.StoreOp) -> None:
        """Emit the accumulations or the atomics that replace a store."""
        b, array, indices = self.b, self.values[op.array], self.new(op.indices)
        stores, cells = [_Scalar(op, n) for n in range(len(op.values))], b.components(array, indices)
        if (kind := max(self._updates[store].kind for store in stores)) not in ("", "add"):
            for store, cell in zip(stores, cells, strict=True):
                if self._updates[store].kind:
                    b.atomic(kind, array, cell, self.values[store.value])
            return
        columns = [self._terms(store, cell) for store, cell in zip(stores, cells, strict=True)]
        zero = b.constant(_NEUTRAL["add"], op.values[0].type)
        self._added[op] = list(zip_longest(*columns, fillvalue=zero))
        for terms in self._added[op]:
            b.accumulate(array, indices, terms)

    def _terms(self, store: _Scalar, cell: Sequence[Value]) -> list[Value]:
        """What a store adds. Floats are added one by one, so that they round as in a row of `+=`."""
        b, update, value, terms = self.b, self._updates[store], store.value, []
        while is_float(value.type) and type(op := producer(value)) in (k.AddOp, k.SubOp, k.ConvertOp):
            assert op is not None
            value, *rest = sorted(op.inputs, key=lambda operand: operand not in update.partial)
            terms += [b.op(k.NegOp, x) if type(op) is k.SubOp else x for x in self.new(rest)]
        if type(producer(value)) is not k.LoadOp:
            terms.append(self.values[value])
        terms = [b.convert(term, store.value.type) for term in reversed(terms)]
        undone = [x for write in update.overwritten[store] for x in self._added_to(write, cell)]
        if undone:
            first = terms[0] if terms else b.constant(0, store.value.type)
            terms[:1] = [reduce(lambda x, y: b.op(k.SubOp, x, y), undone, first)]
        return terms

    def _added_to(self, write: k.AccessOp, cell: Sequence[Value]) -> Iterator[Value]:
        """The terms of an earlier sum `write`, with zero for those that did not go to the scalar `cell`."""
        b = self.b
        for position, other in enumerate(b.components(self.values[write.array], self.new(write.indices))):
            pairs = (
                (b.convert(x, i64), b.convert(y, i64)) if x.type is not y.type else (x, y)
                for x, y in zip(cell, other, strict=True)
            )
            same = reduce(
                lambda x, y: b.op(k.AndOp, x, y), (b.op(k.EqOp, *pair) for pair in pairs), b.constant(1, i1)
            )
            for terms in self._added[write]:
                yield b.select(same, terms[position], b.constant(0, terms[position].type))
