"""Terms: what an expression evaluates to at compile time.

A Python number, string, range or None stands for itself, and a tuple holds terms. A `Host` is any other
Python object. The classes here hold values that are known only when the kernel runs. No term is ever
modified, which is what makes vectors and structs values.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, cast

from xdsl.ir import Block, BlockArgument

from kerngrad.dialects import kernel as k
from kerngrad.dialects import tensor as t
from kerngrad.dialects.base import Value, producer
from kerngrad.dialects.types import element_of, is_large, shape_of
from kerngrad.language import types
from kerngrad.language.captures import Host
from kerngrad.language.types import DType, EnumType, ScalarType, StructType, TensorType

if TYPE_CHECKING:
    from kerngrad.frontend.source import Source

Term: TypeAlias = Any
TermType: TypeAlias = DType | tuple["TermType", ...] | None
"""The type of a term. It is None for a term that is not made of numbers."""


class Weak(ScalarType):
    """The type of a Python number that has not met another type yet. The IR holds it in 64 bits."""

    def __init__(self, name: str, held: ScalarType) -> None:
        vars(self).update(vars(held))
        self.name = self.key = name
        self.held = held


WEAK_INT, WEAK_FLOAT = Weak("int", types.i64), Weak("float", types.f64)
_CONSTANT_TYPES = {int: WEAK_INT, float: WEAK_FLOAT, bool: types.bool_}


@dataclass(slots=True, eq=False)
class Scalar:
    """A number that is an IR value."""

    dtype: ScalarType
    value: Value
    path: str | None = None
    """The expression on `v` that gives the number, if it comes straight from the host."""
    chosen: bool = False
    """Set on a weak number that a branch or a select chose. Arithmetic on it in 64 bits would be slow."""
    inverted: bool = False
    """Set on `~b` of a boolean, which as a number is 0 or 1 in NumPy, but -1 or -2 in Python."""


class Tensor:
    """A vector, a matrix or a quaternion: one IR value of the tensor dialect, or else its scalars."""

    __slots__ = ("_items", "dtype", "value")

    def __init__(self, dtype: TensorType, items: tuple[Scalar, ...] = (), value: Value | None = None) -> None:
        self.dtype = dtype
        self.value = value
        self._items = items

    @property
    def is_large(self) -> bool:
        return is_large(self.dtype.shape)

    @property
    def has_constants(self) -> bool:
        """Whether the frontend knows the value of some component."""
        return self.value is None and any(k.constant_value(x.value) is not None for x in self._items)

    @property
    def items(self) -> tuple[Scalar, ...]:
        """The components, row by row. Those of a whole value cost an op, and code for each if it is large."""
        # A rollback may have erased the op that gave them.
        if self.value is not None and (not self._items or _is_erased(self._items[0].value)):
            self._items = tuple(Scalar(self.dtype.scalar, x) for x in components_of(self.value))
        return self._items


def _is_erased(component: Value) -> bool:
    return (op := producer(component)) is not None and op.parent is None


def components_of(whole: Value) -> Sequence[Value]:
    """The components of a tensor, from an op right after its definition, and so in scope wherever it is."""
    source = producer(whole)
    if type(source) is t.PackOp:
        return source.inputs
    block = cast(Block, source.parent if source else whole.owner)
    following = source.next_op if source else block.first_op
    if type(following) is t.UnpackOp and following.inputs[0] is whole:
        return following.outputs
    types = [element_of(whole.type)] * prod(shape_of(whole.type))
    op = t.UnpackOp.create(operands=[whole], result_types=types, location=source.location if source else None)
    if following:
        block.insert_op_before(op, following)
    else:
        block.add_op(op)
    return op.outputs


@dataclass(slots=True, eq=False)
class Struct:
    """A struct, as a term for each field."""

    dtype: StructType
    fields: dict[str, Term]
    fresh: bool = False
    """Set on a temporary: from its construction until it is passed on or put in a field.

    Python too would have no other reference to it, so a method may change it.
    """


@dataclass(slots=True, eq=False)
class ArrayRef:
    """An array, a row of one, or, within a chain of subscripts, an element that has not been loaded."""

    name: str
    arrays: tuple[Value, ...]
    """An argument of the kernel, or a `tensor.alloc`, for each leaf of the element type."""
    stored: DType
    dtype: DType
    """The type that loads give, which may differ from `stored` in precision."""
    path: str | None = None
    indices: tuple[Scalar, ...] = ()
    element: bool = False
    others: tuple[tuple[Value, ...], ...] = ()
    """The alternatives to `arrays`, if a run-time condition chose among several arrays."""
    which: Term = None
    """If there are `others`, the `array_number` of the array that was chosen."""
    view: tuple[Term, ...] = ()
    """For a slice, what it selects on each axis after `indices`: one position, or a *window*.

    A window is a tuple of a start, a step and a count. The first item, if there is any, is a window.
    """
    part: tuple[range | Scalar, ...] = ()
    """For a slice of a vector or matrix element, what it selects on each axis after `indices`."""

    @property
    def choices(self) -> tuple[tuple[Value, ...], ...]:
        return (self.arrays, *self.others)

    @property
    def rank(self) -> int:
        """The number of axes that are left to index."""
        if self.view:
            return sum(map(is_tuple, self.view))
        return max(k.layout(self.arrays[0]).rank - len(self.indices), 0)

    @property
    def subject(self) -> str:
        """How a message refers to the array."""
        return f"a slice of {self.name}" if self.view else self.name


FIRST_LOCAL = 1 << 20
"""The `array_number`s of local arrays come after this, which is beyond that of any argument."""


def array_number(arrays: tuple[Value, ...]) -> int:
    """The number that tells an array from the kernel's other arrays at run time."""
    made = t.allocation(arrays[0])
    return made.integer("number") if made else cast(BlockArgument, arrays[0]).index


class ArrayShape(tuple[Term, ...]):
    """`array.shape`, which remembers the array for the sake of errors."""

    array: ArrayRef


class Place(NamedTuple):
    """An lvalue that is not in an array: something that an expression reads, and an assignment writes."""

    read: Callable[[], Term]
    write: Callable[[Term], None]
    node: ast.expr | None = None
    """The expression, if the place is a variable or a part of one."""
    computed: bool = False
    """Set for a property, which is read and written by calls."""
    read_only: bool = False
    """Set if the place cannot be written, as a captured value cannot."""


@dataclass(slots=True, eq=False)
class Method:
    """A bound method: a function and its `self`."""

    function: Host
    owner: Term
    place: Place | ArrayRef | None = None
    """Where `owner` is stored, so that a call can change it. It is dropped unless a call follows."""


@dataclass(eq=False, repr=False)
class Composite:
    """A term that is made of other terms. Treedefs take it apart, as they do a tuple."""

    children: tuple[Term, ...]

    @property
    def kind(self) -> Hashable:
        """All that two such terms must agree on to be merged, other than their class and their children."""
        raise NotImplementedError

    def describe(self) -> str:
        return "a function"


@dataclass(eq=False, repr=False)
class Member(Composite):
    """A member of an enumeration. Its one child is its code: see `EnumType`."""

    dtype: EnumType

    @staticmethod
    def of(dtype: EnumType, code: Scalar) -> Member:
        return Member((code,), dtype)

    @property
    def code(self) -> Scalar:
        return cast(Scalar, self.children[0])

    @property
    def kind(self) -> Hashable:
        return self.dtype.key

    def describe(self) -> str:
        return describe_type(self.dtype)


@dataclass(eq=False, repr=False)
class Record(Composite):
    """A dataclass or a named tuple. Its children are its class, and then its fields."""

    names: tuple[str, ...]
    identities: frozenset[object]
    """A token for each Python object that it may stand for. See `records.py`."""
    adopt: Callable[[Term], Term]
    """Makes a record of the host's object of the same class, where the two meet. It keeps any other term."""

    @property
    def cls(self) -> Host:
        return cast(Host, self.children[0])

    @property
    def fields(self) -> dict[str, Term]:
        return dict(zip(self.names, self.children[1:], strict=True))

    @property
    def is_tuple(self) -> bool:
        return issubclass(self.cls.value, tuple)

    @property
    def kind(self) -> Hashable:
        return self.names

    def with_fields(self, changes: dict[str, Term]) -> Record:
        fields = self.fields | changes
        return replace(self, children=(self.cls, *fields.values()), names=tuple(fields))

    def describe(self) -> str:
        return f"a {self.cls.value.__name__}"


@dataclass(eq=False, repr=False)
class Keywords(Composite):
    """What a `**` parameter holds: a value for each of the `names`."""

    names: tuple[str, ...]

    @property
    def kind(self) -> Hashable:
        return self.names

    def describe(self) -> str:
        return "a dict of keyword arguments"


@dataclass(eq=False, repr=False)
class Partial(Composite):
    """A `functools.partial`. Its children are a function, a tuple of arguments, and one for `keywords`."""

    keywords: tuple[str, ...]

    @property
    def kind(self) -> Hashable:
        return self.keywords


Cell: TypeAlias = tuple[int, str]
"""A variable that nested functions share: the number of the call that it belongs to, and its name."""


@dataclass(eq=False, repr=False)
class Closure(Composite):
    """A function that is defined in a kernel. See `cells.py`.

    Its children are the host's function that contains it, its defaults, and the values of the `saved` cells.
    """

    source: Source
    cells: dict[Cell, str]
    """The cells of the functions around it, each with the variable that holds it where it is defined."""
    saved: tuple[Cell, ...] = ()
    annotations: dict[str, DType | None] = field(default_factory=dict)

    @property
    def function(self) -> Host:
        return cast(Host, self.children[0])

    @property
    def defaults(self) -> tuple[Term, ...]:
        return tuple(self.children[1])

    @property
    def snapshot(self) -> dict[Cell, Term]:
        return dict(zip(self.saved, self.children[2], strict=True))

    @property
    def kind(self) -> Hashable:
        return self.source, *self.cells, self.saved, *map(id, self.annotations.values())


@dataclass(slots=True, eq=False)
class Generator:
    """A generator expression. It can be run just once, so no variable may hold it."""

    KEPT: ClassVar[tuple[str, str]] = (
        "a generator cannot be kept, looped over or passed to a function",
        "Write it directly in sum, min, max, any or all, or write a list comprehension or a `for` loop.",
    )
    node: ast.GeneratorExp | ast.ListComp
    first: Term
    """What its first `for` runs over, which Python evaluates at once."""
    items: Callable[[], tuple[Term, ...]]
    """Runs it as a list comprehension."""


@dataclass(slots=True, eq=False)
class CountedIterator:
    """An iterable whose length is known only at run time, such as a range or an array."""

    count: Scalar
    item: Callable[[Scalar], Term]
    """Gives the item for a loop's counter, which has the type of `count`."""
    factors: tuple[CountedIterator, ...] = ()
    """The arguments, if this is an `itertools.product`. A `for` over it is a nest of loops over those."""
    may_unroll: bool = False
    """Whether it runs over large vectors, so that a `for` whose body needs a constant index is unrolled."""


@dataclass(slots=True, eq=False)
class ChunkedIterator:
    """An iterable whose items two library functions find a chunk at a time. A `for` over it means:

    while more:
        count, chunk, cursor, more = next_chunk(table, search, cursor)
        for _ in range(count):
            item, chunk = next_item(table, chunk)
    """

    table: Term
    search: Term
    cursor: Term
    more: Term
    next_chunk: Host
    next_item: Host


@dataclass(slots=True, eq=False)
class Text:
    """A string with run-time numbers in it."""

    template: str
    values: tuple[Value, ...] = ()


@dataclass(slots=True, eq=False)
class Unusable:
    """What a variable holds after paths that disagree on it. Only reading it is an error."""

    reason: str
    hint: str = "Give it the same type on every path that leads here, or use another name."


def escaped(text: str) -> str:
    """Text as it stands in a template for `str.format`."""
    return text.replace("{", "{{").replace("}", "}}")


def type_of(term: Term) -> TermType:
    if isinstance(term, Scalar | Tensor | Struct | Member):
        return term.dtype
    return tuple(map(type_of, term)) if is_tuple(term) else _CONSTANT_TYPES.get(type(term))


def scalar_type(term: Term) -> ScalarType:
    """The type of a number, or of the components of a vector or matrix."""
    if isinstance(term, Tensor):
        return term.dtype.scalar
    return term.dtype if isinstance(term, Scalar) else _CONSTANT_TYPES[type(term)]


def is_tuple(term: Term) -> bool:
    return type(term) in (tuple, ArrayShape)


def is_sequence(term: Term) -> bool:
    """Whether `term` is a named tuple, or a tuple or a list of the host's. `items_of` gives the items."""
    if type(term) is Record:
        return term.is_tuple
    return isinstance(term, Host) and isinstance(term.value, tuple | list)


def class_of(term: Term) -> type | None:
    """The Python class of a struct, a record or a member."""
    if isinstance(term, Record):
        return cast(type, term.cls.value)
    return term.dtype.cls if isinstance(term, Struct | Member) else None


def decayed(term: Term) -> Term:
    """The number or the string that a member also is, as one of an `IntEnum` is. Any other term is kept."""
    if type(term) is not Member:
        return term
    code = known(term.code)
    if term.dtype.is_integer:
        return term.code if code is None else code
    is_mixed = code is not None and issubclass(term.dtype.cls, float | str)
    return term.dtype.member(int(code or 0))._value_ if is_mixed else term


def is_literal(term: Term) -> bool:
    """Whether `term` is a Python number."""
    return type(term) in _CONSTANT_TYPES


def is_integer_literal(term: Term) -> bool:
    """Whether `term` is a Python int, or a choice among several that a branch has made."""
    return type(term) is int or (type(term) is Scalar and term.dtype is WEAK_INT and term.chosen)


def is_narrow(dtype: TermType) -> bool:
    """Whether `dtype` is an integer type of fewer than 32 bits."""
    return isinstance(dtype, ScalarType) and dtype.kind in "iu" and dtype.bits < 32


def is_number(term: Term) -> bool:
    return type(term) is Scalar or type(term) in _CONSTANT_TYPES


def known(term: Term) -> int | float | None:
    """The value of a term that is a number known at compile time, and otherwise None."""
    if type(term) is not Scalar:
        if type(term) is Member and term.dtype.is_integer:
            return known(term.code)
        return term if is_literal(term) else None
    number = k.constant_value(term.value)
    return bool(number) if number is not None and term.dtype.kind == "b" else number


def term_key(term: Term) -> Hashable:
    """A key for all about `term` on which the types of values computed from it may depend."""
    if is_tuple(term):
        return tuple(map(term_key, term))
    if isinstance(term, Struct):
        return id(term.dtype), term_key(tuple(term.fields.values()))
    if isinstance(term, ArrayRef):
        return id(term.stored), id(term.dtype), term.rank, term.choices, *map(is_tuple, term.view)
    if isinstance(term, Host):
        return id(term.value), term.path
    if isinstance(term, Composite):
        return id(type(term)), term.kind, term_key(term.children)
    if isinstance(term, Method):
        return term_key((term.function, term.owner))
    if isinstance(term, Tensor):
        return id(term.dtype), tuple(map(known, term.items)) if term.has_constants else None
    if (dtype := type_of(term)) is not None:
        return id(dtype), known(term), getattr(term, "path", None), getattr(term, "chosen", False)
    key: Hashable = term.reason if isinstance(term, Unusable) else term
    return key


def aliased(term: Term) -> Term:
    """`term` as it is once something else may refer to it: no longer `Struct.fresh`."""
    if type(term) is tuple:
        return tuple(map(aliased, term))
    return Struct(term.dtype, term.fields) if type(term) is Struct and term.fresh else term


def describe(term: Term) -> str:
    """How a message refers to a term."""
    if isinstance(term, ArrayRef):
        return f"a {term.rank}-d array of {term.stored}"
    if isinstance(term, Host):
        name = getattr(term.value, "__name__", term.value if isinstance(term.value, DType) else None)
        return f"`{name}`" if name is not None else f"a Python {type(term.value).__name__} object"
    if isinstance(term, Composite):
        return term.describe()
    if isinstance(term, ChunkedIterator):
        return "a HashGrid's query"
    if (dtype := type_of(term)) is not None:
        return describe_type(dtype)
    names = {
        str: "a string",
        Text: "a string",
        range: "a range",
        CountedIterator: "a range",
        Method: "a method",
        Generator: "a generator",
    }
    return names.get(type(term), "None" if term is None else "a value that depends on a branch")


def describe_type(dtype: TermType) -> str:
    if isinstance(dtype, tuple):
        return f"a tuple of {len(dtype)}"
    return f"{'an' if str(dtype).startswith(('i', 'f3', 'f6', 'A', 'E', 'I', 'O')) else 'a'} {dtype}"
