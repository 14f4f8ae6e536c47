"""The types of IR values.

Numbers use xDSL's builtin types: `i1` is a boolean, `iN` is signed and `uiN` unsigned. A `vector` of
them holds one number per SIMD lane and appears only after `vectorize`. A `tensor` is one thread's whole
vector or matrix, and appears only before `lower-tensors`. Comparing or hashing an xDSL attribute takes
microseconds, so every type is interned: make them here, and compare with `is`.
"""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import Float32Type, Float64Type, IntegerType, Signedness, TensorType, VectorType
from xdsl.ir import Attribute, Data, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer


class NumberInfo(NamedTuple):
    """What passes ask of a scalar, or of the scalars of a vector or a tensor."""

    kind: str
    """"f" for floats, "i" for signed and "u" for unsigned integers, "b" for booleans."""
    bits: int
    lanes: int
    """0 for a scalar."""

    @property
    def size(self) -> int:
        """The bytes that one scalar takes in memory."""
        return max(self.bits // 8, 1)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1


_INFO: dict[int, NumberInfo] = {}
_INTERNED: dict[Attribute, Attribute] = {}
_NOT_A_NUMBER = NumberInfo("?", 0, 0)


def number_type(kind: str, bits: int, lanes: int = 0) -> Attribute:
    """The scalar type of this kind and width, or a vector of `lanes` of them."""
    return _number_type(NumberInfo(kind, bits, lanes))


@cache
def _number_type(number: NumberInfo) -> Attribute:
    kind, bits, lanes = number
    made: Attribute
    if lanes:
        made = VectorType(number_type(kind, bits), [lanes])
    elif kind == "f":
        made = Float32Type() if bits == 32 else Float64Type()
    else:
        made = IntegerType(bits, Signedness.UNSIGNED if kind == "u" else Signedness.SIGNLESS)
    made = _INTERNED.setdefault(made, made)
    _INFO[id(made)] = number
    return made


i1 = number_type("b", 1)
SCALARS: dict[str, Attribute] = {
    "bool": i1,
    **{f"{kind}{bits}": number_type(kind, bits) for kind in "iu" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": number_type("f", bits) for bits in (32, 64)},
}
"""The scalar types, by the names that kernels know them by."""
i32, i64, u32, u64, f32, f64 = (SCALARS[name] for name in ("i32", "i64", "u32", "u64", "f32", "f64"))


def info(type: Attribute) -> NumberInfo:
    """The facts about an interned type. The kind of anything but a number is "?"."""
    return _INFO.get(id(type), _NOT_A_NUMBER)


def scalar_name(type: Attribute) -> str:
    """The key in `SCALARS` of a scalar type."""
    kind, bits, _ = info(type)
    return "bool" if kind == "b" else f"{kind}{bits}"


def is_float(type: Attribute) -> bool:
    return info(type).kind == "f"


def with_lanes(type: Attribute, lanes: int) -> Attribute:
    """The type with the scalars of `type` and this many lanes. With 0 lanes it is the scalar type."""
    kind, bits, _ = info(type)
    return number_type(kind, bits, lanes)


def like(type: Attribute, kind: str, bits: int | None = None) -> Attribute:
    """A type of another kind with the lanes or the shape of `type`, and by default as many bits."""
    _, own_bits, lanes = info(type)
    found = number_type(kind, 1 if kind == "b" else bits or own_bits, lanes)
    return tensor_type(found, shape) if (shape := _SHAPES.get(id(type))) else found


Shape = tuple[int, ...]

_SHAPES: dict[int, Shape] = {}
_TENSORS: dict[tuple[int, Shape], Attribute] = {}


def tensor_type(element: Attribute, shape: Shape) -> Attribute:
    """The type of a tensor of scalars. With no axes it is the scalar type."""
    if shape and (id(element), shape) not in _TENSORS:
        made: Attribute = TensorType(element, shape)
        made = _TENSORS[id(element), shape] = _INTERNED.setdefault(made, made)
        _INFO[id(made)], _SHAPES[id(made)] = info(element), shape
    return _TENSORS[id(element), shape] if shape else element


def shape_of(type: Attribute) -> Shape:
    """The shape of an interned tensor type. Any other type has no axes."""
    return _SHAPES.get(id(type), ())


def element_of(type: Attribute) -> Attribute:
    """The scalar type of a tensor's components, or any other type itself."""
    return with_lanes(type, 0) if id(type) in _SHAPES else type


def is_large(shape: Shape) -> bool:
    """Whether a tensor becomes loops. Up to a vector of 16 or a 6 by 6 matrix, scalars are quicker."""
    return len(shape) > 0 and (max(shape) > 16 or prod(shape) > 36)


def intern(type: Attribute) -> Attribute:
    """The one instance of a type that was made elsewhere, such as by the parser."""
    if isinstance(type, VectorType) and len(type.shape) == 1:
        kind, bits, _ = info(intern(type.element_type))
        if bits and (lanes := type.get_shape()[0]) > 0:
            number_type(kind, bits, lanes)
    elif isinstance(type, TensorType) and type.element_type in SCALARS.values():
        shape = type.get_shape()
        tensor_type(intern(type.element_type), shape if min(shape, default=0) > 0 else ())
    return _INTERNED.setdefault(type, type)


@dataclass(frozen=True)
class ArrayLayout:
    """The shape and the byte strides of an array. None stands for a number known only at run time.

    The axes that a user indexes have run-time extents. Those of a vector or matrix element follow
    them, and have static extents.
    """

    element: Attribute
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    overlapping: bool = False
    """Whether two indices may name the same element."""
    padded: bool = False
    """Whether a SIMD load may reach a little beyond the array. See `protocol/layout.py`."""
    local: bool = False
    """Whether the array is a thread's own. See `tensor.alloc`."""

    @property
    def rank(self) -> int:
        """The number of axes with run-time extents."""
        return self.shape.count(None)

    def block(self, indices: int) -> tuple[int, ...]:
        """The shape of what an access with this many leading indices moves."""
        return tuple(extent or 0 for extent in self.shape[indices:])

    def block_bytes(self, indices: int) -> int:
        """The bytes that an access with this many leading indices moves."""
        return info(self.element).size * prod(self.block(indices))

    def is_packed(self, indices: int) -> bool:
        """Whether the block that an access with this many leading indices moves is known to be contiguous."""
        block, size = self.block(indices), info(self.element).size
        return all(
            extent == 1 or stride == size * prod(block[axis + 1 :])
            for axis, (extent, stride) in enumerate(zip(block, self.strides[indices:], strict=True))
        )


def _parse_extent(parser: AttrParser) -> int | None:
    return None if parser.parse_optional_punctuation("?") else parser.parse_integer(allow_boolean=False)


def _extents(extents: tuple[int | None, ...]) -> str:
    return "[" + ", ".join("?" if extent is None else str(extent) for extent in extents) + "]"


@irdl_attr_definition
class ArrayType(Data[ArrayLayout], TypeAttribute):
    """A strided array of scalars in device memory, such as `!kernel.array<f32[?, 3], [12, 4]>`."""

    name = "kernel.array"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ArrayLayout:
        def extents() -> tuple[int | None, ...]:
            return tuple(
                parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse_extent(parser))
            )

        with parser.in_angle_brackets():
            element, shape = intern(parser.parse_type()), extents()
            parser.parse_punctuation(",")
            strides = extents()
            flags = set()
            while parser.parse_optional_punctuation(","):
                flag = parser.parse_optional_keyword_in(("padded", "local"))
                flags.add(flag or parser.parse_keyword("overlapping"))
            layout = ArrayLayout(
                element, shape, strides, *(x in flags for x in ("overlapping", "padded", "local"))
            )
            if not info(element).bits or info(element).lanes or shape_of(element):
                parser.raise_error("the elements of an array must be scalars")
            if len(shape) != len(strides):
                parser.raise_error("an array needs one stride for each axis")
            if any(extent <= 0 for extent in layout.block(layout.rank)):
                parser.raise_error("static extents must be positive, and follow the run-time ones")
            return layout

    def print_parameter(self, printer: Printer) -> None:
        layout = self.data
        flag = ", overlapping" * layout.overlapping + ", padded" * layout.padded + ", local" * layout.local
        printer.print_string(f"<{layout.element}{_extents(layout.shape)}, {_extents(layout.strides)}{flag}>")


def array_type(
    element: Attribute,
    shape: tuple[int | None, ...],
    strides: tuple[int | None, ...],
    overlapping: bool = False,
    padded: bool = False,
    local: bool = False,
) -> Attribute:
    """The interned type of an array with this layout."""
    return intern(ArrayType(ArrayLayout(element, shape, strides, overlapping, padded, local)))


class Slots(NamedTuple):
    """The parameters of a `LocalType`: the type of each slot, and their number."""

    element: Attribute
    size: int


@irdl_attr_definition
class LocalType(Data[Slots], TypeAttribute):
    """A fixed number of slots that belong to one thread, such as `!kernel.local<f32, 32>`."""

    name = "kernel.local"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Slots:
        with parser.in_angle_brackets():
            element = intern(parser.parse_type())
            parser.parse_punctuation(",")
            size = parser.parse_integer(allow_boolean=False, allow_negative=False)
            if not info(element).bits or not 0 < size <= 1 << 20:
                parser.raise_error("a local holds from 1 to 1048576 numbers")
            return Slots(element, size)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.element}, {self.data.size}>")


def local_type(element: Attribute, size: int) -> Attribute:
    """The interned type of a local of `size` slots."""
    return intern(LocalType(Slots(element, size)))


@irdl_attr_definition
class FunctionType(ParametrizedAttribute, TypeAttribute):
    """The type of what a `kernel.function` gives. The signature is that of the op's body."""

    name = "kernel.callable"


FUNCTION = intern(FunctionType())


def is_private(type: Attribute) -> bool:
    """Whether a value of this type is memory that only its thread can see."""
    return isinstance(type, LocalType) or (isinstance(type, ArrayType) and type.data.local)
