"""What every op tells the passes about itself, so that none has to guess from the op's class.

An op declares its `Effects`, which `Op.memory_effects` applies to its operands. One that declares none may do
anything. It also declares the `Stage`s of lowering at which it is legal, by default only the first.
Derivatives attach from outside, in `passes/autodiff/registry.py`.
"""

from collections.abc import Iterable
from enum import Enum, StrEnum
from typing import NamedTuple

from xdsl.ir import Attribute, SSAValue


class EffectKind(Enum):
    """What an op does to a resource."""

    READ = "read"
    WRITE = "write"
    """The op replaces the old contents, so that doing it twice is the same as doing it once."""
    UPDATE = "update"
    """The op reads and writes, as `+=` does."""


class Resource(Enum):
    """The state that an op may touch without naming it in an operand."""

    ANYTHING = "every array, every local and all of the resources below"
    MEMORY = "the device's memory by address, which may be any array or local"
    MEMORY_ORDER = "when a thread's writes become visible to other threads, and theirs to it"
    SCHEDULE = "which threads get to run"
    CONTROL = "which op the thread runs next"
    HOST = "the messages and the failures that a launch reports"
    RANDOM = "the thread's position in its stream of random numbers"


class MemoryEffect(NamedTuple):
    """One effect of one op."""

    kind: EffectKind
    resource: SSAValue[Attribute] | Resource
    """An array or a local among the op's operands, or a `Resource`."""


class Effects:
    """The effects that a class of ops declares. An integer stands for the operand at that position.

        EFFECTS = Effects(reads=[0], updates=[Resource.HOST])

    The flags summarize them for the inner loops of passes. For an op with regions they leave out the ops
    inside.
    """

    __slots__ = ("declared", "orders", "pure", "reads", "updates", "writes")

    def __init__(
        self,
        *,
        reads: Iterable[int | Resource] = (),
        writes: Iterable[int | Resource] = (),
        updates: Iterable[int | Resource] = (),
        speculatable: bool = False,
    ) -> None:
        groups = (EffectKind.READ, reads), (EffectKind.WRITE, writes), (EffectKind.UPDATE, updates)
        self.declared = tuple((kind, resource) for kind, resources in groups for resource in resources)
        kinds, resources = ({effect[n] for effect in self.declared} for n in range(2))
        self.pure = speculatable and not self.declared
        """Whether the op is open to CSE, to dead code elimination and to speculation."""
        self.updates = EffectKind.UPDATE in kinds
        """Whether running the op twice does more than running it once."""
        self.reads = self.updates or EffectKind.READ in kinds
        """Whether the op's results may depend on more than its operands."""
        self.writes = self.updates or EffectKind.WRITE in kinds
        """Whether the op has a side effect. If not, it may be dropped when its results are unused."""
        self.orders = not resources.isdisjoint([Resource.MEMORY_ORDER, Resource.ANYTHING])
        """Whether the op may act as a fence, across which no access may move."""


PURE = Effects(speculatable=True)
"""A total function of the operands and of the launch. Only `kernel.thread_id` depends on the thread too."""
PINNED = Effects()
"""No effect, but neither CSE nor speculation: the op may trap, or each result has an identity."""
UNKNOWN_EFFECTS = Effects(updates=[Resource.ANYTHING])
"""The effects of an op that declares none: it may do anything."""
CONTROL_FLOW = Effects(writes=[Resource.CONTROL])
"""The effects of a terminator, a branch or a loop."""


class Stage(StrEnum):
    """How far a function has been lowered, which decides its legal ops and the passes that take it.

    thread -> addressed -> cpu_thread -> simd -> cpu_worker
                        -> cuda_thread        -> cuda_grid
    """

    THREAD = "thread"
    """One thread's program in the kernel dialect, as the frontend gives it. Autodiff works here."""
    ADDRESSED = "addressed"
    """One thread's program with accesses by address in place of those by index, for either target."""
    CPU_THREAD = "cpu_thread"
    """One thread's program, with addresses, that is committed to the CPU."""
    CUDA_THREAD = "cuda_thread"
    """One thread's program, with addresses, that is committed to CUDA."""
    SIMD = "simd"
    """The program of a group of threads, which are the lanes of vectors. A width of 1 skips this stage."""
    CPU_WORKER = "cpu_worker"
    """The program of a worker of the thread pool, with its loops over threads."""
    CUDA_GRID = "cuda_grid"
    """The entry point of a CUDA grid."""

    @property
    def target(self) -> str | None:
        """Which of "cpu" and "cuda" a function at this stage is committed to, if either."""
        return "cpu" if self in ON_CPU else "cuda" if self in ON_CUDA else None


Stages = frozenset[Stage]

ANY_STAGE = frozenset(Stage)
SOURCE = frozenset([Stage.THREAD])
LOWERED = ANY_STAGE - SOURCE
ON_CPU = frozenset([Stage.CPU_THREAD, Stage.SIMD, Stage.CPU_WORKER])
ON_CUDA = frozenset([Stage.CUDA_THREAD, Stage.CUDA_GRID])
VECTORIZED = frozenset([Stage.SIMD, Stage.CPU_WORKER])
"""The stages that may have vectors."""
MAPPED = frozenset([Stage.CPU_WORKER, Stage.CUDA_GRID])
"""The stages at which threads have been mapped to the hardware, and the body has its own loop over them."""
UNMAPPED = ANY_STAGE - MAPPED
SCALAR_CPU = frozenset([Stage.ADDRESSED, Stage.CPU_THREAD])
"""The stages of one lowered thread that may still go to the CPU."""
SCALAR_CUDA = frozenset([Stage.ADDRESSED, Stage.CUDA_THREAD])
"""The stages of one lowered thread that may still go to CUDA."""
