"""A kernel's array parameters. Each has a discipline that keeps the kernel free of races."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from programs.elements import shape_of
from programs.generator.dice import Dice

WIDTH = 3
"""The value of every kernel's argument `w`."""


class Grid(NamedTuple):
    """The threads of a kernel, which knows them as `i` below `n` and `j` below `m`."""

    dim: tuple[int, ...]
    steps: int
    """The argument `t` stays below this."""

    @property
    def threads(self) -> int:
        return math.prod(self.dim)

    @property
    def me(self) -> str:
        return "i" if len(self.dim) == 1 else "(i * m + j)"

    @property
    def count(self) -> str:
        return "n" if len(self.dim) == 1 else "(n * m)"


class Ownership(NamedTuple):
    """A way to give each thread some elements. In the indices, `{any}` stands for any natural number."""

    shape: tuple[int, ...]
    own: str
    public: str | None = None
    """Elements that no thread writes."""
    border: tuple[str, str] | None = None
    """A condition, and the element that a thread also has if it meets that."""


def _ownerships(grid: Grid) -> dict[Ownership, float]:
    n, steps, me, count = grid.threads, grid.steps, grid.me, grid.count
    large = max(5000 // n, steps + 1)
    table = {
        Ownership((n,), me): 6,
        Ownership((n,), f"{count} - 1 - {me}"): 1,
        Ownership((n,), f"order[{me}]"): 1,
        Ownership((n + 1,), f"{me} + 1", border=(f"{me} == 0", "0")): 4,
        Ownership((n + 1,), me, border=(f"{me} == {count} - 1", "-1")): 1,
        Ownership((2 * n,), f"2 * {me} + {{any}} % 2"): 1,
        Ownership((2 * n,), f"2 * {me} + t % 2", f"2 * ({{any}} % {count}) + 1 - t % 2"): 1,
        Ownership((n, WIDTH), f"{me}, {{any}} % w"): 2,
        Ownership((WIDTH, n), f"{{any}} % {WIDTH}, {me}"): 1,
        Ownership((WIDTH * n,), f"{me} * w + {{any}} % w"): 1,
        Ownership((WIDTH * n,), f"{{any}} % w * {count} + {me}"): 1,
        Ownership((steps + 1, n), f"t + 1, {me}", f"t, {{any}} % {count}"): 3,
        Ownership((steps + 1, n), f"t + 1, {me}", f"t, {me}"): 2,
        Ownership(((steps + 1) * n,), f"(t + 1) * {count} + {me}", f"t * {count} + {{any}} % {count}"): 1,
        Ownership((large * (n + 1),), f"{me} * {large} + t", f"{{any}} % {count} * {large} + t + 1"): 1,
        Ownership((large * (n + 1),), f"order[{me}] * {large} + {{any}} % 2"): 1,
        Ownership((5000 + n,), f"{me} + 7 * t"): 1,
    }
    if len(grid.dim) == 2:
        n, m = grid.dim
        table |= {
            Ownership((n, m), "i, j"): 10,
            Ownership((m, n), "j, i"): 3,
            Ownership((n + 1, m), "i + 1, j", border=("i == 0", "0, j")): 3,
            Ownership((n, m, 2), "i, j, {any} % 2"): 2,
            Ownership((steps + 1, n, m), "t + 1, i, j", "t, {any} % n, (j + 1) % m"): 4,
        }
    return table


@dataclass
class Parameter:
    """
    Attributes:
        role: what threads do with it.
            "read": load any element.
            "own": anything, to their own elements.
            "sum": add to any element.
            "store", "min", "max", "exch", "cas": write any element, in that one way.
            "count": take a slot or a lock by an atomic of this `kind`.
            "bins": anything, to the element that their atomic on the count has won.
        twin: an earlier parameter, and a subscript of it that may be passed for this one.
    """

    name: str
    role: str
    element: str
    shape: tuple[int, ...]
    ownership: Ownership | None = None
    twin: "tuple[Parameter, str] | None" = None
    kind: str = ""
    uniform: bool = False
    """Whether all threads choose the same element."""
    by_atomics: bool = False
    """Whether threads write their own elements only by `atomic_min`, `max` and `exch`."""
    unaliased: bool = False
    """Whether no other output may share its base. Some atomics have a derivative only then."""
    loaded: bool = field(default=False, init=False)
    written: bool = field(default=False, init=False)


def parameters(dice: Dice, grid: Grid, elements: dict[str, float], outputs: int) -> list[Parameter]:
    made: list[Parameter] = []

    def add(role: str, element: str, shape: tuple[int, ...], **details: object) -> Parameter:
        made.append(Parameter(f"p{len(made)}", role, element, shape, **details))
        return made[-1]

    def own() -> None:
        ownership = dice.weighted(_ownerships(grid))
        element = "float" if math.prod(ownership.shape) >= 5000 else dice.weighted(elements)
        first = add("own", element, ownership.shape, ownership=ownership)
        if element == "float" and dice.chance(0.08):
            first.by_atomics = first.unaliased = True
        elif dice.chance(0.25):
            twins = [("", ownership)]
            if ownership.own == grid.me and not ownership.border:
                twins.append(("[::-1]", Ownership(first.shape, f"{grid.count} - 1 - {grid.me}")))
            if ownership.own == f"{grid.me} + 1":
                twins.append(("[1:]", Ownership((grid.threads,), grid.me)))
            subscript, other = dice.choice(twins)
            add("own", element, other.shape, ownership=other, twin=(first, subscript))

    def shared(role: str) -> None:
        element = dice.weighted(elements) if role in ("sum", "store") else "float"
        shape = dice.one(grid.dim, (grid.threads,), (dice.randint(2, 5),), (2, 3), ())
        if role == "sum" and dice.chance(0.1):
            element, shape = "float", (5000 + grid.threads,)
        add(role, element, shape, uniform=dice.chance(0.25), unaliased=role not in ("sum", "store"))

    def slots() -> None:
        cells, kind = (
            dice.randint(1, 4),
            dice.weighted({"add": 5, "cas": 1, "exch": 1, "min": 0.5, "max": 0.5}),
        )
        add("count", "int", (cells,), kind=kind)
        if kind in ("add", "cas"):
            add("bins", dice.weighted(elements), (cells, grid.threads // cells + 2))

    def integers() -> None:
        add("own", "int", (grid.threads,), ownership=Ownership((grid.threads,), grid.me))

    writers = {
        own: 9,
        slots: 2,
        integers: 0.7,
        "sum": 4,
        "store": 2,
        "min": 0.6,
        "max": 0.6,
        "exch": 0.6,
        "cas": 0.6,
    }
    for _ in range(outputs):
        writer = dice.weighted(writers)
        shared(writer) if isinstance(writer, str) else writer()
        writers[integers] = 0.7 * (writer is not integers)
        if writer is slots:
            del writers[slots]
    if all(parameter.element == "int" for parameter in made):
        own()
    for _ in range(dice.one(1, 1, 2)):
        # Like another parameter, so that the two can trade places.
        like = dice.choice([parameter for parameter in made if parameter.element != "int"])
        if dice.chance(0.6):
            add("read", like.element, like.shape or grid.dim)
        else:
            add("read", dice.weighted(elements), dice.one(grid.dim, (grid.threads,), (grid.threads + 2,)))
    for element in elements:
        if len(shape_of(element)) == 2 and dice.chance(0.9):  # Weights, which threads share or choose.
            add("read", element, dice.one((1,), (2,), (2,), ()), uniform=dice.chance(0.6))
        elif math.prod(shape_of(element)) > 4 and dice.chance(0.6):
            add("read", element, (grid.threads,))
    if dice.chance(0.35):
        add("read", "int", (grid.threads,))
    return made
