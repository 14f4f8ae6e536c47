"""The frontend's IR builder. It tracks the position in the user's source, and can roll ops back."""

import ast
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import MAX_NESTING, Value
from kerngrad.dialects.builder import Builder, OpT
from kerngrad.dialects.locations import location
from kerngrad.dialects.types import SCALARS
from kerngrad.frontend.source import Source
from kerngrad.frontend.terms import Weak
from kerngrad.language.errors import CompileError, Frame, RankError
from kerngrad.language.types import ScalarType
from kerngrad.protocol.expressions import GENERATED

MAX_OPS = 100_000
"""The most ops in one kernel. An op that moves a vector counts once for each component."""
MAX_EFFORT = 600_000
"""The most syntax nodes and scalar operations that one compilation evaluates, folded or not."""


class Mark(NamedTuple):
    """The state of an `Emitter` that a rollback returns to."""

    last: Operation | None
    shared: int
    size: int
    effects: int
    sealed: int


class SourceContext(NamedTuple):
    """The attributes of an `Emitter` that say where in the source it is, and what `float` means there."""

    callers: tuple[Frame, ...]
    source: Source
    node: ast.expr | ast.stmt
    builtin: str
    float: ScalarType


def ir_type(dtype: ScalarType) -> Attribute:
    return SCALARS[dtype.held.name if isinstance(dtype, Weak) else dtype.name]


class Emitter(Builder):
    """A builder for one kernel, which also holds the launch's precision and bounds the work of compiling."""

    def __init__(self, source: Source, float_type: ScalarType, rank: int, checked: bool) -> None:
        super().__init__(Block())
        self.float = float_type
        """What `float` means."""
        self.rank = rank
        self.checked = checked
        self.callers: tuple[Frame, ...] = ()
        self.source = source
        self.node: ast.expr | ast.stmt = source.node
        """The user's code that is being evaluated. It stays at the call while a built-in is inlined."""
        self.builtin = ""
        """The name of the built-in that is being inlined, if any."""
        self.int_conversions: dict[Value, list[ScalarType]] = {}
        """The types that each weak integer argument has been converted to, and so must fit."""
        self.effects: list[Operation] = []
        """The ops so far that write to an array or print."""
        self.narrowings = 0
        """How often a weak integer has taken the type of one with fewer than 32 bits."""
        self.local_arrays = 0
        """How many local arrays have been made, each field of a struct by itself."""
        self.outlines = source.filename != GENERATED
        """Whether a call may be a `kernel.call`. In an array expression or a custom rule, all are inlined."""
        self.functions: dict[Hashable, object] = {}
        """What `outlining.py` knows of the functions and signatures that it has met."""
        self.large_builtins: set[object] = set()
        """The built-ins whose calls `outlining.py` keeps, since one has given many ops."""
        self.sealed = 0
        """How many bodies of a `kg.grad` or of a function with rules surround this. They check each write."""
        self.size = self._effort = self._depth = self._deepest = 0
        self._outer_frames = 0
        """How many of `frames` lead to the function that is being built. Its locations leave those out."""

    @property
    def position(self) -> SourceContext:
        return SourceContext(self.callers, self.source, self.node, self.builtin, self.float)

    @position.setter
    def position(self, position: SourceContext) -> None:
        self.callers, self.source, self.node, self.builtin, self.float = position

    @property
    def frames(self) -> tuple[Frame, ...]:
        return (*self.callers, self.source.frame(self.node))

    @property
    def location(self) -> LocationAttr:
        # Worked out only when an op is made, since most nodes make none.
        return location(self.frames[self._outer_frames :])

    @location.setter
    def location(self, ignored: LocationAttr) -> None:
        pass

    def error(self, message: str, hint: str = "") -> CompileError:
        return CompileError(f"in {self.builtin}(): {message}" if self.builtin else message, self.frames, hint)

    def cast_hint(self, in_a_kernel: str) -> str:
        """The hint for an error that a cast would mend. In an array expression, that is spelt `astype`."""
        return "Convert with astype." if self.source.filename == GENERATED else in_a_kernel

    def rank_error(self, array: str | None, rank: int, message: str, hint: str = "") -> RankError:
        error = RankError(message, self.frames, hint)
        error.array, error.rank = array, rank
        return error

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        if self._depth >= MAX_NESTING:
            raise self.error(
                f"the code is nested too deeply: more than {MAX_NESTING} branches and loops surround this",
                "Each `elif`, `and`, `or` and early exit is a level. Look the cases up in an array instead.",
            )
        self._depth += 1
        self._deepest = max(self._deepest, self._depth)
        try:
            with super().inside(block):
                yield block
        finally:
            self._depth -= 1

    @contextmanager
    def function_body(self, block: Block) -> Iterator[Callable[[], int]]:
        """Append to the body of a function that is called here. It gives a function for the body's depth."""
        outer, start, depth = (self._shared, self._outer_frames, self._deepest), self._depth, 0
        self._shared, self._outer_frames, self._deepest = {}, len(self.frames), start
        try:
            with self.inside(block):
                yield lambda: depth
        finally:
            depth = self._deepest - start
            self._shared, self._outer_frames, self._deepest = outer

    def admits(self, function: k.FunctionOp, depth: int) -> bool:
        """Whether a call of a function whose body is so deep may stand here. If so, that depth is noted."""
        if self._depth + depth > MAX_NESTING:
            return False
        inside = (op for op in k.reached([function]) if type(op) is not k.CallOp) if self.sealed else ()
        if not all(op.is_repeatable() for op in inside):
            return False
        self._deepest = max(self._deepest, self._depth + depth)
        return True

    def insert(self, op: OpT) -> OpT:
        self.sealed += (type(op) is k.GradBeginOp) - (type(op) is k.GradientOp)
        self.size += max(1, len(op.results), len(op.operands) - 2)
        self.spend(0)
        if isinstance(op, k.StoreOp | k.AccumulateOp | k.AtomicOp | k.PrintOp):
            self.effects.append(op)
        return super().insert(op)

    def op(self, op: type[k.ElementwiseOp], *operands: Value, type: Attribute | None = None) -> Value:
        self.spend()
        return super().op(op, *operands, type=type)

    def copying(self, items: int) -> None:
        """Charge the compilation for copying `items` items, each far cheaper than evaluating a node."""
        self.spend(items // 16)

    def spend(self, steps: int = 1) -> None:
        """Charge the compilation for some work, and refuse a kernel that has grown too large."""
        self._effort += steps
        if self._effort > MAX_EFFORT or self.size > MAX_OPS:
            raise CompileError(
                "the kernel is too large once its calls are inlined and its static loops unrolled",
                self.frames,
                "Loop over range() without kg.static.",
            )

    def mark(self) -> Callable[[], None]:
        """A function that rolls back all that is added to the present block from now on."""
        block, position = self.block, self.position
        mark = Mark(block.last_op, len(self._scope), self.size, len(self.effects), self.sealed)

        def undo() -> None:
            # Constants are at the top of the function, where they do no harm.
            while (op := block.last_op) and op is not mark.last and type(op) is not k.ConstantOp:
                block.erase_op(op, safe_erase=False)
            while len(self._scope) > mark.shared:
                self._shared.pop(self._scope.popitem()[0], None)
            self.size, self.sealed, self.position = mark.size, mark.sealed, position
            del self.effects[mark.effects :]

        return undo
