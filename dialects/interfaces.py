"""What every op tells the passes about itself, so that none has to guess from the op's class.

An op declares its `Effects`, which `Op.memory_effects` applies to its operands. One that declares none may do
anything. Derivatives attach from outside, in `passes/autodiff/registry.py`.
"""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from xdsl.ir import Attribute, SSAValue


class EffectKind(Enum):
    """What an op does to a resource."""

    READ = "read"
    WRITE = "write"
    """Replaces the old contents, so that doing it twice is the same as doing it once."""
    UPDATE = "update"
    """Reads and writes, as `+=` does."""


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
        """Whether the op may be shared, dropped, and run where the program would not have run it."""
        self.updates = EffectKind.UPDATE in kinds
        """Whether running the op twice does more than running it once."""
        self.reads = self.updates or EffectKind.READ in kinds
        """Whether its results may depend on more than its operands."""
        self.writes = self.updates or EffectKind.WRITE in kinds
        """Whether it has a side effect. If not, it may be dropped when its results are unused."""
        self.orders = not resources.isdisjoint([Resource.MEMORY_ORDER, Resource.ANYTHING])
        """Whether it may act as a fence, across which no access may move."""


PURE = Effects(speculatable=True)
"""A total function of the operands and of the launch. Only `kernel.thread_id` depends on the thread too."""
PINNED = Effects()
"""No effect, but the op is neither shared nor speculated: it may trap, or each result has an identity."""
UNKNOWN_EFFECTS = Effects(updates=[Resource.ANYTHING])
"""The default."""
CONTROL_FLOW = Effects(writes=[Resource.CONTROL])
"""Of a terminator, a branch or a loop."""
