"""IR values with Python's operators, so that derivative rules and polynomials read as mathematics."""

from xdsl.ir import Attribute

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Value
from kerngrad.dialects.builder import Builder
from kerngrad.dialects.kernel import Number

Elementwise = type[k.ElementwiseOp]


class Expr:
    """An IR value whose operators add ops to a builder. A Python number takes the other operand's type."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def type(self) -> Attribute:
        return self.value.type

    def lift(self, other: "Operand") -> "Expr":
        """`other` as an `Expr`: a Python number becomes a constant of this value's type."""
        return (
            other if isinstance(other, Expr) else Expr(self.builder, self.builder.constant(other, self.type))
        )

    def apply(self, op: Elementwise, *others: "Operand") -> "Expr":
        """Add the element-wise `op` on this value and `others`."""
        operands = [self.lift(other).value for other in others]
        return Expr(self.builder, self.builder.op(op, self.value, *operands))

    def convert(self, type: Attribute) -> "Expr":
        return Expr(self.builder, self.builder.convert(self.value, type))

    def bit_cast(self, type: Attribute) -> "Expr":
        return Expr(self.builder, self.builder.bit_cast(self.value, type))

    def eq(self, other: "Operand") -> "Expr":
        return self.apply(k.EqOp, other)

    def ne(self, other: "Operand") -> "Expr":
        return self.apply(k.NeOp, other)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no value until the kernel runs: use where()")

    def __neg__(self) -> "Expr":
        return self.apply(k.NegOp)

    def __abs__(self) -> "Expr":
        return self.apply(k.AbsOp)

    def __invert__(self) -> "Expr":
        return self.apply(k.NotOp)

    def __add__(self, other: "Operand") -> "Expr":
        return self.apply(k.AddOp, other)

    def __radd__(self, other: Number) -> "Expr":
        return self.lift(other).apply(k.AddOp, self)

    def __sub__(self, other: "Operand") -> "Expr":
        return self.apply(k.SubOp, other)

    def __rsub__(self, other: Number) -> "Expr":
        return self.lift(other).apply(k.SubOp, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return self.apply(k.MulOp, other)

    def __rmul__(self, other: Number) -> "Expr":
        return self.lift(other).apply(k.MulOp, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return self.apply(k.DivOp, other)

    def __rtruediv__(self, other: Number) -> "Expr":
        return self.lift(other).apply(k.DivOp, self)

    def __floordiv__(self, other: "Operand") -> "Expr":
        return self.apply(k.FloorDivOp, other)

    def __and__(self, other: "Operand") -> "Expr":
        return self.apply(k.AndOp, other)

    def __or__(self, other: "Operand") -> "Expr":
        return self.apply(k.OrOp, other)

    def __xor__(self, other: "Operand") -> "Expr":
        return self.apply(k.XorOp, other)

    def __lshift__(self, other: "Operand") -> "Expr":
        return self.apply(k.ShlOp, other)

    def __rshift__(self, other: "Operand") -> "Expr":
        return self.apply(k.ShrOp, other)

    def __lt__(self, other: "Operand") -> "Expr":
        return self.apply(k.LtOp, other)

    def __le__(self, other: "Operand") -> "Expr":
        return self.apply(k.LeOp, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return self.lift(other).apply(k.LtOp, self)

    def __ge__(self, other: "Operand") -> "Expr":
        return self.lift(other).apply(k.LeOp, self)


Operand = Expr | Number


def where(condition: Expr, on_true: Operand, on_false: Operand) -> Expr:
    """A select. At least one of the choices must be an `Expr`, which gives the type."""
    typed = on_true if isinstance(on_true, Expr) else on_false
    assert isinstance(typed, Expr)
    return condition.apply(k.SelectOp, typed.lift(on_true), typed.lift(on_false))


def thread_number(b: Builder, func: k.FuncOp, type: Attribute) -> Expr:
    """The thread's position in the launch, in row-major order."""
    number = Expr(b, b.thread_id(0)).convert(type)
    for axis in range(1, func.integer("rank")):
        number = number * Expr(b, b.launch_dim(axis)).convert(type) + Expr(b, b.thread_id(axis)).convert(type)
    return number
