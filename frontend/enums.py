"""Members of enumerations: their construction, attributes and comparisons.

A member that comes from the host is a constant, except for an argument of an integer enumeration. It becomes
a run-time code where paths meet, or in memory.
"""

import ast
from collections.abc import Callable

from kerngrad.dialects import kernel as k
from kerngrad.frontend.arrays import loaded
from kerngrad.frontend.operators import any_of, binary, compare
from kerngrad.frontend.promotion import cast, emit, operate
from kerngrad.frontend.scope import Scope
from kerngrad.frontend.terms import (
    Member,
    Term,
    Unusable,
    describe,
    escaped,
    is_literal,
    is_number,
    known,
    scalar_type,
)
from kerngrad.frontend.treedefs import choose
from kerngrad.language import types
from kerngrad.language.captures import Host
from kerngrad.language.types import EnumType


def with_value(s: Scope, dtype: EnumType, value: Term) -> Term:
    """`Enum(value)`, with a check that some member has the value."""
    b = s.b
    if isinstance(value, Member) and value.dtype.key == dtype.key:
        return value
    value = loaded(b, value)
    if (constant := value if isinstance(value, str) else known(value)) is not None:
        try:
            return Member.of(dtype, cast(b, dtype.code(dtype.cls(constant)), types.i32))
        except ValueError as error:
            raise b.error(str(error), "Give the value of a member.") from None
    if not (dtype.by_value and is_number(value) and scalar_type(value).kind != "f"):
        raise b.error(
            f"{dtype}() cannot look up {describe(value)} at run time",
            "Give the members integer values, and pass an integer.",
        )
    if not dtype.is_flag:
        valid = any_of(b, [operate(b, k.EqOp, types.i64, value, code) for code in dtype.members])
        b.check(
            emit(b, valid, types.bool_), "kernel", f"{{}} is not a valid {escaped(str(dtype))}", [value.value]
        )
    return Member.of(dtype, cast(b, value, types.i32))


def on_host(s: Scope, dtype: EnumType, code: int) -> Host:
    """The member with a code, as an object of the host's."""
    return s.captures.read(f"enum_type({s.captures.struct_class(dtype).path}).member({code})", str(dtype))


def for_each(s: Scope, member: Member, what: str, get: Callable[[Host], Term]) -> Term:
    """What `get` gives for the host's member. One that is not a constant chooses among all the results."""
    b, dtype = s.b, member.dtype
    if (code := known(member.code)) is not None:
        return get(on_host(s, dtype, int(code)))
    if dtype.is_flag:
        raise b.error(f"{what} needs flags that are known at compile time", "Test each flag with `in`.")
    first, *others = dtype.members
    result = get(on_host(s, dtype, first))
    for code in others:
        here = compare(b, ast.Eq, member.code, code).value
        result = choose(b, here, get(on_host(s, dtype, code)), result)
    if isinstance(result, Unusable):
        raise b.error(
            f"{what} cannot be chosen at run time: {result.reason}",
            "Use `match`, with a case for each member.",
        )
    return result


def are_flags(x: Term, y: Term) -> bool:
    """Whether two terms are of one class of flags."""
    return isinstance(x, Member) and isinstance(y, Member) and x.dtype.is_flag and x.dtype.key == y.dtype.key


def combined(s: Scope, kind: type[ast.operator], x: Member, y: Member) -> Member:
    """`&`, `|` or `^` of two flags."""
    return Member.of(x.dtype, binary(s.b, kind, x.code, y.code))


def equal(s: Scope, x: Term, y: Term, identical: bool) -> Term:
    """`x == y` or `x is y`, of which one is a member. None if it is left to their values or to the host."""
    b = s.b
    member, other = (x, y) if isinstance(x, Member) else (y, x)
    if isinstance(other, Member) and other.dtype.key == member.dtype.key:
        return compare(b, ast.Eq, member.code, other.code)
    if identical and (other is None or is_literal(other) or isinstance(other, Member | str)):
        return False
    if member.dtype.is_integer and not identical:
        return None
    if isinstance(other, Member):
        pairs = [
            (p, q) for p, m in member.dtype.members.items() for q, n in other.dtype.members.items() if m == n
        ]
        tests = [(compare(b, ast.Eq, member.code, p), compare(b, ast.Eq, other.code, q)) for p, q in pairs]
        return any_of(b, [binary(b, ast.BitAnd, *pair) for pair in tests])
    if other is None or is_literal(other) or isinstance(other, str):
        codes = [code for code, each in member.dtype.members.items() if each == other]
        return any_of(b, [compare(b, ast.Eq, member.code, code) for code in codes])
    if is_number(other) and not issubclass(member.dtype.cls, float):
        raise b.error(
            f"{describe(member)} is never {describe(other)}",
            f"Compare its `.value`, or make a member with {member.dtype}(...).",
        )
    return None
