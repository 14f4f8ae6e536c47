"""Branches, and the merging of variables after them.

Control flow stays structured, so an *exit* (`break`, `continue` or `return`) is not a jump. What follows `if
c: return` goes in the other branch, and what follows a statement that only may have exited is predicated on
the `SKIPPING` flag. So a path that has exited merges with the others in the IR before it meets them in the
program, and its types must not be joined with theirs yet.
"""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import Block

from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.operators import truth
from kerngrad.frontend.scope import (
    BROKEN,
    CHOICE,
    CONTINUED,
    RESULT,
    RETURNED,
    RUNNING,
    SKIPPING,
    Defined,
    Scope,
    Unreachable,
    meet,
)
from kerngrad.frontend.source import Position
from kerngrad.frontend.terms import WEAK_INT, ArrayRef, Term, Unusable, Weak, is_number, scalar_type, type_of
from kerngrad.frontend.treedefs import UNSET, flatten, join_terms, treedef_key, treedef_of, unflatten

Action = Callable[[], None]


class _Path(NamedTuple):
    block: Block
    variables: dict[str, Term]
    defined: Defined


class Fork:
    """The two branches of an `if` on a run-time condition, while their ops are being emitted."""

    def __init__(self, s: Scope, condition: Term) -> None:
        self.s = s
        self.condition = condition
        self.paths = [_Path(Block(), dict(s.variables), s.defined) for _ in range(2)]

    def run(self, side: int, action: Action) -> None:
        """Emit `action` at the end of branch 0, for a true condition, or of branch 1."""
        s = self.s
        block, s.variables, s.defined = self.paths[side]
        with s.b.inside(block):
            try:
                action()
            except Unreachable:
                s.defined = None
        self.paths[side] = _Path(block, s.variables, s.defined)

    def _load_lone_elements(self) -> None:
        """Load each 0-d array that is about to be merged with a value from the other branch."""
        for path, other in (self.paths, self.paths[::-1]):
            for name, term in path.variables.items():
                if type(term) is ArrayRef and type_of(other.variables.get(name)) is not None:
                    with self.s.b.inside(path.block):
                        path.variables[name] = loaded(self.s.b, term)

    def close(self, after: Position) -> None:
        """Emit the `if`, with a result for each scalar that differs and is live at the position `after`."""
        s, b, paths = self.s, self.s.b, self.paths
        self._load_lone_elements()
        first, second = (path.variables for path in paths)
        s.variables, s.defined = {}, meet(paths[0].defined, paths[1].defined)
        treedefs, terms = {}, {}
        for name in first | second:
            both = [first.get(name, UNSET), second.get(name, UNSET)]
            if both[0] is both[1]:
                s.variables[name] = both[0]
            elif s.is_needed(name, after):
                for side, path in enumerate(paths):
                    if path.defined is None and is_left_out(
                        s, name, both[side], both[1 - side], path.variables
                    ):
                        both[side] = UNSET
                treedefs[name], terms[name] = (
                    join_terms(b, both[0], both[1], name not in (RESULT, CHOICE)),
                    both,
                )
        flattened = []
        for side, path in enumerate(paths):
            with b.inside(path.block):
                flattened.append([v for n in treedefs for v in flatten(b, treedefs[n], terms[n][side])])
        # Equal pairs share a result. The flags mostly change together, and most components not at all.
        pairs = list(zip(*flattened, strict=True))
        distinct = [pair for pair in dict.fromkeys(pairs) if pair[0] is not pair[1]]
        for side, path in enumerate(paths):
            with b.inside(path.block):
                b.yield_([pair[side] for pair in distinct])
        merged = dict(
            zip(distinct, b.if_op(self.condition.value, paths[0].block, paths[1].block), strict=True)
        )
        results = (merged.get(pair, pair[0]) for pair in pairs)
        for name, treedef in treedefs.items():
            s.variables[name] = unflatten(treedef, results, chosen=True)


def is_left_out(s: Scope, name: str, exited: Term, other: Term, flags: dict[str, Term]) -> bool:
    """Whether a variable's value on a path that has exited is left out of the join with another path.

    Nothing reads the value after a `raise`, nor after a `return` unless the variable is an outer one. A
    `break` or a `continue` stashes it if the variable is in `InferredTypes.retyped`. Adding a variable there
    makes the function be evaluated again.
    """
    if name[0] == "<" or exited is UNSET or other is UNSET:
        return False
    joined = join_terms(s.b, exited, other)
    alike = treedef_key(treedef_of(exited)) == treedef_key(treedef_of(other))
    if alike and not isinstance(joined, Unusable):
        return False
    if name in s.outer or flags[SKIPPING] is False:
        return flags[SKIPPING] is False  # Only a `raise` sets no flag.
    if flags[RETURNED] is True or (s.exits.broken is None and s.exits.continued is None):
        return True
    if isinstance(joined, Unusable) or not _is_harmless(exited, other):
        s.inferred.retyped.add(name)
    return name in s.inferred.retyped


def _is_harmless(exited: Term, other: Term) -> bool:
    """Whether a join only chooses among arrays, or gives a literal a type that it may well have."""
    if not (is_number(exited) and is_number(other)):
        return isinstance(exited, ArrayRef)
    x, y = scalar_type(exited), scalar_type(other)
    if (x.kind == "f") != (y.kind == "f"):
        return x is WEAK_INT
    return isinstance(x, Weak) or isinstance(y, Weak)


def branch(s: Scope, condition: Term, then: Action, otherwise: Action, after: Position) -> None:
    """Emit `then` or `otherwise`. If the condition is known, the other one is not even compiled."""
    if type(condition := truth(s.b, condition)) is bool:
        (then if condition else otherwise)()
        return
    fork = Fork(s, condition)
    fork.run(0, then)
    fork.run(1, otherwise)
    fork.close(after)


def conditional(s: Scope, condition: Term, then: Callable[[], Term], otherwise: Callable[[], Term]) -> Term:
    """The value of `then() if condition else otherwise()`. Only the chosen side runs."""

    def keep(evaluate: Callable[[], Term]) -> Action:
        def action() -> None:
            term = evaluate()
            s.variables[CHOICE] = term

        return action

    branch(s, condition, keep(then), keep(otherwise), after=(0, 0))
    if s.defined is None and CHOICE not in s.variables:
        raise Unreachable
    if isinstance(result := s.variables.pop(CHOICE), Unusable):
        raise s.b.error(
            f"the expression has no one type: {result.reason}",
            "Give both sides the same type. A function or an object needs an `if` around its use.",
        )
    return result


def unless_exited(s: Scope, action: Action, after: Position) -> None:
    """Emit `action` for the paths that have taken no `break`, `continue` or `return`."""

    def exited() -> None:
        s.variables[SKIPPING], s.defined = True, None

    def running() -> None:
        s.variables |= RUNNING
        s.pop_stashed(BROKEN)
        s.pop_stashed(CONTINUED)
        action()

    branch(s, s.variables[SKIPPING], exited, running, after)
