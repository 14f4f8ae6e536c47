"""A kernel as a loop nest: what the compiler tells the host about it, and what the host then chooses.

The best order of the loops depends on their extents, which only a launch knows. So the compiler describes the
choices (`Profile`, `Reduction`), a launch makes them (`Schedule`, `ReductionPlan`), and the passes in
`passes/nests/` carry them out. None of this changes what a launch may compute, except for how sums round.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kerngrad.protocol.index_expr import AccessSet

Axes = frozenset[int]


class Place(NamedTuple):
    """Where some ops stand in a kernel, and what their results depend on."""

    loops: tuple[int, ...]
    """The numbers of the loops around them, from the outermost."""
    axes: Axes
    """The axes of the launch along which their operands vary."""
    shared: Axes
    """The axes along which `unroll-and-jam` would run them once for several threads."""


class Reference(NamedTuple):
    """An access to an array, as the cost model sees it."""

    place: Place
    array: int
    scalars: int
    writes: bool
    steps: tuple[int | None, ...]
    """For each axis of the launch, the axis of the array along which it moves by one, if it does."""
    walks: bool
    """Whether its innermost loop moves along the array's last axis alone, which suits a row cache."""


class Operand(NamedTuple):
    """An array that a kernel accesses."""

    rank: int
    is_contiguous: bool
    """Whether the code knows that neighbours along the last of those axes are neighbours in memory."""
    is_written: bool


class Profile(NamedTuple):
    """A static profile of a kernel with several axes, from which a launch chooses its `Schedule`."""

    counts: AccessSet
    """One access, whose indices are the counts of the loops."""
    arithmetic: Sequence[tuple[Place, int]]
    """The cost of the ops in each place."""
    references: Sequence[Reference]
    operands: dict[int, Operand]
    accumulators: Sequence[Place]
    """The values that the innermost loops carry."""
    jammed_ops: Sequence[int]
    """For each axis, the ops that `unroll-and-jam` would copy. It is 0 if that cannot take the kernel."""
    bits: int
    """The width of most of the floats."""
    register: int
    """The f32 values in one of the CPU's vector registers, and `registers` is how many of those it has."""
    registers: int


class Schedule(NamedTuple):
    """How the CPU maps threads to loops, lanes and registers. The default runs them in row-major order."""

    order: tuple[int, ...] = ()
    """The option of `interchange-axes`, with `lane_axis`."""
    lane_axis: int = -1
    lanes: int = 0
    """The SIMD width, or 0 for what `vectorize` chooses."""
    jam_axis: int = 0
    """The option of `unroll-and-jam`, with `factor` and `divides`."""
    factor: int = 1
    divides: bool = False
    packed: tuple[tuple[int, int], ...] = ()
    """The arrays for `pack-operands`, each with the axis that is to be contiguous."""

    @property
    def is_general(self) -> bool:
        """Whether code with this schedule suits any launch."""
        return not (self.divides or self.packed)


class OuterLoop(NamedTuple):
    """A parallel loop that is nearly all of a kernel, and that `promote-loop` could make an axis."""

    counts: AccessSet
    """One access, whose indices are the loop's count, and then those of the loops in it."""


class Reduction(NamedTuple):
    """Some `+=` on one array that could have a loop nest of their own. See `passes/nests/reductions.py`.

    Its *variables* are the axes of the launch and the loops around the additions. Each is known by its
    position among the extents of `Reductions`.
    """

    variables: tuple[int, ...]
    kept: tuple[int, ...]
    """The variables of the new launch, which select the element. An axis of the array may replace one."""
    summed: tuple[int, ...]
    """The variables that a thread of the new launch sums over, from the outermost."""
    vectorizable: tuple[int, ...]
    """The variables along which each load could move whole vectors."""
    across: int | None
    """A variable among `summed` that suits the lanes better than any that is `kept`."""
    terms: int
    """The most additions to one element for each value of the summed variables."""
    temporaries: tuple[int, ...]
    """The positions of those that it reads."""
    is_single: bool
    """Whether the array holds f32."""


class Reductions(NamedTuple):
    """All of a kernel's candidates for loop distribution."""

    extents: AccessSet
    """One access, whose indices are the extents of the variables."""
    candidates: Sequence[Reduction]
    temporaries: Sequence[tuple[str, tuple[int, ...]]]
    """For each value that the kernel may have to store for those: its type, and the variables of its axes."""


class ReductionPlan(NamedTuple):
    """The options of the pass `extract-reduction`."""

    number: int
    across: bool = False
    cut: int = -1
    parallel: bool = False
