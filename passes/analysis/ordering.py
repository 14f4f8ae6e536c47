"""How a kernel's threads synchronize: which atomics order other accesses, and which loops wait.

An *acquire* is an access that shows a thread what others' atomics have left: an atomic whose result is
used, or a load of an array that atomics write. A *release* is an atomic or a `+=` that an acquire may see.
What a thread does before a release happens before what another does after an acquire that sees it.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, producer, walk
from kerngrad.dialects.types import is_float
from kerngrad.passes.analysis.accesses import Accesses, counted_loop
from kerngrad.passes.analysis.graph import Graph, controls

_POLYNOMIAL = k.AddOp, k.SubOp, k.MulOp, k.NegOp, k.ConvertOp


def enclosing(op: Op) -> Iterator[Op]:
    """The ifs and loops around an op, from the inside out."""
    while type(parent := op.parent_op()) in (k.IfOp, k.LoopOp):
        assert isinstance(parent, Op)
        yield (op := parent)


def is_read(op: k.AccessOp) -> bool:
    """Whether any result of an access is used."""
    return any(value.first_use for value in op.outputs)


class Ordering:
    """The dependences between a kernel's acquires, its releases and its other accesses."""

    def __init__(self, accesses: Accesses, synchronizing: Sequence[k.AccessOp]) -> None:
        self.accesses = accesses
        self._position = {op: n for n, op in enumerate(walk(accesses.func.block))}
        self._loops = {op: {p for p in enclosing(op) if type(p) is k.LoopOp} for op in self._position}
        self._data, self._control = Graph(), Graph()
        """Dependence graphs. `_data` has def-use edges. `_control` adds branches, loop exits and memory."""
        for op in self._position:
            self._link(op)
        self.acquires = [op for op in synchronizing if is_read(op) and self._may_be_a_signal(op)]
        seen = {accesses.group[op.array] for op in self.acquires}
        self.releases = [op for op in synchronizing if op.values and accesses.group[op.array] in seen]
        self._results = [value for op in self.acquires for value in op.outputs]
        self._influenced = self._control.downstream(self._results)
        self._polling = {op: loop for op in self.acquires if (loop := self._controlled_loop(op))}
        self.waits = {op: loop for op, loop in self._polling.items() if not self._is_lock_free(op, loop)}
        """The acquires that a loop may repeat until another thread acts, each with that loop."""

    @classmethod
    def of_marked(cls, accesses: Accesses) -> "Ordering | None":
        """The ordering of a kernel that has been through `order-atomics`, or None if that marked nothing."""
        marked = [op for each in accesses.by_group.values() for op in each if op.ordered]
        return cls(accesses, marked) if marked else None

    def _link(self, op: Op) -> None:
        for graph in (self._data, self._control):
            if op.regions:
                graph.link_merges(op)
            else:
                graph.link(op.inputs, op.outputs)
        link = self._control.link
        link([op.parent_op()], [op])
        if op.regions:
            link(controls(op), [op, *op.outputs])
        elif isinstance(op, k.AccessOp):
            contents = self.accesses.group[op.array]
            link(op.indices, [op])
            link([op, contents], op.outputs)
            link([op, *op.values] if op.values else (), [contents])
        elif op.EFFECTS.writes:
            link([op, *op.inputs], op.written(op.inputs))  # a local

    def _controlled_loop(self, op: k.AccessOp) -> k.LoopOp | None:
        """The innermost loop around an acquire whose exit depends on what that gives."""
        dependent = self._control.downstream(op.outputs)
        loops = (each for each in enclosing(op) if type(each) is k.LoopOp)
        return next((loop for loop in loops if k.yielded(loop.block)[0] in dependent), None)

    def _may_be_a_signal(self, op: k.AccessOp) -> bool:
        """Whether an access may be how a thread learns of another's progress.

        A plain load of a float is taken for data, unless a loop that computes no float spins on it.
        """
        if op.EFFECTS.writes or not is_float(op.outputs[0].type):
            return True
        if (loop := self._controlled_loop(op)) is None or any(is_float(value.type) for value in loop.outputs):
            return False
        writes = (each for each in walk(loop.block) if type(each) in (k.StoreOp, k.AccumulateOp))
        return next(writes, None) is None

    def may_precede(self, first: Op, second: Op) -> bool:
        """Whether a thread may run one op and later the other, perhaps in a later trip of a loop."""
        in_a_loop = not self._loops[first].isdisjoint(self._loops[second])
        return in_a_loop or self._position[first] < self._position[second]

    def is_guarded(self, op: k.AccessOp) -> bool:
        """Whether acquires may decide if, where or when an access is made. If not, they cannot protect it."""
        if op in self._influenced:
            return any(self.may_precede(each, op) for each in self.acquires)
        return any(self.may_precede(each, op) for each in self._polling)

    def _is_lock_free(self, op: k.AccessOp, loop: k.LoopOp) -> bool:
        """Whether each trip of a polling loop tries something new, as a retry, a probe or a work queue does.

        The array must also have no write that could be what unlocks it, which is one without a result.
        """
        inside = [value for each in self.acquires if loop in self._loops[each] for value in each.outputs]
        changing = self._data.downstream([*loop.block.args, *inside])
        kind = op.string("kind") if type(op) is k.AtomicOp else "load"
        advances = not changing.isdisjoint([*op.indices, *op.values[: kind == "cas"]]) or (
            kind == "add" and k.constant_value(op.values[0]) != 0
        )
        rivals = (each for each in self.releases if not self.accesses.never_meet(op, each, True))
        return advances and all(map(is_read, rivals))

    def _pairs(self) -> Iterator[tuple[k.AccessOp, k.AccessOp, list[k.AccessOp]]]:
        """The pairs of accesses whose order matters, if a release and then an acquire come between them.

        With each pair come the releases that may follow its first.
        """
        accesses = self.accesses
        for group in accesses.by_group.values():
            # A mark passes no data between threads. It only stands beside its atomic.
            members = [op for op in group if type(op) is not k.MarkWinnerOp]
            if not any(op.EFFECTS.writes for op in members) or accesses.are_owned(members):
                continue
            acquired = [op for op in members if self.is_guarded(op)]
            for first in members if acquired else ():
                releases = [each for each in self.releases if self.may_precede(first, each)]
                for second in acquired if releases else ():
                    kinds = {type(first), type(second)}
                    if kinds == {k.LoadOp} or kinds <= {k.AccumulateOp, k.AtomicOp}:
                        continue
                    # Stores may collide, and their order is promised only by an explicit unlock.
                    if kinds == {k.StoreOp} and all(map(is_read, releases)):
                        continue
                    if kinds == {k.LoadOp, k.AtomicOp} and all(op.array is first.array for op in releases):
                        continue  # as in a retry loop, which has no other data to pass on
                    if not accesses.never_meet(first, second, True):
                        yield first, second, releases

    def orders_anything(self) -> bool:
        """Whether the kernel may rely on its atomics to order other accesses. It errs toward yes."""
        return bool(self.waits) or next(self._pairs(), None) is not None

    def protected_accesses(self) -> set[k.AccessOp]:
        """The accesses through which one thread passes data to another, as under a lock.

        Unless something is unlocked in between, two kinds are not among them: those to a slot that an
        atomic has given to one thread, and those to a place that the thread has from its own index. Nor
        are those through two arrays that merely may overlap.
        """
        probed = [value for loop in self._polling.values() for value in loop.outputs]
        pairs, derived = list(self._pairs()), self._data.downstream([*self._results, *probed])
        allotted = derived | self._data.downstream(value for _, op, _ in pairs for value in op.outputs)
        varying = {index for op in self.acquires for index in op.indices} - self.accesses.invariant

        def is_reserved(op: k.AccessOp) -> bool:
            return any(index in derived or index in varying for index in op.indices)

        found: set[k.AccessOp] = set()
        for first, second, releases in pairs:
            waited = any(self.may_precede(op, second) for op in self.waits)
            if not (waited or second in self._influenced):
                continue
            if type(first) is type(second) is k.StoreOp and not allotted.isdisjoint(second.indices):
                continue
            unlocks = [each for each in releases if not is_read(each)]
            meet = (not self.accesses.never_meet(x, y, True) for x, y in product(unlocks, self.acquires))
            reserved = is_reserved(second) and (is_reserved(first) or second.EFFECTS.writes)
            private = not waited and (first.array is not second.array or self._are_own(first, second))
            if any(meet) or not (reserved or private):
                found |= {first, second}
        return found

    def _are_own(self, first: k.AccessOp, second: k.AccessOp) -> bool:
        """Whether two accesses derive their indices from the same values of the thread's own."""
        roots = self._roots(first)
        if not roots or roots != self._roots(second):
            return False
        carried = (value for loop in self._loops[second] for value in loop.block.args[1:])
        if not roots.isdisjoint(self._data.downstream(carried)):
            return False  # as when threads climb a tree
        # Threads may share a cell that they add to, if they also count their arrivals by that cell.
        cells = {root for root in roots if type(producer(root)) is not k.ThreadIdOp}
        counted = any(not cells.isdisjoint(self._roots(op)) for op in self.acquires)
        return not first.EFFECTS.updates or not counted

    def _roots(self, op: k.AccessOp) -> set[Value]:
        """The values that an access's indices are polynomials in, except for invariants and loop counters.

        A remainder that only picks among a thread's elements, as in `x[2 * i + n % 2]`, is left out too.
        """
        roots, picks = set[Value](), set[Value]()
        for index in op.indices:
            pending, seen, leaves = [(index, False)], set[tuple[Value, bool]](), set[tuple[Value, bool]]()
            while pending:
                value, scaled = term = pending.pop()
                if term in seen or value in self.accesses.invariant or counted_loop(value):
                    continue
                seen.add(term)
                if (source := producer(value)) and type(source) in _POLYNOMIAL:
                    pending += [(operand, scaled or type(source) is k.MulOp) for operand in source.inputs]
                else:
                    leaves.add(term)
            roots.update(value for value, _ in leaves)
            added = {value for value, scaled in leaves if not scaled}
            if all(type(producer(value)) is k.ModOp for value in added):
                picks |= added
        return roots - picks or roots


def synchronizing(accesses: Accesses) -> list[k.AccessOp]:
    """The acquires and releases of a kernel as the frontend gives it."""
    found: list[k.AccessOp] = []
    for group, members in accesses.by_group.items():
        atomics = accesses.of_kind(group, k.AtomicOp)
        if atomics and not accesses.are_owned(members):
            loads = accesses.of_kind(group, k.LoadOp)
            loads = [op for op in loads if not all(accesses.never_meet(op, each, True) for each in atomics)]
            if any(map(is_read, atomics + loads)):
                found += atomics + loads + accesses.of_kind(group, k.AccumulateOp)
    return found


def protected_accesses(accesses: Accesses) -> set[k.AccessOp]:
    """`Ordering.protected_accesses`, for a kernel that `order-atomics` has marked."""
    ordering = Ordering.of_marked(accesses)
    return ordering.protected_accesses() if ordering else set()
