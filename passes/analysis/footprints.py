"""Footprints: which elements each access touches, as arithmetic on what a launch knows before it runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops, producer, string_attr
from kerngrad.dialects.interfaces import EffectKind
from kerngrad.dialects.locations import frames
from kerngrad.dialects.rewriting import ThreadPass
from kerngrad.dialects.types import ArrayType, info, scalar_name
from kerngrad.passes.analysis.accesses import is_access
from kerngrad.protocol.index_expr import Access, AccessSet, IndexExpr, pruned

_INDEX_OPS = frozenset(
    [
        *(k.AddOp, k.SubOp, k.MulOp, k.NegOp, k.FloorDivOp, k.ModOp, k.MinOp, k.MaxOp, k.AbsOp),
        *(k.AndOp, k.OrOp, k.XorOp, k.NotOp, k.ShlOp, k.ShrOp, k.ConvertOp, k.SelectOp),
        *(k.EqOp, k.NeOp, k.LtOp, k.LeOp, k.InRangeOp),
    ]
)


_KINDS = {EffectKind.READ: "load", EffectKind.WRITE: "store", EffectKind.UPDATE: "update"}


def kind_of(op: k.AccessOp) -> str:
    """What `Access.kind` calls the effect of an access."""
    return _KINDS[op.effect]


class _PathCondition(NamedTuple):
    """What the branches, loops and checks on the way to a point imply there. Its integers number nodes."""

    certain: int
    """The condition under which a thread is sure to reach the point."""
    pins: tuple[tuple[int, int], ...]
    """Pairs of a launch axis and the value that the thread's index along it must equal."""
    narrowed: dict[int, int]
    """For each node that the enclosing conditions constrain, a node with tighter bounds."""


_NARROWING: dict[tuple[type[Op], bool], tuple[str, str]] = {
    (k.LtOp, True): ("below", "above"),
    (k.LtOp, False): ("at_least", "at_most"),
    (k.LeOp, True): ("at_most", "at_least"),
    (k.LeOp, False): ("above", "below"),
    (k.EqOp, False): ("other_than", "other_than"),
    (k.NeOp, True): ("other_than", "other_than"),
    (k.EqOp, True): ("same_as", "same_as"),
    (k.NeOp, False): ("same_as", "same_as"),
}
"""For a comparison and its outcome, how the left operand relates to the right, and the right to the left."""


class Footprints:
    """The index arithmetic of one kernel, as a graph of `IndexExpr` nodes that are known by their numbers.

    The host evaluates the graph for each launch, by interval analysis.
    """

    def __init__(self, func: k.FuncOp) -> None:
        self.nodes: list[IndexExpr] = []
        self.exact: list[bool] = []
        """For each node, whether nothing unknown goes into it."""
        self.accesses: dict[k.AccessOp, Access] = {}
        self.checks: list[int] = []
        """The condition of each check, in program order."""
        self._numbers: dict[IndexExpr, int] = {}
        self._of: dict[Value, int] = {}
        self._positions = {array: n for n, array in enumerate(func.arrays)}
        scalars = [argument for argument in func.block.args if not isinstance(argument.type, ArrayType)]
        for n, scalar in enumerate(scalars):
            self._define(scalar, "argument", literal=(n,))
        self._visit(
            func.block, _PathCondition(self._add(IndexExpr("constant", "bool", literal=(1,))), (), {})
        )

    def _add(self, node: IndexExpr) -> int:
        """The number of a node, by hash-consing. Each unknown and loop counter gets a number of its own."""
        if node.op == "unknown" or node.op == "counter" or node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            self.exact.append(node.op != "unknown" and all(self.exact[n] for n in node.operands))
        return self._numbers[node]

    def _define(
        self, value: Value, op: str, operands: Iterable[Value] = (), literal: Sequence[int] = ()
    ) -> None:
        if info(value.type).kind in "iub":
            node = IndexExpr(op, scalar_name(value.type), tuple(map(self.node, operands)), tuple(literal))
            self._of[value] = self._add(node)

    def node(self, value: Value) -> int:
        """The number of the node for an integer or a boolean. One that is not modelled is an unknown."""
        if value not in self._of:
            self._define(value, "unknown")
        return self._of[value]

    def threads(self, axis: int) -> int:
        """The number of the node for the launch's extent along an axis."""
        return self._add(IndexExpr("threads", "i32", literal=(axis,)))

    def extent(self, array: Value, axis: int) -> int:
        """The number of the node for an array's extent along an axis."""
        return self._add(IndexExpr("extent", "i32", literal=(self._positions[array], axis)))

    def divisor(self, op: Op) -> int:
        """The number of the node for what a `kernel.floordiv`, or a shift by a constant, divides by."""
        if type(op) is k.FloorDivOp:
            return self.node(op.rhs)
        return self._add(
            IndexExpr("constant", "i64", literal=(1 << min(int(k.constant_value(op.inputs[1]) or 0), 62),))
        )

    def exactly(self, value: Value) -> int:
        """The number of a node for an integer, which is unbounded unless a launch knows its one value."""
        node = self.node(value)
        choices = self._logic("eq", node, node), node, self._add(IndexExpr("unknown", "i64"))
        return self._add(IndexExpr("select", "i64", choices))

    def bounds(self, nodes: Iterable[int]) -> AccessSet:
        """The query for the greatest values of some nodes, which `Bounds` evaluates for a launch."""
        needed, accesses = self.of((), also=[Access(0, "check", tuple(nodes), -1, (), ())])
        return AccessSet(tuple(needed), tuple(accesses))  # so that it can be hashed

    def negation(self, condition: Value) -> int:
        """The number of a node that is true where `condition` is false."""
        return self._logic("eq", self.node(condition), self._add(IndexExpr("constant", "bool", literal=(0,))))

    def _logic(self, op: str, *operands: int) -> int:
        return self._add(IndexExpr(op, "bool", operands))

    def _visit(self, block: Block, path: _PathCondition) -> None:
        for op in ops(block):
            if is_access(op):
                indices, array = tuple(map(self.node, op.indices)), self._positions[op.array]
                self.accesses[op] = Access(array, kind_of(op), indices, *path[:2], frames(op.location))
            elif type(op) is k.IfOp:
                self._branch(op, path)
            elif type(op) is k.LoopOp:
                self._loop(op, path)
            elif type(op) is k.FunctionOp:  # Its arguments, and whether it is called, are unknowns.
                self._visit(op.block, _PathCondition(self._add(IndexExpr("unknown", "bool")), (), {}))
            elif type(op) is k.CheckOp:
                self.checks.append(self._narrow(self.node(op.condition), path.narrowed))
                # One that depends on data is taken to pass, since otherwise the launch fails anyway.
                if self.exact[passes := self.node(op.condition)]:
                    path = path._replace(certain=self._logic("and", path.certain, passes))
            elif type(op) is k.CustomOp:
                self._rules(op)
            else:
                self._compute(op)

    def _rules(self, op: k.CustomOp) -> None:
        """Record the loads in a call's custom rules. Only an adjoint makes them, at unknown indices."""
        never = self._add(IndexExpr("constant", "bool", literal=(0,)))
        for rule in filter(None, map(op.rule, k.RULE_KINDS)):
            for load, array in op.loads(rule).items():
                indices, position = tuple(map(self.node, load.indices)), self._positions[array]
                self.accesses[load] = Access(position, "load", indices, never, (), frames(load.location))

    def _compute(self, op: Op) -> None:
        if type(op) is k.ConstantOp and type(op.number.data) is int:
            self._define(op.output, "constant", literal=[op.number.data])
        elif isinstance(op, k.LaunchAxisOp):
            name = "thread" if type(op) is k.ThreadIdOp else "threads"
            self._define(op.output, name, literal=[op.integer("axis")])
        elif type(op) is k.DimOp:
            self._define(op.output, "extent", literal=[self._positions[op.array], op.integer("axis")])
        elif type(op) in _INDEX_OPS and all(info(value.type).kind != "f" for value in op.inputs):
            self._define(op.output, op.name.removeprefix("kernel."), op.inputs)

    def _branch(self, op: k.IfOp, path: _PathCondition) -> None:
        condition = self.node(op.condition)
        for block, holds in zip(op.blocks, (True, False), strict=True):
            taken = condition if holds else self._logic("not", condition)
            pins, narrowed = list(path.pins), dict(path.narrowed)
            for relation, subject, other in self._facts(op.condition, holds):
                if relation == "same_as" and self.nodes[subject].op == "thread":
                    pins.append((self.nodes[subject].literal[0], other))
                operands = self._narrow(subject, narrowed), self._narrow(other, path.narrowed)
                narrowed[subject] = self._add(IndexExpr(relation, self.nodes[subject].type, operands))
            self._visit(block, _PathCondition(self._logic("and", path.certain, taken), tuple(pins), narrowed))
        for result, *choices in zip(op.outputs, *map(k.yielded, op.blocks), strict=True):
            self._define(result, "select", [op.condition, *choices])

    def _facts(self, condition: Value, holds: bool) -> list[tuple[str, int, int]]:
        """What a condition such as `i > 0 and j == n` says about the integers in it."""
        found, pending = [], [(condition, holds)]
        for _ in range(32):
            if not pending:
                break
            condition, holds = pending.pop()
            if (op := producer(condition)) is None:
                continue
            if type(op) is k.NotOp or type(op) is (k.AndOp if holds else k.OrOp):
                pending += [(operand, holds != (type(op) is k.NotOp)) for operand in op.inputs]
            elif (relations := _NARROWING.get((type(op), holds))) and info(op.inputs[0].type).kind in "iu":
                left, right = map(self.node, op.inputs)
                found += [(relations[0], left, right), (relations[1], right, left)]
        return [fact for fact in found if self.nodes[fact[1]].op not in ("constant", "argument", "extent")]

    def _narrow(self, number: int, narrowed: dict[int, int], depth: int = 6) -> int:
        """A copy of a node in which the `narrowed` nodes replace their originals, down to `depth` levels."""
        node = self.nodes[number]
        if number in narrowed or not (narrowed and depth and node.operands) or node.op == "counter":
            return narrowed.get(number, number)
        operands = tuple(self._narrow(operand, narrowed, depth - 1) for operand in node.operands)
        return self._add(node._replace(operands=operands))

    def _loop(self, op: k.LoopOp, path: _PathCondition) -> None:
        counter = op.block.args[0]
        self._define(counter, "counter", [op.count])
        runs = self._logic("in_range", self.node(counter), self.node(op.count))
        if k.constant_value(k.yielded(op.block)[0]) != 1:  # Only its first trip is certain.
            zero = self._add(IndexExpr("constant", scalar_name(counter.type), literal=(0,)))
            runs = self._logic("and", runs, self._logic("eq", self.node(counter), zero))
        self._visit(op.block, path._replace(certain=self._logic("and", path.certain, runs)))

    def is_certain(self, op: k.AccessOp) -> bool:
        """Whether a launch can tell exactly which threads make this access, and where."""
        access = self.accesses[op]
        return all(self.exact[n] for n in (access.certain, *access.indices))

    def of(
        self, accesses: Iterable[k.AccessOp], guarded: bool = False, also: Iterable[Access] = ()
    ) -> AccessSet:
        """The `AccessSet` of `accesses` and `also`, with only the nodes that they need.

        Their path conditions are kept if `guarded`.
        """
        found = [*(self.accesses[op] for op in accesses), *also]
        found = found if guarded else [access._replace(certain=-1, frames=()) for access in found]
        found = list(dict.fromkeys(access._replace(frames=tuple(access.frames)) for access in found))
        return pruned(self.nodes, found)


@dataclass(frozen=True)
class PrintFootprints(ThreadPass):
    """Show what a launch can know of each access before it runs, for tests and for the curious.

    kernel.store %x[%next, %i], %v    ->    ... {at = "add(argument0, 1), thread0", certain = "yes"}
    """

    name = "print-footprints"

    def run(self, func: k.FuncOp) -> None:
        footprints = Footprints(func)
        texts: list[str] = []
        for kind, _, operands, literal in footprints.nodes:
            name = ("" if kind == "constant" else kind) + "_".join(map(str, literal))
            texts.append(f"{name}({', '.join(texts[n] for n in operands)})"[:200] if operands else name)
        for op, access in footprints.accesses.items():
            op.attributes["at"] = string_attr(", ".join(texts[n] for n in access.indices))
            op.attributes["certain"] = string_attr("yes" if footprints.is_certain(op) else "no")
