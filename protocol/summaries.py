"""The compiler's summaries of a kernel, for the host. They are cached, and need no compiler to read."""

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
    has_static_floats: bool = False
    """Whether a float of the user's Python has been compiled in, as by `kg.static`."""
    largest_static_integer: int = 0
    """The greatest magnitude of an integer that has been."""


class Interface(NamedTuple):
    """What every launch of a kernel must know about it, however its arrays overlap."""

    name: str
    names: Sequence[str]
    """What the user calls each array."""
    writes: Mapping[int, Sequence[Frame]]
    """The arrays that may be written, each with the source location of one write."""
    draws: bool
    """Whether the kernel draws random numbers, and so takes their key after its own scalars."""


class Aliasing(NamedTuple):
    """How the arrays of a launch share memory."""

    groups: Positions
    """For each array, the first array of its alias group: those that overlap it, directly or not."""
    must_alias: Positions
    """For each array, the first array that is the very same view."""


class RaceCheckSummary(NamedTuple):
    """What the host must know for the instrumented run of a launch."""

    sites: Sequence[Access]
    """The accesses that may race, as `mark-accesses` numbers them."""
    active_loads: frozenset[int]
    """The numbers of the sites that are loads through which a derivative can pass."""
    needed: Positions
    """The arrays that the instrumented run reads."""


class MemorySummary(NamedTuple):
    """How a kernel uses memory, when its arrays overlap in a given way."""

    writes: AccessSet
    reads: AccessSet
    """The loads and the updates, since an update reads too."""
    stores: AccessSet
    """The stores that may collide as far as the code shows, but which a launch may prove disjoint."""
    exact_race_candidates: AccessSet
    """The accesses that may race, and whose indices and conditions a launch can evaluate exactly."""
    race_candidates: AccessSet
    """The accesses that call for an instrumented run, unless a launch proves that they cannot conflict."""
    race_check: RaceCheckSummary
    traffic: Mapping[int, int]
    """For each array that is written, an estimate of how many scalars a thread writes."""
    colliding: Positions
    """The arrays in which it may matter whose store comes last."""
    repeatable: bool
    """Whether nothing else depends on the order of the threads, but for `ties` and the rounding of `sums`."""
    ties: bool
    """Whether threads take a minimum or a maximum of floats, in which order decides between equal values."""
    sequential: bool
    """Whether the threads run in order: see the derivation `InOrder`."""
    sums: Positions
    """The arrays of floats that several threads may add to."""
    accumulators: Positions
    """The arrays that are only added to, so that the kernel never sees what they hold."""
    prints: bool
    certain_stores: AccessSet
    """The stores, with their conditions, to each array in which no data decides what is overwritten."""


class ActivitySummary(NamedTuple):
    """How derivatives pass through a launch in which certain arrays are active."""

    active: Positions
    """The active arrays that make a difference to the derivative."""
    reach: Mapping[int, Positions]
    """For each array in `active`, the arrays into which something that depends on it is written."""
    receivers: Positions
    """The union of the values of `reach`."""
    reads: AccessSet
    """The loads that the adjoint may repeat."""
    disjoint: Positions
    """The arrays whose stores were assumed not to collide."""
    extras: Sequence[ExtraArray]
    """The extra arrays of the augmented primal. If there are none, the plain primal runs in its place."""
    control_inputs: Positions
    """The arrays whose contents may decide the adjoint's control flow or its indices."""


class RuleSummary(NamedTuple):
    """The custom derivative rules of the functions that a kernel calls."""

    has_rules: bool
    nonlinear_vjp: Sequence[Frame]
    """The place of an op that makes a vjp rule nonlinear, so that its jvp rule cannot agree. Or nothing."""


class TangentSummary(NamedTuple):
    """What the forward-mode version of a kernel takes and gives."""

    receivers: Positions
    """The arrays into which the kernel writes something that depends on an active array."""
    extras: Sequence[ExtraArray]


class Lowered(NamedTuple):
    """A kernel at three levels."""

    mlir: str
    """In the kernel dialect, as `kopt` reads it."""
    llvm: str
    asm: str
    """Assembly for a CPU, or PTX."""
