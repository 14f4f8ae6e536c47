"""A kernel's index arithmetic, in a form that the runtime evaluates for one launch without the compiler."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from kerngrad.language.errors import Frame


class IndexExpr(NamedTuple):
    """An integer or a boolean that a thread computes.

    `op` is the name of an element-wise op of the kernel dialect, or one of these:

        constant  the number `literal[0]`          thread    the thread's index along axis `literal[0]`
        argument  scalar number `literal[0]`       threads   the launch's extent along that axis
        extent    of array and axis `literal`      counter   of a loop whose count is the operand
        unknown   anything else, such as what a load gives

    `below`, `above`, `at_most`, `at_least`, `same_as` and `other_than` are their first operand, where it is
    known to stand in that relation to the second.
    """

    op: str
    type: str
    operands: tuple[int, ...] = ()
    """The positions of its operands in the list of nodes. They come before it."""
    literal: tuple[int, ...] = ()


class Access(NamedTuple):
    """One access to an array."""

    array: int
    kind: str
    """"load", "store", or "update" for `+=` and atomics. In race checks, an atomic is "atomic"."""
    indices: tuple[int, ...]
    """The node of each index."""
    certain: int
    """The node of a condition under which a thread is sure to make the access, or -1."""
    pins: tuple[tuple[int, int], ...]
    """Pairs of a launch axis and a node: only the threads with that index along the axis make the access."""
    frames: Sequence[Frame]


class AccessSet(NamedTuple):
    """Some of a kernel's accesses, and the nodes that they need."""

    nodes: Sequence[IndexExpr]
    accesses: Sequence[Access]


def pruned(nodes: Sequence[IndexExpr], accesses: Sequence[Access]) -> AccessSet:
    """The `AccessSet` of some accesses, without the nodes that they do not need."""
    needed = {
        n
        for access in accesses
        for n in (access.certain, *access.indices, *(node for _, node in access.pins))
    }
    for n in reversed(range(len(nodes))):
        if n in needed:
            needed.update(nodes[n].operands)
    kept = sorted(needed - {-1})
    new = {old: n for n, old in enumerate(kept)} | {-1: -1}

    def renumbered(numbers: Iterable[int]) -> tuple[int, ...]:
        return tuple(new[n] for n in numbers)

    return AccessSet(
        [nodes[n]._replace(operands=renumbered(nodes[n].operands)) for n in kept],
        [
            access._replace(
                indices=renumbered(access.indices),
                certain=new[access.certain],
                pins=tuple((axis, new[node]) for axis, node in access.pins),
            )
            for access in accesses
        ],
    )


CONFLICTS = (("store", "load"), ("update", "load"), ("store", "update"), ("store", "atomic"))
"""The kinds of access that two threads may not make to one element, unless atomics order them."""
OBSERVATION = ("atomic", "load")
"""The pair that threads may make, although what the load gives depends on their order."""

# The arrays of a launch's instrumented run, which the pass `mark-accesses` makes.

KINDS = ("load", "store", "update", "atomic")
"""The kinds of access, in the order in which each site reports a conflict with one of each."""
SITE_BITS = 20
"""A mark is the thread's position in the sample plus one, above so many bits for the number of the access."""


class State(IntEnum):
    """The words of an instrumented run's state."""

    NEXT = 0
    """The position of the next thread in the sample."""
    FUEL = 1
    """The ops that the present thread may still run."""
    ALLOWANCE = 2
    """The fuel that each thread starts with."""
    BUDGET = 3
    """The ops that all the remaining threads may run together."""
    ROOM = 4
    """The scalars that the table of marks can still take."""
    PATIENCE = 5
    """How often the present thread may still pause."""
    CLOCK = 6
    """The number of releases so far."""
    ACQUIRED = 7
    """The latest release that the present thread has seen."""
    DIM = 8
    """The launch's four extents start here."""
