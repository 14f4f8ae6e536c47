"""What the compiler tells the tape about a kernel. These are cached, and need no compiler to read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kerngrad.language.errors import Frame
from kerngrad.protocol.code import ExtraArray
from kerngrad.protocol.index_expr import Access, AccessSet

Positions = tuple[int, ...]
"""Some of a kernel's arrays, by their positions among its arrays."""


class Bindings(NamedTuple):
    """How a launch supplies the arguments of the IR function, as expressions on its list `v`."""

    arrays: list[str]
    """One expression for each array, which supplies an IR argument for each of its views."""
    scalars: list[str]
    scalar_types: list[str]
    sparse: bool
    """Whether some of the arrays are sparse grids."""


class Interface(NamedTuple):
    name: str
    names: Sequence[str]
    """What the user calls each array."""
    writes: Mapping[int, Sequence[Frame]]
    """The arrays that may be written, each with a place where it is."""
    draws: bool
    """Whether it draws random numbers, and so takes their key after its own scalars."""


class Aliasing(NamedTuple):
    """How the arrays of a launch share memory."""

    groups: Positions
    """For each array, the first of those that it may overlap, directly or not."""
    must_alias: Positions
    """For each array, the first that is the very same view."""


class RaceCheckSummary(NamedTuple):
    """What the host must know for the instrumented run of a launch."""

    sites: Sequence[Access]
    """The accesses that may race, as `mark-accesses` numbers them."""
    active_loads: frozenset[int]
    """The loads among them through which a derivative can pass."""
    needed: Positions
    """The arrays that the instrumented run reads."""


class MemorySummary(NamedTuple):
    """How a kernel uses memory, when its arrays overlap in a given way."""

    writes: AccessSet
    reads: AccessSet
    """Updates read too."""
    stores: AccessSet
    """Those that may collide for all that the code shows, but which a launch may prove distinct."""
    exact_race_candidates: AccessSet
    """The accesses that may race, and of which a launch can know everything."""
    race_candidates: AccessSet
    """All those that call for an instrumented run, unless a launch shows that they do not meet."""
    race_check: RaceCheckSummary
    traffic: Mapping[int, int]
    """For each array that is written, a guess at how many scalars a thread writes."""
    colliding: Positions
    """The arrays in which it may matter whose store comes last."""
    repeatable: bool
    """Whether nothing else depends on the order of the threads, apart from the rounding of `sums`."""
    sums: Positions
    """The arrays of floats that several threads may add to."""
    prints: bool
    certain_stores: AccessSet
    """With their conditions, those to each array of which no data decides what is overwritten."""


class ActivitySummary(NamedTuple):
    """How derivatives pass through a launch in which certain arrays are active."""

    active: Positions
    """Those of the active arrays that make a difference."""
    reach: Mapping[int, Positions]
    """For each of them, the arrays into which something that depends on it is written."""
    receivers: Positions
    """All of those together."""
    reads: AccessSet
    """The loads that the adjoint may repeat."""
    disjoint: Positions
    """The arrays whose stores were taken not to collide."""
    extras: Sequence[ExtraArray]
    """What the recorded launch takes beyond the kernel's arrays. If nothing, it is the plain launch."""
    control_inputs: Positions
    """The arrays whose contents may decide where the adjoint goes or what it touches."""


class TangentSummary(NamedTuple):
    """What the forward-mode version of a kernel takes and gives."""

    receivers: Positions
    """The arrays into which it writes something that depends on an active one."""
    extras: Sequence[ExtraArray]


class Lowered(NamedTuple):
    """A kernel at three levels."""

    mlir: str
    """In the kernel dialect, as `kopt` reads it."""
    llvm: str
    asm: str
    """Assembly for a CPU, or PTX."""
