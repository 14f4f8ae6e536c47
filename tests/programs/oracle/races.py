"""Memory during a launch. Threads run one after another, and then each cell's accesses are judged.

A cell that several threads touch must be only loaded, or only written and in one way. If its final value
then depends on their order, it holds a `Contest` until the script shows who won.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from programs.oracle.reals import Invalid, Real, maximum, minimum, real


class Impossible(Exception):
    """What kerngrad was seen to do is not what any order of the threads would do."""


class Contest(NamedTuple):
    candidates: list[Real]

    def winner(self, seen: float | None) -> Real:
        if seen is None:
            return self.candidates[0]
        for candidate in self.candidates:
            if candidate.is_near(Real(seen, 0.0)):
                return candidate
        raise Impossible(f"colliding writes left {seen}, which no thread wrote last")


class Cell:
    """One scalar, of an array or of a local vector or struct."""

    __slots__ = ("shared", "value")

    def __init__(self, value: Any, shared: bool = True) -> None:
        self.value = value
        self.shared = shared

    def read(self) -> Any:
        if type(self.value) is Contest:
            raise Invalid("a value depends on the order of threads")
        return self.value

    def load(self) -> Any:
        self._note("load", None)
        return self.read()

    def store(self, value: Any) -> None:
        value = self._converted(value)
        self._note("store", value)
        self.value = value

    def add(self, value: Any) -> None:
        self._note("add", value)
        self.value = self._converted(self.read() + value)

    def _converted(self, value: Any) -> Any:
        if type(self.value) is not int:
            return real(value)
        if type(value) is not int or abs(value) >= 2**31:
            raise Invalid("this is no i32")
        return value

    def _note(self, kind: str, value: Any) -> None:
        if self.shared and (launch := Launch.running):
            launch.accesses[self].append(Access(launch.thread, kind, value, self.value))


class Access(NamedTuple):
    thread: int
    kind: str
    value: Any
    before: Any


_UPDATES: dict[str, Callable[..., Any]] = {
    "add": lambda old, value: old + value,
    "min": lambda old, value: min(old, value) if type(old) is int else minimum(old, value),
    "max": lambda old, value: max(old, value) if type(old) is int else maximum(old, value),
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: old if old < expected or old > expected else value,
}


class Launch:
    running: ClassVar[Launch | None] = None
    in_order: ClassVar[bool] = False
    """Whether colliding writes must leave what they do here, where threads run in order."""

    def __init__(self, witnessed: Sequence[Sequence[int]] | None) -> None:
        self.thread = 0
        self.index: tuple[int, ...] = ()
        self.draws: Counter[int] = Counter()
        self.accesses: dict[Cell, list[Access]] = defaultdict(list)
        self.returned: dict[int, list[int]] = defaultdict(list)
        """What each thread has got from atomics on integers."""
        self._witnessed = witnessed
        """The same for kerngrad's run, each row after its length. Without it, threads arrive in order."""

    def atomic(self, kind: str, cell: Cell, operands: Sequence[Any], used: bool) -> Any:
        old, mine = cell.read(), self.returned[self.thread]
        record = self.accesses[cell].append
        if type(old) is int and used:
            if self._witnessed is not None:
                count, *olds = self._witnessed[self.thread]
                if len(mine) >= count:
                    raise Impossible(f"thread {self.thread} ran only {count} atomics")
                old = olds[len(mine)]
            mine.append(old)
            record(Access(self.thread, "witnessed", (old, _UPDATES[kind](old, *operands)), cell.value))
        else:
            if used:
                record(Access(self.thread, "load", None, old))
            record(Access(self.thread, kind, operands, old))
        cell.value = _UPDATES[kind](old, *operands)
        return old

    def settle(self) -> None:
        by_kinds = [(cell, {a.kind for a in accesses}, accesses) for cell, accesses in self.accesses.items()]
        # These come first, since a slot that was given out twice would look like the program's race.
        for cell, kinds, accesses in by_kinds:
            if "witnessed" in kinds:
                if len(kinds) > 1:
                    raise Invalid("an atomic's result depends on a write that has no witness")
                cell.value = _end_of_chain(accesses)
        for cell, kinds, accesses in by_kinds:
            if accesses[0].thread == accesses[-1].thread or kinds in ({"load"}, {"add"}, {"witnessed"}):
                continue
            if len(kinds) > 1:
                raise Invalid(f"a race between {' and '.join(sorted(kinds))}")
            if type(cell.value) is int:
                raise Invalid("integer writes collide")
            outcome = _outcome(_candidates(accesses, cell.value))
            cell.value = cell.value if self.in_order else outcome


def _end_of_chain(accesses: list[Access]) -> int:
    """In any order, each atomic gets what one other left, or the first value. What none got remains."""
    left = Counter([accesses[0].before, *(access.value[1] for access in accesses)])
    got = Counter(access.value[0] for access in accesses)
    if got - left:
        raise Impossible(f"atomics returned {sorted(got.elements())} from {accesses[0].before}")
    return next((left - got).elements())


def _candidates(accesses: list[Access], result: Real) -> list[Real]:
    """The values that a cell may end with, given that it ends with `result` if threads arrive in order."""
    kind, start = accesses[0].kind, accesses[0].before
    if kind == "store":
        return list({access.thread: access.value for access in accesses}.values())
    if kind == "exch":
        # A winner is known by its value alone, so it must differ from all that were overwritten too.
        _outcome([access.value[-1] for access in accesses])
        return list({access.thread: access.value[-1] for access in accesses}.values())
    if kind == "cas":
        if any(not access.value[0].is_like(accesses[0].value[0]) for access in accesses):
            raise Invalid("compare-and-swaps expect different values")
        if any(access.value[1].is_near(access.value[0]) for access in accesses):
            raise Invalid("a compare-and-swap leaves the value that it expects")
        firsts = {access.thread: access.value[-1] for access in reversed(accesses)}
        return [start] if result is start else list(firsts.values())
    if result is start:  # A tie goes to what the cell held.
        return [start]
    return [access.value[-1] for access in accesses if access.value[-1].is_near(result)]


def _outcome(candidates: list[Real]) -> Real | Contest:
    distinct: list[Real] = []
    for candidate in sorted(candidates, key=lambda each: each.value):
        if not distinct or not candidate.is_near(distinct[-1]):
            distinct.append(candidate)
        elif not candidate.is_like(distinct[-1]):
            raise Invalid("a tie between values with different derivatives")
    return Contest(distinct) if len(distinct) > 1 else distinct[0]
