"""Whole-array expressions as data: the program of one element, as steps in SSA form.

Steps are numbered from 1, and a step's `inputs` are the numbers of earlier ones. A launch's list `v` has the
expression at `v[0]`, and the argument of step `n` at `v[n]`. For a matrix `a` and a row `b`, `a += 2 * b` is

    1  Element("left", axes=(0, 1))        4  Operator("*", inputs=(2, 3))
    2  Argument("left")                    5  Write("+", inputs=(1, 4))
    3  Element("right", axes=(1,))
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kerngrad.language.types import DType

GENERATED = "<array expression>"
"""The file name in the locations of an expression's kernel. Their lines are the numbers of its steps."""

TreeDef = tuple["TreeDef", ...] | None
"""The structure of a value: its nested tuples, with None for each leaf."""


@dataclass(frozen=True)
class Step:
    """One step of an expression. Its repr is a part of a key in the code cache.

    Attributes:
        wide: makes `float` mean f64 in this step. Otherwise its inputs decide, as a kernel's arguments do.
    """

    inputs: tuple[int, ...] = field(default=(), kw_only=True)
    wide: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Argument(Step):
    """An argument that all elements share: a number, a function, or a whole array."""

    name: str


@dataclass(frozen=True)
class Element(Step):
    """The element of an array at the indices along some axes. In a query, its type stands for the array.

    Attributes:
        hull: if given, the array is at this position of `v`, and the step's argument is added to the indices.
    """

    name: str
    axes: tuple[int, ...]
    hull: int | None = None


@dataclass(frozen=True)
class Subscript(Step):
    """The element of a whole array, at the second input if any, and then at the indices along some axes."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Operator(Step):
    """A unary or binary operator, or a comparison."""

    symbol: str


@dataclass(frozen=True)
class Call(Step):
    """A call of the first input. The others are the leaves of `arguments`, whose last have `keywords`."""

    arguments: tuple[TreeDef, ...]
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class Item(Step):
    """One leaf of the tuples that a call returns."""

    position: int


@dataclass(frozen=True)
class Fold(Step):
    """Combines the values that a step has at every so many indices along an axis, from the thread's own on.

    The inputs are that step, the function of two values, the distance between indices, and the axis's extent.
    """

    axis: int


@dataclass(frozen=True)
class Write(Step):
    """Stores the second input in the element that is the first. With a `symbol` it is an augmented store."""

    symbol: str = ""


@dataclass(frozen=True)
class Accumulate(Step):
    """Adds the second input to an element that threads may share, field by field. Booleans add by `or`."""


@dataclass(frozen=True)
class Expression:
    """The kernel of an expression.

    Attributes:
        rank: the number of its axes. Those that a launch has too few for come first, and have the extent 1.
        divided: whether those are instead divided out of the launch's first axis. All the extents are then
            in `v` after the arguments of the steps.
    """

    name: str
    steps: tuple[Step, ...]
    rank: int = 0
    divided: bool = False


class Inference(NamedTuple):
    """What the frontend finds out about the last step of an expression, from the types of its inputs."""

    structure: TreeDef
    dtypes: tuple[DType | str, ...]
    """The type of each leaf of the result. A struct type is given by its key."""
    wide: bool
    """What the step's `wide` must be."""
    ops: int
    """The size of its code."""
    cost: int
    """An estimate of its time, in additions."""
    is_pure: bool
    """Whether it only computes from its inputs: it has no loop, and cannot fail, draw, print or access."""
    writes: bool
    """Whether it may write to an array."""
    scalars: tuple[str, ...]
    """`Bindings.scalars`, whose evaluation checks that Python's integers fit."""
