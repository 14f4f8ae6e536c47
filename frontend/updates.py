"""Assignments that update their target: `x += y` and its kin, and `x = x + y` on an integer literal."""

import ast
from collections.abc import Callable, Sequence
from functools import partial

from kerngrad.dialects import kernel as k
from kerngrad.frontend import arrays
from kerngrad.frontend.callables import has_method
from kerngrad.frontend.emitter import Emitter
from kerngrad.frontend.expressions import apply_operator
from kerngrad.frontend.names import assigned_names
from kerngrad.frontend.operators import BINARY, elementwise, numeric, require_integers
from kerngrad.frontend.places import class_member, read, rebind, resolve, temporary, write
from kerngrad.frontend.promotion import at_least_i32, cast, convert, operate
from kerngrad.frontend.scope import Scope, handles
from kerngrad.frontend.source import source_of
from kerngrad.frontend.terms import (
    ArrayRef,
    Member,
    Method,
    Place,
    Scalar,
    Tensor,
    Term,
    is_integer_literal,
)
from kerngrad.language import types
from kerngrad.language.errors import CompileError
from kerngrad.language.types import StructType, TensorType

# Updates of integer literals


def assigned_value(s: Scope, targets: Sequence[ast.expr], value: ast.expr) -> Term:
    """Evaluate the right side of an assignment."""
    names = [name for name in assigned_names(targets) if _holds_literal(s.variables.get(name))]
    reads = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)} if names else set()
    return _accumulating(s, [name for name in names if name in reads], lambda: s.evaluate(value))


def _holds_literal(term: Term) -> bool:
    return any(map(_holds_literal, term)) if type(term) is tuple else is_integer_literal(term)


def _typed(b: Emitter, term: Term, like: Term) -> Term:
    """`term` with its integer literals in the type of their counterparts in `like`, and at least i32."""
    if type(term) is tuple:
        parts = like if type(like) is tuple and len(like) == len(term) else [like] * len(term)
        return tuple(_typed(b, *pair) for pair in zip(term, parts, strict=True))
    if not is_integer_literal(term):
        return term
    is_integer = type(like) is Scalar and like.dtype.kind in "iu"
    return cast(b, term, at_least_i32(like.dtype) if is_integer else types.i32)


def _accumulating(s: Scope, names: Sequence[str], evaluate: Callable[[], Term]) -> Term:
    """Evaluate an update of the variables `names`, which hold integer literals, perhaps in tuples.

    A literal takes the type of what it meets, but a sum of bytes must not wrap at 256. So if one has met a
    narrow integer, the value is computed again, with the variables in 32 bits or more.
    """
    if not names:
        return evaluate()
    restore, narrowings, term = s.mark(), s.b.narrowings, None
    try:
        term = evaluate()
    except CompileError:
        if s.b.narrowings == narrowings:
            raise
    if s.b.narrowings == narrowings:
        return term
    restore()
    s.variables |= {name: _typed(s.b, s.variables[name], term) for name in names}
    return evaluate()


# Augmented assignments


@handles(ast.AugAssign)
def _augmented_assign(s: Scope, node: ast.AugAssign) -> None:
    place, kind, right = s.at(node.target, resolve), type(node.op), partial(s.evaluate, node.value)
    if isinstance(place, ArrayRef):
        return update_element(s, kind, place, right)
    if isinstance(old := place.read(), ArrayRef):
        return update_element(s, kind, old if old.rank else arrays.index(s.b, old, []), right)
    if not isinstance(node.target, ast.Name) or place.node is None:
        return _update(s, kind, place, old, right(), partial(write, s, place))
    name = node.target.id
    if is_integer_literal(old):
        term = _accumulating(s, [name], lambda: apply_operator(s, kind, place.read(), right()))
        return rebind(s, name, term)
    # `for v in velocities: v += g` is meant to change the array, as it would NumPy's rows.
    is_item = name in s.items and isinstance(old, Tensor)
    _update(s, kind, place, old, right(), partial(write, s, place) if is_item else partial(rebind, s, name))


def _update(
    s: Scope,
    kind: type[ast.operator],
    place: Place | ArrayRef,
    old: Term,
    term: Term,
    assign: Callable[[Term], None],
) -> None:
    """Emit `x op= y` as Python does: by a struct's in-place method if it has one, else by the operator."""
    name = f"__i{'matmul' if kind is ast.MatMult else BINARY[kind].method}__"
    if not has_method(old, name):
        return assign(apply_operator(s, kind, old, term))
    is_property = isinstance(place, Place) and place.computed
    method = class_member(s, old, name, temporary(old) if is_property else place)
    result = s.call(method, [term])
    if is_property or not (isinstance(method, Method) and _returns_self(method)):
        assign(result)


def _returns_self(method: Method) -> bool:
    """Whether an in-place method always returns `self`. Storing that result could only race."""
    source, name = source_of(method.function.value), method.function.value.code.co_varnames[0]
    results = [node.value for node in ast.walk(source.node) if isinstance(node, ast.Return)]
    is_self = all(isinstance(result, ast.Name) and result.id == name for result in results)
    return is_self and not assigned_names(source.body).get(name)


_ATOMICS: dict[type[ast.operator], str] = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}


def update_element(s: Scope, kind: type[ast.operator], element: ArrayRef, right: Callable[[], Term]) -> None:
    """Emit an augmented assignment to an array's element. `right` evaluates its right side."""
    b = s.b
    arrays.require_element(b, element)
    is_sum = kind in (ast.Add, ast.Sub) and element.stored.leaves[0].scalar.kind != "b"
    if (is_sum or kind in _ATOMICS) and not isinstance(element.stored, StructType):
        restore, effects = s.mark(), len(b.effects)
        term = right()
        if not s.captures.writes_to(element, effects):
            return _combine(s, element, kind, term)
        # Python reads the element before it evaluates the right side. If that turns out to leave the element
        # alone, `raise-updates` makes this safe again.
        restore()
    _update(s, kind, element, read(s, element), right(), partial(write, s, element))


def _combine(s: Scope, element: ArrayRef, kind: type[ast.operator], term: Term) -> None:
    """Update an element by an accumulation or an atomic, which are safe when threads collide."""
    b, dtype, what = s.b, element.stored, f"{BINARY[kind].symbol}="
    scalar = dtype.leaves[0].scalar
    if kind in _ATOMICS and isinstance(term, Member) and term.dtype.is_flag and term.dtype.key == dtype.key:
        arrays.atomic(b, _ATOMICS[kind], element, [arrays.stored_values(b, element, term)])
        return

    def operand(number: Term) -> Term:
        if kind in _ATOMICS:
            require_integers(b, what, cast(b, 0, scalar), number)
        number = convert(b, number, scalar, f"a value for `{element.name}`")
        return operate(b, k.NegOp, scalar, number) if kind is ast.Sub else cast(b, number, scalar)

    term = elementwise(b, f"`{what}`", operand, numeric(b, term, f"`{what}`"))
    if isinstance(dtype, TensorType) and isinstance(term, Scalar):
        term = Tensor(dtype, (term,) * dtype.size)
    if kind in _ATOMICS:
        arrays.atomic(b, _ATOMICS[kind], element, [arrays.stored_values(b, element, term)])
    else:
        arrays.store(b, element, term, accumulate=True)
