"""Dependence analysis: what a kernel's indices prove about which accesses can meet at one element.

An index is read as a sum of multiples of atoms. The arithmetic wraps, but indices that differ by a
small constant still differ, and one that has wrapped fails its bounds check first. The body of a function
counts as that of a loop: it may run any number of times, with other arguments each time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeGuard

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Op, Value, ops, producer, walk
from kerngrad.dialects.interfaces import EffectKind, Resource
from kerngrad.dialects.rewriting import unknown_effects
from kerngrad.dialects.types import ArrayType, i32, i64, u32, u64

Atom = Value | int
"""A value that is no sum of others, or the number of an axis for the thread's index along it."""


class Linear(NamedTuple):
    """An index in affine form: `offset` plus the sum of each atom times its weight."""

    terms: dict[Atom, int]
    offset: int

    def plus(self, other: "Linear", factor: int) -> "Linear":
        """The affine form of `self + factor * other`."""
        terms = dict(self.terms)
        for atom, weight in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
        return Linear({atom: w for atom, w in terms.items() if w}, self.offset + factor * other.offset)


_ZERO = Linear({}, 0)
_MAX_TERMS = 16
"""Keeps a long integer sum from taking quadratic time."""
_MAX_WEIGHT = 1024
"""A thread's index times much more than this is a hash, which wraps around and so may collide."""
_ANY_ARRAY = Resource.ANYTHING, Resource.MEMORY
_LINEAR = frozenset([k.ThreadIdOp, k.ConstantOp, k.AddOp, k.SubOp, k.NegOp, k.MulOp, k.ConvertOp])
_WIDE = frozenset(map(id, (i32, u32, i64, u64)))
_PLAIN = k.LoadOp, k.StoreOp, k.AccumulateOp
_REPEATING = k.LoopOp, k.FunctionOp


def is_access(op: Op) -> TypeGuard[k.AccessOp]:
    """Whether an op touches an array argument. One that may do so anywhere but at its indices is refused."""
    if not op.EFFECTS.declared or (op.inputs and type(producer(op.inputs[0])) is t.AllocOp):
        return False
    if isinstance(op, k.AccessOp) and [resource for _, resource in op.EFFECTS.declared] == [0]:
        return True
    for _, resource in op.memory_effects():
        if resource in _ANY_ARRAY if isinstance(resource, Resource) else type(resource.type) is ArrayType:
            raise unknown_effects(op)
    return False


class Accesses:
    """The memory accesses of one kernel. It refuses a kernel that has an op with unknown effects."""

    def __init__(self, func: k.FuncOp) -> None:
        self.func = func
        self.group = func.alias_groups()
        self.by_group: dict[int, list[k.AccessOp]] = defaultdict(list)
        self.invariant: set[Value] = set(func.block.args)
        """The values that pure ops compute from the arguments, and which are thus equal in all threads."""
        self.fenced = False
        """Whether the kernel has a fence, past which a thread may see what others have written."""
        self._linear: dict[Value, Linear] = {}
        self._trips: dict[Atom, int] = {}
        self._in_loop: set[Atom] = set()
        self._scan(func.block, False)

    def _scan(self, block: Block, in_loop: bool) -> None:
        for op in ops(block):
            if type(op) is k.FunctionOp:
                self._in_loop.update(op.block.args)
            elif type(op) is k.LoopOp:
                self._in_loop.update(op.block.args)
                if (trips := k.constant_value(op.inputs[0])) is not None:
                    self._trips[op.block.args[0]] = int(trips)
            for region in op.regions:
                self._scan(region.block, in_loop or type(op) in _REPEATING)
            self.fenced |= op.EFFECTS.orders
            if is_access(op):
                self.by_group[self.group[op.array]].append(op)
            elif op.EFFECTS.pure:
                if type(op) is not k.ThreadIdOp and self.invariant.issuperset(op.inputs):
                    self.invariant.update(op.outputs)
                if (form := self._decompose(op)) and len(form.terms) <= _MAX_TERMS:
                    self._linear[op.output] = form
            if in_loop:
                self._in_loop.update(value for value in op.outputs if value not in self.invariant)

    def _decompose(self, op: Op) -> Linear | None:
        """The affine form of an op's result. None unless it is linear in integers of 32 bits or more."""
        if type(op) not in _LINEAR or id(op.output.type) not in _WIDE:
            return None
        if any(id(x.type) not in _WIDE for x in op.inputs):
            return None
        kind, forms = type(op), [self.linear(operand) for operand in op.inputs]
        if kind is k.ThreadIdOp:
            return Linear({op.integer("axis"): 1}, 0)
        if isinstance(op, k.ConstantOp):
            return Linear({}, int(op.number.data))
        if kind is k.AddOp or kind is k.SubOp:
            return forms[0].plus(forms[1], 1 if kind is k.AddOp else -1)
        if kind is k.NegOp:
            return _ZERO.plus(forms[0], -1)
        if kind is k.MulOp and not forms[1].terms:
            return _ZERO.plus(forms[0], forms[1].offset)
        return forms[0] if kind is k.ConvertOp else None

    def linear(self, index: Value) -> Linear:
        """The affine form of an index. One that cannot be decomposed is an atom by itself."""
        return self._linear.get(index) or Linear({index: 1}, 0)

    def of_kind(self, group: int, *kinds: type[k.AccessOp]) -> list[k.AccessOp]:
        """The accesses to an alias group whose op class is one of `kinds`."""
        return [op for op in self.by_group[group] if type(op) in kinds]

    def other_than(self, group: int, kind: type[k.AccessOp]) -> list[k.AccessOp]:
        """The accesses to an alias group whose op class is not `kind`."""
        return [op for op in self.by_group[group] if type(op) is not kind]

    def with_effect(self, group: int, *kinds: EffectKind) -> list[k.AccessOp]:
        """The accesses to an alias group whose memory effect is one of `kinds`."""
        return [op for op in self.by_group[group] if op.effect in kinds]

    def writes(self, group: int) -> list[k.AccessOp]:
        """The accesses that write or update the arrays of an alias group."""
        return [op for op in self.by_group[group] if op.EFFECTS.writes]

    def are_owned(self, accesses: Sequence[k.AccessOp]) -> bool:
        """Whether no element can be touched by these accesses in two different threads."""
        array = accesses[0].array
        if k.layout(array).overlapping or any(op.array is not array for op in accesses):
            return False
        columns = zip(*({op.indices for op in accesses}), strict=False)
        told_apart = {self._separated_axis(map(self.linear, column)) for column in columns}
        return told_apart.issuperset(range(self.func.integer("rank")))

    def _separated_axis(self, indices: Iterable[Linear]) -> int | None:
        """The launch axis, if any, along which every thread has a range of these indices to itself."""
        shapes, ends = set(), []
        for terms, offset in indices:
            low = high = offset
            for atom, weight in terms.items():
                reach = weight * (self._trips.get(atom, 1) - 1)
                low, high = low + min(reach, 0), high + max(reach, 0)
            shapes.add(frozenset((atom, w) for atom, w in terms.items() if atom not in self._trips))
            ends += [low, high]
        if len(shapes) == 1:
            match [(atom, weight) for atom, weight in shapes.pop() if atom not in self.invariant]:
                case [(int(axis), weight)] if max(ends) - min(ends) < abs(weight) <= _MAX_WEIGHT:
                    return axis
        return None

    def are_apart_by_trip(self, accesses: Sequence[k.AccessOp], loop: k.LoopOp) -> bool:
        """Whether some plain accesses in a loop touch no element in two trips, as `y[i, j]` in `j`."""
        array, counter = accesses[0].array, loop.block.args[0]
        if k.layout(array).overlapping or any(op.array is not array for op in accesses):
            return False
        if any(type(op) not in _PLAIN or op.relaxed or not loop.is_ancestor(op) for op in accesses):
            return False
        for column in zip(*(op.indices for op in accesses), strict=False):
            first, *others = map(self.linear, column)
            changing = [x for x in first.terms if not isinstance(x, int) and _is_made_in(x, loop)]
            changing = [x for x in changing if x not in self.invariant]
            is_stepped = changing == [counter] and abs(first.terms[counter]) <= _MAX_WEIGHT
            if is_stepped and all(form == first for form in others):
                return True
        return False

    def never_meet(self, first: k.AccessOp, second: k.AccessOp, across_threads: bool) -> bool:
        """Whether two accesses always touch different elements, within a thread or in any two."""
        if first.array is not second.array:
            return self.group[first.array] != self.group[second.array]
        if k.layout(first.array).overlapping:
            return False
        for x, y in zip(map(self.linear, first.indices), map(self.linear, second.indices), strict=False):
            if (
                x.terms == y.terms
                and (x.offset - y.offset) % 2**32
                and self.are_fixed(x.terms, across_threads)
            ):
                return True
        return False

    def are_fixed(self, atoms: Collection[Atom], across_threads: bool) -> bool:
        """Whether some atoms have one value throughout a thread, or in all threads."""
        return (not across_threads and self._in_loop.isdisjoint(atoms)) or self.invariant.issuperset(atoms)

    def clobbered(self) -> set[Op]:
        """The loads that may see what was written earlier in the launch.

        The writer is their own thread, unless it used an atomic or a fence lies between.
        """
        found: set[Op] = set()
        shared, earlier = self._shared_loads(), AccessTrie(self)

        def writes(block: Block) -> list[k.AccessOp]:
            return [op for op in walk(block) if isinstance(op, k.AccessOp) and op.EFFECTS.writes]

        def visit(block: Block, in_loop: bool) -> None:
            for op in ops(block):
                if isinstance(op, k.AccessOp) and not op.EFFECTS.writes:
                    if op in shared or earlier.may_meet(op, across_threads=False):
                        found.add(op)
                elif isinstance(op, k.AccessOp):
                    earlier.add([op])
                elif type(op) is k.FunctionOp:  # Its calls may come anywhere later.
                    earlier.add(writes(op.block))
                    found.update(each for each in walk(op.block) if self._loads_written(each))
                elif type(op) is k.IfOp and not in_loop:
                    visit(op.blocks[0], False)
                    earlier.discard(skipped := writes(op.blocks[0]))
                    visit(op.blocks[1], False)
                    earlier.add(skipped)
                else:
                    for region in op.regions:
                        earlier.add(() if in_loop else writes(region.block))
                        visit(region.block, True)

        visit(self.func.block, False)
        return found

    def _loads_written(self, op: Op) -> bool:
        return type(op) is k.LoadOp and any(w.EFFECTS.writes for w in self.by_group[self.group[op.array]])

    def _shared_loads(self) -> set[Op]:
        """The loads that may see another thread's write without a race."""
        found = set[Op]()
        for group, members in self.by_group.items():
            loads = self.with_effect(group, EffectKind.READ)
            found.update(op for op in loads if op.relaxed)
            if self.fenced and len(loads) < len(members) and not self.are_owned(members):
                found.update(loads)
        return found


class AccessTrie:
    """A set of accesses, which tells whether another may meet any of them without comparing it with each.

    It has a level for each axis, and branches there by the terms of the index and then by its offset.
    """

    def __init__(self, accesses: Accesses, members: Iterable[k.AccessOp] = ()) -> None:
        self._accesses = accesses
        self._roots: dict[int, dict[Value, _Node]] = defaultdict(lambda: defaultdict(_Node))
        self.add(members)

    def _keys(self, op: k.AccessOp) -> list[tuple[frozenset[tuple[Atom, int]], int]]:
        return [
            (frozenset(x.terms.items()), x.offset % 2**32) for x in map(self._accesses.linear, op.indices)
        ]

    def _path(self, op: k.AccessOp) -> list["_Node"]:
        path = [self._roots[self._accesses.group[op.array]][op.array]]
        for terms, offset in self._keys(op):
            path.append(path[-1].children[terms][offset])
        return path

    def add(self, members: Iterable[k.AccessOp]) -> None:
        for op in members:
            for node in (path := self._path(op)):
                node.members.add(op)
            path[-1].ending.add(op)

    def discard(self, members: Iterable[k.AccessOp]) -> None:
        for op in members:
            for node in self._path(op):
                node.members.discard(op)
                node.ending.discard(op)

    def may_meet(self, op: k.AccessOp, across_threads: bool) -> bool:
        """Whether `Accesses.never_meet` fails for `op` and some member."""
        roots = self._roots[self._accesses.group[op.array]]
        if any(root.members for array, root in roots.items() if array is not op.array):
            return True
        keys = [] if k.layout(op.array).overlapping else self._keys(op)

        def meets(node: _Node, axis: int) -> bool:
            if not node.members or node.ending or axis == len(keys):
                return bool(node.members)
            own, offset = keys[axis]
            is_fixed = self._accesses.are_fixed([atom for atom, _ in own], across_threads)
            return any(
                meets(child, axis + 1)
                for terms, children in node.children.items()
                for child in ([children[offset]] if is_fixed and terms == own else children.values())
            )

        return meets(roots[op.array], 0)


class _Node:
    """The accesses whose leading indices are the same. Those that are `ending` have no more."""

    def __init__(self) -> None:
        self.members: set[Op] = set()
        self.ending: set[Op] = set()
        self.children: dict[object, dict[int, _Node]] = defaultdict(lambda: defaultdict(_Node))


def _is_made_in(value: Value, loop: k.LoopOp) -> bool:
    return value.owner is not loop and loop.is_ancestor(value.owner)


def loop_depth(op: Op) -> int:
    """The number of loops around an op. A function counts as one."""
    depth, parent = 0, op.parent_op()
    while parent is not None:
        depth += type(parent) in _REPEATING
        parent = parent.parent_op()
    return depth


def counted_loop(counter: Value) -> k.LoopOp | None:
    """The loop whose induction variable is `counter`, or None if `counter` is not one."""
    owner = None if producer(counter) else counter.owner.parent_op()
    return owner if type(owner) is k.LoopOp and owner.block.args[0] is counter else None
